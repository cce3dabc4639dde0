"""Recover a compressed model within a time, and keep the result only if it gains."""

from edgepack.methods.core.context import Context
from edgepack.methods.layers import excluded_names
from edgepack.methods.recovery.distilling import distilled
from edgepack.models.model import Model
from edgepack.models.rebuild import with_graph
from edgepack.training.deadline import Deadline
from edgepack.training.evaluation import Comparison, Evaluator
from edgepack.util.progress import note

_MARGIN = 1.5
"""The check after training gets this many times as long as the one before it took."""


def recovered(
    context: Context, model: Model, teacher: Model, steering: Evaluator, minutes: float
) -> Model | None:
    """Return the model with the teacher's features distilled into it, or None if that gains nothing."""
    assert context.data
    deadline = Deadline(minutes, "Recovering")
    before = steering(model.module)
    deadline.reserve(_MARGIN * deadline.spent)
    graph = distilled(
        model.graph,
        teacher.graph,
        context.data.train,
        context.recipe,
        context.task,
        deadline,
        frozen=excluded_names(context.layers),
        device=context.device,
        checkpoint=context.checkpoint,
    )
    if graph is None:
        return None
    result = with_graph(model, graph)
    gains = _gains(before, after := steering(result.module))
    note(
        f"On {len(steering.samples):,} steering examples, its distance from the original went from "
        f"{before.distance:.3g} to {after.distance:.3g}, so the recovery is {'kept' if gains else 'undone'}."
    )
    return result if gains else None


def _gains(before: Comparison, after: Comparison) -> bool:
    """Go by how far the answers moved, which is far less noisy than the score, unless that clearly fell."""
    return after.distance < before.distance and after.score.drop_from(before.score).low <= 0
