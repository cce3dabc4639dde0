"""Run a program on this machine's own cores."""

import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from edgepack.boards import runner
from edgepack.boards.runner import Job, Result, Runner
from edgepack.boards.sensors import local_conditions
from edgepack.formats.record import Conditions, Timing
from edgepack.hardware.profile import Profile
from edgepack.util.errors import EdgepackError
from edgepack.util.files import cache_dir


def benchmark_lock() -> FileLock:
    """Return the lock that is held while anything is timed on this machine."""
    return FileLock(cache_dir("locks") / "benchmark")


class LocalRunner(Runner):
    def __init__(self, profile: Profile) -> None:
        if sys.platform != "linux" or not platform.machine().startswith(profile.isa):
            raise EdgepackError(
                f"a program for {profile.name} needs Linux on {profile.isa}, and this is {platform.system()} "
                f"on {platform.machine()}; run it on a board with --host"
            )
        self.profile, self.timing = profile, "measured"

    def run(self, job: Job) -> Result:
        return run_here(job, "on this machine", self.timing)

    def machine(self) -> object:
        return platform.uname()

    def conditions(self) -> Conditions:
        return local_conditions(min(os.sched_getaffinity(0)))

    def reserve(self, program: Path, memory_bytes: int) -> FileLock:
        return benchmark_lock()


def run_here(
    job: Job,
    where: str,
    timing: Timing,
    *,
    launcher: Sequence[str] = (),
    options: Sequence[str] = (),
    profile_runs: int | None = None,
) -> Result:
    """Run the job in a temporary folder, through `launcher` if there is one, with further `options`."""
    with tempfile.TemporaryDirectory(prefix="edgepack-run-") as name:
        folder = Path(name)
        arguments = [*runner.arguments(job, profile_runs=profile_runs), *options]
        command = [*launcher, str(job.program.absolute()), *arguments]
        try:
            runner.write_inputs(job, folder)
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise EdgepackError(
                f"cannot run {job.program} {where}: {error}; build it again, in a folder that is not "
                "mounted noexec, and check that the temporary folder has free space"
            ) from error
        runner.check_status(done.returncode, done.stderr, where)
        return runner.read_result(job, done.stdout, folder, timing)
