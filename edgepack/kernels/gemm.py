"""A matrix product cut into register tiles: pixels down, output channels across.

The weights are packed as panels of one tile's width, each in the order in which the tile reads it. On ARM
the tile is the micro-kernel of `neon`; elsewhere LLVM's own code is as good, as x86 broadcasts from memory.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from tvm import tirx

from edgepack.hardware.core import Core, Pair, ceil_div
from edgepack.kernels import neon
from edgepack.kernels.activations import VectorMath
from edgepack.kernels.builder import Builder, Expr, Ptr, Walk, splat
from edgepack.kernels.tile import Tile, pool_size, weights_per_load
from edgepack.util.dtype import BIT

_LONG_SUM = 2304
"""Products beyond which a tile sums in blocks: a 3x3 convolution on 256 channels has this many."""
_BLOCK = 512


@dataclass(frozen=True)
class Gemm:
    core: Core
    tile: Tile
    """A whole one; those at the edges have fewer rows or vectors."""
    vectors: int
    """Across the product."""
    shapes: Sequence[Pair] = field(default=(), repr=False)
    """Those that the tile could have, cheapest first."""

    @classmethod
    def tiled(cls, core: Core, tile: Tile, vectors: int, pixels: int, shape: Pair | None) -> "Gemm":
        """With `tile` given this shape, or else the one that looks cheapest for `pixels` rows."""
        shapes = _ranked_shapes(core, tile, vectors, pixels)
        rows, width = shape or shapes[0]
        return cls(core, replace(tile, rows=rows, vectors=min(width, vectors)), vectors, shapes)

    @property
    def lanes(self) -> int:
        return self.core.lanes(self.tile.dtype)

    @property
    def name(self) -> str:
        return f"{self.tile.rows}x{self.tile.vectors * self.lanes}"

    @property
    def depth(self) -> int:
        return self.tile.run * math.prod(count for count, _ in self.tile.taps)

    @property
    def stored_depth(self) -> int:
        return self.depth // self.tile.run * (self.tile.run + self.tile.skip)

    @property
    def panels(self) -> int:
        return ceil_div(self.vectors, self.tile.vectors)

    @property
    def weight_words(self) -> int:
        return self.stored_depth * self.vectors * self.lanes

    @property
    def weight_bytes(self) -> int:
        return self.weight_words * self.tile.dtype.word_bytes

    def pack(self, matrices: np.ndarray) -> np.ndarray:
        """From `[count, stored depth, columns]`. Missing columns become zeros."""
        count, depth, _ = matrices.shape
        width, total = self.tile.vectors * self.lanes, self.vectors * self.lanes
        packed = np.zeros((count, self.weight_words), self.tile.dtype.word)
        for start in range(0, total, width):
            stop = min(start + width, total)
            panel = packed[:, depth * start : depth * stop].reshape(count, depth, stop - start)
            source = matrices[:, :, start:stop]
            panel[:, :, : source.shape[2]] = source
        return packed

    def panel(self, b: Builder, index: Expr) -> Iterator[tuple[Expr, int]]:
        """The first column of a panel, and its width in vectors."""
        for start, vectors in b.tile_at(index, self.vectors, self.tile.vectors):
            yield start * self.lanes, vectors

    def emit(self, b: Builder, pixels: int, vectors: int, a: Ptr, w: Ptr, c: Ptr, *extra: Ptr) -> None:
        """One panel for `pixels` rows. `extra` is the bias, then the residual, if the tile has them."""
        for start, rows in b.tiles(pixels, self.tile.rows):
            tile = replace(self.tile, rows=rows, vectors=vectors)
            pointers = [a + start * tile.lda, w, c + start * tile.ldc, *extra[:1]]
            pointers += [residual + start * tile.ldc for residual in extra[1:]]
            (_blocked_tile if self.depth > _LONG_SUM else emit_tile)(b, tile, *pointers)

    def rereads(self, pixels: int, input_bytes: int, products: int) -> list[tuple[float, float]]:
        """For `Pass`: each panel reads the inputs again, and each tile its panel."""
        inputs, panel, tiles = (
            input_bytes / products,
            self.weight_bytes / self.panels,
            ceil_div(pixels, self.tile.rows),
        )
        return [
            (
                input_bytes * (self.panels - 1),
                inputs + panel + pixels * self.tile.vectors * self.core.vector_bytes,
            ),
            (products * self.weight_bytes * (tiles - 1), panel + inputs / tiles),
        ]

    def arithmetic(self, pixels: int) -> int:
        return pixels * self.depth * self.vectors

    def overhead(self, pixels: int) -> float:
        """Instructions other than multiply-adds, for all panels."""
        return _overhead(self.core, self.tile, self.depth, self.vectors, pixels)


def _cuts(total: int, size: int) -> list[Pair]:
    """How many tiles there are of each length."""
    return [(count, length) for count, length in ((total // size, size), (1, total % size)) if count * length]


def _overhead(core: Core, tile: Tile, depth: int, vectors: int, pixels: int) -> float:
    segments = depth // tile.run
    clamps = sum(bound is not None for bound in tile.bounds)
    total = 0.0
    for down, rows in _cuts(pixels, tile.rows):
        for across, width in _cuts(vectors, tile.vectors):
            if core.is_arm:
                loads = depth * width / weights_per_load(core, rows, width)
                loads += segments * (rows * ceil_div(tile.run, 4) + 3 * (segments > 1) + 3 * (tile.run // 16))
                moves = rows * ceil_div(width, 4 if core.isa == "aarch64" else 2)
                fixed = 8 if core.isa == "aarch64" else 13
            else:
                # Loads issue beside the multiplies, so they count for little.
                loads, moves, fixed = 0.3 * depth * (rows + 2 * width), rows * width, 8
            # A chain of multiply-adds on one register waits for itself; eight chains keep the pipes full.
            stalls = 0.5 * depth * max(0, 8 - rows * width)
            edges = moves * (1 + tile.bias) + rows * width * (clamps + tile.residual)
            total += down * across * (loads + stalls + edges + fixed)
    return total


@cache
def tile_shapes(core: Core) -> list[Pair]:
    """Every (rows, vectors) that fits the registers."""
    shapes = [(rows, vectors) for rows in range(1, 15) for vectors in range(1, 9)]
    if core.is_arm:
        most_rows = 14 if core.isa == "aarch64" else 6
        return [(r, v) for r, v in shapes if r <= most_rows and pool_size(core, r, v) >= 2]
    return [(r, v) for r, v in shapes if r * v + min(r, v) + 2 <= core.registers and (r >= v or r <= 4)]


@cache
def _ranked_shapes(core: Core, tile: Tile, vectors: int, pixels: int) -> list[Pair]:
    """The shapes that `tile` could take, cheapest first."""
    depth, lanes = Gemm(core, tile, vectors).depth, core.lanes(tile.dtype)

    def overhead(shape: Pair) -> float:
        rows, width = shape
        # Each panel reads all the inputs again, and each row of tiles all the weights, from L2 at worst.
        reloads = depth * (pixels * ceil_div(vectors, width) / lanes + vectors * ceil_div(pixels, rows))
        return _overhead(core, replace(tile, rows=rows, vectors=width), depth, vectors, pixels) + reloads / 50

    return sorted(((r, v) for r, v in tile_shapes(core) if r <= pixels and v <= vectors), key=overhead)


def emit_tile(b: Builder, tile: Tile, *pointers: Ptr) -> None:
    if b.core.is_arm:
        b.call(*neon.microkernel(b.core, tile), *pointers)
    else:
        _portable_tile(b, tile, *pointers)


def _blocked_tile(
    b: Builder, tile: Tile, a: Ptr, w: Ptr, c: Ptr, bias: Ptr | None = None, residual: Ptr | None = None
) -> None:
    """A running sum's error grows with its length. Here each block starts from zero, and passes through c."""
    lanes = b.core.lanes(tile.dtype)
    width = tile.vectors * lanes
    totals = {
        i * tile.ldc + j: b.register(b.load(bias + j) if bias else splat(0, lanes))
        for i in range(tile.rows)
        for j in range(0, width, lanes)
    }
    with ExitStack() as loops:
        tap: Expr = 0
        for count, stride in tile.taps:
            index = loops.enter_context(b.loop(count))
            a, tap = a + index * stride, tap * count + index
        w += tap * ((tile.run + tile.skip) * width)
        for start, run in b.tiles(tile.run, _BLOCK):
            block = Tile(tile.rows, tile.vectors, run, (), tile.lda, tile.ldc)
            emit_tile(b, block, a + start, w + start * width, c)
            for at, total in totals.items():
                total.set(total.get() + b.load(c + at))
    for at, total in totals.items():
        value = total.get() + b.load(residual + at) if residual else total.get()
        b.store(c + at, VectorMath(b.core).clamp(value, *tile.bounds))


