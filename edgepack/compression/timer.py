"""Find a candidate's time on a board: measured there, estimated by a count under QEMU, or else modelled."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from edgepack.boards.emulator import require_counting
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job
from edgepack.boards.select import Target
from edgepack.data.joined import inputs_of
from edgepack.data.samples import Samples
from edgepack.deployment.build import build
from edgepack.deployment.trial import Trial
from edgepack.formats.bundle import Bundle
from edgepack.formats.frontier import Cost
from edgepack.graph.graph import Graph
from edgepack.measure import interleaved
from edgepack.measure.latency import LatencyModel
from edgepack.models.model import Model
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import step


class CandidateTimer(ExitStack):
    """This times candidates for one board, and without `counts` uses no QEMU. Close it after `blank_ms`."""

    def __init__(self, target: Target, threads: int | None, counts: bool = True) -> None:
        super().__init__()
        self.target, profile = target, target.profile
        if target.hosts:  # Also a fault in reaching it should show before the search.
            with target.open() as runner:
                profile = runner.profile
        assert profile
        self.profile, self.costs = profile, LatencyModel.load(profile, target.threads_on(profile, threads))
        self.timing: Literal["modelled", "estimated", "measured"] = "modelled"
        self.qemu_fault: EdgepackError | None = None
        self.was_disturbed, self._jobs, self._first_ms = False, list[Job](), 0.0
        if target.hosts or profile.is_native:
            self.timing = "measured"
        elif counts:
            try:
                require_counting(profile)
                self.timing = "estimated"
            except EdgepackError as error:
                self.qemu_fault = error

    def _counted_ms(self, job: Job) -> float:
        with step("Counting its work under QEMU"):
            return QemuRunner(self.profile, dry=True).run(job).samples_ms[0]

    def blank_ms(self, graph: Graph) -> float:
        """Time a graph whose weights may be blank, for a target without hosts. The first is the original.

        This machine's speed drifts, so each later one runs in turns with the original, and is scaled to it.
        """
        if self.timing == "modelled":
            return self.costs.total_ms(graph)
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="edgepack-times-")))
        with step(f"Building {'a candidate' if self._jobs else 'the original'} to time it"):
            self._jobs[1:] = [interleaved.job_for(self.costs, graph, folder / "program")]
        if self.timing == "estimated":
            return self._counted_ms(self._jobs[-1])
        turns = interleaved.time_in_turns(self.profile, self._jobs)
        self.was_disturbed |= any(map(interleaved.is_disturbed, turns))
        original, last = (interleaved.undisturbed_ms(turns[index]) for index in (0, -1))
        self._first_ms = self._first_ms or original
        return self._first_ms * (last / original)

    @contextmanager
    def built(self, model: Model, check: bool = False) -> Iterator[Bundle]:
        with tempfile.TemporaryDirectory(prefix="edgepack-candidate-") as folder:
            yield build(model, self.profile, folder, threads=self.costs.threads, library=False, check=check)

    def cost(self, model: Model, samples: Samples) -> Cost:
        """Build the model, and time it on the first sample. A measured run is checked against PyTorch."""
        batch = samples.first(1).example()[0].repeat_interleave(model.input_shapes[0][0], 0)
        inputs, threads = [each.contiguous().numpy() for each in inputs_of(batch)], self.costs.threads
        with self.built(model) as bundle:
            if self.timing == "modelled":
                ms = self.costs.total_ms(model.graph)
            elif self.timing == "estimated":
                ms = self._counted_ms(Job.of(bundle, inputs, threads=threads, trace=False))
            else:
                with self.target.open() as runner, step(f"Timing it on {runner.host or 'this machine'}"):
                    ms = Trial(model, inputs, threads).run(runner, bundle)[0].latency_ms
            return Cost(ms=ms, bytes=bundle.program.stat().st_size, macs=bundle.manifest.macs)
