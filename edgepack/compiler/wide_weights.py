"""Give a layer whose weights take nine bits the int8 weights that its kernels multiply.

An asymmetric uint8 tensor, less its zero point, has a few weights beyond 127: those that set its range. Each
is split between its input channel and a copy of that channel, so every sum stays what it was. The layers in
front write the copy, for the price of one more filter. The kernels of a depthwise layer, and of a layer on a
photograph, split their own.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from edgepack.graph.counts import node_macs
from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.layers import is_depthwise
from edgepack.graph.stored import int8_parts
from edgepack.graph.vocabulary import Trait, having
from edgepack.util.dtype import INT16


def _parts(graph: Graph, node: Node) -> list[Tensor]:
    """Return int8 weights that add up to those of a layer that must be split, and none for any other node."""
    key = node.tensors.get("weight", "") if node.op in ("conv2d", "linear") else ""
    if not (key and graph.tensor_dtype(key) == INT16 and node.attrs.get("groups", 1) == 1):
        return []
    weight = graph.tensors[key]
    is_stem = node.attrs.get("dilation") == [1, 1] and weight.shape[1] <= 3 and weight.shape[2] > 1
    return [] if is_stem else int8_parts(weight)


def _channels(part: Tensor) -> list[int]:
    return part.transpose(0, 1).flatten(1).any(1).nonzero().flatten().tolist()


def _beyond(parts: list[Tensor]) -> list[int]:
    return [channel for part in parts[1:] for channel in _channels(part)]


def _is_plain(node: Node) -> bool:
    return node.op == "conv2d" and node.attrs["groups"] == 1 and "weight_scale" in node.tensors


def _keeps_channels(graph: Graph, node: Node) -> bool:
    if node.op == "add":
        return len({graph.shapes[name] for name in node.inputs}) == 1
    is_channelwise = node.op in (*having(Trait.CHANNELWISE), "quantise") and not node.tensors
    return is_channelwise or (is_depthwise(graph, node) and "weight_scale" in node.tensors)


def _copies(graph: Graph) -> dict[str, list[int]]:
    """Return the channels that each value repeats. All values that pass their channels on repeat the same."""
    linked, fixed = DisjointSet([*graph.inputs, *graph.producers]), {*graph.inputs, *graph.outputs}
    for node in graph.nodes:
        if _keeps_channels(graph, node):
            for name in node.inputs:
                linked.merge(name, node.output)
        elif not _is_plain(node):
            fixed.update((*node.inputs, node.output))
    wanted: dict[str, dict[tuple[int, int], None]] = defaultdict(dict)
    for node in graph.nodes:
        for level, part in enumerate(_parts(graph, node)[1:]):
            wanted[linked[node.inputs[0]]].update({(level, each): None for each in _channels(part)})
    groups = (each for each in linked.subsets() if each.isdisjoint(fixed))
    return {name: [each for _, each in wanted[linked[name]]] for group in groups for name in group}


def _split(parts: list[Tensor], copies: list[int]) -> Tensor:
    """Return the weights for an input with these copies after its channels. A channel may have several."""
    first, *others = parts
    levels = [copies[:at].count(channel) for at, channel in enumerate(copies)]
    columns = [
        others[level][:, [channel]] if level < len(others) else torch.zeros_like(first[:, :1])
        for level, channel in zip(levels, copies, strict=True)
    ]
    return torch.cat([first, *columns], 1)


def with_copied_inputs(weight: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return a layer's weights in int8, and the input channels of which they read copies."""
    if weight.dtype != np.int16:
        return weight, ()
    parts = int8_parts(torch.from_numpy(weight))
    return _split(parts, _beyond(parts)).numpy(), tuple(_beyond(parts))


def without_wide_weights(graph: Graph) -> Graph:
    """Return the quantised graph with the same integers, and no wide weights that a kernel cannot take."""
    if not any(_parts(graph, node) for node in graph.nodes):
        return graph
    result, copies, nodes = graph.copy(), _copies(graph), list[Node]()

    def extended(name: str, source: str, axis: int, count: int) -> None:
        shape = list(graph.shapes[source])
        shape[axis] += count
        result.shapes[name] = tuple(shape)

    def gathered(node: Node, channels: list[int]) -> str:
        """Copy the channels in front of the layer, since what writes them cannot."""
        (source,), name = node.inputs, f"{node.output}\0copies"
        axis, pieces = 1 if node.op == "conv2d" else len(graph.shapes[source]) - 1, [source]
        for channel in channels:
            pieces.append(f"{name} {len(pieces)}")
            extended(pieces[-1], source, axis, 1 - graph.shapes[source][axis])
            attrs = {"axis": axis, "start": channel, "stop": channel + 1, "step": 1}
            nodes.append(Node("slice", node.layer, (source,), pieces[-1], attrs))
        extended(name, source, axis, len(channels))
        nodes.append(Node("concat", node.layer, tuple(pieces), name, {"axis": axis}))
        return name

    for node in graph.nodes:
        own, parts = copies.get(node.output, []), _parts(graph, node)
        read = copies.get(node.inputs[0], []) if node.inputs else []
        if own:
            extended(node.output, node.output, 1, len(own))
        if not (node.tensors and (own or parts or read)):
            nodes.append(node)
            continue
        tensors = {role: graph.tensors[key] for role, key in node.tensors.items()}
        attrs, inputs = node.attrs | {"macs": node_macs(graph, node)}, node.inputs
        if parts[1:] and not read:
            read = _beyond(parts)
            inputs = (gathered(node, read),)
        if is_depthwise(graph, node):
            attrs["groups"] += len(own)
        else:
            tensors["weight"] = _split(parts or [tensors["weight"]], read)
        keys = {role: f"{node.output}\0split {role}" for role in tensors}
        result.tensors.update({keys[role]: torch.cat([each, each[own]]) for role, each in tensors.items()})
        nodes.append(replace(node, inputs=inputs, attrs=attrs, tensors=keys))
    return replace(result, nodes=nodes).live()
