"""One workload in every engine of a comparison, with the checks of what each makes of it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import torch

from benchmarks import peers
from benchmarks.convert import Converted, convert
from benchmarks.ours import model_of
from benchmarks.sysroot import remembered
from benchmarks.tables import Entrant
from benchmarks.workloads import COMPARED
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job, Result, Runner
from edgepack.compiler.verify import verify
from edgepack.deployment.build import build
from edgepack.formats.bundle import Bundle, open_bundle
from edgepack.hardware.profile import Profile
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

    def bundles(self, profile: Profile, threads: Sequence[int]) -> dict[Entrant, dict[int, Bundle]]:
        """By the threads that each is built for. edgepack runs in each precision that a peer does, and a
        binary network only as it is."""
        found = {}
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

    def check_peer(self, task: peers.Task, profile: Profile) -> tuple[float, bool]:
        """The peer's error under QEMU, and whether it left XNNPACK. A count skips the arithmetic."""

        def compute() -> str:
            report = peers.emulate(replace(task, warmup=0), profile)
            return json.dumps([report.outputs.tolist(), report.outside_xnnpack])

        outputs, outside_xnnpack = json.loads(remembered(f"outputs-{peers.run_key(task, profile)}", compute))
        return self.converted.check(task, torch.tensor(outputs).numpy()), outside_xnnpack
