"""Score models whose answer is their first output as it stands: pictures, coordinates and embeddings."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edgepack.tasks.scores import Score, terms_of_sums
from edgepack.tasks.task import Pair, Task, mismatch_error, tensors_of

_MOST_GAIN = 10**1.6
"""A model is taken to leave an error 16 dB under the change that it makes, as the best denoisers do."""
_OWN_ERRORS = (1e-5, 10**-3.5)
"""That squared error stays within these bounds, against a peak of 1. They are PSNRs of 50 and 35 dB."""


class _Values(Task):
    def answers(self, outputs: Any) -> Sequence[Tensor]:
        return tensors_of(outputs)[0].detach().float().cpu().unbind()

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        output = tensors_of(outputs)[0].float()
        return F.mse_loss(output, _shaped_like(targets, output))

    def _pairs(self, answered: Iterable[tuple[Tensor, Tensor]]) -> Iterator[Pair]:
        for answer, target in answered:
            yield answer.double(), _shaped_like(target[None], answer[None])[0].double()


@dataclass(frozen=True)
class Picture(_Values):
    """Pictures are scored by PSNR. So are any real targets, since a dB is only a ratio of squared errors."""

    measure = "psnr"

    own_error: float = _OWN_ERRORS[0]
    """Where no targets show it, the original is taken to have this mean squared error."""
    normalisation: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """This mean and std turn outputs and targets into pixels, which are compared as they would be saved."""

    @classmethod
    def restoring(cls, inputs: Tensor, outputs: Tensor, peak: float) -> "Picture":
        """Return the task of a model that turns `inputs` into `outputs`. White less black is `peak`."""
        if not (inputs.ndim == outputs.ndim == 4 and inputs.shape[1] == outputs.shape[1]):
            return cls(_OWN_ERRORS[0] * peak**2)
        change = F.mse_loss(F.interpolate(inputs, outputs.shape[2:], mode="bicubic"), outputs) / peak**2
        return cls(float(np.clip(float(change) / _MOST_GAIN, *_OWN_ERRORS)) * peak**2)

    def _psnr(self, answered: Iterable[tuple[Tensor, Tensor]], own_error: float) -> Score:
        errors = np.array(
            [[float(F.mse_loss(self._pixels(a), self._pixels(b))), 1] for a, b in self._pairs(answered)]
        )
        terms = terms_of_sums(
            errors, lambda total: -10 * np.log10(max(total[0] / total[1] + own_error, 1e-20))
        )
        return Score("psnr", len(errors), terms, figures={"psnr": terms.mean(), "loss": errors[:, 0].mean()})

    def _pixels(self, values: Tensor) -> Tensor:
        if not self.normalisation:
            return values
        mean, std = (values.new_tensor(part).view(-1, 1, 1) for part in self.normalisation)
        return (values * std + mean).clamp(0, 1)

    def score(self, answered: Iterable[tuple[Tensor, Tensor]], count: int) -> Score:
        return self._psnr(answered, 0.0)

    def estimate(self, answers: Sequence[Tensor], originals: Sequence[Tensor]) -> Score:
        """Estimate the PSNR, by adding the squared change to the original's own squared error."""
        return self._psnr(zip(answers, originals, strict=True), self.own_error)

    def _parts_of(self, ours: Tensor, theirs: Tensor) -> list[Pair]:
        return [(ours, theirs)]


class Regression(_Values):
    """The score is 1 less the error as a share of the targets' spread, with each value counting alike."""

    measure = "error"

    def score(self, answered: Iterable[tuple[Tensor, Tensor]], count: int) -> Score:
        ours, true = (
            torch.stack(side).reshape(count, -1) for side in zip(*self._pairs(answered), strict=True)
        )
        spreads = true.var(0, correction=0)
        spreads = spreads.clamp(min=1e-6 * float(spreads.max())) if spreads.any() else spreads + 1
        rows = np.column_stack([((ours - true).square() / spreads).mean(1).numpy(), np.ones(count)])
        terms = terms_of_sums(rows, lambda total: 1 - np.sqrt(max(total[0], 0) / total[1]))
        loss = float(F.mse_loss(ours, true))
        figures = {"error": 1 - terms.mean(), "loss": loss, "psnr": -10 * np.log10(max(loss, 1e-20))}
        return Score("error", count, terms, figures=figures)

    def estimate(self, answers: Sequence[Tensor], originals: Sequence[Tensor]) -> Score:
        """Score against the original's answers, as the error grows by no more than the answers move."""
        return self.score(zip(answers, originals, strict=True), len(answers))


class Embedding(_Values):
    measure = "cosine"
    layer_error = 0.025

    def score(self, answered: Iterable[tuple[Tensor, Tensor]], count: int) -> Score:
        cosines = np.array(
            [F.cosine_similarity(a.flatten(), b.flatten(), 0) for a, b in self._pairs(answered)]
        )
        return Score("cosine", count, cosines, figures={"cosine": cosines.mean()})

    def estimate(self, answers: Sequence[Tensor], originals: Sequence[Tensor]) -> Score:
        return self.score(zip(answers, originals, strict=True), len(answers))


def _shaped_like(targets: Tensor, output: Tensor) -> Tensor:
    if output.squeeze().shape != targets.squeeze().shape:
        raise mismatch_error(targets, output)
    return targets.reshape(output.shape).to(output.dtype)
