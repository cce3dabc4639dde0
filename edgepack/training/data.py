"""`--data`: from a folder, an .npz or a Dataset to training examples and held-out ones."""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgepack.errors import EdgepackError
from edgepack.models.graph import Shape
from edgepack.models.model import Model
from edgepack.models.preprocessing import Preprocessing, for_pixels
from edgepack.models.usercode import import_object, names_code, running
from edgepack.progress import note
from edgepack.training.arrays import ArrayReader, read_npz
from edgepack.training.datasets import dataset_samples, is_dataset
from edgepack.training.folders import FolderReader, image_names, subfolders
from edgepack.training.losses import tensors_of
from edgepack.training.samples import Samples
from edgepack.training.upscaling import TileReader, hold_out_pictures, scale_of

_PARTS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_MAX_HELD_OUT = 10_000


@dataclass(frozen=True)
class Data:
    train: Samples
    """For training, calibration and searches."""
    test: Samples | None
    """Labelled, and only ever used to report accuracy."""
    preprocessing: Preprocessing | None
    """To store with the model."""
    validation: Samples | None = None
    whole: Samples | None = None
    """All examples, where the source has no test part and so `test` was taken out of them."""

    def fingerprint(self) -> str:
        """Changes with any example, label or preprocessing step, and not with where the files lie."""
        parts = [part and part.fingerprint() for part in (self.train, self.validation, self.test)]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def validation_and_test(self) -> tuple[Samples, Samples]:
        """Unseen examples to steer by, and others to report on. Training examples would flatter the model."""
        assert self.test
        if self.validation:
            return self.validation, self.test
        if len(self.test) < 2:
            raise EdgepackError("too few examples are held out to both validate and test on; give more data")
        shuffled, half = self.test.shuffled(0), len(self.test) // 2
        return shuffled.first(half), shuffled.select(slice(half, None))


def open_data(
    source: Any, model: Model, *, new_classes: bool = False, trains: bool = False, trust: bool = False
) -> Data:
    """`source` is a path, `file.py:name`, a Dataset or DataLoader, or a (train, test) pair of those two.

    `model` is in eval mode on the CPU. `new_classes` lets a folder's class names replace the model's.
    """
    data = _open(source, model, new_classes)
    if data.preprocessing and not trains and not (model.preprocessing and model.preprocessing.normalises):
        # What was chosen for random weights is theirs only once they are trained with it.
        data = replace(data, preprocessing=data.preprocessing.model_copy(update={"mean": None, "std": None}))
    return data


def _open(source: Any, model: Model, new_classes: bool) -> Data:
    shape, output = _example_shapes(model)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if source != "" and os.path.isdir(path):
            return _from_folder(path.absolute(), shape, output, for_pixels(model), new_classes)
        if os.path.isfile(path) and path.suffix.lower() == ".npz":
            return _from_npz(path, shape, output, model)
        if not names_code(str(source)):
            raise EdgepackError(
                f"--data {source} {'is of no known kind' if os.path.exists(path) else 'does not exist'}; "
                "give an image folder (unpacked), an .npz with x and y, or file.py:name"
            )
        return _from_datasets(str(source), _imported(str(source)), shape, model.preprocessing)
    return _from_datasets("the data", source, shape, model.preprocessing)


@torch.no_grad()
def _example_shapes(model: Model) -> tuple[Shape, Shape]:
    """Of one example's input and first output, found by running a batch of another size than the model's."""
    if len(model.input_shapes) != 1:
        raise EdgepackError(
            f"{model.name} has {len(model.input_shapes)} inputs, and --data feeds one; omit it"
        )
    count, *shape = model.input_shapes[0]
    remedy = "let forward() take any batch size, or save the model as an .epk first, which does"
    try:
        output = tensors_of(model.module(torch.zeros(count + 1, *shape)))[0]
    except Exception as error:  # The user's own forward() runs here, and may raise anything.
        raise EdgepackError(
            f"{model.name} does not run on a batch of shape {(count + 1, *shape)}: {error}; "
            f"check --shape, {remedy}"
        ) from error
    if output.shape[:1] != (count + 1,):
        raise EdgepackError(f"{model.name} does not give one output for each example of a batch; {remedy}")
    return tuple(shape), tuple(output.shape[1:])


