"""Pictures with their boxes or masks, fitted alike to a model's input."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import Shape
from edgepack.models.pictures import Placement, picture_size
from edgepack.training.folders import FolderReader
from edgepack.training.labels.classes import Matching
from edgepack.training.labels.source import Example, Objects
from edgepack.training.samples import Batch, OwnTargets


def names_of(examples: Sequence[Example]) -> np.ndarray:
    return np.array([os.fsencode(example.picture) for example in examples], bytes)


class BoxReader(FolderReader):
    """A target is torchvision's dict, in the input's pixels. Its `window` is where the picture lies."""

    def __init__(
        self, examples: Sequence[Example], matching: Matching, shape: Shape, steps: Preprocessing
    ) -> None:
        super().__init__(Path(), names_of(examples), None, shape, steps)
        self.objects = [each.label for each in examples if isinstance(each.label, Objects)]
        self.numbers = matching.numbers
        self.settings += f" {sorted(self.numbers.items())}"

    def has_targets(self, indices: np.ndarray) -> bool:
        return True

    def digest(self, indices: np.ndarray) -> bytes:
        hashed = hashlib.sha256(super().digest(indices))
        for each in self.objects:
            hashed.update(b"".join([b"%d " % len(each.boxes), *(part.tobytes() for part in each[:3])]))
        return hashed.digest()

    def augment(self, inputs: Tensor, targets: Tensor | None, flip: bool) -> Batch:
        return super().augment(inputs, None, flip) if targets is None else (inputs, targets)

    def targets(self, indices: np.ndarray) -> OwnTargets:
        return OwnTargets(map(self._target, indices))

    def _target(self, index: int) -> dict[str, Tensor]:
        objects = self.objects[index]
        place = Placement.of(picture_size(self.path(index)), self.shape[1:], self.steps)
        boxes, window = place.boxes(objects.boxes), np.array(place.window, np.float32)
        labels = np.array([self.numbers.get(number, -1) for number in objects.classes.tolist()], np.int64)
        kept = (labels >= 0) & (boxes[:, 2:] > window[:2]).all(1) & (boxes[:, :2] < window[2:]).all(1)
        boxes = boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2)).astype(np.float32)
        parts = {"boxes": boxes[kept], "labels": labels[kept], "iscrowd": objects.crowds[kept]}
        return {name: torch.from_numpy(part) for name, part in (parts | {"window": window}).items()}
