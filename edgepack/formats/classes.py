"""Read a file of class names, such as `labels.txt` or `coco.names`."""

import csv
import os
import re
from collections.abc import Iterable
from pathlib import Path

from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath
from edgepack.util.validation import read_text

_NUMBERED = re.compile(r"(\d{1,5})[\s:,;]+(\S.*)")
_ROW = re.compile(r'"?(\d{1,5})(?:\.0+)?"? *([,;\t])\s*(.*\w.*)')
_OTHER_FORMATS = (".json", ".yaml", ".yml", ".pbtxt", ".xml")


def _without_table_marks(path: Path, lines: list[str]) -> list[str]:
    """Strip the title, headings and quotes from a spreadsheet's table of numbers from 0 and names."""
    rows = {at: found for at, line in enumerate(lines) if (found := _ROW.fullmatch(line))}
    if len(rows) < 2 or int(rows[min(rows)][1]) != 0:
        return lines
    plain = []
    for at in range(min(rows), len(lines)):
        if row := rows.get(at):
            name = row[3].rstrip(row[2] + " ")
            if name.startswith('"'):
                name = next(csv.reader([name], delimiter=row[2]))[0]
            plain.append(f"{row[1]} {name}")
        elif re.search(r"\w", lines[at]):
            raise EdgepackError(
                f"{path}, line {at + 1}, is not a number and a name as the others are; correct it"
            )
    return plain


def read_classes(source: StrPath) -> list[str]:
    """Read one name a line. Lines numbered upwards from 0 may skip classes, which keep their numbers."""
    path = Path(os.path.expanduser(source))
    if path.suffix.lower() in _OTHER_FORMATS:
        raise EdgepackError(f"{path} is not a plain list of class names; write a text file with one a line")
    lines = [line.strip() for line in read_text(path, "a list of class names").splitlines()]
    lines = _without_table_marks(path, lines)
    filled = [at for at, line in enumerate(lines) if line]
    if not filled:
        raise EdgepackError(f"{path} names no class; write one name a line")
    numbered = [(int(found[1]), found[2]) for at in filled if (found := _NUMBERED.fullmatch(lines[at]))]
    known = dict(numbered)
    if len(known) == len(filled) and numbered[0][0] == 0 and numbered == sorted(numbered):
        return [known.get(number, str(number)) for number in range(max(known) + 1)]
    names = lines[: filled[-1] + 1]
    if "" in names:
        raise EdgepackError(
            f"{path}, line {names.index('') + 1}, is empty, and may or may not stand for a class; "
            "remove it, or write a name there"
        )
    return [name.strip() for name in names[0].split(",")] if len(names) == 1 else names


def names_or_file(text: str) -> list[str] | Path:
    """Return the names of `A,B,...` on a command line, or the path of `FILE`."""
    names = [part.strip() for part in re.sub(r"^[(\[](.*)[)\]]$", r"\1", text.strip()).split(",")]
    is_file = len(names) == 1 and re.search(r"\.[a-zA-Z]+$", text)
    return Path(text) if is_file or os.path.isfile(text) else names


def listed_classes(given: StrPath | int | Iterable[str | int]) -> list[str]:
    """Return classes as text, from names or numbers in a sequence, between commas, or in a file."""
    found = names_or_file(str(given)) if isinstance(given, str | int) else given
    return read_classes(found) if isinstance(found, os.PathLike) else list(map(str, found))
