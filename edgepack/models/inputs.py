"""Read a model's inputs from .npy files and pictures."""

import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import Shape, channels_first
from edgepack.models.input_drift import refuse_stored_guess
from edgepack.models.model import Model
from edgepack.models.pictures import normalise, read_pixels
from edgepack.models.preprocessing import for_pixels
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath

_MAX_HEADER_BYTES = 1 << 14


RAW_PIXELS = Preprocessing(mean=(0,), std=(1 / 255,))
"""This leaves pixel values as they are, from 0 to 255, for a model whose input is bytes."""


def picture_shape(model: Model) -> Shape | None:
    """Return the batch, channels, height and width of the model's only input, or None if it is no picture."""
    shape = channels_first(model.input_shapes[0])
    return shape if len(model.input_shapes) == 1 and len(shape) == 4 and shape[1] in (1, 3, 4) else None


def picture_input(model: Model, pixels: np.ndarray, number: int = 0) -> np.ndarray:
    """Normalise pixels `[..., height, width, channels]` of the right size into the model's input `number`."""
    array, shape = normalise(pixels, for_pixels(model)), model.input_shapes[number]
    return array if channels_first(shape) == shape else np.moveaxis(array, -3, -1)


def takes_pixels(model: Model) -> bool:
    steps = model.preprocessing
    return bool(
        steps and steps.mean and set(steps.mean) == {0} and set(steps.std or ()) == set(RAW_PIXELS.std or ())
    )


def read_inputs(model: Model, paths: Sequence[StrPath] | None = None) -> list[np.ndarray]:
    """Return a float32 array for each input of the model, from its file, or without files as seeded noise.

    A single sample fills the whole batch. The inputs that nothing reads need no files.
    """
    shapes = model.input_shapes
    if not paths:
        generator = np.random.default_rng(0)
        noise = [generator.standard_normal(shape, dtype=np.float32) for shape in shapes]
        return [(128 + 64 * noise[0]).round().clip(0, 255), *noise[1:]] if takes_pixels(model) else noise
    numbers = list(range(len(shapes)))
    if len(paths) < len(shapes):
        numbers = [number for number in numbers if model.graph.consumers[model.graph.inputs[number]]]
    if len(paths) != len(numbers):
        raise EdgepackError(
            f"{model.name} takes {len(shapes)} input(s), not {len(paths)}; give one --input each"
        )
    arrays = [np.zeros(shape, np.float32) for shape in shapes]
    for path, number in zip(map(Path, map(os.path.expanduser, paths)), numbers, strict=True):
        shape = shapes[number]
        if path.suffix.lower() in (".npy", ".npz"):
            array = read_array(path, shape, takes_pixels(model))
            refuse_raw_pixels(array.reshape(-1, *shape[1:]) if len(shape) == 4 else array, model, path)
        else:
            array = picture_input(
                model, read_pixels(path, channels_first(shape), model.preprocessing), number
            )
            if shapes == [channels_first(shape)]:
                refuse_stored_guess(model, array)
        arrays[number][...] = array
    return arrays


def refuse_raw_pixels(inputs: np.ndarray, model: Model, where: object) -> None:
    """Raise if the values look like raw pixels, and the model's preprocessing gives nothing that large."""
    steps = model.preprocessing
    if steps and steps.mean and steps.std and inputs.ndim == 4:
        most = max(1 - min(steps.mean), max(steps.mean)) / min(steps.std)
        if inputs.min() >= 0 and inputs.max() > 10 * most:
            raise EdgepackError(
                f"{where} has values from {inputs.min():g} to {inputs.max():g}, which look like raw pixels, "
                f"and {model.name} takes none above {most:.3g}; normalise them, or give pictures"
            )


def read_array(path: Path, shape: Shape, allow_bytes: bool = False) -> np.ndarray:
    """Read an .npy of this shape, or of one sample, as float32. Bytes are refused unless `allow_bytes`."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            # The header is checked before anything is allocated. Its own length is a claim too.
            head = io.BytesIO(file.read(_MAX_HEADER_BYTES))
            old = npy.read_magic(head) == (1, 0)
            stored, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(head)
            _check_header(path, stored, dtype, shape, allow_bytes)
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


def _check_header(path: Path, stored: Shape, dtype: np.dtype, shape: Shape, allow_bytes: bool) -> None:
    if stored not in (shape, shape[1:], (1, *shape[1:])):
        channels_last = len(shape) == 4 and stored[-3:] == (*shape[2:], shape[1])
        remedy = "move the channels in front of the height" if channels_last else "resize it, or set --shape"
        raise EdgepackError(f"{path} has shape {list(stored)}, but the model takes {list(shape)}; {remedy}")
    # Unsigned bytes are nearly always raw pixels, which the model would take for normalised values.
    if dtype.kind not in "fib" and not (allow_bytes and dtype == np.uint8):
        raise EdgepackError(
            f"{path} holds {dtype} values; save the input as floats, normalised as the model expects, "
            "or give the picture itself"
        )
