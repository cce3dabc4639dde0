"""Layers that slide a window over each channel alone: depthwise convolution and pooling.

Loop order: row, segment of the row, vector of channels, tile of pixels; then the window's rows, with a tile's
sums in registers, so that each input is loaded once for all the outputs of the tile that it reaches. Tiles at
the sides are compiled without their missing columns.

A small depthwise filter stays in registers along a segment, and reads a row of zeros above and below the
image, so that its tiles are straight code. Other windows skip those rows.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from edgepack.graph.window import Window
from edgepack.hardware.core import Core, Pair, ceil_div
from edgepack.kernels.activations import VectorMath
from edgepack.kernels.builder import Builder, Expr, Ptr, splat, within
from edgepack.kernels.strips import Choice, Conv, ConvStage, Pass, Stage, Strip

_LONG_WINDOW = 128
"""Beyond this many taps each row is summed apart, since a running sum's error grows with its length."""
_SEGMENT = 16
"""Pixels. Their cache lines must stay in L1 from one vector of channels to the next."""

_Reach = tuple[tuple[int, int], ...]
"""Each output of a tile, with each column of the window that it has inside the image."""
_Rows = Callable[[], Iterator[tuple[Ptr, list[Expr]]]]
"""Visits the window's rows: where each starts in the input, and its factors."""


