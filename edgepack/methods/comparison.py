"""How a compressed model compares with its original, example by example."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import log, log10, sqrt
from operator import itemgetter
from typing import Any, Literal

import numpy as np
import torch
from scipy.stats import t as student
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from edgepack.training.balance import is_class_scores
from edgepack.training.evaluation import Metric, predictions
from edgepack.training.losses import IGNORED, tensors_of
from edgepack.training.samples import Samples, is_class_index
from edgepack.training.upscaling import TileReader
from edgepack.util.errors import EdgepackError

Inputs = Literal["held-out", "unlabelled held-out", "synthesised", "random"]
Device = str | torch.device | None

_LEAST_GROUPS = 30
_SCALES = {"top1": 1.0, "psnr": 10.0, "agreement": 0.5, "closeness": 0.1}


@dataclass(frozen=True)
class Agreement:
    """With the original, on inputs that the result was not fitted to."""

    inputs: Inputs
    examples: int
    relative_error: float
    """The norm of the outputs' difference over that of the original's; of several outputs, the largest."""
    top1: float | None
    """For a classifier: the share of the inputs on which both name the same class."""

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
    original: nn.Module,
    result: nn.Module,
    examples: Samples | list[list[Tensor]],
    kind: Inputs,
    device: Device,
) -> Agreement:
    """`examples` may be a list of calls, each with a tensor for every input."""
    both, title = _Both(original, result), "Comparing with the original"
    if isinstance(examples, Samples):
        pairs = (outputs for outputs, _ in predictions(both, examples, device, title))
        count = len(examples)
    else:
        pairs = (both.eval()(*call) for call in examples)
        count = sum(len(call[0]) for call in examples)
    squares, same = torch.zeros(()), []
    for theirs, ours in pairs:
        norms = [[(b.double() - a).norm(), a.double().norm()] for a, b in zip(theirs, ours, strict=True)]
        squares = squares + torch.tensor(norms).square()
        if is_class_scores(theirs[0]):
            same.append(theirs[0].flatten(1).argmax(1) == ours[0].flatten(1).argmax(1))
    error = float((squares[:, 0] / squares[:, 1].clamp(min=1e-60)).max().sqrt())
    return Agreement(kind, count, error, float(torch.cat(same).cpu().double().mean()) if same else None)


@dataclass(frozen=True)
class Interval:
    """A score, or a difference of two, with its 95% confidence interval."""

    name: str
    examples: int
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        factor, form, unit = {"top1": (100, "+.2f", " points"), "psnr": (1, "+.3f", " dB")}.get(
            self.name, (1, "+.4g", "")
        )
        value, low, high = (format(factor * each, form) for each in (self.value, self.low, self.high))
        return f"{value}{unit} (95% interval {low} to {high}, on {self.examples:,} examples)"


@dataclass(frozen=True)
class Marks:
    """What each example adds to a score, which is their mean. A user's metric marks small groups instead."""

    name: str
    examples: int
    values: np.ndarray

    @property
    def scale(self) -> float:
        """What one example that goes wrong may cost."""
        return _SCALES.get(self.name) or abs(float(self.values.mean())) or 1.0

    def interval(self, baseline: "Marks | None" = None, confidence: float = 0.95) -> Interval:
        """Of the score, or of its paired difference from the baseline's.

        One imagined gain and one loss widen it, as in Bonett and Price's interval for paired proportions:
        two models that happen to agree on every example are not thereby known to agree on all others.
        """
        values = self.values - baseline.values if baseline else self.values
        count, mean = len(values), float(values.mean())
        variance = values.var(ddof=1) / count + 2 * ((baseline or self).scale / self.examples) ** 2
        half = float(student.ppf((1 + confidence) / 2, count - 1)) * sqrt(variance)
        return Interval(self.name, self.examples, mean, mean - half, mean + half)


def marks(module: nn.Module, samples: Samples, metric: Metric | None, device: Device) -> Marks:
    return marks_of(predictions(module, samples, device), samples, metric)


def marks_of(batches: Iterable[tuple[Any, Any]], samples: Samples, metric: Metric | None) -> Marks:
    """Every score is a ratio of two sums. Linearising it gives terms whose spread is the score's own."""
    name, sums = "metric", []
    for outputs, targets in batches:
        assert targets is not None
        output = tensors_of(outputs)[0]
        if metric:
            size = max(len(samples) // _LEAST_GROUPS, 1)
            for rows in (slice(start, start + size) for start in range(0, len(targets), size)):
                group, own = tree_map_only(Tensor, itemgetter(rows), outputs), targets[rows]
                sums.append([float(metric(group, own)) * len(own), len(own)])
        elif targets.is_floating_point():
            if isinstance(samples.reader, TileReader):
                output, targets = samples.reader.as_pixels(output), samples.reader.as_pixels(targets)
            errors = (output.reshape(len(targets), -1) - targets.reshape(len(targets), -1)).square().mean(1)
            name = "psnr"
            sums += [[error, 1] for error in errors.tolist()]
        else:
            answers = (output.flatten(1) if is_class_index(targets) else output).argmax(1)
            counts = torch.stack([answers == targets, targets != IGNORED], 1).reshape(len(targets), 2, -1)
            name = "top1"
            sums += counts.sum(2).tolist()
    totals, weights = np.array(sums, float).T
    mean = totals.sum() / weights.sum()
    if not np.isfinite(mean):
        raise EdgepackError(f"the model's {name} is {mean} on these examples; check the data and the metric")
    deviations = (totals - mean * weights) / weights.mean()
    if name == "psnr":
        mean = max(mean, 1e-20)
        mean, deviations = -10 * log10(mean), -10 / log(10) * deviations / mean
    return Marks(name, len(samples), mean + deviations)
