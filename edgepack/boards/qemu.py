"""Running a program under `qemu-user`: exact outputs, exact counts, and a time estimated from the counts."""

import shutil
import sys
from dataclasses import replace

from edgepack.boards import counting
from edgepack.boards.local import run_here
from edgepack.boards.runner import Counts, Job, Result, Runner
from edgepack.hardware.cost import estimate_ms
from edgepack.hardware.profile import Profile
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note


def find_qemu(profile: Profile) -> list[str]:
    """The command that runs a program on this board's core."""
    if profile.qemu_cpu is None or profile.isa == "x86_64":
        raise EdgepackError(
            f"the profile {profile.name} names no ARM qemu_cpu to emulate; add one, or use --host"
        )
    if sys.platform != "linux":
        raise EdgepackError(
            f"emulating {profile.name} needs qemu-user, which runs only on Linux; run on a board with "
            "--host, or use a Linux container or virtual machine"
        )
    name = "qemu-arm" if profile.isa == "armv7" else "qemu-aarch64"
    path = shutil.which(name) or shutil.which(f"{name}-static")
    if path is None:
        raise EdgepackError(
            f"emulating {profile.name} needs {name}, which is not on the PATH; install the package qemu-user "
            "(`sudo apt install qemu-user`), or run on a board with --host"
        )
    # Without -cpu, QEMU has every extension, and hides instructions that the board lacks.
    return [path, "-cpu", profile.qemu_cpu]


class QemuRunner(Runner):
    """Counts one inference on one thread, whatever the job's runs; other threads enter by the estimate.

    Without `count`, or with a job of no runs, it gives outputs alone. `cache` adds each call's traffic,
    in the steady state after one more inference, or from empty caches if the job has no warm-up.
    """

    def __init__(self, profile: Profile, count: bool = True, cache: bool = True) -> None:
        self.profile = profile
        self.timing = "estimated"
        self.count = count
        self.cache = cache
        self._qemu = find_qemu(profile)

    def machine(self) -> object:
        return counting.takes_plugin(self._qemu[0], self.profile.isa)

    def run(self, job: Job) -> Result:
        threads = job.threads or self.profile.cores
        once = replace(job, runs=0, warmup=0, threads=threads)
        if not self.count or job.runs == 0:
            return self._emulate(once)
        if threads == 1:
            result, counts = self._count(once, job.warmup > 0)
        else:
            _, counts = self._count(replace(once, threads=1, trace=False), job.warmup > 0)
            result = self._emulate(once)
        kernel_ms = [
            estimate_ms(self.profile, call.instructions, call.traffic_bytes or 0, threads, call.multiply_adds)
            for call in counts
        ]
        basis = self.profile.cost.model_dump(exclude={"source", "error", "threaded_error"}, exclude_none=True)
        basis |= self.profile.model_dump(include={"clock_ghz", "cores", "l1_bytes", "llc_bytes"})
        if any(call.traffic_bytes is not None for call in counts):
            basis["warmup"] = int(job.warmup > 0)
        return replace(
            result, samples_ms=[sum(kernel_ms)], kernel_ms=kernel_ms, kernel_counts=counts, basis=basis
        )

    def _count(self, job: Job, warm: bool) -> tuple[Result, list[Counts]]:
        profile = self.profile
        if not counting.takes_plugin(self._qemu[0], profile.isa):
            if self.cache:
                note("This QEMU takes no plugin: counting is slow, and the estimate leaves out cache misses.")
            counter = counting.by_log(profile.isa)
        else:
            counter = counting.by_plugin(profile, self.cache)
            job = replace(job, warmup=int(self.cache and warm))
        with counter as tally:
            result = self._emulate(job, tally)
        return result, tally.intervals()

    def _emulate(self, job: Job, tally: counting.Tally | None = None) -> Result:
        result = run_here(
            job,
            f"under QEMU as {self.profile.name}",
            "estimated",
            launcher=self._qemu + (tally.options if tally else []),
            options=["--marks"] if tally else [],
            profile_runs=1 if tally else 0,
        )
        # The clock, the memory and the CPUs that the program saw were the emulator's.
        return replace(result, cold_ms=None, peak_memory_bytes=None, cpus=[])
