"""Translate ONNX's comparisons, whole numbers, indexing and non-maximum suppression."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgepack.graph import discrete
from edgepack.graph.builder import Builder
from edgepack.graph.vocabulary import require
from edgepack.graph.writer import Operand, Value
from edgepack.importers.onnx_rule import Attrs, Rule, option
from edgepack.util.progress import note

Indices = Value | Tensor
_LOWEST = float(np.finfo(np.float32).min)


def _extreme_index(largest: bool, b: Builder, a: Attrs, x: Value) -> Value:
    axis = x.axis(a.get("axis", 0))
    if a.get("select_last_index"):
        places = _positions(x.shape, axis).flip(0)
        mirrored = b.emit("gather", x, places[(None,) * axis], axis=axis)
        found = b.emit("sub", x.shape[axis] - 1, discrete.top_indices(b, mirrored, axis, 1, largest))
    else:
        found = discrete.top_indices(b, x, axis, 1, largest)
    return found if a.get("keepdims", 1) else b.squeeze(found, [axis])


def _top(b: Builder, a: Attrs, x: Value, count: Any = None) -> list[Value]:
    (count,) = option({}, "counts", count, [a.get("k")])
    return discrete.top(b, x, a.get("axis", -1), count, bool(a.get("largest", 1)))


def _remainder(b: Builder, a: Attrs, x: Operand, y: Operand) -> Value:
    require(not a["dtype"].is_floating_point, "only integers are supported")
    return discrete.remainder(b, x, y, bool(a.get("fmod")))


def _positions(shape: tuple[int, ...], axis: int) -> Tensor:
    return torch.arange(shape[axis]).view(-1, *[1] * (len(shape) - axis - 1))


def _gather_nd(b: Builder, a: Attrs, x: Operand, indices: Indices) -> Value:
    batches = [_positions(tuple(indices.shape[:-1]), axis) for axis in range(a.get("batch_dims", 0))]
    return discrete.index(b, x, 0, [*batches, *discrete.columns(b, indices)])


def _scatter_elements(b: Builder, a: Attrs, x: Value | Tensor, indices: Indices, new: Operand) -> Value:
    places: list[Indices] = [_positions(tuple(indices.shape), axis) for axis in range(indices.ndim)]
    places[a.get("axis", 0)] = indices
    return discrete.assign(b, x, 0, places, new)


def _suppress(b: Builder, a: Attrs, boxes: Operand, scores: Value | Tensor, *limits: Any) -> Value:
    most, overlap, threshold = (
        option({}, "limits", given, [default])[0]
        for given, default in zip((*limits, None, None, None), (0, 0, _LOWEST), strict=False)
    )
    require(most > 0, "it has no max_output_boxes_per_class")
    first, second = b.split(b.value(boxes), -1, 2)
    if a.get("center_point_box"):
        half = b.scale(second, 0.5)
        corners = [b.emit(op, first, half) for op in ("sub", "add")]
    else:
        corners = [b.emit(op, first, second) for op in ("minimum", "maximum")]
    attrs: Attrs = {"overlap": float(overlap), "threshold": max(float(threshold), _LOWEST)}
    rows = b.emit("suppress", b.concat(corners, -1), scores, count=min(most, scores.shape[-1]), **attrs)
    note(
        f"{b.layer} always gives {rows.shape[0]:,} rows here. Those after the last box are -1, "
        "and what is gathered by them is 0."
    )
    return rows


def _plain(function: Any, since: int = 1) -> Rule:
    return Rule(lambda b, a, *inputs: function(b, *inputs), since=since)


_COMPARISONS = {
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Equal": "equal",
}
_INDEX = "axis keepdims select_last_index"

RULES: dict[str, Rule] = {
    **{name: _plain(partial(discrete.compare, op), 7) for name, op in _COMPARISONS.items()},
    **{name: _plain(partial(discrete.logical, name.lower()), 7) for name in ("And", "Or", "Xor")},
    "Not": _plain(partial(discrete.logical, "not")),
    "IsNaN": _plain(lambda b, x: b.emit("not_equal", x, x)),
    "Where": _plain(discrete.where),
    "Floor": _plain(lambda b, x: b.emit("floor", x)),
    "Round": _plain(lambda b, x: b.emit("round", x)),
    "Ceil": _plain(discrete.ceil),
    "Sign": _plain(discrete.sign),
    "Mod": Rule(_remainder, "fmod"),
    "ArgMax": Rule(partial(_extreme_index, True), _INDEX),
    "ArgMin": Rule(partial(_extreme_index, False), _INDEX),
    "TopK": Rule(_top, "axis k largest sorted"),
    "GatherElements": Rule(lambda b, a, x, at: discrete.gather_elements(b, x, a.get("axis", 0), at), "axis"),
    "GatherND": Rule(_gather_nd, "batch_dims"),
    "ScatterElements": Rule(_scatter_elements, "axis reduction=none"),
    "ScatterND": Rule(
        lambda b, a, x, at, new: discrete.assign(b, x, 0, discrete.columns(b, at), new), "reduction=none"
    ),
    "NonMaxSuppression": Rule(_suppress, "center_point_box=0|1"),
}
