"""A `qemu-user` of our own, for systems whose own cannot count: Debian 12's, unpacked into the cache.

It brings all its libraries, so it runs on any Linux, and it needs no root.
"""

import hashlib
import io
import platform
import tarfile
import urllib.request
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from edgepack.util.digests import checksum
from edgepack.util.errors import EdgepackError
from edgepack.util.files import cache_dir
from edgepack.util.progress import track

PACKAGES = Path(__file__).with_suffix(".txt")
MIRRORS = ("http://deb.debian.org/debian", "http://archive.debian.org/debian")
"""A release moves to the second when it retires. The checksums vouch for the files, as they do in apt."""

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_AR_MAGIC, _AR_HEADER = 8, 60


def _folder() -> Path:
    return cache_dir("qemu") / f"{platform.machine()}-{checksum(PACKAGES)[:12]}"


def command(name: str) -> list[str] | None:
    """What runs `qemu-arm` or `qemu-aarch64`, once fetched."""
    folder = _folder()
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
    """A package is an `ar` archive, whose last member is a tar file of what it installs."""
    at = _AR_MAGIC
    while not package.startswith(b"data.tar", at):
        size = int(package[at + 48 : at + 58])
        at += _AR_HEADER + size + size % 2
    with tarfile.open(fileobj=io.BytesIO(package[at + _AR_HEADER :])) as archive:
        wanted = ("./lib/", "./usr/lib/", "./usr/bin/qemu-arm", "./usr/bin/qemu-aarch64")
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        archive.extractall(folder, (member for member in archive if member.name.startswith(wanted)))


def fetch() -> None:
    """About 20 MB, once."""
    architecture, folder = _ARCHITECTURES.get(platform.machine()), _folder()
    if architecture is None:
        raise EdgepackError(f"counting needs x86-64 or AArch64, and this is {platform.machine()}; use --host")
    pins = [
        line.split() for line in PACKAGES.read_text().splitlines() if line.endswith(f"_{architecture}.deb")
    ]
    with FileLock(folder.parent / "lock"), TemporaryDirectory(dir=folder.parent) as name:
        if not folder.exists():
            for sha256, path in track(pins, "Fetching QEMU from Debian"):
                _unpack(_download(path, sha256), Path(name, "root"))
            Path(name, "root").rename(folder)
