"""Read pictures with their boxes or masks, and fit both to a model's input."""

import hashlib
import os
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import compress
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

Mirrors = tuple[bool, bool] | None
Arrays = dict[str, np.ndarray]


def _turned(shares: np.ndarray, mirrors: tuple[bool, bool]) -> np.ndarray:
    """Return points `[..., 2]`, in shares of a picture as it is stored, in shares of the upright one."""
    return np.where(mirrors, 1 - shares[..., ::-1], shares[..., ::-1])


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

    def _placed(self, index: int, labelled: Shape | None) -> tuple[Placement, Mirrors]:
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
            shares = np.sort(_turned(shares.reshape(-1, 2, 2), mirrors), 1).reshape(-1, 4)
        boxes, window = place.boxes(shares), np.array(place.window, np.float32)
        labels = np.array([self.numbers.get(number, -1) for number in objects.classes.tolist()], np.int64)
        kept = (labels >= 0) & (boxes[:, 2:] > window[:2]).all(1) & (boxes[:, :2] < window[2:]).all(1)
        boxes = boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2)).astype(np.float32)
        parts = {"boxes": boxes[kept], "labels": labels[kept], "iscrowd": objects.crowds[kept]}
        parts |= {"window": window} | self._more(objects, kept, place, mirrors)
        return {name: torch.from_numpy(part) for name, part in parts.items()}

    def _more(self, objects: Objects, kept: np.ndarray, place: Placement, mirrors: Mirrors) -> Arrays:
        """Return the target's other entries, for the objects that are kept."""
        return {}


class PoseReader(BoxReader):
    """A target also has `keypoints` and their objects' `area`, and the `scale` from picture to input."""

    def __init__(
        self,
        examples: Sequence[Example],
        labelled: Labelled,
        matching: Matching,
        shape: Shape,
        steps: Preprocessing,
        count: int,
    ) -> None:
        super().__init__(examples, matching, shape, steps)
        self.count, self.sigmas = count, labelled.sigmas
        self.settings += f" {count} {self.sigmas}"
        for index, objects in enumerate(self.given):
            for number, pose in zip(objects.classes.tolist(), objects.poses, strict=True):
                if number in self.numbers and len(pose.keypoints) not in (0, count):
                    raise EdgepackError(
                        f"{self.path(index)} is labelled with {len(pose.keypoints)} keypoint(s) an object, "
                        f"and the model gives {count}; give data with its keypoints, or only the pictures"
                    )

    def _more(self, objects: Objects, kept: np.ndarray, place: Placement, mirrors: Mirrors) -> Arrays:
        poses = list(compress(objects.poses, kept))
        points = np.zeros((len(poses), self.count, 3))
        for own, pose in zip(points, poses, strict=True):
            own[: len(pose.keypoints)] = pose.keypoints
        shares = _turned(points[..., :2], mirrors) if mirrors else points[..., :2]
        points[..., :2] = place.boxes(np.tile(shares, 2))[:, :2].reshape(shares.shape)
        extent = np.diff(place.boxes(np.array([0, 0, 1, 1])).reshape(2, 2), axis=0)[0]
        areas = np.array([pose.area for pose in poses]) * extent.prod()
        parts = {"keypoints": points, "area": areas, "scale": extent / place.size[::-1]}
        parts |= {"sigmas": np.array(self.sigmas)} if self.sigmas else {}
        return {name: part.astype(np.float32) for name, part in parts.items()}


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
