import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import TensorDataset

import edgepack
from edgepack.compression import compress_with_plan
from tests.training import toys

GOALS = {"lowrank": {"flops": 0.6}, "basis": {"params": 0.6}, "dct": {"ratio": 3}, "binary": {"plain": True}}


def signal():
    layers = [
        part for inputs in (4, 32, 32) for part in (nn.Conv1d(inputs, 32, 3), nn.BatchNorm1d(32), nn.ReLU())
    ]
    module = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 4))
    module(torch.randn(16, 4, 20))
    return module.eval(), (1, 4, 20)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = nn.ParameterList(torch.randn(16, inputs, 3, 3) / 8 for inputs in (3, 16, 16, 16))

    def forward(self, x):
        for weight in self.filters:
            x = F.conv2d(x, weight, padding=1).relu()
        return {"map": x, "pooled": [x.mean((2, 3))]}


class OneAtATime(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = toys.trained()

    def forward(self, x):
        return self.body(x).view(1, 4)


@pytest.mark.parametrize("method", GOALS)
def test_a_conv1d_module_compresses_as_its_file_does(method, tmp_path):
    module, shape = signal()
    edgepack.save(module, tmp_path / "m.epk", torch.zeros(shape))
    ours, theirs = (
        compress_with_plan(m, method, shape=shape, **GOALS[method]) for m in (module, tmp_path / "m.epk")
    )
    assert ours.plan.layers == theirs.plan.layers and any(row.form != "dense" for row in ours.plan.layers)
    x = torch.randn(3, *shape[1:])
    torch.testing.assert_close(ours.model.module(x), theirs.model.module(x))


def test_exclusions_hold_in_a_rebuilt_module():
    module, shape = signal()
    plan = compress_with_plan(module, shape=shape, flops=0.8, exclude="3").plan
    assert [row.name for row in plan.layers if row.reason == "excluded"] == ["3"]


def test_functional_convolutions_compress_and_the_outputs_keep_their_arrangement(tmp_path):
    module, x = Functional(), torch.randn(32, 3, 8, 8)
    result = compress_with_plan(module, shape=toys.SHAPE, flops=0.9, data=TensorDataset(x))
    ours, theirs = result.model.module(x), module(x)
    assert result.plan.share("macs") <= 0.9
    assert (ours["map"] - theirs["map"]).norm() < 0.4 * theirs["map"].norm()
    torch.testing.assert_close(ours["pooled"], [ours["map"].mean((2, 3))])
    edgepack.save(result.model, tmp_path / "m.epk")
    torch.testing.assert_close(edgepack.load(tmp_path / "m.epk")(x)[0], ours["map"])


def test_a_forward_for_one_example_is_calibrated_all_the_same():
    assert toys.accuracy(edgepack.compress(OneAtATime(), shape=toys.SHAPE, flops=0.5)) > 0.95


@pytest.mark.parametrize("method", GOALS)
def test_pruning_masks_count_as_the_weights_that_they_leave(method):
    masked, baked = toys.trained(), toys.trained()
    for module in (masked, baked):
        for index in (3, 6):
            prune.l1_unstructured(module[index], "weight", 0.3)
    for index in (3, 6):
        prune.remove(baked[index], "weight")
    ours, theirs = (edgepack.compress(module, method, **GOALS[method]) for module in (masked, baked))
    assert toys.same_weights(ours, theirs) and prune.is_pruned(masked)
