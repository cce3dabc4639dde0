"""A transposed convolution as an ordinary one, which has kernels and an integer form."""

from collections.abc import Collection
from dataclasses import replace

import torch

from edgepack.graph.affine import following_affine
from edgepack.graph.graph import Graph, Node


def as_subpixel_convolution(graph: Graph, node: Node) -> list[Node]:
    """Return a stride-1 convolution for each phase of the output, then a pixel shuffle and a crop.

    Before the crop, input i reaches output `i * stride + k * dilation` through tap k. So that tap belongs to
    the phase `k * dilation % stride`, in which it looks `k * dilation // stride` inputs back.

    They are the compiler's own nodes: the shuffle has two factors, and the crop is a negative padding.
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


def can_be_ordinary(node: Node) -> bool:
    return node.op == "conv_transpose2d" and len(set(node.attrs["stride"])) == 1


def without_transposed(graph: Graph, kept: Collection[str] = ()) -> Graph:
    """Make transposed convolutions ordinary, but for the layers `kept`. Fold in a batch norm that follows."""
    result, replaced = graph.copy(), dict[str, list[Node]]()
    for node in graph.nodes:
        if not can_be_ordinary(node) or node.layer in kept:
            continue
        conv, shuffle, crop = as_subpixel_convolution(result, node)
        (taken, affine), factor = following_affine(graph, node), node.attrs["stride"][0]
        scale, shift = (torch.from_numpy(each).repeat_interleave(factor**2) for each in affine)
        keys = {"bias": f"{conv.output} bias"} | conv.tensors
        result.tensors[keys["weight"]] = (result.tensors[keys["weight"]] * scale[:, None, None, None]).float()
        result.tensors[keys["bias"]] = (result.tensors.get(keys["bias"], 0) * scale + shift).float()
        attrs = {name: value for name, value in conv.attrs.items() if name != "output_padding"}
        nodes = [
            replace(conv, attrs=attrs | {"padding_mode": "zeros"}, tensors=keys),
            replace(shuffle, attrs={"factor": factor}),
        ]
        for axis in (2, 3):
            source, start, size = (
                nodes[-1].output,
                -crop.attrs["before"][axis],
                graph.shapes[node.output][axis],
            )
            if size < (shape := result.shapes[source])[axis]:
                result.shapes[f"{source} cut"] = (*shape[:axis], size, *shape[axis + 1 :])
                cut = {"axis": axis, "start": start, "stop": start + size, "step": 1}
                nodes.append(Node("slice", node.layer, (source,), f"{source} cut", cut))
        replaced |= {each.output: [] for each in taken}
        replaced[node.output] = [*nodes[:-1], replace(nodes[-1], output=[node, *taken][-1].output)]
    nodes = [each for node in graph.nodes for each in replaced.get(node.output, [node])]
    return replace(result, nodes=nodes).live()
