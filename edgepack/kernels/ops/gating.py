"""A float32 image times a gate for each channel, plus any other image: squeeze-and-excite, and pyramids.

In front of a 1x1 convolution it fills a strip in the cache, so the gated map never exists in memory.
"""

from dataclasses import dataclass

from edgepack.graph.window import Window
from edgepack.hardware.core import Core, ceil_div
from edgepack.kernels.codegen.builder import Builder, Expr
from edgepack.kernels.ops.gather import Source
from edgepack.kernels.stages import Pass, Stage, Strip

_UNIT = 2048
"""A unit of the pass has this many values."""


@dataclass
class Gating(Stage):
    """Its rows are the pixels of one image, and its `bias` is the gate."""

    core: Core
    pixels: int
    width: int
    in_pitch: int
    added: Source | None = None

    def __post_init__(self) -> None:
        self.window, self.out_pitch = Window((self.pixels, 1)), self.in_pitch
        self.more_inputs = int(self.added is not None)

    @property
    def name(self) -> str:
        return "mul_by_channel" + "_add" * self.more_inputs

    def passes(self, rows: int, together: bool) -> list[Pass]:
        pitch, size = self.in_pitch, ceil_div(_UNIT, self.in_pitch)

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            for first, count in b.tile_at(unit, rows, size):
                with b.loop(count) as pixel:
                    at, target = (
                        b.let(strip.first_row + first + pixel),
                        strip.target + (first + pixel) * pitch,
                    )
                    source = Source(pitch).pixel(b, strip.source, at, self.width)
                    added = self.added.pixel(b, strip.more[0], at, self.width) if self.added else None
                    for channel, lanes in b.tiles(pitch, 4 * self.lanes):
                        x = b.load(source + channel, lanes) * b.load(strip.bias + channel, lanes)
                        b.store(target + channel, x + b.load(added + channel, lanes) if added else x)

        instructions = (4 + self.more_inputs) * rows * pitch / self.lanes
        return [Pass(ceil_div(rows, size), emit, {"pointwise": instructions})]
