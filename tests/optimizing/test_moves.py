"""The moves that remove whole layers: dropping a residual block, and ending a backbone early."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from edgepack.methods.layers import list_layers
from edgepack.methods.prune.blocks import block_drops
from edgepack.methods.prune.early_end import early_ends
from edgepack.methods.search.moves import applied
from edgepack.models.rebuild import RebuiltModule
from edgepack.models.sources import open_model
from edgepack.optimizing import optimize_with_frontier, path
from edgepack.tasks.task import Task
from tests.kernels.harness import Lambda
from tests.optimizing.test_path import IMAGE, path_of


@pytest.fixture
def only(monkeypatch):
    """Search with one row of the moves, and price by MACs, which is quicker."""
    monkeypatch.setattr(path, "layer_ms", lambda times, layer, option: option.macs)
    return lambda row: monkeypatch.setattr(path, "MOVES", [row])


def conv(inputs=16, outputs=16, size=3):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2)


class Residual(nn.Module):
    """The block `idle` hardly changes its input, and only pixel by pixel, which `last` can learn to do."""

    def __init__(self):
        super().__init__()
        self.stem, self.busy, self.idle, self.last = conv(3), conv(), conv(), conv(size=1)
        self.idle.weight.data = F.pad(0.03 * self.last.weight.data.flip(0), (1, 1, 1, 1))
        self.idle.bias.data *= 0.03

    def forward(self, x):
        x = self.stem(x).relu()
        x = (x + self.busy(x)).relu()
        return self.last(x + self.idle(x))


def test_the_search_drops_the_idle_block_first_and_refits_the_layer_after_it(only):
    only(path._block_drops)
    made, error_of = path_of(Residual(), IMAGE)
    dropped = [[move.layers[0].name for move in each.settings] for each in made.candidates]
    assert dropped == [[], ["idle"], ["busy", "idle"]]
    candidate = made.candidates[1]
    unfitted = error_of(RebuiltModule(applied(made.context, candidate.settings, None)))
    assert 0.2 < candidate.error / unfitted**2 < 1  # The estimate leaves out the branch's mean.
    assert error_of(made.model(candidate).module) < unfitted / 3


def test_dropped_blocks_are_like_blocks_of_zeros_and_leave_no_second_relu(only):
    only(path._block_drops)
    made, _ = path_of(module := Residual(), IMAGE)
    graph, zeroed = applied(made.context, made.candidates[-1].settings, None), copy.deepcopy(module)
    for parameter in (*zeroed.busy.parameters(), *zeroed.idle.parameters()):
        parameter.data.zero_()
    assert [node.op for node in graph.nodes] == ["conv2d", "clamp", "conv2d"]
    torch.testing.assert_close(RebuiltModule(graph)(x := torch.randn(IMAGE[0])), zeroed(x))


@pytest.mark.parametrize(
    ("forward", "exclude", "droppable"),
    [
        (lambda x, a, b, c: c(x + b(a(x).relu())), (), True),
        (lambda x, a, b, c: c(x + b(a(x).relu())), "*0", False),
        (lambda x, a, b, c: c(a(x) + b(x)), (), False),  # The shortcut is no identity.
        (lambda x, a, b, c: c(x + b(y := a(x))) * y, (), False),  # Another node needs a part of the branch.
        (lambda x, a, b, c: c(a(x + b(a(x)))), (), False),  # One of its layers runs again.
    ],
)
def test_only_a_block_that_stands_alone_is_offered(forward, exclude, droppable):
    model = open_model(Lambda(forward, conv(3, 3), conv(3, 3), conv(3, 3)), shape=IMAGE)
    assert len(block_drops(model.graph, list_layers(model, exclude), None)) == droppable


def classifier(head):
    """Its layers after the third are linear, so that a head on the third can stand in for them exactly."""
    body = conv(3), nn.ReLU(), conv(), nn.ReLU(), conv(16, 24, 1), conv(24, 48, 1), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*body, *head).eval()


@pytest.mark.parametrize("head", [(nn.Flatten(), nn.Linear(48, 5)), (conv(48, 5, 1), nn.Softmax(1))])
def test_a_new_head_stands_in_for_the_last_layers(head, only):
    only(path._early_ends)
    made, error_of = path_of(classifier(head), IMAGE)
    result = made.model(candidate := made.candidates[-1])
    assert [node.layer for node in result.graph.nodes if node.op == "conv2d"] == ["0", "2"]
    assert error_of(result.module) < 1e-3 and candidate.error < 1e-5
    assert made.forms_of(candidate) == {"shortened": 3}


def test_an_early_ends_error_is_that_on_new_examples(only):
    only(path._early_ends)
    body = conv(3, 48), nn.ReLU(), conv(48, 48), nn.ReLU(), conv(48, 48), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    made, error_of = path_of(nn.Sequential(*body, nn.Flatten(), nn.Linear(48, 5)), [(1, 3, 4, 4)])
    candidate = made.candidates[-1]
    assert 0.6 < candidate.error / error_of(made.model(candidate).module) ** 2 < 1.6


def test_no_early_end_is_offered_for_many_classes_or_before_an_excluded_layer():
    def offered(classes, exclude=()):
        model = open_model(classifier([nn.Flatten(), nn.Linear(48, classes)]), shape=IMAGE)
        moves = early_ends(model.graph, list_layers(model, exclude), Task(), None)
        return [len(after) for move in moves for after in move.after.values()]

    assert (offered(5), offered(5, "4"), offered(5, "5"), offered(1000)) == ([2, 3], [2], [], [])


def test_optimize_combines_them_with_the_other_moves(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    head = conv(16, 96, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 4)
    module, data = nn.Sequential(Residual(), *head).eval(), TensorDataset(torch.randn(128, *IMAGE[0][1:]))
    result = optimize_with_frontier(module, "pi4", shape=IMAGE, data=data, points=1, threads=1, latency=0.25)
    assert {"dropped", "shortened"} <= set(result.point.stages)
    assert not any("idle" in node.layer or node.layer == "1" for node in result.model.graph.nodes)
