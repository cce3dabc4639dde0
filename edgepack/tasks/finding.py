"""Find a model's task: the one that the user gave, or that its labels or its outputs make certain."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from edgepack.formats.head import Head
from edgepack.formats.preprocessing import Preprocessing
from edgepack.models.heads import head_of_one, last_operator
from edgepack.models.model import Model
from edgepack.tasks.boxes import Detection
from edgepack.tasks.classes import Classification, YesOrNo, is_class_scores, is_one_hot
from edgepack.tasks.maps import Segmentation
from edgepack.tasks.poses import Poses
from edgepack.tasks.task import Task
from edgepack.tasks.values import Embedding, Picture, Regression
from edgepack.util.errors import EdgepackError


def find_task(model: Model, inputs: Tensor, output: Tensor, targets: Any) -> Task:
    """Return the task, from a batch of the model's first input and output and the data's targets or None.

    Where nothing settles it, the task is the unknown one.
    """
    task = _given_or_shown(model, inputs, output, targets)
    if targets is not None and has_boxes(targets) != isinstance(task, Detection):
        found, wanted = ("boxes", "no detector") if has_boxes(targets) else ("no boxes", "a detector")
        raise EdgepackError(
            f"the data's targets are {found}, and {model.name} is {wanted}; correct --task or the data"
        )
    return task


def _given_or_shown(model: Model, inputs: Tensor, output: Tensor, targets: Any) -> Task:
    steps = model.preprocessing or Preprocessing()
    if steps.task == "regress":
        return Regression()
    if steps.task == "embed":
        return Embedding()
    if steps.task == "image":
        return Picture.restoring(inputs, output, 1 / max(steps.std or (1,)))
    if isinstance(targets, Tensor) and steps.task in (None, "none"):
        return _shown_by(targets, output, model)
    if steps.task == "classify":
        return (
            Classification()
            if output[0].numel() > 1 and not _are_flags(targets, output)
            else _yes_or_no(model)
        )
    if has_boxes(targets) and not steps.task:
        model = replace(model, preprocessing=steps.model_copy(update={"task": "detect"}))
    head = _head_of(model)
    if head and head.task == "detect":
        return Poses(head) if head.keypoints else Detection(head)
    if head and head.task == "segment":
        return _segmentation(head)
    is_named = is_class_scores(output) and len(steps.classes or ()) == output.shape[1] and not steps.task
    return Classification() if head or is_named else Task()


def has_boxes(targets: Any) -> bool:
    """Return whether a batch's targets are torchvision's dicts of boxes and labels."""
    first = targets[0] if isinstance(targets, list) and targets else None
    return isinstance(first, Mapping) and {"boxes", "labels"} <= first.keys()


def _head_of(model: Model) -> Head | None:
    if model.preprocessing and model.preprocessing.task:
        return head_of_one(model)
    with suppress(EdgepackError):  # A module that PyTorch alone can run has no graph to go by.
        return head_of_one(model)
    return None


def _segmentation(head: Head) -> Segmentation:
    if not head.scores:
        return Segmentation(head.classes, "numbers")
    if head.activation == "threshold":
        return Segmentation(2, "probability" if head.threshold else "logit")
    return Segmentation(head.classes, "scores" if head.scores.cell_stride == 1 else "scores last")


def _are_flags(targets: Any, output: Tensor) -> bool:
    """Return whether each value of the output has a target of 0 or 1, and those are not one-hot rows."""
    if not isinstance(targets, Tensor) or targets[0].numel() != output[0].numel():
        return False
    return bool(((targets == 0) | (targets == 1)).all()) and not is_one_hot(targets)


def _ends_in_sigmoid(model: Model) -> bool:
    return last_operator(model.graph) == "sigmoid"


def _yes_or_no(model: Model) -> YesOrNo:
    return YesOrNo(_ends_in_sigmoid(model))


def _shown_by(targets: Tensor, output: Tensor, model: Model) -> Task:
    is_vector = output[0].numel() == (*output.shape, 1)[1]
    if _are_flags(targets, output):
        if is_vector:
            return _yes_or_no(model)
        if output.ndim == 3 or output.shape[1] == 1:
            return Segmentation(2, "probability" if _ends_in_sigmoid(model) else "logit")
    if (targets.is_floating_point() and not is_one_hot(targets)) or output[0].numel() == 1:
        return Picture()
    return Classification() if is_vector else Segmentation(output.shape[1])
