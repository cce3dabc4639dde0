"""Reading /proc/cpuinfo, whose layout differs between architectures and kernels."""

from dataclasses import dataclass

# LLVM's names for Arm's own cores, by `CPU part`.
ARM_CORES = {
    0xB76: "arm1176jzf-s",
    0xC05: "cortex-a5",
    0xC07: "cortex-a7",
    0xC08: "cortex-a8",
    0xC09: "cortex-a9",
    0xC0D: "cortex-a12",
    0xC0E: "cortex-a17",
    0xC0F: "cortex-a15",
    0xD03: "cortex-a53",
    0xD04: "cortex-a35",
    0xD05: "cortex-a55",
    0xD07: "cortex-a57",
    0xD08: "cortex-a72",
    0xD09: "cortex-a73",
    0xD0A: "cortex-a75",
    0xD0B: "cortex-a76",
    0xD0C: "neoverse-n1",
    0xD0D: "cortex-a77",
    0xD40: "neoverse-v1",
    0xD41: "cortex-a78",
    0xD42: "cortex-a78ae",
    0xD49: "neoverse-n2",
    0xD4F: "neoverse-v2",
}

# The flags that each x86-64 level adds to the one before, as Linux spells them.
X86_LEVELS = {
    "x86-64": set(),
    "x86-64-v2": {"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"},
    "x86-64-v3": {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"},
    "x86-64-v4": {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
}


@dataclass(frozen=True)
class Cpu:
    number: int
    part: int
    """The part number is 0 on x86."""
    flags: frozenset[str]


@dataclass(frozen=True)
class CpuInfo:
    cpus: tuple[Cpu, ...]
    fields: dict[str, str]

    @property
    def flags(self) -> frozenset[str]:
        return frozenset.intersection(*(cpu.flags for cpu in self.cpus)) if self.cpus else frozenset()

    @property
    def x86_level(self) -> str:
        reached = "x86-64"
        for level, needed in X86_LEVELS.items():
            if not needed <= self.flags:
                break
            reached = level
        return reached


def parse_cpuinfo(text: str) -> CpuInfo:
    blocks: list[dict[str, str]] = []
    fields: dict[str, str] = {}
    for line in text.splitlines():
        key, _, value = (piece.strip() for piece in line.partition(":"))
        if key == "processor" and value.isdecimal():
            blocks.append({})
        fields[key] = value
        if blocks:
            blocks[-1][key] = value
    # Kernels before 3.8 give the part and the features once, after the last processor.
    merged = [fields | block for block in blocks]
    cpus = tuple(
        Cpu(
            int(block["processor"]),
            int(block.get("CPU part", "0"), 16),
            frozenset(block.get("Features", block.get("flags", "")).split()),
        )
        for block in merged
    )
    return CpuInfo(cpus, fields)
