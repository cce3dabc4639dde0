"""Write each ATen operator in the graph's vocabulary.

A rule takes the builder and then the operator's arguments, in the order of its schema and with the
defaults filled in. It is filed under `name`, or under `name.overload` where the overloads differ.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil, prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgepack.graph import discrete
from edgepack.graph.builder import Builder
from edgepack.graph.stored import Stored, described
from edgepack.graph.vocabulary import OPERATORS, RESIZE_TAPS, UNARY, Trait, having, require
from edgepack.graph.writer import Operand, Value
from edgepack.importers import aten_discrete, aten_recurrent
from edgepack.nn.functional import EXPORTED, binary_scale
from edgepack.nn.integer import HIGH, LOW, QuantParams
from edgepack.nn.options import pair, sides

Rule = Callable[..., Any]
Ints = Sequence[int]


def _plane(values: Ints | int, axes: int, neutral: int = 1) -> list[int]:
    return list(pair(values)) if axes == 2 else [neutral, pair(values)[1]]


def _convolution(
    b: Builder,
    x: Operand,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *_: Any,
) -> Value:
    require(isinstance(weight, Tensor), "its weight is computed from the input")
    axes = weight.ndim - 2
    require(axes <= 2, "only 1-D and 2-D forms are supported")
    tensors = {"weight": weight if axes == 2 else b.derived(weight, weight.unsqueeze(2)), "bias": bias}
    dilation = _plane(dilation, axes)
    padding = padding if isinstance(padding, str) else _plane(padding, axes, 0)
    attrs: dict[str, Any] = {"stride": _plane(stride, axes), "dilation": dilation, "groups": groups}
    attrs["padding"] = sides(padding, (1, *weight.shape[2:])[-2:], dilation)
    if transposed:
        attrs["output_padding"] = _plane(output_padding, axes, 0)
        return b.planar(b.value(x), axes, lambda y: b.emit("conv_transpose2d", y, tensors=tensors, **attrs))
    return b.planar(
        b.value(x), axes, lambda y: b.convolution("conv2d", y, tensors, padding_mode="zeros", **attrs)
    )


def _conv(b: Builder, x: Value, weight: Tensor, bias: Tensor | None, *options: Any) -> Value:
    stride, padding, dilation, groups = options
    return _convolution(b, x, weight, bias, stride, padding, dilation, False, [0], groups)


def _conv_transpose(b: Builder, x: Value, weight: Tensor, bias: Tensor | None, *options: Any) -> Value:
    stride, padding, output_padding, groups, dilation = options
    return _convolution(b, x, weight, bias, stride, padding, dilation, True, output_padding, groups)


def _compressed(op: str, b: Builder, x: Value, *arguments: Any) -> Value:
    """Translate one of our own operators, whose arguments are named as its node's tensors and attrs are."""
    names = [argument.name for argument in getattr(torch.ops.edgepack, op).default._schema.arguments]
    attrs = dict(zip(names[1:], arguments, strict=True))
    tensors = {role: attrs.pop(role) for role in names[1:] if role not in OPERATORS[op].attrs.split()}
    if op == "basis_conv2d":
        attrs["splits"] = tensors["coefficients"].shape[1]
    if op != "binary_conv2d":
        return b.convolution(op, x, tensors, **attrs) if attrs else b.emit(op, x, tensors=tensors)
    weight = tensors["weight"]
    require(isinstance(weight, Tensor), "its weight is computed from the input")
    scale = binary_scale(weight)
    if name := b.name_of(weight):
        b.label(scale, name.removesuffix("weight") + "scale", False)
    return b.emit(op, x, tensors={"weight": b.derived(weight, weight >= 0), "scale": scale}, **attrs)


def _stored_layer(b: Builder, x: Value, arrays: list[Tensor], description: str) -> Value:
    op, attrs, tensors = described(description, arrays)
    for array, tensor in zip(arrays, tensors.values(), strict=True):
        b.derived(array, tensor)
    stored = {
        role: Stored(tensor, tensors.get(f"{role}_scale")) if tensor.dtype != torch.float32 else tensor
        for role, tensor in tensors.items()
        if not role.endswith("_scale")
    }
    return b.emit(op, x, tensors=stored, **attrs)


