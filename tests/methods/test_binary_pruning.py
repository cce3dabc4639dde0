"""Training binary networks, the gates, the baselines, and the way from the command line to a board."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import edgepack
from benchmarks import binary_pruning
from edgepack import EdgepackError
from edgepack.cli import main
from edgepack.methods.api import compress_with_plan
from edgepack.methods.binary.gates import Gates, learn_gates
from edgepack.methods.binary.options import BinaryOptions
from edgepack.methods.binary.retraining import Runs
from edgepack.methods.core.context import Context
from edgepack.methods.core.editing import editable
from edgepack.methods.core.plan import LayerPlan, Plan
from edgepack.methods.layers import list_layers
from edgepack.methods.search.channels import Channels
from edgepack.models.sources import open_model
from edgepack.nn import BinaryConv2d
from edgepack.training import loop
from edgepack.training.data import open_data
from edgepack.training.recipe import Recipe
from tests.methods.test_binary_surgery import Tangle
from tests.training import toys

QUICK = {"batch_size": 32, "gate_epochs": 0.5, "retrain_epochs": 0.5, "precision": "float32"}
QUICK |= {"criterion": "gates", "warm_up": 0.0, "settle": 0.0}


@pytest.fixture(scope="module")
def npz(tmp_path_factory):
    return toys.write_npz(tmp_path_factory.mktemp("data") / "toy.npz", 640)


@pytest.fixture(scope="module")
def binary(npz):
    return pruned(toys.trained(), shape=toys.SHAPE, data=npz, epochs=3, block="xnor").model


def pruned(model, **arguments):
    return compress_with_plan(model, "binary", **QUICK | arguments)


def filters(result):
    return [layer.filters for layer in result.plan.layers if layer.form == "binary"]


def runs_for(model, npz, **options):
    recipe = Recipe(epochs=0, batch_size=32, precision="float32")
    return Runs(
        Context(model, list_layers(model), [], None, open_data(npz, model), recipe), BinaryOptions(**options)
    )


def test_a_converted_network_learns_within_the_latent_constraints(binary):
    assert toys.accuracy(binary.module) > 0.95
    weight, start = binary.module[6].weight, toys.trained()[6].weight
    assert weight.mean(1).abs().max() < 1e-6 and weight.abs().max() <= 1
    assert 0.01 < (weight.sign() != start.sign()).float().mean() < 0.4


def test_gates_meet_a_target_and_keep_the_accuracy(binary, npz):
    result = pruned(binary, data=npz, prune=0.4)
    widths = [part.out_channels for part in result.model.module.modules() if isinstance(part, BinaryConv2d)]
    assert widths == filters(result) and sum(widths) == 28
    assert result.plan.figures["pfr"] == 20 / 48 and "41.7%" in str(result.plan)
    assert toys.accuracy(result.model.module) > 0.9
    assert all(parameter.requires_grad for parameter in result.model.module.parameters())


def test_gates_close_the_filters_that_say_nothing_whatever_their_scale(binary, npz):
    model = editable(binary)[0]
    module, silent = model.module, [1, 4, 7, 12, 18, 23]
    with torch.no_grad():
        module[6].weight[silent] *= 10  # MSF would keep these above all others.
        module[7].weight[silent], module[7].bias[silent] = 0, -1
    model = model.with_module(module)
    channels, runs = Channels(model.graph, ["0"]), runs_for(model, npz, gate_epochs=3, beta=100)
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    group = channels.groups[1]
    openness = learn_gates(runs, model, channels, [group], model, 0, closed=6)[group.channels]
    assert openness.sum() == pytest.approx(18, abs=0.01)
    assert sorted(openness.argsort()[:6]) == silent
    assert all(torch.equal(tensor, before[name]) for name, tensor in module.state_dict().items())


def test_the_penalty_reaches_the_gates_at_half_its_price():
    gates = Gates(201, np.arange(1, 201), 0, prices=np.full(200, 3.0))
    assert gates.latent.abs().max() < 1e-5 and 80 < gates.gates().sum() < 120
    penalty = gates.loss(None, None, None)
    penalty.backward()
    assert penalty == 3 * gates.gates().sum() and gates.latent.grad.tolist() == [1.5] * 200


def test_a_higher_alpha_removes_more_but_never_a_whole_layer(binary, npz):
    low, high = (
        filters(pruned(binary, data=npz, alpha=a, retrain_epochs=0, filter_step=1)) for a in (1e-6, 1)
    )
    assert high == [1, 1] and min(low) > 8


def test_retraining_leaves_everything_below_the_layer_alone(binary, npz):
    model = editable(binary)[0]
    before = {name: tensor.clone() for name, tensor in model.module.state_dict().items()}
    after = runs_for(model, npz).retrain(model, ["6"], 0.3, 0, model).module.state_dict()
    assert {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])} == {
        "6",
        "7",
        "12",
    }


def plan_of(first, second):
    rows = [
        LayerPlan(name=name, form="binary", filters=count) for name, count in (("3", first), ("6", second))
    ]
    return Plan(method="binary", layers=rows)


def test_msf_ranks_once_or_after_each_retraining(binary, npz):
    def strongest(layer, count):
        return layer.weight.abs().mean((1, 2, 3)).topk(count).indices.sort().values

    old = binary.module
    new = pruned(binary, plan=plan_of(10, 7), criterion="msf-layerwise", plain=True).model.module
    assert torch.equal(
        new[6].weight.sign(), old[6].weight.sign()[strongest(old[6], 7)][:, strongest(old[3], 10)]
    )
    assert torch.equal(new[12].weight, old[12].weight[:, strongest(old[6], 7)])


@pytest.mark.parametrize(
    ("criterion", "steps"),
    [("gates", [9, 9, 9, 9]), ("msf-cascade", [9, 9]), ("msf-layerwise", [18]), ("scratch", [54])],
)
def test_every_criterion_replays_a_plans_counts(criterion, steps, binary, npz, tmp_path):
    plan_of(10, 7).save(tmp_path / "plan.json")
    epochs = 3 * (criterion == "scratch")
    arguments = {"plan": tmp_path / "plan.json", "checkpoint": tmp_path / "run", "epochs": epochs}
    result = pruned(binary, data=npz, criterion=criterion, **arguments)
    assert filters(result) == [10, 7]
    assert [torch.load(path)["state"]["step"] for path in sorted(tmp_path.glob("run*"))] == steps
    assert torch.equal(result.model.module[0].weight, binary.module[0].weight) == (len(steps) > 1)


def test_budgets_count_the_layers_that_lose_inputs_too(binary):
    result = pruned(binary, flops=0.6, params=0.45, criterion="msf-cascade", filter_step=1, plain=True)
    assert result.plan.share("macs") <= 0.6 and 0.4 < result.plan.share("weights") <= 0.45


def test_an_interrupted_run_resumes_to_the_same_weights(binary, npz, tmp_path, monkeypatch):
    arguments = {"data": npz, "plan": plan_of(12, 24)}
    unbroken = pruned(binary, **arguments)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Extension, "after_step", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        pruned(binary, checkpoint=tmp_path / "run", **arguments)
    with pytest.raises(EdgepackError, match="differs in: filter step"):
        pruned(binary, checkpoint=tmp_path / "run", filter_step=2, **arguments)
    monkeypatch.setattr(Gates, "after_step", None)  # The gates are not trained a second time.
    resumed = pruned(binary, checkpoint=tmp_path / "run", **arguments)
    assert toys.same_weights(resumed.model.module, unbroken.model.module)


def test_unlabelled_pictures_are_enough(binary, tmp_path):
    np.savez(tmp_path / "x.npz", x=toys.pictures(640)[0])
    assert (
        toys.accuracy(
            pruned(binary, data=tmp_path / "x.npz", plan=plan_of(24, 12), retrain_epochs=2).model.module
        )
        > 0.9
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prune": 30}, "such as 0.3"),
        ({"prune": 0.3}, "give --data"),
        ({"prune": 0.9}, r"out of reach: 0\.8333"),
        ({"flops": 0.1}, "--flops 0.1 is out of reach"),
        ({"prune": 0.3, "alpha": 1e-7}, "give one of them"),
        ({"alpha": 1e-7, "criterion": "msf-cascade"}, "belongs to the gates"),
        ({"prune": 0.3, "criterion": "scratch"}, "--epochs"),
        ({"retrain_epochs": float("nan")}, "--retrain-epochs is nan"),
        ({"plan": plan_of(0, 8)}, "from 1 to 24"),
        ({"plan": plan_of(8, 25)}, "from 1 to 24"),
        ({"plan": Plan(method="binary", layers=[LayerPlan(name="9", form="binary")])}, "names the layer '9'"),
        ({"plan": Plan(method="binary", layers=[LayerPlan(name="0", form="binary")])}, "the first layer"),
        ({"plan": Plan(method="binary", layers=[LayerPlan(name="3", form="dense")])}, "binary already"),
    ],
    ids=str,
)
def test_refusals(arguments, message, binary):
    with pytest.raises(EdgepackError, match=message):
        pruned(binary, **arguments)


def test_a_plan_must_agree_across_an_add():
    model = open_model(Tangle(), shape=toys.SHAPE)
    plan = pruned(model, prune=0.25, criterion="msf-layerwise").plan
    assert pruned(model, plan=plan, criterion="msf-cascade").plan.layers == plan.layers
    rows = [row.model_copy(update={"filters": 12}) if row.name == "wide.1" else row for row in plan.layers]
    with pytest.raises(
        EdgepackError, match=r"wide\.1 12 filters, but its channels are added to those of left"
    ):
        pruned(model, plan=plan.model_copy(update={"layers": rows}), criterion="msf-cascade")


def test_from_scratch_draws_binary_weights_anew(binary, npz):
    fresh = edgepack.train(binary, npz, from_scratch=True, epochs=0, seed=1)
    assert 0.4 < (fresh[6].weight.sign() == binary.module[6].weight.sign()).float().mean() < 0.6


def test_the_command_converts_prunes_and_saves(npz, tmp_path, capsys):
    source, out = tmp_path / "float.epk", tmp_path / "binary.epk"
    edgepack.save(open_model(toys.trained(), shape=toys.SHAPE), source)
    options = "--method binary --epochs 2 --batch-size 32 --prune 0.3 --criterion msf-cascade --json"
    with pytest.raises(SystemExit, match="0"):
        main(["compress", str(source), "-o", str(out), "--data", str(npz), *options.split()])
    summary = json.loads(capsys.readouterr().out)
    assert summary["plan"]["figures"]["pfr"] == 1 / 3
    assert edgepack.evaluate(out, npz, held_out=True).top1 == summary["after"]["top1"] > 0.8  # Of 64.
    assert sorted(tmp_path.iterdir()) == [out, source]


@pytest.mark.parametrize("board", ["odroid", pytest.param("pi4", marks=pytest.mark.slow)])
def test_the_pruned_program_matches_pytorch_in_fewer_instructions(board, npz, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    module = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 64, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(64, 32, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 16, 4)),
    )
    whole = partial(pruned, block="xnor")(
        module, shape=toys.SHAPE, data=npz, epochs=1, preprocessing=toys.UNIT, trust_data=True
    ).model
    cut = pruned(whole, data=npz, trust_data=True, prune=0.4, criterion="msf-layerwise").model
    records = [edgepack.deploy(model, board=board, threads=1) for model in (whole, cut)]
    assert all(record.max_abs_error <= record.tolerance < 1e-2 for record in records)
    assert [sum(layer.binary for layer in record.layers) for record in records] == [2, 2]
    assert records[1].instructions < 0.8 * records[0].instructions


@pytest.mark.slow
def test_the_benchmark_gives_every_row_the_same_training(tmp_path, monkeypatch, capsys):
    x = np.random.default_rng(0).integers(256, size=(2560 + 64, 32, 32, 3), dtype=np.uint8)
    y = np.arange(len(x)) % 10
    x[np.arange(len(x)), :, :, y % 3] //= (2 + y // 3).astype(np.uint8)[:, None, None]
    np.savez(tmp_path / "data.npz", x_train=x[:2560], y_train=y[:2560], x_test=x[2560:], y_test=y[2560:])
    arguments = [
        "--data",
        tmp_path / "data.npz",
        "--out",
        tmp_path,
        "--width",
        8,
        "--seeds",
        1,
        "--epochs",
        1,
    ]
    arguments += ["--more", 3, "--gate-epochs", 0.2, "--float-epochs", 8]
    monkeypatch.setattr("sys.argv", ["binary_pruning", *map(str, arguments)])
    binary_pruning.main()
    assert capsys.readouterr().out.count("\n| ") == 2 + len(binary_pruning.ROWS)
    folder, rows = tmp_path / "seed0", ("gates", "msf-layerwise", "msf-cascade", "scratch")
    assert len({tuple(x.filters for x in Plan.load(folder / f"{row}.json").layers) for row in rows}) == 1
    steps = [
        sum(torch.load(path)["state"]["step"] for path in folder.glob(f"{row}.checkpoint*")) for row in rows
    ]
    assert max(steps) - min(steps) <= 5 and max(steps) == 40


def test_by_default_gates_only_share_the_target_out_and_all_layers_settle(binary, npz, tmp_path):
    result = compress_with_plan(
        binary, "binary", data=npz, prune=0.3, batch_size=32, checkpoint=tmp_path / "run"
    )
    assert [torch.load(path)["state"]["step"] for path in sorted(tmp_path.glob("run*"))] in ([4, 18], [4, 36])
    assert not torch.equal(result.model.module[0].weight, binary.module[0].weight)


def test_real_weights_come_first_and_shortcuts_come_with_training(npz, tmp_path):
    settings = {"data": npz, "epochs": 4, "batch_size": 32, "checkpoint": tmp_path / "run"}
    model = compress_with_plan(toys.trained(), "binary", **settings).model
    assert [torch.load(path)["state"]["step"] for path in sorted(tmp_path.glob("run*"))] == [18, 54]
    assert toys.accuracy(model.module) > 0.95 and [node.op for node in model.graph.nodes].count("add") == 2
    with pytest.raises(EdgepackError, match="--block xnor"):
        pruned(model, data=npz, prune=0.3)


def test_latent_weights_stay_in_the_file_on_request(binary, tmp_path):
    x, latent = torch.randn(4, *toys.SHAPE[1:]), binary.module[6].weight
    for latents in (False, True):
        edgepack.save(binary, tmp_path / "binary.epk", latents=latents)
        loaded = edgepack.load(tmp_path / "binary.epk")
        torch.testing.assert_close(loaded(x), binary.module(x))
        assert ((loaded[6].weight - latent).norm() < 0.01 * latent.norm()) == latents
