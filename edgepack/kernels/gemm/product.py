"""A matrix product cut into register tiles: pixels down, output channels across.

The weights are packed as panels of one tile's width, each in the order in which the tile reads it. On ARM
the tile is the micro-kernel of `neon`, and elsewhere that of `portable_tile`.

A long reduction is cut into blocks. Each goes through all the pixels, and adds its sums to c. So its weights
stay in L1, and rounding errors, which grow with the length of a running sum, stay small. The first tile to
read a block would wait for memory, so the tiles of the block before share out its prefetches.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from tvm import tirx

from edgepack.hardware.core import Core, Pair, ceil_div, round_up
from edgepack.hardware.pipeline import core_table
from edgepack.hardware.timing import LINE_BYTES
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr
from edgepack.kernels.gemm import neon
from edgepack.kernels.gemm.portable_tile import portable_cycles, portable_tile
from edgepack.kernels.gemm.tile import (
    FLOATS,
    LONG,
    NUMBERS,
    WIDENING,
    Scheme,
    Tile,
    as_words,
    int16_terms,
    scheme_of,
    weight_vectors,
)
from edgepack.kernels.gemm.tile_writer import UNROLL, pool_size
from edgepack.util.dtype import FLOAT16, FLOAT32, DType

_LONG_SUM = 2304
"""A sum of more products is always cut. A 3x3 convolution on 256 channels has this many."""
_BLOCK = 512
_BLOCK_BYTES = 16_384
"""On ARM a block's weights take at most half of the smallest L1."""
_PANEL_SHARE = 0.6
"""A panel beyond this share of L1 comes from L2, as a scaled sum has no place to wait between blocks."""
_FETCHED_BYTES = 1024
"""A smaller block is not fetched: the prefetches that run ahead of its loads reach the next one."""
_WIDENED_AHEAD = 256
_INPUT_LINE_CYCLES, _WEIGHT_LINE_CYCLES = 2.0, 0.5
"""These are charged for each line that a tile reads. Inputs come from L2, and evict some weights."""


@dataclass(frozen=True)
class Gemm:
    core: Core
    tile: Tile
    """This is a whole tile; those at the edges have fewer rows or vectors."""
    vectors: int
    """The product is this many vectors wide."""
    shapes: Sequence[Pair] = field(default=(), repr=False)
    """The tile could have any of these shapes, which come cheapest first."""

    @classmethod
    def tiled(
        cls, core: Core, tile: Tile, vectors: int, pixels: int, shape: Pair | None, threads: int = 1
    ) -> "Gemm":
        """Cut a product into tiles of this shape if it fits, or else of the cheapest for `pixels` rows.

        The panels are dealt to this many threads.
        """
        tile = replace(tile, narrow=tile.narrow if scheme_of(core, tile.dtype) == WIDENING else 1)
        shapes = _ranked_shapes(core, tile, vectors, pixels, threads)
        rows, width = shape if shape and _fits(core, tile, shape) else shapes[0]
        return cls(core, replace(tile, rows=rows, vectors=min(width, vectors)), vectors, shapes)

    @property
    def lanes(self) -> int:
        return self.core.sum_lanes(self.tile.dtype)

    @property
    def scheme(self) -> Scheme:
        return scheme_of(self.core, self.tile.dtype)

    @property
    def name(self) -> str:
        return f"{self.tile.rows}x{self.tile.vectors * self.lanes}"

    @property
    def depth(self) -> int:
        return self.tile.depth

    @property
    def stored_depth(self) -> int:
        """Return the depth of the packed weights, padding included."""
        return _stored_depth(self.scheme, self.tile)

    @property
    def panels(self) -> int:
        return ceil_div(self.vectors, self.tile.vectors)

    @property
    def weight_words(self) -> int:
        return self.stored_depth * self.vectors * self.lanes

    @property
    def weight_dtype(self) -> DType:
        return FLOAT16 if self.tile.widens else self.tile.dtype

    @property
    def weight_bytes(self) -> int:
        return self.weight_dtype.word_bytes * self.weight_words

    def pack(self, matrices: np.ndarray) -> np.ndarray:
        """Pack `[count, depth, columns]`, skipped rows included, into panels. Missing columns are 0."""
        (count, _, columns), tile = matrices.shape, self.tile
        if missing := self.vectors * self.lanes - columns:
            matrices = np.pad(matrices, ((0, 0), (0, 0), (0, missing)))
        by_run = as_words(matrices, self.weight_dtype).reshape(count, tile.runs, -1, columns + missing)
        is_safe = tile.narrow == 1 or by_run.dtype == NUMBERS or min(map(int16_terms, by_run)) >= tile.narrow
        assert is_safe, "a 16-bit sum could overflow"
        steps = weight_vectors(self.scheme, self.lanes, by_run)
        panels = np.split(steps, range(tile.vectors, self.vectors, tile.vectors), axis=2)
        return np.concatenate([panel.reshape(count, -1) for panel in panels], axis=1)

    def panel(self, b: Builder, index: Expr) -> Iterator[tuple[Expr, int]]:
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
        """Emit one panel for `pixels` rows. `extra` is the bias, the residual and the constants, if read.

        `lines` repeats it for more rows: how many times, and the steps in a and in c. Weights that are not
        `streamed` are in cache already.
        """
        residual = self.tile.bias if self.tile.residual else None
        whole, (count, a_step, c_step) = replace(self.tile, vectors=vectors, streamed=streamed), lines
        across, width = ceil_div(pixels, whole.rows), vectors * self.lanes
        for block, offset, step, is_first in _visit(b, whole, count * across if streamed else 1):
            words, weights = _stored_depth(self.scheme, block) * width, w + step * width
            fetches = self.core.is_arm and streamed and count * across > 1 and not block.skip
            if fetches and w.itemsize * words > _FETCHED_BYTES:
                block = replace(
                    block, fetch=ceil_div(w.itemsize * self.scheme.products * UNROLL * width, count * across)
                )
            stored = weights
            if block.widens:
                weights = _widened(b, block, stored, width)
                block = replace(block, widens=False, streamed=False, skip=0)
            with b.loop(count) as line:
                for start, rows in b.tiles(pixels, block.rows):
                    at = line * c_step + start * block.ldc
                    added = (
                        [each + at if i == residual else each for i, each in enumerate(extra)]
                        if is_first
                        else [c + at]
                    )
                    share = (line * across + start // block.rows) * (words // (count * across))
                    ahead = [stored + words + share] if block.fetch else []
                    source = a + (offset + line * a_step + start * block.lda)
                    emit_tile(b, replace(block, rows=rows), source, weights, c + at, *added, *ahead)

    def rereads(self, pixels: int, input_bytes: int, products: int) -> list[tuple[float, float]]:
        """Return `Pass.rereads`: each panel reads the inputs again, and each tile its block of the panel."""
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
            (
                products * self.weight_bytes * (tiles - 1),
                (panel + inputs / tiles) / _blocks(self.core, self.tile, tiles),
            ),
        ]

    def arithmetic(self, pixels: int) -> float:
        """Return the least time for the multiplies, in units of one vector multiply-add of floats."""
        table, scheme = core_table(self.core.name), self.scheme
        count = pixels * self.depth * self.vectors / scheme.products
        if len(scheme.multiplies) < 2:
            return count
        long, usual = (max(table.units[unit].pipes.values()) for unit in ("long_multiply", "multiply_add"))
        return 2 * count * long / usual

    def cycles(self, pixels: int) -> float:
        """Return the cycles of all panels, with their data in L1."""
        return _cycles(self.core, self.tile, self.vectors, pixels)

    def overhead(self, pixels: int) -> float:
        """Return the cycles that the tiles take beyond their arithmetic."""
        cycles = self.core.costs.cycles
        return self.cycles(pixels) - self.arithmetic(pixels) * cycles["multiply_add"] / cycles["tile"]


