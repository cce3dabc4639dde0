import itertools
from dataclasses import replace
from math import prod

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import edgepack
from edgepack.data.datasets import dataset_samples
from edgepack.graph.forms import form_of_module
from edgepack.graph.integer.factors import split, windows
from edgepack.importers.capture import capture
from edgepack.methods.core.plan import Plan
from edgepack.methods.factorise import curves
from edgepack.methods.factorise.pairs import Weighted, balance, decompose
from edgepack.methods.fitting.batches import Calibration
from edgepack.methods.fitting.moments import (
    Moment,
    Moments,
    RunningMoment,
    collect_moments,
    column_gradients,
    in_spatial_form,
)
from edgepack.methods.fitting.probing import corrections
from edgepack.methods.fitting.refitting import Edit, Origin, refitted
from edgepack.models.rebuild import RebuiltModule
from edgepack.models.zoo import ZOO
from edgepack.tasks.task import Task
from tests.kernels.harness import Lambda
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
TRUE_FACTORS = torch.full((200,), 3.0), torch.logspace(-1, 2, 200)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batches(graph, x):
    return Calibration.of(graph, dataset_samples("x", TensorDataset(x), tuple(x.shape[1:])))


def matrix_of(dense, form, weight=None):
    return Weighted(form_of_module(dense), dense.weight.detach() if weight is None else weight).matrix(form)


def pair_forms(dense):
    if isinstance(dense, nn.Linear):
        return ["fc"]
    return ["spatial", "channel"] if dense.kernel_size[1] > 1 else ["channel"]


def factorised(module, x, ranks, form, plain=False):
    plan = Plan(method="lowrank", layers=[{"name": n, "form": form, "rank": r} for n, r in ranks.items()])
    return edgepack.compress(module, shape=(1, *x.shape[1:]), plan=plan, data=TensorDataset(x), plain=plain)


def at_rank(dense, form, source, rank=1):
    return form_of_module(dense, source).to(form, rank)


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@torch.no_grad()
def test_full_rank_reproduces_the_layer_at_the_predicted_cost(geometry):
    dense = nn.Conv2d(4, 6, **geometry) if geometry else nn.Linear(11, 7)
    x = torch.randn(40, 4, 10, 11)
    for form, plain in itertools.product(pair_forms(dense), (False, True)):
        rank = min(matrix_of(dense, form).shape[1:])
        (pair,) = factorised(nn.Sequential(dense), x, {"0": rank}, form, plain)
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
    first, found, second = decompose(matrix_of(dense, "spatial"))
    first, second = balance(first[..., :4], second[:, :4])
    np.testing.assert_allclose(found[0], sigma, atol=1e-6)
    np.testing.assert_allclose((first @ second)[0], u[:, :4] * sigma[:4] @ vh[:4], atol=1e-6)
    np.testing.assert_allclose(first[0].norm(dim=0), sigma[:4] ** 0.5, atol=1e-6)


def test_column_gradients_are_those_of_autograd():
    dense = nn.Conv2d(4, 6, (2, 3), stride=(1, 2), dilation=(1, 2), groups=2)
    x = torch.randn(2, 4, 5, 9)
    gradient = torch.randn_like(dense(x))
    dense(x).backward(gradient)
    node = in_spatial_form(split(capture(dense, [x.shape])).nodes[0])
    rows, columns = (
        each.reshape(2 * 4 * 9, 2, -1) for each in (windows(node, x), column_gradients(node, gradient))
    )
    product = torch.einsum("pgr,pgc->grc", rows, columns)
    torch.testing.assert_close(product, matrix_of(dense, "spatial", dense.weight.grad))


@torch.no_grad()
def test_the_output_curve_predicts_the_error_of_a_linear_network():
    module = nn.Sequential(nn.Linear(12, 10), nn.Linear(10, 6))
    x, graph = torch.randn(6000, 12) * torch.logspace(-1, 1, 12), capture(module, [(1, 12)])
    (moments,) = collect_moments(graph, Task(), [("0.weight", False)], batches(graph, x)).values()
    matrix = matrix_of(module[0], "fc")

    def error(first, _, second):
        ours = module[1](x @ first[0, :, :3] @ second[0, :3] + module[0].bias)
        return float((ours - module(x)).square().sum() / module(x).square().sum())

    weighted = decompose(matrix, moments)
    # Within the sampling error of the random projections, and the shrinkage.
    assert -curves.output_error_curve(weighted[1].numpy(), 5)[3] == pytest.approx(error(*weighted), rel=0.15)
    assert error(*weighted) < error(*decompose(matrix)) / 3


