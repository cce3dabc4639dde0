"""Runs: the sets of a filter's int8 weights whose products the ARM kernels would like to sum in 16 bits.

Any weights run correctly: where a run's sum could overflow, a build takes shorter and slower ones.
"""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from edgepack.graph.stored import Stored

RUN_LIMIT = 255
"""While the magnitudes of a run's weights sum to no more, its products with any int8 inputs fit an int16."""
_RUN_AIM = 250
"""Rounding adds up to a half for each of 9 weights."""


def runs_of(shape: Sequence[int]) -> Tensor:
    """For each weight of a filter in a tensor of this shape, the number of its run.

    Those of the same 16 input channels have neighbouring numbers. Filters of depth 1 count as depthwise.
    """
    depth, height, width = shape[1:] if len(shape) == 4 else (prod(shape[1:]), 1, 1)
    channel, y, x = torch.meshgrid(*map(torch.arange, (depth, height, width)), indexing="ij")
    if depth == 1:
        return (y * width + x).flatten() // (9 if height * width == 9 else 5)
    place, line = (depth * x + channel, y) if depth <= 4 else (channel, y * width + x)
    return ((place // 16 * 2 + place % 2) * height * width + line).flatten()


def run_sums(weight: Tensor, runs: Tensor) -> Tensor:
    """Of the magnitudes: `[runs, filters]`."""
    sizes = weight.flatten(1).T.float().abs().contiguous()
    return sizes.new_zeros(int(runs.max()) + 1, len(weight)).index_add_(0, runs, sizes)


def keeps_runs(qvalues: Tensor, runs: Tensor) -> bool:
    return bool(run_sums(qvalues, runs).max() <= RUN_LIMIT)


def within_runs(qvalues: Tensor, runs: Tensor) -> Tensor:
    """Whole numbers in float32, with each run that is over the limit shrunk to it."""
    shares = RUN_LIMIT / run_sums(qvalues, runs).clamp(min=RUN_LIMIT)
    return (qvalues * shares[runs].T.reshape(qvalues.shape)).trunc()


def finest_scales(weight: Tensor, runs: Tensor) -> Tensor:
    """With which each filter's nearest levels still keep to the limit."""
    return run_sums(weight, runs).amax(0) / _RUN_AIM


def nearest_within_runs(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The levels and the scales."""
    stored = Stored.nearest(weight, finest_scales(weight, runs_of(weight.shape)))
    assert stored.scale is not None
    return stored.qvalues, stored.scale
