"""Change a picture's size by the conventions of ONNX and LiteRT, which differ from PyTorch's."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch

from edgepack.graph.builder import Builder
from edgepack.graph.ops import resize_places
from edgepack.graph.writer import Value
from edgepack.importers.aten_rules import RULES as ATEN

Places = Sequence[Sequence[Any]]
"""For the rows and then the columns, this lists where in the input each output lies."""


def resampled(
    b: Builder, x: Value, rounded: Places, exact: Places, nearest: bool, scales: list[float] | None = None
) -> Value:
    """Emit PyTorch's resize that reads the `rounded` places or else the `exact` ones, if there is one."""
    shape = (*x.shape[:2], *map(len, rounded))
    kinds = (
        [("nearest", False), ("nearest-exact", False)]
        if nearest
        else [("bilinear", False), ("bilinear", True)]
    )
    for wanted, (kind, corners), by in product((rounded, exact), kinds, [scales, None] if scales else [None]):
        attrs: dict[str, Any] = {"mode": kind, "align_corners": corners, "scales": by}
        if all(_reads(attrs, x.shape[2 + i], i, wanted[i]) for i in range(2)):
            return b.emit("resize", x, shape=shape, **attrs)
    if nearest:
        return b.take(b.take(x, 2, rounded[0]), 3, rounded[1])
    # Otherwise each axis is multiplied by its matrix of interpolation weights.
    rows, columns = (
        (1 - (torch.tensor(exact[i])[:, None] - torch.arange(x.shape[2 + i])).abs()).clamp(min=0).float()
        for i in range(2)
    )
    return b.emit("matmul", rows, b.emit("matmul", x, columns.t()))


def _reads(attrs: dict[str, Any], size: int, axis: int, positions: Sequence[float]) -> bool:
    read = resize_places(attrs, axis, size, len(positions))
    return torch.allclose(read, torch.tensor(positions, dtype=torch.float32), rtol=1e-6, atol=1e-5)


def _swap_channels(b: Builder, x: Value, outer: int) -> Value:
    return ATEN["channel_shuffle"](b, x, outer) if 1 < outer < x.shape[1] else x


def depth_to_space(b: Builder, x: Value, factor: int) -> Value:
    """Shuffle pixels whose place in a block is the channels' outer index. In PyTorch it is the inner."""
    return b.emit("pixel_shuffle", _swap_channels(b, x, factor**2), factor=factor)


def space_to_depth(b: Builder, x: Value, factor: int) -> Value:
    return _swap_channels(b, b.emit("pixel_unshuffle", x, factor=factor), x.shape[1])
