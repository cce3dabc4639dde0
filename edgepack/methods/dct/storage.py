"""Put packed weights into a model and its file: as float32, or in a quantised model as int8 again."""

from dataclasses import replace

import torch
from torch import nn

from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.form import is_quantised, with_real_weights
from edgepack.graph.overflow import nearest_within_limit
from edgepack.graph.packed import Packed
from edgepack.graph.stored import Stored, stored_roles
from edgepack.methods.core.context import Context
from edgepack.methods.core.editing import arranged_like
from edgepack.methods.dct.options import DctOptions
from edgepack.methods.dct.weights import Weight
from edgepack.methods.fitting.refitting import with_corrected_biases
from edgepack.models import epk
from edgepack.models.coding import DCT, DCT_INT8, Coded, remember_coding
from edgepack.models.rebuild import RebuiltModule
from edgepack.training.quantised import gentler
from edgepack.util.errors import EdgepackError

Packing = dict[Weight, Packed]

_LOSS_BYTES = 160
"""The record of what the packing lost is added to the file later, and takes at most this."""
_NAME_BYTES = 32  # The result's name, which the file holds, is longer than the original's.


class Storage:
    def __init__(self, context: Context) -> None:
        self.context = context
        """The context has the float32 model whose weights are packed."""
        self.saved = context.model

    @staticmethod
    def of(context: Context) -> "Storage":
        return (_Quantised if is_quantised(context.model.graph) else Storage)(context)

    @property
    def float_bytes(self) -> int:
        return 4 * sum(parameter.numel() for parameter in self.context.model.module.parameters())

    def file_bytes(self, packing: Packing) -> int:
        """Count the bytes of the whole .epk, with its graph, batch norms, biases and tables."""
        data = self.context.data
        model = replace(self.saved, preprocessing=data.preprocessing) if data else self.saved
        return (
            sum(map(len, epk.serialise(model, self.saved.graph, "the packed model", self._coded(packing))))
            + _NAME_BYTES
            + (_LOSS_BYTES if data else 0)
        )

    def _coded(self, packing: Packing) -> dict[str, Coded]:
        """Code the packed tensors, by their keys in the saved graph."""
        return {weight.path: Coded(DCT, packed.streams()) for weight, packed in packing.items()}

    def finished(
        self, module: nn.Module, packing: Packing, before: nn.Module, options: DctOptions
    ) -> nn.Module:
        """Return `module`, which is `before` with the decoded weights, made to remember their streams."""
        coded = self._coded(packing)
        remember_coding(module, ((p.weight(w.shape), coded[w.path]) for w, p in packing.items()))
        return module


def _unrounded(graph: Graph) -> Graph:
    """Give the graph float32 weights, and round no activation. Only its layers can train."""
    graph = with_real_weights(graph)
    nodes = [
        replace(node, op="dropout", layer=f"unrounded{node.output}", attrs={"p": 0.0, "channelwise": False})
        if node.op == "quantise"
        else replace(node, attrs={"trainable": False})
        if node.op == "constant"
        else node
        for node in graph.nodes
    ]
    return replace(graph, nodes=nodes)


def _layers(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.tensors and node.op != "constant"]


class _Quantised(Storage):
    """Activations keep their ranges. Each packed filter gets a new scale, and is rounded to int8 again."""

    def __init__(self, context: Context) -> None:
        self.outer, self.saved, graph = context, context.model, context.model.graph
        pairs = {
            (node.tensors[role], node.tensors.get(f"{role}_scale", ""))
            for node in graph.nodes
            for role in stored_roles(graph, node)
        }
        self.scales = dict(pairs)
        """This maps the key of each tensor of int8 weights to that of its scales."""
        if "" in self.scales.values() or len(self.scales) < len(pairs):
            raise EdgepackError(
                f"{self.saved.name} has float16 weights, or int8 ones that layers scale differently; "
                "pack the float32 model"
            )
        model = self.saved.with_module(RebuiltModule(_unrounded(graph)))
        self.paths = {
            node.tensors[role]: path
            for node, real in zip(_layers(graph), _layers(model.graph), strict=True)
            for role, path in real.tensors.items()
        }
        """This maps each key of the saved graph to its tensor's path in the float module."""
        self.context = context.on(model, gentler(context.recipe))

    def _coded(self, packing: Packing) -> dict[str, Coded]:
        streams = {weight.path: packed.streams() for weight, packed in packing.items()}
        return {
            key: Coded(DCT_INT8 if key in self.scales else DCT, streams[path])
            for key, path in self.paths.items()
            if path in streams
        }

    def _with_weights_of(self, module: nn.Module, packing: Packing) -> Graph:
        graph, state = self.saved.graph.copy(), module.state_dict()
        by_path = {weight.path: packed for weight, packed in packing.items()}
        for key, path in self.paths.items():
            real, scale = state[path].clone(memory_format=torch.contiguous_format), self.scales.get(key)
            if not scale:
                graph.tensors[key] = real
                continue
            stored = Stored(graph.tensors[key], graph.tensors[scale])
            if path in by_path:
                stored = by_path[path].quantised(real.shape)
            elif not torch.equal(real, stored.real):
                stored = Stored(*nearest_within_limit(real))
            graph.tensors[key], graph.tensors[scale] = stored.by_role("").values()
        return graph

    def finished(
        self, module: nn.Module, packing: Packing, before: nn.Module, options: DctOptions
    ) -> nn.Module:
        coded, self.outer.trainings = self._coded(packing), self.context.trainings
        graph = self._with_weights_of(module, packing)
        # Folding left no batch norms to recalibrate. A new bias would make the file larger.
        if self.context.examples.are_used(options.plain):
            inputs = self.context.examples.first(options.samples)
            graph = with_corrected_biases(graph, self._with_weights_of(before, {}), inputs, add=False)
        result = arranged_like(self.saved, RebuiltModule(graph))
        remember_coding(result, ((graph.tensors[key], each) for key, each in coded.items()))
        return result
