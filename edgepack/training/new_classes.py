"""Teach a classifier other classes: fit a new head to its frozen features, then fine-tune if that gains."""

from dataclasses import dataclass, replace
from math import ceil, log2, sqrt

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edgepack.data.folders import FolderReader
from edgepack.data.samples import Samples, class_count, is_class_index
from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.counts import total_macs
from edgepack.models.classes import with_kept_classes, with_new_head
from edgepack.models.model import Model
from edgepack.models.preprocessing import is_untrained
from edgepack.models.rebuild import RebuiltModule, with_graph
from edgepack.training.data import Data, example_shapes
from edgepack.training.devices import from_first_process, process_count
from edgepack.training.evaluation import Device, predictions
from edgepack.training.logistic import best_regression, logistic_regression
from edgepack.training.recipe import Recipe
from edgepack.training.run import Run, labels_of, right_answers
from edgepack.util.progress import note, step

_PROBED = 256
_FEATURE_VALUES = 1 << 25
_VALIDATION_SHARE, _MOST_VALIDATION = 0.2, 1000
_STEPS, _MACS, _FEWEST_EPOCHS, _MOST_EPOCHS = 400, 2e11, 2, 30
"""Fine-tuning aims at `_STEPS` steps, unless their forward passes would take more than `_MACS` MACs."""


def _probe(model: Model, data: Data) -> tuple[Samples, Tensor, int] | None:
    """Return some training examples, their labels and the number of outputs, or None for no classifier."""
    samples, outputs = data.train.shuffled(0).first(_PROBED), class_count(example_shapes(model)[1])
    if not is_class_index(samples.example()[1]) or not outputs:
        return None
    return samples, labels_of(samples), outputs


def _few_labels(data: Data, probed: Tensor, outputs: int) -> list[int]:
    """Return the distinct training labels if they are fewer than half the outputs, and else nothing."""
    if 2 * len(probed.unique()) >= min(outputs, len(probed)):
        return []
    labels = labels_of(data.train).unique().tolist()
    return labels if 2 <= len(labels) < outputs / 2 and labels[0] >= 0 else []


def _names(model: Model | Data) -> tuple[str, ...] | None:
    return model.preprocessing.classes if model.preprocessing else None


def few_of_its_classes(model: Model, data: Data) -> list[str]:
    """Return the names of the data's class folders, if they are under half of the model's own classes."""
    if not isinstance(data.train.reader, FolderReader):
        return []
    if not (names := _names(model)) or names != _names(data) or not (probe := _probe(model, data)):
        return []
    return [names[label] for label in _few_labels(data, *probe[1:])]


