"""Timing programs against each other on this machine, in turns, so that all meet the same disturbances."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgepack.boards.local import LocalRunner, benchmark_lock
from edgepack.boards.runner import Job
from edgepack.compiler import link
from edgepack.compiler.assemble import assemble
from edgepack.compiler.steps import Network
from edgepack.graph.graph import Graph
from edgepack.hardware.core import Core
from edgepack.hardware.profile import Profile
from edgepack.measure.latency import LatencyModel

_TURN_MS = 40


def compiled_job(network: Network, profile: Profile, program: Path) -> Job:
    link.link(assemble(network, Core.of(profile), quiet=True), profile, program)
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for _, shape, _ in network.inputs]
    return Job(program, inputs, len(network.outputs))


def job_for(model: LatencyModel, graph: Graph, program: Path) -> Job:
    """Return a job that is for timing alone, so the graph's weights may be blank."""
    network = model.lower(graph)
    runs = int(np.clip(_TURN_MS / sum(model.network_ms(network)), 3, 50))
    return replace(compiled_job(network, model.profile, program), threads=model.threads, runs=runs, warmup=2)


def time_in_turns(profile: Profile, jobs: Sequence[Job], turns: int = 7) -> list[list[float]]:
    """Return each job's median time in each turn, in milliseconds."""
    runner = LocalRunner(profile)
    with benchmark_lock():
        rows = [[statistics.median(runner.run(job).samples_ms) for job in jobs] for _ in range(turns)]
    return [list(column) for column in zip(*rows, strict=True)]


def undisturbed_ms(turns: Sequence[float]) -> float:
    """Return the median of the three quickest turns, since other work only ever adds time."""
    return statistics.median(sorted(turns)[:3])


def is_disturbed(turns: Sequence[float]) -> bool:
    return statistics.median(turns) > 1.15 * min(turns)
