"""Find the labelled pictures that a path holds. Labels are sought only inside a folder, never around it."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from edgepack.data.folders import PICTURE_SUFFIXES, has_pictures, refuse_faults
from edgepack.data.labels import descriptor
from edgepack.data.labels.coco import CocoLabels, find_coco
from edgepack.data.labels.descriptor import Descriptor
from edgepack.data.labels.files import PICTURE_FOLDERS, Files, pictures_in
from edgepack.data.labels.legend import Legend, find_legend
from edgepack.data.labels.masks import MaskFiles
from edgepack.data.labels.source import Source
from edgepack.data.labels.yolo import YoloLabels, has_rows
from edgepack.data.layout import find_parts
from edgepack.data.parts import assign_parts, part_named
from edgepack.util.progress import note
from edgepack.util.validation import read_text

_MASK_FOLDERS = (
    *("masks", "mask", "segmentationclass", "annotations", "ann_dir", "labels", "label"),
    *("segmentations", "segmentation", "gt", "ground_truth", "groundtruth"),
)
_MASKS_OF_PART = re.compile(r".+?[-_ ]?(masks?|labels?|annot|annotations?|gt)", re.IGNORECASE)
_PLAIN_ENDS = ("_mask", "-mask", ".mask")
_ENDS = ("", *_PLAIN_ENDS, "_seg", "_segmentation", "_label", "_gt", "_L")
_IN_MASK_FOLDER = re.compile(rb"(^|/)(masks?|segmentation(class|object)\w*|gtfine|trimaps)/", re.IGNORECASE)
_MAX_LIST_BYTES = 64 << 20

Parts = dict[str, list[Path]]


def is_label_file(path: Path) -> bool:
    return os.path.isfile(path) and path.suffix.lower() in (*descriptor.SUFFIXES, ".json")


def find_sources(path: Path, only_masks: bool = False) -> list[Source]:
    """Return the label sources at a path, if any. `only_masks` is for what may be a classifier's folders."""
    files = Files()
    if is_label_file(path):
        if path.suffix.lower() == ".json":
            return [CocoLabels({"whole": path}, files, is_found=False)]
        return _Search(path.parent, files, Descriptor.read(path)).described()
    root = files.unwrapped(path)
    if only_masks:
        return list(filter(None, [_Search(root, files, None).masks()]))
    if (data_yaml := Descriptor.find(root, files)) and data_yaml.has_parts:
        return _Search(root, files, data_yaml).described()
    if not data_yaml and part_named(root.name):  # One part of a data set still has the names of the whole.
        data_yaml = Descriptor.find(root.parent, files)
    search = _Search(root, files, data_yaml)
    found = list(filter(None, [search.masks(), find_coco(root, files), search.yolo()]))
    return found or list(filter(None, [search.darknet()]))


def without_masks(root: Path, names: np.ndarray) -> np.ndarray:
    """Return the names that do not lie in a folder of masks, for a folder of no known layout."""
    kept = np.array([not _IN_MASK_FOLDER.search(name) for name in names], bool)
    if kept.all() or not kept.any():
        return names
    note(
        f"{root} has masks such as {os.fsdecode(names[~kept][0])} in no known layout, so they are left out; "
        "arrange it as images/ and masks/ to score on them."
    )
    return names[kept]