def _widened(b: Builder, block: Tile, halves: Ptr, width: int) -> Ptr:
    """Widen the block's weights to float32 on the stack, without the rows that it skips."""
    count, lanes = block.run * width, b.core.channel_block
    floats = b.stack(block.runs * count)
    b.fence()
    with b.loop(block.runs) as run:
        for start, size in b.tiles(count, max(2 * lanes, LINE_BYTES // halves.itemsize)):
            source = halves + (run * (count + block.skip * width) + start)
            b.prefetch(source + _WIDENED_AHEAD, level=1)
            for at in range(0, size, lanes):
                b.store(
                    floats + (run * count + start + at), b.load(source + at, lanes).astype(f"float32x{lanes}")
                )
    b.fence()
    return floats


def _stored_depth(scheme: Scheme, tile: Tile) -> int:
    return (tile.runs * (scheme.steps(tile.run) + tile.skip) + scheme.lead) * scheme.products


def _cut(core: Core, tile: Tile, tiles: int) -> Pair:
    """Return how many outer loops of taps are taken apart into blocks, and a block's longest run."""
    scheme = scheme_of(core, tile.dtype)
    run = scheme.steps(tile.run)
    outer, depth = 0, tile.runs * run
    most = depth if scheme != FLOATS else _BLOCK if depth > _LONG_SUM else _LONG_SUM
    if tile.widens or (core.is_arm and tiles > 1 and not tile.is_scaled):
        most = min(most, _BLOCK_BYTES // (core.vector_bytes * tile.vectors))
    while depth > most and outer < len(tile.taps):
        outer, depth = outer + 1, depth // tile.taps[outer][0]
    return outer, min(tile.run, round_up(ceil_div(run, ceil_div(run, most)), UNROLL) * scheme.products)


def _blocks(core: Core, tile: Tile, tiles: int) -> int:
    outer, run = _cut(core, tile, tiles)
    return math.prod(count for count, _ in tile.taps[:outer]) * ceil_div(tile.run, run)


def _visit(b: Builder, tile: Tile, tiles: int) -> Iterator[tuple[Tile, Expr, Expr, bool]]:
    """Loop over the blocks, yielding each kind with its offset in a, its first row of w, and if it leads."""
    outer, run = _cut(b.core, tile, tiles)
    pieces, inner = ceil_div(tile.run, run), replace(tile, taps=tile.taps[outer:])
    count, rest = tile.runs // inner.runs * pieces, tile.run - (pieces - 1) * run
    if count == 1:
        yield tile, 0, 0, True
        return
    first = replace(inner, run=run, bounds=(None, None))
    later = replace(first, bias=False, residual=True)
    with b.loop(count) as index:
        tap, piece = index // pieces, index % pieces
        offset, step = piece * run, piece * run + tap * _stored_depth(scheme_of(b.core, tile.dtype), inner)
        for taps, stride in reversed(tile.taps[:outer]):
            offset, tap = offset + tap % taps * stride, tap // taps
        between = tirx.all(index > 0, index < count - 1)
        kinds = [(index < 1, first), (index >= count - 1, replace(later, run=rest, bounds=tile.bounds))]
        if rest != run and outer:
            kinds.append((tirx.all(between, piece >= pieces - 1), replace(later, run=rest)))
            between = tirx.all(between, piece < pieces - 1)
        for condition, block in kinds + ([(between, later)] if count > 2 else []):
            with b.when(condition):
                yield block, offset, step, block is first


def _cuts(total: int, size: int) -> list[Pair]:
    """Return the (count, length) of the whole tiles, and of the ragged last one."""
    return [(count, length) for count, length in ((total // size, size), (1, total % size)) if count * length]


def _cycles(core: Core, tile: Tile, vectors: int, pixels: int) -> float:
    return sum(
        down * across * tile_cycles(core, replace(tile, rows=rows, vectors=width))
        for down, rows in _cuts(pixels, tile.rows)
        for across, width in _cuts(vectors, tile.vectors)
    )


@cache
def tile_cycles(core: Core, tile: Tile) -> float:
    """Return a tile's cycles with its data in L1, and its sum cut as for many tiles."""
    if core.is_arm:
        more = _blocks(core, tile, 2) - 1
        empty = replace(tile, run=0, taps=(), bias=False, residual=True, bounds=(None, None))
        return neon.tile_cycles(core, tile) + more * neon.tile_cycles(core, empty)
    return portable_cycles(core, tile)


def _fits(core: Core, tile: Tile, shape: Pair) -> bool:
    (rows, vectors), scheme = shape, scheme_of(core, tile.dtype)
    if not core.is_arm:
        operands = vectors + 2 if tile.is_integer else min(shape) + 2
        return rows * vectors + operands <= core.registers and (rows >= vectors or rows <= 4)
    # On ARMv7 only the first registers have lanes that a multiply can name.
    most_rows = 14 if core.isa == "aarch64" else 4 if scheme == LONG else 6
    # Out of order, a register can be loaded again while its last value is still in use.
    pool = 1 if core_table(core.name).window else 2
    return rows <= most_rows and pool_size(core, replace(tile, rows=rows, vectors=vectors)) >= pool


@cache
def tile_shapes(core: Core, dtype: DType = FLOAT32, narrow: int = 1) -> list[Pair]:
    """Return every (rows, vectors) that fits the registers. Those of floats include all others."""
    tile = Tile(1, 1, 1, (), 1, 1, dtype=dtype, narrow=narrow)
    return [shape for shape in itertools.product(range(1, 15), range(1, 9)) if _fits(core, tile, shape)]


@cache
def _ranked_shapes(core: Core, tile: Tile, vectors: int, pixels: int, threads: int) -> list[Pair]:
    line = LINE_BYTES // core.vector_bytes
    costs = (_INPUT_LINE_CYCLES / line, _WEIGHT_LINE_CYCLES / line) if core.is_arm else (0.02, 0.02)

    steps = tile.runs * scheme_of(core, tile.dtype).steps(tile.run)

    def cycles(shape: Pair) -> float:
        rows, width = shape
        # Each panel reads all the inputs again, and each row of tiles all the weights.
        inputs = pixels * ceil_div(vectors, width) / core.sum_lanes(tile.dtype)
        is_evicted = tile.is_scaled and steps * width * core.vector_bytes > _PANEL_SHARE * core.l1_bytes
        reloads = steps * (costs[0] * inputs + costs[not is_evicted] * vectors * ceil_div(pixels, rows))
        busiest = min(1, ceil_div(ceil_div(vectors, width), threads) * width / vectors)
        return (_cycles(core, replace(tile, rows=rows, vectors=width), vectors, pixels) + reloads) * busiest

    shapes = tile_shapes(core, tile.dtype, tile.narrow)
    return sorted(((r, v) for r, v in shapes if r <= pixels and v <= vectors), key=cycles)


def emit_tile(b: Builder, tile: Tile, *pointers: Ptr) -> None:
    """Emit a tile on a, w, c and, as far as it has them, its bias, residual, constants and prefetches."""
    if b.core.is_arm:
        b.call(*neon.microkernel(b.core, tile), *pointers)
    else:
        portable_tile(b, tile, *pointers)
