"""Score a task with the user's own function."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from edgepack.tasks.scores import Score, terms_of_sums
from edgepack.tasks.task import Pair, Task

Metric = Callable[[Any, Any], Tensor | float]
"""A metric turns a batch's outputs and targets into their mean score. Higher is better."""

_GROUPS = 30


@dataclass(frozen=True)
class OwnMetric(Task):
    """The metric scores the examples in 30 groups, whatever computed the outputs. `task` does the rest."""

    measure = "metric"

    metric: Metric
    task: Task
    structure: Any
    """These are outputs as the model returns them, and a program's flat list is arranged like them."""
    join: Callable[[list[Any]], Any]

    def __post_init__(self) -> None:
        vars(self).update(
            {name: getattr(self.task, name) for name in ("layer_error", "peak_weight", "has_loss")}
        )

    def _arranged(self, answers: Sequence[Any]) -> Any:
        outputs = map(torch.stack, zip(*answers, strict=True))
        return tree_map_only(Tensor, lambda _: next(outputs), self.structure)

    def score(self, answered: Iterable[tuple[Any, Any]], count: int) -> Score:
        remaining, rows = iter(answered), []
        while group := list(islice(remaining, max(count // _GROUPS, 1))):
            answers, targets = zip(*group, strict=True)
            value = float(self.metric(self._arranged(answers), self.join(list(targets))))
            rows.append([value * len(group), len(group)])
        terms = terms_of_sums(np.array(rows), lambda total: total[0] / total[1])
        mean = float(terms.mean())
        return Score("metric", count, terms, (abs(mean) or 1.0) / count, {"metric": mean})

    def _own(self, answers: Sequence[Any]) -> list[Any]:
        return [self.task.answers([each[None] for each in answer])[0] for answer in answers]

    def estimate(self, answers: Sequence[Any], originals: Sequence[Any]) -> Score:
        return self.task.estimate(self._own(answers), self._own(originals))

    def distance(self, answers: Sequence[Any], originals: Sequence[Any]) -> float | None:
        return self.task.distance(self._own(answers), self._own(originals))

    def parts(self, outputs: Sequence[Tensor], like: Sequence[Tensor]) -> list[Pair]:
        return self.task.parts(outputs, like)

    def deciding(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        return self.task.deciding(outputs)

    def projection(self, outputs: Sequence[Tensor], generator: torch.Generator) -> Tensor:
        return self.task.projection(outputs, generator)

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        return self.task.loss(outputs, targets)

    def distillation(self, student: Any, teacher: Any, temperature: float, targets: Any) -> Tensor:
        return self.task.distillation(student, teacher, temperature, targets)
