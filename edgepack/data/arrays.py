"""Read examples from an .npz file: pixels as uint8, or inputs that are ready for the model as floats."""

import hashlib
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from edgepack.data.parts import assign_parts, part_named
from edgepack.data.samples import Batch, Reader, class_count
from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import Shape
from edgepack.models.pictures import fit_pixels, normalise
from edgepack.util.errors import EdgepackError

_MAX_BYTES = 16 << 30
_KINDS = {"x": "xs?|images?|imgs?|inputs?|features|data", "y": "ys?|labels?|targets?"}


def read_npz(path: Path, number: int | None = None) -> dict[str, tuple[np.ndarray, np.ndarray | None]]:
    """Return each part's inputs and targets. Unsplit data is the part "whole". Nothing is unpickled.

    Of several inputs, `number` picks one: `x1` stands for `x`, and `x1_train` for `x_train`.
    """
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            assert archive.zip
            if sum(entry.file_size for entry in archive.zip.infolist()) > _MAX_BYTES:
                raise EdgepackError(f"{path} unpacks to over {_MAX_BYTES >> 30} GB; use an image folder")
            others = [key for key in archive.files if number is not None and re.match(r"x\d", key)]
            own = [key for key in others if re.match(rf"x{number}(?!\d)", key)]
            if number is not None and not own:
                raise EdgepackError(
                    f"{path} holds no x{number}; for a model of several inputs, save it as "
                    "np.savez(path, x0=first, x1=second, y=labels), or with x0_train, x0_test and so on"
                )
            return _parts(
                path, archive, [key for key in archive.files if key not in others or key in own], bool(own)
            )
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise EdgepackError(
            f"cannot read {path} as an .npz of numeric arrays: {error}; write it with np.savez"
        ) from error


def _meaning(key: str) -> tuple[str, str] | None:
    """Return "x" or "y" and the part, for an array named `x`, `X_train`, `val_labels` or the like."""
    for kind, spellings in _KINDS.items():
        for pattern in (f"(?:{spellings})(.*)", f"(.*?)(?:{spellings})"):
            match = re.fullmatch(pattern, key, re.IGNORECASE)
            if match and (part := part_named(match[1]) if match[1] else "whole"):
                return kind, part
    return None


def _parts(
    path: Path, archive: np.lib.npyio.NpzFile, keys: list[str], numbered: bool
) -> dict[str, tuple[np.ndarray, np.ndarray | None]]:
    plain_keys = {key: re.sub(r"^x\d+", "x", key) if numbered else key for key in keys}
    meanings = {key: meaning for key in keys if (meaning := _meaning(plain_keys[key]))}
    # Beside parts that have names, a plain `x` is what is trained on.
    plain = "train" if any(part != "whole" for _, part in meanings.values()) else "whole"
    xs, ys = (
        assign_parts(
            path, [(key, plain if p == "whole" else p) for key, (k, p) in meanings.items() if k == kind]
        )
        for kind in _KINDS
    )
    remedy = "save it as np.savez(path, x=images, y=labels), or with x_train, y_train, x_test and y_test"
    if not xs or ys.keys() - xs.keys():
        raise EdgepackError(f"{path} holds the arrays {', '.join(archive.files) or '(none)'}; {remedy}")
    parts = {part: (archive[key], archive[ys[part]] if part in ys else None) for part, key in xs.items()}
    for key in sorted(set(keys) - meanings.keys()):
        with suppress(ValueError):  # Pickled objects are no examples.
            other = np.asarray(archive[key])
            for x, y in parts.values():
                like_inputs = other.ndim > 1 and other.shape[1:] == x.shape[1:]
                like_labels = y is None and other.dtype.kind in "iu" and other.shape[:1] == x.shape[:1]
                if like_inputs or like_labels:
                    raise EdgepackError(
                        f"{path} has examples or labels under the unknown name {key}; {remedy}"
                    )
    return parts


