"""Convert a float network to XNOR form."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from math import prod

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from edgepack.data.joined import inputs_of
from edgepack.graph.counts import weighted_nodes
from edgepack.graph.graph import Graph, Node
from edgepack.graph.names import Names
from edgepack.graph.vocabulary import Trait, having
from edgepack.methods.binary.blocks import new_norm, with_real_paths
from edgepack.methods.core.context import Context
from edgepack.methods.core.editing import rebuilt
from edgepack.methods.fitting.batches import live_values
from edgepack.methods.layers import Layer
from edgepack.models.latents import latent_weights
from edgepack.models.model import Model
from edgepack.nn.functional import binary_scale
from edgepack.util.errors import EdgepackError
from edgepack.util.memory import budget

FIRST = "the first layer"
_FLOAT_OPS = ("conv2d", "conv_transpose2d", "linear", "matmul")


def _is_shortcut(graph: Graph, node: Node) -> bool:
    """Tell whether the node's result is added to a deeper branch from the same input."""
    value = (graph.sole_consumer(node.output, "batch_norm") or node).output
    start = (graph.made_by(node.inputs[0], "avg_pool2d") or node).inputs[0]
    if not (add := graph.sole_consumer(value, "add")):
        return False
    branch = graph.producers.get(add.inputs[add.inputs[0] == value])
    return branch is not None and branch.output != start and start in graph.sources(branch.inputs)


def reasons_to_stay_real(
    graph: Graph, layers: Sequence[Layer], unplanned: Collection[str] = ()
) -> dict[str, str]:
    """Give the reason for each layer that will not be binary, or raise if the network cannot be converted."""
    weighted = weighted_nodes(graph)
    feeds_a_layer = graph.sources(name for node in weighted for name in node.inputs)
    follows_a_layer = graph.dependents(node.output for node in weighted)

    def reason(layer: Layer) -> str | None:
        node = layer.nodes[0]
        if any(each.inputs[0] not in follows_a_layer for each in layer.nodes):
            return FIRST
        if any(each.output not in feeds_a_layer for each in layer.nodes):
            return "the last layer"
        if layer.is_excluded:
            return "excluded"
        if node.op not in _FLOAT_OPS and layer.name not in unplanned:
            raise EdgepackError(
                f"{layer.name} is already factorised or packed ({node.op}), and signs of its factors would "
                "keep little of it; make the original float model binary, or leave the layer as it is with "
                "--exclude"
            )
        if node.op != "conv2d":
            return "not a plain convolution"
        if layer.obstacle:
            return layer.obstacle
        if node.attrs["groups"] > 1:
            return "grouped"
        if node.attrs["padding_mode"] != "zeros":
            return f"{node.attrs['padding_mode']} padding"
        if prod(graph.shapes[node.inputs[0]][2:]) == 1:
            return "reads a single pixel"
        if graph.tensors[node.tensors["weight"]].shape[2:] == (1, 1) and _is_shortcut(graph, node):
            return "a shortcut"
        return "by the plan" if layer.name in unplanned else None

    real = (layer for layer in layers if layer.nodes[0].op != "binary_conv2d")
    return {layer.name: why for layer in real if (why := reason(layer))}


def one_batch(context: Context) -> list[Tensor]:
    """Read inputs for `set_statistics`: up to 128 examples, in a third of the budget of memory, or noise."""
    if not context.data:
        return context.examples.noise(0)[0]
    graph = context.model.graph
    each = 4 * max(live_values(graph)) / graph.shapes[graph.inputs[0]][0]
    samples = context.examples.exposed.first(min(max(int(budget() / 3 / each), 2), 128))
    return inputs_of(next(samples.batches(len(samples)))[0])


@torch.no_grad()
def set_statistics(module: nn.Module, parts: Iterable[nn.Module], inputs: Sequence[Tensor]) -> None:
    """Give the batch norms among `parts` the statistics of one batch. The module is in eval mode."""
    momenta = {part: part.momentum for part in parts if isinstance(part, _BatchNorm)}
    for norm in momenta:
        norm.train().momentum = 1.0
    if momenta:
        module(*inputs)
    for norm, momentum in momenta.items():
        norm.eval().momentum = momentum


