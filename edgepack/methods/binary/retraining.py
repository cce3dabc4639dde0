"""Carry out the method's many short training runs, of parts of a network for parts of an epoch."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, replace
from math import ceil
from typing import Any, Self

from torch import Tensor, nn

from edgepack.methods.binary.convert import one_batch, set_statistics
from edgepack.methods.binary.options import BinaryOptions
from edgepack.methods.core.context import Context
from edgepack.methods.core.finetuning import finetune
from edgepack.models.model import Model
from edgepack.nn import BinaryConv2d
from edgepack.training.loop import Extension

# As shares of the rate for random weights. Signs flip only under far larger steps than fine-tuning takes.
CONVERSION_RATE, RETRAINING_RATE = 1 / 2, 1 / 4
_SETTLING = 1 << 20
"""The last run has this draw, which no layer's run has."""


class Held(nn.Module):
    """This keeps a module's `still` parts in eval mode, so that frozen layers' statistics do not drift."""

    def __init__(self, module: nn.Module, still: Iterable[nn.Module]) -> None:
        super().__init__()
        self.module, self._still = module, list(still)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part in self._still:
            part.eval()
        return self

    def forward(self, x: Tensor) -> Any:
        return self.module(x)


def parts_below(model: Model, layers: Collection[str]) -> list[nn.Module]:
    """List the submodules that run before the first of these layers, and only then."""
    names = [node.layer for node in model.graph.nodes if node.tensors or node.op == "dropout"]
    first = min(map(names.index, layers))
    below = set(names[:first]) - set(names[first:])
    return [part for name, part in model.module.named_modules() if name in below]


class Runs:
    def __init__(self, context: Context, options: BinaryOptions) -> None:
        self.context, self.options = context, options

    @property
    def _teacher(self) -> nn.Module | None:
        return None if self.context.model.random_weights else self.context.model.module

    def train(self, model: Model, *, from_scratch: bool, warm_up: float = 0.0) -> Model:
        """Train all layers for the recipe's epochs, with the original as the teacher if it was trained.

        For the first `warm_up` of them, the weights are real.
        """
        module, epochs = model.module, self.context.recipe.epochs
        rate = 1.0 if from_scratch else CONVERSION_RATE
        layers = [part for part in module.modules() if isinstance(part, BinaryConv2d)]
        for draw, share in ((-1, warm_up), (0, 1 - warm_up)):
            for layer in layers:
                layer.trains_real_weights = draw < 0
            self.fit(module, epochs * share, draw, self._teacher, rate, from_scratch=from_scratch)
        return model.with_module(module)

    def settle(self, model: Model, epochs: float) -> Model:
        """Train all layers of a pruned network, with the same teacher and rate as before pruning."""
        if not (self.context.data and epochs):
            return model
        set_statistics(model.module, model.module.modules(), one_batch(self.context))
        self.fit(model.module, epochs, _SETTLING, self._teacher, CONVERSION_RATE)
        return model.with_module(model.module)

    def retrain(
        self, model: Model, layers: Collection[str], epochs: float, stage: int, teacher: Model
    ) -> Model:
        """Train from the first of these layers upwards, by the labels alone if there are any."""
        if not (self.context.data and epochs):
            return model
        frozen = parts_below(model, layers)
        # The running means would take tens of steps to forget the channels that are gone.
        above = set(model.module.modules()) - set(frozen)
        set_statistics(model.module, above, one_batch(self.context))
        for part in frozen:
            part.requires_grad_(False)
        still = [part for part in frozen if not isinstance(part, BinaryConv2d)]
        stand_in = None if self.context.data.train.labelled else teacher.module
        self.fit(Held(model.module, still), epochs, 2 * stage + 2, stand_in, RETRAINING_RATE)
        return model.with_module(model.module.requires_grad_(True))

    def fit(
        self,
        module: nn.Module,
        epochs: float,
        draw: int,
        teacher: nn.Module | None,
        rate: float = 1.0,
        *,
        from_scratch: bool = False,
        extension: Extension | None = None,
        **changes: Any,
    ) -> None:
        """Runs with the same `draw` and length see the same batches. `changes` are made to the recipe."""
        context, recipe = self.context, self.context.recipe
        if not (context.data and epochs):
            return
        samples, passes, seed = context.data.train, ceil(epochs), (recipe.seed + draw) % 2**63
        if passes != epochs:
            count = max(round(len(samples) * epochs / passes), recipe.batch_size)
            samples = samples.shuffled(seed).first(count)
        lr = recipe.lr or rate * recipe.peak_lr(from_scratch=True)
        goal = asdict(self.options) | {budget.name: budget.share for budget in context.budgets}
        goal["plan"] = context.plan and [[row.name, row.filters] for row in context.plan.layers]
        finetune(
            context,
            module,
            goal if draw > 0 else None,  # Conversion is the same whatever is pruned after it.
            samples=samples,
            recipe=replace(recipe, epochs=passes, seed=seed, lr=lr, **changes),
            teacher=teacher,
            extension=extension,
            from_scratch=from_scratch,
        )
