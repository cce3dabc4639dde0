"""Nodes that only scale and shift each channel, and so can be folded into a layer."""

import numpy as np

from edgepack.graph.graph import Graph, Node

Affine = tuple[np.ndarray, np.ndarray]
"""A scale and a shift, each a float64 array with one entry a channel."""


def affine_of(graph: Graph, node: Node, name: str, axis: int = 1) -> Affine | None:
    """Return the scale and shift that `node` applies to `name` along `axis`, or None if it does more."""
    shape = graph.shapes[name]
    ones, zeros = np.ones(shape[axis]), np.zeros(shape[axis])
    if node.op == "batch_norm" and axis == 1:
        arrays = {role: graph.tensors[key].detach().double().numpy() for role, key in node.tensors.items()}
        scale = arrays.get("weight", ones) / np.sqrt(arrays["running_var"] + node.attrs["eps"])
        return scale, arrays.get("bias", zeros) - arrays["running_mean"] * scale
    if node.op not in ("add", "sub", "mul", "div") or graph.shapes[node.output] != shape:
        return None
    comes_first = node.inputs[0] == name
    source = graph.made_by(node.inputs[comes_first], "constant")
    constant = graph.tensors[source.tensors["value"]].detach().numpy() if source else None
    if constant is None or not np.isfinite(constant).all():
        return None
    if constant.size not in (1, ((1,) * (len(shape) - constant.ndim) + constant.shape)[axis]):
        return None
    other = constant.ravel() * ones
    if node.op == "div":
        return (1 / other, zeros) if comes_first and other.all() else None
    if node.op == "sub":
        return (ones, -other) if comes_first else (-ones, other)
    return (ones, other) if node.op == "add" else (other, zeros)


def following_affine(graph: Graph, node: Node, axis: int = 1) -> tuple[list[Node], Affine]:
    """Return the nodes after this one that only scale and shift its output, and their joint effect."""
    nodes, name, size = [], node.output, graph.shapes[node.output][axis]
    scale, shift = np.ones(size), np.zeros(size)
    while (after := graph.sole_consumer(name)) and (step := affine_of(graph, after, name, axis)):
        scale, shift, name = scale * step[0], shift * step[0] + step[1], after.output
        nodes.append(after)
    return nodes, (scale, shift)


def scalar_affine(graph: Graph, name: str) -> tuple[str, float, float]:
    """Return the earliest value of which this one is a positive multiple plus a shift, and those numbers."""
    scale, shift = 1.0, 0.0
    while node := graph.made_by(name, "add", "sub", "mul", "div"):
        sources = [each for each in node.inputs if graph.scalar(each) is None]
        step = len(sources) == 1 and graph.shapes[name] and affine_of(graph, node, sources[0], 0)
        if not (step and 1e-9 < scale * step[0][0] < 1e9):
            break
        name, scale, shift = sources[0], scale * float(step[0][0]), shift + scale * float(step[1][0])
    return name, scale, shift


def entry_affine(graph: Graph) -> tuple[float, float]:
    """Return the scale and shift that the first input gets before any layer."""
    name, scale, shift = graph.inputs[0], 1.0, 0.0
    while node := graph.sole_consumer(name):
        step = (
            affine_of(graph, node, name, 0) if any(graph.scalar(x) is not None for x in node.inputs) else None
        )
        if step and step[0][0] > 0:
            scale, shift = scale * float(step[0][0]), shift * float(step[0][0]) + float(step[1][0])
        elif node.op not in ("quantise", "permute", "slice", "resize"):
            break
        name = node.output
    return scale, shift


def scaled_image(graph: Graph, node: Node) -> tuple[str, Affine] | None:
    """If the node only scales and shifts an image's channels, return the image's name and that effect."""
    for name in node.inputs:
        is_image = len(graph.shapes[name]) == 4 and not graph.made_by(name, "constant")
        if is_image and (affine := affine_of(graph, node, name)) and np.isfinite(affine).all():
            return name, affine
    return None
