"""Depthwise convolution and pooling in int8: the very bits of the integer reference."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from edgepack.graph.window import Window
from edgepack.kernels.depthwise.conv import with_int16_taps
from edgepack.kernels.stages import Conv
from edgepack.util.dtype import INT8
from tests.kernels.harness import BOARDS_AND_SEEDS, Lambda, check_int8
from tests.kernels.test_convolutions import ACTIVATIONS, CHANNELS, geometry

WITH_DOTS = [*BOARDS_AND_SEEDS, ("pi5", 3)]


def in_int8(case, zero=-9, scale=0.02):
    """A network's last layer would give floats."""
    module, shape = case
    return Lambda(lambda x, layer: torch.ops.edgepack.quantise(layer(x), scale, zero), module), shape


def peaked(channels, kernel, stride, others):
    """Each filter has one tap of 127, at any place, and the rest of `others`, all of one sign."""
    layer = nn.Conv2d(channels, channels, kernel, stride, kernel // 2, groups=channels)
    weight = torch.full((channels, kernel * kernel), float(others))
    weight[range(channels), torch.arange(channels) % kernel**2] = 127
    weight[::2] *= -1
    layer.weight.data = weight.reshape(layer.weight.shape) / 1000
    return layer


@pytest.mark.parametrize(("board", "seed"), WITH_DOTS)
def test_depthwise(board, seed):
    rng, cases = random.Random(seed), []
    for gives_int8 in (True, True, False):
        (options, size), channels = geometry(rng, (1, 2, 3, 5, 7, 11)), rng.choice(CHANNELS[1:])
        case = (
            nn.Conv2d(channels, channels, groups=channels, **options),
            (rng.choice([1, 2]), channels, *size),
        )
        cases.append(in_int8(case, rng.randrange(-128, 128)) if gives_int8 else case)
    cases.append(in_int8((Lambda(lambda x, layer: x + layer(x), peaked(9, 3, 1, 5)), (1, 9, 4, 11))))
    # The sums of these runs just fit 16 bits.
    for kernel, others in [(3, 127), (3, 64), (3, 32), (3, 16), (5, 32)]:
        layer = nn.Sequential(peaked(25, kernel, rng.choice([1, 2]), others), rng.choice(ACTIVATIONS)())
        cases.append(in_int8((layer, (1, 25, rng.randrange(1, 7), rng.randrange(1, 70)))))
    # At a scale this fine the sums are shifted left. The filters are faint, so that few outputs saturate.
    layer = peaked(8, rng.choice([3, 5]), 1, 0)
    layer.weight.data[1:] /= 200
    layer.bias.data /= 1000
    cases.append(in_int8((layer, (1, 8, 9, 30)), 7, 2e-5))
    # Floats from the sums: clamped in the tile, and through an activation after it.
    for kernel, last in ((3, nn.ReLU6()), (5, Lambda(torch.abs))):
        cases.append((nn.Sequential(peaked(10, kernel, rng.choice([1, 2]), 9), last), (1, 10, 4, 19)))
    pools = nn.MaxPool2d(3, 2, 1), rng.choice([nn.MaxPool2d(2, ceil_mode=True), nn.AvgPool2d(3, 1, 1)])
    for pool, channels in zip(pools, (64, 21), strict=True):
        layers = nn.Sequential(nn.Conv2d(channels, channels, 1, groups=channels), pool)
        cases.append(in_int8((layers, (1, channels, 7, 19))))
    steps = check_int8(board, cases, seed).network.steps
    convs = [step.kernel.stages[0].conv for step in steps if step.chain]
    assert {2, 3, 5, 9} <= {conv.int16_terms for conv in convs}
    assert any(conv.dtype == INT8 and conv.activation for conv in convs)
    assert any(conv.rounding and conv.rounding.shift for conv in convs)
    assert any(step.kernel.name == "max_pool3x3" and step.dtype == INT8 for step in steps)


@pytest.mark.parametrize(
    ("weight", "run"), [(-128, 1), (127, 2), (85, 3), (52, 3), (51, 5), (29, 7), (28, 9)]
)
def test_overflow_groups_fit_16_bits_for_any_input(weight, run):
    conv = Conv(Window((5, 5), (3, 3)), 8, 8, 8, 8, dtype=INT8)
    filters = np.zeros((8, 1, 3, 3), np.int8)
    filters[5] = weight
    assert with_int16_taps(conv, filters).int16_terms == run
