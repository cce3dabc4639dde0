"""A model's inputs, from .npy files and pictures."""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib import format as npy
from PIL import ExifTags, Image, ImageOps

from edgepack.errors import EdgepackError
from edgepack.files import StrPath
from edgepack.models.graph import Shape
from edgepack.models.preprocessing import Preprocessing, for_pixels

if TYPE_CHECKING:
    from edgepack.models.model import Model

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_MAX_HEADER_BYTES = 1 << 14


def read_inputs(model: Model, paths: Sequence[StrPath] | None = None) -> list[np.ndarray]:
    """One float32 array for each input of the model: from its file, or seeded noise if no files are given.

    A single sample fills the whole batch.
    """
    shapes = model.input_shapes
    if not paths:
        generator = np.random.default_rng(0)
        return [generator.standard_normal(shape, dtype=np.float32) for shape in shapes]
    if len(paths) != len(shapes):
        raise EdgepackError(
            f"{model.name} takes {len(shapes)} input(s), not {len(paths)}; give one --input each"
        )
    arrays = []
    for path, shape in zip(map(Path, map(os.path.expanduser, paths)), shapes, strict=True):
        if path.suffix.lower() in (".npy", ".npz"):
            array = read_array(path, shape)
        else:
            array = normalise(read_pixels(path, shape, model.preprocessing), for_pixels(model))
        arrays.append(np.array(np.broadcast_to(array, shape), order="C"))
    return arrays


def read_array(path: Path, shape: Shape) -> np.ndarray:
    """An .npy file of this shape, or of one sample of it, as float32."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            # The header is checked before anything is allocated. Its own length is a claim too.
            head = io.BytesIO(file.read(_MAX_HEADER_BYTES))
            old = npy.read_magic(head) == (1, 0)
            stored, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(head)
            _check_header(path, stored, dtype, shape)
            file.seek(0)
            array = npy.read_array(file, allow_pickle=False).astype(np.float32)
            if file.read(1):
                raise EdgepackError(f"{path} goes on after its array; write one array with numpy.save")
    except OSError as error:
        raise EdgepackError(f"cannot read {path}: {error.strerror}; check the path") from error
    except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
        raise EdgepackError(
            f"{path} is truncated, damaged, or not an .npy file; write one array with numpy.save"
        ) from error
    if not np.isfinite(array).all():
        raise EdgepackError(f"{path} holds NaN or values beyond float32; an input must be finite")
    return array


def _check_header(path: Path, stored: Shape, dtype: np.dtype, shape: Shape) -> None:
    if stored not in (shape, shape[1:], (1, *shape[1:])):
        channels_last = len(shape) == 4 and stored[-3:] == (*shape[2:], shape[1])
        remedy = "move the channels in front of the height" if channels_last else "resize it, or set --shape"
        raise EdgepackError(f"{path} has shape {list(stored)}, but the model takes {list(shape)}; {remedy}")
    # Unsigned bytes are nearly always raw pixels, which the model would take for normalised values.
    if dtype.kind not in "fi":
        raise EdgepackError(
            f"{path} holds {dtype} values; save the input as floats, normalised as the model expects, "
            "or give the picture itself"
        )


def read_pixels(path: StrPath, shape: Shape, preprocessing: Preprocessing | None = None) -> np.ndarray:
    """A picture file as uint8 `[height, width, channels]`: upright, and at the size of an NCHW `shape`."""
    with _picture(path) as image:
        if image.mode == "F":
            raise EdgepackError(f"{path} has floating-point pixels of unknown range; give an .npy")
        return fit_picture(ImageOps.exif_transpose(image), shape, preprocessing)


def picture_size(path: StrPath) -> tuple[int, int]:
    """Its height and width when upright."""
    with _picture(path) as image:
        # Pillow turns a TIFF as it opens it. Orientations 5 to 8 are those with a quarter turn.
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size if turned else (image.height, image.width)


@contextmanager
def _picture(path: StrPath) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise EdgepackError(
            f"cannot read {path} as a picture: {cause}; give a JPEG, a PNG or an .npy"
        ) from error


def fit_picture(image: Image.Image, shape: Shape, preprocessing: Preprocessing | None = None) -> np.ndarray:
    """As uint8 `[height, width, channels]` for an NCHW `shape`. Alpha is dropped, as in torchvision."""
    if len(shape) != 4 or shape[1] not in _MODES:
        raise EdgepackError(f"an input of shape {list(shape)} cannot come from a picture; give an .npy")
    _, channels, height, width = shape
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    preprocessing = preprocessing or Preprocessing()
    box = _centre(image.size, (width, height), preprocessing.resize) if preprocessing.resize else None
    method = Image.Resampling[preprocessing.interpolation.upper()]
    fitted = image.convert(_MODES[channels]).resize((width, height), method, box)
    return np.array(fitted).reshape(height, width, channels)


def _centre(size: tuple[int, int], crop: tuple[int, int], shorter: int) -> tuple[float, float, float, float]:
    """What is left of a picture by scaling its shorter side and cropping, as torchvision rounds it."""
    scale = max(shorter / min(size), crop[0] / size[0], crop[1] / size[1])
    starts, ends = [], []
    for side, kept in zip(size, crop, strict=True):
        scaled = max(int(side * scale + 1e-6), kept)
        start = round((scaled - kept) / 2)
        starts.append(start * side / scaled)
        ends.append((start + kept) * side / scaled)
    return starts[0], starts[1], ends[0], ends[1]


def normalise(pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """From uint8 `[..., height, width, channels]` to float32 `[..., channels, height, width]`."""
    assert preprocessing.normalises
    mean, std = np.array(preprocessing.mean, np.float32), np.array(preprocessing.std, np.float32)
    if not {len(mean), len(std)} <= {1, pixels.shape[-1]}:
        raise EdgepackError(f"the model's mean and std do not fit its {pixels.shape[-1]} input channel(s)")
    return np.moveaxis((pixels.astype(np.float32) / 255 - mean) / std, -1, -3)
