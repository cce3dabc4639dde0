"""Running a program under `qemu-user`: exact outputs, exact counts, and a time estimated from the counts."""

import subprocess
from collections.abc import Sequence
from dataclasses import replace

from edgepack.boards import counting
from edgepack.boards.emulator import find_qemu
from edgepack.boards.local import run_here
from edgepack.boards.runner import Counts, Job, Result, Runner
from edgepack.formats.calibration import cost_model
from edgepack.hardware import timing
from edgepack.hardware.profile import Profile

_FLUSHES = 16  # a program this many times the shared cache finds nothing there from the inference before


class QemuRunner(Runner):
    """Counts one inference on the job's threads, whatever its runs.

    Without `count`, or with a job of no runs, it gives outputs alone. `cache` simulates the caches, in the
    steady state after one more inference, or from empty if the job has no warm-up; without it, all data is in
    L1. A `dry` count is quicker, and its outputs are void.
    """

    def __init__(self, profile: Profile, count: bool = True, cache: bool = True, dry: bool = False) -> None:
        self.profile = profile
        self.timing = "estimated"
        self.count = count
        self.cache = cache
        self.dry = dry
        self._qemu = find_qemu(profile)

    def machine(self) -> object:
        return timing.basis(self.profile)

    def run(self, job: Job) -> Result:
        threads = job.threads or self.profile.cores
        once = replace(job, runs=0, warmup=0, threads=threads)
        if not self.count or job.runs == 0:
            return self._emulate(once)
        cores = min(threads, self.profile.cores)
        is_warm = self.cache and job.warmup > 0
        once = replace(
            once, warmup=int(is_warm and job.program.stat().st_size < _FLUSHES * self.profile.llc_bytes)
        )
        in_turn = cores > 1 and self._runs_in_turn(job)
        with counting.counted(self.profile, self.cache, self.dry) as tally:
            options = ["--marks", *["--in-turn"] * in_turn]
            result = self._emulate(replace(once, threads=cores if in_turn else 1), tally.options, options)
        usages = [usage if in_turn else usage.spread(cores) for usage in tally.calls()]
        counts = [
            Counts(usage.instructions, usage.traffic_bytes if self.cache else None, usage) for usage in usages
        ]
        costs = cost_model(self.profile, cores)
        kernel_ms = [costs.counted_ms(usage)[0] for usage in usages]
        basis = timing.basis(self.profile) | ({"warmup": int(is_warm)} if self.cache else {})
        basis |= {f"calibrated_{cause}": scale for cause, scale in costs.scales.items()}
        basis |= {"even_shares": 1} if cores > 1 and not in_turn else {}
        return replace(
            result,
            threads=threads,
            samples_ms=[sum(kernel_ms)],
            kernel_ms=kernel_ms,
            kernel_counts=counts,
            basis=basis,
        )

    def _runs_in_turn(self, job: Job) -> bool:
        """A program from an earlier release cannot, and is counted on one thread."""
        return (
            b"--in-turn" in subprocess.run([*self._qemu, job.program, "--help"], capture_output=True).stdout
        )

    def _emulate(self, job: Job, plugin: Sequence[str] = (), options: Sequence[str] = ()) -> Result:
        result = run_here(
            job,
            f"under QEMU as {self.profile.name}",
            self.timing,
            launcher=[*self._qemu, *plugin],
            options=options,
            profile_runs=1 if plugin else 0,
        )
        # The clock, the memory and the CPUs that the program saw were the emulator's.
        return replace(result, cold_ms=None, peak_memory_bytes=None, cpus=[])
