"""Translate ATen's comparisons, whole numbers and indexing. `aten_rules.py` says what a rule is."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from edgepack.graph import discrete
from edgepack.graph.builder import Builder
from edgepack.graph.vocabulary import broadcast, require
from edgepack.graph.writer import Operand, Value

Indices = Sequence[Value | Tensor | None]


def _where(b: Builder, condition: Value | Tensor, chosen: Operand, other: Operand) -> Value:
    """Translate `where`, and recognise a decomposed assignment to one index, PReLU or softplus in it."""
    if isinstance(condition, Tensor) and condition.numel() in condition.shape:
        chosen, other, size = b.value(chosen), b.value(other), condition.numel()
        shape = broadcast(broadcast(chosen.shape, other.shape), tuple(condition.shape))
        axis = condition.shape.index(size) - condition.ndim
        if size == 1:
            return b.expand(chosen if condition else other, shape)
        both = b.concat([b.expand(chosen, shape), b.expand(other, shape)], axis)
        return b.take(both, axis, [i if yes else size + i for i, yes in enumerate(condition.flatten())])
    test, node = (b.producers.get(x.name) if isinstance(x, Value) else None for x in (condition, other))
    if test and test.op == "greater" and node and isinstance(chosen, Value) and test.inputs[0] == chosen.name:
        bound = _number(b, b.operands(test)[1])
        if node.op == "mul" and bound == 0 and chosen.name in node.inputs:
            slope = b.known(b.operands(node)[node.inputs[0] == chosen.name])
            if slope is not None and broadcast(chosen.shape, tuple(slope.shape)) == chosen.shape:
                return b.prelu(chosen, slope)
        # log(exp(x) + 1), with beta = 1
        for op in ("log", "add", "exp"):
            if node is None or node.op != op or (op == "add" and _number(b, b.operands(node)[1]) != 1):
                break
            source = b.operands(node)[0]
            node = b.producers.get(source.name)
        else:
            if source == chosen and bound is not None:
                return b.emit("softplus", chosen, beta=1.0, threshold=bound)
    return discrete.where(b, condition, chosen, other)


def _number(b: Builder, x: Value) -> float | None:
    known = b.known(x)
    return float(known) if known is not None and known.ndim == 0 else None


def _extreme_index(largest: bool, b: Builder, x: Value, axis: int | None, keepdim: bool) -> Value:
    if axis is None:
        found = discrete.top_indices(b, b.reshape(x, [-1]), 0, 1, largest)
        return b.reshape(found, [1] * x.ndim if keepdim else [])
    found = discrete.top_indices(b, x, axis, 1, largest)
    return found if keepdim else b.squeeze(found, [axis])


def _extreme(largest: bool, b: Builder, x: Value, axis: int, keepdim: bool) -> list[Value]:
    values = b.reduce("amax" if largest else "amin", x, axis, keepdim)
    return [values, _extreme_index(largest, b, x, axis, keepdim)]


def _sort(b: Builder, x: Value, *options: Any) -> list[Value]:
    axis, descending = options[-2:]
    return discrete.top(b, x, axis, x.shape[axis], descending)


def _any(
    op: str, b: Builder, x: Value, axes: Sequence[int] | int | None = None, keepdim: bool = False
) -> Value:
    return b.reduce(op, discrete.as_boolean(b, x), axes, keepdim)


def _adjacent(indices: Indices) -> tuple[int, list[Value | Tensor]]:
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    require(axes[-1] - axes[0] == len(axes) - 1, "it indexes axes that are not next to each other")
    return axes[0], [each for each in indices if each is not None]


def _index(b: Builder, x: Value | Tensor, indices: Indices) -> Value:
    """Translate indexing. Fixed indices along an axis each, as in `x[:, order]`, become slices."""
    axis, chosen = _adjacent(indices)
    lists = [
        each.flatten().tolist()
        for place, each in enumerate(chosen, 1)
        if isinstance(each, Tensor)
        and each.dtype != torch.bool
        and tuple(each.shape) == (each.numel(), *[1] * (len(chosen) - place))
    ]
    if len(lists) < len(chosen):
        return discrete.index(b, x, axis, chosen)
    x = b.value(x)
    for place, each in enumerate(lists, axis):
        x = b.take(x, place, each)
    return x


def _index_select(b: Builder, x: Value | Tensor, axis: int, index: Value | Tensor) -> Value:
    index = b.reshape(index, [-1]) if isinstance(index, Value) else index.flatten()
    return _index(b, x, [*[None] * (axis % x.ndim), index])


def _index_put(b: Builder, x: Operand, indices: Indices, new: Operand, accumulate: bool) -> Value:
    require(not accumulate, "accumulating is not supported")
    return discrete.assign(b, x, *_adjacent(indices), new)


def _assign_by_mask(
    b: Builder, x: Value | Tensor, indices: Indices, new: Value | Tensor, adds: bool
) -> Value:
    """Translate `x[mask] = number`."""
    axis, (mask, *others) = _adjacent(indices)
    require(not (others or adds or new.ndim), "a dynamic shape: through a mask it can assign only one number")
    return discrete.where(b, b.reshape(mask, (*mask.shape, *[1] * (x.ndim - axis - mask.ndim))), new, x)


def _take_along(b: Builder, x: Value | Tensor, indices: Value | Tensor, axis: int) -> Value:
    require(axis is not None, "it needs an axis")
    return b.emit("gather", x, indices, axis=axis % x.ndim)


def _suppress(b: Builder, boxes: Value, scores: Value, count: int, overlap: float, threshold: float) -> Value:
    return b.emit("suppress", boxes, scores, count=count, overlap=overlap, threshold=threshold)


def _gather(b: Builder, x: Value, *arguments: Any) -> Value:
    if isinstance(arguments[0], int):
        return discrete.gather_elements(b, x, *arguments[:2])
    return _take_along(b, x, *arguments)  # edgepack's own, which has its indices first


def for_types(
    name: str, operands: Sequence[torch.dtype], result: torch.dtype, arguments: Sequence[Any]
) -> Callable[..., Any] | None:
    """Return a rule in place of the operator's own if the types need one. Refuse what floats cannot do."""
    masked = any(
        dtype in (torch.bool, torch.uint8) for dtype in operands[1 : -1 if name == "index_put" else None]
    )
    if name in ("index", "_unsafe_index"):
        require(not masked, "a dynamic shape: it selects by a mask")
    if name == "index_put" and masked:
        return _assign_by_mask
    if result.is_floating_point:
        return None
    if name in ("to", "type_as", "_to_copy"):
        return None if operands[0] == result else lambda b, x, *_: discrete.convert(b, x, operands[0], result)
    kind = str(result).removeprefix("torch.")
    converts = name in ("copy", "fill") or any(isinstance(each, torch.dtype) for each in arguments)
    require(
        not converts or set(operands) == {result}, f"it converts to {result} as it goes; do so with .to()"
    )
    require(result == torch.bool or not name.startswith("bitwise"), f"it works on the bits of {kind}")
    wraps = name in ("add", "sub", "rsub", "mul", "neg", "abs", "pow", "square") and result.itemsize < 4
    require(
        not wraps or (name, result) == ("mul", torch.bool), f"it computes in {kind}; convert to float first"
    )
    return None


