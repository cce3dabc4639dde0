"""Build networks written by others for both ARM ISAs, dense and low-rank, and check their outputs under QEMU.

    python -m benchmarks.architectures DIR [NAME...]

DIR is what `architectures_export.py` wrote. A dense program is compared with the outputs that the original
network gave in its own environment, and a low-rank one with the compressed model in PyTorch. The table
goes to stdout as Markdown; the exit status is 1 if anything failed.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import edgepack
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job
from edgepack.graph.counts import total_macs
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.timing import price
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

TOLERANCE = 1e-4
"""Of the largest reference value in each output."""


@dataclass(frozen=True)
class Outcome:
    instructions: int
    error: float
    costliest: str
    generic: float
    """The share of the estimated time that goes to kernels with no schedule."""


def relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    if [array.shape for array in outputs] != [array.shape for array in expected]:
        raise EdgepackError("the outputs have other shapes than the reference")
    error = float(np.max([abs(a - b).max() / abs(b).max() for a, b in zip(outputs, expected, strict=True)]))
    if not error <= TOLERANCE:
        raise EdgepackError(f"the output is off by {error:.1e} of its largest value")
    return error


def in_pytorch(model: Model, x: np.ndarray) -> list[np.ndarray]:
    with torch.no_grad():
        outputs = model.module(torch.from_numpy(x))
    return [output.numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]


def on_board(model: Model, board: str, x: np.ndarray, expected: list[np.ndarray]) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        bundle = edgepack.build(model, board, Path(folder, "bundle"), library=False)
        job = Job(bundle.program, [x], len(expected), threads=1)
        result = QemuRunner(profile := load_profile(board)).run(job)
    assert result.kernel_counts is not None
    shares: dict[str, int] = {}
    for kernel, counts in zip(bundle.manifest.kernels, result.kernel_counts, strict=True):
        if not kernel.macs:
            shares[kernel.kernel] = shares.get(kernel.kernel, 0) + counts.instructions
    total = sum(counts.instructions for counts in result.kernel_counts)
    largest = sorted(shares, key=shares.__getitem__, reverse=True)[:4]
    costliest = ", ".join(f"{name} {shares[name] / total:.0%}" for name in largest)
    times = np.array([price(profile, counts.usage).ms for counts in result.kernel_counts])
    generic = times[[kernel.kernel.startswith("generic_") for kernel in bundle.manifest.kernels]].sum()
    return Outcome(total, relative_error(result.outputs, expected), costliest, generic / times.sum())


def row(path: Path, boards: Sequence[str], flops: float) -> list[str]:
    """The cells of one architecture. One that failed begins with "failed"."""
    reference = np.load(path.with_suffix(".npz"))
    x = reference["input"]
    expected = [reference[f"output{index}"] for index in range(len(reference.files) - 2)]
    dense = open_model(path)
    errors = [relative_error(in_pytorch(dense, x), expected)]
    with tempfile.TemporaryDirectory() as folder:  # through a file, as a user's compressed model goes
        edgepack.save(edgepack.compress(dense, flops=flops, plain=True), Path(folder, "lowrank.epk"))
        lowrank = open_model(Path(folder, "lowrank.epk"))
    cells = [f"`{path.name}`", str(reference["library"]).split()[0], "x".join(map(str, x.shape[2:]))]
    generic = []
    for form, model, outputs in (("dense", dense, expected), ("low-rank", lowrank, in_pytorch(lowrank, x))):
        macs = total_macs(model.graph)
        cells.append(f"{macs / 1e6:.0f}")
        for board in boards:
            try:
                outcome = on_board(model, board, x, outputs)
            except EdgepackError as error:
                note(f"{path.stem}, {form}, {board}: {error}")
                cells.append("failed")
                continue
            note(f"{path.stem}, {form}, {board}: costliest kernels without MACs: {outcome.costliest}")
            errors.append(outcome.error)
            generic += [f"{outcome.generic:.0%}"] * (model is dense)
            cells.append(f"{outcome.instructions / macs:.2f}")
    return [*cells, " / ".join(generic), f"{max(errors):.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help="all that are there if none is given")
    parser.add_argument("--boards", nargs="*", default=["odroid", "pi4"], help="none checks PyTorch alone")
    parser.add_argument("--flops", type=float, default=0.7, help="the share of MACs that low-rank keeps")
    arguments = parser.parse_args()
    paths = sorted(path for path in arguments.directory.glob("*") if path.suffix in (".pt2", ".onnx"))
    paths = [path for path in paths if path.stem in arguments.names or not arguments.names]
    if not paths or set(arguments.names) - {path.stem for path in paths}:
        parser.error(f"{arguments.directory} lacks those models; run architectures_export.py first")

    per_mac = [f"`{board}`" for board in arguments.boards]
    header = ["Model", "From", "Input", "Dense MMACs", *per_mac, "Low-rank MMACs", *per_mac]
    header += ["Dense time with no schedule", "Largest error"]
    print("| " + " | ".join(header) + " |\n|" + "---|" * 3 + "---:|" * (len(header) - 3), flush=True)
    failed = False
    for path in paths:
        try:
            cells = row(path, arguments.boards, arguments.flops)
        except EdgepackError as error:
            note(f"{path.stem}: {error}")
            cells = [f"`{path.name}`", "failed"]
        failed |= "failed" in cells
        print("| " + " | ".join(cells) + " |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
