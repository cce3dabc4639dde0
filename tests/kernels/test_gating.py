"""Float32 means, gates and transposed convolutions, as a text detector's neck and head have them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.kernels.harness import BOARDS_AND_SEEDS, Lambda, batch_norm, check


def gate_of(y, layer):
    return F.hardsigmoid(layer(F.adaptive_avg_pool2d(y, 1)))


def projected(x, first, gate, last):
    y = first(x)
    return last(y * gate_of(y, gate))


def pyramid(x, fine, coarse, gate):
    y = fine(x)
    return y + y * gate_of(y, gate) + F.interpolate(coarse(x), scale_factor=(2, 3))


def twice(x, first, gate):
    """The gated map is added to itself, and is an output too."""
    y = first(x)
    z = gate_of(y, gate) * y
    return torch.cat([z + z, z + y, z], 1)


@pytest.mark.parametrize(("board", "seed"), BOARDS_AND_SEEDS)
def test_gates_join_the_layer_or_the_sum_after_them(board, seed):
    conv = nn.Conv2d
    cases = [
        (Lambda(projected, conv(4, 21, 1), conv(21, 21, 1), conv(21, 8, 1)), (1, 4, 29, 25)),
        (Lambda(pyramid, conv(4, 37, 1), conv(4, 37, 3, (2, 3), 1), conv(37, 37, 1)), (1, 4, 10, 27)),
        (Lambda(twice, conv(4, 8, 1), conv(8, 8, 1)), (1, 4, 3, 5)),
    ]
    names = check(board, cases, seed, threads=(1, 3)).kernels
    assert sum(name.startswith("mul_by_channel+conv1x1") for name in names) == 1
    assert names.count("mul_by_channel_add") == 1 and names.count("mean") == 3


@pytest.mark.parametrize(("board", "seed"), BOARDS_AND_SEEDS[:3])
def test_means_of_any_size_and_batch(board, seed):
    def mean(channels, keepdim):
        return Lambda(lambda x, layer: layer(x).mean((2, 3), keepdim), nn.Conv2d(4, channels, 1))

    cases = [
        (mean(5, True), (3, 4, 1, 3)),
        (mean(43, False), (2, 4, 17, 13)),
        (mean(20, True), (1, 4, 83, 91)),
    ]
    assert check(board, cases, seed, threads=(1, 3)).kernels.count("mean") == 3


@pytest.mark.parametrize(("board", "seed"), BOARDS_AND_SEEDS[:3])
def test_a_transposed_convolution_takes_its_norm_and_activation_before_the_shuffle(board, seed):
    head = nn.Sequential(
        nn.ConvTranspose2d(8, 6, 2, 2), batch_norm(6), nn.ReLU(), nn.ConvTranspose2d(6, 1, 2, 2), nn.Sigmoid()
    )
    names = check(board, [(head, (1, 8, 5, 7))], seed, threads=(2,)).kernels
    assert {name for name in names if "generic" in name} == {"generic_pixel_shuffle"}
