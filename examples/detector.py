"""A detector of red, green and blue things, with the outputs of a YOLOv8 and weights that were set by hand.

It stands in for a trained one, so that the examples run with nothing to download.
"""

import torch
from torch import nn

SIDE, REACH = 160, 41


class Blobs(nn.Module):
    """Each cell scores the colours around it, and its box is their centre and spread."""

    def __init__(self):
        super().__init__()
        self.colours = nn.Conv2d(3, 3, 1)
        self.colours.weight.data = (30 * torch.eye(3) - 10).reshape(3, 3, 1, 1)
        self.colours.bias.data.fill_(-5)
        y, x = torch.meshgrid(*[torch.arange(SIDE) + 0.5] * 2, indexing="ij")
        self.register_buffer("moments", torch.stack([x, y, x * x, y * y, x**0])[None])

    def forward(self, pixels):
        masks = self.colours(pixels).clamp(0, 1)
        sums = nn.functional.avg_pool2d(masks.amax(1, keepdim=True) * self.moments, 2 * REACH + 1, 8, REACH)
        means = sums[:, :4] / (sums[:, 4:] + 1e-6)
        sizes = (12 * (means[:, 2:] - means[:, :2] ** 2)).clamp(min=1).sqrt()
        return torch.cat([means[:, :2], sizes, nn.functional.avg_pool2d(masks, 8)], 1).flatten(2)
