"""The kernel that moves data between PyTorch's layout and ours."""

from dataclasses import dataclass

from tvm import tirx

from edgepack.hardware.core import Core, ceil_div
from edgepack.hardware.cost import Work
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, splat
from edgepack.kernels.codegen.kernel import Kernel, Launch
from edgepack.kernels.ops.quantised import conversion_instructions, dequantise, quantise
from edgepack.nn.integer import QuantParams
from edgepack.util.dtype import FLOAT32, INT8, DType

_AHEAD = 96
"""A photograph is prefetched this many floats ahead: it outgrows most caches, and no layer just wrote it."""


def transposed(b: Builder, vectors: list[Expr]) -> list[Expr]:
    """Transpose a square of vectors, by as many rounds of zipping its halves as its side has bits."""
    side = len(vectors)
    half = side // 2
    zips = [[start + i // 2 + i % 2 * side for i in range(side)] for start in (0, half)]
    for _ in range(side.bit_length() - 1):
        vectors = [b.let(tirx.Shuffle([vectors[i], vectors[i + half]], z)) for i in range(half) for z in zips]
    return vectors


@dataclass(frozen=True)
class Transpose(Kernel):
    """This turns planes `[batch, channels, pixels]` into an image `[batch, pixels, pitch]`, or back.

    The pitch is the padded channel count; or, for a photograph on its way into a stem, the count itself.
    """

    core: Core
    batch: int
    channels: int
    pixels: int
    pitch: int
    to_image: bool
    dtype: DType = FLOAT32
    """This is the image's type."""
    qparams: QuantParams | None = None
    """If these are given, the image is quantised by them, and the planes are float32."""

    @property
    def name(self) -> str:
        conversion = ("_dequantise", "_quantise")[self.to_image] if self.qparams else ""
        return ("nchw_to_nhwc" if self.to_image else "nhwc_to_nchw") + conversion

    @property
    def _block(self) -> int:
        """Return the pixels in a task: a cache line of each plane, and of an int8 photograph."""
        return min(16 if self.dtype == FLOAT32 else 64, self.pixels)

    @property
    def _interleaves(self) -> bool:
        return self.to_image and self.pitch % self.core.block(self.dtype) > 0

    @property
    def _lanes(self) -> int:
        return 16 if self._interleaves and self.dtype == INT8 else self.core.block(self.dtype)

    @property
    def launch(self) -> Launch:
        return Launch((self.batch * ceil_div(self.pixels, self._block),))

    @property
    def work(self) -> Work:
        count = self.batch * self.pixels * self.pitch
        instructions = (1 + self._lanes.bit_length()) * count / self._lanes
        if self.qparams:
            instructions += conversion_instructions(self.core) * count / self.core.channel_block
        sizes = (FLOAT32 if self.qparams else self.dtype).nbytes(count), self.dtype.nbytes(count)
        return Work.streaming(
            "copy", instructions, self.launch.tasks[0], *sizes[:: 1 if self.to_image else -1]
        )

    def emit(self, b: Builder) -> None:
        planes = b.argument(int(not self.to_image), (FLOAT32 if self.qparams else self.dtype).word)
        image = b.argument(int(self.to_image), self.dtype.word)
        lanes, blocks = self._lanes, ceil_div(self.pixels, self._block)
        with b.loop(b.end, b.begin) as task:
            item, block = (task // blocks, task % blocks) if self.batch > 1 else (0, task)
            for first, count in b.tile_at(block, self.pixels, self._block):
                for channel, channels in b.tiles(self.channels, lanes):
                    for offset, pixels in b.tiles(count, lanes, may_unroll=self.dtype == FLOAT32):
                        plane = planes + ((item * self.channels + channel) * self.pixels + first + offset)
                        pixel = image + ((item * self.pixels + first + offset) * self.pitch + channel)
                        self._square(b, plane, pixel, channels, pixels)

    def _square(self, b: Builder, plane: Ptr, pixel: Ptr, channels: int, pixels: int) -> None:
        lanes, qparams = self._lanes, self.qparams
        zero = splat(0, lanes, self.dtype.word)
        if not self.to_image:
            rows = [b.load(pixel + i * self.pitch, lanes) if i < pixels else zero for i in range(lanes)]
            for i, row in enumerate(transposed(b, rows)[:channels]):
                b.store_first(plane + i * self.pixels, dequantise(row, qparams) if qparams else row, pixels)
            return
        for i in range(channels) if qparams and self._interleaves and self.core.is_arm else ():
            b.prefetch(plane + (i * self.pixels + _AHEAD), 1)
        rows = [b.load(plane + i * self.pixels, lanes) for i in range(channels)]
        rows = [b.let(quantise(b, row, qparams)) for row in rows] if qparams else rows
        if self._interleaves:
            order = [channel * lanes + i for i in range(pixels) for channel in range(channels)]
            b.store(pixel, tirx.Shuffle(rows, order))
            return
        for i, row in enumerate(transposed(b, rows + [zero] * (lanes - channels))[:pixels]):
            b.store(pixel + i * self.pitch, row)