def other_classes(model: Model, data: Data, device: Device) -> int:
    """Return the number of the data's classes if they call for a new head, and else 0."""
    if not (probe := _probe(model, data)):
        return 0
    (samples, labels, outputs), ours, theirs = probe, _names(model), _names(data)
    if theirs and len(theirs) != outputs:
        return len(theirs)
    if ours and theirs != ours:
        count = outputs
    elif (few := _few_labels(data, labels, outputs)) == list(range(len(few))):
        count = len(few)
    else:
        return 0
    if not count or is_untrained(model):
        return 0
    # Its own classes may go by other names.
    recognised = right_answers(model, samples.first(_PROBED // 4), device).float().mean()
    return count if from_first_process(bool(recognised < (1 + 1 / outputs) / 2)) else 0


def with_other_classes(
    model: Model, count: int, data: Data, recipe: Recipe, given: set[str], run: Run
) -> Model:
    """Return the model trained with a new head. `given` names the settings that the user chose."""
    steps = model.preprocessing or Preprocessing()
    names = steps.classes if len(steps.classes or ()) == count else None
    steps = steps.model_copy(update={"classes": names, "task": "classify"})
    origin, model = model, with_new_head(replace(model, preprocessing=steps), count, recipe.seed)
    frozen = {name for name, each in origin.module.named_parameters() if not each.requires_grad}

    def tuned(start: Model, samples: Samples) -> Model:
        for name, parameter in start.module.named_parameters():
            parameter.requires_grad_(name not in frozen)
        return run.trained(start, samples, suited_recipe(recipe, given, start, len(samples)), origin.module)

    if is_untrained(origin):
        return tuned(model, data.train)
    head = fitted_head(model, count, data, run.device)
    if run.extension:  # It may be there for something other than accuracy.
        return tuned(head.model, data.train)
    if recipe.epochs and head.can_gain and len(head.training) >= 2 * process_count():
        return head.or_better(tuned(head.start, head.training), run.device)
    return head.model


def without_spare_outputs(model: Model, cut: bool) -> Model:
    """Make the outputs match the named classes: keep the first ones if `cut`, or else drop the names."""
    names, outputs = _names(model), class_count(example_shapes(model)[1])
    if not (model.preprocessing and names and outputs and len(names) != outputs):
        return model
    unnamed = replace(model, preprocessing=model.preprocessing.model_copy(update={"classes": None}))
    if not cut or len(names) > outputs:
        return unnamed
    return replace(with_kept_classes(unnamed, range(len(names))), preprocessing=model.preprocessing)


def suited_recipe(recipe: Recipe, given: set[str], model: Model, examples: int) -> Recipe:
    """Return the recipe with a batch size and epochs for so many examples, except for those `given`."""
    size = recipe.batch_size
    if "batch_size" not in given:
        size = max(min(2 ** round(log2(max(examples / 16, 8))), size), 2 * process_count())
    wanted = ceil(_STEPS / max(examples // size, 1))
    affordable = round(_MACS * model.input_shapes[0][0] / (total_macs(model.graph) * examples))
    # Random weights are of no use until they have had the steps.
    epochs = int(
        np.clip(wanted if is_untrained(model) else min(wanted, affordable), _FEWEST_EPOCHS, _MOST_EPOCHS)
    )
    return replace(recipe, batch_size=size, epochs=recipe.epochs if "epochs" in given else epochs)


@dataclass(frozen=True)
class FittedHead:
    """This holds a new head on frozen features, and the result that fine-tuning has to beat."""

    model: Model
    """Its head was fitted to all training examples."""
    start: Model
    """Its head was fitted without `validation`."""
    training: Samples
    validation: Samples | None
    right: Tensor
    """It says, for each example of `validation`, whether `start` gets it right."""

    @property
    def can_gain(self) -> bool:
        return is_a_gain(torch.ones_like(self.right), self.right)

    def or_better(self, tuned: Model, device: Device) -> Model:
        """Return `tuned` if it does clearly better on the validation examples, and else `model`."""
        assert self.validation
        right = from_first_process(right_answers(tuned, self.validation, device))
        gains = is_a_gain(right, self.right)
        note(
            f"Fine-tuned, it gets {int(right.sum())} of them right, so "
            + ("the fine-tuning is kept." if gains else "only the new head is kept.")
        )
        return tuned if gains else self.model


def is_a_gain(ours: Tensor, theirs: Tensor) -> bool:
    """Return whether `ours` has more right answers than `theirs`, with a confidence of 95%."""
    won, lost = int((ours & ~theirs).sum()), int((theirs & ~ours).sum())
    return won - lost > 1.645 * sqrt(won + lost)


def fitted_head(model: Model, count: int, data: Data, device: Device) -> FittedHead:
    """Fit the model's new head of `count` classes. The data's test part is not read."""
    graph = model.graph
    head = graph.producers[graph.outputs[0]]
    backbone = RebuiltModule(replace(graph, outputs=list(head.inputs)).live())

    def features_of(samples: Samples) -> tuple[Tensor, Tensor]:
        batches = predictions(backbone, samples, device, "Computing features")
        features, labels = map(torch.cat, zip(*batches, strict=True))
        return features.cpu(), labels.cpu()

    def with_weights(weight: Tensor, bias: Tensor) -> Model:
        tensors = {head.tensors["weight"]: weight, head.tensors["bias"]: bias}
        return with_graph(model, replace(graph, tensors=graph.tensors | tensors))

    examples = data.train.shuffled(0)
    x, y = features_of(examples.first(_FEATURE_VALUES // max(graph.shapes[head.inputs[0]][1], count)))
    held = np.zeros(len(examples), bool)
    validation = data.validation and data.validation.shuffled(0).first(_MOST_VALIDATION)
    if validation:
        checks = features_of(validation)
    else:
        held[: len(y)] = _share_of_each_class(y.numpy())
        validation, checks = examples.select(held) or None, (x[held[: len(y)]], y[held[: len(y)]])
    with step("Fitting a new head"):
        rest = ~held[: len(y)]
        first, penalty = best_regression(x[rest], y[rest], count, *checks)
        last = logistic_regression(x, y, count, penalty, first) if held.any() else first
    first, last, right = from_first_process((first, last, F.linear(checks[0], *first).argmax(1) == checks[1]))
    if validation:
        note(f"A new head gets {int(right.sum())} of {len(right)} validation examples right.")
    return FittedHead(with_weights(*last), with_weights(*first), examples.select(~held), validation, right)


def _share_of_each_class(labels: np.ndarray) -> np.ndarray:
    """Return a boolean mask that takes the same share of each class, to validate on."""
    mask, share = np.zeros(len(labels), bool), min(_VALIDATION_SHARE, _MOST_VALIDATION / len(labels))
    for label in np.unique(labels):
        places = np.flatnonzero(labels == label)
        mask[places[: round(share * len(places))]] = True
    return mask
