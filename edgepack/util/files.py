"""Write files atomically, and find where edgepack's own files live."""

import atexit
import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

import platformdirs

from edgepack.util.errors import EdgepackError

StrPath = str | os.PathLike[str]
_LEAST_FREE_BYTES = 64 << 20


@contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Turn an `OSError` in a block that writes to `path`, as on a full disk, into a clear error."""
    try:
        yield
    except OSError as error:
        raise EdgepackError(
            f"cannot write {path}: {error.strerror or error}; choose a writable file path with free space"
        ) from error


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if the block succeeds, and vanishes if it does not."""
    path = Path(path)
    temporary = path.parent / f".{secrets.token_hex(6)}.tmp{path.suffix}"
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def write_atomic(path: StrPath, content: str | bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def require_writable(path: Path) -> None:
    """Refuse now a file that could not be written once the work is done. This makes no folder."""
    if os.path.isdir(path):
        raise EdgepackError(f"cannot write {path}: it is a folder; choose a file path")
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise EdgepackError(f"cannot write {path}: {folder} is not a writable folder; choose another")


def refuse_overwrite(outputs: Iterable[StrPath | None], inputs: Iterable[object]) -> None:
    """Raise if an output is one of the command's inputs, under any name or link, or is named twice.

    `inputs` are arguments as the user gave them. Those that name no file (a module, a zoo name, None) pass.
    """
    named = [os.path.expanduser(each) for each in inputs if isinstance(each, str | os.PathLike)]
    sources = [path for name in named for path in (name, name.rpartition(":")[0]) if os.path.exists(path)]
    written: set[str] = set()
    for output in filter(None, outputs):
        for source in sources:
            if os.path.exists(output) and os.path.samefile(output, source):
                raise EdgepackError(f"writing {output} would destroy the input {source}; choose another name")
        if os.path.realpath(output) in written:
            raise EdgepackError(f"{output} is named for two outputs; give each its own name")
        written.add(os.path.realpath(output))


def cache_dir(name: str) -> Path:
    """Return a folder for things that can be made again. EDGEPACK_CACHE moves it."""
    path = Path(os.environ.get("EDGEPACK_CACHE") or platformdirs.user_cache_dir("edgepack")).absolute() / name
    with suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
        if os.access(path, os.W_OK) and shutil.disk_usage(path).free >= _LEAST_FREE_BYTES:
            return path
    return Path(_stand_in(path).name)


@cache
def _stand_in(folder: Path) -> tempfile.TemporaryDirectory[str]:
    """Return a temporary folder in place of a read-only or full cache, with links to that one's folders."""
    with writing(folder):
        temporary = tempfile.TemporaryDirectory(prefix="edgepack-cache-")
    atexit.register(temporary.cleanup)
    with suppress(OSError):
        for kept in filter(Path.is_dir, folder.iterdir()):
            Path(temporary.name, kept.name).symlink_to(kept)
    return temporary


def nameless_file(owner: object) -> IO[bytes]:
    """Open a file that vanishes with its owner. It is in the cache, since /tmp may be in memory."""
    file = tempfile.TemporaryFile(dir=cache_dir("images"))  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


def shipped_dir(name: str) -> Path:
    """Return `targets` or `tuning`, which is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
