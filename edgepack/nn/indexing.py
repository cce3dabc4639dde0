"""What the operators that choose elements compute. Indices are whole numbers in the input's float type.

PyTorch's own leave ties open or have no fixed shape. During export each of these stays one node.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def top_indices(x: Tensor, axis: int, count: int) -> Tensor:
    """Return the indices of the `count` largest along an axis, largest first. Of equals the earlier leads."""
    if count == 1:
        return x.argmax(axis, keepdim=True).to(x.dtype)
    return x.argsort(dim=axis, descending=True, stable=True).narrow(axis, 0, count).to(x.dtype)


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Gather along an axis, with indices that broadcast over the others. One outside the axis gives 0."""
    inside = (indices >= 0) & (indices < x.shape[axis])
    return torch.where(inside, x.take_along_dim(torch.where(inside, indices, 0).long(), axis), 0)


def overlaps(box: Tensor, others: Tensor) -> Tensor:
    """Return the intersection over union of a box with each of the others."""
    shared = (others[:, 2:].minimum(box[2:]) - others[:, :2].maximum(box[:2])).clamp(min=0).prod(1)
    return shared / ((others[:, 2:] - others[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - shared)


def suppress(boxes: Tensor, scores: Tensor, count: int, overlap: float, threshold: float) -> Tensor:
    """Apply greedy non-maximum suppression to `boxes` [batch, n, 4] by `scores` [batch, classes, n].

    A box is its two low coordinates, then its two high ones. Each class keeps at most `count` that score
    over `threshold`. The rows are batch, class and box; after the last, they are -1.
    """
    batch, classes, _ = scores.shape
    rows = []
    for item in range(batch):
        for kind in range(classes):
            left = scores[item, kind].argsort(descending=True, stable=True)
            left = left[scores[item, kind, left] > threshold]
            for _ in range(count):
                if not len(left):
                    break
                best, left = left[0], left[1:]
                rows.append([item, kind, int(best)])
                left = left[~(overlaps(boxes[item, best], boxes[item, left]) > overlap)]
    return boxes.new_tensor(rows + [[-1] * 3] * (batch * classes * count - len(rows)))


def _empty_rows(boxes: Tensor, scores: Tensor, count: int, *_: float) -> Tensor:
    return boxes.new_empty(scores.shape[0] * scores.shape[1] * count, 3)


_LIBRARY = torch.library.Library("edgepack", "FRAGMENT")


def _registered(function: Callable[..., Tensor], arguments: str) -> Callable[..., Tensor]:
    name = function.__name__
    _LIBRARY.define(f"{name}({arguments}) -> Tensor")
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")

    def call(*inputs: Tensor, **options: Any) -> Tensor:
        exporting = torch.compiler.is_exporting()
        return (getattr(torch.ops.edgepack, name) if exporting else function)(*inputs, **options)

    return call


CHOOSERS = {
    "top_indices": _registered(top_indices, "Tensor x, int axis, int count"),
    "gather": _registered(gather, "Tensor x, Tensor indices, int axis"),
    "suppress": _registered(
        suppress, "Tensor boxes, Tensor scores, int count, float overlap, float threshold"
    ),
}
_LIBRARY.impl("suppress", _empty_rows, "Meta")
