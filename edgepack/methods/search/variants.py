"""The graph that a method's choices would give. Its new factors are blank, which is all that a time needs."""

from dataclasses import replace

import torch

from edgepack.graph.forms import PRUNE, TUCKER, blank_variant, form_of, stages
from edgepack.graph.graph import Graph, Node
from edgepack.methods.layers import Choices, Option
from edgepack.methods.search.channels import Channels
from edgepack.methods.search.removals import planned_removals, without

TUCKER_PARTS = ("reduce", "rest")
"""What the names of Tucker's two layers end in."""


def with_choices(original: Graph, choices: Choices) -> Graph:
    if any(option.widths for option in choices.values()):
        channels = Channels(original)
        filters = {name: len(made) for name, made in channels.makers.items()}
        filters |= {name: o.widths[1] for name, o in choices.items() if o.widths and name in filters}
        original = channels.narrowed(without(channels, planned_removals(channels, filters)))
    return with_forms(original, choices)


def with_forms(original: Graph, choices: Choices) -> Graph:
    """The same for a graph that is pruned already."""
    graph, nodes = original.copy(), []
    for node in original.nodes:
        option = choices.get(node.layer) if node.op in ("conv2d", "linear") else None
        if not option or option.form in ("dense", PRUNE):
            nodes.append(node)
        elif option.form == TUCKER:
            nodes += _tucker(graph, node, option)
        else:
            nodes.append(blank_variant(graph, node, option.form, option.rank or 0, option.splits))
    return replace(graph, nodes=nodes)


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
