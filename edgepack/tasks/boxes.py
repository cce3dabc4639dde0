"""Decode a detector's outputs into boxes, as `runtime/answers.c` does, and weigh what moves their mAP."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from edgepack.formats.accuracy import MeasureName
from edgepack.formats.head import Field, Head
from edgepack.nn.indexing import suppress
from edgepack.tasks import precision
from edgepack.tasks.classes import as_logits
from edgepack.tasks.precision import Boxes, Matches
from edgepack.tasks.scores import Score
from edgepack.tasks.task import Pair, Relocation, Task, tensors_of
from edgepack.util.errors import EdgepackError

LEAST_SCORE, OVERLAP, MOST_BOXES = 0.01, 0.6, 100
"""The boxes that are scored reach this score, are suppressed at this overlap, and are at most this many."""
_SAME_OBJECT = 0.5
_MOST_CANDIDATES = 5000
_FOUND = 0.25
"""A class counts without labels if the original finds it with this score, at which a program reports it."""
_BACKGROUND = 0.003
"""Changes among scores that stay far below this do not matter."""
_OTHER_OUTPUTS = 0.5
"""A relative error in masks, or in whatever else a detector gives, has this weight."""


class NothingFound(EdgepackError):
    """The original finds no object in unlabelled pictures, so no loss can be estimated from them."""


@dataclass(frozen=True)
class Candidates:
    """Candidates are every box and class that reaches the least score in one picture, before suppression."""

    boxes: Boxes
    are_best: np.ndarray
    """It says, for each candidate, whether its class is the best of its box."""
    end_to_end: bool

    def _kept(self, among: np.ndarray, overlap: float) -> Boxes:
        boxes = self.boxes.at(among)
        corners, scores, classes, _ = boxes
        kept = np.argsort(-scores, kind="stable")[:MOST_BOXES]
        if len(kept) and not self.end_to_end:
            # Moved apart by their classes, the boxes of one hide none of another.
            apart = torch.from_numpy(corners + classes[:, None] * (np.ptp(corners) + 1.0))
            rows = suppress(apart[None], torch.from_numpy(scores)[None, None], MOST_BOXES, overlap, 0)[:, 2]
            kept = rows[rows >= 0].long().numpy()
        return boxes.at(kept)

    @cached_property
    def found(self) -> Boxes:
        """Return the boxes that survive suppression, each with its one best class."""
        return self._kept(self.are_best, OVERLAP)

    @cached_property
    def objects(self) -> Boxes:
        """Return the objects that may really be in the picture, with their scores as probabilities.

        Which of an object's boxes wins, which class it gets and whether a second box survives can all turn on
        a last bit, and one outcome is as good as the other. So here all its boxes vote for its edges, each
        class has its own probability, and near duplicates are one object.
        """
        kept = self._kept(np.ones_like(self.are_best), _SAME_OBJECT)
        corners, scores, classes, keypoints = self.boxes
        if self.end_to_end or not len(scores):
            return kept
        votes = (precision.overlaps(kept.corners, corners) > _SAME_OBJECT) * (
            kept.classes[:, None] == classes
        )
        votes = votes * np.minimum(scores, kept.scores[:, None])
        votes = votes / votes.sum(1, keepdims=True)
        return kept._replace(corners=votes @ corners, keypoints=np.tensordot(votes, keypoints, 1))


def labelled_score(measure: MeasureName, pictures: Sequence[Matches]) -> Score:
    """Return the mean average precision of the pictures' matches to their labels."""
    objects = np.concatenate([picture.objects for picture in pictures])
    if not len(objects):
        lacking = "box" if measure == "map" else "keypoint"
        raise EdgepackError(f"the data's labels have no {lacking} to score against; check the label files")
    terms = precision.mean_precision(pictures, np.unique(objects), expected=False)
    figures = {measure: float(terms.mean()), f"{measure}50": float(terms[:, 0].mean())}
    return Score(measure, len(pictures), terms.mean(1), 1 / len(precision.OVERLAPS) / len(objects), figures)


def expected_score(
    measure: MeasureName,
    answers: Sequence[Candidates],
    objects: Sequence[Boxes],
    match: Callable[[Boxes, Boxes], Matches],
) -> Score:
    """Return the mean average precision that the answers can expect, if the pictures may show the objects."""
    sure = np.concatenate([each.classes[each.scores >= _FOUND] for each in objects])
    if not len(sure):
        raise NothingFound(
            f"the model finds no object in the {len(objects):,} pictures that it is checked on, so "
            "they cannot show what it loses; give pictures of its objects, and check --mean and --std"
        )
    pictures = [match(answer.found, own) for answer, own in zip(answers, objects, strict=True)]
    terms = precision.mean_precision(pictures, np.unique(sure), expected=True).mean(1)
    return Score(measure, len(pictures), terms, 1 / len(precision.OVERLAPS) / len(sure))


