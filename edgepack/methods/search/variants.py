"""Make the graph in which layers have other forms and widths."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from edgepack.graph.forms import PRUNE, TUCKER, blank_variant, form_of, stages
from edgepack.graph.graph import Graph, Node
from edgepack.methods.layers import Choices, Option
from edgepack.methods.search.channels import Channels
from edgepack.methods.search.removals import planned_removals, without

TUCKER_PARTS = ("reduce", "rest")
"""The names of Tucker's two layers end in these."""


def with_choices(original: Graph, choices: Choices) -> Graph:
    """Prune and factorise with blank factors, which is all that a time needs."""
    if widths := {name: option.widths[1] for name, option in choices.items() if option.widths}:
        channels = Channels(original)
        original = channels.narrowed(without(channels, planned_removals(channels, channels.widths(widths))))
    return with_forms(original, choices, {})


def with_forms(original: Graph, choices: Choices, factors: Mapping[str, Mapping[str, Tensor]]) -> Graph:
    """Give layers their forms, and their `factors` by layer and role. Any that are missing stay blank."""
    graph, nodes = original.copy(), []
    for node in original.nodes:
        option = choices.get(node.layer) if node.op in ("conv2d", "linear") else None
        if not option or option.form in ("dense", PRUNE):
            nodes.append(node)
            continue
        if option.form == TUCKER:
            parts = _tucker(graph, node, option)
        else:
            parts = [blank_variant(graph, node, option.form, option.rank or 0, option.splits)]
        for part, (role, tensor) in product(parts, factors.get(node.layer, {}).items()):
            if role == "basis":  # It may be shared, and deeper than this layer reads.
                part.tensors[role] = f"{option.basis or part.layer}.{role}"
                graph.tensors[part.tensors[role]] = tensor
            elif role in part.tensors:
                shape, part.tensors[role] = graph.tensors[part.tensors[role]].shape, f"{part.layer}.{role}"
                graph.tensors[part.tensors[role]] = tensor.flatten().clone().view(shape)
        nodes += parts
    return replace(graph, nodes=nodes).live()


def _tucker(graph: Graph, node: Node, option: Option) -> list[Node]:
    first, rest = stages(form_of(graph, node), TUCKER, option.rank or 0)
    names, value = [f"{node.layer}.{part}" for part in TUCKER_PARTS], f"{node.output}_reduced"
    graph.shapes[value] = (first.batch, first.out_channels, *first.window.out)
    for name, form in zip(names, (first, rest.to("dense")), strict=True):
        graph.tensors[f"{name}.weight"] = torch.ones(()).expand(form.shapes["weight"])
    window = {"stride": [1, 1], "padding": [0] * 4, "dilation": [1, 1], "padding_mode": "zeros"}
    tensors = [{"weight": f"{name}.weight"} for name in names]
    core = replace(node, layer=names[1], inputs=(value,), tensors=node.tensors | tensors[1])
    return [
        Node("conv2d", names[0], node.inputs, value, node.attrs | window, tensors[0]),
        blank_variant(graph, core, "channel", rest.rank),
    ]
