"""Compare a compressed model's outputs and answers with its original's, with no need for labels."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from edgepack.data.samples import Samples
from edgepack.tasks.boxes import NothingFound
from edgepack.tasks.classes import Classification
from edgepack.tasks.metric import OwnMetric
from edgepack.tasks.scores import Score
from edgepack.tasks.task import Task, tensors_of
from edgepack.training.evaluation import Device, predictions, room_for

Inputs = Literal["held-out", "unlabelled held-out", "synthesised", "random"]


@dataclass(frozen=True)
class Agreement:
    """This is how far a result agrees with its original, on inputs that it was not fitted to."""

    inputs: Inputs
    examples: int
    relative_error: float
    """It is the norm of the outputs' difference over the original's, for the kind of output that is worst."""
    top1: float | None
    """For a classifier, both name the same class on this share of the inputs."""

    def __str__(self) -> str:
        aside = " (real inputs are less borderline)" if self.inputs == "synthesised" else ""
        same = "" if self.top1 is None else f"the same top-1 on {self.top1:.1%}{aside}, "
        return (
            f"Agreement with the original on {self.examples:,} {self.inputs} inputs: "
            f"{same}relative output error {self.relative_error:.3g}"
        )


class _Both(nn.Module):
    """One reading of the examples serves both, so a Dataset's random transforms do not count as error."""

    def __init__(self, original: nn.Module, result: nn.Module) -> None:
        super().__init__()
        self.original, self.result = original, result

    def forward(self, *inputs: Tensor) -> list[list[Tensor]]:
        return [tensors_of(module(*(x.clone() for x in inputs))) for module in (self.original, self.result)]


@torch.no_grad()
def agreement(
    task: Task,
    original: nn.Module,
    result: nn.Module,
    examples: Samples | list[list[Tensor]],
    kind: Inputs,
    device: Device,
) -> tuple[Agreement, tuple[Score, Score] | None]:
    """Return the agreement, and for unlabelled examples the original's and the result's estimated scores.

    `examples` may be a list of calls, each with a tensor for every input.
    """
    both, title = _Both(original, result), "Comparing with the original"
    task = task.task if isinstance(task, OwnMetric) else task
    if isinstance(examples, Samples):
        pairs = (outputs for outputs, _ in predictions(both, examples, device, title))
        count = len(examples)
    else:
        pairs = (both.eval()(*call) for call in examples)
        count = sum(len(call[0]) for call in examples)
    keeps = kind == "unlabelled held-out" or isinstance(task, Classification)
    errors, originals, answers = list[Tensor](), list[Any](), list[Any]()
    for theirs, ours in pairs:
        norms = [[(a.double() - b).norm(), b.double().norm()] for a, b in task.parts(ours, theirs)]
        errors.append(torch.tensor(norms).square())
        if keeps and not (answers and len(answers) >= room_for(answers[0])):
            originals += task.answers(theirs)
            answers += task.answers(ours)
    # An unknown task's outputs may fall into other kinds from batch to batch.
    totals = [sum(each for each in errors if len(each) == size) for size in set(map(len, errors))]
    squares = torch.cat([torch.as_tensor(total) for total in totals])
    error = float((squares[:, 0] / squares[:, 1].clamp(min=1e-60)).max().sqrt())
    top1 = scores = None
    if isinstance(task, Classification):
        top1 = float((torch.stack(answers).argmax(1) == torch.stack(originals).argmax(1)).double().mean())
    if kind == "unlabelled held-out" and len(answers) > 1:
        with suppress(NothingFound):
            scores = task.estimate(originals, originals), task.estimate(answers, originals)
    return Agreement(kind, count, error, top1), scores
