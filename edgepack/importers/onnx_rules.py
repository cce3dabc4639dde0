"""Write each ONNX operator in the graph's vocabulary. `onnx_rule.py` says what a rule is."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, reduce
from math import ceil, floor, prod
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from edgepack.graph import discrete
from edgepack.graph.builder import Builder
from edgepack.graph.vocabulary import Unsupported, broadcast, check_shape, require
from edgepack.graph.writer import Operand, Value
from edgepack.importers import onnx_discrete, onnx_recurrent
from edgepack.importers.aten_rules import RULES as ATEN
from edgepack.importers.onnx_rule import Attrs, Rule, option
from edgepack.importers.onnx_types import TYPES
from edgepack.importers.resampling import depth_to_space, resampled, space_to_depth

NEWEST_OPSET = 29
"""The rules were held to every version of their operators up to here."""
RESIZES = ("Resize", "Upsample")
_EVAL = "it was exported in training mode; call model.eval() first"


def require_known(op: str, attrs: Attrs, inputs: int, outputs: int, opset: int, fixed: bool) -> None:
    """Raise unless the node fits ONNX's schema and, unless all its inputs are `fixed`, its rule too."""
    installed = onnx.defs.onnx_opset_version()
    require(opset <= installed, f"the onnx package knows opsets up to {installed}, not {opset}; upgrade it")
    require(onnx.defs.has(op, opset), f"opset {opset} has no such operator")
    schema, rule = onnx.defs.get_schema(op, opset), RULES.get(op)
    require(schema.min_input <= inputs <= schema.max_input, f"it has {inputs} inputs")
    require(schema.min_output <= outputs <= schema.max_output, f"it has {outputs} outputs")
    if rule and not rule.since <= schema.since_version <= NEWEST_OPSET:
        raise Unsupported(
            f"its version {schema.since_version} is not known; export with an opset from 7 to {NEWEST_OPSET}"
        )
    known = dict(
        e.partition("=")[::2] for e in (rule.attrs.split() if rule and not fixed else schema.attributes)
    )
    for name, value in attrs.items():
        require(name in known and name in schema.attributes, f"its attribute {name} is not known")
        if known[name] and str(value) not in known[name].split("|"):
            raise Unsupported(f"its {name} of {value!s:.40} is not supported")
    require(opset >= 7 or "is_test" not in known or attrs.get("is_test"), _EVAL)
    if op == "BatchNormalization":  # Before `training_mode`, further outputs said so.
        require(not attrs.get("training_mode") and outputs == 1, f"{_EVAL}, and track running statistics")


def apply_rule(
    b: Builder,
    op: str,
    attrs: Attrs,
    inputs: Sequence[Any],
    opset: int,
    outputs: int,
    dtype: torch.dtype = torch.float32,
) -> list[Any]:
    result = RULES[op].apply(b, {**attrs, "opset": opset, "outputs": outputs, "dtype": dtype}, *inputs)
    return result if isinstance(result, list) else [result]


def _window(a: Attrs, x: Value, kernel: Sequence[int]) -> tuple[list[int], Attrs]:
    """Return the kernel size, and the stride, padding and dilation, with a 1-D window as one row."""
    axes = x.ndim - 2
    require(axes in (1, 2) and len(kernel) == axes, "only 1-D and 2-D forms are supported")
    stride, dilation = a.get("strides", [1] * axes), a.get("dilations", [1] * axes)
    pads = a.get("pads", [0] * 2 * axes)
    require(list(kernel) == a.get("kernel_shape", list(kernel)), "its kernel_shape is not its weight's")
    spans = list(zip(x.shape[2:], kernel, stride, dilation, strict=True))
    if a.get("auto_pad") == "VALID":
        require(not any(pads), "it has both pads and an auto_pad of VALID")
        partial_window = a.get("ceil_mode") and any((n - d * (k - 1) - 1) % s for n, k, s, d in spans)
        require(not partial_window, "runtimes disagree on ceil_mode with an auto_pad of VALID")
    if a.get("auto_pad", "").startswith("SAME"):
        totals = [max(0, (ceil(n / s) - 1) * s + d * (k - 1) + 1 - n) for n, k, s, d in spans]
        pads = _halves(totals, a["auto_pad"] == "SAME_UPPER")
    if axes == 1:
        kernel, stride, dilation, pads = [1, *kernel], [1, *stride], [1, *dilation], [0, pads[0], 0, pads[1]]
    return list(kernel), {"stride": stride, "padding": pads, "dilation": dilation}


