"""`--method int8` as its user sees it."""

import json

import pytest
import torch
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.graph.integer.form import integer_form, precision
from edgepack.graph.overflow import is_within_limit, overflow_groups
from edgepack.methods.api import compress_with_plan
from edgepack.methods.core.plan import Plan
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.nn import BasisConv2d, BinaryConv2d, LowRankConv2d, LowRankLinear
from tests.training import toys

X = toys.as_inputs(toys.pictures(200, seed=7)[0])


@pytest.fixture(scope="module")
def npz(tmp_path_factory):
    return toys.write_npz(tmp_path_factory.mktemp("data") / "toy.npz", 640)


@pytest.fixture(scope="module")
def quantised(npz):
    return compress_with_plan(toys.trained(), "int8", data=npz)


def of_module(module, **arguments):
    """Calibrated on unlabelled pictures."""
    data = torch.utils.data.TensorDataset(toys.as_inputs(toys.pictures(160)[0]))
    return compress_with_plan(
        Model(module.eval(), [toys.SHAPE]), "int8", data=data, trust_data=True, **arguments
    )


def precisions(model):
    form = integer_form(model.graph)
    return {
        node.layer: precision(form, node) for node in form.nodes if "conv" in node.op or "linear" in node.op
    }


def qvalues(model):
    return {key: tensor for key, tensor in model.graph.tensors.items() if tensor.dtype == torch.int8}


@torch.no_grad()
def error(module, original):
    return float((module(X) - original(X)).norm() / original(X).norm())


def test_every_layer_computes_in_int8_and_the_answers_stay(quantised):
    assert set(precisions(quantised.model).values()) == {"int8"} and quantised.plan.figures["int8_macs"] == 1
    assert not any(node.op == "batch_norm" for node in quantised.model.graph.nodes)
    found = error(quantised.model.module, toys.trained())
    assert 0 < found < 0.01 and quantised.agreement.inputs == "held-out" and quantised.agreement.top1 > 0.98
    assert 0.5 < quantised.agreement.relative_error / found < 2
    assert 0.3 < sum(row.error**2 for row in quantised.plan.layers) ** 0.5 / found < 3
    assert all(
        is_within_limit(each, overflow_groups(each.shape)) for each in qvalues(quantised.model).values()
    )


def test_the_recipe_beats_the_plain_one(quantised, npz):
    plain = edgepack.compress(toys.trained(), "int8", data=npz, plain=True)
    assert error(quantised.model.module, toys.trained()) < 0.8 * error(plain, toys.trained())


def test_without_data_it_calibrates_on_synthesised_inputs():
    result = compress_with_plan(toys.trained(), "int8")
    assert result.agreement.inputs == "synthesised" and error(result.model.module, toys.trained()) < 0.03


def test_the_command_writes_a_model_and_a_plan_that_can_be_edited(npz, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    edgepack.save(toys.trained(), "toy.epk")
    line = f"compress toy.epk --method int8 --data {npz} --json"
    toys.command(f"{line} --exclude 0 --save-plan plan.json -o first.epk".split())
    rows = json.loads(capsys.readouterr().out)["plan"]["layers"]
    assert [(row["form"], row["reason"]) for row in rows] == [("dense", "excluded"), *[("int8", None)] * 3]
    toys.command(f"{line} --plan plan.json -o again.epk".split())
    assert (tmp_path / "again.epk").read_bytes() == (tmp_path / "first.epk").read_bytes()

    plan = tmp_path / "plan.json"
    plan.write_text(plan.read_text().replace('"6", "form": "int8"', '"6", "form": "dense"'))
    toys.command(f"{line} --plan plan.json -o edited.epk".split())
    assert precisions(open_model("edited.epk")) == {"0": "float32", "3": "int8", "6": "float32", "12": "int8"}


def lopsided(activation):
    """Channels whose ranges differ a thousandfold, and which all matter to the output."""
    torch.manual_seed(0)
    module = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), activation, nn.Conv2d(8, 8, 3, groups=8), nn.ReLU(), nn.Conv2d(8, 4, 1))
    )
    sizes = torch.logspace(-2, 1, 8)
    with torch.no_grad():
        module[0].weight.mul_(sizes[:, None, None, None]), module[0].bias.copy_(sizes / 2)
        module[2].weight.div_(sizes[:, None, None, None])
    return module


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU6(), nn.Hardswish(), nn.Mish()], ids=str)
def test_channels_of_very_different_ranges_survive(activation):
    module = lopsided(activation)
    result = of_module(module, layer_error=0.02)
    assert set(precisions(result.model).values()) == {"int8"}
    assert result.plan.layers[0].activation == {nn.Hardswish: "int16", nn.Mish: "float32"}.get(
        type(activation)
    )
    assert not any(node.op == "table" for node in integer_form(result.model.graph).nodes)
    # A curve helps the plain method too.
    gain = 2.5 if isinstance(activation, nn.Hardswish) else 4
    assert gain * error(result.model.module, module) < error(
        of_module(module, plain=True).model.module, module
    )


