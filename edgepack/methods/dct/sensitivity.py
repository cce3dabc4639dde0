"""Estimate how much rounding each weight tensor moves the network's output."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from edgepack.graph.graph import Graph
from edgepack.graph.packed import dct, kernel_of
from edgepack.methods.dct.weights import Weight
from edgepack.methods.fitting.batches import Calibration
from edgepack.methods.fitting.moments import Moment, Moments, collect_moments
from edgepack.methods.fitting.rounding import Feedback
from edgepack.tasks.task import Task


@dataclass(frozen=True)
class Sensitivity:
    cost: float
    """A rounding error of 1 in one coefficient causes this squared error."""
    feedback: Feedback | None = None


def sensitivities(
    graph: Graph, task: Task, weights: Sequence[Weight], inputs: Calibration | None
) -> dict[Weight, Sensitivity]:
    """Estimate each weight's. Without inputs, every layer's relative error counts the same."""
    if not inputs:
        return {w: Sensitivity(1 / (float(graph.tensors[w.path].square().sum()) or 1)) for w in weights}
    moments = collect_moments(graph, task, [(w.path, False) for w in weights if w.has_moments], inputs)
    found = {w: _from_moments(w, moments.pop((w.path, False))) for w in weights if w.has_moments}
    if others := [weight for weight in weights if weight not in found]:
        found |= _from_gradients(inputs.prepared(graph), task, others, inputs)
    return found


def _from_moments(weight: Weight, moments: Moments) -> Sensitivity:
    """Apply K-FAC, as in `moments`, with the inputs' moment taken into the frequency domain."""
    gain, inputs = float(moments.gradients.diagonal.mean()), moments.inputs.matrix
    if inputs.ndim == 2:  # So wide that only the diagonal was kept.
        return Sensitivity(gain * float(inputs.mean()))
    for _ in range(2):
        inputs = dct(inputs.reshape(-1, *kernel_of(weight.shape))).reshape(inputs.shape).mT
    feedback = Feedback.of(Moment(inputs, moments.inputs.count))
    return Sensitivity(gain * feedback.variance, feedback)


def _from_gradients(
    graph: Graph, task: Task, weights: Sequence[Weight], inputs: Calibration
) -> dict[Weight, Sensitivity]:
    """Take the mean squared gradient of a random projection. The graph is a prepared one."""
    squares: dict[Weight, list[Tensor]] = {weight: [] for weight in weights}
    for weight, own in squares.items():
        tensor = graph.tensors[weight.path] = graph.tensors[weight.path].detach().requires_grad_()
        tensor.register_hook(lambda gradient, own=own: own.append(gradient.square().mean()))
    inputs.observe(graph, "Measuring gradients", lambda name, x: None, task.projection)
    return {weight: Sensitivity(float(sum(own)) / len(inputs)) for weight, own in squares.items()}
