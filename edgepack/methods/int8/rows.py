"""Follow the channels of a transformer, which lie along the last axis, from their makers to their readers.

A linear layer or a product by a vector, as after a layer norm, can give each channel a gain. The gain passes
through moves, through a shift by a vector, and from attention's values to its result.
"""

from collections import Counter
from collections.abc import Collection
from math import prod

import numpy as np
import torch
from torch import Tensor

from edgepack.graph.attention import attention_ending_in
from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.factors import FACTOR
from edgepack.graph.ops import run_node
from edgepack.graph.vocabulary import Trait, having
from edgepack.methods.search.channels import FIXED

MAKES, READS = 0, 1


def _is_on_rows(node: Node) -> bool:
    return node.op == FACTOR and not node.attrs["form"].on_images


def row_values(graph: Graph) -> set[str]:
    """Return the values of over two axes that linear layers read or write, or that activate those."""
    found: set[str] = set()
    for node in graph.nodes:
        if _is_on_rows(node) or (node.op in having(Trait.POINTWISE) and node.inputs[0] in found):
            found.update((*node.inputs, node.output))
    return {name for name in found if len(graph.shapes[name]) > 2}


def _alike(labels: Tensor, axes: int) -> Tensor | None:
    """Return the first entry of the last so many axes, if the labels do not vary along those but the last."""
    first = labels[(slice(None),) * (labels.ndim - axes) + (slice(1),) * (axes - 1)]
    return first if (labels == first).all() else None


class RowTracer:
    """This labels the channels as a `Tracer` does. Those of the `kept` values get no gains."""

    def __init__(self, graph: Graph, kept: Collection[str]) -> None:
        self.graph, self._count, self._fixed = graph, FIXED + 1, list[int]()
        self.values: dict[str, np.ndarray] = {}
        self.axes: dict[tuple[str, int], np.ndarray] = {}
        self._uses = Counter(key for node in graph.nodes for key in node.tensors.values())
        self._elements: dict[str, Tensor] = {}
        for node in graph.nodes:
            if (labels := self._follow(node)) is not None:
                self._elements[node.output] = labels.expand(graph.shapes[node.output])
                if (row := _alike(labels, labels.ndim)) is not None:
                    self.values[node.output] = row.flatten().numpy()
            if node.output in kept or node.output in graph.outputs:
                self._fix(node.output)
            for name in graph.last_read_by(node):
                self._elements.pop(name, None)

    def numbers(self) -> np.ndarray:
        numbers = np.arange(self._count)
        numbers[self._fixed] = FIXED
        return numbers

    def _fix(self, *names: str) -> None:
        for name in self._elements.keys() & names:
            self._fixed += self._elements[name].unique().tolist()

    def _made(self, node: Node, keys: Collection[str]) -> Tensor | None:
        *leading, count = self.graph.shapes[node.output]
        if len(leading) < 2:
            return None
        self._count += count
        self.axes |= {(key, MAKES): np.arange(self._count - count, self._count) for key in keys}
        return torch.arange(self._count - count, self._count, dtype=torch.int32)

    def _vector(self, node: Node) -> tuple[str, str] | None:
        """If the node joins a value with a vector of its own, return the value and the tensor's key."""
        graph, shape = self.graph, self.graph.shapes[node.output]
        for name, other in (node.inputs, node.inputs[::-1]) if node.op in ("mul", "add") and shape else ():
            constant, own = graph.made_by(other, "constant"), graph.shapes[other]
            fits = graph.shapes[name] == shape and own[-1:] == shape[-1:] == (prod(own),)
            key = constant.tensors["value"] if constant and graph.sole_consumer(other) else ""
            if fits and self._uses[key] == 1:
                return name, key
        return None

    def _follow(self, node: Node) -> Tensor | None:
        """Return labels that broadcast to the node's output, or None. Fix the channels that it mixes."""
        known, vector = [self._elements.get(name) for name in node.inputs], self._vector(node)
        if _is_on_rows(node) and all(self._uses[key] == 1 for key in node.tensors.values()):
            if node.inputs[0] in self.values:
                self.axes[node.tensors["weight"], READS] = self.values[node.inputs[0]]
            else:
                self._fix(*node.inputs)
            return self._made(node, node.tensors.values())
        if vector and node.op == "add" and vector[0] in self.values:
            self.axes[vector[1], MAKES] = self.values[vector[0]]
            return torch.from_numpy(self.values[vector[0]])
        if node.op in (*having(Trait.VIEW), "concat") and all(each is not None for each in known):
            return run_node(self.graph, node, *(each for each in known if each is not None))
        if node.op == "clamp" and not (node.attrs["min"] or node.attrs["max"]):
            return known[0]
        attention = attention_ending_in(self.graph, node)
        attended = known[1] if attention and not attention.is_transposed else None
        if attended is not None and (columns := _alike(attended, 2)) is not None:
            return columns
        self._fix(*node.inputs)
        return self._made(node, [vector[1]]) if vector and node.op == "mul" else None
