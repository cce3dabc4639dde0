"""Check that a trained model recognises its data. If it does not, they are nearly always being misread."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import bdtr
from torch import Tensor

from edgepack.data.samples import Samples, batch_size_for, is_class_index
from edgepack.graph.graph import channels_first
from edgepack.models.input_drift import NEAR, drift
from edgepack.models.inputs import refuse_raw_pixels
from edgepack.models.model import Model
from edgepack.models.preprocessing import CONVENTIONS, as_options, is_untrained
from edgepack.tasks.classes import is_class_scores
from edgepack.tasks.finding import has_boxes
from edgepack.tasks.task import IGNORED, tensors_of
from edgepack.training.class_order import check_order, check_places
from edgepack.training.evaluation import predictions, task_of
from edgepack.util.errors import EdgepackError

# Drifts beyond these are refused with no other evidence. Pictures at half their brightness reach 1.6.
_FAR, _FAR_TO_TRAIN = 2.0, 5.0
_PROBE_VALUES = 10_000_000
_GOOD = 0.6
"""Data on which the model reaches this top-1 pass, unless another normalisation does better."""
_TRUST = "If the data are right as they are, give --trust-data"


def check_recognised(model: Model, samples: Samples, *, labels: bool, adapts: bool = False) -> None:
    """Raise if the model does not recognise the examples.

    With `labels`, the labels are checked against its classes too. A model that `adapts` may meet a new
    domain.
    """
    if is_untrained(model) or len(model.input_shapes) > 1:  # Which of several is at fault cannot be told.
        return
    probe = _Probe.of(model, _some(samples), labels)
    task = task_of(model, samples) if labels and _are_places(samples.example()[1]) else None
    try:
        refuse_raw_pixels(probe.inputs.numpy(), model, "--data")
        _check_scale(probe, _FAR_TO_TRAIN if adapts else _FAR)
        if probe.labels is not None:
            _check_answers(probe, samples)
        elif task:
            check_places(model, task, samples)
    except EdgepackError as error:
        raise EdgepackError(f"{error}. {_TRUST}.") from None


def _are_places(targets: object) -> bool:
    return has_boxes(targets) or (
        isinstance(targets, Tensor) and targets.ndim == 3 and not targets.is_floating_point()
    )


def count_correct(model: Model, samples: Samples) -> int:
    """Return how many of a fixed few of the examples the classifier gets right."""
    scores, labels = _answers(model, _some(samples))
    return int((scores.argmax(1) == labels).sum())


def _some(samples: Samples) -> Samples:
    """Return a fixed random few examples: 256 of CIFAR, 32 of ImageNet, or 8 of 640x640."""
    most = np.clip(_PROBE_VALUES // samples.example()[0].numel(), 8, 256)
    return samples.shuffled(0).first(int(min(max(8 * batch_size_for(samples), 32), most)))


def _answers(model: Model, samples: Samples) -> tuple[Tensor, Tensor]:
    pairs = [(tensors_of(scores)[0], y) for scores, y in predictions(model.module, samples, "cpu")]
    scores, labels = (torch.cat(part) for part in zip(*pairs, strict=True))
    return scores.flatten(1)[labels != IGNORED], labels[labels != IGNORED]


@dataclass(frozen=True)
class _Probe:
    model: Model
    inputs: Tensor
    labels: Tensor | None
    """They are None unless they are the classes of a classifier."""
    from_pixels: bool

    @classmethod
    @torch.no_grad()
    def of(cls, model: Model, samples: Samples, labels: bool) -> "_Probe":
        inputs, y = samples.seeded()
        if labels and y is not None and is_class_index(y):
            output = tensors_of(model.module(inputs[:1].clone()))[0]
            valid = (y >= 0) & (y < output[0].numel())
            if is_class_scores(output) and valid.any():
                return cls(model, inputs[valid], y[valid], samples.reader.from_pixels)
        return cls(model, inputs, None, samples.reader.from_pixels)

    @torch.no_grad()
    def scores(self, inputs: Tensor) -> Tensor:
        parts = inputs.split(max(2, 100_000 // inputs[0].numel()))
        return torch.cat([tensors_of(self.model.module(part.clone()))[0].flatten(1) for part in parts])

    def may_prefer(self, other: Tensor) -> bool:
        """Return False only if the labels show that the model does better on the inputs as they are."""
        if self.labels is None:
            return True
        ours, theirs = (F.cross_entropy(self.scores(x), self.labels) for x in (self.inputs, other))
        return not ours <= theirs

    def alternatives(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the inputs in each other usual normalisation, each after the advice that leads to it."""
        x, steps = self.inputs, self.model.preprocessing
        if x.ndim != 4:
            return
        planar = channels_first(tuple(x.shape))
        own = [(steps.mean, steps.std)] if steps and steps.mean and steps.std else []
        usual = [pair for pair in (*own, *CONVENTIONS.values()) if len(pair[0]) in (1, planar[1])]

        def spread(values: tuple[float, ...]) -> Tensor:
            return torch.tensor(values).view((-1, 1, 1) if planar == x.shape else (-1,))

        # Floats are taken to be in the narrowest convention that holds them.
        for mean, std in own if self.from_pixels else sorted(usual, key=lambda pair: -pair[1][0]):
            pixels = x * spread(std) + spread(mean)
            if pixels.min() > -0.02 and pixels.max() < 1.02:
                break
        else:
            return
        for pair in dict.fromkeys(usual):
            if pair == (mean, std):
                continue
            advice = (
                f"the mean and std look wrong: {as_options(*pair)} fits, and {as_options(mean, std)} does not"
            )
            if not self.from_pixels:
                advice = (
                    f"they are floats from {x.min():.3g} to {x.max():.3g}, which go in as they stand; "
                    f"normalise them as {as_options(*pair)} would, or give uint8 pixels"
                )
            yield advice, (pixels - spread(pair[0])) / spread(pair[1])


