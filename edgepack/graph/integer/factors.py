"""A graph in which each factor of a layer is a node of its own, with float32 filters.

A factorised pair's middle map is then a value like any other. Such a graph is only for measuring and fitting.
"""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from edgepack.graph.forms import Factor, Form, form_of, kind_of
from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.form import with_real_weights
from edgepack.graph.ops import run_node, run_operator
from edgepack.util.dtype import FLOAT32

FACTOR = "factor"
"""A factor's node has this operator. Its attrs are the layer's `form` and its own `factor`."""


def middle_of(node: Node) -> str:
    return f"{node.output}\0middle"


def split(graph: Graph) -> Graph:
    """Return the graph with a node for each factor. Values and float32 tensors keep their names."""
    middles = {node.output: node.attrs.get("middle") for node in graph.nodes}
    graph, nodes = with_real_weights(graph).copy(), []

    def add(node: Node, form: Form, factor: Factor, source: str, output: str, **bias: str) -> str:
        tensors = {"weight": node.tensors[factor.role], **bias}
        nodes.append(Node(FACTOR, node.layer, (source,), output, {"form": form, "factor": factor}, tensors))
        return output

    for node in graph.nodes:
        form = form_of(graph, node) if kind_of(node.op, node.attrs) else None
        if not form or form.dtype != FLOAT32:
            nodes.append(node)
            continue
        source, (*leading, _) = node.inputs[0], graph.shapes[node.output]
        for first in form.factors[:-1]:
            width = first.out_channels
            shape = (form.batch, width, *first.window.out) if form.on_images else (*leading, width)
            source = add(node, form, first, source, middle_of(node))
            graph.shapes[source] = shape
            if qparams := middles[node.output]:
                attrs = {"scale": qparams[0], "zero": qparams[1]}
                nodes.append(Node("quantise", node.layer, (source,), source := f"{source}q", attrs))
                graph.shapes[source] = shape
        bias = {"bias": node.tensors["bias"]} if "bias" in node.tensors else {}
        add(node, form, form.factors[-1], source, node.output, **bias)
    return replace(graph, nodes=nodes)


def run_factor(form: Form, factor: Factor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply one factor to x, with `weight` in the shape that a graph holds it in."""
    if not form.on_images:
        return run_operator("linear", [x], {"weight": weight, "bias": bias}, ())
    weight, window = weight.reshape(factor.shape), factor.window
    if factor.shared:
        weight = weight[:, : weight.shape[1] - factor.unread].repeat(factor.groups, 1, 1, 1)
    options = {"stride": window.stride, "padding": window.padding, "dilation": window.dilation}
    others = {"groups": factor.groups, "padding_mode": form.padding_mode, "weight": weight, "bias": bias}
    return run_operator("conv2d", [x], options | others, ())


def run_split_node(graph: Graph, node: Node, *inputs: Tensor) -> Tensor:
    if node.op != FACTOR:
        return run_node(graph, node, *inputs)
    tensors = {role: graph.tensors[key] for role, key in node.tensors.items()}
    return run_factor(node.attrs["form"], node.attrs["factor"], inputs[0], **tensors)


def channel_axis(graph: Graph, node: Node) -> int:
    return 1 if node.attrs["form"].on_images else len(graph.shapes[node.output]) - 1


def by_place(node: Node, x: Tensor) -> Tensor:
    """View a factor's input or output as `[images, rows, columns, channels]`."""
    return x.movedim(1, 3) if node.attrs["form"].on_images else x.reshape(1, 1, -1, x.shape[-1])


def windows(node: Node, x: Tensor) -> Tensor:
    """View what a factor reads for each output pixel, as `[images, rows, columns, channels, ...]`."""
    form, window = node.attrs["form"], node.attrs["factor"].window
    if form.on_images:
        top, left, bottom, right = window.padding
        if any(window.padding):
            x = F.pad(x, (left, right, top, bottom), form.padding_mode.replace("zeros", "constant"))
        for axis in (0, 1):
            x = x.unfold(2 + axis, window.extent(axis, 1), window.stride[axis])[..., :: window.dilation[axis]]
    return by_place(node, x)


def at_places(view: Tensor, places: Tensor) -> Tensor:
    """Pick pixels by flat index from a view of `by_place` or `windows`, as `[places, features]`."""
    height, width = view.shape[1:3]
    return view[places // (height * width), places // width % height, places % width].flatten(1)
