"""Change pictures at random, a whole batch at once."""

from math import log, radians

import torch
import torch.nn.functional as F
from torch import Tensor

_STANDARD_ERRORS = 4
_SIDES, _STRETCH, _TURN = (0.6, 1.2), 1.2, radians(12)
"""A view has these shares of the picture's side, and is stretched and turned by up to so much."""
_GAIN, _TINT = 0.25, 0.08
"""Contrast and brightness change by up to the first share, and each channel's by up to the second."""
_BLENDED, _PATCHED = 0.25, 0.25
"""These shares of the pictures are blended with another, and get a patch of another."""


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


def _uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def varied(images: Tensor, flip: bool, resamples: bool) -> Tensor:
    """Change NCHW images so much that only a teacher can label them: their view, their colours, and by
    mixing them. Without `resamples`, the view moves by whole pixels."""
    images = _viewed(images, flip) if resamples else augment(images, flip)
    return _patched(blended(_recoloured(images)))


def _viewed(images: Tensor, flip: bool) -> Tensor:
    """Zoom, stretch, turn and shift each image, reflecting at the border."""
    count, _, height, width = images.shape
    side = _uniform(log(_SIDES[0]), log(_SIDES[1]), count, 1).exp()
    sides = side * (_uniform(-1, 1, count, 1) * torch.tensor([0.5, -0.5]) * log(_STRETCH)).exp()
    centres = _uniform(-1, 1, count, 2) * ((1 - sides).clamp(min=0) + 0.15)
    if flip:
        sides[:, 0] *= _uniform(-1, 1, count).sign()
    angles = _uniform(-_TURN, _TURN, count) * (torch.rand(count) < 0.5)
    cos, sin = angles.cos(), angles.sin()
    turns = torch.stack([cos, -sin * height / width, sin * width / height, cos], 1).view(count, 2, 2)
    matrices = torch.cat([turns * sides[:, None], centres[..., None]], 2)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def _recoloured(images: Tensor) -> Tensor:
    """Change contrast, brightness and tint within the range that the batch has, however it is normalised."""
    count, channels = images.shape[:2]
    low, high = (extreme((0, 2, 3), keepdim=True) for extreme in (images.amin, images.amax))
    gains, shifts = (
        _uniform(-_GAIN, _GAIN, count, 1, 1, 1) + _uniform(-_TINT, _TINT, count, channels, 1, 1)
        for _ in range(2)
    )
    shifts = shifts * (high - low) / 4 - gains * (high + low) / 2
    return torch.addcmul(shifts, images, 1 + gains).clamp_(low, high)


def blended(examples: Tensor) -> Tensor:
    """Blend some examples of any shape with their neighbours in the batch (mixup)."""
    shape = len(examples), *[1] * (examples.ndim - 1)
    return examples.lerp(examples.roll(1, 0), _uniform(0, 0.5, *shape) * (torch.rand(shape) < _BLENDED))


def _patched(images: Tensor) -> Tensor:
    """Give some images a rectangle of their neighbour in the batch (CutMix), in place."""
    size = torch.tensor(images.shape[2:])
    for index in (torch.rand(len(images)) < _PATCHED).nonzero()[:, 0].tolist():
        sides = size * _uniform(0.3, 0.7, 2)
        corner = (size - sides) * torch.rand(2)
        rows, columns = map(slice, corner.long().tolist(), (corner + sides).long().tolist())
        images[index, :, rows, columns] = images[index - 1, :, rows, columns]
    return images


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
