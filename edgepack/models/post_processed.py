"""Find the head of a detector that ends as TensorFlow's do, in boxes, classes, scores and their count."""

import re

from edgepack.formats.head import Field, Head
from edgepack.graph.discrete import whole_values
from edgepack.graph.graph import Graph

_BACKGROUND = re.compile(r"\W+|_*(background|unlabell?ed)_*", re.IGNORECASE)


def _class_count(graph: Graph, classes: str) -> int:
    """Return how many classes the suppression chooses among, or else the search for each box's best one."""
    own = graph.sources([classes])
    choices = [node for node in graph.nodes if node.output in own and node.op in ("suppress", "top_indices")]
    counts = (
        graph.shapes[node.inputs[-1]][node.attrs.get("axis", 1)]
        for node in choices
        if node.attrs.get("axis") != 1
    )
    return max(counts, default=1)


def post_processed(graph: Graph, names: tuple[str, ...], size: tuple[int, int]) -> Head | None:
    """Return the head, whatever the outputs' order. Its corners are shares of the input, with y first."""
    whole, shapes = whole_values(graph), [graph.shapes[name] for name in graph.outputs]
    cells = max(shapes, key=len)[1:2]
    kinds = [(shape, name in whole) for shape, name in zip(shapes, graph.outputs, strict=True)]
    wanted = [((1, *cells, 4), False), ((1, *cells), True), ((1, *cells), False), ((1,), True)]
    if sorted(kinds) != sorted(wanted):
        return None
    boxes, index, scores = map(kinds.index, wanted[:3])
    count = _class_count(graph, graph.outputs[index])
    if len(names) > count and _BACKGROUND.fullmatch(names[0]):  # The model's numbers leave it out.
        names = names[1:]
    if 0 < len(names) < count:
        return None
    fields = Field(scores, 0, 1, 1), Field(index, 0, 1, 1), Field(boxes, 0, 4, 1)
    return Head("detect", cells[0], 1, names, *fields, units=size, y_first=True, end_to_end=True)
