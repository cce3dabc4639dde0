"""Exact multiply-accumulate, parameter and byte counts."""

from dataclasses import dataclass
from math import prod

from edgepack.graph.forms import form_of, kind_of
from edgepack.graph.graph import Graph, Node, Shape


@dataclass
class LayerCount:
    layer: str
    op: str
    output_shape: Shape
    macs: int = 0
    parameters: int = 0
    """This counts trainable values, as PyTorch does. A shared tensor counts at its first use only."""
    weight_bytes: int = 0
    """This counts all that the layer stores, running statistics too, with eight binary weights a byte."""
    activation_bytes: int = 0
    """This counts the layer's inputs and its output."""


def node_macs(graph: Graph, node: Node) -> int:
    """Count the multiply-adds over the whole batch. Bias, batch norm and activations count as none.

    Taps that fall on padding count, and a binary MAC counts as one.
    """
    if kind_of(node.op, node.attrs):
        return form_of(graph, node).macs
    if node.op not in ("conv_transpose2d", "matmul"):
        return 0
    source = graph.shapes[node.inputs[0]]
    if node.op == "matmul":
        return prod(graph.shapes[node.output]) * source[-1]
    return prod(source[:1] + source[2:]) * graph.tensors[node.tensors["weight"]].numel()


def total_macs(graph: Graph) -> int:
    return sum(node_macs(graph, node) for node in graph.nodes)


def weighted_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node_macs(graph, node)]


def layer_counts(graph: Graph) -> list[LayerCount]:
    """Return a row for each layer, in order of first use, with the operator of its costliest node."""
    layers: dict[str, LayerCount] = {}
    seen: set[str] = set()
    for node in graph.nodes:
        shape, macs = graph.shapes[node.output], node_macs(graph, node)
        count = layers.setdefault(node.layer, LayerCount(node.layer, node.op, shape))
        if macs > count.macs or count.op == "constant":
            count.op = node.op
        count.output_shape = shape
        count.macs += macs
        if node.inputs:
            count.activation_bytes += sum(map(graph.nbytes, (*node.inputs, node.output)))
        for role, key in node.tensors.items():
            if key not in seen:
                seen.add(key)
                size = graph.tensors[key].numel()
                count.weight_bytes += graph.tensor_dtype(key).nbytes(size)
                if not role.endswith(("running_mean", "running_var", "scale")) and node.attrs.get(
                    "trainable", True
                ):
                    count.parameters += size
    return list(layers.values())
