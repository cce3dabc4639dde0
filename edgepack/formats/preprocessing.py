"""Describe how a picture becomes a model's input, in the record that is stored with the model."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_serializer

from edgepack.formats.anchors import Anchors, read_anchors
from edgepack.formats.classes import read_classes
from edgepack.formats.outputs import ANCHOR_PARTS, OutputMeaning

Fit = Literal["crop", "stretch", "letterbox"]

LETTERBOX_GREY = 114
"""The margins of a letterboxed picture have this pixel value, with which YOLO is trained."""


class _PictureSteps(BaseModel):
    """Pixels are scaled to [0, 1], then normalised as `(x - mean) / std`, by channel or all alike."""

    mean: Annotated[tuple[float, ...], Field(min_length=1)] | None = None
    std: Annotated[tuple[Annotated[float, Field(gt=0)], ...], Field(min_length=1)] | None = None
    """The mean and std are both None where nobody has given them."""
    resize: Annotated[int, Field(gt=0, le=16384)] | None = None
    """Scale the shorter side to this, then crop the centre. None fits the whole picture to the input."""
    fit: Fit | None = None
    """This is how a picture of other proportions is fitted. `fitting` says what None means."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    bgr: bool = False
    """The model takes blue first. The mean and std are in the model's order."""
    shrinks: bool = False
    """`optimize` put a crop and a resize in front of the model, so frames go straight to their result."""
    cut_to: tuple[int, int] | None = Field(default=None, exclude=True)
    """A picture that stands for a camera's frame is first cut to the proportions of this height and width."""


class Preprocessing(OutputMeaning, _PictureSteps):
    """Files store the picture's steps, the outputs' meaning and `trained_on` as this one flat record."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    trained_on: tuple[str, ...] = ()
    """edgepack trained on the unsplit data of these digests, so `eval` scores only what was held out."""

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: Callable[[Preprocessing], dict[str, Any]]) -> dict[str, Any]:
        optional = ("fit", "task", "bgr", "shrinks", "trained_on", "keypoint_shape", *ANCHOR_PARTS)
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
