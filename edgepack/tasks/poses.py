"""Score a detector's keypoints beside its boxes, and weigh what moves their average precision."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgepack.tasks import similarity
from edgepack.tasks.boxes import Candidates, Detection, expected_score, labelled_score
from edgepack.tasks.precision import Boxes
from edgepack.tasks.scores import Score
from edgepack.tasks.task import Pair
from edgepack.util.errors import EdgepackError

_LOSS_OF_A_SHIFT = 0.7
"""Keypoints that all move by d tolerances lose about this times d^2 of the average precision."""
_WEIGHT_OF_SCORES = 0.3
"""The keypoints' own scores have no say in COCO's measure, but users choose by them what to draw."""
_MEAN_SCORES, _CHANCES = (0.15, 0.45), (0.01, 0.9)
"""MoveNet's mean score is about the first in COCO's pictures without people, and the second in those with one
large person. They stand for these chances of a person."""


class Poses(Detection):
    """The score is the keypoints' average precision, and the boxes' mAP is kept beside it."""

    measure = "keypoint_map"

    def _corners(self, outputs: Sequence[Tensor]) -> Tensor:
        if self.head.boxes:
            return super()._corners(outputs)
        places = self._keypoints(outputs)[..., :2]
        return torch.cat([places.amin(2), places.amax(2)], 2)

    def _probabilities(self, outputs: Sequence[Tensor]) -> Tensor:
        if self.head.scores:
            return super()._probabilities(outputs)
        return self._keypoints(outputs)[..., 2:].mean(2)

    def score(self, answered: Iterable[tuple[Candidates, Mapping[str, Any]]], count: int) -> Score:
        """Score the keypoints, and the boxes if the model has its own. Without their labels, only those."""
        pairs = list(answered)
        boxes = super().score(pairs, count) if self.head.boxes else None
        if all("keypoints" in target for _, target in pairs):
            pictures = [similarity.match(answer.found, target) for answer, target in pairs]
            return _beside(labelled_score(self.measure, pictures), boxes)
        if not boxes:
            raise EdgepackError("the model gives only keypoints, and the targets have none; add `keypoints`")
        return boxes

    def _likely(self, objects: Boxes) -> Boxes:
        """Return the objects with the probability that each is there for a score."""
        if self.head.scores:
            return objects
        return objects._replace(scores=np.interp(objects.scores, _MEAN_SCORES, _CHANCES))

    def estimate(self, answers: Sequence[Candidates], originals: Sequence[Candidates]) -> Score:
        objects = [self._likely(original.objects) for original in originals]
        poses = expected_score(self.measure, answers, objects, similarity.expected_match)
        return _beside(poses, super().estimate(answers, originals) if self.head.boxes else None)

    def parts(self, outputs: Sequence[Tensor], like: Sequence[Tensor]) -> list[Pair]:
        """Add the pairs of the keypoints' places and of their scores, weighted by the original's scores."""
        weights = self._probabilities(like).amax(2)[..., None, None].detach()
        sides = (self._keypoints(side) * weights for side in (self._aligned(outputs, like), like))
        return [*super().parts(outputs, like), *zip(*(side.split(2, 3) for side in sides), strict=True)]

    def _weighted(self, outputs: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
        like, ours = [each.detach().float() for each in like], self._keypoints(outputs)
        (best, mass), count = self._importance(like), ours.shape[2]
        sigmas = ours.new_tensor(similarity.sigmas_for(count))
        weights = _LOSS_OF_A_SHIFT * best / mass * similarity.shares(self._keypoints(like)[..., 2])
        places = (
            ours[..., :2] * (weights.sqrt() / similarity.tolerances(self._corners(like), sigmas))[..., None]
        )
        scores = _WEIGHT_OF_SCORES * ours[..., 2] * (best / mass / count).sqrt()
        return [*super()._weighted(outputs, like), places, scores]


def _beside(poses: Score, boxes: Score | None) -> Score:
    return replace(poses, beside=boxes, figures=poses.figures | boxes.figures) if boxes else poses
