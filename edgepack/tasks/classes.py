"""Score classifiers, which choose one class among several, or say yes or no for each output."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from scipy.optimize import brentq, minimize_scalar
from torch import Tensor

from edgepack.tasks.scores import Score, terms_of_sums
from edgepack.tasks.task import IGNORED, Pair, Task, mismatch_error, tensors_of
from edgepack.util.errors import EdgepackError

_LEADING = 10
_SURE, _CLOSE_CALL, _FEWEST_CLOSE_CALLS = 0.8, 0.5, 4
_CLASSIFIER_ERROR = 0.05
_GAINS = (0.25, 2.0)
"""A model's logits may be multiplied by so much, to be as sure as its original's."""


def is_class_scores(output: Tensor) -> bool:
    """Return whether the output is `[N, classes]`, or the `[N, classes, 1, 1]` of a convolutional head."""
    return output.ndim >= 2 and output[0].numel() == output.shape[1] > 1


def is_one_hot(targets: Tensor) -> bool:
    if targets.ndim != 2 or targets.shape[1] < 2:
        return False
    return bool(((targets == 0) | (targets == 1)).all() and (targets.sum(1) == 1).all())


def as_logits(scores: Tensor) -> Tensor:
    """Return scores that have classes along axis 1 as logits, undoing a final softmax if there is one."""
    if scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 0.02:
        return scores.clamp(min=1e-30).log()
    return scores


def against_zero(scores: Tensor, is_probability: bool) -> Tensor:
    """Return the logits of no and yes along a new axis 1, from the logit or the probability of yes."""
    logits = scores.logit(1e-7) if is_probability else scores
    return torch.stack([torch.zeros_like(logits), logits], 1)


def _factor_for(logits: Tensor, sure: float, low: float, high: float) -> float:
    """Return the factor between these powers of two that gives this mean top probability, or else 1."""

    def doubt(power: float) -> float:
        return sure - float((logits * 2**power).softmax(1).amax(1).mean())

    return 2 ** brentq(doubt, low, high, xtol=1e-3) if doubt(low) > 0 > doubt(high) else 1.0


def sharpness(logits: Tensor) -> float:
    """Return the factor, at least 1, that raises the mean top probability of these logits to `_SURE`.

    For a model that is seldom sure, every change of answer would look harmless.
    """
    return _factor_for(logits, _SURE, 0, 60)


def _close_call(logits: Tensor) -> float:
    """Return the temperature at which enough answers are in doubt.

    A few easy examples have no close call, and would show no loss until their answers changed.
    """
    doubt = min(_FEWEST_CLOSE_CALLS / logits[:, 0].numel(), (1 - _SURE) / 2)
    return _CLOSE_CALL / _factor_for(logits / _CLOSE_CALL, 1 - doubt, -20, 0)


def check_labels(targets: Tensor, classes: int) -> None:
    labels = targets[targets != IGNORED]
    if len(labels) and not 0 <= labels.min() <= labels.max() < classes:
        raise EdgepackError(
            f"the data has labels from {int(labels.min())} to {int(labels.max())}, but the model has "
            f"{classes} outputs; number the classes from 0 to {classes - 1}"
        )


def require_labels(count: float) -> None:
    if not count:
        raise EdgepackError("the data has no labelled example to score; check its targets")


def softened_divergence(ours: Tensor, theirs: Tensor, temperature: float) -> Tensor:
    """Return Hinton's distillation loss for each example or pixel, scaled alike for any temperature."""
    ours, theirs = (F.log_softmax(scores / temperature, 1) for scores in (ours, theirs))
    return F.kl_div(ours, theirs, reduction="none", log_target=True).sum(1) * temperature**2


