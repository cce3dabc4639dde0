"""Every reduction at ten times its usual length or more, against float64."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from edgepack.compiler.verify import verify
from tests.kernels.harness import BOARDS, Branches, Built, Lambda, check

VGA, FULL_HD = (480, 640), (1080, 1920)


def flat(layer):
    """With equal weights every product rounds the same way, which is the worst case."""
    nn.init.constant_(layer.weight, 1.1 / layer.weight[0].numel())
    return layer


def errors(board, cases, fill):
    """For each case, the program's error and float32 PyTorch's, as shares of the largest output."""
    modules, shapes = zip(*cases, strict=True)
    built, inputs = Built(board, Branches(modules), shapes), [fill(shape) for shape in shapes]
    outputs = built.run(inputs, threads=2).outputs
    verify(built.model, [x.numpy() for x in inputs], outputs)
    with torch.no_grad():
        for module, x, got in zip(modules, inputs, outputs, strict=True):
            exact = copy.deepcopy(module).double()(x.double()).numpy()
            yield [np.abs(y - exact).max() / np.abs(exact).max() for y in (got, module(x).numpy())]


@pytest.mark.parametrize("board", BOARDS)
def test_sums_of_a_flat_map(board):
    cases = [
        (nn.AdaptiveAvgPool2d(1), (1, 3, *VGA)),
        (nn.AdaptiveAvgPool2d(1), (1, 8, 112, 112)),
        (nn.AdaptiveAvgPool2d((2, 3)), (1, 3, 251, 331)),
        (nn.AvgPool2d((120, 20)), (1, 3, 240, 40)),
        (Lambda(lambda x: x.mean()), (1, 1, *FULL_HD)),
        (Lambda(lambda x: x.sum(1)), (2, 100_003)),
        (Lambda(lambda x: x.sum((0, 2))), (331, 3, 257)),
        (Lambda(lambda x: torch.cat([x, x[:, :1] * 2], 1).softmax(1)), (1, 100_000)),
    ]
    assert max(ours for ours, _ in errors(board, cases, lambda shape: torch.full(shape, 0.7))) < 2e-6


@pytest.mark.parametrize("board", BOARDS)
def test_products_of_a_flat_map(board):
    cases = [
        (flat(nn.Linear(250_880, 3)), (1, 250_880)),
        (flat(nn.Conv2d(1024, 4, 7, stride=2)), (1, 1024, 7, 9)),
        (flat(nn.Conv2d(4, 4, (101, 51), groups=4)), (1, 4, 101, 52)),
        (Lambda(lambda x: x @ x.transpose(0, 1)), (3, 100_003)),
    ]
    assert max(ours for ours, _ in errors(board, cases, lambda shape: torch.full(shape, 0.7))) < 1e-5


@pytest.mark.parametrize("size", [VGA, pytest.param(FULL_HD, marks=pytest.mark.slow)])
@pytest.mark.parametrize("board", BOARDS)
def test_normalising_a_picture_with_little_contrast(board, size):
    layers = [nn.InstanceNorm2d(2), nn.GroupNorm(1, 2), nn.LayerNorm(size)]
    cases = [(layer, (1, 2, *size)) for layer in layers]
    for ours, theirs in errors(board, cases, lambda shape: 0.7 + torch.rand(shape) / 10):
        assert ours < max(5 * theirs, 3e-6)


@pytest.mark.parametrize("board", BOARDS)
def test_blocks_cover_each_term_once(board):
    with_epilogue = Lambda(lambda x, conv: (conv(x) + x[:, :20]).relu(), nn.Conv2d(2500, 20, 1))
    cases = [
        (with_epilogue, (1, 2500, 3, 5)),
        (nn.Conv2d(601, 10, (2, 3), stride=2, dilation=(1, 2), padding=1), (2, 601, 4, 9)),
        (nn.Conv2d(2400, 8, (3, 1), padding=(1, 0)), (1, 2400, 8, 2)),
        (nn.Conv2d(5, 5, 13, groups=5, padding=6), (1, 5, 9, 14)),
        (nn.AvgPool2d(13, 2, 5, count_include_pad=False), (1, 5, 15, 19)),
        (nn.AdaptiveAvgPool2d((2, 3)), (2, 5, 37, 41)),
        (Lambda(lambda x: x.sigmoid().sum((1, 3))), (2, 67, 3, 74)),
        (Lambda(lambda x: x @ x.transpose(1, 2)), (2, 3, 1031)),
    ]
    check(board, cases, schedule_seed=0, threads=[3])
