"""Choose the inputs that a method is fitted to: the user's examples, synthesised ones, or noise."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import torch
from torch import Tensor

from edgepack.data.samples import Samples
from edgepack.graph.graph import Graph
from edgepack.methods.fitting import synthesis
from edgepack.methods.fitting.batches import Calibration, Calls
from edgepack.methods.fitting.exposure import fully_exposed
from edgepack.models.model import Model
from edgepack.models.preprocessing import is_untrained
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

_RANDOM_VALUES = 1 << 21


@dataclass
class Examples:
    model: Model
    given: Samples | None
    """These are the user's training examples."""
    seed: int
    device: str | torch.device

    @cached_property
    def shuffled(self) -> Samples:
        """These are the user's examples in a fixed random order, or synthesised ones. None is reported on."""
        return self.given.shuffled(self.seed) if self.given else self.synthetic.calibration

    @cached_property
    def exposed(self) -> Samples:
        """These examples calibrate. If all are dark, some are brightened, and they lose their labels."""
        return fully_exposed(self.shuffled, self.model.preprocessing) if self.given else self.shuffled

    @cached_property
    def synthetic(self) -> synthesis.Synthetic:
        return synthesis.synthetic(self.model, self.seed)

    def noise(self, draw: int) -> list[list[Tensor]]:
        """Draw calls with a Gaussian tensor for every input."""
        shapes, generator = self.model.input_shapes, torch.Generator().manual_seed(self.seed ^ draw)
        calls = min(max(_RANDOM_VALUES // sum(map(prod, shapes)), 1), 32)
        return [[torch.randn(shape, generator=generator) for shape in shapes] for _ in range(calls)]

    def synthesises(self, plain: bool) -> bool:
        """Tell whether inputs made from the batch norms stand in for data."""
        return not (plain or self.given or is_untrained(self.model) or synthesis.obstacle(self.model))

    def are_used(self, plain: bool) -> bool:
        """Tell whether a method is fitted to examples. Otherwise it works from the weights alone."""
        if (self.given and not plain) or self.synthesises(plain):
            return True
        if plain or is_untrained(self.model):
            return False
        raise EdgepackError(
            f"{self.model.name} {synthesis.obstacle(self.model)}, so no calibration inputs can be "
            f"synthesised for it, and a trained model loses much of its accuracy without any; "
            "give --data (it needs no labels), or --plain to compress from the weights alone"
        )

    def batches(self, source: Samples | Calls, graph: Graph | None = None) -> Calibration:
        """Batch these inputs for the graph, which is by default the model's."""
        return Calibration.of(graph or self.model.graph, source, self.device, self.seed)

    def first(self, count: int, graph: Graph | None = None) -> Calibration:
        """Batch up to `count` of the examples to calibrate on."""
        return self.batches(self.exposed.first(count), graph)

    def for_ranges(self, count: int, plain: bool, graph: Graph) -> Calibration:
        """Batch inputs for a method that needs the ranges of values, and so takes noise if it must."""
        if self.given or self.are_used(plain):
            return self.first(count, graph)
        if not is_untrained(self.model):
            note("warning: with --plain and no --data, the ranges are those of Gaussian noise; give --data.")
        return self.batches(self.noise(0), graph)
