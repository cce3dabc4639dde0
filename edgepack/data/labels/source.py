"""Define what every format of labels is read into, before it is matched to a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

Kind = Literal["boxes", "poses", "masks"]
"""Poses are boxes with keypoints."""
Names = dict[int, str]
"""This maps the data's own class numbers to names. It is empty where the data names no class."""
Colours = dict[tuple[int, int, int], int]
"""This maps each colour of a mask to the value that it stands for."""
Outline = list[np.ndarray] | dict[str, Any]
"""An outline is polygons, as points in shares of the picture, or COCO's run lengths. It may be empty."""


class Pose(NamedTuple):
    keypoints: np.ndarray
    """It is `[n, 3]`: x and y as shares of the picture, and a visibility that is 0 for no label."""
    area: float = 0.0
    """The object covers this share of the picture. It is 0 where the labels do not say."""


NO_POSE = Pose(np.zeros((0, 3)))


@dataclass(frozen=True, slots=True)
class Objects:
    boxes: np.ndarray
    """The boxes are corners `[n, 4]`, as shares of the picture's width and height."""
    classes: np.ndarray
    crowds: np.ndarray
    outlines: tuple[Outline, ...]
    """There are no outlines unless masks are wanted."""
    size: tuple[int, int] | None
    """This is the height and width of the picture that was labelled, where the format gives them."""
    poses: tuple[Pose, ...]
    """There are no poses unless they are wanted."""

    @classmethod
    def of(
        cls,
        boxes: Sequence[Sequence[float]] = (),
        classes: Sequence[int] = (),
        crowds: Sequence[bool] = (),
        outlines: Sequence[Outline] = (),
        size: tuple[int, int] | None = None,
        poses: Sequence[Pose] = (),
    ) -> "Objects":
        corners = np.array(boxes, float).reshape(-1, 4)
        return cls(
            corners, np.array(classes, np.int64), np.array(crowds, bool), tuple(outlines), size, (*poses,)
        )

    def content(self) -> bytes:
        outlines = [each if isinstance(each, dict) else [p.tobytes() for p in each] for each in self.outlines]
        poses = [(pose.keypoints.tobytes(), pose.area) for pose in self.poses]
        return repr(
            [self.boxes.tobytes(), self.classes.tolist(), self.crowds.tolist(), outlines, self.size, *poses]
        ).encode()


class Example(NamedTuple):
    picture: Path
    label: Objects | Path | None = None
    """The label is the picture's objects or its mask's file. A part labels all its pictures or none."""

    @property
    def is_marked(self) -> bool:
        return len(self.label.boxes) > 0 if isinstance(self.label, Objects) else self.label is not None


@dataclass(frozen=True)
class Labelled:
    parts: dict[str, list[Example]]
    names: Names = field(default_factory=dict)
    colours: Colours = field(default_factory=dict)
    mask_classes: dict[int, int] = field(default_factory=dict)
    """It maps each value in the mask files, except void, to its class."""
    is_binary: bool = False
    """It is true if the mask files are white on black."""
    sigmas: tuple[float, ...] = ()
    """The data may say how exactly each keypoint can be labelled, as COCO's sigmas do."""

    def _objects(self) -> Iterator[Objects]:
        return (
            each.label for part in self.parts.values() for each in part if isinstance(each.label, Objects)
        )

    def has(self, kind: Kind) -> bool:
        if kind == "masks":
            return bool(self.mask_classes) or any(any(each.outlines) for each in self._objects())
        if kind == "poses":
            return any(pose.keypoints[:, 2].any() for each in self._objects() for pose in each.poses)
        return bool(self.used)

    @cached_property
    def used(self) -> list[int]:
        """Return the sorted numbers of the classes that have labels."""
        found = {number for each in self._objects() for number in each.classes.tolist()}
        return sorted(found.union(self.mask_classes.values()))


class Source(ABC):
    """A source is labelled pictures that were found, and are not yet read."""

    kinds: tuple[Kind, ...] = ("boxes", "poses", "masks")

    @abstractmethod
    def read(self, kind: Kind | None) -> Labelled:
        """Read the pictures' paths, with any labels of this kind."""


def without_labels(parts: dict[str, list[Path]]) -> Labelled:
    return Labelled({part: list(map(Example, pictures)) for part, pictures in parts.items()})
