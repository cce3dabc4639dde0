"""YOLO's labels: a text file for each picture, with a row for each object, in shares of the picture."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgepack.training.folders import refuse_faults
from edgepack.training.labels.descriptor import Descriptor, is_class_number
from edgepack.training.labels.files import Files
from edgepack.training.labels.source import Example, Kind, Labelled, Names, Objects, Source, without_labels
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import track
from edgepack.util.validation import read_text

_SLACK = 0.01  # By which Ultralytics lets a number leave the picture.
_MAX_BYTES = 16 << 20


@dataclass
class YoloLabels(Source):
    kinds = ("boxes", "masks")

    parts: dict[str, list[Path]]
    label_files: dict[Path, Path | None]
    """Each picture's. One that has none is a background."""
    names: Names
    descriptor: Descriptor | None

    def read(self, kind: Kind | None) -> Labelled:
        if kind is None:
            return without_labels(self.parts)
        faults: list[str] = []
        paths = sorted({path for path in self.label_files.values() if path})
        rows = {path: _rows(path, faults) for path in track(paths, "Reading the labels", len(paths))}
        keypoints = self.descriptor.keypoint_columns() if self.descriptor else None
        if keypoints is None and _are_poses([row for each in rows.values() for row in each.values()]):
            keypoints = next(len(row) for each in rows.values() for row in each.values()) - 5
        objects = {path: self._objects(path, rows.pop(path), keypoints, kind, faults) for path in paths}
        refuse_faults(faults, "label(s)")
        if kind == "masks" and not any(any(each.outlines) for each in objects.values()):
            return without_labels(self.parts)
        nothing, parts = Objects(np.zeros((0, 4)), np.zeros(0, int), np.zeros(0, bool)), {}
        for part, pictures in self.parts.items():
            found = [objects[path] if (path := self.label_files[each]) else None for each in pictures]
            background = nothing if any(found) else None
            parts[part] = [Example(p, own or background) for p, own in zip(pictures, found, strict=True)]
        return Labelled(parts, self.names)

    def _objects(
        self, path: Path, rows: dict[int, np.ndarray], keypoints: int | None, kind: Kind, faults: list[str]
    ) -> Objects:
        boxes, classes, outlines = [], [], []
        for line, row in rows.items():
            is_box = len(row) in (5, 5 + (keypoints or 0))
            points = row[1:5] if is_box else row[1:]
            if fault := self._fault(row, points, is_box):
                faults.append(f"{path}, line {line}: {fault}")
                continue
            points = points.reshape(-1, 2)
            corners = points[0] + [[-0.5], [0.5]] * points[1] if is_box else points
            boxes.append([*corners.min(0), *corners.max(0)])
            classes.append(row[0])
            outlines.append([] if is_box else [points])
        return Objects(
            np.array(boxes).reshape(-1, 4),
            np.array(classes, int),
            np.zeros(len(classes), bool),
            tuple(outlines) if kind == "masks" else (),
        )

    def _fault(self, row: np.ndarray, points: np.ndarray, is_box: bool) -> str | None:
        if not is_box and (len(row) < 7 or len(row) % 2 == 0):
            return (
                f"it has {len(row)} numbers; give a class and a box's centre and size, or a polygon's points"
                + " (a sixth is a prediction's score)" * (len(row) == 6)
            )
        if not is_class_number(f"{row[0]:g}"):
            return f"its class is {row[0]:g}; give a whole number from 0"
        if self.names and int(row[0]) not in self.names:
            return f"its class is {row[0]:g}, and the names run from {min(self.names)} to {max(self.names)}"
        if points.max() > 1 + _SLACK or points.min() < -_SLACK:
            worst = points[np.abs(points - 0.5).argmax()]
            return f"{worst:g} is outside the picture; give shares of its width and height, from 0 to 1"
        return "its box has a negative size" if is_box and points[2:].min() < 0 else None


def _rows(path: Path, faults: list[str]) -> dict[int, np.ndarray]:
    """The numbers of each line. A row that is repeated counts once, as in Ultralytics."""
    try:
        lines = read_text(path, "a label file", _MAX_BYTES).splitlines()
    except EdgepackError as error:
        faults.append(str(error))
        return {}
    rows: dict[bytes, tuple[int, np.ndarray]] = {}
    for number, line in enumerate(lines, 1):
        if (row := numbers_of(line)) is None:
            faults.append(
                f"{path}, line {number}: {line.strip()[:60]!r} is not numbers with spaces between them, "
                "as in 0 0.5 0.5 0.2 0.1"
            )
        elif len(row):
            rows.setdefault(row.tobytes(), (number, row))
    return dict(rows.values())


def numbers_of(line: str) -> np.ndarray | None:
    try:
        row = np.array(line.partition("#")[0].split(), float)
    except ValueError:
        return None
    return row if np.isfinite(row).all() else None


def _are_poses(rows: list[np.ndarray]) -> bool:
    """Whether every row is a box and then keypoints, each with a visibility of 0, 1 or 2."""
    if len({len(row) for row in rows}) != 1 or len(rows[0]) < 8 or (len(rows[0]) - 5) % 3:
        return False
    return bool(np.isin(np.stack(rows)[:, 7::3], (0, 1, 2)).all())


def label_beside(picture: Path, folder: Path | None, files: Files) -> Path | None:
    return folder and files.child(folder, f"{picture.stem}.txt")
