"""edgepack against ncnn and ONNX Runtime, on the same models in one run. Prints Markdown tables.

    python -m benchmarks.compare [--board pi4] [--workload resnet56] [--reuse-peer-counts]

ARM boards are counted under QEMU on one thread; the host is timed. Every output is checked against PyTorch.
"""

import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks import peers, tables
from benchmarks.convert import Converted, convert
from benchmarks.workloads import WORKLOADS
from edgepack.boards.local import LocalRunner
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Counts, Job, Result, Runner
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.profile import Profile
from edgepack.util.errors import EdgepackError
from edgepack.util.files import cache_dir, write_atomic
from edgepack.util.progress import note

HOST_THREADS = (1, 2)
WARMUP, RUNS = 5, 20


class Contest:
    """One workload, built and converted as it is needed."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.workload, self.folder = name, WORKLOADS[name], folder / name
        self.folder.mkdir()

    @cached_property
    def _converted(self) -> Converted:
        return convert(self.workload)

    def peers_on(self, profile: Profile) -> list[str]:
        names = [peer for peer, _ in peers.entrants(profile) if peer in ("ncnn", "onnxruntime")]
        return list(dict.fromkeys(names)) if self.workload.peers else []

    def count_peer(self, peer: str, profile: Profile, reuse: bool) -> Counts:
        facts = [peer, peers.VERSIONS[peer], self.name, profile.isa, profile.core, profile.llc_bytes]
        path = cache_dir("peers") / "counts" / f"{'-'.join(map(str, facts))}.json"
        if reuse and path.exists():
            return Counts(**json.loads(path.read_text())["counts"])
        task = self._converted.task(peer)
        self._converted.check(task, peers.emulate(task, profile).outputs)
        counts = peers.count(task, profile)
        write_atomic(path, json.dumps({"version": 1, "counts": asdict(counts)}))
        return counts

    def time_peer(self, peer: str, threads: int) -> list[float]:
        task = self._converted.task(peer, threads=threads)
        report = peers.time_on_host(task, WARMUP, RUNS)
        self._converted.check(task, report.outputs)
        return report.samples_ms

    def build(self, profile: Profile, runner: Runner) -> Callable[[int], Result]:
        """A function that runs edgepack's program on so many threads."""
        from edgepack.compiler.verify import verify
        from edgepack.deployment.build import build
        from edgepack.models.sources import open_model

        inputs = [self.workload.example_input()]
        model = open_model(self.workload.create(), example_input=torch.from_numpy(inputs[0]))
        bundle = build(model, profile, Path(tempfile.mkdtemp(dir=self.folder), "bundle"), library=False)

        def run(threads: int) -> Result:
            result = runner.run(Job(bundle.program, inputs, 1, threads, RUNS, WARMUP, bundle.manifest.traced))
            verify(model, inputs, result.outputs, result.trace)
            return result

        return run

    def count(self, profile: Profile) -> Counts:
        calls = self.build(profile, QemuRunner(profile))(1).kernel_counts or []
        return Counts(
            sum(call.instructions for call in calls),
            sum(call.traffic_bytes or 0 for call in calls),
        )


def counted_tables(contests: list[Contest], profile: Profile, reuse: bool) -> str:
    instructions: tables.Figures = defaultdict(dict)
    traffic: tables.Figures = defaultdict(dict)
    for contest in contests:
        note(f"Counting {contest.name} on {profile.name}")
        counts = {peer: contest.count_peer(peer, profile, reuse) for peer in contest.peers_on(profile)}
        for engine, count in ({"edgepack": contest.count(profile)} | counts).items():
            instructions[contest.name][engine] = count.instructions / 1e6
            traffic[contest.name][engine] = (count.traffic_bytes or 0) / 1e6
    return tables.ratios(f"{profile.name}: millions of instructions", instructions) + tables.ratios(
        f"{profile.name}: MB of last-level cache traffic", traffic
    )


def timed_tables(contests: list[Contest], profile: Profile, rounds: int) -> str:
    """The engines take turns, so that a busy spell on the machine falls on all of them."""
    entrants: dict[tuple[str, str], Callable[[int], list[float]]] = {}
    for contest in contests:
        run = contest.build(profile, LocalRunner(profile))
        entrants[contest.name, "edgepack"] = partial(lambda run, threads: run(threads).samples_ms, run)
        for peer in contest.peers_on(profile):
            entrants[contest.name, peer] = partial(contest.time_peer, peer)
    samples: dict[tuple[int, str, str], list[float]] = defaultdict(list)
    load = os.getloadavg()[0]
    for turn in range(rounds):
        note(f"Timing on the host, round {turn + 1} of {rounds}")
        for (name, engine), measure in entrants.items():
            for threads in HOST_THREADS:
                samples[threads, name, engine] += measure(threads)
    medians: dict[int, tables.Figures] = {threads: defaultdict(dict) for threads in HOST_THREADS}
    for (threads, name, engine), values in samples.items():
        medians[threads][name][engine] = statistics.median(values)
    gains = {
        name: {engine: ms / medians[2][name][engine] for engine, ms in row.items()}
        for name, row in medians[1].items()
    }
    titles = {1: "one thread", 2: "two threads"}
    timed = [
        tables.ratios(f"host ({profile.core}): median ms, {titles[n]}", medians[n]) for n in HOST_THREADS
    ]
    timed.append(tables.plain("host: speed-up from a second thread", gains))
    return "".join(timed) + f"Load average before timing: {load:.1f}, on {os.cpu_count()} CPUs.\n\n"


def main(
    board: Annotated[
        list[str] | None, typer.Option(help="Repeatable. Default: pi4, odroid and host.")
    ] = None,
    workload: Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(WORKLOADS)}.")] = None,
    reuse_peer_counts: Annotated[
        bool, typer.Option(help="Take the peers' counts from earlier runs.")
    ] = False,
    rounds: Annotated[int, typer.Option(min=1, help=f"Turns on the host, of {RUNS} inferences each.")] = 5,
) -> None:
    """Compare edgepack with ncnn and ONNX Runtime. Installs them in edgepack's cache folder."""
    chosen = set(workload or WORKLOADS)
    if unknown := sorted(chosen - set(WORKLOADS)):
        raise EdgepackError(f"unknown workload {unknown[0]!r}; choose among {', '.join(WORKLOADS)}")
    chosen |= {WORKLOADS[name].rival or name for name in chosen}
    profiles = [load_profile(name) for name in board or ["pi4", "odroid", "host"]]
    with tempfile.TemporaryDirectory(prefix="edgepack-compare-") as folder:
        contests = [Contest(name, Path(folder)) for name in WORKLOADS if name in chosen]
        for profile in profiles:
            if profile.qemu_cpu is None:
                print(timed_tables(contests, profile, rounds), end="", flush=True)
            else:
                print(counted_tables(contests, profile, reuse_peer_counts), end="", flush=True)


if __name__ == "__main__":
    try:
        typer.run(main)
    except EdgepackError as error:
        sys.exit(f"error: {error}")
