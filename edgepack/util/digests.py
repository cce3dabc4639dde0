"""Make the keys of results that are kept to be used again."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any


def digest(*parts: object) -> str:
    """Return 16 hex digits that hash the parts' `repr`, which has to show all that they hold."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def array_digest(array: Any) -> str:
    """Return a digest of a NumPy array's shape, type and contents."""
    return digest(array.shape, array.dtype.str, hashlib.sha256(array.ravel().data).digest())


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sources_digest(folder: Path, pattern: str) -> str:
    """Return a digest of the names and contents of the matching files in a folder, at any depth."""
    files = sorted(path for path in folder.rglob(pattern) if path.is_file() and path.suffix != ".pyc")
    return digest([(path.relative_to(folder).as_posix(), checksum(path)) for path in files])


@cache
def code_digest() -> str:
    """Return a digest of edgepack's files, which change in a checkout, and of its libraries' versions."""
    tools = [version(name) for name in ("torch", "numpy", "scipy", "apache-tvm", "ziglang")]
    return digest(sources_digest(Path(__file__).parents[1], "*"), tools)
