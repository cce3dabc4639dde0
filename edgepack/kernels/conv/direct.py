"""Direct convolution of any geometry, and so also 1x1 and dense layers.

There is no im2col: a tile reads its pixels where they lie, from a copy of the strip if there is padding.
Loop order: group, panel of output channels, block of the reduction, row, tile of pixels.
"""

import math
from dataclasses import replace

import numpy as np

from edgepack.hardware.core import Core, Pair, ceil_div
from edgepack.hardware.pipeline import core_table
from edgepack.kernels.codegen.builder import Builder, Expr
from edgepack.kernels.gemm.product import Gemm
from edgepack.kernels.gemm.tile import UNSIGNED_QUADS, WIDENING, Tile, int16_terms, scheme_of
from edgepack.kernels.stages import Choice, Conv, ConvStage, Pass, Strip
from edgepack.util.dtype import FLOAT16, FLOAT32, INT8

_ACTIVATION_CHUNK = 1024
_WIDENING_CYCLES = 3
_CROWDED_BYTES = 2048
_CROWDED_CYCLES = 6
"""A load of a crowded input waits this long, on average over the places that its pages may have in L1."""


def is_crowded(core: Core, conv: Conv) -> bool:
    """Return whether the pixels of a register tile fall into too few sets of L1."""
    window, memory = conv.window, core_table(core.name).memory
    distance = conv.dtype.word_bytes * window.stride[1] * conv.in_pitch
    return core.is_arm and memory.l1.ways <= 2 < math.prod(window.out) and distance % _CROWDED_BYTES == 0


def _reduction(core: Core, conv: Conv, row_pitch: int) -> tuple[int, tuple[Pair, ...]]:
    """Return `Window.reduction`. To join a row of taps, int8 may read padding, which meets zero weights."""
    channels, pitch, merge = conv.in_channels // conv.groups, conv.in_pitch, not conv.unread
    if conv.dtype == INT8:
        scheme = scheme_of(core, INT8)
        if (
            conv.groups == 1
            and pitch <= scheme.steps(channels) * scheme.products
            and conv.window.kernel[1] > 1
        ):
            channels = pitch
        # The quantiser limits the weights of each 16 channels, so overflow groups begin at those.
        merge = scheme != WIDENING or channels % 16 == 0 or channels < 8
    return conv.window.reduction(row_pitch, pitch, channels, merge)


def _matrices(conv: Conv, weight: np.ndarray, depth: int) -> np.ndarray:
    """Return the weights as `[groups, depth, outputs]`, tap by tap."""
    if conv.dtype == INT8:
        padding = depth // math.prod(conv.window.kernel) - weight.shape[1]
        weight = np.pad(weight, ((0, 0), (0, padding), (0, 0), (0, 0)))
    grouped = weight.reshape(1 if conv.shared else conv.groups * conv.planes, -1, *weight.shape[1:])
    return grouped.transpose(0, 3, 4, 2, 1).reshape(len(grouped), -1, grouped.shape[1])


def with_int16_terms(core: Core, conv: Conv, weight: np.ndarray) -> Conv:
    """Return the convolution with the `int16_terms` that these weights allow, if the core gains by it."""
    if scheme_of(core, conv.dtype) != WIDENING or conv.depthwise:
        return conv
    run, taps = _reduction(core, conv, 0)
    runs = math.prod(count for count, _ in taps)
    matrices = _matrices(conv, weight, runs * run)
    return replace(conv, int16_terms=min(int16_terms(each.reshape(runs, run, -1)) for each in matrices))


