"""Building a candidate: for the board, to time it, and for this machine, to score it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from edgepack.boards.emulator import require_counting
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job
from edgepack.boards.select import Target, find_target
from edgepack.data.joined import inputs_of
from edgepack.data.samples import Samples
from edgepack.deployment.build import build
from edgepack.deployment.evaluate import program_predictions
from edgepack.deployment.trial import Trial
from edgepack.formats.bundle import Bundle
from edgepack.formats.frontier import Cost
from edgepack.hardware.host import host_is_supported
from edgepack.measure.latency import LatencyModel
from edgepack.models.model import Model
from edgepack.training.evaluation import Comparison, Evaluator
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note, step


class CandidateTimer:
    def __init__(self, target: Target, threads: int | None) -> None:
        self.target, profile = target, target.profile
        self.timing: Literal["modelled", "estimated", "measured"] = "measured"
        if target.hosts:  # Also a fault in reaching it should show before the search.
            with target.open() as runner:
                profile = runner.profile
        assert profile
        self.profile, self.costs = profile, LatencyModel.load(profile, target.threads_on(profile, threads))
        self._scorer = find_target("host", emulate=True) if host_is_supported() else target
        if not (target.hosts or profile.is_native):
            self.timing = "estimated"
            try:
                require_counting(profile)
            except EdgepackError as error:
                if not host_is_supported():
                    raise
                note(f"Times are only modelled, and may be 30% too short: {error}")
                self.timing = "modelled"

    @contextmanager
    def built(self, model: Model, check: bool = False) -> Iterator[Bundle]:
        with tempfile.TemporaryDirectory(prefix="edgepack-optimize-") as folder:
            yield build(
                model,
                self.profile,
                Path(folder, "bundle"),
                threads=self.costs.threads,
                library=False,
                check=check,
            )

    def cost(self, model: Model, bundle: Bundle, samples: Samples) -> Cost:
        batch = samples.first(1).example()[0].repeat_interleave(model.input_shapes[0][0], 0)
        inputs, threads = [each.contiguous().numpy() for each in inputs_of(batch)], self.costs.threads
        if self.timing == "modelled":
            ms = self.costs.total_ms(model.graph)
        elif self.timing == "estimated":
            with step("Counting its work under QEMU"):
                job = Job.of(bundle, inputs, threads=threads, trace=False)
                ms = QemuRunner(self.profile, dry=True).run(job).samples_ms[0]
        else:
            with self.target.open() as runner, step(f"Timing it on {runner.host or 'this machine'}"):
                ms = Trial(model, inputs, threads).run(runner, bundle)[0].latency_ms
        return Cost(ms=ms, bytes=bundle.program.stat().st_size, macs=bundle.manifest.macs)

    def compare(self, model: Model, *evaluators: Evaluator) -> list[Comparison]:
        """How the model's program does on each one's examples. Its integers are the same on every board."""
        with tempfile.TemporaryDirectory() as folder, self._scorer.open(count=False) as runner:
            bundle = build(model, runner.profile, Path(folder, "bundle"), library=False, check=False)
            return [each.compare(program_predictions(bundle, runner, each.samples)) for each in evaluators]
