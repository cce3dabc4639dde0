"""How a `Bottleneck` is cut into strips, chunks and bands, and where they lie in the scratch."""

from dataclasses import replace
from functools import cache

from tvm import tirx

from edgepack.hardware.core import Core, ceil_div, round_up
from edgepack.kernels.bottleneck.sliced import Expansion, Projection
from edgepack.kernels.codegen.builder import Expr
from edgepack.kernels.conv.direct import Direct
from edgepack.kernels.depthwise.conv import Depthwise
from edgepack.kernels.stages import Choice, Conv, Pass, Stage
from edgepack.kernels.strips import StripKernel
from edgepack.util.dtype import INT8


class _OnRing(Depthwise):
    """This is a band of a depthwise layer, whose input holds only the last `held` rows."""

    fetches_inputs = False

    def __init__(self, core: Core, conv: Conv, band: int, held: int, out_pitch: int) -> None:
        narrow = replace(conv, in_channels=band, in_pitch=band, out_channels=band, groups=band)
        super().__init__(core, narrow, Choice((1, 1), 1, None))
        self.held, self.out_pitch = held, out_pitch

    def row_start(self, row: Expr) -> Expr:
        return (row if self.held >= self.window.size[0] else tirx.truncmod(row, self.held)) * self.in_row


_on_ring = cache(_OnRing)


class BottleneckLayout(StripKernel):
    @property
    def ways(self) -> tuple[bool, ...]:  # type: ignore[override]
        return (self.together,)

    @property
    def expansion(self) -> Expansion:
        assert isinstance(self.stages[0], Expansion)
        return self.stages[0]

    @property
    def depthwise(self) -> Depthwise:
        assert isinstance(self.stages[1], Depthwise)
        return self.stages[1]

    @property
    def projection(self) -> Projection | None:
        return self.stages[-1] if isinstance(self.stages[-1], Projection) else None

    @property
    def tail(self) -> Stage | None:
        """Return any stage that follows the depthwise layer pixel by pixel, in place of a projection."""
        return self.stages[2] if self.stages[2:] and not self.projection else None

    @property
    def is_mixed(self) -> bool:
        """Return whether an int8 expansion gives float32 to the depthwise layer."""
        return self.expansion.in_dtype != self.depthwise.in_dtype

    @property
    def holds_padding(self) -> bool:
        """Return whether a ring has its own row of padding: the kernel's holds the first zero point."""
        return self.expansion.in_dtype == INT8

    @property
    def height(self) -> int:
        return self.depthwise.window.out[0]

    @property
    def chunk(self) -> int:
        return self.projection.size if self.projection else self.depthwise.out_pitch

    @property
    def chunks(self) -> int:
        return ceil_div(self.depthwise.out_pitch, self.chunk)

    @property
    def bands(self) -> int:
        """Return the number of bands in a chunk."""
        return ceil_div(self.chunk, self.expansion.size)

    @property
    def piece(self) -> int:
        """Return the number of strips in a task, where threads do not go together."""
        return ceil_div(self.strips, self.core.count)

    @property
    def carries(self) -> bool:
        """Return whether a band's ring waits for the next strip. If not, a thread's bands share one ring."""
        return self.rows < self.height and (self.together or self.piece > 1)

    @property
    def _held(self) -> int:
        return self.expansion.rows if self.expansion.rows > 1 else self.depthwise.window.extent(0, 1)

    @property
    def ring_bytes(self) -> int:
        """Return the size of a ring. Any row of padding comes after the others."""
        rows = self._held + self.holds_padding
        return round_up(self.depthwise.in_bytes(rows * self._ring_row + 16), 64)

    @property
    def _ring_row(self) -> int:
        return self.depthwise.window.size[1] * self.expansion.size

    @property
    def staged_bytes(self) -> int:
        return round_up(self.expansion.scratch_bytes(self.depthwise.window.extent(0, self.rows), True), 64)

    @property
    def middles(self) -> list[int]:
        """Return the bytes of the maps between the layers. The first is only in the rings."""
        return [
            0,
            self.depthwise.out_bytes(
                self.rows * self.depthwise.window.out[1] * self.chunk * bool(self.stages[2:])
            ),
        ]

    def _scratch_layout(self, together: bool) -> tuple[int, int]:
        rings = len(self.expansion.parts) if self.carries else self.bands if together else 1
        return self.staged_bytes + rings * self.ring_bytes, sum(self.middles)

    def on_ring(self, band: Direct) -> Depthwise:
        return _on_ring(self.core, self.depthwise.conv, band.out_pitch, self._held, self.chunk)

    @property
    def staging(self) -> list[Pass]:
        return self.expansion.passes(self.depthwise.window.extent(0, self.rows), True)