class _Sliding(Stage):
    """Subclasses say how a sum starts, takes in a value and ends."""

    holds_factors = False

    @property
    def tile(self) -> int:
        width, (tap_rows, taps), registers = self.window.out[1], self.window.kernel, self.core.registers
        if self.holds_factors:
            # Four chains of sums just hide the latency, where there are no registers for more.
            most = max(4, min(_SEGMENT, registers - tap_rows * taps - 8))
        else:
            most = max(1, min(8, 64 // taps, registers - 4 - min(taps, 8)))
        return ceil_div(width, ceil_div(width, most))

    @property
    def segment(self) -> int:
        """In tiles."""
        return _SEGMENT // self.tile if self.holds_factors else 1

    def row_start(self, row: Expr) -> Expr:
        return row * self.in_row

    @abstractmethod
    def start(self, b: Builder, strip: Strip, channel: Expr) -> Expr: ...

    def factors(self, b: Builder, strip: Strip, channel: Expr, tap_row: Expr) -> list[Expr]:
        return [None] * self.window.kernel[1]

    @abstractmethod
    def take(self, total: Expr, value: Expr, factor: Expr) -> Expr: ...

    def end(self, b: Builder, strip: Strip, total: Expr, y: Expr, x: Expr, at: Expr) -> Expr:
        return total

    def _segments(self) -> list[tuple[tuple[int, _Reach], ...]]:
        window, tile, tiles = self.window, self.tile, []
        for left in range(0, window.out[1], tile):
            count = min(tile, window.out[1] - left)
            # From the right, which keeps two steps of one sum furthest apart.
            reach = [(i, j) for i in reversed(range(count)) for j in range(window.kernel[1])]
            inside = tuple((i, j) for i, j in reach if within(window.tap(1, left + i, j), window.size[1]))
            tiles.append((count, inside))
        return [tuple(tiles[i : i + self.segment]) for i in range(0, len(tiles), self.segment)]

    def _rows(self, b: Builder, strip: Strip, y: Expr) -> Callable[[Expr], _Rows]:
        """For a vector of channels."""
        window = self.window

        def place(tap_row: Expr) -> tuple[Expr, Ptr]:
            row = b.let(window.tap(0, y, tap_row))
            # Not `within`, which TVM cannot fold where it finds the row to be a negative constant.
            return tirx.all(row >= 0, row < window.size[0]), strip.source + self.row_start(row)

        def skipping(channel: Expr) -> Iterator[tuple[Ptr, list[Expr]]]:
            with b.loop(window.kernel[0], may_unroll=window.kernel[0] <= 3) as tap_row:
                inside, source = place(tap_row)
                with b.when(inside):
                    yield source + channel, self.factors(b, strip, channel, tap_row)

        def holding(channel: Expr) -> _Rows:
            rows = [(each + channel, self.factors(b, strip, channel, i)) for i, each in enumerate(sources)]
            return lambda: iter(rows)

        if not self.holds_factors:
            return lambda channel: lambda: skipping(channel)
        sources = [b.either(*place(tap_row), strip.zeros) for tap_row in range(window.kernel[0])]
        return holding

    def _sums(self, b: Builder, first: Expr, rows: _Rows, x: Expr, count: int, reach: _Reach) -> list[Expr]:
        window, pitch = self.window, self.in_pitch
        by_rows = math.prod(window.kernel) > _LONG_WINDOW and not isinstance(self, MaxPool)
        totals = [b.register(first) for _ in range(count)]
        for source, factors in rows():
            sums = [b.register(splat(0.0, self.lanes)) for _ in totals] if by_rows else totals
            for column in sorted({window.tap(1, i, j) for i, j in reach}):
                value = b.load(source + x * (window.stride[1] * pitch) + column * pitch)
                for i, j in reach:
                    if window.tap(1, i, j) == column:
                        sums[i].set(self.take(sums[i].get(), value, factors[j]))
            for total, part in zip(totals, sums, strict=True) if by_rows else ():
                total.set(total.get() + part.get())
        return [total.get() for total in totals]

    def passes(self, rows: int, together: bool) -> list[Pass]:
        window, lanes, tile, (tap_rows, taps) = self.window, self.lanes, self.tile, self.window.kernel

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            y = strip.first_row + unit
            rows_of = self._rows(b, strip, y)
            for segment, tiles in b.runs(self._segments()):
                with b.loop(self.in_pitch // lanes) as vector:
                    channel = vector * lanes
                    tap_rows = rows_of(channel)
                    for number, kind in b.runs(tiles):
                        x = (segment * self.segment + number) * tile
                        totals = self._sums(b, self.start(b, strip, channel), tap_rows, x, *kind)
                        at = unit * self.out_row + x * self.out_pitch + channel
                        for i, total in enumerate(totals):
                            value = self.end(b, strip, total, y, x + i, at + i * self.out_pitch)
                            b.store(strip.target + at + i * self.out_pitch, value)

        vectors = rows * window.out[1] * self.in_pitch // lanes
        per_move = 2 if self.core.isa == "armv7" else 1.1
        factors = taps / min(self.segment, ceil_div(window.out[1], tile)) + 2 * (not self.holds_factors)
        loads = tap_rows * (min(window.extent(1, tile), tile * taps) + factors) / tile
        overhead = vectors * (per_move * (loads + 1) + 1 + self.finish_instructions)
        return [Pass(rows, emit, {"window": overhead + vectors * tap_rows * taps})]


class Depthwise(ConvStage, _Sliding):
    def __init__(self, core: Core, conv: Conv, choice: Choice) -> None:
        super().__init__(core, conv, choice)
        taps = math.prod(conv.window.kernel)
        self.weight_bytes = self.in_bytes(taps * conv.out_channels)
        self.holds_factors = self.reads_zeros = core.is_arm and taps <= core.registers - 7

    @staticmethod
    def blocks(core: Core, conv: Conv) -> list[Pair]:
        return [(1, 1)] if conv.depthwise else []

    @property
    def name(self) -> str:
        return "conv{}x{}_depthwise_{}x{}".format(*self.window.kernel, self.tile, self.lanes)

    def pack(self, weight: np.ndarray) -> np.ndarray:
        vectors = weight.reshape(-1, self.lanes, math.prod(self.window.kernel))
        return np.ascontiguousarray(vectors.transpose(0, 2, 1))

    def start(self, b: Builder, strip: Strip, channel: Expr) -> Expr:
        return b.load(strip.bias + channel)

    def factors(self, b: Builder, strip: Strip, channel: Expr, tap_row: Expr) -> list[Expr]:
        (tap_rows, taps), lanes = self.window.kernel, self.lanes
        row = strip.weights + (channel * tap_rows * taps + tap_row * taps * lanes)
        return [b.load(row + j * lanes) for j in range(taps)]

    def take(self, total: Expr, value: Expr, factor: Expr) -> Expr:
        return value * factor + total

    def end(self, b: Builder, strip: Strip, total: Expr, y: Expr, x: Expr, at: Expr) -> Expr:
        return self.finish(b, total, b.load(strip.residual + at) if self.has_residual else None)


@dataclass
class _Pool(_Sliding):
    core: Core
    window: Window
    in_pitch: int

    def __post_init__(self) -> None:
        self.out_pitch = self.in_pitch


class MaxPool(_Pool):
    @property
    def name(self) -> str:
        return "max_pool{}x{}".format(*self.window.kernel)

    def start(self, b: Builder, strip: Strip, channel: Expr) -> Expr:
        return splat(-math.inf, self.lanes)

    def take(self, total: Expr, value: Expr, factor: Expr) -> Expr:
        return VectorMath(self.core).maximum(value, total)


@dataclass
class AveragePool(_Pool):
    counted: tuple[int, int, int, int]
    """How much of the window's padding counts towards the divisor."""
    divisor: int | None

    @property
    def name(self) -> str:
        return "avg_pool{}x{}".format(*self.window.kernel)

    def start(self, b: Builder, strip: Strip, channel: Expr) -> Expr:
        return splat(0.0, self.lanes)

    def take(self, total: Expr, value: Expr, factor: Expr) -> Expr:
        return total + value

    def end(self, b: Builder, strip: Strip, total: Expr, y: Expr, x: Expr, at: Expr) -> Expr:
        window = self.window
        if self.divisor or self.counted == window.padding:
            return total * (1 / (self.divisor or math.prod(window.kernel)))
        count = tirx.const(1, "int32")
        for axis, place in enumerate((y, x)):
            first = window.tap(axis, place, 0)
            stop = tirx.min(first + window.kernel[axis], window.size[axis] + self.counted[axis + 2])
            count *= stop - tirx.max(first, -self.counted[axis])
        return total * (1.0 / count.astype("float32"))
