"""What every format of labels is read into, before it meets a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

Kind = Literal["boxes", "masks"]
Names = dict[int, str]
"""The name of each class, by the data's own number for it. It is empty where the data names none."""


class Objects(NamedTuple):
    """Those in one picture."""

    boxes: np.ndarray
    """Corners, as shares of the picture's width and height."""
    classes: np.ndarray
    crowds: np.ndarray
    outlines: tuple[Any, ...] = ()
    """Where masks are wanted, each object's polygons as arrays of points in shares, or COCO's run lengths."""
    size: tuple[int, int] | None = None
    """The height and width of the picture that was labelled, where the format states them."""


class Example(NamedTuple):
    picture: Path
    label: Objects | Path | None = None
    """The objects in the picture, or the file of its mask. A part has them for all its pictures or none."""


@dataclass(frozen=True)
class Labelled:
    parts: dict[str, list[Example]]
    names: Names = field(default_factory=dict)
    colours: dict[tuple[int, ...], int] = field(default_factory=dict)
    """The class that each colour of a mask stands for."""
    renumbered: dict[int, int] = field(default_factory=dict)
    """The class of each value of a mask, where that is not the value itself."""


class Source(ABC):
    """Labelled pictures that were found, and are not yet read."""

    kinds: tuple[Kind, ...]
    """What its format can hold."""

    @abstractmethod
    def read(self, kind: Kind | None) -> Labelled:
        """The pictures with their labels of one kind, or with none if it has none of that kind."""


def without_labels(parts: dict[str, list[Path]]) -> Labelled:
    return Labelled({part: list(map(Example, pictures)) for part, pictures in parts.items()})
