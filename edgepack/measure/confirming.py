"""Trying tuning records in whole networks, where other layers have left their data in the caches."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job, Runner
from edgepack.compiler import link
from edgepack.compiler.assemble import assemble
from edgepack.compiler.lowering import lower
from edgepack.compiler.steps import Network
from edgepack.compiler.tuning import Record, Tuning
from edgepack.graph.graph import Graph
from edgepack.hardware.core import Core
from edgepack.measure.full_clock import run_at_full_clock

_RUNS = 30


def _call_ms(runner: Runner, core: Core, network: Network) -> list[float]:
    rng, dtypes = np.random.default_rng(0), [dtype for *_, dtype in network.inputs]
    inputs = [rng.random(shape).astype(dtype.array) for _, shape, dtype in network.inputs]
    with tempfile.TemporaryDirectory(prefix="edgepack-tune-") as folder:
        link.link(assemble(network, core, quiet=True), runner.profile, program := Path(folder) / "run")
        is_timed = runner.timing == "measured"
        runs, warmup = (_RUNS, 3) if is_timed else (1, 1)
        job = Job(program, inputs, len(network.outputs), core.count, runs, warmup, input_dtypes=dtypes)
        if is_timed:
            return run_at_full_clock(runner, job, runner.conditions()).kernel_ms
        return QemuRunner(core.costs.profile, dry=True).run(job).kernel_ms


def confirmed(
    runner: Runner, core: Core, graphs: Iterable[Graph], records: Mapping[str, Record]
) -> dict[str, Record]:
    """Return the records with what their layers gain in these networks.

    Where that is nothing, the default takes the record's place. One that no network uses stays as it is.
    """
    winners = {key: each for key, each in records.items() if each.schedule}
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for graph in graphs if winners else ():
        networks = [lower(graph, core, Tuning(core, own)) for own in ({}, winners)]
        if any(step.tuned for step in networks[1].steps):
            for step, *times in zip(
                networks[1].steps, *(_call_ms(runner, core, each) for each in networks), strict=True
            ):
                if step.tuned and step.chain:
                    totals[step.chain.key] += times
    found = dict(records)
    for key, (before, after) in totals.items():
        gain = round(float(before / max(after, 1e-9)), 3)
        found[key] = records[key].model_copy(
            update={"gain": gain} if gain > 1 else {"gain": 1.0, "schedule": None}
        )
    return found
