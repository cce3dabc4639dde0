"""Trace which channels of a graph stand or fall together, and remove them.

Every filter starts a channel, which is followed through batch norms, activations, pooling, concatenation and
flattening to the layers that read it. Channels that meet in a residual add are tied, and become one. One
that reaches an output, or an operator that mixes channels in some other way, is fixed.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from edgepack.graph.graph import Graph, Node
from edgepack.graph.vocabulary import Trait, having
from edgepack.methods.core.editing import rebuilt
from edgepack.models.latents import latent_weights
from edgepack.models.model import Model

FIXED = 0


@dataclass(frozen=True, eq=False)
class Group:
    """A group is the removable channels that the same layers make. It is pruned as one layer is."""

    layers: tuple[str, ...]
    """The layers are in the order of execution."""
    channels: np.ndarray

    def __str__(self) -> str:
        return " + ".join(self.layers)


class Channels:
    """This numbers the channels from 1 to below `count`. Number 0 stands for all that are fixed."""

    def __init__(self, graph: Graph, whole: Collection[str] = (), untouched: Collection[str] = ()) -> None:
        """The layers in `whole` keep all their filters, and the `untouched` ones their inputs too.

        In a network with binary layers, only the groups that have one count.
        """
        self.graph = graph
        tracer = Tracer(graph, whole, untouched)
        numbers = tracer.numbers()
        self.count = int(numbers.max()) + 1
        self.of_value = {name: numbers[found] for name, found in tracer.values.items()}
        self._of_axis = {place: numbers[found] for place, found in tracer.axes.items()}
        self.readers = {node.layer: self.of_value[node.inputs[0]] for node in tracer.mixers}
        self.makers = {node.layer: self.of_value[node.output] for node in tracer.mixers}
        self.binary = list(dict.fromkeys(node.layer for node in graph.nodes if node.op == "binary_conv2d"))

        made_by: dict[int, list[str]] = {}
        for layer, channels in self.makers.items():
            for channel in np.unique(channels[channels != FIXED]):
                made_by.setdefault(int(channel), []).append(layer)
        members: dict[tuple[str, ...], list[int]] = {}
        for channel, layers in made_by.items():
            if not self.binary or not set(layers).isdisjoint(self.binary):
                members.setdefault(tuple(layers), []).append(channel)
        self.groups = [Group(layers, np.array(channels)) for layers, channels in members.items()]
        """The groups are ordered from the input upwards."""

    def all_kept(self) -> np.ndarray:
        return np.ones(self.count, bool)

    def filters(self, layer: str, kept: np.ndarray) -> int:
        return int(kept[self.makers[layer]].sum())

    def widths(self, changed: Mapping[str, int]) -> dict[str, int]:
        """Count the filters of every layer that makes channels, but for those that are `changed`."""
        return {name: changed.get(name, len(made)) for name, made in self.makers.items()}

    def weights_left(self, node: Node, kept: np.ndarray) -> tuple[int, int]:
        """Return the kept share of the node's weights, and so of its MACs, as a fraction's two parts."""
        axes = [self._of_axis.get((node.tensors.get("weight", ""), axis)) for axis in (0, 1)]
        masks = [kept[channels] for channels in axes if channels is not None]
        return prod(int(mask.sum()) for mask in masks), prod(map(len, masks))

    def _sliced(self, key: str, tensor: Tensor, kept: np.ndarray) -> Tensor:
        for axis in range(tensor.ndim):
            if (channels := self._of_axis.get((key, axis))) is not None and not kept[channels].all():
                tensor = tensor.index_select(axis, torch.from_numpy(np.flatnonzero(kept[channels])))
        return tensor

    def cut(self, model: Model, kept: np.ndarray) -> Model:
        """Return the model of this graph with only the `kept` channels.

        A binary filter keeps its signs and its scale, though it may lose input channels.
        """
        keys = {node.layer: node.tensors["weight"] for node in self.graph.nodes if node.op == "binary_conv2d"}
        latents = latent_weights(model.module)
        latents = {name: self._sliced(keys[name], w, kept) for name, w in latents.items() if name in keys}
        return rebuilt(model, self.narrowed(kept), latents)

    def narrowed(self, kept: np.ndarray) -> Graph:
        """Return the graph with only the `kept` channels."""
        graph = self.graph
        tensors = {key: self._sliced(key, x, kept) for key, x in graph.tensors.items()}
        shapes, nodes = dict(graph.shapes), []
        for node in graph.nodes:
            shape, attrs = graph.shapes[node.output], node.attrs
            if node.op == "constant":
                shapes[node.output] = tuple(tensors[node.tensors["value"]].shape)
            elif node.output in self.of_value:
                mask = kept[self.of_value[node.output]]
                shapes[node.output] = (shape[0], int(mask.sum()), *shape[2:])
                if node.op == "pad":
                    before, after = list(attrs["before"]), list(attrs["after"])
                    before[1], after[1] = (
                        int(mask[: before[1]].sum()),
                        int(mask[len(mask) - after[1] :].sum()),
                    )
                    attrs = attrs | {"before": before, "after": after}
                elif _is_depthwise(graph, node):
                    attrs = attrs | {"groups": int(mask.sum())}
            nodes.append(replace(node, attrs=attrs))
        return replace(graph, nodes=nodes, shapes=shapes, tensors=tensors)


def _is_depthwise(graph: Graph, node: Node) -> bool:
    if node.op != "conv2d":
        return False
    return 1 < node.attrs["groups"] == graph.shapes[node.inputs[0]][1] == graph.shapes[node.output][1]


class Tracer:
    """This labels every entry along axis 1 of every value, and the matching axes of the tensors."""

    def __init__(self, graph: Graph, whole: Collection[str], untouched: Collection[str] = ()) -> None:
        self.graph, self.sets = graph, DisjointSet([FIXED])
        self.values: dict[str, np.ndarray] = {}
        self.axes: dict[tuple[str, int], np.ndarray] = {}
        self.mixers: list[Node] = []
        """These layers read all channels and make new ones."""
        self.constants = {node.output: node.tensors["value"] for node in graph.nodes if node.op == "constant"}
        self.fixed_tensors: set[str] = set()
        for name in graph.inputs:
            self._label_fixed(name)
        for node in graph.nodes:
            if node.op == "constant":
                continue
            labels = self._follow(node) if len(graph.shapes[node.output]) > 1 else None
            if labels is None:
                self.fixed_tensors.update(node.tensors.values())
                self._fix(*node.inputs)
                self._label_fixed(node.output)
            else:
                self.values[node.output] = labels
        self._fix(*graph.outputs, *(node.output for node in self.mixers if node.layer in whole))
        for node in (node for node in graph.nodes if node.layer in untouched):
            self._fix(*node.inputs, node.output)
        for (key, _), labels in self.axes.items():
            if key in self.fixed_tensors:
                self._tie(labels, np.zeros_like(labels))

    def numbers(self) -> np.ndarray:
        """Return the number of each label's channel."""
        found: dict[int, int] = {}
        return np.array([found.setdefault(self.sets[label], len(found)) for label in range(len(self.sets))])

    def _fresh(self, count: int) -> np.ndarray:
        labels = np.arange(count) + len(self.sets)
        for label in labels.tolist():
            self.sets.add(label)
        return labels

    def _tie(self, first: np.ndarray, *others: np.ndarray) -> np.ndarray:
        for other in others:
            for pair in zip(first.tolist(), other.tolist(), strict=True):
                self.sets.merge(*pair)
        return first

    def _label_fixed(self, name: str) -> None:
        if len(shape := self.graph.shapes[name]) > 1:
            self.values[name] = np.full(shape[1], FIXED)

    def _fix(self, *names: str) -> None:
        for name in names:
            if name in self.constants:
                self.fixed_tensors.add(self.constants[name])
            elif name in self.values:
                for label in np.unique(self.values[name]).tolist():
                    self.sets.merge(label, FIXED)

    def _attach(self, key: str, axis: int, labels: np.ndarray) -> None:
        """A tensor that is used twice ties the channels of both uses."""
        known = self.axes.setdefault((key, axis), labels)
        if known is not labels:
            self._tie(known, labels)

    def _follow(self, node: Node) -> np.ndarray | None:
        """Return the labels of the node's output, or None if it must keep every channel that it has."""
        if node.op in having(Trait.BROADCASTS):
            return self._broadcast(node)
        if any(name not in self.values for name in node.inputs):
            return None
        attrs, labels = node.attrs, self.values[node.inputs[0]]
        source, output = self.graph.shapes[node.inputs[0]], self.graph.shapes[node.output]
        if node.op in having(Trait.CHANNELWISE) or _is_depthwise(self.graph, node):
            for key in node.tensors.values():
                if len(self.graph.tensors[key]) == len(labels):  # A PReLU may have one slope for all.
                    self._attach(key, 0, labels)
            return labels if len(source) == 4 or "pool" not in node.op else None
        if (node.op in ("conv2d", "binary_conv2d") and attrs.get("groups", 1) == 1) or (
            node.op == "linear" and len(source) == 2
        ):
            made = self._fresh(output[1])
            self._attach(node.tensors["weight"], 1, labels)
            for key in node.tensors.values():
                self._attach(key, 0, made)
            self.mixers.append(node)
            return made
        if node.op == "concat":
            parts = [self.values[name] for name in node.inputs]
            return np.concatenate(parts) if attrs["axis"] == 1 else self._tie(*parts)
        if node.op == "pad":
            before, after = attrs["before"][1], attrs["after"][1]
            if before + after == 0 or attrs["mode"] == "constant":
                return np.concatenate([self._fresh(before), labels, self._fresh(after)])
        elif node.op == "reshape" and output[0] == source[0] and output[1] % source[1] == 0:
            return labels.repeat(output[1] // source[1])
        elif (
            (node.op in having(Trait.REDUCES) and min(attrs["axes"]) > 1)
            or (node.op in ("slice", "softmax", "log_softmax") and attrs["axis"] > 1)
            or (node.op == "expand" and len(source) == len(output) and source[1] == output[1])
        ):
            return labels
        return None

    def _broadcast(self, node: Node) -> np.ndarray:
        output = self.graph.shapes[node.output]
        labels = self._fresh(output[1])
        for name in node.inputs:
            shape = self.graph.shapes[name]
            axis = len(shape) - len(output) + 1  # Shapes line up from the right.
            if axis < 0 or shape[axis] != output[1]:
                self._fix(name)
            elif name in self.constants:
                self._attach(self.constants[name], axis, labels)
            elif axis == 1:
                self._tie(labels, self.values[name])
            else:
                self._fix(name)
                self._tie(labels, np.zeros_like(labels))
        return labels