def _assemble(where: str, parts: dict[str, Samples], steps: Preprocessing | None) -> Data:
    for name, part in parts.items():
        if not len(part):
            raise EdgepackError(f"{where} has no {name} examples; give some")
    scored = [parts[name] for name in ("test", "validation") if name in parts and parts[name].labelled]
    if "train" in parts and scored:
        return Data(parts["train"], scored[0], steps, scored[1] if len(scored) > 1 else None)
    whole = parts.get("train") or (scored or list(parts.values()))[0]
    # A fixed tenth, whatever the seed, so that every command holds out the same examples.
    count = min(len(whole) // 10, _MAX_HELD_OUT) if whole.labelled else 0
    shuffled = whole.shuffled(0)
    return Data(shuffled.select(slice(count, None)), shuffled.first(count) or None, steps, whole=whole)


def _from_npz(path: Path, shape: Shape, output: Shape, model: Model) -> Data:
    arrays, parts, steps = read_npz(path), {}, model.preprocessing
    for suffix, name in (("_train", "train"), ("", "train"), ("_test", "test")):
        if (x := arrays.get(f"x{suffix}")) is not None:
            steps = for_pixels(model) if x.dtype == np.uint8 else steps
            reader = ArrayReader(
                str(path), x, arrays.get(f"y{suffix}"), shape, output, steps or Preprocessing()
            )
            parts[name] = Samples(reader, np.arange(len(x)))
    return _assemble(str(path), parts, steps)


def _imported(spec: str) -> Any:
    found = import_object(spec)
    with running(spec):
        return found() if callable(found) and not is_dataset(found) else found


def _from_datasets(where: str, source: Any, shape: Shape, steps: Preprocessing | None) -> Data:
    given = list(source) if isinstance(source, tuple | list) and len(source) == 2 else [source]
    if not all(map(is_dataset, given)):
        raise EdgepackError(
            f"{where} is a {type(source).__name__}; give a Dataset or DataLoader, or a (train, test) pair"
        )
    parts = [dataset_samples(where, part, shape) for part in given]
    return _assemble(where, dict(zip(("train", "test"), parts, strict=False)), steps)


def _from_folder(root: Path, shape: Shape, output: Shape, steps: Preprocessing, new_classes: bool) -> Data:
    if len(shape) != 3:
        raise EdgepackError(f"the model's input of shape {shape} is not a picture; give an .npz or a Dataset")
    inside = subfolders(root)
    folders = {part: f for part, names in _PARTS.items() for f in inside if f.name.lower() in names}
    # A lone `train` among other folders is a class: the kind that runs on rails.
    if not folders or (len(folders) == 1 and len(inside) > 1 and not subfolders(*folders.values())):
        folders = {"train": root}
    if scale := scale_of(shape, output):
        return _for_upscaling(root, folders, shape, scale, steps)

    listings = {part: _list_classes(folder, root) for part, folder in folders.items()}
    names = sorted({name for listing in listings.values() for name in listing if name})
    # Pictures for a model that is no classifier are unlabelled, however they are filed.
    outputs = output[0] if output and np.prod(output) == output[0] > 1 else 0
    labels: dict[str, int] = {}
    if outputs and names:
        labels, classes = _label(root, names, outputs, steps.classes, new_classes)
        steps = steps.model_copy(update={"classes": classes})

    parts = {}
    for part, listing in listings.items():
        targets = None
        if labels and "" not in listing:
            targets = np.repeat(
                np.array([labels[n] for n in listing], np.int32), list(map(len, listing.values()))
            )
        files = np.concatenate(list(listing.values()))
        parts[part] = Samples(FolderReader(root, files, targets, shape, steps), np.arange(len(files)))
    return _assemble(str(root), parts, steps)


def _for_upscaling(
    root: Path, folders: dict[str, Path], shape: Shape, scale: int, steps: Preprocessing
) -> Data:
    parts = {}
    for part, folder in folders.items():
        if not len(names := image_names(folder, root, True)):
            raise EdgepackError(f"{folder} holds no pictures; give a folder of *.png or *.jpg")
        parts[part] = TileReader(root, names, shape, scale, steps).samples()
    data = _assemble(str(root), parts, steps)
    return Data(*hold_out_pictures(data.whole), steps, whole=data.whole) if data.whole else data


def _list_classes(folder: Path, root: Path) -> dict[str, np.ndarray]:
    """The pictures of each class, or under the name "" those of a folder with no classes."""
    listing = {sub.name: files for sub in subfolders(folder) if len(files := image_names(sub, root, True))}
    loose = image_names(folder, root, False)
    if not listing and not len(loose):
        raise EdgepackError(f"{folder} holds no pictures; give a folder of CLASS/*.jpg or *.png")
    if listing and len(loose):
        note(f"Skipping {len(loose)} picture(s) that lie in {folder} outside any class folder.")
    return listing or {"": loose}


def _label(
    root: Path, names: list[str], outputs: int, known: tuple[str, ...] | None, new_classes: bool
) -> tuple[dict[str, int], tuple[str, ...] | None]:
    """Each folder's output, and the class names to store. Where names disagree, it does not guess."""
    if known and len(known) != outputs:
        raise EdgepackError(
            f"{len(known)} classes are named, and the model has {outputs} outputs; mend --classes"
        )
    index = {name.casefold(): number for number, name in enumerate(known or ())}
    strangers = [name for name in names if name.casefold() not in index]
    if not strangers:
        return {name: index[name.casefold()] for name in names}, known
    if len(names) == 1:
        note(f"Taking the pictures in {root} as unlabelled, since {names[0]!r} is their only folder.")
        return {}, known
    if not new_classes and {str(number) for number in range(outputs)}.issuperset(names) and known:
        return {name: int(name) for name in names}, known
    if known and not new_classes:
        raise EdgepackError(
            f"{root} has the class {strangers[0]!r}, which the model lacks (it has {', '.join(known[:10])}"
            f"{', ...' * (len(known) > 10)}); rename the folder, or name the model's outputs with --classes"
        )
    if len(names) > outputs or (len(names) < outputs and not new_classes):
        raise EdgepackError(
            f"{root} has {len(names)} classes and the model {outputs} outputs; give a folder for each "
            "output, or name the outputs with --classes"
        )
    if not new_classes and all(map(str.isdecimal, names)) and names != sorted(names, key=int):
        note("Class folders are in alphabetical order, as in PyTorch: 10 before 2. --classes gives another.")
    unused = [f"(unused {number})" for number in range(len(names), outputs)]
    return {name: number for number, name in enumerate(names)}, (*names, *unused)
