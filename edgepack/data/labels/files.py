"""Find the files of a data set that may have been made on Windows, or on another machine."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from edgepack.data.folders import PICTURE_SUFFIXES, entries, image_names
from edgepack.data.parts import assign_parts, caseless, part_named

PICTURE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages", "img_dir")


class _Listing:
    def __init__(self, folder: Path) -> None:
        found = entries(folder) if os.path.isdir(folder) else ()
        self.is_folder = dict(sorted((entry.name, entry.is_dir()) for entry in found))
        self.by_key = {caseless(name): name for name in self.is_folder}
        # Of two pictures with one stem, the PNG is the exact one.
        pictures = sorted(self.ending(PICTURE_SUFFIXES), key=lambda name: name.lower().endswith(".png"))
        self.by_stem = {key(name.rpartition(".")[0]): name for key in (caseless, str) for name in pictures}

    def ending(self, suffixes: tuple[str, ...]) -> list[str]:
        return [
            name for name, folder in self.is_folder.items() if not folder and name.lower().endswith(suffixes)
        ]


class Files:
    """This finds names whatever their case, as Windows and macOS do, and lists each folder only once."""

    def __init__(self) -> None:
        self._listings: dict[Path, _Listing] = {}

    def _listing(self, folder: Path) -> _Listing:
        if folder not in self._listings:
            self._listings[folder] = _Listing(folder)
        return self._listings[folder]

    def child(self, folder: Path, *names: str) -> Path | None:
        """Return the path of the first of these names that the folder has."""
        listing = self._listing(folder)
        found = (name if name in listing.is_folder else listing.by_key.get(caseless(name)) for name in names)
        return next((folder / name for name in found if name), None)

    def picture(self, folder: Path, *stems: str) -> Path | None:
        """Return the first picture, of any suffix, that has one of these stems."""
        known = self._listing(folder).by_stem
        found = (known.get(stem) or known.get(caseless(stem)) for stem in stems)
        return next((folder / name for name in found if name), None)

    def folders(self, folder: Path) -> list[Path]:
        return [folder / name for name, is_folder in self._listing(folder).is_folder.items() if is_folder]

    def ending(self, folder: Path, *suffixes: str) -> list[Path]:
        return [folder / name for name in self._listing(folder).ending(suffixes)]

    def at(self, folder: Path, steps: Iterable[str]) -> Path | None:
        for step in steps:
            if step == "..":
                folder = folder.resolve().parent
            elif found := (folder / step if os.path.lexists(folder / step) else self.child(folder, step)):
                folder = found
            else:
                return None
        return folder

    def written(self, text: str, bases: Sequence[Path], exactly: bool = False) -> Path | None:
        """Find a path that a file gives. If it leads nowhere, as another machine's does, try its end."""
        if os.path.isabs(whole := os.path.expanduser(text.strip())) and os.path.exists(whole):
            return Path(whole)
        steps = [step for step in re.split(r"[/\\]", text.strip()) if step not in ("", ".")]
        if exactly and os.path.isabs(whole):
            return None
        for start in range(1 if exactly else max(len(steps), 1)):
            if found := next(filter(None, (self.at(base, steps[start:]) for base in bases)), None):
                return found
            # val/1.jpg must not be cut down to 1.jpg, which may be the training part's.
            if 0 < len(steps) - start <= 3 and part_named(steps[start]):
                own = (base for base in bases if base.name.lower() == steps[start].lower())
                return next(filter(None, (self.at(base, steps[start + 1 :]) for base in own)), None)
        return None

    def mirrored(self, folder: Path, names: Sequence[str]) -> Path | None:
        """Return the folder whose path has one of these names in place of the last `images`."""
        for path in (folder, folder.resolve()):
            for above in (each for each in (path, *path.parents) if each.name.lower() in PICTURE_FOLDERS):
                beside = self.child(above.parent, *names)
                if found := beside and self.at(beside, path.relative_to(above).parts):
                    return found
        return None

    def unwrapped(self, folder: Path) -> Path:
        """Descend past folders that hold only one other folder, as unpacked archives do."""
        for _ in range(3):
            inside = self.folders(folder)
            if len(inside) != 1 or part_named(inside[0].name):
                break
            if self.ending(folder, ".yaml", ".yml", ".json", ".names", "classes.txt", *PICTURE_SUFFIXES):
                break
            folder = inside[0]
        return folder

    def parts(self, folder: Path) -> dict[str, Path]:
        """Return the subfolder of each part, going by their names, or else the folder as the part "whole"."""
        named = [(each.name, part) for each in self.folders(folder) if (part := part_named(each.name))]
        return {part: folder / name for part, name in assign_parts(folder, named).items()} or {
            "whole": folder
        }


def pictures_in(folder: Path) -> list[Path]:
    return [folder / os.fsdecode(name) for name in image_names(folder, folder, True)]
