"""Compute COCO's mean average precision against labels, or as expected from another detector's boxes.

pycocotools matches boxes to labels. The curve is summed here, since its own sum takes neither hits that are
only likely, nor the dozens of subsets that an interval needs.

Without labels, each of the original's boxes is taken to show an object with its score as the probability, and
with true edges near the box's. Both models are scored against those objects. So a box that the original
doubts counts for little, a shift costs as much as it would against real labels, and a picture with no object
adds nothing. On COCO, the scores of YOLO11n and YOLOX-nano are that probability to within about 0.1.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.cocoeval import COCOeval
from scipy.stats import laplace, norm, qmc

from edgepack.tasks.scores import pseudo_values

OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
DRAWS = 64
_GROUPS, _FAINT = 32, 0.1


class Boxes(NamedTuple):
    """These are the boxes that a detector finds in one picture, the best first."""

    corners: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    keypoints: np.ndarray
    """It is `[boxes, keypoints, 3]`, with x, y and a score. Only a pose model's boxes have any."""

    def at(self, rows: Any) -> "Boxes":
        return Boxes(*(each[rows] for each in self))


class Matches(NamedTuple):
    scores: np.ndarray
    classes: np.ndarray
    hits: np.ndarray
    """It is `[boxes, overlaps]`, and says whether each box finds an object, or how likely that is."""
    counted: np.ndarray
    """It is shaped like `hits`, and is false for a box on a crowd, which is neither right nor wrong."""
    objects: np.ndarray
    probabilities: np.ndarray
    """This holds the probability that each object is there."""


def _sized(corners: np.ndarray) -> np.ndarray:
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]], dtype=float)


