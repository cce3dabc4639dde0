"""Write LiteRT's operators on pictures, and those with weights, in the graph's vocabulary."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from math import floor, prod
from typing import Any

import numpy as np
import tflite
from torch import Tensor

from edgepack.graph.vocabulary import Unsupported, require
from edgepack.graph.writer import Value
from edgepack.importers.litert.layout import CHANNELS_FIRST, Content, Held, LayoutBuilder
from edgepack.importers.litert.schema import Operator
from edgepack.importers.resampling import depth_to_space, resampled, space_to_depth

_MAX_SIDE = 1 << 14
_FUSED = tflite.ActivationFunctionType
FUSED_BOUNDS = {
    _FUSED.NONE: (None, None),
    _FUSED.RELU: (0, None),
    _FUSED.RELU_N1_TO_1: (-1, 1),
    _FUSED.RELU6: (0, 6),
}


def numbers(given: Content, what: str) -> list[Any]:
    """Return the numbers of an input that must be known before the model runs."""
    if not isinstance(given, Tensor):
        raise Unsupported(f"a dynamic shape: its {what} are computed from the input's values")
    require(given.numel() <= _MAX_SIDE, f"it has too many {what}")
    return given.flatten().tolist()


def activated(b: LayoutBuilder, op: Operator, x: Value) -> Value:
    kind = op.option("FusedActivationFunction")
    require(kind in FUSED_BOUNDS, "its fused activation is no ReLU")
    return b.clamp(x, *FUSED_BOUNDS[kind])


def _pair(op: Operator, name: str) -> list[int]:
    return [op.option(name.format(side)) for side in "HW"]


def window_padding(
    op: Operator, size: Sequence[int], kernel: Sequence[int], dilation: Sequence[int]
) -> list[int]:
    """Return the padding of a window on a map of this size. An odd pixel goes at the end."""
    if op.option("Padding") == tflite.Padding.VALID:
        return [0] * 4
    spans = zip(size, kernel, _pair(op, "Stride{}"), dilation, strict=True)
    totals = [max(0, (-(-n // s) - 1) * s + d * (k - 1) + 1 - n) for n, k, s, d in spans]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def _weights(b: LayoutBuilder, op: Operator, weight: Content, *axes: int) -> Tensor:
    if not isinstance(weight, Tensor):
        raise Unsupported("its weights are computed from the input")
    is_hybrid = any(x and x.dtype == "float32" and x.data is None for x in op.inputs)
    require(
        not (is_hybrid and op.inputs[1] and op.inputs[1].dtype == "uint8"),
        "it has uint8 weights for a float input, which converters before 2019 wrote; convert it again",
    )
    return b.derived(weight, weight.permute(axes))


def _convolution(
    axes: Sequence[int], b: LayoutBuilder, op: Operator, x: Content, weight: Content, bias: Any = None
) -> Held:
    image, filters = b.arranged(x, CHANNELS_FIRST), _weights(b, op, weight, *axes)
    dilation = _pair(op, "Dilation{}Factor")
    if isinstance(bias, Tensor) and not bias.any():  # The file gives every layer a bias.
        bias = None
    y = b.convolution(
        "conv2d",
        image,
        {"weight": filters, "bias": bias},
        stride=_pair(op, "Stride{}"),
        padding=window_padding(op, image.shape[2:], filters.shape[2:], dilation),
        dilation=dilation,
        groups=image.shape[1] // filters.shape[1],
        padding_mode="zeros",
    )
    return Held(activated(b, op, y), CHANNELS_FIRST)


def _transposed(
    b: LayoutBuilder, op: Operator, shape: Content, weight: Content, x: Content, bias: Any = None
) -> Held:
    image, filters = b.arranged(x, CHANNELS_FIRST), _weights(b, op, weight, 3, 0, 1, 2)
    size, stride = numbers(shape, "sizes")[1:3], _pair(op, "Stride{}")
    before = window_padding(op, size, filters.shape[2:], [1, 1])[:2]
    spans = zip(size, image.shape[2:], filters.shape[2:], stride, before, strict=True)
    missing = [out - ((n - 1) * s + k - 2 * p) for out, n, k, s, p in spans]
    y = b.emit(
        "conv_transpose2d",
        image,
        tensors={"weight": filters, "bias": bias},
        stride=stride,
        padding=before * 2,
        output_padding=[max(0, count) for count in missing],
        dilation=[1, 1],
        groups=1,
    )
    y = b.pad(y, [0] * 4, [0, 0, *(min(0, count) for count in missing)], "constant", 0)
    return Held(activated(b, op, y), CHANNELS_FIRST)


def _fully_connected(b: LayoutBuilder, op: Operator, x: Content, weight: Content, bias: Any = None) -> Held:
    require(not op.option("WeightsFormat") and weight.ndim == 2, "its weights are no plain matrix")
    rows = b.arranged(x) if op.option("KeepNumDims") else b.reshaped(x, (-1, weight.shape[1])).value
    if isinstance(weight, Held):
        y = b.matmul(rows, b.arranged(weight, (1, 0)), None if bias is None else b.arranged(bias))
    else:
        y = b.emit("linear", rows, tensors={"weight": _weights(b, op, weight, 0, 1), "bias": bias})
    return Held.as_it_is(activated(b, op, y))


def _batch_matmul(b: LayoutBuilder, op: Operator, x: Content, y: Content) -> Held:
    def order(each: Content, swaps: bool) -> tuple[int, ...]:
        *batch, row, column = range(each.ndim)
        return (*batch, column, row) if swaps else (*batch, row, column)

    left, axes = b.arranged(x, order(x, op.option("AdjX"))), order(y, op.option("AdjY"))
    right = b.derived(y, y.permute(axes)) if isinstance(y, Tensor) else b.arranged(y, axes)
    return Held.as_it_is(b.matmul(left, right))


def _pool(kind: str, b: LayoutBuilder, op: Operator, x: Content) -> Held:
    image, kernel = b.arranged(x, CHANNELS_FIRST), [op.option("FilterHeight"), op.option("FilterWidth")]
    padding = window_padding(op, image.shape[2:], kernel, [1, 1])
    if tuple(kernel) == image.shape[2:] and not any(padding):
        y = b.emit(f"adaptive_{kind}", image, shape=(*image.shape[:2], 1, 1))
    else:
        own: dict[str, Any] = {"dilation": [1, 1]}
        if kind == "avg_pool2d":
            own = {"count_include_pad": False, "divisor": None}
        stride = _pair(op, "Stride{}")
        y = b.emit(kind, image, kernel=kernel, stride=stride, padding=padding, ceil_mode=False, **own)
    return Held(activated(b, op, y), CHANNELS_FIRST)


def _places(op: Operator, nearest: bool, number: Callable[[Any], Any], size: int, resized: int) -> list[Any]:
    """Return where each output pixel lies in the input, in the arithmetic of `number`."""
    corners, half = op.option("AlignCorners"), number(0.5 * op.option("HalfPixelCenters"))
    less = int(corners and resized > 1)
    places = [(number(i) + half) * (number(size - less) / number(resized - less)) for i in range(resized)]
    if nearest:
        return [min(floor(place + number(0.5 * corners)), size - 1) for place in places]
    return [float(min(max(place - half, 0), size - 1)) for place in places]


def _resize(nearest: bool, b: LayoutBuilder, op: Operator, x: Content, size: Content) -> Held:
    image, sizes = b.arranged(x, CHANNELS_FIRST), numbers(size, "sizes")
    sides = list(zip(image.shape[2:], sizes, strict=True))
    require(all(0 < n <= _MAX_SIDE for side in sides for n in side), f"a side is over {_MAX_SIDE:,}")
    if tuple(sizes) == image.shape[2:] and not (op.option("AlignCorners") and op.option("HalfPixelCenters")):
        return Held(image, CHANNELS_FIRST)
    nearest |= prod(image.shape[2:]) == 1
    rounded, exact = (
        [_places(op, nearest, kind, *side) for side in sides] for kind in (np.float32, Fraction)
    )
    return Held(resampled(b, image, rounded, rounded if nearest else exact, nearest), CHANNELS_FIRST)


def _by_blocks(move: Callable[..., Value], b: LayoutBuilder, op: Operator, x: Content) -> Held:
    return Held(move(b, b.arranged(x, CHANNELS_FIRST), op.option("BlockSize")), CHANNELS_FIRST)


RULES: dict[str, Callable[..., Any]] = {
    "CONV_2D": partial(_convolution, (0, 3, 1, 2)),
    "DEPTHWISE_CONV_2D": partial(_convolution, (3, 0, 1, 2)),
    "TRANSPOSE_CONV": _transposed,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "MAX_POOL_2D": partial(_pool, "max_pool2d"),
    "AVERAGE_POOL_2D": partial(_pool, "avg_pool2d"),
    "RESIZE_BILINEAR": partial(_resize, False),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, True),
    "DEPTH_TO_SPACE": partial(_by_blocks, depth_to_space),
    "SPACE_TO_DEPTH": partial(_by_blocks, space_to_depth),
}
