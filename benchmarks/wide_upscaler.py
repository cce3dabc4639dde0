"""A super-resolution network of EDSR's usual width, short enough to train on one core in minutes."""

from typing import Any

import torch
from torch import Tensor, nn

from edgepack.models.zoo.upscalers import EDSR


def network() -> nn.Module:
    return EDSR(scale=2, blocks=4, width=64, gain=1.0, skip=True)


def luma_psnr(outputs: Tensor, targets: Tensor) -> Any:
    """A `--metric`, as papers score: by picture, on luma, for pixels from 0 to 1."""
    error = torch.einsum("ncyx,c->nyx", outputs - targets, torch.tensor([0.257, 0.504, 0.098]))
    return (-10 * (error.square().mean((1, 2)) + 1e-6).log10()).mean()
