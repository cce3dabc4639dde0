"""Run one model that edgepack built, from Python on the board. It needs NumPy and the library beside it.

with Model() as model:
    y = model(x)
    answer = model.answer(pixels, "bgr")
"""

from __future__ import annotations

import ctypes
import errno
import itertools
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_float, c_int, c_int32, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

LIBRARY = Path(__file__).with_name("libedgepack_model.so")
FORMATS = ("rgb", "bgr", "gray", "yuv420", "nv12", "nv21", "yuyv", "rgbx", "bgrx")
COLOURS = ("bt601", "bt709", "bt601-full", "bt709-full")

_NO_TASK, _CLASSIFY, _DETECT, _SEGMENT = range(4)
_PIXEL_BYTES = {"rgb": 3, "bgr": 3, "yuyv": 2, "rgbx": 4, "bgrx": 4}
_PLANAR = ("yuv420", "nv12", "nv21")
_SHAPES = (
    "rgb and bgr are (H, W, 3), rgbx and bgrx (H, W, 4), gray (H, W), yuyv (H, W, 2), "
    "and the rest (H * 3 / 2, W), with even sides"
)
_MAX_STRIDE = 1 << 17


class _Tensor(ctypes.Structure):
    _fields_ = (("rank", c_int32), ("shape", ctypes.c_int64 * 8), ("size", c_size_t))


class _Port(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("type", c_char_p), ("data", c_void_p), ("bytes", c_size_t))


class _Frame(ctypes.Structure):
    _fields_ = (
        *(("format", c_int), ("width", c_int32), ("height", c_int32)),
        *(("planes", c_void_p * 3), ("strides", c_size_t * 3), ("colours", c_int)),
    )


class _Limits(ctypes.Structure):
    _fields_ = (("top", c_int32), ("min_score", c_float), ("overlap", c_float))


class _Item(ctypes.Structure):
    _fields_ = (("index", c_int32), ("label", c_char_p), ("score", c_float), ("box", c_float * 4))


class _Answer(ctypes.Structure):
    _fields_ = (
        *(("task", c_int), ("count", c_int32), ("items", POINTER(_Item)), ("map", POINTER(c_int32))),
        *(("map_width", c_int32), ("map_height", c_int32), ("map_box", c_float * 4)),
        ("keypoints", POINTER(c_float)),
    )


def _is_pillows(picture: Any) -> bool:
    return hasattr(picture, "getbands")


def _pixels(picture: Any, format: str | None) -> tuple[np.ndarray, str]:
    if _is_pillows(picture):
        if picture.mode[0] in "IF" or format not in (None, "rgb"):
            raise ValueError("give a Pillow image of 8 bits a channel, and no format: it knows its own")
        from PIL import ImageOps

        picture = ImageOps.exif_transpose(picture)
        mode = "L" if picture.mode == "L" else "RGB"
        picture = picture if picture.mode == mode else picture.convert(mode)
        format = "gray" if mode == "L" else "rgb"
    pixels = np.asarray(picture)
    if pixels.dtype != np.uint8:
        raise ValueError(f"the picture holds {pixels.dtype} values; give uint8, or a Pillow image")
    if format not in FORMATS:
        raise ValueError(f"state the pixels' format, one of {', '.join(FORMATS)}; OpenCV's is bgr")
    return pixels, format


def _side(name: str, given: int | None, stored: int) -> int:
    if given is not None and not 1 <= given <= stored:
        raise ValueError(f"{name} is {given}, and the array has room for {stored}; give the picture's own")
    return min(stored if given is None else given, 1 << 30)


