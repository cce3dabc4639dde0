"""Ask a board what it is, choose its profile, and refuse a program that cannot run there."""

import re
from dataclasses import dataclass

from edgepack.hardware.catalogue import list_boards
from edgepack.hardware.cpuinfo import ARM_CORES, X86_LEVELS, CpuInfo, parse_cpuinfo
from edgepack.hardware.profile import Profile
from edgepack.util.errors import EdgepackError

# What the scripts in this package call, beyond the shell itself. BusyBox and coreutils have them all.
_TOOLS = "cat chmod grep ln ls mkdir mv readlink rm sha256sum sync timeout"

# Reads only. `$dir` is edgepack's directory, which may not exist yet.
SCRIPT = f"""
echo @cpuinfo; cat /proc/cpuinfo
echo @system; uname -s
echo @machine; uname -m
echo @elf_class; od -An -tu1 -j4 -N1 /bin/sh
echo @model; cat /proc/device-tree/model; echo
echo @compatible; cat /proc/device-tree/compatible; echo
echo @meminfo; cat /proc/meminfo
echo @status; cat /proc/self/status
while [ ! -d "${{dir:-/}}" ]; do dir=${{dir%/*}}; done
echo @disk; df -Pk "${{dir:-/}}"
echo @missing; for tool in {_TOOLS}; do command -v $tool >/dev/null || echo $tool; done
"""

# The C runtime's stacks, buffers and code, and something left over for the system.
_MEMORY_MARGIN_BYTES = 16 << 20


def split_sections(output: str) -> dict[str, str]:
    """Return the text under each `@name` line of a script's output."""
    pieces = re.split(r"^@(\w+)\n", output.replace("\0", " "), flags=re.MULTILINE)
    return {name: text.strip() for name, text in zip(pieces[1::2], pieces[2::2], strict=True)}


def _cpu_list(text: str) -> set[int]:
    return {
        cpu
        for first, last in re.findall(r"(\d+)-?(\d*)", text)
        for cpu in range(int(first), int(last or first) + 1)
    }


def _letters(name: str) -> str:
    """Return only a name's letters and digits, as kernels spell one board `Odroid XU4` and `ODROID-XU4`."""
    return re.sub(r"[\W_]", "", name).lower()


def _kilobytes(pattern: str, text: str) -> int | None:
    found = re.search(pattern, text, re.MULTILINE)
    return int(found[1]) << 10 if found else None


def free_bytes(df_output: str) -> int | None:
    return _kilobytes(r"\s(\d+)\s+\d+%\s", df_output)


