"""The int8 method's steps, each against what it claims."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from edgepack.graph.integer.factors import run_split_node
from edgepack.graph.ops import run_graph
from edgepack.graph.overflow import is_within_limit, overflow_groups, within_limit
from edgepack.importers.capture import capture
from edgepack.kernels.gemm.tile import int16_terms
from edgepack.methods.fitting.batches import Calibration
from edgepack.methods.fitting.moments import Moment
from edgepack.methods.fitting.refitting import Edit, refitted
from edgepack.methods.int8 import weights
from edgepack.methods.int8.quantiser import Choice, Quantiser
from edgepack.nn import LowRankConv2d
from edgepack.tasks.classes import Classification
from tests.kernels.harness import Lambda


class Tangled(nn.Module):
    """All that a gain can pass through, beside what it cannot."""

    def __init__(self):
        super().__init__()
        self.stem, self.grouped = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1, groups=2)
        self.squeeze, self.excite = nn.Conv2d(8, 4, 1), nn.Conv2d(4, 8, 1)
        self.pair, self.norm = LowRankConv2d(8, 12, 3, 2, 1, rank=4), nn.BatchNorm2d(16)
        self.side, self.mix, self.prelu = nn.Conv2d(12, 4, 1), nn.Conv2d(16, 6, 1), nn.PReLU(6)
        self.shifted, self.last = nn.Conv2d(6, 6, 1), nn.Linear(6 * 9, 5)
        self.norm.running_mean.normal_(0, 0.1)

    def forward(self, x):
        x = F.relu6(self.stem(x))
        x = F.leaky_relu(self.grouped(x)) + x
        x = x * F.hardsigmoid(self.excite(self.squeeze(x.mean((2, 3), keepdim=True)).relu()))
        x = (self.pair(x) + F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 2, 2))).relu()
        x = self.prelu(self.mix(self.norm(torch.cat([x, F.hardswish(self.side(x))], 1)).relu()))
        x = F.pad(self.shifted(F.max_pool2d(x, 2)).relu() + 1, (0, 1, 0, 1), value=0.5)
        return self.last(x.flatten(1))


def prepared(module, count=24, **settings):
    calls = [[x[None]] for x in torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(1))]
    graph = capture(module.eval(), [(1, 3, 8, 8)])
    names = frozenset(
        node.layer for node in graph.nodes if "weight" in node.tensors or "first" in node.tensors
    )
    return Quantiser(graph, Classification(), Calibration.of(graph, calls), **settings), names, calls


@torch.no_grad()
def test_equalising_keeps_the_function_and_lowers_the_error():
    torch.manual_seed(0)
    module = Tangled()
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            sizes = 10 ** (2 * torch.rand(len(layer.weight)) - 1.2)
            layer.weight.mul_(sizes[:, None, None, None])
    quantiser, names, calls = prepared(module)
    draft = quantiser.draft(Choice(names, frozenset({"side"})))
    for call in calls:
        torch.testing.assert_close(run_graph(draft.graph, *call)[0], module(*call), rtol=1e-4, atol=1e-4)
    before = quantiser.graph.tensors
    moved = {
        n.layer
        for n in draft.graph.nodes
        for k in n.tensors.values()
        if k not in before or not torch.equal(draft.graph.tensors[k], before[k])
    }
    assert moved >= {"stem", "grouped", "squeeze", "pair", "side", "norm", "mix"}
    quantiser.plain = True
    assert sum(draft.value_errors.values()) < sum(quantiser.draft(Choice(names)).value_errors.values())


@torch.no_grad()
def test_each_layer_keeps_its_mean_output():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 4, 3, bias=False))
    module[0].bias.fill_(5)  # Large means turn the weights' rounding into an offset.
    quantiser, names, calls = prepared(module)
    graph, x = quantiser.build(quantiser.draft(Choice(names))), torch.cat([call[0] for call in calls])
    errors = run_graph(graph, x)[0] - module(x)
    assert errors.mean((0, 2, 3)).abs().max() < 1e-3 * errors.std()


@torch.no_grad()
def test_corrections_do_not_feed_on_each_other_in_a_sparse_network():
    module, x = nn.Sequential(nn.Conv2d(3, 32, 1)), torch.randn(16, 3, 8, 8)
    for _ in range(14):  # Mostly inhibiting, with a tenth of the outputs active.
        layer = nn.Conv2d(32, 32, 1)
        layer.weight.normal_(-1, 1)
        y = layer(module(x).relu()).transpose(0, 1).flatten(1)
        layer.weight /= y.std()
        layer.bias.copy_(-y.quantile(0.9, 1) / y.std())
        module.extend([nn.ReLU(), layer])
    quantiser, names, _ = prepared(module)
    (found,) = run_graph(quantiser.build(quantiser.draft(Choice(names))), x)
    assert (found - module(x)).norm() < module(x).norm()  # Matching the float means gives 20 times that.


def test_a_rare_outlier_is_clipped_only_where_it_does_not_matter():
    def reach(weight):
        module = nn.Sequential(nn.Conv2d(3, 1, 1))
        module[0].weight.data = torch.tensor([weight, 1.0, 1.0]).view(1, 3, 1, 1)
        _, names, calls = prepared(module)
        calls[0][0][0, 0, 0, 0] = 40
        quantiser = Quantiser(capture(module, [(1, 3, 8, 8)]), Classification(), Calibration(calls, 1))
        (qparams,) = quantiser.draft(Choice(names)).all_qparams.values()
        return (127 - qparams.zero) * qparams.scale

    assert reach(1e-4) < 8 and reach(1.0) > 39


def test_the_estimate_of_a_values_error_is_that_of_rounding_it():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))
    quantiser, names, calls = prepared(module, 48, plain=True)
    draft, x = quantiser.draft(Choice(names)), torch.cat([call[0] for call in calls])
    flat, exact = quantiser.inputs.prepared(draft.graph), module(x).detach()
    name = draft.layers[1].inputs[0]

    def rounding(graph, node, *operands):
        y, qparams = run_split_node(graph, node, *operands), draft.all_qparams[name]
        return qparams.dequantise(qparams.quantise(y)) if node.output == name else y

    found = (run_graph(flat, x, compute=rounding)[0] - exact).square().sum() / exact.square().sum()
    assert draft.value_errors[name] == pytest.approx(float(found), rel=0.2)


@pytest.mark.parametrize("shape", [(8, 40, 1, 1), (8, 32, 3, 3), (8, 3, 7, 7), (8, 1, 5, 5), (8, 1, 3, 3)])
def test_compensated_rounding_beats_the_nearest_levels_and_keeps_the_runs(shape):
    torch.manual_seed(0)
    weight, runs = torch.randn(shape), overflow_groups(shape)
    size = weight[0].numel()
    x = torch.randn(4000, 4) @ torch.randn(4, size) + 0.2 * torch.randn(4000, size)
    blocks = x.view(4000, 2 if shape[1] == 32 else 1, -1).transpose(0, 1)
    covariance = Moment(blocks.mT @ blocks / 4000, 4000)
    scales, _ = weights.best_scales(weight, covariance, runs)

    def error(qvalues):
        return (x @ (qvalues * weights.per_filter(scales, weight) - weight).flatten(1).T).square().mean()

    qvalues = weights.rounded(weight, scales, covariance, runs)
    assert error(qvalues) < 0.5 * error(weights.rounded(weight, scales, None, None))
    assert is_within_limit(qvalues, runs) and not is_within_limit(
        weights.rounded(weight, scales / 1.3, covariance, None), runs
    )
    assert is_within_limit(weights.rounded(weight, scales / 1.3, covariance, runs), runs)


def test_the_runs_are_those_that_the_arm_tile_sums():
    qvalues = torch.randint(-127, 128, (16, 48, 3, 3), generator=torch.Generator().manual_seed(0)).float()

    def narrow(qvalues):
        return int16_terms(qvalues.permute(2, 3, 1, 0).flatten(0, 1).to(torch.int8).numpy())

    assert narrow(qvalues) == 2 and narrow(within_limit(qvalues, overflow_groups(qvalues.shape))) >= 8


@pytest.mark.parametrize("activation", [F.relu, F.silu, F.hardswish, lambda x: x * x.sigmoid()])
@torch.no_grad()
def test_refitting_ignores_errors_that_the_activation_discards(activation):
    layer, x = nn.Conv2d(2, 2, 1), 20 * torch.randn(32, 1, 2, 8, 8)
    layer.weight.copy_(torch.eye(2)[:, :, None, None])
    original, clipped = (
        capture(nn.Sequential(nn.Hardtanh(low, 200), layer, Lambda(activation)).eval(), [(1, 2, 8, 8)])
        for low in (-200, -12)
    )
    result = refitted(Edit(clipped), original, Calibration.of(original, [[each] for each in x]))
    torch.testing.assert_close(run_graph(result, x[0]), run_graph(original, x[0]), rtol=0, atol=0.1)
