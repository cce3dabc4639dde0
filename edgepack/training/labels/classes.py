"""Which of a model's classes each of the data's is."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from edgepack.formats.head import Head
from edgepack.training.labels.source import Names
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

# Darknet's list of COCO's classes keeps Pascal VOC's words for these.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
_BACKGROUNDS = ("background", "bg")
# COCO numbers its 80 classes from 1 to 90, and many models keep an output for each number.
_COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


@dataclass(frozen=True)
class Matching:
    numbers: dict[int, int]
    """The model's number for each of the data's classes that it has."""
    names: tuple[str, ...] | None
    """To store with a model that had none."""
    background: int | None = None
    """A segmenter's class for what is none of its others."""


def _key(name: str) -> str:
    key = re.sub(r"[\s_/]|(?<=\w)-(?=\w)", "", unicodedata.normalize("NFC", name).casefold())
    return _SYNONYMS.get(key, key)


def _are_placeholders(names: Iterable[str]) -> bool:
    return all(re.fullmatch(f"(class)?{number}", _key(name)) for number, name in enumerate(names))


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)


def background_of(names: Iterable[tuple[int, str]]) -> int | None:
    return next((number for number, name in names if _key(name) in _BACKGROUNDS), None)


def match_classes(
    where: Path, names: Names, used: Collection[int], head: Head, *, objects: bool, own: Sequence[str] = ()
) -> Matching:
    """By name where both have names, and else by order.

    `used` are the numbers that the labels have. `objects` have no class for the background, as masks do.
    """
    own = head.labels or own
    if names and own:
        found = _by_name(names, own, head.first_class)
        if found or not (_are_placeholders(names.values()) or _are_placeholders(own)):
            return _named(where, names, used, own, found)
    count = _class_count(head)
    first = head.first_class
    if objects and head.task == "segment":
        is_whole = names and (len(names) == count or background_of(names.items()) is not None)
        first = int(not is_whole and (not own or background_of(enumerate(own)) == 0))
    background = background_of(enumerate(own)) if own else 0 if first else None
    if not names or (own and _are_placeholders(names.values())):
        if count and max(used, default=0) + first >= count:
            raise EdgepackError(
                f"{where} has the class number {max(used)} and no names, and the model has {count - first} "
                "class(es); name the data's classes in a classes.txt, and the model's with --classes"
            )
        return Matching({number: number + first for number in used}, None, background)
    numbers = _by_order(where, names, count, first)
    named = {numbers[number]: name for number, name in names.items()}
    gaps = ("background" if n < first else f"(unused {n})" for n in range(count or max(named) + 1))
    stored = tuple(named.get(number, gap) for number, gap in enumerate(gaps))
    return Matching(numbers, stored, background_of(enumerate(stored)))


def _class_count(head: Head) -> int | None:
    """Unknown for a model that gives a class's number, unless its classes are named."""
    return len(head.labels) or (None if head.index else head.classes)


def _by_name(names: Names, own: Sequence[str], first: int) -> dict[int, int]:
    numbered = list(enumerate(own))[first:][::-1]
    exact, loose = {name: n for n, name in numbered}, {_key(name): n for n, name in numbered}
    return {n: exact.get(name, loose[_key(name)]) for n, name in names.items() if _key(name) in loose}


def _named(
    where: Path, names: Names, used: Collection[int], own: Sequence[str], found: dict[int, int]
) -> Matching:
    if all(_key(names[number]) in _BACKGROUNDS for number in found):
        raise EdgepackError(
            f"{where} and the model have no class in common: the data has {_some(list(names.values()))}, and "
            f"the model {_some(own)}; name them alike, or give the model's names with --classes"
        )
    if lacking := [name for number, name in names.items() if number in used and number not in found]:
        note(f"The model has no class for {_some(lacking)}, so those labels of {where} are left out.")
    return Matching(found, None, background_of(enumerate(own)))


def _by_order(where: Path, names: Names, count: int | None, first: int) -> dict[int, int]:
    ids = sorted(names)
    if count is None or len(ids) == count - first:
        return {number: first + place for place, number in enumerate(ids)}
    is_coco = len(ids) == len(_COCO_IDS) and (names[ids[0]], names[ids[-1]]) == ("person", "toothbrush")
    spread = dict(zip(ids, _COCO_IDS if is_coco else ids, strict=True))
    for shift in (0, 1):
        if max(spread.values()) - shift == count - 1 and min(spread.values()) - shift >= 0:
            return {number: place - shift for number, place in spread.items()}
    raise EdgepackError(
        f"{where} has {len(ids)} class(es) and the model {count - first}, which have no names, so they "
        "cannot be matched; name the model's with --classes"
    )
