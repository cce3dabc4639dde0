"""Runs: the sets of a filter's int8 weights whose products the ARM kernels would like to sum in 16 bits.

Any weights run correctly: where a run's sum could overflow, a build takes shorter and slower ones.
"""

import torch
from torch import Tensor

from edgepack.graph.forms import Factor

RUN_LIMIT = 255
"""While the magnitudes of a run's weights sum to no more, its products with any int8 inputs fit an int16."""


def runs_of(factor: Factor) -> Tensor:
    """For each weight of a filter, the number of its run. Those of 16 input channels are neighbours."""
    _, depth, height, width = factor.shape
    channel, y, x = torch.meshgrid(*map(torch.arange, (depth, height, width)), indexing="ij")
    if depth == 1 and factor.groups > 1:
        return (y * width + x).flatten() // (9 if height * width == 9 else 5)
    place, line = (4 * x + channel, y) if depth <= 4 else (channel, y * width + x)
    return ((place // 16 * 2 + place % 2) * height * width + line).flatten()


def run_sums(weight: Tensor, runs: Tensor) -> Tensor:
    """Of the magnitudes: `[runs, filters]`."""
    sizes = weight.flatten(1).T.float().abs().contiguous()
    return sizes.new_zeros(int(runs.max()) + 1, len(weight)).index_add_(0, runs, sizes)


def keeps_runs(levels: Tensor, runs: Tensor) -> bool:
    return bool(run_sums(levels, runs).max() <= RUN_LIMIT)


def within_runs(levels: Tensor, runs: Tensor) -> Tensor:
    """Whole numbers in float32, with each run that is over the limit shrunk to it."""
    shares = RUN_LIMIT / run_sums(levels, runs).clamp(min=RUN_LIMIT)
    return (levels * shares[runs].T.reshape(levels.shape)).trunc()
