"""Half precision: the method, the kernels that compute in it or widen it, and the check."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import edgepack
from edgepack.compiler.verify import verify
from edgepack.methods.api import compress_with_plan
from edgepack.nn import BasisConv2d, LowRankConv2d
from edgepack.util.dtype import FLOAT16
from edgepack.util.errors import EdgepackError
from tests.compiler.test_int8 import network
from tests.kernels.harness import Built, Lambda, batch_norm, check

slow = pytest.mark.slow


def halved(module, shape):
    return edgepack.compress(module.eval(), "fp16", example_input=torch.randn(shape), plain=True), shape


def layers(rng, count):
    def layer():
        inputs, outputs = rng.choice([3, 5, 12, 16, 40, 70]), rng.choice([4, 9, 16, 24, 50])
        kernel, stride = rng.choice([1, 3, 3, 5]), rng.choice([1, 1, 2])
        window = kernel, stride, kernel // 2
        conv = rng.choice(
            [
                nn.Conv2d(inputs, outputs, *window),
                nn.Conv2d(inputs, outputs, 3, padding=1),
                nn.Conv2d(inputs, inputs, *window, groups=inputs),
                LowRankConv2d(inputs, outputs, 3, 1, 1, rank=rng.randint(4, 20), form="spatial"),
                BasisConv2d(inputs, outputs, 3, 1, 1, splits=2 - inputs % 2, basis_size=rng.randint(2, 9)),
            ]
        )
        after = rng.choice([nn.ReLU(), nn.ReLU6(), nn.SiLU(), nn.MaxPool2d(3, 2, 1), nn.Identity()])
        shape = 1, inputs, rng.randint(3, 17), rng.randint(3, 17)
        return halved(nn.Sequential(conv, batch_norm(conv.out_channels), after), shape)

    return [layer() for _ in range(count)]


@pytest.mark.parametrize(
    ("board", "seed"),
    [
        ("pi5", 0),
        ("odroid", 1),
        *(
            pytest.param(board, seed, marks=slow)
            for seed, board in enumerate(["pi5", "host", "pi5", "pi3"] * 2, 2)
        ),
    ],
)
def test_random_layers_match_pytorch(board, seed):
    torch.manual_seed(seed)
    cases = layers(random.Random(seed), 8 if board == "pi5" else 4)
    built = check(board, cases, seed, tolerance=0.02 if board == "pi5" else 1e-4, threads=(1, 3))
    types = {step.dtype for step in built.network.steps if step.kind == "conv"}
    assert (types == {FLOAT16}) == (board == "pi5")


@pytest.mark.parametrize(
    ("board", "seed"),
    [
        pytest.param(board, seed, marks=slow)
        for seed, board in enumerate(["pi5", "pi5", "host", "pi4", "pi2"])
    ],
)
def test_a_network_of_every_block_matches_pytorch(board, seed):
    check(board, [halved(*network(seed))], seed or None, 0.02 if board == "pi5" else 1e-4, threads=(4,))


def residual_network():
    branch = nn.Sequential(nn.Conv2d(48, 48, 3, padding=1), nn.ReLU(), nn.Conv2d(48, 48, 3, padding=1))
    block = Lambda(lambda x, branch: torch.relu(x + branch(x)), branch)
    parts = nn.Conv2d(3, 48, 3), nn.MaxPool2d(2), block, nn.Flatten(), nn.Linear(48 * 16, 100)
    return nn.Sequential(*parts), (1, 3, 10, 10)


def test_maps_stay_in_halves_and_the_check_still_finds_a_fault():
    module, shape = halved(*residual_network())
    built, x = Built("pi5", module, [shape]), torch.randn(shape).numpy()
    assert [name for name in built.kernels if "halves" in name] == ["round_to_halves", "widen_halves"]
    (y,) = built.run([x]).outputs
    verify(built.model, [x], [y], in_halves=True)
    with pytest.raises(EdgepackError, match="differs"):
        verify(built.model, [x], [y])
    with pytest.raises(EdgepackError, match="differs"):
        verify(built.model, [x], [y + 0.1 * np.abs(y).max() * (np.arange(100) == 7)], in_halves=True)


def test_elsewhere_the_program_holds_halves(tmp_path):
    module, shape = residual_network()
    edgepack.save(halved(module, shape)[0], tmp_path / "half.epk", torch.randn(shape))
    bundle = edgepack.build(tmp_path / "half.epk", "host", tmp_path / "built", library=False)
    assert bundle.manifest.weight_bytes < 2.2 * sum(each.numel() for each in module.parameters())


def test_a_layer_whose_values_do_not_fit_stays_float32(tmp_path):
    module = nn.Sequential(*(nn.Conv2d(8, 8, 1, bias=False) for _ in range(6)))
    for layer, gain in zip(module, (1, 1e4, 1e-4, 1, 1e-7, 1e7), strict=True):
        layer.weight.data = gain * torch.eye(8)[:, :, None, None]
    np.savez(tmp_path / "x.npz", x=np.random.default_rng(0).standard_normal((40, 8, 4, 4), np.float32))
    options = {"shape": (1, 8, 4, 4), "data": tmp_path / "x.npz"}
    plan = compress_with_plan(module, "fp16", **options).plan
    assert [row.form for row in plan.layers] == ["fp16", "dense", "dense", "fp16", "dense", "dense"]
    for row, words in zip(
        plan.layers, ("", "overflow", "overflow", "", "too small", "overflow"), strict=True
    ):
        assert words in (row.reason or "")
    replayed = compress_with_plan(module, "fp16", plan=plan, **options).plan
    assert [row.form for row in replayed.layers] == [row.form for row in plan.layers]
