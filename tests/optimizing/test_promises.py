"""`optimize` without labels keeps its promise in each task's own points, or applies only what is safe."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import edgepack
from benchmarks import task_promises
from edgepack.formats.frontier import Frontier
from edgepack.formats.preprocessing import Preprocessing
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.optimizing import optimize_with_frontier
from edgepack.training.data import read_data
from edgepack.training.evaluation import predictions, score_of, task_of
from tests.optimizing import tasks
from tests.training import toys

SETTINGS = {"threads": 1, "points": 1, "folder": "frontier"}


@pytest.fixture(autouse=True)
def in_empty_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@cache
def trained(name):
    return task_promises.trained(name, width=16, side=16, count=1600, epochs=2)


def true_drop(original, model, labelled):
    samples = read_data(labelled, original).whole
    task = task_of(original, samples)
    before, after = (score_of(task, predictions(each.module, samples), samples) for each in (original, model))
    return after.drop_from(before)


def assert_kept(result, original, labelled, goal):
    frontier = result.frontier
    assert frontier.score is None and result.point.drop.high <= goal
    assert result.point.is_original or result.model.losses[0].drop == result.point.drop
    for point in frontier.points:
        assert true_drop(original, open_model(Path("frontier", point.file)), labelled).low <= point.drop.high


@pytest.mark.parametrize(("name", "measure", "goal"), [("segmenter", "miou", 1), ("denoiser", "psnr", 0.1)])
def test_a_segmenter_and_a_denoiser(name, measure, goal):
    original, pictures, labelled = trained(name)
    result = optimize_with_frontier(original, "pi4", data=pictures, **SETTINGS)
    assert result.frontier.measure == measure
    assert_kept(result, original, labelled, goal)


@pytest.mark.parametrize("rows", [0, 5])
def test_a_detector_with_or_without_a_top_k_head(rows):
    original, examples = tasks.yolo(rows), tasks.Squares()
    pictures = TensorDataset(torch.stack([examples[index][0] for index in range(2000, 2300)]))
    result = optimize_with_frontier(original, "pi4", data=pictures, **SETTINGS)
    assert result.frontier.measure == "map" and result.point.ms <= result.frontier.points[0].ms
    assert_kept(result, original, examples, 1)


class WithKeypoints(torch.nn.Module):
    """Each box's keypoints are its two corners."""

    def __init__(self, rows):
        super().__init__()
        self.yolo, self.rows = tasks.AsYolo(rows), rows

    def forward(self, x):
        y = self.yolo(x)
        if self.rows:
            return torch.cat([y, y[..., :4]], 2)
        return torch.cat([y, y[:, :2] - y[:, 2:4] / 2, y[:, :2] + y[:, 2:4] / 2], 1)


class PosedSquares(tasks.Squares):
    def __getitem__(self, index):
        picture, target = super().__getitem__(index)
        points = torch.nn.functional.pad(target["boxes"].view(-1, 2, 2), (0, 1), value=2)
        return picture, target | {"keypoints": points}


@pytest.mark.slow
@pytest.mark.parametrize("rows", [0, 5])
def test_a_pose_model(rows):
    steps = Preprocessing(task="pose", classes=("red", "blue"), keypoint_shape=(2, 2))
    original = Model(WithKeypoints(rows).eval(), [(1, 3, tasks.SIDE, tasks.SIDE)], preprocessing=steps)
    examples = PosedSquares()
    pictures = TensorDataset(torch.stack([examples[index][0] for index in range(2000, 2300)]))
    result = optimize_with_frontier(original, "pi4", data=pictures, **SETTINGS)
    assert result.frontier.measure == "keypoint_map" and not result.point.is_original
    assert_kept(result, original, examples, 1)


def test_an_unknown_task_gets_only_what_is_safe_for_any(capsys):
    original, pictures, labelled = trained("denoiser")
    result = optimize_with_frontier(
        original, "pi4", data=pictures, preprocessing={"task": "none"}, max_drop=5, **SETTINGS
    )
    assert "--task" in capsys.readouterr().err and result.frontier.goal == "--max-drop 0.3"
    assert true_drop(original, result.model, labelled).value < 0.1


def test_a_drop_of_nothing_is_met_by_the_original_and_the_page_claims_no_score():
    x = toys.pictures(200)[0]
    np.savez("x.npz", x=x)
    result = optimize_with_frontier(
        toys.trained(), "pi4", data="x.npz", preprocessing={"task": "classify"}, max_drop=0, **SETTINGS
    )
    assert result.point.is_original and not result.model.losses
    noise = torch.randn(toys.SHAPE)
    torch.testing.assert_close(result.model.module(noise), toys.trained()(noise))
    assert Frontier.load(Path("frontier")) == result.frontier
    page = Path("frontier/report.html").read_text()
    assert "the score itself is not known" in page and "The original's is" not in page


def test_the_loss_goes_with_the_file_into_its_report_until_it_is_trained(capsys):
    edgepack.save(toys.trained(), "toy.epk")
    toys.write_npz("toy.npz", 600)
    toys.command(
        ["compress", "toy.epk", "--method", "int8", "--data", "toy.npz", "--board", "pi4", "-o", "8.epk"]
    )
    printed, (loss,) = capsys.readouterr().out, open_model("8.epk").losses
    before, after = (edgepack.evaluate(each, "toy.npz", held_out=True).top1 for each in ("toy.epk", "8.epk"))
    assert loss.labelled and loss.drop.value == pytest.approx(100 * (before - after), abs=1e-6)
    last = printed.splitlines()[-1]
    assert str(loss) in printed and "frames a second" in last and "100.0%" not in last
    assert f"{Path('8.epk').stat().st_size:,} bytes" in last
    assert edgepack.deploy("8.epk", "host", out="run").losses == (loss,)
    assert str(loss) in Path("run/report.html").read_text()
    assert not open_model(edgepack.train("8.epk", "toy.npz")).losses
