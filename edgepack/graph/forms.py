"""A graph with its layers in other forms and blank weights: all that a time depends on, without any SVD."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from edgepack.graph.graph import Graph, Node, Shape


def _blank(graph: Graph, node: Node, op: str, shapes: Mapping[str, Shape], **attrs: object) -> Node:
    """The node as another operator. Its new tensors, which take no memory, are added to the graph."""
    keys = {role: f"{node.output}\0blank {role}" for role in shapes}
    for role, shape in shapes.items():
        # One tap in a corner has no zero in its DCT, so the compiler takes it for an ordinary filter.
        taps = torch.zeros(shape[2:])
        taps.view(-1)[0] = 1 / shape[1]
        graph.tensors[keys[role]] = taps.expand(shape)
    if "bias" in node.tensors:
        keys["bias"] = node.tensors["bias"]
    return replace(node, op=op, attrs=node.attrs | attrs, tensors=keys)


def factorised(graph: Graph, node: Node, form: str, rank: int, splits: int = 1) -> Node:
    """A `conv2d` or `linear` as spatial, channel, fc or basis. This adds tensors to the graph."""
    outputs, inputs, *kernel = graph.tensors[node.tensors["weight"]].shape
    if form.startswith("basis"):
        shapes = {"basis": (rank, inputs // splits, *kernel), "coefficients": (outputs, splits, rank)}
        return _blank(graph, node, "basis_conv2d", shapes, splits=splits)
    if form == "fc":
        return _blank(graph, node, "lowrank_linear", {"first": (rank, inputs), "second": (outputs, rank)})
    across = kernel[1] if form == "spatial" else 1
    first = (rank * node.attrs["groups"], inputs, kernel[0], kernel[1] // across)
    return _blank(
        graph, node, "lowrank_conv2d", {"first": first, "second": (outputs, rank, 1, across)}, form=form
    )


def dense_baseline(compressed: Graph) -> Graph | None:
    """The same network with plain layers in place of the compressed ones; None if it has none."""
    graph = replace(compressed, tensors=dict(compressed.tensors))

    def dense(node: Node) -> Node:
        shape = {role: graph.tensors[key].shape for role, key in node.tensors.items()}
        match node.op:
            case "lowrank_linear":
                return _blank(graph, node, "linear", {"weight": (shape["second"][0], shape["first"][1])})
            case "lowrank_conv2d":
                _, inputs, height, width = shape["first"]
                weight = (shape["second"][0], inputs, height, width * shape["second"][3])
                return _blank(graph, node, "conv2d", {"weight": weight})
            case "basis_conv2d" | "binary_conv2d":
                channels = graph.shapes[node.output][1], graph.shapes[node.inputs[0]][1]
                kernel = (shape.get("basis") or shape["weight"])[2:]
                return _blank(graph, node, "conv2d", {"weight": (*channels, *kernel)}, groups=1)
        return node

    graph.nodes = [dense(node) for node in compressed.nodes]
    return None if graph.nodes == compressed.nodes else graph
