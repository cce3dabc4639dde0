"""A matrix where some layer left it, and the product of some rows with it."""

from dataclasses import dataclass
from functools import cached_property

from edgepack.hardware.core import Core, ceil_div
from edgepack.hardware.cost import Family
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, splat
from edgepack.kernels.gemm.product import Gemm
from edgepack.kernels.gemm.tile import Tile
from edgepack.kernels.ops.layout import transposed
from edgepack.kernels.ops.quantised import conversion_instructions, dequantise
from edgepack.kernels.ops.rows import prefetch_row, spans
from edgepack.nn.integer import QuantParams
from edgepack.util.dtype import FLOAT32, INT8, DType

_ROWS_AHEAD = 4
_CROWDED_FLOATS = 512
"""Rows that are a multiple of this far apart fall into too few sets of L1."""


def pitch_of(core: Core, columns: int) -> int:
    """Return the floats from one row to the next in the scratch."""
    pitch = core.padded(columns)
    return pitch if pitch % _CROWDED_FLOATS else pitch + 16


@dataclass(frozen=True)
class Matrix:
    rows: int
    columns: int
    down: int
    across: int
    """These are the elements from one row, and from one column, to the next. One of them is 1."""
    scale: float = 1.0
    """The values are multiplied by this as they are read."""
    qparams: QuantParams | None = None

    @property
    def dtype(self) -> DType:
        return INT8 if self.qparams else FLOAT32

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.rows * self.columns)

    def load(self, b: Builder, place: Ptr, lanes: int) -> Expr:
        x = b.load(place, lanes)
        if self.qparams:
            return b.let(dequantise(x, self.qparams._replace(scale=self.qparams.scale * self.scale)))
        return x if self.scale == 1 else b.let(x * self.scale)

    def copy(self, b: Builder, source: Ptr, target: Ptr, pitch: int, columns: int) -> None:
        """Copy this many columns as float32 rows, which end with whatever fills their last vector."""
        lanes = b.core.channel_block
        if self.across == 1:
            with b.loop(self.rows) as row:
                prefetch_row(b, source + (row + _ROWS_AHEAD) * self.down, columns)
                for at, size in spans(b, columns):
                    b.store(target + (row * pitch + at), self.load(b, source + (row * self.down + at), size))
            return
        for column, width in b.tiles(columns, lanes):
            starts = [source + (column + i) * self.across for i in range(width)]
            for start in starts:
                prefetch_row(b, start + _ROWS_AHEAD * self.across, self.rows)
            for row, height in b.tiles(self.rows, lanes):
                square = [self.load(b, start + row, lanes) for start in starts]
                for i, x in enumerate(transposed(b, square + [splat(0.0, lanes)] * (lanes - width))[:height]):
                    b.store(target + ((row + i) * pitch + column), x)

    def copying_instructions(self, core: Core) -> float:
        lanes = core.channel_block
        each = 3 + conversion_instructions(core) * bool(self.qparams)
        return (each + (self.across != 1) * (lanes.bit_length() - 1)) * self.rows * self.columns / lanes


@dataclass(frozen=True)
class Product:
    """This multiplies `rows` rows in the scratch by a matrix, of which it packs one panel at a time."""

    core: Core
    rows: int
    right: Matrix

    @cached_property
    def gemm(self) -> Gemm:
        core, right = self.core, self.right
        tile = Tile(1, 1, right.rows, (), pitch_of(core, right.rows), pitch_of(core, right.columns))
        return Gemm.tiled(core, tile, ceil_div(right.columns, core.channel_block), self.rows, None)

    @property
    def result_floats(self) -> int:
        return self.rows * self.gemm.tile.ldc

    @property
    def counts(self) -> dict[Family, float]:
        return {
            "multiply_add": self.gemm.arithmetic(self.rows),
            "tile": self.gemm.overhead(self.rows),
            "copy": self.right.copying_instructions(self.core),
        }

    @property
    def panel_floats(self) -> int:
        return self.gemm.depth * self.gemm.tile.vectors * self.gemm.lanes

    def emit(self, b: Builder, left: Ptr, source: Ptr, panel: Ptr, result: Ptr) -> None:
        right, gemm = self.right, self.gemm
        for column, width in b.tiles(right.columns, gemm.tile.vectors * gemm.lanes):
            vectors = ceil_div(width, gemm.lanes)
            right.copy(b, source + column * right.across, panel, vectors * gemm.lanes, width)
            b.fence()
            gemm.emit(b, self.rows, vectors, left, panel, result + column)
            b.fence()
