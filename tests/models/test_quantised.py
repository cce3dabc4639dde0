"""The integer definition against real arithmetic, and quantised models as graphs, modules and files."""

import copy
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import edgepack
from edgepack.graph.builder import Builder
from edgepack.graph.counts import layer_counts
from edgepack.graph.forms import dense_baseline
from edgepack.graph.integer.form import integer_form, layer_precisions, precision
from edgepack.graph.integer.quantising import Weights, by_extremes, quantised
from edgepack.graph.ops import resize_places, run_graph
from edgepack.graph.stored import Stored
from edgepack.importers.capture import capture
from edgepack.models import epk
from edgepack.models.rebuild import model_from_graph
from edgepack.nn import BasisConv2d, LowRankConv2d, LowRankLinear
from edgepack.nn.integer import Bilinear, Ending, IntegerConv, Mean, Product, QuantParams, Sum, reach_of
from edgepack.util.errors import EdgepackError

SHAPE = (1, 3, 16, 16)


def any_qparams(rng, scale):
    return QuantParams(float(scale), int(rng.integers(-128, 128)))


def any_qvalues(rng, *shape):
    return torch.from_numpy(rng.integers(-128, 128, shape)).float()


def real(qparams, qvalues):
    return (qvalues.double() - qparams.zero) * qparams.scale


def distance(got, value, qparams, bounds=(-128, 127)):
    """In levels, from the unrounded answer."""
    return (got - (value / qparams.scale + qparams.zero).clamp(*bounds)).abs()


