"""Score segmenters, which give each pixel a class, by the mean intersection over union of the classes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edgepack.tasks.classes import (
    against_zero,
    as_logits,
    check_labels,
    require_labels,
    sharpness,
    softened_divergence,
)
from edgepack.tasks.scores import Score, terms_of_sums
from edgepack.tasks.task import IGNORED, Pair, Relocation, Task, mismatch_error, tensors_of
from edgepack.util.errors import EdgepackError

_KEPT_LOGITS = 1 << 16
_CERTAIN = 30.0
"""A class that the model has chosen itself gets this logit, since the model shows no doubt about it."""
_RARE = 1e-4
"""A class that the original finds on a smaller share of the pixels is taken to be absent."""


class ClassMap(NamedTuple):
    classes: Tensor
    logits: Tensor
    """The logits are `[classes, pixels]`, taken at evenly spaced pixels."""


@dataclass(frozen=True)
class Segmentation(Task):
    measure = "miou"
    layer_error = 0.025

    classes: int
    output: Literal["scores", "scores last", "logit", "probability", "numbers"] = "scores"
    """For a pixel, the model gives a score for each class, one value for two classes, or its class."""
    relocation: Relocation | None = None
    map_size: tuple[int, ...] = ()
    """With a relocation, an answer is a map of this height and width, of the target input."""

    def relocated(self, relocation: Relocation, output: tuple[int, ...]) -> "Segmentation":
        size = output[1:3] if self.output == "scores last" else output[-2:]
        return replace(self, relocation=relocation, map_size=size)

    def _moved(self, logits: Tensor) -> Tensor:
        """Sample the logits at the cells of the target's map. Those in its margins are surely class 0."""
        if not (moved := self.relocation):
            return logits
        places, are_shown = [], []
        for axis, count in enumerate(self.map_size[::-1]):  # Corners have x first.
            (start, end), (first, last) = moved.source[axis::2], moved.target[axis::2]
            centres = (torch.arange(count).to(logits) + 0.5) * (moved.target_size[1 - axis] / count)
            shares = (centres - first) / (last - first)
            places.append(2 * (start + shares * (end - start)) / moved.source_size[1 - axis] - 1)
            are_shown.append((shares >= 0) & (shares <= 1))
        grid = torch.stack(torch.meshgrid(*places, indexing="xy"), 2).expand(len(logits), -1, -1, -1)
        sampled = F.grid_sample(logits, grid, padding_mode="border", align_corners=False)
        margin = _CERTAIN * (torch.arange(self.classes).to(logits) == 0)[:, None, None]
        return torch.where(are_shown[0] & are_shown[1][:, None], sampled, margin)

    def _logits(self, outputs: Any) -> Tensor:
        """Return the first output as logits `[N, classes, ...]`."""
        output = tensors_of(outputs)[0].float()
        if self.output in ("scores", "scores last"):
            return as_logits(output if self.output == "scores" else output.movedim(-1, 1))
        output = output.squeeze(1) if output.ndim > 3 else output
        if self.output == "numbers":
            return _CERTAIN * F.one_hot(output.long().clamp(0, self.classes - 1), self.classes).movedim(-1, 1)
        return against_zero(output, self.output == "probability")

    def _labels(self, targets: Tensor, logits: Tensor) -> Tensor:
        labels = targets.squeeze(1) if targets.ndim == logits.ndim else targets
        if labels.ndim != logits.ndim - 1 or not (labels == labels.long()).all():
            raise mismatch_error(targets, logits)
        check_labels(labels, self.classes)
        return labels.long()

    def answers(self, outputs: Any) -> Sequence[ClassMap]:
        logits = self._moved(self._logits(outputs).detach())
        axes = logits.ndim - 2
        every = slice(None, None, ceil((logits[0].numel() / _KEPT_LOGITS) ** (1 / axes)))
        kept = logits[(slice(None), slice(None), *[every] * axes)].flatten(2).cpu().clone()
        return [ClassMap(*each) for each in zip(logits.max(1).indices.short().cpu(), kept, strict=True)]

    def score(self, answered: Iterable[tuple[ClassMap, Tensor]], count: int) -> Score:
        """Return the mIoU. A map coarser than its labels is enlarged cell by cell, as its reader would."""
        rows = np.zeros((count, 3, self.classes))
        for row, (answer, target) in zip(rows, answered, strict=True):
            found = answer.classes[None, None].float()
            labels = self._labels(target[None], found)[0]
            found = F.interpolate(found, labels.shape, mode="nearest-exact")[0, 0].long()
            found, labels = found[labels != IGNORED], labels[labels != IGNORED]
            row[:] = [
                each.bincount(minlength=self.classes) for each in (found[found == labels], found, labels)
            ]
        shared, _, true = rows.sum(0)
        require_labels(true.sum())
        terms = terms_of_sums(rows, lambda total: _mean_overlap(total, true > 0))
        return Score("miou", count, terms, figures={"miou": terms.mean(), "top1": shared.sum() / true.sum()})

    def estimate(self, answers: Sequence[ClassMap], originals: Sequence[ClassMap]) -> Score:
        """Estimate the mIoU, taking each pixel to be of each class with the original's probability for it."""
        some = originals[:: max(len(originals) // 32, 1)]
        factor, rows = sharpness(torch.stack([each.logits for each in some])), []
        for answer, original in zip(answers, originals, strict=True):
            beliefs = (original.logits.double() * factor).softmax(0)
            found, own = (each.logits.max(0).indices for each in (answer, original))
            shared = found.bincount(beliefs.gather(0, found[None])[0], self.classes)
            counts = (each.bincount(minlength=self.classes).double() for each in (found, own))
            rows.append(torch.stack([shared, next(counts), beliefs.sum(1), next(counts)]).numpy())
        named = np.sum(rows, 0)[3]
        are_present = named > _RARE * named.sum()
        terms = terms_of_sums(np.array(rows), lambda total: _mean_overlap(total[:3], are_present))
        return Score("miou", len(rows), terms)

    def distance(self, answers: Sequence[ClassMap], originals: Sequence[ClassMap]) -> float:
        """Return the share of pixels that change class. The mIoU itself can rise, if a rare class grows."""
        pairs = zip(answers, originals, strict=True)
        return float(np.mean([(ours.classes != theirs.classes).float().mean() for ours, theirs in pairs]))

    def _parts_of(self, ours: Tensor, theirs: Tensor) -> list[Pair]:
        """Pair the outputs, taking from each pixel's scores the mean that they share."""
        axis = {"scores": 1, "scores last": -1}.get(self.output)
        if axis is None or theirs.ndim < 3 or theirs.shape[axis] != self.classes:
            return [(ours, theirs)]
        return [(ours - ours.mean(axis, keepdim=True), theirs - theirs.mean(axis, keepdim=True))]

    def projection(self, outputs: Sequence[Tensor], generator: torch.Generator) -> Tensor:
        """The size of class numbers means nothing. Calibration gives them the scores' relative gradient."""
        first = outputs[0] - outputs[0].detach() + 1 if self.output == "numbers" else outputs[0]
        return super().projection([first, *outputs[1:]], generator)

    def _trainable_logits(self, outputs: Any) -> Tensor:
        if self.output == "numbers":
            raise EdgepackError(
                "the model ends in an argmax, which training cannot pass; end it at its scores with --outputs"
            )
        return self._logits(outputs)

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        logits = self._trainable_logits(outputs)
        labels = self._labels(targets, logits)
        if logits.shape[2:] != labels.shape[1:]:
            logits = F.interpolate(
                logits, labels.shape[1:], mode="bilinear" if logits.ndim == 4 else "nearest"
            )
        return F.cross_entropy(logits, labels)

    def distillation(self, student: Any, teacher: Any, temperature: float, targets: Any) -> Tensor:
        return softened_divergence(self._trainable_logits(student), self._logits(teacher), temperature).mean()


def _mean_overlap(totals: np.ndarray, are_present: np.ndarray) -> float:
    """Return the mIoU from `[3, classes]` counts of the pixels that are right, predicted and labelled."""
    shared, found, true = totals[:, are_present]
    return float(np.mean(shared / (found + true - shared)))
