"""Match poses by COCO's object keypoint similarity: to labels, or as expected from another model's poses.

A keypoint that is d from its label scores exp(-(d / t)^2 / 2), and a pose the mean over its labelled
keypoints. The tolerance t is twice the keypoint's sigma, times the root of the object's area. That similarity
takes the place of the overlap in `precision`.

Without labels, each of the original's keypoints is taken to be labelled as often as its score says, and to
lie near its true place.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from pycocotools.cocoeval import COCOeval, Params
from scipy.stats import laplace, norm, qmc

from edgepack.tasks import precision
from edgepack.tasks.precision import DRAWS, Boxes, Matches
from edgepack.util.errors import EdgepackError

_COCO = Params("keypoints")
_FILLED = 0.53
"""Where no area is labelled, an object fills this share of its box, as in Ultralytics and xtcocotools."""
_LEAST_WEIGHT = 0.05
_LEAST_ERROR = 0.8
"""No model places a keypoint more exactly than this, in its input's pixels, however small the object."""
_DOUBTFUL = 0.4
"""Below this score, a keypoint's error grows as the score falls."""


def sigmas_for(count: int) -> np.ndarray:
    """Return COCO's sigmas for its 17 keypoints, and for any other count Ultralytics' 1 / count."""
    return _COCO.kpt_oks_sigmas if count == len(_COCO.kpt_oks_sigmas) else np.full(count, 1 / count)


def tolerances(corners: Any, sigmas: Any) -> Any:
    """Return the tolerance `[..., keypoints]` of each keypoint of each box, from arrays or from tensors."""
    sizes = (corners[..., 2:] - corners[..., :2]).clip(2, None)
    return 2 * sigmas * (_FILLED * sizes[..., :1] * sizes[..., 1:]) ** 0.5


def shares(scores: Any) -> Any:
    """Return each keypoint's share in the similarity of its pose, from the scores `[..., keypoints]`."""
    weights = scores.clip(_LEAST_WEIGHT, 1)
    return weights / weights.sum(-1)[..., None]


def _scored(found: Boxes) -> Boxes:
    """Return the best poses of each class, as many as COCO scores."""
    ranks = np.tril(found.classes[:, None] == found.classes).sum(1)
    return found.at(ranks <= _COCO.maxDets[-1])


def match(found: Boxes, labelled: Mapping[str, Any]) -> Matches:
    """Match poses to a target's `keypoints`, heeding any `area`, `sigmas` and `scale`.

    Distances are those in the picture, which the `scale` may have stretched to fit the input.
    """
    found, truths = _scored(precision.within_picture(found, labelled)), precision.annotations(labelled)
    count, given = found.keypoints.shape[1], np.asarray(labelled["keypoints"], float)
    if truths and given.shape != (len(truths), count, 3):
        raise EdgepackError(
            f"a target with {len(truths)} box(es) has keypoints of shape {list(given.shape)}; give "
            f"{[len(truths), count, 3]}, with x, y and the visibility of each of the model's {count}"
        )
    scale = np.asarray(labelled.get("scale", (1, 1)), float)
    areas = np.asarray(labelled.get("area", np.zeros(len(truths))), float) / scale.prod()
    for truth, points, area in zip(truths, given, areas, strict=True):
        box = truth["bbox"] = truth["bbox"] / np.tile(scale, 2)
        truth["area"] = area or _FILLED * box[2] * box[3]
        truth["keypoints"] = (points / [*scale, 1]).ravel()
        truth["ignore"] |= not points[:, 2].any()
    coco = COCOeval(iouType="keypoints")
    coco.params.kpt_oks_sigmas = np.asarray(labelled.get("sigmas", sigmas_for(count)), float)
    results = [{"keypoints": points.ravel()} for points in found.keypoints / [*scale, 1]]
    return precision.matched_by(coco, found, results, truths)


def _point_errors(poses: Boxes, tolerance: np.ndarray) -> np.ndarray:
    """Return how far each keypoint typically is from true, in tolerances, as `[poses, keypoints]`.

    A sure, large pose then has a similarity near 0.9, as for the best models, which have the most to lose.
    """
    errors = np.hypot(0.75 * (1 - poses.scores[:, None]).clip(0.05, 1) ** (1 / 3), _LEAST_ERROR / tolerance)
    return errors * _DOUBTFUL / poses.keypoints[..., 2].clip(_LEAST_WEIGHT, _DOUBTFUL)


@cache
def _point_draws(count: int) -> np.ndarray:
    """Return errors `[draws, keypoints, 2]` of spread near 1, heavy-tailed as some poses are hard to see."""
    even = qmc.LatinHypercube(2 * count + 1, seed=0).random(DRAWS // 2)
    draws = laplace.ppf(even[:, 1:], scale=0.7) * np.exp(0.5 * norm.ppf(even[:, :1]))
    return np.vstack([draws, -draws]).reshape(DRAWS, count, 2).astype(np.float32)


def _likely_similarities(found: Boxes, original: Boxes) -> np.ndarray:
    """Return each pose's similarity to draws of each object's true pose, as `[poses, objects, draws]`."""
    count = original.keypoints.shape[1]
    tolerance = tolerances(original.corners, sigmas_for(count))
    apart = found.keypoints[:, None, :, :2] - original.keypoints[..., :2]
    apart = (apart / tolerance[..., None]).astype(np.float32)
    errors = _point_errors(original, tolerance).astype(np.float32)[:, None, :, None] * _point_draws(count)
    squares = sum((apart[:, :, None, :, axis] - errors[..., axis]) ** 2 for axis in (0, 1))
    return np.einsum("podk,ok->pod", np.exp(-squares / 2), shares(original.keypoints[..., 2]))


def expected_match(found: Boxes, original: Boxes) -> Matches:
    """Match poses to the objects that `original` may show."""
    return precision.expected_match(_scored(found), _scored(original), _likely_similarities)
