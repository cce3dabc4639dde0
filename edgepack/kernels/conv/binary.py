"""Binary convolution on packed bits.

A pixel is a row of 16-bit words: bit `c % 16` of word `c // 16` is 1 where channel c is +1, and spare bits
are 0. A tile broadcasts one input word against the words of eight output channels, so each lane counts the
differing bits of one output and no horizontal sum is needed: xor, count and pairwise add for 128 products.

A bit cannot hold a padding zero. The padding is filled with 0 bits, and a table corrects for it. If a pixel
has n products inside the image and its filter has c ones over the padding, then with d differing bits

    sum = n - 2 (d - c) = (n + 2c) - 2d,    and    sum >= t  exactly when  d < c + (n - t) // 2 + 1.

Pixels whose windows leave the image alike share a row of that table. A layer either scales its sums into
floats, or compares them with integer thresholds and writes the next layer's bits.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from tvm import tirx

from edgepack.hardware.core import Core, Pair, ceil_div, round_up
from edgepack.hardware.cost import Work
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, splat, within
from edgepack.kernels.codegen.kernel import Kernel, Launch
from edgepack.kernels.gemm.product import emit_tile
from edgepack.kernels.gemm.tile import BYTE_STEPS, Tile
from edgepack.kernels.stages import Choice, Conv, ConvStage, Pass, Strip
from edgepack.util.dtype import BIT, FLOAT32

WORD = 16
MAX_PRODUCTS = 32_766
"""One output sums at most this many products, since sums and thresholds have 16 bits."""
_FEWEST_IN_BYTES = 9
"""It takes this many steps to repay widening the counts after them."""


def words(channels: int) -> int:
    return ceil_div(channels, WORD)


def pack_bits(bits: np.ndarray) -> np.ndarray:
    """Pack booleans along the last axis into 16-bit words."""
    spare = [(0, 0)] * (bits.ndim - 1) + [(0, -bits.shape[-1] % WORD)]
    return np.ascontiguousarray(np.packbits(np.pad(bits, spare), axis=-1, bitorder="little")).view("<u2")


def unpack_bits(packed: np.ndarray, channels: int) -> np.ndarray:
    return np.unpackbits(packed.view(np.uint8), axis=-1, count=channels, bitorder="little").astype(bool)


def _word(b: Builder, flags: Expr) -> Expr:
    """Pack sixteen booleans into one word."""
    places = tirx.Shuffle([tirx.const(1 << i, "uint16") for i in range(WORD)], list(range(WORD)))
    bits = tirx.Select(flags, places, splat(0, WORD, "uint16"))
    return b.let(tirx.call_llvm_pure_intrin("uint16", "llvm.vector.reduce.add", bits))


class BinaryConv(ConvStage):
    """Its weights are the filters' words; its bias holds the table, then any scales, shifts and slopes."""

    dtypes = (BIT,)
    reads_zeros = True

    def __init__(self, core: Core, conv: Conv, choice: Choice) -> None:
        super().__init__(core, conv, choice)
        self.writes_bits, self.out_channels = conv.out_dtype == BIT, conv.out_channels
        self.out_pitch = words(self.out_channels) if self.writes_bits else core.padded(self.out_channels)
        self.columns = round_up(self.out_channels, max(self.lanes, WORD if self.writes_bits else 1))
        self.depth = math.prod(self.window.kernel) * self.in_pitch
        self.weight_bytes = self.in_bytes(self.depth * self.columns)
        most_rows, most_vectors = (4, 4) if self.core.registers == 32 else (2, 4)
        width = self.window.out[1]
        self.tile = ceil_div(width, ceil_div(width, most_rows)), min(most_vectors, self.columns // self.lanes)

    @staticmethod
    def blocks(core: Core, conv: Conv) -> list[Pair]:
        return [(1, 1)] if conv.groups == 1 else []

    @property
    def name(self) -> str:
        output = "bits" if self.writes_bits else "floats"
        return "conv{}x{}_binary_{}_{}x{}".format(
            *self.window.kernel, output, self.tile[0], self.tile[1] * self.lanes
        )

    @cached_property
    def _borders(self) -> list[list[tuple[bool, ...]]]:
        """Return, for each axis and each output along it, which taps are inside the image."""
        window = self.window
        return [
            [
                tuple(
                    within(window.tap(axis, place, tap), window.size[axis])
                    for tap in range(window.kernel[axis])
                )
                for place in range(window.out[axis])
            ]
            for axis in (0, 1)
        ]

    def _kinds(self, axis: int) -> list[tuple[bool, ...]]:
        return sorted(set(self._borders[axis]))

    def pack(self, weight: np.ndarray) -> np.ndarray:
        """Pack boolean weights, `[out, in, height, width]`, into panels of words."""
        filters = pack_bits(weight.transpose(0, 2, 3, 1)).reshape(self.out_channels, self.depth)
        filters = np.pad(filters, ((0, self.columns - self.out_channels), (0, 0)))
        width = self.tile[1] * self.lanes
        return np.concatenate([filters[i : i + width].T.ravel() for i in range(0, self.columns, width)])

    def _table(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return n and c of the module's formula, with a row for each kind of pixel."""
        inside = np.array([np.outer(down, across) for down in self._kinds(0) for across in self._kinds(1)])
        ones = np.einsum("kyx,oyx->ko", (~inside).astype(np.int64), weight.sum(axis=1))
        return inside.sum(axis=(1, 2))[:, None] * self.conv.in_channels, ones

    def _constants(self, table: np.ndarray, *floats: np.ndarray) -> np.ndarray:
        spare = (0, self.columns - self.out_channels)
        row_kinds = [self._kinds(0).index(kind) * len(self._kinds(1)) for kind in self._borders[0]]
        parts: list[np.ndarray] = [
            np.pad(table, ((0, 0), spare)).astype(np.int16),
            *(np.pad(f, spare).astype(np.float32) for f in floats),
        ]
        return np.concatenate(
            [part.ravel().view(np.uint8) for part in (*parts, np.array(row_kinds, np.int32))]
        )

    def thresholds(self, weight: np.ndarray, least: np.ndarray) -> np.ndarray:
        """Return the constants with which a bit is set where the sum is at least `least`."""
        n, ones = self._table(weight)
        return self._constants(np.clip(ones + (n - least) // 2 + 1, 0, MAX_PRODUCTS + 1))

    def scales(
        self, weight: np.ndarray, scale: np.ndarray, shift: np.ndarray, slopes: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the constants that give `scale * sum + shift`. The table wraps, as the lanes do."""
        n, ones = self._table(weight)
        return self._constants(n + 2 * ones, scale, shift, *([] if slopes is None else [slopes]))

    def _counts_at(self, rows: int) -> int:
        """Return where the counts start in the scratch, in words."""
        return round_up(self.window.extent(0, rows) * self.staged_row(), 32)

    def scratch_bytes(self, rows: int, together: bool) -> int:
        return self.in_bytes(self._counts_at(rows) + rows * self.window.out[1] * self.columns)

    def passes(self, rows: int, together: bool) -> list[Pass]:
        return [self.staging(rows), self._count(rows), self._finish(rows)]

    def _pieces(self, whole: Tile) -> list[tuple[Tile, int, int]]:
        """Return the tiles that sum to this one, each with its first input word and its step of the filters.

        An in-order core adds bytes at twice the rate at which it adds pairs of them, so there the sum is cut
        into pieces that bytes can hold. The other cores take as long either way.
        """
        if not (self.core.is_arm and self.core.in_order):
            return [(whole, 0, 0)]
        if whole.depth <= BYTE_STEPS:
            return [(replace(whole, in_bytes=whole.depth >= _FEWEST_IN_BYTES), 0, 0)]
        length = ceil_div(whole.run, ceil_div(whole.run, BYTE_STEPS))
        if length < _FEWEST_IN_BYTES:
            return [(whole, 0, 0)]
        runs = itertools.product(*(range(0, count * step, step) for count, step in whole.taps))
        return [
            (
                replace(whole, run=min(length, whole.run - at), taps=(), residual=i + at > 0, in_bytes=True),
                sum(starts) + at,
                i * whole.run + at,
            )
            for i, starts in enumerate(runs)
            for at in range(0, whole.run, length)
        ]

    def _count(self, rows: int) -> Pass:
        window, lanes, pitch = self.window, self.lanes, self.in_pitch
        width, line, total = window.out[1], self.staged_row(), self.columns // self.lanes
        run, taps = window.reduction(line, pitch, pitch)
        lda = window.stride[1] * pitch

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            staged, weights = (b.pointer(ptr.address, "uint16") for ptr in (strip.scratch, strip.weights))
            counts = b.pointer((staged + self._counts_at(rows)).address, "uint16")
            for first, vectors in b.tile_at(unit, total, self.tile[1]):
                with b.loop(rows) as y:
                    for x, pixels in b.tiles(width, self.tile[0]):
                        a = staged + (y * window.stride[0] * line + x * lda)
                        c = counts + ((y * width + x) * self.columns + first * lanes)
                        whole = Tile(pixels, vectors, run, taps, lda, self.columns, dtype=BIT)
                        for tile, word, step in self._pieces(whole):
                            w = weights + (first * self.depth + step * vectors) * lanes
                            emit_tile(b, tile, a + word, w, *[c] * (1 + tile.residual))

        steps = rows * width * total * self.depth
        overhead = steps * (self.tile[0] + 2) / math.prod(self.tile)
        return Pass(ceil_div(total, self.tile[1]), emit, {"bits": overhead + 3 * steps})

    def _finish(self, rows: int) -> Pass:
        width, columns, lanes = self.window.out[1], self.columns, self.core.lanes(FLOAT32)
        table_floats = len(self._kinds(0)) * len(self._kinds(1)) * columns // 2
        column_kinds = [self._kinds(1).index(kind) for kind in self._borders[1]]

        def bits(b: Builder, strip: Strip, counts: Ptr, table: Ptr, at: Expr) -> None:
            with b.loop(self.out_pitch) as word:
                flags = b.load(counts + word * WORD, WORD) < b.load(table + word * WORD, WORD)
                b.store(strip.target + (at + word), _word(b, flags))

        def floats(b: Builder, strip: Strip, counts: Ptr, table: Ptr, at: Expr) -> None:
            for channel, size in b.tiles(self.out_pitch, 2 * lanes):
                count = b.load(counts + channel, size)
                total = (b.load(table + channel, size) - count - count).astype(f"float32x{size}")
                scale = strip.bias + (table_floats + channel)
                value = total * b.load(scale, size) + b.load(scale + columns, size)
                residual = b.load(strip.residual + (at + channel), size) if self.has_residual else None
                value = self.finish(b, value, residual)
                if self.conv.slopes:
                    value = b.let(value)
                    below = value * b.load(scale + 2 * columns, size)
                    value = tirx.Select(value >= splat(0.0, size), value, below)
                b.store(strip.target + (at + channel), value)

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            counts = b.pointer(strip.scratch.address, "int16") + (
                self._counts_at(rows) + unit * width * columns
            )
            row_kinds = b.pointer(strip.bias.address, "int32") + (
                table_floats + (2 + self.conv.slopes) * columns * (not self.writes_bits)
            )
            table = (
                b.pointer(strip.bias.address, "int16")
                + b.load(row_kinds + (strip.first_row + unit), 1) * columns
            )
            for x, kind in b.runs(column_kinds):
                at = unit * self.out_row + x * self.out_pitch
                (bits if self.writes_bits else floats)(
                    b, strip, counts + x * columns, table + kind * columns, at
                )

        return Pass(
            rows, emit, {"pointwise": rows * width * columns * (1.2 if self.writes_bits else 10 / lanes)}
        )


@dataclass(frozen=True)
class PackSigns(Kernel):
    """This packs the signs of floats into bits. Its arguments are the image, its `constants` and the bits."""

    core: Core
    pixels: int
    channels: int

    name = "binary_pack"

    def constants(self, scale: np.ndarray, shift: np.ndarray) -> np.ndarray:
        """Return the thresholds and flips with which a bit is set where `scale * x + shift >= 0`."""
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            edge = np.where(scale == 0, np.where(shift >= 0, -np.inf, np.nan), -shift / scale).astype(
                np.float32
            )
        # x <= t is the opposite of x >= the next float. Where t is 0 that is a denormal, which NEON reads
        # as 0, so take the smallest normal. No comparison with NaN holds, which keeps spare bits clear.
        above = np.where(edge == 0, np.finfo(np.float32).tiny, np.nextafter(edge, np.float32(np.inf)))
        edge = np.pad(np.where(scale < 0, above, edge), (0, -self.channels % WORD), constant_values=np.nan)
        return np.concatenate([edge.astype(np.float32).view(np.uint16), pack_bits(scale < 0)])

    @property
    def launch(self) -> Launch:
        return Launch((self.pixels,))

    @property
    def work(self) -> Work:
        count = self.pixels * words(self.channels)
        instructions = count * 100 / self.core.lanes(FLOAT32)
        return Work.streaming("pointwise", instructions, self.pixels, 64 * count, 2 * count)

    def emit(self, b: Builder) -> None:
        source, edges, target = b.argument(0), b.argument(1), b.argument(2, "uint16")
        count, pitch = words(self.channels), self.core.padded(self.channels)
        flips = b.pointer((edges + count * WORD).address, "uint16")
        with b.loop(b.end, b.begin) as pixel, b.loop(count) as word:
            flags = b.load(source + (pixel * pitch + word * WORD), WORD) >= b.load(edges + word * WORD, WORD)
            b.store(target + (pixel * count + word), _word(b, flags) ^ b.load(flips + word, 1))
