"""How a Winograd convolution is cut up to suit the caches, and where its pieces lie in the scratch."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from edgepack.hardware.core import Core, Pair, ceil_div, round_up
from edgepack.hardware.timing import LINE_BYTES
from edgepack.kernels.gemm.product import Gemm
from edgepack.kernels.gemm.tile import Tile, scheme_of
from edgepack.kernels.stages import Choice, Conv
from edgepack.kernels.winograd.cook_toom import CookToom, cook_toom
from edgepack.kernels.winograd.tiling import Axis, Tiling
from edgepack.util.dtype import FLOAT16, INT8, INT16

_NARROW, _WIDE = 2, 4
"""A panel is this many vectors wide."""
_IN_L1 = 0.75
"""A scratch can keep this share of L1."""
_FEWEST_TILES = 7
"""A part has at least this many tiles: with fewer, getting the filters costs more than L1 saves."""


def transforms(conv: Conv, outputs: Pair, compact: bool) -> list[CookToom]:
    """Return the transforms down the columns and along the rows."""
    divided = not compact or conv.dtype == FLOAT16
    return [cook_toom(outputs[i], conv.window.kernel[i], divided, conv.dtype == INT8) for i in (0, 1)]


def _spaced(count: int, itemsize: int) -> int:
    """Return a distance between streams, in whole lines, at which they do not crowd a few sets of L1."""
    lines = ceil_div(count * itemsize, LINE_BYTES)
    return (lines + (lines % 16 == 0)) * LINE_BYTES // itemsize


@dataclass(frozen=True)
class ScratchLayout:
    """The scratch of some tiles holds their transformed inputs, then each thread's products and filters."""

    tiling: Tiling
    present: tuple[tuple[bool, ...], ...]
    """This says, for each column of tiles, which of its input columns are inside the image."""
    in_plane: int
    """This many elements part two positions' transformed inputs, each `[tile, channel of a block]`."""
    out_plane: int
    """This many elements part two positions' products, each `[tile, channel of a panel]`."""
    input_bytes: int
    product_bytes: int
    share_bytes: int


