"""A Program as a shared library for ordinary glibc programs, with its C header and its Python wrapper."""

from pathlib import Path

from edgepack.compiler.link import ENGINE_SOURCES, link_objects, runtime_objects
from edgepack.compiler.program import Program
from edgepack.hardware.profile import Profile
from edgepack.runtime import zig
from edgepack.util.dtype import FLOAT32
from edgepack.util.errors import EdgepackError
from edgepack.util.files import write_atomic

LIBRARY = "libedgepack_model.so"
COMPANIONS = ("edgepack.h", "edgepack_model.py")


def write_library(program: Program, profile: Profile, directory: Path) -> None:
    for port in program.inputs + program.outputs:
        if port.dtype != FLOAT32:
            raise EdgepackError(
                "the C library passes only float32, and the model has an input or output of "
                f"{port.dtype.name}; build it with --no-library"
            )
    flags = zig.target_flags(profile.isa, glibc=True)
    runtime = runtime_objects(["library.c", *ENGINE_SOURCES], [*flags, "-fPIC"])
    # Only the header's functions are exported, so that two models in one process keep their own kernels.
    options = ["--version-script", str(zig.RUNTIME / "library.map"), "-soname", LIBRARY, "-z", "defs"]
    link_objects(program, profile, directory / LIBRARY, [*flags, "-shared"], options, runtime)
    for name in COMPANIONS:
        write_atomic(directory / name, (zig.RUNTIME / name).read_bytes())
