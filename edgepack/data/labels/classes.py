"""Match the classes of labelled data to those of a model."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from edgepack.data.labels.source import Labelled, Names
from edgepack.data.parts import caseless
from edgepack.formats.head import Head
from edgepack.util.errors import EdgepackError
from edgepack.util.formatting import abridged, printable
from edgepack.util.progress import note

# Darknet's list of COCO's classes keeps Pascal VOC's words for these.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
_BACKGROUNDS = ("background", "bg")
_VOIDS = ("void", "ignore", "unlabeled", "unlabelled")
# COCO numbers its 80 classes from 1 to 90, and many models keep an output for each number.
_COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


@dataclass(frozen=True)
class Matching:
    numbers: dict[int, int]
    """It maps the data's class numbers to the model's, for the classes that the model has."""
    names: tuple[str, ...] | None
    """These class names are to be stored with a model that had none."""
    background: int | None = None
    """This is a segmenter's class for whatever is none of its others."""
    voids: tuple[int, ...] = ()
    """These classes of the data stand for pixels that nobody labelled."""


def _key(name: str) -> str:
    key = re.sub(r"[\s_/]|(?<=\w)-(?=\w)", "", caseless(name))
    return _SYNONYMS.get(key, key)


def _are_placeholders(names: Iterable[str]) -> bool:
    return all(re.fullmatch(f"(class)?{number}", _key(name)) for number, name in enumerate(names))


def _some(names: Sequence[str]) -> str:
    return printable(", ".join(abridged(names, 8)))


def background_of(names: Iterable[tuple[int, str]]) -> int | None:
    return next((number for number, name in names if _key(name) in _BACKGROUNDS), None)


def match_classes(where: Path, data: Labelled, head: Head, *, renames: bool = False) -> Matching:
    """Match by name if both have names, else by order. With `renames`, a segmenter may take new names."""
    names, own, count = data.names, head.labels, _class_count(head)
    voids = tuple(number for number, name in names.items() if _key(name) in _VOIDS)
    first = head.first_class
    if head.task == "segment" and not data.mask_classes:  # Outlines have no class for what lies around them.
        is_whole = len(names) == count or background_of(names.items()) is not None
        first = int(
            not is_whole and (not own or _are_placeholders(own) or background_of(enumerate(own)) == 0)
        )
    if names and own:
        found = _by_name(names, own, head.first_class)
        is_new = renames and head.task == "segment" and len(found) < len(names) == len(own) - first
        are_numbers = _are_placeholders(names.values()) or _are_placeholders(own)
        if not is_new and (found or not are_numbers):
            return _named(where, names, data.used, own, found, voids)
    if not names or (own and _are_placeholders(names.values())):
        if data.is_binary and head.classes > 2 and not head.index:
            raise EdgepackError(
                f"the masks of {where} are white on black, and the model has {head.classes} classes; "
                "name the class that is white in a classes.txt, and the model's with --classes"
            )
        if count and data.used[-1] + first >= count:
            raise EdgepackError(
                f"{where} has the class number {data.used[-1]} and no names, and the model has "
                f"{count - first} class(es); name the data's in a classes.txt, and the model's with --classes"
            )
        background = 0 if first else background_of(enumerate(own))
        return Matching({number: number + first for number in data.used}, None, background)
    if count and len(names) > count - first:
        names = {number: name for number, name in names.items() if number not in voids}
    numbers = _by_order(where, names, head, first)
    named = {numbers[number]: name for number, name in names.items()}
    gaps = ("background" if n < first else f"(unused {n})" for n in range(count or max(named) + 1))
    stored = tuple(named.get(number, gap) for number, gap in enumerate(gaps))
    return Matching(numbers, stored, background_of(enumerate(stored)), tuple(set(voids) - set(numbers)))


def _class_count(head: Head) -> int | None:
    """Return the number of classes, or None if the model gives class numbers and has no names."""
    return len(head.labels) or (None if head.index else head.classes)


def _by_name(names: Names, own: Sequence[str], first: int) -> dict[int, int]:
    numbered = list(enumerate(own))[first:][::-1]
    exact, loose = {name: n for n, name in numbered}, {_key(name): n for n, name in numbered}
    return {n: exact.get(name, loose[_key(name)]) for n, name in names.items() if _key(name) in loose}


def _named(
    where: Path,
    names: Names,
    used: Collection[int],
    own: Sequence[str],
    found: dict[int, int],
    voids: Collection[int],
) -> Matching:
    if all(_key(names[number]) in _BACKGROUNDS for number in found):
        raise EdgepackError(
            f"{where} and the model have no class in common: the data has {_some(list(names.values()))}, and "
            f"the model {_some(own)}; name them alike, or give the model's names with --classes"
        )
    if lacking := [
        name for number, name in names.items() if number in used and number not in {*found, *voids}
    ]:
        note(f"The model has no class for {_some(lacking)}, so those labels of {where} are left out.")
    return Matching(found, None, background_of(enumerate(own)), tuple(set(voids) - set(found)))


def _by_order(where: Path, names: Names, head: Head, first: int) -> dict[int, int]:
    ids, count = sorted(names), _class_count(head)
    is_coco = len(ids) == len(_COCO_IDS) and (names[ids[0]], names[ids[-1]]) == ("person", "toothbrush")
    if count is None and is_coco and head.index and head.index.output:  # As after an SSD's own suppression.
        raise EdgepackError(
            f"{where} has COCO's classes, which models number to 79, 89 or 90, and this one does not show "
            "which; name its classes with --classes"
        )
    if count is None or len(ids) == count - first:
        return {number: first + place for place, number in enumerate(ids)}
    spread = dict(zip(ids, _COCO_IDS if is_coco else ids, strict=True))
    for shift in (0, 1):
        if max(spread.values()) - shift == count - 1 and min(spread.values()) - shift >= 0:
            return {number: place - shift for number, place in spread.items()}
    raise EdgepackError(
        f"{where} has {len(ids)} class(es) and the model {count - first}, which have no names, so they "
        "cannot be matched; name the model's with --classes"
    )
