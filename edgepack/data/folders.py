"""Read image folders. Only file names are held in memory, and pictures are decoded batch by batch."""

import hashlib
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgepack.data.samples import Batch, Reader
from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import Shape
from edgepack.models.pictures import normalise, read_pixels
from edgepack.util.errors import EdgepackError
from edgepack.util.files import nameless_file
from edgepack.util.formatting import abridged
from edgepack.util.progress import track

# Pillow reads HEIC only with a plugin. Such pictures are then an error, rather than passed over.
_FORMATS = "jpg jpeg jpe jfif jp2 png bmp webp avif heic heif tif tiff ppm pgm pbm pnm gif tga"
PICTURE_SUFFIXES = tuple(f".{name}" for name in _FORMATS.split())
_MAX_CACHE_BYTES = 2 << 30
_MOST_FAULTS = 50
READING = "Reading the pictures"


def _visible(name: str) -> bool:
    """Return False for what Finder, Jupyter, a NAS or a zip from a Mac leaves behind."""
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__", "@eaDir")


def entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            yield from (entry for entry in found if _visible(entry.name))
    except OSError as error:
        raise EdgepackError(f"cannot list {folder}: {error.strerror}; check its permissions") from error


def _pictures(folder: Path, nested: bool, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the paths of a folder's pictures. Links to folders are followed, unless they lead back up."""
    if (real := os.path.realpath(folder)) not in above:
        for entry in entries(folder):
            if entry.is_dir():
                yield from _pictures(Path(entry.path), True, (*above, real)) if nested else ()
            elif entry.name.lower().endswith(PICTURE_SUFFIXES):
                yield entry.path


def has_pictures(folder: Path) -> bool:
    return any(_pictures(folder, True))


def picture_folders(folder: Path) -> list[Path]:
    """Return the subfolders that have a picture somewhere inside, sorted by name."""
    inside = sorted(Path(entry.path) for entry in entries(folder) if entry.is_dir())
    return [each for each in inside if any(_pictures(each, True, (os.path.realpath(folder),)))]


def image_names(folder: Path, root: Path, nested: bool) -> np.ndarray:
    """Return the pictures' sorted paths from `root` as one array of bytes, which keeps a million small."""
    start = len(os.fsencode(os.path.join(root, "")))
    return np.sort(np.array([os.fsencode(path)[start:] for path in _pictures(folder, nested)], bytes))


def faults(read: Callable[[int], object], numbers: Sequence[int], title: str = READING) -> list[str]:
    """Call `read` on each number, in threads, and return the messages of the errors that it raises."""

    def attempt(chunk: Sequence[int]) -> list[str]:
        found = []
        for number in chunk:
            try:
                read(number)
            except EdgepackError as error:
                found.append(str(error))
        return found

    chunks = [numbers[start : start + 64] for start in range(0, len(numbers), 64)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(chain.from_iterable(track(pool.map(attempt, chunks), title, len(chunks))))


def refuse_faults(found: list[str], what: str = "picture(s)") -> None:
    if found := list(dict.fromkeys(found)):
        heading = f"{len(found)} {what} are unusable; mend or remove them:"
        raise EdgepackError("\n  ".join([heading, *abridged(found, _MOST_FAULTS)]))


class FileReader(Reader):
    root: Path
    names: np.ndarray

    def path(self, number: int) -> Path:
        return self.root / os.fsdecode(self.names[number])

    @abstractmethod
    def check(self, number: int) -> None:
        """Read all that belongs to one file, and raise if any of it is faulty."""

    @contextmanager
    def naming_every_fault(self) -> Iterator[None]:
        """If the block fails, name every faulty picture. Calibration reads few, and checks none first."""
        try:
            yield
        except EdgepackError:
            refuse_faults(faults(self.check, range(len(self.names))))
            raise

    def digest(self, indices: np.ndarray) -> bytes:
        return self._files_digest

    @cached_property
    def _files_digest(self) -> bytes:
        digest = hashlib.sha256()
        for number in range(len(self.names)):
            with suppress(OSError):  # Reported when the picture is wanted.
                digest.update(hashlib.sha256(self.path(number).read_bytes()).digest())
        return digest.digest()


class FolderReader(FileReader):
    """Up to 2 GB of decoded pixels are kept in a nameless file, so that later epochs decode nothing."""

    def __init__(
        self, root: Path, names: np.ndarray, labels: np.ndarray | None, shape: Shape, steps: Preprocessing
    ) -> None:
        self.root, self.names, self.labels, self.shape, self.steps = root, names, labels, shape, steps
        self.augmentable = True
        self.preprocesses(shape, steps)
        self._cached = np.zeros(min(len(names), _MAX_CACHE_BYTES // prod(shape)), bool)
        self._cache = nameless_file(self)

    def has_targets(self, indices: np.ndarray) -> bool:
        return self.labels is not None

    def verify(self, indices: np.ndarray) -> list[str]:
        return faults(self.check, np.sort(indices).tolist())

    def check(self, number: int) -> None:
        self._pixels(number)

    def digest(self, indices: np.ndarray) -> bytes:
        return super().digest(indices) + (b"" if self.labels is None else self.labels.tobytes())

    def read(self, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        # Pillow decodes without the GIL, so the next batch is read while this one is used.
        with self.naming_every_fault(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
            start = pool.map if torch.get_num_threads() > 1 else map
            coming = start(self._pixels, batches[0]) if batches else ()
            for number, indices in enumerate(batches, 1):
                pixels = np.stack(list(coming))
                coming = start(self._pixels, batches[number]) if number < len(batches) else ()
                yield torch.from_numpy(normalise(pixels, self.steps)).contiguous(), self.targets(indices)

    def targets(self, indices: np.ndarray) -> Any:
        return None if self.labels is None else torch.from_numpy(self.labels[indices]).long()

    def _pixels(self, index: int) -> np.ndarray:
        channels, height, width = self.shape
        size, fits = prod(self.shape), index < len(self._cached)
        if fits and self._cached[index]:
            content = os.pread(self._cache.fileno(), size, int(index) * size)
            return np.frombuffer(content, np.uint8).reshape(height, width, channels)
        pixels = read_pixels(self.path(index), (1, *self.shape), self.steps)
        if fits and pixels.dtype == np.uint8:
            with suppress(OSError):  # On a full disk, decode it again next time.
                self._cached[index] = (
                    os.pwrite(self._cache.fileno(), pixels.tobytes(), int(index) * size) == size
                )
        return pixels
