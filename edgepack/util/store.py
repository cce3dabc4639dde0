"""Keep a long command's results in a folder as it goes, so that the same command can resume from them."""

import glob
import secrets
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel

from edgepack.util.digests import checksum
from edgepack.util.errors import EdgepackError
from edgepack.util.files import write_atomic, writing
from edgepack.util.progress import note
from edgepack.util.validation import load_json

INDEX = "store.json"
_LOCK, _SCRATCH = ".store.lock", ".store-making-"


class _Entry(BaseModel):
    key: str
    sha256: str


class _Index(BaseModel):
    version: Literal[1]
    files: dict[str, list[_Entry]]
    """A file has two entries while it is being replaced, so that a kill leaves it known either way."""


class Store(ExitStack):
    """A store is locked while it is entered. Each file has a checksum, and a key of all that it depends on.

    A file is replaced only if the store wrote it, under the same key, and nothing has changed it since.
    Any other moves into `superseded/`, since it may be the user's own or have taken hours to make.
    """

    def __init__(self, folder: Path, marker: str, claims: Iterable[str]) -> None:
        """A folder is the store's if it has an index or the `marker`, as one of an earlier release has.

        Any other is refused if it holds a file that matches one of the patterns in `claims`.
        """
        super().__init__()
        self.folder = folder
        if not (self._read_index() or (folder / marker).exists()):
            for path in (path for pattern in (*claims, INDEX) for path in folder.glob(pattern)):
                if path.name != _LOCK:
                    raise EdgepackError(
                        f"{folder} holds other files than edgepack's, such as {path.name}; "
                        "move them, or choose another -o"
                    )

    def _read_index(self) -> _Index | None:
        try:
            return load_json(_Index, self.folder / INDEX, "a store's index", 64 << 20)
        except EdgepackError:
            return None

    def __enter__(self) -> Self:
        with ExitStack() as stack, writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(self.folder / _LOCK, timeout=0))
            except Timeout as error:
                raise EdgepackError(
                    f"another command is writing to {self.folder}; wait for it, or choose another -o"
                ) from error
            for left in self.folder.glob(f"{_SCRATCH}*"):
                shutil.rmtree(left)
            index = self._read_index()
            self._files = index.files if index else {}
            if not index:
                self.set_aside([INDEX])
                self._write_index()
            self.push(stack.pop_all())
        return self

    def _write_index(self) -> None:
        write_atomic(self.folder / INDEX, _Index(version=1, files=self._files).model_dump_json(indent=1))

    def _entry(self, name: str) -> _Entry | None:
        """Return the index's entry for the file as it is now, or None if the store did not write that."""
        try:
            found = checksum(self.folder / name)
        except OSError:
            return None
        return next((entry for entry in self._files.get(name, ()) if entry.sha256 == found), None)

    def is_damaged(self, name: str) -> bool:
        """Return whether the store wrote the file, and it has been changed or removed since."""
        return name in self._files and not self._entry(name)

    def has(self, key: str, *names: str) -> bool:
        return all((entry := self._entry(name)) and entry.key == key for name in names)

    @contextmanager
    def making(self, key: str) -> Iterator[Path]:
        """Yield an empty folder. If the block succeeds, its files join the store under the same names."""
        with writing(self.folder):
            temporary = tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=self.folder)
        with temporary as scratch:
            yield Path(scratch)
            made = sorted(path for path in Path(scratch).rglob("*") if path.is_file())
            with writing(self.folder):
                self._keep(key, {path.relative_to(scratch).as_posix(): path for path in made})

    def _keep(self, key: str, made: dict[str, Path]) -> None:
        self.set_aside(name for name in made if not self.has(key, name))
        new = {name: [_Entry(key=key, sha256=checksum(path))] for name, path in made.items()}
        self._files |= {name: entry + self._files.get(name, []) for name, entry in new.items()}
        self._write_index()
        for name, path in made.items():
            (self.folder / name).parent.mkdir(exist_ok=True)
            path.replace(self.folder / name)
        self._files |= new
        self._write_index()

    def set_aside(self, names: Iterable[str]) -> None:
        """Move those of the files that exist into a new folder in the `superseded/` beside them."""
        token = secrets.token_hex(4)
        moved: dict[Path, list[str]] = {}
        for path in (self.folder / name for name in names):
            if path.exists() or path.is_symlink():
                aside = path.parent / "superseded" / token
                with writing(aside):
                    aside.mkdir(parents=True, exist_ok=True)
                    path.replace(aside / path.name)
                moved.setdefault(aside, []).append(path.name)
        for aside, files in moved.items():
            note(f"Outdated, damaged or edited, and so moved to {aside}: {', '.join(files)}")

    def checkpoint(self, name: str, key: str) -> Path:
        """Return the checkpoint's path for training `name`. One damaged or of another key moves aside."""
        path = self.folder / f"{name}.{key}.checkpoint"
        path.parent.mkdir(exist_ok=True)
        found = self.folder.glob(f"{glob.escape(name)}.{'[0-9a-f]' * len(key)}.checkpoint*")
        unfit = [each for each in found if not (each.name.startswith(path.name) and _is_whole_zip(each))]
        self.set_aside(each.relative_to(self.folder).as_posix() for each in unfit)
        return path


def _is_whole_zip(path: Path) -> bool:
    """Check a checkpoint by its own ZIP checksums, since it changes too often for the index."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return False
