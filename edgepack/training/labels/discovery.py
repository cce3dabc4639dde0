"""Which labelled pictures a path holds. Labels are sought only inside a folder, never around it."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from edgepack.formats.classes import read_classes
from edgepack.training.labels import descriptor
from edgepack.training.labels.descriptor import Descriptor
from edgepack.training.labels.files import PICTURE_FOLDERS, Files, pictures_in
from edgepack.training.labels.source import Names, Source
from edgepack.training.labels.yolo import YoloLabels, label_beside
from edgepack.training.parts import part_named

_NAME_FILES = ("classes.txt", "classes.names", "obj.names", "_darknet.labels", "class_names.txt")


def find_sources(path: Path) -> list[Source]:
    """Empty for a plain folder of pictures, and for a file of another kind."""
    files = Files()
    if os.path.isfile(path):
        return _described(Descriptor.read(path), files) if path.suffix.lower() in descriptor.SUFFIXES else []
    root = files.unwrapped(path)
    stated = Descriptor.find(root, files)
    if stated and stated.has_parts:
        return _described(stated, files)
    if not stated and part_named(root.name):
        stated = Descriptor.find(root.parent, files)
    found = [_yolo_folders(root, stated, files)]
    return [source for source in found if source]


def _described(stated: Descriptor, files: Files) -> list[Source]:
    parts = stated.pictures(files)
    folder_of = cache(lambda folder: _mirrored(folder, ["labels"], files) or folder)
    labels = {p: label_beside(p, folder_of(p.parent), files) for each in parts.values() for p in each}
    return [YoloLabels(parts, labels, _names(stated, [stated.path.parent], files), stated)]


def _mirrored(folder: Path, names: Sequence[str], files: Files) -> Path | None:
    """The folder that has one of these names in place of the last `images` in its path."""
    for above in (folder, *folder.parents):
        if above.name.lower() in PICTURE_FOLDERS:
            beside = files.child(above.parent, *names)
            return beside and files.at(beside, folder.relative_to(above).parts)
    return None


def _yolo_folders(root: Path, stated: Descriptor | None, files: Files) -> Source | None:
    pairs = files.pairs(root, ["labels"])
    parts = {part: pictures_in(images) for part, (images, _) in pairs.items()}
    folder_of = cache(lambda folder: _mirrored(folder, ["labels"], files))
    labels = {p: label_beside(p, folder_of(p.parent), files) for each in parts.values() for p in each}
    if not any(labels.values()):
        return None
    places = [root, *filter(None, [files.child(root, "labels"), *(own for _, own in pairs.values())])]
    return YoloLabels(parts, labels, _names(stated, places, files), stated)


def _names(stated: Descriptor | None, places: list[Path], files: Files) -> Names:
    if stated and (names := stated.names()):
        return names
    listed = next(filter(None, (files.child(place, *_NAME_FILES) for place in places)), None)
    return dict(enumerate(read_classes(listed))) if listed else {}
