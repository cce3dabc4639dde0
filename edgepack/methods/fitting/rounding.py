"""Round weights, or their DCT coefficients, to integers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from edgepack.graph.packed import MAX_QVALUE
from edgepack.methods.fitting.moments import Moment

_BLOCK = 64


def quantise(residuals: np.ndarray, step: float, threshold: float, clip: float) -> np.ndarray:
    """Shrink, clip and round, with ties to even. CNNpack's numbers are 1 / Omega, lambda / 2 and b."""
    return np.copysign(
        np.rint(np.minimum(np.maximum(np.abs(residuals) - threshold, 0), clip) / step), residuals
    )


@dataclass(frozen=True)
class Feedback:
    """This makes up for one coefficient's rounding with those of the same filter that are not yet rounded.

    With H the moment of a filter's inputs and `H = V D V^T`, V unit upper triangular, the error `e H e^T` of
    its output is `sum_j D_j (e V)_j^2`. So coefficient j is rounded after the errors before it are added, by
    column j of V. This is the LDL form of GPTQ (Frantar et al., 2022; Chee et al., 2023).
    """

    order: Tensor
    """Each group's strongest features come first, since the last have nothing to make up for them."""
    upper: Tensor
    variance: float
    """An error of 1 in each rounding costs this much, which is the mean of D."""

    @classmethod
    def of(cls, inputs: Moment) -> "Feedback":
        rising = inputs.diagonal.argsort(dim=1, stable=True)
        moment = (
            inputs.matrix.take_along_dim(rising[:, :, None], 1).take_along_dim(rising[:, None], 2).double()
        )
        diagonal = moment.diagonal(dim1=1, dim2=2)
        diagonal += (0.01 + moment.shape[1] / inputs.count) * diagonal.mean(1, keepdim=True) + 1e-20
        upper = torch.linalg.cholesky(moment).flip(1, 2)
        roots = upper.diagonal(dim1=1, dim2=2)
        return cls(rising.flip(1), (upper / roots[:, None]).float(), float(roots.square().mean()))


@dataclass(frozen=True)
class Runs:
    """In each of these sets of a filter's features, the integers' magnitudes may sum to `limit`."""

    members: Tensor
    """This numbers each feature's set, as `[groups, features]`."""
    limit: int


def round_qvalues(
    residuals: Tensor,
    step: float,
    shrink: float,
    mask: Tensor | None,
    feedback: Feedback | None,
    limit: int = MAX_QVALUE,
    runs: Runs | None = None,
) -> Tensor:
    """Return integers in the shape of `residuals`, zero wherever `mask` is false. `runs` need `feedback`."""
    settings = step, shrink * step, limit * step
    mask = torch.ones_like(residuals, dtype=torch.bool) if mask is None else mask
    if feedback is None:
        return torch.from_numpy(quantise(residuals.numpy(), *settings)).int() * mask

    groups, features = feedback.order.shape
    order = feedback.order[:, :, None]
    wanted, kept = (
        part.reshape(groups, -1, features).mT.take_along_dim(order, 1).numpy() for part in (residuals, mask)
    )
    qvalues, errors = np.zeros_like(wanted), np.zeros_like(wanted)  # [groups, features, filters]
    carry = feedback.upper.mT.numpy()
    if runs:
        members, each = runs.members.take_along_dim(feedback.order, 1).numpy(), np.arange(groups)
        room = np.full((groups, members.max() + 1, wanted.shape[2]), runs.limit, wanted.dtype)
    for start in range(0, features, _BLOCK):
        block = slice(start, start + _BLOCK)
        aims = wanted[:, block] + carry[:, block, :start] @ errors[:, :start]
        for j in range(start, min(start + _BLOCK, features)):
            aim = aims[:, j - start] + (carry[:, j : j + 1, start:j] @ errors[:, start:j])[:, 0]
            qvalues[:, j] = quantise(aim, *settings) * kept[:, j]
            if runs:
                left = room[each, members[:, j]]
                qvalues[:, j] = np.minimum(np.maximum(qvalues[:, j], -left), left)
                room[each, members[:, j]] = left - np.abs(qvalues[:, j])
            errors[:, j] = wanted[:, j] - step * qvalues[:, j]
    return torch.from_numpy(qvalues).take_along_dim(order.argsort(1), 1).mT.reshape(residuals.shape).int()
