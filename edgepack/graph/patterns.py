"""Groups of nodes that exporters write for what is really one operator, put together again.

The kernels and the integer fusions then need to know only that operator.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F

from edgepack.graph.attention import with_values_as_channels
from edgepack.graph.graph import Graph, Node
from edgepack.graph.names import Names
from edgepack.graph.ops import run_node
from edgepack.graph.taking import without_unread_rows
from edgepack.graph.vocabulary import is_short_row
from edgepack.util.dtype import FLOAT32

_GATED = {"sigmoid": "silu", "hardsigmoid": "hardswish"}
_BENDS = ("erf", "tanh", "clamp")
_FORMULA, _FORMULA_DEPTH = ("add", "sub", "mul", "div", "pow", *_BENDS), 10
_POINTS = torch.tensor([*torch.linspace(-9, 9, 145), -1e30, -1e4, 1e4, 1e30], dtype=torch.float64)
"""The far ones show a clamp that the usual formula does not have."""
_WRITTEN_OUT = [("gelu", {"approximate": way}, F.gelu(_POINTS, approximate=way)) for way in ("none", "tanh")]
_WRITTEN_OUT += [("hardswish", {}, F.hardswish(_POINTS))]


def self_gated(graph: Graph, node: Node) -> Node | None:
    """A value times its own sigmoid is a SiLU, and times its hard sigmoid a hardswish."""
    for x, gate in (node.inputs, node.inputs[::-1]) if node.op == "mul" else ():
        if (source := graph.made_by(gate, *_GATED)) and source.inputs == (x,):
            return replace(node, op=_GATED[source.op], inputs=(x,))
    return None


def _phase(graph: Graph, name: str) -> tuple[str, int, int] | None:
    """Return the image of which a value is every second row and column, and the first row and column."""
    starts: dict[int, int] = {}
    while (node := graph.made_by(name, "slice")) and node.attrs["axis"] in {2, 3} - starts.keys():
        axis, source = node.attrs["axis"], node.inputs[0]
        if node.attrs["step"] != 2 or graph.shapes[source][axis] != 2 * graph.shapes[name][axis]:
            return None
        starts[axis], name = node.attrs["start"], source
    return (name, starts[2], starts[3]) if len(starts) == 2 else None


def _focus(graph: Graph, node: Node) -> Node | None:
    """YOLO's Focus, a convolution on an image's four phases side by side, is one with a stride of 2."""
    join = graph.made_by(node.inputs[0], "concat") if node.op == "conv2d" else None
    if not join or join.attrs["axis"] != 1 or graph.tensor_dtype(node.tensors["weight"]) != FLOAT32:
        return None
    usual = {"groups": 1, "padding_mode": "zeros", "stride": [1, 1], "dilation": [1, 1]}
    phases = [phase for name in join.inputs if (phase := _phase(graph, name))]
    if len(phases) < len(join.inputs) or len({x for x, *_ in phases}) > 1 or node.attrs | usual != node.attrs:
        return None
    parts = graph.tensors[node.tensors["weight"]].detach().chunk(len(phases), 1)
    weight = torch.zeros(*parts[0].shape[:2], *(2 * size for size in parts[0].shape[2:]))
    for part, (_, row, column) in zip(parts, phases, strict=True):
        weight[:, :, row::2, column::2] += part
    graph.tensors[key := Names(set(graph.tensors)).new(f"{node.layer}.weight")] = weight
    attrs = node.attrs | {"stride": [2, 2], "padding": [2 * each for each in node.attrs["padding"]]}
    return replace(node, inputs=(phases[0][0],), attrs=attrs, tensors=node.tensors | {"weight": key})


def without_focus(graph: Graph) -> Graph:
    """Return the same function with each Focus as one layer, which its factors could no longer become."""
    result = graph.copy()
    nodes = [(not node.integer and _focus(result, node)) or node for node in graph.nodes]
    return graph if nodes == list(graph.nodes) else replace(result, nodes=nodes).live()


def _formula(graph: Graph, node: Node) -> Node | None:
    """Exporters write a GELU or a hardswish in many orders, so it is known by its operators and values."""

    @cache
    def at(name: str, source: str, depth: int) -> torch.Tensor | None:
        own = graph.producers.get(name)
        if name == source:
            return _POINTS
        if (number := graph.scalar(name)) is not None:
            return number.double().reshape(1)
        if not (own and own.op in _FORMULA and depth and not own.integer):
            return None
        operands = [x for each in own.inputs if (x := at(each, source, depth - 1)) is not None]
        return run_node(graph, own, *operands) if len(operands) == len(own.inputs) else None

    sources, bends = dict.fromkeys(node.inputs if node.op in ("mul", "div") else ()), False
    for _ in range(_FORMULA_DEPTH):
        makers = [each for name in sources if (each := graph.made_by(name, *_FORMULA))]
        sources |= dict.fromkeys(name for each in makers for name in each.inputs)
        bends |= any(each.op in _BENDS for each in makers)
    for source in sources if bends else ():
        y = at(node.output, source, _FORMULA_DEPTH)
        for op, attrs, values in _WRITTEN_OUT if graph.shapes[source] == graph.shapes[node.output] else ():
            if y is not None and torch.allclose(y, values, 1e-7, 1e-7):
                return replace(node, op=op, inputs=(source,), attrs=dict(attrs))
    return None


def _mean_of_rows(graph: Graph, name: str) -> str | None:
    mean = graph.made_by(name, "mean")
    is_last = mean and mean.attrs["keepdim"] and mean.attrs["axes"] == [len(graph.shapes[name]) - 1]
    return mean.inputs[0] if mean and is_last and not mean.integer else None


def _uncentred(graph: Graph, name: str) -> str | None:
    less = graph.made_by(name, "sub")
    return less.inputs[0] if less and _mean_of_rows(graph, less.inputs[1]) == less.inputs[0] else None


def _divisor(graph: Graph, node: Node) -> tuple[str, str] | None:
    """If the node divides a value by the square root of another, return both."""
    if node.op == "div" and (root := graph.made_by(node.inputs[1], "sqrt")):
        return node.inputs[0], root.inputs[0]
    for x, other in (node.inputs, node.inputs[::-1]) if node.op == "mul" else ():
        inverse = graph.made_by(other, "pow", "div")
        if inverse and inverse.attrs.get("exponent") == -0.5:
            return x, inverse.inputs[0]
        if inverse and (found := _divisor(graph, inverse)) and graph.scalar(found[0]) == 1:
            return x, found[1]
    return None


def _layer_norm(graph: Graph, node: Node) -> Node | None:
    """Rows less their means, over the root of their mean square plus a little, are a layer norm."""
    centred, variance = _divisor(graph, node) or ("", "")
    x, plus = _uncentred(graph, centred), graph.made_by(variance, "add")
    if not (x and plus and graph.shapes[node.output] == graph.shapes[x]):
        return None
    eps = graph.scalar(plus.inputs[1])
    square = graph.made_by(_mean_of_rows(graph, plus.inputs[0]) or "", "mul")
    fits = square and all(_uncentred(graph, each) == x for each in square.inputs)
    if not (fits and is_short_row(graph.shapes[x]) and eps is not None and 0 <= eps <= 1):
        return None
    return replace(node, op="layer_norm", inputs=(x,), attrs={"eps": eps.item()})


PATTERNS: tuple[Callable[[Graph, Node], Node | None], ...] = (self_gated, _focus, _formula, _layer_norm)
"""Each is given the last node of a group, and returns the node that replaces it. It may add tensors."""


def with_whole_operators(graph: Graph) -> Graph:
    """Return the same function with each pattern as one node, and no unread rows. Integer nodes stay."""
    graph = with_values_as_channels(graph)

    def whole(node: Node) -> Node:
        found = (pattern(graph, node) for pattern in PATTERNS if not (node.integer or node.qparams))
        return next(filter(None, found), node)

    return without_unread_rows(replace(graph, nodes=list(map(whole, graph.nodes))).live())
