"""Read an SSD's anchors from the files that people keep them in, and store them with a model."""

import base64
import csv
import os
import re
from itertools import product
from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, field_validator

from edgepack.util.errors import EdgepackError
from edgepack.util.validation import read_text

AnchorFormat = Literal["cxcywh", "cycxhw", "xyxy", "yxyx"]
MAX_ANCHORS = 250_000
_MAX_TEXT_BYTES = 32 << 20
_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]|N/A)")  # A spreadsheet's errors begin with # too.
_NUMBER = re.compile(r"\W{0,2}\d+\.?\d*([eE][-+]?\d+)?\D?")
_CENTRE = "(c|ctr|center|centre)"
_HEADINGS: dict[AnchorFormat, list[str]] = {
    "cxcywh": [f"{_CENTRE}x|x{_CENTRE}", f"{_CENTRE}y|y{_CENTRE}", "w|width", "h|height"],
    "xyxy": ["xmin|minx|left", "ymin|miny|top", "xmax|maxx|right", "ymax|maxy|bottom"],
}


class Anchors(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    data: str
    """Each anchor is four little-endian float32s, and the whole is in base64."""
    format: AnchorFormat | None = None
    """The format is known only if the file's headings gave it."""

    @field_validator("data")
    @classmethod
    def _holds_rows(cls, data: str) -> str:
        rows = _unpacked(data)
        if not 0 < len(rows) <= MAX_ANCHORS or not np.isfinite(rows).all():
            raise ValueError(f"there must be 1 to {MAX_ANCHORS} anchors, of finite numbers")
        return data

    @property
    def rows(self) -> np.ndarray:
        return _unpacked(self.data)


def _unpacked(data: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(data, validate=True), "<f4").reshape(-1, 4)


def read_anchors(source: Any) -> Anchors:
    """Read anchors from a file, an array or a tensor that has one in each row or in each column."""
    where, layout = "anchors", None
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        where = str(path)
        source, layout = (_mapped(path), None) if path.suffix.lower() == ".npy" else _table(path)
    try:
        array = np.asarray(source.numpy(force=True) if hasattr(source, "detach") else source)
    except (TypeError, ValueError) as error:
        raise EdgepackError(f"{where} is not an array of numbers; give four for each anchor") from error
    rows = np.atleast_2d(array.squeeze())
    rows = rows.T if len(rows) == 4 != rows.shape[-1] else rows
    if array.dtype.kind not in "fiu" or rows.shape[1:] != (4,) or not 0 < len(rows) <= MAX_ANCHORS:
        raise EdgepackError(
            f"{where} holds {array.dtype.name} of shape {list(array.shape)}; "
            f"give a row of four numbers for each anchor, and at most {MAX_ANCHORS:,} of them"
        )
    if not (is_finite := (np.abs(rows) <= np.finfo(np.float32).max).all(1)).all():
        raise EdgepackError(f"in {where}, anchor {is_finite.argmin() + 1} is not finite; save them again")
    return Anchors(data=base64.b64encode(rows.astype("<f4").tobytes()).decode(), format=layout)


def _mapped(path: Path) -> np.ndarray:
    """Map an .npy file into memory, so that the size which its header claims allocates nothing."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except OSError as error:
        raise EdgepackError(f"cannot read {path} as anchors: {error.strerror}; check the path") from error
    except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
        raise EdgepackError(f"{path} is damaged, or no array of numbers; write it with numpy.save") from error


def _table(path: Path) -> tuple[np.ndarray, AnchorFormat | None]:
    headings, rows = _lines(path)
    table = np.array(rows)
    for line, (layout, patterns) in product(reversed(headings), _HEADINGS.items()):
        names = [re.sub(r"[\W_]", "", heading.lower()) for heading in line]
        columns = [[at for at, name in enumerate(names) if re.fullmatch(each, name)] for each in patterns]
        if all(len(found) == 1 for found in columns) and 0 <= table.shape[1] - len(names) <= 1:
            # A first column of row numbers may have no heading.
            return table[:, [at - len(names) for (at,) in columns]], layout
    is_numbered = table.shape[1] == 5 and (np.diff(table[:, 0]) == 1).all()
    return table[:, 1:] if is_numbered else table, None


def _is_meant_as_row(line: str) -> bool:
    """Return whether a line is a row with a slip in it. A title or heading has more words than numbers."""
    words = re.findall(r"[^\s,;|]+", line)
    if _COMMENT.match(line) or words[-4:] == list("0123"):
        return False
    numbers = sum(bool(_NUMBER.fullmatch(word)) or word.startswith("#") for word in words)
    return numbers >= max(len(words) / 2, 2)


def _lines(path: Path) -> tuple[list[list[str]], list[list[float]]]:
    """Return the cells of the heading lines before the numbers, and the rows of numbers."""
    text = read_text(path, "a table of anchors (unless it is an .npy file)", _MAX_TEXT_BYTES)
    lines = re.sub(r"\]\s*,? *\[", "\n", text).translate(dict.fromkeys(b"[]")).splitlines()
    last = next((line.strip() for line in reversed(lines) if re.match(r"[^#]*\d", line)), "")
    separator = next((each for each in ";\t|," if each in last), " ")
    headings: list[list[str]] = []
    rows: list[list[float]] = []
    for number, line in enumerate(lines, 1):
        try:
            cells = next(csv.reader([line.strip()], delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise EdgepackError(f"{path}, line {number}, is not a row of a table: {error}") from error
        cells = [cell.strip() for cell in cells if cell.strip() not in ("", "#")]
        # pandas calls columns that have no names 0, 1, 2 and 3.
        if not cells or (_COMMENT.match(line) if rows else cells == list("0123")):
            continue
        try:
            rows.append([float(cell.replace(",", ".")) for cell in cells])
        except ValueError as error:
            if rows or _is_meant_as_row(line):
                raise EdgepackError(f"{path}, line {number}: {error}; write only numbers there") from error
            headings.append(cells)
        if rows and len(rows[-1]) != len(rows[0]):
            raise EdgepackError(
                f"{path}, line {number}, has {len(cells)} numbers, and the first row {len(rows[0])}; "
                "give four for each anchor"
            )
    if not rows:
        raise EdgepackError(f"{path} has no row of numbers alone; give four for each anchor, a line each")
    return headings, rows
