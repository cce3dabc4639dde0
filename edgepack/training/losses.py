"""The default task loss and the distillation loss."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from edgepack.training.balance import is_class_scores, parts
from edgepack.training.samples import is_class_index
from edgepack.util.errors import EdgepackError

Loss = Callable[[Any, Tensor], Tensor]
"""From a batch's outputs and targets to their mean loss."""

IGNORED = -100
"""PyTorch's mark for a target that does not count."""


def tensors_of(outputs: Any) -> list[Tensor]:
    """A model's outputs as a list, whether it returns a tensor, a sequence or a dict."""
    if isinstance(outputs, Tensor):
        return [outputs]
    parts = outputs.values() if isinstance(outputs, dict) else outputs
    return [tensor for part in parts if part is not None for tensor in tensors_of(part)]


def task_loss(outputs: Any, targets: Tensor) -> Tensor:
    """Cross-entropy for class indices (one an image, or one a pixel), mean squared error for real targets."""
    output = tensors_of(outputs)[0].float()
    if is_class_index(targets) and is_class_scores(output):
        output = output.flatten(1)
    if targets.is_floating_point():
        if output.squeeze().shape == targets.squeeze().shape:
            return F.mse_loss(output, targets.reshape(output.shape))
    elif output.ndim >= 2 and output.shape[1] > 1 and targets.shape == output[:, 0].shape:
        labels = targets[targets != IGNORED]
        if len(labels) and not 0 <= labels.min() <= labels.max() < output.shape[1]:
            raise EdgepackError(
                f"the data has labels from {int(labels.min())} to {int(labels.max())}, but the model has "
                f"{output.shape[1]} outputs; number the classes from 0 to {output.shape[1] - 1}"
            )
        return F.cross_entropy(output, targets)
    raise EdgepackError(
        f"targets of shape {list(targets.shape[1:])} and type {targets.dtype} do not fit the model's "
        f"output of shape {list(output.shape[1:])}; give class indices or real targets of the output's "
        "shape, or pass your own loss and metric in Python"
    )


def distillation_loss(student: Any, teacher: Any, temperature: float, targets: Tensor | None) -> Tensor:
    """Hinton's softened KL divergence for class scores, mean squared error for any other output.

    Where there are several kinds of output, each error is relative to the size of its own.
    The teacher has no say on an example that it gets wrong, so it cannot hold the student back on data
    unlike its own.
    """
    terms: list[Tensor] = []
    outputs = tensors_of(student)
    for ours, theirs in zip(outputs, tensors_of(teacher), strict=True):
        ours, theirs = ours.float(), theirs.float()
        if is_class_scores(ours) and (targets is None or is_class_index(targets)):
            ours, theirs = (F.log_softmax(scores.flatten(1) / temperature, 1) for scores in (ours, theirs))
            divergence = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(1)
            if targets is not None and not terms:
                divergence = divergence * (theirs.argmax(1) == targets)
            # The square keeps the gradient's size independent of the temperature.
            terms.append(divergence.mean() * temperature**2)
        elif len(kinds := parts([ours], [theirs])) == len(outputs) == 1 or is_class_scores(ours):
            terms.append(F.mse_loss(ours, theirs))
        else:
            terms += [F.mse_loss(a, b) / b.square().mean().clamp(min=1e-20) for a, b in kinds]
    return torch.stack(terms).sum()