@pytest.mark.parametrize("seed", range(4))
def test_a_layer_rounds_the_real_answer(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        source, target = any_qparams(rng, 0.05), any_qparams(rng, 0.1)
        residual = any_qparams(rng, 0.1 * 2 ** rng.uniform(-6, 5)) if rng.random() < 0.5 else None
        largest = int(rng.choice([2, 127]))
        weight = rng.integers(-largest - 1, largest + 1, (8, 4, 1, 1)).astype(np.int8)
        weight[0] = 0
        gain = 2 ** rng.uniform(-12, 1) * 2 ** rng.uniform(-rng.choice([1, 40]), 0, 8)
        scale, bias, bounds = gain * 2, rng.normal(0, 5, 8), (int(rng.integers(-128, 0)), 127)
        x, other = any_qvalues(rng, 1, 4, 16, 16), any_qvalues(rng, 1, 8, 16, 16)
        conv = IntegerConv.of(weight, scale, bias, source, Ending(target, bounds, residual))
        value = F.conv2d(
            real(source, x), torch.tensor(weight * scale[:, None, None, None]), torch.tensor(bias)
        )
        got = conv(x, other) if residual else conv(x)
        error = distance(got, value + real(residual, other) if residual else value, target, bounds)
        # A bias is a whole number of the sum's steps, and two terms round on their own.
        allowed = (
            0.52
            + gain / 2
            + 2.0**-conv.requantisation.rounding.fraction * bool(residual or gain.max() > 0.49)
        )
        assert (error.amax((0, 2, 3)).numpy() <= allowed + 0.01 * bool(residual)).all()


def test_no_sum_overflows_beside_a_bias_that_would_outgrow_32_bits():
    weight = np.full((3, 30000, 1, 1), -128, np.int8)
    scale, bias = np.array([1e-15, 1e-9, 0.0]), np.array([3.0, -7.0, 1.0])
    for target in (QuantParams(0.1, -3), None):
        conv = IntegerConv.of(weight, scale, bias, QuantParams(0.02, 127), target and Ending(target))
        assert (np.abs(conv.requantisation.bias.astype(np.int64)) + reach_of(conv.weight)).max() < 2**31
        got = conv(torch.full((1, 30000, 1, 1), -128.0))
        expected = bias + scale * 0.02 * 255 * 128 * 30000
        np.testing.assert_allclose((real(target, got) if target else got).flatten(), expected, atol=0.051)


def test_sums_are_exact_beyond_what_float32_holds():
    rng = np.random.default_rng(0)
    for depth in (500, 5000):
        weight, x = rng.integers(120, 128, (16, depth, 1, 1)), rng.integers(120, 128, (16, depth, 1, 1))
        conv = IntegerConv.of(weight.astype(np.int8), np.ones(16), None, QuantParams(1.0, -128), None)
        expected = (x[..., 0, 0] + 128) @ weight[..., 0, 0].T
        assert np.array_equal(conv.sums(torch.from_numpy(x).float())[..., 0, 0].long(), expected)


def test_sums_products_means_and_resizing_round_the_real_answer():
    rng = np.random.default_rng(0)
    for _ in range(50):
        a, b, target = (any_qparams(rng, 2 ** rng.uniform(-4, -2)) for _ in range(3))
        x, y, gate, full = (
            any_qvalues(rng, 1, 4, 9, 9),
            any_qvalues(rng, 1, 4, 9, 9),
            QuantParams(1 / 255, -128),
            (-128, 127),
        )
        assert distance(Sum.of(a, b, -1, target, full)(x, y), real(a, x) - real(b, y), target).max() < 0.6
        assert (
            distance(Product.of(a, gate, target, full)(x, y), real(a, x) * real(gate, y), target).max() < 0.6
        )
        assert distance(Mean(a, target)(x), real(a, x).mean((2, 3), True), target).max() < 0.53
        places = partial(
            resize_places, {"mode": "bilinear", "align_corners": False, "scales": None}, resized=20
        )
        resized = F.interpolate(real(a, x), 20, mode="bilinear")
        assert distance(Bilinear.of(places, a, target, full)(x), resized, target).max() < 0.6


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.pair = nn.Sequential(LowRankConv2d(8, 16, 3, 2, 1, rank=6), nn.BatchNorm2d(16))
        self.basis = BasisConv2d(16, 16, 3, padding=1, splits=2, basis_size=5)
        self.again = BasisConv2d(16, 8, 3, padding=1, splits=4, basis_size=5, basis=self.basis.basis)
        self.depthwise = nn.Conv2d(24, 24, 3, padding=1, groups=24, padding_mode="reflect")
        self.gate = nn.Sequential(nn.Conv2d(24, 8, 1), nn.ReLU(), nn.Conv2d(8, 24, 1), nn.Hardsigmoid())
        self.head = nn.Sequential(nn.Flatten(), LowRankLinear(24, 16, rank=8), nn.ReLU6(), nn.Linear(16, 5))

    def forward(self, x):
        x = self.stem(x)
        x = F.relu(self.pair(x) + F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 4, 4)))
        x = self.basis(x)
        x = x * torch.sigmoid(x)
        x = F.hardswish(self.depthwise(torch.cat([x, self.again(x).relu()], 1)))
        x = x * self.gate(x.mean((2, 3), keepdim=True))
        return self.head(F.adaptive_avg_pool2d(x, 1))


@pytest.fixture(scope="module")
def everything():
    torch.manual_seed(0)
    module, x = Everything().eval(), torch.randn(8, *SHAPE[1:])
    return module, by_extremes(capture(module, [SHAPE]), [x[:1]]), x[:1]


@torch.no_grad()
def test_values_stay_levels_from_the_input_to_the_last_layer(everything):
    module, graph, x = everything
    form = integer_form(graph)
    ops = Counter(node.op for node in form.nodes)
    assert {precision(form, node) for node in form.nodes} == {"int8"}
    assert (ops["quantise"], ops["dequantise"], ops["add"], ops["clamp"]) == (1, 0, 0, 0)
    got, expected = model_from_graph(graph, "m").module(x), module(x)
    assert got.dtype == torch.float32 and 0 < (got - expected).abs().max() < 0.02 * expected.abs().max()
    assert torch.equal(got, run_graph(form, x)[0])


@torch.no_grad()
def test_it_is_the_same_model_after_saving_copying_and_capturing(everything, tmp_path):
    _, graph, _ = everything
    model, x = model_from_graph(graph, "m"), torch.randn(3, *SHAPE[1:])
    expected = torch.cat([model.module(each[None]) for each in x])
    edgepack.save(model, tmp_path / "m.epk")
    loaded = edgepack.load(tmp_path / "m.epk")
    assert epk.HEADER.unpack((tmp_path / "m.epk").read_bytes()[: epk.HEADER.size])[1] == 3
    assert torch.equal(loaded(x), expected) and torch.equal(copy.deepcopy(loaded)(x), expected)
    again = capture(nn.Sequential(loaded, nn.Softmax(1)), [SHAPE])
    assert torch.equal(model_from_graph(again, "m").module(x), expected.softmax(1))
    assert len({node.tensors["basis"] for node in again.nodes if node.op == "basis_conv2d"}) == 1


