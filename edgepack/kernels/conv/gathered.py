"""A 1x1 convolution that first copies its strip's pixels side by side, each a cache line further on.

Pixels that lie a multiple of half a page apart share their sets in L1, and a register tile reads more of them
at once than a set holds. The copy also drops the pixels that a stride skips, so tiles run on across rows.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from edgepack.graph.window import Window
from edgepack.hardware.core import Core, Pair
from edgepack.hardware.timing import LINE_BYTES
from edgepack.kernels.codegen.builder import Builder, Expr
from edgepack.kernels.conv.direct import Direct, is_crowded
from edgepack.kernels.stages import Choice, Conv, ConvStage, Pass, Strip


class Gathered(ConvStage):
    dtypes = Direct.dtypes

    def __init__(self, core: Core, conv: Conv, choice: Choice) -> None:
        super().__init__(core, conv, choice)
        pitch = conv.in_pitch + LINE_BYTES // conv.dtype.word_bytes
        self._direct = Direct(core, replace(conv, window=Window(conv.window.out), in_pitch=pitch), choice)
        self.tile_shapes, self.weight_bytes = self._direct.tile_shapes, self._direct.weight_bytes

    @staticmethod
    def blocks(core: Core, conv: Conv) -> list[Pair]:
        is_plain = conv.window.kernel == (1, 1) and not any(conv.window.padding) and conv.groups == 1
        skips = core.is_arm and conv.window.stride != (1, 1)
        return [(1, 1)] if is_plain and (skips or is_crowded(core, conv)) else []

    @property
    def name(self) -> str:
        return self._direct.name.replace("direct", "gathered")

    @property
    def packing(self) -> tuple[object, ...]:
        return self._direct.packing

    def pack(self, weight: np.ndarray) -> np.ndarray:
        return self._direct.pack(weight)

    def scratch_bytes(self, rows: int, together: bool) -> int:
        return self.in_bytes(rows * self._direct.in_row)

    def passes(self, rows: int, together: bool) -> list[Pass]:
        def on_the_copy(each: Pass, b: Builder, strip: Strip, unit: Expr) -> None:
            each.emit(b, replace(strip, source=strip.scratch, first_row=0), unit)

        pixels = rows * self.window.out[1]
        copying = Pass(pixels, self._copy, {"copy": pixels * (15 + 1.8 * self.in_pitch / self.lanes)})
        later = self._direct.passes(rows, together)
        return [copying, *(replace(each, emit=partial(on_the_copy, each)) for each in later)]

    def _copy(self, b: Builder, strip: Strip, pixel: Expr) -> None:
        (down, across), width = self.window.stride, self.window.out[1]
        at = (strip.first_row + pixel // width) * down * self.in_row + pixel % width * across * self.in_pitch
        b.copy(strip.source + at, strip.scratch + pixel * self._direct.in_pitch, self.in_pitch)
