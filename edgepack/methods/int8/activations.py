"""No gain can be moved across an activation that is not homogeneous, such as hardswish.

A layer computes such an activation from its sums, in 16 bits if it has a `Curve` or else in float32, and the
channels get their gains after it, by a product. Or it is a table, with one range for all channels on either
side, where that loses little.
"""

from collections.abc import Collection
from dataclasses import replace

import torch

from edgepack.graph.forms import form_of
from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.quantising import can_quantise
from edgepack.graph.integer.rules import is_elementwise
from edgepack.graph.names import Names
from edgepack.methods.int8.equalising import GAINS
from edgepack.methods.int8.statistics import ChannelRanges
from edgepack.nn.curves import finest_fraction

SCALED = "\0scaled"
"""This ends the name of an activation's product with its gains."""
_HEADROOM = 1.25


def activation_of(graph: Graph, layer: Node) -> list[str]:
    """List the values from a layer's output to that of its activation, if that would be a table."""
    names, bends = [layer.output], False
    for name in names:
        for node in graph.consumers[name]:
            known = all(each in names or graph.scalar(each) is not None for each in node.inputs)
            if known and node.output not in names and is_elementwise(graph, node):
                names.append(node.output)
                bends |= node.op != "clamp"
    inner = all(node.output in names for name in names[:-1] for node in graph.consumers[name])
    hidden = set(names).isdisjoint(graph.outputs) and len(graph.shapes[layer.output]) > 1
    return names if bends and inner and hidden else []


def tabled_by(graph: Graph) -> dict[str, str]:
    """Map each value whose channels' ranges such an activation fixes to the name of its layer."""
    found = {name: n.layer for n in graph.nodes if can_quantise(n) for name in activation_of(graph, n)}
    for node in graph.nodes:
        if node.inputs and node.output not in found and not (can_quantise(node) or node.op == "add"):
            data = next(
                (x for x in node.inputs if graph.shapes[x] == graph.shapes[node.output]), node.inputs[0]
            )
            if data in found:
                found[node.output] = found[data]
    return found


def sum_fraction(graph: Graph, layer: Node, spread: ChannelRanges) -> int | None:
    """Return the finest format that holds a layer's outputs in 16 bits, if its activation has a curve."""
    node = graph.sole_consumer(layer.output)
    low, high = (_HEADROOM * float(spread.reach(peaks).max()) for peaks in (spread.lows, spread.highs))
    return finest_fraction(node.op, node.attrs, -low, high) if node else None


def with_gains(graph: Graph, layers: Collection[str]) -> tuple[Graph, dict[str, str]]:
    """Put a product by ones after these layers' activations, and map each new value to the one it equals."""
    chosen = (node for node in graph.nodes if node.layer in layers and can_quantise(node))
    ends = {
        name: form_of(graph, node).on_images for node in chosen for name in activation_of(graph, node)[-1:]
    }
    result, nodes, renamed = graph.copy(), [], {name: name + SCALED for name in ends}
    keys = Names(set(graph.tensors))
    for node in graph.nodes:
        nodes.append(replace(node, inputs=tuple(renamed.get(name, name) for name in node.inputs)))
        if (name := node.output) in ends:
            shape, gains = graph.shapes[name], name + GAINS
            result.shapes[renamed[name]] = shape
            result.shapes[gains] = (shape[1], 1, 1) if ends[name] else shape[-1:]
            result.tensors[key := keys.new(f"{node.layer}.gains")] = torch.ones(result.shapes[gains])
            nodes.append(Node("constant", node.layer, (), gains, {"trainable": False}, {"value": key}))
            nodes.append(Node("mul", node.layer, (name, gains), renamed[name]))
    return replace(result, nodes=nodes), {new: old for old, new in renamed.items()}


def largest_gain(graph: Graph, activation: str) -> float:
    """Return the largest of the gains that `with_gains` put after this value, or 1 if it has none."""
    gains = graph.producers.get(activation + GAINS)
    return float(graph.tensors[gains.tensors["value"]].max()) if gains else 1.0
