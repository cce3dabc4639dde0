"""Bias correction: each int8 layer's bias takes up the mean of the error that has arisen up to its output."""

from collections import defaultdict
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from edgepack.graph.builder import Names
from edgepack.graph.factors import FACTOR, channel_axis, run_split_node
from edgepack.graph.graph import Graph, Node
from edgepack.graph.ops import run_graph
from edgepack.graph.stored import stored_roles
from edgepack.methods.calibration import Calibration
from edgepack.util.progress import track

_MAX_EXAMPLES = 128
_MAX_VALUES = 1 << 25
"""A layer's mean is needed before the next can run, so one value of all examples is held at once: 128 MB."""
_MIN_VALUES = 16  # With fewer a channel, the correction would be mostly noise.


def _channel_means(x: Tensor, axis: int) -> Tensor:
    x = x.movedim(axis, -1)
    return x.reshape(-1, x.shape[-1]).mean(0)


@torch.no_grad()
def with_corrected_biases(graph: Graph, original: Graph, inputs: Calibration, add: bool = True) -> Graph:
    """Each int8 layer then has the mean output of the original's node that writes the same value.

    Without `add`, a layer that has no bias gets none.
    """
    ours, theirs = inputs.prepared(graph), inputs.prepared(original)
    most = min(_MAX_VALUES // max(map(prod, ours.shapes.values())), _MAX_EXAMPLES // inputs.size)
    batches = list(inputs.first(max(most, 1)))
    layers = {
        node.output for node in graph.nodes if stored_roles(graph, node) and (add or "bias" in node.tensors)
    }
    wanted: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))

    def recorded(graph: Graph, node: Node, *operands: Tensor) -> Tensor:
        y = run_split_node(graph, node, *operands)
        if node.output in layers:
            wanted[node.output] = wanted[node.output] + _channel_means(y, channel_axis(graph, node))
        return y

    for batch in track(batches, "Measuring means"):
        run_graph(theirs, *batch, compute=recorded)

    values = {name: [batch[index] for batch in batches] for index, name in enumerate(ours.inputs)}
    shifts: dict[str, Tensor] = {}
    for node in track(ours.nodes, "Correcting biases"):
        results, spent = [], ours.last_read_by(node)
        for index in range(len(batches)):
            results.append(run_split_node(ours, node, *(values[name][index] for name in node.inputs)))
            for name in spent:
                values[name][index] = torch.empty(0)
        values[node.output] = results
        if node.op == FACTOR and node.output in layers:
            axis, shape = channel_axis(ours, node), ours.shapes[node.output]
            if len(results) * prod(shape) >= _MIN_VALUES * shape[axis]:
                found = torch.stack([_channel_means(y, axis) for y in results]).sum(0)
                shifts[node.output] = shift = (wanted[node.output] - found) / len(results)
                for y in results:
                    y.movedim(axis, -1).add_(shift)

    result, keys = graph.copy(), Names(set(graph.tensors))

    def corrected(node: Node) -> Node:
        key, old = keys.new(f"{node.layer}.bias"), node.tensors.get("bias")
        result.tensors[key] = shifts[node.output] + (graph.tensors[old] if old else 0)
        return replace(node, tensors=node.tensors | {"bias": key})

    return replace(result, nodes=[corrected(n) if n.output in shifts else n for n in graph.nodes]).live()
