"""Turn a deployment's outputs into files, and into a classifier's top predictions."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from edgepack.formats.preprocessing import Preprocessing
from edgepack.formats.record import Frame, Prediction
from edgepack.models.model import Model
from edgepack.models.preprocessing import for_pixels
from edgepack.util.errors import EdgepackError

_IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".bmp": "BMP", ".webp": "WEBP"}


def output_paths(
    paths: Sequence[Path], shapes: Sequence[Sequence[int]], model: Model | None = None
) -> list[Path]:
    """Return a path for each output, checked against its shape. One path for several outputs is numbered."""
    if len(paths) == 1 and len(shapes) > 1:
        paths = [paths[0].with_stem(f"{paths[0].stem}-{index}") for index in range(len(shapes))]
    if paths and len(paths) != len(shapes):
        raise EdgepackError(
            f"--save-output names {len(paths)} files, and the model has {len(shapes)} outputs; "
            "give one, or one for each"
        )
    for path, shape in zip(paths, shapes, strict=False):
        suffix = path.suffix.lower()
        if suffix != ".npy" and suffix not in _IMAGE_FORMATS:
            raise EdgepackError(
                f"cannot save an output as {path}; end the name in .npy, {', '.join(_IMAGE_FORMATS)}"
            )
        if suffix != ".npy" and not (len(shape) == 4 and shape[0] == 1 and shape[1] in (1, 3)):
            raise EdgepackError(
                f"cannot save an output of shape {tuple(shape)} as the image {path}, which takes "
                "(1, 1 or 3, height, width); save it as .npy"
            )
        if suffix != ".npy" and model and _is_picture(shape, model.input_shapes[0]):
            for_pixels(model)
    return list(paths)


def _is_picture(shape: Sequence[int], input_shape: Sequence[int]) -> bool:
    """Return whether an output is a picture, unlike the one-channel mask or depth map of a colour input."""
    return len(input_shape) != 4 or shape[1] > 1 or input_shape[1] == 1


def encode_output(
    output: np.ndarray, path: Path, preprocessing: Preprocessing | None, input_shape: Sequence[int] = ()
) -> bytes:
    """Return an output as the bytes of an .npy file, or of an image on the scale of the model's input."""
    buffer = io.BytesIO()
    if path.suffix.lower() == ".npy":
        np.save(buffer, output)
        return buffer.getvalue()
    pixels, steps = output[0].transpose(1, 2, 0), preprocessing or Preprocessing()
    if steps.mean and steps.std and _is_picture(output.shape, input_shape):
        if max(len(steps.mean), len(steps.std)) in (1, pixels.shape[2]):
            pixels = pixels * np.array(steps.std) + np.array(steps.mean)
        pixels = pixels[..., ::-1] if steps.bgr else pixels
    values = np.rint(np.clip(pixels, 0, 1) * 255).astype(np.uint8)
    image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    image.save(buffer, _IMAGE_FORMATS[path.suffix.lower()], quality=95)
    return buffer.getvalue()


def predictions(frame: Frame | None, output: np.ndarray, classes: Sequence[str] | None) -> list[Prediction]:
    """Return the program's own predictions if it was given pixels, and else those of the output."""
    if frame is None:
        return top_predictions(output, classes)
    found = frame.found if frame.task == "classify" else []
    return [Prediction(label=each.name, probability=each.score) for each in found]


def top_predictions(output: np.ndarray, classes: Sequence[str] | None, most: int = 5) -> list[Prediction]:
    """Return the top classes of the batch's first item, or none unless there is a score for each class."""
    if not classes or output.ndim < 2 or output[0].size != len(classes) or not np.isfinite(output).all():
        return []
    scores = output[0].ravel().astype(np.float64)
    # Unless the model ends in a softmax of its own.
    if scores.min() < 0 or abs(scores.sum() - 1) > 1e-3:
        scores = np.exp(scores - scores.max())
        scores /= scores.sum()
    return [
        Prediction(label=classes[index], probability=scores[index]) for index in np.argsort(-scores)[:most]
    ]
