"""Run a model on examples, and score it by its task, alone or against its original."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from edgepack.data.datasets import frozen
from edgepack.data.joined import inputs_of
from edgepack.data.samples import OwnTargets, Samples, batch_size_for
from edgepack.data.upscaling import TileReader
from edgepack.formats.accuracy import Drop
from edgepack.models.model import Model
from edgepack.tasks.finding import find_task, has_boxes
from edgepack.tasks.metric import Metric, OwnMetric
from edgepack.tasks.scores import Score, Scores
from edgepack.tasks.task import Loss, Task, tensors_of
from edgepack.tasks.values import Picture
from edgepack.training import devices
from edgepack.training.quantised import is_quantised_module
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import track

Device = str | torch.device | None
Batches = Iterable[tuple[Any, Any]]
"""Each batch is a model's outputs for some examples, and their targets or None."""

_HELD_VALUES, _FEWEST_HELD = 1 << 26, 30
_SHOWN_TARGETS = 64
"""This many targets are read to see whether they are only ever 0 or 1."""


def predictions(
    module: nn.Module, samples: Samples, device: Device = None, title: str | None = None
) -> Iterator[tuple[Any, Any]]:
    """Yield batches of float32 outputs and their targets, from a copy of the module in eval mode."""
    where = devices.pick_device(device)
    if is_quantised_module(module):  # Its exact integer arithmetic is defined on the CPU.
        where = torch.device("cpu")
    module = copy.deepcopy(module).to(where).eval()
    devices.prefer_channels_last(module, samples.example()[0].to(where))
    size = batch_size_for(samples) * (1 if where.type == "cpu" else 8)
    batches = samples.batches(size)
    for inputs, targets in track(batches, title, samples.batch_count(size)) if title else batches:
        with torch.no_grad():
            outputs = module(*inputs_of(inputs.to(where)))
        yield outputs, None if targets is None else targets.to(where)


@torch.no_grad()
def task_of(
    model: Model, samples: Samples | None, metric: Metric | None = None, loss: Loss | None = None
) -> Task:
    """Return the task that the model or the examples' targets show. The model is in eval mode on the CPU.

    The targets of a user's own `metric` or `loss` may mean anything, unless they are classes or boxes.
    """
    inputs, targets = [torch.zeros(shape) for shape in model.input_shapes], None
    if samples:
        samples = samples.shuffled(0)
        batch, targets = samples.first(min(batch_size_for(samples), 16)).seeded()
        inputs = list(inputs_of(batch))
    outputs = model.module(*(each.clone() for each in inputs))
    output = torch.atleast_1d(tensors_of(outputs)[0])
    if metric or loss:
        if metric and samples and targets is None:
            raise EdgepackError("--metric needs targets to score against; give a Dataset of (input, target)")
        task = Task()
        with suppress(EdgepackError):
            shown = targets if has_boxes(targets) or _are_classes(targets, output) else None
            task = find_task(model, inputs[0], output, shown)
        join = OwnTargets if isinstance(targets, OwnTargets) else torch.stack
        return OwnMetric(metric, task, outputs, join) if metric else task
    if samples and isinstance(reader := samples.reader, TileReader):
        assert reader.steps.mean and reader.steps.std
        return Picture(normalisation=(reader.steps.mean, reader.steps.std))
    if samples and isinstance(targets, Tensor) and targets.numel() == output.numel() < _SHOWN_TARGETS:
        targets = samples.first(_SHOWN_TARGETS).seeded()[1]
    return find_task(model, inputs[0], output, targets)


def _are_classes(targets: Any, output: Tensor) -> bool:
    is_index = isinstance(targets, Tensor) and not targets.is_floating_point() and output.ndim > 1
    return is_index and targets.shape == output[:, 0].shape and output.shape[1] > 1


def score_of(task: Task, batches: Batches, samples: Samples) -> Score:
    """Score batches of outputs against the samples' targets. An upscaler also gets bicubic's PSNR."""
    if not samples.labelled:
        raise EdgepackError(
            "the data has no labels to score against; give a folder for each class, YOLO's or COCO's labels, "
            "a folder of masks, or an .npz with y"
        )
    found = task.score(task.answered(batches), len(samples))
    if isinstance(samples.reader, TileReader) and isinstance(task, Picture):
        bicubic = task.score(task.answered(samples.reader.bicubic(samples.indices)), len(samples))
        return replace(found, figures=found.figures | {"bicubic_psnr": bicubic.value})
    return found


