"""Winograd convolution along the height, the width or both, for stride 1.

    first pass    transform each tile of the strip, a cache line of channels at a time
    second pass   for each panel of output channels:
                      for each block of input channels: for each position in the tile: multiply
                      transform the panel's products, and write its outputs

Only the transformed inputs pass between threads. A panel's products belong to one thread, which uses their
place again for its next panel. While it multiplies, it prefetches what will come from memory next. With few
channels, a long row of tiles is cut into parts, each of which goes through both passes in L1.

`Winograd` stores transformed filters, which for 4x4 outputs are four times as large. `CompactWinograd` stores
the plain ones, and transforms a batch of positions into L1 just before it multiplies by them: a board
may take longer to read transformed filters than to use them. int8 layers are always compact.

A 3x1 or 1x3 layer has nothing to transform along its other axis. Nothing is copied for padding: a row outside
the image is read from the zeros, and tiles at the sides are compiled without their missing columns.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np

from edgepack.hardware.core import Core, Pair, ceil_div
from edgepack.hardware.cost import Family, Flow
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, Walk
from edgepack.kernels.conv.direct import Direct
from edgepack.kernels.gemm.product import emit_tile
from edgepack.kernels.gemm.tile import NUMBERS, Tile, as_words
from edgepack.kernels.gemm.tile_writer import UNROLL
from edgepack.kernels.stages import Choice, Conv, ConvStage, Disorder, Pass, Strip
from edgepack.kernels.winograd import work
from edgepack.kernels.winograd.cook_toom import PAIRS, CookToom, twos
from edgepack.kernels.winograd.plan import Plan, ScratchLayout, transforms
from edgepack.kernels.winograd.transforms import (
    Outputs,
    fetch,
    input_units,
    transform_filters,
    transform_inputs,
)
from edgepack.util.dtype import FLOAT16, FLOAT32, INT8, DType

_SHARES = 4
"""At least this many threads can share out one strip, each with its own place in the scratch."""
_LEAD_BYTES = 20_000
"""Weights are prefetched a block ahead, or this far."""
_FEW_PRODUCTS, _SMALL_L1 = 6, 32_768
"""With more products along an axis, halves lose too much, and in so small an L1 a 3x3 misses too often."""
_STORED_BYTES = 4_500_000
"""A layer's transformed filters may take this much, so that a program stays near its weights' size."""
_ARM_DISORDER = Disorder(alone=1.5, together=1.15, bursts=0.8)
"""These are fitted to what the simulator counts for the layers of ResNet-18 and ResNet-56."""


def _lookup(index: Expr, table: Sequence[int]) -> Expr:
    """Return `table[index]` as an expression, for a table whose entries seldom change."""
    if isinstance(index, int):
        return table[index]
    starts = [i for i in range(1, len(table)) if table[i] != table[i - 1]]
    return table[0] + sum((index >= i).astype(index.ty) * (table[i] - table[i - 1]) for i in starts)


def _first_or_later(b: Builder, start: Expr) -> Iterator[bool]:
    """Branch on whether a block adds to the products of those before it, and yield that."""
    if isinstance(start, int):
        yield start > 0
        return
    for later, condition in ((False, start == 0), (True, start > 0)):
        with b.when(condition):
            yield later


class Winograd(ConvStage):
    reads_zeros = takes_any_rows = True
    dtypes: tuple[DType, ...] = (FLOAT32, FLOAT16)
    compact = False

    def __init__(self, core: Core, conv: Conv, choice: Choice) -> None:
        super().__init__(core, conv, choice)
        self.outputs, self.disorder = choice.outputs, _ARM_DISORDER if core.is_arm else Disorder()
        self.plan = plan = Plan(core, conv, choice, self.compact)
        self.tile_shapes = plan.gemm.shapes
        self.weight_bytes = self.weight_dtype.nbytes(
            plan.column_words * conv.out_channels // conv.groups * plan.groups
        )
        self._most_shares = max(_SHARES, core.count)
        self._passes = cache(self._passes_for)

    def __repr__(self) -> str:
        return f"{super().__repr__()} for {self._most_shares} threads and {self.core.l1_bytes} bytes"

    @classmethod
    def blocks(cls, core: Core, conv: Conv) -> list[Pair]:
        window, is_aligned = conv.window, conv.in_pitch % core.sum_lanes(conv.dtype) == 0
        if not is_aligned or conv.in_channels < 4 * conv.groups or window.kernel == (1, 1):
            return []
        is_cramped = core.is_arm and core.l1_bytes <= _SMALL_L1 and window.kernel == (3, 3)
        options, most = [], _FEW_PRODUCTS if conv.dtype == FLOAT16 or is_cramped else max(PAIRS)
        for axis, taps in enumerate(window.kernel):
            if window.is_pointwise(axis):
                options.append([1])
            elif taps > 1 and window.stride[axis] == window.dilation[axis] == 1:
                options.append([products - taps + 1 for products in PAIRS if taps < products <= most])
            else:
                return []
        blocks = [(down, across) for down in options[0] for across in options[1]]
        return [each for each in blocks if cls._can_take(conv, *transforms(conv, each, cls.compact))]

    @staticmethod
    def _can_take(conv: Conv, down: CookToom, across: CookToom) -> bool:
        count = down.products * across.products * conv.out_channels * conv.in_channels // conv.groups
        return not (conv.common or conv.unread or conv.widens) and conv.dtype.nbytes(count) <= _STORED_BYTES

    @property
    def name(self) -> str:
        algorithm = "winograd{}x{}".format(*self.outputs) + ("_compact" if self.compact else "")
        return "conv{}x{}_{}_{}".format(*self.window.kernel, algorithm, self.plan.gemm.name)

    @property
    def packing(self) -> tuple[object, ...]:
        vectors = self.plan.gemm.tile.vectors
        return (Direct, vectors) if self.plan.lies_as_direct else (self.compact or self.outputs, vectors)

    def pack(self, weight: np.ndarray) -> np.ndarray:
        plan = self.plan
        whole = replace(plan.gemm, tile=replace(plan.gemm.tile, run=plan.column_words))
        matrices = self._filters(weight).reshape(plan.groups, plan.column_words, -1)
        return as_words(whole.pack(matrices), self.weight_dtype)

    def _filters(self, weight: np.ndarray) -> np.ndarray:
        """Return each group's filters in the order of use, with the output channels last."""
        plan = self.plan
        grouped = weight.reshape(plan.groups, -1, plan.depth, plan.taps).transpose(0, 3, 2, 1)
        by_tap = grouped.reshape(plan.groups, plan.taps, -1)
        if weight.dtype == NUMBERS:
            first = by_tap[:, :1] // plan.taps * plan.positions
            return (first + np.arange(1, plan.positions + 1, dtype=NUMBERS)[:, None]) * (by_tap[:, :1] > 0)
        return self.spread @ by_tap.astype(np.float64)

    @property
    def spread(self) -> np.ndarray:
        plan = self.plan
        return super().spread if self.compact else np.kron(plan.down.filter_matrix, plan.across.filter_matrix)

    def _shares(self, together: bool) -> int:
        plan = self.plan
        pieces = len(plan.parts) if plan.parts[1:] else plan.groups * plan.gemm.panels
        return min(self._most_shares, pieces) if together else 1

    def scratch_bytes(self, rows: int, together: bool) -> int:
        layout, shares = self.plan.layout(rows), self._shares(together)
        return layout.input_bytes * (shares if self.plan.parts[1:] else 1) + shares * layout.share_bytes

    def passes(self, rows: int, together: bool) -> list[Pass]:
        return self._passes(rows, self._shares(together))

    def _passes_for(self, rows: int, shares: int) -> list[Pass]:
        if self.plan.parts[1:]:
            return [self._in_parts(rows, shares)]
        return self._both(self.plan.layout(rows), shares)

    def _both(self, layout: ScratchLayout, shares: int) -> list[Pass]:
        plan = self.plan
        return [
            Pass(
                input_units(plan, layout),
                lambda b, strip, unit: transform_inputs(b, plan, layout, strip, unit),
                work.input_counts(plan, layout),
                flows=work.input_flows(plan, layout),
                hands=work.input_bytes(plan, layout),
            ),
            Pass(
                shares,
                lambda b, strip, unit: self._panels(b, layout, strip, unit, shares),
                work.panel_counts(plan, layout, self.finish_instructions, shares),
                flows=work.panel_flows(plan, layout, shares),
            ),
        ]

    def _in_parts(self, rows: int, shares: int) -> Pass:
        parts = self.plan.parts
        layouts = [self.plan.layout(rows, part) for part in range(len(parts))]
        passes = {layout: self._both(layout, 1) for layout in dict.fromkeys(layouts)}

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            scratch = strip.scratch + unit * (self.scratch_bytes(rows, False) // strip.scratch.itemsize)
            for part, layout in b.runs(layouts):
                with b.when(part % shares == unit):
                    column = (
                        part * (parts[0].lead + parts[0].size) + layout.tiling.across.lead - parts[0].lead
                    )
                    moved = replace(
                        strip,
                        source=strip.source + column * self.in_pitch,
                        zeros=strip.zeros + column * self.in_pitch,
                        target=strip.target + column * self.out_pitch,
                        residual=strip.residual + column * self.out_pitch,
                        scratch=scratch,
                    )
                    for each in passes[layout]:
                        with b.loop(each.units) as index:
                            each.emit(b, moved, index)
                        b.fence()

        counts: Counter[Family] = Counter()
        flows = []
        uneven = ceil_div(len(parts), shares) * shares / len(parts)
        for layout, times in Counter(layouts).items():
            for each in passes[layout]:
                counts.update({family: times * uneven * count for family, count in each.counts.items()})
                flows += [flow._replace(size=times * flow.size) for flow in each.flows]
        scratch = self.scratch_bytes(rows, False)
        flows.append(Flow("own", True, len(parts) * layouts[0].input_bytes, self.weight_bytes, scratch))
        flows.append(
            Flow("repeated", False, (len(parts) - 1) * self.weight_bytes, self.weight_bytes, scratch)
        )
        return Pass(shares, emit, counts, flows=flows)

    def _coming(self, rows: int, strip: Strip) -> list[tuple[Ptr, int]]:
        """Return the ranges of what the strip has yet to read or write, and of the next one's input."""
        window, written = self.window, rows * self.out_row
        following = strip.first_row + rows + window.kernel[0] - 1 - window.padding[0]
        ranges = (
            [(strip.source + following * self.in_row, rows * self.in_row)] if rows < window.out[0] else []
        )
        ranges += ([(strip.residual, written)] if self.has_residual else []) + [(strip.target, written)]
        return ranges if self.core.is_arm and not self.plan.parts[1:] else []

    def _panels(self, b: Builder, layout: ScratchLayout, strip: Strip, share: Expr, shares: int) -> None:
        plan, gemm = self.plan, self.plan.gemm
        total, outputs = plan.groups * gemm.panels, Outputs(b, self, plan, layout, strip)
        products = b.pointer(strip.scratch.address, "uint32" if plan.is_integer else plan.factor.word)
        products += (layout.input_bytes + share * layout.share_bytes) // plan.sum_bytes
        calls = ceil_div(total, shares) * plan.blocks * plan.positions
        images = [
            (Walk(b, [start + share * (size // shares)], 1), ceil_div(size, shares * calls))
            for start, size in self._coming(layout.tiling.down.size, strip)
        ]
        with b.loop((share + 1) * total // shares, share * total // shares) as index:
            group, panel = (index // gemm.panels, index % gemm.panels) if plan.groups > 1 else (0, index)
            inputs = b.pointer(strip.scratch.address, plan.factor.word)
            inputs += group * plan.blocks * plan.positions * layout.in_plane
            for column, vectors in gemm.panel(b, panel):
                channel = b.let(group * (self.out_pitch // self.conv.groups) + column)
                weights = strip.weights + channel * plan.column_words
                _Panel(b, plan, layout, vectors, weights, images).multiply(inputs, products)
                outputs.emit(products, channel, vectors)


class _Panel:
    """This emits one panel's multiplies. Beside them it prefetches weights and `images`, at an even pace."""

    def __init__(
        self,
        b: Builder,
        plan: Plan,
        layout: ScratchLayout,
        vectors: int,
        weights: Ptr,
        images: list[tuple[Walk, int]],
    ) -> None:
        self._b, self._plan, self._layout, self._weights, self._images = b, plan, layout, weights, images
        self._vectors, self._width = vectors, vectors * plan.lanes
        stored = plan.stored * self._width
        self._pace = stored / (layout.tiling.products + work.filter_instructions(plan))
        """This many weights are prefetched for each instruction on a vector of the panel."""
        self._coming = Walk(b, [weights + min(plan.block * stored, _LEAD_BYTES // weights.itemsize)], 1)

    def multiply(self, inputs: Ptr, products: Ptr) -> None:
        b, plan, layout = self._b, self._plan, self._layout
        own = b.pointer((products + layout.product_bytes // plan.sum_bytes).address, plan.factor.word)
        filters, plane = (
            (own, plan.filter_plane) if plan.compact else (self._weights, plan.depth * self._width)
        )
        pace = round(self._pace * work.filter_instructions(plan) / len(plan.batches))
        for start, run in b.tiles(plan.depth, plan.block):
            block = inputs + start // plan.block * plan.positions * layout.in_plane
            with b.loop(len(plan.batches)) as batch:
                for number, rows in enumerate(plan.batches * plan.compact):
                    with b.when(batch == number):
                        transform_filters(
                            b, plan, rows, self._weights, self._width, (start, run), own, self._coming, pace
                        )
                for adds in _first_or_later(b, start):
                    with b.loop(plan.batch_size) as index:
                        position = b.let(batch * plan.batch_size + index)
                        a, c = block + position * layout.in_plane, products + position * layout.out_plane
                        self._position(position, run, adds, a, filters + index * plane, c)
        b.fence()

    def _position(self, position: Expr, run: int, adds: bool, a: Ptr, w: Ptr, c: Ptr) -> None:
        b, plan, tiling = self._b, self._plan, self._layout.tiling
        for walk, count in self._images:
            fetch(b, walk, count)
        i, j = position // plan.across.products, position % plan.across.products
        each = _lookup(j, [len(users) * tiling.copies for users in tiling.across.users])
        first = b.let(each * _lookup(i, [tiling.down.users[row].start for row in plan.order]))
        height = b.let(each * _lookup(i, [len(tiling.down.users[row]) for row in plan.order]))
        for count in tiling.heights:
            with b.when(height == count):
                tile = replace(plan.tile(count), vectors=self._vectors, run=run, residual=adds)
                for row, rows in b.tiles(count, tile.rows):
                    self._tile(
                        replace(tile, rows=rows),
                        a + (first + row) * tile.lda,
                        w,
                        c + (first + row) * tile.ldc,
                    )

    def _tile(self, tile: Tile, a: Ptr, w: Ptr, c: Ptr) -> None:
        b, plan, pace = self._b, self._plan, self._pace * tile.rows
        sums = [b.pointer(c.address, "int32") if plan.is_integer else c] * (1 + tile.residual)
        if b.core.is_arm:
            fetched = math.ceil(pace * UNROLL * plan.step * self._weights.itemsize)
            emit_tile(b, replace(tile, fetch=fetched), a, w, *sums, self._coming.here())
            self._coming.skip(round(pace * tile.run))
        else:
            emit_tile(b, tile, a, w, *sums)
            fetch(b, self._coming, round(pace * tile.run) * plan.compact)


class CompactWinograd(Winograd):
    dtypes = (FLOAT32, FLOAT16, INT8)
    compact = True

    @staticmethod
    def _can_take(conv: Conv, down: CookToom, across: CookToom) -> bool:
        """Prove that integers stay exact: transformed values fit 16 bits, and multiplied sums 32."""
        if conv.dtype != INT8:
            return True
        largest = 128 * max(first * second for first, second in zip(down.gains, across.gains, strict=True))
        free = max(twos(first * second) for first, second in product(down.multiples, across.multiples))
        return largest < 1 << 15 and conv.sum_bits + free <= 32

    def _filters(self, weight: np.ndarray) -> np.ndarray:
        plan = self.plan
        padded = np.pad(weight, ((0, 0), (0, -weight.shape[1] % plan.step), (0, 0), (0, 0)))
        grouped = padded.reshape(plan.groups, len(weight) // plan.groups, -1, plan.step, plan.taps)
        return grouped.transpose((0, 4, 2, 3, 1) if plan.lies_as_direct else (0, 2, 4, 3, 1))
