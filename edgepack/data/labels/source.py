"""What every format of labels is read into, before it meets a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

Kind = Literal["boxes", "poses", "masks"]
"""Of poses, only the boxes are read."""
Names = dict[int, str]
"""The name of each class, by the data's own number for it. It is empty where the data names none."""
Colours = dict[tuple[int, int, int], int]
"""The value that each colour of a mask stands for."""
Outline = list[np.ndarray] | dict[str, Any]
"""An object's polygons, as points in shares of the picture, or COCO's run lengths. It may be empty."""


@dataclass(frozen=True, slots=True)
class Objects:
    """Those in one picture."""

    boxes: np.ndarray
    """Corners, as shares of the picture's width and height."""
    classes: np.ndarray
    crowds: np.ndarray
    outlines: tuple[Outline, ...]
    """Empty unless masks are wanted."""
    size: tuple[int, int] | None
    """The height and width of the picture that was labelled, where the format states them."""

    @classmethod
    def of(
        cls,
        boxes: Sequence[Sequence[float]] = (),
        classes: Sequence[int] = (),
        crowds: Sequence[bool] = (),
        outlines: Sequence[Outline] = (),
        size: tuple[int, int] | None = None,
    ) -> "Objects":
        corners = np.array(boxes, float).reshape(-1, 4)
        return cls(corners, np.array(classes, np.int64), np.array(crowds, bool), tuple(outlines), size)

    def content(self) -> bytes:
        outlines = [each if isinstance(each, dict) else [p.tobytes() for p in each] for each in self.outlines]
        return repr(
            [self.boxes.tobytes(), self.classes.tolist(), self.crowds.tolist(), outlines, self.size]
        ).encode()


class Example(NamedTuple):
    picture: Path
    label: Objects | Path | None = None
    """The objects in the picture, or the file of its mask. A part has them for all its pictures or none."""

    @property
    def is_marked(self) -> bool:
        """Whether it has a mask or an object."""
        return len(self.label.boxes) > 0 if isinstance(self.label, Objects) else self.label is not None


@dataclass(frozen=True)
class Labelled:
    parts: dict[str, list[Example]]
    names: Names = field(default_factory=dict)
    colours: Colours = field(default_factory=dict)
    mask_classes: dict[int, int] = field(default_factory=dict)
    """The class of each value that the mask files have, but for void."""
    is_binary: bool = False
    """Whether the mask files are white on black."""

    def _objects(self) -> Iterator[Objects]:
        return (
            each.label for part in self.parts.values() for each in part if isinstance(each.label, Objects)
        )

    def has(self, kind: Kind) -> bool:
        if kind == "masks":
            return bool(self.mask_classes) or any(any(each.outlines) for each in self._objects())
        return bool(self.used)

    @cached_property
    def used(self) -> list[int]:
        """The classes that have labels."""
        found = {number for each in self._objects() for number in each.classes.tolist()}
        return sorted(found.union(self.mask_classes.values()))


class Source(ABC):
    """Labelled pictures that were found, and are not yet read."""

    kinds: tuple[Kind, ...] = ("boxes", "poses", "masks")
    """What its format can hold."""

    @abstractmethod
    def read(self, kind: Kind | None) -> Labelled:
        """The pictures, with what it has of one kind of label."""


def without_labels(parts: dict[str, list[Path]]) -> Labelled:
    return Labelled({part: list(map(Example, pictures)) for part, pictures in parts.items()})
