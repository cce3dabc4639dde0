"""How much rounding each weight tensor moves the network's output."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from edgepack.data.samples import Samples
from edgepack.graph.packed import dct, kernel_of
from edgepack.methods.dct.weights import Weight
from edgepack.methods.fitting.moments import Moments, collect_moments, projections
from edgepack.methods.fitting.rounding import Feedback
from edgepack.tasks.task import Task


@dataclass(frozen=True)
class Sensitivity:
    cost: float
    """The squared error that a rounding error of 1 in one coefficient causes."""
    feedback: Feedback | None = None


def from_weights(module: nn.Module, weights: Sequence[Weight]) -> dict[Weight, Sensitivity]:
    """Without data, every layer's relative error counts the same."""
    energies = {
        weight: float(module.get_parameter(weight.path).detach().square().sum()) for weight in weights
    }
    return {weight: Sensitivity(1 / energy if energy else 1.0) for weight, energy in energies.items()}


def from_data(
    module: nn.Module, task: Task, weights: Sequence[Weight], samples: Samples, seed: int
) -> dict[Weight, Sensitivity]:
    keys = {
        weight: (weight.owner, "fc" if len(weight.shape) == 2 else "channel")
        for weight in weights
        if weight.owner
    }
    moments = collect_moments(module, task, keys.values(), samples, seed) if keys else {}
    found = {weight: _from_moments(weight, moments.pop(key)) for weight, key in keys.items()}
    if others := [weight for weight in weights if weight not in found]:
        found |= _from_gradients(module, task, others, samples, seed)
    return found


def _from_moments(weight: Weight, moments: Moments) -> Sensitivity:
    """K-FAC, as in `moments`, with the inputs' moment taken into the frequency domain."""
    gradients, inputs = moments.gradients.sum, moments.inputs.sum / moments.inputs.count
    gain = (
        float((gradients.diagonal(dim1=1, dim2=2) if gradients.ndim == 3 else gradients).mean())
        / moments.images
    )
    if inputs.ndim == 2:  # So wide that only the diagonal was kept.
        return Sensitivity(gain * float(inputs.mean()))
    for _ in range(2):
        inputs = dct(inputs.reshape(-1, *kernel_of(weight.shape))).reshape(inputs.shape).mT
    feedback = Feedback.of(inputs, moments.inputs.seen)
    return Sensitivity(gain * feedback.variance, feedback)


def _from_gradients(
    module: nn.Module, task: Task, weights: Sequence[Weight], samples: Samples, seed: int
) -> dict[Weight, Sensitivity]:
    """For a weight with no layer of its own to watch: the mean squared gradient of a random projection."""
    module = copy.deepcopy(module)
    parameters = [module.get_parameter(weight.path).requires_grad_() for weight in weights]
    sums = torch.zeros(len(weights))
    for projection, _ in projections(module, task, samples, seed, "Measuring gradients"):
        gradients = torch.autograd.grad(projection, parameters, materialize_grads=True)
        sums += torch.stack([gradient.square().mean() for gradient in gradients])
    return {
        weight: Sensitivity(total / len(samples))
        for weight, total in zip(weights, sums.tolist(), strict=True)
    }
