"""Define examples that can be read a batch at a time, in any order, without holding them all in memory."""

from __future__ import annotations

import hashlib
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from edgepack.data.augment import augment
from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import Shape
from edgepack.util.digests import digest
from edgepack.util.progress import track

_LARGE_EXAMPLE = 3 * 384 * 384


class OwnTargets(list):
    """This is a batch of targets that are no tensor, such as a detector's dicts."""

    def to(self, device: object) -> OwnTargets:
        return OwnTargets(tree_map_only(Tensor, lambda part: part.to(device), list(self)))

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return OwnTargets(found) if isinstance(index, slice) else found


Batch = tuple[Tensor, Any]
"""A batch is inputs as the model reads them, and their targets: a tensor, `OwnTargets` or None."""


class Reader(ABC):
    augmentable = False
    """It is true for labelled pictures that nobody else augments."""
    from_pixels = False
    """It is true if edgepack normalises the inputs, rather than the user."""
    overlaps = False
    """It is true if neighbouring examples share a picture, and so cannot be held out from each other."""
    settings = ""
    """This text describes what the batches depend on besides the source."""

    @abstractmethod
    def read(self, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        """Yield one batch for each array of indices."""

    def augment(self, inputs: Tensor, targets: Tensor | None, flip: bool) -> Batch:
        return augment(inputs, flip).contiguous(), targets

    def has_targets(self, indices: np.ndarray) -> bool:
        return next(self.read([indices[:1]]))[1] is not None

    def preprocesses(self, shape: Shape, steps: Preprocessing) -> None:
        self.from_pixels = True
        self.settings = f"{shape} {steps.model_dump(exclude={'classes', 'trained_on'})}"

    def verify(self, indices: np.ndarray) -> list[str]:
        """Read these examples once, so that none fails in the midst of long work, and return the faults."""
        self.digest(indices)
        return []

    def digest(self, indices: np.ndarray) -> bytes:
        """Return a digest of at least these examples, without what differs between seeded readings."""
        key = hashlib.sha256(indices.tobytes()).digest()
        if key not in self._digests:
            samples, hashed = Samples(self, indices), hashlib.sha256()
            twice = zip(samples.first(16).seeded(), samples.first(16).seeded(), strict=True)
            steady = [isinstance(a, Tensor) and torch.equal(a, b) for a, b in twice]
            with seeded_generators():
                for batch in track(samples.batches(64), "Reading the data", samples.batch_count(64)):
                    for part, is_steady in zip(batch, steady, strict=True):
                        if is_steady:
                            hashed.update(part.numpy(force=True).tobytes())
            self._digests[key] = hashed.digest()
        return self._digests[key]

    @cached_property
    def _digests(self) -> dict[bytes, bytes]:
        return {}


class _Unlabelled(Reader):
    def __init__(self, reader: Reader) -> None:
        self.reader, self.augmentable = reader, reader.augmentable
        self.from_pixels, self.settings = reader.from_pixels, reader.settings

    def read(self, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        return ((inputs, None) for inputs, _ in self.reader.read(batches))

    def augment(self, inputs: Tensor, targets: Tensor | None, flip: bool) -> Batch:
        return self.reader.augment(inputs, None, flip)


@dataclass(frozen=True)
class Samples:
    reader: Reader
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def select(self, positions: np.ndarray | slice) -> Samples:
        return Samples(self.reader, self.indices[positions])

    def shuffled(self, seed: int | Sequence[int]) -> Samples:
        return self.select(np.random.default_rng(seed).permutation(len(self)))

    def first(self, count: int) -> Samples:
        return self.select(slice(count))

    def batches(self, size: int) -> Iterator[Batch]:
        """Yield every example once, in batches of near-equal size, none larger than `size`."""
        return self.reader.read(np.array_split(self.indices, self.batch_count(size)))

    def batch_count(self, size: int) -> int:
        return -(-len(self) // size)

    def example(self) -> Batch:
        return next(self.first(1).batches(1))

    @property
    def labelled(self) -> bool:
        return self.reader.has_targets(self.indices)

    def unlabelled(self) -> Samples:
        return Samples(_Unlabelled(self.reader), self.indices)

    def seeded(self) -> Batch:
        """Return all the examples as one batch, read with the global random generators seeded."""
        with seeded_generators():
            return next(self.batches(len(self)))

    def content(self) -> str:
        """Return a digest of the source's examples and labels, however they are then preprocessed."""
        return hashlib.sha256(self.indices.tobytes() + self.reader.digest(self.indices)).hexdigest()

    def fingerprint(self) -> str:
        return digest(self.content(), str(self.reader.settings))


@contextmanager
def seeded_generators() -> Iterator[None]:
    """Seed the generators that a user's transforms draw on, and restore them after the block."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        try:
            for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
                seed(0)
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def is_class_index(targets: Tensor) -> bool:
    return isinstance(targets, Tensor) and targets.ndim == 1 and not targets.is_floating_point()


def class_count(output: Shape) -> int:
    """Return how many class scores an example's output of this shape holds, or 0 if it is no such row."""
    return output[0] if output and prod(output) == output[0] > 1 else 0


def batch_size_for(samples: Samples) -> int:
    """Return an inference batch size that stays near the cache: 32 of CIFAR, 2 of ImageNet, or 1 of COCO."""
    size = samples.example()[0].numel()
    return 1 if size > _LARGE_EXAMPLE else int(np.clip(32 * 3072 // size, 2, 256))
