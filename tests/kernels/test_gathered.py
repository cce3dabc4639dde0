"""1x1 convolutions on a copy of their pixels."""

import random

import pytest
from torch import nn

from edgepack.kernels import schedules
from edgepack.kernels.conv.direct import Direct
from edgepack.kernels.conv.gathered import Gathered
from edgepack.measure.latency import LatencyModel
from edgepack.models.model import Model
from tests.kernels.harness import check, check_int8
from tests.kernels.test_convolutions import with_epilogue


@pytest.fixture
def always(monkeypatch):
    usual = Direct.blocks
    monkeypatch.setattr(Direct, "blocks", lambda *layer: [] if Gathered.blocks(*layer) else usual(*layer))
    schedules.ranked_schedules.cache_clear()
    yield
    schedules.ranked_schedules.cache_clear()


@pytest.mark.parametrize("run", [check, check_int8])
@pytest.mark.parametrize(("board", "seed"), [("pi4", 0), ("odroid", 1)])
def test_strided_and_crowded_layers(always, run, board, seed):
    rng = random.Random(seed)
    layers = [nn.Conv2d(2048, 12, 1), nn.Conv2d(13, 21, 1, (2, 3)), nn.Conv2d(40, 8, 1, (1, 2))]
    layers.append(nn.Sequential(nn.Conv2d(5, 512, 1, 2), nn.Conv2d(512, 9, 1)))
    cases = [(layer, (2, next(layer.parameters()).shape[1], 5, 7)) for layer in layers]
    if run is check:
        cases = [with_epilogue(rng, layer, shape[1], shape[2:]) for layer, shape in cases]
    assert sum("gathered" in name for name in run(board, cases, seed).kernels) >= 4


def test_it_is_chosen_where_pixels_crowd_a_cache_of_two_ways():
    def kernels(board, channels):
        graph = Model(nn.Sequential(nn.Conv2d(channels, 256, 1)), [(1, channels, 14, 14)]).graph
        return " ".join(step.kernel.name for step in LatencyModel.load(board).lower(graph).steps)

    assert "gathered" in kernels("pi4", 1024)
    assert "gathered" not in kernels("pi4", 1040) + kernels("pi5", 1024)
