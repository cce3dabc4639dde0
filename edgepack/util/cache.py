"""Keep checksums beside the files of a cache, so that a damaged entry is made again and never used."""

from pathlib import Path

from edgepack.util.digests import checksum
from edgepack.util.files import write_atomic


def seal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _checksums(paths: tuple[Path, ...]) -> bytes:
    return "".join(f"{checksum(path)}\n" for path in paths).encode()


def seal(*paths: Path) -> None:
    """Record the checksums of these files, in a file beside the first."""
    write_atomic(seal_of(paths[0]), _checksums(paths))


def is_sealed(*paths: Path) -> bool:
    try:
        return seal_of(paths[0]).read_bytes() == _checksums(paths)
    except OSError:
        return False
