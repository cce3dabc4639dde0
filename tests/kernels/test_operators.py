"""Pooling, layout kernels and the generic rule, against PyTorch."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.kernels.harness import BOARDS, BOARDS_AND_SEEDS, Branches, Built, Lambda, batch_norm, check

everywhere = pytest.mark.parametrize("board", BOARDS)


def on_image(function, *modules, shape=(2, 6, 5, 7)):
    """After a convolution whose output is needed twice, so that the operator runs alone and channels-last."""

    def forward(x, conv, *modules):
        y = conv(x)
        return function(y, *modules) + y.sum() * 0

    return Lambda(forward, nn.Conv2d(shape[1], shape[1], 1), *modules), shape


def in_both_layouts(functions):
    return [case for function in functions for case in (on_image(function), (Lambda(function), (2, 6, 5, 7)))]


@pytest.mark.parametrize(("board", "seed"), BOARDS_AND_SEEDS)
def test_pooling(board, seed):
    rng, cases = random.Random(seed), []
    for i in range(8):
        kernel = (rng.choice([1, 2, 3, 5]), rng.choice([2, 3, 5]))
        options = {"stride": rng.choice([1, 2, 3]), "ceil_mode": rng.random() < 0.5}
        options["padding"] = tuple(rng.choice([0, k // 2]) for k in kernel)
        if i % 2:
            # All-negative input shows a maximum that lets the padding in.
            pool = nn.MaxPool2d(kernel, dilation=rng.choice([1, 2]), **options)
            layer = Lambda(lambda x, pool: pool(-x.abs() - 1), pool)
        else:
            divisor = rng.choice([None, None, 5])
            layer = nn.AvgPool2d(
                kernel, count_include_pad=rng.random() < 0.5, divisor_override=divisor, **options
            )
        cases.append(
            (layer, (rng.choice([1, 2]), rng.choice([3, 16, 21]), rng.randint(9, 12), rng.randint(9, 30)))
        )
    for size in (1, (2, 3), (5, 4), (7, 10)):
        cases += [(rng.choice([nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d])(size), (2, 5, 6, 9))]
    check(board, cases)


@everywhere
def test_activations(board):
    layers = [nn.Sigmoid(), nn.SiLU(), nn.Tanh(), nn.Hardswish(), nn.Hardsigmoid(), nn.Mish(), nn.GELU()]
    layers += [
        nn.GELU("tanh"),
        nn.ELU(0.7),
        nn.LeakyReLU(0.1),
        nn.LeakyReLU(3),
        nn.Softplus(2, 5),
        nn.PReLU(16),
    ]
    functions = [torch.erf, lambda x: x.clamp(max=20).exp(), lambda x: (x.abs() + 2).log().sqrt() ** 1.3]
    functions += [lambda x: (x.abs() + 1) ** -0.75 + x**3, lambda x: torch.tanh(torch.sigmoid(F.gelu(x)) - x)]
    cases = [(layer, (64, 16)) for layer in (*layers, *map(Lambda, functions))]
    for scale in (1e-3, 1, 100):
        check(board, cases, tolerance=2e-6, threads=[1], scale=scale)


@everywhere
def test_arithmetic_and_reductions(board):
    row, plane = torch.randn(7), torch.randn(6, 1, 1)
    functions = [
        lambda x: torch.maximum(1 - x * row, x / (plane.abs() + 1)) / 3,
        lambda x: x * x.mean((2, 3), keepdim=True).sigmoid() - x.amax(1, keepdim=True),
        lambda x: x.amin(2, keepdim=True).expand(2, 6, 5, 7).sum((0, 3)),
        lambda x: x.softmax(1) + x.log_softmax(-1),
        lambda x: x.flatten(2) @ x.flatten(2).transpose(1, 2) @ plane.flatten(),
    ]
    cases = in_both_layouts(functions)
    cases += [on_image(lambda x, gate: x * gate(x).sigmoid(), nn.Conv2d(6, 1, 3, padding=1))]
    cases += [on_image(lambda x, norm: norm(x).relu(), norm) for norm in (batch_norm(6), nn.GroupNorm(2, 6))]
    cases += [(Lambda(lambda x: (x.softmax(1) * 2).sum(2)), (1, 21, 40, 48))]
    cases += [on_image(lambda x, norm: norm(x), nn.LocalResponseNorm(size, alpha=1)) for size in (4, 5)]
    cases += [(Lambda(lambda x: x.softmax(2) - x.mean((0, 2), keepdim=True)), (3, 5, 96))]
    check(board, cases, threads=[1, 3])


@everywhere
def test_moving_data(board):
    functions = [
        lambda x: torch.cat([x[:, 1:4], x, F.pad(x[:, ::2], (0, 0, 0, 0, 2, 1))], 1),
        lambda x: torch.cat([x[:, :, 1::2], x[:1].expand(2, 6, 5, 7)], 2)[..., 2:],
        lambda x: F.pad(x, (1, -2, 0, 3), value=1.5) + F.pad(x, (2, 3, 1, 2), "reflect")[..., :6],
        lambda x: F.pad(x, (2, 1, 0, 3), "replicate") * F.pad(x, (1, 2, 2, 1), "circular"),
        lambda x: x.permute(0, 2, 3, 1).reshape(2, -1, 3),
    ]
    cases = in_both_layouts(functions)
    cases += [
        on_image(
            lambda x: F.channel_shuffle(torch.cat([x, x * 2], 1), 2).chunk(2, 1)[1], shape=(1, 58, 3, 3)
        ),
        on_image(lambda x: F.pixel_shuffle(x, 2), shape=(2, 12, 3, 5)),
        on_image(lambda x: F.pixel_unshuffle(x, 3), shape=(2, 5, 6, 9)),
        on_image(lambda x: F.interpolate(x, scale_factor=1.7)),
        on_image(lambda x: F.interpolate(x, (11, 4), mode="nearest-exact")),
        on_image(lambda x: F.interpolate(x, scale_factor=2.3, mode="bilinear")),
        on_image(lambda x: F.interpolate(x, (3, 15), mode="bilinear", align_corners=True)),
        on_image(lambda x: F.interpolate(x, scale_factor=1.7, mode="bicubic")),
        on_image(lambda x: F.interpolate(x, (3, 15), mode="bicubic", align_corners=True)),
        on_image(lambda x, mix: mix(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.Linear(6, 16)),
        (nn.Conv2d(4, 5, 3, padding=(1, 2), padding_mode="reflect"), (1, 4, 6, 7)),
        (nn.Linear(7, 5), (2, 3, 7)),
        (nn.Identity(), (2, 3)),
    ]
    check(board, cases, threads=[1, 3])


@pytest.mark.parametrize("board", ["pi4", "odroid"])
def test_the_generic_rule_gives_vector_code(board):
    """LLVM vectorises a scalar loop for AArch64 by itself, but not for ARMv7."""
    limits = {nn.ReLU(): 1.5, nn.SiLU(): 18, nn.Softmax(1): 26}
    shapes = [(64, 64)] * len(limits)
    built = Built(board, Branches(list(limits)), shapes)
    counts = built.run([torch.randn(shape) for shape in shapes], count=True).kernel_counts
    for layer, count in zip(limits, counts, strict=True):
        assert count.instructions / 4096 < limits[layer], layer
