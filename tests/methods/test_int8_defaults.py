"""int8 with its defaults keeps a model's accuracy, whatever it was calibrated on."""

import numpy as np
import pytest
import torch
from torch import nn

import edgepack
from edgepack.compression import compress_with_plan
from edgepack.formats.preprocessing import Preprocessing
from edgepack.methods.fitting.exposure import fully_exposed
from edgepack.methods.int8.float_layers import time_shares
from edgepack.methods.layers import list_layers
from edgepack.models.model import Model
from edgepack.training.data import read_data

QVALUES = Preprocessing(mean=(0,), std=(1,))


def read_back(pixels, path):
    np.savez(path, x=pixels)
    samples = read_data(path, Model(nn.Identity(), [(1, 3, 16, 16)], preprocessing=QVALUES)).train
    return samples, fully_exposed(samples, QVALUES)


def test_only_dark_pictures_are_brightened_and_never_their_letterbox(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), np.uint8)
    given, used = read_back(pixels, tmp_path / "day.npz")
    assert used is given
    pixels //= 4
    pixels[:, :3] = 114
    inputs = next(read_back(pixels, tmp_path / "dusk.npz")[1].batches(40))[0]
    assert (inputs[:, :, 3:].amax((1, 2, 3)) > 0.99).sum() == 20
    assert torch.allclose(inputs[:, :, :3], torch.tensor(114 / 255))


def test_a_network_that_was_calibrated_at_dusk_works_by_day(shared_data, tmp_path):
    day = shared_data / "cifar10" / "exact-test-1000.npz"
    with np.load(shared_data / "cifar10" / "exact-train-2000.npz") as file:
        np.savez(tmp_path / "dusk.npz", x=(0.35 * file["x"][:300]).astype(np.uint8))
    original = edgepack.load("resnet20", weights=shared_data / "checkpoints" / "resnet20.th")
    small = edgepack.compress(original, "int8", data=tmp_path / "dusk.npz", trust_data=True)
    before, after = (edgepack.evaluate(each, day, limit=400).top1 for each in (original, small))
    assert after >= before - 0.015


class CloseCall(nn.Module):
    """Two of its classes are nearly one, so an error that is small beside the scores changes many answers."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
        )
        last = self.layers[-1]
        last.weight.data[1] = last.weight.data[0] + 0.02 * last.weight.data[2]
        last.weight.data[2], last.bias.data = -last.weight.data[0], torch.tensor([0.0, 0, -1])
        last.bias.data[1] = -self.layers(torch.randn(999, 64))[:, :2].diff().median()

    def forward(self, x):
        return self.layers(x)


def test_the_precision_is_raised_until_the_answers_hold(tmp_path):
    module, x = CloseCall().eval(), torch.randn(4000, 64)
    np.savez(tmp_path / "x.npz", x=x[:600])
    settings = {"example_input": x[:1], "data": tmp_path / "x.npz", "preprocessing": {"task": "classify"}}
    fixed, checked = (
        compress_with_plan(module, "int8", layer_error=limit, **settings) for limit in (0.05, None)
    )
    changed = [
        (each.model.module(x).argmax(1) != module(x).argmax(1)).float().mean() for each in (fixed, checked)
    ]
    assert changed[1] < 0.5 * changed[0] and changed[0] > 0.04


def test_a_head_counts_by_its_weights_since_it_waits_for_them():
    layers = nn.Conv2d(3, 16, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 1000)
    shares = time_shares(list_layers(Model(nn.Sequential(*layers), [(1, 3, 128, 128)]), ()))
    assert shares == pytest.approx({"0": 0.998, "3": 0.487}, abs=0.001)
