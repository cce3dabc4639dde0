"""Define what a compression method is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from edgepack.data.samples import Samples
from edgepack.methods.core.plan import LayerPlan, Plan
from edgepack.methods.fitting.examples import Examples
from edgepack.methods.layers import Budget, Layer, excluded_names, list_layers
from edgepack.models.model import Model
from edgepack.tasks.metric import Metric
from edgepack.tasks.scores import Interval
from edgepack.tasks.task import Loss, Task
from edgepack.training.data import Data
from edgepack.training.devices import pick_device
from edgepack.training.evaluation import Evaluator, task_of
from edgepack.training.recipe import Recipe


@dataclass
class Context:
    model: Model
    """This is the original, in eval mode on the CPU. A method changes only copies of it."""
    layers: list[Layer]
    budgets: list[Budget]
    plan: Plan | None
    """A plan is replayed in place of a search."""
    data: Data | None
    recipe: Recipe
    loss: Loss | None = None
    metric: Metric | None = None
    device: str | torch.device = field(default_factory=pick_device)
    checkpoint: Path | None = None
    method: str = ""
    task: Task = field(default=None, kw_only=True)  # type: ignore[assignment]
    """By default the task is the one that the model and the data show."""
    arrived: Model | None = field(default=None, kw_only=True)
    """`model` is the float network of this quantised one, which the user has, and which losses count from."""
    trainings: int = field(default=0, init=False)
    """The method has started this many training runs."""

    def __post_init__(self) -> None:
        self.task = self.task or task_of(self.model, self.examples.given, self.metric, self.loss)

    @cached_property
    def examples(self) -> Examples:
        return Examples(self.model, self.data.train if self.data else None, self.recipe.seed, self.device)

    def on(self, model: Model, recipe: Recipe) -> "Context":
        """Make the context of a further step, on a model that came from this one's."""
        layers, arrived = list_layers(model, excluded_names(self.layers)), self.arrived
        return replace(
            self, model=model, layers=layers, recipe=recipe, arrived=arrived if model is self.model else None
        )

    def scorable(self, samples: Samples) -> Samples:
        """Take the samples' targets away if only the user's own loss can read them."""
        return samples.unlabelled() if self.loss and not self.metric else samples

    def evaluator(self, samples: Samples, task: Task | None = None) -> Evaluator:
        """Run the original on these samples, so that other models can be compared with it there."""
        return Evaluator(task or self.task, self.model.module, samples, self.device, "Running the original")

    def describe(self, rows: Sequence[LayerPlan], **totals: Any) -> Plan:
        """Make the method's plan. `totals` are its `notes` and `figures`."""
        return Plan(method=self.method, model=self.model.name, layers=tuple(rows), **totals)


@dataclass(frozen=True)
class Outcome:
    module: nn.Module
    plan: Plan
    report_on: Samples | None = None
    """These held-out examples are left, if the method used some to steer by."""
    label: str | None = None
    """The result's name ends in this, where the method and the share of MACs would say too little."""
    difference: Interval | None = None
    """This is the result's score less the original's, on `report_on`."""
