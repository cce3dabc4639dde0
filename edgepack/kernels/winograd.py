"""Winograd convolution along the height, the width or both, for stride 1.

    input -> down -> across -> one product for each position in the tile -> across -> down -> output

A 3x1 or 1x3 layer leaves out the transforms of its other axis. The transform down the image runs over whole
rows, so the columns that neighbouring tiles share are transformed once. Nothing is copied for padding: a row
outside the image is read from the zeros, and tiles at the sides are compiled without their missing columns.
"""

from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from edgepack.hardware.core import Core, Pair, ceil_div, round_up
from edgepack.kernels import cook_toom
from edgepack.kernels.builder import Builder, Expr, Ptr, Walk, splat, within
from edgepack.kernels.gemm import Gemm
from edgepack.kernels.strips import Choice, Conv, ConvStage, Pass, Strip
from edgepack.kernels.tile import Tile


def _skewed(floats: int) -> int:
    """A distance between streams that puts each in its own set of the L1 cache, which may have two ways."""
    return round_up(floats, 32) + 16


@dataclass(frozen=True)
class _Layout:
    """The scratch, in floats: the transformed inputs, then the products.

    Between their two transforms, input rows wait where the products will be, and output rows where the
    transformed inputs were.
    """

    tile_rows: int
    in_plane: int
    """From the transformed inputs of one position in the tile to those of the next."""
    out_plane: int
    products: int
    size: int
    waiting: int
    """Rows from one row of tiles' waiting place to the next one's: 0 where they take turns."""


