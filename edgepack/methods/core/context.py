"""What a compression method is given, and what it gives back."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from edgepack.data.samples import Samples
from edgepack.methods.core.options import CalibratedOptions
from edgepack.methods.core.plan import LayerPlan, Plan
from edgepack.methods.fitting import synthesis
from edgepack.methods.fitting.batches import Calls, live_values
from edgepack.methods.fitting.exposure import fully_exposed
from edgepack.methods.layers import Budget, Layer
from edgepack.models.model import Model
from edgepack.models.preprocessing import is_untrained
from edgepack.tasks.metric import Metric
from edgepack.tasks.scores import Interval, Score
from edgepack.tasks.task import Loss, Task
from edgepack.training.checkpoint import numbered
from edgepack.training.data import Data
from edgepack.training.evaluation import predictions, score_of, task_of
from edgepack.training.loop import Extension, fit
from edgepack.training.recipe import Recipe
from edgepack.util.dtype import FLOAT32
from edgepack.util.errors import EdgepackError
from edgepack.util.memory import budget, release_freed
from edgepack.util.progress import note

# Calibration holds one activation of all its images at once; this keeps that to 256 MB.
_CALIBRATION_VALUES = 1 << 26
_CALIBRATION_COPIES = 3.5
"""Of the values that a pass holds: the original's, the new network's, and what fitting a layer takes."""
_RANDOM_VALUES = 1 << 21


@dataclass
class Context:
    model: Model
    """The original, in eval mode on the CPU. A method changes only the copies that `replaced` makes."""
    layers: list[Layer]
    budgets: list[Budget]
    plan: Plan | None
    """To replay, in place of a search."""
    data: Data | None
    recipe: Recipe
    loss: Loss | None = None
    metric: Metric | None = None
    device: str | torch.device | None = None
    checkpoint: Path | None = None
    method: str = ""
    task: Task = field(default=None, kw_only=True)  # type: ignore[assignment]
    """By default the one that the model and the data show."""
    trainings: int = field(default=0, init=False)
    """How many training runs it has started."""

    def __post_init__(self) -> None:
        samples = self.data.train if self.data else None
        self.task = self.task or task_of(self.model, samples, self.metric, self.loss)

    def replaced(self, replacements: Mapping[str, nn.Module]) -> nn.Module:
        """A copy of the original with these layers exchanged. The old ones are not copied."""
        memo: dict[int, Any] = {
            id(self.model.module.get_submodule(name)): new for name, new in replacements.items()
        }
        return copy.deepcopy(self.model.module, memo).eval()

    def describe(self, rows: Sequence[LayerPlan], **totals: Any) -> Plan:
        """`totals` are its `notes` and `figures`."""
        return Plan(method=self.method, model=self.model.name, layers=tuple(rows), **totals)

    @cached_property
    def search_samples(self) -> Samples:
        """The training examples in a fixed random order, or synthesised ones. Nothing is reported on them."""
        if self.data:
            return self.data.train.shuffled(self.recipe.seed)
        return self.synthetic.calibration

    @cached_property
    def calibration_samples(self) -> Samples:
        """The search's samples. If all are dark, some are brightened, and they lose their labels."""
        samples = self.search_samples
        return fully_exposed(samples, self.model.preprocessing) if self.data else samples

    @cached_property
    def synthetic(self) -> synthesis.Synthetic:
        return synthesis.synthetic(self.model, self.recipe.seed)

    def noise(self, draw: int) -> list[list[Tensor]]:
        """Calls with a Gaussian tensor for every input."""
        shapes, generator = self.model.input_shapes, torch.Generator().manual_seed(self.recipe.seed ^ draw)
        calls = min(max(_RANDOM_VALUES // sum(map(prod, shapes)), 1), 32)
        return [[torch.randn(shape, generator=generator) for shape in shapes] for _ in range(calls)]

    def synthesises(self, plain: bool) -> bool:
        """Whether inputs made from the batch norms stand in for data."""
        return not (plain or self.data or is_untrained(self.model) or synthesis.obstacle(self.model))

    def calibration_count(self, samples: int, plain: bool) -> int:
        """How many examples make a method data-aware. With 0 it works from the weights alone."""
        if (self.data and not plain) or self.synthesises(plain):
            return samples
        if plain or is_untrained(self.model):
            return 0
        raise EdgepackError(
            f"{self.model.name} {synthesis.obstacle(self.model)}, so no calibration inputs can be "
            f"synthesised for it, and a trained model loses much of its accuracy without any; "
            "give --data (it needs no labels), or --plain to compress from the weights alone"
        )

    def calibration_inputs(self, options: CalibratedOptions) -> Samples | Calls:
        """For a method that needs the ranges of values, and so takes noise if it has nothing else."""
        if self.data or self.calibration_count(options.samples, options.plain):
            return self.calibration_samples.first(options.samples)
        if not is_untrained(self.model):
            note("warning: with --plain and no --data, the ranges are those of Gaussian noise; give --data.")
        return self.noise(0)

    def calibration_images(self, count: int) -> Tensor:
        """One batch of up to `count`, fewer where the model's activations are large."""
        largest = max(prod(shape[1:]) for layer in self.layers for call in layer.calls for shape in call)
        graph = self.model.graph
        pairs = zip(live_values(graph), graph.nodes, strict=True)
        live = max(held + prod(graph.shapes[node.output]) for held, node in pairs)
        each = FLOAT32.nbytes(live) / (*graph.shapes[graph.inputs[0]], 1)[0]
        room = min(_CALIBRATION_VALUES // largest, int(budget() / _CALIBRATION_COPIES / each))
        samples = self.calibration_samples.first(min(count, max(2, room)))
        release_freed()
        return next(samples.batches(len(samples)))[0]

    def scorable(self, samples: Samples) -> Samples:
        """The samples, without their targets if only the user's own loss can read those."""
        return samples.unlabelled() if self.loss and not self.metric else samples

    def score(self, module: nn.Module, samples: Samples, title: str | None = None) -> Score:
        return score_of(self.task, predictions(module, samples, self.device, title), samples)

    def next_checkpoint(self) -> Path | None:
        """Count a training run, and name its file."""
        self.trainings += 1
        return self.checkpoint and numbered(self.checkpoint, self.trainings)

    def finetune(
        self, module: nn.Module, extension: Extension | None = None, settings: dict[str, Any] | None = None
    ) -> None:
        """Train in place for the recipe's epochs, if any, with the original as the teacher.

        `settings` holds the method's settings that a checkpoint must share to be resumed.
        """
        if self.data and self.recipe.epochs:
            fit(
                module,
                self.data.train,
                self.recipe,
                self.task,
                teacher=self.model.module,
                loss=self.loss,
                extension=extension,
                device=self.device,
                checkpoint=self.next_checkpoint(),
                context=settings,
            )


@dataclass(frozen=True)
class Outcome:
    module: nn.Module
    plan: Plan
    report_on: Samples | None = None
    """What is left of the held-out examples, if the method used some to steer by."""
    label: str | None = None
    """What the result's name ends in, where the method and the share of MACs would say too little."""
    difference: Interval | None = None
    """The result's score less the original's, on `report_on`."""
