"""Run a program under `qemu-user`, for exact outputs, exact counts, and a time estimated from the counts."""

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


class QemuRunner(Runner):
    """This runner counts one inference on the job's threads, however many runs the job asks for.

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
        if not self.count or job.runs == 0:
            return self._emulate(replace(job, runs=0, warmup=0, threads=threads))
        cores = min(threads, self.profile.cores)
        result, text = self.tallied(job)
        usages = counting.read_calls(text, self.profile)
        counts = [
            Counts(usage.instructions, usage.traffic_bytes if self.cache else None, usage) for usage in usages
        ]
        costs = cost_model(self.profile, cores)
        kernel_ms = [costs.counted_ms(usage)[0] for usage in usages]
        basis = timing.basis(self.profile) | ({"warmup": int(job.warmup > 0)} if self.cache else {})
        basis |= {f"calibrated_{cause}": scale for cause, scale in costs.scales.items()}
        return replace(
            result,
            threads=threads,
            samples_ms=[sum(kernel_ms)],
            kernel_ms=kernel_ms,
            kernel_counts=counts,
            basis=basis,
        )

    def tallied(self, job: Job) -> tuple[Result, str]:
        """Return the result of one inference, and what the plugin printed of it."""
        cores = min(job.threads or self.profile.cores, self.profile.cores)
        stays = job.program.stat().st_size < counting.FLUSHES * self.profile.llc_bytes
        once = replace(job, runs=0, warmup=int(self.cache and job.warmup > 0 and stays), threads=cores)
        in_turn = cores > 1 and self._runs_in_turn(job)
        with counting.counted(self.profile, self.cache, self.dry, turns=cores > 1 and not in_turn) as tally:
            result = self._emulate(once, tally.options, ["--marks", "--in-turn"] if in_turn else ["--marks"])
        return result, tally.text

    def _runs_in_turn(self, job: Job) -> bool:
        """Return whether the program has `--in-turn`. An older one lacks it, and its real threads count."""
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
