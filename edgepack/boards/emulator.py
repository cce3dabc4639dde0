"""Find a `qemu-user` that has the board's core, and load our plugin into it.

`python -m edgepack.boards.emulator` gets one if the system's does not serve.
"""

import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from edgepack.boards import debian_qemu
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.profile import Profile
from edgepack.runtime import zig
from edgepack.util.errors import EdgepackError

NEWEST_CORES = {"ARMv7": "odroid", "AArch64": "pi5"}
"""A QEMU that has these boards' cores has those of all the others."""

_INTERFACES = (1, 2)  # of QEMU's plugins: before release 9, and since
_REMEDY = "run `edgepack doctor`, which fetches one that serves, or run on a board with --host"


class UnsuitableQemuError(EdgepackError):
    """No QEMU here serves, but the one that edgepack can fetch would."""


@cache
def _cores(qemu: tuple[str, ...]) -> list[str]:
    return subprocess.run([*qemu, "-cpu", "help"], capture_output=True, text=True).stdout.split()


def find_qemu(profile: Profile) -> list[str]:
    """Return the command that runs a program on this board's core, with our own QEMU if that was fetched."""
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
    path, own = shutil.which(name) or shutil.which(f"{name}-static"), debian_qemu.command(name)
    candidates = [qemu for qemu in (own, path and [path]) if qemu]
    for qemu in candidates:
        if profile.qemu_cpu in _cores(tuple(qemu)):
            # Without -cpu, QEMU has every extension, and hides instructions that the board lacks.
            return [*qemu, "-cpu", profile.qemu_cpu]
    if own:
        raise EdgepackError(
            f"QEMU has no core {profile.qemu_cpu}; correct the qemu_cpu of the profile {profile.name}, or "
            f"put a newer {name} on the PATH"
        )
    cause = f"{path} has no {profile.qemu_cpu}" if path else "none is on the PATH"
    raise UnsuitableQemuError(f"emulating {profile.name} needs {name}, and {cause}; {_REMEDY}")


def _plugin_option(interface: int, out: Path, more: Sequence[str] = ()) -> list[str]:
    flags = [*zig.target_flags(platform.machine(), glibc=True), "-shared", "-fvisibility=hidden"]
    plugin = zig.compile_cached("qemu_plugin.c", ".so", [*flags, f"-DINTERFACE={interface}"])
    return ["-plugin", ",".join(part.replace(",", ",,") for part in (f"file={plugin}", f"out={out}", *more))]


@cache
def _interface(qemu: tuple[str, ...]) -> int:
    """Return the version of the plugin interface by which this QEMU loads our plugin."""
    with TemporaryDirectory(prefix="edgepack-count-") as name:
        # QEMU opens its program, then loads plugins, then looks inside the program.
        out, empty = Path(name, "counts"), Path(name, "empty")
        empty.touch()
        for interface in _INTERFACES:
            subprocess.run([*qemu, *_plugin_option(interface, out), empty], capture_output=True)
            if out.exists():
                return interface
    raise UnsuitableQemuError(
        f"an estimate needs a QEMU that takes our plugin, and {qemu[-3]} does not; {_REMEDY}"
    )


def plugin_options(profile: Profile, out: Path, arguments: Sequence[str]) -> list[str]:
    """Return the options with which `find_qemu(profile)` loads the plugin, which prints to `out`."""
    return _plugin_option(_interface(tuple(find_qemu(profile))), out, arguments)


def require_counting(profile: Profile) -> None:
    _interface(tuple(find_qemu(profile)))


def provide(board: str) -> str:
    """Return the path of a QEMU that can count for this board, and fetch one if there is none."""
    profile = load_profile(board)
    try:
        require_counting(profile)
    except UnsuitableQemuError:
        debian_qemu.fetch()
        require_counting(profile)
    return find_qemu(profile)[-3]


if __name__ == "__main__":
    try:
        print(*map(provide, NEWEST_CORES.values()), sep="\n")
    except EdgepackError as error:
        print(f"There will be no estimates: {error}", file=sys.stderr)
