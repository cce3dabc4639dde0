"""A model's inputs, from .npy files and pictures."""

import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from edgepack.graph.graph import Shape
from edgepack.models.misfit import refuse_stored_guess
from edgepack.models.model import Model
from edgepack.models.pictures import normalise, read_pixels
from edgepack.models.preprocessing import for_pixels
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath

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
            refuse_raw_pixels(array.reshape(-1, *shape[1:]) if len(shape) == 4 else array, model, path)
        else:
            array = normalise(read_pixels(path, shape, model.preprocessing), for_pixels(model))
            if len(shapes) == 1:
                refuse_stored_guess(model, array)
        arrays.append(np.array(np.broadcast_to(array, shape), order="C"))
    return arrays


def picture_shape(model: Model) -> Shape | None:
    """As NCHW, if the model's only input has the shape of a picture, with its channels first or last."""
    if len(model.input_shapes) != 1 or len(shape := model.input_shapes[0]) != 4:
        return None
    if shape[1] in (1, 3, 4):
        return shape
    return (shape[0], shape[3], *shape[1:3]) if shape[3] in (1, 3, 4) else None


def refuse_raw_pixels(inputs: np.ndarray, model: Model, where: object) -> None:
    """Values from 0 to 255, for a model whose preprocessing gives nothing of that size."""
    steps = model.preprocessing
    if steps and steps.mean and steps.std and inputs.ndim == 4:
        most = max(1 - min(steps.mean), max(steps.mean)) / min(steps.std)
        if inputs.min() >= 0 and inputs.max() > 10 * most:
            raise EdgepackError(
                f"{where} has values from {inputs.min():g} to {inputs.max():g}, which look like raw pixels, "
                f"and {model.name} takes none above {most:.3g}; normalise them, or give pictures"
            )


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
