"""From labelled pictures to the readers that suit one model."""

from dataclasses import replace
from pathlib import Path

from edgepack.formats.head import Head
from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import Shape
from edgepack.models.heads import find_head
from edgepack.models.model import Model
from edgepack.training.folders import FolderReader
from edgepack.training.labels.classes import match_classes
from edgepack.training.labels.readers import BoxReader, names_of
from edgepack.training.labels.source import Objects, Source


def open_sources(
    where: Path, sources: list[Source], model: Model, shape: Shape, steps: Preprocessing
) -> tuple[dict[str, FolderReader], Preprocessing]:
    """A reader for each part, and the preprocessing with the task and the names that the labels give."""
    head: Head | None = find_head(model)
    if not head and not steps.task:
        steps = steps.model_copy(update={"task": "detect"})
        head = find_head(replace(model, preprocessing=steps))
    labelled = sources[0].read("boxes" if head and head.task == "detect" else None)
    objects = [e.label for part in labelled.parts.values() for e in part if isinstance(e.label, Objects)]
    matching = None
    if head and objects:
        used = {number for each in objects for number in each.classes.tolist()}
        matching = match_classes(where, labelled.names, used, head, objects=True)
        steps = steps.model_copy(update={"classes": matching.names or steps.classes})
    return {
        part: BoxReader(examples, matching, shape, steps)
        if matching and examples and examples[0].label
        else FolderReader(Path(), names_of(examples), None, shape, steps)
        for part, examples in labelled.parts.items()
    }, steps
