"""Inverted residuals as one kernel, against PyTorch, under random schedules and on 1 to 4 threads."""

import random

import pytest
from torch import nn

from edgepack.compiler import joining
from edgepack.kernels import bottleneck
from edgepack.kernels.bottleneck import Bottleneck
from edgepack.kernels.schedules import ranked_schedules
from tests.kernels.harness import BOARDS_AND_SEEDS, batch_norm, check
from tests.kernels.test_convolutions import ACTIVATIONS, CHANNELS, geometry, with_epilogue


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
    assert any(kernel.chunks > 1 for kernel in fused)
