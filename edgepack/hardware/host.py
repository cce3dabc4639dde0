"""The profile `host`: this machine, as Linux describes it."""

import os
import platform
from functools import cache
from pathlib import Path
from typing import Literal

from edgepack.hardware.cpuinfo import ARM_CORES, parse_cpuinfo
from edgepack.hardware.profile import Cost, Isa, Profile
from edgepack.util.errors import EdgepackError

_CPU0 = Path("/sys/devices/system/cpu/cpu0")
_X86_LANES: dict[str, Literal[8, 16]] = {"x86-64-v3": 8, "x86-64-v4": 16}


def host_is_supported() -> bool:
    return platform.system() == "Linux" and platform.machine() in ("x86_64", "aarch64")


@cache
def host_profile() -> Profile:
    if not host_is_supported():
        raise EdgepackError(
            f"the board `host` needs Linux on x86-64 or AArch64, and this is {platform.system()} on "
            f"{platform.machine()}; name a board and give its --host"
        )
    info = parse_cpuinfo(Path("/proc/cpuinfo").read_text())
    isa: Isa
    lanes: Literal[4, 8, 16] = 4
    features: tuple[str, ...] = ()
    if platform.machine() == "x86_64":
        isa, core = "x86_64", info.x86_level
        lanes = _X86_LANES.get(core, 4)
        if core == "x86-64-v4":
            # Vector population counts, for binary layers, and dot products of integers.
            optional = {"avx512_vpopcntdq": "+avx512vpopcntdq", "avx512_bitalg": "+avx512bitalg"}
            optional["avx512_vnni"] = "+avx512vnni"
            optional["avx512vbmi"] = "+avx512vbmi"
            features = tuple(name for flag, name in optional.items() if flag in info.flags)
    else:
        isa, parts = "aarch64", {cpu.part for cpu in info.cpus}
        is_arms_own = info.fields.get("CPU implementer") == "0x41"
        core = ARM_CORES.get(parts.pop(), "generic") if is_arms_own and len(parts) == 1 else "generic"
        # The kernels are written for NEON, and virtual machines often hide a core's SVE.
        features = ("-sve", "-sve2") if core.startswith(("neoverse-v", "neoverse-n2")) else ()

    caches = _cache_sizes()
    l2_bytes = caches.get(2, 1 << 20)
    top_khz = _CPU0 / "cpufreq/cpuinfo_max_freq"
    mhz = int(top_khz.read_text()) / 1e3 if top_khz.exists() else float(info.fields.get("cpu MHz", 2500))
    return Profile(
        version=2,
        name="host",
        description=f"This machine ({info.fields.get('model name', core)})",
        isa=isa,
        core=core,
        features=features,
        cpu_part=0,
        cores=len(os.sched_getaffinity(0)),
        clock_ghz=round(mhz / 1e3, 1),
        vector_lanes=lanes,
        l1_bytes=caches.get(1, 32 << 10),
        l2_bytes=l2_bytes,
        llc_bytes=caches.get(3, l2_bytes),
        # Linux reports neither of these two: assume two FMA pipes and one desktop core's share of memory.
        macs_per_cycle=2 * lanes,
        bandwidth_gb_s=10,
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        cost=Cost(memory_gb_s=20, memory_latency_ns=80, source="typical of a desktop core; not fitted"),
    )


def _cache_sizes() -> dict[int, int]:
    """Return the bytes of data cache by level, or nothing where the firmware does not say."""
    return {
        int((index / "level").read_text()): int((index / "size").read_text().strip().removesuffix("K")) << 10
        for index in _CPU0.glob("cache/index*")
        if (index / "size").exists() and (index / "type").read_text().strip() != "Instruction"
    }
