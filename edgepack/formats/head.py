"""Where in a model's outputs its answer lies: `ep_head` of `runtime/model.h`, in Python."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Field(NamedTuple):
    """Part p of cell c is element `start + c * cell_stride + p * part_stride` of an output."""

    output: int
    start: int
    cell_stride: int
    part_stride: int


@dataclass(frozen=True)
class Head:
    """A cell is a detector's anchor or a segmenter's pixel. A classifier has one."""

    task: Literal["classify", "detect", "segment"]
    cells: int
    classes: int
    labels: tuple[str, ...] = ()
    scores: Field | None = None
    index: Field | None = None
    """A cell's class, where the model has chosen it."""
    boxes: Field | None = None
    presence: Field | None = None
    """How likely any object is, by which the scores are multiplied."""
    first_class: int = 0
    """1 where class 0 is the background, which gets no box."""
    activation: Literal["as_given", "softmax", "sigmoid", "threshold"] = "as_given"
    threshold: float = 0
    centred: bool = False
    """A box is a centre and a size, instead of two corners."""
    units: tuple[float, float] = (1, 1)
    """Of a box's x and y, in the input's pixels."""
    anchors: tuple[float, ...] = ()
    """Each cell's centre and size, x first, where the boxes are offsets from those."""
    variances: tuple[float, ...] = (0, 0, 0, 0)
    """By which each offset is multiplied, x first."""
    y_first: bool = False
    end_to_end: bool = False
    """The model gives each object once, so none of its boxes is suppressed."""
    map_width: int = 0
