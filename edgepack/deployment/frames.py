"""Give a deployment's picture to the program as a frame, to be resized, answered and timed end to end."""

import base64
import io
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, ValidationError

from edgepack.boards.runner import Job, Result
from edgepack.formats.bundle import Manifest
from edgepack.formats.record import Box, Found, Frame
from edgepack.models.inputs import picture_shape
from edgepack.models.model import Model
from edgepack.models.pictures import upright_pixels
from edgepack.report.answer import colour_of
from edgepack.util.dtype import DType
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath
from edgepack.util.progress import note

MAX_SIDE = 8192  # EDGEPACK_MAX_SIDE
_PIXELS = DType("uint8", 8, "uint8", "uint8", 1)
_SHOWN_SIDE = 640


class _Map(BaseModel):
    width: int
    height: int
    box: Box
    runs: list[tuple[int, Annotated[int, Field(gt=0, le=MAX_SIDE**2)]]]


class _Answer(BaseModel):
    classes: list[Found] = []
    boxes: list[Found] = []
    map: _Map | None = None


def frame_pixels(model: Model, inputs: Sequence[Any]) -> np.ndarray | None:
    """Return the only input's pixels `[height, width, channels]`, if a program can take them as they are."""
    path: StrPath | None = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], str | Path) else None
    if path is None or Path(path).suffix.lower() in (".npy", ".npz") or not (shape := picture_shape(model)):
        return None
    pixels = upright_pixels(Path(path).expanduser(), shape[1])
    if pixels.dtype == np.uint8 and max(pixels.shape) <= MAX_SIDE:
        return pixels
    note(
        f"{path} is resized here, not by the program, which takes 8 bits and up to {MAX_SIDE} pixels a side."
    )
    return None


def frame_job(job: Job, pixels: np.ndarray) -> Job:
    return replace(job, inputs=[pixels], input_dtypes=[_PIXELS])


def describe_frame(pixels: np.ndarray, manifest: Manifest, result: Result) -> Frame:
    """Return a frame's record. The first two calls preprocess it, and the last one makes the answer."""
    frame = Frame(
        width=pixels.shape[1],
        height=pixels.shape[0],
        latency_ms=statistics.median(result.samples_ms),
        preprocessing_ms=sum(result.kernel_ms[:2]),
        answer_ms=result.kernel_ms[-1],
    )
    if manifest.random_weights or not manifest.task:
        return frame
    try:
        answer = _Answer.model_validate(result.answer)
    except ValidationError as error:
        raise EdgepackError("the program's answer cannot be read; build it again") from error
    found = answer.boxes or answer.classes
    return frame.model_copy(
        update={"task": manifest.task, "found": found, "jpeg": _shown(pixels, answer.map)}
    )


def _shown(pixels: np.ndarray, classes: _Map | None) -> str:
    """Return a small JPEG of the picture in base64, tinted by class."""
    image = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels).convert("RGB")
    image.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
    if classes:
        colours = np.array([colour_of(index) for index, _ in classes.runs], np.uint8)
        cells = colours.repeat([count for _, count in classes.runs], 0).reshape(
            classes.height, classes.width, 3
        )
        scales = (image.width / pixels.shape[1], image.height / pixels.shape[0]) * 2
        left, top, right, bottom = (
            round(edge * scale) for edge, scale in zip(classes.box, scales, strict=True)
        )
        tint = Image.fromarray(cells).resize(
            (max(right - left, 1), max(bottom - top, 1)), Image.Resampling.NEAREST
        )
        image.paste(tint, (left, top), Image.new("L", tint.size, 140))
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
