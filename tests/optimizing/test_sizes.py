"""`optimize` shrinks an input where that is harmless, and fits a detector to a camera's frames."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import edgepack
from edgepack import EdgepackError
from edgepack.formats.accuracy import Drop
from edgepack.formats.preprocessing import Preprocessing
from edgepack.methods.core.context import Context
from edgepack.methods.search.descent import Candidate
from edgepack.models.model import Model
from edgepack.optimizing import optimize_with_frontier, path
from edgepack.optimizing.goals import Goals
from edgepack.optimizing.judge import Judge
from edgepack.optimizing.sizes import Sizes, parse_frames
from edgepack.optimizing.views import TriedView, smoothed
from edgepack.report.frontier import stages_table, verdict
from edgepack.tasks.classes import Classification
from edgepack.training.data import read_data
from edgepack.training.recipe import Recipe
from tests.compiler.detectors import cells
from tests.training import toys

CLASSIFY = Preprocessing(mean=(0,), std=(1,), task="classify")
SETTINGS = {"threads": 1, "points": 1, "folder": "frontier"}


@pytest.fixture(autouse=True)
def in_empty_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(path, "MOVES", [])


def tints(count):
    """Smooth pictures in which one of the three colours is the strongest, which any size shows."""
    labels = torch.arange(count) % 3
    coarse = 0.3 * torch.rand(count, 3, 4, 4) + 0.4 * F.one_hot(labels, 3)[..., None, None]
    return F.interpolate(coarse, 32, mode="bilinear"), labels


@cache
@torch.enable_grad()
def tint_classifier():
    torch.manual_seed(0)
    body = [nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, 1, 1), nn.ReLU()]
    module = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3))
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(40):
        x, y = tints(12)
        optimizer.zero_grad()
        F.cross_entropy(module(x), y).backward()
        optimizer.step()
    return Model(module.eval(), [(1, 3, 32, 32)], "tints", preprocessing=CLASSIFY)


def test_a_smaller_input_is_chosen_and_the_model_still_takes_the_original_tensors():
    data = TensorDataset(tints(600)[0])
    result = optimize_with_frontier(tint_classifier(), "pi4", data=data, max_drop=2, **SETTINGS)
    frontier, point, (x, y) = result.frontier, result.point, tints(90)
    assert max(point.view.size) < 32 and point.ms < 0.8 * frontier.points[0].ms
    assert result.model.input_shapes == [(1, 3, 32, 32)]
    assert result.model.module(x).argmax(1).tolist() == y.tolist()
    assert stages_table(frontier, point)[-1][0] == f"Input {point.view}"
    assert f"to {point.view}." in verdict(frontier)

    unsure = point.model_copy(update={"drop": Drop(value=1, low=-1, high=3)})
    frontier = frontier.model_copy(update={"points": (frontier.points[0], unsure), "chosen": 0})
    number, needed = Goals(2, None, None).unconfirmed(frontier, frontier.points[0])
    assert (number, needed) == (1, 4 * frontier.examples)  # Half the interval takes four times as many.
    frontier = frontier.model_copy(update={"unconfirmed": number, "examples_needed": needed})
    assert f"about {3 * frontier.examples} more held-out examples" in verdict(frontier)


def test_keep_size_leaves_the_input_alone():
    data = TensorDataset(tints(300)[0])
    result = optimize_with_frontier(
        tint_classifier(), "pi4", data=data, max_drop=5, keep_size=True, **SETTINGS
    )
    assert not any(point.view for point in result.frontier.points)


def test_without_labels_the_loss_of_a_size_that_blurs_the_pattern_shows():
    """Moving these stripes by a pixel upsets the network too, which must not excuse the smaller input."""
    model = Model(toys.trained(), [toys.SHAPE], preprocessing=CLASSIFY)
    pixels, labels = toys.pictures(300)
    data = read_data(TensorDataset(x := toys.as_inputs(pixels)), model)
    sizes = Sizes(Context(model, [], [], None, data, Recipe(epochs=0)), None, keeps_size=False)
    judge, view = Judge(sizes, data.whole), sizes.smaller[-1]
    small = sizes.context_at(view).model
    scores = sizes.finished(view, small).module(x)
    true = 100 * np.mean(scores.argmax(1).numpy() != labels)
    assert true > 50 and judge.drop(view, judge.run(view, small)).value == pytest.approx(true, abs=10)


def sizes_of_tints():
    data = read_data(TensorDataset(tints(16)[0]), model := tint_classifier())
    return Sizes(Context(model, [], [], None, data, Recipe(epochs=0)), None, keeps_size=False)


def test_a_smaller_input_gets_a_tighter_crop():
    sizes = sizes_of_tints()
    large, small = (view for view in sizes.smaller if view.size[0] in (28, 16))
    assert [sizes.cropped(small, part).shown[0] for part in (0, 0.5, 1)] == [32, 22, 16]
    assert sizes.cropped(large, 0.5).shown == (30, 30)


def test_the_path_changes_layers_until_a_smaller_size_loses_less():
    made, (middle, smallest) = object.__new__(path.CompressionPath), sizes_of_tints().smaller[-2:]
    made.views = [TriedView(None, 30, 0, ()), TriedView(middle, 16, 16, ()), TriedView(smallest, 13, 32, ())]
    made.steps, made.points_per_error = [Candidate({}, 0, 1, 0), Candidate({}, 0.1, 0.85, 1)], 44
    assert [each.view for each in made._with_views()] == [None, None, middle, middle, smallest, smallest]


def test_a_lucky_size_is_evened_out_and_one_before_a_cliff_stays_cheap():
    def losses(*found):
        return [each.loss for each in smoothed([TriedView(None, 1, loss, ()) for loss in found])]

    assert losses(14, 19, 30) == pytest.approx([14, 21, 30])
    assert losses(1, 2, 90) == pytest.approx([1, 2.3, 90])
    assert losses() == [] and losses(3, 1) == [3, 1]


class BrightCells(nn.Module):
    """A detector that gives each bright cell of 8x8 pixels as a box."""

    def __init__(self):
        super().__init__()
        self.cells, self.scores = nn.Conv2d(3, 16, 8, 8), nn.Conv2d(16, 1, 1)
        nn.init.constant_(self.cells.weight, 1 / 192), nn.init.zeros_(self.cells.bias)
        nn.init.constant_(self.scores.weight, 2), nn.init.constant_(self.scores.bias, -24)

    def forward(self, x):
        scores = self.scores(self.cells(x).relu())
        found = scores.flatten(2).sigmoid()
        return torch.cat([8 * cells(scores)[None] + 0 * found, 8 + 0 * found.expand(-1, 2, -1), found], 1)


def test_frames_drop_the_padding_and_the_boxes_stay_where_they_were():
    rng, steps = np.random.default_rng(0), Preprocessing(mean=(0,), std=(1,), task="yolov8", fit="letterbox")
    Path("frames").mkdir()
    for number in range(64):
        bright = np.kron(rng.random((4, 8)) < 0.1, np.ones((16, 16)))
        Image.fromarray((255 * bright).astype(np.uint8)).convert("RGB").save(f"frames/{number}.png")
    original = Model(BrightCells().eval(), [(1, 3, 64, 64)], "cells", preprocessing=steps)
    settings = {"data": "frames", "frames": "128x64", "keep_size": True, "max_drop": 5}
    result = optimize_with_frontier(original, "pi4", **settings, **SETTINGS)
    assert result.model.input_shapes == [(1, 3, 32, 64)] and result.point.drop.value < 0.5
    assert result.point.macs == result.frontier.original.macs // 2
    assert [row[0] for row in stages_table(result.frontier, result.point)][-1] == "No padding: 64x32"
    answers = (
        edgepack.deploy(each, "host", inputs=["frames/0.png"]).frame for each in (original, result.model)
    )
    before, after = (sorted(tuple(np.round(item.box)) for item in each.found) for each in answers)
    assert before and before == after


@pytest.mark.parametrize("frames", ["1280", "0x720", "wide", "1280x720x3", (99999, 1)])
def test_bad_frames_are_refused(frames):
    assert parse_frames(" 1280 X 720") == parse_frames((1280, 720)) == (720, 1280)
    with pytest.raises(EdgepackError, match="as in 1280x720"):
        parse_frames(frames)


def test_surer_scores_lose_nothing_and_do_not_change_what_noise_loses():
    """The labels are drawn from the original's own probabilities, so the true loss is known."""
    torch.manual_seed(0)
    task, logits = Classification(), 7 * torch.randn(20_000, 10)
    noisy = logits + 0.5 * torch.randn_like(logits)
    true = float((logits.softmax(1).amax(1) - logits.softmax(1).gather(1, noisy.argmax(1)[:, None]).T).mean())
    assert task.small_loss(1.5 * logits, logits) < 1e-4
    assert task.small_loss(noisy, logits) == pytest.approx(true, rel=0.35)
    assert task.small_loss(1.5 * noisy, logits) == pytest.approx(task.small_loss(noisy, logits), rel=0.01)


def test_a_few_easy_examples_show_a_loss_before_any_of_their_answers_changes():
    torch.manual_seed(0)
    logits, task = 12.0 * F.one_hot(torch.arange(60) % 6) + torch.randn(60, 6), Classification()
    noise = torch.randn_like(logits)
    assert torch.equal((logits + 2 * noise).argmax(1), logits.argmax(1))
    little, much = (task.small_loss(logits + size * noise, logits) for size in (1, 2))
    assert 0.001 < little < much / 2 and much < 0.05
