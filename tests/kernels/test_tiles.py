"""The register tiles: right in every order that a core gives them, and as quick as they claim."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest
from torch import nn

from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.core import Core
from edgepack.kernels.codegen.instruction import Loop
from edgepack.kernels.gemm.neon import microkernel, tile_code
from edgepack.kernels.gemm.product import tile_shapes
from edgepack.kernels.gemm.tile import Tile
from tests.kernels.harness import Built, Lambda, check

IN_ORDER = ["pi3", "pi3-32bit", "pi2"]


def executed(code, mnemonic):
    return sum(
        each.count * executed(each.body, mnemonic) if isinstance(each, Loop) else mnemonic in each
        for each in code
    )


@pytest.mark.parametrize("board", ["pi4", "odroid", *IN_ORDER])
def test_every_product_is_made_once_and_llvm_learns_of_every_register(board):
    core, rng = Core.of(load_profile(board)), random.Random(0)
    for rows, vectors in rng.sample(tile_shapes(core), 10):
        taps = rng.choice([(), ((3, 70_000),), ((2, 96), (3, 5))])
        tile = Tile(rows, vectors, rng.choice([3, 18, 70]), taps, rng.choice([3, 8, 70_001]), 40)
        tile = replace(tile, bias=rng.random() < 0.5, residual=rng.random() < 0.5, fetch=rng.choice([0, 100]))
        code = tile_code(core, tile)
        assert executed(code, "mla") + executed(code, "mul") == rows * vectors * tile.depth
        text, constraints = re.search(r'sideeffect "(.*)", "(.*)"', microkernel(core, tile)[1]).groups()
        assert {*re.findall(r"\b(?:[xr]\d+|lr)\b", text)} <= {*re.findall(r"\{(\w+)\}", constraints)}


def added(channels, *options, **named):
    conv = nn.Conv2d(channels, *options, **named)
    return Lambda(lambda x, conv: nn.functional.relu6(conv(x) + x[:, : conv.out_channels]), conv)


@pytest.mark.parametrize(
    ("board", "seed"),
    [
        ("pi3", 0),
        *(
            pytest.param(board, seed, marks=pytest.mark.slow)
            for seed, board in enumerate([*IN_ORDER, "pi4", "odroid", "host"], start=1)
        ),
    ],
)
def test_loops_blocks_and_strides(board, seed):
    cases = [
        (nn.Conv2d(3, 20, 7, 2, 3), (1, 3, 9, 23)),
        (added(43, 24, 1), (1, 43, 5, 5)),
        (added(790, 28, 1), (1, 790, 3, 5)),
        (nn.Conv2d(150, 24, 3, 2, 1), (1, 150, 5, 17)),
        (added(60, 16, 3, padding=2, dilation=2), (1, 60, 4, 7)),
        (nn.Conv2d(75, 12, 3, padding=1), (1, 75, 8, 8)),
    ]
    check(board, cases, schedule_seed=seed, threads=[3])


@pytest.mark.parametrize(("board", "share"), [("pi3", 0.75), ("pi3-32bit", 0.65), ("odroid", 0.95)])
def test_a_product_nears_the_peak_and_takes_the_cycles_that_were_predicted(board, share):
    shape = (1, 128, 12, 28)
    built = Built(board, nn.Conv2d(128, 96, 1), [shape])
    counts = built.run([np.zeros(shape)], count=True).kernel_counts
    cycles = counts[[name.startswith("conv") for name in built.kernels].index(True)].usage.cycles
    (stage,) = next(step.kernel.stages for step in built.network.steps if step.kernel.name.startswith("conv"))
    assert stage.gemm.arithmetic(12 * 28) / cycles > share
    assert stage.gemm.cycles(12 * 28) == pytest.approx(cycles, rel=0.05)
