"""Feed a model whose inputs are not one channels-first tensor: it has several, or takes channels last.

A batch stays one tensor for all who cut, move and count it. The model is given `*inputs_of(batch)`.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from math import prod

import numpy as np
import torch
from torch import Tensor

from edgepack.data.samples import Batch, Reader
from edgepack.graph.graph import Shape


class Joined(Tensor):
    """Each row holds all of one example's inputs. PyTorch's operators keep the class, and so the shapes."""

    shapes: tuple[Shape, ...]


@cache
def _kind(shapes: tuple[Shape, ...]) -> type[Joined]:
    return type("Joined", (Joined,), {"shapes": shapes})


def joined(parts: Sequence[Tensor], shapes: Sequence[Shape]) -> Tensor:
    """Join a batch of each input into one tensor. `shapes` are the model's own, with their first axis."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part.reshape(len(part), -1) for part in parts], 1).as_subclass(_kind(tuple(shapes)))


def inputs_of(batch: Tensor) -> list[Tensor]:
    if not isinstance(batch, Joined):
        return [batch]
    parts = batch.as_subclass(Tensor).split([prod(each) for each in example_shapes_of(batch.shapes)], 1)
    return [part.reshape(-1, *shape[1:]) for part, shape in zip(parts, batch.shapes, strict=True)]


def example_shapes_of(shapes: Sequence[Shape]) -> list[Shape]:
    """Return each input's shape for one example. One with no batch axis, like an RNN's state, stays whole."""
    return [shape[1:] if shape[:1] == shapes[0][:1] else shape for shape in shapes]


class _Wrapper(Reader):
    def __init__(self, *readers: Reader) -> None:
        self.readers = readers
        self.from_pixels = any(reader.from_pixels for reader in readers)
        self.settings = " ".join(reader.settings for reader in readers)

    def has_targets(self, indices: np.ndarray) -> bool:
        return self.readers[0].has_targets(indices)

    def verify(self, indices: np.ndarray) -> list[str]:
        return [fault for reader in self.readers for fault in reader.verify(indices)]

    def digest(self, indices: np.ndarray) -> bytes:
        return b"".join(reader.digest(indices) for reader in self.readers)


class SeveralInputs(_Wrapper):
    """This joins a reader for each input, with the first one's targets. No input is augmented alone."""

    def __init__(self, readers: Sequence[Reader], shapes: Sequence[Shape]) -> None:
        super().__init__(*readers)
        self.shapes = shapes

    def read(self, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        for parts in zip(*(reader.read(batches) for reader in self.readers), strict=True):
            yield joined([x for x, _ in parts], self.shapes), parts[0][1]


class ChannelsLast(_Wrapper):
    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self.augmentable = reader.augmentable

    def read(self, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        return ((x.permute(0, 2, 3, 1).contiguous(), y) for x, y in self.readers[0].read(batches))

    def augment(self, inputs: Tensor, targets: Tensor | None, flip: bool) -> Batch:
        x, y = self.readers[0].augment(inputs.permute(0, 3, 1, 2), targets, flip)
        return x.permute(0, 2, 3, 1).contiguous(), y
