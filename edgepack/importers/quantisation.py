"""The scale and zero point of an 8-bit value in somebody else's file."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from edgepack.graph.builder import Builder
from edgepack.graph.vocabulary import require
from edgepack.graph.writer import Value
from edgepack.nn.integer import QuantParams


class Quantisation(NamedTuple):
    """Integer q, of this type, stands for `(q - zero) * scale`."""

    scale: float
    zero: int
    dtype: torch.dtype

    @classmethod
    def of(cls, scale: object, zero: object, dtype: torch.dtype) -> "Quantisation":
        require(dtype in (torch.int8, torch.uint8), "only weights may have other than 8 bits")
        require(
            isinstance(scale, Tensor) and not isinstance(zero, Value),
            "its scale is computed as the model runs",
        )
        scales, zeros = (torch.as_tensor(0 if each is None else each).unique() for each in (scale, zero))
        require(len(scales) == len(zeros) == 1, "only weights may have a scale for each channel")
        return cls(float(scales), int(zeros), dtype)

    @property
    def qparams(self) -> QuantParams:
        return QuantParams(self.scale, self.zero - 128 if self.dtype == torch.uint8 else self.zero)

    def onto(self, b: Builder, x: Value, as_rows: bool = False) -> Value:
        return b.quantise(x, self.qparams, as_rows)

    def integers(self, b: Builder, real: Value) -> Value:
        return b.emit("add", b.emit("round", b.emit("div", real, self.scale)), self.zero)

    def real(self, b: Builder, integers: Value, as_rows: bool = False) -> Value:
        return self.onto(b, b.scale(b.emit("sub", integers, self.zero), self.scale), as_rows)

    def clipped(self, b: Builder, x: Value, limits: Sequence[Tensor | None]) -> Value:
        """Clip before the rounding, so that the layer in front can take both over."""
        low, high = (
            None if n is None else (int(n) - self.zero) * self.scale for n in (*limits, None, None)[:2]
        )
        source = b.producers[x.name]
        return self.onto(b, b.clamp(b.operands(source)[0] if source.op == "quantise" else x, low, high))
