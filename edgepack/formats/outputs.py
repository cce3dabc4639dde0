"""Describe what a model's outputs mean: its task, its class names, and how an SSD's boxes are decoded."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from edgepack.formats.anchors import AnchorFormat, Anchors

TaskName = Literal[
    "classify", "detect", "segment", "pose", "regress", "embed", "image", "none",
    "yolov5", "yolov8", "yolov10", "yolox", "ssd",
]  # fmt: skip
"""The tasks of the second line are `detect` with its head named."""
Offsets = Literal["xywh", "yxhw"]
Scores = Literal["softmax", "sigmoid", "sigmoid-no-background"]
ANCHOR_PARTS = ("anchors", "anchor_format", "offsets", "variances", "scores")


class OutputMeaning(BaseModel):
    """A field is None unless the user or the model's source gave it."""

    classes: tuple[str, ...] | None = None
    """The class names are in the order of the output."""
    task: TaskName | None = None
    keypoint_shape: tuple[Annotated[int, Field(ge=1, le=1 << 16)], Literal[2, 3]] | None = None
    """A pose has this many keypoints, of this many numbers each, as in Ultralytics' `kpt_shape`."""
    anchors: Anchors | None = None
    """An SSD's boxes may be offsets from these. The next four fields say how they are decoded."""
    anchor_format: AnchorFormat | None = None
    offsets: Offsets | None = None
    variances: tuple[Annotated[float, Field(ge=1e-6, le=1e6)], ...] | None = None
    """There are two, for the centre and the size, or one for each offset. Those above 1 divide."""
    scores: Scores | None = None
