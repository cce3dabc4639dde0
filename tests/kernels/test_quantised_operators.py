"""Everything on int8 but convolutions, bit for bit."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.harness import BOARDS, BOARDS_AND_SEEDS, Lambda, check_int8


def operators(rng):
    def q(x, scale=None):
        return torch.ops.edgepack.quantise(x, scale or rng.uniform(0.02, 0.06), rng.randint(-128, 127))

    def gate(x):
        return torch.ops.edgepack.quantise(
            F.hardsigmoid(q(x.mean((2, 3), keepdim=True), 0.004)), 1 / 255, -128
        )

    def image(x):
        """Return int8 in the layout that a convolution leaves."""
        return F.interpolate(q(x), scale_factor=(1, 2))

    return [
        q,
        image,
        lambda x: q(F.silu(image(x))),
        lambda x: q((y := q(x)) * F.relu6(y + 3) / 6),
        lambda x: q(F.relu6((y := image(x)) + q(y.tanh()))),
        lambda x: q((y := q(x)) - q(y.abs())),
        lambda x: q((y := image(x)) * gate(y)),
        lambda x: q(gate(y := image(x)) + y),
        lambda x: q((y := image(x)) * q(y.sigmoid(), 0.005)),
        lambda x: q(image(x).mean((2, 3)), 0.01),
        lambda x: q(torch.cat([y := image(x), q(y.sigmoid()), y.relu()], 1)),
        lambda x: torch.cat([q(100 * (y := image(x)), 4.0), q(y.sigmoid(), 1 / 255)], 1),
        lambda x: F.pad(image(x)[:, :, ::2, ::2], (0, 0, 0, 0, 3, 5)),
        lambda x: F.pad(image(x), (1, 2, 2, 0)),
        lambda x: F.pad(image(x), (1, 1, 1, 0), "replicate"),
        lambda x: image(x).flatten(1),
        lambda x: image(x).permute(0, 2, 3, 1),
        lambda x: F.adaptive_max_pool2d(image(x), 1),
        lambda x: F.pixel_shuffle(torch.cat([image(x)] * 4, 1), 2),
        lambda x: F.pixel_unshuffle(F.interpolate(q(x), scale_factor=2), 2),
        lambda x: q(F.interpolate(x, scale_factor=2)),
        lambda x: q(
            F.interpolate(q(x), (rng.randint(1, 30), 9), mode="bilinear", align_corners=rng.random() < 0.5)
        ),
    ]


@pytest.mark.parametrize(("board", "seed"), BOARDS_AND_SEEDS)
def test_operators_on_int8(board, seed):
    rng = random.Random(seed)

    def shape():
        size = rng.choice([(1, 1), (2, 3), (7, 7), (19, 23)])
        return rng.choice([1, 1, 2]), rng.choice([1, 3, 5, 16, 24, 70]), *size

    cases = [(Lambda(each), shape()) for each in operators(rng)]
    if seed < len(BOARDS):  # The quick tests share the cases out.
        check_int8(board, cases[seed :: len(BOARDS)], quantise=False)
        return
    built = check_int8(board, cases, quantise=False)
    assert {"table", "add", "mul", "mul_by_channel", "mean", "bilinear"} <= set(built.kernels)
