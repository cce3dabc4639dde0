"""Take calibration inputs through a graph, in the one pass that all statistics come from.

The pass and the fitting run on the batches' device, in float32. What they find comes back to the CPU, where
the small matrices are solved in float64, which not every GPU has.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf, prod

import numpy as np
import torch
from torch import Tensor

from edgepack.data.joined import inputs_of
from edgepack.data.samples import Samples, batch_size_for
from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.factors import run_split_node, split
from edgepack.graph.integer.rules import is_class_map
from edgepack.graph.ops import Walk, run_graph
from edgepack.models.rebuild import crosses_batch
from edgepack.util.memory import budget
from edgepack.util.progress import track

Calls = Sequence[Sequence[Tensor]]
"""Each call of a model has a tensor for every input."""
Watcher = Callable[[str, Tensor], Callable[[Tensor], None] | None]
"""A watcher is shown each value with its name, and may return a function to be shown its gradient."""
Projection = Callable[[list[Tensor], torch.Generator], Tensor]
"""A projection turns a batch's outputs into a random number, as `Task.projection` does."""


@dataclass(frozen=True)
class Calibration:
    """These are batches of one size on one device, each a tensor for every input."""

    source: Samples | Calls
    size: int
    """A batch has this many examples."""
    times: int = 1
    """A batch is this many of the graph's own."""
    device: str | torch.device = "cpu"
    seed: int = 0

    @classmethod
    def of(
        cls, graph: Graph, source: Samples | Calls, device: str | torch.device = "cpu", seed: int = 0
    ) -> "Calibration":
        own, batched, times = (*graph.shapes[graph.inputs[0]], 1)[0], graph.dependents(graph.inputs), 1
        if isinstance(source, Samples) and not any(
            node.output in batched and crosses_batch(graph, node, batched) for node in graph.nodes
        ):
            # A backward pass may hold every value of a batch.
            room = budget() // 2 // sum(map(graph.nbytes, batched))
            times = max(min(min(batch_size_for(source), len(source), 16) // own, room), 1)
        return cls(source, own * times, times, device, seed)

    def prepared(self, graph: Graph) -> Graph:
        """Split the graph into factors, and give it the shapes and the device of these batches."""
        graph = split(graph)
        if self.times > 1:
            for name in graph.dependents(graph.inputs):
                graph.shapes[name] = (graph.shapes[name][0] * self.times, *graph.shapes[name][1:])
        return replace(graph, tensors={key: each.to(self.device) for key, each in graph.tensors.items()})

    def first(self, batches: int) -> "Calibration":
        source = self.source
        few = source.first(batches * self.size) if isinstance(source, Samples) else source[:batches]
        return replace(self, source=few)

    def __len__(self) -> int:
        return -(-len(self.source) // (self.size if isinstance(self.source, Samples) else 1))

    def __iter__(self) -> Iterator[list[Tensor]]:
        if not isinstance(self.source, Samples):
            yield from ([x.to(self.device) for x in call] for call in self.source)
            return
        # The first examples fill up the last batch.
        for batch, _ in self.source.reader.read(list(np.resize(self.source.indices, (len(self), self.size)))):
            parts = (x.to(self.device) for x in inputs_of(batch))
            yield [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in parts]

    def walks(self, *graphs: Graph) -> Iterator[list[Walk]]:
        """Start each batch on its way through each of these prepared graphs."""
        return ([Walk(graph, batch, run_split_node) for graph in graphs] for batch in self)

    def observe(
        self, graph: Graph, title: str, watch: Watcher, project: Projection | None = None, limit: float = inf
    ) -> None:
        """Run a prepared graph on every batch, and differentiate the projection of the first `limit`.

        The second moment of that gradient measures the error that matters to the task. A loss would not do:
        on its training pictures, a good classifier's is nearly flat.
        """
        generator = torch.Generator().manual_seed(self.seed)

        def shown(name: str, x: Tensor) -> Tensor:
            if (take := watch(name, x.detach())) and x.requires_grad:
                x.register_hook(take)
            return x

        def compute(graph: Graph, node: Node, *operands: Tensor) -> Tensor:
            y = run_split_node(graph, node, *operands)
            if is_class_map(graph, node) and operands[0].requires_grad:
                y = y + _margin_gradient(operands[0])
            return shown(node.output, y.view_as(y) if any(y is x for x in operands) else y)

        for index, batch in enumerate(track(self, title, len(self))):
            differentiates = project is not None and index < limit
            with torch.set_grad_enabled(differentiates):
                leaves = [x.clone().requires_grad_(differentiates) for x in batch]
                outputs = run_graph(graph, *map(shown, graph.inputs, leaves), compute=compute)
                if project and differentiates:
                    project(outputs, generator).backward()
                del outputs  # Its hooks may hold every activation.


def _margin_gradient(scores: Tensor) -> Tensor:
    """Return zeros for a map of classes, with the gradient of the winner's lead over the scores' size."""
    best = scores.topk(min(2, scores.shape[1]), 1).values
    lead = (best[:, :1] - best[:, -1:]) / (2**0.5 * scores.detach().std().clamp(min=1e-20))
    return lead - lead.detach()


def places_for(unknowns: int, width: int) -> int:
    """Count the places to sample for so many unknowns, where each place gives `width` numbers.

    A dozen an unknown are needed. A narrow layer gets more, up to 64 MB of them.
    """
    return max(12 * unknowns, min((1 << 24) // width, 1 << 16))


def random_places(view: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Choose up to `count` places of a view `[images, rows, columns, ...]`, for `at_places`."""
    return torch.randperm(prod(view.shape[:3]), generator=generator)[:count].sort().values.to(view.device)


def live_values(graph: Graph) -> list[int]:
    """Count the numbers that a batch holds while each node runs."""
    sizes, held = [], sum(prod(graph.shapes[name]) for name in graph.inputs)
    for node in graph.nodes:
        sizes.append(held := held + prod(graph.shapes[node.output]))
        held -= sum(prod(graph.shapes[name]) for name in graph.last_read_by(node))
    return sizes
