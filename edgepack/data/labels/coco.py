"""Read COCO's JSON, in which one file lists a part's pictures, their objects and the classes."""

import json
import mmap
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from edgepack.data.folders import refuse_faults
from edgepack.data.labels.files import PICTURE_FOLDERS, Files
from edgepack.data.labels.outlines import checked_outline, corners_of
from edgepack.data.labels.source import NO_POSE, Example, Kind, Labelled, Names, Objects, Pose, Source
from edgepack.data.parts import assign_parts, part_named
from edgepack.models.pictures import picture_size
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note, step
from edgepack.util.validation import read_text

_MAX_BYTES = 1 << 30
_MOST_FILES = 32  # More than these in a folder are a file for each picture, of another format.
_USUAL = re.compile(r"instances.*|.*\.coco", re.IGNORECASE)
_OTHER_TASKS = re.compile("captions|panoptic|image_info|stuff", re.IGNORECASE)
_MALFORMED = (TypeError, ValueError, KeyError, AttributeError, OverflowError)


@dataclass
class CocoLabels(Source):
    paths: dict[str, Path]
    files: Files
    is_found: bool = True
    """It is false if the user named the file itself."""

    def read(self, kind: Kind | None) -> Labelled:
        # COCO's own annotations come in one archive, and most people fetch only the validation pictures.
        present = {part: path for part, path in self.paths.items() if self._has_pictures(path)} or self.paths
        for part in sorted(self.paths.keys() - present.keys()):
            note(f"The pictures of {self.paths[part]} are not there, so that part is left out.")
        names: Names = {}
        faults: list[str] = []
        parts = {}
        for part, path in present.items():
            path = self._with_poses(path) if kind == "poses" and self.is_found else path
            with step(f"Reading {path.name}"):
                parts[part] = _File(path, self.files, kind, faults).examples(names)
        refuse_faults(faults, "listed picture(s) or label(s)")
        return Labelled(parts, dict(sorted(names.items())))

    def _with_poses(self, path: Path) -> Path:
        """Return the file of keypoints that COCO keeps beside that of the instances, or else the same one."""
        return self.files.child(path.parent, path.name.replace("instances", "person_keypoints", 1)) or path

    def _has_pictures(self, path: Path) -> bool:
        bases = _picture_folders(path, self.files)
        named = _matches(path, rb'"file_name"\s*:\s*"([^"]+)"', 64)
        return not named or any(self.files.written(os.fsdecode(name), bases) for name in named)


def find_coco(root: Path, files: Files) -> CocoLabels | None:
    """Look for COCO's JSON in the folder itself, in its annotations/, and in the folder of each part."""
    homes = [root, *(folder for folder in files.folders(root) if part_named(folder.name))]
    found: list[tuple[Path, str | None]] = []
    for home in homes:
        for folder in filter(None, (home, files.child(home, "annotations"))):
            paths = [path for path in files.ending(folder, ".json") if not _OTHER_TASKS.match(path.name)]
            usual = [path for path in paths if _USUAL.fullmatch(path.stem)]
            for path in usual or filter(_is_coco, paths if len(paths) <= _MOST_FILES else ()):
                found.append((path, part_named(path.stem if home == root else home.name)))
    if named := [(str(path.relative_to(root)), part) for path, part in found if part]:
        return CocoLabels({part: root / name for part, name in assign_parts(root, named).items()}, files)
    if found[1:]:
        raise EdgepackError(f"{root} has {found[0][0].name} and {found[1][0].name}; give one as --data")
    return CocoLabels({"whole": found[0][0]}, files) if found else None


