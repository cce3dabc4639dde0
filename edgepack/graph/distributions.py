"""The layer with which a detector turns a box side's distribution into its expected value."""

from edgepack.graph.graph import Graph, Node


def is_expectation(graph: Graph, node: Node) -> bool:
    """Return whether the node is a layer of one 1x1 filter and no bias, on the result of a softmax."""
    if node.op not in ("conv2d", "linear") or "bias" in node.tensors:
        return False
    filters, _, *taps = graph.tensors[node.tensors["weight"]].shape
    is_plain = node.attrs.get("stride", [1, 1]) == [1, 1] and not any(node.attrs.get("padding", ()))
    name = node.inputs[0]
    while view := graph.made_by(name, "reshape", "permute"):
        name = view.inputs[0]
    return is_plain and {filters, *taps} == {1} and bool(graph.made_by(name, "softmax"))
