"""Groups of nodes that exporters write for what is really one operator, put together again.

The kernels and the integer fusions then need to know only that operator.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from edgepack.graph.graph import Graph, Node
from edgepack.graph.names import Names
from edgepack.util.dtype import FLOAT32

_GATED = {"sigmoid": "silu", "hardsigmoid": "hardswish"}


def _self_gated(graph: Graph, node: Node) -> Node | None:
    """A value times its own sigmoid is a SiLU, and times its hard sigmoid a hardswish."""
    for x, gate in (node.inputs, node.inputs[::-1]) if node.op == "mul" else ():
        if (source := graph.made_by(gate, *_GATED)) and source.inputs == (x,):
            return replace(node, op=_GATED[source.op], inputs=(x,))
    return None


def _phase(graph: Graph, name: str) -> tuple[str, int, int] | None:
    """Return the image of which a value is every second row and column, and the first row and column."""
    starts = {}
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


PATTERNS: tuple[Callable[[Graph, Node], Node | None], ...] = (_self_gated, _focus)
"""Each is given the last node of a group, and returns the node that replaces it. It may add tensors."""


def with_whole_operators(graph: Graph) -> Graph:
    """Return the same function with each pattern as one node. Nodes that compute in integers stay."""
    graph = graph.copy()

    def whole(node: Node) -> Node:
        found = (pattern(graph, node) for pattern in PATTERNS if not (node.integer or node.qparams))
        return next(filter(None, found), node)

    return replace(graph, nodes=list(map(whole, graph.nodes))).live()
