"""Make super-resolution data from plain pictures: each tile is a target, and its reduction the input."""

import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from edgepack.data.folders import FileReader, faults, refuse_faults
from edgepack.data.samples import Batch, Samples
from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import Shape
from edgepack.models.pictures import normalise, picture_size, read_pixels, resized, upright_pixels
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note, track

_CACHE_BYTES = 2 << 30


def scale_of(shape: Shape, output: Shape) -> int | None:
    """Return the whole factor by which a model with these example shapes enlarges a picture, or None."""
    if len(shape) == len(output) == 3 and shape[0] == output[0] and shape[0] in (1, 3):
        scale = output[1] // shape[1]
        if scale > 1 and output[1:] == (scale * shape[1], scale * shape[2]):
            return scale
    return None


class TileReader(FileReader):
    """Each picture is cut into tiles of the model's output size. What is left at its edges is not used."""

    overlaps = True

    def __init__(self, root: Path, names: np.ndarray, shape: Shape, scale: int, steps: Preprocessing) -> None:
        self.shape, self.scale, self.steps = shape, scale, steps
        self.augmentable = True
        self.root, self.names, self.sizes = root, names, np.zeros((len(names), 2), int)
        self.preprocesses((*shape, scale), steps)
        for number in track(range(len(names)), "Measuring the pictures", len(names)):
            self.sizes[number] = picture_size(self.path(number))
        self.tile = np.array(shape[1:]) * scale
        self.tile_counts = self.sizes // self.tile
        self.ends = self.tile_counts.prod(1).cumsum()
        size = f"{self.tile[1]}x{self.tile[0]}"
        if not self.ends[-1]:
            raise EdgepackError(
                f"{self.path(0)} and the pictures with it are smaller than the model's output of {size}; "
                "give larger ones, or a smaller --shape"
            )
        if small := int((self.tile_counts.prod(1) == 0).sum()):
            note(f"Skipping {small} picture(s) smaller than the model's output of {size}.")
        kept = max(1, int(_CACHE_BYTES // (self.sizes.prod(1).mean() * shape[0] * (1 + scale**-2))))
        self._pair = lru_cache(kept)(self._decode)

    def samples(self) -> Samples:
        return Samples(self, np.arange(self.ends[-1]))

    def read(self, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        for indices in batches:
            with self.naming_every_fault():
                small, large = zip(*map(self._tiles, indices), strict=True)
            yield self._tensor(small), self._tensor(large)

    def verify(self, indices: np.ndarray) -> list[str]:
        return faults(self.check, np.unique(np.searchsorted(self.ends, indices, side="right")).tolist())

    def check(self, number: int) -> None:
        self._pair(number)

    def augment(self, inputs: Tensor, targets: Tensor | None, flip: bool) -> Batch:
        """Mirror and transpose input and target alike. Tiles are crops already, so none is shifted."""
        turns = [lambda x: x.flip(2), lambda x: x.flip(3)]
        if self.shape[1] == self.shape[2]:
            turns.append(lambda x: x.mT)
        for turn in turns if flip else ():
            chosen = torch.rand(len(inputs), 1, 1, 1) < 0.5
            inputs = torch.where(chosen, turn(inputs), inputs)
            targets = None if targets is None else torch.where(chosen, turn(targets), targets)
        return inputs, targets

    def bicubic(self, indices: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each input's bicubic enlargement, made from its whole picture, with the target."""
        enlarged = lru_cache(1)(
            lambda number: resized(self._pair(number)[0], *self._size(number, self.scale), "bicubic")
        )
        for index in np.sort(indices):
            number, window = self._place(index, self.scale)
            yield self._tensor([enlarged(number)[window]]), self._tensor([self._pair(number)[1][window]])

    def _tensor(self, tiles: Sequence[np.ndarray]) -> Tensor:
        return torch.from_numpy(normalise(np.stack(tiles), self.steps)).contiguous()

    def _place(self, index: int, scale: int) -> tuple[int, tuple[slice, slice]]:
        number = int(np.searchsorted(self.ends, index, side="right"))
        rows, columns = self.tile_counts[number]
        row, column = divmod(index - self.ends[number] + rows * columns, columns)
        height, width = scale * self.shape[1], scale * self.shape[2]
        return number, (slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width))

    def _tiles(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        (number, inner), (_, outer) = self._place(index, 1), self._place(index, self.scale)
        small, large = self._pair(number)
        return small[inner], large[outer]

    def _size(self, number: int, scale: int) -> tuple[int, int]:
        height, width = (self.sizes[number] // self.scale * scale).tolist()
        return height, width

    def _decode(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        pixels = read_pixels(self.path(number), (1, self.shape[0], *self.sizes[number].tolist()))
        height, width = self._size(number, 1)
        large = pixels[: height * self.scale, : width * self.scale]
        return resized(large, height, width, "bicubic"), large


def tile_readers(
    root: Path, parts: dict[str, np.ndarray], shape: Shape, scale: int, steps: Preprocessing
) -> dict[str, TileReader]:
    """Return a reader for each part's pictures. If one does not open, the error names all corrupt ones."""
    try:
        return {part: TileReader(root, names, shape, scale, steps) for part, names in parts.items()}
    except EdgepackError:
        paths = [root / os.fsdecode(name) for names in parts.values() for name in names]
        refuse_faults(faults(lambda number: upright_pixels(paths[number], shape[0]), range(len(paths))))
        raise


def hold_out_pictures(whole: Samples) -> tuple[Samples, Samples | None]:
    """Hold out a fixed tenth of the pictures, at least one of two. One picture's tiles are too much alike."""
    assert isinstance(whole.reader, TileReader)
    pictures = np.searchsorted(whole.reader.ends, whole.indices, side="right")
    shuffled = np.random.default_rng(0).permutation(np.unique(pictures))
    held = np.isin(pictures, shuffled[: max(len(shuffled) // 10, len(shuffled) > 1)])
    return whole.select(~held), whole.select(held) or None
