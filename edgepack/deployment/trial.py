"""Time one run of a bundle, and check it against PyTorch."""

import statistics
import threading
from dataclasses import dataclass, field, replace

import numpy as np

from edgepack.boards.runner import Job, Result, Runner
from edgepack.compiler.verify import verify
from edgepack.deployment.frames import describe_frame, frame_job
from edgepack.deployment.recording import make_record
from edgepack.formats.bundle import Bundle
from edgepack.formats.record import Paced, RunRecord
from edgepack.models.inputs import picture_input
from edgepack.models.model import Model
from edgepack.models.resizing import Shortcut
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

_CAMERA_FPS = 10  # as in the examples


@dataclass
class Trial:
    """A trial is a model with its inputs, to be run and checked on one runner or on several at once."""

    model: Model
    inputs: list[np.ndarray]
    threads: int | None = None
    runs: int | None = None
    warmup: int = 3
    timeout_s: int = 600
    pixels: np.ndarray | None = None
    _reference: threading.Lock = field(default_factory=threading.Lock)

    def run(self, runner: Runner, bundle: Bundle) -> tuple[RunRecord, list[np.ndarray]]:
        """Return the record and the outputs. Raise if the outputs are not PyTorch's."""
        manifest, profile, cores = bundle.manifest, runner.profile, runner.cores
        if self.threads and self.threads > cores:
            raise EdgepackError(
                f"{self.threads} threads are more than {profile.name} has cores; choose 1 to {cores}"
            )
        # Unless told, as many runs as fill some ten seconds at a third of the peak rate.
        fitting_runs = 1e4 * profile.peak_macs_per_ms(self.threads or cores) / 3 / max(manifest.macs, 1)
        job = Job.of(
            bundle,
            self.inputs,
            threads=self.threads,
            runs=self.runs or int(min(50, max(5, fitting_runs))),
            warmup=self.warmup,
            deadline_s=self.timeout_s,
        )
        with runner.reserve(job.program, manifest.weight_bytes + manifest.working_bytes):
            before = runner.conditions()
            result = runner.run(job)
            after = runner.conditions()
            # An earlier build may have been told of another preprocessing.
            is_alike = manifest.takes_frames and manifest.preprocessing == self.model.preprocessing
            pixels = self.pixels if is_alike else None
            served = job if pixels is None else frame_job(job, pixels)
            whole = None if pixels is None else runner.run(served)
            is_governed = manifest.takes_frames and before and before.clock_follows_load
            paced = _paced(runner, served, whole or result) if is_governed else None
        with self._reference:
            agreement = verify(self.model, self.inputs, result.outputs, result.trace, manifest.in_halves)
            if whole and pixels is not None and not all(map(np.array_equal, whole.outputs, result.outputs)):
                model, inputs = self.model, self.inputs
                if shortcut := Shortcut.of(model):
                    model = shortcut.rest()
                    inputs = [picture_input(model, shortcut.fitted(pixels))[None]]
                verify(model, inputs, whole.outputs, whole.trace, manifest.in_halves)
        record = make_record(
            manifest,
            profile,
            result,
            before,
            after,
            host=runner.host,
            frame=describe_frame(pixels, manifest, whole) if whole and pixels is not None else None,
            paced=paced,
            losses=self.model.losses,
            max_abs_error=agreement.max_abs_error,
            max_abs_output=agreement.max_abs_output,
            tolerance=agreement.tolerance,
        )
        return record, result.outputs


def _paced(runner: Runner, job: Job, unpaced: Result) -> Paced | None:
    """Time the job at a camera's rate, or return None if the model leaves no rest between frames."""
    unpaced_ms = statistics.median(unpaced.samples_ms)
    if unpaced.clock_mhz is None or unpaced_ms * _CAMERA_FPS >= 1e3:
        return None
    result = runner.run(replace(job, fps=_CAMERA_FPS, runs=_CAMERA_FPS, warmup=1, trace=False))
    paced = Paced(
        fps=_CAMERA_FPS, latency_ms=statistics.median(result.samples_ms), clock_mhz=result.clock_mhz
    )
    note(
        f"At {paced.fps} frames a second, {runner.host or 'this machine'} takes {paced.latency_ms:.3g} ms a "
        f"frame, at {paced.clock_mhz:.0f} MHz. Without rests it takes {unpaced_ms:.3g} ms, at "
        f"{unpaced.clock_mhz:.0f} MHz; docs/boards.md#a-camera-service tells how to keep that clock."
    )
    return paced
