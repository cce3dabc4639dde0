"""The mean of each channel over a float32 image, which reads the image once and in order."""

from dataclasses import dataclass

from edgepack.hardware.core import Core, ceil_div
from edgepack.hardware.cost import Work
from edgepack.hardware.timing import LINE_BYTES
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr
from edgepack.kernels.codegen.kernel import Kernel, Launch
from edgepack.util.dtype import FLOAT32

_LINE = LINE_BYTES // FLOAT32.word_bytes
_GROUP = 8
"""This many pixels are added up in registers, and then to the sums in memory."""
_PIECES = ((1 << 20, 64), (1 << 17, 16), (1 << 13, 4), (0, 1))
"""An image of at least so many values is cut into so many pieces."""
_LONGEST = 1024
"""Pieces are halved down to this many pixels, or to as many as there are pieces: a long sum rounds badly."""


@dataclass(frozen=True)
class FloatMean(Kernel):
    """The first stage sums pieces of each image into the scratch, and the second adds those up."""

    core: Core
    batch: int
    pixels: int
    pitch: int

    name = "mean"

    @property
    def _piece(self) -> int:
        """Return the pixels of a task."""
        pieces = next(n for least, n in _PIECES if self.pixels * self.pitch >= least)
        while self.pixels > pieces * max(_LONGEST, pieces):
            pieces *= 2
        return ceil_div(self.pixels, pieces)

    @property
    def _pieces(self) -> int:
        return ceil_div(self.pixels, self._piece)

    @property
    def launch(self) -> Launch:
        tasks = self.batch * self._pieces
        return Launch((tasks, self.batch), 1, True, FLOAT32.nbytes(tasks * self.pitch))

    @property
    def work(self) -> Work:
        count = self.batch * self.pixels * self.pitch
        size = FLOAT32.nbytes(count)
        instructions = 2.5 * count / self.core.channel_block
        return Work.streaming("pointwise", instructions, self.launch.tasks[0], size, size / self.pixels)

    def emit(self, b: Builder) -> None:
        source, target, sums = b.argument(0), b.argument(1), b.scratch()
        with b.when(b.stage == 0), b.loop(b.end, b.begin) as task:
            image, piece = task // self._pieces, task % self._pieces
            for first, count in b.tile_at(piece, self.pixels, self._piece):
                self._sum(
                    b, source + (image * self.pixels + first) * self.pitch, count, sums + task * self.pitch
                )
        with b.when(b.stage == 1), b.loop(b.end, b.begin) as image:
            own = target + image * self.pitch
            self._sum(b, sums + image * self._pieces * self.pitch, self._pieces, own)
            for channel, lanes in b.tiles(self.pitch, _LINE):
                b.store(own + channel, b.load(own + channel, lanes) * (1 / self.pixels))

    def _sum(self, b: Builder, source: Ptr, pixels: int, sums: Ptr) -> None:
        b.copy(None, sums, self.pitch, 0.0)
        for first, count in b.tiles(pixels, _GROUP):
            group = source + first * self.pitch
            for channel, lanes in b.tiles(self.pitch, _LINE):
                # The next group is fetched in order, while this one is read by columns.
                for at in range(0, count * lanes, _LINE) if self.core.is_arm else ():
                    b.prefetch(group + (max(_GROUP * self.pitch, 16 * _LINE) + channel * count + at), level=1)
                parts: list[Expr] = [b.load(group + (i * self.pitch + channel), lanes) for i in range(count)]
                b.store(sums + channel, b.load(sums + channel, lanes) + sum(parts[1:], parts[0]))
