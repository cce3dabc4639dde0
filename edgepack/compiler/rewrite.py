"""Rewrites of the graph that leave fewer forms for the kernels to cover."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F

from edgepack.graph.counts import node_macs
from edgepack.graph.folding import with_norms_before_concatenations
from edgepack.graph.forms import kind_of
from edgepack.graph.graph import Graph, Node, Shape
from edgepack.graph.patterns import with_whole_operators
from edgepack.graph.subpixel import as_subpixel_convolution, without_transposed
from edgepack.graph.vocabulary import Trait, having
from edgepack.hardware.core import ceil_div
from edgepack.nn.integer import IntegerLayer, Mean
from edgepack.util.dtype import FLOAT32


def _rewritten(graph: Graph, rule: Callable[[Graph, Node], list[Node]]) -> Graph:
    """Apply a rule that returns a node's replacements, and adds their shapes and tensors to the graph."""
    return replace(graph, nodes=[each for node in graph.nodes for each in rule(graph, node)]).live()


def with_stable_logarithms(graph: Graph) -> Graph:
    """Rewrite the logarithm of a softmax, a sigmoid or an exponential to skip the tiny value in between."""
    result = graph.copy()

    def logarithm(name: str, layer: str, output: str) -> list[Node]:
        """Return the nodes that compute the logarithm of `name`, if there is a better way than `log`."""
        source = graph.producers.get(name)
        if source is None:
            return []
        first, second, sign = (f"{output}\0{part}" for part in ("first", "second", "sign"))
        result.shapes[output] = result.shapes[first] = result.shapes[second] = graph.shapes[name]
        if source.op in ("softmax", "exp"):
            op = "log_softmax" if source.op == "softmax" else "reshape"
            return [replace(source, op=op, output=output)]
        if source.op == "sigmoid":
            result.shapes[sign], result.tensors[sign] = (), torch.tensor(-1.0)
            return [
                Node("constant", layer, (), sign, {"trainable": False}, {"value": sign}),
                Node("mul", layer, (*source.inputs, sign), first),
                Node("softplus", layer, (first,), second, {"beta": 1.0, "threshold": 40.0}),
                Node("mul", layer, (second, sign), output),
            ]
        before = logarithm(source.inputs[0], layer, first) if source.op in having(Trait.VIEW) else []
        return before and [*before, replace(source, inputs=(first,), output=output)]

    def stable(_: Graph, node: Node) -> list[Node]:
        return (node.op == "log" and logarithm(node.inputs[0], node.layer, node.output)) or [node]

    return _rewritten(result, stable)


def simplify(graph: Graph) -> Graph:
    """Return the same function without dropout, transposed convolution or padding modes.

    Nodes with multiply-adds get the attribute `macs`, counted before the rewrite. `pixel_shuffle` gets a
    factor for each axis.
    """
    graph = with_norms_before_concatenations(with_whole_operators(with_stable_logarithms(graph)))

    def undropped(name: str) -> str:
        while dropout := graph.made_by(name, "dropout"):
            name = dropout.inputs[0]
        return name

    def counted(graph: Graph, node: Node) -> list[Node]:
        attrs = {"macs": macs} | node.attrs if (macs := node_macs(graph, node)) else node.attrs
        return [replace(node, inputs=tuple(map(undropped, node.inputs)), attrs=attrs)]

    result = _rewritten(replace(graph, outputs=list(map(undropped, graph.outputs))), counted)
    rules = _as_plain_operators, _before_shuffle, _gate_plus_one, _sums_across_channels, _stem_by_phases
    return reduce(_rewritten, rules, without_transposed(result))


def _as_plain_operators(graph: Graph, node: Node) -> list[Node]:
    if node.op == "conv_transpose2d":
        return as_subpixel_convolution(graph, node)
    if isinstance(node.integer, Mean) and node.integer.kernel:
        return [_as_depthwise(graph, node, node.integer)]
    if node.op == "pixel_shuffle":
        return [replace(node, attrs={"factor": [node.attrs["factor"]] * 2})]
    kind = kind_of(node.op, node.attrs)
    if not (kind and kind.on_images and kind.dtype == FLOAT32):  # The sign of a padded zero would count.
        return [node]
    if node.attrs.get("padding_mode", "zeros") != "zeros":
        return _with_explicit_padding(graph, node)
    pad = graph.made_by(node.inputs[0], "pad")
    return [_absorbing(pad, node) if pad and _pads_rows_and_columns_with_zeros(pad) else node]