def _check_scale(probe: _Probe, far: float) -> None:
    model, x, labels = probe.model, probe.inputs, probe.labels
    distance = drift(model.module, x)
    if distance is None:
        is_given = model.preprocessing and model.preprocessing.normalises
        are_raw = not is_given and x.ndim == 4 and x.min() >= 0 and 200 < x.max() <= 255
        if are_raw and any(probe.may_prefer(other) for _, other in probe.alternatives()):
            raise EdgepackError(
                f"the data are floats from 0 to 255, and {model.name} does not say that it takes those; "
                "normalise them as it was trained, or confirm them with --mean 0 --std 1/255"
            )
        return
    slack = 2 / len(x)  # A picture or two can be of any contrast.
    if distance < NEAR + slack:
        return
    finding = f"the data are far from those that the batch norms of {model.name} were trained on"
    others = [(drift(model.module, other) or 0.0, advice, other) for advice, other in probe.alternatives()]
    nearest, advice, other = min(others, key=lambda each: each[0], default=(distance, "", x))
    if nearest < min(NEAR, distance - 0.5):
        if probe.may_prefer(other):
            raise EdgepackError(f"{finding}: {advice}")
    elif distance > far + slack and (
        labels is None or (probe.scores(x).argmax(1) == labels).float().mean() < _GOOD
    ):
        raise EdgepackError(
            f"{finding} (its inputs run from {x.min():.3g} to {x.max():.3g}); check their scale, --mean and "
            "--std, or adapt the model with `edgepack train`"
        )


def _check_answers(probe: _Probe, samples: Samples) -> None:
    model, labels = probe.model, probe.labels
    assert labels is not None
    scores = probe.scores(probe.inputs)
    right = scores.argmax(1) == labels
    check_order(model, scores.argmax(1), labels)
    if right.float().mean() >= _GOOD:
        return
    for advice, other in probe.alternatives():
        theirs = probe.scores(other).argmax(1) == labels
        won, lost = int((theirs & ~right).sum()), int((right & ~theirs).sum())
        if bdtr(lost, won + lost, 0.5) < 0.002 and won > 0.15 * len(right):  # The sign test.
            raise EdgepackError(
                f"{model.name} scores {right.float().mean():.0%} on {len(right)} of these examples, and "
                f"{theirs.float().mean():.0%} if they are normalised otherwise: {advice}"
            )
    chance = 1 / scores.shape[1]
    floor = min(2 * chance, chance + 0.1) + 0.005
    if right.float().mean() <= floor and len(right) * floor < 3:  # Too few to tell weak from blind.
        scores, labels = _answers(model, samples.shuffled(0).first(256))
        right = scores.argmax(1) == labels
    if right.float().mean() <= floor and bdtr(int(right.sum()), len(right), (1 + chance) / 2) < 0.001:
        raise EdgepackError(
            f"{model.name} scores {right.float().mean():.1%} on {len(right)} of these examples, where chance "
            f"is {chance:.1%}; check that the labels are in the order of its outputs (--classes), the "
            "scale of the inputs (--mean, --std), and that its weights are trained for this task"
        )
