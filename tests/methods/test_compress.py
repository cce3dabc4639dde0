import json
import re
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset
from torch.utils.flop_counter import FlopCounterMode

import edgepack
from edgepack import EdgepackError
from edgepack.cli import main
from edgepack.methods.api import compress_with_plan
from edgepack.methods.core.plan import Plan
from edgepack.methods.layers import Budget
from edgepack.nn import BinaryConv2d, LowRankConv2d, LowRankLinear
from tests.training import toys


def compressed(module=None, **arguments):
    return compress_with_plan(toys.trained() if module is None else module, shape=toys.SHAPE, **arguments)


def counted_macs(module):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        module(torch.zeros(toys.SHAPE))
    return counter.get_total_flops() // 2


def counted_weights(module):
    return sum(parameter.numel() for parameter in module.parameters() if parameter.ndim > 1)


@pytest.fixture(scope="module")
def npz(tmp_path_factory):
    return toys.write_npz(tmp_path_factory.mktemp("data") / "toy.npz", 640)


@pytest.mark.parametrize(
    "options",
    [
        {"search": "uniform", "plain": True},
        {"search": "map", "curve": "pca"},
        {"search": "map", "curve": "measured"},
        {"search": "model", "curve": "combined", "plain": True},
        {"search": "inf", "candidates": 3},
        {"form": "best"},
        {"form": "channel"},
    ],
    ids=str,
)
def test_a_flop_budget_is_kept_and_used(options, npz):
    result = compressed(flops=0.55, data=npz, samples=96, **options)
    before, after = counted_macs(toys.network()), counted_macs(result.model.module)
    assert result.plan.totals("macs") == (before, after)
    ranked = [layer for layer in result.plan.layers if layer.rank]
    assert all(layer.rank % 4 == 0 for layer in ranked)
    assert 0 <= 0.55 * before - after < min(4 * layer.macs_after / layer.rank for layer in ranked)
    assert result.after.examples == 64


def test_data_keeps_more_than_the_plain_svd_and_needs_no_labels(tmp_path):
    np.savez(tmp_path / "unlabelled.npz", x=toys.pictures(256)[0])
    aware = compressed(flops=0.4, data=tmp_path / "unlabelled.npz", search="inf", candidates=2)
    assert aware.after is None
    plain = compressed(flops=0.4, plain=True)
    x, original = toys.as_inputs(toys.pictures(200, seed=5)[0]), toys.trained()
    errors = [(r.model.module(x) - original(x)).square().mean() for r in (aware, plain)]
    assert errors[0] < errors[1] / 3
    assert toys.accuracy(aware.model.module) > toys.accuracy(original) - 0.03


@pytest.mark.parametrize("search", ["map", "model"])
def test_both_budgets_at_once(search):
    module = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(512, 256), nn.Linear(256, 4)),
    )
    result = compressed(module, flops=0.5, params=0.25, search=search, plain=True).model.module
    assert isinstance(result[4], LowRankLinear)
    assert 0.45 < counted_macs(result) / counted_macs(module) <= 0.5
    assert 0.22 < counted_weights(result) / counted_weights(module) <= 0.25