def test_a_layer_that_would_cost_too_much_stays_float_and_the_plan_says_why():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 2, 1), nn.Conv2d(2, 1, 1, bias=False))
    with torch.no_grad():  # The last layer takes the difference of two channels that are nearly the same.
        module[1].weight[1], module[1].bias[1] = (
            module[1].weight[0] + 1e-3 * torch.randn(8, 1, 1),
            module[1].bias[0],
        )
        module[2].weight.copy_(torch.tensor([1.0, -1.0]).view(1, 2, 1, 1))
    result = of_module(module)
    assert [row.form for row in result.plan.layers] == ["int8", "dense", "dense"]
    assert "would leave an output error of" in result.plan.layers[2].reason and "would leave" in str(
        result.plan
    )
    assert (
        error(result.model.module, module)
        < 0.05
        < error(of_module(module, layer_error=float("inf")).model.module, module)
    )
    with pytest.raises(EdgepackError, match="raise --layer-error"):
        of_module(module, layer_error=1e-9)


def test_a_large_bias_beside_a_faint_filter_widens_its_scale():
    module = nn.Sequential(nn.Conv2d(3, 4, 3))
    with torch.no_grad():
        module[0].weight[0] *= 1e-12
        module[0].weight[1], module[0].bias[:2] = 0, 3.0
    model = of_module(module).model
    (qparams, node), tensors = model.graph.nodes, model.graph.tensors
    steps = tensors[node.tensors["bias"]] / (tensors[node.tensors["weight_scale"]] * qparams.attrs["scale"])
    assert steps.abs().max() < 2**30
    torch.testing.assert_close(model.module(X)[:, :2], torch.full((200, 2, 6, 6), 3.0))