def test_factors_keep_the_channels_that_a_few_pictures_leave_silent():
    """Each picture has 20 places, and lights 4 of 128 channels. Unseen ones light other channels."""
    generator = torch.Generator().manual_seed(0)

    def places(pictures):
        lit = torch.rand(pictures, 1, 128, generator=generator).argsort(2) < 4
        return (lit * torch.rand(pictures, 20, 128, generator=generator)).view(-1, 1, 128)

    matrix = torch.randn(1, 128, 128, generator=generator) * torch.logspace(0, -1, 128)
    inputs, unseen = RunningMoment(), places(400)[:, 0]
    inputs.add(places(30))
    first, _, second = decompose(matrix, Moments(inputs.result(), Moment(torch.ones(1, 128), 10**6)))
    ours, plain = (
        (unseen @ (a[..., :40] @ b[:, :40] - matrix)).square().sum()
        for a, b in ((first, second), decompose(matrix)[::2])
    )
    assert ours < 1.15 * plain


def test_a_very_wide_layer_is_weighted_by_the_diagonal():
    inputs, gradients = RunningMoment(), RunningMoment()
    inputs.add(torch.randn(30, 1, 5000))
    gradients.add(torch.randn(30, 1, 4))
    matrix, moments = torch.randn(1, 5000, 4), Moments(inputs.result(), gradients.result())
    first, _, second = decompose(matrix, moments)
    assert moments.inputs.matrix.shape == (1, 5000)
    torch.testing.assert_close(first @ second, matrix)


def test_a_centred_moment_is_the_covariance_however_far_the_mean():
    vectors, moment = torch.randn(2000, 1, 3) @ torch.randn(3, 3) + 1000, RunningMoment(centred=True)
    for part in vectors.split(300):
        moment.add(part)
    expected = np.cov(vectors[:, 0].double().T, bias=True)
    np.testing.assert_allclose(moment.result().matrix[0], expected, atol=1e-3)


def test_a_probes_noise_is_not_taken_for_a_difference_between_layers():
    noise = torch.randn(200, 64).square()
    alike, apart = (torch.tensor(corrections(noise * true[:, None], [1.0] * 200)) for true in TRUE_FACTORS)
    assert (alike / 3).log().std() < noise.mean(1).log().std() / 2 and alike.mean() == pytest.approx(
        3, rel=0.1
    )
    assert (apart / TRUE_FACTORS[1]).log().abs().mean() < 0.2
    assert corrections(torch.zeros(2, 64), [1.0, 0.0]) == [1, 1]


@torch.no_grad()
def test_refitting_lowers_the_error_on_other_images():
    module, x = toys.trained(), toys.as_inputs(toys.pictures(400)[0])
    original = capture(module, [toys.SHAPE])
    plain = capture(factorised(module, x, {"3": 8, "6": 8}, "spatial", plain=True), [toys.SHAPE])
    names = {ours.output: theirs.output for ours, theirs in zip(plain.nodes, original.nodes, strict=True)}
    edit = Edit(plain, {ours: Origin(theirs) for ours, theirs in names.items()})

    def error(graph):
        return (RebuiltModule(graph)(x[200:]) - module(x[200:])).square().mean()

    assert error(refitted(edit, original, batches(original, x[:200]))) < error(plain) / 2


@torch.no_grad()
def test_recalibration_undoes_a_change_of_scale_and_leaves_the_rest():
    module, x = toys.trained(), toys.as_inputs(toys.pictures(64)[0])
    original = capture(module, [toys.SHAPE])
    changed = replace(original, tensors=original.tensors | {"3.weight": 3 * original.tensors["3.weight"]})
    frozen = [key for key in original.tensors if "running_" not in key]
    result = refitted(Edit(changed), original, batches(original, x), frozen)
    # eps does not scale with the rest.
    torch.testing.assert_close(RebuiltModule(result)(x), module(x), atol=2e-3, rtol=0)
    assert all(result.tensors[key] is changed.tensors[key] for key in [*frozen, "1.running_var"])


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
    named = [(m, "channel" if not i else pair_forms(m)[0], source) for i, (m, source, _) in enumerate(found)]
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
    ranked = [(w // getattr(layer[0], "groups", 1), layer) for w, layer in zip(widths, layers, strict=True)]
    assert sum(at_rank(*layer, rank).macs for rank, layer in ranked) == 270_739_802
    assert sum(at_rank(*layer, rank).weights for rank, layer in ranked) == 10_943_930


def test_resnet56_numbers():
    layers, macs, weights = published("resnet56", nn.Conv2d)
    assert (len(layers), macs, weights) == (55, 125_485_056, 848_304)
    assert at_rank(*layers[19]).macs == 49_152
    assert 16 * 16 * at_rank(*layers[19]).weights == 36_864  # The paper's formula, which is short.


@torch.no_grad()
def test_a_layer_whose_first_axis_is_not_the_batch_is_fitted_to_its_data_all_the_same():
    module, x = (
        Lambda(lambda x, dense: dense(x.transpose(0, 1)).transpose(0, 1), nn.Linear(6, 6)),
        torch.randn(60, 8, 6),
    )
    x[..., 3:] = 2 * x[..., :3]  # Three features then say it all.
    name = next(name for name, part in module.named_modules() if isinstance(part, nn.Linear))
    found, plain = ((factorised(module, x, {name: 3}, "fc", p)(x) - module(x)).norm() for p in (False, True))
    assert found < plain / 10
