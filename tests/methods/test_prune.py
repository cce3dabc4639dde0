"""Channel pruning and Tucker's form, against PyTorch and against what least squares must give."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import edgepack
from edgepack import EdgepackError
from edgepack.compression import compress_with_plan
from edgepack.graph.folding import fold_into_layers
from edgepack.graph.ops import run_graph
from edgepack.models.sources import open_model
from edgepack.tasks.task import Task
from tests.training import toys

SHAPE = (1, 3, 12, 12)


def block(inputs, outputs, size=3, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


class Mixed(nn.Module):
    """A residual, a concatenation, an inverted residual with squeeze-and-excite, and a flattening."""

    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.outer = block(3, 32), block(32, 32), block(32, 32)
        self.left, self.right = block(32, 16, 1), block(32, 24)
        self.expand, self.depthwise = block(40, 64, 1), block(64, 64, groups=64)
        self.squeeze, self.excite = nn.Conv2d(64, 16, 1), nn.Conv2d(16, 64, 1)
        self.project, self.linear = nn.Conv2d(64, 16, 1), nn.Linear(16 * 9, 5)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.outer(self.inner(x))
        x = self.depthwise(self.expand(torch.cat([self.left(x), self.right(x)], 1)))
        x = x * self.excite(self.squeeze(x.mean((2, 3), keepdim=True)).relu()).sigmoid()
        return {"scores": self.linear(F.avg_pool2d(self.project(x), 4).flatten(1))}


def noise(count=96):
    return TensorDataset(torch.randn(count, *SHAPE[1:]))


def compressed(module, method="prune", **arguments):
    return compress_with_plan(module, method, shape=SHAPE, data=noise(), trust_data=True, **arguments)


def macs(module):
    with FlopCounterMode(display=False) as counter:
        module(torch.zeros(SHAPE))
    return counter.get_total_flops() // 2


@pytest.mark.parametrize("share", [0.2, 0.6])
def test_every_kind_of_group_is_pruned_within_the_budget(share):
    module = Mixed().eval()
    result = compressed(module, flops=share)
    assert 0.85 * share < macs(result.model.module) / macs(module) <= share
    assert result.plan.totals("macs")[1] == macs(result.model.module)
    assert result.model.module(torch.zeros(SHAPE))["scores"].shape == (1, 5)
    filters = {row.name: row.filters for row in result.plan.layers if row.filters}
    assert all(count % 4 == 0 for name, count in filters.items() if name != "linear")
    if share < 0.5:
        assert filters["stem.0"] == filters["outer.0"] < 32 and filters["right.0"] < 24
        assert filters["expand.0"] == filters["depthwise.0"] == filters["excite"] < 64


def test_channels_that_others_predict_go_first_and_cost_nothing():
    """Half of the filters are larger copies of the others, so their size would keep them."""
    module = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3)).eval()
    for tensor in (module[0].weight.data, module[0].bias.data):
        tensor[8:] = 3 * tensor[:8]
    result, x = compressed(module, flops=0.5), torch.randn(4, *SHAPE[1:])
    assert result.plan.layers[0].filters == 8
    assert (result.model.module(x) - module(x)).norm() < 0.01 * module(x).norm()


def test_data_keeps_far_more_than_the_weights_alone(tmp_path):
    data = toys.write_npz(tmp_path / "toy.npz", 640)
    fitted, plain = (
        compress_with_plan(toys.trained(), "prune", flops=0.3, data=data, plain=p) for p in (False, True)
    )
    assert fitted.agreement.relative_error < 0.5 * plain.agreement.relative_error
    assert toys.accuracy(fitted.model.module) > 0.9


def test_a_plan_replays_and_an_excluded_layer_keeps_its_weights():
    module = Mixed().eval()
    first = compressed(module, flops=0.5, exclude="right")
    assert torch.equal(first.model.module.right[0].weight, module.right[0].weight)
    again = compressed(module, plan=first.plan, exclude="right")
    assert [row.macs_after for row in again.plan.layers] == [row.macs_after for row in first.plan.layers]


def test_a_pruned_network_takes_its_time_budget_and_runs(tmp_path):
    result = compressed(Mixed().eval(), latency=0.7, board="pi4", threads=1)
    assert result.plan.times.after_ms <= 0.7 * result.plan.times.before_ms
    assert edgepack.build(result.model, "host", tmp_path, library=False).max_abs_error < 1e-4


def test_refusals():
    with pytest.raises(EdgepackError, match="no channel of Conv2d can be removed"):
        compressed(nn.Conv2d(3, 32, 3), flops=0.5)
    with pytest.raises(EdgepackError, match="the smallest possible is"):
        compressed(Mixed().eval(), flops=0.001)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("options", [{}, {"stride": 2, "padding_mode": "reflect"}])
def test_tucker_recovers_a_layer_of_its_form(options, plain):
    layer = nn.Conv2d(32, 32, 3, padding=1, **options)
    factors = torch.randn(32, 8), torch.randn(8, 8, 3, 3), torch.randn(8, 32)
    layer.weight.data = torch.einsum("or,rsyx,si->oiyx", *factors) / 100
    module = nn.Sequential(nn.Conv2d(3, 32, 3), nn.Tanh(), layer).eval()
    plan = edgepack.methods.core.plan.Plan(
        method="lowrank", layers=[{"name": "2", "form": "tucker", "rank": 8}]
    )
    result, x = compressed(module, "lowrank", plan=plan, plain=plain), torch.randn(2, *SHAPE[1:])
    weights = [tuple(p.shape) for p in result.model.module[2].parameters() if p.ndim == 4]
    assert weights == [(8, 32, 1, 1), (8, 8, 3, 3), (32, 8, 1, 1)]
    torch.testing.assert_close(result.model.module(x), module(x), atol=2e-3, rtol=0)


def test_tucker_keeps_its_budget_and_winograd(tmp_path):
    module = nn.Sequential(block(3, 64), block(64, 64), block(64, 64)).eval()
    result = compressed(module, "lowrank", form="tucker", flops=0.5, board="host")
    assert 0.4 < macs(result.model.module) / macs(module) <= 0.5
    assert all(row.ms_after for row in result.plan.layers)
    bundle = edgepack.build(result.model, "pi4", tmp_path, shape=(1, 3, 48, 48), library=False)
    assert any("conv3x3_winograd" in k.kernel for k in bundle.manifest.kernels if k.layer == "1.0.rest")


class Detector(nn.Module):
    def __init__(self, joined):
        super().__init__()
        self.stem, self.joined = block(3, 32), joined
        self.boxes, self.scores = (nn.Sequential(block(32, 32), nn.Conv2d(32, n, 1)) for n in (4, 12))

    def forward(self, x):
        x = self.stem(x)
        outputs = 300 * self.boxes(x), self.scores(x)
        return torch.cat(outputs, 1).flatten(2).mT if self.joined else outputs


@pytest.mark.parametrize("joined", [False, True])
def test_boxes_in_pixels_do_not_drown_the_scores(joined):
    plan = compressed(Detector(joined).eval(), "lowrank", flops=0.5, exclude="stem").plan
    ranks = {row.name: row.rank or 48 for row in plan.layers}
    assert ranks["scores.0.0"] >= ranks["boxes.0.0"] / 2 and ranks["scores.0.0"] > 4


def test_an_ordinary_map_is_one_kind_of_output():
    picture = torch.randn(2, 8, 5, 5)
    assert len(Task().parts([picture], [picture])) == 1


class Inception(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.three = nn.Conv2d(3, 8, 1), nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(24)
        for tensor in (self.norm.weight.data, self.norm.bias.data, self.norm.running_mean):
            tensor.normal_()

    def forward(self, x):
        return self.norm(torch.cat([self.one(x), self.three(x)], 1)).relu()


def test_a_batch_norm_folds_through_a_concatenation(tmp_path):
    module, x = Inception().eval(), torch.randn(SHAPE)
    folded = fold_into_layers(open_model(module, shape=SHAPE).graph)
    assert "batch_norm" not in [node.op for node in folded.nodes]
    torch.testing.assert_close(run_graph(folded, x)[0], module(x), atol=1e-5, rtol=0)
    bundle = edgepack.build(module, "host", tmp_path, shape=SHAPE, library=False)
    assert not any("batch_norm" in kernel.kernel for kernel in bundle.manifest.kernels)
