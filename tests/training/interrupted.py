"""Runs that an earlier release began. With that release, and never a later one, this wrote `checkpoints/`:

python tests/training/interrupted.py tests/training/checkpoints/RELEASE
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import edgepack
from edgepack.models.preprocessing import Preprocessing
from edgepack.training import loop

STOP = 7
"""The step after which a run is interrupted."""
RUNS = {"own_classes": ("across", "down", "flat"), "other_classes": ("columns", "rows"), "defaults": None}


def network():
    """Its weights owe nothing to PyTorch's generator."""
    layers = (nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    module = nn.Sequential(*layers, nn.Linear(4, 3))
    for number, weight in enumerate((module[0].weight, module[0].bias, *module[-1].parameters())):
        weight.data = ((torch.arange(weight.numel()) * 37 + number) % 17 - 8).view(weight.shape) / 32
    module[1].running_mean += 0.125
    module[1].running_var /= 64
    return module.eval()


def write_data(folder, names):
    """Stripes in noise: pictures that have to be resized, or without names an .npz."""
    count, side = (160, 12) if names else (1600, 8)
    labels, (rows, columns) = np.arange(count) % len(names or "abc"), np.indices((side, side)) * 8 // side
    patterns = np.stack([rows % 2, columns % 2, np.full((side, side), 0.5)])
    noise = np.random.RandomState(0).randint(0, 40, (count, side, side, 3))
    pixels = (40 + 140 * patterns[labels][..., None] + noise).astype(np.uint8)
    if not names:
        np.savez(folder / "data.npz", x=pixels, y=labels)
        return folder / "data.npz"
    for number, (picture, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder / names[label]).mkdir(exist_ok=True)
        Image.fromarray(picture).save(folder / names[label] / f"{number:03}.png")
    return folder


def train(run, folder, checkpoint, **settings):
    names = RUNS[run]
    steps = Preprocessing(mean=(0.5,), std=(1,), resize=9 if names else None, classes=RUNS["own_classes"])
    own = {"epochs": 4, "batch_size": 16, "lr": 0.1} if names else {}
    settings = {"device": "cpu", "precision": "float32", **own, **settings}
    data = write_data(folder, names)
    return edgepack.train(
        network(), data, shape=(1, 3, 8, 8), preprocessing=steps, checkpoint=checkpoint, **settings
    )


def _interrupt(path, run, state, write=loop.write_checkpoint):
    if state["step"] == STOP:
        write(path, run, state)
        raise KeyboardInterrupt


if __name__ == "__main__":
    loop.fit.__kwdefaults__["checkpoint_seconds"] = 0
    loop.write_checkpoint = _interrupt
    for each in RUNS:
        with tempfile.TemporaryDirectory() as home, suppress(KeyboardInterrupt):
            train(each, Path(home), Path(f"{sys.argv[1]}-{each}.checkpoint"))
