"""Work out the parts, classes and labels of an image folder. No subfolder is passed over in silence."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from edgepack.data.folders import image_names, picture_folders
from edgepack.data.parts import assign_parts, caseless, part_named
from edgepack.models.hub import imagenet_classes
from edgepack.util.errors import EdgepackError
from edgepack.util.formatting import abridged
from edgepack.util.progress import note

_IMAGENET_CLASSES = 1000

Listing = dict[str, np.ndarray]
"""A listing maps each class to its pictures, and "" to those that have no class."""


def _unwrapped(folder: Path, classes: Collection[str]) -> Path:
    """Descend past folders that hold only one other folder, as unpacked archives do."""
    while len(inside := picture_folders(folder)) == 1 and not len(image_names(folder, folder, False)):
        if caseless(inside[0].name) in classes or part_named(inside[0].name) not in (
            None,
            part_named(folder.name),
        ):
            break
        folder = inside[0]
    return folder


def find_parts(root: Path, known: Sequence[str] | None) -> dict[str, Path]:
    """Return the folder of each part. Unsplit data is the part "whole"."""
    classes = set(map(caseless, known or ()))
    root = _unwrapped(root, classes)
    inside = picture_folders(root)
    if not inside and not len(image_names(root, root, False)):
        raise EdgepackError(f"{root} holds no pictures; give a folder of CLASS/*.jpg or *.png")
    if all(caseless(folder.name) in classes for folder in inside):
        return {"whole": root}
    named = {folder.name: part for folder in inside if (part := part_named(folder.name))}
    nested = any(len(picture_folders(_unwrapped(root / name, classes))) > 1 for name in named)
    plain = {part for name, part in named.items() if part_named(re.sub("[^a-z]", "", name.lower()))}
    # Among other folders, a `train` with no classes inside is a class: the kind that runs on rails.
    if len(named) < len(inside) and not nested and len(plain) < 2:
        return {"whole": root}
    if others := [folder.name for folder in inside if folder.name not in named]:
        raise EdgepackError(
            f"{root} has {others[0]}/ beside {next(iter(named))}/, and it is no training, validation or test "
            "part by its name; move it out, or give one part's folder as --data"
        )
    _refuse_loose(root, "part")
    return {part: root / name for part, name in assign_parts(root, named.items()).items()}


def _refuse_loose(folder: Path, kind: str) -> None:
    if len(loose := image_names(folder, folder, False)):
        raise EdgepackError(
            f"{folder} has {len(loose)} picture(s) outside its {kind} folders, such as "
            f"{loose[0].decode(errors='replace')}; move each into its {kind}'s folder, or out of the data"
        )


def list_classes(folder: Path, root: Path, known: Collection[str]) -> Listing:
    """List pictures by class. A lone subfolder must be `known`, as PyTorch users keep unlabelled data so."""
    classes = set(map(caseless, known))
    folder = _unwrapped(folder, classes)
    inside = picture_folders(folder)
    if not inside or (len(inside) == 1 and caseless(inside[0].name) not in classes):
        return {"": image_names(folder, root, True)}
    _refuse_loose(folder, "class")
    shared, *others = {tuple(sub.name for sub in picture_folders(each)) for each in inside}
    are_known = all(caseless(each.name) in classes for each in inside)
    if not others and len(shared) > 1 and (any(map(part_named, shared)) or not are_known):
        raise EdgepackError(
            f"every folder in {folder} holds {shared[0]}/ and {shared[1]}/, so its classes are unclear; "
            "arrange it as train/CLASS and test/CLASS, or name the classes with --classes"
        )
    return {each.name: image_names(each, root, True) for each in inside}


def labellings(
    root: Path, names: list[str], outputs: int, known: tuple[str, ...] | None, new_classes: bool
) -> list[tuple[dict[str, int], tuple[str, ...] | None]]:
    """Return each folder's output and the class names to store: in two ways, if numbers may sort either way.

    With `new_classes` the names may be more or fewer than the outputs. Without, data that has all of the
    model's classes may have others too, whose folders are given no output.
    """
    if known and len(known) != outputs:
        raise EdgepackError(
            f"{len(known)} classes are named, and the model has {outputs} outputs; mend --classes"
        )
    labels = _matched(names, known or ())
    if not (strangers := [name for name in names if name not in labels]):
        return [(labels, known)]
    numbers = all(map(str.isdecimal, names))
    if numbers and not new_classes and max(map(int, names)) < outputs and (known or len(names) < outputs):
        return [({name: int(name) for name in names}, known)]
    if known and len(names) == outputs and _are_wordnets(names):
        return [({name: number for number, name in enumerate(names)}, known)]
    if known and not new_classes:
        if kept := labels if len(set(labels.values())) == outputs else _among_imagenets(names, known):
            note(f"{root} has {len(names)} classes, of which only the model's {len(kept)} are used.")
            return [(kept, known)]
        raise EdgepackError(
            f"{root} has the class {strangers[0]!r}, which the model lacks (it has "
            f"{', '.join(abridged(known, 10))}); rename the folder, or name the model's outputs with "
            "--classes"
        )
    if len(names) != outputs and not new_classes:
        raise EdgepackError(
            f"{root} has {len(names)} classes and the model {outputs} outputs; give a folder for each "
            "output, or name the outputs with --classes"
        )
    orders = [sorted(names, key=int), names] if numbers and names != sorted(names, key=int) else [names]
    return [({name: number for number, name in enumerate(order)}, tuple(order)) for order in orders]


def _matched(names: Sequence[str], known: Sequence[str]) -> dict[str, int]:
    """Map each of the `names` that is in `known`, whatever its case, to its index there."""
    index = {caseless(name): number for number, name in enumerate(known)}
    index |= {name: number for number, name in enumerate(known)}  # `a` and `A` may be two classes.
    return {name: index.get(name, index[caseless(name)]) for name in names if caseless(name) in index}


def _are_wordnets(names: Sequence[str]) -> bool:
    """Return whether the names are WordNet ids, as ImageNet's folders are. Its classes are in their order."""
    return all(re.match(r"n\d{8}", name) for name in names)


def _among_imagenets(names: Sequence[str], known: Sequence[str]) -> dict[str, int]:
    """Map folders to labels, if they are ImageNet's numbers or WordNet ids and `known` names some."""
    if len(names) == _IMAGENET_CLASSES and _are_wordnets(names):
        folders = dict(enumerate(names))
    elif len(names) >= _IMAGENET_CLASSES // 10 and all(map(str.isdecimal, names)):
        folders = {int(name): name for name in names}
    else:
        return {}
    places = _matched(known, imagenet_classes() or ())
    if len(places) < len(known) or max(folders) >= _IMAGENET_CLASSES:
        return {}
    return {folders[places[name]]: label for label, name in enumerate(known) if places[name] in folders}
