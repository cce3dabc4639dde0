"""Read pictures with their boxes or masks, and fit both to a model's input."""

import hashlib
import os
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgepack.data.folders import FolderReader
from edgepack.data.labels.classes import Matching
from edgepack.data.labels.masks import read_mask
from edgepack.data.labels.outlines import covered
from edgepack.data.labels.source import Example, Labelled, Objects
from edgepack.data.samples import Batch, OwnTargets
from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import Shape
from edgepack.models.pictures import Placement, size_and_orientation
from edgepack.tasks.task import IGNORED
from edgepack.util.errors import EdgepackError

# After x and y change places: whether each of EXIF's quarter turns then mirrors x, and y.
_MIRRORS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


def names_of(examples: Sequence[Example]) -> np.ndarray:
    return np.array([os.fsencode(example.picture) for example in examples], bytes)


def _are_alike(size: Shape, other: Shape) -> bool:
    """Return whether two sizes have the same proportions, but for rounding."""
    return abs(size[0] * other[1] - size[1] * other[0]) <= max(*size, *other)


class _LabelReader(FolderReader):
    def __init__(
        self, examples: Sequence[Example], matching: Matching, shape: Shape, steps: Preprocessing
    ) -> None:
        super().__init__(Path(), names_of(examples), None, shape, steps)
        self.given: list[Any] = [example.label for example in examples]
        self.numbers, self._headers = matching.numbers, dict[int, tuple[tuple[int, int], int]]()
        self.settings += f" {sorted(self.numbers.items())} {matching.background}"

    @abstractmethod
    def _target(self, index: int) -> Any: ...

    def has_targets(self, indices: np.ndarray) -> bool:
        return True

    def check(self, number: int) -> None:
        super().check(number)
        self._target(number)

    def digest(self, indices: np.ndarray) -> bytes:
        return super().digest(indices) + self._labels_digest

    @cached_property
    def _labels_digest(self) -> bytes:
        hashed = hashlib.sha256()
        for label in self.given:
            with suppress(OSError):  # Reported when the mask is wanted.
                hashed.update(
                    hashlib.sha256(
                        label.content() if isinstance(label, Objects) else label.read_bytes()
                    ).digest()
                )
        return hashed.digest()

    def _placed(self, index: int, labelled: Shape | None) -> tuple[Placement, tuple[bool, bool] | None]:
        """Return a picture's placement, and the mirroring that its labels need if their tool ignored EXIF."""
        if index not in self._headers:
            self._headers[index] = size_and_orientation(self.path(index))
        size, orientation = self._headers[index]
        place = Placement.of(size, self.shape[1:], self.steps)
        if not labelled or _are_alike(size, labelled):
            return place, None
        if orientation in _MIRRORS and _are_alike(size[::-1], labelled):
            return place, _MIRRORS[orientation]
        raise EdgepackError(
            f"{self.path(index)} is {size[1]}x{size[0]}, and its labels are for {labelled[1]}x{labelled[0]}; "
            "give the picture that was labelled"
        )


class BoxReader(_LabelReader):
    """A target is torchvision's dict, in the input's pixels. Its `window` is where the picture lies."""

    def augment(self, inputs: Tensor, targets: Tensor | None, flip: bool) -> Batch:
        return super().augment(inputs, None, flip) if targets is None else (inputs, targets)

    def targets(self, indices: np.ndarray) -> OwnTargets:
        return OwnTargets(map(self._target, indices))

    def _target(self, index: int) -> dict[str, Tensor]:
        objects: Objects = self.given[index]
        (place, mirrors), shares = self._placed(index, objects.size), objects.boxes
        if mirrors:
            points = shares.reshape(-1, 2, 2)[..., ::-1]
            shares = np.sort(np.where(mirrors, 1 - points, points), 1).reshape(-1, 4)
        boxes, window = place.boxes(shares), np.array(place.window, np.float32)
        labels = np.array([self.numbers.get(number, -1) for number in objects.classes.tolist()], np.int64)
        kept = (labels >= 0) & (boxes[:, 2:] > window[:2]).all(1) & (boxes[:, :2] < window[2:]).all(1)
        boxes = boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2)).astype(np.float32)
        parts = {"boxes": boxes[kept], "labels": labels[kept], "iscrowd": objects.crowds[kept]}
        return {name: torch.from_numpy(part) for name, part in (parts | {"window": window}).items()}


class MaskReader(_LabelReader):
    """A target is each pixel's class at the input's size. Void and a letterbox's margins are `IGNORED`."""

    def __init__(
        self,
        examples: Sequence[Example],
        labelled: Labelled,
        matching: Matching,
        shape: Shape,
        steps: Preprocessing,
    ) -> None:
        super().__init__(examples, matching, shape, steps)
        self.colours = labelled.colours
        self.background = IGNORED if matching.background is None else matching.background
        self.classes = np.full(1 << 16, IGNORED, np.int32)
        for value, number in labelled.mask_classes.items():
            self.classes[value] = (
                IGNORED if number in matching.voids else self.numbers.get(number, self.background)
            )
        self.settings += f" {labelled.colours} {labelled.mask_classes} {matching.voids}"

    def augment(self, inputs: Tensor, targets: Tensor | None, flip: bool) -> Batch:
        """Augment the pictures and their masks alike, by taking each mask along as one more channel."""
        if targets is None:
            return super().augment(inputs, None, flip)
        both, _ = super().augment(torch.cat([inputs, targets[:, None].to(inputs)], 1), None, flip)
        return both[:, :-1].contiguous(), both[:, -1].long()

    def targets(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(np.stack(list(map(self._target, indices))))

    def _target(self, index: int) -> np.ndarray:
        label = self.given[index]
        if isinstance(label, Objects):
            place, mirrors = self._placed(index, label.size)
            mask = self._painted(index, label, place.size[::-1] if mirrors else place.size)
        else:
            mask = self.classes[read_mask(label, self.colours)]
            place, mirrors = self._placed(index, mask.shape)
        if mirrors:
            mask = mask.T[:: -1 if mirrors[1] else 1, :: -1 if mirrors[0] else 1]
        return place.mask(mask, IGNORED)

    def _painted(self, index: int, objects: Objects, size: Shape) -> np.ndarray:
        """Paint outlines into a class mask, smaller objects on top. A box without an outline is void."""
        runs = next((each["size"] for each in objects.outlines if isinstance(each, dict)), None)
        height, width = runs or size
        mask, regions = np.full((height, width), self.background, np.int32), []
        for box, number, outline in zip(
            objects.boxes, objects.classes.tolist(), objects.outlines, strict=True
        ):
            if number in self.numbers and outline:
                try:
                    regions.append((np.flatnonzero(covered(outline, (height, width))), self.numbers[number]))
                except ValueError as error:
                    raise EdgepackError(
                        f"{self.path(index)} has corrupt run lengths; export it again"
                    ) from error
            elif number in self.numbers:
                left, top, right, bottom = (box.clip(0, 1) * ((width, height) * 2)).round().astype(int)
                mask[top:bottom, left:right] = IGNORED
        for pixels, number in sorted(regions, key=lambda region: -len(region[0])):
            mask.flat[pixels] = number
        return mask
