"""edgepack against ncnn, LiteRT, XNNPACK and ONNX Runtime, on the same models. Prints Markdown tables.

    python -m benchmarks.compare [--board pi4] [--workload resnet56] [--bundles FOLDER]

ARM boards are estimated from counts under QEMU, which are kept in the cache; the host is timed. Every output
is checked against PyTorch, unless --no-check is given.
"""

import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks import counts, peers, tables
from benchmarks.convert import Converted, convert
from benchmarks.ours import model_of
from benchmarks.sysroot import remembered
from benchmarks.tables import PEER_NAMES, PRECISIONS, Entrant, Figures
from benchmarks.workloads import COMPARED
from edgepack.boards.local import LocalRunner
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job, Runner
from edgepack.compiler.verify import verify
from edgepack.deployment.build import build
from edgepack.formats.bundle import Bundle, open_bundle
from edgepack.hardware import timing
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.profile import Profile
from edgepack.util.digests import digest
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

BOARDS = ["pi3", "pi4", "pi5", "odroid", "host"]
THREADS = 4
WARMUP, RUNS = 5, 20


@dataclass(frozen=True)
class Choice:
    """Who takes part."""

    engines: Sequence[str]
    precisions: Sequence[str]
    bundles: Path | None
    threads: Sequence[int] = (1, THREADS)
    check: bool = True

    def threads_on(self, profile: Profile) -> list[int]:
        return sorted({min(count, profile.cores) for count in self.threads})


class Contest:
    """One workload, built and converted as it is needed."""

    def __init__(self, name: str, choice: Choice, folder: Path) -> None:
        self.name, self.workload, self.choice, self.folder = name, COMPARED[name], choice, folder
        self.inputs = [self.workload.example_input()]
        self._model = cache(partial(model_of, self.workload))

    @cached_property
    def converted(self) -> Converted:
        return convert(self.workload)

    def tasks(self, profile: Profile) -> dict[Entrant, peers.Task]:
        return {
            Entrant(peer, precision): self.converted.task(peer, precision)
            for peer, precision in peers.entrants(profile)
            if self.workload.peers and peer in self.choice.engines and precision in self.choice.precisions
        }

    def bundles(self, profile: Profile) -> dict[Entrant, dict[int, Bundle]]:
        """By the threads that each is built for. edgepack runs in each precision that a peer does, and a
        binary network only as it is."""
        found, threads = {}, self.choice.threads_on(profile)
        raced = {precision for _, precision in peers.entrants(profile)} if self.workload.peers else {"fp32"}
        for precision in self.choice.precisions if "edgepack" in self.choice.engines else ():
            if precision in raced:
                out, model = self.folder / profile.name / self.name / precision, self._model(precision)
                found[Entrant("edgepack", precision)] = {
                    count: build(model, profile, out / str(count), threads=count, library=False, check=False)
                    for count in threads
                }
        if (folder := self.choice.bundles) and (folder / profile.name / self.name).exists():
            found[Entrant(f"`{folder.name}`")] = dict.fromkeys(
                threads, open_bundle(folder / profile.name / self.name)
            )
        return found

    def run(self, entrant: Entrant, bundles: dict[int, Bundle], runner: Runner, threads: int) -> list[float]:
        """The milliseconds of each inference, if the runner takes any, once the outputs are found right."""
        bundle = bundles[threads]
        result = runner.run(Job.of(bundle, self.inputs, threads=threads, runs=RUNS, warmup=WARMUP))
        verify(
            self._model(entrant.precision),
            self.inputs,
            result.outputs,
            result.trace,
            bundle.manifest.in_halves,
        )
        return result.samples_ms

    def time_peer(self, task: peers.Task, threads: int) -> list[float]:
        report = peers.time_on_host(replace(task, threads=threads), WARMUP, RUNS)
        self.converted.check(task, report.outputs)
        return report.samples_ms

    def check_own(self, entrant: Entrant, bundles: dict[int, Bundle], profile: Profile, threads: int) -> None:
        """Once for each program."""
        key, runner = (
            digest(bundles[threads].manifest.sha256, profile.qemu_cpu),
            QemuRunner(profile, count=False),
        )
        remembered(f"checked-{key}", lambda: json.dumps(self.run(entrant, bundles, runner, threads)))

    def check_peer(self, task: peers.Task, profile: Profile) -> tuple[float, bool]:
        """The peer's error under QEMU, and whether it left XNNPACK. A count skips the arithmetic."""

        def compute() -> str:
            report = peers.emulate(replace(task, warmup=0), profile)
            return json.dumps([report.outputs.tolist(), report.outside_xnnpack])

        outputs, outside_xnnpack = json.loads(remembered(f"outputs-{peers.run_key(task, profile)}", compute))
        return self.converted.check(task, torch.tensor(outputs).numpy()), outside_xnnpack


def _times(title: str, board: str, figures: Figures) -> str:
    return tables.plain(f"{board}: {title}", figures) + tables.ratios(board, figures)


def _sizes(board: str, sizes: Figures) -> str:
    return tables.plain(f"{board}: MB of edgepack's programs", sizes) if sizes else ""


def _megabytes(bundles: dict[int, Bundle]) -> list[float]:
    return [bundle.program.stat().st_size / 1e6 for bundle in bundles.values()]


