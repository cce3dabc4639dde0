"""Compile and link C for every board with Zig, and cache the objects that it makes."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import ziglang  # type: ignore[import-untyped]
from filelock import FileLock

from edgepack.util.cache import is_sealed, seal, seal_of
from edgepack.util.digests import digest, sources_digest
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, cache_dir, replacing, writing
from edgepack.util.progress import note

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
# Zig quotes nothing in the linker's command. Only the paths into its cache may hold spaces.
_CACHED_FILE = r"/.*?/o/[0-9a-f]{32}/\S+"

Environment = Mapping[str, str]


def triple(isa: str, libc: str = "musl") -> str:
    return f"arm-linux-{libc}eabihf" if isa == "armv7" else f"{isa}-linux-{libc}"


def target_flags(isa: str, *, glibc: bool = False) -> list[str]:
    """Return the flags for both compiling and linking. Any other choice would be another libc to build."""
    target = f"{triple(isa, 'gnu')}.{_OLDEST_GLIBC}" if glibc else triple(isa)
    return ["-target", target, f"-mcpu={_BASELINES[isa]}", "-O2", "-s"]


def _libc_cache() -> dict[str, str]:
    """Return the environment that selects our cache, if Zig's own was found damaged, and else nothing."""
    ours = cache_dir("zig") / "current"
    return {"ZIG_GLOBAL_CACHE_DIR": str(ours.resolve())} if ours.is_dir() else {}


def start(
    *arguments: StrPath, folder: Path | None = None, env: Environment | None = None
) -> subprocess.Popen[str]:
    """Start Zig in `folder`, or else in a cache folder.

    Never in the user's: from a folder above its own, Zig would build its libc again, under relative paths.
    """
    try:
        return subprocess.Popen(
            [HOME / "zig", *arguments],
            cwd=folder or cache_dir("runtime"),
            env={**os.environ, **_libc_cache(), **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise EdgepackError(f"cannot start Zig: {error}; reinstall the ziglang package") from error


def run(*arguments: StrPath, folder: Path | None = None, env: Environment | None = None) -> str:
    with start(*arguments, folder=folder, env=env) as done:
        try:
            output, _ = done.communicate()
        finally:
            done.kill()
    if done.returncode != 0:
        raise EdgepackError(
            f"Zig failed with status {done.returncode}; check that the temporary and cache folders are "
            f"writable and have free space\n{output.strip()[-2000:]}"
        )
    return output


def _cc(*arguments: StrPath, folder: Path, env: Environment) -> str:
    """Run `zig cc -v` and return its output. Only its C library comes from a cache, and that is checked."""
    with tempfile.TemporaryDirectory(dir=folder) as local:
        told = run("cc", *arguments, "-v", folder=folder, env={**env, "ZIG_LOCAL_CACHE_DIR": local})
    for command in re.findall(r"^ld\.lld .*$", told, re.MULTILINE)[-1:]:  # Any before it built the library.
        for word in _words(command):
            if re.fullmatch(_CACHED_FILE, word) and not _is_sound(Path(word)):
                raise EdgepackError(f"{word} is damaged; check the disk that holds it")
    return told


def _words(command: str) -> list[str]:
    return re.findall(rf"{_CACHED_FILE}|\S+", command)


def _is_sound(library: Path) -> bool:
    """Check a cached library. Zig never does, and its linker takes an empty file for an empty script."""
    if seal_of(library).exists():
        return is_sealed(library)
    with suppress(OSError), library.open("rb") as file:
        if file.read(4) in (b"\x7fELF", b"!<ar"):
            with suppress(EdgepackError):  # The cache may be read-only.
                seal(library)
            return True
    return False


def _with_sound_cache(work: Callable[[Environment], None]) -> None:
    """If the work fails, do it with an empty cache, which replaces the old one if that was the cause.

    Zig's own cache is left as it is, since other programs use it.
    """
    with suppress(EdgepackError):
        return work({})
    home = cache_dir("zig")
    with writing(home), FileLock(home / "lock"):
        with suppress(EdgepackError):  # Another build may have replaced it meanwhile.
            return work({})
        note("Zig failed, so it starts again with an empty cache ...")
        fresh = Path(tempfile.mkdtemp(dir=home))
        try:
            work({"ZIG_GLOBAL_CACHE_DIR": str(fresh)})
            with replacing(home / "current") as current:
                current.symlink_to(fresh.name)
        finally:
            for each in home.iterdir():
                if each.resolve() != (home / "current").resolve():
                    shutil.rmtree(each, ignore_errors=True)


def link(
    isa: str, flags: list[str], options: list[str], objects: list[Path], out: Path, folder: Path
) -> None:
    """Link as `zig cc` would with `flags`, and with further `options` of the linker's own.

    `zig cc` refuses some of those, so it only links an empty program, to tell its command line and its libc.
    """
    (folder / "empty.c").write_text(EMPTY_PROGRAM)
    run("clang", "-target", triple(isa), "-c", "empty.c", folder=folder)

    def work(env: Environment) -> None:
        told = _cc(*flags, "empty.o", "-lm", "-o", "empty", folder=folder, env=env)
        command = re.search(r"^ld\.lld (.*) -o empty (.*) ?empty\.o (.*)$", told, re.MULTILINE)
        if not command:
            raise EdgepackError(
                f"Zig did not tell how it links; reinstall the ziglang package\n{told[-2000:]}"
            )
        first, start, libc = map(_words, command.groups())
        run("ld.lld", *first, *options, "-o", out, *start, *objects, *libc, folder=folder)

    _with_sound_cache(work)


@cache
def _runtime_digest() -> str:
    return version("ziglang") + sources_digest(RUNTIME, "*.[ch]")


def compile_cached(source: str, suffix: str, flags: list[str]) -> Path:
    """Compile a file of the runtime, unless that has been done for these sources and flags."""
    key = digest(_runtime_digest(), source, flags)
    path = cache_dir("runtime") / f"{Path(source).stem}-{key}{suffix}"

    def work(env: Environment) -> None:
        with tempfile.TemporaryDirectory(prefix="edgepack-compile-") as folder, replacing(path) as temporary:
            arguments: list[StrPath] = [*flags, "-std=gnu11", "-D_GNU_SOURCE", RUNTIME / source]
            _cc(*arguments, "-o", path.name, folder=Path(folder), env=env)
            shutil.move(Path(folder, path.name), temporary)
        seal(path)

    if not is_sealed(path):
        with FileLock(path.parent / "lock"):
            if not is_sealed(path):
                _with_sound_cache(work)
    return path
