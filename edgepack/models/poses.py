"""Find where a model's outputs hold keypoints: after each box of a YOLO, or as MoveNet gives them."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

import numpy as np

from edgepack.formats.head import Field, Head
from edgepack.graph.graph import Shape
from edgepack.models.signs import are_probabilities, follows, units_of

_BODY = 17
_ONE_PERSON, _SIX_PEOPLE = (1, 1, _BODY, 3), (1, 6, 3 * _BODY + 5)
MOVENET_SHAPES = _ONE_PERSON, _SIX_PEOPLE
_MOST_MISPLACED = 1
"""MoveNet's coordinates leave the input by no more than this many times its side."""


def movenet_head(
    shape: Shape, sample: Callable[[], np.ndarray], names: tuple[str, ...], size: tuple[int, int]
) -> Head | None:
    """Return the head of an output with MoveNet's shape and values, or else None.

    A keypoint is y, x and a score, in shares of the input. Each of six people then has a box and a score.
    """
    if shape not in MOVENET_SHAPES:
        return None
    cells, parts = shape[1], prod(shape[2:])
    points = sample().reshape(cells, parts)[:, : 3 * _BODY].reshape(-1, 3)
    if not are_probabilities(points[:, 2]) or np.abs(points[:, :2] - 0.5).max() > 0.5 + _MOST_MISPLACED:
        return None
    head = Head(
        *("detect", cells, 1, names or ("person",)),
        units=size,
        y_first=True,
        end_to_end=True,
        keypoints=Field(0, 0, parts, 1),
        keypoint_shape=(_BODY, 3),
        keypoint_units=size,
    )
    if shape == _ONE_PERSON:
        return head
    return replace(head, boxes=Field(0, parts - 5, parts, 1), scores=Field(0, parts - 1, parts, 1))


def with_keypoints(
    head: Head, count: int, stated: tuple[int, int] | None, sample: np.ndarray, size: tuple[int, int]
) -> Head | None:
    """Return a YOLO's head with the `count` numbers that end each row as keypoints, if they can be that.

    It is None if they are not of the `stated` shape. Some exports give boxes in shares of the input, and
    keypoints in its pixels.
    """
    assert head.boxes
    if stated and prod(stated) != count:
        return None
    rows = sample if head.boxes.part_stride == 1 else sample.T
    values, start = rows[:, -count:], (rows.shape[1] - count) * head.boxes.part_stride
    if not (shape := stated or _shape_of(values, rows[:, 0])):
        return head
    return replace(
        head,
        keypoints=head.boxes._replace(start=start),
        keypoint_shape=shape,
        keypoint_units=units_of(values.reshape(-1, shape[1])[:, :2], size),
    )


def _shape_of(values: np.ndarray, box_x: np.ndarray) -> tuple[int, int] | None:
    """Return how many keypoints rows of values hold, and whether each has 2 numbers or 3."""
    count = values.shape[1]
    # The third number is a score, or else the second keypoint's x, which moves with its box.
    if count % 3 == 0 and (
        count % 2 or (are_probabilities(values[:, 2::3]) and not follows(values[:, 2], box_x))
    ):
        return count // 3, 3
    return None if count % 2 else (count // 2, 2)
