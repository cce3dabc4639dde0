"""Recognise the names that people give to the training, validation and test parts of their data."""

import re
import unicodedata
from collections.abc import Iterable

from edgepack.util.errors import EdgepackError

_SPELLINGS = {
    "train": "train|training|trn|tr|learn|learning|trainval",
    "validation": "val|valid|validate|validation|validating|dev|devel|development|va",
    "test": "test|testing|tst|te|holdout|heldout",
    "either": "eval|evaluation",
}


def caseless(name: str) -> str:
    """Return a name in one case and Unicode form, since macOS spells accents otherwise than a keyboard."""
    return unicodedata.normalize("NFC", name).casefold()


def part_named(name: str) -> str | None:
    """Return the part that a name such as `training_set`, `val2017`, `TestImages` or `hold-out` means."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    pieces = re.findall("[a-z]+", re.sub("(hold|held).out", "holdout", text))
    for part, pattern in _SPELLINGS.items():
        if any(re.fullmatch(f"({pattern})(set|data|dataset|images|split)?", each) for each in pieces):
            return part
    return None


def assign_parts(where: object, named: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Turn (name, part) pairs into each part's name. `eval` is the test part, unless there is another."""
    found: dict[str, str] = {}
    for name, part in sorted(named, key=lambda pair: pair[1] == "either"):
        if part == "either":
            part = "validation" if "test" in found else "test"
        if found.setdefault(part, name) != name:
            raise EdgepackError(
                f"{where} has two {part} parts, {found[part]} and {name}; merge them, or take one out"
            )
    return found