def _fake_quantise(b: Builder, x: Value, scale: Any, zero: Any, least: int, most: int) -> Value:
    require(not isinstance(scale, Value) and not isinstance(zero, Value), "its scale is computed as it runs")
    offset = 128 if most > HIGH else 0
    require(least - offset >= LOW and most - offset <= HIGH, "only weights may have over 8 bits")
    qparams = QuantParams(float(np.float32(float(scale))), int(zero) - offset)
    low, high = (
        None if limit - offset in (LOW, HIGH) else (limit - int(zero)) * qparams.scale
        for limit in (least, most)
    )
    return b.quantise(b.clamp(x, low, high), qparams)


def _linear(b: Builder, x: Operand, weight: Value | Tensor, bias: Operand | None) -> Value:
    if isinstance(weight, Tensor):
        return b.matmul(x, b.derived(weight, weight.t()), bias)
    return b.matmul(x, b.transpose(weight, 0, -1), bias)


def _addmm(b: Builder, bias: Operand, x: Operand, y: Operand, beta: float, alpha: float) -> Value:
    if alpha == beta == 1:
        return b.matmul(x, y, bias)
    return b.emit("add", b.scale(b.matmul(x, y), alpha), b.scale(bias, beta))


def _attention(b: Builder, query: Value, key: Value, value: Value, *options: Any) -> Value:
    mask, _, causal, scale, grouped = options
    boolean = isinstance(mask, Tensor) and mask.dtype == torch.bool
    require(not (causal or grouped or boolean), "causal, grouped and boolean-masked forms are not supported")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = b.matmul(b.scale(query, scale), b.transpose(b.value(key), -1, -2), mask)
    return b.matmul(b.emit("softmax", scores, axis=scores.ndim - 1), value)


def _batch_norm(b: Builder, x: Value, weight: Tensor, bias: Tensor, *rest: Any) -> Value:
    """Translate a batch norm, with any running statistics, even if it was exported in training mode."""
    mean, variance, momentum, eps = rest
    if mean is None:
        return b.affine(b.standardise(x, [0, *range(2, x.ndim)], eps), weight, bias, by_channel=True)
    tensors = {"weight": weight, "bias": bias, "running_mean": mean, "running_var": variance}
    return b.emit("batch_norm", x, tensors=tensors, eps=float(eps), momentum=float(momentum))


def _flagged_batch_norm(b: Builder, *arguments: Any) -> Value:
    x, weight, bias, mean, variance, _training, momentum, eps = arguments[:8]
    return _batch_norm(b, x, weight, bias, mean, variance, momentum, eps)


def _instance_norm(b: Builder, x: Value, weight: Tensor, bias: Tensor, mean: Tensor, *rest: Any) -> Value:
    if mean is None:
        return b.group_norm(x, x.shape[1], weight, bias, rest[3])
    return _flagged_batch_norm(b, x, weight, bias, mean, *rest)


def _layer_norm(
    b: Builder, x: Value, shape: Ints, weight: Tensor, bias: Tensor, eps: float, *_: Any
) -> Value:
    return b.affine(b.layer_norm(x, range(-len(shape), 0), eps), weight, bias)


def _variance(b: Builder, x: Value, axes: Ints | None, correction: float | None, keepdim: bool) -> Value:
    centred = b.emit("sub", x, b.reduce("mean", x, axes, True))
    squares = b.reduce("sum", b.emit("mul", centred, centred), axes, keepdim)
    count = prod(x.shape) // prod(squares.shape)
    return b.scale(squares, 1 / (count - (1 if correction is None else correction)))


