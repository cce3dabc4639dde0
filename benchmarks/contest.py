"""One network in every engine of a comparison, with the checks of what each makes of it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.convert import Converted, convert
from benchmarks.ours import model_of
from benchmarks.sysroot import remembered
from benchmarks.tables import PEER_NAMES, Entrant
from benchmarks.workloads import workload_named
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job, Result, Runner
from edgepack.compiler.verify import verify
from edgepack.deployment.build import build
from edgepack.formats.bundle import Bundle, open_bundle
from edgepack.hardware.profile import Profile
from edgepack.models.model import Model
from edgepack.util.digests import digest


@dataclass(frozen=True)
class Choice:
    """Who takes part."""

    engines: Sequence[str]
    precisions: Sequence[str]
    bundles: Path | None
    threads: Sequence[int] = (1, 4)
    check: bool = True
    runs: int = 20
    """Timed inferences in a turn."""

    @property
    def warmup(self) -> int:
        return min(5, self.runs)

    def threads_on(self, cores: int) -> list[int]:
        return sorted({min(count, cores) for count in self.threads})


class Contest(ABC):
    """One network, built and converted as it is needed."""

    inputs: list[np.ndarray]
    converted: Converted
    has_peers = True

    def __init__(self, name: str, choice: Choice, folder: Path) -> None:
        self.name, self.choice, self.folder = name, choice, folder
        self._model = cache(self.make_model)

    @abstractmethod
    def make_model(self, precision: str) -> Model: ...

    def peer_entrants(self, profile: Profile) -> list[Entrant]:
        """Those of the chosen precisions, whether or not their engines are chosen."""
        return [
            Entrant(peer, precision, form)
            for peer, precision in peers.entrants(profile)
            if self.has_peers and precision in self.choice.precisions
            for form in self.converted.forms(peer, precision)
        ]

    def own_entrants(self, profile: Profile) -> list[Entrant]:
        """edgepack runs in each precision that a peer does, and a binary network only as it is."""
        raced = {precision for _, precision in peers.entrants(profile)} if self.has_peers else {"fp32"}
        chosen = self.choice.precisions if "edgepack" in self.choice.engines else ()
        return [Entrant("edgepack", precision) for precision in chosen if precision in raced]

    def task(self, entrant: Entrant, profile: Profile) -> peers.Task:
        return self.converted.task(entrant.engine, entrant.precision, form=entrant.form, on=profile)

    def tasks(self, profile: Profile) -> dict[Entrant, peers.Task]:
        if not set(self.choice.engines) & set(PEER_NAMES):
            return {}
        chosen = [each for each in self.peer_entrants(profile) if each.engine in self.choice.engines]
        return {entrant: self.task(entrant, profile) for entrant in chosen}

    def bundle(self, precision: str, profile: Profile, threads: int) -> Bundle:
        out = self.folder / profile.name / self.name / precision / str(threads)
        return build(self._model(precision), profile, out, threads=threads, library=False, check=False)

    def bundles(self, profile: Profile, threads: Sequence[int]) -> dict[Entrant, dict[int, Bundle]]:
        """By the threads that each is built for."""
        found = {
            entrant: {count: self.bundle(entrant.precision, profile, count) for count in threads}
            for entrant in self.own_entrants(profile)
        }
        if (folder := self.choice.bundles) and (folder / profile.name / self.name).exists():
            found[Entrant(f"`{folder.name}`")] = dict.fromkeys(
                threads, open_bundle(folder / profile.name / self.name)
            )
        return found

    def job(self, bundle: Bundle, threads: int) -> Job:
        return Job.of(bundle, self.inputs, threads=threads, runs=self.choice.runs, warmup=self.choice.warmup)

    def check_result(self, entrant: Entrant, bundle: Bundle, result: Result) -> None:
        model = self._model(entrant.precision)
        verify(model, self.inputs, result.outputs, result.trace, bundle.manifest.in_halves)

    def run(self, entrant: Entrant, bundles: dict[int, Bundle], runner: Runner, threads: int) -> list[float]:
        """The milliseconds of each inference, if the runner takes any, once the outputs are found right."""
        result = runner.run(self.job(bundles[threads], threads))
        self.check_result(entrant, bundles[threads], result)
        return result.samples_ms

    def time_peer(self, task: peers.Task, threads: int) -> list[float]:
        report = peers.time_on_host(replace(task, threads=threads), self.choice.warmup, self.choice.runs)
        self.converted.check(task, report.outputs)
        return report.samples_ms

    def check_own(self, entrant: Entrant, bundles: dict[int, Bundle], profile: Profile, threads: int) -> None:
        """Once for each program."""
        key, runner = (
            digest(bundles[threads].manifest.sha256, profile.qemu_cpu),
            QemuRunner(profile, count=False),
        )
        remembered(f"checked-{key}", lambda: json.dumps(self.run(entrant, bundles, runner, threads)))

    def error(self, task: peers.Task, outputs: np.ndarray) -> float:
        return self.converted.error(task, outputs)

    def peer_error(self, task: peers.Task, profile: Profile | None) -> tuple[float, bool]:
        """The peer's relative error, under QEMU or else on this machine, and whether it left XNNPACK."""

        def compute() -> str:
            once = replace(task, warmup=0)
            report = peers.emulate(once, profile) if profile else peers.time_on_host(once, 0, 1)
            return json.dumps([self.error(task, report.outputs), report.outside_xnnpack])

        return tuple(json.loads(remembered(f"error-{peers.run_key(task, profile)}", compute)))


class WorkloadContest(Contest):
    def __init__(self, name: str, choice: Choice, folder: Path) -> None:
        super().__init__(name, choice, folder)
        self.workload = workload_named(name)
        self.inputs, self.has_peers = [self.workload.example_input()], self.workload.peers

    @cached_property
    def converted(self) -> Converted:
        return convert(self.workload)

    def make_model(self, precision: str) -> Model:
        return model_of(self.workload, precision)
