"""The file beside a data set that names its classes and, for coloured masks, their colours."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from edgepack.formats.classes import read_classes
from edgepack.training.folders import refuse_faults
from edgepack.training.labels.descriptor import Descriptor, is_class_number
from edgepack.training.labels.files import Files
from edgepack.training.labels.source import Colours, Names
from edgepack.util.validation import read_text

_LISTS = ("classes.txt", "classes.names", "obj.names", "_darknet.labels", "class_names.txt")
_TABLES = ("labelmap.txt", "label_colors.txt", "class_dict.csv", "_classes.csv")
_COLOUR = r"(?P<r>\d{1,3})[\s,;]+(?P<g>\d{1,3})[\s,;]+(?P<b>\d{1,3})"
_ROWS = (
    rf"(?P<name>[^:]+):\s*{_COLOUR}\s*(:.*)?",  # CVAT's labelmap.txt
    rf"{_COLOUR}\s+(?P<name>.+)",  # CamVid's label_colors.txt
    rf"(?P<name>.+?)\s*[,;\t]\s*{_COLOUR}",  # A class_dict.csv
    r"(?P<value>\d+)\s*[,;\t]\s*(?P<name>.+)",  # Roboflow's _classes.csv
)


class Legend(NamedTuple):
    names: Names
    colours: Colours


def find_legend(
    stated: Descriptor | None, places: Iterable[Path | None], files: Files, masks: bool
) -> Legend:
    """A data.yaml's names come first, unless another file has colours for the `masks`."""
    folders = list(filter(None, places))
    tables = (files.child(folder, *_TABLES) for folder in folders if masks)
    legend = _read_table(table) if (table := next(filter(None, tables), None)) else Legend({}, {})
    if stated and not legend.colours and (names := stated.names()):
        return Legend(names, {})
    listed = next(filter(None, (files.child(folder, *_LISTS) for folder in folders)), None)
    return _read_list(listed) if listed and not legend.names else legend


def _read_list(path: Path) -> Legend:
    return Legend(dict(enumerate(read_classes(path))), {})


def _read_table(path: Path) -> Legend:
    legend, faults = Legend({}, {}), []
    for number, line in enumerate(read_text(path, "a table of classes").splitlines(), 1):
        if path.suffix.lower() == ".csv":
            line = ",".join(next(csv.reader([line[:4096]], skipinitialspace=True), ()))
        if not (text := line.strip(" \t,;")) or text.startswith("#"):
            continue
        match = next(filter(None, (re.fullmatch(row, text) for row in _ROWS)), None)
        row = match.groupdict() if match else {}
        if row and is_class_number(value := row.get("value", str(len(legend.names)))):
            legend.names[int(value)] = row["name"].strip()
            if "r" in row:
                legend.colours[int(row["r"]), int(row["g"]), int(row["b"])] = int(value)
        elif legend.names:  # What comes before the first class is a heading.
            faults.append(f"{path}, line {number}: {text[:60]!r} is not a class with its colour or its value")
    refuse_faults(faults, "line(s)")
    return legend if legend.names else _read_list(path)