def _frame(
    picture: Any, format: str | None, colours: str, width: int | None, height: int | None
) -> tuple[_Frame, np.ndarray]:
    """Return a frame and the array that it points into. Padded rows, as of a crop, are not copied."""
    pixels, format = _pixels(picture, format)
    if colours not in COLOURS:
        raise ValueError(f"colours is {colours!r}; choose one of {', '.join(COLOURS)}")
    shape, depth = pixels.shape, _PIXEL_BYTES.get(format, 1)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    is_planar, rows, columns = format in _PLANAR, *(*shape, 0, 0)[:2]
    if pixels.shape[2:] != (depth,) or (is_planar and rows % 3) or (format in FORMATS[3:7] and columns % 2):
        raise ValueError(f"the picture has shape {shape}; {_SHAPES}")
    has_rows = pixels[:1].flags.c_contiguous and columns * depth <= pixels.strides[0] <= _MAX_STRIDE
    if format == "yuv420" and has_rows and pixels.strides[0] > columns:
        raise ValueError(
            f"the picture was cut from a wider array, which shears its U and V; give all of that array, "
            f"and width={columns}"
        )
    pixels = pixels if has_rows else np.ascontiguousarray(pixels)
    stride, rows = pixels.strides[0] if has_rows else columns * depth, rows * 2 // 3 if is_planar else rows
    frame = _Frame(FORMATS.index(format), _side("width", width, columns), _side("height", height, rows))
    frame.planes[0], frame.strides[0], frame.colours = pixels.ctypes.data, stride, COLOURS.index(colours)
    if is_planar:
        frame.planes[1] = pixels.ctypes.data + rows * stride
        frame.planes[2] = pixels.ctypes.data + rows * stride * 5 // 4
    return frame, pixels


def _plain(answer: _Answer, keypoints: int) -> dict[str, Any]:
    items = []
    for item in answer.items[: answer.count]:
        label = None if item.label is None else item.label.decode()
        box = {"box": item.box[:]} if answer.task == _DETECT else {}
        items.append({"index": item.index, "label": label, "score": item.score, **box})
    if keypoints and items:
        points = np.ctypeslib.as_array(answer.keypoints, (len(items), keypoints, 3)).tolist()
        items = [{**item, "keypoints": points[number]} for number, item in enumerate(items)]
    plain: dict[str, Any] = {"boxes" if answer.task == _DETECT else "classes": items}
    if answer.task == _SEGMENT:
        cells = np.ctypeslib.as_array(answer.map, (answer.map_height, answer.map_width))
        plain.update(map=cells.copy(), map_box=answer.map_box[:])
    return plain


def _shapes(library: ctypes.CDLL, kind: str) -> list[tuple[int, ...]]:
    describe = library[f"edgepack_{kind}"]
    describe.restype = _Tensor
    tensors = map(describe, range(library[f"edgepack_{kind}_count"]()))
    return [tuple(tensor.shape[: tensor.rank]) for tensor in tensors]


def _pointers(arrays: list[np.ndarray]) -> ctypes.Array:
    return (c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))


_MODELS: weakref.WeakSet[Model] = weakref.WeakSet()


def _unlock_in_child() -> None:
    """Renew the locks after a fork, since a thread that held one does not exist in the child."""
    for model in _MODELS:
        model._lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)


