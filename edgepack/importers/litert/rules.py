"""Write each of LiteRT's operators in the graph's vocabulary.

A rule takes the builder, the operator and its inputs, which hold real values whether or not the file
quantises them. It returns one `Held` for each output.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import tflite
import torch
from torch import Tensor

from edgepack.graph import discrete
from edgepack.graph.builder import Builder
from edgepack.graph.graph import channels_first
from edgepack.graph.vocabulary import broadcast, check_shape, require
from edgepack.graph.writer import Operand, Value
from edgepack.importers.aten_rules import RULES as ATEN
from edgepack.importers.litert import layers
from edgepack.importers.litert.layers import activated, numbers
from edgepack.importers.litert.layout import CHANNELS_FIRST, Content, Held, LayoutBuilder
from edgepack.importers.litert.schema import Operator

Rule = Callable[..., Any]
_L2_FLOOR = 1e-6


def _elementwise(function: Callable[..., Operand], *options: str, fused: bool = False) -> Rule:
    """Return the rule that calls `function` with the builder, the operands, and then these options."""

    def rule(b: LayoutBuilder, op: Operator, *inputs: Content) -> Held:
        operands, order = b.aligned(inputs)
        y = b.value(function(b, *operands, *map(op.option, options)))
        return Held(activated(b, op, y) if fused else y, order)

    return rule


def _emitting(op: str) -> Callable[..., Value]:
    return lambda b, *operands: b.emit(op, *operands)


def _divide(b: LayoutBuilder, op: Operator, x: Content, y: Content) -> Held:
    is_whole = "int" in op.outputs[0].dtype and not op.outputs[0].is_quantised
    return _elementwise(discrete.truncated_divide if is_whole else _emitting("div"), fused=True)(b, op, x, y)


def _cast(b: LayoutBuilder, op: Operator, x: Content) -> Held:
    assert op.inputs[0]
    source, target = (getattr(torch, each.dtype) for each in (op.inputs[0], op.outputs[0]))
    require(target in (torch.float32, torch.int32, torch.int64, torch.bool, source), "it may wrap around")
    held = b.held(x)
    return held.like(discrete.convert(b, held.value, source, target))


def _prelu(b: Builder, x: Operand, slope: Operand) -> Value:
    require(isinstance(slope, Tensor), "its slope is computed from the input")
    return b.prelu(b.value(x), torch.as_tensor(slope))


def _softmax(kind: str, b: LayoutBuilder, op: Operator, x: Content) -> Held:
    held, sharpness = b.held(x), op.option("Beta") if kind == "softmax" else 1
    return held.like(b.emit(kind, b.scale(held.value, sharpness), axis=held.axis(-1)))


def _normalise(b: LayoutBuilder, op: Operator, x: Content) -> Held:
    held = b.held(x)
    length = b.clamp(b.norm(held.value, 2, [held.axis(-1)], True), _L2_FLOOR, None)
    return held.like(activated(b, op, b.emit("div", held.value, length)))


def _reduce(kind: str, b: LayoutBuilder, op: Operator, x: Content, axes: Content) -> Held:
    held, keeps = b.held(x), op.option("KeepDims")
    chosen = sorted(set(map(held.axis, numbers(axes, "axes"))))
    return (
        held.without(b.reduce(kind, held.value, chosen, keeps), [] if keeps else chosen) if chosen else held
    )


def _extreme_index(largest: bool, b: LayoutBuilder, op: Operator, x: Content, axes: Content) -> Held:
    held = b.held(x)
    (axis,) = map(held.axis, numbers(axes, "axes"))
    return held.without(b.squeeze(discrete.top_indices(b, held.value, axis, 1, largest), [axis]), [axis])


def _top(b: LayoutBuilder, op: Operator, x: Content, count: Content) -> list[Held]:
    held = b.held(x)
    return list(map(held.like, discrete.top(b, held.value, held.axis(-1), *numbers(count, "counts"))))


def _reshape(b: LayoutBuilder, op: Operator, x: Content, shape: Content | None = None) -> Held:
    if shape is not None and shape.ndim == 1:
        return b.reshaped(x, numbers(shape, "sizes"))
    stated = list(map(op.table.NewShape, range(min(op.option("NewShapeLength"), 16)))) if op.table else []
    return b.reshaped(x, [] if stated == [0] else stated)


def _squeeze(b: LayoutBuilder, op: Operator, x: Content) -> Held:
    held, count = b.held(x), min(op.option("SqueezeDimsLength"), 16)
    axes = [held.axis(op.table.SqueezeDims(at)) for at in range(count)] or range(held.ndim)
    ones = [axis for axis in axes if held.value.shape[axis] == 1]
    return held.without(b.squeeze(held.value, ones), ones)


def _expanded(b: LayoutBuilder, x: Content, axis: int) -> Held:
    require(-x.ndim - 1 <= axis <= x.ndim, f"its input {list(x.shape)} has no axis {axis}")
    return Held.as_it_is(b.unsqueeze(b.arranged(x), axis))


def _joined(b: LayoutBuilder, parts: Sequence[Content], axis: int) -> Held:
    parts = [part for part in parts if 0 not in part.shape]
    held = [part for part in parts if isinstance(part, Held)] or [b.held(parts[0])]
    lead = max(held, key=lambda part: part.order != tuple(range(part.ndim)))
    return lead.like(b.concat([b.arranged(part, lead.order) for part in parts], lead.axis(axis)))


def _concatenate(b: LayoutBuilder, op: Operator, *parts: Content) -> Held:
    joined = _joined(b, parts, op.option("Axis"))
    return joined.like(activated(b, op, joined.value))


def _pack(b: LayoutBuilder, op: Operator, *parts: Content) -> Held:
    return _joined(b, [_expanded(b, part, op.option("Axis")) for part in parts], op.option("Axis"))


def _unpack(b: LayoutBuilder, op: Operator, x: Content) -> list[Held]:
    held = b.held(x)
    axis = held.axis(op.option("Axis"))
    return [held.without(b.squeeze(part, [axis]), [axis]) for part in b.split(held.value, axis, 1)]


def _split(b: LayoutBuilder, op: Operator, x: Content, sizes: Content | None, axes: Content) -> list[Held]:
    held = b.held(x)
    (axis,) = map(held.axis, numbers(axes, "axes"))
    total, count = held.value.shape[axis], len(op.outputs)
    given = [total // count] * count if sizes is None else numbers(sizes, "sizes")
    given = [total - sum(given) - 1 if size == -1 else size for size in given]
    require(sum(given) == total, "its parts do not add up to its input")
    return list(map(held.like, b.split(held.value, axis, given)))


def _slice(b: LayoutBuilder, op: Operator, x: Content, starts: Content, sizes: Content) -> Held:
    held = b.held(x)
    y, spans = held.value, (held.by_axis(numbers(each, "bounds")) for each in (starts, sizes))
    for axis, (start, size) in enumerate(zip(*spans, strict=True)):
        require(0 <= start <= start + max(size, 0) <= y.shape[axis], "it reaches outside its input")
        y = b.slice(y, axis, start, None if size == -1 else start + size)
    return held.like(y)


def _strided_slice(b: LayoutBuilder, op: Operator, x: Content, *bounds: Content) -> Held:
    spans = list(zip(*(numbers(each, "bounds") for each in bounds), strict=True))

    def has(mask: str, at: int) -> bool:
        return bool(op.option(f"{mask}Mask") >> at & 1)

    held, axis, dropped = b.held(x), 0, []
    for at, (start, stop, step) in enumerate(spans):
        if has("Ellipsis", at):
            axis = held.ndim - sum(not has("NewAxis", later) for later in range(at + 1, len(spans)))
            continue
        if has("NewAxis", at):
            held = _expanded(b, held, axis)
        elif has("ShrinkAxis", at):
            dropped.append(axis)
            held = held.like(b.take(held.value, held.axis(axis), [0 if has("Begin", at) else start]))
        else:
            start, stop = None if has("Begin", at) else start, stop + start * op.option("Offset")
            held = held.like(
                b.slice(held.value, held.axis(axis), start, None if has("End", at) else stop, step)
            )
        axis += 1
    axes = list(map(held.axis, dropped))
    return held.without(b.squeeze(held.value, axes), axes)


def _padded(b: LayoutBuilder, x: Content, widths: Content, mode: str, fill: float = 0) -> Held:
    held, given = b.held(x), numbers(widths, "widths")
    if channels_first(held.shape) != held.shape:  # A picture, whose first layer can take the padding over.
        held = Held(b.arranged(held, CHANNELS_FIRST), CHANNELS_FIRST)
    require(min(given) >= 0, "a width is negative")
    return held.like(b.pad(held.value, held.by_axis(given[::2]), held.by_axis(given[1::2]), mode, fill))


def _pad(b: LayoutBuilder, op: Operator, x: Content, widths: Content, fill: Content | None = None) -> Held:
    return _padded(b, x, widths, "constant", *([] if fill is None else numbers(fill, "values")))


def _mirror_pad(b: LayoutBuilder, op: Operator, x: Content, widths: Content) -> Held:
    if op.option("Mode") == tflite.MirrorPadMode.REFLECT:
        return _padded(b, x, widths, "reflect")
    require(max(numbers(widths, "widths")) <= 1, "symmetric padding is supported for one pixel only")
    return _padded(b, x, widths, "replicate")


def _tile(b: LayoutBuilder, op: Operator, x: Content, counts: Content) -> Held:
    held = b.held(x)
    return held.like(b.repeat(held.value, held.by_axis(numbers(counts, "counts"))))


def _broadcast(b: LayoutBuilder, op: Operator, x: Content, shape: Content) -> Held:
    sizes = check_shape(numbers(shape, "sizes"))
    require(broadcast(tuple(x.shape), sizes) == sizes, f"{list(x.shape)} cannot grow to {list(sizes)}")
    (operand,), order = b.aligned([x], len(sizes))
    return Held(b.expand(operand, [sizes[axis] for axis in order]), order)


def _reverse(b: LayoutBuilder, op: Operator, x: Content, axes: Content) -> Held:
    held = b.held(x)
    chosen = map(held.axis, numbers(axes, "axes"))
    return held.like(reduce(lambda y, axis: b.slice(y, axis, None, None, -1), chosen, held.value))


def _gather(b: LayoutBuilder, op: Operator, x: Content, indices: Content) -> Held:
    require(not op.option("BatchDims"), "batch_dims is not supported")
    held = b.held(x)
    if isinstance(indices, Tensor) and indices.ndim <= 1:
        axis = held.axis(op.option("Axis"))
        taken = b.take(held.value, axis, numbers(indices, "indices"))
        return held.like(taken) if indices.ndim else held.without(b.squeeze(taken, [axis]), [axis])
    table, places = b.arranged(held), b.arranged(indices) if isinstance(indices, Held) else indices
    return Held.as_it_is(discrete.index(b, table, table.axis(op.option("Axis")), [places]))


def _gather_nd(b: LayoutBuilder, op: Operator, x: Content, indices: Content) -> Held:
    places = b.arranged(indices) if isinstance(indices, Held) else indices
    return Held.as_it_is(discrete.index(b, b.arranged(x), 0, discrete.columns(b, places)))


def _squared_difference(b: Builder, x: Operand, y: Operand) -> Value:
    return b.power(b.emit("sub", x, y), 2)


_CLAMPS = {"RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_SAME_NAME = ("abs", "exp", "log", "sqrt", "tanh", "floor", "round", "maximum", "minimum")
_FUNCTIONS: dict[str, Callable[..., Operand]] = {
    **{name.upper(): _emitting(name) for name in _SAME_NAME},
    **{name.upper(): partial(discrete.compare, name) for name in discrete.COMPARISONS},
    **{f"LOGICAL_{name.upper()}": partial(discrete.logical, name) for name in ("and", "or", "not")},
    **{name: partial(Builder.clamp, low=low, high=high) for name, (low, high) in _CLAMPS.items()},
    **dict.fromkeys(("SELECT", "SELECT_V2"), discrete.where),
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE", "DENSIFY"), lambda b, x: x),
    "LOGISTIC": _emitting("sigmoid"),
    "HARD_SWISH": _emitting("hardswish"),
    "ELU": lambda b, x: b.emit("elu", x, alpha=1.0),
    "PRELU": _prelu,
    "NEG": lambda b, x: b.scale(x, -1),
    "SQUARE": lambda b, x: b.power(x, 2),
    "RSQRT": lambda b, x: b.emit("div", 1, b.emit("sqrt", x)),
    "POW": Builder.power,
    "CEIL": discrete.ceil,
    "SIGN": discrete.sign,
    "SQUARED_DIFFERENCE": _squared_difference,
    "FLOOR_DIV": discrete.floor_divide,
    "FLOOR_MOD": discrete.remainder,
    "ADD_N": lambda b, *terms: reduce(partial(b.emit, "add"), terms),
}
_REDUCTIONS = {"MEAN": "mean", "SUM": "sum", "REDUCE_MAX": "amax", "REDUCE_MIN": "amin"}

RULES: dict[str, Rule] = {
    **layers.RULES,
    **{name: _elementwise(function) for name, function in _FUNCTIONS.items()},
    **{name.upper(): _elementwise(_emitting(name), fused=True) for name in ("add", "sub", "mul")},
    **{name: partial(_reduce, kind) for name, kind in _REDUCTIONS.items()},
    "DIV": _divide,
    "LEAKY_RELU": _elementwise(ATEN["leaky_relu"], "Alpha"),
    "GELU": _elementwise(lambda b, x, rough: ATEN["gelu"](b, x, "tanh" if rough else "none"), "Approximate"),
    "CAST": _cast,
    "SOFTMAX": partial(_softmax, "softmax"),
    "LOG_SOFTMAX": partial(_softmax, "log_softmax"),
    "L2_NORMALIZATION": _normalise,
    "ARG_MAX": partial(_extreme_index, True),
    "ARG_MIN": partial(_extreme_index, False),
    "TOPK_V2": _top,
    "SHAPE": lambda b, op, x: torch.tensor(tuple(x.shape)).long(),
    "FILL": lambda b, op, shape, value: _broadcast(b, op, value, shape),
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": lambda b, op, x, axes: _expanded(b, x, *numbers(axes, "axes")),
    "TRANSPOSE": lambda b, op, x, axes: b.held(x).transposed(numbers(axes, "axes")),
    "CONCATENATION": _concatenate,
    "PACK": _pack,
    "UNPACK": _unpack,
    "SPLIT": lambda b, op, axes, x: _split(b, op, x, None, axes),
    "SPLIT_V": _split,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    **dict.fromkeys(("PAD", "PADV2"), _pad),
    "MIRROR_PAD": _mirror_pad,
    "TILE": _tile,
    "BROADCAST_TO": _broadcast,
    "REVERSE_V2": _reverse,
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
}