def _halves(totals: list[int], extra_at_end: bool) -> list[int]:
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return small + large if extra_at_end else large + small


def _filters(b: Builder, weight: Tensor) -> Tensor:
    require(isinstance(weight, Tensor), "its weight is computed from the input")
    return b.derived(weight, weight.unsqueeze(2)) if weight.ndim == 3 else weight


def _conv(b: Builder, a: Attrs, x: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
    tensors = {"weight": _filters(b, weight), "bias": bias}
    attrs = {**_window(a, x, weight.shape[2:])[1], "groups": a.get("group", 1), "padding_mode": "zeros"}
    return b.planar(x, x.ndim - 2, lambda y: b.convolution("conv2d", y, tensors, **attrs))


def _conv_transpose(b: Builder, a: Attrs, x: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
    tensors = {"weight": _filters(b, weight), "bias": bias}
    kernel, attrs = _window({**a, "auto_pad": ""}, x, weight.shape[2:])
    extra = [0, 0, *a.get("output_padding", [])][-2:]
    sizes, pads = (1, *x.shape[2:])[-2:], attrs["padding"]
    if "output_shape" in a or a.get("auto_pad", "").startswith("SAME"):
        spans = zip(sizes, kernel, attrs["stride"], attrs["dilation"], extra, strict=True)
        whole = [(n - 1) * s + d * (k - 1) + 1 + e for n, k, s, d, e in spans]
        wanted = [n * s for n, s in zip(sizes, attrs["stride"], strict=True)]
        if "output_shape" in a:
            wanted = [1, *a["output_shape"][2 - x.ndim :]][-2:]
        pads = _halves([n - m for n, m in zip(whole, wanted, strict=True)], a.get("auto_pad") == "SAME_UPPER")
        for axis in range(2 if "output_shape" in a else 0):  # A larger output is output padding.
            extra[axis], pads[axis + 2] = extra[axis] - min(pads[axis + 2], 0), max(pads[axis + 2], 0)
        require(min(pads) >= 0, "its output is larger than its kernel reaches")
    # PyTorch crops opposite sides alike. What one side loses beyond that is sliced off.
    even = [min(pads[0], pads[2]), min(pads[1], pads[3])]
    attrs.update(padding=even * 2, output_padding=extra, groups=a.get("group", 1))
    crop = [even[i % 2] - pads[i] for i in range(4)]

    def apply(y: Value) -> Value:
        y = b.emit("conv_transpose2d", y, tensors=tensors, **attrs)
        return b.pad(y, [0, 0, *crop[:2]], [0, 0, *crop[2:]], "constant", 0)

    return b.planar(x, x.ndim - 2, apply)


def _pool(op: str, b: Builder, a: Attrs, x: Value) -> Value:
    kernel, attrs = _window(a, x, a["kernel_shape"])
    if op == "avg_pool2d":
        require(attrs.pop("dilation") == [1, 1], "dilation is not supported")
        attrs.update(count_include_pad=bool(a.get("count_include_pad")), divisor=None)
    attrs.update(kernel=kernel, ceil_mode=bool(a.get("ceil_mode")))
    return b.planar(x, x.ndim - 2, lambda y: b.emit(op, y, **attrs))


def _global_pool(op: str, b: Builder, a: Attrs, x: Value) -> Value:
    return b.planar(x, x.ndim - 2, lambda y: b.emit(op, y, shape=(*y.shape[:2], 1, 1)))


def _batch_norm(b: Builder, a: Attrs, x: Value, *vectors: Tensor) -> Value:
    tensors = dict(zip(("weight", "bias", "running_mean", "running_var"), vectors, strict=True))
    momentum = round(1 - a.get("momentum", 0.9), 6)  # ONNX weighs the old value, PyTorch the new
    return b.emit("batch_norm", x, tensors=tensors, eps=a.get("epsilon", 1e-5), momentum=momentum)


def _layer_norm(b: Builder, a: Attrs, x: Value, weight: Operand, bias: Operand | None = None) -> list[Value]:
    axes, eps = range(x.axis(a.get("axis", -1)), x.ndim), a.get("epsilon", 1e-5)
    if a["outputs"] == 1:
        return [b.affine(b.layer_norm(x, axes, eps), weight, bias)]
    scaled = b.standardise(x, axes, eps)
    centred, inverse_deviation = b.operands(b.producers[scaled.name])
    mean = b.operands(b.producers[centred.name])[1]
    return [b.affine(scaled, weight, bias), mean, inverse_deviation][: a["outputs"]]


def _group_norm(b: Builder, a: Attrs, x: Value, weight: Tensor, bias: Tensor) -> Value:
    if len(weight) != x.shape[1]:  # before opset 21, one value a group
        weight, bias = (t.repeat_interleave(x.shape[1] // len(t)) for t in (weight, bias))
    return b.group_norm(x, a["num_groups"], weight, bias, a.get("epsilon", 1e-5))


def _local_response_norm(b: Builder, a: Attrs, x: Value) -> Value:
    size = a["size"]
    squares = b.reshape(b.emit("mul", x, x), (x.shape[0], 1, x.shape[1], -1))
    window = {"kernel_shape": [size, 1], "pads": [(size - 1) // 2, 0, size // 2, 0], "count_include_pad": 1}
    means = b.reshape(_pool("avg_pool2d", b, window, squares), x.shape)
    base = b.emit("add", b.scale(means, a.get("alpha", 1e-4)), a.get("bias", 1.0))
    return b.emit("mul", x, b.power(base, -a.get("beta", 0.75)))


def _gemm(b: Builder, a: Attrs, x: Value | Tensor, y: Value | Tensor, bias: Operand | None = None) -> Value:
    require(y.ndim == 2, "its second operand is not a matrix")
    if a.get("transA") and x.ndim > 1:
        x = b.transpose(b.value(x), -1, -2)
    if a.get("transB"):
        y = b.derived(y, y.t()) if isinstance(y, Tensor) else b.transpose(y, 0, 1)
    if bias is None or a.get("beta") == 0:
        return b.scale(b.matmul(x, y), a.get("alpha", 1))
    return ATEN["addmm"](b, bias, x, y, a.get("beta", 1), a.get("alpha", 1))


def _source_positions(mode: str, size: int, resized: int, scale: Any) -> list[Any]:
    """Return where each output pixel lies in the input, in the arithmetic of the scale's type."""
    number = type(scale)
    wide = float if number is np.float32 else number  # as in ONNX Runtime
    half, offset = number(0.5), number(size) / 2 * (1 - resized / (scale * size))
    formulas: dict[str, Callable[[Any], Any]] = {
        "half_pixel": lambda i: (i + half) / scale - half,
        "half_pixel_symmetric": lambda i: number(wide(offset) + wide(i + half) / wide(scale) - wide(half)),
        "pytorch_half_pixel": lambda i: (i + half) / scale - half if resized > 1 else 0,
        "align_corners": lambda i: i * (size - 1) / max(resized - 1, 1),
        "asymmetric": lambda i: i / scale,
        "tf_half_pixel_for_nn": lambda i: (i + half) / scale,
    }
    require(resized <= 1 << 16, f"a size of {resized} is not supported")
    return [float(min(max(formulas[mode](number(i)), 0), size - 1)) for i in range(resized)]


_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "round_prefer_floor": lambda x: ceil(x - 0.5),
    "round_prefer_ceil": lambda x: floor(x + 0.5),
    "floor": floor,
    "ceil": ceil,
}


def _pixels_read(a: Attrs, size: int, resized: int, scale: Any) -> list[Any]:
    if scale == 1:
        return list(range(size))
    old = a["opset"] < 11
    mode = a.get("coordinate_transformation_mode", "asymmetric" if old else "half_pixel")
    positions = _source_positions(mode, size, resized, scale)
    if a.get("mode", "nearest") != "nearest":
        return positions
    rounding = ("ceil" if scale < 1 else "floor") if old else a.get("nearest_mode", "round_prefer_floor")
    return list(map(_ROUNDINGS[rounding], positions))


def _intended(scale: float) -> Fraction:
    """Return the fraction that a scale stands for. With 0.33333334 for 1/3, 1 / scale falls short of 3."""
    simple = Fraction(scale).limit_denominator(1000)
    return simple if np.float32(simple) == np.float32(scale) else Fraction(scale)


def _resize(b: Builder, a: Attrs, x: Value, *inputs: Any) -> Value:
    """Work out which pixels ONNX's convention reads, and find PyTorch's mode for that."""
    # From opset 11 a region comes first, which is for tf_crop_and_resize alone.
    given_scales, given_sizes = (*(inputs if a["opset"] < 11 else inputs[1:]), None, None)[:2]
    sizes, factors = option(a, "sizes", given_sizes), option(a, "scales", given_scales)
    require(x.ndim == 4, "only the 2-D form is supported")
    require(bool(sizes) != bool(factors), "it needs either scales or sizes")
    shape, scales = list(x.shape), [Fraction(1)] * 4
    for axis, amount in zip(a.get("axes", range(4)), sizes or factors, strict=True):
        scales[axis] = Fraction(amount, x.shape[axis]) if sizes else _intended(amount)
        shape[axis] = amount if sizes else floor(x.shape[axis] * np.float32(amount))
    if tuple(shape) == x.shape:  # Runtimes copy, whatever the scale.
        return x
    require(scales[:2] == [1, 1], "only the height and width can be resized")
    # A position on a pixel's edge can fall to either side. ONNX Runtime's float32 decides, unless
    # exact arithmetic and PyTorch are both against it.
    rounded, exact = (
        [_pixels_read(a, x.shape[i], shape[i], number(scales[i])) for i in (2, 3)]
        for number in (np.float32, Fraction)
    )
    floats = [float(scale) for scale in scales[2:]]
    scalable = factors and [floor(n * s) for n, s in zip(x.shape[2:], floats, strict=True)] == shape[2:]
    return resampled(
        b, x, rounded, exact, a.get("mode", "nearest") == "nearest", floats if scalable else None
    )


def _pad(b: Builder, a: Attrs, x: Value, pads: Any = None, value: Any = None, axes: Any = None) -> Value:
    widths, chosen = option(a, "pads", pads), option(a, "axes", axes, range(x.ndim))
    before, after = [0] * x.ndim, [0] * x.ndim
    for i, axis in enumerate(chosen):
        before[axis], after[axis] = widths[i], widths[i + len(chosen)]
    mode: str = a.get("mode", "constant")
    fill = option({}, "values", value, [a.get("value", 0)])[0]
    return b.pad(x, before, after, {"edge": "replicate", "wrap": "circular"}.get(mode, mode), fill)


def _reshape(b: Builder, a: Attrs, x: Value, shape: Any = None) -> Value:
    sizes = option(a, "shape", shape, [])
    return b.reshape(x, sizes if a.get("allowzero") else [n or x.shape[i] for i, n in enumerate(sizes)])


def _expand(b: Builder, a: Attrs, x: Value, shape: Any) -> Value:
    return b.expand(x, broadcast(x.shape, check_shape(option(a, "sizes", shape, []))))


def _unsqueeze(b: Builder, a: Attrs, x: Value, axes: Any = None) -> Value:
    added = option(a, "axes", axes)
    shape = list(x.shape)
    for axis in sorted(axis % (x.ndim + len(added)) for axis in added):
        shape.insert(axis, 1)
    return b.reshape(x, shape)


def _slice(b: Builder, a: Attrs, x: Value, *inputs: Any) -> Value:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (
        option(a, n, given) for n, given in zip(names, (*inputs, *[None] * 4), strict=False)
    )
    for i, (start, end) in enumerate(zip(starts, ends, strict=True)):
        x = b.slice(x, axes[i] if axes else i, start, end, steps[i] if steps else 1)
    return x


def _split(b: Builder, a: Attrs, x: Value, sizes: Any = None) -> list[Value]:
    axis, count, sizes = a.get("axis", 0), a["outputs"], option(a, "split", sizes)
    require(not sizes or sum(sizes) == x.shape[axis], "its parts do not add up to its input")
    parts = b.split(x, axis, sizes or ceil(x.shape[axis] / count))
    require(len(parts) == count == a.get("num_outputs", count), f"it cannot have {count} parts")
    return parts


def _gather(b: Builder, a: Attrs, x: Value, indices: Value | Tensor) -> Value:
    if isinstance(indices, Value):
        return discrete.index(b, x, b.value(x).axis(a.get("axis", 0)), [indices])
    axis = x.axis(a.get("axis", 0))
    taken = b.take(x, axis, indices.flatten().tolist())
    return b.reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _depth_to_space(b: Builder, a: Attrs, x: Value) -> Value:
    if a.get("mode", "DCR") == "DCR":
        return depth_to_space(b, x, a["blocksize"])
    return b.emit("pixel_shuffle", x, factor=a["blocksize"])


def _space_to_depth(b: Builder, a: Attrs, x: Value) -> Value:
    if a.get("mode", "DCR") == "DCR":
        return space_to_depth(b, x, a["blocksize"])
    return b.emit("pixel_unshuffle", x, factor=a["blocksize"])


def _softmax(op: str, b: Builder, a: Attrs, x: Value) -> Value:
    if a["opset"] >= 13:
        return b.emit(op, x, axis=x.axis(a.get("axis", -1)))
    axis = x.axis(a.get("axis", 1))  # then it ran over all the axes from this one on
    return b.reshape(b.emit(op, b.reshape(x, (*x.shape[:axis], -1)), axis=axis), x.shape)


def _reduce(op: str, b: Builder, a: Attrs, x: Value, axes: Any = None) -> Value:
    chosen, keepdim = option(a, "axes", axes), a.get("keepdims", 1)
    if not chosen and a.get("noop_with_empty_axes"):
        return b.emit("abs", x) if op in ("1", "2") else x
    return b.norm(x, int(op), chosen, keepdim) if op in ("1", "2") else b.reduce(op, x, chosen, keepdim)


def _hard_sigmoid(b: Builder, a: Attrs, x: Value) -> Value:
    slope, offset = a.get("alpha", 0.2), a.get("beta", 0.5)
    if abs(slope - 1 / 6) < 1e-7 and offset == 0.5:
        return b.emit("hardsigmoid", x)
    return b.clamp(b.emit("add", b.scale(x, slope), offset), 0, 1)


def _swish(b: Builder, a: Attrs, x: Value) -> Value:
    slope = a.get("alpha", 1)
    return b.emit("silu", x) if slope == 1 else b.emit("mul", x, b.emit("sigmoid", b.scale(x, slope)))


def _clip(b: Builder, a: Attrs, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    return b.clamp(x, a.get("min", low), a.get("max", high))


def _prelu(b: Builder, a: Attrs, x: Value, slope: Tensor) -> Value:
    require(isinstance(slope, Tensor), "its slope is computed from the input")
    return b.prelu(x, slope)


def _dropout(b: Builder, a: Attrs, x: Value, ratio: Any = None, training: Any = None) -> Value:
    share = option({}, "ratios", ratio, [a.get("ratio", 0.5)])[0]
    require(not (share and option({}, "modes", training, [False])[0]), _EVAL)
    return ATEN["dropout"](b, x, share)


def _cast(b: Builder, a: Attrs, x: Value) -> Value:
    require(a["to"] in TYPES, "its type is not a float, a signed integer, a byte or a boolean")
    return discrete.convert(b, x, a["dtype"], TYPES[a["to"]])


def _divide(b: Builder, a: Attrs, x: Operand, y: Operand) -> Value:
    return b.emit("div", x, y) if a["dtype"].is_floating_point else discrete.truncated_divide(b, x, y)


def _cast_like(b: Builder, a: Attrs, x: Value | Tensor, other: Value | Tensor) -> Value | Tensor:
    require(isinstance(other, Value), "its type is that of a stored tensor; use Cast")
    return x if isinstance(x, Value) else x.float()


def _fold(op: str, b: Builder, a: Attrs, *terms: Operand) -> Operand:
    return reduce(partial(b.emit, op), terms)


def _as_aten(name: str, since: int = 1, **defaults: Any) -> Rule:
    """Return the rule of the ATen operator that takes the same inputs, and then these attributes."""

    def apply(b: Builder, a: Attrs, *inputs: Any) -> Any:
        return ATEN[name](b, *inputs, *(a.get(key, value) for key, value in defaults.items()))

    return Rule(apply, " ".join(defaults), since)


_WINDOW = "auto_pad=|NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations kernel_shape pads strides"
_POOL = f"{_WINDOW} ceil_mode=0|1"
_BLOCKS = "blocksize mode=DCR|CRD"
_NORM = "epsilon stash_type=1|11"
_FLOAT8 = "saturate round_mode"  # They bear only on 8-bit floats.
_RESIZE = (
    "mode=nearest|linear axes antialias=0 keep_aspect_ratio_policy=stretch "
    f"nearest_mode={'|'.join(_ROUNDINGS)} coordinate_transformation_mode=half_pixel|half_pixel_symmetric"
    "|pytorch_half_pixel|align_corners|asymmetric|tf_half_pixel_for_nn "
    "cubic_coeff_a exclude_outside extrapolation_value"  # These three bear only on other modes.
)
_REDUCTIONS = {"Mean": "mean", "Sum": "sum", "Max": "amax", "Min": "amin", "L1": "1", "L2": "2"}

RULES: dict[str, Rule] = {
    "Conv": Rule(_conv, f"{_WINDOW} group"),
    "ConvTranspose": Rule(_conv_transpose, f"{_WINDOW} group output_padding output_shape"),
    "Gemm": Rule(_gemm, "alpha beta transA transB broadcast"),
    "MatMul": _as_aten("matmul"),
    "MaxPool": Rule(partial(_pool, "max_pool2d"), f"{_POOL} storage_order"),
    "AveragePool": Rule(partial(_pool, "avg_pool2d"), f"{_POOL} count_include_pad"),
    "GlobalAveragePool": Rule(partial(_global_pool, "adaptive_avg_pool2d")),
    "GlobalMaxPool": Rule(partial(_global_pool, "adaptive_max_pool2d")),
    "BatchNormalization": Rule(_batch_norm, "epsilon momentum spatial=1 is_test training_mode", 6),
    "InstanceNormalization": Rule(
        lambda b, a, x, w, bias: b.group_norm(x, x.shape[1], w, bias, a.get("epsilon", 1e-5)), "epsilon"
    ),
    "GroupNormalization": Rule(_group_norm, f"{_NORM} num_groups"),
    "LayerNormalization": Rule(_layer_norm, f"{_NORM} axis"),
    "LRN": Rule(_local_response_norm, "size alpha beta bias"),
    "Resize": Rule(_resize, _RESIZE),
    "Upsample": Rule(
        lambda b, a, *inputs: _resize(b, {**a, "opset": 9}, *inputs), "mode=nearest|linear scales", 7
    ),
    "DepthToSpace": Rule(_depth_to_space, _BLOCKS),
    "SpaceToDepth": Rule(_space_to_depth, _BLOCKS),
    "Pad": Rule(_pad, "pads value mode=constant|reflect|edge|wrap", 2),
    "Shape": Rule(lambda b, a, x: torch.tensor(x.shape[a.get("start") : a.get("end")]).long(), "start end"),
    "Size": Rule(lambda b, a, x: torch.tensor(prod(x.shape))),
    "Reshape": Rule(_reshape, "shape allowzero"),
    "Flatten": Rule(lambda b, a, x: b.reshape(x, (prod(x.shape[: a.get("axis", 1)]), -1)), "axis"),
    "Squeeze": Rule(lambda b, a, x, axes=None: b.squeeze(x, option(a, "axes", axes)), "axes"),
    "Unsqueeze": Rule(_unsqueeze, "axes"),
    "Transpose": Rule(lambda b, a, x: b.permute(x, a.get("perm", range(x.ndim)[::-1])), "perm"),
    "Expand": Rule(_expand),
    "Tile": Rule(lambda b, a, x, counts: b.repeat(x, option(a, "repeats", counts)), since=6),
    "Slice": Rule(_slice, "starts ends axes"),
    "Split": Rule(_split, "axis split num_outputs", 2),
    "Gather": Rule(_gather, "axis"),
    "Concat": Rule(lambda b, a, *parts: b.concat(parts, a["axis"]), "axis", 4),
    "Identity": Rule(lambda b, a, x: x),
    "Dropout": Rule(_dropout, "ratio seed is_test"),
    "Cast": Rule(_cast, f"to {_FLOAT8}", 6),
    "CastLike": Rule(_cast_like, _FLOAT8),
    "Softmax": Rule(partial(_softmax, "softmax"), "axis"),
    "LogSoftmax": Rule(partial(_softmax, "log_softmax"), "axis"),
    "Clip": Rule(_clip, "min max"),
    "PRelu": Rule(_prelu, since=7),
    "HardSigmoid": Rule(_hard_sigmoid, "alpha beta"),
    "Pow": _as_aten("pow.Tensor_Tensor"),
    "LeakyRelu": _as_aten("leaky_relu", alpha=0.01),
    "Elu": _as_aten("elu", alpha=1.0),
    "Celu": _as_aten("celu", alpha=1.0),
    "Selu": _as_aten("elu", since=6, alpha=1.6732632423543772, gamma=1.0507009873554805),
    "Gelu": _as_aten("gelu", approximate="none"),
    "Swish": Rule(_swish, "alpha"),
    "Softplus": Rule(lambda b, a, x: ATEN["softplus"](b, x, 1, 20)),
    "Mean": Rule(lambda b, a, *terms: b.scale(_fold("add", b, a, *terms), 1 / len(terms))),
    # Below opset 7, an `axis` aligned the operands otherwise.
    **{name: Rule(partial(_fold, name.lower()), "broadcast") for name in ("Add", "Sub", "Mul")},
    "Div": Rule(_divide, "broadcast"),
    **{
        name: Rule(partial(_fold, op))
        for name, op in {"Sum": "add", "Max": "maximum", "Min": "minimum"}.items()
    },
    **{
        f"Reduce{name}": Rule(partial(_reduce, op), "axes keepdims noop_with_empty_axes")
        for name, op in _REDUCTIONS.items()
    },
    **{name: _as_aten(name.lower()) for name in ("Relu", "Sigmoid", "Tanh", "HardSwish", "Mish", "Erf")},
    **{name: _as_aten(name.lower()) for name in ("Exp", "Log", "Sqrt", "Abs", "Neg", "Reciprocal")},
    **onnx_discrete.RULES,
    **onnx_recurrent.RULES,
}
