"""Read examples whose pictures are changed after they are read, such as cut or resized."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor

from edgepack.data.samples import Batch, Reader, Samples
from edgepack.graph.graph import channels_first

Change = Callable[[Tensor], Tensor]
"""A change takes and gives pictures `[N, channels, height, width]`."""


class _Changed(Reader):
    def __init__(self, reader: Reader, change: Change, settings: str) -> None:
        self.reader, self.change, self.settings = reader, change, f"{reader.settings} {settings}"
        self.augmentable, self.from_pixels = reader.augmentable, reader.from_pixels

    def read(self, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        for x, targets in self.reader.read(batches):
            is_planar = channels_first(tuple(x.shape)) == x.shape
            changed = self.change(x) if is_planar else self.change(x.movedim(3, 1)).movedim(1, 3)
            yield changed.contiguous(), targets

    def augment(self, inputs: Tensor, targets: Tensor | None, flip: bool) -> Batch:
        return self.reader.augment(inputs, targets, flip)

    def digest(self, indices: np.ndarray) -> bytes:
        return self.reader.digest(indices)


def changed(samples: Samples, change: Change, settings: str) -> Samples:
    """Return the samples with changed pictures and the same targets. `settings` describe the change."""
    return Samples(_Changed(samples.reader, change, settings), samples.indices)