def _before_shuffle(graph: Graph, node: Node) -> list[Node]:
    """Move an activation in front of a pixel shuffle, where the layer before can take it over."""
    is_activation = node.op in having(Trait.POINTWISE) and not (node.integer or node.qparams)
    shuffle = graph.made_by(node.inputs[0], "pixel_shuffle") if is_activation else None
    if not (shuffle and graph.sole_consumer(shuffle.output)):
        return [node]
    early = f"{node.output}\0phases"
    graph.shapes[early] = graph.shapes[shuffle.inputs[0]]
    return [
        replace(node, inputs=shuffle.inputs, output=early),
        replace(shuffle, inputs=(early,), output=node.output),
    ]


def _gate_plus_one(graph: Graph, node: Node) -> list[Node]:
    """Rewrite `x + x * gate`, with one number for each channel in the gate, as `x * (gate + 1)`."""
    shape = graph.shapes[node.output]
    is_sum = node.op == "add" and len(shape) == 4 and not node.integer
    for x, gated in (node.inputs, node.inputs[::-1]) if is_sum else ():
        product = graph.made_by(gated, "mul")
        if not (product and x in product.inputs and graph.sole_consumer(gated)):
            continue
        gate = product.inputs[product.inputs[0] == x]
        if graph.shapes[gate] == (*shape[:2], 1, 1) != shape and not graph.made_by(gate, "constant"):
            one, more = f"{node.output}\0one", f"{node.output}\0gate"
            graph.shapes[one], graph.shapes[more], graph.tensors[one] = (
                (),
                graph.shapes[gate],
                torch.tensor(1.0),
            )
            return [
                Node("constant", product.layer, (), one, {"trainable": False}, {"value": one}),
                Node("add", product.layer, (gate, one), more),
                replace(product, inputs=(x, more), output=node.output),
            ]
    return [node]


def _as_depthwise(graph: Graph, node: Node, mean: Mean) -> Node:
    _, channels, *size = graph.shapes[node.inputs[0]]
    conv, key = mean.conv(channels, size), f"{node.output}\0ones"
    graph.tensors[key] = torch.from_numpy(conv.weight)
    attrs = {"stride": conv.stride, "padding": conv.padding, "groups": channels}
    return replace(node, op="conv2d", attrs=attrs, tensors={"weight": key}, integer=IntegerLayer((conv,)))


def _pads_rows_and_columns_with_zeros(node: Node) -> bool:
    if node.attrs["mode"] != "constant" or node.attrs["value"] != node.zero:
        return False
    before, after = node.attrs["before"], node.attrs["after"]
    return len(before) == 4 and not any([*before[:2], *after[:2]]) and min(*before, *after) >= 0


def _absorbing(pad: Node, conv: Node) -> Node:
    extra = [*pad.attrs["before"][2:], *pad.attrs["after"][2:]]
    padding = [own + more for own, more in zip(conv.attrs["padding"], extra, strict=True)]
    return replace(conv, inputs=(*pad.inputs, *conv.inputs[1:]), attrs=conv.attrs | {"padding": padding})


def _with_explicit_padding(graph: Graph, node: Node) -> list[Node]:
    top, left, bottom, right = node.attrs["padding"]
    batch, channels, height, width = graph.shapes[node.inputs[0]]
    padded, (source, *others) = f"{node.output}\0padded", node.inputs
    qparams = graph.producers[source].qparams if node.integer else None
    graph.shapes[padded] = (batch, channels, top + height + bottom, left + width + right)
    attrs = {"before": [0, 0, top, left], "after": [0, 0, bottom, right], "mode": node.attrs["padding_mode"]}
    return [
        Node("pad", node.layer, (source,), padded, attrs | {"value": 0.0}, {}, graph.dtype(source), qparams),
        replace(
            node, inputs=(padded, *others), attrs=node.attrs | {"padding": [0] * 4, "padding_mode": "zeros"}
        ),
    ]


