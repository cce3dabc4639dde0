"""Compute one node with ONNX's reference evaluator.

The evaluator lacks some old operator versions, and departs from ONNX's own specification in a few places.
Such a node is first rewritten as others that it gets right. Nothing here may lean on edgepack's rules.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

Attrs = dict[str, Any]
Arrays = list[np.ndarray]
_CONVENTION = "coordinate_transformation_mode"


def evaluate(op: str, attrs: Attrs, inputs: Sequence[np.ndarray | None], opset: int, count: int) -> Arrays:
    with np.errstate(all="ignore"):
        if op in _RESTATED:
            return [_RESTATED[op](op, dict(attrs), opset, *inputs)]
        return _run(op, attrs, inputs, opset, count)


def leaves_gaps(resize: Attrs) -> bool:
    """Return whether a resize with these attributes may give NaN, for pixels that rounding leaves open."""
    return resize.get("mode", "nearest") == "nearest" or resize.get(_CONVENTION) == "half_pixel_symmetric"


def _run(op: str, attrs: Attrs, inputs: Sequence[np.ndarray | None], opset: int, count: int) -> Arrays:
    helper, declared = onnx.helper, onnx.defs.get_schema(op, opset).attributes
    names, outputs = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)], [*map(str, range(count))]
    feeds = {name: x for name, x in zip(names, inputs, strict=True) if x is not None}
    node = helper.make_node(op, names, outputs)
    node.attribute.extend(
        helper.make_attribute(k, v, attr_type=int(declared[k].type)) for k, v in attrs.items()
    )
    typed = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for k, x in feeds.items()
    ]
    # Within a graph, unlike alone, a node is evaluated by the rules of the model's own opset.
    graph = helper.make_graph([node], op, typed, [*map(helper.make_empty_tensor_value_info, outputs)])
    return [np.asarray(result) for result in ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)]


def _one(op: str, attrs: Attrs, *inputs: np.ndarray | None, opset: int = 22) -> np.ndarray:
    return _run(op, attrs, inputs, opset, 1)[0]


def _softmax(op: str, a: Attrs, opset: int, x: np.ndarray) -> np.ndarray:
    if opset >= 13:
        return _one(op, a, x)
    return _one(op, {}, _one("Flatten", a, x)).reshape(x.shape)


def _batch_norm(op: str, a: Attrs, opset: int, *inputs: np.ndarray) -> np.ndarray:
    """Evaluate at a new opset, since below 14 the evaluator mixes the input's own statistics in."""
    return _one(op, {"epsilon": a.get("epsilon", 1e-5)}, *inputs)


