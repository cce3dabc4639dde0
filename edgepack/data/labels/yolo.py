"""Read YOLO's labels: a text file for each picture, with a row for each object, in shares of the picture."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from edgepack.data.folders import refuse_faults
from edgepack.data.labels.descriptor import Descriptor, is_class_number
from edgepack.data.labels.legend import Legend
from edgepack.data.labels.outlines import corners_of
from edgepack.data.labels.source import (
    Example,
    Kind,
    Labelled,
    Names,
    Objects,
    Outline,
    Pose,
    Source,
    without_labels,
)
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note, track
from edgepack.util.validation import read_text

_SLACK = 0.01  # By which Ultralytics lets a box's numbers leave the picture.
_MOST_OUTSIDE = 0.5  # Some tools label a keypoint beyond the edge, and one in pixels lies much further out.
_USUAL_BACKGROUNDS = 0.2
_MAX_BYTES = 16 << 20

Rows = dict[int, np.ndarray]
"""This maps each line number of a file to the numbers on that line."""


@dataclass
class YoloLabels(Source):
    parts: dict[str, list[Path]]
    label_files: dict[Path, Path | None]
    """It maps each picture to its label file. A picture without one shows no object."""
    legend: Callable[[], Legend]
    descriptor: Descriptor | None

    def read(self, kind: Kind | None) -> Labelled:
        if kind is None:
            return without_labels(self.parts)
        names, faults = self.legend().names, list[str]()
        paths = sorted(set(filter(None, self.label_files.values())))
        rows = {path: _rows(path, faults) for path in track(paths, "Reading the labels", len(paths))}
        shape = self.descriptor.keypoint_shape() if self.descriptor else None
        count, parts_of_point = shape or _keypoint_shape(
            [x for each in rows.values() for x in each.values()], kind
        )
        objects: dict[Path | None, Objects] = {None: Objects.of()}
        for path in paths:
            found, poses = [], []
            for line, row in rows.pop(path).items():
                try:
                    found.append(_object(row, count * parts_of_point, names))
                    poses += [_pose(row[5:], parts_of_point)] if kind == "poses" and count else []
                except ValueError as error:
                    faults.append(f"{path}, line {line}: {error}")
            boxes, classes, outlines = zip(*found, strict=True) if found else ((), (), ())
            outlines = outlines if kind == "masks" else ()
            objects[path] = Objects.of(boxes, classes, [False] * len(found), outlines, poses=poses)
        refuse_faults(faults, "label(s)")
        for pictures in self.parts.values():
            bare = [picture for picture in pictures if not self.label_files[picture]]
            if _USUAL_BACKGROUNDS * len(pictures) < len(bare) < len(pictures):
                note(
                    f"{len(bare)} of {len(pictures)} pictures, such as {bare[0]}, have no label file, and so "
                    "count as having no object."
                )
        parts = {
            part: [Example(p, objects[self.label_files[p]]) for p in each]
            for part, each in self.parts.items()
        }
        sigmas = self.descriptor.sigmas(count) if self.descriptor and kind == "poses" else ()
        return Labelled(parts, names, sigmas=sigmas)


def has_rows(paths: Iterable[Path]) -> bool:
    """Return whether the first few of these text files look like YOLO's labels."""
    return any(len(row) >= 5 for path in islice(paths, 64) for row in _rows(path, []).values())


def _rows(path: Path, faults: list[str]) -> Rows:
    """Return a file's rows, and add its errors to `faults`. A repeated row counts once, as in Ultralytics."""
    try:
        lines = read_text(path, "a label file", _MAX_BYTES).splitlines()
    except EdgepackError as error:
        faults.append(str(error))
        return {}
    rows: dict[bytes, tuple[int, np.ndarray]] = {}
    for number, line in enumerate(lines, 1):
        if (row := _numbers(line)) is None:
            faults.append(
                f"{path}, line {number}: {line.strip()[:60]!r} is not numbers with spaces between them, "
                "as in 0 0.5 0.5 0.2 0.1"
            )
        elif len(row):
            rows.setdefault(row.tobytes(), (number, row))
    return dict(rows.values())


def _numbers(line: str) -> np.ndarray | None:
    """Parse a line, or return None. Between spaces a comma is decimal, as on a European Windows."""
    fields = [field.rstrip(",") for field in line.partition("#")[0].split()]
    try:
        row = np.array(
            fields[0].split(",") if len(fields) == 1 else [f.replace(",", ".") for f in fields], float
        )
    except ValueError:
        return None
    return row if np.isfinite(row).all() else None


def _keypoint_shape(rows: list[np.ndarray], kind: Kind) -> tuple[int, int]:
    """Return the keypoints in a row and the numbers of each, if all rows are as long and seem to be poses."""
    if len({len(row) for row in rows}) != 1 or (columns := len(rows[0]) - 5) < 2:
        return 0, 0
    has_visibilities = columns % 3 == 0 and np.isin(np.stack(rows)[:, 7::3], (0, 1, 2)).all()
    parts = 3 if has_visibilities or columns % 2 else 2
    return (
        (columns // parts, parts) if (kind == "poses" or has_visibilities) and not columns % parts else (0, 0)
    )


def _pose(numbers: np.ndarray, parts: int) -> Pose:
    """Return the keypoints after a box, or raise ValueError. With no visibility, a negative one is none."""
    points = numbers.reshape(-1, parts)
    points = points if parts == 3 else np.column_stack([points, (points >= 0).all(1)])
    if (points[:, 2] < 0).any() or (np.abs(points[points[:, 2] > 0, :2] - 0.5) > 0.5 + _MOST_OUTSIDE).any():
        raise ValueError(
            "a keypoint is not in the picture; give x and y as shares of the width and height, from 0 to 1"
            + (", and then a visibility of 0, 1 or 2" if parts == 3 else "")
        )
    return Pose(points)


def _object(row: np.ndarray, keypoint_columns: int, names: Names) -> tuple[list[float], int, Outline]:
    """Return the corners, the class and the polygon of a row's object, or raise ValueError."""
    outline: Outline = []
    if len(row) in (5, 5 + keypoint_columns):
        centre, size = row[1:3], row[3:5]
    elif keypoint_columns:
        raise ValueError(
            f"it has {len(row)} numbers, and a pose of this kpt_shape has {5 + keypoint_columns}"
        )
    elif len(row) < 7 or len(row) % 2 == 0:
        raise ValueError(
            f"it has {len(row)} numbers; give a class and a box's centre and size, or a polygon's points"
            + (" (a sixth is a prediction's score)" if len(row) == 6 else "")
        )
    else:
        outline = [row[1:].reshape(-1, 2)]
        start, end = np.reshape(corners_of(outline), (2, 2))
        centre, size = (start + end) / 2, end - start
    if not is_class_number(number := f"{row[0]:g}"):
        raise ValueError(f"its class is {number}; give a whole number from 0")
    if names and int(number) not in names:
        raise ValueError(f"its class is {number}, and the names run from {min(names)} to {max(names)}")
    if max(*centre, *size) > 1 + _SLACK or min(centre) < -_SLACK or min(size) < 0:
        raise ValueError("its box is not in the picture; give shares of the width and height, from 0 to 1")
    return [*centre - size / 2, *centre + size / 2], int(number), outline