def test_any_cost_function_can_be_the_budget():
    def tiles(layer, option):  # Ranks run in tiles of 8, and a pair pays for its second call.
        return (
            layer.macs if option.rank is None else 5000 + option.macs / option.rank * -(-option.rank // 8) * 8
        )

    plan = compressed(budgets=[Budget("time", tiles, 0.8, fixed=20_000)]).plan
    ranked = [layer for layer in plan.layers if layer.rank]
    assert ranked and all(layer.rank % 8 == 0 for layer in ranked)
    before, after = plan.totals("macs")
    assert after + 5000 * len(ranked) + 20_000 <= 0.8 * (before + 20_000)


def test_a_budget_of_bytes_counts_a_binary_weight_as_a_bit():
    module = nn.Sequential(nn.Conv2d(3, 32, 1), BinaryConv2d(32, 32, 3), nn.Conv2d(32, 32, 3))
    result = compressed(module, budgets=[Budget("size", lambda _, option: option.bytes, 0.5)], plain=True)
    before, after = (4 * (counted_weights(m) - 9216) + 9216 // 8 for m in (module, result.model.module))
    assert 0.42 < after / before <= 0.5


def test_an_impossible_budget_names_the_smallest_which_then_works():
    with pytest.raises(EdgepackError, match=r"smallest possible is 0\.\d+") as error:
        compressed(flops=0.01)
    smallest = float(str(error.value).split("possible is ")[1].split(". ")[0])
    assert {layer.rank for layer in compressed(flops=smallest).plan.layers} == {4, None}
    with pytest.raises(EdgepackError, match="out of reach"):
        compressed(flops=smallest - 0.0002)


def test_the_callers_model_is_unchanged_and_shares_nothing(npz):
    module, generator = toys.trained().train(), torch.get_rng_state()
    result = edgepack.compress(module, flops=0.5, example_input=torch.zeros(toys.SHAPE), data=npz, epochs=1)
    assert toys.same_weights(module, toys.trained()) and module.training
    assert torch.equal(generator, torch.get_rng_state())
    assert all(p.grad is None and p.is_contiguous() for p in module.parameters())
    assert not {p.data_ptr() for p in module.parameters()} & {p.data_ptr() for p in result.parameters()}


def test_a_callers_inference_mode_changes_nothing(npz):
    module = toys.trained()
    with torch.inference_mode():
        result = compressed(module, flops=0.5, data=npz, samples=32).model.module
    assert toys.same_weights(result, compressed(module, flops=0.5, data=npz, samples=32).model.module)


class Awkward(nn.Module):
    class Scaled(nn.Conv2d):
        def forward(self, x):
            return 2 * super().forward(x)

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 1)
        self.depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32)
        self.twice, self.tied, self.other = (nn.Conv2d(32, 32, 3, padding=1) for _ in range(3))
        self.other.weight = self.tied.weight
        self.custom = self.Scaled(32, 32, 1, groups=2)
        self.done = LowRankConv2d(32, 32, 3, padding=1, rank=8)
        self.block = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1))

    def forward(self, x):
        x = self.twice(self.twice(self.depthwise(self.stem(x))).relu_())
        return self.block(self.done(self.custom(self.other(self.tied(x)))))


def test_every_layer_left_alone_has_its_reason(npz):
    module = Awkward()
    data = torch.utils.data.TensorDataset(torch.randn(16, 3, 8, 8))
    result = compressed(module, flops=0.85, exclude="block", data=data)
    assert {layer.name: layer.reason for layer in result.plan.layers} == {
        "stem": "under 2% of the cost",
        "depthwise": "depthwise",
        "twice": None,
        "tied": "shares its weight with another layer",
        "other": "shares its weight with another layer",
        "custom": "a Scaled, not a plain Conv2d or Linear",
        "done": "already compressed",
        "block.0": "excluded",
    }
    assert result.plan.totals("macs") == (counted_macs(module), counted_macs(result.model.module))


