"""Finding the files of a data set that may have been made on Windows, or on another machine."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from edgepack.training.folders import PICTURE_SUFFIXES, entries, image_names
from edgepack.training.parts import assign_parts, part_named

PICTURE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages", "img_dir")


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class Files:
    """Names are found whatever their case, as on Windows and macOS. Each folder is listed once."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, os.DirEntry[str]]] = {}

    def _listing(self, folder: Path) -> dict[str, os.DirEntry[str]]:
        if folder not in self._listings:
            found = sorted(entries(folder), key=lambda entry: entry.name) if os.path.isdir(folder) else []
            self._listings[folder] = {_key(e.name): e for e in found} | {f"/{e.name}": e for e in found}
        return self._listings[folder]

    def child(self, folder: Path, *names: str) -> Path | None:
        """The first of these names that the folder has."""
        listing = self._listing(folder)
        found = (listing.get(f"/{name}") or listing.get(_key(name)) for name in names)
        return next((folder / entry.name for entry in found if entry), None)

    def folders(self, folder: Path) -> list[Path]:
        return [folder / e.name for key, e in self._listing(folder).items() if key[0] == "/" and e.is_dir()]

    def ending(self, folder: Path, *suffixes: str) -> list[Path]:
        """The folder's own files whose names end so."""
        named = (entry for key, entry in self._listing(folder).items() if key[0] == "/")
        return [folder / e.name for e in named if e.name.lower().endswith(suffixes) and not e.is_dir()]

    def at(self, folder: Path, steps: Iterable[str]) -> Path | None:
        found: Path | None = folder
        for step in steps:
            found = found and (found.resolve().parent if step == ".." else self.child(found, step))
        return found

    def written(self, text: str, bases: Sequence[Path]) -> Path | None:
        """A path as a file gives it. If it leads nowhere, as another machine's does, its end may."""
        steps = [step for step in re.split(r"[/\\]", text.strip()) if step not in ("", ".")]
        # The longest end comes first, so that train/1.jpg is not taken for val/1.jpg.
        is_whole = text.startswith(("/", "~/"))
        for start in range(max(len(steps), 1)):
            for base in bases:
                if found := self.at(base, steps[start:]):
                    return found
            if is_whole and not start and os.path.exists(whole := os.path.expanduser(text.strip())):
                return Path(whole)
        return None

    def unwrapped(self, folder: Path) -> Path:
        """Past the folders that hold only another, as unpacked archives do."""
        for _ in range(3):
            inside = self.folders(folder)
            if len(inside) != 1 or self.ending(folder, ".yaml", ".yml", ".json", *PICTURE_SUFFIXES):
                break
            if part_named(inside[0].name):
                break
            folder = inside[0]
        return folder

    def parts(self, folder: Path) -> dict[str, Path]:
        """The folders in it that are parts by their names, or else itself under "whole"."""
        named = [(each.name, part) for each in self.folders(folder) if (part := part_named(each.name))]
        return {part: folder / name for part, name in assign_parts(folder, named).items()} or {
            "whole": folder
        }

    def pairs(self, root: Path, label_folders: Collection[str]) -> dict[str, tuple[Path, Path | None]]:
        """Each part's folders of pictures and of labels: images/PART, or PART/images. Empty if neither."""
        found: dict[str, tuple[Path, Path | None]] = {}
        if (images := self.child(root, *PICTURE_FOLDERS)) and (labels := self.child(root, *label_folders)):
            for part, folder in self.parts(images).items():
                found[part] = folder, labels if folder == images else self.child(labels, folder.name)
        elif any(self.child(each, *label_folders) for each in self.folders(root) if part_named(each.name)):
            for part, folder in self.parts(root).items():
                labels = self.child(folder, *label_folders)
                if (images := self.child(folder, *PICTURE_FOLDERS)) or not labels:
                    found[part] = images or folder, labels
        return found if any(labels and os.path.isdir(labels) for _, labels in found.values()) else {}


def pictures_in(folder: Path) -> list[Path]:
    return [folder / os.fsdecode(name) for name in image_names(folder, folder, True)]
