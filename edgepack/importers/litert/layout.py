"""A file's tensors, held in whichever order of axes last suited an operator.

LiteRT's pictures are channels-last, and a graph's are channels-first. An order is changed only when an
operator needs another, so the transposes that converters leave between layers cancel out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from torch import Tensor

from edgepack.graph.builder import Builder
from edgepack.graph.graph import Shape
from edgepack.graph.vocabulary import require
from edgepack.graph.writer import Operand, Value

Order = tuple[int, ...]
CHANNELS_FIRST: Order = (0, 3, 1, 2)


@dataclass(frozen=True)
class Held:
    value: Value
    order: Order
    """Axis i of the value is axis `order[i]` of the file's tensor."""

    @classmethod
    def as_it_is(cls, value: Value) -> "Held":
        return cls(value, tuple(range(value.ndim)))

    @property
    def shape(self) -> Shape:
        return tuple(self.value.shape[self.axis(axis)] for axis in range(self.ndim))

    @property
    def ndim(self) -> int:
        return self.value.ndim

    def axis(self, axis: int) -> int:
        """Return the value's axis that holds this one of the tensor's."""
        return self.order.index(self.value.axis(axis))

    def by_axis(self, entries: Sequence[int]) -> list[int]:
        """Reorder a list with an entry for each of the tensor's axes for the value's."""
        require(len(entries) == self.ndim, f"it has {len(entries)} entries for {self.ndim} axes")
        return [entries[axis] for axis in self.order]

    def like(self, value: Value) -> "Held":
        return Held(value, self.order)

    def without(self, value: Value, axes: Sequence[int]) -> "Held":
        """Hold a value that lacks these of this value's axes."""
        kept = [axis for at, axis in enumerate(self.order) if at not in axes]
        return Held(value, tuple(map(sorted(kept).index, kept)))

    def transposed(self, axes: Sequence[int]) -> "Held":
        return Held(self.value, tuple(map([self.value.axis(axis) for axis in axes].index, self.order)))


Content = Held | Tensor


class LayoutBuilder(Builder):
    def __init__(self) -> None:
        super().__init__()
        self._permuted: dict[tuple[Value, Order], Value] = {}

    def held(self, x: Content) -> Held:
        return x if isinstance(x, Held) else Held.as_it_is(self.value(x))

    def arranged(self, x: Content, order: Order | None = None) -> Value:
        """Return the value with the tensor's axes in this order, by default the file's own."""
        order = tuple(range(x.ndim)) if order is None else order
        require(len(order) == x.ndim, f"its input {list(x.shape)} should have {len(order)} axes")
        if isinstance(x, Tensor):
            return self.value(x.permute(order))
        axes = tuple(map(x.axis, order))
        moved = [axis for axis in axes if x.value.shape[axis] > 1]
        if moved == sorted(moved) and not self._is_picture(x.value, axes):
            return self.reshape(x.value, [x.value.shape[axis] for axis in axes])
        if (x.value, axes) not in self._permuted:
            self._permuted[x.value, axes] = self.permute(x.value, axes)
        return self._permuted[x.value, axes]

    @staticmethod
    def _is_picture(x: Value, axes: Order) -> bool:
        """Return whether a map of one channel changes its layout, which a reshape would tie to its size."""
        channels_last = x.shape if axes == CHANNELS_FIRST else [x.shape[axis] for axis in axes]
        return axes in (CHANNELS_FIRST, (0, 2, 3, 1)) and prod(channels_last[1:3]) > 1

    def reshape(self, x: Operand, shape: Sequence[int]) -> Value:
        x = self.value(x)
        if (before := self.producers.get(x.name)) and before.op == "reshape":
            (x,) = self.operands(before)
        return super().reshape(x, shape)

    def reshaped(self, x: Content, shape: Sequence[int]) -> Held:
        return Held.as_it_is(self.reshape(self.arranged(x), shape))

    def aligned(self, operands: Sequence[Content], rank: int = 0) -> tuple[list[Operand], Order]:
        """Return operands that broadcast as the file's do, and their order, which is that of the largest."""
        rank = max(rank, *(x.ndim for x in operands))
        own = tuple(range(rank))
        whole = [x for x in operands if isinstance(x, Held) and x.ndim == rank]
        order = max(whole, key=lambda x: (prod(x.shape), x.order != own)).order if whole else own

        def fitted(x: Content) -> Operand:
            shape = (1,) * (rank - x.ndim) + tuple(x.shape)
            if isinstance(x, Held):
                return self.arranged(x if x.ndim == rank else self.reshaped(x, shape), order)
            x = x.reshape(shape).permute(order).float()
            fits = any(all(n in (1, m) for n, m in zip(shape, y.shape, strict=True)) for y in whole)
            return x.flatten()[0] if fits and (x == x.flatten()[0]).all() else x

        return list(map(fitted, operands)), order
