"""Layer norms, softmaxes along the last axis, and moves of whole rows, such as into and out of windows."""

from math import prod

import numpy as np

from edgepack.compiler.moves import VIEWS, end_of, numbered, places_after, places_in, runs_after
from edgepack.compiler.steps import Constant, Step
from edgepack.compiler.values import Values
from edgepack.graph.affine import following_affine
from edgepack.graph.graph import Node
from edgepack.graph.vocabulary import MAX_ROW
from edgepack.kernels.ops.rows import GatherRows, LayerNorm, Softmax
from edgepack.util.dtype import FLOAT32

_SHORTEST_ROW = 8


def lower_rows(values: Values, node: Node) -> bool:
    """Lower the node, and return True, if a kernel on rows suits it."""
    shape = values.graph.shapes[node.output]
    if node.op == "layer_norm":
        _layer_norm(values, node)
    elif (
        node.op == "softmax"
        and node.attrs["axis"] == len(shape) - 1
        and _SHORTEST_ROW <= shape[-1] <= MAX_ROW
    ):
        step = Step(Softmax(values.core, prod(shape[:-1]), shape[-1]), "other", [node])
        values.define(node.output, "plain", values.function.call(step, [values.plain(node.inputs[0])], shape))
    else:
        return node.op in VIEWS and _gather(values, node)
    return True


def _row_starts(places: np.ndarray, length: int) -> np.ndarray | None:
    """Return the offsets of the rows of this length, or None unless each is contiguous."""
    rows = places.reshape(-1, length if places.size % length == 0 else places.size)
    is_whole = rows.shape[1] == length and (np.diff(rows) == 1).all()
    return np.ascontiguousarray(rows[:, 0]) if is_whole else None


def _layer_norm(values: Values, node: Node) -> None:
    """Lower the norm with the scales and shifts after it, then any moves of its rows, then any rounding."""
    graph, shape = values.graph, values.graph.shapes[node.output]
    taken, affine = following_affine(graph, node, -1)
    nodes, length = [node, *taken], shape[-1]
    for moves in runs_after(graph, nodes[-1].output):
        starts = _row_starts(places_after(graph, nodes[-1].output, moves, numbered(shape)), length)
        if starts is not None and not (starts % length).any():
            break
    assert starts is not None
    nodes += moves
    after = graph.sole_consumer(nodes[-1].output, "quantise")
    if after and values.can_write(after, "plain"):
        nodes.append(after)
    end, qparams = nodes[-1], nodes[-1].qparams
    kernel = LayerNorm(values.core, len(starts), length, node.attrs["eps"], qparams and qparams.zero)
    steps = [(each / (qparams.scale if qparams else 1)).astype(np.float32) for each in affine]
    operands = [values.plain(node.inputs[0]), *(Constant(each.copy) for each in (starts, *steps))]
    step = Step(kernel, "other", nodes, trace=-1 if qparams else None)
    values.fuse(nodes)
    values.define(
        end.output, "plain", values.function.call(step, operands, graph.shapes[end.output], end.dtype)
    )


def _gather(values: Values, first: Node) -> bool:
    """Lower a run of moves that keeps long rows whole as one pass, which also does a sum after it."""
    graph, name = values.graph, first.inputs[0]
    layout = "image" if values.is_image(name) else "plain"
    if (layout == "image" and first.op != "reshape") or first is not graph.consumers[name][0]:
        return False
    for nodes in runs_after(graph, name):
        end = end_of(name, nodes)
        shape = graph.shapes[end]
        if not (shape and shape[-1] >= _SHORTEST_ROW and any(node.op == "permute" for node in nodes)):
            continue
        places = places_after(graph, name, nodes, places_in(values, name, layout, first.dtype))
        if (starts := _row_starts(places, shape[-1])) is None:
            continue
        source = values.image(name) if layout == "image" else values.plain(name)
        if np.array_equal(places, numbered(shape)):
            values.fuse(nodes)
            values.define(end, "plain", values.function.view(source, shape))
            return True
        operands, add = [source, Constant(starts.copy)], graph.sole_consumer(end, "add")
        other = add.inputs[add.inputs[0] == end] if add and first.dtype == FLOAT32 else end
        if add and values.is_done(other) and graph.shapes[other] == shape and not values.is_image(other):
            nodes, operands = [*nodes, add], [*operands, values.plain(other)]
        kernel = GatherRows(values.core, len(starts), shape[-1], first.dtype, len(operands) > 2)
        values.fuse(nodes)
        var = values.function.call(Step(kernel, "layout", nodes), operands, shape, first.dtype)
        values.define(nodes[-1].output, "plain", var)
        return True
    return False
