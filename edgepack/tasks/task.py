"""Define what every task does, and the task of a model whose outputs may mean anything."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edgepack.formats.accuracy import MeasureName
from edgepack.tasks.scores import Score, terms_of_sums
from edgepack.util.errors import EdgepackError

IGNORED = -100
"""PyTorch marks a target that does not count with this value."""

Loss = Callable[[Any, Any], Tensor]
"""A loss function turns a batch's outputs and targets into their mean loss."""

Pair = tuple[Tensor, Tensor]
_GAP = 10
"""Features that are all this many times as large as the rest are of another kind."""


def tensors_of(outputs: Any) -> list[Tensor]:
    """Return a model's outputs as a flat list, whether it returns a tensor, a sequence or a dict."""
    if isinstance(outputs, Tensor):
        return [outputs]
    parts = outputs.values() if isinstance(outputs, dict) else outputs
    return [tensor for part in parts if part is not None for tensor in tensors_of(part)]


class Relocation(NamedTuple):
    """What one input shows within the corners `source`, another shows within `target`. They have x first."""

    source: tuple[float, ...]
    source_size: tuple[int, ...]
    target: tuple[float, ...]
    target_size: tuple[int, ...]
    """The inputs have these heights and widths."""


class Task:
    """This class itself is the unknown task: it keeps the outputs as they are, which is safe for any.

    An answer is what one example's outputs come to, small enough for thousands to be kept.
    """

    measure: ClassVar[MeasureName] = "closeness"
    layer_error: ClassVar[float] = 0.01
    """One layer in int8 may leave this relative error in the `parts`."""
    peak_weight: ClassVar[float] = 1.0
    """An error counts this many times as much where an activation peaks as it does on average."""
    has_loss: ClassVar[bool] = True
    """It is true if training can use the task's labels. Otherwise training only distils."""
    has_consensus: ClassVar[bool] = False
    """It is true if two answers for one picture make a better one."""

    def answers(self, outputs: Any) -> Sequence[Any]:
        """Return an answer for each example of a batch, on the CPU."""
        return list(zip(*(each.detach().cpu() for each in tensors_of(outputs)), strict=True))

    def answered(self, batches: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        """Yield each example's answer and its target or None, from batches of outputs and targets."""
        for outputs, targets in batches:
            if not all(output.isfinite().all() for output in tensors_of(outputs)):
                raise EdgepackError(
                    "the model's output holds NaN or infinity; check its weights and the data"
                )
            answers = self.answers(outputs)
            yield from zip(
                answers, [None] * len(answers) if targets is None else targets.to("cpu"), strict=True
            )

    def score(self, answered: Iterable[tuple[Any, Any]], count: int) -> Score:
        raise EdgepackError(
            "the data's targets do not show what the model's outputs mean; state that with --task, "
            "or score them with your own metric"
        )

    def estimate(self, answers: Sequence[Any], originals: Sequence[Any]) -> Score:
        """Return the score that these answers can expect, with the original's answers in place of labels.

        Only its difference from `estimate(originals, originals)` means anything.
        """
        ours, theirs = (
            [torch.stack(each) for each in zip(*side, strict=True)] for side in (answers, originals)
        )
        pairs = self.parts(ours, theirs)
        sums = [[_squares(a - b, len(answers)), _squares(b, len(answers))] for a, b in pairs]
        rows = np.array(sums).transpose(2, 1, 0)
        terms = terms_of_sums(rows, lambda total: 1 - np.sqrt(total[0] / total[1].clip(1e-60)).max())
        return Score("closeness", len(answers), terms)

    def consensus(self, first: Any, second: Any) -> Any:
        """Return what two answers for the same picture come to together."""
        return first

    def relocated(self, relocation: Relocation, output: tuple[int, ...]) -> "Task":
        """Return the task that gives answers about the target input, whose model has this first output."""
        return self

    def distance(self, answers: Sequence[Any], originals: Sequence[Any]) -> float | None:
        """Return how far the answers moved, or None if the estimated loss is steady enough to rank by."""
        return None

    def small_loss(self, answers: Sequence[Any], originals: Sequence[Any]) -> float | None:
        """Return a steadier estimate of what a little noise costs a score that counts answers, else None."""
        return None

    def parts(self, outputs: Sequence[Tensor], like: Sequence[Tensor]) -> list[Pair]:
        """Split the outputs by kind of value, and pair each part with that of `like`, the original's outputs.

        The squared relative error of each is to be kept small, so that none drowns another.
        """
        floats = (
            [each if each.is_floating_point() else each.float() for each in side] for side in (outputs, like)
        )
        return [pair for ours, theirs in zip(*floats, strict=True) for pair in self._parts_of(ours, theirs)]

    def _parts_of(self, ours: Tensor, theirs: Tensor) -> list[Pair]:
        axis, sizes = _kinds(theirs.detach())
        return list(zip(ours.split(sizes, axis), theirs.split(sizes, axis), strict=True))

    def deciding(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the outputs without the values that have no say in the answer."""
        return list(outputs)

    def projection(self, outputs: Sequence[Tensor], generator: torch.Generator) -> Tensor:
        """Return a random scalar whose squared change is, on average, the parts' squared relative error."""
        kinds, total = self.parts(outputs, outputs), torch.zeros((), requires_grad=True)
        for y, like in kinds:
            size = like.detach().norm().clamp(min=1e-20)
            total = total + (y * torch.randn(y.shape, generator=generator).to(y)).sum() / size
        return total / len(kinds) ** 0.5

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """Return what training on labels minimises, as a mean over the batch."""
        raise EdgepackError(
            "the data's targets do not show what the model's outputs mean; state that with --task, "
            "or pass your own loss in Python"
        )

    def distillation(self, student: Any, teacher: Any, temperature: float, targets: Any) -> Tensor:
        """Return what distillation minimises. With several kinds of output, each error is relative."""
        pairs = self.parts(*([each.float() for each in tensors_of(side)] for side in (student, teacher)))
        if len(pairs) == 1:
            return F.mse_loss(*pairs[0])
        return torch.stack([F.mse_loss(a, b) / b.square().mean().clamp(min=1e-20) for a, b in pairs]).sum()


def mismatch_error(targets: Tensor, output: Tensor) -> EdgepackError:
    """Return the error for a batch of targets that the model's output cannot be compared with."""
    return EdgepackError(
        f"targets of shape {list(targets.shape[1:])} and type {targets.dtype} do not fit the model's "
        f"output of shape {list(output.shape[1:])}; give class indices or real targets of the output's "
        "shape, or pass your own loss and metric in Python"
    )


def _squares(values: Tensor, count: int) -> np.ndarray:
    return values.reshape(count, -1).square().sum(1, dtype=torch.float64).numpy()


def _kinds(output: Tensor) -> tuple[int, list[int]]:
    """Return an axis, and the lengths of the runs along it whose features are of one kind.

    A head may join boxes in pixels, scores and keypoints in one tensor. A run ends where probabilities meet
    values that are many times as large.
    """
    if output.ndim >= 3:
        for axis in sorted({1, output.ndim - 1}, key=lambda axis: output.shape[axis])[
            : 1 + (output.ndim > 3)
        ]:
            features = output.movedim(axis, 0).flatten(1).float()
            sizes = features.square().mean(1).sqrt()
            are_probabilities = (features.amin(1) >= -0.01) & (features.amax(1) <= 1.01)
            for are_small in (
                are_probabilities,
                sizes <= sizes[:4].min() / _GAP,
                sizes <= sizes[-4:].min() / _GAP,
            ):
                if 0 < are_small.sum() < len(sizes) and sizes[~are_small].min() > 2 * sizes[are_small].max():
                    return axis, [len(list(run)) for _, run in groupby(are_small.tolist())]
    return 0, [len(output)]
