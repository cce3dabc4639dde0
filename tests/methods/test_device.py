"""The statistics and the refitting run on the device, and find there what they find on the CPU."""

from dataclasses import replace

import pytest
import torch
from torch.utils.data import TensorDataset

from edgepack.methods.core.context import Context
from edgepack.methods.core.editing import editable
from edgepack.methods.dct.sensitivity import sensitivities
from edgepack.methods.dct.weights import find_weights
from edgepack.methods.factorise.move import Factorisation
from edgepack.methods.factorise.views import View
from edgepack.methods.fitting.refitting import Edit, refitted
from edgepack.methods.int8.quantiser import Choice, Quantiser
from edgepack.methods.prune.cuts import cuts
from edgepack.methods.search.moves import applied, estimate
from edgepack.models.sources import open_model
from edgepack.training.data import read_data
from edgepack.training.recipe import Recipe
from tests.methods.other_device import DEVICE, OtherDevice
from tests.optimizing.test_path import NETWORKS


def searched(context, inputs):
    graph, layer = context.model.graph, context.layers[1]
    moves = [
        *cuts(graph, context.layers, 4)[1][:1],
        Factorisation(graph, [(View("spatial", (layer,)), 8)], "output", True),
    ]
    errors = estimate(context, moves, inputs, inputs.first(1))
    result = applied(context, {move: move.settings[0] for move in moves}, inputs)
    return [*result.tensors.values(), *(torch.tensor([*own.values()]) for own in errors.values())]


def quantised(context, inputs):
    quantiser = Quantiser(context.model.graph, context.task, inputs)
    names = frozenset(layer.name for layer in context.layers if layer.forms)
    return list(quantiser.build(quantiser.draft(Choice(names))).tensors.values())


def packed(context, inputs):
    graph, (weights, _) = context.model.graph, find_weights(context.model, context.layers)
    costs = [each.cost for each in sensitivities(graph, context.task, weights, inputs).values()]
    doubled = replace(graph, tensors=graph.tensors | {w.path: 2 * graph.tensors[w.path] for w in weights})
    return [
        torch.tensor(costs),
        *refitted(Edit(doubled), graph, inputs, [w.path for w in weights]).tensors.values(),
    ]


@pytest.mark.parametrize(("work", "network"), [(searched, "mixed"), (quantised, "mixed"), (packed, "u-net")])
def test_every_convolution_runs_on_the_device_with_the_same_result(work, network):
    create, shapes = NETWORKS[network]
    model, layers = editable(open_model(create().eval(), shape=shapes))
    data = read_data(TensorDataset(torch.randn(32, *shapes[0][1:])), model)
    here, there = (
        Context(model, layers, [], None, data, Recipe(epochs=0), device=x) for x in ("cpu", DEVICE)
    )
    expected, inputs = work(here, here.examples.first(32)), there.examples.first(32)
    with OtherDevice() as device:
        found = work(there, inputs)
    assert device.counts["convolution", True] and not device.counts["convolution", False]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_the_stand_in_refuses_what_a_gpu_would():
    with OtherDevice():
        there = torch.ones(3).to(DEVICE)
        for fault in (lambda: there + torch.ones(3), there.double, there.numpy):
            with pytest.raises((AssertionError, RuntimeError, TypeError)):
                fault()