_COMPARISONS = {"gt": "greater", "ge": "greater_equal", "lt": "less", "le": "less_equal", "ne": "not_equal"}
RULES: dict[str, Callable[..., Any]] = {
    **{f"{short} {op}": partial(discrete.compare, op) for short, op in _COMPARISONS.items()},
    "eq": partial(discrete.compare, "equal"),
    **{f"logical_{op} bitwise_{op}": partial(discrete.logical, op) for op in ("not", "and", "or", "xor")},
    "isnan": lambda b, x: b.emit("not_equal", x, x),
    "any": partial(_any, "amax"),
    "all": partial(_any, "amin"),
    "where.self where.ScalarSelf where.ScalarOther where.Scalar": _where,
    "masked_fill": lambda b, x, mask, value: discrete.where(b, mask, value, x),
    "ceil": discrete.ceil,
    "trunc fix": discrete.truncate,
    "sign sgn": discrete.sign,
    "floor_divide": discrete.floor_divide,
    "remainder": discrete.remainder,
    "fmod": partial(discrete.remainder, truncated=True),
    "argmax": partial(_extreme_index, True),
    "argmin": partial(_extreme_index, False),
    "max.dim": partial(_extreme, True),
    "min.dim": partial(_extreme, False),
    "topk": lambda b, x, count, axis, largest, _: discrete.top(b, x, axis, count, largest),
    "sort": _sort,
    "argsort": lambda *arguments: _sort(*arguments)[1],
    "top_indices": discrete.top_indices,
    "suppress": _suppress,
    "gather.default": _gather,
    "take_along_dim": _take_along,
    "embedding": lambda b, table, indices, *_: discrete.index(b, table, 0, [indices]),
    "index.Tensor _unsafe_index": _index,
    "index_select.default": _index_select,
    "index_put": _index_put,
}
