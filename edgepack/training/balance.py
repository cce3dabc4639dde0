"""Weighting a model's outputs so that none drowns another, as boxes in pixels would a detector's scores."""

from collections.abc import Sequence

import torch
from torch import Tensor

_GAP = 10
"""Features that are all this many times as large as the rest are of another kind."""
_LEADING = 10


def is_class_scores(output: Tensor) -> bool:
    """`[N, classes]`, or the `[N, classes, 1, 1]` that a convolutional head leaves."""
    return output.ndim >= 2 and output[0].numel() == output.shape[1] > 1


def _seam(output: Tensor) -> tuple[int, int] | None:
    """The axis and the place where boxes meet scores in one tensor: four numbers at either end of it."""
    if output.ndim < 3:
        return None
    for axis in sorted({1, output.ndim - 1}, key=lambda axis: output.shape[axis]):
        sizes = output.detach().movedim(axis, 0).flatten(1).float().square().mean(1).sqrt()
        for boxes, rest, place in ((sizes[:4], sizes[4:], 4), (sizes[-4:], sizes[:-4], len(sizes) - 4)):
            if len(rest) and boxes.min() > _GAP * rest.max():
                return axis, place
    return None


def parts(outputs: Sequence[Tensor], like: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each kind of output, paired with the same of `like`. Class scores lose the mean that they share."""
    found: list[tuple[Tensor, Tensor]] = []
    for pair in zip(outputs, like, strict=True):
        ours, theirs = (each if each.is_floating_point() else each.float() for each in pair)
        if is_class_scores(theirs):
            found.append((ours - ours.mean(1, keepdim=True), theirs - theirs.mean(1, keepdim=True)))
        elif seam := _seam(theirs):
            found += zip(*(each.tensor_split([seam[1]], seam[0]) for each in (ours, theirs)), strict=True)
        else:
            found.append((ours, theirs))
    return found


def deciding(outputs: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
    """Of class scores, only those of the classes that lead in `like`.

    Among a thousand scores, the loss of the one that stands out is a small error, and a wrong answer.
    """
    return [
        ours.gather(1, theirs.topk(_LEADING, 1).indices)
        if is_class_scores(theirs) and theirs.shape[1] > _LEADING
        else ours
        for ours, theirs in zip(outputs, like, strict=True)
    ]


def projection(outputs: Sequence[Tensor], generator: torch.Generator) -> Tensor:
    """A random one. On average, the square of its change is that of the outputs' relative error."""
    kinds, total = parts(outputs, outputs), torch.zeros((), requires_grad=True)
    for y, _ in kinds:
        size = y.detach().norm().clamp(min=1e-20)
        total = total + (y * torch.randn(y.shape, generator=generator)).sum() / size
    return total / len(kinds) ** 0.5
