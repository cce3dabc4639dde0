"""Bias correction: each int8 layer's bias takes up the mean of an error.

That is either all the error that has arisen up to its output, or only that of its own weights, whichever
leaves the network's outputs closer. The first usually does. But its mean may come from places that a ReLU
then discards, so where activations are sparse each correction can call for a larger one.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.factors import FACTOR, channel_axis, run_split_node
from edgepack.graph.names import Names
from edgepack.graph.ops import run_graph
from edgepack.graph.stored import stored_roles
from edgepack.methods.fitting.batches import Calibration, Calls
from edgepack.util.progress import track

_MAX_EXAMPLES = 128
_MAX_VALUES = 1 << 25
"""A layer's mean is needed before the next can run, so one value of all examples is held at once: 128 MB."""
_MIN_VALUES = 16  # With fewer a channel, the correction would be mostly noise.


def _channel_means(graph: Graph, node: Node, y: Tensor) -> Tensor:
    y = y.movedim(channel_axis(graph, node), -1)
    return y.reshape(-1, y.shape[-1]).mean(0)


def _corrected_pass(
    graph: Graph, batches: Calls, layers: Collection[str], aim: Callable[[Node, Tensor], Tensor]
) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The shifts that give each layer the channel means that `aim` has for it and its input, and the
    outputs that they lead to."""
    values = {name: [batch[index] for batch in batches] for index, name in enumerate(graph.inputs)}
    shifts: dict[str, Tensor] = {}
    for node in track(graph.nodes, "Correcting biases"):
        results, gaps, spent = [], [], graph.last_read_by(node)
        is_layer = node.op == FACTOR and node.output in layers
        for index in range(len(batches)):
            operands = [values[name][index] for name in node.inputs]
            results.append(run_split_node(graph, node, *operands))
            if is_layer:
                gaps.append(aim(node, operands[0]) - _channel_means(graph, node, results[-1]))
            for name in spent:
                values[name][index] = torch.empty(0)
        values[node.output] = results
        if gaps and len(results) * prod(graph.shapes[node.output]) >= _MIN_VALUES * len(gaps[0]):
            shifts[node.output] = torch.stack(gaps).mean(0)
            for y in results:
                y.movedim(channel_axis(graph, node), -1).add_(shifts[node.output])
    return shifts, [torch.stack(values[name]) for name in graph.outputs]


@torch.no_grad()
def with_corrected_biases(graph: Graph, original: Graph, inputs: Calibration, add: bool = True) -> Graph:
    """A layer's counterpart in `original` is the node that writes the same value.

    Without `add`, a layer that has no bias gets none.
    """
    ours, theirs = inputs.prepared(graph), inputs.prepared(original)
    most = min(_MAX_VALUES // max(map(prod, ours.shapes.values())), _MAX_EXAMPLES // inputs.size)
    batches = list(inputs.first(max(most, 1)))
    layers = {
        node.output for node in graph.nodes if stored_roles(graph, node) and (add or "bias" in node.tensors)
    }
    means: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))

    def recorded(graph: Graph, node: Node, *operands: Tensor) -> Tensor:
        y = run_split_node(graph, node, *operands)
        if node.output in layers:
            means[node.output] = means[node.output] + _channel_means(graph, node, y) / len(batches)
        return y

    calls = [run_graph(theirs, *batch, compute=recorded) for batch in track(batches, "Measuring means")]
    wanted = list(map(torch.stack, zip(*calls, strict=True)))

    def in_the_original(node: Node, _: Tensor) -> Tensor:
        return means[node.output]

    def with_exact_weights(node: Node, x: Tensor) -> Tensor:
        return _channel_means(ours, node, run_split_node(theirs, theirs.producers[node.output], x))

    def error(outputs: list[Tensor]) -> float:
        pairs = zip(outputs, wanted, strict=True)
        return sum(float((a - b).square().sum() / b.square().sum().clamp(min=1e-30)) for a, b in pairs)

    tried = (_corrected_pass(ours, batches, layers, aim) for aim in (in_the_original, with_exact_weights))
    shifts, _ = min(tried, key=lambda each: error(each[1]))
    result, keys = graph.copy(), Names(set(graph.tensors))

    def corrected(node: Node) -> Node:
        key, old = keys.new(f"{node.layer}.bias"), node.tensors.get("bias")
        result.tensors[key] = shifts[node.output] + (graph.tensors[old] if old else 0)
        return replace(node, tensors=node.tensors | {"bias": key})

    return replace(result, nodes=[corrected(n) if n.output in shifts else n for n in graph.nodes]).live()