class Plan:
    def __init__(self, core: Core, conv: Conv, choice: Choice, compact: bool) -> None:
        self.core, self.conv, self.window, self.compact = core, conv, conv.window, compact
        self.down, self.across = transforms(conv, choice.outputs, compact)
        self.positions, self.taps = self.down.products * self.across.products, math.prod(conv.window.kernel)
        self.groups = 1 if conv.shared else conv.groups
        """This counts the groups that have filters of their own."""
        self.depth = conv.in_channels // conv.groups
        self.is_integer = conv.dtype == INT8
        self.factor = INT16 if self.is_integer else conv.dtype
        """Transformed inputs and filters have this type."""
        self.lanes = core.sum_lanes(self.factor)
        self.sum_bytes = core.vector_bytes // self.lanes
        self.step = scheme_of(core, self.factor).products
        """A vector of filters holds this many input channels."""
        self.line, lanes = LINE_BYTES // self.factor.word_bytes, core.lanes(self.factor)
        self.in_lanes = min(lanes, core.block(conv.dtype)) if self.depth % lanes else lanes
        self.padded_depth = round_up(self.depth, self.in_lanes)
        self.block = min(self.padded_depth, self.line) if compact else self.padded_depth
        """This many input channels are multiplied at once."""
        self.blocks = ceil_div(self.depth, self.block)
        self.stored = self.taps if compact else self.positions
        self.column_words = self.stored * round_up(self.depth + conv.unread, self.step)
        """The packed weights of one output channel take this many words."""

        self.parts = self._parts(choice.rows)
        """A row of tiles is cut into these parts."""
        self.starts = [0, *accumulate(part.size for part in self.parts)]
        self.gemm = self._gemm(choice)
        self.width = self.gemm.tile.ldc
        self.filter_plane = _spaced(self.block * self.width, self.factor.word_bytes)

    def _tiling(self, rows: int, across: Axis) -> Tiling:
        return Tiling(Axis.over(self.down, rows), across, self.conv.groups // self.groups)

    @cached_property
    def _tiles_in_l1(self) -> int:
        """Return how many tiles fit L1, with the products of a narrow panel."""
        each = self.factor.nbytes(self.groups * self.padded_depth) + _NARROW * self.core.vector_bytes
        return int((_IN_L1 * self.core.l1_bytes - self._resident_bytes) / (self.positions * each))

    @property
    def _resident_bytes(self) -> int:
        """Return the size of the transformed filters if they are few enough to stay in L1, or else 0."""
        size = self.factor.nbytes(self.column_words * self.conv.out_channels)
        return size if not self.compact and 2 * size <= self.core.l1_bytes else 0

    def _parts(self, rows: int) -> list[Axis]:
        whole = Axis.over(self.across, self.window.out[1])
        most = self._tiles_in_l1 // (self.conv.groups // self.groups)
        fewest = _FEWEST_TILES // (2 if self._resident_bytes else 1)
        is_cut = self.core.is_arm and rows <= self.down.outputs and fewest <= most < 0.8 * whole.tiles
        return whole.cut(most) if is_cut else [whole]

    def _gemm(self, choice: Choice) -> Gemm:
        """Choose the tiles. A narrow panel keeps more in L1 and shares out better, but rereads inputs."""
        core, tiling = self.core, self._tiling(choice.rows, self.parts[0])
        vectors = self.conv.out_channels // self.conv.groups // self.lanes
        if core.is_arm:
            is_few = choice.rows == self.window.out[0] and vectors <= 2 * _WIDE
            is_narrow = is_few or tiling.tiles <= self._tiles_in_l1
        else:
            is_narrow = self.compact
        widest, run = min(vectors, _NARROW if is_narrow else _WIDE), min(self.block, self.depth)
        tile = Tile(1, 1, run, (), self.block, widest * self.lanes, dtype=self.factor)
        gemm = Gemm.tiled(core, replace(tile, streamed=not self.compact), widest, max(tiling.heights), None)
        shapes = sorted(gemm.shapes, key=lambda shape: shape[1] < widest)
        gemm = Gemm.tiled(core, gemm.tile, vectors, max(tiling.heights), choice.tile or shapes[0])
        return Gemm(core, replace(gemm.tile, ldc=gemm.tile.vectors * self.lanes), vectors, shapes)

    def tile(self, height: int) -> Tile:
        """Return the register tile that divides this many rows evenly."""
        return replace(self.gemm.tile, rows=ceil_div(height, ceil_div(height, self.gemm.tile.rows)))

    @cached_property
    def batches(self) -> list[tuple[int, ...]]:
        """Return the rows of positions whose filters are at hand together.

        The two rows of a pair of points share work, but take twice the room, which a two-way L1 lacks.
        """
        rows = range(self.down.products)
        if not self.compact or min(len(rows), self.across.products) == 1:
            return [tuple(rows)]
        if self.core.is_arm and not self.core.in_order:
            return [(i,) for i in rows]
        return self.down.batches

    @cached_property
    def order(self) -> list[int]:
        """Return the rows of positions, as they lie in the scratch."""
        return [row for batch in self.batches for row in batch]

    @property
    def batch_size(self) -> int:
        return self.positions // len(self.batches)

    @cached_property
    def readings(self) -> float:
        """Return how often the batches read each weight."""
        return sum(len(self.down.taps_of(batch)) for batch in self.batches) / self.down.taps

    def _has_room(self, columns: int) -> bool:
        """Return whether the registers hold this many columns of a tile, with few spills."""
        return (
            min(self.down.products, self.across.products) == 1
            or columns * self.down.products <= 1.15 * self.core.registers
        )

    @cached_property
    def rounds_in(self) -> list[tuple[int, ...]]:
        """Return the columns of positions that an input tile's transform makes at once."""
        return (
            [tuple(range(self.across.products))]
            if self._has_room(self.across.products)
            else self.across.batches
        )

    @cached_property
    def rounds_out(self) -> list[range]:
        """Return the output columns that are made at once. The even and the odd ones share no work."""
        columns = range(self.across.outputs)
        return [columns] if self._has_room(len(columns) + 1) else [columns[::2], columns[1::2]]

    @property
    def lies_as_direct(self) -> bool:
        """Return whether a panel's taps are outermost, so that one copy of a basis serves `Direct` too."""
        return self.compact and self.conv.common and not self.is_integer

    def layout(self, rows: int, part: int = 0) -> ScratchLayout:
        tiling, size = self._tiling(rows, self.parts[part]), self.factor.word_bytes
        left, taps = self.starts[part] - tiling.across.lead - self.window.padding[1], self.across.products
        lefts = range(left, left + tiling.across.tiles * self.across.outputs, self.across.outputs)
        present = tuple(tuple(0 <= x + j < self.window.size[1] for j in range(taps)) for x in lefts)
        in_plane = _spaced(tiling.tiles * self.block, size)
        out_plane = _spaced(tiling.tiles * self.width, self.sum_bytes)
        inputs = self.groups * self.blocks * self.positions * in_plane * size
        products = self.positions * out_plane * self.sum_bytes
        filters = self.compact * self.batch_size * self.filter_plane * size
        return ScratchLayout(tiling, present, in_plane, out_plane, inputs, products, products + filters)

    def leaves_l1(self, layout: ScratchLayout) -> bool:
        return layout.input_bytes + layout.share_bytes > self.core.l1_bytes
