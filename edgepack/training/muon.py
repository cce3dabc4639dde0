"""Implement Muon (Jordan et al., 2024) for convolutions, which `torch.optim.Muon` does not take."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """Muon is Nesterov momentum whose every update, as an `[out, rest]` matrix, has singular values near 1.

    With `relative`, they are near those of the weight as first seen. The learning rate is then a share of
    each weight, which suits trained models: their scales differ a hundredfold with how they were trained.
    """

    def __init__(
        self, groups: Iterable[Any], lr: float = 0.0, weight_decay: float = 0.0, relative: bool = False
    ) -> None:
        super().__init__(
            groups, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.9, "relative": relative}
        )

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["velocity"] = torch.zeros_like(weight)
                    typical = float(weight.norm()) / min(weight.flatten(1).shape) ** 0.5
                    state["scale"] = max(typical, 0.01) if group["relative"] else 1.0
                velocity = state["velocity"]
                velocity.mul_(group["momentum"]).add_(weight.grad)
                direction = weight.grad.add(velocity, alpha=group["momentum"])
                update = orthogonalise(direction.flatten(1)).reshape(weight.shape)
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(
                    update, alpha=group["lr"] * state["scale"]
                )


def orthogonalise(matrix: Tensor) -> Tensor:
    """Return roughly `U V^T`, by five Newton-Schulz steps that send (0, 1] to about [0.7, 1.2]."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x
