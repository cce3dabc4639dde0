"""Compare candidates of any input size with the original.

Without labels, the original's answers stand in for the truth. That is unfair to a resized candidate: moving a
picture by a few pixels changes some answers of any network, for the better as often as for the worse, and the
original would count each change as a loss. So there the truth is taken from two looks: the original's answer
for the picture, and that for the picture moved a little. A network that such a move upsets gets one look.
"""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from edgepack.data.changed import changed
from edgepack.data.samples import Samples
from edgepack.formats.accuracy import Drop
from edgepack.formats.frontier import View
from edgepack.models.model import Model
from edgepack.optimizing.sizes import Sizes
from edgepack.tasks.task import Relocation
from edgepack.training.evaluation import Batches, Comparison, Evaluator, predictions

_SHIFT = 0.022
"""The second look is moved by about this share of the shorter side, and by an odd number of pixels."""
_UPSET = 10.0
"""A second look that seems to lose this many points against the first is a worse one, and no other view."""
_DOUBT, _LEAST_DOUBT = 0.35, 0.1
"""`Task.small_loss` is taken to be off by this share of itself, and by so many points more."""


class Judge:
    def __init__(self, sizes: Sizes, samples: Samples) -> None:
        self.sizes, self.evaluator = sizes, sizes.context.evaluator(samples, sizes.task_at(None))
        self.samples = self.evaluator.samples

    def counted_from(self, model: Model) -> "Judge":
        """Return a judge whose drops count from this model's answers."""
        other = copy.copy(self)
        other.evaluator = self.evaluator.counted_from(model.module)
        return other

    @cached_property
    def _by_two_looks(self) -> Evaluator:
        context, (height, width) = self.sizes.context, self.sizes.outer
        shift = int(_SHIFT * min(height, width)) | 1

        def moved(x: Tensor) -> Tensor:
            return F.pad(x, (shift, 0, shift, 0), "reflect")[..., :height, :width]

        back = (shift, shift, width + shift, height + shift), self.sizes.outer, (0, 0, width, height)
        task = context.task.relocated(Relocation(*back, self.sizes.outer), ())
        samples = changed(self.samples, moved, "moved")
        batches = predictions(context.model.module, samples, context.device, "Looking again")
        seconds = [answer for answer, _ in task.answered(batches)]
        if Comparison(self.evaluator, seconds).steady_loss > _UPSET:
            return self.evaluator
        return self.evaluator.against([*map(task.consensus, self.evaluator.originals, seconds)])

    def compare(self, view: View | None, batches: Batches) -> Comparison:
        """Compare a finished model's outputs for `Sizes.inputs_at` with the original's answers."""
        answers = [answer for answer, _ in self.sizes.task_at(view).answered(batches)]
        return Comparison(self.evaluator, answers)

    def run(self, view: View | None, model: Model) -> Comparison:
        """Finish a network for the view's input, and run it in PyTorch."""
        module, samples = self.sizes.finished(view, model).module, self.sizes.inputs_at(view, self.samples)
        return self.compare(view, predictions(module, samples, self.evaluator.device))

    def _fairly(self, view: View | None, found: Comparison) -> Comparison:
        is_resized = view and view != self.sizes.home and self.evaluator.task.has_consensus
        return Comparison(self._by_two_looks, found.answers) if is_resized else found

    def drop(self, view: View | None, found: Comparison, as_if: int | None = None) -> Drop:
        return (found if self.evaluator.labelled else self._fairly(view, found)).drop(as_if)

    def closeness(self, view: View | None, found: Comparison) -> float:
        """Return how far the answers moved, in a way that compares inputs of different sizes."""
        if not (self.sizes.smaller and self.evaluator.task.has_consensus):
            return found.distance
        return self.loss(view, found)

    def loss(self, view: View | None, found: Comparison) -> float:
        """Return about how many points are lost, with less noise than the drop has."""
        return max(self._fairly(view, found).steady_loss, 0.0)

    def among(self, answers: Sequence[Any], originals: Sequence[Any]) -> Comparison:
        """Compare answers with other ones in place of the original's."""
        return Comparison(self.evaluator.against(originals, originals), answers)

    def expected(self, view: View | None, found: Comparison, as_if: int) -> Drop:
        """Return the drop that so many other examples will probably show, with their interval.

        Few answers change on few examples, so their drop is weighed against the steadier `Task.small_loss`.
        """
        own, wanted = self.drop(view, found), self.drop(view, found, as_if)
        if not _counts_answers(found):
            return wanted
        steady = self.loss(view, found)
        noise = (own.high - own.value) / 1.645
        # A drop that chance cannot explain shows that the errors are no mere noise.
        doubt = _DOUBT * steady + _LEAST_DOUBT + max(abs(own.value - steady) - 2 * noise, 0)
        shift = (steady - own.value) * noise**2 / (noise**2 + doubt**2)
        return Drop(value=wanted.value + shift, low=wanted.low + shift, high=wanted.high + shift)


def _counts_answers(found: Comparison) -> bool:
    return found.evaluator.task.small_loss(found.answers, found.answers) is not None
