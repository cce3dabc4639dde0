"""Layers that slide a window over each channel alone: depthwise convolution and pooling.

Loop order: row, tile of pixels, vector of channels; then the window's rows, with a tile's sums in registers,
so that each input is loaded once for all the outputs of the tile that it reaches. Rows outside the image are
skipped, and tiles at the sides are compiled without their missing columns.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from edgepack.graph.window import Window
from edgepack.hardware.core import Core, Pair, ceil_div
from edgepack.kernels.activations import VectorMath
from edgepack.kernels.builder import Builder, Expr, splat, within
from edgepack.kernels.strips import Choice, Conv, ConvStage, Pass, Stage, Strip

_LONG_WINDOW = 128
"""Beyond this many taps each row is summed apart, since a running sum's error grows with its length."""


class _Sliding(Stage):
    """Subclasses say how a sum starts, takes in a value and ends."""

    @property
    def tile(self) -> int:
        width, taps = self.window.out[1], self.window.kernel[1]
        most = max(1, min(8, 64 // taps, self.core.registers - 4 - min(taps, 8)))
        return ceil_div(width, ceil_div(width, most))

    @abstractmethod
    def start(self, b: Builder, strip: Strip, channel: Expr) -> Expr: ...

    def factors(self, b: Builder, strip: Strip, channel: Expr, tap_row: Expr) -> list[Expr]:
        return [None] * self.window.kernel[1]

    @abstractmethod
    def take(self, total: Expr, value: Expr, factor: Expr) -> Expr: ...

    def end(self, b: Builder, strip: Strip, total: Expr, y: Expr, x: Expr, at: Expr) -> Expr:
        return total

    def passes(self, rows: int, together: bool) -> list[Pass]:
        window, lanes, pitch, tile = self.window, self.lanes, self.in_pitch, self.tile
        (height, width), (tap_rows, taps) = window.size, window.kernel
        by_rows = tap_rows * taps > _LONG_WINDOW and not isinstance(self, MaxPool)
        kinds = []
        for left in range(0, window.out[1], tile):
            count = min(tile, window.out[1] - left)
            reach = [(i, j) for i in range(count) for j in range(taps)]
            kinds.append(
                (count, tuple((i, j) for i, j in reach if within(window.tap(1, left + i, j), width)))
            )

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            y = strip.first_row + unit
            for number, (count, reach) in b.runs(kinds):
                with b.loop(pitch // lanes) as vector:
                    x, channel = number * tile, vector * lanes
                    first = self.start(b, strip, channel)
                    totals = [b.register(first) for _ in range(count)]
                    with b.loop(tap_rows, may_unroll=tap_rows <= 3) as tap_row:
                        row = b.let(window.tap(0, y, tap_row))
                        with b.when(within(row, height)):
                            source = strip.source + (
                                row * self.in_row + x * window.stride[1] * pitch + channel
                            )
                            factors = self.factors(b, strip, channel, tap_row)
                            sums = [b.register(splat(0.0, lanes)) for _ in totals] if by_rows else totals
                            for column in sorted({window.tap(1, i, j) for i, j in reach}):
                                value = b.load(source + column * pitch)
                                for i, j in reach:
                                    if window.tap(1, i, j) == column:
                                        sums[i].set(self.take(sums[i].get(), value, factors[j]))
                            for total, part in zip(totals, sums, strict=True) if by_rows else ():
                                total.set(total.get() + part.get())
                    for i, total in enumerate(totals):
                        at = unit * self.out_row + (x + i) * pitch + channel
                        b.store(strip.target + at, self.end(b, strip, total.get(), y, x + i, at))

        vectors = rows * self.out_row // lanes
        per_move = 2 if self.core.isa == "armv7" else 1.1
        loads = tap_rows * (min(window.extent(1, tile), tile * taps) + taps + 2) / tile
        overhead = vectors * (per_move * (loads + 1) + 1 + self.finish_instructions)
        return [Pass(rows, emit, {"window": overhead + vectors * tap_rows * taps})]


class Depthwise(ConvStage, _Sliding):
    def __init__(self, core: Core, conv: Conv, choice: Choice) -> None:
        super().__init__(core, conv, choice)
        self.weight_bytes = self.in_bytes(math.prod(conv.window.kernel) * conv.out_channels)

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
