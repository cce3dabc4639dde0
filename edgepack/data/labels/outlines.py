"""Check an object's outline, which is polygons or COCO's run lengths, and find the pixels that it covers."""

import warnings
from typing import Any

import numpy as np
from pycocotools import mask as coco

from edgepack.data.labels.source import Outline

_MOST_PIXELS = 1 << 28


def checked_outline(given: Any, size: tuple[int, int]) -> Outline:
    """Convert COCO's `segmentation`, for a picture of this height and width, or raise ValueError."""
    if isinstance(given, dict):
        counts, (height, width) = given["counts"], size
        if given["size"] != [height, width] or height * width > _MOST_PIXELS:
            raise ValueError(f"its run lengths are of size {given['size']}, and its image of {list(size)}")
        if isinstance(counts, str):
            return {"size": [height, width], "counts": counts.encode("ascii")}
        if min(counts) < 0 or sum(counts) != height * width:
            raise ValueError("its run lengths do not add up to its image's pixels")
        return coco.frPyObjects(given, height, width)
    polygons = given or []
    if not all(isinstance(p, np.ndarray) and p.size % 2 == 0 and np.isfinite(p).all() for p in polygons):
        raise ValueError("its segmentation is neither lists of x and y nor run lengths")
    return [points.reshape(-1, 2) / size[::-1] for points in polygons if points.size >= 6]


def corners_of(outline: Outline) -> list[float]:
    """Return the left, top, right and bottom of the box around an outline, in shares of the picture."""
    if isinstance(outline, dict):
        start, extent = coco.toBbox(outline).reshape(2, 2) / outline["size"][::-1]
        return [*start, *start + extent]
    points = np.concatenate(outline)
    return [*points.min(0), *points.max(0)]


def covered(outline: Outline, size: tuple[int, int]) -> np.ndarray:
    """Return an outline's boolean mask. Run lengths keep their own size; corrupt ones raise ValueError."""
    if not isinstance(outline, dict):
        # pycocotools takes memory by the length of each edge.
        polygons = [(points.clip(-4, 5) * size[::-1]).round(6).ravel().tolist() for points in outline]
        outline = coco.merge(coco.frPyObjects(polygons, *size))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Its own, under NumPy 2.
        return coco.decode(outline).astype(bool)
