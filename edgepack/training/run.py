"""Run the training loop on a model of any precision, and check that the model learnt something."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from scipy.special import bdtr, bdtrc
from torch import Tensor, nn

from edgepack.data.samples import Samples, batch_size_for, is_class_index
from edgepack.models.model import Model
from edgepack.tasks.scores import Scores
from edgepack.tasks.task import Loss, tensors_of
from edgepack.training.checkpoint import saved_run, weights_digest
from edgepack.training.data import Data, example_shapes
from edgepack.training.devices import process_rank
from edgepack.training.evaluation import Device, predictions, task_of
from edgepack.training.loop import Extension, fit
from edgepack.training.packed import KeptPacked
from edgepack.training.quantised import FakeQuantised, gentler, is_quantised_module
from edgepack.training.recipe import Recipe
from edgepack.util.errors import EdgepackError

_NEW_HEAD = "new_head"
_TRIAL_STEPS = 100
"""A run of fewer steps only tries a set-up out, and is not expected to teach a model that knew nothing."""
_COUNTED = 256


def labels_of(samples: Samples) -> Tensor:
    return torch.cat([labels for _, labels in samples.batches(batch_size_for(samples))])


def right_answers(model: Model, samples: Samples, device: Device) -> Tensor:
    """Return a boolean for each example, which says whether the classifier gets it right."""
    batches = predictions(model.module, samples, device)
    return torch.cat([(tensors_of(scores)[0].flatten(1).argmax(1) == y).cpu() for scores, y in batches])


def is_near_chance(top1: float, count: int, chance: float) -> bool:
    """Return whether a top-1 on `count` examples is clearly poor, and hardly better than `chance`."""
    right = round(top1 * count)
    is_poor = bdtr(right, count, (1 + chance) / 2) < 0.05
    return is_poor and (top1 <= min(2 * chance, 0.1 + 0.9 * chance) or bdtrc(right - 1, count, chance) > 0.01)


@dataclass(frozen=True)
class Run:
    teacher: Model | None
    loss: Loss | None
    extension: Extension | None
    device: Device
    checkpoint: Path | None

    def began_with_its_own_head(self) -> bool:
        """Return whether there is a checkpoint of a run without a new head, which must go on as it began."""
        run = saved_run(self.checkpoint) if self.checkpoint and process_rank() == 0 else None
        return run is not None and _NEW_HEAD not in run

    def trained(
        self, model: Model, samples: Samples, recipe: Recipe, origin: nn.Module | None = None
    ) -> Model:
        """Return the trained model. Its module may change in place. `origin` is that before a new head."""
        task = task_of(model, samples, loss=self.loss)
        fake_quantised = FakeQuantised(model) if is_quantised_module(model.module) else None
        trained, packed = fake_quantised or model.module, KeptPacked.of(model, fake_quantised, self.extension)
        context: dict[str, Any] = {}
        if origin is not None:
            context[_NEW_HEAD] = weights_digest(self.teacher.module) if self.teacher else True
        elif self.checkpoint and self.teacher:
            context["student"] = weights_digest(trained)
        fit(
            trained,
            samples,
            gentler(recipe) if fake_quantised else recipe,
            task,
            teacher=self.teacher.module if self.teacher else None,
            loss=self.loss,
            extension=packed or self.extension,
            from_scratch=model.random_weights,
            device=self.device,
            checkpoint=self.checkpoint,
            context=context,
            origin=origin,
        )
        if packed:
            module = packed.finished(model, fake_quantised)
        else:
            module = fake_quantised.fixed() if fake_quantised else model.module
        return model.with_module(module, random_weights=model.random_weights and not recipe.epochs)

    def refuse_chance(
        self, model: Model, result: Scores, data: Data, before: Model | None, recipe: Recipe
    ) -> None:
        """Raise if a classifier does no better than guessing. `before` is None for one with a new head."""
        assert data.test
        some = data.test.shuffled(0).first(_COUNTED)
        if result.top1 is None or not is_class_index(some.example()[1]):
            return
        shares = labels_of(some).unique(return_counts=True)[1] / len(some)
        chance = float(shares.max()) if len(shares) > 1 else 1 / max(example_shapes(model)[1][0], 2)
        if not is_near_chance(result.top1, result.examples, chance):
            return
        if before and recipe.epochs * (len(data.train) // recipe.batch_size) < _TRIAL_STEPS:
            earlier = float(right_answers(before, some, self.device).float().mean())
            if earlier < (1 + chance) / 2:
                return
        if self.checkpoint:  # It would stand in the way of a run with other settings.
            self.checkpoint.unlink(missing_ok=True)
        raise EdgepackError(
            f"the trained {model.name} scores {result.top1:.1%} on {result.examples:,} held-out examples, "
            f"where guessing scores {chance:.1%}; check that the labels are right and alike in all parts of "
            "the data, or give more examples, more --epochs or another --lr. To keep such a model, give "
            "--trust-data"
        )
