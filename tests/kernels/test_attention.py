"""Attention, and products of two computed matrices, against PyTorch."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from edgepack.compiler.verify import verify
from edgepack.graph.integer.form import integer_form
from edgepack.models.model import Model
from edgepack.models.rebuild import model_from_graph
from tests.kernels.harness import BOARDS, Branches, Built, Lambda, check, in_int8


class Heads(nn.Module):
    """A vision transformer's block, with attention as timm writes it in either way."""

    def __init__(self, width, heads, fused=True):
        super().__init__()
        self.heads, self.fused = heads, fused
        self.norm, self.qkv, self.proj = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.fused:
            y = F.scaled_dot_product_attention(q, k, v)
        else:
            y = (q @ k.transpose(-2, -1) / 0.7).softmax(-1) @ v
        return x + self.proj(y.transpose(1, 2).flatten(2))


class Windows(nn.Module):
    """A Swin's block on shifted windows of 3x3, with a bias for each head and a mask for each window."""

    def __init__(self, width=32, heads=2):
        super().__init__()
        self.norm, self.qkv, self.proj = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.bias = nn.Parameter(torch.randn(heads, 9, 9))
        hidden = (torch.rand(2, 9, 9) < 0.4) & ~torch.eye(9, dtype=torch.bool)
        self.register_buffer("mask", torch.zeros(2, 9, 9).masked_fill(hidden, -torch.inf)[[0, 1, 1, 0]])

    def forward(self, x):
        batch, heads = len(x), len(self.bias)
        y = (
            self.norm(x)
            .roll((-1, -1), (1, 2))
            .view(batch, 2, 3, 2, 3, -1)
            .transpose(2, 3)
            .reshape(4 * batch, 9, -1)
        )
        q, k, v = self.qkv(y).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (q * 0.25) @ k.transpose(-2, -1) + self.bias
        scores = (scores.view(batch, 4, heads, 9, 9) + self.mask[:, None]).view(-1, heads, 9, 9)
        y = self.proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + y.view(batch, 2, 2, 3, 3, -1).transpose(2, 3).reshape(x.shape).roll((1, 1), (1, 2))


class Positions(nn.Module):
    """A detector's attention on an image, whose keys are narrower than its values."""

    def __init__(self):
        super().__init__()
        self.qkv, self.proj = nn.Conv2d(32, 64, 1), nn.Conv2d(32, 32, 1)
        self.encoding = nn.Conv2d(32, 32, 3, padding=1, groups=32)

    def forward(self, x):
        q, k, v = self.qkv(x).view(len(x), 2, 32, -1).split([8, 8, 16], 2)
        weights = (q.transpose(-2, -1) @ k * 0.35).softmax(-1)
        return self.proj((v @ weights.transpose(-2, -1)).view(x.shape) + self.encoding(v.reshape(x.shape)))


def blocks():
    return [(Heads(48, 3), (2, 37, 48)), (Windows(), (2, 6, 6, 32)), (Positions(), (1, 32, 5, 7))]


def attend(q, k, v, bias=0):
    return (q @ k.mT + bias).softmax(-1) @ v


@pytest.mark.parametrize("board", BOARDS)
def test_a_block_needs_no_kernel_that_only_moves_or_scales(board):
    built = check(board, [*blocks(), (Heads(16, 1, fused=False), (1, 70, 16))], threads=(1, 3))
    assert sum(name.startswith("attention") for name in built.kernels) == 4
    assert not [name for name in built.kernels if name.startswith(("generic", "softmax", "matmul"))]
    assert built.kernels.count("nhwc_to_nchw") == 1  # The detector's output.


@pytest.mark.parametrize("board", BOARDS)
def test_attention_of_any_shape(board):
    cases = [
        # One query; keys that all heads share, with a computed bias; operands that no strides describe.
        (Lambda(lambda x: attend(x[:, :1], x, x[..., :3])), (3, 21, 5)),
        (Lambda(lambda x: attend(x, x[:, :1], x[:, 1:2], -3 * x[:1, :, :1, :6])), (2, 3, 6, 9)),
        (Lambda(lambda x: attend(x[..., 0], x[..., 1], x[..., 2], x[:, :, :, 0].mT)), (2, 11, 11, 3)),
        # Scores that would overflow; a transposed result that is no image.
        (Lambda(lambda x: attend(9 * x, x, x)), (1, 19, 40)),
        (Lambda(lambda x: x @ (x.mT @ x).softmax(-1).mT), (2, 6, 17)),
    ]
    built = check(board, cases, threads=(1, 4))
    assert sum(name.startswith("attention") for name in built.kernels) == len(cases)


@pytest.mark.parametrize("board", BOARDS)
def test_products_of_computed_matrices(board):
    cases = [
        (Lambda(lambda x: x @ x.mT), (2, 3, 29, 7)),
        (Lambda(lambda x: (x.mT @ (x[:1] / 3)).transpose(0, 1)), (3, 18, 5)),
        (Lambda(lambda x: x[:9, :15] @ x[:, 1:]), (15, 402)),  # In bands, of which the last overlaps.
        (Lambda(lambda x, conv: (y := conv(x).flatten(2)) @ y.mT, nn.Conv2d(4, 6, 1)), (2, 4, 5, 5)),
    ]
    built = check(board, cases, threads=(1, 4))
    assert sum(name.startswith("matmul") for name in built.kernels) == len(cases)
    assert not [name for name in built.kernels if name.startswith(("generic", "nhwc_to_nchw"))]


@pytest.mark.parametrize("board", BOARDS)
def test_between_int8_layers_norms_and_attention_round_their_own_results(board):
    modules, shapes = zip(*blocks(), strict=True)
    inputs = [torch.randn(shape) for shape in shapes]
    built = Built(board, in_int8(Branches(modules), inputs), shapes)
    result = built.run(inputs, threads=3)
    verify(built.model, [x.numpy() for x in inputs], result.outputs, result.trace)
    assert built.kernels.count("layer_norm_quantise") == 2
    assert sum(name.startswith("attention") and name.endswith("quantise") for name in built.kernels) >= 2
    assert not [name for name in built.kernels if name.startswith("generic")]


def test_an_unmarked_rounding_is_still_traced_where_its_moves_begin():
    """Files of earlier releases have no `as_rows`, and their programs' traces must stay readable."""
    x = torch.randn(1, 11, 32)
    marked = Model(in_int8(Heads(32, 2), [x]), [x.shape]).graph
    nodes = [replace(n, attrs={k: v for k, v in n.attrs.items() if k != "as_rows"}) for n in marked.nodes]
    built = Built("host", model_from_graph(replace(marked, nodes=nodes), "").module, [x.shape])
    result = built.run([x])
    verify(built.model, [x.numpy()], result.outputs, result.trace)
    shapes = [
        [form.shapes[node.output] for node in form.nodes if node.op == "quantise"]
        for form in map(integer_form, (marked, built.model.graph))
    ]
    assert shapes == [[(1, 11, 32), (1, 11, 32)], [(1, 11, 32), (1, 2, 11, 16)]]
