"""Splits, concatenations, shuffles and upsampling that the layers beside them take over."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.kernels.harness import BOARDS_AND_SEEDS, Lambda, check, check_int8


def split_block(x, first, inner, last):
    """As YOLO's C2f."""
    a, b = F.silu(first(x)).chunk(2, 1)
    return last(torch.cat([a, b, b + F.silu(inner(b))], 1))


def neck(x, fine, coarse, join):
    """The coarse map has a half of the rows and a third of the columns."""
    y = fine(x).relu()
    return join(torch.cat([F.interpolate(coarse(y).relu(), scale_factor=(2, 3)), y], 1))


def shuffled(x, left, right, first, second):
    y = F.channel_shuffle(torch.cat([left(x).relu(), right(x).relu()], 1), 2)
    return second(first(y[:, 5:]))


def cases():
    conv = nn.Conv2d
    return [
        (Lambda(split_block, conv(8, 32, 1), conv(16, 16, 3, 1, 1), conv(48, 20, 1)), (2, 8, 9, 7)),
        (Lambda(neck, conv(8, 12, 1), conv(12, 21, 3, (2, 3), 1), conv(33, 8, 1)), (2, 8, 10, 9)),
        (Lambda(shuffled, conv(8, 9, 1), conv(8, 9, 1), conv(13, 8, 1), conv(8, 24, 1)), (1, 8, 30, 31)),
    ]


def excited(x, first, gate, last):
    y = first(x).relu()
    return last(y * gate(y.mean((2, 3), keepdim=True)).sigmoid())


@pytest.mark.parametrize(("board", "seed"), BOARDS_AND_SEEDS)
def test_stems_read_whole_windows_and_projections_take_their_gates(board, seed, monkeypatch):
    monkeypatch.setattr("edgepack.compiler.convolutions.cheapest", lambda kernels: 1)
    conv = nn.Conv2d
    cases = [
        (conv(3, 16, 6, 2, 2), (2, 3, 14, 18)),
        (conv(1, 8, (2, 3), (1, 2)), (1, 1, 9, 21)),
        (Lambda(excited, conv(3, 40, 3, 2, 1), conv(40, 40, 1), conv(40, 8, 1)), (1, 3, 29, 25)),
        (Lambda(excited, conv(8, 24, 1), conv(24, 24, 1), conv(24, 8, 1)), (3, 8, 5, 3)),
    ]
    names = [name.partition("+conv1x1")[0] for name in check_int8(board, cases, seed).kernels if "+" in name]
    assert names == ["patches6x6", "patches2x3", "patches3x3", "mul_by_channel", "mul_by_channel"]


@pytest.mark.parametrize(("board", "seed"), BOARDS_AND_SEEDS)
@pytest.mark.parametrize("checked", [check, check_int8], ids=["float32", "int8"])
def test_no_kernel_only_moves_channels_or_pixels(checked, board, seed):
    built = checked(board, cases(), seed)
    assert [name for name in built.kernels if "conv" not in name and "nchw" not in name] == []
    assert sum(name.startswith("gather_channels+conv1x1") for name in built.kernels) == 3
