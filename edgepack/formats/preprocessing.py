"""How a picture becomes a model's input, and what its outputs are called."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_serializer

from edgepack.formats.anchors import AnchorFormat, Anchors, read_anchors
from edgepack.formats.classes import read_classes

Fit = Literal["crop", "stretch", "letterbox"]
TaskName = Literal[
    "classify", "detect", "segment", "pose", "regress", "embed", "image", "none",
    "yolov5", "yolov8", "yolov10", "yolox", "ssd",
]  # fmt: skip
"""What the outputs mean. Those of the second line are `detect` with its head named."""
Offsets = Literal["xywh", "yxhw"]
Scores = Literal["softmax", "sigmoid", "sigmoid-no-background"]
ANCHOR_PARTS = ("anchors", "anchor_format", "offsets", "variances", "scores")

LETTERBOX_LEVEL = 114
"""The grey beside a letterboxed picture, with which YOLO is trained."""


class Preprocessing(BaseModel):
    """Pixels are scaled to [0, 1], then normalised as `(x - mean) / std`, by channel or all alike."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    mean: Annotated[tuple[float, ...], Field(min_length=1)] | None = None
    std: Annotated[tuple[Annotated[float, Field(gt=0)], ...], Field(min_length=1)] | None = None
    """Both are None where nobody has said."""
    resize: Annotated[int, Field(gt=0, le=16384)] | None = None
    """Scale the shorter side to this, then crop the centre. None fits the whole picture to the input."""
    fit: Fit | None = None
    """What becomes of a picture of other proportions. `fitting` says what None means."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    classes: tuple[str, ...] | None = None
    """The class names, in the order of the output."""
    task: TaskName | None = None
    """None where nobody has said."""
    anchors: Anchors | None = None
    """An SSD's, if its boxes are offsets from them. The next four fields say how they are decoded."""
    anchor_format: AnchorFormat | None = None
    offsets: Offsets | None = None
    variances: tuple[Annotated[float, Field(ge=1e-6, le=1e6)], ...] | None = None
    """Of the centre and of the size, or of each offset. Those above 1 are scales, which divide."""
    scores: Scores | None = None
    bgr: bool = False
    """The model takes blue first. The mean and std are in the model's order."""
    trained_on: tuple[str, ...] = ()
    """Digests of the sources with no test part that edgepack trained it on, which `eval` must not score."""

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: Callable[[Preprocessing], dict[str, Any]]) -> dict[str, Any]:
        optional = ("fit", "task", "bgr", "trained_on", *ANCHOR_PARTS)
        return {name: value for name, value in dump(self).items() if value or name not in optional}

    @property
    def fitting(self) -> Fit:
        unscaled: Fit = "letterbox" if self.task == "yolox" else "stretch"
        return self.fit or ("crop" if self.resize else unscaled)

    @property
    def normalises(self) -> bool:
        return bool(self.mean and self.std)

    def unnormalised(self) -> Preprocessing:
        return self.model_copy(update={"mean": None, "std": None})


PreprocessingSource = Preprocessing | Mapping[str, Any] | None
"""A source has some or all of the fields, as in `{"mean": 0.5, "std": 0.5}`."""


def given_parts(given: PreprocessingSource) -> dict[str, Any]:
    """Return the given fields as a dict, with the contents of any files in place of their names."""
    parts = given.model_dump(exclude_unset=True) if isinstance(given, Preprocessing) else dict(given or {})
    if isinstance(parts.get("classes"), str | os.PathLike):
        parts["classes"] = read_classes(parts["classes"])
    if not isinstance(parts.get("anchors"), Anchors | Mapping | None):
        parts["anchors"] = read_anchors(parts["anchors"]).model_dump()
    return parts
