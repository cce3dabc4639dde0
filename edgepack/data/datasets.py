"""Read examples from the user's Dataset or DataLoader, which does its own preprocessing and augmentation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Number
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from edgepack.data.joined import example_shapes_of, joined
from edgepack.data.samples import Batch, OwnTargets, Reader, Samples, seeded_generators
from edgepack.graph.graph import Shape
from edgepack.tasks.finding import has_boxes
from edgepack.util.errors import EdgepackError
from edgepack.util.files import nameless_file
from edgepack.util.progress import track

_MAX_STREAM_BYTES = 16 << 30


def is_dataset(source: object) -> bool:
    return isinstance(source, Dataset | DataLoader)


def dataset_samples(where: str, source: Any, shape: Shape, inputs: Sequence[Shape] = ()) -> Samples:
    """Open a Dataset whose inputs have `shape`. For several inputs, `inputs` has each batched shape."""
    shapes = list(inputs) if inputs[1:] else [(1, *shape)]
    loader = source if isinstance(source, DataLoader) else DataLoader(source, batch_size=64)
    with _users_code(where):
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            stream = _StreamReader(where, loader, shapes)
            return Samples(stream, np.arange(stream.count))
        if isinstance(loader.sampler, RandomSampler | WeightedRandomSampler):
            indices = np.arange(len(loader.dataset))  # type: ignore[arg-type]
        else:  # A sampler that picks a subset is honoured; the order is ours.
            indices = np.unique([index for batch in loader.batch_sampler for index in batch])
    return Samples(_DatasetReader(where, loader, shapes), indices)


@contextmanager
def _users_code(where: str) -> Iterator[None]:
    try:
        yield
    except EdgepackError:
        raise
    except Exception as error:  # The user's own code runs here, and may raise anything.
        raise EdgepackError(
            f"reading {where} raised {type(error).__name__}: {error}; mend the Dataset"
        ) from error


def _as_batch(where: str, item: Any, shapes: list[Shape]) -> Batch:
    parts, count = list(item) if isinstance(item, list | tuple) else [item], len(shapes)
    if count > 1 and parts and isinstance(parts[0], list | tuple):
        parts[:1] = parts[0]
    if len(parts) == count + 1 and isinstance(
        parts[-1], list | tuple
    ):  # As a detector's collate_fn leaves them.
        *inputs, own = parts
        stacked = [default_collate(list(x)) if isinstance(x, list | tuple) else x for x in inputs]
        return _as_batch(where, stacked, shapes)[0], OwnTargets(own)
    if not count <= len(parts) <= count + 1 or not all(isinstance(part, Tensor) for part in parts):
        wanted = "an input tensor, or an (input, target) pair of tensors or numbers"
        raise EdgepackError(
            f"{where} gives {', '.join(type(part).__name__ for part in parts)}; each example must be "
            + (wanted if count == 1 else f"a tensor for each of the {count} inputs, and then any target")
        )
    targets = parts[count] if parts[count:] else None
    for inputs, shape in zip(parts, example_shapes_of(shapes), strict=False):
        if inputs.shape[1:] != shape or not inputs.is_floating_point():
            raise EdgepackError(
                f"{where} gives inputs of {inputs.dtype} and shape {tuple(inputs.shape[1:])}, and the model "
                f"takes floats of shape {shape}; change the Dataset's transform, or --shape"
            )
    if targets is not None:
        targets = targets.cpu().float() if targets.is_floating_point() else targets.cpu().long()
        if not targets.is_floating_point() and targets.shape[1:] == (1,):
            targets = targets[:, 0]
    return joined([part.cpu().float().contiguous() for part in parts[:count]], shapes), targets


def _collated(examples: list[Any]) -> Any:
    """Collate as PyTorch does, but leave targets in a list unless they are numbers or like tensors."""
    first = examples[0]
    if not isinstance(first, list | tuple) or len(first) < 2:
        return default_collate(examples)
    targets = [example[-1] for example in examples]
    plain = all(isinstance(each, Number | Tensor | np.ndarray | np.generic) for each in targets)
    if plain and len({np.shape(each) for each in targets}) == 1:
        return default_collate(examples)
    return [*default_collate([example[:-1] for example in examples]), targets]


class _BoxesAsNumbers(Reader):
    """This reader flattens boxes into a tensor, since a digest takes in only targets that are one."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    def read(self, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        for inputs, targets in self.reader.read(batches):
            if has_boxes(targets):
                keys = ("boxes", "labels", "keypoints")
                parts = [torch.as_tensor(each[key]) for each in targets for key in keys if key in each]
                targets = torch.cat([F.pad(part.flatten().float(), (0, 1), value=-1) for part in parts])
            yield inputs, targets


