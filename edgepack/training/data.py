"""Open `--data`, and split it into training examples and held-out ones."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgepack.data.arrays import ArrayReader, read_npz
from edgepack.data.datasets import dataset_samples, is_dataset
from edgepack.data.folders import FolderReader, image_names, refuse_faults
from edgepack.data.joined import ChannelsLast, SeveralInputs, example_shapes_of, inputs_of, joined
from edgepack.data.labels.discovery import find_sources, is_label_file, without_masks
from edgepack.data.labels.opening import LabelUse, is_vector, open_sources, pictures_of
from edgepack.data.labels.source import Source
from edgepack.data.layout import Listing, find_parts, labellings, list_classes
from edgepack.data.samples import OwnTargets, Reader, Samples, class_count
from edgepack.data.upscaling import hold_out_pictures, scale_of, tile_readers
from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import Shape, channels_first
from edgepack.models.model import Model
from edgepack.models.preprocessing import for_pixels, is_untrained
from edgepack.models.usercode import import_object, names_code, running
from edgepack.tasks.finding import has_boxes
from edgepack.tasks.task import IGNORED, tensors_of
from edgepack.training.data_checks import check_recognised, count_correct
from edgepack.util.digests import digest
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

_MAX_HELD_OUT = 10_000


@dataclass(frozen=True)
class Data:
    train: Samples
    """These examples serve training, calibration and searches."""
    test: Samples | None
    """These examples are labelled, and are only ever used to report accuracy."""
    preprocessing: Preprocessing | None
    validation: Samples | None = None
    whole: Samples | None = None
    """If the source has no test part, this holds all its examples, and `test` was taken out of them."""
    only_training: bool = False
    """It is true if the name of `whole` says that it is a training part."""

    def fingerprint(self) -> str:
        """Return a digest of the examples, labels and preprocessing, wherever the files lie."""
        return digest([part and part.fingerprint() for part in (self.train, self.validation, self.test)])

    def validation_and_test(self) -> tuple[Samples, Samples]:
        """Return unseen examples to steer by and others to report on. Training ones would flatter."""
        assert self.test
        if self.validation:
            return self.validation, self.test
        if len(self.test) < 2:
            raise EdgepackError("too few examples are held out to both validate and test on; give more data")
        shuffled, half = self.test.shuffled(0), len(self.test) // 2
        return shuffled.first(half), shuffled.select(slice(half, None))


def open_data(
    source: Any,
    model: Model,
    *,
    new_classes: bool = False,
    trains: bool = False,
    trust: bool = False,
    own_task: bool = False,
) -> Data:
    """Read and check the data before long work: all of it if the caller `trains`, else what is held out.

    Data that a trained model does not recognise is refused, unless the user vouches for it with `trust`.
    With `own_task` (a loss or metric of the user's), the labels may mean anything.
    """
    data = read_data(source, model, new_classes, own_task, compares=True)
    try:
        verify(data.validation, data.test, data.train if trains else None, datasets=trains)
    except EdgepackError:
        if not trains:  # The next attempt would stumble over the training part's faults.
            verify(data.validation, data.test, data.train)
        raise
    if not trust:
        reading, split = replace(model, preprocessing=data.preprocessing), data.test and not data.whole
        for part in [data.test, data.train] if split else [data.whole or data.train]:
            assert part
            # A training part may be saved in another way than the test part. Its labels may be noisy.
            labels = not (new_classes or own_task or (split and part is data.train))
            check_recognised(reading, part, labels=labels, adapts=new_classes)
    steps = data.preprocessing
    if trains and data.whole and data.test:
        steps = steps or Preprocessing()
        steps = steps.model_copy(update={"trained_on": (*steps.trained_on, data.whole.content())})
    elif steps and not trains and not (model.preprocessing and model.preprocessing.normalises):
        steps = steps.unnormalised()  # What was chosen for random weights is theirs only once they learn it.
    return replace(data, preprocessing=steps)


def verify(*parts: Samples | None, datasets: bool = False) -> None:
    """Raise an error that names every unreadable picture. With `datasets`, also read a user's Dataset."""
    wanted = [part for part in parts if part and (datasets or part.reader.from_pixels)]
    refuse_faults([fault for part in wanted for fault in part.reader.verify(part.indices)])


def read_data(
    source: Any, model: Model, new_classes: bool = False, own_task: bool = False, compares: bool = False
) -> Data:
    """Open a path, `file.py:name`, a Dataset or DataLoader, or a (train, test) pair of those two.

    `model` is in eval mode on the CPU. `new_classes` lets a folder's class names replace the model's. If the
    caller `compares` models, labels that cover only a part of the answers are left out.
    """
    shape, output = example_shapes(model)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if source != "" and (os.path.isdir(path) or is_label_file(path)):
            if len(model.input_shapes) > 1:
                raise EdgepackError(
                    f"{model.name} has {len(model.input_shapes)} inputs, and a folder of pictures feeds one; "
                    "give an .npz with x0, x1 and so on, or a Dataset"
                )
            if len(shape) != 3:
                raise EdgepackError(
                    f"the model's input of shape {shape} is not a picture; give an .npz or a Dataset"
                )
            if sources := find_sources(path.absolute(), only_masks=is_vector(output)):
                use = LabelUse(model, _planar(shape), output, own_task, new_classes, compares)
                return _from_labels(path.absolute(), sources, shape, use)
            return _from_folder(path.absolute(), shape, output, model, new_classes)
        if os.path.isfile(path) and path.suffix.lower() == ".npz":
            return _from_npz(path, output, model)
        if not names_code(str(source)):
            raise EdgepackError(
                f"--data {source} {'is of no known kind' if os.path.exists(path) else 'does not exist'}; "
                "give an image folder (unpacked), a data.yaml, COCO's .json, an .npz with x and y, "
                "or file.py:name"
            )
        return _from_datasets(str(source), _imported(str(source)), model, own_task)
    return _from_datasets("the data", source, model, own_task)


@torch.no_grad()
def example_shapes(model: Model) -> tuple[Shape, Shape]:
    """Return the shapes of one example's first input and output. Raise if the batch size is fixed."""
    count, *shape = model.input_shapes[0] or (1,)
    zeros = [torch.zeros(count + 1, *each) for each in example_shapes_of(model.input_shapes)]
    remedy = "let forward() take any batch size, or save the model as an .epk first, which does"
    try:
        output = tensors_of(model.module(*inputs_of(joined(zeros, model.input_shapes))))[0]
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
            raise EdgepackError(f"{where} has no {name} examples; give some".replace("whole ", ""))
    scored = [name for name in ("test", "validation") if name in parts and parts[name].labelled]
    order = [name for name in ("whole", "train", "validation", "test") if name in parts]
    fitted = next((name for name in order if name not in scored[:1]), order[0])
    for name in set(parts) - {fitted, *scored}:
        note(f"The {name} part of {where} has no labels, so nothing is scored on it.")
    if scored and fitted != scored[0]:
        steering = parts[scored[1]] if scored[1:] not in ([], [fitted]) else None
        return Data(parts[fitted], parts[scored[0]], steps, steering)
    whole = parts[fitted]
    # A fixed tenth, whatever the seed, so that every command holds out the same examples.
    count = min(len(whole) // 10, _MAX_HELD_OUT) if whole.labelled else 0
    shuffled = whole.shuffled(0)
    train, test = shuffled.select(slice(count, None)), shuffled.first(count) or None
    return Data(train, test, steps, whole=whole, only_training=fitted == "train")


def _from_npz(path: Path, output: Shape, model: Model) -> Data:
    shapes, steps = example_shapes_of(model.input_shapes), model.preprocessing
    arrays = [read_npz(path, number if shapes[1:] else None) for number in range(len(shapes))]
    sizes = [{name: x.shape[:1] for name, (x, _) in each.items()} for each in arrays]
    if any(each != sizes[0] for each in sizes):
        raise EdgepackError(f"{path} has more examples of one input than of another; give as many of each")
    parts = {}
    for name, (first, y) in arrays[0].items():
        readers: list[Reader] = []
        for shape, (x, _) in zip(shapes, (each[name] for each in arrays), strict=True):
            steps = for_pixels(model) if x.dtype == np.uint8 else steps
            planar = _planar(shape)
            if planar != shape and x.dtype != np.uint8 and x.shape[1:] == shape:
                x = x.transpose(0, 3, 1, 2)
            elif x.dtype != np.uint8:
                planar = shape
            reader = ArrayReader(str(path), x, y, planar, output, steps or Preprocessing())
            readers.append(reader if planar == shape else ChannelsLast(reader))
        whole = SeveralInputs(readers, model.input_shapes) if readers[1:] else readers[0]
        parts[name] = Samples(whole, np.arange(len(first)))
    return _assemble(str(path), parts, steps)


def _planar(shape: Shape) -> Shape:
    return channels_first((1, *shape))[1:]


def _imported(spec: str) -> Any:
    found = import_object(spec)
    with running(spec):
        return found() if callable(found) and not is_dataset(found) else found


def _from_datasets(where: str, source: Any, model: Model, own_task: bool) -> Data:
    given = list(source) if isinstance(source, tuple | list) and len(source) == 2 else [source]
    if not all(map(is_dataset, given)):
        raise EdgepackError(
            f"{where} is a {type(source).__name__}; give a Dataset or DataLoader, or a (train, test) pair"
        )
    shapes, steps = model.input_shapes, model.preprocessing
    parts = [dataset_samples(where, part, shapes[0][1:], shapes) for part in given]
    targets = [part.example()[1] for part in parts if part]
    if not own_task and any(isinstance(each, OwnTargets) and not has_boxes(each) for each in targets):
        raise EdgepackError(
            f"{where} gives targets that are neither numbers nor tensors of one shape, which only your "
            "own code can read; pass a metric or a loss, or give the inputs alone"
        )
    if not own_task and any(map(has_boxes, targets)) and not (steps and steps.task):
        steps = (steps or Preprocessing()).model_copy(update={"task": "detect"})
    return _assemble(
        where, dict(zip(("train", "test") if len(parts) > 1 else ("whole",), parts, strict=True)), steps
    )


def _only(root: Path, data: Data, wanted: dict[Reader, np.ndarray]) -> Data:
    """Return the data with only the examples that `wanted` keeps. It has a boolean mask for each reader."""

    def cut(part: Samples | None) -> Samples | None:
        return (part and part.select(wanted[part.reader][part.indices])) or None

    if not (train := cut(data.train)):
        raise EdgepackError(f"{root} has no training examples of the model's classes; give some")
    return replace(
        data, train=train, test=cut(data.test), validation=cut(data.validation), whole=cut(data.whole)
    )


def _from_labels(where: Path, sources: list[Source], shape: Shape, use: LabelUse) -> Data:
    steps = for_pixels(use.model)
    if scale := scale_of(shape, use.output):
        return _from_tiles(where, pictures_of(where, sources), shape, scale, steps)
    readers, steps = open_sources(where, sources, use, steps)
    return _assemble(str(where), {part: _pictures(each, shape) for part, each in readers.items()}, steps)


def _from_tiles(
    root: Path, names: dict[str, np.ndarray], shape: Shape, scale: int, steps: Preprocessing
) -> Data:
    readers = tile_readers(root, names, shape, scale, steps)
    data = _assemble(str(root), {name: reader.samples() for name, reader in readers.items()}, steps)
    if not data.whole:
        return data
    train, test = hold_out_pictures(data.whole)
    return replace(data, train=train, test=test)


def _pictures(reader: FolderReader, shape: Shape) -> Samples:
    return Samples(reader if _planar(shape) == shape else ChannelsLast(reader), np.arange(len(reader.names)))


def _from_folder(root: Path, shape: Shape, output: Shape, model: Model, new_classes: bool) -> Data:
    steps = for_pixels(model)
    folders = find_parts(root, steps.classes)

    def unlabelled(folder: Path) -> np.ndarray:
        found = image_names(folder, root, True)
        return found if is_vector(output) else without_masks(root, found)

    if scale := scale_of(shape, output):
        return _from_tiles(
            root, {part: unlabelled(each) for part, each in folders.items()}, shape, scale, steps
        )

    # Pictures for a model that is no classifier are unlabelled, however they are filed.
    outputs = class_count(output)
    if steps.task in ("regress", "embed", "image"):
        outputs = 0
    elif np.prod(output) == 1 and (steps.task == "classify" or len(steps.classes or ()) == 2):
        outputs = 2  # One logit tells the second class from the first.
    listings: dict[str, Listing] = {}
    for part in sorted(folders, key=lambda part: part != "train"):
        known = [*(steps.classes or ()), *listings.get("train", ())]
        listings[part] = (
            list_classes(folders[part], root, known) if outputs else {"": unlabelled(folders[part])}
        )
    names = sorted({name for listing in listings.values() for name in listing if name})
    taught = set(listings.get("train", names))
    if new_classes and "" not in taught and (untaught := set(names) - taught - set(steps.classes or ())):
        raise EdgepackError(
            f"{root} has the class {min(untaught)!r}, but not in its training part; name its folders alike"
        )

    def labelled(labels: dict[str, int], classes: tuple[str, ...] | None) -> Data:
        parts, wanted = {}, {}
        for part, listing in listings.items():
            counts, files = list(map(len, listing.values())), np.concatenate(list(listing.values()))
            y = np.repeat(np.array([labels.get(name, IGNORED) for name in listing], np.int32), counts)
            parts[part] = _pictures(
                FolderReader(root, files, None if "" in listing else y, _planar(shape), steps), shape
            )
            wanted[parts[part].reader] = (y != IGNORED) | ("" in listing)
        data = _assemble(str(root), parts, steps.model_copy(update={"classes": classes}))
        if len(labels) == len(names):
            return data
        # What is held out stays the same, and a model that was trained on all classes has seen the rest.
        data = _only(root, data, wanted)
        if data.whole and data.preprocessing and steps.trained_on:
            wholes = (labelled(*way).whole for way in labellings(root, names, len(names), None, False))
            if any(whole and whole.content() in steps.trained_on for whole in wholes):
                seen = {"trained_on": (*steps.trained_on, data.whole.content())}
                data = replace(data, preprocessing=data.preprocessing.model_copy(update=seen))
        return data

    ways = labellings(root, names, outputs, steps.classes, new_classes) if names else [({}, steps.classes)]
    if len(ways) == 1 or is_untrained(model):
        return labelled(*ways[0])
    # PyTorch's ImageFolder puts 10 before 2, and an index puts it after 9. The model knows which it learnt.
    return max(
        (labelled(*way) for way in ways),
        key=lambda data: count_correct(model, data.whole or data.test or data.train),
    )