def binarise(model: Model, chosen: Collection[str], inputs: Sequence[Tensor], react: bool = False) -> Model:
    """Make these convolutions binary, each behind a batch norm and with `react` in one of `blocks`.

    `inputs` set the new norms' statistics.
    """
    conversion = _Conversion(with_real_paths(model.graph, chosen) if react else model.graph, chosen)
    graph = conversion.run()
    result = rebuilt(model, graph, latent_weights(model.module) | conversion.latents)
    norms = {node.layer for node in graph.nodes if node.op == "batch_norm"}
    norms -= {node.layer for node in model.graph.nodes}
    set_statistics(result.module, map(result.module.get_submodule, norms), inputs)
    return result


class _Conversion:
    def __init__(self, graph: Graph, chosen: Collection[str]) -> None:
        self.old, self.new, self.chosen = graph, graph.copy(), chosen
        self.nodes: list[Node] = []
        self.names = Names({*graph.shapes, *graph.tensors, *(node.layer for node in graph.nodes)})
        self.uses = Counter(key for node in graph.nodes for key in node.tensors.values())
        self.normalised: dict[str, str] = {}
        self.latents: dict[str, Tensor] = {}

    def run(self) -> Graph:
        for node in self.old.nodes:
            if node.layer in self.chosen and node.op == "conv2d":
                self._convert(node)
            else:
                self.nodes.append(node)
        return replace(self.new, nodes=self.nodes).live()  # Without the activations that signs replaced.

    def _convert(self, node: Node) -> None:
        source = node.inputs[0]
        if source not in self.normalised:
            self.normalised[source] = self._normalise(source, node.layer)
        key = node.tensors["weight"]
        weight = self.latents[node.layer] = self.old.tensors[key]
        tensors = {"weight": key, "scale": f"{key}.scale"}
        self.new.tensors.update({key: weight >= 0, tensors["scale"]: binary_scale(weight)})
        attrs = {name: node.attrs[name] for name in ("stride", "padding", "dilation")}
        binary = Node("binary_conv2d", node.layer, (self.normalised[source],), node.output, attrs, tensors)
        bias_key = node.tensors.get("bias")
        norm = self.old.sole_consumer(node.output, "batch_norm")
        if bias_key is None:
            self.nodes.append(binary)
        elif norm and self.uses[mean := norm.tensors["running_mean"]] == 1:
            self.new.tensors[mean] = self.old.tensors[mean] - self.old.tensors[bias_key]
            self.nodes.append(binary)
        else:  # The binary layer has no bias of its own; the compiler folds this one into it.
            bias, shape = self.old.tensors[bias_key][:, None, None], self.old.shapes[node.output]
            name, sums = self.names.new(f"{node.layer}_bias"), self.names.new(f"{node.output}_sums")
            self.new.tensors[name] = bias
            self.new.shapes.update({name: tuple(bias.shape), sums: shape})
            self.nodes += [
                replace(binary, output=sums),
                Node("constant", name, (), name, {"trainable": True}, {"value": name}),
                Node("add", name, (sums, name), node.output),
            ]

    def _normalise(self, value: str, layer: str) -> str:
        """Make the value that a binary layer takes the sign of. That of a ReLU's output would be constant."""
        before = node.inputs[0] if (node := self.old.made_by(value, "dropout")) else value
        if self.old.made_by(before, "batch_norm"):
            return value
        rectifier = self.old.made_by(value, *having(Trait.RECTIFIES))
        if rectifier and self.old.made_by(rectifier.inputs[0], "batch_norm"):
            return rectifier.inputs[0]
        self.nodes.append(new_norm(self.new, self.names, f"{layer}_norm", value))
        return self.nodes[-1].output