class Classification(Task):
    """An answer is the first output's scores, with the classes along its first axis."""

    measure = "top1"
    layer_error = _CLASSIFIER_ERROR
    has_consensus = True

    def _scores(self, outputs: Any) -> Tensor:
        return tensors_of(outputs)[0].float().flatten(1)

    def _labels(self, targets: Tensor, scores: Tensor) -> Tensor:
        if targets.shape == scores.shape and is_one_hot(targets):
            return targets.argmax(1)
        if targets.is_floating_point() or targets.ndim != 1:
            raise mismatch_error(targets, scores)
        check_labels(targets, scores.shape[1])
        return targets

    def answers(self, outputs: Any) -> Sequence[Tensor]:
        return self._scores(outputs).detach().cpu().unbind()

    def score(self, answered: Iterable[tuple[Tensor, Tensor]], count: int) -> Score:
        scores, targets = map(torch.stack, zip(*answered, strict=True))
        labels = self._labels(targets, scores)
        counted = int((labels != IGNORED).sum())
        require_labels(counted)
        rows = torch.stack([scores.argmax(1) == labels, labels != IGNORED], 1).reshape(count, 2, -1).sum(2)
        figures = {"top1": int(rows[:, 0].sum()) / counted, "loss": float(F.cross_entropy(scores, labels))}
        if scores.shape[1] > 5:
            figures["top5"] = int((scores.topk(5, 1).indices == labels[:, None]).sum()) / counted
        terms = terms_of_sums(rows.double().numpy(), lambda total: total[0] / total[1])
        return Score("top1", count, terms, 1 / counted, figures)

    def estimate(self, answers: Sequence[Tensor], originals: Sequence[Tensor]) -> Score:
        """Estimate the top-1 without labels: a changed answer costs the original's margin over it."""
        ours, theirs = (as_logits(torch.stack(list(side)).double()) for side in (answers, originals))
        factor = sharpness(theirs)
        beliefs = (theirs * factor).softmax(1)
        probabilities = beliefs.gather(1, ours.argmax(1, keepdim=True)).reshape(len(ours), -1).mean(1).numpy()
        # No answer can change unless two probabilities move by as much as lies between them.
        moved = float(((ours * factor).softmax(1) - beliefs).abs().max())
        return Score("top1", len(ours), probabilities, min(2 * moved, 0.5) / ours[:, 0].numel())

    def consensus(self, first: Tensor, second: Tensor) -> Tensor:
        return as_logits(torch.stack([first, second])).mean(0)

    def distance(self, answers: Sequence[Tensor], originals: Sequence[Tensor]) -> float:
        """Return the squared relative error of the leading scores. Few answers change, so top-1 is noisy."""
        ours, theirs = (torch.stack(list(side)).double() for side in (answers, originals))
        leading = theirs.topk(min(_LEADING, theirs.shape[1]), 1).indices
        ours, theirs = (_centred(side.gather(1, leading)) for side in (ours, theirs))
        return float((ours - theirs).square().sum() / theirs.square().sum().clamp(min=1e-30))

    def small_loss(self, answers: Sequence[Tensor], originals: Sequence[Tensor]) -> float:
        """Return the top-1 that noise costs, from how far each close call moved, even if it kept its side.

        Where margins have a density f near 0, noise of variance v costs f v / 4. At a temperature t, the mean
        divergence of the two models' probabilities is f v / 2t. Real margins grow denser away from 0, which
        on ImageNet adds half as much again.

        A common factor on the logits changes no answer, so it is taken out. A smaller input makes them up to
        half as large again, which would otherwise double its loss.
        """
        ours, theirs = (as_logits(torch.stack(list(side)).double()) for side in (answers, originals))
        factor = sharpness(theirs)
        temperature = _close_call(theirs * factor)

        def lost(gain: float) -> float:
            divergence = softened_divergence(ours * (gain * factor), theirs * factor, temperature)
            return float((divergence / temperature / 3).clamp(max=1).mean())

        return min(lost(1.0), float(minimize_scalar(lost, bounds=_GAINS, options={"xatol": 0.005}).fun))

    def _parts_of(self, ours: Tensor, theirs: Tensor) -> list[Pair]:
        """Pair the outputs, taking from class scores the mean that they share."""
        return (
            [(_centred(ours), _centred(theirs))]
            if is_class_scores(theirs)
            else super()._parts_of(ours, theirs)
        )

    def deciding(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the leading scores. Of a thousand, losing the best is a small error and a wrong answer."""
        return [y.topk(min(_LEADING, y.shape[1]), 1).values if is_class_scores(y) else y for y in outputs]

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        scores = self._scores(outputs)
        return F.cross_entropy(scores, self._labels(targets, scores))

    def distillation(self, student: Any, teacher: Any, temperature: float, targets: Any) -> Tensor:
        """Return the distillation loss. Examples that the teacher gets wrong do not hold the student back."""
        ours, theirs = self._scores(student), self._scores(teacher)
        divergence = softened_divergence(ours, theirs, temperature)
        if isinstance(targets, Tensor) and targets.numel() == divergence.numel():
            divergence = divergence * (theirs.argmax(1) == targets.reshape(divergence.shape))
        ours_too, theirs_too = (tensors_of(side)[1:] for side in (student, teacher))
        others = super().distillation(ours_too, theirs_too, temperature, None) if ours_too else 0
        return divergence.mean() + others


@dataclass(frozen=True)
class YesOrNo(Classification):
    """Each output is a class of its own, as in a model of one logit. Each of them counts as one answer."""

    is_probability: bool
    """It is true if the model ends in its own sigmoid."""

    def _scores(self, outputs: Any) -> Tensor:
        output = tensors_of(outputs)[0].float()
        return against_zero(output.reshape(len(output), -1), self.is_probability)

    def _labels(self, targets: Tensor, scores: Tensor) -> Tensor:
        if targets.numel() != scores[:, 0].numel() or not (targets == targets.long()).all():
            raise mismatch_error(targets, scores[:, 0])
        check_labels(targets, 2)
        return targets.reshape(scores[:, 0].shape).long()

    def _parts_of(self, ours: Tensor, theirs: Tensor) -> list[Pair]:
        return [(ours, theirs)]

    def deciding(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        return list(outputs)


def _centred(scores: Tensor) -> Tensor:
    return scores - scores.mean(1, keepdim=True)
