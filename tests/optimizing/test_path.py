"""Rungs of the ladder on networks of many shapes: each is what its choices say, and near the original."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import edgepack
from edgepack.graph.counts import total_macs
from edgepack.measure.latency import LatencyModel
from edgepack.methods.core.comparison import agreement
from edgepack.methods.core.context import Context
from edgepack.methods.core.editing import editable
from edgepack.methods.layers import list_layers
from edgepack.models.sources import open_model
from edgepack.optimizing import path as ladder
from edgepack.training.data import read_data
from edgepack.training.recipe import Recipe
from tests.kernels.harness import Lambda
from tests.methods.test_prune import Mixed, block


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.after = block(3, 32), block(64, 32)

    def forward(self, a, b):
        return self.after(torch.cat([self.shared(a), self.shared(b)], 1))


def u_net(x, down, middle, up, last):
    x = down(x)
    return last(torch.cat([x, up(middle(F.max_pool2d(x, 2)))], 1))


def attention(x, stem, qkv, norm, up, down):
    x = stem(x).flatten(2).mT
    q, k, v = qkv(norm(x)).chunk(3, 2)
    x = x + (q @ k.mT / 8).softmax(2) @ v
    return (x + down(F.gelu(up(x)))).mean(1)


IMAGE = [(1, 3, 12, 12)]
NETWORKS = {
    "mixed": (Mixed, IMAGE),
    "batch of two": (Mixed, [(2, 3, 12, 12)]),
    "two inputs": (TwoInputs, IMAGE * 2),
    "u-net": (
        lambda: Lambda(u_net, block(3, 32), block(32, 48), nn.ConvTranspose2d(48, 16, 2, 2), block(48, 16)),
        IMAGE,
    ),
    "attention": (
        lambda: Lambda(
            attention,
            nn.Conv2d(3, 48, 3, 3),
            nn.Linear(48, 144),
            nn.LayerNorm(48),
            nn.Linear(48, 96),
            nn.Linear(96, 48),
        ),
        IMAGE,
    ),
    "grouped": (
        lambda: nn.Sequential(
            block(3, 64), block(64, 64, groups=2), nn.ChannelShuffle(2), block(64, 32), block(32, 8)
        ),
        IMAGE,
    ),
    "one axis": (
        lambda: nn.Sequential(
            nn.Conv1d(4, 48, 5), nn.ReLU(), nn.Conv1d(48, 48, 5, dilation=2), nn.ReLU(), nn.Conv1d(48, 3, 1)
        ),
        [(1, 4, 40)],
    ),
    "recurrent": (
        lambda: Lambda(
            lambda x, stem, rnn, last: last(rnn(stem(x).mean(2).permute(2, 0, 1))[0][-1]),
            nn.Sequential(block(3, 32), block(32, 32)),
            nn.GRU(32, 24),
            nn.Linear(24, 6),
        ),
        [(1, 3, 6, 6)],
    ),
    "factorised already": (
        lambda: nn.Sequential(
            block(3, 32), edgepack.nn.LowRankConv2d(32, 32, 3, rank=16), block(32, 32), block(32, 16)
        ),
        IMAGE,
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_rungs(name, monkeypatch):
    monkeypatch.setattr(ladder, "layer_ms", lambda times, layer, option: option.macs)  # Pricing is slow.
    create, shapes = NETWORKS[name]
    model = editable(open_model(create().eval(), shape=shapes))[0]
    data = read_data(TensorDataset(*(torch.randn(160, *shape[1:]) for shape in shapes)), model)
    fitting, others, unseen = (data.train.select(slice(*ends)) for ends in ((96,), (96, 128), (128, 160)))
    context = Context(model, list_layers(model), [], None, data, Recipe(epochs=0))
    made, errors = ladder.CompressionPath(context, fitting, others, LatencyModel.load("pi4"), "time"), []
    for rung in (made.rungs[len(made.rungs) // 4], made.rungs[-1]):
        result = made.model(rung)
        saved = sum(made.layers[layer].macs - option.macs for layer, option in rung.choices.items())
        assert total_macs(result.graph) == total_macs(model.graph) - saved
        stored = sum(each.numel() for each in result.module.parameters() if each.ndim > 1)
        assert stored <= sum(rung.choices.get(x.name, x).weights for x in context.layers) + 100
        errors.append(
            agreement(context.task, model.module, result.module, unseen, "random", "cpu")[0].relative_error
        )
    assert 0 < errors[0] < min(errors[1], 0.5) and saved > 0.25 * total_macs(model.graph)
