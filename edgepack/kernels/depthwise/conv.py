"""Depthwise convolution, of floats or int8.

On ARM a tile is the assembly of `window_tile`. Elsewhere, and for what that leaves out, it is TensorIR. There
the rows of a column of int8 are interleaved, as many as one instruction multiplies into a lane. x86 without
VNNI instead sums a row or the whole window in 16 bits, where the weights allow.

Tiles that are straight code, and all those of int8, read a row of padding above and below the image.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from tvm import tirx

from edgepack.hardware.core import Core, Pair, ceil_div
from edgepack.hardware.timing import LINE_BYTES
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, splat
from edgepack.kernels.codegen.integer_math import hidden, joined, like, pieces, widened
from edgepack.kernels.codegen.requantise import Requantiser
from edgepack.kernels.depthwise import window_tile
from edgepack.kernels.depthwise.window import LONG_WINDOW, Columns, Site, Sliding
from edgepack.kernels.depthwise.window_tile import DOT_ROWS, WindowTile
from edgepack.kernels.gemm.portable_tile import multiply_add
from edgepack.kernels.gemm.tile import DOT, PAIRS, UNSIGNED_QUADS, as_words, has_vnni, scheme_of, widens_bytes
from edgepack.kernels.stages import Choice, Conv, ConvStage, Strip
from edgepack.nn.integer import HIGH, LOW
from edgepack.util.dtype import FLOAT16, FLOAT32, INT8

_STRAIGHT_TAPS = 81
_STRAIGHT_STEPS = 270
"""A tile of assembly has at most so many multiplies, to leave most of the code cache to its neighbours."""
_GROUP_SIZES = (1, 2, 3, 5, 7, 9, 13, 25, 49)


def _has_dots(core: Core) -> bool:
    return core.isa == "aarch64" and scheme_of(core, INT8) == DOT


def _with_repeats(conv: Conv, weight: np.ndarray) -> Conv:
    """Return the convolution with the `repeats` that wide weights need."""
    largest = np.abs(weight[:, 0]).max(0) if weight.dtype == np.int16 else np.zeros((0, 0))
    beyond = (
        (row, np.flatnonzero(sizes > limit))
        for limit in (HIGH, 2 * HIGH)
        for row, sizes in enumerate(largest)
    )
    return replace(conv, repeats=tuple((row, tuple(taps.tolist())) for row, taps in beyond if len(taps)))


def _rows_read(conv: Conv, weight: np.ndarray) -> np.ndarray:
    """Return the filters as `[channels, rows, taps]`, with a further row for each of the `repeats`."""
    if not conv.repeats:
        return weight[:, 0]
    rest, rows = weight[:, 0].copy(), []
    for row in (*range(conv.window.kernel[0]), *(row for row, _ in conv.repeats)):
        rows.append(rest[:, row].clip(-HIGH, HIGH))
        rest[:, row] -= rows[-1]
    return np.stack(rows, 1).astype(np.int8)


def with_int16_taps(conv: Conv, weight: np.ndarray) -> Conv:
    """Return the convolution with the most taps of these filters, in order, whose sum always fits 16 bits."""
    if conv.dtype != INT8 or not conv.depthwise:
        return conv
    conv = _with_repeats(conv, weight)
    sizes = np.abs(_rows_read(conv, weight).reshape(len(weight), -1), dtype=np.int32)
    taps = sizes.shape[1]
    largest = {n: np.add.reduceat(sizes, range(0, taps, n), axis=1).max() for n in _GROUP_SIZES}
    safe = max(n for n in _GROUP_SIZES if -LOW * largest[n] < 1 << 15)
    return replace(conv, int16_terms=min(safe, taps))


class Depthwise(ConvStage, Sliding):
    dtypes = (FLOAT32, FLOAT16, INT8)
    fetches_inputs = True

    def __init__(self, core: Core, conv: Conv, choice: Choice) -> None:
        super().__init__(core, conv, choice)
        tap_rows, taps = conv.window.kernel
        self.is_integer = conv.dtype == INT8
        self.is_straight = (
            core.is_arm
            and window_tile.spare_pointers(core, tap_rows) >= 0
            and tap_rows * taps <= _STRAIGHT_TAPS
            and not (conv.rounding and conv.residual)
        )
        self.reads_zeros = self.is_straight or self.is_integer
        tap_rows += len(conv.repeats)
        self._is_narrow = widens_bytes(core, conv.dtype) and conv.int16_terms % taps == 0
        """If true, TensorIR sums each row of the window in 16 bits, or even all rows."""
        self._is_all_narrow = self._is_narrow and conv.int16_terms >= tap_rows * taps
        is_long = tap_rows * taps > LONG_WINDOW and not self.is_integer
        self.sums_rows_apart = is_long or (self._is_narrow and not self._is_all_narrow)
        self.depth = 1
        """One instruction multiplies this many rows."""
        if self.is_integer and (has_vnni(core) or (self.is_straight and _has_dots(core))):
            self.depth = DOT_ROWS
        elif self.is_integer and not core.is_arm and not self._is_narrow:
            self.depth = PAIRS.products
        self.groups = ceil_div(tap_rows, self.depth)
        self.filter_words = self.groups * self.depth * taps
        self.weight_bytes = self.in_bytes(self.filter_words * conv.out_channels)

    @staticmethod
    def blocks(core: Core, conv: Conv) -> list[Pair]:
        return [(1, 1)] if conv.depthwise else []

    @property
    def name(self) -> str:
        return "conv{}x{}_depthwise_{}x{}".format(*self.window.kernel, self.tile, self.lanes)

    @property
    def lanes(self) -> int:
        return (
            self.core.block(self.in_dtype) if self.core.is_arm or self._is_narrow else self.core.channel_block
        )

    @property
    def widest(self) -> int:
        """Return the most outputs in a tile. It is wider on in-order cores, where a tile's ends cost most."""
        if self.is_straight:
            return max(
                1, min(28 if self.core.in_order else 14, _STRAIGHT_STEPS // math.prod(self.window.kernel))
            )
        if has_vnni(self.core) and self.is_integer and self.window.kernel[1] <= 5:
            return 14
        return ceil_div(super().widest, ceil_div(self.vectors, 1 + self._is_all_narrow))

    def pack(self, weight: np.ndarray) -> np.ndarray:
        rows, taps = _rows_read(self.conv, weight), self.window.kernel[1]
        padded = np.pad(rows, ((0, 0), (0, self.groups * self.depth - rows.shape[1]), (0, 0)))
        vectors = padded.reshape(-1, self.lanes, self.groups, self.depth, taps)
        return np.ascontiguousarray(as_words(vectors.transpose(0, 2, 4, 1, 3), self.weight_dtype))

    def _padded_row(self, b: Builder, strip: Strip, y: Expr, tap_row: Expr) -> Ptr:
        return b.either(*self.row(b, strip, y, tap_row), strip.zeros)

    def _window_row(self, number: Expr) -> Expr:
        """Return the row of the window that this row of the packed filters meets."""
        row = number
        for at, (again, _) in enumerate(self.conv.repeats, self.window.kernel[0]):
            if isinstance(number, int):
                row = again if number == at else row
            else:
                row = tirx.Select(number == at, tirx.const(again, number.ty), row)
        return row

    def start(self, b: Builder, strip: Strip, channel: Expr) -> Expr:
        if not self.is_integer:
            return b.load(strip.bias + channel)
        if self._is_all_narrow:
            return self.empty_row()
        channels = Requantiser(b, None, strip.constants).channels(strip.bias + channel, self.vectors)
        bias = b.let(tirx.Shuffle(channels.biases, list(range(self.lanes))))
        if not has_vnni(self.core):
            return bias
        # VNNI takes unsigned inputs, so it is given x + 128.
        excess, signs = b.register(like(bias, 0)), splat(LOW, DOT_ROWS * self.lanes, "int8")
        with b.loop(self.groups) as group:
            for factor in self.factors(b, strip, channel, group):
                excess.set(self.take(b, excess.get(), signs, factor))
        return b.let(bias - excess.get())

    def empty_row(self) -> Expr:
        return splat(0, self.lanes, "int16") if self.is_integer else super().empty_row()

    @property
    def vectors(self) -> int:
        return self.lanes // self.core.channel_block

    def _operand(self, b: Builder, value: Expr) -> Expr:
        return b.let(widened(value)) if self.is_integer and self.depth < DOT_ROWS else value

    def factors(self, b: Builder, strip: Strip, channel: Expr, tap_row: Expr) -> list[Expr]:
        taps, words = self.window.kernel[1], self.lanes * self.depth
        row = strip.weights + (channel * self.filter_words + tap_row * (taps * words))
        return [self._operand(b, b.load(row + j * words, words)) for j in range(taps)]

    def inputs(
        self, b: Builder, strip: Strip, site: Site, columns: list[int | None]
    ) -> Iterator[tuple[Expr, Iterator[tuple[int | None, Expr]]]]:
        if not self.is_integer:
            yield from super().inputs(b, strip, site, columns)
            return
        lanes, count = self.lanes, min(self.depth, self.window.kernel[0] + len(self.conv.repeats))
        # Rows that the window lacks meet zero weights, so any values do.
        order = [row * lanes + lane for lane in range(lanes) for row in range(self.depth)]

        def interleaved(rows: list[Ptr], column: int | None) -> Expr:
            if column is None:
                value = splat(b.load(strip.zeros, 1), len(order))
            else:
                loaded = [b.load(row + column * self.in_pitch, lanes) for row in rows]
                value = tirx.Shuffle(loaded + loaded[-1:] * (self.depth - count), order)
            return self._operand(b, b.let(value ^ like(value, LOW) if has_vnni(self.core) else value))

        with b.loop(self.groups, may_unroll=self.groups <= 3) as group:
            numbers = (self._window_row(group * self.depth + i) for i in range(count))
            rows = [self._padded_row(b, strip, site.y, number) for number in numbers]
            rows = [row + self.offset(site) for row in rows]
            yield group, ((column, interleaved(rows, column)) for column in columns)

    def take(self, b: Builder, total: Expr, value: Expr, factor: Expr) -> Expr:
        if self.depth > 1:
            return multiply_add(b, UNSIGNED_QUADS if has_vnni(self.core) else PAIRS, total, value, factor)
        if self._is_narrow:
            return hidden(value * factor + total)
        return (widened(value) * widened(factor) if self.is_integer else value * factor) + total

    def _residual(self, b: Builder, strip: Strip, at: Expr) -> Expr | None:
        return b.load(strip.residual + at, self.lanes) if self.has_residual else None

    def end(self, b: Builder, strip: Strip, totals: list[Expr], site: Site) -> list[Expr]:
        residuals = [self._residual(b, strip, site.at + i * self.out_pitch) for i in range(len(totals))]
        if not self.is_integer:
            return [self.finish(b, *each) for each in zip(totals, residuals, strict=True)]
        requantiser = Requantiser(b, self.conv.rounding, strip.constants, self.has_residual)
        channels = requantiser.channels(strip.bias + site.channel, self.vectors)
        if self._is_all_narrow:
            totals = [b.let(widened(total) + joined(channels.biases)) for total in totals]
        return [
            self.finish_sums(
                b, partial(requantiser, pieces(total, self.core.channel_block), channels), residual
            )
            for total, residual in zip(totals, residuals, strict=True)
        ]

    @cached_property
    def _is_clamped(self) -> bool:
        """Return whether the assembly does all that follows the sums. If not, they go through the target."""
        return not self.has_residual and (not self.conv.activation or self.conv.activation.bounds is not None)

    def _tile(self, columns: Columns) -> WindowTile:
        conv, first = self.conv, self.window.padding[1]
        return WindowTile(
            rows=self.window.kernel[0],
            columns=tuple(tuple(None if at is None else at + first for at in taps) for taps in columns),
            stride=self.window.stride[1],
            in_step=self.in_bytes(self.in_pitch),
            out_step=self.out_bytes(self.out_pitch),
            bounds=(self._is_clamped and conv.activation and conv.activation.bounds) or (None, None),
            halves=conv.dtype == FLOAT16,
            is_integer=self.is_integer,
            rounding=conv.rounding,
            int16_terms=conv.int16_terms,
            repeats=conv.repeats,
            dots=self.depth > 1,
            fetch=tuple((pixels, step) for _, pixels, step in self._fetches),
        )

    @cached_property
    def _turns(self) -> int:
        """Return how many vectors of channels use one cache line."""
        return min(self.in_pitch, LINE_BYTES // self.in_dtype.word_bytes) // self.lanes

    @cached_property
    def _fetches(self) -> list[tuple[int | None, int, int]]:
        """List a tile's prefetches: the window's row or None for the output, the pixels, and their byte step.

        The first vector of a line would wait for all the tile's pixels, so those before it share them out.
        """
        (tap_rows, _), pixels = self.window.kernel, self.tile / self._turns
        rows = range(tap_rows - 1, -1, -1) if self.fetches_inputs else ()
        inputs = [
            (row, math.ceil(pixels * self.window.stride[1]), self.in_bytes(self.in_pitch)) for row in rows
        ]
        streams = [*inputs[:1], (None, math.ceil(pixels), self.out_bytes(self.out_pitch)), *inputs[1:]]
        return streams[: window_tile.spare_pointers(self.core, tap_rows)]

    def _ahead(self, site: Site, target: Ptr, rows: list[Ptr]) -> Iterator[Ptr]:
        """Yield the prefetches: in the next line of channels, or after the last in the next tile's first."""
        line = self._turns * self.lanes
        following = site.channel // line * line + line
        is_last, turn = following // self.in_pitch, site.channel % line // self.lanes
        for row, pixels, step in self._fetches:
            start = target if row is None else rows[row]
            pitch = step // start.itemsize
            width = self.tile * (1 if row is None else self.window.stride[1]) * pitch
            yield start + ((following + is_last * (width - following)) - site.channel + turn * pixels * pitch)

    def emit_row(self, b: Builder, strip: Strip, unit: Expr) -> None:
        if not self.is_straight:
            super().emit_row(b, strip, unit)
            return
        rows = [self._padded_row(b, strip, strip.first_row + unit, i) for i in range(self.window.kernel[0])]
        for site, columns in self.sites(b, strip, unit):
            tile, target = self._tile(columns), strip.target + site.at
            pointers = [target, strip.weights + site.channel * self.filter_words, strip.bias + site.channel]
            sources = [row + self.offset(site) + -self.window.padding[1] * self.in_pitch for row in rows]
            pointers += [
                *sources,
                *([strip.zeros] if tile.reads_padding else []),
                *self._ahead(site, target, sources),
            ]
            b.call(
                *window_tile.microkernel(self.core, tile),
                *pointers,
                *([strip.constants] if tile.reads_constants else []),
            )
            for at in () if self._is_clamped else range(0, len(columns) * self.out_pitch, self.out_pitch):
                total = b.load(target + at, self.lanes)
                b.store(target + at, self.finish(b, total, self._residual(b, strip, site.at + at)))

    @cached_property
    def _row_instructions(self) -> float:
        vectors, (_, taps) = self.in_pitch / self.lanes, self.window.kernel
        if self.is_straight:
            cycles = len(self.tiles) * window_tile.tile_cycles(self.core, self._tile(self.tiles[0]))
            cycles *= self.window.out[1] / self.tile / len(self.tiles)
            rest = 0 if self._is_clamped else self.window.out[1] * (2 + self.finish_instructions)
            return vectors * (cycles / self.core.costs.cycles["window"] + rest)
        if not self.is_integer:
            return super().row_instructions()
        columns = min(self.window.extent(1, self.tile) / self.tile, taps)
        each = self.groups * (taps * self.vectors * (1 + (self.depth == 2)) + columns * (self.depth + 1))
        each += 2 * self.vectors * (self.groups if self.sums_rows_apart else self._is_all_narrow)
        return vectors * self.window.out[1] * (each + self.vectors * self.finish_instructions + 1)

    def row_instructions(self) -> float:
        return self._row_instructions
