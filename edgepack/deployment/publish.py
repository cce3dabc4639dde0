"""Put a finished build in its folder, in place of an earlier one and of nothing else."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

from edgepack.compiler.library import COMPANIONS, LIBRARY
from edgepack.formats.bundle import MANIFEST, read_manifest
from edgepack.util.digests import checksum
from edgepack.util.errors import EdgepackError
from edgepack.util.files import replacing

# The checksums of the header and the wrapper beside a manifest that does not list them.
_UNLISTED = {
    "edgepack.h": "48372a5cf0f128c30b8bf458f778203682ab4be8d2f133a138046c5488c97160",
    "edgepack_model.py": "74fb31835679b62b7827736de3be344d21d5b52a92d56563e97fe69582c60818",
}


def written_names(library: str | None) -> list[str]:
    """Return the names of a build's files, with the library's if it has one, and the manifest last."""
    return ["run", *([library, *COMPANIONS] if library else []), MANIFEST]


def earlier_names(out: Path, library: str | None) -> set[str]:
    """Return the files of an earlier build in `out`. Raise if a new build would replace any other file."""
    try:
        earlier = read_manifest(out)
    except EdgepackError:
        ours = set()
    else:
        listed = earlier.companions or _UNLISTED
        # A header or a wrapper that the user has edited is the user's.
        present = {name: checksum(out / name) for name in COMPANIONS if (out / name).is_file()}
        ours = {"run", earlier.library or LIBRARY, MANIFEST}
        ours |= {name for name, _ in present.items() & listed.items()}
    for name in reversed(written_names(library)):
        if os.path.lexists(out / name) and (name not in ours or (out / name).is_dir()):
            raise EdgepackError(
                f"{out / name} exists and is not from an earlier build, or was changed since; move it away, "
                "or choose another folder"
            )
    return ours


def publish(staging: Path, out: Path, library: str | None) -> None:
    names = written_names(library)
    stale = earlier_names(out, library) - set(names)
    with ExitStack() as files:
        # All are copied before any is replaced, so a full disk leaves the earlier build whole.
        for name in reversed(names):
            shutil.move(staging / name, files.enter_context(replacing(out / name)))
        for name in stale:
            (out / name).unlink(missing_ok=True)
