"""The nodes at the start of a graph that crop its picture and resize it for the layers."""

from dataclasses import dataclass, replace

from edgepack.graph.graph import Graph, Node, Shape, channels_first
from edgepack.graph.names import Names
from edgepack.graph.vocabulary import RESIZE_TAPS

_TO_PLANES, _TO_PIXELS = [0, 3, 1, 2], [0, 2, 3, 1]
_BILINEAR = {"mode": "bilinear", "align_corners": False, "scales": None}
INPUT_MODE = "bicubic"
"""An input is shrunk in this mode. Bilinear would blur it, at a cost of up to a point of top-1."""
_LAYER = "input.resize"


@dataclass(frozen=True)
class Shrinking:
    nodes: list[Node]
    resize: Node
    window: tuple[int, int, int, int]
    """The crop has this top, left, height and width."""

    @property
    def is_planar(self) -> bool:
        """Return whether the picture has its channels first, both as it comes and as the layers get it."""
        return self.resize is self.nodes[-1]

    @property
    def output(self) -> str:
        return self.nodes[-1].output


def shrinking_of(graph: Graph) -> Shrinking | None:
    """Find any slices of the first input's rows and columns, and the interpolation that follows them."""
    nodes, name = list[Node](), graph.inputs[0]
    shape = channels_first(graph.shapes[name])
    if len(shape) != 4 or shape[1] > 3:
        return None

    def takes(op: str, **attrs: object) -> bool:
        node = graph.sole_consumer(nodes[-1].output if nodes else name, op)
        found = [node] if node and not node.qparams and node.attrs | attrs == node.attrs else []
        nodes.extend(found)
        return bool(found)

    is_planar = shape == graph.shapes[name]
    if not (is_planar or takes("permute", axes=_TO_PLANES)):
        return None
    starts = {2: 0, 3: 0}
    while takes("slice", axis=2, step=1) or takes("slice", axis=3, step=1):
        starts[nodes[-1].attrs["axis"]] += nodes[-1].attrs["start"]
    if not (takes("resize", mode="bilinear") or takes("resize", mode="bicubic")):
        return None
    resize = nodes[-1]
    height, width = graph.shapes[resize.inputs[0]][2:]
    if min(height, width) < RESIZE_TAPS[resize.attrs["mode"]] or not (
        is_planar or takes("permute", axes=_TO_PIXELS)
    ):
        return None
    return Shrinking(nodes, resize, (starts[2], starts[3], height, width))


def with_shrinking(graph: Graph, size: Shape, shown: Shape) -> Graph:
    """Return the graph for an input of this height and width, whose `shown` centre is resized to its own."""
    result, names, nodes = graph.copy(), Names(set(graph.shapes)), list[Node]()
    given, inner = graph.inputs[0], names.new("resized")
    small = channels_first(graph.shapes[given])
    is_planar, shape = small == graph.shapes[given], [*small[:2], *size]

    def add(op: str, output: str, its_shape: Shape, **attrs: object) -> None:
        nodes.append(Node(op, _LAYER, (nodes[-1].output if nodes else given,), output, attrs))
        result.shapes[output] = its_shape

    result.shapes[given] = tuple(shape if is_planar else [shape[axis] for axis in _TO_PIXELS])
    if not is_planar:
        add("permute", names.new("planes"), tuple(shape), axes=_TO_PLANES)
    for axis, kept in enumerate(shown, 2):
        if kept < shape[axis]:
            start, shape[axis] = (shape[axis] - kept) // 2, kept
            add(
                "slice", names.new("cropped"), tuple(shape), axis=axis, start=start, stop=start + kept, step=1
            )
    add("resize", inner if is_planar else names.new("planes"), small, **_BILINEAR | {"mode": INPUT_MODE})
    if not is_planar:
        add("permute", inner, graph.shapes[given], axes=_TO_PIXELS)
    return replace(result, nodes=[*nodes, *(node.renamed(given, inner) for node in graph.nodes)])


def without_shrinking(graph: Graph, shrinking: Shrinking) -> Graph:
    """Return the rest of the graph, whose input is the resized picture."""
    own = {node.output for node in shrinking.nodes}
    nodes = [node for node in graph.nodes if node.output not in own]
    return replace(graph, inputs=[shrinking.output, *graph.inputs[1:]], nodes=nodes).live()


def with_enlarged_output(graph: Graph, size: Shape) -> Graph:
    """Return the graph with its only output, a map, resized to this height and width.

    If it ends in a bilinear resize already, that goes straight to the size.
    """
    (name,), result = graph.outputs, graph.copy()
    result.shapes[name], last = (*graph.shapes[name][:2], *size), graph.producers[name]
    if last.op == "resize" and last.attrs["mode"] == "bilinear" and not graph.consumers[name]:
        last = replace(last, attrs=last.attrs | {"scales": None})
        return replace(result, nodes=[last if node.output == name else node for node in graph.nodes])
    small = Names(set(graph.shapes)).new("small")
    result.shapes[small] = graph.shapes[name]
    nodes = [node.renamed(name, small) for node in graph.nodes]
    return replace(result, nodes=[*nodes, Node("resize", "output.resize", (small,), name, dict(_BILINEAR))])