class _DatasetReader(Reader):
    def __init__(self, where: str, loader: DataLoader, shapes: list[Shape]) -> None:
        self.where, self.loader, self.shapes = where, loader, shapes
        self._numbers = _BoxesAsNumbers(self)

    def digest(self, indices: np.ndarray) -> bytes:
        return self._numbers.digest(indices)

    def read(self, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        loader = DataLoader(
            self.loader.dataset,
            batch_sampler=[indices.tolist() for indices in batches],
            collate_fn=_collated if self.loader.collate_fn is default_collate else self.loader.collate_fn,
            num_workers=self.loader.num_workers if len(batches) > 1 else 0,
            worker_init_fn=self.loader.worker_init_fn,
            # Its own generator: drawing the workers' seed from the global one would shift a resumed run.
            generator=torch.Generator().manual_seed(hash(tuple(batches[0].tolist()))),
        )
        with _users_code(self.where):
            for item in loader:
                yield _as_batch(self.where, item, self.shapes)


class _StreamReader(Reader):
    """A stream can be neither shuffled nor resumed, so it is read once into a nameless file of records."""

    def __init__(self, where: str, loader: DataLoader, shapes: list[Shape]) -> None:
        self.file = nameless_file(self)
        self.count = 0
        for item in track(loader, f"Reading {where}"):
            batch = zip("xy", _as_batch(where, item, shapes), strict=True)
            parts = {key: part for key, part in batch if part is not None}
            if isinstance(parts.get("y"), OwnTargets):
                raise EdgepackError(
                    f"{where} streams targets that are no tensors; give a Dataset with __getitem__"
                )
            self.kind = type(parts["x"])
            if not self.count:
                self.record = np.dtype(
                    [(key, part.numpy().dtype, part.shape[1:]) for key, part in parts.items()]
                )
            records = np.empty(len(parts["x"]), self.record)
            for key in self.record.names or ():
                records[key] = parts[key].numpy()
            self.file.write(records.tobytes())
            self.count += len(records)
            if self.file.tell() > _MAX_STREAM_BYTES:
                raise EdgepackError(
                    f"{where} streams over {_MAX_STREAM_BYTES >> 30} GB; give a Dataset with __getitem__"
                )
        self.file.flush()

    def read(self, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        for indices in batches:
            records = np.memmap(self.file, self.record, "r", shape=self.count)[indices]
            x, *y = (torch.from_numpy(records[key].copy()) for key in self.record.names or ())
            yield x.as_subclass(self.kind), y[0] if y else None


class _Frozen(Reader):
    """This reader holds one reading of some examples, with their inputs in a nameless file."""

    def __init__(self, samples: Samples) -> None:
        self.file, self.targets = nameless_file(self), list[Any]()
        with seeded_generators():
            for inputs, targets in track(samples.batches(16), "Reading the data", samples.batch_count(16)):
                self.file.write(inputs.numpy().tobytes())
                self.targets += [] if targets is None else list(targets)
        self.file.flush()
        self.kind, self.shape = type(inputs), (len(samples), *inputs.shape[1:])
        self.join = OwnTargets if isinstance(targets, OwnTargets) else torch.stack

    def read(self, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        for indices in batches:
            inputs = torch.from_numpy(
                np.array(np.memmap(self.file, np.float32, "r", shape=self.shape)[indices])
            )
            targets = self.join([self.targets[index] for index in indices]) if self.targets else None
            yield inputs.as_subclass(self.kind), targets


def frozen(samples: Samples) -> Samples:
    """Return samples that are the same at every reading, even if a Dataset transforms them at random."""
    if not isinstance(samples.reader, _DatasetReader):
        return samples
    return Samples(_Frozen(samples), np.arange(len(samples)))