@dataclass(frozen=True)
class Detection(Task):
    measure: ClassVar[MeasureName] = "map"
    layer_error = 0.06
    peak_weight = 100.0  # The peaks are the objects, which fill about a hundredth of the cells.
    has_loss = False
    has_consensus = True

    head: Head
    relocation: Relocation | None = None

    def relocated(self, relocation: Relocation, output: tuple[int, ...]) -> "Detection":
        return replace(self, relocation=relocation)

    def _moved(self, points: np.ndarray) -> np.ndarray:
        """Return pairs of x and y, in an array of any shape, as the answers give them."""
        if not self.relocation:
            return points
        (start, end), (first, last) = (np.reshape(each, (2, 2)) for each in self.relocation[::2])
        moved = (points.reshape(-1, 2) - start) * ((last - first) / (end - start)) + first
        return moved.reshape(points.shape)

    def consensus(self, first: Candidates, second: Candidates) -> Candidates:
        """Pool the candidates, so that those of both answers vote for each object's edges."""
        boxes = Boxes(*map(np.concatenate, zip(first.boxes, second.boxes, strict=True)))
        return Candidates(boxes, np.concatenate([first.are_best, second.are_best]), end_to_end=False)

    def _field(self, outputs: Sequence[Tensor], field: Field, parts: int) -> Tensor:
        """Return a field of the head as a view `[N, cells, parts]` of its output."""
        y = outputs[field.output].float().flatten(1).contiguous()
        strides = (y.shape[1], field.cell_stride, field.part_stride)
        return y.as_strided((len(y), self.head.cells, parts), strides, y.storage_offset() + field.start)

    def _corners(self, outputs: Sequence[Tensor]) -> Tensor:
        """Return each cell's box as corners `[N, cells, 4]`, in the input's pixels."""
        head = self.head
        assert head.boxes
        boxes = self._field(outputs, head.boxes, 4)
        boxes = boxes[..., [1, 0, 3, 2]] if head.y_first else boxes
        if head.anchors:
            places, sizes = boxes.new_tensor(head.anchors).view(-1, 4).split(2, 1)
            shifts, growths = (boxes * boxes.new_tensor(head.variances)).split(2, 2)
            boxes = torch.cat([places + shifts * sizes, sizes * growths.clamp(max=20).exp()], 2)
        first, second = (boxes * boxes.new_tensor(head.units * 2)).split(2, 2)
        return torch.cat([first - second / 2, first + second / 2] if head.centred else [first, second], 2)

    def _probabilities(self, outputs: Sequence[Tensor]) -> Tensor:
        """Return the class probabilities as `[N, cells, classes]`, without the background."""
        head = self.head
        assert head.scores
        scores = self._field(outputs, head.scores, head.classes)
        if head.presence:
            scores = scores * self._field(outputs, head.presence, 1)
        elif head.activation == "sigmoid":
            scores = scores.sigmoid()
        elif head.activation == "softmax":
            scores = as_logits(scores.mT).softmax(1).mT
        return scores[..., head.first_class :]

    def _keypoints(self, outputs: Sequence[Tensor]) -> Tensor:
        """Return each cell's keypoints as `[N, cells, keypoints, 3]`: x, y in the input's pixels, a score."""
        head, (count, parts) = self.head, self.head.keypoint_shape
        if not head.keypoints:
            return torch.zeros(len(outputs[0]), head.cells, 0, 3)
        given = self._field(outputs, head.keypoints, count * parts).unflatten(2, (count, parts))
        places = given[..., [1, 0] if head.y_first else [0, 1]] * given.new_tensor(head.keypoint_units)
        return torch.cat([places, given[..., 2:] if parts > 2 else torch.ones_like(given[..., :1])], 3)

    def answers(self, outputs: Any) -> Sequence[Candidates]:
        head, outputs = self.head, [each.detach().cpu() for each in tensors_of(outputs)]
        chosen = head.index and self._field(outputs, head.index, 1)[..., 0].round().long()
        found = []
        for number, (corners, probabilities, keypoints) in enumerate(
            zip(self._corners(outputs), self._probabilities(outputs), self._keypoints(outputs), strict=True)
        ):
            are_boxes = (corners[:, 2:] > corners[:, :2]).all(1, keepdim=True)
            cells, columns = ((probabilities >= LEAST_SCORE) & are_boxes).nonzero().T
            if len(cells) > _MOST_CANDIDATES:
                best = probabilities[cells, columns].topk(_MOST_CANDIDATES).indices.sort().values
                cells, columns = cells[best], columns[best]
            classes = columns + head.first_class if chosen is None else chosen[number, cells]
            places, points = self._moved(corners[cells].double().numpy()), keypoints[cells].numpy()
            points[..., :2] = self._moved(points[..., :2])
            boxes = Boxes(places, probabilities[cells, columns].numpy(), classes.numpy(), points)
            found.append(
                Candidates(boxes, (probabilities[cells].argmax(1) == columns).numpy(), head.end_to_end)
            )
        return found

    def score(self, answered: Iterable[tuple[Candidates, Mapping[str, Any]]], count: int) -> Score:
        return labelled_score("map", [precision.match(answer.found, target) for answer, target in answered])

    def estimate(self, answers: Sequence[Candidates], originals: Sequence[Candidates]) -> Score:
        objects = [original.objects for original in originals]
        return expected_score("map", answers, objects, precision.expected_match)

    def _aligned(self, outputs: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
        """Return the outputs with their rows in the order of `like`, since a head may sort its boxes."""
        head = self.head
        if not ((head.index or head.end_to_end) and head.boxes) or outputs is like:
            return list(outputs)

        def described(side: Sequence[Tensor]) -> Tensor:
            parts = [self._corners(side), 100 * self._probabilities(side)]
            parts += [1000 * self._field(side, head.index, 1)] if head.index else []
            return torch.cat(parts, 2).detach()

        nearest = torch.cdist(described(like), described(outputs), p=1).argmin(2)
        own = {field.output for field in (head.boxes, head.scores, head.index) if field}
        items = torch.arange(len(nearest), device=nearest.device)[:, None]
        return [y[items, nearest] if number in own else y for number, y in enumerate(outputs)]

    def parts(self, outputs: Sequence[Tensor], like: Sequence[Tensor]) -> list[Pair]:
        """Return the pairs of boxes, weighted by the original's scores, and of class probabilities."""
        outputs, weights = (
            self._aligned(outputs, like),
            self._probabilities(like).amax(2, keepdim=True).detach(),
        )
        return [
            (self._corners(outputs) * weights, self._corners(like) * weights),
            (self._probabilities(outputs), self._probabilities(like)),
        ]

    def _importance(self, like: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the best score of each cell that has a box, as `[N, cells, 1]`, and the sum of them all."""
        best = self._probabilities(like).amax(2, keepdim=True).clamp(0, 1)
        best = best * (best >= LEAST_SCORE)
        return best, best.sum().clamp(min=1)

    def _weighted(self, outputs: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
        """Return values whose squared changes add up to about the mAP that is lost, from 0 to 1.

        An edge that is off by e of the box's size, and moves by d, loses about d^2 / e of the overlap. The
        order of two boxes changes with the roots of their scores.
        """
        head, like = self.head, [each.detach().float() for each in like]
        (best, mass), corners = self._importance(like), self._corners(like)
        found = [((self._probabilities(outputs).clamp(min=0) + _BACKGROUND) / mass).sqrt()]
        if not (head.boxes and head.scores):
            return found
        sizes = (corners[..., 2:] - corners[..., :2]).clamp(min=2)
        edges = (best / precision.edge_error(best) / mass).sqrt()
        found.append(self._corners(outputs) * edges / sizes.repeat(1, 1, 2))
        own = {field.output for field in (head.boxes, head.scores, head.index, head.presence) if field}
        others = [(y, like[number]) for number, y in enumerate(outputs) if number not in own]
        last = head.index or head.scores
        start = last.start + (1 if head.index else head.classes) * last.part_stride
        count = like[last.output][0].numel() // head.cells - start // last.part_stride
        if len(own) == 1 and count and not head.keypoints:
            ours, theirs = (self._field(side, last._replace(start=start), count) for side in (outputs, like))
            others.append((ours * best.sqrt(), theirs * best.sqrt()))
        return found + [_OTHER_OUTPUTS * y / size.norm().clamp(min=1e-20) for y, size in others]

    def projection(self, outputs: Sequence[Tensor], generator: torch.Generator) -> Tensor:
        parts = self._weighted(outputs, outputs)
        terms = [(y * torch.randn(y.shape, generator=generator).to(y)).sum() for y in parts]
        return torch.stack(terms).sum()

    def distillation(self, student: Any, teacher: Any, temperature: float, targets: Any) -> Tensor:
        ours, theirs = tensors_of(student), tensors_of(teacher)
        pairs = zip(
            self._weighted(self._aligned(ours, theirs), theirs), self._weighted(theirs, theirs), strict=True
        )
        return torch.stack([(a - b).square().sum() for a, b in pairs]).sum()