class Direct(ConvStage):
    dtypes = (FLOAT32, FLOAT16, INT8)

    def __init__(self, core: Core, conv: Conv, choice: Choice) -> None:
        super().__init__(core, conv, choice)
        window = conv.window
        self.staged = self.reads_zeros = any(window.padding)
        self.flat = window.is_pointwise(0) and window.is_pointwise(1)
        self.row_pitch = self.staged_row() if self.staged else self.in_row
        run, taps = _reduction(core, conv, self.row_pitch)
        bounds = conv.activation.bounds if conv.activation else None
        tile = Tile(
            rows=1,
            vectors=1,
            run=run,
            taps=taps,
            lda=window.stride[1] * conv.in_pitch,
            ldc=self.out_pitch,
            bias=True,
            skip=conv.unread,
            residual=conv.residual and not conv.adds_last,
            bounds=bounds or (None, None),
            dtype=conv.dtype,
            narrow=conv.int16_terms,
            rounding=conv.rounding,
            widens=conv.widens,
            unsigned=self.staged and scheme_of(core, conv.dtype) == UNSIGNED_QUADS,
        )
        vectors = self.out_pitch // conv.groups // core.sum_lanes(conv.dtype)
        # Threads that have too few strips to share out share out the panels.
        shares_panels = conv.groups * conv.planes == 1 and ceil_div(window.out[0], choice.rows) < core.count
        threads = core.count if shares_panels else 1
        self.gemm = Gemm.tiled(core, tile, vectors, self._lines(choice.rows)[1], choice.tile, threads)
        self.tile_shapes = self.gemm.shapes
        self.weight_bytes = self.gemm.weight_bytes * (1 if conv.shared else conv.groups * conv.planes)

    @staticmethod
    def blocks(core: Core, conv: Conv) -> list[Pair]:
        return [] if conv.depthwise else [(1, 1)]

    @property
    def name(self) -> str:
        return "conv{}x{}_direct_{}".format(*self.window.kernel, self.gemm.name)

    @property
    def packing(self) -> tuple[object, ...]:
        tile = self.gemm.tile
        return (Direct, tile.vectors, *([tile.run, tile.runs] if tile.is_integer else []))

    def pack(self, weight: np.ndarray) -> np.ndarray:
        return self.gemm.pack(_matrices(self.conv, weight, self.gemm.depth))

    def scratch_bytes(self, rows: int, together: bool) -> int:
        return self.in_bytes(self.window.extent(0, rows) * self.row_pitch) * self.staged

    def _lines(self, rows: int) -> tuple[int, int]:
        """Return how many evenly spaced lines of pixels a strip has, and their length."""
        width = self.window.out[1]
        return (1, rows * width) if self.flat else (rows, width)

    def passes(self, rows: int, together: bool) -> list[Pass]:
        passes = [self.staging(rows, -128 * self.gemm.tile.unsigned)] if self.staged else []
        passes.append(self._product(rows))
        if self.conv.activation and not self.conv.activation.bounds:
            passes.append(self._activation(rows))
        return passes

    def _product(self, rows: int) -> Pass:
        conv, gemm, step = self.conv, self.gemm, self.window.stride[0] * self.row_pitch
        lines, pixels = self._lines(rows)

        parts = conv.groups * conv.planes

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            part, panel = (unit // gemm.panels, unit % gemm.panels) if parts > 1 else (0, unit)
            source = strip.scratch if self.staged else strip.source + strip.first_row * step
            source += 0 if strip.plane else part * (conv.in_channels // conv.groups)
            weights = strip.weights + (0 if conv.shared else part * gemm.weight_words)
            for column, vectors in gemm.panel(b, panel):
                channel = part * (conv.out_channels // parts) + column
                extra = [strip.bias + channel] + ([strip.residual + channel] if gemm.tile.residual else [])
                extra += [strip.constants] if gemm.tile.reads_constants else []
                w = weights + column * gemm.stored_depth
                c = strip.plane(part) + column if strip.plane else strip.target + channel
                gemm.emit(b, pixels, vectors, source, w, c, *extra, lines=(lines, step, self.out_row))

        count = parts * lines
        overhead = count * (gemm.overhead(pixels) + 6 * gemm.panels)
        if is_crowded(self.core, conv) and gemm.tile.rows > 2:
            overhead += _CROWDED_CYCLES * count * pixels * gemm.panels * gemm.depth / self.lanes
        overhead += conv.widens * parts * gemm.depth * gemm.vectors * _WIDENING_CYCLES
        return Pass(
            parts * gemm.panels,
            emit,
            {"tile": overhead, "multiply_add": count * gemm.arithmetic(pixels)},
            gemm.rereads(
                lines * pixels,
                self.in_bytes(self.window.extent(0, rows) * self.row_pitch) * conv.planes,
                parts,
            ),
        )

    def _activation(self, rows: int) -> Pass:
        """Return the pass for an activation that is no clamp, which follows while the strip is in cache."""
        activation, lanes, adds = self.conv.activation, self.gemm.lanes, self.conv.adds_last
        assert activation
        vectors = rows * self.out_row // lanes
        chunks = ceil_div(vectors, _ACTIVATION_CHUNK)

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            target = strip.plane(unit // chunks) if strip.plane else strip.target
            for start, count in b.tile_at(unit % chunks if strip.plane else unit, vectors, _ACTIVATION_CHUNK):
                # A formula is one long chain, so several vectors go through it side by side.
                for first, size in b.tiles(count, self.core.registers // 8):
                    at = (start + first) * lanes
                    residual = b.load(strip.residual + at, size * lanes) if adds else None
                    b.store(target + at, self.finish(b, b.load(target + at, size * lanes), residual))

        return Pass(
            self.planes * chunks, emit, {"pointwise": self.planes * vectors * (activation.instructions + 4)}
        )
