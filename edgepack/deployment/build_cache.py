"""Cache whole builds by all that they depend on, so that repeating one loads neither torch nor TVM."""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from edgepack.formats.bundle import Bundle, read_manifest
from edgepack.formats.project import tuning_folder
from edgepack.util.cache import is_sealed, seal
from edgepack.util.digests import checksum, code_digest, digest, sources_digest
from edgepack.util.errors import EdgepackError
from edgepack.util.files import cache_dir, shipped_dir

MAX_BYTES = 2 << 30
_RECEIPT = "receipt.json"


def key(model: object, *settings: object) -> str | None:
    """Return a build's key, or None for code or an ONNX file, since those can read other files."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(model))
    is_file = path.suffix.lower() in (".epk", ".pt2")
    if not is_file and not os.fspath(model).isidentifier():
        return None
    with suppress(OSError):  # Opening the model explains it.
        tuning = [sources_digest(folder, "*.json") for folder in (shipped_dir("tuning"), tuning_folder())]
        return digest(code_digest(), tuning, path.name, is_file and checksum(path), *settings)
    return None


def fetch(key: str, folder: Path) -> Bundle | None:
    """Copy a cached build into the folder and return it, or return None. A damaged one is dropped."""
    kept = cache_dir("builds") / key
    with suppress(OSError):
        if is_sealed(kept / _RECEIPT):
            files, error = json.loads((kept / _RECEIPT).read_text())
            for name in files:
                shutil.copy(kept / name, folder)
            if files == _described(folder):
                os.utime(kept)
                return Bundle(folder, read_manifest(folder), error)
    for copied in folder.iterdir():
        copied.unlink()
    shutil.rmtree(kept, ignore_errors=True)
    return None


def keep(key: str, bundle: Bundle) -> None:
    """Cache a build, evicting those used longest ago. A full disk or a concurrent build only loses time."""
    home = cache_dir("builds")
    with suppress(OSError, EdgepackError), tempfile.TemporaryDirectory(dir=home) as name:
        copy = shutil.copytree(bundle.directory, Path(name, key))
        (copy / _RECEIPT).write_text(json.dumps([_described(copy), bundle.max_abs_error]))
        seal(copy / _RECEIPT)
        copy.rename(home / key)
        total = 0
        for kept in sorted(home.iterdir(), key=os.path.getmtime, reverse=True):
            if (total := total + sum(map(os.path.getsize, kept.iterdir()))) > MAX_BYTES:
                shutil.rmtree(kept)


def _described(folder: Path) -> dict[str, str]:
    """Return each file's checksum and permissions, by name."""
    return {path.name: f"{checksum(path)} {path.stat().st_mode:o}" for path in folder.iterdir()}