def _portable_tile(
    b: Builder, tile: Tile, a: Ptr, w: Ptr, c: Ptr, bias: Ptr | None = None, residual: Ptr | None = None
) -> None:
    lanes, binary = b.core.lanes(tile.dtype), tile.dtype == BIT
    places = [(i, j) for i in range(tile.rows) for j in range(tile.vectors)]
    sums = {
        (i, j): b.register(b.load(bias + j * lanes) if bias else splat(0, lanes, c.dtype)) for i, j in places
    }
    panel = Walk(b, [w + j * lanes for j in range(tile.vectors)], tile.vectors * lanes)
    # While one large panel is in use, fetch the next: the first tile to read it would wait for memory.
    size = tile.run * math.prod(count for count, _ in tile.taps) * tile.vectors * lanes
    ahead = min(size, 16_384) if size >= 4096 and not binary else 0
    with ExitStack() as loops:
        for count, stride in tile.taps:
            a += loops.enter_context(b.loop(count)) * stride
        pixels = Walk(b, [a + i * tile.lda for i in range(tile.rows)], 1)
        for _ in b.repeat(tile.run):
            for j in range(tile.vectors) if ahead else ():
                b.prefetch(panel.here() + (ahead + j * lanes))
            weights = panel.load(lanes)
            for i, value in enumerate(pixels.load(1)):
                x = b.let(splat(value, lanes))
                for j, weight in enumerate(weights):
                    term = tirx.popcount(x ^ weight) if binary else x * weight
                    sums[i, j].set(term + sums[i, j].get())
        panel.skip(tile.skip)
    for i, j in places:
        value = sums[i, j].get()
        if residual:
            value += b.load(residual + (i * tile.ldc + j * lanes))
        b.store(c + (i * tile.ldc + j * lanes), VectorMath(b.core).clamp(value, *tile.bounds))
