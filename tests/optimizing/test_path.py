"""The path on networks of many shapes: each candidate is what its choices say, and gains from refitting."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import edgepack
from edgepack.graph.counts import total_macs
from edgepack.graph.distributions import is_expectation
from edgepack.measure.latency import LatencyModel
from edgepack.methods.core.comparison import agreement
from edgepack.methods.core.context import Context
from edgepack.methods.core.editing import editable
from edgepack.methods.search.moves import applied, choices_of
from edgepack.models.rebuild import RebuiltModule
from edgepack.models.sources import open_model
from edgepack.optimizing import path
from edgepack.optimizing.judge import Judge
from edgepack.optimizing.sizes import Sizes
from edgepack.training.data import read_data
from edgepack.training.recipe import Recipe
from tests.compiler.detectors import Yolo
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


def path_of(module, shapes):
    """Return the path, and a function that gives a module's relative error on other inputs."""
    model, layers = editable(open_model(module.eval(), shape=shapes))
    data = read_data(TensorDataset(*(torch.randn(224, *shape[1:]) for shape in shapes)), model)
    others, unseen = (data.train.select(slice(*ends)) for ends in ((128, 160), (160, 224)))
    context = Context(model, layers, [], None, replace(data, train=data.train.first(128)), Recipe(epochs=0))
    judge = Judge(Sizes(context, None, keeps_size=True), others)
    made = path.CompressionPath(judge, 128, LatencyModel.load("pi4"), "time")
    return (
        made,
        lambda other: agreement(context.task, model.module, other, unseen, "random", "cpu")[0].relative_error,
    )


@pytest.mark.parametrize("name", NETWORKS)
def test_candidates_cost_what_they_say_and_refitting_brings_them_closer(name, monkeypatch):
    monkeypatch.setattr(path, "layer_ms", lambda times, layer, option: option.macs)  # Pricing is slow.
    create, shapes = NETWORKS[name]
    (made, error_of), errors = path_of(create(), shapes), []
    context, layers = made.context, {layer.name: layer for layer in made.context.layers}
    for candidate in (made.candidates[len(made.candidates) // 3], made.candidates[-1]):
        result, choices = made.model(candidate), choices_of(candidate.settings)
        saved = sum(layers[name].macs - option.macs for name, option in choices.items())
        assert total_macs(result.graph) == total_macs(context.model.graph) - saved
        stored = sum(each.numel() for each in result.module.parameters() if each.ndim > 1)
        assert stored <= sum(choices.get(name, x).weights for name, x in layers.items()) + 100
        errors.append(
            [error_of(result.module), error_of(RebuiltModule(applied(context, candidate.settings, None)))]
        )
    (near, near_unfitted), (far, far_unfitted) = errors
    assert 0 < near < far and saved > 0.25 * total_macs(context.model.graph)
    # Near the original, noise as the input can leave nothing to win.
    assert near < 1.01 * near_unfitted and far < 0.98 * far_unfitted


def test_by_the_boards_prices_each_step_is_faster_and_the_path_ends_far_below_the_original():
    made, _ = path_of(nn.Sequential(block(3, 32), block(32, 32), block(32, 8)), IMAGE)
    costs = [candidate.cost for candidate in made.candidates]
    assert costs == sorted(costs, reverse=True)
    first, last = (
        LatencyModel.load("pi4").total_ms(made.model(made.candidates[index]).graph) for index in (0, -1)
    )
    assert last < 0.6 * first


def test_refitting_leaves_a_detectors_expectation_as_the_decoding_kernel_needs_it():
    made, _ = path_of(Yolo(levels=1), [(1, 3, 32, 32)])
    graph = made.model(made.candidates[len(made.candidates) // 4]).graph
    (node,) = (node for node in graph.nodes if is_expectation(graph, node))
    assert graph.tensors[node.tensors["weight"]].flatten().tolist() == list(range(16))
    assert total_macs(graph) < total_macs(made.context.model.graph)


def test_a_focus_stem_is_searched_as_the_strided_layer_that_is_built():
    def focus(x, conv):
        return conv(torch.cat([x[..., y::2, z::2] for z in (0, 1) for y in (0, 1)], 1))

    module, x = Lambda(focus, nn.Conv2d(12, 16, 3, 1, 1)).eval(), torch.randn(1, 3, 16, 16)
    model, (layer,) = editable(open_model(module, shape=[x.shape]))
    assert layer.form.window.kernel == (6, 6) and len(model.graph.nodes) == 1
    torch.testing.assert_close(model.module(x), module(x))
