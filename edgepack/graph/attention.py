"""Finding attention among a graph's nodes: softmax(scale * queries @ keys + biases) @ values."""

from dataclasses import dataclass, replace
from math import prod

from edgepack.graph.graph import Graph, Node
from edgepack.graph.names import Names


@dataclass(frozen=True)
class Attention:
    nodes: tuple[Node, ...]
    """These go from the first product to the last. Nothing else reads the values between them."""
    scale: float = 1.0
    biases: tuple[tuple[Node, str], ...] = ()
    """Each bias or mask comes with the node that adds it."""
    is_transposed: bool = False
    """If true, the last product is that of the transposed values and the transposed weights."""


def scaling(graph: Graph, node: Node) -> tuple[str, float] | None:
    """If the node multiplies or divides a float32 value by one number, return the value and the factor."""
    orders = {"mul": (1, -1), "div": (1,)}.get(node.op, ()) if not node.integer else ()
    for name, other in (node.inputs[::order] for order in orders):
        number = graph.scalar(other) if graph.shapes[name] == graph.shapes[node.output] else None
        if number is not None and 1e-15 < abs(factor := number.item()) < 1e15:
            return name, factor if node.op == "mul" else 1 / factor
    return None


def _private(graph: Graph, name: str) -> Node | None:
    return graph.producers.get(name) if graph.sole_consumer(name) else None


def _keeps_matrices(graph: Graph, node: Node) -> bool:
    return node.op == "reshape" and graph.shapes[node.inputs[0]][-2:] == graph.shapes[node.output][-2:]


def _scores(graph: Graph, name: str, may_add: bool = True) -> Attention | None:
    """Return the nodes from a product to this value, if they only scale it and then add to it."""
    node, shape = _private(graph, name), graph.shapes[name]
    if node is None or node.op == "matmul":
        return Attention((node,)) if node else None
    if _keeps_matrices(graph, node) and (found := _scores(graph, node.inputs[0], may_add)):
        return replace(found, nodes=(*found.nodes, node))
    if (scaled := scaling(graph, node)) and (found := _scores(graph, scaled[0], False)):
        return replace(found, nodes=(*found.nodes, node), scale=found.scale * scaled[1])
    for own, bias in (node.inputs, node.inputs[::-1]) if node.op == "add" and may_add else ():
        fits = graph.shapes[own] == shape and graph.shapes[bias][-1:] == shape[-1:]
        if fits and (found := _scores(graph, own)):
            return replace(found, nodes=(*found.nodes, node), biases=(*found.biases, (node, bias)))
    return None


def attention_ending_in(graph: Graph, last: Node) -> Attention | None:
    for side, name in enumerate(last.inputs if last.op == "matmul" else ()):
        rank, nodes, node = len(graph.shapes[name]), [last], _private(graph, name)
        if side:
            if not node or node.attrs.get("axes") != [*range(rank - 2), rank - 1, rank - 2]:
                continue
            nodes, node = [node, *nodes], _private(graph, node.inputs[0]) if node.op == "permute" else None
        while node and _keeps_matrices(graph, node):
            nodes, node = [node, *nodes], _private(graph, node.inputs[0])
        is_softmax = (
            node and node.op == "softmax" and node.attrs["axis"] == len(graph.shapes[node.output]) - 1
        )
        has_all = prod(graph.shapes[name][:-2]) == prod(graph.shapes[last.output][:-2])
        if node and is_softmax and has_all and (found := _scores(graph, node.inputs[0])):
            return replace(found, nodes=(*found.nodes, node, *nodes), is_transposed=bool(side))
    return None


def with_values_as_channels(graph: Graph) -> Graph:
    """Return a copy in which an image that is a part of each head of another is a choice of its channels.

    A detector's attention gives its values to a convolution too, which then needs no change of layout.
    """
    result, names = graph.copy(), Names(set(graph.shapes))

    def replacements(node: Node) -> list[Node]:
        part = graph.made_by(node.inputs[0], "slice") if node.op == "reshape" else None
        split = part and graph.made_by(part.inputs[0], "reshape")
        if not (part and split and (part.attrs["axis"], part.attrs["step"]) == (2, 1)):
            return [node]
        image, heads, shape = (graph.shapes[x] for x in (*split.inputs, split.output, node.output))
        width = graph.shapes[part.output][2]
        fits = len(image) == 4 and (heads[0], heads[1] * heads[2]) == image[:2]
        if not (fits and shape == (image[0], heads[1] * width, *image[2:])):
            return [node]
        slices = []
        for start in range(part.attrs["start"], image[1], heads[2]):
            attrs = {"axis": 1, "start": start, "stop": start + width, "step": 1}
            slices.append(replace(part, inputs=split.inputs, output=names.new(node.output), attrs=attrs))
            result.shapes[slices[-1].output] = (image[0], width, *image[2:])
        return [
            *slices,
            replace(node, op="concat", inputs=tuple(x.output for x in slices), attrs={"axis": 1}),
        ]

    return replace(result, nodes=[each for node in graph.nodes for each in replacements(node)])
