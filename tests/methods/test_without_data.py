import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import edgepack
from edgepack import EdgepackError
from edgepack.compression import compress_with_plan
from edgepack.methods.fitting.synthesis import _Statistics
from tests.training import toys

GOALS = {"lowrank": {"flops": 0.4}, "basis": {"params": 0.4}, "dct": {"ratio": 6}}
X = toys.as_inputs(toys.pictures(200, seed=5)[0])


@torch.no_grad()
def error(result, x=X):
    wanted = result.original.module(x)
    return float((result.model.module(x) - wanted).norm() / wanted.norm())


def folded():
    module = toys.trained()
    for index in (0, 3, 6):
        module[index] = nn.utils.fuse_conv_bn_eval(module[index], module[index + 1])
        module[index + 1] = nn.Identity()
    return module


def test_the_statistics_have_the_gradient_of_var_mean():
    x, weights = torch.randn(5, 4, 3, 2, requires_grad=True), torch.randn(2, 4)
    ours, theirs = _Statistics.apply(x), torch.var_mean(x, (0, 2, 3), correction=0)[::-1]
    gradients = [torch.autograd.grad((torch.stack(pair) * weights).sum(), x) for pair in (ours, theirs)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("method", GOALS)
def test_batch_norms_stand_in_for_data(method):
    synthesised, plain = (
        compress_with_plan(toys.trained(), method, plain=plain, **GOALS[method]) for plain in (False, True)
    )
    assert error(synthesised) < 0.7 * error(plain)
    assert (synthesised.agreement.inputs, plain.agreement.inputs) == ("synthesised", "random")
    assert synthesised.agreement.relative_error > error(synthesised) / 2


@pytest.mark.parametrize("scale", [255, 65535])
def test_the_range_of_the_inputs_is_found(scale):
    module = toys.trained()
    module[0].weight.data /= scale
    unit, scaled = (compress_with_plan(each, flops=0.4) for each in (toys.trained(), module))
    assert error(scaled, X * scale) < 1.5 * error(unit)


def test_the_seed_alone_decides():
    first, other, again = (edgepack.compress(toys.trained(), flops=0.5, seed=seed) for seed in (1, 2, 1))
    assert toys.same_weights(first, again) and not toys.same_weights(first, other)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = toys.trained()

    def forward(self, x, y):
        return self.body(x + y)


@pytest.mark.parametrize("method", GOALS)
@pytest.mark.parametrize(
    ("create", "shape", "cause"),
    [(folded, toys.SHAPE, "has no batch norms"), (TwoInputs, [toys.SHAPE] * 2, "has 2 inputs")],
)
def test_with_nothing_to_calibrate_on_it_takes_plain(method, create, shape, cause):
    with pytest.raises(EdgepackError, match=f"{cause}.*--plain"):
        compress_with_plan(create(), method, shape=shape, **GOALS[method])
    result = compress_with_plan(create(), method, shape=shape, plain=True, **GOALS[method])
    assert result.agreement.inputs == "random" and result.agreement.relative_error > 0


def test_a_trained_network_is_not_made_binary_without_training():
    with pytest.raises(EdgepackError, match=r"near chance.*--epochs, or --plain"):
        edgepack.compress(toys.trained(), "binary")
    binary = compress_with_plan(toys.trained(), "binary", plain=True).model
    with pytest.raises(EdgepackError, match=r"needs retraining.*--data, or --plain"):
        edgepack.compress(binary, "binary", prune=0.3, criterion="msf-layerwise", filter_step=1)


@pytest.mark.parametrize("method", [*GOALS, "binary"])
def test_random_weights_need_neither(method):
    result = compress_with_plan(toys.network(), method, shape=toys.SHAPE, **GOALS.get(method, {}))
    assert result.agreement.inputs == "random"


@torch.no_grad()
def test_the_agreement_on_held_out_examples_is_pytorchs():
    labels = torch.from_numpy(toys.pictures(200)[1])
    result = compress_with_plan(toys.trained(), flops=0.23, plain=True, data=(TensorDataset(X, labels),) * 2)
    same = (result.model.module(X).argmax(1) == toys.trained()(X).argmax(1)).double().mean()
    found = result.agreement
    assert (found.inputs, found.examples, found.top1) == ("held-out", 200, same) and same < 1
    ours, theirs = (y - y.mean(1, keepdim=True) for y in (result.model.module(X), toys.trained()(X)))
    assert found.relative_error == pytest.approx(float((ours - theirs).norm() / theirs.norm()), rel=1e-4)


def test_unlabelled_examples_are_compared_on_but_not_fitted_to():
    order = np.random.default_rng(0).permutation(200)
    changed, held = X.clone(), order[order[:32]]
    changed[held] = X[held].flip(1)
    first, second = (
        compress_with_plan(toys.trained(), flops=0.4, data=TensorDataset(x)) for x in (X, changed)
    )
    assert toys.same_weights(first.model.module, second.model.module)
    assert (first.agreement.inputs, first.agreement.examples) == ("unlabelled held-out", 32)
    assert first.agreement.relative_error == pytest.approx(error(first, X[held]), rel=1e-4)


def test_every_way_in_reports_the_agreement(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    edgepack.compress(toys.trained(), flops=0.5, preprocessing={"task": "classify"})
    assert "synthesised inputs: the same top-1 on" in capsys.readouterr().err
    edgepack.save(toys.trained(), "m.epk")
    command = ["compress", "m.epk", "--task", "classify", "--flops", "0.5", "-o", "half.epk"]
    toys.command(command)
    assert "synthesised inputs: the same top-1 on" in capsys.readouterr().out
    toys.command([*command, "--json"])
    found = json.loads(capsys.readouterr().out)["agreement"]
    assert found["inputs"] == "synthesised" and 0 < found["relative_error"] < 0.5 < found["top1"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dense"), [("resnet20", 0.915), ("resnet56", 0.926)])
def test_a_resnet_at_half_the_flops_loses_at_most_three_points(name, dense, shared_data):
    module = edgepack.compress(name, weights=shared_data / f"checkpoints/{name}.th", flops=0.5)
    assert edgepack.evaluate(module, shared_data / "cifar10/exact-test-1000.npz").top1 >= dense - 0.03
