"""Find where a network ends: its last layers, and the feature maps that they are computed from."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from edgepack.graph.counts import weighted_nodes
from edgepack.graph.distributions import is_expectation
from edgepack.graph.graph import Graph, Node
from edgepack.models.rebuild import crosses_batch

_AVERAGES = "adaptive_avg_pool2d", "avg_pool2d", "mean"
_AT_PIXELS = "{}\0at each pixel"


@dataclass(frozen=True)
class Ending:
    nodes: list[Node]
    """These lead in one line from the `features` to a layer that no other layer follows."""
    features: str
    """This is the last value before that layer that has several pixels or tokens, or else the first value of
    the line."""
    is_pooled: bool
    """It is true if the line starts by averaging an image over all of its pixels."""

    @property
    def result(self) -> str:
        return self.nodes[-1].output


def endings(graph: Graph) -> Iterator[Ending]:
    """Yield an ending for each last layer. One that only decodes a detector's boxes does not count."""
    variable = graph.dependents(graph.inputs)
    layers = [
        node
        for node in weighted_nodes(graph)
        if node.tensors and node.output in variable and not is_expectation(graph, node)
    ]
    earlier = graph.sources(node.inputs[0] for node in layers)
    for layer in (node for node in layers if node.output not in earlier):
        nodes, name = [layer], layer.inputs[0]
        while not _has_places(graph, name) and (node := graph.producers.get(name)):
            sources = variable.intersection(node.inputs)
            if len(sources) > 1:
                break
            nodes, name = [node, *nodes], sources.pop()
        shape, pooled = graph.shapes[name], graph.shapes[nodes[0].output]
        is_global = len(shape) == 4 and pooled[:2] == shape[:2] and prod(pooled[2:]) == 1
        yield Ending(nodes, name, is_global and nodes[0].op in _AVERAGES)


def with_scores_at_pixels(graph: Graph, ending: Ending) -> tuple[Graph, str | None]:
    """Add a pooled ending's layers again, for a batch of all pixels. Also return their result's name."""
    pool, *head = ending.nodes
    variable = graph.dependents(graph.inputs)
    if not ending.is_pooled or any(crosses_batch(graph, node, variable) for node in head):
        return graph, None
    batch, channels, *size = graph.shapes[ending.features]
    names = {node.output: _AT_PIXELS.format(node.output) for node in ending.nodes}
    turned = _AT_PIXELS.format(ending.features)
    shapes = {new: (graph.shapes[old][0] * prod(size), *graph.shapes[old][1:]) for old, new in names.items()}
    shapes[turned] = (batch, *size, channels)
    nodes = [
        Node("permute", pool.layer, (ending.features,), turned, {"axes": [0, 2, 3, 1]}),
        Node("reshape", pool.layer, (turned,), names[pool.output]),
        *(replace(n, inputs=tuple(names.get(x, x) for x in n.inputs), output=names[n.output]) for n in head),
    ]
    nodes = [*graph.nodes, *(node for node in nodes if node.output not in graph.shapes)]
    return replace(graph, nodes=nodes, shapes=graph.shapes | shapes), names[ending.result]


def _has_places(graph: Graph, name: str) -> bool:
    return sum(size > 1 for size in graph.shapes[name][1:]) > 1
