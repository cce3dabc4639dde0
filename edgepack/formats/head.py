"""Say where in a model's outputs its answer lies, as `ep_head` of `runtime/model.h` does in C."""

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
    """This field holds a cell's class, if the model has chosen it."""
    boxes: Field | None = None
    presence: Field | None = None
    """This field holds the probability of any object, by which the scores are multiplied."""
    first_class: int = 0
    """It is 1 if class 0 is the background, which gets no box."""
    activation: Literal["as_given", "softmax", "sigmoid", "threshold"] = "as_given"
    threshold: float = 0
    centred: bool = False
    """It is true if a box is a centre and a size, instead of two corners."""
    units: tuple[float, float] = (1, 1)
    """One unit of a box's x and of its y is this many of the input's pixels."""
    anchors: tuple[float, ...] = ()
    """If the boxes are offsets, they are from these centres and sizes: four numbers a cell, x first."""
    variances: tuple[float, ...] = (0, 0, 0, 0)
    """Each offset is multiplied by its variance. They have x first."""
    y_first: bool = False
    """It is true if y comes before x in the model's boxes and keypoints."""
    end_to_end: bool = False
    """It is true if the model gives each object once, so that none of its boxes is suppressed."""
    map_width: int = 0
    keypoints: Field | None = None
    """Without `boxes` and `scores`, an object has the box around its keypoints, and their mean score."""
    keypoint_shape: tuple[int, int] = (0, 0)
    """An object has this many keypoints, of this many numbers: two coordinates, and perhaps a score."""
    keypoint_units: tuple[float, float] = (1, 1)
