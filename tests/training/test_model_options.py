"""The options that go with MODEL on every command."""

import inspect
import json

import numpy as np
import pytest
import torch

import edgepack
from edgepack.cli import app
from tests.training import toys


def test_every_command_with_a_model_takes_them():
    taken = {each.name: set(inspect.signature(each.callback).parameters) for each in app.registered_commands}
    with_model = {name: options for name, options in taken.items() if "spec" in options}
    assert len(with_model) == 9
    assert all({"bgr", "task", "classes", "keep_classes"} <= options for options in with_model.values())


@pytest.fixture
def blue_first(tmp_path, monkeypatch):
    """A model that names a picture's brightest channel if it gets blue first, and pictures for it."""
    monkeypatch.chdir(tmp_path)
    module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 3))
    module.load_state_dict({"2.weight": torch.eye(3).flip(0), "2.bias": torch.zeros(3)})
    edgepack.save(module, "m.epk", torch.zeros(toys.SHAPE))
    labels = np.arange(30) % 3
    pixels = np.broadcast_to(np.eye(3, dtype=np.uint8)[labels, None, None] * 200, (30, 8, 8, 3))
    np.savez("colours.npz", x=pixels, y=labels)


@pytest.mark.parametrize(
    ("settings", "options", "top1"),
    [("", [], 1 / 3), ("", ["--bgr"], 1), ("bgr = true", [], 1), ("bgr = true", ["--rgb"], 1 / 3)],
)
def test_bgr_puts_blue_first(settings, options, top1, blue_first, tmp_path, capsys):
    (tmp_path / "edgepack.toml").write_text(f'model = "m.epk"\nmean = 0.0\nstd = 1.0\n{settings}')
    toys.command(["eval", "m.epk", "--data", "colours.npz", "--trust-data", "--json", *options])
    assert json.loads(capsys.readouterr().out)["top1"] == pytest.approx(top1)
