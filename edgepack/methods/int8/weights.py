"""A tensor of filters as integers, with a scale for each filter."""

from math import prod

import torch
from torch import Tensor

from edgepack.graph.runs import RUN_LIMIT, run_sums
from edgepack.methods.int8.statistics import Covariance
from edgepack.methods.rounding import Feedback, Runs, round_levels
from edgepack.nn.integer import HIGH

_RUN_AIM = 250  # Rounding needs some room.
_SHARES = 2.0 ** (-torch.tensor([0, 0.06, 0.12, 0.25, 0.5, 1, 2]))


def per_filter(values: Tensor, weight: Tensor) -> Tensor:
    return values.view(-1, *[1] * (weight.ndim - 1))


def _by_block(weight: Tensor, covariance: Covariance) -> Tensor:
    """`[groups, blocks, filters a group, features a block]`."""
    size = covariance.matrix.shape[1]
    blocks = prod(weight.shape[1:]) // size
    return weight.reshape(len(covariance.matrix) // blocks, -1, blocks, size).transpose(1, 2)


def best_scales(
    weight: Tensor, covariance: Covariance, runs: Tensor | None, plain: bool = False
) -> tuple[Tensor, Tensor]:
    """With the variance that rounding to the nearest level would leave in each filter's response.

    A large weight on an input that hardly varies may be clipped.
    """
    sizes = _by_block(weight, covariance).abs()
    variances = covariance.matrix.diagonal(dim1=1, dim2=2).clamp(min=0).reshape(*sizes.shape[:2], -1, 1)
    # An input that was still in calibration may not always be.
    variances = variances + 1e-3 * variances.mean((1, 2), keepdim=True)
    ends = sizes.amax((1, 3)) * _SHARES[: 1 if plain else None, None, None]
    if runs is not None:
        ends = ends.maximum(run_sums(weight, runs).amax(0).view(ends.shape[1:]) * HIGH / _RUN_AIM)
    clipped = [(sizes - end[:, None, :, None]).clamp_(min=0).square_() @ variances for end in ends]
    errors = torch.stack(clipped).sum((2, 4)) + (ends / HIGH) ** 2 / 12 * variances.sum((1, 2))
    least, choice = errors.min(0)
    return ends.take_along_dim(choice[None], 0).flatten() / HIGH, least.flatten()


def rounded(weight: Tensor, scales: Tensor, covariance: Covariance | None, runs: Tensor | None) -> Tensor:
    """To the nearest level or, with the inputs' covariance, so that a filter's errors cancel."""
    wanted = weight / per_filter(scales, weight)
    if covariance is None:
        return wanted.round().clamp(-HIGH, HIGH).to(torch.int8)
    blocks, within = _by_block(wanted, covariance), None
    if runs is not None:
        members = runs.view(blocks.shape[1], -1)
        within = Runs((members - members.amin(1, True)).repeat(len(blocks), 1), RUN_LIMIT)
    feedback = Feedback.of(covariance.matrix, covariance.count)
    levels = round_levels(blocks.contiguous(), 1.0, 0.0, None, feedback, HIGH, within)
    return levels.transpose(1, 2).reshape(weight.shape).to(torch.int8)