class _Search:
    def __init__(self, root: Path, files: Files, data_yaml: Descriptor | None) -> None:
        self.root, self.files, self.data_yaml = root, files, data_yaml

    def described(self) -> list[Source]:
        assert self.data_yaml
        parts, names = self.data_yaml.pictures(self.files), [self.data_yaml.text("masks_dir") or "masks"]
        masks = self._masks(parts, cache(lambda folder: self.files.mirrored(folder, names)), _ENDS)
        return [masks, self._yolo(parts)] if any(masks.masks.values()) else [self._yolo(parts)]

    def yolo(self) -> Source | None:
        pairs = self._pairs(["labels"], os.path.isdir)
        found = self._yolo({part: pictures_in(images) for part, (images, _) in pairs.items()})
        return found if any(found.label_files.values()) else None

    def darknet(self) -> Source | None:
        """Find label files that lie beside their pictures, as from labelImg and CVAT, and are no captions."""
        folders = [self.root, *self.files.folders(self.root)]
        folders += [inner for folder in folders[1:] for inner in self.files.folders(folder)]
        for folder in folders:
            pictures = self.files.ending(folder, *PICTURE_SUFFIXES)
            if has_rows(filter(None, (self.files.child(folder, f"{each.stem}.txt") for each in pictures))):
                return self._yolo(
                    {part: pictures_in(each) for part, each in find_parts(self.root, None).items()}
                )
        return None

    def masks(self) -> Source | None:
        pairs = self._pairs(_MASK_FOLDERS, has_pictures) or self._named_pairs()
        if pairs:
            homes = dict(pairs.values())
            parts = {part: pictures_in(images) for part, (images, _) in pairs.items()}

            @cache
            def folder_of(folder: Path) -> Path | None:
                images = next(above for above in (folder, *folder.parents) if above in homes)
                return (masks := homes[images]) and self.files.at(masks, folder.relative_to(images).parts)

            found = self._masks(parts, folder_of, _ENDS)
            return self._voc_parts(found) if self.files.child(self.root, "SegmentationClass") else found
        if (masks := self.files.child(self.root, "masks", "mask")) and has_pictures(masks):
            loose = self.files.ending(self.root, *PICTURE_SUFFIXES)
            return self._masks({"whole": loose}, lambda _: masks, _ENDS) if loose else None
        return self._masks_beside()

    def _masks_beside(self) -> Source | None:
        """Find NAME_mask.png beside NAME.jpg, as Roboflow saves them."""
        folders = [each for each in self.files.folders(self.root) if part_named(each.name)]
        loose = [
            path for each in folders or [self.root] for path in self.files.ending(each, *PICTURE_SUFFIXES)
        ]
        masks = {path for path in loose if path.stem.lower().endswith(_PLAIN_ENDS)}
        if 3 * len(masks) < len(loose) or len(masks) == len(loose):
            return None
        homes = self.files.parts(self.root)
        parts = {
            part: [p for p in loose if p.parent == home and p not in masks] for part, home in homes.items()
        }
        found = self._masks(parts, lambda folder: folder, _PLAIN_ENDS)
        return found if any(found.masks.values()) else None

    def _pairs(
        self, names: Sequence[str], fits: Callable[[Path], bool]
    ) -> dict[str, tuple[Path, Path | None]]:
        """Return each part's folders of pictures and of labels, laid out as images/PART or as PART/images."""

        def pair(home: Path) -> tuple[Path | None, Path | None]:
            labels = (
                each for name in names if (each := self.files.child(home, name)) and os.path.isdir(each)
            )
            images = self.files.child(home, *PICTURE_FOLDERS)
            return (
                (images, next(filter(fits, labels), None))
                if images and os.path.isdir(images)
                else (None, None)
            )

        images, labels = pair(self.root)
        if images and labels:
            folders = find_parts(images, None).items()
            return {part: (each, self._same_part(labels, each.relative_to(images))) for part, each in folders}
        if not any(pair(each)[1] for each in self.files.folders(self.root) if part_named(each.name)):
            return {}
        return {
            part: (pair(home)[0] or home, pair(home)[1]) for part, home in self.files.parts(self.root).items()
        }

    def _same_part(self, labels: Path, inside: Path) -> Path | None:
        """Return the folder of one part's labels. Oxford's pets have their masks in annotations/trimaps."""
        return self.files.child(labels, "trimaps") or self.files.at(labels, inside.parts) or labels

    def _named_pairs(self) -> dict[str, tuple[Path, Path | None]]:
        """Return each part's folders, where they are named as train/ or train_images/ beside train_masks/."""
        named = [
            (each.name, part_named(each.name.removesuffix("annot"))) for each in self.files.folders(self.root)
        ]
        masks = {part: self.root / name for name, part in named if part and _MASKS_OF_PART.fullmatch(name)}
        others = [(name, part) for name, part in named if part and not _MASKS_OF_PART.fullmatch(name)]
        if not any(part in masks and has_pictures(masks[part]) for _, part in others):
            return {}
        parts = assign_parts(self.root, others).items()
        return {part: (self.root / name, masks.get(dict(others)[name])) for part, name in parts}

    def _voc_parts(self, found: MaskFiles) -> MaskFiles:
        """Keep the pictures that Pascal VOC lists for segmentation, by part. Most others have only boxes."""
        pictures = {picture.stem: picture for each in found.parts.values() for picture in each}
        folder = self.files.at(self.root, ["ImageSets", "Segmentation"])
        lists = {path.stem.lower(): path for path in self.files.ending(folder, ".txt")} if folder else {}
        named = [
            (name, part) for name in lists if (part := part_named(name)) and name in ("train", "val", "test")
        ]
        if not named:
            found.parts = {
                part: [p for p in each if found.masks[p]] or each for part, each in found.parts.items()
            }
            return found
        found.parts, faults = {}, list[str]()
        for name, part in named:
            stems = [line.strip() for line in read_text(lists[name], "a list", _MAX_LIST_BYTES).splitlines()]
            faults += [f"{lists[name]}: there is no picture {s}" for s in stems if s and s not in pictures]
            found.parts[part] = sorted({pictures[stem] for stem in stems if stem in pictures})
        refuse_faults(faults, "listed picture(s)")
        return found

    def _places(self, labels: dict[Path, Path | None]) -> list[Path]:
        """Return the folders in which a file of class names may lie."""
        folders = dict.fromkeys(path.parent for path in labels.values() if path)
        above = [each.parent for each in folders if each.parent.is_relative_to(self.root)]
        return list(dict.fromkeys([self.root, *above, *folders]))

    def _yolo(self, parts: Parts) -> YoloLabels:
        folder_of = cache(lambda folder: self.files.mirrored(folder, ["labels"]) or folder)
        labels = {
            p: self.files.child(folder_of(p.parent), f"{p.stem}.txt") for ps in parts.values() for p in ps
        }
        return YoloLabels(parts, labels, self._legend(labels, masks=False), self.data_yaml)

    def _masks(
        self, parts: Parts, folder_of: Callable[[Path], Path | None], ends: Sequence[str]
    ) -> MaskFiles:
        def mask_of(picture: Path) -> Path | None:
            stems = [picture.stem + end for end in ends] + ([picture.name] if "" in ends else [])
            return (folder := folder_of(picture.parent)) and self.files.picture(folder, *stems)

        masks = {picture: mask_of(picture) for each in parts.values() for picture in each}
        renumbered = self.data_yaml.label_mapping() if self.data_yaml else {}
        return MaskFiles(parts, masks, self._legend(masks, masks=True), renumbered)

    def _legend(self, labels: dict[Path, Path | None], masks: bool) -> Callable[[], Legend]:
        """Return a function that reads the legend, so a faulty one stops no work that needs only pictures."""
        return partial(find_legend, self.data_yaml, self._places(labels), self.files, masks)
