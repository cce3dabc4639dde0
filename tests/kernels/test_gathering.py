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


@pytest.mark.parametrize(("board", "seed"), BOARDS_AND_SEEDS)
@pytest.mark.parametrize("checked", [check, check_int8], ids=["float32", "int8"])
def test_no_kernel_only_moves_channels_or_pixels(checked, board, seed):
    built = checked(board, cases(), seed)
    assert [name for name in built.kernels if "conv" not in name and "nchw" not in name] == []
    assert sum(name.startswith("gather_channels+conv1x1") for name in built.kernels) == 3
