"""Read the file beside a data set that names its classes and, for coloured masks, gives their colours."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

from edgepack.data.folders import refuse_faults
from edgepack.data.labels.descriptor import Descriptor, is_class_number
from edgepack.data.labels.files import Files
from edgepack.data.labels.source import Colours, Names
from edgepack.formats.classes import read_classes
from edgepack.util.errors import EdgepackError
from edgepack.util.validation import read_text

_LISTS = ("classes.txt", "classes.names", "obj.names", "_darknet.labels", "class_names.txt")
_TABLES = ("labelmap.txt", "label_colors.txt", "class_dict.csv", "_classes.csv")
_COLOUR = r"(?P<r>\d{1,3})[\s,;]+(?P<g>\d{1,3})[\s,;]+(?P<b>\d{1,3})"
_ROWS = (
    rf"(?P<name>[^:]+?)\s*:\s*{_COLOUR}\s*(:.*)?",  # CVAT's labelmap.txt
    rf"{_COLOUR}\s+(?P<name>.+)",  # CamVid's label_colors.txt
)
# Of a class_dict.csv, and of Roboflow's _classes.csv.
_COLUMNS = {
    "name": "(class.?)?name|class|label",
    "value": "(pixel.?)?value|id|index",
    "r": "r|red",
    "g": "g|green",
    "b": "b|blue",
}


class Legend(NamedTuple):
    names: Names
    colours: Colours


def find_legend(
    descriptor: Descriptor | None, places: Iterable[Path | None], files: Files, masks: bool
) -> Legend:
    """Return the names and colours. A data.yaml's names win, unless a file has colours for the `masks`."""
    folders = list(filter(None, places))
    tables = (files.child(folder, *_TABLES) for folder in folders if masks)
    legend = _read_table(table) if (table := next(filter(None, tables), None)) else Legend({}, {})
    if descriptor and not legend.colours and (names := descriptor.names()):
        return Legend(names, {})
    listed = next(filter(None, (files.child(folder, *_LISTS) for folder in folders)), None)
    return _read_list(listed) if listed and not legend.names else legend


def _read_list(path: Path) -> Legend:
    return Legend(dict(enumerate(read_classes(path))), {})


def _read_table(path: Path) -> Legend:
    lines = read_text(path, "a table of classes").splitlines()
    is_csv = path.suffix.lower() == ".csv"
    legend, faults = Legend({}, {}), []
    for number, row in _csv_rows(path, lines) if is_csv else _text_rows(lines):
        value = row.get("value", str(len(legend.names)))
        colour = [row[part] for part in "rgb" if part in row]
        if row.get("name") and len(colour) in (0, 3) and all(map(is_class_number, (value, *colour))):
            legend.names[int(value)] = row["name"]
            if colour:
                legend.colours[int(colour[0]), int(colour[1]), int(colour[2])] = int(value)
        else:
            text = lines[number - 1].strip()[:60]
            faults.append(f"{path}, line {number}: {text!r} is not a class with its colour or its value")
    if not legend.names and not is_csv and not any(":" in line for line in lines):
        return _read_list(path)  # TensorFlow Lite's labelmap.txt is a plain list.
    refuse_faults(faults, "line(s)")
    return legend


def _text_rows(lines: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
    for number, line in enumerate(lines, 1):
        if (text := line.strip()) and not text.startswith("#"):
            match = next(filter(None, (re.fullmatch(row, text) for row in _ROWS)), None)
            yield number, match.groupdict() if match else {}


def _csv_rows(path: Path, lines: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each line's number and cells by heading. A spreadsheet may put lines above the headings."""
    for (start, line), delimiter in product(enumerate(lines[:16], 1), ",;\t"):
        headings = [cell.lower() for cell in _cells(line, delimiter)]
        columns = {
            k: at for k, rule in _COLUMNS.items() for at, h in enumerate(headings) if re.fullmatch(rule, h)
        }
        if "name" in columns and {"value", "r"} & columns.keys():
            for number, below in enumerate(lines[start:], start + 1):
                if any(cells := _cells(below, delimiter)) and not cells[0].startswith("#"):
                    yield number, {key: "".join(cells[at : at + 1]) for key, at in columns.items()}
            return
    raise EdgepackError(f"{path} has no known headings; start it with `name,r,g,b` or `Pixel Value,Class`")


def _cells(line: str, delimiter: str) -> list[str]:
    return [
        cell.strip() for cell in next(csv.reader([line[:4096]], delimiter=delimiter, skipinitialspace=True))
    ]
