"""Rewrites of the graph that leave fewer forms for the kernels to cover."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from edgepack.graph.counts import node_macs
from edgepack.graph.graph import Graph, Node, Shape
from edgepack.hardware.core import ceil_div

CONVOLUTIONS = ("conv2d", "lowrank_conv2d", "basis_conv2d")
LINEARS = ("linear", "lowrank_linear")


def live_nodes(graph: Graph) -> list[Node]:
    """Those that some output depends on."""
    needed, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if node.output in needed:
            needed.update(node.inputs)
            nodes.append(node)
    return nodes[::-1]


def with_stable_logarithms(graph: Graph) -> Graph:
    """The logarithm of a softmax, a sigmoid or an exponential, without the tiny value in between."""
    result = replace(graph, nodes=[], shapes=dict(graph.shapes), tensors=dict(graph.tensors))
    producers = {node.output: node for node in graph.nodes}

    def logarithm(name: str, layer: str, output: str) -> list[Node]:
        """The nodes that compute it, if there is a better way than `log`."""
        source = producers.get(name)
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
        moves = source.op in ("reshape", "permute", "slice", "dropout")
        before = logarithm(source.inputs[0], layer, first) if moves else []
        return before and [*before, replace(source, inputs=(first,), output=output)]

    for node in graph.nodes:
        result.nodes += (node.op == "log" and logarithm(node.inputs[0], node.layer, node.output)) or [node]
    return result


def simplify(graph: Graph) -> Graph:
    """The same function without dropout, transposed convolution or padding modes.

    Nodes with multiply-adds get the attribute `macs`, counted before the rewrite. `pixel_shuffle` gets a
    factor for each axis.
    """
    graph = with_stable_logarithms(graph)
    result = Graph(graph.inputs, [], [], dict(graph.shapes), dict(graph.tensors))
    aliases: dict[str, str] = {}
    pads: dict[str, Node] = {}
    for node in graph.nodes:
        macs = node_macs(graph, node)
        node = replace(node, inputs=tuple(aliases.get(name, name) for name in node.inputs))
        if macs:
            node = replace(node, attrs=node.attrs | {"macs": macs})
        if node.op == "dropout":
            aliases[node.output] = node.inputs[0]
        elif node.op == "conv_transpose2d":
            result.nodes += _as_subpixel_convolution(result, node)
        elif node.op in CONVOLUTIONS and node.attrs.get("padding_mode", "zeros") != "zeros":
            result.nodes += _with_explicit_padding(result, node)
        elif node.op in CONVOLUTIONS and node.inputs[0] in pads:
            result.nodes.append(_absorbing(pads[node.inputs[0]], node))
        elif node.op == "pixel_shuffle":
            result.nodes.append(replace(node, attrs={"factor": [node.attrs["factor"]] * 2}))
        else:
            result.nodes.append(node)
            if _pads_rows_and_columns_with_zeros(node):
                pads[node.output] = node
    result.outputs = [aliases.get(name, name) for name in graph.outputs]
    producers = {node.output: node for node in result.nodes}
    result.nodes = [each for node in result.nodes for each in _sums_across_channels(result, producers, node)]
    result.nodes = [each for node in live_nodes(result) for each in _stem_by_phases(result, node)]
    return result


def _pads_rows_and_columns_with_zeros(node: Node) -> bool:
    if node.op != "pad" or node.attrs["mode"] != "constant" or node.attrs["value"]:
        return False
    before, after = node.attrs["before"], node.attrs["after"]
    return len(before) == 4 and not any([*before[:2], *after[:2]]) and min(*before, *after) >= 0


def _absorbing(pad: Node, conv: Node) -> Node:
    extra = [*pad.attrs["before"][2:], *pad.attrs["after"][2:]]
    padding = [own + more for own, more in zip(conv.attrs["padding"], extra, strict=True)]
    return replace(conv, inputs=pad.inputs, attrs=conv.attrs | {"padding": padding})


def _with_explicit_padding(graph: Graph, node: Node) -> list[Node]:
    top, left, bottom, right = node.attrs["padding"]
    batch, channels, height, width = graph.shapes[node.inputs[0]]
    padded = f"{node.output}\0padded"
    graph.shapes[padded] = (batch, channels, top + height + bottom, left + width + right)
    attrs = {"before": [0, 0, top, left], "after": [0, 0, bottom, right], "mode": node.attrs["padding_mode"]}
    return [
        Node("pad", node.layer, node.inputs, padded, attrs | {"value": 0.0}),
        replace(node, inputs=(padded,), attrs=node.attrs | {"padding": [0] * 4, "padding_mode": "zeros"}),
    ]


def _sums_across_channels(graph: Graph, producers: dict[str, Node], node: Node) -> list[Node]:
    """Local response normalisation arrives as a pool down an image of one channel, which would fill one lane
    of each vector. Given the reshape that ends it, make it a sum of the real image's shifted channels."""

    def before_reshapes(name: str) -> Iterator[str]:
        yield name
        if name in producers and producers[name].op == "reshape":
            yield from before_reshapes(producers[name].inputs[0])

    shape = graph.shapes[node.output]
    if node.op != "reshape" or len(shape) != 4:
        return [node]
    pool = producers.get([*before_reshapes(node.output)][-1])
    if (
        not pool
        or pool.op != "avg_pool2d"
        or graph.shapes[pool.output] != (shape[0], 1, shape[1], shape[2] * shape[3])
    ):
        return [node]
    (size, across), (lead, left, trail, right) = pool.attrs["kernel"], pool.attrs["padding"]
    counted = pool.attrs["count_include_pad"] and not pool.attrs["divisor"]
    if not counted or (across, left, right, *pool.attrs["stride"]) != (1, 0, 0, 1, 1):
        return [node]
    names = [*before_reshapes(pool.inputs[0])]
    pad = producers.get(names[-1])
    if pad and pad.op == "pad" and graph.shapes[pad.output][:3] == graph.shapes[pool.inputs[0]][:3]:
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
    """A large strided convolution on a photograph, as a stride-1 one on its phases, so that Winograd applies.

    ResNet's 7x7 with stride 2 on 3 channels becomes a 4x4 on 12, and takes half the instructions. On many
    channels the same trick would multiply the weights, and so the traffic.
    """
    if node.op != "conv2d":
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
        *[Node("pad", node.layer, node.inputs, fitted, fit)] * any(growth),
        Node(
            "pixel_unshuffle", node.layer, (fitted,) if any(growth) else node.inputs, phases, {"factor": step}
        ),
        replace(node, inputs=(phases,), attrs=attrs, tensors=node.tensors | {"weight": key}),
    ]


