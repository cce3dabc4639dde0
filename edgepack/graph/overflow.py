"""Overflow groups: the sets of a filter's int8 weights whose products the ARM kernels sum in 16 bits.

Any weights run correctly: where a group's sum could overflow, a build takes smaller and slower ones.
Weights within 127 of zero always allow groups of 2, and `--method int8` rounds so that most layers allow 8.
"""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from edgepack.graph.stored import Stored

GROUP_LIMIT = 255
"""While the magnitudes in a group sum to no more, its products with any int8 inputs fit an int16."""
_GROUP_AIM = 250
"""Scales aim this far below the limit, since rounding adds up to a half for each of 9 weights."""


def overflow_groups(shape: Sequence[int]) -> Tensor:
    """Return the group number of each weight of a flattened filter, for a tensor of this shape.

    Those of the same 16 input channels have neighbouring numbers. Filters of depth 1 count as depthwise.
    """
    depth, height, width = shape[1:] if len(shape) == 4 else (prod(shape[1:]), 1, 1)
    channel, y, x = torch.meshgrid(*map(torch.arange, (depth, height, width)), indexing="ij")
    if depth == 1:
        return (y * width + x).flatten() // (9 if height * width == 9 else 5)
    place, line = (depth * x + channel, y) if depth <= 4 else (channel, y * width + x)
    return ((place // 16 * 2 + place % 2) * height * width + line).flatten()


def group_sums(weight: Tensor, groups: Tensor) -> Tensor:
    """Return the sum of the weights' magnitudes in each group, as `[groups, filters]`."""
    sizes = weight.flatten(1).T.float().abs().contiguous()
    return sizes.new_zeros(int(groups.max()) + 1, len(weight)).index_add_(0, groups, sizes)


def is_within_limit(qvalues: Tensor, groups: Tensor) -> bool:
    return bool(group_sums(qvalues, groups).max() <= GROUP_LIMIT)


def within_limit(qvalues: Tensor, groups: Tensor) -> Tensor:
    """Shrink each group that is over the limit to it. The result is whole numbers in float32."""
    shares = GROUP_LIMIT / group_sums(qvalues, groups).clamp(min=GROUP_LIMIT)
    return (qvalues * shares[groups].T.reshape(qvalues.shape)).trunc()


def finest_scales(weight: Tensor, groups: Tensor) -> Tensor:
    """Return each filter's smallest scale with which its rounded weights keep to the limit."""
    return group_sums(weight, groups).amax(0) / _GROUP_AIM


def nearest_within_limit(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the nearest int8 weights that keep to the limit, and a scale for each filter."""
    stored = Stored.nearest(weight, finest_scales(weight, overflow_groups(weight.shape)))
    assert stored.scale is not None
    return stored.qvalues, stored.scale
