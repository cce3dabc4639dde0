"""Kernels that only move data: between PyTorch's layout and ours, and from channel to channel."""

from dataclasses import dataclass

from tvm import tirx

from edgepack.hardware.core import Core, ceil_div
from edgepack.hardware.cost import Work
from edgepack.kernels.base import Kernel, Launch
from edgepack.kernels.builder import Builder, Expr, Ptr, splat

Origin = tuple[int, int] | None
"""An input's number and one of its channels, or None for zero."""


def transposed(b: Builder, vectors: list[Expr]) -> list[Expr]:
    """A square of vectors, by as many rounds of zipping its halves as its side has bits."""
    side = len(vectors)
    half = side // 2
    zips = [[start + i // 2 + i % 2 * side for i in range(side)] for start in (0, half)]
    for _ in range(side.bit_length() - 1):
        vectors = [b.let(tirx.Shuffle([vectors[i], vectors[i + half]], z)) for i in range(half) for z in zips]
    return vectors


def _moving(core: Core, launch: Launch, vectors: float, instructions: float) -> Work:
    size = vectors * core.vector_bytes
    return Work.streaming("copy", instructions, launch.tasks[0], size, size)


@dataclass(frozen=True)
class Transpose(Kernel):
    """Planes `[batch, channels, pixels]` to an image `[batch, pixels, pitch]`, or back.

    The pitch is the padded channel count; or, for a photograph on its way into a stem, the count itself.
    """

    core: Core
    batch: int
    channels: int
    pixels: int
    pitch: int
    to_image: bool

    @property
    def name(self) -> str:
        return "nchw_to_nhwc" if self.to_image else "nhwc_to_nchw"

    @property
    def _block(self) -> int:
        """Pixels in a task: a cache line of each plane."""
        return min(16, self.pixels)

    @property
    def launch(self) -> Launch:
        return Launch((self.batch * ceil_div(self.pixels, self._block),))

    @property
    def work(self) -> Work:
        vectors = self.batch * self.pixels * self.pitch / self.core.channel_block
        return _moving(self.core, self.launch, vectors, (1 + self.core.channel_block.bit_length()) * vectors)

    def emit(self, b: Builder) -> None:
        planes, image = (b.argument(0), b.argument(1))[:: 1 if self.to_image else -1]
        lanes, blocks = self.core.channel_block, ceil_div(self.pixels, self._block)
        with b.loop(b.end, b.begin) as task:
            item, block = (task // blocks, task % blocks) if self.batch > 1 else (0, task)
            for first, count in b.tile_at(block, self.pixels, self._block):
                for channel, channels in b.tiles(self.channels, lanes):
                    for offset, pixels in b.tiles(count, lanes, may_unroll=True):
                        plane = planes + ((item * self.channels + channel) * self.pixels + first + offset)
                        pixel = image + ((item * self.pixels + first + offset) * self.pitch + channel)
                        self._square(b, plane, pixel, channels, pixels)

    def _square(self, b: Builder, plane: Ptr, pixel: Ptr, channels: int, pixels: int) -> None:
        lanes = self.core.channel_block
        zero = splat(0.0, lanes)
        if not self.to_image:
            rows = [b.load(pixel + i * self.pitch) if i < pixels else zero for i in range(lanes)]
            for i, row in enumerate(transposed(b, rows)[:channels]):
                b.store(plane + i * self.pixels, tirx.Shuffle([row], list(range(pixels))))
            return
        rows = [b.load(plane + i * self.pixels) if i < channels else zero for i in range(lanes)]
        if self.pitch % lanes:
            order = [channel * lanes + i for i in range(pixels) for channel in range(channels)]
            b.store(pixel, tirx.Shuffle(rows[:channels], order))
            return
        for i, row in enumerate(transposed(b, rows)[:pixels]):
            b.store(pixel + i * self.pitch, row)


@dataclass(frozen=True)
class GatherChannels(Kernel):
    """Each output channel is a channel of some input, or zero: any mix of concatenation, split and shuffle.

    An output vector is a shuffle of as few unaligned loads as cover its channels. Consecutive vectors that
    repeat one pattern further along share a loop.
    """

    core: Core
    pixels: int
    pitches: tuple[int, ...]
    origins: tuple[Origin, ...]
    """For each output channel, padding included."""

    name = "gather_channels"

    @property
    def launch(self) -> Launch:
        return Launch((self.pixels,))

    @property
    def work(self) -> Work:
        loads = sum(len(starts) for starts, _ in self._vectors())
        vectors = self.pixels * len(self.origins) / self.core.channel_block
        return _moving(self.core, self.launch, vectors, 3 * self.pixels * (loads + 1))

    def _vectors(self) -> list[tuple[list[tuple[int, int]], tuple[int | None, ...]]]:
        """For each output vector, where its loads start, and each lane's place among the loaded lanes."""
        lanes, result = self.core.channel_block, []
        for first in range(0, len(self.origins), lanes):
            wanted = self.origins[first : first + lanes]
            starts: list[tuple[int, int]] = []
            places = {}
            for source, channel in sorted(origin for origin in wanted if origin):
                if not starts or starts[-1][0] != source or channel >= starts[-1][1] + lanes:
                    starts.append((source, channel))
                places[source, channel] = (len(starts) - 1) * lanes + channel - starts[-1][1]
            result.append((starts, tuple(places[origin] if origin else None for origin in wanted)))
        return result

    def emit(self, b: Builder) -> None:
        lanes, vectors = self.core.channel_block, self._vectors()
        *sources, target = (b.argument(i) for i in range(len(self.pitches) + 1))
        # A load's start is `step * index + base`; a run of vectors agrees on both.
        kinds = []
        for index, (starts, places) in enumerate(vectors):
            step = max(1, sum(place is not None and place < lanes for place in places))
            kinds.append((places, step, tuple((source, start - step * index) for source, start in starts)))
        with b.loop(b.end, b.begin) as pixel:
            for index, (places, step, bases) in b.runs(kinds):
                loaded = [
                    b.load(sources[i] + (pixel * self.pitches[i] + step * index + at)) for i, at in bases
                ]
                order = [len(loaded) * lanes if place is None else place for place in places]
                value = tirx.Shuffle([*loaded, splat(0.0, lanes)], order)
                b.store(target + (pixel * len(self.origins) + index * lanes), value)
