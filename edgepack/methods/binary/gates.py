"""Train the subsidiary network: a learned gate for each filter (Xu et al., CVPR 2019).

A closed filter's zeros would pass the next batch norm and sign, and arrive as a constant +-1. So a gate acts
where its channel is read: after the sign of a binary layer, and at the input of a real one. That silences the
channel whatever its maker does, and so the gated network computes just what the pruned one will.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from edgepack.methods.binary.retraining import Held, Runs, parts_below
from edgepack.methods.search.channels import Channels, Group
from edgepack.models.model import Model
from edgepack.nn import BinaryConv2d
from edgepack.nn.functional import sign
from edgepack.training.loop import Extension

_RATE, _START = 1e-3, 1e-5


class Gates(Extension):
    """The gates are G = (sign(M) + 1) / 2 for the channels of some groups. All other channels are open.

    With `prices`, each open gate adds its price to the loss. With `closed`, the price is in effect whatever
    keeps that many gates closed: after each step, all of M moves by the same amount.
    """

    numbers: Tensor
    prices: Tensor
    times_open: Tensor
    steps_counted: Tensor

    def __init__(
        self, count: int, numbers: np.ndarray, seed: int, prices: np.ndarray | None = None, closed: int = 0
    ) -> None:
        super().__init__()
        self.count, self.closed = count, closed
        start = torch.rand(len(numbers), generator=torch.Generator().manual_seed(seed))
        self.latent = nn.Parameter((2 * start - 1) * _START)
        self.register_buffer("numbers", torch.from_numpy(numbers))
        self.register_buffer(
            "prices", torch.zeros(len(numbers)) if prices is None else torch.tensor(prices).float()
        )
        self.register_buffer("times_open", torch.zeros(len(numbers)))
        self.register_buffer("steps_counted", torch.zeros(()))
        self._hold_count()

    def gates(self) -> Tensor:
        return (sign(self.latent) + 1) / 2

    def by_channel(self) -> Tensor:
        return self.latent.new_ones(self.count).index_put((self.numbers,), self.gates())

    def parameter_groups(self, module: nn.Module) -> list[dict[str, Any]]:
        return [{"params": [self.latent], "optimizer": "adam", "lr": _RATE, "scheduled": False}]

    def loss(self, module: nn.Module, inputs: Tensor, outputs: Any) -> Tensor:
        return self.gates() @ self.prices

    def after_step(self, module: nn.Module, step: int, total_steps: int) -> None:
        self._hold_count()
        self.latent.clamp_(-1, 1)  # Beyond, no gradient could bring a gate back.
        if 4 * step > total_steps:
            self.times_open += self.gates()
            self.steps_counted += 1

    @torch.no_grad()
    def _hold_count(self) -> None:
        if self.closed:
            self.latent.sub_(self.latent.sort().values[self.closed - 1 : self.closed + 1].mean())

    def openness(self) -> np.ndarray:
        """Return the share of the steps, after the first quarter, for which each gate was open.

        Gates near the margin open and close all the time, so their last state would be a matter of chance.
        """
        return (self.times_open / self.steps_counted).double().numpy()


class _GatedReader(nn.Module):
    channels: Tensor

    def __init__(self, layer: nn.Module, channels: np.ndarray, gates: Callable[[], Tensor]) -> None:
        super().__init__()
        self.layer, self.gates = layer, gates
        self.register_buffer("channels", torch.from_numpy(channels))

    def forward(self, x: Tensor) -> Tensor:
        gates = self.gates()[self.channels].view(-1, *[1] * (x.ndim - 2))
        if isinstance(self.layer, BinaryConv2d):
            return self.layer.convolve(x, self.layer.effective_weight() * gates)
        return self.layer(x * gates.to(x.dtype))


def gated(model: Model, channels: Channels, gates: Gates) -> Model:
    """Make a frozen copy of the model that obeys the gates."""
    module = copy.deepcopy(model.module).requires_grad_(False)
    for name, read in channels.readers.items():
        if np.isin(read, gates.numbers.numpy()).any():
            module.set_submodule(name, _GatedReader(module.get_submodule(name), read, gates.by_channel))
    result = copy.copy(model)
    result.module, result.graph = module, channels.graph
    return result


def learn_gates(
    runs: Runs,
    model: Model,
    channels: Channels,
    groups: Sequence[Group],
    teacher: Model,
    stage: int,
    closed: int = 0,
) -> np.ndarray:
    """Return how open each channel's gate was, from 0 to 1. Without `closed`, alpha is the price."""
    options = runs.options
    numbers = np.concatenate([group.channels for group in groups])
    prices = None
    if not closed:
        # The paper's norm is over G broadcast to the weights: each filter counts for all that it holds.
        weights = np.zeros(channels.count)
        for name in channels.binary:
            np.add.at(weights, channels.makers[name], model.module.get_parameter(f"{name}.weight")[0].numel())
        # The loop's loss is (CE + beta * distillation) / (1 + beta).
        prices = weights[numbers] * (options.alpha or 0.0) / (1 + options.beta)
    gates = Gates(channels.count, numbers, runs.context.recipe.seed, prices, closed)
    student = gated(model, channels, gates)
    # Batch norms above the gates use each batch's statistics, as retraining will: a filter is then judged by
    # what it says, and not by the shift in the mean that its absence causes. The copy takes the drift.
    below = parts_below(student, groups[0].layers)
    still = [part for part in below if not isinstance(part, BinaryConv2d)]
    still += [part for part in student.module.modules() if isinstance(part, _DropoutNd)]
    runs.fit(
        Held(student.module, still),
        options.gate_epochs,
        2 * stage + 1,
        teacher.module,
        extension=gates,
        distill=options.beta / (1 + options.beta),
        temperature=1.0,
    )
    openness = np.ones(channels.count)
    # M breaks ties, as between gates that never closed.
    openness[numbers] = gates.openness() + 1e-6 * gates.latent.detach().double().numpy()
    return openness
