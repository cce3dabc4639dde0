"""One timed run of a bundle, checked against PyTorch."""

import os
import threading
from dataclasses import dataclass, field

import numpy as np
from filelock import FileLock

from edgepack.boards.local import LocalRunner
from edgepack.boards.runner import Job, Result
from edgepack.boards.select import AnyRunner
from edgepack.boards.sensors import local_conditions
from edgepack.boards.ssh import SshRunner
from edgepack.compiler.verify import verify
from edgepack.deployment.recording import make_record
from edgepack.formats.bundle import Bundle
from edgepack.formats.record import Conditions, RunRecord
from edgepack.models.model import Model
from edgepack.util.errors import EdgepackError
from edgepack.util.files import cache_dir


@dataclass
class Trial:
    """A model with its inputs, to be run and checked on one runner or on several at once."""

    model: Model
    inputs: list[np.ndarray]
    threads: int | None = None
    runs: int | None = None
    warmup: int = 3
    timeout_s: int = 600
    _reference: threading.Lock = field(default_factory=threading.Lock)

    def run(self, runner: AnyRunner, bundle: Bundle) -> tuple[RunRecord, list[np.ndarray]]:
        """The record and the outputs. Raises if they are not PyTorch's."""
        manifest, profile = bundle.manifest, runner.profile
        cores = len(runner.cpus) if isinstance(runner, SshRunner) else profile.cores
        if self.threads and self.threads > cores:
            raise EdgepackError(
                f"{self.threads} threads are more than {profile.name} has cores; choose 1 to {cores}"
            )
        # Unless told, as many runs as fill some ten seconds at a third of the peak rate.
        fitting_runs = 1e4 * profile.peak_macs_per_ms(self.threads or cores) / 3 / max(manifest.macs, 1)
        job = Job(
            bundle.program,
            self.inputs,
            output_count=len(manifest.output_shapes),
            threads=self.threads,
            runs=self.runs or int(min(50, max(5, fitting_runs))),
            warmup=self.warmup,
            trace=manifest.traced,
            deadline_s=self.timeout_s,
        )
        result, before, after = _observe(runner, job, bundle)
        with self._reference:
            agreement = verify(self.model, self.inputs, result.outputs, result.trace)
        record = make_record(
            manifest,
            profile,
            result,
            before,
            after,
            host=runner.host if isinstance(runner, SshRunner) else None,
            max_abs_error=agreement.max_abs_error,
            max_abs_output=agreement.max_abs_output,
            tolerance=agreement.tolerance,
        )
        return record, result.outputs


def _observe(
    runner: AnyRunner, job: Job, bundle: Bundle
) -> tuple[Result, Conditions | None, Conditions | None]:
    """Run the job, with the board's conditions just before and just after."""
    needed_bytes = bundle.manifest.weight_bytes + bundle.manifest.working_bytes
    if isinstance(runner, SshRunner):
        runner.probe.check_memory(needed_bytes)
        runner.stage(job.program)
        before = runner.conditions(runner.cpus[0])
        result = runner.run(job)
        return result, before, runner.conditions(runner.cpus[0])
    if isinstance(runner, LocalRunner):
        cpu = min(os.sched_getaffinity(0))
        with FileLock(cache_dir("locks") / "benchmark"):
            before = local_conditions(cpu)
            result = runner.run(job)
            return result, before, local_conditions(cpu)
    if needed_bytes > runner.profile.memory_bytes:
        raise EdgepackError(
            f"the model needs about {needed_bytes >> 20} MiB of memory, and {runner.profile.name} has "
            f"{runner.profile.memory_bytes >> 20} MiB; compress the model, or use a smaller input"
        )
    return runner.run(job), None, None