def _pool(
    op: str, axes: int, b: Builder, x: Value, kernel: Ints, stride: Ints, padding: Ints, *rest: Any
) -> Value:
    attrs: dict[str, Any] = {"kernel": _plane(kernel, axes), "stride": _plane(stride or kernel, axes)}
    attrs["padding"] = _plane(padding, axes, 0) * 2
    if op == "max_pool2d":
        attrs.update(dilation=_plane(rest[0], axes), ceil_mode=bool(rest[1]))
    else:
        attrs.update(ceil_mode=bool(rest[0]), count_include_pad=bool(rest[1]), divisor=(*rest, None)[2])
    return b.planar(x, axes, lambda y: b.emit(op, y, **attrs))


def _avg_pool3d(b: Builder, x: Value, kernel: Ints, stride: Ints, padding: Ints, *rest: Any) -> Value:
    """Translate pooling along the depth only, which is how local response normalisation sums channels."""
    stride = stride or kernel
    along_depth = list(kernel[1:]) == list(stride[1:]) == [1, 1] and not any(padding) and x.ndim == 5
    require(along_depth, "only 1-D and 2-D forms are supported")
    flat = b.reshape(x, (*x.shape[:3], -1))
    pooled = _pool("avg_pool2d", 2, b, flat, kernel[:2], stride[:2], [0], *rest)
    return b.reshape(pooled, pooled.shape[:3] + x.shape[3:])


def _adaptive(op: str, axes: int, b: Builder, x: Value, size: Ints) -> Value:
    def apply(y: Value) -> Value:
        return b.emit(op, y, shape=(*y.shape[:2], *_plane(size, axes)))

    return b.planar(x, axes, apply)


def _resize(mode: str, b: Builder, x: Value, size: Ints | None, *rest: Any) -> Value:
    corners, *factors = rest if RESIZE_TAPS[mode] > 1 else (False, *rest)
    factors = list(factors[0]) if isinstance(factors[0], list | tuple) else factors
    axes = x.ndim - 2
    require(len({factor is None for factor in factors}) == 1, "it has a scale for only one axis")
    scales = None if None in factors else [1.0, *map(float, factors)][-2:]

    def apply(y: Value) -> Value:
        shape = (*y.shape[:2], *_plane(size, axes)) if size else ()
        return b.emit("resize", y, shape=shape, mode=mode, align_corners=bool(corners), scales=scales)

    return b.planar(x, axes, apply)


def _pad(b: Builder, x: Value, widths: Ints, mode: str, value: float | None) -> Value:
    widths = [*widths, *[0] * (2 * x.ndim - len(widths))]
    return b.pad(x, widths[-2::-2], widths[::-2], mode, value or 0)


def _flatten(b: Builder, x: Value, first: int, last: int) -> Value:
    if not x.shape:
        return b.reshape(x, [1])
    return b.reshape(x, (*x.shape[: x.axis(first)], -1, *x.shape[x.axis(last) + 1 :]))


def _unflatten(b: Builder, x: Value, axis: int, sizes: Ints) -> Value:
    return b.reshape(x, (*x.shape[: x.axis(axis)], *sizes, *x.shape[x.axis(axis) + 1 :]))


def _expand(b: Builder, x: Value, shape: Ints, *_: Any) -> Value:
    return b.expand(x, [x.shape[i] if size == -1 else size for i, size in enumerate(shape, -len(shape))])


def _movedim(b: Builder, x: Value, source: int, destination: int) -> Value:
    axes = [axis for axis in range(x.ndim) if axis != x.axis(source)]
    axes.insert(x.axis(destination), x.axis(source))
    return b.permute(x, axes)


