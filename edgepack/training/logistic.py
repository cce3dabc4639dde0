"""Fit a classifier's last layer to fixed features by logistic regression."""

import torch
import torch.nn.functional as F
from torch import Tensor

_PENALTIES = (100.0, 10.0, 1.0, 0.1)
"""These L2 penalties are set against the summed loss, for features of variance 1. The second is usual."""

Linear = tuple[Tensor, Tensor]
"""A linear layer is its weight `[classes, features]` and its bias."""


def best_regression(
    x: Tensor, y: Tensor, count: int, check_x: Tensor, check_y: Tensor
) -> tuple[Linear, float]:
    """Return a fitted layer and its penalty, which is lowered for as long as the loss on `check_x` falls."""
    best: tuple[float, Linear, float] | None = None
    for penalty in _PENALTIES if len(check_y) else _PENALTIES[1:2]:
        layer = logistic_regression(x, y, count, penalty, best and best[1])
        loss = float(F.cross_entropy(F.linear(check_x, *layer), check_y, reduction="sum"))
        if best and not loss < best[0]:
            break
        best = loss, layer, penalty
    assert best
    return best[1:]


@torch.enable_grad()
def logistic_regression(
    x: Tensor, y: Tensor, count: int, penalty: float, start: Linear | None = None
) -> Linear:
    """Return the layer that minimises the summed cross-entropy plus `penalty / 2` times its squared weights.

    The weights are penalised as those of features whose mean variance is 1.
    """
    mean = x.mean(0)
    scale = float((x - mean).square().mean().sqrt().clamp(min=1e-12))
    x = (x - mean).div_(scale)
    weight, bias = start or (torch.zeros(count, x.shape[1]), torch.zeros(count))
    weight, bias = (weight * scale).requires_grad_(), (bias + weight @ mean).requires_grad_()
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=150, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = F.cross_entropy(F.linear(x, weight, bias), y) + penalty / (2 * len(x)) * weight.square().sum()
        total.backward()
        return total.detach()

    optimizer.step(loss)
    return weight.detach() / scale, (bias - weight @ mean / scale).detach()
