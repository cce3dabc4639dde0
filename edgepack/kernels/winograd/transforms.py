"""The loops that transform a Winograd convolution's inputs, filters and products, a tile at a time.

Integers are exact. Inputs and filters are transformed in 16 bits, which hold them. Their products are summed
modulo 2^32, and come out as a known multiple of the layer's sums. The multiple's odd part has an inverse
modulo 2^32, and its power of two is shifted out, which is right if the sum leaves that many bits free.
The build proves that from each layer's weights and bias. One that fails takes a smaller tile, or `Direct`.
"""

from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from itertools import islice, product

import numpy as np
from tvm import tirx

from edgepack.hardware.core import ceil_div
from edgepack.hardware.timing import LINE_BYTES
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, Walk, splat, typed_like
from edgepack.kernels.codegen.integer_math import intrinsic, like
from edgepack.kernels.codegen.requantise import Requantiser, zero_point
from edgepack.kernels.stages import ConvStage, Strip
from edgepack.kernels.winograd.cook_toom import twos
from edgepack.kernels.winograd.plan import Plan, ScratchLayout
from edgepack.kernels.winograd.tiling import Tiling
from edgepack.nn.integer import HIGH, LOW, IntegerConv

Tile = tuple[Expr, Expr, Expr]
"""A tile is given by its row, its column and its copy."""
_GATHERED = 4
"""On ARM a vector of sums makes four int8 values, so this many pixels fill a register."""


def sum_bits(conv: IntegerConv) -> int:
    """Return the bits that hold any sum with its bias and sign. It peaks where inputs suit their weights."""
    rising, falling = (conv.weight.clip(*each).sum((1, 2, 3), np.int64) for each in ((0, None), (None, 0)))
    high, low, bias = HIGH - conv.zero, LOW - conv.zero, conv.requantisation.bias
    largest = np.abs([bias + rising * high + falling * low, bias + rising * low + falling * high]).max()
    return int(largest).bit_length() + 1


