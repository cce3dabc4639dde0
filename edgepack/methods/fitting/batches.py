"""Calibration inputs for a method that runs a graph node by node."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import torch
from torch import Tensor

from edgepack.data.joined import inputs_of
from edgepack.data.samples import Samples, batch_size_for
from edgepack.graph.graph import Graph
from edgepack.graph.integer.factors import split
from edgepack.models.rebuild import crosses_batch
from edgepack.util.memory import budget

Calls = Sequence[Sequence[Tensor]]
"""Each with a tensor for every input of a model."""


@dataclass(frozen=True)
class Calibration:
    """Batches of one size, each a tensor for every input."""

    source: Samples | Calls
    size: int
    """The examples in a batch."""
    times: int = 1
    """How many of the graph's own batches that is."""

    @classmethod
    def of(cls, graph: Graph, source: Samples | Calls) -> "Calibration":
        own, batched = (*graph.shapes[graph.inputs[0]], 1)[0], graph.dependents(graph.inputs)
        if not isinstance(source, Samples) or any(
            node.output in batched and crosses_batch(graph, node, batched) for node in graph.nodes
        ):
            return cls(source, own)
        # A backward pass may hold every value of a batch.
        room = budget() // 2 // sum(map(graph.nbytes, batched))
        times = max(min(min(batch_size_for(source), len(source), 16) // own, room), 1)
        return cls(source, own * times, times)

    def prepared(self, graph: Graph) -> Graph:
        """Split into factors, and with the shapes of these batches."""
        graph = split(graph)
        if self.times > 1:
            for name in graph.dependents(graph.inputs):
                graph.shapes[name] = (graph.shapes[name][0] * self.times, *graph.shapes[name][1:])
        return graph

    def first(self, batches: int) -> "Calibration":
        source = self.source
        few = source.first(batches * self.size) if isinstance(source, Samples) else source[:batches]
        return replace(self, source=few)

    def __len__(self) -> int:
        return -(-len(self.source) // (self.size if isinstance(self.source, Samples) else 1))

    def __iter__(self) -> Iterator[Sequence[Tensor]]:
        if not isinstance(self.source, Samples):
            yield from self.source
            return
        # The first examples fill up the last batch.
        for batch, _ in self.source.reader.read(list(np.resize(self.source.indices, (len(self), self.size)))):
            yield [
                x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
                for x in inputs_of(batch)
            ]


def live_values(graph: Graph) -> list[int]:
    """How many numbers a batch holds before each node."""
    sizes, held = [], sum(prod(graph.shapes[name]) for name in graph.inputs)
    for node in graph.nodes:
        sizes.append(held)
        held += prod(graph.shapes[node.output]) - sum(prod(graph.shapes[x]) for x in graph.last_read_by(node))
    return sizes