def _as_subpixel_convolution(graph: Graph, node: Node) -> list[Node]:
    """A stride-1 convolution for each phase of the output, then a pixel shuffle and a crop.

    Before the crop, input i reaches output `i * stride + k * dilation` through tap k. So that tap belongs to
    the phase `k * dilation % stride`, in which it looks `k * dilation // stride` inputs back.
    """
    weight = graph.tensors[node.tensors["weight"]]
    (sy, sx), (dy, dx), groups = node.attrs["stride"], node.attrs["dilation"], node.attrs["groups"]
    batch, _, height, width = graph.shapes[node.inputs[0]]
    _, channels, out_height, out_width = graph.shapes[node.output]
    top, left = node.attrs["padding"][:2]
    back_y, back_x = (weight.shape[2] - 1) * dy // sy, (weight.shape[3] - 1) * dx // sx

    filters = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    phases = torch.zeros(channels, sy, sx, filters.shape[1], back_y + 1, back_x + 1)
    for y in range(weight.shape[2]):
        for x in range(weight.shape[3]):
            place_y, place_x = back_y - y * dy // sy, back_x - x * dx // sx
            phases[:, y * dy % sy, x * dx % sx, :, place_y, place_x] = filters[:, :, y, x]
    tensors = {"weight": phases.flatten(0, 2)}
    if "bias" in node.tensors:
        tensors["bias"] = graph.tensors[node.tensors["bias"]].repeat_interleave(sy * sx)
    keys = {role: f"{node.output}\0{role}" for role in tensors}
    graph.tensors.update({keys[role]: tensor for role, tensor in tensors.items()})

    rows, columns = (
        max(height, (top + out_height - 1) // sy + 1),
        max(width, (left + out_width - 1) // sx + 1),
    )
    low, full = f"{node.output}\0phases", f"{node.output}\0uncropped"
    graph.shapes[low] = (batch, channels * sy * sx, rows, columns)
    graph.shapes[full] = (batch, channels, rows * sy, columns * sx)
    padding = [back_y, back_x, rows - height, columns - width]
    conv = node.attrs | {"stride": [1, 1], "dilation": [1, 1], "padding": padding}
    after = [0, 0, top + out_height - rows * sy, left + out_width - columns * sx]
    crop = {"before": [0, 0, -top, -left], "after": after, "mode": "constant", "value": 0.0}
    return [
        Node("conv2d", node.layer, node.inputs, low, conv, keys),
        Node("pixel_shuffle", node.layer, (low,), full, {"factor": [sy, sx]}),
        Node("pad", node.layer, (full,), node.output, crop),
    ]