def fetch(b: Builder, coming: Walk, count: int) -> None:
    here = coming.here()
    for offset in range(0, count, LINE_BYTES // here.itemsize):
        b.prefetch(here + offset)
    coming.skip(count)


def _widened(b: Builder, plan: Plan, vectors: list[Expr]) -> list[Expr]:
    if plan.is_integer and b.core.isa == "armv7":
        # LLVM would join the load and the widening, and then copy the unaligned bytes through the stack.
        halves = (tirx.reinterpret("float32x2", each) for each in vectors)
        vectors = [tirx.reinterpret("int8x8", intrinsic("float32x2", "arithmetic.fence", v)) for v in halves]
    return [b.let(each.astype(typed_like(each, plan.factor.word))) for each in vectors]


def _columns(tiling: Tiling, first: Ptr, pitch: int, plane: int, tile: Tile) -> list[Ptr]:
    """Return a tile's place in the scratch for each column of positions."""
    users = tiling.across.users
    starts = {each: first + tiling.row(each, *tile) * pitch for each in users}
    return [starts[each] + j * plane for j, each in enumerate(users)]


def _fetch_line(b: Builder, first: Ptr, step: int, count: int, vector: Expr, vectors: int) -> None:
    """Prefetch one vector's share of lines that lie `step` apart, too many streams for a core to follow."""
    for i in range(0, count * b.core.is_arm, vectors):
        b.prefetch(first + (i + vector) * step, level=1)


def input_units(plan: Plan, layout: ScratchLayout) -> int:
    return layout.tiling.down.tiles * plan.conv.groups * ceil_div(plan.depth, plan.line)


def transform_inputs(b: Builder, plan: Plan, layout: ScratchLayout, strip: Strip, unit: Expr) -> None:
    """Transform one cache line of channels, for one row of tiles."""
    conv, tiling, lanes, pitch = plan.conv, layout.tiling, plan.in_lanes, plan.conv.in_pitch
    (height, width), lines, padded = plan.window.size, ceil_div(plan.depth, plan.line), plan.padded_depth
    y, group = unit // (lines * conv.groups), unit // lines % conv.groups
    channel = b.let(unit % lines * plan.line)
    top = b.let(strip.first_row + y * plan.down.outputs - plan.window.padding[0] - tiling.down.lead)
    first = strip.source + (top * width * pitch + group * plan.depth + channel)
    rows = [first + i * width * pitch for i in range(plan.down.products)]
    if len(rows) > 1:
        inside = [tirx.all(top + i >= 0, top + i < height) for i in range(len(rows))]
        rows = [b.either(*each, strip.zeros) for each in zip(inside, rows, strict=True)]
    border = b.let(splat(zero_point(b, strip.constants).astype("int16"), lanes)) if plan.is_integer else None
    block = (0 if conv.shared else group * plan.blocks) + channel // plan.block
    target = b.pointer(strip.scratch.address, plan.factor.word)
    target += block * plan.positions * layout.in_plane + channel % plan.block
    vectors = min(padded, plan.line) // lanes
    count = tirx.min(vectors, (padded - channel) // lanes) if lines > 1 and padded % plan.line else vectors
    kinds = [(present, tiling.across.needs(x)) for x, present in enumerate(layout.present)]
    for x, (present, needed) in b.runs(kinds):
        with b.loop(count) as vector:
            left = x * plan.across.outputs - plan.window.padding[1] - tiling.across.lead
            at, tile = b.let(left * pitch + vector * lanes), (y, x, group if conv.shared else 0)
            columns = _columns(tiling, target + vector * lanes, plan.block, layout.in_plane, tile)
            for points in plan.rounds_in:
                half = []
                for row in rows:
                    reads = [j for j in plan.across.inputs_of(points) if present[j]]
                    loaded = _widened(b, plan, Walk(b, [row + at + j * pitch for j in reads], 0).load(lanes))
                    pixels = dict(zip(reads, loaded, strict=True))
                    half.append(
                        plan.across.input(b.let, [pixels.get(j, border) for j in range(len(present))])
                    )
                    if points == plan.rounds_in[0]:
                        _fetch_line(
                            b, row + at + len(present) * pitch, pitch, plan.across.outputs, vector, vectors
                        )
                for j in (j for j in points if needed[j]):
                    values, step = (
                        plan.down.input(b.let, [row[j] for row in half]),
                        len(columns) * layout.in_plane,
                    )
                    if plan.leaves_l1(layout):
                        _fetch_line(b, columns[j] + plan.block, step, len(rows), vector, vectors)
                    writes = Walk(b, [columns[j] + i * step for i in range(len(rows))], 0)
                    writes.store(
                        [
                            splat(0.0, lanes, plan.factor.word) if values[i] is None else values[i]
                            for i in plan.order
                        ]
                    )
                b.fence()


def transform_filters(
    b: Builder,
    plan: Plan,
    batch: tuple[int, ...],
    panel: Ptr,
    width: int,
    block: tuple[Expr, int],
    target: Ptr,
    coming: Walk,
    pace: int,
) -> None:
    """Transform a batch of positions for a block (start, length), prefetching `pace` weights a channel."""
    (start, run), lanes, (height, across) = block, plan.core.lanes(plan.factor), plan.window.kernel
    tap, step = width * plan.step, plan.taps * width
    if plan.lies_as_direct:
        tap, step = (plan.depth + plan.conv.unread) * width, width
    needed, source = [*product(plan.down.taps_of(batch), range(across))], panel + start * step
    reads = Walk(b, [source + (y * across + x) * tap for y, x in needed], lanes)
    writes = Walk(b, [target + i * plan.filter_plane for i in range(plan.batch_size)], lanes)
    with b.loop(ceil_div(run, plan.step)):
        fetch(b, coming, pace * plan.step)
        for _ in range(width * plan.step // lanes):
            taps = dict(zip(needed, _widened(b, plan, reads.load(lanes)), strict=True))
            half = [plan.down.filter(b.let, [taps.get((y, x)) for y in range(height)]) for x in range(across)]
            writes.store([each for i in batch for each in plan.across.filter(b.let, [h[i] for h in half])])
        reads.skip((step - width) * plan.step // lanes)
    b.fence()


def _divided(plan: Plan, value: Expr, multiple: Fraction) -> Expr:
    if not plan.is_integer:
        return value if multiple == 1 else value * float(1 / multiple)
    inverse = tirx.const(pow(int(multiple) >> twos(multiple), -1, 1 << 32), "uint32")
    signed = tirx.reinterpret(typed_like(value, "int32"), value * inverse)
    return signed >> like(signed, twos(multiple))


class Outputs:
    def __init__(self, b: Builder, stage: ConvStage, plan: Plan, layout: ScratchLayout, strip: Strip) -> None:
        self._b, self._stage, self._plan, self._layout, self._strip = b, stage, plan, layout, strip
        conv = plan.conv
        self._requantiser = (
            Requantiser(b, conv.rounding, strip.constants, conv.residual) if plan.is_integer else None
        )

    def emit(self, products: Ptr, channel: Expr, vectors: int) -> None:
        b, plan, layout, stage, strip = self._b, self._plan, self._layout, self._stage, self._strip
        tiling, lanes = layout.tiling, plan.lanes
        down, across = ([a.kept(t) for t in range(a.tiles)] for a in (tiling.down, tiling.across))
        for y, rows in b.runs(down):
            for x, kept in b.runs(across):
                with b.loop(tiling.copies) as copy, b.loop(vectors) as vector:
                    places = _columns(
                        tiling, products + vector * lanes, plan.width, layout.out_plane, (y, x, copy)
                    )
                    lane = b.let(channel + copy * (stage.out_pitch // tiling.copies) + vector * lanes)
                    top = y * plan.down.outputs - tiling.down.lead
                    left = x * plan.across.outputs - tiling.across.lead
                    at = b.let(top * stage.out_row + left * stage.out_pitch + lane)
                    rounds = [
                        columns for each in plan.rounds_out if (columns := [j for j in each if j in kept])
                    ]
                    for columns in rounds:
                        fetches = (
                            (vector, vectors) if columns is rounds[0] and plan.leaves_l1(layout) else None
                        )
                        offsets = [i * stage.out_row + j * stage.out_pitch for j in columns for i in rows]
                        targets, residuals = (
                            Walk(b, [first + each for each in offsets], 0).visit()
                            for first in (strip.target + at, strip.residual + at)
                        )
                        sums = partial(self._sums, places, rows, columns, fetches)
                        self._finish(sums, strip.bias + lane, targets, residuals)
                        b.fence()

    def _sums(
        self, places: list[Ptr], rows: range, columns: list[int], fetches: tuple[Expr, int] | None, bias: Expr
    ) -> Iterator[Expr]:
        """Yield a tile's sums with their bias, column by column."""
        b, plan, plane = self._b, self._plan, self._layout.out_plane
        down, across, half = plan.down, plan.across, {}
        early, late = (None, bias) if down.products > 1 else (bias, None)
        points = across.points_of(columns)
        reads = Walk(b, [places[j] for j in points], len(places) * plane)
        for i in plan.order:
            if fetches:
                _fetch_line(b, reads.here() + (plan.width - points[0] * plane), plane, len(places), *fetches)
            if i in down.points_of(rows):
                loaded = dict(zip(points, reads.load(), strict=True))
                half[i] = across.output(b.let, [loaded.get(j) for j in range(len(places))], early)
            else:
                reads.skip(1)
        for j in columns:
            times = across.multiples[j]
            column = [half[i][j] if i in half else None for i in range(down.products)]
            values = down.output(b.let, column, late, times)
            yield from (_divided(plan, values[i], times * down.multiples[i]) for i in rows)

    def _finish(
        self,
        sums_with: Callable[[Expr], Iterator[Expr]],
        constants: Ptr,
        targets: Iterator[Ptr],
        residuals: Iterator[Ptr],
    ) -> None:
        b, stage, requantiser, lanes = self._b, self._stage, self._requantiser, self._plan.lanes

        def residual() -> Expr | None:
            return b.load(next(residuals), lanes) if stage.has_residual else None

        if not requantiser:
            for total in sums_with(b.load(constants)):
                b.store(next(targets), stage.finish(b, total, residual()))
            return
        channels = requantiser.channels(constants, 1)
        sums = sums_with(tirx.reinterpret(f"uint32x{lanes}", channels.biases[0]))
        if not (stage.conv.rounding and b.core.is_arm):
            for total in sums:
                b.store(
                    next(targets), stage.finish_sums(b, partial(requantiser, [total], channels), residual())
                )
            return
        while some := [*islice(sums, _GATHERED)]:
            count, added = len(some) + len(some) % 2, None
            if stage.has_residual:
                words = [b.load(b.pointer(next(residuals).address, "int32"), 1) for _ in some]
                joined = tirx.Shuffle((words * 2)[:count], [*range(count)])
                added = b.let(tirx.reinterpret(f"int8x{lanes * count}", joined))
            qvalues = requantiser((some * 2)[:count], channels.repeated(count), added)
            packed = b.let(tirx.reinterpret(f"int32x{count}", qvalues))
            for i in range(len(some)):
                b.store(b.pointer(next(targets).address, "int32"), tirx.Shuffle([packed], [i]))