def test_a_plan_is_saved_edited_and_replayed(tmp_path, npz):
    first = compressed(flops=0.5, data=npz)
    first.plan.save(path := tmp_path / "plan.json")
    assert Plan.load(path) == first.plan
    assert toys.same_weights(compressed(plan=path, data=npz).model.module, first.model.module)

    content = json.loads(path.read_text())
    content["layers"][1] |= {"form": "channel", "rank": 7}
    content["layers"][2] |= {"form": "dense"}
    path.write_text(json.dumps(content), encoding="utf-8-sig")
    edited = compressed(plan=path)
    module = edited.model.module
    assert (module[3].form, module[3].rank, type(module[6])) == ("channel", 7, nn.Conv2d)
    assert edited.plan.totals("macs")[1] == counted_macs(module)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([{"name": "3", "form": "spatial", "rank": 99}], "3: the plan's rank is 99; choose 1 to 48"),
        ([{"name": "3", "form": "fc", "rank": 4}], "choose spatial, channel.* or dense"),
        ([{"name": "nope", "form": "dense"}], "'nope', which this model lacks"),
        ([{"name": "3", "form": "dense"}] * 2, "2 times"),
        ([{"name": "3", "form": "spatial", "rnak": 4}], "rnak: unknown key"),
    ],
)
def test_a_bad_plan_is_explained(layers, message, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps({"method": "lowrank", "layers": layers}))
    with pytest.raises(EdgepackError, match=message):
        compressed(plan=tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing says how far"),
        ({"flops": 50}, "such as 0.5 for 50%"),
        ({"flops": float("nan")}, "above 0"),
        ({"flops": 0.5, "accuracy": 0.9}, "contradict"),
        ({"flops": 0.5, "epochs": 1}, "give --data"),
        ({"flops": 0.5, "search": "inf"}, "give --data"),
        ({"flops": 0.5, "exclude": ["conv9"]}, "matches no"),
        ({"flops": 0.5, "serach": "map"}, "serach is not a setting"),
        ({"flops": 0.5, "method": "magic"}, "no method 'magic'"),
        ({"accuracy": "lossless"}, "needs labelled examples"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(EdgepackError, match=message):
        compressed(**arguments)


class Watched(Dataset):
    def __init__(self, count, seed, log):
        pixels, self.labels = toys.pictures(count, seed)
        self.inputs, self.seed, self.log = toys.as_inputs(pixels), seed, log

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.log.append((self.seed, index))
        return self.inputs[index], self.labels[index]


def test_searches_never_read_the_test_part():
    log = []
    data = (Watched(64, 1, log), Watched(40, 2, log))
    compressed(flops=0.5, data=data, search="inf", curve="combined", candidates=2, epochs=1)
    searched, log[:] = Counter(index for seed, index in log if seed == 2), []
    compressed(flops=0.5, data=data, epochs=1, plain=True)  # It reads them only to report.
    assert searched == Counter(index for seed, index in log if seed == 2)


def test_the_commands_from_compress_to_eval(tmp_path, npz, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        assert stop.value.code == 0
        return capsys.readouterr().out

    dense, small, plan = tmp_path / "dense.epk", tmp_path / "small.epk", tmp_path / "plan.json"
    edgepack.save(toys.trained(), dense, torch.zeros(toys.SHAPE))
    options = ("--flops", 0.5, "--data", npz, "--epochs", 1, "--save-plan", plan, "--json")
    summary = json.loads(run("compress", dense, "--method", "lowrank", *options, "-o", small))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dense.epk", "plan.json", "small.epk"]

    listing = json.loads(run("inspect", small, "--json"))
    assert listing["macs"] == Plan.load(plan).totals("macs")[1] == counted_macs(edgepack.load(small))
    assert "(spatial, rank " in run("inspect", small)
    held_out = json.loads(run("eval", small, "--data", npz, "--held-out", "--json"))
    assert held_out["top1"] == summary["after"]["top1"]
    whole = json.loads(run("eval", small, "--data", npz, "--json"))
    assert whole["top1"] == toys.accuracy(edgepack.load(small), 640, seed=0)
    assert "under 2% of the cost" in run("compress", dense, "--plan", plan, "-o", small)


@pytest.mark.slow
def test_resnet56_keeps_its_accuracy_at_half_the_flops(shared_data):
    weights, images = shared_data / "checkpoints/resnet56.th", shared_data / "cifar10"
    module = edgepack.compress("resnet56", weights=weights, flops=0.5, data=images / "exact-train-2000.npz")
    assert edgepack.evaluate(module, images / "exact-test-1000.npz").top1 >= 0.905


@pytest.mark.parametrize(
    "outputs",
    [
        "-o m.epk",
        "-o link.epk",
        "-o new.epk --save-plan m.epk",
        "-o new.epk --save-plan plan.json",
        "-o new.epk --save-plan toy.npz",
        "-o new.epk --save-plan new.epk",
        "-o out.epk --weights out.epk.checkpoint.2",
    ],
)
def test_no_output_is_an_input(outputs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    edgepack.save(toys.trained(), "m.epk")
    (tmp_path / "link.epk").symlink_to("m.epk")
    torch.save(toys.trained().state_dict(), "out.epk.checkpoint.2")
    Plan(method="lowrank", layers=[{"name": "3", "form": "spatial", "rank": 8}]).save("plan.json")
    toys.write_npz("toy.npz", 40)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(SystemExit) as stop:
        main(f"compress m.epk --plan plan.json --data toy.npz {outputs}".split())
    assert stop.value.code == 1 and re.search("destroy the input|two outputs", capsys.readouterr().err)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
