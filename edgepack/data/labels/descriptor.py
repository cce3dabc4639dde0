"""Read Ultralytics' `data.yaml`, which says where each part's pictures lie, and names the classes."""

import os
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Any

import yaml

from edgepack.data.folders import PICTURE_SUFFIXES, refuse_faults
from edgepack.data.labels.files import Files, pictures_in
from edgepack.data.labels.source import Names
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note
from edgepack.util.validation import read_text

SUFFIXES = (".yaml", ".yml")
_PARTS = {"train": "train", "val": "validation", "valid": "validation", "validation": "validation"}
_PARTS["test"] = "test"
_NULLS = ("", "~", "null", "Null", "NULL", "None")
_MAX_LIST_BYTES = 256 << 20
_MOST_CLASSES = 1 << 16


@dataclass(frozen=True)
class Descriptor:
    """A descriptor is a parsed data.yaml. Its `download` is a script, which is never run."""

    path: Path
    keys: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Descriptor":
        try:
            # This loader builds only strings, lists and mappings, so a class called `no` or `007` stays so.
            keys = yaml.load(read_text(path, "a data.yaml").expandtabs(4), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            is_path = "escape" in str(error)
            raise EdgepackError(
                f"{path}{f', line {mark.line + 1},' if mark else ''} is not valid YAML: "
                f"{getattr(error, 'problem', error)}; "
                + ("put a Windows path in single quotes" if is_path else "mend it")
            ) from error
        given = keys.items() if isinstance(keys, dict) else ()
        return cls(path, {key.lower(): value for key, value in given if value not in _NULLS})

    @classmethod
    def find(cls, folder: Path, files: Files) -> "Descriptor | None":
        """Return a folder's data.yaml, if any. Other YAML files, such as training settings, are skipped."""
        paths = files.ending(folder, *SUFFIXES)
        usual = [path for path in paths if path.stem.lower() in ("data", "dataset")]
        read = list(map(cls.read, usual))
        for path in () if usual else paths:
            with suppress(EdgepackError):
                read.append(cls.read(path))
        found = [each for each in read if each.keys.get("names") or (each.has_parts and "nc" in each.keys)]
        if found[1:]:
            raise EdgepackError(
                f"{folder} has {found[0].path.name} and {found[1].path.name}; give one as --data"
            )
        return found[0] if found else None

    @property
    def has_parts(self) -> bool:
        return bool(_PARTS.keys() & self.keys.keys())

    def _fault(self, key: str, wanted: str) -> EdgepackError:
        return EdgepackError(f"{self.path} has no usable `{key}:`; give {wanted}")

    def names(self) -> Names:
        given = self.keys.get("names", [])
        pairs = dict(enumerate(given)) if isinstance(given, list) else given
        if not isinstance(pairs, dict) or not all(
            is_class_number(str(number)) and isinstance(name, str) for number, name in pairs.items()
        ):
            raise self._fault("names", "a list such as [cat, dog], or lines such as `0: cat`")
        count = self.keys.get("nc", str(len(pairs)))
        if pairs and count not in (str(len(pairs)), f"{len(pairs)}.0"):
            raise self._fault("nc", f"the number of its names, which is {len(pairs)}")
        return dict(sorted((int(number), name.strip()) for number, name in pairs.items()))

    def keypoint_shape(self) -> tuple[int, int] | None:
        """Return how many keypoints follow the box in a row, and the numbers of each, if that is stated."""
        match self.keys.get("kpt_shape"):
            case None:
                return None
            case [str(points), "2" | "3" as parts] if is_class_number(points):
                return int(points), int(parts)
        raise self._fault("kpt_shape", "the keypoints and the numbers of each, such as [17, 3]")

    def sigmas(self, count: int) -> tuple[float, ...]:
        """Return the `kpt_oks_sigmas` of this many keypoints, or none if it has none."""
        given = self.keys.get("kpt_oks_sigmas", [])
        with suppress(TypeError, ValueError):
            sigmas = tuple(map(float, given))
            if isinstance(given, list) and len(sigmas) in (0, count) and all(0 < x < inf for x in sigmas):
                return sigmas
        raise self._fault("kpt_oks_sigmas", f"a list with a number above 0 for each of the {count} keypoints")

    def label_mapping(self) -> dict[int, int]:
        """Return the class of each value in a mask, with 255 for void."""
        try:
            given = self.keys.get("label_mapping", {}).items()
            return {int(old): 255 if new in ("ignore_label", *_NULLS) else int(new) for old, new in given}
        except (AttributeError, TypeError, ValueError):
            raise self._fault("label_mapping", "lines such as `7: 0` or `1: ignore_label`") from None

    def text(self, key: str) -> str:
        if not isinstance(value := self.keys.get(key, ""), str):
            raise self._fault(key, "a folder")
        return value

    def pictures(self, files: Files) -> dict[str, list[Path]]:
        """Return each part's pictures. As in Ultralytics, a missing training or test part is left out."""
        if not self.has_parts:
            raise EdgepackError(
                f"{self.path} has no `train:` or `val:`, so it is no data.yaml; give the data set's folder"
            )
        home, root = self.path.parent, self.text("path")
        # A `path:` that leads nowhere is another machine's, and the data most likely lie beside the file.
        around = [home, Path.cwd(), home.parent]
        roots = [files.written(root, around, exactly=True), home, files.written(root, around)]
        bases = list(filter(None, dict.fromkeys(roots)))
        parts, missing = {}, {}
        for key in (key for key in _PARTS if key in self.keys):
            given = self.keys[key] if isinstance(self.keys[key], list) else [self.keys[key]]
            if not all(isinstance(each, str) for each in given):
                raise self._fault(key, "a folder, a .txt list of pictures, or a list of those")
            places = [_place(each, bases, files) for each in given]
            if None in places:
                missing[key] = given[places.index(None)]
            elif given:
                listed = (_listed(place, bases, files) for place in places if place)
                parts[_PARTS[key]] = sorted({picture for each in listed for picture in each})
        for key, text in missing.items():
            if _PARTS[key] == "validation" or not parts:
                fetch = ", or fetch the data first, since edgepack runs no `download:`"
                raise EdgepackError(
                    f"{self.path} has `{key}: {text}`, which is not in {bases[0]}; correct that or `path:`"
                    + (fetch if "download" in self.keys else "")
                )
        for key, text in missing.items():
            note(f"{self.path} has `{key}: {text}`, which is not there, so that part is left out.")
        return parts


def is_class_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 6 and int(text) < _MOST_CLASSES


def _place(text: str, bases: list[Path], files: Files) -> Path | None:
    """Find a path that a data.yaml gives. Roboflow writes ../train/images for a folder beside the file."""
    steps = text.replace("\\", "/").split("/")
    inside = files.at(bases[0], filter(None, steps[1:])) if steps[0] == ".." else None
    return inside or files.written(text, bases)


def _listed(place: Path, bases: list[Path], files: Files) -> list[Path]:
    if os.path.isdir(place):
        return pictures_in(place)
    if place.name.lower().endswith(PICTURE_SUFFIXES):
        return [place]
    found, faults = [], []
    for number, line in enumerate(read_text(place, "a list of pictures", _MAX_LIST_BYTES).splitlines(), 1):
        if (text := line.strip().strip('"')) and not text.startswith("#"):
            picture = files.written(text, [place.parent, *bases])
            if picture and picture.name.lower().endswith(PICTURE_SUFFIXES):
                found.append(picture)
            else:
                faults.append(f"{place}, line {number}: there is no picture {text}")
    refuse_faults(faults, "listed picture(s)")
    return found
