"""From a quantised graph back to the float network that it stands for."""

from dataclasses import replace

from edgepack.graph.distributions import is_expectation
from edgepack.graph.forms import kind_of
from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.form import with_real_weights
from edgepack.nn.integer import LOW, SPAN

_RELU6 = 6.0


def _implied_activation(graph: Graph, rounding: Node) -> dict[str, float | None] | None:
    """Return the bounds of a ReLU that a converter left to the range of the integers after it."""
    maker = graph.producers.get(rounding.inputs[0])
    if not maker or rounding.attrs["zero"] != LOW or is_expectation(graph, maker):
        return None
    if not (kind_of(maker.op, maker.attrs) or (maker.op == "add" and len(graph.shapes[maker.output]) == 4)):
        return None
    is_six = abs(SPAN * rounding.attrs["scale"] - _RELU6) < rounding.attrs["scale"]
    return {"min": 0.0, "max": _RELU6 if is_six else None}


def unrounded(graph: Graph) -> Graph:
    """Return the graph with float32 weights, and with no value rounded."""
    graph, sources, nodes = with_real_weights(graph), dict[str, str](), []
    for node in graph.nodes:
        own = replace(node, inputs=tuple(sources.get(name, name) for name in node.inputs))
        if node.op != "quantise":
            nodes.append(own)
        elif bounds := _implied_activation(graph, node):
            nodes.append(replace(own, op="clamp", attrs=bounds))
        elif node.output in graph.outputs:
            nodes.append(replace(own, op="reshape", attrs={}))
        else:
            sources[node.output] = own.inputs[0]
    return replace(graph, nodes=nodes).live()
