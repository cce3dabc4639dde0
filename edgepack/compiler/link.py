"""From a Program to one static executable: its table of calls, its weights, its kernels and the runtime."""

import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from edgepack.compiler.program import Program
from edgepack.hardware.profile import Profile
from edgepack.runtime import zig
from edgepack.util.errors import EdgepackError
from edgepack.util.files import cache_dir, replacing, write_atomic

ENGINE_SOURCES = (
    "engine.c",
    "pool.c",
    "cpus.c",
    "suppress.c",
    "frames.c",
    "answers.c",
    "vision.c",
    "unpack.c",
)
PROGRAM_SOURCES = ("main.c", "options.c", "npy.c", "files.c", "stream.c", "json.c", *ENGINE_SOURCES)

_MAX_RANK = 8  # EP_MAX_RANK
# Code reaches data by signed 32-bit offsets, and ARMv7's unwind tables reach code by 31-bit ones.
_MAX_WEIGHT_BYTES = {"armv7": 2**30 - 2**25, "aarch64": 2**31 - 2**26, "x86_64": 2**31 - 2**26}


def link(program: Program, profile: Profile, out: Path) -> None:
    """Write the program `out`. The same Program always gives the same bytes."""
    flags = zig.target_flags(profile.isa)
    runtime = runtime_objects([*PROGRAM_SOURCES, "memset.c"], flags)
    link_objects(program, profile, out, [*flags, "-static"], [], runtime)


def link_objects(
    program: Program, profile: Profile, out: Path, flags: list[str], options: list[str], runtime: list[Path]
) -> None:
    """Link the program's objects, with `flags` for Zig and `options` for its linker."""
    with replacing(out) as temporary, tempfile.TemporaryDirectory(prefix="edgepack-link-") as name:
        folder = Path(name)
        write_model_source(program, profile, folder)
        # Zig's bare clang, since `zig cc` would keep a copy of every model's weights in its cache.
        target = ["-target", zig.triple(profile.isa)] + (["-march=armv7-a"] if profile.isa == "armv7" else [])
        headers: list[str | Path] = ["-nostdinc", "-I", zig.HOME / "lib" / "include", "-I", zig.RUNTIME]
        zig.run("clang", *target, *headers, "-ffreestanding", "-fPIC", "-c", "model.c", folder=folder)
        (folder / "weights.bin").unlink()
        kernels = [path.absolute() for path in dict.fromkeys(program.objects)]
        # 64 KiB segments load under any ARM kernel's page size; the Pi 5's is 16 KiB.
        options = options + (["-z", "max-page-size=65536"] if profile.isa != "x86_64" else [])
        # On an A53, a load or store after an `adrp` at the end of a page may use a wrong address.
        options += ["--fix-cortex-a53-843419"] if profile.isa == "aarch64" else []
        objects = [*runtime, *kernels, Path("model.o")]
        zig.link(profile.isa, flags, options, objects, temporary.absolute(), folder)


def runtime_objects(sources: Iterable[str], flags: list[str]) -> list[Path]:
    return [zig.compile_cached(source, ".o", [*flags, "-c"]) for source in sources]


def warm_up(profile: Profile, library: bool = True) -> None:
    """Have Zig build its libc for this board in the background, which the first link would wait for."""
    source = cache_dir("runtime") / "empty.c"
    write_atomic(source, zig.EMPTY_PROGRAM)
    for glibc in (False, True) if library else (False,):
        flags = [*zig.target_flags(profile.isa, glibc=glibc), "-shared" if glibc else "-static"]
        process = zig.start("cc", *flags, source, "-lm", "-o", f"empty-{profile.isa}{'.so' if glibc else ''}")
        # The thread only reaps the process. If anything is wrong, the real link will say so.
        threading.Thread(target=process.communicate, daemon=True).start()


def write_model_source(program: Program, profile: Profile, folder: Path) -> None:
    """Write `model.c`, which defines `ep_the_model`, and the `weights.bin` that it includes."""
    from edgepack.compiler.table import model_table  # It loads TVM, which a kept build does without.

    _check_limits(program, profile)
    with (folder / "weights.bin").open("wb") as file:
        for offset, array in program.weights:
            file.seek(offset)
            file.write(np.ascontiguousarray(array).data)
        file.truncate(max(program.weight_bytes, 1))
    (folder / "model.c").write_text(model_table(program, profile))


def _check_limits(program: Program, profile: Profile) -> None:
    if (size := program.weight_bytes + program.unpacked_bytes) > (limit := _MAX_WEIGHT_BYTES[profile.isa]):
        raise EdgepackError(
            f"the packed weights take {size / 1e6:.0f} MB, over the "
            f"{limit / 1e6:.0f} MB that one program can hold; compress the model"
        )
    if profile.isa == "armv7" and program.arena_bytes + program.shared_scratch_bytes >= 2**31:
        raise EdgepackError(
            f"the activations take {program.arena_bytes / 1e6:.0f} MB, more than a 32-bit program can "
            "hold; use a smaller input, or a 64-bit board"
        )
    for port in program.inputs + program.outputs:
        if len(port.shape) > _MAX_RANK:
            raise EdgepackError(
                f"an input or output has shape {port.shape}, more than {_MAX_RANK} dimensions; reshape it"
            )
