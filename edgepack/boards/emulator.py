"""Finding a `qemu-user` that has the board's core, and loading our plugin into it."""

import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from edgepack.hardware.profile import Profile
from edgepack.runtime import zig
from edgepack.util.errors import EdgepackError

_INTERFACES = (1, 2)  # of QEMU's plugins: before release 9, and since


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


def _plugin_option(interface: int, out: Path, more: Sequence[str] = ()) -> list[str]:
    flags = [*zig.target_flags(platform.machine(), glibc=True), "-shared", "-fvisibility=hidden"]
    plugin = zig.compile_cached("qemu_plugin.c", ".so", [*flags, f"-DINTERFACE={interface}"])
    return ["-plugin", ",".join(part.replace(",", ",,") for part in (f"file={plugin}", f"out={out}", *more))]


@cache
def plugin_interface(qemu: str) -> int | None:
    """The interface by which this QEMU loads the plugin, if it does: some builds have no plugins."""
    with TemporaryDirectory(prefix="edgepack-count-") as name:
        # QEMU opens its program, then loads plugins, then looks inside the program.
        out, empty = Path(name, "counts"), Path(name, "empty")
        empty.touch()
        for interface in _INTERFACES:
            subprocess.run([qemu, *_plugin_option(interface, out), empty], capture_output=True)
            if out.exists():
                return interface
    return None


def plugin_options(profile: Profile, out: Path, arguments: Sequence[str]) -> list[str]:
    """With these, `find_qemu(profile)` loads the plugin, which prints to `out`."""
    qemu = find_qemu(profile)[0]
    interface = plugin_interface(qemu)
    if interface is None:
        raise EdgepackError(f"{qemu} was built without plugins, so it cannot count; run `edgepack doctor`")
    return _plugin_option(interface, out, arguments)