def _sums_across_channels(graph: Graph, node: Node) -> list[Node]:
    """Local response normalisation arrives as a pool down an image of one channel, which would fill one lane
    of each vector. Given the reshape that ends it, make it a sum of the real image's shifted channels."""

    def before_reshapes(name: str) -> Iterator[str]:
        yield name
        if reshape := graph.made_by(name, "reshape"):
            yield from before_reshapes(reshape.inputs[0])

    shape = graph.shapes[node.output]
    if node.op != "reshape" or len(shape) != 4 or node.qparams:
        return [node]
    pool = graph.made_by([*before_reshapes(node.output)][-1], "avg_pool2d")
    if not pool or graph.shapes[pool.output] != (shape[0], 1, shape[1], shape[2] * shape[3]):
        return [node]
    (size, across), (lead, left, trail, right) = pool.attrs["kernel"], pool.attrs["padding"]
    counted = pool.attrs["count_include_pad"] and not pool.attrs["divisor"]
    if not counted or (across, left, right, *pool.attrs["stride"]) != (1, 0, 0, 1, 1):
        return [node]
    names = [*before_reshapes(pool.inputs[0])]
    pad = graph.made_by(names[-1], "pad")
    if pad and graph.shapes[pad.output][:3] == graph.shapes[pool.inputs[0]][:3]:
        before, after = pad.attrs["before"], pad.attrs["after"]
        if pad.attrs["mode"] == "constant" and not any(
            [pad.attrs["value"], *before[:2], *before[3:], *after[:2], *after[3:]]
        ):
            names, lead, trail = [*before_reshapes(pad.inputs[0])], lead + before[2], trail + after[2]
    source = next((name for name in names if graph.shapes[name] == shape), None)
    if source is None:
        return [node]

    nodes: list[Node] = []

    def add(op: str, inputs: tuple[str, ...], out_shape: Shape, **attrs: Any) -> str:
        nodes.append(Node(op, pool.layer, inputs, f"{node.output}\0{len(nodes)}", attrs))
        graph.shapes[nodes[-1].output] = out_shape
        return nodes[-1].output

    amounts = {"before": [0, lead, 0, 0], "after": [0, trail, 0, 0], "mode": "constant", "value": 0.0}
    padded = add("pad", (source,), (shape[0], lead + shape[1] + trail, *shape[2:]), **amounts)
    total, *others = (add("slice", (padded,), shape, axis=1, start=i, step=1) for i in range(size))
    for other in others:
        total = add("add", (total, other), shape)
    count = add("constant", (), ())
    nodes[-1].tensors["value"], graph.tensors[count] = count, torch.tensor(float(size))
    return [*nodes, Node("div", pool.layer, (total, count), node.output)]


def _stem_by_phases(graph: Graph, node: Node) -> list[Node]:
    """Rewrite a large strided convolution on a photograph as a stride-1 one on its phases, for Winograd.

    ResNet's 7x7 with stride 2 on 3 channels becomes a 4x4 on 12, and takes half the instructions. On many
    channels the same trick would multiply the weights, and so the traffic.
    """
    if node.op != "conv2d" or node.integer:
        return [node]
    weight, (step, step_x) = graph.tensors[node.tensors["weight"]], node.attrs["stride"]
    batch, channels, *size = graph.shapes[node.inputs[0]]
    plain = node.attrs["groups"] == 1 and list(node.attrs["dilation"]) == [1, 1]
    if not (plain and 1 < step == step_x and channels <= 3 and len(weight) >= 16):
        return [node]
    # Zero taps in front make the padding a whole number of steps.
    leads = [-amount % step for amount in node.attrs["padding"][:2]]
    taps = [ceil_div(lead + extent, step) for lead, extent in zip(leads, weight.shape[2:], strict=True)]
    if not all(3 <= count <= 5 for count in taps):
        return [node]
    before = [ceil_div(amount, step) for amount in node.attrs["padding"][:2]]
    needed = [graph.shapes[node.output][2 + axis] - 1 + taps[axis] - before[axis] for axis in (0, 1)]
    kept = [max(1, min(needed[axis], ceil_div(size[axis], step))) for axis in (0, 1)]
    after = [needed[axis] - kept[axis] for axis in (0, 1)]
    if min(after) < 0:
        return [node]

    sides = [(leads[axis], taps[axis] * step - leads[axis] - weight.shape[2 + axis]) for axis in (1, 0)]
    fitted, phases, key = (f"{node.output}\0{part}" for part in ("fitted", "unshuffled", "stem"))
    graph.tensors[key] = F.pixel_unshuffle(F.pad(weight, (*sides[0], *sides[1])), step)
    graph.shapes[fitted] = (batch, channels, kept[0] * step, kept[1] * step)
    graph.shapes[phases] = (batch, channels * step * step, *kept)
    growth = [0, 0, *(kept[axis] * step - size[axis] for axis in (0, 1))]
    fit = {"before": [0] * 4, "after": growth, "mode": "constant", "value": 0.0}
    attrs = node.attrs | {"stride": [1, 1], "padding": before + after}
    return [
        *([Node("pad", node.layer, node.inputs, fitted, fit)] if any(growth) else []),
        Node(
            "pixel_unshuffle", node.layer, (fitted,) if any(growth) else node.inputs, phases, {"factor": step}
        ),
        replace(node, inputs=(phases,), attrs=attrs, tensors=node.tensors | {"weight": key}),
    ]
