"""Counts of edgepack's programs, kept in the cache as the peers' are."""

import numpy as np

from benchmarks.peers import plugin_key
from benchmarks.sysroot import remembered
from edgepack.boards import counting
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job
from edgepack.formats.bundle import Bundle
from edgepack.hardware.profile import Profile
from edgepack.hardware.timing import Usage
from edgepack.util.digests import digest


def count(bundle: Bundle, inputs: list[np.ndarray], profile: Profile, threads: int) -> Usage:
    """One inference. Only the program and the simulated caches decide it, so a new fit needs no new count."""
    job = Job.of(bundle, inputs, threads=threads, trace=False)
    key = digest(bundle.manifest.sha256, profile.qemu_cpu, threads, plugin_key(profile))
    text = remembered(f"counts-{key}", lambda: QemuRunner(profile, dry=True).tallied(job)[1])
    return Usage([stage for call in counting.read_calls(text, profile) for stage in call.stages])
