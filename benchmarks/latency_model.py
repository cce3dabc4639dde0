"""The latency model against measured time on the host, for networks that calibration never saw.

    edgepack calibrate --board host --threads 1
    python -m benchmarks.latency_model

The networks take nine turns, and each one's time is the median of its three quickest.
The FLOP-only prediction gets its best case: one rate, the median of these very networks.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import edgepack
from benchmarks.workloads import WORKLOADS
from edgepack.boards.runner import Job
from edgepack.measure.interleaved import time_in_turns, undisturbed_ms
from edgepack.measure.latency import LatencyModel
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.models.zoo import ZOO

TURNS = 9
# Zoo models, with the side of the input where it is not their own.
DENSE = [("resnet20", None), ("resnet20", 64), ("resnet56", None), ("resnet18", 128), ("resnet50", None)]
DENSE += [
    ("resnet50", 128),
    ("mobilenet_v2", 160),
    ("alexnet", None),
    ("densenet40", None),
    ("vgg16_cifar", None),
]
DENSE += [("binary_nin", None), ("binary_vgg11", None), ("binary_resnet18", None)]
COMPRESSED = [("resnet20", None), ("resnet56", None), ("resnet18", 128), ("vgg16_cifar", None)]
SETTINGS = [{"flops": 0.7}, {"flops": 0.3}, {"flops": 0.5, "form": "channel"}]


def _zoo(name: str, side: int | None) -> Model:
    shape = ZOO[name].input_shape if side is None else (1, 3, side, side)
    return Model(ZOO[name].create().eval(), [shape], f"{name} at {shape[2]}")


def networks() -> Iterator[Model]:
    for name, workload in WORKLOADS.items():
        if "resnet" in name or "mobilenet" in name:
            yield Model(workload.create(), [workload.shape], name)
    yield from (_zoo(*each) for each in DENSE)
    for each in COMPRESSED:
        dense = _zoo(*each)
        for settings in SETTINGS:
            compressed = open_model(edgepack.compress(dense, search="uniform", **settings))
            yield compressed.with_module(compressed.module, name=f"{dense.name}, {settings}")


def main() -> None:
    model = LatencyModel.load("host", threads=1)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for number, network in enumerate(networks()):
            bundle = edgepack.build(network, "host", Path(folder, str(number)), library=False)
            x = np.random.default_rng(0).standard_normal(network.input_shapes[0], np.float32)
            rows.append(
                (bundle, model.total_ms(network.graph), Job(bundle.program, [x], 1, 1, runs=8, warmup=3))
            )
        turns = time_in_turns(model.profile, [job for *_, job in rows], TURNS)
    measured, modelled = (
        np.array([undisturbed_ms(each) for each in turns]),
        np.array([ms for _, ms, _ in rows]),
    )
    macs = np.array([bundle.manifest.macs for bundle, *_ in rows])
    by_flops = macs * np.median(measured / macs)

    print("| Network | Measured, ms | Modelled | By FLOPs alone |\n|---|---:|---:|---:|")
    for (bundle, *_), real, *predictions in zip(rows, measured, modelled, by_flops, strict=True):
        print(
            f"| {bundle.manifest.model} | {real:.3f} | "
            + " | ".join(f"{ms / real - 1:+.0%}" for ms in predictions)
            + " |"
        )
    print(f"\n{len(rows)} networks; the model rests on {model.source}.\n")
    print("| Prediction | Median error | 90th percentile | Within 15% |\n|---|---:|---:|---:|")
    for name, predicted in (("The model", modelled), ("FLOPs alone", by_flops)):
        errors = np.abs(predicted / measured - 1)
        median, ninetieth = np.quantile(errors, [0.5, 0.9])
        print(f"| {name} | {median:.1%} | {ninetieth:.1%} | {np.mean(errors <= 0.15):.0%} |")


if __name__ == "__main__":
    main()
