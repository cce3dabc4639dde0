"""Carry out a method's training runs, each with a checkpoint of its own."""

from typing import Any

from torch import nn

from edgepack.methods.core.context import Context
from edgepack.training.checkpoint import numbered
from edgepack.training.loop import fit


def finetune(context: Context, module: nn.Module, settings: Any = None, **changes: Any) -> None:
    """Train in place for the recipe's epochs, if any, with the original as the teacher.

    A checkpoint is resumed only if it has the same `settings`. `changes` replace arguments of `fit`.
    """
    if not (context.data and changes.setdefault("recipe", context.recipe).epochs):
        return
    context.trainings += 1
    checkpoint = context.checkpoint and numbered(context.checkpoint, context.trainings)
    arguments = {"samples": context.data.train, "teacher": context.model.module} | changes
    fixed = {"task": context.task, "loss": context.loss, "device": context.device, "checkpoint": checkpoint}
    fit(module, context=settings, **arguments, **fixed)  # type: ignore[arg-type]