def score(
    model: Model,
    samples: Samples,
    *,
    metric: Metric | None = None,
    device: Device = None,
    title: str | None = None,
) -> Scores:
    task = task_of(model, samples, metric)
    return score_of(task, predictions(model.module, samples, device, title), samples).as_scores()


def room_for(answer: Any) -> int:
    """Return how many answers of this one's size may be kept in memory."""
    size = sum(each.numel() for each in tree_leaves(answer) if isinstance(each, Tensor))
    return max(_HELD_VALUES // max(size, 1), _FEWEST_HELD)


class Evaluator:
    """An evaluator compares models with their original, on as many examples as its answers have room for."""

    def __init__(
        self, task: Task, original: nn.Module, samples: Samples, device: Device, title: str | None = None
    ) -> None:
        self.task, self.device, self.labelled = task, device, samples.labelled
        (first,) = task.answered(predictions(original, samples.first(1), device))
        self.samples = frozen(samples.first(room_for(first)))
        answered = task.answered(predictions(original, self.samples, device, title))
        self.originals, self.targets = zip(*answered, strict=True)
        self.baseline = Comparison(self, self.originals)

    def compare(self, batches: Batches) -> "Comparison":
        """Compare batches of a model's outputs for `samples` with the original's answers."""
        return Comparison(self, [answer for answer, _ in self.task.answered(batches)])

    def against(self, references: Sequence[Any], baseline: Sequence[Any] = ()) -> "Evaluator":
        """Return an evaluator that takes these answers for the truth, and may have another baseline."""
        other = copy.copy(self)
        other.originals = tuple(references)
        other.baseline = Comparison(other, baseline or self.baseline.answers)
        return other

    def counted_from(self, module: nn.Module) -> "Evaluator":
        """Return an evaluator that counts losses from this module's answers, with the same truth."""
        return self.against(self.originals, self(module, "Running the model as it came").answers)

    def __call__(self, module: nn.Module, title: str | None = None) -> "Comparison":
        return self.compare(predictions(module, self.samples, self.device, title))


@dataclass(frozen=True)
class Comparison:
    evaluator: Evaluator
    answers: Sequence[Any]

    @cached_property
    def estimate(self) -> Score:
        return self.evaluator.task.estimate(self.answers, self.evaluator.originals)

    @cached_property
    def score(self) -> Score:
        """Return the score on the labels, or without any the estimate, which means nothing by itself."""
        if not self.evaluator.labelled:
            return self.estimate
        answered = zip(self.answers, self.evaluator.targets, strict=True)
        return self.evaluator.task.score(answered, len(self.answers))

    @property
    def distance(self) -> float:
        """Return how far the answers moved. It needs no labels, and is less noisy than the score."""
        own = self.evaluator.task.distance(self.answers, self.evaluator.originals)
        return max(self.evaluator.baseline.estimate.value - self.estimate.value, 0) if own is None else own

    @property
    def small_loss(self) -> float:
        """Return the points that the model loses if its errors are only noise, without an interval."""
        own = self.evaluator.task.small_loss(self.answers, self.evaluator.originals)
        return self.drop().value if own is None else self.score.points * own

    @cached_property
    def steady_loss(self) -> float:
        """Return the points that the model loses against the baseline, as steadily as no labels can tell."""
        task, truth, baseline = self.evaluator.task, self.evaluator.originals, self.evaluator.baseline
        own, theirs = (task.small_loss(each.answers, truth) for each in (self, baseline))
        lost = (
            baseline.estimate.value - self.estimate.value if own is None or theirs is None else own - theirs
        )
        return baseline.estimate.points * lost

    def drop(self, as_if: int | None = None) -> Drop:
        """Return the points that the model loses, with the interval that `as_if` examples would give."""
        return self.score.drop_from(self.evaluator.baseline.score, as_if)
