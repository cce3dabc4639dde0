"""One model, built by edgepack, for Python programs on the board. Needs NumPy and the library beside it.

with Model() as model:
    y = model(x)
"""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from pathlib import Path

import numpy as np

LIBRARY = Path(__file__).with_name("libedgepack_model.so")


class _Tensor(ctypes.Structure):
    _fields_ = (("rank", ctypes.c_int32), ("shape", ctypes.c_int64 * 8), ("size", ctypes.c_size_t))


def _shapes(library: ctypes.CDLL, kind: str) -> list[tuple[int, ...]]:
    describe = library[f"edgepack_{kind}"]
    describe.restype = _Tensor
    tensors = map(describe, range(library[f"edgepack_{kind}_count"]()))
    return [tuple(tensor.shape[: tensor.rank]) for tensor in tensors]


def _pointers(arrays: list[np.ndarray]) -> ctypes.Array:
    return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))


class Model:
    """With 0 threads it takes one for each core of the board's cluster. Calls from several threads queue."""

    def __init__(self, threads: int = 0, library: str | os.PathLike[str] = LIBRARY) -> None:
        if not 0 <= threads <= 256:
            raise ValueError(f"threads is {threads}; choose 1 to 256, or 0 for the board's cores")
        self._library = ctypes.CDLL(os.path.abspath(library), use_errno=True)
        self._library.edgepack_load.restype = ctypes.c_void_p
        self.input_shapes = _shapes(self._library, "input")
        self.output_shapes = _shapes(self._library, "output")
        self._handle = ctypes.c_void_p(self._library.edgepack_load(threads))
        if not self._handle:
            error = ctypes.get_errno()
            raise OSError(error, f"cannot load the model: {os.strerror(error)}")
        self._lock = threading.Lock()
        self._free = weakref.finalize(self, self._library.edgepack_free, self._handle)
        self._free.atexit = False  # a daemon thread may still be running it

    def __call__(self, *inputs: np.ndarray) -> np.ndarray | tuple[np.ndarray, ...]:
        """The output, or a tuple of several. A batch dimension of 1 may be left off an input."""
        if len(inputs) != len(self.input_shapes):
            raise ValueError(f"the model takes {len(self.input_shapes)} input(s), not {len(inputs)}")
        arrays = [np.asarray(array) for array in inputs]
        for index, array in enumerate(arrays):
            if array.dtype.kind != "f":
                raise ValueError(
                    f"input {index} holds {array.dtype} values, and the model takes floats; scale and "
                    "normalise them as in training, such as (pixels / 255 - mean) / std"
                )
            wanted = self.input_shapes[index]
            if wanted not in (array.shape, (1, *array.shape)):
                raise ValueError(f"input {index} has shape {array.shape}; the model takes {wanted}")
        arrays = [np.asarray(array, np.float32, order="C") for array in arrays]
        outputs = [np.empty(shape, np.float32) for shape in self.output_shapes]
        with self._lock:
            if not self._free.alive:
                raise ValueError("the model is closed")
            self._library.edgepack_run(self._handle, _pointers(arrays), _pointers(outputs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def close(self) -> None:
        with self._lock:
            self._free()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
