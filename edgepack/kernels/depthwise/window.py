"""Layers that slide a window over each channel alone: pooling, and what `depthwise` shares with it.

Loop order: row, tile of pixels, vector of channels; then the window's rows, with a tile's sums in registers,
so that each input is loaded once for all the outputs of the tile that it reaches. Tiles at the sides are
compiled without their missing columns, and rows above and below the image are skipped.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tvm import tirx

from edgepack.graph.window import Window
from edgepack.hardware.core import Core, ceil_div
from edgepack.hardware.cost import Family
from edgepack.hardware.pipeline import core_table
from edgepack.hardware.timing import LINE_BYTES
from edgepack.kernels.codegen.activations import VectorMath
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, splat, within
from edgepack.kernels.codegen.integer_math import IntegerMath
from edgepack.kernels.stages import Pass, Stage, Strip
from edgepack.nn.integer import LOW
from edgepack.util.dtype import FLOAT32, INT8, DType

LONG_WINDOW = 128
"""Beyond this many taps each row is summed apart, since a running sum's error grows with its length."""
_FETCHED_TAPS = 9

Columns = tuple[tuple[int | None, ...], ...]
"""This gives, for each output of a tile, the column that each tap of a row reads, or None outside the image.
They count from the first output's place in the input, were there no padding."""


class Site(NamedTuple):
    """A site is the place of a tile's first output."""

    y: Expr
    x: Expr
    channel: Expr
    at: Expr
    """This is its offset in the strip's target and residual."""


