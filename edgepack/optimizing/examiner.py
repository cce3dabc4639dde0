"""Which examples fit, which steer and which are held out; and what a model loses on them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import sqrt
from typing import Any

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from edgepack.formats.frontier import Drop
from edgepack.methods.comparison import Marks, marks_of
from edgepack.models.model import Model
from edgepack.training.balance import deciding, is_class_scores, parts
from edgepack.training.data import Data
from edgepack.training.datasets import frozen
from edgepack.training.evaluation import Metric, predictions
from edgepack.training.losses import tensors_of
from edgepack.training.samples import Samples
from edgepack.util.errors import EdgepackError

Outputs = Iterable[tuple[list[Tensor], Any]]
"""Batches of a model's outputs, as a flat list, with their targets."""

FEWEST = 60
_MOST_HELD_OUT, _MOST_STEERING, _OWN_STEERING = 10_000, 3_000, 500
_HELD_VALUES = 1 << 26
_CONFIDENCE = 0.9
_SURE = 0.8


@dataclass(frozen=True)
class Split:
    fitting: Samples
    """Shuffled. Calibration takes the first."""
    steering: Samples
    held_out: Samples

    @classmethod
    def of(cls, data: Data, model: Model, seed: int) -> "Split":
        """Half of a small source is held out, and a quarter of the rest steers."""
        train, unseen = data.train.shuffled(seed), data.test and data.test.shuffled(seed)
        steps = model.preprocessing
        is_seen = data.whole and (data.only_training or (steps and data.whole.content() in steps.trained_on))
        if not unseen or (data.whole and not is_seen and not train.reader.overlaps):
            have = len(unseen or ())
            more = max(min((len(train) + have) // 2, _MOST_HELD_OUT // 2) - have, 0)
            indices = np.concatenate([unseen.indices if unseen else train.indices[:0], train.indices[:more]])
            train, unseen = train.select(slice(more, None)), Samples(train.reader, indices)
        if len(unseen) < FEWEST // 2 or len(train) < 16:
            raise EdgepackError(
                f"the data leaves {len(train)} examples to fit to and {len(unseen)} to hold out, too few "
                f"to judge a loss of accuracy by; give at least {FEWEST} examples, and better hundreds"
            )
        if data.validation:
            steering = data.validation.shuffled(seed).first(_MOST_STEERING)
        elif (count := min(len(unseen) // 3, _MOST_STEERING)) >= _OWN_STEERING:
            steering, unseen = unseen.first(count), unseen.select(slice(count, None))
        else:
            count = min(len(train) // 4, len(unseen), _MOST_STEERING)
            steering, train = train.first(count), train.select(slice(count, None))
        return cls(train, steering, unseen.first(_MOST_HELD_OUT))


def _regrouped(batches: Outputs, size: int) -> Iterator[tuple[list[Tensor], Any]]:
    """In batches of this size, so that a metric sees the same groups whatever computed the outputs."""
    outputs: list[Tensor] = []
    targets = None
    for more, others in batches:
        outputs = [torch.cat(pair) for pair in zip(outputs, more, strict=True)] if outputs else more
        if others is not None:
            join: Callable[..., Any] = torch.cat if isinstance(others, Tensor) else type(others).joined
            targets = others if targets is None else join([targets, others])
        while len(outputs[0]) >= size:
            yield [each[:size] for each in outputs], None if targets is None else targets[:size]
            outputs, targets = [each[size:] for each in outputs], None if targets is None else targets[size:]
    if len(outputs[0]):
        yield outputs, targets


def _beliefs(scores: Tensor) -> Tensor:
    """A classifier's probabilities. They are sharpened if it is seldom sure, which would make every change of
    answer look harmless."""
    scores = scores.flatten(1).double()
    if scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 1e-3:
        scores = scores.clamp(min=1e-30).log()

    def doubt(power: float) -> float:
        return _SURE - float((scores * 2**power).softmax(1).amax(1).mean())

    power = brentq(doubt, 0, 60) if doubt(0) > 0 > doubt(60) else 0
    return (scores * 2**power).softmax(1)


class Examiner:
    """Compares models with the original on some examples."""

    def __init__(
        self, original: Model, samples: Samples, metric: Metric | None, device: str | torch.device | None
    ) -> None:
        self.metric, self._structure = metric, None
        if metric and not samples.labelled:
            raise EdgepackError("--metric needs targets to score against; give a Dataset of (input, target)")
        ((self._structure, _),) = predictions(original.module, samples.first(1), device)
        size = sum(each.numel() for each in tensors_of(self._structure))
        self.samples = samples = frozen(samples.first(max(_HELD_VALUES // size, FEWEST // 2)))
        self._group = max(len(samples) // (FEWEST // 2), 1)
        found = predictions(original.module, samples, device, "Running the original")
        flat = (([y.cpu() for y in tensors_of(ys)], t if t is None else t.to("cpu")) for ys, t in found)
        batches = list(_regrouped(flat, self._group))
        self._reference = [torch.cat(each) for each in zip(*(outputs for outputs, _ in batches), strict=True)]
        self.baseline = self._marks(batches)[0]
        name, mean = self.baseline.name, float(self.baseline.values.mean())
        self.points = 1.0 if name == "psnr" or (name == "metric" and not 0 <= mean <= 1) else 100.0
        """In a score of 1."""
        self.unit, self.score = "dB" if name == "psnr" else "points", self.points * mean

    def _arranged(self, outputs: list[Tensor]) -> Any:
        remaining = iter(outputs)
        return torch.utils._pytree.tree_map_only(Tensor, lambda _: next(remaining), self._structure)

    def _marks(self, batches: Iterable[tuple[list[Tensor], Any]]) -> tuple[Marks, float]:
        """And the squared relative error of the outputs."""
        batches, count = list(batches), len(self.samples)
        outputs = [torch.cat(each) for each in zip(*(outputs for outputs, _ in batches), strict=True)]
        errors = torch.stack(
            [
                (ours - theirs).reshape(count, -1).double().square().sum(1)
                / (theirs.double().square().sum() / count).clamp(min=1e-30)
                for ours, theirs in parts(
                    *(deciding(each, self._reference) for each in (outputs, self._reference))
                )
            ]
        ).mean(0)
        if self.samples.labelled:
            found = marks_of(((self._arranged(ys), t) for ys, t in batches), self.samples, self.metric)
        elif len(outputs) == 1 and is_class_scores(outputs[0]):
            answers = outputs[0].flatten(1).argmax(1, keepdim=True)
            found = Marks("agreement", count, _beliefs(self._reference[0]).gather(1, answers)[:, 0].numpy())
        else:
            found = Marks("closeness", count, 1 - errors.numpy())
        return found, float(errors.mean())

    def __call__(self, batches: Outputs, as_if: int | None = None) -> tuple[Drop, float]:
        """The drop, with the interval that `as_if` examples would give, and the squared relative error."""
        marks, error = self._marks(_regrouped(batches, self._group))
        gain = marks.interval(self.baseline, _CONFIDENCE)
        half = (gain.high - gain.value) * sqrt(len(self.samples) / (as_if or len(self.samples)))
        value, low, high = (self.points * (side * half - gain.value) for side in (0, -1, 1))
        return Drop(value=value, low=low, high=high), error
