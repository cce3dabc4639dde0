"""The kernel that crops and resizes a model's input, on its way to the layout and type that a stem reads.

A task makes one row. It blends a few rows of the input in whole vectors, and lays their pixels side by side.
A pixel's channels are then one vector, so each pixel of the result is a blend of as many loads.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from edgepack.hardware.core import Core, Pair, round_up
from edgepack.hardware.cost import Work
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, splat
from edgepack.kernels.codegen.kernel import Kernel, Launch
from edgepack.kernels.ops.quantised import conversion_instructions, quantise
from edgepack.nn.integer import QuantParams
from edgepack.util.dtype import FLOAT32, INT8, DType

_LANES, _PIXEL, _UNROLLED = 16, 4, 4


def _blend(b: Builder, places: Sequence[Ptr], weights: Expr, lanes: int) -> Expr:
    """Sum the vectors at these places, each times its lane of the weights."""
    terms = (b.load(at, lanes) * splat(tirx.Shuffle([weights], [i]), lanes) for i, at in enumerate(places))
    return b.let(sum(terms, next(terms)))


@dataclass(frozen=True)
class Shrink(Kernel):
    """Its arguments are the picture, two tables, and the result `[batch, height, width, channels]`.

    The tables have an entry for each row of the result, then for each column. The first says where in the
    window it starts, in rows or in a row's values, and the second has the weights of its `taps`.
    """

    core: Core
    batch: int
    channels: int
    source: Pair
    is_planar: bool
    window: tuple[int, int, int, int]
    """This top, left, height and width are read."""
    size: Pair
    taps: int
    qparams: QuantParams | None = None

    @property
    def name(self) -> str:
        return "crop_resize" + ("_quantise" if self.qparams else "")

    @property
    def dtype(self) -> DType:
        return INT8 if self.qparams else FLOAT32

    @property
    def pitch(self) -> int:
        return self.channels

    def _line(self, pixels: int) -> int:
        """Return the floats of scratch for a row of so many pixels, with room for whole vectors."""
        return round_up(pixels, _LANES) * self.channels + _LANES

    @property
    def launch(self) -> Launch:
        floats = self._line(self.window[3]) + self._line(self.size[1])
        return Launch((self.batch * self.size[0],), scratch_bytes=FLOAT32.nbytes(floats))

    @property
    def work(self) -> Work:
        rows, vector = self.launch.tasks[0], self.core.channel_block
        read, made = self.window[3] * self.channels, self.size[1] * self.channels
        converting = 2 + (conversion_instructions(self.core) if self.qparams else 0)
        instructions = rows * (
            ((2 + 2 * self.taps) * read + converting * made) / vector + (4 + 2 * self.taps) * self.size[1]
        )
        sizes = FLOAT32.nbytes(self.batch * self.window[2] * read), self.dtype.nbytes(rows * made)
        return Work.streaming("copy", instructions, rows, *sizes)

    def emit(self, b: Builder) -> None:
        picture, starts, weights = b.argument(0), b.argument(1, "int32"), b.argument(2)
        target, wide = b.argument(3, self.dtype.word), b.scratch()
        narrow, (height, width) = wide + self._line(self.window[3]), self.size
        item_values, index_type = self.channels * self.source[0] * self.source[1], b.begin.ty.dtype
        with b.loop(b.end, b.begin) as task:
            item, y = (task // height, task % height) if self.batch > 1 else (0, task)
            row = b.let(b.load(starts + y, 1).astype(index_type) + self.window[0])
            self._down(b, picture + item * item_values, row, b.load(weights + y * self.taps, self.taps), wide)
            for first, count in b.tiles(width, _UNROLLED):
                pixels = []
                for x in range(count):
                    left = wide + b.load(starts + first + (height + x), 1).astype(index_type)
                    own = b.load(weights + first * self.taps + (height + x) * self.taps, self.taps)
                    places = [left + tap * self.channels for tap in range(self.taps)]
                    pixels.append(_blend(b, places, own, _PIXEL))
                for x, pixel in enumerate(pixels):  # Each overwrites the spare lanes of the one before.
                    b.store(narrow + first * self.channels + x * self.channels, pixel)
            for first, count in b.tiles(width * self.channels, _LANES):
                values = b.load(narrow + first, _LANES)
                values = quantise(b, values, self.qparams) if self.qparams else values
                b.store_first(target + task * (width * self.channels) + first, values, count)

    def _down(self, b: Builder, picture: Ptr, row: Expr, weights: Expr, line: Ptr) -> None:
        """Blend the window's part of a row with those of the next, into a line of pixels."""
        planes, pitch = (self.channels, 1) if self.is_planar else (1, self.channels)
        stride, (_, left, _, width) = self.source[1] * pitch, self.window
        order = [plane * _LANES + lane for lane in range(_LANES) for plane in range(planes)]
        upper = picture + b.let(row * stride) + left * pitch
        with b.loop(round_up(width * pitch, _LANES) // _LANES) as tile:
            blends = []
            for plane in range(planes):
                at = upper + tile * _LANES + plane * self.source[0] * stride
                if self.core.is_arm:  # The picture outgrows most caches, and no layer just wrote it.
                    b.prefetch(at + self.taps * stride, 1)
                blends.append(_blend(b, [at + tap * stride for tap in range(self.taps)], weights, _LANES))
            b.store(line + tile * (_LANES * planes), tirx.Shuffle(blends, order) if planes > 1 else blends[0])
