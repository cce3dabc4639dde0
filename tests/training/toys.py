"""A small task that a small network learns in a second: which of four patterns hides in a noisy picture."""

from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from edgepack.cli import main
from edgepack.formats.preprocessing import Preprocessing
from edgepack.models.model import Model

CLASSES = ("across", "checks", "down", "flat")
SHAPE = (1, 3, 8, 8)
UNIT = Preprocessing(mean=(0,), std=(1,))


def network(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = []
        for inputs, outputs, stride in ((3, 16, 1), (16, 24, 2), (24, 24, 1)):
            conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            layers += [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(24, len(CLASSES)))
        return nn.Sequential(*layers, *head).eval()


def pictures(count, seed=0):
    """uint8 `[count, 8, 8, 3]` and labels."""
    rows, columns = np.indices((8, 8))
    patterns = np.stack([rows % 2, (rows + columns) % 2, columns % 2, np.full((8, 8), 0.5)])
    labels = np.arange(count) % len(CLASSES)
    noise = np.random.default_rng(seed).normal(0, 30, (count, 8, 8, 3))
    return np.clip(110 + 35 * patterns[labels][..., None] + noise, 0, 255).astype(np.uint8), labels


def as_inputs(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).float().contiguous() / 255


def write_npz(path, count=320, seed=0):
    x, y = pictures(count, seed)
    np.savez(path, x=x, y=y)
    return path


def write_folder(root, count, seed=0, names=CLASSES):
    for number, (pixels, label) in enumerate(zip(*pictures(count, seed), strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / names[label] / f"{number:04}.png")
    return root


@cache
@torch.enable_grad()
def _trained_state():
    """By a plain PyTorch loop, so that it owes nothing to the trainer under test."""
    module, (x, y) = network().train(), pictures(1024, seed=100)
    optimizer = torch.optim.Adam(module.parameters(), 0.005)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for rows in torch.arange(1024).repeat(4).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(module(as_inputs(x[rows])), torch.from_numpy(y[rows])).backward()
            optimizer.step()
    return module.state_dict()


def trained():
    module = network()
    module.load_state_dict(_trained_state())
    return Model(module, [SHAPE], "Sequential", preprocessing=UNIT).labelled_module()


@torch.no_grad()
def accuracy(module, count=400, seed=99):
    x, y = pictures(count, seed)
    return float((module.eval()(as_inputs(x)).argmax(1).numpy() == y).mean())


def command(arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 0


def same_weights(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)