class Sliding(Stage):
    """Subclasses say how a sum starts, takes in a value and ends."""

    sums_rows_apart = False

    @property
    def widest(self) -> int:
        taps = self.window.kernel[1]
        return max(1, min(8, 64 // taps, self.core.registers - 4 - min(taps, 8)))

    @cached_property
    def tile(self) -> int:
        width = self.window.out[1]
        return ceil_div(width, ceil_div(width, self.widest))

    @cached_property
    def tiles(self) -> list[Columns]:
        window = self.window

        def reads(left: int, i: int, j: int) -> int | None:
            return window.tap(1, i, j) if within(window.tap(1, left + i, j), window.size[1]) else None

        return [
            tuple(
                tuple(reads(left, i, j) for j in range(window.kernel[1]))
                for i in range(min(self.tile, window.out[1] - left))
            )
            for left in range(0, window.out[1], self.tile)
        ]

    def row_start(self, row: Expr) -> Expr:
        return row * self.in_row

    def row(self, b: Builder, strip: Strip, y: Expr, tap_row: Expr) -> tuple[Expr, Ptr]:
        """Return whether the row that a tap reads is in the image, and where it starts."""
        row = b.let(self.window.tap(0, y, tap_row))
        # Not `within`, which TVM cannot fold where it finds the row to be a negative constant.
        return tirx.all(row >= 0, row < self.window.size[0]), strip.source + self.row_start(row)

    def offset(self, site: Site) -> Expr:
        """Return the tile's offset in a row of the input."""
        return site.x * (self.window.stride[1] * self.in_pitch) + site.channel

    @abstractmethod
    def start(self, b: Builder, strip: Strip, channel: Expr) -> Expr: ...

    def empty_row(self) -> Expr:
        """Return the first value of a row's sum, where rows are summed apart."""
        return splat(0.0, self.lanes, self.in_dtype.word)

    def factors(self, b: Builder, strip: Strip, channel: Expr, tap_row: Expr) -> list[Expr]:
        return [None] * self.window.kernel[1]

    @abstractmethod
    def take(self, b: Builder, total: Expr, value: Expr, factor: Expr) -> Expr: ...

    def end(self, b: Builder, strip: Strip, totals: list[Expr], site: Site) -> list[Expr]:
        return totals

    def inputs(
        self, b: Builder, strip: Strip, site: Site, columns: list[int | None]
    ) -> Iterator[tuple[Expr, Iterator[tuple[int | None, Expr]]]]:
        """Visit the window's rows, yielding the number of each, and its value in each column that counts."""
        with b.loop(self.window.kernel[0], may_unroll=self.window.kernel[0] <= 3) as tap_row:
            inside, source = self.row(b, strip, site.y, tap_row)
            source += self.offset(site)
            with b.when(inside):
                places = [column for column in columns if column is not None]
                yield tap_row, ((at, b.load(source + at * self.in_pitch, self.lanes)) for at in places)

    def emit_tile(self, b: Builder, strip: Strip, site: Site, columns: Columns) -> None:
        first = self.start(b, strip, site.channel)
        totals = [b.register(first) for _ in columns]
        needed = sorted({column for taps in columns for column in taps}, key=lambda at: at or 0)
        for tap_row, values in self.inputs(b, strip, site, needed):
            factors = self.factors(b, strip, site.channel, tap_row)
            sums = [b.register(self.empty_row()) for _ in totals] if self.sums_rows_apart else totals
            for column, value in values:
                # From the right, which keeps two steps of one sum furthest apart.
                for each, taps in zip(sums[::-1], columns[::-1], strict=True):
                    for factor in (factors[j] for j, at in enumerate(taps) if at == column):
                        each.set(self.take(b, each.get(), value, factor))
            for total, part in zip(totals, sums, strict=True) if self.sums_rows_apart else ():
                total.set(total.get() + part.get().astype(first.ty))
        for i, value in enumerate(self.end(b, strip, [total.get() for total in totals], site)):
            b.store(strip.target + site.at + i * self.out_pitch, value)

    def sites(self, b: Builder, strip: Strip, unit: Expr) -> Iterator[tuple[Site, Columns]]:
        for number, columns in b.runs(self.tiles):
            with b.loop(self.in_pitch // self.lanes) as vector:
                x, channel = number * self.tile, vector * self.lanes
                at = unit * self.out_row + x * self.out_pitch + channel
                yield Site(strip.first_row + unit, x, channel, at), columns

    def emit_row(self, b: Builder, strip: Strip, unit: Expr) -> None:
        for site, columns in self.sites(b, strip, unit):
            self.emit_tile(b, strip, site, columns)

    def row_instructions(self) -> float:
        window, tile, (tap_rows, taps) = self.window, self.tile, self.window.kernel
        per_move = 2 if self.core.isa == "armv7" else 1.1
        loads = tap_rows * (min(window.extent(1, tile), tile * taps) + taps + 2) / tile
        each = per_move * (loads + 1) + 1 + self.finish_instructions + tap_rows * taps
        return each * window.out[1] * self.in_pitch / self.lanes

    def _rereads(self) -> list[tuple[float, float]]:
        """Return a row's rereads: the window's rows that the row before read, and each line for each vector.

        A tile's lines lie a pixel apart. If that is a large power of two, they crowd a few of L1's sets.
        """
        core, tap_rows = self.core, self.window.kernel[0]
        row, pitch = self.in_bytes(self.in_row), self.in_bytes(self.in_pitch)
        way = core.l1_bytes // core_table(core.name).memory.l1.ways
        lines = tap_rows * self.window.extent(1, self.tile) + self.tile
        turns = min(pitch, LINE_BYTES) / self.in_bytes(self.lanes)
        return [
            (row * max(0, tap_rows - self.window.stride[0]), tap_rows * row + self.out_bytes(self.out_row)),
            (row * tap_rows * (turns - 1), lines * max(math.gcd(pitch, way), min(pitch, LINE_BYTES))),
        ]

    def passes(self, rows: int, together: bool) -> list[Pass]:
        counts: Mapping[Family, float] = {"window": rows * self.row_instructions()}
        return [Pass(rows, self.emit_row, counts, [(rows * size, since) for size, since in self._rereads()])]


@dataclass
class _Pool(Sliding):
    core: Core
    window: Window
    in_pitch: int
    dtype: DType = field(default=FLOAT32, kw_only=True)

    def __post_init__(self) -> None:
        self.out_pitch, self.in_dtype, self.out_dtype = self.in_pitch, self.dtype, self.dtype

    def emit_tile(self, b: Builder, strip: Strip, site: Site, columns: Columns) -> None:
        """Each vector of channels prefetches its share of the next tile's new rows, and of its outputs."""
        window, line = self.window, LINE_BYTES // self.dtype.word_bytes
        (tap_rows, _), (down, across) = window.kernel, window.stride
        rows = [window.tap(0, site.y, i) for i in range(max(0, tap_rows - down), tap_rows)]
        streams = [
            (strip.source + (row * self.in_row + site.x * across * self.in_pitch), across) for row in rows
        ]
        streams.append((strip.target + (site.at - site.channel), 1))
        for start, step in streams if self.core.is_arm and len(rows) * across <= _FETCHED_TAPS else ():
            ahead = start + (self.in_pitch + site.channel) * (self.tile * step)
            for at in range(0, self.lanes * self.tile * step, line):
                b.prefetch(ahead + at, level=1)
        super().emit_tile(b, strip, site, columns)


class MaxPool(_Pool):
    @property
    def name(self) -> str:
        return "max_pool{}x{}".format(*self.window.kernel)

    @property
    def lanes(self) -> int:
        return math.gcd(self.in_pitch, self.core.lanes(self.dtype))

    def start(self, b: Builder, strip: Strip, channel: Expr) -> Expr:
        return splat(LOW if self.dtype == INT8 else -math.inf, self.lanes, self.dtype.word)

    def take(self, b: Builder, total: Expr, value: Expr, factor: Expr) -> Expr:
        return (IntegerMath if self.dtype == INT8 else VectorMath)(self.core).maximum(value, total)


@dataclass
class AveragePool(_Pool):
    counted: tuple[int, int, int, int]
    """This much of the window's padding counts towards the divisor."""
    divisor: int | None

    @property
    def name(self) -> str:
        return "avg_pool{}x{}".format(*self.window.kernel)

    @property
    def sums_rows_apart(self) -> bool:  # type: ignore[override]
        return math.prod(self.window.kernel) > LONG_WINDOW

    def start(self, b: Builder, strip: Strip, channel: Expr) -> Expr:
        return splat(0.0, self.lanes)

    def take(self, b: Builder, total: Expr, value: Expr, factor: Expr) -> Expr:
        return total + value

    def end(self, b: Builder, strip: Strip, totals: list[Expr], site: Site) -> list[Expr]:
        return [total * self._inverse(site.y, site.x + i) for i, total in enumerate(totals)]

    def _inverse(self, y: Expr, x: Expr) -> Expr:
        window = self.window
        if self.divisor or self.counted == window.padding:
            return 1 / (self.divisor or math.prod(window.kernel))
        count = tirx.const(1, "int32")
        for axis, place in enumerate((y, x)):
            first = window.tap(axis, place, 0)
            stop = tirx.min(first + window.kernel[axis], window.size[axis] + self.counted[axis + 2])
            count *= stop - tirx.max(first, -self.counted[axis])
        return 1.0 / count.astype("float32")