@dataclass(frozen=True)
class Probe:
    cpuinfo: CpuInfo
    system: str
    machine: str
    """This is the kernel's architecture, from uname."""
    is_32bit_system: bool
    """It may differ from the kernel: 32-bit Raspberry Pi OS often runs on a 64-bit one."""
    model: str
    is_emulated: bool
    allowed_cpus: frozenset[int]
    available_memory_bytes: int | None
    free_disk_bytes: int | None
    missing_tools: tuple[str, ...]

    @classmethod
    def parse(cls, output: str) -> "Probe":
        sections = split_sections(output)
        cpuinfo = parse_cpuinfo(sections.get("cpuinfo", ""))
        machine = sections.get("machine", "")
        allowed = {cpu.number for cpu in cpuinfo.cpus}
        if mask := re.search(r"^Cpus_allowed_list:(.*)", sections.get("status", ""), re.MULTILINE):
            allowed &= _cpu_list(mask[1])
        return cls(
            cpuinfo=cpuinfo,
            system=sections.get("system", ""),
            machine=machine,
            is_32bit_system=sections.get("elf_class") == "1" or machine.startswith("armv"),
            model=sections.get("model") or cpuinfo.fields.get("Model", ""),
            is_emulated="linux,dummy-virt" in sections.get("model", "") + sections.get("compatible", ""),
            allowed_cpus=frozenset(allowed),
            available_memory_bytes=_kilobytes(r"^MemAvailable:\s*(\d+)", sections.get("meminfo", "")),
            free_disk_bytes=free_bytes(sections.get("disk", "")),
            missing_tools=tuple(sections.get("missing", "").split()),
        )

    @property
    def cores(self) -> str:
        """Return the cores as text, such as `4 cortex-a7 + 4 cortex-a15`."""
        parts = [cpu.part for cpu in self.cpuinfo.cpus]
        names = {0: self.cpuinfo.x86_level if self.machine == "x86_64" else "unknown", **ARM_CORES}
        return " + ".join(
            f"{parts.count(part)} {names.get(part, f'part {part:#x}')}" for part in dict.fromkeys(parts)
        )

    def cluster(self, profile: Profile) -> list[int]:
        """Return the CPUs that the profile's program will use, found by part since numberings differ."""
        return [
            cpu.number
            for cpu in self.cpuinfo.cpus
            if profile.cpu_part in (0, cpu.part) and cpu.number in self.allowed_cpus
        ]

    def _check_usable(self) -> None:
        if self.system != "Linux":
            raise EdgepackError(f"it runs {self.system or 'an unknown system'}, and edgepack needs Linux")
        if self.machine.startswith(("arm", "aarch64")) and not self.cpuinfo.flags & {"neon", "asimd"}:
            raise EdgepackError(
                f"its cores ({self.cores}) have no NEON, as on ARMv6 boards such as the Pi 1 and the first "
                "Zero; use a Pi 2, a Zero 2 W or a later board"
            )
        if self.missing_tools:
            raise EdgepackError(f"it lacks {', '.join(self.missing_tools)}; install coreutils or BusyBox")

    def _mismatch(self, profile: Profile) -> str | None:
        """Return why the profile's program cannot run on this board, or None if it can."""
        kernels = {"armv7": ("armv7", "armv8", "aarch64"), "aarch64": ("aarch64",), "x86_64": ("x86_64",)}
        if not self.machine.startswith(kernels[profile.isa]):
            return f"is for {profile.isa}, and its kernel is {self.machine}"
        parts = {cpu.part for cpu in self.cpuinfo.cpus}
        if profile.isa == "x86_64":
            levels = list(X86_LEVELS)
            flags = {flag.replace("_", "") for flag in self.cpuinfo.flags}
            fits = profile.core not in levels[levels.index(self.cpuinfo.x86_level) + 1 :] and all(
                feature[1:] in flags for feature in profile.features if feature.startswith("+avx512")
            )
        elif profile.cpu_part:
            fits = profile.cpu_part in parts
        else:
            fits = profile.core == "generic" or profile.core in map(ARM_CORES.get, parts)
        if not fits:
            return f"is for {' '.join((profile.core, *profile.features))} cores, and it has {self.cores}"
        return None

    def _best_profile(self) -> Profile | None:
        """Return the profile of the fastest cluster that this login may use, for the system's own ABI."""
        fitting = [
            profile
            for profile in list_boards()
            if not self._mismatch(profile)
            and (profile.isa == "armv7") == self.is_32bit_system
            and _letters(profile.only_model or "") in _letters(self.model)
        ]
        return max(
            fitting,
            key=lambda profile: (
                bool(self.cluster(profile)),
                profile.cpu_part != 0,
                profile.macs_per_cycle,
                bool(profile.only_model),
            ),
            default=None,
        )

    def choose(self, wanted: Profile | None) -> Profile:
        """Return the wanted profile, or for None the one that fits best. Raise if it does not fit."""
        self._check_usable()
        own_profile = "write a profile for it (docs/boards.md) and give its path as --board"
        if wanted and (mismatch := self._mismatch(wanted)):
            best = self._best_profile()
            remedy = f"use --board {best.name}" if best else own_profile
            raise EdgepackError(f"the profile {wanted.name} {mismatch}; {remedy}")
        profile = wanted or self._best_profile()
        if profile is None:
            raise EdgepackError(
                f"no shipped profile fits its cores ({self.cores}, {self.machine}); {own_profile}"
            )
        if not self.cluster(profile):
            raise EdgepackError(
                f"this login may use only CPUs {sorted(self.allowed_cpus)}, and none is a {profile.core}; "
                "lift the limit on the SSH server's CPUs, or choose the other cluster's profile"
            )
        return profile

    def check_memory(self, needed_bytes: int) -> None:
        needed_bytes += _MEMORY_MARGIN_BYTES
        if self.available_memory_bytes is not None and needed_bytes > self.available_memory_bytes:
            raise EdgepackError(
                f"the model needs about {needed_bytes >> 20} MiB of memory, and "
                f"{self.available_memory_bytes >> 20} MiB are available; stop other programs on the board, "
                "compress the model, or use a smaller input"
            )
