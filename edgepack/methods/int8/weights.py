"""Turn a tensor of filters into integers, with a scale for each filter."""

from math import prod

import torch
from torch import Tensor

from edgepack.graph.overflow import GROUP_LIMIT, finest_scales
from edgepack.methods.fitting.moments import Moment
from edgepack.methods.fitting.rounding import Feedback, Runs, round_qvalues
from edgepack.nn.integer import HIGH

_MAX_VALUES = 1 << 22
_SHARES = 2.0 ** (-torch.tensor([0, 0.06, 0.12, 0.25, 0.5, 1, 2]))


def per_filter(values: Tensor, weight: Tensor) -> Tensor:
    return values.view(-1, *[1] * (weight.ndim - 1))


def _by_block(weight: Tensor, covariance: Moment) -> Tensor:
    """View a weight as `[groups, blocks, filters a group, features a block]`."""
    size = covariance.matrix.shape[1]
    blocks = prod(weight.shape[1:]) // size
    return weight.reshape(len(covariance.matrix) // blocks, -1, blocks, size).transpose(1, 2)


def _pieces(blocks: Tensor) -> tuple[Tensor, ...]:
    """Take some filters at a time, since the work needs several copies of them."""
    return blocks.split(max(_MAX_VALUES // blocks[:, :, 0].numel(), 1), 2)


def best_scales(
    weight: Tensor, covariance: Moment, runs: Tensor | None, plain: bool = False
) -> tuple[Tensor, Tensor]:
    """Return each filter's scale, and the variance that plain rounding would leave in its response.

    A large weight on an input that hardly varies may be clipped.
    """
    blocks = _by_block(weight, covariance)
    variances = covariance.diagonal.clamp(min=0).reshape(*blocks.shape[:2], -1, 1)
    # An input that was still in calibration may not always be.
    variances = variances + 1e-3 * variances.mean((1, 2), keepdim=True)

    def search(piece: Tensor) -> Tensor:
        sizes = piece.abs()
        ends = sizes.amax((1, 3)) * _SHARES[: 1 if plain else None, None, None]
        if runs is not None:
            finest = finest_scales(sizes.transpose(1, 2).flatten(0, 1), runs)
            ends = ends.maximum(finest.view(ends.shape[1:]) * HIGH)
        clipped = [(sizes - end[:, None, :, None]).clamp_(min=0).square_() @ variances for end in ends]
        errors = torch.stack(clipped).sum((2, 4)) + (ends / HIGH) ** 2 / 12 * variances.sum((1, 2))
        least, choice = errors.min(0)
        return torch.stack([ends.take_along_dim(choice[None], 0)[0] / HIGH, least])

    scales, least = torch.cat(list(map(search, _pieces(blocks))), 2).flatten(1)
    return scales, least


def rounded(weight: Tensor, scales: Tensor, covariance: Moment | None, runs: Tensor | None) -> Tensor:
    """Round to the nearest integer or, with the inputs' covariance, so that a filter's errors cancel."""
    wanted = weight / per_filter(scales, weight)
    if covariance is None:
        return wanted.round_().clamp_(-HIGH, HIGH).to(torch.int8)
    blocks, within = _by_block(wanted, covariance), None
    if runs is not None:
        members = runs.view(blocks.shape[1], -1)
        within = Runs((members - members.amin(1, True)).repeat(len(blocks), 1), GROUP_LIMIT)
    feedback = Feedback.of(covariance)
    qvalues = [
        round_qvalues(each, 1.0, 0.0, None, feedback, HIGH, within).to(torch.int8) for each in _pieces(blocks)
    ]
    return torch.cat(qvalues, 2).transpose(1, 2).reshape(weight.shape)
