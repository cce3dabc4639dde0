"""The check against PyTorch: what it catches, and what it lets pass."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.compiler import reference
from edgepack.compiler.verify import verify
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from tests.kernels.harness import BOARDS, Branches, Built, Lambda


def verified(board, module, *inputs):
    built = Built(board, module, [x.shape for x in inputs])
    outputs = built.run(inputs).outputs
    return verify(built.model, [x.numpy() for x in inputs], outputs), outputs


def assert_refused(model, x, output):
    with pytest.raises(EdgepackError, match="differs from PyTorch"):
        verify(model, [x.numpy()], [np.asarray(output)])


@pytest.mark.parametrize("name", ["resnet20", pytest.param("resnet18", marks=pytest.mark.slow)])
def test_one_wrong_weight_in_a_trained_network_is_caught(name):
    model = open_model(name)
    x = torch.randn(model.input_shapes[0])
    verified("host", model.module, x)
    layers = [key for key, weight in model.module.named_parameters() if weight.ndim > 1]
    model.module(x).square().sum().backward()
    for key in (*layers[::6], layers[-1]):
        wrong = copy.deepcopy(model.module)
        weights = wrong.get_parameter(key).data.flatten()
        # Some weights read or feed only dead channels, and no output depends on them.
        felt = model.module.get_parameter(key).grad.flatten().nonzero()[:, 0]
        weights[felt[weights[felt].abs().argsort()[len(felt) * 3 // 4]]] *= -1
        assert_refused(model, x, wrong.eval()(x).detach())


@pytest.mark.parametrize("channels_last", [False, True])
def test_large_boxes_do_not_hide_wrong_scores(channels_last):
    def head(x, conv):
        y = torch.cat([conv(x)[:, :4] * 640, (conv(x)[:, 4:] - 5).sigmoid()], 1).flatten(2)
        return y.transpose(1, 2) if channels_last else y

    module, x = Lambda(head, nn.Conv2d(8, 6, 3)), torch.randn(1, 8, 12, 12)
    _, (right,) = verified("host", module, x)
    for factor in (1.001, np.nan, np.inf):
        assert_refused(Model(module, [x.shape]), x, np.where(abs(right) < 0.02, right * factor, right))


def test_a_fault_in_capturing_shows():
    module, x = Lambda(lambda x: x * (2.001 if torch.compiler.is_exporting() else 2)), torch.randn(2, 8)
    assert_refused(Model(module, [x.shape]), x, x * 2.001)


@pytest.mark.parametrize("board", BOARDS)
def test_tiny_probabilities_raise_no_alarm_and_have_right_logarithms(board):
    x = torch.tensor([[0.0, -95, -2, -300], [-90, -91, -92, -93]])
    logarithms = {
        (lambda x: x.softmax(1).log()): x.log_softmax(1),
        (lambda x: x.softmax(1)[:, 1::2].t().log()): x.log_softmax(1)[:, 1::2].t(),
        (lambda x: x.sigmoid().log()): F.logsigmoid(x),
        (lambda x: x.exp().log()): x,
    }
    functions = [*logarithms, lambda x: x[1].sigmoid(), lambda x: F.silu(x[1]), lambda x: x[1].exp()]
    _, outputs = verified(board, Branches(map(Lambda, functions)), *[x] * len(functions))
    for got, want in zip(outputs, logarithms.values(), strict=False):
        np.testing.assert_allclose(got, want, rtol=2e-6, atol=1e-7)


def test_a_deep_network_that_magnifies_rounding_raises_no_alarm():
    """As a detector with random weights does, once its batch norms have seen data."""
    block = (nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16, momentum=1), nn.ReLU())
    module, x = nn.Sequential(*(copy.deepcopy(layer) for layer in block * 36)), torch.randn(1, 16, 16, 16)
    for layer in module[::3]:
        layer.reset_parameters()
    module(x)
    agreement, (output,) = verified("host", module, x)
    assert agreement.max_abs_error > 1e-4 * agreement.max_abs_output
    module[51].weight.data[0, 0, 1, 1] += 0.05
    assert_refused(Model(module, [x.shape]), x, output)


def test_pytorchs_own_long_sum_raises_no_alarm():
    x = torch.full((1, 2_000_000), 0.7)
    agreement, _ = verified("host", Lambda(lambda x: x.norm(p=1, dim=1)), x)
    assert agreement.max_abs_error < 1e-6 * agreement.max_abs_output


@pytest.mark.parametrize("options", [{}, {"stride": 3, "padding": 2, "dilation": 2}, {"groups": 2}])
def test_a_convolution_in_bands_is_the_whole_one(options, monkeypatch):
    monkeypatch.setattr(reference, "_BAND_VALUES", 1000)
    layer, x = nn.Conv2d(4, 6, 3, **options).double(), torch.randn(1, 4, 23, 11).double()
    with reference.InBands():
        banded = layer(x)
    torch.testing.assert_close(banded, layer(x))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_no_numbers_build_nothing(value, tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 4, 1))
    module[0].weight.data[1, 2] = value
    with pytest.raises(EdgepackError, match="the weight of 0 holds NaN or infinity"):
        edgepack.build(module, "host", tmp_path / "out", shape=(1, 3, 4, 4))
    assert not (tmp_path / "out").exists()
