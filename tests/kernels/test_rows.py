"""Layer norms, softmaxes, GELUs and moves of rows, however they are written, against PyTorch."""

import math

import pytest
import torch
from torch import nn

from edgepack.graph.patterns import with_whole_operators
from edgepack.models.model import Model
from tests.kernels.harness import BOARDS, Lambda, check


def norm(size):
    layer = nn.LayerNorm(size)
    for each in layer.parameters():
        nn.init.normal_(each)
    return layer


def written_out_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + 0.01).sqrt()


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x.pow(3))))


@pytest.mark.parametrize("board", BOARDS)
def test_rows_of_any_length(board):
    cases = [
        *((norm(size), (3, 5, size)) for size in (3, 37, 192)),
        (Lambda(lambda x, layer: layer(x + 30)[:, 0], norm(24)), (2, 90, 24)),
        (Lambda(written_out_norm), (130, 21)),
        *((nn.Softmax(-1), (70, size)) for size in (8, 45, 1000)),
        (Lambda(lambda x: x.view(2, 3, 2, 3, 2, 10).transpose(2, 3).reshape(18, 4, 10)), (2, 6, 6, 10)),
    ]
    names = [name for name in check(board, cases, threads=(1, 3)).kernels if name != "generic_add"]
    assert names == ["layer_norm"] * 5 + ["softmax"] * 3 + ["gather_rows"]


@pytest.mark.parametrize("board", BOARDS)
def test_a_layer_on_rows_takes_its_gelu_and_its_residual(board):
    def mlp(gelu):
        return Lambda(lambda x, up, down: x + down(gelu(up(x))), nn.Linear(16, 40), nn.Linear(40, 16))

    gelus = tanh_gelu, lambda x: x * (torch.erf(x / math.sqrt(2)) + 1) * 0.5
    built = check(board, [(mlp(each), (2, 7, 16)) for each in gelus], threads=(2,), scale=3)
    assert [name[:7] for name in built.kernels if "nchw" not in name] == ["conv1x1"] * 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tanh_gelu(x, 0.0447),
        lambda x: x * (torch.erf(x / 1.4) + 1) * 0.5,
        lambda x: x * (torch.erf(x.mT / math.sqrt(2)) + 1) * 0.5,
        lambda x: (y := x - x.mean(1, keepdim=True)) / ((y * y).mean(1, keepdim=True) + 0.01).sqrt(),
        lambda x: (x - x.mean(-1, keepdim=True)) / (x.pow(2).mean(-1, keepdim=True) + 0.01).sqrt(),
    ],
)
def test_a_near_miss_is_left_as_it_is(function):
    graph = with_whole_operators(Model(Lambda(function), [(2, 9, 9)]).graph)
    assert not {"gelu", "layer_norm"} & {node.op for node in graph.nodes}
