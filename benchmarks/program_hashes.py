"""The SHA-256 of built programs, to show that a change to the code changes no program.

    python -m benchmarks.program_hashes > before.txt
    python -m benchmarks.program_hashes | diff before.txt -

The models cover every form and every family of kernel, on each instruction set.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

import edgepack
from benchmarks.workloads import WORKLOADS

STORED = Path(__file__).parents[1] / "tests/released"


def models() -> Iterator[tuple[str, object, tuple[int, ...] | None]]:
    for name in ("dense", "lowrank", "split", "basis", "binary", "dct"):
        yield name, STORED / f"version1/{name}.epk", None
    for name in ("int8", "lowrank-int8", "int8-dct", "fp16", "ssd"):
        yield name, STORED / f"version2/{name}.epk", None
    for name in ("resnet20", "binary_nin", "edsr_small"):
        yield name, name, None
    for name in ("resnet56-lowrank", "basis-layer"):
        yield name, WORKLOADS[name].create(), WORKLOADS[name].shape
    torch.manual_seed(0)
    yield "mobilenet_v2", WORKLOADS["mobilenet_v2"].create(), (1, 3, 64, 64)
    torch.manual_seed(0)
    sparse = nn.Conv2d(64, 64, 3, padding=1)
    packed = edgepack.compress(
        nn.Sequential(nn.Conv2d(8, 64, 1), sparse),
        "dct",
        ratio=20,
        density=0.02,
        shape=(1, 8, 32, 32),
        plain=True,
    )
    yield "dct-sparse", packed, None


def main() -> None:
    for name, model, shape in models():
        for board in ("pi4", "odroid", "pi3", "host"):
            with tempfile.TemporaryDirectory() as folder:
                manifest = edgepack.build(
                    model, board, folder, shape=shape, library=False, check=False
                ).manifest
            print(manifest.sha256, board, name, flush=True)


if __name__ == "__main__":
    main()
