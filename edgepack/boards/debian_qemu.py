"""Fetch Debian 12's `qemu-user` into the cache, for systems whose own QEMU cannot count.

It brings all its libraries, so it runs on any Linux, and it needs no root.
"""

import hashlib
import io
import platform
import shutil
import subprocess
import tarfile
import urllib.request
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from edgepack.util.cache import is_sealed, seal, seal_of
from edgepack.util.digests import checksum
from edgepack.util.errors import EdgepackError
from edgepack.util.files import cache_dir
from edgepack.util.progress import track

PACKAGES = Path(__file__).with_suffix(".txt")
MIRRORS = ("http://deb.debian.org/debian", "http://archive.debian.org/debian")
"""A retired release moves to the second mirror. The checksums vouch for the files, as they do in apt."""

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_AR_MAGIC, _AR_HEADER = 8, 60
_found_whole: set[Path] = set()


def _folder() -> Path:
    return cache_dir("qemu") / f"{platform.machine()}-{checksum(PACKAGES)[:12]}"


def _files(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return sorted(path for path in found if path.suffix != ".sha256")


def _is_whole(folder: Path) -> bool:
    """Return whether the fetched QEMU is undamaged. One without checksums gets them if it still runs."""
    if folder not in _found_whole and (files := _files(folder)):
        if seal_of(files[0]).exists():
            is_whole = is_sealed(*files)
        elif is_whole := all(_runs(_command(folder, name)) for name in ("qemu-arm", "qemu-aarch64")):
            with suppress(EdgepackError):  # The cache may be read-only.
                seal(*files)
        if is_whole:
            _found_whole.add(folder)
    return folder in _found_whole


def _runs(qemu: list[str] | None) -> bool:
    with suppress(OSError):
        return qemu is not None and subprocess.run([*qemu, "--version"], capture_output=True).returncode == 0
    return False


def command(name: str) -> list[str] | None:
    """Return the command for `qemu-arm` or `qemu-aarch64`, or None if it is not fetched or is damaged."""
    return _command(_folder(), name) if _is_whole(_folder()) else None


def _command(folder: Path, name: str) -> list[str] | None:
    loader = next(folder.glob("lib/*/ld-linux-*"), None)
    if loader is None:
        return None
    libraries = f"{loader.parent}:{folder / 'usr/lib' / loader.parent.name}"
    return [str(loader), "--library-path", libraries, str(folder / "usr/bin" / name)]


def _download(path: str, sha256: str) -> bytes:
    failures = []
    for mirror in MIRRORS:
        try:
            with urllib.request.urlopen(f"{mirror}/{path}", timeout=60) as response:
                content: bytes = response.read()
        except OSError as error:
            failures.append(f"{mirror}: {error}")
            continue
        if hashlib.sha256(content).hexdigest() == sha256:
            return content
        failures.append(f"{mirror}: its checksum is wrong")
    raise EdgepackError(
        f"cannot download {path} ({'; '.join(failures)}); check the network and try again, or put on the "
        "PATH a QEMU from 7.2 to 10 that was configured with --enable-plugins"
    )


def _unpack(package: bytes, folder: Path) -> None:
    """Unpack QEMU and libraries from a .deb, which is an `ar` archive that ends in a tar of its files."""
    at = _AR_MAGIC
    while not package.startswith(b"data.tar", at):
        size = int(package[at + 48 : at + 58])
        at += _AR_HEADER + size + size % 2
    with tarfile.open(fileobj=io.BytesIO(package[at + _AR_HEADER :])) as archive:
        wanted = ("./lib/", "./usr/lib/", "./usr/bin/qemu-arm", "./usr/bin/qemu-aarch64")
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        archive.extractall(folder, (member for member in archive if member.name.startswith(wanted)))


def fetch() -> None:
    """Download and unpack QEMU, about 20 MB, unless it is there already."""
    architecture, folder = _ARCHITECTURES.get(platform.machine()), _folder()
    if architecture is None:
        raise EdgepackError(f"counting needs x86-64 or AArch64, and this is {platform.machine()}; use --host")
    pins = [
        line.split() for line in PACKAGES.read_text().splitlines() if line.endswith(f"_{architecture}.deb")
    ]
    with FileLock(folder.parent / "lock"), TemporaryDirectory(dir=folder.parent) as name:
        if not _is_whole(folder):
            for sha256, path in track(pins, "Fetching QEMU from Debian"):
                _unpack(_download(path, sha256), Path(name, "root"))
            seal(*_files(Path(name, "root")))
            shutil.rmtree(folder, ignore_errors=True)
            Path(name, "root").rename(folder)
