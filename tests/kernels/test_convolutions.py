"""Seeded property tests of the float convolutions, under random schedules, on 1 to 4 threads."""

import random

import numpy as np
import pytest
import torch
from scipy.fft import idctn
from torch import nn

from edgepack.graph.packed import Centres, Packed
from edgepack.models.coding import Coded
from edgepack.nn import BasisConv2d, LowRankConv2d, LowRankLinear
from tests.kernels.harness import BOARDS_AND_SEEDS, Lambda, batch_norm, check

CHANNELS = [1, 3, 4, 5, 8, 11, 12, 13, 16, 17, 24, 33, 48]
SIZES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 17]
ACTIVATIONS = [nn.Identity, nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU, lambda: nn.Hardtanh(-0.3, 0.7)]

pytestmark = pytest.mark.parametrize(("board", "seed"), BOARDS_AND_SEEDS)


def geometry(rng, kernels=(1, 2, 3, 3, 5), strides=(1, 1, 2, 3), dilations=(1, 1, 2)):
    """A layer's options, and an image large enough for them."""
    kernel, stride, dilation = (
        (rng.choice(each), rng.choice(each)) for each in (kernels, strides, dilations)
    )
    padding = tuple(rng.choice([0, k // 2, k // 2, k]) for k in kernel)
    size = [
        max(rng.choice(SIZES), d * (k - 1) + 1 - 2 * p)
        for k, d, p in zip(kernel, dilation, padding, strict=True)
    ]
    return {"kernel_size": kernel, "stride": stride, "padding": padding, "dilation": dilation}, size


def with_epilogue(rng, layer, channels, size):
    shape = (rng.choice([1, 1, 2]), channels, *size)
    out_shape = layer(torch.zeros(shape)).shape
    norm, activation = rng.choice([nn.Identity(), batch_norm(out_shape[1])]), rng.choice(ACTIVATIONS)()
    if rng.random() < 0.5:
        return nn.Sequential(layer, norm, activation), shape
    shortcut = torch.randn(out_shape)
    return Lambda(lambda x, layer, norm, act: act(norm(layer(x)) + shortcut), layer, norm, activation), shape


def test_direct_and_grouped(board, seed):
    rng, cases = random.Random(seed), []
    for groups in (1, 1, 1, 1, 1, 2, 3, 6):
        options, size = geometry(rng)
        channels, outputs = (groups * rng.choice(CHANNELS[: None if groups == 1 else 6]) for _ in range(2))
        layer = nn.Conv2d(channels, outputs, groups=groups, bias=rng.random() < 0.5, **options)
        cases.append(with_epilogue(rng, layer, channels, size))
    kernel, stride = rng.choice([(7, 2), (5, 2), (6, 2), (11, 4)])
    stem = nn.Conv2d(rng.choice([1, 3]), 20, kernel, stride, rng.randrange(4))
    cases.append((stem, (1, stem.in_channels, 21, 18)))
    cases.append((nn.Conv2d(70, 9, 3, padding=2, dilation=2), (1, 70, 4, 5)))
    cases.append(
        (nn.Sequential(nn.Linear(1030, 37), nn.ReLU(), nn.Linear(37, 5)), (rng.choice([1, 5]), 1030))
    )
    check(board, cases, seed)


def test_winograd(board, seed):
    rng, cases = random.Random(seed), []
    for kernel in [(3, 3)] * 5 + [(5, 5), (3, 1), (1, 3), (2, 7)]:
        groups = rng.choice([1, 1, 2])
        channels, outputs = groups * rng.choice(CHANNELS[2:]), groups * rng.choice(CHANNELS)
        padding = tuple(rng.choice([0, k // 2, k // 2, k - 1]) for k in kernel)
        size = [max(rng.choice(SIZES), k - 2 * p) for k, p in zip(kernel, padding, strict=True)]
        layer = nn.Conv2d(channels, outputs, kernel, padding=padding, groups=groups)
        cases.append(with_epilogue(rng, layer, channels, size))
    assert sum("winograd" in name for name in check(board, cases, seed).kernels) >= 5


def test_depthwise(board, seed):
    rng, cases = random.Random(seed), []
    for multiplier in (1, 1, 1, 1, 2):
        (options, size), channels = geometry(rng), rng.choice(CHANNELS[1:])
        layer = nn.Conv2d(channels, multiplier * channels, groups=channels, **options)
        cases.append(with_epilogue(rng, layer, channels, size))
    separable = nn.Sequential(nn.Conv2d(18, 18, 3, 2, 1, groups=18), nn.ReLU6(), nn.Conv2d(18, 7, 1))
    cases.append(with_epilogue(rng, separable, 18, (19, 37)))
    assert any("depthwise" in name and "+" in name for name in check(board, cases, seed).kernels)


def test_low_rank_and_basis(board, seed):
    rng, cases = random.Random(seed), []
    for form, plain in [
        ("spatial", True),
        ("spatial", True),
        ("spatial", False),
        ("channel", True),
        ("channel", False),
    ]:
        options, size = geometry(rng, (3,), (1,), (1,)) if plain else geometry(rng, (2, 3, 5))
        groups = rng.choice([1, 1, 2])
        channels, outputs = (groups * rng.choice(CHANNELS[4:]) for _ in range(2))
        layer = LowRankConv2d(
            channels, outputs, groups=groups, rank=rng.choice([1, 4, 5, 8]), form=form, **options
        )
        cases.append(with_epilogue(rng, layer, channels, size))
    for splits in (1, 2, 3):
        options, size = geometry(rng, (3,), (1,), (1,)) if splits < 3 else geometry(rng)
        channels, count = splits * rng.choice(CHANNELS[:9]), rng.choice(CHANNELS[:9])
        # Two of them read a slice of a deeper basis.
        basis = torch.randn(count, channels // splits + 5 * (splits % 2), *options["kernel_size"])
        options["basis"] = nn.Parameter(basis)
        layer = BasisConv2d(channels, rng.choice(CHANNELS), splits=splits, basis_size=count, **options)
        cases.append(with_epilogue(rng, layer, channels, size))
    cases.append((LowRankLinear(50, 21, rank=7), (3, 50)))
    built = check(board, cases, seed)
    assert sum("+" in name for name in built.kernels) == len(cases)


def test_transposed(board, seed):
    rng, cases = random.Random(seed), []
    for groups in (1, 1, 2):
        options, size = geometry(rng, (2, 3, 4), (1, 2, 2, 3))
        options["padding"] = tuple(rng.choice([0, (k - 1) // 2]) for k in options["kernel_size"])
        extra = tuple(rng.randrange(stride) for stride in options["stride"])
        channels, outputs = (groups * rng.choice(CHANNELS[:7]) for _ in range(2))
        layer = nn.ConvTranspose2d(channels, outputs, groups=groups, output_padding=extra, **options)
        cases.append(with_epilogue(rng, layer, channels, size))
    check(board, cases, seed)


def test_filters_with_a_sparse_dct_run_in_the_frequency_domain(board, seed, monkeypatch):
    monkeypatch.setattr("edgepack.kernels.schedules._SPECIAL_MARGIN", 1)
    rng, cases, coded = random.Random(seed), [], []
    for kernel, density, centres in [
        ((3, 3), 0.01, 0),
        ((3, 3), 0.003, 3),
        ((5, 3), 0.005, 0),
        ((3, 3), 0.6, 0),
    ]:
        channels, outputs = rng.choice([61, 64]), rng.choice([190, 201])
        layer = nn.Conv2d(channels, outputs, kernel, padding=rng.choice([0, 1, 2]))
        qvalues = (20 * torch.randn_like(layer.weight)).int() * (torch.rand_like(layer.weight) < density)
        qvalues[3] = 0
        step = float(
            np.float32(0.05 / (density * qvalues[0].numel()) ** 0.5)
        )  # For the clamp that may follow.
        spectra, shared = qvalues * step, None
        if centres:  # Most kernels have the one that is zero.
            table = torch.randn(centres, *kernel) * torch.arange(centres).view(-1, 1, 1)
            indices = torch.randint(centres, qvalues.shape[:2]) * (torch.rand(qvalues.shape[:2]) < 0.05)
            spectra, shared = spectra + table[indices] / 8, Centres(table, indices, 1 / 8)
        layer.weight.data = torch.from_numpy(idctn(spectra.numpy(), axes=(2, 3), norm="ortho"))
        coded.append((layer.weight.data, Coded("dct", Packed(qvalues, step, shared).streams())))
        cases.append(with_epilogue(rng, layer, channels, (rng.randint(9, 13), rng.randint(9, 17))))
    built = check(board, cases, threads=[1, 3], coded=coded)
    *sparse, dense = ("dct_sparse" in name for name in built.kernels if name.startswith("conv"))
    assert sum(sparse) >= 2 and not dense  # On a small map, Winograd may be ahead at any density.
    assert any(conv.dct_centres for step in built.network.steps for conv in convs_of(step)) == sparse[1]


def convs_of(step):
    return [stage.conv for stage in getattr(step.kernel, "stages", ()) if hasattr(stage, "conv")]
