"""Check from a model's answers that the labels number its classes as it does, where no names show that."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import bdtr
from torch import Tensor

from edgepack.data.samples import Samples
from edgepack.models.model import Model
from edgepack.tasks.boxes import Candidates, Detection
from edgepack.tasks.maps import ClassMap, Segmentation
from edgepack.tasks.precision import overlaps
from edgepack.tasks.task import IGNORED, Task
from edgepack.training.evaluation import predictions
from edgepack.util.errors import EdgepackError

_FIRST_PICTURES, _MOST_PICTURES = 8, 64
_SURE, _SAME_OBJECT = 0.5, 0.5
_LEAST_REGION = 0.01

Pair = tuple[int, int]
"""A pair is a label and the class that the model gives the same thing."""


def check_order(model: Model, answers: Tensor, labels: Tensor) -> None:
    """Raise if classes trade places. A weak model merges them instead: it calls cats and dogs all dogs."""
    usual = {}
    for label in labels.unique().tolist():
        given = answers[labels == label]
        if len(given) >= 8 and (given == given.mode().values).float().mean() >= 0.7:
            usual[label] = int(given.mode().values)
    moved = {label: answer for label, answer in usual.items() if label != answer}
    shuffled = [
        pair for pair in moved.items() if pair[1] in moved and list(usual.values()).count(pair[1]) == 1
    ]
    if len(shuffled) > 1:
        raise _misordered(model, shuffled[0])


def check_places(model: Model, task: Task, samples: Samples) -> None:
    """Check a detector's or a segmenter's class order, on more pictures only if a few raise a doubt."""
    if not isinstance(task, Detection | Segmentation):
        return
    for count in (_FIRST_PICTURES, _MOST_PICTURES):
        pairs = list(_pairs(model, task, samples.shuffled(0).first(count)))
        wrong = [pair for pair in pairs if pair[0] != pair[1]]
        if 3 * len(wrong) <= len(pairs):
            return
    if isinstance(task, Segmentation):
        labels, answers = torch.tensor(pairs).T
        check_order(model, answers, labels)
    elif 2 * len(wrong) > len(pairs) and bdtr(len(pairs) - len(wrong), len(pairs), 0.6) < 0.001:
        raise _misordered(model, Counter(wrong).most_common(1)[0][0])


def _pairs(model: Model, task: Task, samples: Samples) -> Iterator[Pair]:
    """Yield each (label, answer) pair once a picture, since a mistaken flock is one mistake."""
    for outputs, targets in predictions(model.module, samples, "cpu"):
        for answer, target in zip(task.answers(outputs), targets, strict=True):
            yield from sorted((_objects if isinstance(task, Detection) else _regions)(answer, target))


def _objects(answer: Candidates, target: Mapping[str, Any]) -> set[Pair]:
    """Return the (label, answer) pairs of the labelled objects on which the model has a confident box."""
    corners, scores, classes, _ = answer.found
    boxes, sure = np.asarray(target["boxes"], float).reshape(-1, 4), scores >= _SURE
    if not len(boxes) or not sure.any():
        return set()
    shared = overlaps(boxes, corners[sure])
    pairs = np.stack([np.asarray(target["labels"]).reshape(-1), classes[sure][shared.argmax(1)]], 1)
    return {(int(label), int(given)) for label, given in pairs[shared.max(1) > _SAME_OBJECT]}


def _regions(answer: ClassMap, target: Tensor) -> set[Pair]:
    """Pair each labelled class that covers 1% of the mask with the model's commonest answer there."""
    found = F.interpolate(answer.classes[None, None].float(), target.shape, mode="nearest-exact")[0, 0]
    regions = {label: found[target == label] for label in target.unique().tolist() if label != IGNORED}
    return {
        (label, int(given.mode().values))
        for label, given in regions.items()
        if len(given) >= _LEAST_REGION * target.numel()
    }


def _misordered(model: Model, pair: Pair) -> EdgepackError:
    names = (model.preprocessing and model.preprocessing.classes) or ()
    label, answer = (names[number] if 0 <= number < len(names) else number for number in pair)
    return EdgepackError(
        f"the labels look to be in another order than the outputs of {model.name}, which takes most of "
        f"class {label} for {answer}; renumber them, or give the model's order with --classes"
    )