class Model:
    """With 0 threads it takes one for each core of the board's cluster. Calls from several threads queue."""

    def __init__(self, threads: int = 0, library: str | os.PathLike[str] = LIBRARY) -> None:
        if not 0 <= threads <= 256:
            raise ValueError(f"threads is {threads}; choose 1 to 256, or 0 for the board's cores")
        self._library = ctypes.CDLL(os.path.abspath(library), use_errno=True)
        self.input_shapes = _shapes(self._library, "input")
        self.output_shapes = _shapes(self._library, "output")
        is_recent = hasattr(self._library, "edgepack_label")  # An earlier release's has neither function.
        self.keypoint_count: int = self._call("keypoint_count", c_int) if is_recent else 0
        names = (self._call("label", c_char_p, index) for index in itertools.count())
        self.labels = [name.decode() for name in iter(names.__next__, None)] if is_recent else []
        self._handle = c_void_p(self._call("load", c_void_p, threads))
        if not self._handle:
            error = ctypes.get_errno()
            cause = self._call("cpu_error", c_char_p).decode() if error == errno.ENOEXEC else None
            raise OSError(error, f"cannot load the model: {cause or os.strerror(error)}")
        self._lock = threading.Lock()
        _MODELS.add(self)
        self._free = weakref.finalize(self, self._library.edgepack_free, self._handle)
        self._free.atexit = False  # a daemon thread may still be running it

    @property
    def input_names(self) -> list[str]:
        with self._held():
            return [port.name.decode() for port in self._ports("input")]

    @property
    def output_names(self) -> list[str]:
        with self._held(), self._output_ports() as ports:
            return [port.name.decode() for port in ports]

    def __call__(
        self,
        *inputs: Any,
        format: str | None = None,
        colours: str = "bt601",
        width: int | None = None,
        height: int | None = None,
    ) -> np.ndarray | tuple[np.ndarray, ...]:
        """Return the output, or a tuple of several. A batch dimension of 1 may be left off an input.

        A Pillow image, or uint8 pixels with their `format`, is resized and normalised first. `width` and
        `height` are the picture's, in an array whose rows or planes are padded.
        """
        if len(inputs) != len(self.input_shapes):
            raise ValueError(f"the model takes {len(self.input_shapes)} input(s), not {len(inputs)}")
        is_picture = format is not None or any(map(_is_pillows, inputs))
        if not is_picture and (width, height) != (None, None):
            raise ValueError("width and height are for pixels; state their format too")
        arrays = [] if is_picture else [self._checked(*each) for each in enumerate(inputs)]
        outputs = [np.empty(shape, np.float32) for shape in self.output_shapes]
        with self._held():
            if is_picture:
                with self._output_ports() as ports:
                    self._run_frame(*_frame(inputs[0], format, colours, width, height), None)
                    for index, port in enumerate(ports):
                        ctypes.memmove(outputs[index].ctypes.data, port.data, outputs[index].nbytes)
            elif self._library.edgepack_run(self._handle, _pointers(arrays), _pointers(outputs)):
                raise ValueError("the model has an input or output that is not float32")
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def answer(
        self,
        picture: Any,
        format: str | None = None,
        *,
        colours: str = "bt601",
        width: int | None = None,
        height: int | None = None,
        top: int | None = None,
        min_score: float | None = None,
        overlap: float | None = None,
    ) -> dict[str, Any]:
        """Return the `classes`, `boxes` or `map` of a Pillow image, or of uint8 pixels in one of FORMATS."""
        limits = self._call("default_limits", _Limits)
        limits.top = limits.top if top is None else max(0, min(top, 1 << 30))
        limits.min_score = limits.min_score if min_score is None else min_score
        limits.overlap = limits.overlap if overlap is None else overlap
        with self._held():
            answer = self._run_frame(*_frame(picture, format, colours, width, height), ctypes.byref(limits))
            if answer.task == _NO_TASK:
                raise ValueError(
                    "the model does not say what its outputs mean; call it, or build it with --task"
                )
            return _plain(answer, self.keypoint_count)

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        function = getattr(self._library, f"edgepack_{name}")
        function.restype = result
        return function(*arguments)

    @contextmanager
    def _held(self) -> Iterator[None]:
        with self._lock:
            if not self._free.alive:
                raise ValueError("the model is closed")
            yield

    def _ports(self, kind: str) -> list[_Port]:
        count = self._call(f"{kind}_count", c_int)
        return [self._call(f"{kind}_port", _Port, self._handle, index) for index in range(count)]

    @contextmanager
    def _output_ports(self) -> Iterator[list[_Port]]:
        """Lend the ports. Only within the block does a frame give a detector's whole outputs."""
        try:
            yield self._ports("output")
        finally:
            if hasattr(self._library, "edgepack_release_outputs"):  # An earlier release's skips nothing.
                self._call("release_outputs", None, self._handle)

    def _checked(self, index: int, given: Any) -> np.ndarray:
        array, wanted = np.asarray(given), self.input_shapes[index]
        if array.dtype.kind != "f":
            raise ValueError(
                f"input {index} holds {array.dtype} values, and the model takes floats; scale and normalise "
                'them as in training, or state the format of pixels, as in model(pixels, format="rgb")'
            )
        if wanted not in (array.shape, (1, *array.shape)):
            raise ValueError(f"input {index} has shape {array.shape}; the model takes {wanted}")
        return np.asarray(array, np.float32, order="C")

    def _run_frame(self, frame: _Frame, _alive: np.ndarray, limits: Any) -> _Answer:
        answer = self._call("run_frame", POINTER(_Answer), self._handle, ctypes.byref(frame), limits)
        if not answer:
            kind = MemoryError if ctypes.get_errno() == errno.ENOMEM else ValueError
            raise kind(
                f"cannot take the picture: {self._call('frame_error', c_char_p, self._handle).decode()}"
            )
        return answer.contents

    def close(self) -> None:
        with self._lock:
            self._free()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