def _matches(path: Path, pattern: bytes, most: int) -> list[bytes]:
    """Return the pattern's group in its first matches, without parsing a file that may take gigabytes."""
    with (
        suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return [match[1] for match in islice(re.finditer(pattern, content), most)]
    return []


def _is_coco(path: Path) -> bool:
    return all(_matches(path, b'"(%s)"' % key, 1) for key in (b"file_name", b"category_id"))


def _picture_folders(path: Path, files: Files) -> list[Path]:
    """Return the folders in which a JSON file's pictures may lie, those of its own part first."""
    is_apart = path.parent.name.lower().startswith(("ann", "label"))
    homes = [path.parent, path.parent.parent] if is_apart else [path.parent]
    general = [*filter(None, (files.child(home, *PICTURE_FOLDERS, "data") for home in homes)), *homes]
    part, stem = part_named(path.stem), path.stem.lower()
    inside = [folder for each in general for folder in files.folders(each)]
    own = [folder for folder in inside if stem.endswith(folder.name.lower())]
    own += [folder for folder in inside if part and part_named(folder.name) == part]
    nested = filter(None, (files.child(folder, *PICTURE_FOLDERS, "data") for folder in own))
    return list(dict.fromkeys([*own, *nested, *general]))


def _compact(kind: Kind | None, record: dict[str, Any]) -> dict[str, Any]:
    """Shrink each object as it is parsed, since polygons as Python's floats would fill the memory."""
    if kind != "poses":
        record.pop("keypoints", None)
    elif "image_id" in record and record.get("keypoints"):
        with suppress(*_MALFORMED):  # Reported with the annotation's number.
            record["keypoints"] = np.array(record["keypoints"], float)
    if kind != "masks" and record.get("bbox"):
        record.pop("segmentation", None)
    elif isinstance(polygons := record.get("segmentation"), list) and polygons:
        with suppress(*_MALFORMED):  # Reported with the annotation's number.
            nested = polygons if isinstance(polygons[0], list) else [polygons]
            record["segmentation"] = [np.array(each, float) for each in nested]
    return record


class _File:
    def __init__(self, path: Path, files: Files, kind: Kind | None, faults: list[str]) -> None:
        self.path, self.files, self.kind, self.faults = path, files, kind, faults
        try:
            text = read_text(path, "COCO's JSON", _MAX_BYTES)
            self.content = json.loads(text, object_hook=partial(_compact, kind))
        except (ValueError, RecursionError) as error:
            raise EdgepackError(f"{path} is not valid JSON: {error}; mend it, or export it again") from error
        if not isinstance(self.content, dict) or not self.content.get("images"):
            raise EdgepackError(
                f"{path} lists no `images`, so it is not COCO's JSON; export COCO's or YOLO's format"
            )

    def _records(self, key: str) -> Iterator[dict[str, Any]]:
        records = self.content.get(key) or []
        if not isinstance(records, list) or not all(isinstance(each, dict) for each in records):
            raise EdgepackError(f"{self.path} has no list of objects under `{key}`; export it as COCO's JSON")
        return iter(records)

    def _fault(self, what: str, record: dict[str, Any], error: Exception | str) -> None:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        self.faults.append(f"{self.path}, {what} {str(record.get('id', 'with no id'))[:40]}: {cause}")

    def examples(self, names: Names) -> list[Example]:
        """Return the file's examples sorted by path, and add its classes to `names`."""
        annotations = defaultdict(list)
        for record in self._records("annotations") if self.kind else ():
            annotations[str(record.get("image_id"))].append(record)
        used = {str(record.get("category_id")) for each in annotations.values() for record in each}
        numbers, is_labelled = self._classes(names, used) if annotations else {}, bool(annotations)
        bases, examples, seen = _picture_folders(self.path, self.files), [], set()
        for image in self._records("images"):
            try:
                own = annotations.pop(key := str(image["id"]), [])
                if key in seen:
                    raise ValueError("another image has the same id")
                seen.add(key)
                name = str(image.get("file_name") or image.get("coco_url") or image["file_name"])
                if not (picture := self.files.written(name, bases)) or os.path.isdir(picture):
                    raise ValueError(f"there is no picture {name} in {bases[0]}")
                size = int(image.get("height") or 0), int(image.get("width") or 0)
                size = size if min(size) > 0 else picture_size(picture)
                examples.append(Example(picture, self._objects(own, size, numbers) if is_labelled else None))
            except (*_MALFORMED, EdgepackError) as error:
                self._fault("image", image, error)
        for key, (record, *_) in annotations.items():
            self._fault("annotation", record, f"no image has the id {key}")
        return sorted(examples, key=lambda example: str(example.picture))

    def _classes(self, names: Names, used: set[str]) -> dict[str, int]:
        """Map each category id to its number in `names`. Two parts' files may number them differently."""
        records, earlier, numbers = list(self._records("categories")), {n: k for k, n in names.items()}, {}
        groups = {str(record.get("supercategory")) for record in records}
        for record in records:
            try:
                key, number, name = str(record["id"]), int(record["id"]), str(record["name"]).strip()
            except _MALFORMED as error:
                self._fault("category", record, error)
                continue
            # Roboflow puts the name of the whole set first, as a class with no objects.
            if record.get("supercategory") == "none" and name in groups and key not in used and not number:
                continue
            if names.get(number) != name:
                number = earlier.get(name, max(names) + 1 if number in names else number)
            names[number], numbers[key] = name, number
        return numbers

    def _objects(
        self, records: list[dict[str, Any]], size: tuple[int, int], numbers: dict[str, int]
    ) -> Objects:
        boxes, classes, crowds, outlines, poses = [], [], [], [], []
        for record in records:
            try:
                if (key := str(record["category_id"])) not in numbers:
                    raise ValueError(f"no category has the id {key}")
                outline = checked_outline(record.get("segmentation"), size)
                box = _box(record["bbox"], size) if record.get("bbox") or not outline else corners_of(outline)
                is_crowd = bool(int(record.get("iscrowd") or 0))
                poses += [_pose(record, size)] if self.kind == "poses" else []
            except _MALFORMED as error:
                self._fault("annotation", record, error)
                continue
            boxes.append(box)
            crowds.append(is_crowd)
            classes.append(numbers[key])
            outlines.append(outline)
        return Objects.of(boxes, classes, crowds, outlines if self.kind == "masks" else (), size, poses)


def _box(given: Any, size: tuple[int, int]) -> list[float]:
    with suppress(*_MALFORMED):
        x, y, width, height = map(float, given)
        if width >= 0 and height >= 0 and abs(x + y + width + height) < 1e9:
            return [x / size[1], y / size[0], (x + width) / size[1], (y + height) / size[0]]
    raise ValueError(f"its bbox is {str(given)[:60]}; give [x, y, width, height] in pixels")


def _pose(record: dict[str, Any], size: tuple[int, int]) -> Pose:
    given = record.get("keypoints")
    if not isinstance(given, np.ndarray) and not given:
        return NO_POSE
    if not isinstance(given, np.ndarray) or given.size % 3 or not np.isfinite(given).all():
        raise ValueError("its keypoints are not a list of x, y and visibility for each, in pixels")
    if not 0 <= (area := float(record.get("area") or 0)) < np.inf:
        raise ValueError(f"its area is {area:g}; give the pixels that the object covers")
    return Pose(given.reshape(-1, 3) / (size[1], size[0], 1), area / (size[0] * size[1]))
