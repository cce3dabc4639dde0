"""Packed weights as a program carries them: the model's own streams, and where each decoded value goes.

`runtime/unpack.c` reads this. It knows no kernel's layout, which is found by packing the weights' numbers.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from edgepack.graph import huffman
from edgepack.graph.packed import Packed

_HEADER_BYTES = 56
_MAX_SCRATCH_BYTES = 4 << 20


class _Header(NamedTuple):
    is_int8: int
    filters: int
    kernels: int
    """A filter has this many kernels."""
    taps: int
    values: int
    """The panels hold this many values for a kernel."""
    pattern_count: int
    patch_count: int


@dataclass(frozen=True)
class Recipe:
    header: _Header
    parts: tuple[bytes, ...]
    """The parts are the coded coefficients, the basis, the centres, the gains, the places and the patches."""

    @property
    def scratch_bytes(self) -> int:
        header = self.header
        return 4 * header.kernels * (header.values + 3 + header.pattern_count * header.values)


def _folded_steps(numbers: np.ndarray) -> np.ndarray:
    """Return the differences between neighbours, with 0, -1, 1, -2, ... as 0, 1, 2, 3, ..."""
    steps = np.diff(numbers.ravel().astype(np.int64), prepend=0)
    return 2 * np.abs(steps) - (steps < 0)


def _rows(matrix: np.ndarray) -> bytes:
    """Return the matrix as float32, with each row padded to whole vectors."""
    return np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % 4))).astype("<f4").tobytes()


def recipe_for(
    packed: Packed,
    gains: np.ndarray,
    spread: np.ndarray,
    numbers: np.ndarray,
    panels: np.ndarray,
    is_common: bool = False,
) -> Recipe | None:
    """Return the recipe for the panels, or None if they themselves are smaller.

    `gains` multiply each filter, and `spread` turns a kernel's taps into the values that are stored of it.
    `numbers` is like `panels`, with each value's number from 1, and 0 elsewhere. Weights that are
    `is_common` cost nothing more for this layer, which need not read all of each filter.
    """
    (filters, kernels, *_), (values, taps) = packed.qvalues.shape, spread.shape
    places = np.full(filters * kernels * values + 1, -1, np.int32)
    places[numbers.ravel()] = np.arange(numbers.size, dtype=np.int32)
    places = places[1:].reshape(filters, -1)
    if (places[:, 0] if is_common else places).min() < 0 or panels.nbytes % 4:
        return None
    # What is not read goes where the filter's first value does, and a patch then puts that back.
    spoiled = places[(places < 0).any(1), 0] * panels.itemsize // 4
    places = np.where(places < 0, places[:, :1], places)
    kinds: dict[bytes, int] = {}
    kind = np.array([kinds.setdefault((row - row[0]).tobytes(), len(kinds)) for row in places])
    patterns = np.frombuffer(b"".join(kinds), np.int32)
    rest = panels.ravel() + panels.dtype.type(0)  # Which also turns -0.0 into 0.
    rest[places] = 0
    patched = np.union1d(np.flatnonzero(rest.view("<u4")), spoiled)
    patches = np.stack([patched, panels.ravel().view("<u4")[patched]], 1).astype("<u4")
    centres = packed.centre_kernels
    parts = (
        packed.streams()[0].numpy().tobytes(),
        _rows(packed.basis.numpy() @ spread.T),
        b"" if centres is None else _rows(centres.numpy() @ spread.T),
        gains.astype("<f4").tobytes(),
        b"".join(map(huffman.encode, (kind, _folded_steps(places[:, 0]), _folded_steps(patterns)))),
        patches.tobytes(),
    )
    header = _Header(panels.dtype == np.int8, filters, kernels, taps, values, len(kinds), len(patches))
    recipe = Recipe(header, parts)
    pays = _HEADER_BYTES + sum(map(len, parts[is_common:])) < panels.nbytes
    return recipe if pays and recipe.scratch_bytes <= _MAX_SCRATCH_BYTES else None


def basis_recipe(basis: np.ndarray, numbers: np.ndarray, panels: np.ndarray) -> Recipe | None:
    """Return the recipe for one layer's panels of an int8 basis that several read in their own ways."""
    # The transform of a kernel of one tap leaves it as it is.
    plain = Packed(torch.from_numpy(basis.astype(np.int32)).reshape(len(basis), -1, 1, 1), 1.0)
    return recipe_for(plain, np.ones(len(basis)), np.eye(1), numbers, panels, is_common=True)


def block_of(recipes: Sequence[tuple[int, Recipe]], threads: int) -> np.ndarray:
    """Lay out (target offset, recipe) pairs as bytes: a header for each, then the parts, equal ones once."""
    # Threads take neighbouring tasks, so the large ones are dealt round.
    by_size = sorted(recipes, key=lambda each: -len(each[1].parts[0]))
    dealt = [each for thread in range(threads) for each in by_size[thread::threads]]
    offsets, body, headers = {b"": 0}, bytearray(), []
    for target, recipe in dealt:
        for part in recipe.parts:
            if part not in offsets:
                offsets[part] = _HEADER_BYTES * len(recipes) + len(body)
                body += part + bytes(-len(part) % 4)
        headers.append(struct.pack("<14i", target, *recipe.header, *map(offsets.get, recipe.parts)))
    return np.frombuffer(b"".join(headers) + body, np.uint8)
