"""Runs of nodes that only move elements, seen as one map from each element to its place in their source."""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch

from edgepack.compiler.values import Values, nchw
from edgepack.graph.graph import Graph, Node
from edgepack.graph.ops import run_node
from edgepack.util.dtype import DType

VIEWS = ("reshape", "permute", "slice")
_MAX_NODES = 32


def places_after(graph: Graph, source: str, nodes: Sequence[Node], places: np.ndarray) -> np.ndarray:
    """Move `places`, which has the shape of `source`, as the nodes move its elements."""
    known = {source: torch.from_numpy(places)}
    for node in nodes:
        known[node.output] = run_node(graph, node, *(known[name] for name in node.inputs))
    return known[nodes[-1].output].numpy() if nodes else places


def numbered(shape: Sequence[int]) -> np.ndarray:
    return np.arange(prod(shape), dtype=np.int32).reshape(shape)


def places_in(values: Values, name: str, layout: str, dtype: DType) -> np.ndarray:
    """Return the offset of each of the value's elements, in the layout "plain" or "image"."""
    shape = values.graph.shapes[name]
    if layout == "plain":
        return numbered(shape)
    batch, channels, height, width = nchw(shape)
    pixels = numbered((batch, height, width, values.core.padded(channels, dtype)))
    return pixels[..., :channels].transpose(0, 3, 1, 2).reshape(shape)


def runs_after(graph: Graph, name: str) -> list[list[Node]]:
    """Return each run of moves that alone reads a value and gives one value, from the longest to none."""
    nodes: list[Node] = []
    found, seen, needed = [nodes], {name}, [name]
    while len(nodes) < _MAX_NODES:
        readers = (node for each in needed for node in graph.consumers[each] if node.output not in seen)
        node = next((x for x in readers if x.op in (*VIEWS, "concat") and seen.issuperset(x.inputs)), None)
        if node is None:
            break
        nodes = [*nodes, node]
        seen.add(node.output)
        needed = [
            each
            for each in (*needed, node.output)
            if each in graph.outputs or any(reader.output not in seen for reader in graph.consumers[each])
        ]
        if needed == [node.output]:
            found.insert(0, nodes)
    return found


def end_of(name: str, nodes: Sequence[Node]) -> str:
    return nodes[-1].output if nodes else name
