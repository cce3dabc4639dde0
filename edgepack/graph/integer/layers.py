"""From a layer of int8 weights to the integer convolutions that compute it."""

from dataclasses import replace

import numpy as np

from edgepack.graph.forms import form_of, kind_of
from edgepack.graph.graph import Graph, Node
from edgepack.nn.integer import MAX_TERM, Ending, IntegerConv, IntegerLayer, QuantParams, reach_of
from edgepack.util.dtype import INT8, INT16


def _filters(graph: Graph, node: Node) -> list[np.ndarray]:
    """Return each factor's int8 weights, as `[out, in / groups, height, width]`."""
    found = []
    for factor in form_of(graph, node).factors:
        qvalues = graph.tensors[node.tensors[factor.role]].numpy().reshape(factor.shape)
        read = qvalues[:, : factor.in_channels // factor.groups]
        found.append(np.tile(read, (factor.groups, 1, 1, 1)) if factor.shared else read)
    return found


def is_depthwise(graph: Graph, node: Node) -> bool:
    groups = node.attrs["groups"] if node.op == "conv2d" else 1
    return groups > 1 and graph.tensors[node.tensors["weight"]].shape[:2] == (groups, 1)


def has_integer_weights(graph: Graph, node: Node) -> bool:
    kind = kind_of(node.op, node.attrs)
    # No kernel splits the wide weights of a layer with several channels in each of several groups.
    types = (INT8, INT16) if node.attrs.get("groups", 1) == 1 or is_depthwise(graph, node) else (INT8,)
    if not kind or any(graph.tensor_dtype(node.tensors[role]) not in types for role in kind.roles):
        return False
    if len(kind.roles) > 1 and "middle" not in node.attrs:
        return False
    return all(reach_of(qvalues).max() <= MAX_TERM for qvalues in _filters(graph, node))


def integer_layer(
    graph: Graph, node: Node, source: QuantParams, ending: Ending | None
) -> IntegerLayer | None:
    """Return the layer on this input, or None if its sums cannot take the ending. No ending gives float32."""
    form, factors = form_of(graph, node), []
    for factor, qvalues in zip(form.factors, _filters(graph, node), strict=True):
        scale = np.resize(graph.tensors[node.tensors[f"{factor.role}_scale"]].numpy(), len(qvalues))
        if factor.role != form.factors[-1].role:
            middle = QuantParams(*node.attrs["middle"])
            conv, source = IntegerConv.of(qvalues, scale, None, source, Ending(middle)), middle
        elif ending and not ending.suits(source.scale * scale.astype(float), reach_of(qvalues)):
            return None
        else:
            bias = graph.tensors[node.tensors["bias"]].numpy() if "bias" in node.tensors else None
            conv = IntegerConv.of(qvalues, scale, bias, source, ending)
        window = {name: getattr(factor.window, name) for name in ("stride", "padding", "dilation")}
        factors.append(replace(conv, **window, groups=factor.groups, padding_mode=form.padding_mode))
    return IntegerLayer(tuple(factors), form.on_images)