class Compressed(nn.Module):
    """Every form, a shared basis, a layer that runs twice, and a dict of outputs."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.spatial = LowRankConv2d(3, 8, 3, padding=1, rank=6)
        self.channel = LowRankConv2d(8, 16, 3, 2, 1, groups=2, rank=4, form="channel")
        self.wide = BasisConv2d(16, 8, 3, padding=1, splits=2, basis_size=6)
        self.narrow = BasisConv2d(8, 8, 3, padding=1, splits=2, basis_size=6, basis=self.wide.basis)
        self.twice, self.up = (
            nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
            nn.ConvTranspose2d(8, 2, 2, 2),
        )
        self.head = LowRankLinear(16, 5, rank=4)
        with torch.no_grad():  # As an SVD leaves them: all of the singular values in one factor.
            sizes = torch.logspace(0, -3, 6)
            self.spatial.first.weight.mul_(sizes[:, None, None, None])
            self.spatial.second.weight.div_(sizes[:, None, None])

    def forward(self, x):
        x = self.narrow(self.wide(self.channel(self.spatial(x).relu()).relu()).relu())
        x = self.twice(self.twice(x).relu())
        return {"rows": self.head(x.flatten(2)), "map": self.up(x)}


@pytest.mark.parametrize("epochs", [0, 1])
def test_it_takes_every_form_and_balances_the_middle_maps(epochs):
    module = Compressed()
    result = of_module(module, layer_error=0.1, epochs=epochs, batch_size=64)
    assert {row.form for row in result.plan.layers} == set(precisions(result.model).values()) == {"int8"}
    assert len({n.tensors["basis"] for n in result.model.graph.nodes if n.op == "basis_conv2d"}) == 1
    for name in ("rows", "map"):
        assert error(lambda x, n=name: result.model.module(x)[n], lambda x, n=name: module(x)[n]) < 0.015


def test_a_binary_network_keeps_its_binary_layers():
    torch.manual_seed(0)
    binary = nn.BatchNorm2d(16), BinaryConv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU()
    module = nn.Sequential(nn.Conv2d(3, 16, 3), *binary, nn.Conv2d(16, 4, 4), nn.Flatten())
    result = of_module(module)
    assert precisions(result.model) == {"0": "int8", "2": "bit", "5": "int8"}
    assert torch.equal(result.model.module[2].weight, module[2].weight)
    assert error(result.model.module, module) < 0.1


def test_training_keeps_it_int8_and_repairs_it(npz, tmp_path):
    damaged = toys.trained()
    with torch.no_grad():
        damaged[12].weight[0] = damaged[12].weight[1] * 1.1
    model = compress_with_plan(damaged, "int8", data=npz, trust_data=True).model
    edgepack.save(model, tmp_path / "before.epk")
    trained = edgepack.train(tmp_path / "before.epk", npz, epochs=4, batch_size=32, lr=0.01, trust_data=True)
    assert toys.accuracy(model.module) < 0.8 and toys.accuracy(trained) > 0.9
    after = open_model(trained)
    assert set(precisions(after).values()) == {"int8"}
    assert all(is_within_limit(each, overflow_groups(each.shape)) for each in qvalues(after).values())
    assert not any(map(torch.equal, qvalues(model).values(), qvalues(after).values()))
    with pytest.raises(EdgepackError, match="train the float model from scratch"):
        edgepack.train(model, npz, from_scratch=True)


@pytest.mark.parametrize("epochs", [0, 1])
def test_packing_can_follow(quantised, npz, tmp_path, epochs):
    result = compress_with_plan(quantised.model, "dct", ratio=5, data=npz, exclude="12", epochs=epochs)
    edgepack.save(result.model, path := tmp_path / "packed.epk")
    assert result.trained == bool(epochs)
    assert 4.5 < 4 * sum(p.numel() for p in toys.trained().parameters()) / path.stat().st_size < 5.5
    loaded = open_model(path)
    assert set(precisions(loaded).values()) == {"int8"}
    assert (
        torch.equal(loaded.module(X), result.model.module(X)) and error(loaded.module, toys.trained()) < 0.05
    )
    assert all(is_within_limit(each, overflow_groups(each.shape)) for each in qvalues(loaded).values())
    edgepack.save(loaded, tmp_path / "again.epk")
    assert (tmp_path / "again.epk").stat().st_size == path.stat().st_size


@pytest.mark.parametrize(
    ("method", "goal", "message"),
    [
        ("lowrank", {"flops": 0.5}, "apply it to the float model, and quantise the result"),
        ("basis", {"params": 0.5}, "apply it to the float model, and quantise the result"),
        ("binary", {}, "apply it to the float model, and quantise the result"),
        ("int8", {}, "is quantised already"),
    ],
)
def test_other_methods_give_the_right_order(quantised, method, goal, message):
    with pytest.raises(EdgepackError, match=message):
        edgepack.compress(quantised.model, method, **goal)


def test_bad_requests_are_explained():
    broken = toys.trained()
    broken[3].weight.data[0] = torch.nan
    empty = Plan(method="int8", layers=())
    for module, arguments, message in [
        (toys.trained(), {"exclude": "*"}, r"no layer to quantise \(excluded\)"),
        (toys.trained(), {"layer_error": 0}, "--layer-error is 0; give a number above 0"),
        (toys.trained(), {"flops": 0.5}, "cannot keep --flops"),
        (toys.trained(), {"plan": empty}, "the plan has no layer in int8"),
        (broken, {}, "NaN or infinit"),
    ]:
        with pytest.raises(EdgepackError, match=message):
            of_module(module, **arguments)


def test_a_float_activation_is_replayed_from_the_plan():
    module = lopsided(nn.Mish())
    first = of_module(module, layer_error=0.02, exclude="0")
    assert (first.plan.layers[0].form, first.plan.layers[0].activation) == ("dense", "float32")
    assert torch.equal(of_module(module, plan=first.plan).model.module(X), first.model.module(X))


@pytest.mark.slow
def test_a_sweep_builds_it_and_the_program_keeps_the_accuracy(npz, tmp_path):
    dense, int8 = edgepack.sweep(toys.trained(), "host", tmp_path / "study", methods="int8", data=npz)
    assert (dense.method, int8.method) == ("dense", "int8") and int8.top1 == dense.top1 > 0.9


@pytest.mark.slow
def test_what_is_packed_or_has_float_activations_builds(npz, tmp_path):
    packed = edgepack.compress(
        compress_with_plan(toys.trained(), "int8", data=npz).model, "dct", ratio=6, data=npz
    )
    assert edgepack.evaluate(packed, npz, board="host").top1 == edgepack.evaluate(packed, npz).top1 > 0.9
    for module in (lopsided(nn.Hardswish()), Compressed()):  # A build checks its program against the module.
        edgepack.build(of_module(module, layer_error=0.02).model, "host", tmp_path / type(module).__name__)
