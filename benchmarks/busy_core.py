"""What one busy core costs a program on two threads, measured on an otherwise idle host.

    python -m benchmarks.busy_core [BUNDLE ...]

An endless loop runs beside it, first wherever Linux puts them all. Then each thread is held to a CPU, and the
loop shares the main thread's or the worker's, as on a board whose every core is taken.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks import compare, tables
from benchmarks.ours import model_of
from benchmarks.workloads import WORKLOADS
from edgepack.deployment.build import build
from edgepack.formats.bundle import Bundle, open_bundle

TURNS, TURN_MS = 5, 200


@contextlib.contextmanager
def busy(cpus: list[int]) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
        try:
            os.sched_setaffinity(loop.pid, cpus)
            yield
        finally:
            loop.kill()


def mean_ms(bundle: Bundle, cpus: list[list[int]], runs: int, folder: Path) -> float:
    """With a thread on each set of CPUs. A median would hide the inferences that lose a time slice."""
    np.save(folder / "x.npy", np.zeros(bundle.manifest.input_shapes[0], np.float32))
    options = ["--input=x.npy", "--output=y.npy", f"--threads={len(cpus)}", f"--runs={runs}", "--warmup=3"]
    with subprocess.Popen([bundle.program.absolute(), *options], cwd=folder, stdout=subprocess.PIPE) as run:
        while len(threads := sorted(map(int, os.listdir(f"/proc/{run.pid}/task")))) < len(cpus):
            if run.poll() is not None:
                break
        for thread, own in zip(threads, cpus, strict=True):
            os.sched_setaffinity(thread, own)
        return statistics.mean(json.loads(run.communicate()[0])["samples_ms"])


def main(
    folders: Annotated[list[Path] | None, typer.Argument(help="Default: two ResNets in int8.")] = None,
) -> None:
    """Time host bundles of one input and one output, in turns, with and without a busy core."""
    both = sorted(os.sched_getaffinity(0))[:2]
    apart = [[cpu] for cpu in both]
    with tempfile.TemporaryDirectory() as name:
        folder, names = Path(name), ("resnet56", "resnet18")
        bundles = {str(each): open_bundle(each) for each in folders or []} or {
            each: build(model_of(WORKLOADS[each], "int8"), "host", folder / each, library=False)
            for each in names
        }
        runs = {each: 3 + int(TURN_MS / mean_ms(bundles[each], [both], 20, folder)) for each in bundles}
        turns: dict[str, list[list[float]]] = {each: [] for each in bundles}
        for each in [*bundles] * TURNS:
            times = [mean_ms(bundles[each], [both] * count, runs[each], folder) for count in (1, 2)]
            for loop, threads in [(both, [both, both]), *((cpu, apart) for cpu in apart)]:
                with busy(loop):
                    times.append(mean_ms(bundles[each], threads, runs[each], folder))
            turns[each].append(times)
    rows = [[each, *(f"{ms:.2f}" for ms in np.median(times, 0))] for each, times in turns.items()]
    header = [
        "Program",
        "One thread",
        "Two",
        "Two, and a busy process",
        "On the main thread's CPU",
        "On the worker's",
    ]
    print(tables.markdown(f"Measured mean ms, the median of {TURNS} turns", header, rows), end="")


if __name__ == "__main__":
    compare.run(main)
