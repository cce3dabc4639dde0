"""Concatenation, splitting, shuffling and nearest upsampling as one stage, which only moves channels.

In front of a 1x1 convolution it fills a strip in the cache, so the joined map never exists in memory.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tvm import tirx

from edgepack.graph.window import Window
from edgepack.hardware.core import Core, Pair, ceil_div
from edgepack.hardware.timing import LINE_BYTES
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, splat
from edgepack.kernels.stages import Pass, Stage, Strip
from edgepack.util.dtype import FLOAT32, INT8, DType

Origin = tuple[int, int] | None
"""An origin is a source's number and one of its channels, or None for zero."""
_UNIT_BYTES = 4096
_AHEAD_BYTES = 1024


class Source(NamedTuple):
    pitch: int
    zoom: Pair = (1, 1)
    """Each of its pixels stands for this many rows and columns of the output."""

    def pixel(self, b: Builder, start: Ptr, at: Expr, width: int) -> Ptr:
        """Return the source's pixel for the pixel `at` of an output of this width, and fetch later ones."""
        down, across = self.zoom
        zoomed = at // (down * width) * (width // across) + at % width // across
        place = start + (at if down == across == 1 else b.let(zoomed)) * self.pitch
        for line in range(0, self.pitch, LINE_BYTES // start.itemsize) if b.core.is_arm else ():
            b.prefetch(place + (line + _AHEAD_BYTES // start.itemsize), level=1)
        return place


@dataclass
class Gather(Stage):
    """Each output channel is a channel of some source, or zero. Its rows are the pixels of all images.

    An output vector is a shuffle of as few unaligned loads as cover its channels. Consecutive vectors that
    repeat one pattern further along share a loop.
    """

    core: Core
    pixels: int
    width: int
    sources: tuple[Source, ...]
    origins: tuple[Origin, ...]
    """Each output channel has an origin, padding included."""
    dtype: DType = FLOAT32
    zero: int = 0
    """This quantised value stands for zero."""

    def __post_init__(self) -> None:
        self.window, self.in_dtype, self.out_dtype = Window((self.pixels, 1)), self.dtype, self.dtype
        self.in_pitch = sum(ceil_div(pitch, down * across) for pitch, (down, across) in self.sources)
        self.out_pitch, self.more_inputs = len(self.origins), len(self.sources) - 1

    @property
    def name(self) -> str:
        return "gather_channels"

    @property
    def lanes(self) -> int:
        """Return the channels in a vector. In int8 the last vector may be half full."""
        return 16 if self.dtype == INT8 else self.core.block(self.dtype)

    @cached_property
    def _vectors(self) -> list[tuple[tuple[int | None, ...], int, tuple[Pair, ...]]]:
        """Return for each output vector each lane's place among the loaded ones, and where the loads start.

        A load's start is `step * index + base`, so that a run of vectors can agree on both.
        """
        lanes, result = self.lanes, []
        for index, first in enumerate(range(0, len(self.origins), lanes)):
            wanted, starts, found = self.origins[first : first + lanes], list[Pair](), {}
            for source, channel in sorted(origin for origin in wanted if origin):
                if not starts or starts[-1][0] != source or channel >= starts[-1][1] + lanes:
                    starts.append((source, channel))
                found[source, channel] = (len(starts) - 1) * lanes + channel - starts[-1][1]
            places = tuple(found[origin] if origin else None for origin in wanted)
            step = max(1, sum(place is not None and place < lanes for place in places))
            result.append((places, step, tuple((source, start - step * index) for source, start in starts)))
        return result

    def _pixel(self, b: Builder, strip: Strip, pixel: Expr) -> None:
        at, starts, lanes = b.let(strip.first_row + pixel), (strip.source, *strip.more), self.lanes
        rows = [
            each.pixel(b, start, at, self.width) for each, start in zip(self.sources, starts, strict=True)
        ]
        for index, (places, step, bases) in b.runs(self._vectors):
            loaded = [b.load(rows[i] + (step * index + base), lanes) for i, base in bases]
            order = [len(loaded) * lanes if place is None else place for place in places]
            value = tirx.Shuffle([*loaded, splat(self.zero, lanes, self.dtype.word)], order)
            b.store(strip.target + (pixel * self.out_pitch + index * lanes), value)

    def passes(self, rows: int, together: bool) -> list[Pass]:
        size = ceil_div(_UNIT_BYTES, self.out_bytes(self.out_pitch))

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            for first, count in b.tile_at(unit, rows, size):
                with b.loop(count) as pixel:
                    self._pixel(b, strip, first + pixel)

        loads = sum(len(bases) for *_, bases in self._vectors)
        return [Pass(ceil_div(rows, size), emit, {"copy": 3 * rows * (loads + 1)})]
