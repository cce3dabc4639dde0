"""Counting the threads of an OpenMP program by the same rules as edgepack's own."""

from pathlib import Path

from edgepack.hardware.profile import Profile
from edgepack.runtime import zig
from edgepack.util.digests import checksum

_SOURCE = Path(__file__).with_name("openmp_in_turn.c")


def openmp_options(profile: Profile) -> list[str]:
    """QEMU's options that make a program do its threads' shares in turn, and mark them."""
    flags = [*zig.target_flags(profile.isa, glibc=True), "-shared", f"-I{zig.RUNTIME}"]
    # The cache's key holds only the runtime's own sources, and the flags.
    library = zig.compile_cached(str(_SOURCE), ".so", [*flags, f"-DSOURCE_{checksum(_SOURCE)}"])
    return ["-E", f"LD_PRELOAD={library}"]
