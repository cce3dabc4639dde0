"""edgepack's estimated time for a network or a single layer, by kernel call. Prints Markdown.

    python -m benchmarks.calls MODEL... [--board pi4] [--threads 4] [--method int8] [--static]

MODEL is a workload of `benchmarks.compare`, anything that `edgepack build` takes, or a convolution with a
ReLU, as `conv:INPUTS,OUTPUTS,KERNEL,STRIDE,SIZE[,GROUPS]`.
"""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.compare import run
from benchmarks.ours import model_of
from benchmarks.tables import markdown
from benchmarks.workloads import COMPARED, single_conv
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job
from edgepack.compiler.sieve import with_sieve
from edgepack.deployment.bundling import write_bundle
from edgepack.hardware.timing import Level, price
from edgepack.measure.latency import LatencyModel
from edgepack.models.heads import find_head
from edgepack.models.inputs import read_inputs
from edgepack.models.model import Model
from edgepack.models.sources import open_model

_COUNTED = "Counted ms", "Pipeline", "Caches", "Memory", "Barriers", "M instructions", "L2 MB", "Memory MB"


def counted(model: Model, costs: LatencyModel, cold: bool, check: bool) -> np.ndarray:
    """`[calls, _COUNTED]`."""
    profile, threads = costs.profile, costs.threads
    with tempfile.TemporaryDirectory(prefix="edgepack-calls-") as folder:
        bundle = write_bundle(model, profile, threads, Path(folder), library=None, tuned=True, check=check)
        job = Job.of(bundle, read_inputs(model), threads=threads, warmup=int(not cold), trace=False)
        counts = QemuRunner(profile, dry=True).run(job).kernel_counts or []
    times = [price(profile, each.usage) for each in counts]
    sizes = [(c.instructions, c.usage.bytes_moved(Level.L2), c.usage.traffic_bytes) for c in counts]
    return np.hstack([[(time.ms, *time) for time in times], np.array(sizes) / 1e6])


def table(name: str, model: Model, costs: LatencyModel, counts: np.ndarray | None, group: bool) -> str:
    # A detector's program runs its heads in the sieve's order.
    network = with_sieve(costs.lower(model.graph), find_head(model))
    figures = np.column_stack([[step.macs / 1e6 for step in network.steps], costs.network_ms(network)])
    figures = figures if counts is None else np.hstack([figures, counts])
    labels = [
        step.kernel.name if group else f"{step.nodes[0].layer} {step.kernel.name}" for step in network.steps
    ]
    sums = [
        (f"{label} x{n}" if n > 1 else label, figures[np.array(labels) == label].sum(axis=0))
        for label, n in Counter(labels).items()
    ]
    rows = [[label, *(f"{x:.3f}" for x in row)] for label, row in [*sums, ("Total", figures.sum(axis=0))]]
    header = ["Call", "M MACs", "Modelled ms", *_COUNTED][: len(rows[0])]
    return markdown(f"{name} on {costs.profile.name}, {costs.threads} threads (estimated)", header, rows)


def main(
    models: list[str],
    board: Annotated[list[str] | None, typer.Option(help="Repeatable. Default: pi4.")] = None,
    threads: Annotated[list[int] | None, typer.Option(help="Repeatable. Default: all cores.")] = None,
    method: Annotated[str, typer.Option(help="Of a workload or a convolution: fp32, fp16 or int8.")] = "fp32",
    static: Annotated[bool, typer.Option(help="The latency model alone: nothing is built or run.")] = False,
    cold: Annotated[
        bool, typer.Option(help="Empty caches, as weights find them in a large network. Twice as quick.")
    ] = False,
    check: Annotated[bool, typer.Option(help="Also compare the outputs with PyTorch's.")] = False,
    group: Annotated[bool, typer.Option(help="Add up the calls of one kernel's name.")] = False,
) -> None:
    """Build for the threads that run, and count one inference under QEMU."""
    for name in models:
        workload = single_conv(name) if name.startswith("conv:") else COMPARED.get(name)
        model = model_of(workload, method) if workload else open_model(name)
        for costs in [LatencyModel.load(each, n) for each in board or ["pi4"] for n in threads or [None]]:
            counts = None if static else counted(model, costs, cold, check)
            print(table(name, model, costs, counts, group), end="", flush=True)


if __name__ == "__main__":
    run(main)
