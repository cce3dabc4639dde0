import copy
import itertools
from math import prod

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from torch.utils.flop_counter import FlopCounterMode

from edgepack.data.datasets import dataset_samples
from edgepack.graph.forms import form_of_module
from edgepack.methods.factorise.lowrank import curves
from edgepack.methods.factorise.lowrank.pairs import balance, forms_of, make_pair, refit_pair
from edgepack.methods.fitting.batchnorm import recalibrate
from edgepack.methods.fitting.bottom_up import fit_bottom_up
from edgepack.methods.fitting.matrices import as_matrix, column_gradients, groups_of, patches
from edgepack.methods.fitting.moments import Moment, Moments, collect_moments, decompose
from edgepack.models.zoo import ZOO
from edgepack.tasks.task import Task
from tests.training import toys

GEOMETRIES = [
    {"kernel_size": 3, "padding": 1},
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": (5, 2), "stride": (1, 3), "padding": (2, 1), "dilation": (2, 1), "groups": 2},
    {"kernel_size": (1, 4), "padding": "same", "dilation": 3, "padding_mode": "replicate"},
    {"kernel_size": 3, "stride": (2, 1), "padding": (1, 2), "padding_mode": "reflect", "groups": 2},
    {"kernel_size": (2, 3), "padding": 2, "padding_mode": "circular", "bias": False},
    {"kernel_size": 1, "stride": 2},
    {"kernel_size": (3, 1), "padding": "valid"},
    None,
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def samples_of(x):
    return dataset_samples("x", TensorDataset(x), tuple(x.shape[1:]))


def refit(module, factors, x):
    dense = dict(module.named_modules())
    pairs = {name: make_pair(dense[name], form, *balance(*pair)) for name, (form, pair) in factors.items()}
    return pairs | fit_bottom_up(
        module, pairs, x, lambda n, *examples: refit_pair(dense[n], pairs[n], *examples)
    )


def at_rank(dense, form, source, rank=1):
    return form_of_module(dense, source).to(form, rank)


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@torch.no_grad()
def test_full_rank_reproduces_the_layer_at_the_predicted_cost(geometry):
    dense = nn.Conv2d(4, 6, **geometry) if geometry else nn.Linear(11, 7)
    x = torch.randn(40, 4, 10, 11)
    for form, aware in itertools.product(forms_of(dense), (False, True)):
        rank = min(as_matrix(dense, form).shape[1:])
        if aware:
            moments = collect_moments(dense, Task(), [("", form)], samples_of(x), 0)["", form]
            factors = decompose(as_matrix(dense, form), moments).factors(rank)
            pair = refit(dense, {"": (form, factors)}, x)[""]
        else:
            factors = decompose(as_matrix(dense, form)).factors(rank)
            pair = make_pair(dense, form, *balance(*factors))
        with FlopCounterMode(display=False) as counter:
            y = pair(x)
        torch.testing.assert_close(y, dense(x), atol=2e-5, rtol=0)  # Rounding of sums of about 50 terms.
        assert counter.get_total_flops() == 2 * at_rank(dense, form, x.shape, rank).macs
        weights = pair.first.weight.numel() + pair.second.weight.numel()
        assert weights == at_rank(dense, form, x.shape, rank).weights


def test_truncation_is_the_svd():
    dense = nn.Conv2d(5, 7, 3)
    matrix = dense.weight.detach().numpy().transpose(1, 2, 0, 3).reshape(15, 21)
    u, sigma, vh = np.linalg.svd(matrix)
    spectrum = decompose(as_matrix(dense, "spatial"))
    first, second = balance(*spectrum.factors(4))
    np.testing.assert_allclose(spectrum.sigma[0], sigma, atol=1e-6)
    np.testing.assert_allclose((first @ second)[0], u[:, :4] * sigma[:4] @ vh[:4], atol=1e-6)
    np.testing.assert_allclose(first[0].norm(dim=0), sigma[:4] ** 0.5, atol=1e-6)


def test_column_gradients_are_those_of_autograd():
    dense = nn.Conv2d(4, 6, (2, 3), stride=(1, 2), dilation=(1, 2), groups=2)
    x = torch.randn(2, 4, 5, 9)
    gradient = torch.randn_like(dense(x))
    dense(x).backward(gradient)
    product = patches(dense, x, "spatial") @ column_gradients(dense, "spatial", gradient).mT
    dense.weight.data = dense.weight.grad
    torch.testing.assert_close(product, as_matrix(dense, "spatial"))


@torch.no_grad()
def test_the_output_curve_predicts_the_error_of_a_linear_network():
    module = nn.Sequential(nn.Linear(12, 10), nn.Linear(10, 6))
    x = torch.randn(6000, 12) * torch.logspace(-1, 1, 12)
    moments = collect_moments(module, Task(), [("0", "fc")], samples_of(x), 0)["0", "fc"]
    matrix = as_matrix(module[0], "fc")

    def error(spectrum):
        pair = make_pair(module[0], "fc", *spectrum.factors(3))
        """Relative, and without the mean that the scores share."""
        ours, theirs = (y - y.mean(1, keepdim=True) for y in (module[1](pair(x)), module(x)))
        return float((ours - theirs).square().sum() / theirs.square().sum())

    weighted = decompose(matrix, moments)
    # Within the sampling error of the random projections, and the shrinkage.
    assert -curves.output_error_curve(weighted.sigma.numpy(), 5)[3] == pytest.approx(error(weighted), rel=0.1)
    assert error(weighted) < error(decompose(matrix)) / 3


def test_a_very_wide_layer_is_weighted_by_the_diagonal():
    inputs, gradients = Moment(), Moment()
    inputs.add(torch.randn(1, 5000, 30))
    gradients.add(torch.randn(1, 4, 30))
    matrix = torch.randn(1, 5000, 4)
    first, second = decompose(matrix, Moments(inputs, gradients, 30)).factors(4)
    assert inputs.sum.shape == (1, 5000)
    torch.testing.assert_close(first @ second, matrix)


@torch.no_grad()
def test_refitting_lowers_the_error_on_other_images():
    module, x = toys.trained(), toys.as_inputs(toys.pictures(400)[0])
    factors = {n: ("spatial", decompose(as_matrix(module[int(n)], "spatial")).factors(8)) for n in "36"}
    plain = {n: make_pair(module[int(n)], form, *f) for n, (form, f) in factors.items()}

    def error(pairs):
        changed = nn.Sequential(*(pairs.get(name, part) for name, part in module.named_children()))
        return (changed(x[200:]) - module(x[200:])).square().mean()

    assert error(refit(module, factors, x[:200])) < error(plain) / 2


@torch.no_grad()
def test_recalibration_undoes_a_change_of_scale_and_leaves_the_rest():
    module, x = toys.trained(), toys.as_inputs(toys.pictures(64)[0])
    changed = copy.deepcopy(module)
    changed[3].weight *= 3
    changed[3].bias = nn.Parameter(torch.randn(24))
    recalibrate(changed, module, x)
    torch.testing.assert_close(changed(x), module(x), atol=2e-3, rtol=0)  # eps does not scale with the rest.
    torch.testing.assert_close(changed[1].running_var, module[1].running_var)


def published(name, kinds):
    """A zoo network's layers with their calls, found by hooks on the meta device."""
    found = []
    with torch.device("meta"):
        module = ZOO[name].create()
        for part in module.modules():
            if isinstance(part, kinds):
                part.register_forward_hook(lambda m, args, y: found.append((m, args[0].shape, y.shape)))
        module.eval()(torch.zeros(ZOO[name].input_shape))
    dense_macs = sum(m.weight.numel() * prod(output[2:]) for m, _, output in found)
    named = [(m, "channel" if not i else forms_of(m)[0], source) for i, (m, source, _) in enumerate(found)]
    return named, dense_macs, sum(m.weight.numel() for m, *_ in found)


def test_vgg16_numbers():
    layers, macs, weights = published("vgg16", nn.Conv2d)
    assert (macs, weights) == (15_346_630_656, 14_710_464)
    expected = [19, 96, 128, 192, 256, 384, 384, 512, *[768] * 5]
    assert [round(layer[0].weight.numel() / at_rank(*layer).weights) for layer in layers] == expected
    ranks = [10, 17, 27, 40, 76, 76, 88, 141, 169, 194, 281, 439, 467]
    assert sum(at_rank(*layer, r).macs for r, layer in zip(ranks, layers, strict=True)) == 3_861_846_016


def test_alexnet_numbers():
    layers, macs, weights = published("alexnet", (nn.Conv2d, nn.Linear))
    assert (macs, weights) == (724_406_816, 60_954_656)
    widths = [38, 108, 145, 284, 224, 413, 238, 503]
    ranked = [(w // groups_of(layer[0]), layer) for w, layer in zip(widths, layers, strict=True)]
    assert sum(at_rank(*layer, rank).macs for rank, layer in ranked) == 270_739_802
    assert sum(at_rank(*layer, rank).weights for rank, layer in ranked) == 10_943_930


def test_resnet56_numbers():
    layers, macs, weights = published("resnet56", nn.Conv2d)
    assert (len(layers), macs, weights) == (55, 125_485_056, 848_304)
    assert at_rank(*layers[19]).macs == 49_152
    assert 16 * 16 * at_rank(*layers[19]).weights == 36_864  # The paper's formula, which is short.


@torch.no_grad()
def test_a_layer_whose_first_axis_is_not_the_batch_is_not_refitted():
    class SequenceFirst(nn.Linear):
        def __call__(self, x):
            return super().__call__(x.transpose(0, 1))

    dense, x = SequenceFirst(5, 5), torch.randn(30, 8, 5)
    pair = refit(dense, {"": ("fc", decompose(as_matrix(dense, "fc")).factors(5))}, x)[""]
    torch.testing.assert_close(pair(x).transpose(0, 1), dense(x))
