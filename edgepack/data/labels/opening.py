"""Turn labelled pictures into the readers that suit one model."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edgepack.data.folders import FolderReader
from edgepack.data.labels.classes import Matching, match_classes
from edgepack.data.labels.readers import BoxReader, MaskReader, PoseReader, names_of
from edgepack.data.labels.source import Example, Kind, Labelled, Source
from edgepack.formats.head import Head
from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import Shape
from edgepack.models.heads import head_of_one
from edgepack.models.model import Model
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note


@dataclass(frozen=True)
class LabelUse:
    model: Model
    shape: Shape
    """This is the shape of one example's input, with its channels first."""
    output: Shape
    """This is the shape of one example's first output."""
    own_task: bool = False
    """It is true if the user's own loss or metric reads the labels, so the outputs may mean anything."""
    new_classes: bool = False
    compares: bool = False
    """It is true if the labels are to show what a model loses, which boxes cannot show of keypoints."""


def is_vector(output: Shape) -> bool:
    """Return whether an output is shaped like class scores or an embedding, which no box or mask labels."""
    return sum(side > 1 for side in output) <= 1 and len(output) != 2


def pictures_of(where: Path, sources: list[Source]) -> dict[str, np.ndarray]:
    return {part: names_of(each) for part, each in _apart(where, sources[0].read(None).parts).items()}


def open_sources(
    where: Path, sources: list[Source], use: LabelUse, steps: Preprocessing
) -> tuple[dict[str, FolderReader], Preprocessing]:
    """Return a reader for each part, and the preprocessing with the task and names that the labels give."""
    head, kinds = _wanted(use, steps)
    kind, labelled = _read(sources, kinds)
    parts = _apart(where, labelled.parts)
    matching = None
    if kind:
        if not head and not steps.task:
            head, steps = _implied(where, kind, use, steps)
        elif head and not steps.task:
            steps = steps.model_copy(update={"task": "pose" if head.keypoints else head.task})
        matching = _matching(where, labelled, kind, head, use, steps)
        steps = steps.model_copy(update={"classes": matching.names or steps.classes})
        if kind != kinds[0] == "poses" and not use.own_task:
            note(f"{where} has no keypoints, so only the boxes of {use.model.name} are scored.")
    elif head and kinds:
        note(f"{where} has no {kinds[0]}, so its pictures are unlabelled for {use.model.name}.")
    readers: dict[str, FolderReader] = {}
    for part, examples in parts.items():
        if not matching or not any(example.is_marked for example in examples):
            readers[part] = FolderReader(Path(), names_of(examples), None, use.shape, steps)
        elif kind == "masks":
            readers[part] = MaskReader(examples, labelled, matching, use.shape, steps)
        elif kind == "poses" and head and head.keypoints:
            count = head.keypoint_shape[0]
            readers[part] = PoseReader(examples, labelled, matching, use.shape, steps, count)
        else:
            readers[part] = BoxReader(examples, matching, use.shape, steps)
    return readers, steps


def _head(model: Model, steps: Preprocessing) -> Head | None:
    is_alike = steps.task == (model.preprocessing and model.preprocessing.task)
    return head_of_one(model if is_alike else replace(model, preprocessing=steps))


def _wanted(use: LabelUse, steps: Preprocessing) -> tuple[Head | None, list[Kind]]:
    """Return the model's head, if that is known, and the kinds of label that could fit, the best first."""
    if is_vector(use.output):
        return None, []
    try:
        head = _head(use.model, steps)
    except EdgepackError:
        if steps.task or not use.own_task:
            raise
        head = None
    if head and head.keypoints:
        takes_boxes = use.own_task or (head.boxes and not use.compares)
        return head, ["poses", "boxes"] if takes_boxes else ["poses"]
    if head:
        return head, [] if head.task == "classify" else ["masks" if head.task == "segment" else "boxes"]
    if steps.task and not use.own_task:
        return None, []
    is_map = len(use.output) == 3 or use.output == use.shape[1:]
    return None, ["masks", "boxes"] if is_map else ["boxes", "masks"]


def _read(sources: list[Source], kinds: list[Kind]) -> tuple[Kind | None, Labelled]:
    """Read the first of `kinds` that a source has, and return it with the data, or None with the pictures."""
    for kind in kinds:
        for source in sources:
            if kind in source.kinds and (labelled := source.read(kind)).has(kind):
                return kind, labelled
    return None, sources[0].read(None)


def _implied(
    where: Path, kind: Kind, use: LabelUse, steps: Preprocessing
) -> tuple[Head | None, Preprocessing]:
    """Return the head and task that labels imply: boxes mean a detector, and masks a segmenter."""
    implied = steps.model_copy(update={"task": "segment" if kind == "masks" else "detect"})
    try:
        head = _head(use.model, implied)
    except EdgepackError as error:
        if use.own_task:
            return None, steps
        raise EdgepackError(
            f"{where} has {kind} for labels, and no --task says otherwise; but {error}"
        ) from error
    if head and (head.task == "segment") != (kind == "masks"):
        raise EdgepackError(
            f"{use.model.name} finds objects, and {where} has only masks; give YOLO's or COCO's labels"
        )
    return head, implied


def _matching(
    where: Path, labelled: Labelled, kind: Kind, head: Head | None, use: LabelUse, steps: Preprocessing
) -> Matching:
    if head:
        return match_classes(where, labelled, head, renames=use.new_classes)
    # Only the user's code knows this model's outputs, so it is given the data's own numbers.
    shift = int(kind == "masks" and not labelled.mask_classes and 0 in labelled.used)
    return Matching({number: number + shift for number in labelled.used}, None, 0)


def _apart(where: Path, parts: dict[str, list[Example]]) -> dict[str, list[Example]]:
    """Keep each picture in one part only. A data.yaml often names one folder for training and validation."""
    taken: set[Path] = set()
    kept = {}
    for part in filter(parts.__contains__, ("whole", "test", "validation", "train")):
        if own := [example for example in parts[part] if example.picture not in taken]:
            kept[part] = own
            taken.update(example.picture for example in own)
            if shared := len(parts[part]) - len(own):
                note(f"{shared} picture(s) of the {part} part of {where} are held out, and so left out.")
    if not kept:
        raise EdgepackError(f"{where} holds no pictures; give some")
    return kept
