"""Shift and mirror pictures at random, a whole batch at once."""

import torch
import torch.nn.functional as F
from torch import Tensor

_STANDARD_ERRORS = 4


def augment(images: Tensor, flip: bool) -> Tensor:
    """Shift each NCHW image by up to an eighth of its size, reflecting at the border, and mirror half."""
    count, _, height, width = images.shape
    dy, dx = height // 8, width // 8
    padded = F.pad(images, (dx, dx, dy, dy), mode="reflect").permute(0, 2, 3, 1)
    rows = torch.randint(2 * dy + 1, (count, 1)) + torch.arange(height)
    columns = torch.randint(2 * dx + 1, (count, 1)) + torch.arange(width)
    if flip:
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    picked = padded[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]
    return picked.permute(0, 3, 1, 2)


def mirroring_swaps_classes(images: Tensor, labels: Tensor) -> bool:
    """Return whether the mirror images of some class look like another, as those of b or a left arrow do.

    An NCHW image looks like the class whose other images correlate with it best, in pixels or in edges.
    """
    classes = labels.unique(return_inverse=True)[1]
    edges = torch.stack(torch.gradient(images, dim=(2, 3))).square().sum((0, 2))[:, None].sqrt()
    return any(_swaps(x - x.mean((2, 3), keepdim=True), classes) for x in (images, edges))


def _swaps(x: Tensor, classes: Tensor) -> bool:
    members, plain = F.one_hot(classes).float(), F.normalize(x.flatten(1))

    def likeness(views: Tensor) -> tuple[Tensor, Tensor]:
        kernel = (F.normalize(views.flatten(1)) @ plain.T).relu().fill_diagonal_(0) ** 3
        return (kernel @ members / members.sum(0)).max(1)

    (own, seen), (other, mirrored) = likeness(x), likeness(x.flip(3))
    lost = (seen == classes) & (mirrored != classes) & (other > own / 2)
    won = (seen != classes) & (mirrored == classes)
    groups = F.pad(members, (0, 1), value=1)  # Each class, and all together.
    losses, wins = lost.float() @ groups, won.float() @ groups
    return bool((losses - wins > _STANDARD_ERRORS * (losses + wins).sqrt()).any())
