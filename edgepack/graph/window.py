"""How a window slides over an image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    size: Pair
    """This is the input's height and width."""
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    """The order is top, left, bottom, right."""
    dilation: Pair = (1, 1)

    @classmethod
    def of(cls, attrs: Mapping[str, Any], size: Sequence[int], kernel: Sequence[int]) -> "Window":
        options = attrs["stride"], attrs["padding"], attrs.get("dilation", (1, 1))
        return cls((size[0], size[1]), (kernel[0], kernel[1]), *map(tuple, options))

    def extent(self, axis: int, outputs: int) -> int:
        """Return how many inputs, padding included, `outputs` consecutive outputs span."""
        return (outputs - 1) * self.stride[axis] + (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def room(self, axis: int) -> int:
        """Return how far the window can move."""
        return self.size[axis] + self.padding[axis] + self.padding[axis + 2] - self.extent(axis, 1)

    @cached_property
    def out(self) -> Pair:
        return self.room(0) // self.stride[0] + 1, self.room(1) // self.stride[1] + 1

    def is_pointwise(self, axis: int) -> bool:
        """Return whether along this axis each output reads the input at its own place and no other."""
        return (
            self.kernel[axis] == self.stride[axis] == 1 and self.padding[axis] == self.padding[axis + 2] == 0
        )

    def reduction(
        self, row_pitch: int, pitch: int, channels: int, merge: bool = True
    ) -> tuple[int, tuple[Pair, ...]]:
        """Return a channels-last window's contiguous length, and the (count, step) loops around it."""
        taps = [(self.kernel[0], self.dilation[0] * row_pitch), (self.kernel[1], self.dilation[1] * pitch)]
        run = channels * taps.pop()[0] if merge and taps[1][1] == channels else channels
        return run, tuple(tap for tap in taps if tap[0] > 1)

    def tap(self, axis: int, output: Any, tap: Any) -> Any:
        """Return the input index that an output reads through a tap. Either may be a kernel's expression."""
        return output * self.stride[axis] + tap * self.dilation[axis] - self.padding[axis]
