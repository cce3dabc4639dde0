"""Winograd's kernels: floats against PyTorch, integers against their definition, and what they store."""

import random

import pytest
import torch
from torch import nn

from edgepack.compiler.lowering import lower
from edgepack.compiler.tuning import Tuning
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.core import Core
from edgepack.kernels import schedules
from edgepack.models.sources import open_model
from edgepack.nn import BasisConv2d, LowRankConv2d
from edgepack.util.dtype import INT8
from tests.kernels.harness import BOARDS, BOARDS_AND_SEEDS, Lambda, check, check_int8
from tests.kernels.test_convolutions import with_epilogue

ONE_QUICK = [BOARDS[0], *(pytest.param(each, marks=pytest.mark.slow) for each in BOARDS[1:])]


@pytest.fixture
def only(monkeypatch):
    def keep(*names):
        monkeypatch.setattr(schedules, "FAMILIES", {name: schedules.FAMILIES[name] for name in names})
        schedules.ranked_schedules.cache_clear()

    yield keep
    schedules.ranked_schedules.cache_clear()


def layers(rng, kernels, groups=(1, 1, 2)):
    """With several blocks of channels, ragged panels, and rows that are long enough to be cut into parts."""
    for kernel in kernels:
        count = rng.choice(groups)
        channels, outputs = (count * rng.choice([4, 13, 16, 24, 40, 72]) for _ in range(2))
        padding = tuple(rng.choice([0, k // 2, k // 2, k - 1]) for k in kernel)
        size = [max(rng.choice([1, 4, 7, 9, 14]), k - 2 * p) for k, p in zip(kernel, padding, strict=True)]
        yield nn.Conv2d(channels, outputs, kernel, padding=padding, groups=count), size
    yield nn.Conv2d(8, 16, 3, padding=1), (2, rng.randrange(90, 110))


@pytest.mark.parametrize(("board", "seed"), BOARDS_AND_SEEDS)
def test_floats_from_compact_filters(board, seed, only):
    only("winograd_compact")
    rng = random.Random(seed)
    cases = layers(rng, [(3, 3), (3, 3), (4, 5), rng.choice([(3, 1), (1, 3)])])
    check(
        board,
        [with_epilogue(rng, each, each.in_channels, size) for each, size in cases],
        seed,
        threads=(1, 3, 4),
    )


def qvalues(x, scale=0.03, zero=-9):
    return torch.ops.edgepack.quantise(x, scale, zero)


@pytest.mark.parametrize(("board", "seed"), BOARDS_AND_SEEDS)
def test_integers_are_exact(board, seed, only):
    """As int8, with a residual, and as float32."""
    only("winograd_compact")
    rng, cases = random.Random(seed), []
    for layer, size in layers(rng, [(3, 3), (4, 4)]):
        finish = rng.choice([qvalues, lambda y: qvalues(y.relu()), lambda y: y])
        cases.append((Lambda(lambda x, conv, f=finish: f(conv(x)), layer), (1, layer.in_channels, *size)))
    shape = (2, 24, rng.randint(1, 14), rng.randint(1, 14))
    for layer in (
        nn.Conv2d(24, 24, 3, padding=1),
        LowRankConv2d(24, 24, 3, padding=1, rank=19, form="spatial"),
    ):
        cases.append((Lambda(lambda x, conv: qvalues(conv(y := qvalues(x, zero=21)) + y), layer), shape))
    built = check_int8(board, cases, seed)
    assert sum("winograd" in step.kernel.name and step.dtype == INT8 for step in built.network.steps) == 5


@pytest.mark.parametrize("board", ONE_QUICK)
def test_the_largest_sums_are_exact_or_take_a_smaller_tile(board, only):
    """Every weight is 127 or -127, and every input 255 from the zero point: 115 channels stay below 2^25."""
    only("winograd_compact")
    cases = []
    for channels in (115, 116):
        layer = nn.Conv2d(channels, 16, 3, bias=False)
        layer.weight.data[:8], layer.weight.data[8:] = 1, -1
        layer.weight.data[15] = torch.tensor([[1, -1, 1], [-1, 1, -1], [1, -1, 1]])
        cases.append((Lambda(lambda x, conv: conv(qvalues(x, zero=-128)), layer), (1, channels, 18, 18)))
    names = [name for name in check_int8(board, cases).kernels if "winograd" in name]
    assert ["winograd4x4" in name for name in names] == [True, False]


@pytest.mark.parametrize("board", ONE_QUICK)
def test_a_shared_basis_is_in_the_program_once(board):
    basis = nn.Parameter(torch.randn(48, 32, 3, 3) / 16)
    options = {"kernel_size": 3, "padding": 1, "basis_size": 48, "basis": basis}
    module = nn.Sequential(
        BasisConv2d(16, 32, splits=1, **options),
        BasisConv2d(32, 64, splits=1, stride=2, **options),
        BasisConv2d(64, 8, splits=2, **options),
    )
    built = check(board, [(module, (1, 16, 12, 12))], threads=[4])
    assert {"winograd" in name for name in built.kernels if "+" in name} == {True, False}
    assert sum(array.size >= basis.numel() for _, array in built.program.weights) == 1


@pytest.mark.parametrize(
    "board",
    [
        "pi4",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("pi3", "pi5", "odroid", "pi2", "host")),
    ],
)
def test_a_large_network_stays_near_the_size_of_its_weights(board):
    model, core = open_model("resnet18"), Core.of(load_profile(board))
    stored = sum(step.kernel.work.weight_bytes for step in lower(model.graph, core, Tuning(core, {})).steps)
    assert 0.99 < stored / sum(each.nbytes for each in model.module.parameters()) < 1.49
