"""Nodes that only scale and shift each channel, and so can be folded into a layer."""

from collections.abc import Mapping

import numpy as np

from edgepack.graph.graph import Graph, Node

Affine = tuple[np.ndarray, np.ndarray]
"""A scale and a shift for each channel, in float64."""


def affine_of(
    graph: Graph, constants: Mapping[str, np.ndarray], node: Node, name: str, axis: int = 1
) -> Affine | None:
    """What `node` does to the value `name`, if it only scales and shifts along `axis`."""
    shape = graph.shapes[name]
    ones, zeros = np.ones(shape[axis]), np.zeros(shape[axis])
    if node.op == "batch_norm" and axis == 1:
        arrays = {role: graph.tensors[key].detach().double().numpy() for role, key in node.tensors.items()}
        scale = arrays.get("weight", ones) / np.sqrt(arrays["running_var"] + node.attrs["eps"])
        return scale, arrays.get("bias", zeros) - arrays["running_mean"] * scale
    if node.op not in ("add", "sub", "mul", "div") or graph.shapes[node.output] != shape:
        return None
    comes_first = node.inputs[0] == name
    constant = constants.get(node.inputs[comes_first])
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
