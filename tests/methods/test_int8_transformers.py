"""Quantising networks whose channels lie along the last axis."""

import pytest
import torch
from torch import nn

from edgepack.graph.counts import total_macs
from edgepack.graph.integer.form import integer_form
from edgepack.graph.ops import run_graph
from edgepack.graph.patterns import with_whole_operators
from edgepack.importers.capture import capture
from edgepack.methods.fitting.batches import Calibration
from edgepack.methods.int8.quantiser import Choice, Quantiser
from edgepack.tasks.classes import Classification
from tests.kernels.harness import Lambda
from tests.kernels.test_attention import Heads, Windows


def uneven(size):
    return 10 ** (1.5 * torch.rand(size) - 1)


@torch.no_grad()
def transformer(attention):
    """Each reader undoes the uneven sizes of the channels that it reads, so all of them matter."""
    up, down, head = nn.Linear(32, 48), nn.Linear(48, 32), nn.Linear(32, 5)
    attention.norm.weight.copy_(sizes := uneven(32))
    attention.norm.bias.copy_(0.3 * sizes)
    attention.qkv.weight.div_(sizes)
    attention.qkv.weight[64:] *= (sizes := uneven(32))[:, None]
    attention.qkv.bias[64:] *= sizes
    attention.proj.weight.div_(sizes)
    mlp = Lambda(lambda x, up, down: x + down(nn.functional.gelu(up(x))), up, down)
    return nn.Sequential(attention, mlp, Lambda(lambda x, head: head(x.flatten(1, -2)[:, 0]), head)).eval()


@pytest.mark.parametrize(("make", "shape"), [(lambda: Heads(32, 2), (1, 9, 32)), (Windows, (1, 6, 6, 32))])
def test_gains_pass_through_norms_attention_and_gelus(make, shape):
    module, calls = transformer(make()), [[torch.randn(shape)] for _ in range(24)]
    graph = capture(module, [shape])
    quantiser = Quantiser(graph, Classification(), Calibration.of(graph, calls))
    choice = Choice(frozenset(node.layer for node in graph.nodes if node.op == "linear"))
    draft = quantiser.draft(choice)
    with torch.no_grad():
        for call in calls:
            torch.testing.assert_close(run_graph(draft.graph, *call)[0], module(*call), rtol=1e-4, atol=1e-4)
    form = integer_form(quantiser.build(draft))
    assert not {"gelu", "table"} & {node.op for node in form.nodes}
    quantiser.plain = True
    plain = quantiser.draft(choice)
    for layer in ("0.qkv", "0.proj"):
        assert draft.layer_errors[layer] < 0.3 * plain.layer_errors[layer]


@torch.no_grad()
def test_after_the_last_keys_only_the_class_token_is_computed():
    module, x = transformer(Heads(32, 2)), torch.randn(2, 9, 32)
    graph = with_whole_operators(capture(module, [x.shape]))
    torch.testing.assert_close(run_graph(graph, x)[0], module(x))
    assert total_macs(graph) == 2 * 32 * (9 * 96 + 2 * 9 + 32 + 2 * 48 + 5)