@torch.no_grad()
@pytest.mark.parametrize(("kernel", "stride", "padding", "extra"), [(2, 2, 0, 0), (3, 2, 1, 1), (5, 3, 2, 0)])
def test_a_transposed_convolution_is_quantised_as_an_ordinary_one(kernel, stride, padding, extra):
    up = nn.ConvTranspose2d(3, 6, kernel, stride, padding, extra, bias=bool(extra))
    module, x = nn.Sequential(up, nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 2, 3)).eval(), torch.randn(SHAPE)
    module[1].running_mean.normal_(0, 0.1), module[1].weight.normal_()
    result = edgepack.compress(module, "int8", example_input=x, plain=True)
    assert layer_precisions(capture(result, [SHAPE])) == {"0": "int8", "3": "int8"}
    assert (result(x) - module(x)).abs().mean() < 0.01 * module(x).abs().max()


@torch.no_grad()
def test_a_mean_whose_zero_point_would_outgrow_its_sum_stays_float():
    b = Builder()
    qvalues = b.quantise(b.input((1, 1, 300, 300)), QuantParams(0.01, -128))
    graph = b.finish([b.quantise(b.reduce("mean", qvalues, [2, 3], True), QuantParams(2.0, -128))], "a mean")
    assert run_graph(integer_form(graph), torch.full((1, 1, 300, 300), 2.2))[0].item() == 2.0


def test_counts_and_the_dense_baseline_keep_the_precision(everything):
    _, graph, _ = everything
    stem = next(count for count in layer_counts(graph) if count.layer == "stem.0")
    assert (stem.parameters, stem.weight_bytes) == (8 * 27 + 8, 8 * 27 + 2 * 4 * 8)
    form = integer_form(dense_baseline(graph))
    assert {precision(form, node) for node in form.nodes} == {"int8"}


@torch.no_grad()
def test_any_layer_can_stay_float(everything):
    module, _, x = everything
    form = integer_form(by_extremes(capture(module, [SHAPE]), [x], {"stem.0", "depthwise"}))
    floats = [node.layer for node in form.nodes if node.tensors and precision(form, node) == "float32"]
    assert floats == ["stem.0", "depthwise"]
    assert (run_graph(form, x)[0] - module(x)).abs().max() < 0.02 * module(x).abs().max()


@torch.no_grad()
@pytest.mark.parametrize("store", [Stored.nearest, lambda weight: Stored(weight.half())])
def test_weights_alone_can_be_stored_in_fewer_bits(store, tmp_path):
    conv, x = nn.Conv2d(3, 4, 3), torch.randn(SHAPE)
    graph, stored = capture(conv, [SHAPE]), store(conv.weight)
    graph = quantised(graph, {}, {graph.outputs[0]: Weights({"weight": stored})})
    edgepack.save(model_from_graph(graph, "m"), tmp_path / "m.epk")
    loaded = epk.read(tmp_path / "m.epk")
    assert stored.qvalues.dtype in {tensor.dtype for tensor in loaded.graph.tensors.values()}
    torch.testing.assert_close(loaded.module(x), F.conv2d(x, stored.real, conv.bias))


def test_a_file_with_int8_weights_but_no_scales_is_refused(everything, tmp_path, monkeypatch):
    _, graph, _ = everything
    model = model_from_graph(graph, "m")
    nodes = [
        replace(n, tensors={k: v for k, v in n.tensors.items() if k != "weight_scale"}) for n in graph.nodes
    ]
    with monkeypatch.context() as careless:
        careless.setattr(epk, "check_stored", lambda *_: None)
        epk.write(model, replace(graph, nodes=nodes), tmp_path / "m.epk")
    with pytest.raises(EdgepackError, match="has the wrong type"):
        edgepack.load(tmp_path / "m.epk")
