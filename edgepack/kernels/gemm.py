"""A matrix product cut into register tiles: pixels down, output channels across.

The weights are packed as panels of one tile's width, each in the order in which the tile reads it. On ARM
the tile is the micro-kernel of `neon`; elsewhere LLVM's own code is as good, as x86 broadcasts from memory.

A long reduction is cut into blocks. Each goes through all the pixels, and adds its sums to c. So its weights
stay in L1, and rounding errors, which grow with the length of a running sum, stay small. The first tile to
read a block would wait for memory, so the tiles of the block before share out its prefetches.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from tvm import tirx

from edgepack.hardware.core import Core, Pair, ceil_div, round_up
from edgepack.hardware.pipeline import core_table
from edgepack.hardware.timing import LINE_BYTES
from edgepack.kernels import neon
from edgepack.kernels.activations import VectorMath
from edgepack.kernels.builder import Builder, Expr, Ptr, Walk, splat
from edgepack.kernels.tile import UNROLL, Tile, pool_size
from edgepack.util.dtype import BIT

_LONG_SUM = 2304
"""Products beyond which a sum is always cut: a 3x3 convolution on 256 channels has this many."""
_BLOCK = 512
_BLOCK_BYTES = 16_384
"""Of weights on ARM: half of the smallest L1."""
_FETCHED_BYTES = 1024
"""The prefetches that run ahead of a smaller block's loads reach the next one."""
_INPUT_LINE_CYCLES, _WEIGHT_LINE_CYCLES = 2.0, 0.5
"""Charged for each line that a tile reads. Inputs come from the shared L2, and evict some of the weights."""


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
        return self.tile.depth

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

    def emit(
        self,
        b: Builder,
        pixels: int,
        vectors: int,
        a: Ptr,
        w: Ptr,
        c: Ptr,
        *extra: Ptr,
        lines: tuple[int, int, int] = (1, 0, 0),
        streamed: bool = True,
    ) -> None:
        """One panel for `pixels` rows. `extra` is the bias, then the residual, if the tile has them.

        `lines` repeats it for more rows: how many times, and the steps in a and in c. Weights that are not
        `streamed` are in cache already.
        """
        whole, (count, a_step, c_step) = replace(self.tile, vectors=vectors), lines
        across, width = ceil_div(pixels, whole.rows), vectors * self.lanes
        for block, offset, step, is_first in _visit(b, whole, *_cut(self.core, whole, count * across)):
            words, weights = block.depth * width, w + step * width
            fetches = self.core.is_arm and streamed and count * across > 1 and not block.skip
            if fetches and 4 * words > _FETCHED_BYTES:
                block = replace(block, fetch=ceil_div(4 * UNROLL * width, count * across))
            with b.loop(count) as line:
                for start, rows in b.tiles(pixels, block.rows):
                    at = line * c_step + start * block.ldc
                    added = [*extra[:1], *(each + at for each in extra[1:])] if is_first else [c + at]
                    share = (line * across + start // block.rows) * (words // (count * across))
                    ahead = [weights + words + share] * bool(block.fetch)
                    source = a + (offset + line * a_step + start * block.lda)
                    emit_tile(b, replace(block, rows=rows), source, weights, c + at, *added, *ahead)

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

    def cycles(self, pixels: int) -> float:
        """Of all panels, with their data in L1."""
        return _cycles(self.core, self.tile, self.vectors, pixels)

    def overhead(self, pixels: int) -> float:
        return self.cycles(pixels) - self.arithmetic(pixels)


def _cut(core: Core, tile: Tile, tiles: int) -> Pair:
    """Into blocks, for this many tiles: how many outer loops of taps are taken apart, and the longest run."""
    most = _BLOCK if tile.depth > _LONG_SUM else _LONG_SUM
    if core.is_arm and tiles > 1:
        most = min(most, _BLOCK_BYTES // (core.vector_bytes * tile.vectors))
    outer, depth = 0, tile.depth
    while depth > most and outer < len(tile.taps):
        outer, depth = outer + 1, depth // tile.taps[outer][0]
    return outer, min(tile.run, round_up(ceil_div(tile.run, ceil_div(tile.run, most)), UNROLL))


def _visit(b: Builder, tile: Tile, outer: int, run: int) -> Iterator[tuple[Tile, Expr, Expr, bool]]:
    """Each kind of block, in a loop over all: its offset in a, its first step, and whether it is the first."""
    pieces, inner = ceil_div(tile.run, run), replace(tile, taps=tile.taps[outer:])
    count, rest = tile.runs // inner.runs * pieces, tile.run - (pieces - 1) * run
    if count == 1:
        yield tile, 0, 0, True
        return
    first = replace(inner, run=run, bounds=(None, None))
    later = replace(first, bias=False, residual=True)
    with b.loop(count) as index:
        tap, piece = index // pieces, index % pieces
        offset, step = piece * run, piece * run + tap * (inner.runs * (tile.run + tile.skip))
        for taps, stride in reversed(tile.taps[:outer]):
            offset, tap = offset + tap % taps * stride, tap // taps
        between = tirx.all(index > 0, index < count - 1)
        kinds = [(index < 1, first), (index >= count - 1, replace(later, run=rest, bounds=tile.bounds))]
        if rest != run and outer:
            kinds.append((tirx.all(between, piece >= pieces - 1), replace(later, run=rest)))
            between = tirx.all(between, piece < pieces - 1)
        for condition, block in kinds + [(between, later)] * (count > 2):
            with b.when(condition):
                yield block, offset, step, block is first


def _cuts(total: int, size: int) -> list[Pair]:
    """How many tiles there are of each length."""
    return [(count, length) for count, length in ((total // size, size), (1, total % size)) if count * length]


def _cycles(core: Core, tile: Tile, vectors: int, pixels: int) -> float:
    return sum(
        down * across * tile_cycles(core, replace(tile, rows=rows, vectors=width))
        for down, rows in _cuts(pixels, tile.rows)
        for across, width in _cuts(vectors, tile.vectors)
    )


@cache
def tile_cycles(core: Core, tile: Tile) -> float:
    """With its data in L1, and its sum cut as for many tiles. Without a table of the core: its instructions."""
    if core.is_arm:
        outer, run = _cut(core, tile, 2)
        inner = replace(tile, taps=tile.taps[outer:])
        more = tile.runs // inner.runs * ceil_div(tile.run, run) - 1
        empty = replace(tile, run=0, taps=(), bias=False, residual=True, bounds=(None, None))
        return neon.tile_cycles(core, tile) + more * neon.tile_cycles(core, empty)
    sums, clamps = tile.rows * tile.vectors, sum(bound is not None for bound in tile.bounds)
    # Loads issue beside the multiplies, so they count for little.
    loads = 0.3 * (tile.rows + 2 * tile.vectors)
    # A chain of multiply-adds on one register waits for itself; eight chains keep the pipes full.
    stalls = 0.5 * max(0, 8 - sums)
    return tile.depth * (sums + loads + stalls) + sums * (1 + tile.bias + clamps + tile.residual) + 8


@cache
def tile_shapes(core: Core) -> list[Pair]:
    """Every (rows, vectors) that fits the registers."""
    shapes = [(rows, vectors) for rows in range(1, 15) for vectors in range(1, 9)]
    if core.is_arm:
        most_rows = 14 if core.isa == "aarch64" else 6
        # Out of order, a register can be loaded again while its last value is still in use.
        pool = 1 if core_table(core.name).window else 2
        return [(r, v) for r, v in shapes if r <= most_rows and pool_size(core, r, v) >= pool]
    return [(r, v) for r, v in shapes if r * v + min(r, v) + 2 <= core.registers and (r >= v or r <= 4)]


@cache
def _ranked_shapes(core: Core, tile: Tile, vectors: int, pixels: int) -> list[Pair]:
    """The shapes that `tile` could take, cheapest first."""
    line = LINE_BYTES // core.vector_bytes
    costs = (_INPUT_LINE_CYCLES / line, _WEIGHT_LINE_CYCLES / line) if core.is_arm else (0.02, 0.02)

    def cycles(shape: Pair) -> float:
        rows, width = shape
        # Each panel reads all the inputs again, and each row of tiles all the weights.
        inputs = pixels * ceil_div(vectors, width) / core.lanes(tile.dtype)
        reloads = tile.depth * (costs[0] * inputs + costs[1] * vectors * ceil_div(pixels, rows))
        return _cycles(core, replace(tile, rows=rows, vectors=width), vectors, pixels) + reloads

    return sorted(((r, v) for r, v in tile_shapes(core) if r <= pixels and v <= vectors), key=cycles)


def emit_tile(b: Builder, tile: Tile, *pointers: Ptr) -> None:
    """From a, w, c and, as far as the tile has them, the bias, the residual and what it fetches."""
    if b.core.is_arm:
        b.call(*neon.microkernel(b.core, tile), *pointers)
    else:
        _portable_tile(b, tile, *pointers)


def _portable_tile(b: Builder, tile: Tile, a: Ptr, w: Ptr, c: Ptr, *extra: Ptr) -> None:
    bias, residual = extra[0] if tile.bias else None, extra[-1] if tile.residual else None
    lanes, binary = b.core.lanes(tile.dtype), tile.dtype == BIT
    places = [(i, j) for i in range(tile.rows) for j in range(tile.vectors)]
    sums = {
        (i, j): b.register(b.load(bias + j * lanes) if bias else splat(0, lanes, c.dtype)) for i, j in places
    }
    panel = Walk(b, [w + j * lanes for j in range(tile.vectors)], tile.vectors * lanes)
    # While one large panel is in use, fetch the next: the first tile to read it would wait for memory.
    size = tile.depth * tile.vectors * lanes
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