def _group_norm(op: str, a: Attrs, opset: int, x: np.ndarray, *vectors: np.ndarray) -> np.ndarray:
    by_channel = [np.repeat(vector, x.shape[1] // len(vector)) for vector in vectors]
    return _one(op, {**a, "stash_type": onnx.TensorProto.DOUBLE}, x, *by_channel)


def _conv_transpose(
    op: str, a: Attrs, opset: int, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None
) -> np.ndarray:
    """Evaluate by groups, which the evaluator mixes up. It derives pads from `output_shape` only for SAME."""
    if "output_shape" in a:
        a["output_shape"] = a["output_shape"][2 - x.ndim :]
        a["auto_pad"] = "SAME_UPPER" if a.get("auto_pad") == "SAME_UPPER" else "SAME_LOWER"
    if a.get("auto_pad", "").startswith("SAME"):
        a.pop("pads", None)
    groups = a.pop("group", 1)
    biases = [None] * groups if bias is None else np.split(bias, groups)
    parts = zip(np.split(x, groups, 1), np.split(weight, groups), biases, strict=True)
    return np.concatenate([_one(op, a, *part) for part in parts], 1)


def _pool(op: str, a: Attrs, opset: int, x: np.ndarray) -> np.ndarray:
    """Spell the padding out, since the evaluator misplaces that of SAME_LOWER and of `ceil_mode`."""
    axes, auto_pad, rounds_up = x.ndim - 2, a.pop("auto_pad", ""), a.pop("ceil_mode", 0)
    sizes, strides = np.array(x.shape[2:]), np.array(a.get("strides", [1] * axes))
    spans = (np.array(a["kernel_shape"]) - 1) * a.get("dilations", 1) + 1
    before, after = np.reshape(a.get("pads", [0] * 2 * axes), (2, axes))
    if auto_pad.startswith("SAME"):
        total = np.maximum((-(-sizes // strides) - 1) * strides + spans - sizes, 0)
        before = (total + (auto_pad == "SAME_LOWER")) // 2
        after = total - before
    overhang = -(sizes + before + after - spans) % strides * rounds_up
    overhang[after + overhang >= spans] = 0  # No window starts in the padding.
    if op == "MaxPool":
        x = np.pad(x, [(0, 0), (0, 0), *zip(before, after + overhang, strict=True)], constant_values=-np.inf)
        return _one(op, {**a, "pads": [0] * 2 * axes}, x)
    if a.pop("count_include_pad", 0):
        x = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)])
        before = after = 0 * before
    return _one(op, {**a, "pads": [*before.tolist(), *(after + overhang).tolist()]}, x)


def _resize(op: str, a: Attrs, opset: int, x: np.ndarray, *inputs: Any) -> np.ndarray:
    """Resize one axis at a time. The result is NaN where it hangs on the rounding of an inexact scale."""
    if (
        a.get(_CONVENTION) == "tf_crop_and_resize"
        or a.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        return _one(op, a, x, *inputs)
    scales, sizes = [*inputs, *[np.empty(0)] * 3][1:3]
    old = opset < 11 or op == "Upsample"
    if old:
        scales = np.array(a.pop("scales"), np.float32) if "scales" in a else inputs[0]
        a[_CONVENTION] = "asymmetric"
    axes, lengths = [axis % x.ndim for axis in a.pop("axes", range(x.ndim))], list(x.shape)
    by_size, y = sizes is not None and sizes.size, x
    for axis, amount in zip(axes, sizes if by_size else scales, strict=True):
        # Runtimes multiply in float32, where 10 * 0.7 is 7.
        lengths[axis] = int(amount if by_size else np.float32(x.shape[axis]) * np.float32(amount))
        scale = lengths[axis] / x.shape[axis] if by_size else float(amount)
        if old:
            a["nearest_mode"] = "ceil" if scale < 1 else "floor"
        if scale != 1:
            y = _resize_axis(a, y, axis, scale, lengths[axis])
    return x if y.shape == x.shape else y  # Runtimes copy, whatever the scale.


def _resize_axis(a: Attrs, x: np.ndarray, axis: int, scale: float, length: int) -> np.ndarray:
    if a.get(_CONVENTION) == "tf_half_pixel_for_nn":  # (i + 0.5) / scale is (2i + 1) / (2 * scale).
        doubled = _resize_axis({**a, _CONVENTION: "asymmetric"}, x, axis, 2 * scale, 2 * length)
        return doubled.take(range(1, 2 * length, 2), axis)
    size, symmetric = x.shape[axis], a.get(_CONVENTION) == "half_pixel_symmetric"
    inexact = scale * 1024 % 1 or symmetric
    # At a position within rounding of a whole number, but not on it, the evaluator is a pixel out.
    scale = max(scale, length / size) * (1 + 1e-9) if inexact else scale

    def resized(values: np.ndarray, **attrs: Any) -> np.ndarray:
        return _one(
            "Resize", {**a, **attrs}, values, None, np.array([1] * (values.ndim - 1) + [scale], float)
        )

    if a.get("mode", "nearest") == "nearest":
        ramp = np.arange(float(size))
        y = np.moveaxis(x, axis, -1)[..., resized(ramp, exclude_outside=0).round().astype(int)]
        edges = resized(ramp, mode="linear") + (0 if a.get("nearest_mode") in ("floor", "ceil") else 0.5)
        if inexact:
            y[..., abs(edges - edges.round()) < 1e-6 * size] = np.nan
    else:
        y = resized(np.moveaxis(x, axis, -1))
    if symmetric and length % 2:  # No change of scale moves the centre off its whole number.
        y[..., length // 2] = np.nan
    return np.moveaxis(y, -1, axis)


_RESTATED: dict[str, Callable[..., np.ndarray]] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "ConvTranspose": _conv_transpose,
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
}