class Winograd(ConvStage):
    reads_zeros = True

    def __init__(self, core: Core, conv: Conv, choice: Choice) -> None:
        super().__init__(core, conv, choice)
        self.outputs = outputs = choice.outputs
        self.down, self.across = (outputs[axis] + conv.window.kernel[axis] - 1 for axis in (0, 1))
        self.tile_columns = ceil_div(conv.window.out[1], outputs[1])
        depth, vectors = conv.in_channels // conv.groups, conv.out_channels // conv.groups // self.lanes
        tile = Tile(1, 1, depth, (), conv.in_pitch, conv.out_channels, skip=conv.unread, dtype=conv.dtype)
        pixels = ceil_div(choice.rows, outputs[0]) * self.tile_columns
        self.gemm = Gemm.tiled(core, tile, vectors, pixels, choice.tile)
        self.tile_shapes = self.gemm.shapes
        self.filters = 1 if conv.shared else conv.groups
        self.weight_bytes = self.down * self.across * self.filters * self.gemm.weight_bytes

    @staticmethod
    def blocks(core: Core, conv: Conv) -> list[Pair]:
        window = conv.window
        if (
            conv.in_pitch % core.lanes(conv.dtype)
            or conv.in_channels < 4 * conv.groups
            or window.kernel == (1, 1)
        ):
            return []
        options = []
        for axis, taps in enumerate(window.kernel):
            if window.is_pointwise(axis):
                options.append([1])
            elif taps > 1 and window.stride[axis] == window.dilation[axis] == 1:
                options.append([products - taps + 1 for products in cook_toom.PAIRS if products > taps])
            else:
                return []
        return [(down, across) for down in options[0] for across in options[1]]

    @property
    def name(self) -> str:
        return "conv{}x{}_winograd{}x{}_{}".format(*self.window.kernel, *self.outputs, self.gemm.name)

    @property
    def packing(self) -> tuple[object, ...]:
        return (Winograd, self.outputs, self.gemm.tile.vectors)

    def pack(self, weight: np.ndarray) -> np.ndarray:
        height, width = self.window.kernel
        g = np.kron(cook_toom.filter_matrix(self.down, height), cook_toom.filter_matrix(self.across, width))
        grouped = weight.reshape(self.filters, -1, weight.shape[1], height * width).transpose(3, 0, 2, 1)
        transformed = g @ grouped.reshape(height * width, -1).astype(np.float64)
        return self.gemm.pack(transformed.reshape(-1, *grouped.shape[2:]))

    def _layout(self, rows: int, together: bool) -> _Layout:
        tile_rows = ceil_div(rows, self.outputs[0])
        tiles, positions = tile_rows * self.tile_columns, self.down * self.across
        in_plane, out_plane = _skewed(tiles * self.in_pitch), _skewed(tiles * self.out_pitch)
        waiting = self._waiting_rows * (tile_rows if together else 1)
        products = max(positions * in_plane, waiting * _skewed(self.out_row))
        size = products + max(positions * out_plane, waiting * _skewed(self.in_row))
        return _Layout(tile_rows, in_plane, out_plane, products, size, self._waiting_rows * together)

    @property
    def _waiting_rows(self) -> int:
        """For one row of tiles. With a transform down alone, one takes the outputs below the image."""
        return self.down + 1 if min(self.down, self.across) > 1 else int(self.down > 1)

    def scratch_bytes(self, rows: int, together: bool) -> int:
        return self.in_bytes(self._layout(rows, together).size)

    def passes(self, rows: int, together: bool) -> list[Pass]:
        layout = self._layout(rows, together)
        return [self._inputs(layout), self._products(layout), self._outputs(layout, rows)]

    def _transform_cost(self, pitch: int, count: int, products: int, moves: int, operations: int) -> float:
        return count * (pitch // self.lanes) * (moves + operations + 3) if products > 1 else 0

    def _inputs(self, layout: _Layout) -> Pass:
        window, lanes, pitch = self.window, self.lanes, self.in_pitch
        height, width = window.size
        tile_row = self.tile_columns * pitch
        last_top = (ceil_div(window.out[0], self.outputs[0]) - 1) * self.outputs[0] - window.padding[0]
        columns = [
            tuple(0 <= x * self.outputs[1] + j - window.padding[1] < width for j in range(self.across))
            for x in range(self.tile_columns)
        ]

        def transform(b: Builder, count: int, sources: list[Ptr | None], target: Ptr, step: int) -> None:
            reads = Walk(b, [source for source in sources if source], lanes)
            writes = Walk(b, [target + i * step for i in range(len(sources))], lanes)
            for _ in b.repeat(count // lanes):
                loaded = iter(reads.load())
                values = cook_toom.transform_input(b.let, [source and next(loaded) for source in sources])
                writes.store([splat(0.0, lanes) if value is None else value for value in values])
            b.fence()

        def across(b: Builder, source: Ptr, target: Ptr) -> None:
            for x, present in b.runs(columns):
                left = source + (x * self.outputs[1] - window.padding[1]) * pitch
                sources = [left + j * pitch if inside else None for j, inside in enumerate(present)]
                transform(b, pitch, sources, target + x * pitch, layout.in_plane)

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            top = b.let(strip.first_row + unit * self.outputs[0] - window.padding[0])
            target = strip.scratch + unit * tile_row
            if self.down == 1:
                across(b, strip.source + top * self.in_row, target)
                return
            rows: list[Ptr | None] = []
            first = strip.source + top * self.in_row
            for i in range(self.down):
                row = first + i * self.in_row
                always_inside = i >= window.padding[0] and last_top + i < height
                rows.append(row if always_inside else b.either(within(top + i, height), row, strip.zeros))
            if self.across == 1:
                transform(b, self.in_row, rows, target, layout.in_plane)
                return
            step = _skewed(self.in_row)
            halfway = strip.scratch + layout.products + unit * layout.waiting * step
            transform(b, self.in_row, rows, halfway, step)
            with b.loop(self.down) as i:
                across(b, halfway + i * step, target + i * self.across * layout.in_plane)

        cost = sum(
            self._transform_cost(pitch, count, products, 2 * products, cook_toom.INPUT_OPERATIONS[products])
            for count, products in ((width, self.down), (self.down * self.tile_columns, self.across))
        )
        return Pass(layout.tile_rows, emit, {"transform": layout.tile_rows * (cost + 40)})

    def _products(self, layout: _Layout) -> Pass:
        conv, gemm, tiles = self.conv, self.gemm, layout.tile_rows * self.tile_columns
        positions = self.down * self.across

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            position, panel = (unit // gemm.panels, unit % gemm.panels) if gemm.panels > 1 else (unit, 0)
            for column, vectors in gemm.panel(b, panel):
                with b.loop(conv.groups) as group:
                    matrix = position * self.filters + (0 if conv.shared else group)
                    channel = group * (conv.out_channels // conv.groups) + column
                    a = strip.scratch + (position * layout.in_plane + group * gemm.depth)
                    w = strip.weights + (matrix * gemm.weight_words + column * gemm.stored_depth)
                    c = strip.scratch + (layout.products + position * layout.out_plane + channel)
                    gemm.emit(b, tiles, vectors, a, w, c)

        count = positions * conv.groups
        overhead = count * (gemm.overhead(tiles) + 10 * gemm.panels)
        return Pass(
            positions * gemm.panels,
            emit,
            {"tile": overhead, "multiply_add": count * gemm.arithmetic(tiles)},
            gemm.rereads(tiles, self.in_bytes(positions * layout.in_plane), count),
        )

    def _outputs(self, layout: _Layout, rows: int) -> Pass:
        lanes, pitch, width = self.lanes, self.out_pitch, self.window.out[1]
        down, across = self.outputs

        def transform(
            b: Builder,
            axis: int,
            pixels: int,
            source: Ptr,
            step: int,
            targets: list[Ptr],
            residuals: list[Ptr],
            bias: Ptr | None,
        ) -> None:
            """With a bias it is the last transform, and finishes the layer."""
            reads = Walk(b, [source + i * step for i in range((self.down, self.across)[axis])], lanes)
            writes, adds = Walk(b, targets, lanes), Walk(b, residuals if self.conv.residual else [], lanes)
            with b.loop(pixels):
                biases = Walk(b, [bias] if bias else [], lanes)
                for _ in b.repeat(pitch // lanes):
                    values = cook_toom.transform_output(
                        b.let, reads.load(), self.outputs[axis], *biases.load()
                    )
                    values = values[: len(targets)]
                    writes.store(
                        [self.finish(b, *each) for each in zip_longest(values, adds.load())]
                        if bias
                        else values
                    )
            b.fence()

        def along_row(b: Builder, source: Ptr, target: Ptr, residual: Ptr | None, bias: Ptr | None) -> None:
            for x, count in b.tiles(width, across):
                firsts = [ptr and ptr + x * pitch for ptr in (target, residual)]
                targets, residuals = (
                    [ptr + j * pitch for j in range(count)] if ptr else [] for ptr in firsts
                )
                transform(b, 1, 1, source + x // across * pitch, layout.out_plane, targets, residuals, bias)

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            source, step = (
                strip.scratch + layout.products + unit * self.tile_columns * pitch,
                layout.out_plane,
            )
            target, residual = (ptr + unit * down * self.out_row for ptr in (strip.target, strip.residual))
            if self.down == 1:
                along_row(b, source, target, residual, strip.bias)
                return
            halfway_row = _skewed(self.out_row)
            halfway = strip.scratch + unit * layout.waiting * halfway_row
            if self.across > 1:
                with b.loop(self.down) as i:
                    along_row(b, source + i * self.across * step, halfway + i * halfway_row, None, None)
                source, step = halfway, halfway_row
            targets, residuals = (
                [ptr + i * self.out_row for i in range(min(down, rows))] for ptr in (target, residual)
            )
            # The last row of tiles may reach below the image.
            spare = halfway + (self._waiting_rows - 1) * halfway_row
            for i in range(rows - (layout.tile_rows - 1) * down, len(targets)):
                targets[i] = b.either(unit < layout.tile_rows - 1, targets[i], spare)
                residuals[i] = b.either(unit < layout.tile_rows - 1, residuals[i], residual)
            transform(b, 0, width, source, step, targets, residuals, strip.bias)

        cost = down * self.out_row // lanes * (self.finish_instructions + 0.5) + sum(
            self._transform_cost(
                pitch, count, products, products + kept, cook_toom.OUTPUT_OPERATIONS[products]
            )
            for count, products, kept in (
                (width, self.down, down),
                (self.down * self.tile_columns, self.across, across),
            )
        )
        return Pass(layout.tile_rows, emit, {"transform": layout.tile_rows * (cost + 40)})
