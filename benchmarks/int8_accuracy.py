"""Top-1 of the built int8 programs beside the float models', with no training.

    python -m benchmarks.int8_accuracy --cifar cifar10 --checkpoint resnet56.th \\
        --labelled imagenet/validation --calibration imagenet/calibration --out int8

The float model is scored in PyTorch, and the int8 one as `edgepack eval --board host` does. The ImageNet
pictures are about 224x224 already. MobileNetV4 needs the timm package. `--out` keeps each model and figure,
so that a stopped run goes on.
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import TensorDataset

import edgepack
from benchmarks.tables import markdown
from edgepack.methods.api import compress_with_plan
from edgepack.models.sources import open_model
from edgepack.training.api import private_copy
from edgepack.training.data import read_data
from edgepack.util.files import write_atomic

MODELS = {
    "resnet56": "ResNet-56",
    "resnet56-lowrank": "ResNet-56, low rank at half the MACs",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "mobilenetv2_100": "MobileNetV2",
    "mobilenetv3_small_100": "MobileNetV3-Small",
    "mobilenetv4_conv_small.e2400_r224_in1k": "MobileNetV4-Small",
    "efficientnet_b0": "EfficientNet-B0",
}
_EXAMPLES = 568  # Once a tenth is set aside to compare on, the 512 that calibrate by default.


def measure(name: str, args: argparse.Namespace, row: dict[str, Any]) -> Iterator[None]:
    """Fills in what the row lacks, and pauses after each figure."""
    if name.startswith("resnet56"):
        model, fitted, scored = open_model("resnet56", weights=args.checkpoint), args.cifar, args.cifar
    else:
        model = private_copy(open_model(f"timm:{name}"), {"resize": 224})
        fitted, scored = args.calibration, args.labelled
    samples = read_data(fitted, model).train.shuffled(0).first(_EXAMPLES)
    unlabelled = TensorDataset(next(samples.batches(len(samples)))[0])
    if name.endswith("lowrank"):
        if not (path := args.out / f"{name}.epk").exists():
            edgepack.save(compress_with_plan(model, "lowrank", flops=0.5, data=unlabelled).model, path)
        model = open_model(path)
    if not (path := args.out / f"{name}-int8.epk").exists() or "seconds" not in row:
        start = time.process_time()
        result = compress_with_plan(model, "int8", data=unlabelled)
        edgepack.save(result.model, path)
        result.plan.save(path.with_suffix(".plan.json"))
        row |= {"seconds": time.process_time() - start, "int8_macs": result.plan.figures["int8_macs"]}
        row |= {"error": result.agreement.relative_error, "int8": None}
        yield
    for kind, source, board in (("int8", path, "host"), ("float", model, None)):
        if row.get(kind) is None:
            row[kind] = edgepack.evaluate(source, scored, board=board).top1
            yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--cifar", help="with train and test folders")
    parser.add_argument("--checkpoint", help="ResNet-56's weights")
    parser.add_argument("--labelled", help="ImageNet pictures to score on, a folder for each class")
    parser.add_argument("--calibration", help="other pictures, which need no labels")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    for name in args.models:
        needed = ("cifar", "checkpoint") if name.startswith("resnet56") else ("labelled", "calibration")
        if not all(getattr(args, option) for option in needed):
            parser.error(f"{name} needs --{needed[0]} and --{needed[1]}")

    path = args.out / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for name in args.models:
        for _ in measure(name, args, results.setdefault(name, {})):
            write_atomic(path, json.dumps(results, indent=1))
    header = ["Model", "float32", "int8", "Change", "MACs in int8", "Relative error", "CPU time"]
    rows = [
        [
            title,
            *(f"{100 * row[kind]:.2f}" for kind in ("float", "int8")),
            f"{100 * (row['int8'] - row['float']):+.2f}",
            f"{row['int8_macs']:.2%}",
            f"{row['error']:.3f}",
            f"{row['seconds']:.0f} s",
        ]
        for name, title in MODELS.items()
        if (row := results.get(name, {})).get("float")
    ]
    print(markdown("Top-1 in %", header, rows))


if __name__ == "__main__":
    main()
