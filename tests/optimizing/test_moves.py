"""A move that the rest of edgepack has never heard of, added by one row: dropping a residual block."""

from dataclasses import replace

import torch
from torch import nn
from torch.utils.data import TensorDataset

from edgepack.graph.graph import Node
from edgepack.methods.fitting.probing import part_of
from edgepack.methods.fitting.refitting import Edit
from edgepack.methods.layers import Option
from edgepack.methods.search.moves import Curve, applied
from edgepack.models.rebuild import RebuiltModule
from edgepack.optimizing import optimize_with_frontier, path
from tests.optimizing.test_path import IMAGE, path_of

SAME = {"p": 0.0, "channelwise": False}


class Drop:
    """`x + conv(x)` becomes `x`."""

    settings, moments = (True,), ()

    def __init__(self, graph, layer):
        self.graph, self.layers, self.sum = graph, [layer], graph.sole_consumer(layer.ends[1], "add").output

    def option(self, layer, before, setting):
        return Option("dropped", None, 0, 0)

    def curves(self, moments):
        """Its estimate is a guess, which the probe corrects."""
        source = self.layers[0].ends[0]
        part = part_of(self.graph, source, self.sum)
        yield Curve(
            {True: 1.0},
            True,
            lambda _: [replace(part, nodes=[Node("dropout", "", (source,), self.sum, SAME)])],
        )

    def apply(self, edit, setting):
        graph = edit.graph
        source = next(name for name in graph.producers[self.sum].inputs if name != self.layers[0].ends[1])
        nodes = [node.renamed(self.sum, source) for node in graph.nodes if node.output != self.sum]
        nodes = [node for node in nodes if not node.layer.startswith(self.layers[0].name)]
        return Edit(replace(graph, nodes=nodes).live(), edit.origins)


def drops(context, ms, block):
    graph = context.model.graph
    return [Drop(graph, layer) for layer in context.layers if graph.sole_consumer(layer.ends[1], "add")]


class Network(nn.Module):
    """The block `idle` hardly changes its input, and only pixel by pixel, which `last` can learn to do."""

    def __init__(self):
        super().__init__()
        self.stem, self.last = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 1)
        self.busy, self.idle = (nn.Conv2d(16, 16, 3, padding=1) for _ in range(2))
        self.idle.weight.data = nn.functional.pad(0.03 * self.last.weight.data.flip(0), (1, 1, 1, 1))
        self.idle.bias.data *= 0.03

    def forward(self, x):
        x = self.stem(x).relu()
        x = (x + self.busy(x)).relu()
        return self.last(x + self.idle(x))


def test_the_search_probes_chooses_and_refits_it(monkeypatch):
    monkeypatch.setattr(path, "MOVES", [drops])
    made, error_of = path_of(Network(), IMAGE)
    assert [[move.layers[0].name for move in each.settings] for each in made.candidates] == [
        [],
        ["idle"],
        ["busy", "idle"],
    ]
    candidate = made.candidates[1]
    unfitted = error_of(RebuiltModule(applied(made.context, candidate.settings, None)))
    assert 0.5 < candidate.error / unfitted**2 < 2
    assert error_of(made.model(candidate).module) < unfitted / 3


def test_optimize_combines_it_with_the_other_moves(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(path, "MOVES", [*path.MOVES, drops])
    data = TensorDataset(torch.randn(128, *IMAGE[0][1:]))
    result = optimize_with_frontier(
        Network().eval(), "pi4", shape=IMAGE, data=data, points=1, threads=1, latency=0.4
    )
    assert result.point.forms["dropped"] and "dropped" in result.point.stages
    assert not any(node.layer.startswith("idle") for node in result.model.graph.nodes)