def overlaps(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the intersection over union of each pair of boxes, given as corners, as `[some, others]`."""
    return coco_mask.iou(_sized(some), _sized(others), [0] * len(others))


def within_picture(found: Boxes, labelled: Mapping[str, Any]) -> Boxes:
    """Return the boxes as a program gives them: cut to the target's `window`, where the picture lies."""
    if "window" not in labelled:
        return found
    start, end = np.asarray(labelled["window"]).reshape(2, 2)
    corners = found.corners.clip(np.tile(start, 2), np.tile(end, 2))
    keypoints = found.keypoints.clip([*start, 0], [*end, 1])
    return found._replace(corners=corners, keypoints=keypoints).at((corners[:, 2:] > corners[:, :2]).all(1))


def annotations(labelled: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return a target's `boxes`, `labels` and any `iscrowd` as COCO's annotations."""
    labels = np.asarray(labelled["labels"]).astype(int).reshape(-1)
    crowds = np.asarray(labelled.get("iscrowd", np.zeros_like(labels))).astype(bool)
    boxes = _sized(np.asarray(labelled["boxes"], float).reshape(-1, 4)).tolist()
    return [
        {"category_id": label, "bbox": box, "area": 1, "iscrowd": crowd, "ignore": crowd}
        for box, label, crowd in zip(boxes, labels, crowds, strict=True)
    ]


def match(found: Boxes, labelled: Mapping[str, Any]) -> Matches:
    """Match boxes to a target's by their overlap."""
    found = within_picture(found, labelled)
    results = [{"bbox": box} for box in _sized(found.corners).tolist()]
    return matched_by(COCOeval(iouType="bbox"), found, results, annotations(labelled))


def matched_by(
    coco: COCOeval, found: Boxes, results: list[dict[str, Any]], truths: list[dict[str, Any]]
) -> Matches:
    """Match one picture's boxes, which `results` describe, to its annotations."""
    for number, truth in enumerate(truths, 1):
        coco._gts[0, truth["category_id"]].append(truth | {"id": number})
    for number, (result, score, label) in enumerate(
        zip(results, found.scores, found.classes, strict=True), 1
    ):
        coco._dts[0, label].append(result | {"id": number, "area": 1, "score": score})
    similarities = coco.computeOks if coco.params.iouType == "keypoints" else coco.computeIoU
    hits = np.zeros((len(found.scores), len(OVERLAPS)), bool)
    counted = ~hits
    for label in {truth["category_id"] for truth in truths} & set(found.classes):
        coco.ious[0, label] = similarities(0, label)
        result = coco.evaluateImg(0, label, (0, np.inf), len(found.scores))
        rows = np.array(result["dtIds"]) - 1
        counted[rows] = ~result["dtIgnore"].T
        hits[rows] = result["dtMatches"].T > 0
    objects = np.array([truth["category_id"] for truth in truths if not truth["ignore"]], int)
    return Matches(found.scores, found.classes, hits & counted, counted, objects, np.ones(len(objects)))


def edge_error(scores: Any) -> Any:
    """Return how far the edges of a box with this score typically are from true, as a share of its size.

    It is a little under what YOLO11n shows on COCO, since a more exact detector has more to lose.
    """
    return 0.085 * (1 - scores).clip(0.05, 1) ** 0.6


@cache
def _edge_draws() -> np.ndarray:
    """Return edge errors `[draws, 4]` of spread near 1, heavy-tailed as some objects are hard to outline."""
    even = qmc.Sobol(5, seed=0).random(DRAWS // 2)
    draws = laplace.ppf(even[:, :4], scale=0.7) * np.exp(0.5 * norm.ppf(even[:, 4:]))
    return np.vstack([draws, -draws])


def _likely_overlaps(found: Boxes, original: Boxes) -> np.ndarray:
    """Return each box's overlap with draws of each object's true outline, as `[boxes, objects, draws]`."""
    sizes = np.tile(original.corners[:, 2:] - original.corners[:, :2], 2)
    errors = edge_error(original.scores.clip(0, 1).astype(float))[:, None] * sizes
    outlines = original.corners[:, None] + errors[:, None] * _edge_draws()
    return overlaps(found.corners, outlines.reshape(-1, 4)).reshape(len(found.scores), -1, DRAWS)


def expected_match(
    found: Boxes, original: Boxes, likeness: Callable[[Boxes, Boxes], np.ndarray] = _likely_overlaps
) -> Matches:
    """Match boxes to the objects that `original` may show. The best box that is enough like one finds it."""
    probabilities = original.scores.clip(0, 1).astype(float)
    missed = np.ones((len(found.scores), len(OVERLAPS)))
    for label in set(original.classes) & set(found.classes):
        rows, own = np.flatnonzero(found.classes == label), original.classes == label
        shares = likeness(found.at(rows), original.at(own))
        taken = np.maximum.accumulate(np.concatenate([np.zeros_like(shares[:1]), shares[:-1]]))
        box, target = np.nonzero(shares.max(2) >= OVERLAPS[0])
        finds = (shares[box, target, :, None] >= OVERLAPS) & (taken[box, target, :, None] < OVERLAPS)
        np.multiply.at(missed, rows[box], 1 - probabilities[own][target, None] * finds.mean(1))
    # A detector misses at least as many objects as it barely sees. On COCO it is twice as many.
    probabilities = np.where(probabilities < _FAINT, 2 * probabilities, probabilities)
    counted = np.ones_like(missed, bool)
    return Matches(found.scores, found.classes, 1 - missed, counted, original.classes, probabilities)


def _sampled_precision(recall: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Return the mean precision at COCO's 101 recalls, for each overlap."""
    padded = np.vstack([precision, np.zeros(len(OVERLAPS))])
    return np.array([p[np.searchsorted(r, _RECALLS)].mean() for r, p in zip(recall.T, padded.T, strict=True)])


def _area(recall: np.ndarray, precision: np.ndarray) -> np.ndarray:
    return (np.diff(recall, axis=0, prepend=0) * precision).sum(0)


def mean_precision(pictures: Sequence[Matches], classes: np.ndarray, expected: bool) -> np.ndarray:
    """Return the jackknife terms of the mAP over these classes, as `[groups, overlaps]`."""
    count, integral = min(len(pictures), _GROUPS), _area if expected else _sampled_precision
    scores, found, hits, counted, objects, probabilities = map(np.concatenate, zip(*pictures, strict=True))
    groups = np.arange(len(pictures)) % count
    box_groups = groups.repeat([len(each.scores) for each in pictures])
    object_groups = groups.repeat([len(each.objects) for each in pictures])
    order = np.argsort(-scores, kind="stable")
    # The last row leaves no group out.
    precisions = np.full((count + 1, len(classes), len(OVERLAPS)), np.nan)
    weights = np.zeros((count + 1, len(classes), 1))
    for column, label in enumerate(classes):
        own = order[found[order] == label]
        for group in (count, *np.union1d(box_groups[own], object_groups[objects == label])):
            rows, present = (
                own[box_groups[own] != group],
                probabilities[(objects == label) & (object_groups != group)],
            )
            right, tried = hits[rows].cumsum(0), counted[rows].cumsum(0)
            best_ahead = np.maximum.accumulate((right / tried.clip(1))[::-1])[::-1]
            at = slice(None) if group == count else group
            precisions[at, column] = integral(right / max(present.sum(), 1e-9), best_ahead)
            weights[at, column] = 1 - np.prod(1 - present)
    with np.errstate(invalid="ignore"):
        means = (precisions * weights).sum(1) / weights.sum(1)
    return np.stack([pseudo_values(each[-1], each[:-1]) for each in means.T], 1)