def _as_strided(b: Builder, x: Value, shape: Ints, strides: Ints, offset: int | None) -> Value:
    # Decomposed global pooling restates its [N, C, 1, 1] result in another memory format.
    in_order = all(size == 1 or strides[axis] == prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
    pooled = tuple(shape) == x.shape and tuple(shape[2:]) == (1, 1)
    require(pooled and in_order and not offset, "arbitrary strides are not supported")
    return x


def _channel_shuffle(b: Builder, x: Value, groups: int) -> Value:
    return b.reshape(b.transpose(_unflatten(b, x, 1, [groups, -1]), 1, 2), x.shape)


def _tensor_split(b: Builder, x: Value, cuts: int | Ints, axis: int) -> list[Value]:
    if isinstance(cuts, int):
        size, larger = divmod(x.shape[axis], cuts)
        cuts = [i * size + min(i, larger) for i in range(1, min(cuts, x.shape[axis] + 1))]
    return [b.slice(x, axis, start, stop) for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


def _roll(b: Builder, x: Value, shifts: Ints, axes: Ints) -> Value:
    require(axes, "it needs axes")
    for shift, axis in zip(shifts, axes, strict=True):
        if cut := -shift % x.shape[axis]:
            x = b.concat([b.slice(x, axis, cut, None), b.slice(x, axis, 0, cut)], axis)
    return x


def _flip(b: Builder, x: Value, axes: Ints) -> Value:
    for axis in axes:
        x = b.slice(x, axis, None, None, -1)
    return x


def _scatter(view: Rule, b: Builder, base: Operand, new: Operand, *where: Any) -> Value:
    base = b.value(base)
    return b.write_back(base, view(b, base, *where), b.value(new))


def _sum(op: str, b: Builder, x: Operand, y: Operand, alpha: float) -> Value:
    if isinstance(x, Value) and isinstance(y, int | float) and y == 0:  # where Python's sum() starts
        return x
    return b.emit(op, x, b.scale(y, alpha))


def _elu(b: Builder, x: Value, alpha: float, scale: float = 1, input_scale: float = 1) -> Value:
    if input_scale == 1:
        return b.scale(b.emit("elu", x, alpha=float(alpha)), scale)
    negative = b.emit("elu", b.scale(b.clamp(x, None, 0), input_scale), alpha=float(alpha))
    return b.scale(b.emit("add", b.clamp(x, 0, None), negative), scale)


def _glu(b: Builder, x: Value, axis: int) -> Value:
    signal, gate = b.split(x, axis, x.shape[axis] // 2)
    return b.emit("mul", signal, b.emit("sigmoid", gate))


def _product(b: Builder, x: Operand, y: Operand, rounding: str | None = None, op: str = "mul") -> Value:
    if rounding:
        return {"floor": discrete.floor_divide, "trunc": discrete.truncated_divide}[rounding](b, x, y)
    if isinstance(x, Value) and isinstance(y, int | float) and y == 1:
        return x
    return b.emit(op, x, y)


def _unary(op: str, b: Builder, x: Value) -> Value:
    return b.emit(op, x)


def _reduce(op: str, b: Builder, x: Value, axes: Ints | None = None, keepdim: bool = False, *_: Any) -> Value:
    return b.reduce(op, x, None if isinstance(axes, torch.dtype) else axes, keepdim)


def _softmax(op: str, b: Builder, x: Value, axis: int, *_: Any) -> Value:
    return b.emit(op, x, axis=x.axis(axis))


def _dropout(channelwise: bool, b: Builder, x: Value, p: float, *_: Any) -> Value:
    return b.emit("dropout", x, p=float(p), channelwise=channelwise) if p else x


def _same(b: Builder, x: Value, *_: Any) -> Value:
    return x


def _table(rules: dict[str, Rule]) -> dict[str, Rule]:
    return {name: rule for names, rule in rules.items() for name in names.split()}


VIEWS = _table(
    {
        "alias detach lift_fresh alpha_dropout feature_alpha_dropout contiguous": _same,
        "to type_as": _same,
        "dropout": partial(_dropout, False),
        "feature_dropout": partial(_dropout, True),
        "view.default reshape _unsafe_view": lambda b, x, shape: b.reshape(x, shape),
        "view_as reshape_as": lambda b, x, other: b.reshape(x, other.shape),
        "flatten.using_ints": _flatten,
        "unflatten.int": _unflatten,
        "squeeze.default": lambda b, x: b.squeeze(x, None),
        "squeeze.dim": lambda b, x, axis: b.squeeze(x, [axis]),
        "squeeze.dims": Builder.squeeze,
        "unsqueeze": Builder.unsqueeze,
        "expand broadcast_to": _expand,
        "expand_as": lambda b, x, other: b.expand(x, other.shape),
        "as_strided": _as_strided,
        "permute": Builder.permute,
        "transpose.int swapaxes swapdims": Builder.transpose,
        "t numpy_T": lambda b, x: b.permute(x, range(x.ndim)[::-1]),
        "mT": lambda b, x: b.transpose(x, -1, -2),
        "movedim.int moveaxis.int": _movedim,
        "slice.Tensor": Builder.slice,
        "narrow.default": lambda b, x, axis, start, size: b.slice(x, axis, start, start + size or None),
        "select.int": Builder.select,
        "split split_with_sizes unsafe_split": lambda b, x, sizes, axis: b.split(x, axis, sizes),
        "chunk unsafe_chunk": lambda b, x, count, axis: b.split(x, axis, ceil(x.shape[axis] / count)),
        "tensor_split.sections tensor_split.indices": _tensor_split,
        "unbind.int": lambda b, x, axis: [b.squeeze(piece, [axis]) for piece in b.split(x, axis, 1)],
    }
)
"""The results of these operators may share memory with their first argument."""

RULES = VIEWS | _table(
    {
        "convolution _convolution": _convolution,
        "conv1d conv2d": _conv,
        "conv_transpose1d conv_transpose2d": _conv_transpose,
        **{op: partial(_compressed, op) for op in EXPORTED},
        "stored_layer": _stored_layer,
        "quantise": lambda b, x, scale, zero, as_rows: b.quantise(x, QuantParams(scale, zero), as_rows),
        "fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask": _fake_quantise,
        "linear": _linear,
        "addmm": _addmm,
        "matmul mm.default bmm.default mv": Builder.matmul,
        "scaled_dot_product_attention": _attention,
        "batch_norm native_batch_norm cudnn_batch_norm _native_batch_norm_legit.default": _flagged_batch_norm,
        "_native_batch_norm_legit_functional": _flagged_batch_norm,
        "_native_batch_norm_legit_no_training": _batch_norm,
        "_native_batch_norm_legit.no_stats": lambda b, x, weight, bias, _, momentum, eps: _batch_norm(
            b, x, weight, bias, None, None, momentum, eps
        ),
        "instance_norm": _instance_norm,
        "layer_norm native_layer_norm": _layer_norm,
        "group_norm": lambda b, x, groups, weight, bias, eps, _: b.group_norm(x, groups, weight, bias, eps),
        "native_group_norm": lambda b, x, weight, bias, *a: b.group_norm(x, a[3], weight, bias, a[4]),
        "linalg_vector_norm": lambda b, x, order, axes, keepdim, _: b.norm(x, order, axes, keepdim),
        "var.dim var.correction": _variance,
        "std.dim std.correction": lambda b, *a: b.emit("sqrt", _variance(b, *a)),
        "max_pool1d max_pool1d_with_indices": partial(_pool, "max_pool2d", 1),
        "max_pool2d max_pool2d_with_indices": partial(_pool, "max_pool2d", 2),
        "avg_pool1d": partial(_pool, "avg_pool2d", 1),
        "avg_pool2d": partial(_pool, "avg_pool2d", 2),
        "avg_pool3d": _avg_pool3d,
        "adaptive_avg_pool1d": partial(_adaptive, "adaptive_avg_pool2d", 1),
        "adaptive_avg_pool2d _adaptive_avg_pool2d": partial(_adaptive, "adaptive_avg_pool2d", 2),
        "adaptive_max_pool1d": partial(_adaptive, "adaptive_max_pool2d", 1),
        "adaptive_max_pool2d": partial(_adaptive, "adaptive_max_pool2d", 2),
        "upsample_nearest1d upsample_nearest2d": partial(_resize, "nearest"),
        "_upsample_nearest_exact1d _upsample_nearest_exact2d": partial(_resize, "nearest-exact"),
        "upsample_linear1d upsample_bilinear2d": partial(_resize, "bilinear"),
        "upsample_bicubic2d": partial(_resize, "bicubic"),
        "pixel_shuffle": lambda b, x, factor: b.emit("pixel_shuffle", x, factor=factor),
        "pixel_unshuffle": lambda b, x, factor: b.emit("pixel_unshuffle", x, factor=factor),
        "channel_shuffle native_channel_shuffle": _channel_shuffle,
        "pad": _pad,
        "constant_pad_nd": lambda b, x, widths, value: _pad(b, x, widths, "constant", value),
        "reflection_pad1d reflection_pad2d": lambda b, x, widths: _pad(b, x, widths, "reflect", 0),
        "replication_pad1d replication_pad2d": lambda b, x, widths: _pad(b, x, widths, "replicate", 0),
        "cat.default concat.default concatenate.default": Builder.concat,
        "stack": lambda b, parts, axis: b.concat([b.unsqueeze(part, axis) for part in parts], axis),
        "repeat tile": Builder.repeat,
        "roll": _roll,
        "flip": _flip,
        "slice_scatter": partial(_scatter, Builder.slice),
        "select_scatter": partial(_scatter, Builder.select),
        "clone lift_fresh_copy _to_copy": _same,
        "native_dropout": partial(_dropout, False),
        "copy": lambda b, old, new, _: b.expand(new, old.shape),
        "fill": lambda b, old, value: b.expand(value, old.shape),
        "zero": lambda b, old: b.expand(0, old.shape),
        "add": partial(_sum, "add"),
        "sub subtract": partial(_sum, "sub"),
        "rsub": lambda b, x, y, alpha: _sum("sub", b, y, x, alpha),
        "mul multiply": _product,
        "div divide true_divide": partial(_product, op="div"),
        "maximum max.other": lambda b, x, y: b.emit("maximum", x, y),
        "minimum min.other": lambda b, x, y: b.emit("minimum", x, y),
        "addcmul": lambda b, x, y, z, factor: b.emit("add", x, b.scale(b.emit("mul", y, z), factor)),
        "neg": lambda b, x: b.scale(x, -1),
        "reciprocal": lambda b, x: b.emit("div", 1, x),
        "rsqrt": lambda b, x: b.emit("div", 1, b.emit("sqrt", x)),
        "square": lambda b, x: b.power(x, 2),
        "pow.Tensor_Scalar pow.Tensor_Tensor": Builder.power,
        "log1p": lambda b, x: b.emit("log", b.emit("add", x, 1)),
        "expm1": lambda b, x: b.emit("sub", b.emit("exp", x), 1),
        "relu": lambda b, x: b.clamp(x, 0, None),
        "relu6": lambda b, x: b.clamp(x, 0, 6),
        "clamp clip hardtanh": Builder.clamp,
        "clamp_min": lambda b, x, low: b.clamp(x, low, None),
        "clamp_max": lambda b, x, high: b.clamp(x, None, high),
        "leaky_relu": lambda b, x, slope: b.emit("leaky_relu", x, slope=float(slope)),
        "rrelu": lambda b, x, low, high, *_: b.emit("leaky_relu", x, slope=(low + high) / 2),
        "prelu": lambda b, x, weight: b.emit("prelu", x, tensors={"weight": weight}),
        "elu": _elu,
        "selu": lambda b, x: _elu(b, x, 1.6732632423543772, 1.0507009873554805),
        "celu": lambda b, x, alpha: _elu(b, x, alpha, 1, 1 / alpha),
        "gelu": lambda b, x, approximate: b.emit("gelu", x, approximate=approximate),
        "softplus": lambda b, x, beta, top: b.emit("softplus", x, beta=float(beta), threshold=float(top)),
        "log_sigmoid": lambda b, x: b.scale(b.emit("softplus", b.scale(x, -1), beta=1.0, threshold=20.0), -1),
        "glu": _glu,
        "softmax.int _softmax _safe_softmax": partial(_softmax, "softmax"),
        "log_softmax.int _log_softmax": partial(_softmax, "log_softmax"),
        "max.default": partial(_reduce, "amax"),
        "min.default": partial(_reduce, "amin"),
        **{op: partial(_reduce, op) for op in having(Trait.REDUCES)},
        **{op: partial(_unary, op) for op in UNARY},
        **aten_discrete.RULES,
        **aten_recurrent.RULES,
    }
)
