"""Zig as the C compiler and linker for every board, and a cache of the objects that it makes."""

import re
import subprocess
from functools import cache
from importlib.metadata import version
from pathlib import Path

import ziglang  # type: ignore[import-untyped]
from filelock import FileLock

from edgepack.util.digests import digest, sources_digest
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, cache_dir, replacing

HOME = Path(ziglang.__file__).parent
RUNTIME = Path(__file__).parent

# Zig builds a libc for each target and CPU, which takes half a minute. So support code is built for one
# baseline an ISA, which every core of it runs. Only the kernels are specific to a core.
_BASELINES = {
    "armv7": "generic+v7a+vfp3+neon",
    "aarch64": "baseline+fix_cortex_a53_835769",
    "x86_64": "baseline",
}
_OLDEST_GLIBC = "2.28"  # Debian 10
EMPTY_PROGRAM = "int main(void) { return 0; }\n"


def triple(isa: str, libc: str = "musl") -> str:
    return f"arm-linux-{libc}eabihf" if isa == "armv7" else f"{isa}-linux-{libc}"


def target_flags(isa: str, *, glibc: bool = False) -> list[str]:
    """For compiling and for linking alike: every other choice of them would be another libc to build."""
    target = f"{triple(isa, 'gnu')}.{_OLDEST_GLIBC}" if glibc else triple(isa)
    return ["-target", target, f"-mcpu={_BASELINES[isa]}", "-O2", "-s"]


def start(*arguments: StrPath, folder: Path | None = None) -> subprocess.Popen[str]:
    """Start Zig in `folder`, or else in a cache folder.

    Never in the user's: from a folder above its own, Zig would build its libc again, under relative paths.
    """
    try:
        return subprocess.Popen(
            [HOME / "zig", *arguments],
            cwd=folder or cache_dir("runtime"),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise EdgepackError(f"cannot start Zig: {error}; reinstall the ziglang package") from error


def run(*arguments: StrPath, folder: Path | None = None) -> str:
    with start(*arguments, folder=folder) as done:
        output, _ = done.communicate()
    if done.returncode != 0:
        raise EdgepackError(
            f"Zig failed with status {done.returncode}; check that the temporary and cache folders are "
            f"writable and have free space\n{output.strip()[-2000:]}"
        )
    return output


def link(
    isa: str, flags: list[str], options: list[str], objects: list[Path], out: Path, folder: Path
) -> None:
    """Link as `zig cc` would with `flags`, and with further `options` of the linker's own.

    `zig cc` refuses some of those, so it only links an empty program, to tell its command line and its libc.
    """
    (folder / "empty.c").write_text(EMPTY_PROGRAM)
    run("clang", "-target", triple(isa), "-c", "empty.c", folder=folder)
    told = run("cc", *flags, "-v", "empty.o", "-lm", "-o", "empty", folder=folder)
    command = re.search(r"^ld\.lld (.*) -o empty (.*) ?empty\.o (.*)$", told, re.MULTILINE)
    if not command:
        raise EdgepackError(f"Zig did not tell how it links; reinstall the ziglang package\n{told[-2000:]}")
    # Nothing is quoted. Only the paths into Zig's cache may hold spaces.
    first, start, libc = (re.findall(r"/.*?/o/[0-9a-f]{32}/\S+|\S+", part) for part in command.groups())
    run("ld.lld", *first, *options, "-o", out, *start, *objects, *libc, folder=folder)


@cache
def _runtime_digest() -> str:
    return version("ziglang") + sources_digest(RUNTIME, "*.[ch]")


def compile_cached(source: str, suffix: str, flags: list[str]) -> Path:
    """Compile a file of the runtime, unless that has been done for these sources and flags."""
    key = digest(_runtime_digest(), source, flags)
    path = cache_dir("runtime") / f"{Path(source).stem}-{key}{suffix}"
    if not path.exists():
        with FileLock(path.parent / "lock"):
            if not path.exists():
                with replacing(path) as temporary:
                    run("cc", *flags, "-std=gnu11", "-D_GNU_SOURCE", RUNTIME / source, "-o", temporary)
    return path