class ArrayReader(Reader):
    def __init__(
        self,
        where: str,
        x: np.ndarray,
        y: np.ndarray | None,
        shape: Shape,
        output: Shape,
        steps: Preprocessing,
    ) -> None:
        """`shape` and `output` are the shapes of one example's input and output."""
        if x.ndim < 2 or not len(x):
            raise EdgepackError(
                f"{where}: x has shape {x.shape}; give one example or more along its first axis"
            )
        self.shape, self.steps = shape, steps
        self.x = _pictures(where, x, shape) if x.dtype == np.uint8 else _inputs(where, x, shape)
        self.y = None if y is None else _targets(where, y, len(x), output)
        # A target that is itself a map would have to move with its picture.
        self.augmentable = (
            len(shape) == 3 and self.y is not None and self.y.ndim == 1 and self.y.dtype == np.int64
        )
        if x.dtype == np.uint8:
            self.preprocesses(shape, steps)

    def verify(self, indices: np.ndarray) -> list[str]:
        return []

    def digest(self, indices: np.ndarray) -> bytes:
        return self._arrays_digest

    @cached_property
    def _arrays_digest(self) -> bytes:
        digest = hashlib.sha256(f"{self.x.shape} {self.x.dtype}".encode())
        for array in (self.x,) if self.y is None else (self.x, self.y):
            for start in range(0, len(array), 64):
                digest.update(array[start : start + 64].tobytes())
        return digest.digest()

    def read(self, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        for indices in batches:
            x = self.x[indices]
            if x.dtype == np.uint8:
                if x.shape[1:] != (*self.shape[1:], self.shape[0]) or self.steps.resize:
                    x = np.stack([fit_pixels(item, (1, *self.shape), self.steps) for item in x])
                x = normalise(x, self.steps)
            targets = None if self.y is None else torch.from_numpy(self.y[indices])
            yield torch.from_numpy(np.ascontiguousarray(x, np.float32)), targets


def _pictures(where: str, x: np.ndarray, shape: Shape) -> np.ndarray:
    """Return uint8 pictures as `[N, H, W, C]`, whichever axis their channels were on."""
    x = x[..., None] if x.ndim == 3 else x
    if x.ndim == 4 and len(shape) == 3 and x.size:
        if x.shape[1:] != shape and x.shape[3] in (1, 3, 4):
            return x
        if x.shape[1] in (1, 3, 4):
            return x if x.shape[1:] == (*shape[1:], shape[0]) else x.transpose(0, 2, 3, 1)
    raise EdgepackError(
        f"{where}: x is uint8 of shape {x.shape}, which is not pictures for an input of shape {shape}; "
        "give [N, height, width, 1 or 3], or floats of the input's shape"
    )


def _inputs(where: str, x: np.ndarray, shape: Shape) -> np.ndarray:
    if x.dtype.kind != "f" or x.shape[1:] != shape:
        raise EdgepackError(
            f"{where}: x is {x.dtype} of shape {x.shape}; give pixels as uint8 [N, height, width, channels], "
            f"or normalised inputs as floats of shape [N, {', '.join(map(str, shape))}]"
        )
    if not np.isfinite(x).all():
        raise EdgepackError(f"{where}: x holds NaN or infinity; remove those examples")
    return x


def _targets(where: str, y: np.ndarray, count: int, output: Shape) -> np.ndarray:
    """Return classes as int64 indices, even from a column, floats or one-hot rows, and others as float32."""
    if y.ndim == 0 or len(y) != count or y.dtype.kind not in "iufb" or not np.isfinite(y).all():
        raise EdgepackError(
            f"{where}: y is {y.dtype} of shape {y.shape}; give finite numbers for all {count} examples"
        )
    classes = class_count(output)
    if classes and y.size == count and (y == y.astype(np.int64)).all():
        y = y.reshape(count).astype(np.int64)
        if not 0 <= y.min() <= y.max() < classes:
            raise EdgepackError(
                f"{where}: y runs from {y.min()} to {y.max()}, but the model has {classes} outputs; "
                f"number the classes from 0 to {classes - 1}"
            )
        return y
    if classes and y.shape == (count, classes) and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        return y.argmax(1)
    if y.dtype == np.uint8 and len(output) == 3 and y.size == count * np.prod(output) and y.max() > 1:
        raise EdgepackError(
            f"{where}: y holds uint8 pictures; give floats on the scale of the model's output"
        )
    return y.astype(np.float32 if y.dtype.kind == "f" or y.size == count * np.prod(output) else np.int64)
