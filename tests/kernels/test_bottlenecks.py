"""Inverted residuals as one kernel, against PyTorch, under random schedules and on 1 to 4 threads."""

import random

import pytest
import torch
from torch import nn

from edgepack.compiler import joining
from edgepack.compiler.verify import verify
from edgepack.kernels.bottleneck import kernel as bottleneck
from edgepack.kernels.bottleneck.kernel import Bottleneck
from edgepack.kernels.schedules import ranked_schedules
from tests.kernels import harness
from tests.kernels.harness import (
    BOARDS,
    BOARDS_AND_SEEDS,
    Branches,
    Built,
    Lambda,
    batch_norm,
    check,
    check_int8,
)
from tests.kernels.test_convolutions import ACTIVATIONS, CHANNELS, geometry, with_epilogue
from tests.kernels.test_windows import WITH_DOTS, in_int8


@pytest.fixture
def always_fused(monkeypatch):
    """With chunks so small that small layers have several."""
    monkeypatch.setattr(joining, "fusing_pays", lambda *_: True)
    monkeypatch.setattr(bottleneck, "_MIDDLE_SHARE", 0)
    yield
    ranked_schedules.cache_clear()
    bottleneck._expansion.cache_clear()


def block(rng, first, options, outputs):
    wide = first.out_channels
    layers = [
        first,
        batch_norm(wide),
        rng.choice(ACTIVATIONS)(),
        nn.Conv2d(wide, wide, groups=wide, **options),
    ]
    last = [rng.choice(ACTIVATIONS)(), nn.Conv2d(wide, outputs, 1)] if outputs else []
    return nn.Sequential(*layers, *last)


@pytest.mark.parametrize(("board", "seed"), BOARDS_AND_SEEDS)
def test_any_geometry(board, seed, always_fused):
    rng, cases = random.Random(seed), []
    for wide, outputs in [(18, 5), (203, 24), (150, 33), (45, None)]:
        (options, size), channels = geometry(rng), rng.choice(CHANNELS[:9])
        cases.append(
            with_epilogue(rng, block(rng, nn.Conv2d(channels, wide, 1), options, outputs), channels, size)
        )
    options = {"kernel_size": 3, "stride": rng.choice([1, 2]), "padding": 1}
    cases.append(with_epilogue(rng, block(rng, nn.Conv2d(3, 30, 3, 2, 1), options, 16), 3, (23, 41)))
    cases.append((nn.Conv2d(6, 6, 3, padding=1, groups=6), (1, 6, 1, 40)))
    kernels = [step.kernel for step in check(board, cases, seed).network.steps]
    fused = [kernel for kernel in kernels if isinstance(kernel, Bottleneck)]
    assert len(fused) == len(cases) - 1
    assert any(kernel.rows < kernel.height for kernel in fused)
    if seed < len(BOARDS):  # Further seeds may draw only strips that need no chunks.
        assert any(kernel.chunks > 1 for kernel in fused)


@pytest.mark.parametrize(("board", "seed"), WITH_DOTS)
def test_int8(board, seed, always_fused):
    rng, cases = random.Random(seed), []
    for wide, outputs in [(18, 5), (75, None), (40, 24)]:
        (options, size), channels = geometry(rng), rng.choice(CHANNELS[:9])
        layers = block(rng, nn.Conv2d(channels, wide, 1), options, outputs)
        cases.append(in_int8((layers, (rng.choice([1, 2]), channels, *size))))
    options = {"kernel_size": 3, "padding": 1}
    residual = Lambda(lambda x, layers: x + layers(x), block(rng, nn.Conv2d(12, 72, 1), options, 12))
    cases.append(in_int8((residual, (1, 12, 14, 9))))
    cases.append((block(rng, nn.Conv2d(3, 30, 3, 2, 1), options, 16), (1, 3, 23, 41)))
    kernels = [step.kernel for step in check_int8(board, cases, seed).network.steps]
    assert sum(isinstance(kernel, Bottleneck) for kernel in kernels) == len(cases)


@pytest.mark.parametrize(("board", "seed"), WITH_DOTS)
def test_float32_depthwise_layers_between_int8_ones(board, seed, always_fused):
    rng, blocks, inputs = random.Random(seed), [], []
    torch.manual_seed(seed)
    for first in (nn.Conv2d(3, 18, 3, 2, 1), nn.Conv2d(9, 45, 1), nn.Conv2d(8, 24, 1)):
        options, size = geometry(rng) if blocks else ({"kernel_size": 3, "padding": 1}, (23, 41))
        blocks.append(block(rng, first, options, 5))
        # The input's zero point is far from 0, which the depthwise layer must not take for its padding.
        inputs.append(torch.rand(rng.choice([1, 2]), first.in_channels, *size) - 0.1)
    kept = ["branches.0.3", "branches.1.3", "branches.2.0", "branches.2.3"]
    built = Built(board, harness.in_int8(Branches(blocks), inputs, kept), [x.shape for x in inputs], seed)
    fused = [step.kernel for step in built.network.steps if isinstance(step.kernel, Bottleneck)]
    assert [kernel.is_mixed for kernel in fused] == [True, True, False]
    assert all(kernel.name.endswith("quantise") for kernel in fused)
    for threads in (1, 3):
        result = built.run(inputs, threads)
        verify(built.model, [x.numpy() for x in inputs], result.outputs, result.trace, False)