def estimated_tables(contests: list[Contest], profile: Profile, choice: Choice) -> str:
    threads = choice.threads_on(profile)
    times: Figures = defaultdict(dict)
    traffic: Figures = defaultdict(dict)
    sizes: Figures = defaultdict(dict)
    errors: dict[str, float] = defaultdict(float)
    outside: dict[str, None] = {}
    for contest in contests:
        usages = {}
        for entrant, bundles in contest.bundles(profile).items():
            note(f"Counting {entrant} on {contest.name} for {profile.name}")
            for count in threads if choice.check else ():
                contest.check_own(entrant, bundles, profile, count)
            usages[entrant] = [
                counts.count(bundles[count], contest.inputs, profile, count) for count in threads
            ]
            sizes[contest.name][entrant] = _megabytes(bundles)
        for entrant, task in contest.tasks(profile).items():
            note(f"Counting {entrant} on {contest.name} for {profile.name}")
            if choice.check:
                error, outside_xnnpack = contest.check_peer(task, profile)
                errors[entrant.precision] = max(errors[entrant.precision], error)
                outside |= {contest.name: None} if outside_xnnpack else {}
            usages[entrant] = [peers.count(replace(task, threads=count), profile) for count in threads]
        for entrant, counted in usages.items():
            times[contest.name][entrant] = [timing.price(profile, each).ms for each in counted]
            traffic[contest.name][entrant] = [each.traffic_bytes / 1e6 for each in counted]
    on = f"on {' / '.join(map(str, threads))} threads"
    text = _times(f"estimated ms {on}", profile.name, times)
    text += tables.plain(f"{profile.name}: simulated MB to and from memory {on}", traffic)
    text += _sizes(profile.name, sizes) + "The outputs were not checked.\n\n" * (not choice.check)
    if errors:
        largest = ", ".join(f"{error:.2g} in {precision}" for precision, error in errors.items())
        text += f"The peers' largest relative errors from PyTorch: {largest}.\n\n"
    if outside:
        text += f"LiteRT ran some or all of these without XNNPACK: {', '.join(outside)}.\n\n"
    return text


def timed_tables(contests: list[Contest], profile: Profile, choice: Choice, rounds: int) -> str:
    """The engines take turns, so that a busy spell on the machine falls on all of them."""
    threads = choice.threads_on(profile)
    sizes: Figures = defaultdict(dict)
    timers: dict[tuple[str, Entrant], Callable[[int], list[float]]] = {}
    for contest in contests:
        for entrant, bundles in contest.bundles(profile).items():
            timers[contest.name, entrant] = partial(contest.run, entrant, bundles, LocalRunner(profile))
            sizes[contest.name][entrant] = _megabytes(bundles)
        for entrant, task in contest.tasks(profile).items():
            timers[contest.name, entrant] = partial(contest.time_peer, task)
    samples: dict[tuple[str, Entrant, int], list[float]] = defaultdict(list)
    load = os.getloadavg()[0]
    for turn in range(rounds):
        note(f"Timing on the host, round {turn + 1} of {rounds}")
        for (name, entrant), measure in timers.items():
            for count in threads:
                samples[name, entrant, count] += measure(count)
    medians: Figures = defaultdict(dict)
    for name, entrant in timers:
        medians[name][entrant] = [statistics.median(samples[name, entrant, count]) for count in threads]
    title = f"measured median ms on {' / '.join(map(str, threads))} threads"
    text = _times(title, f"host ({profile.core})", medians) + _sizes("host", sizes)
    return text + f"Load average before timing: {load:.1f}, on {os.cpu_count()} CPUs.\n\n"


def chosen(kind: str, given: list[str] | None, known: Sequence[str]) -> list[str]:
    """Those given, or all."""
    if unknown := [name for name in given or [] if name not in known]:
        raise EdgepackError(f"unknown {kind} {unknown[0]!r}; choose among {', '.join(known)}")
    return given or list(known)


def with_rivals(workloads: list[str] | None) -> list[str]:
    names = chosen("workload", workloads, list(COMPARED))
    return [name for name in COMPARED if any(name in (each, COMPARED[each].rival) for each in names)]


ENGINES = ["edgepack", *PEER_NAMES]
Boards = Annotated[list[str] | None, typer.Option(help=f"Repeatable. Default: {', '.join(BOARDS)}.")]
Workloads = Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(COMPARED)}.")]


def main(
    board: Boards = None,
    workload: Workloads = None,
    engine: Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(ENGINES)}.")] = None,
    precision: Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(PRECISIONS)}.")] = None,
    bundles: Annotated[
        Path | None, typer.Option(help="Adds the programs in FOLDER/BOARD/WORKLOAD; see benchmarks.bundles.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help=f"Turns on the host, of {RUNS} inferences each.")] = 5,
    threads: Annotated[list[int] | None, typer.Option(min=1, help="Repeatable. Default: 1 and 4.")] = None,
    check: Annotated[bool, typer.Option(help="Under QEMU, the outputs cost more than the counts.")] = True,
) -> None:
    """Compare edgepack with its peers. Installs them in edgepack's cache folder."""
    choice = Choice(
        chosen("engine", engine, ENGINES),
        chosen("precision", precision, PRECISIONS),
        bundles and bundles.resolve(),
        threads or Choice.threads,
        check,
    )
    names, profiles = with_rivals(workload), [load_profile(name) for name in board or BOARDS]
    with tempfile.TemporaryDirectory(prefix="edgepack-compare-") as folder:
        contests = [Contest(name, choice, Path(folder)) for name in names]
        for profile in profiles:
            if profile.qemu_cpu is None:
                print(timed_tables(contests, profile, choice, rounds), end="", flush=True)
            else:
                print(estimated_tables(contests, profile, choice), end="", flush=True)


def run(command: Callable[..., None]) -> None:
    # Or the last bits of the weights, and so the cache's keys, vary with the threads.
    torch.set_num_threads(1)
    try:
        typer.run(command)
    except EdgepackError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    run(main)
