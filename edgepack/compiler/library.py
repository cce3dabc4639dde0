"""A Program as a shared library for ordinary glibc programs, with its header, wrapper and server."""

import re
from pathlib import Path

from edgepack.compiler.link import ENGINE_SOURCES, link_objects, runtime_objects
from edgepack.compiler.program import Program
from edgepack.hardware.profile import Profile
from edgepack.runtime import zig
from edgepack.util.errors import EdgepackError
from edgepack.util.files import write_atomic

DEFAULT_NAME = "model"
COMPANIONS = ("edgepack.h", "edgepack_model.py", "edgepack_frigate.py")


def library_file(name: str) -> str:
    if not re.fullmatch("[A-Za-z0-9_]{1,64}", name):
        raise EdgepackError(f"--name is {name!r}; give up to 64 letters, digits and underscores, as C takes")
    return f"libedgepack_{name}.so"


LIBRARY = library_file(DEFAULT_NAME)


def write_library(program: Program, profile: Profile, directory: Path, name: str = DEFAULT_NAME) -> None:
    """Write the library. It exports each function plainly and with the name, for use beside other models."""
    flags, file = zig.target_flags(profile.isa, glibc=True), library_file(name)
    runtime = runtime_objects(["library.c", *ENGINE_SOURCES], [*flags, "-fPIC"])
    texts = {companion: (zig.RUNTIME / companion).read_text() for companion in COMPANIONS}
    # Only the header's functions are exported, so that two models in one process keep their own kernels.
    options = ["--version-script", str(zig.RUNTIME / "library.map"), "-soname", file, "-z", "defs"]
    for function in re.findall(r"^ +EDGEPACK_NAMED\(name, (\w+)\)", texts["edgepack.h"], re.MULTILINE):
        options.append(f"--defsym=edgepack_{name}_{function}=edgepack_{function}")
    link_objects(program, profile, directory / file, [*flags, "-shared"], options, runtime)
    for companion, text in texts.items():
        write_atomic(directory / companion, text.replace(LIBRARY, file))
