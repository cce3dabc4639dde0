"""A network just large enough for factorising to save time."""

import torch
from torch import nn

from edgepack.models.model import Model

SHAPE = (1, 3, 8, 8)


def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU()]
        for _ in range(3):
            layers += [nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()]
        module = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)).eval()
    return Model(module, [SHAPE], "Sequential", random_weights=True).labelled_module()
