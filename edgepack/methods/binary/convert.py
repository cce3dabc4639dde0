"""From a float network to XNOR form."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from edgepack.graph.builder import Names
from edgepack.graph.graph import Graph, Node
from edgepack.methods.binary.rebuild import latent_weights, rebuilt, set_statistics, weighted_nodes
from edgepack.methods.layers import Layer
from edgepack.models.model import Model
from edgepack.nn.functional import binary_scale
from edgepack.util.errors import EdgepackError

FIRST = "the first layer"
_FLOAT_OPS = ("conv2d", "conv_transpose2d", "linear", "matmul")
# These are monotone about zero or nearly so, and the sign says which side of it they were on.
_RECTIFIERS = ("clamp", "leaky_relu", "prelu", "elu", "gelu", "silu", "hardswish", "mish")


class _Wiring:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producer = {node.output: node for node in graph.nodes}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.inputs:
                self.readers[name].append(node)

    def sources(self, values: Sequence[str]) -> set[str]:
        """These values, and all that they are computed from."""
        found = set(values)
        for node in reversed(self.graph.nodes):
            if node.output in found:
                found.update(node.inputs)
        return found

    def sole_reader(self, value: str, op: str) -> Node | None:
        readers = self.readers[value]
        alone = len(readers) == 1 and value not in self.graph.outputs
        return readers[0] if alone and readers[0].op == op else None

    def made_by(self, value: str, *ops: str) -> Node | None:
        node = self.producer.get(value)
        return node if node and node.op in ops else None

    def is_shortcut(self, node: Node) -> bool:
        """Whether its result is added to a deeper branch from the same input."""
        value = (self.sole_reader(node.output, "batch_norm") or node).output
        start = (pool.inputs if (pool := self.made_by(node.inputs[0], "avg_pool2d")) else node.inputs)[0]
        if not (add := self.sole_reader(value, "add")):
            return False
        branch = self.producer.get(add.inputs[add.inputs[0] == value])
        return branch is not None and branch.output != start and start in self.sources(branch.inputs)


def reasons_to_stay_real(
    graph: Graph, layers: Sequence[Layer], excluded: Collection[str], unplanned: Collection[str] = ()
) -> dict[str, str]:
    """For each layer that is not binary and will not be. Raises if the network cannot be converted."""
    wiring, weighted = _Wiring(graph), weighted_nodes(graph)
    feeds_a_layer = wiring.sources([name for node in weighted for name in node.inputs])
    follows_a_layer = {node.output for node in weighted}
    for node in graph.nodes:
        if not follows_a_layer.isdisjoint(node.inputs):
            follows_a_layer.add(node.output)

    def reason(layer: Layer) -> str | None:
        node = layer.nodes[0]
        if any(each.inputs[0] not in follows_a_layer for each in layer.nodes):
            return FIRST
        if any(each.output not in feeds_a_layer for each in layer.nodes):
            return "the last layer"
        if layer.name in excluded:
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
        if graph.tensors[node.tensors["weight"]].shape[2:] == (1, 1) and wiring.is_shortcut(node):
            return "a shortcut"
        return "by the plan" if layer.name in unplanned else None

    real = (layer for layer in layers if layer.nodes[0].op != "binary_conv2d")
    return {layer.name: why for layer in real if (why := reason(layer))}


def binarise(model: Model, chosen: Collection[str], inputs: Sequence[Tensor]) -> Model:
    """Make these convolutions binary, each behind a batch norm. `inputs` set the new norms' statistics."""
    conversion = _Conversion(model.graph, chosen)
    result = rebuilt(model, conversion.run(), latent_weights(model) | conversion.latents)
    set_statistics(result.module, map(result.module.get_submodule, conversion.added_norms), inputs)
    return result


class _Conversion:
    def __init__(self, graph: Graph, chosen: Collection[str]) -> None:
        self.old, self.wiring, self.chosen = graph, _Wiring(graph), chosen
        self.new = replace(graph, nodes=[], shapes=dict(graph.shapes), tensors=dict(graph.tensors))
        self.names = Names({*graph.shapes, *graph.tensors, *(node.layer for node in graph.nodes)})
        self.uses = Counter(key for node in graph.nodes for key in node.tensors.values())
        self.normalised: dict[str, str] = {}
        self.latents: dict[str, Tensor] = {}
        self.added_norms: list[str] = []

    def run(self) -> Graph:
        for node in self.old.nodes:
            if node.layer in self.chosen and node.op == "conv2d":
                self._convert(node)
            else:
                self.new.nodes.append(node)
        needed = _Wiring(self.new).sources(self.new.outputs)  # Without the activations that signs replaced.
        return replace(self.new, nodes=[node for node in self.new.nodes if node.output in needed])

    def _convert(self, node: Node) -> None:
        source = node.inputs[0]
        if source not in self.normalised:
            self.normalised[source] = self._normalise(source, node.layer)
        key = node.tensors["weight"]
        weight = self.latents[node.layer] = self.old.tensors[key]
        tensors = {"weight": key, "scale": f"{key}.scale"}
        self.new.tensors |= {key: weight >= 0, tensors["scale"]: binary_scale(weight)}
        attrs = {name: node.attrs[name] for name in ("stride", "padding", "dilation")}
        binary = Node("binary_conv2d", node.layer, (self.normalised[source],), node.output, attrs, tensors)
        bias_key = node.tensors.get("bias")
        norm = self.wiring.sole_reader(node.output, "batch_norm")
        if bias_key is None:
            self.new.nodes.append(binary)
        elif norm and self.uses[mean := norm.tensors["running_mean"]] == 1:
            self.new.tensors[mean] = self.old.tensors[mean] - self.old.tensors[bias_key]
            self.new.nodes.append(binary)
        else:  # The binary layer has no bias of its own; the compiler folds this one into it.
            bias, shape = self.old.tensors[bias_key][:, None, None], self.old.shapes[node.output]
            name, sums = self.names.new(f"{node.layer}_bias"), self.names.new(f"{node.output}_sums")
            self.new.tensors[name] = bias
            self.new.shapes |= {name: tuple(bias.shape), sums: shape}
            self.new.nodes += [
                replace(binary, output=sums),
                Node("constant", name, (), name, {"trainable": True}, {"value": name}),
                Node("add", name, (sums, name), node.output),
            ]

    def _normalise(self, value: str, layer: str) -> str:
        """The value for a binary layer to take the sign of. That of a ReLU's output would be constant."""
        before = node.inputs[0] if (node := self.wiring.made_by(value, "dropout")) else value
        if self.wiring.made_by(before, "batch_norm"):
            return value
        rectifier = self.wiring.made_by(value, *_RECTIFIERS)
        if rectifier and self.wiring.made_by(rectifier.inputs[0], "batch_norm"):
            return rectifier.inputs[0]
        name, shape = self.names.new(f"{layer}_norm"), self.old.shapes[value]
        starts = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}
        tensors = {role: self.names.new(f"{name}.{role}") for role in starts}
        self.new.tensors |= {tensors[role]: torch.full(shape[1:2], start) for role, start in starts.items()}
        self.new.shapes[name] = shape
        self.new.nodes.append(
            Node("batch_norm", name, (value,), name, {"eps": 1e-5, "momentum": 0.1}, tensors)
        )
        self.added_norms.append(name)
        return name
