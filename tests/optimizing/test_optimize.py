"""`optimize` from end to end, on networks that learn in seconds, with real builds under QEMU."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.formats.frontier import Frontier
from edgepack.models.sources import open_model
from edgepack.optimizing import optimize_with_frontier, path, points
from edgepack.tasks.classes import Classification
from tests.optimizing import tasks
from tests.training import toys


@pytest.fixture(autouse=True)
def in_empty_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_command_keeps_its_promise_resumes_and_names_the_nearest_goal(capsys, monkeypatch):
    edgepack.save(toys.trained(), "<b>toy.epk")
    toys.write_npz("toy.npz", 1200)
    command = [
        "optimize",
        "<b>toy.epk",
        "--board",
        "pi4",
        "--threads",
        "1",
        "--data",
        "toy.npz",
        "-o",
        "out.epk",
    ]
    steps = []

    def interrupt(tools, draft):
        steps.append(draft.design.step)
        if len(steps) == 2:
            raise EdgepackError("interrupted")

    monkeypatch.setattr(points, "STAGES", [interrupt, *points.STAGES])
    with pytest.raises(SystemExit):
        edgepack.cli.main([*command, "--points", "2"])
    assert not Path("out.epk").exists()
    capsys.readouterr()
    toys.command([*command, "--points", "2", "--json"])
    assert steps[2] == steps[1] and 0 not in steps[2:]  # The first point is not made again.

    found, frontier = json.loads(capsys.readouterr().out), Frontier.load(Path("out.frontier"))
    plain, chosen = frontier.points[0], frontier.points[frontier.chosen]
    assert found["drop"]["high"] <= 1 and found["ms"] == chosen.ms < 0.85 * plain.ms < frontier.original.ms
    assert toys.accuracy(edgepack.load("out.epk"), 2000) >= toys.accuracy(toys.trained(), 2000) - 0.01
    record = edgepack.deploy("out.epk", "pi4", threads=1)
    assert record.timing == frontier.timing == "estimated"
    assert record.latency_ms == pytest.approx(chosen.ms, rel=0.02)
    page = Path(found["report"]).read_text()
    assert page.count("data:image/svg+xml") == 3 and "What each stage bought" in page
    assert all(Path("out.frontier", point.file).exists() for point in frontier.points)

    with pytest.raises(SystemExit):
        edgepack.cli.main([*command, "--points", "1", "--latency", "0.0001ms"])
    fastest = min(point.ms for point in Frontier.load(Path("out.frontier")).points)
    nearest = capsys.readouterr().err.partition("the fastest possible is --latency ")[2].partition("ms")[0]
    assert fastest <= float(nearest) < 1.02 * fastest and fastest < chosen.ms


def test_a_detector_is_scored_by_its_own_metric_on_lists_of_dicts():
    module, data = tasks.detector(), tasks.Squares()
    settings = {"shape": (1, 3, 24, 24), "data": data, "threads": 1, "points": 1, "max_drop": 3}
    result = optimize_with_frontier(module, "pi4", metric=f"{tasks.__file__}:recall", **settings)
    assert result.frontier.measure == "metric" and result.frontier.score > 90 and result.point.number == 1
    pictures, targets = zip(*(data[index] for index in range(2000, 2300)), strict=True)
    before, after = (
        tasks.recall(each(torch.stack(pictures)), targets) for each in (module, result.model.module)
    )
    assert after >= before - 0.03
    assert set(result.model.module(pictures[0][None])) == {"boxes", "scores"}
    with pytest.raises(EdgepackError, match="name the head with --task"):
        edgepack.optimize(module, "pi4", **settings)
    with pytest.raises(EdgepackError, match="the metric raised KeyError"):
        edgepack.optimize(module, "pi4", metric=lambda outputs, targets: outputs["masks"], **settings)


def test_less_stays_in_float32_where_the_goal_allows_it(monkeypatch):
    data = toys.write_npz("toy.npz", 600)
    monkeypatch.setattr(Classification, "layer_error", 0.001)  # The last layer leaves about twice that.
    monkeypatch.setattr(path, "MOVES", [])
    settings = {"data": data, "threads": 1, "points": 1, "folder": "frontier"}
    (plain,) = optimize_with_frontier(toys.trained(), "pi4", latency=1, **settings).frontier.points
    result = optimize_with_frontier(toys.trained(), "pi4", max_drop=10, **settings)
    lowered = result.frontier.points[1]
    assert lowered.stages == ["less precise int8"] and lowered.layer_error > plain.layer_error
    assert lowered.forms.get("float32", 0) < plain.forms["float32"]
    assert result.point.is_lowered and result.point.ms < plain.ms and result.point.drop.high <= 10


def test_a_size_is_that_of_the_built_program():
    widths = (3, 16), (16, 128), (128, 128), (128, 128)
    module = nn.Sequential(*(part for each in widths for part in (nn.Conv2d(*each, 3, 2, 1), nn.ReLU())))
    data = torch.utils.data.TensorDataset(torch.randn(64, 3, 32, 32))
    settings = {"shape": (1, 3, 32, 32), "data": data, "points": 1, "folder": "frontier"}
    result = optimize_with_frontier(module, "pi4", size="350kB", **settings)
    edgepack.save(result.model, "small.epk")
    size = edgepack.build("small.epk", "pi4", "built", library=False).program.stat().st_size
    assert 300_000 < size == result.point.bytes <= 350_000 < result.frontier.points[0].bytes
    assert result.frontier.measure == "closeness"
    with pytest.raises(EdgepackError, match=r"nearest of use is about --size \d+kB"):
        edgepack.optimize(module, "pi4", size="20kB", **settings)


def test_an_upscaler_meets_a_time_and_training_wins_some_of_its_loss_back():
    photographs = Path(pytest.importorskip("skimage").data_dir)
    for part, name in (("train", "chelsea.png"), ("test", "coffee.png")):
        Path("photos", part).mkdir(parents=True)
        shutil.copy(photographs / name, Path("photos", part))
    settings = {"data": "photos", "batch_size": 16}
    module = edgepack.train("edsr_small", shape=(1, 3, 8, 8), lr=0.01, epochs=2, **settings)
    result = optimize_with_frontier(module, "pi4", latency=0.45, epochs=1, points=1, threads=1, **settings)
    frontier = result.frontier
    assert (frontier.measure, frontier.unit) == (
        "psnr",
        "dB",
    ) and result.point.ms <= 0.45 * frontier.original.ms
    trained = next(point for point in frontier.points if point.epochs)
    untrained = next(point for point in frontier.points if point.step == trained.step and not point.epochs)
    assert trained.drop.value < untrained.drop.value


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": "2 bananas"}, "such as 2MB"),
        ({"max_drop": -1}, "--max-drop is -1"),
        ({"latency": "25"}, "such as 25ms"),
        ({"points": 0}, "--points is 0"),
        ({"threads": 9}, "choose 1 to 4"),
        ({"metric": "missing.py:score"}, "no file missing.py"),
        ({"count": 40}, "give at least 60 examples"),
    ],
)
def test_bad_input_is_refused_before_the_search(arguments, message):
    arguments = dict(arguments)
    data = toys.write_npz("toy.npz", arguments.pop("count", 200))
    with pytest.raises(EdgepackError, match=message):
        edgepack.optimize(toys.trained(), "pi4", data=data, folder="frontier", **arguments)
    assert not Path("frontier").exists()


def test_a_quantised_model_is_rounded_again_or_else_given_back(monkeypatch):
    data = toys.write_npz("toy.npz", 600)
    arrived = open_model(edgepack.compress(toys.trained(), "int8", data=data, plain=True))
    monkeypatch.setattr(path, "MOVES", [])
    settings = {"data": data, "threads": 1, "points": 1, "max_drop": 10, "keep_size": True}
    better = optimize_with_frontier(arrived, "pi4", **settings)
    assert better.point.stages == ["int8"] and better.point.ms < better.frontier.original.ms
    monkeypatch.setattr(Classification, "layer_error", 1e-4)  # Every candidate is then mostly float32.
    same = optimize_with_frontier(better.model, "pi4", **settings | {"max_drop": 0})
    assert same.point.is_original and same.point.ms == pytest.approx(better.point.ms, rel=0.01)
    assert torch.equal(*(each.model.module(toys.as_inputs(toys.pictures(4)[0])) for each in (same, better)))


def test_a_binary_network_is_the_last_resort_for_a_time():
    data = toys.write_npz("toy.npz", 200)
    settings = {"data": data, "epochs": 1, "batch_size": 16, "points": 1, "threads": 1, "folder": "frontier"}
    with pytest.raises(EdgepackError, match="the fastest possible is --latency"):
        edgepack.optimize(toys.trained(), "pi4", latency=0.01, **settings)
    assert Frontier.load(Path("frontier")).points[-1].stages == ["binary", "trained", "int8"]
    assert not list(Path("frontier").glob("*.checkpoint*"))
