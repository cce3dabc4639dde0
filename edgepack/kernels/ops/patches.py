"""The windows of a photograph, each copied into one run of bytes, so that a stem becomes a 1x1 layer.

A row of a 3x3 window on three channels has 9 bytes, which an int8 tile would read as 16. The 27 side by side
are read as 32, with one start and one end.
"""

import math
from dataclasses import dataclass

from edgepack.graph.window import Window
from edgepack.hardware.core import Core, ceil_div, round_up
from edgepack.kernels.codegen.builder import Builder, Expr
from edgepack.kernels.stages import Pass, Stage, Strip
from edgepack.util.dtype import INT8

_LANES = 16


@dataclass
class Patches(Stage):
    """Its `bias` is the layer's constants, which hold the zero point. The windows have no dilation."""

    core: Core
    window: Window
    in_pitch: int
    copies: tuple[int, ...] = ()
    """These bytes of a patch are repeated after it, for the part of their weights beyond 127."""

    def __post_init__(self) -> None:
        self.in_dtype, self.out_dtype, self.reads_zeros = INT8, INT8, True
        self.out_pitch = round_up(math.prod(self.window.kernel) * self.in_pitch + len(self.copies), 8)

    @property
    def name(self) -> str:
        return "patches{}x{}".format(*self.window.kernel)

    def scratch_bytes(self, rows: int, together: bool) -> int:
        return self.window.extent(0, rows) * self.staged_row()

    def passes(self, rows: int, together: bool) -> list[Pass]:
        (height, width), (down, across), columns = self.window.kernel, self.window.stride, self.window.out[1]
        run, row = width * self.in_pitch, self.staged_row()

        def emit(b: Builder, strip: Strip, y: Expr) -> None:
            # Whole vectors spill into what is written next, so only a row's last pixels are copied exactly.
            exact = min(columns, ceil_div(_LANES, self.out_pitch))
            for x, size in b.runs([round_up(run, _LANES)] * (columns - exact) + [run] * exact):
                source = strip.scratch + (y * down * row + x * across * self.in_pitch)
                target = strip.target + (y * self.out_row + x * self.out_pitch)
                for tap in range(height):
                    b.copy(source + tap * row, target + tap * run, size)
                for at, place in enumerate(self.copies, height * run):
                    b.store(target + at, b.load(source + (place // run * row + place % run), 1))

        copies = rows * columns * (2 + 2 * len(self.copies) + 2.5 * height * ceil_div(run, _LANES))
        return [self.staging(rows), Pass(rows, emit, {"copy": copies})]
