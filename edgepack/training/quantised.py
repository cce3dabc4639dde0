"""Train a quantised module through a fake-quantised copy, since its own layers are fixed.

The copy rounds its weights and activations on the way forward, and passes gradients straight through (Jacob
et al., 2018). Weights, their scales and biases train. The activations' quantisation parameters stay as they
are.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from edgepack.graph.forms import form_of
from edgepack.graph.graph import Graph, Node, Shape
from edgepack.graph.integer.factors import run_factor
from edgepack.graph.overflow import is_within_limit, overflow_groups, within_limit
from edgepack.graph.stored import Stored, stored_roles
from edgepack.models.model import Model
from edgepack.models.rebuild import RebuiltModule, StoredLayer
from edgepack.nn import BinaryConv2d
from edgepack.nn.integer import HIGH, LOW
from edgepack.training.recipe import Recipe

_RATE = 0.05
"""The learning rate is this share of the usual: weights start near their best, and no norm steadies them."""


def is_quantised_module(module: nn.Module) -> bool:
    return any(isinstance(part, StoredLayer) for part in module.modules())


def gentler(recipe: Recipe) -> Recipe:
    """Return the recipe for quantised training: a low rate, and float32, as bfloat16 rounds like int8."""
    precision = "float32" if recipe.precision == "auto" else recipe.precision
    return replace(recipe, lr=recipe.lr or _RATE * recipe.peak_lr(False), precision=precision)


def _fake_quantise(x: Tensor, scale: float, zero: int) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(x.float(), scale, zero, LOW, HIGH)


class _QuantisedWeights(nn.Module):
    """An int8 tensor trains as real numbers from -1 to 1, so that one learning rate suits all its filters."""

    runs: Tensor | None
    low: Tensor
    high: Tensor

    def __init__(self, qvalues: Tensor) -> None:
        super().__init__()
        self.latent, self.dtype = nn.Parameter(qvalues / HIGH), qvalues.dtype
        # Only a weight that starts beyond 127 may stay there, since each such one costs time.
        self.register_buffer("low", qvalues.clamp(max=-HIGH).float(), persistent=False)
        self.register_buffer("high", qvalues.clamp(min=HIGH).float(), persistent=False)
        runs = overflow_groups(qvalues.shape)
        self.register_buffer("runs", runs if is_within_limit(qvalues, runs) else None, persistent=False)

    def rounded(self) -> Tensor:
        qvalues = (self.latent.detach() * HIGH).round().clamp(self.low, self.high)
        return qvalues if self.runs is None else within_limit(qvalues, self.runs)

    def forward(self) -> Tensor:
        self.latent.data.clamp_(self.low / HIGH, self.high / HIGH)  # Else a weight could drift for good.
        return self.rounded() + (self.latent - self.latent.detach()) * HIGH

    def stored(self) -> Tensor:
        return self.rounded().to(self.dtype)


class _Real(nn.Module):
    """A stored layer's tensor that is not int8 trains in units of `unit`, and stays at or above `least`."""

    start: Tensor
    unit: Tensor

    def __init__(self, start: Tensor, unit: Tensor | None = None, least: float = -inf) -> None:
        super().__init__()
        self.dtype, self.least = start.dtype, least
        # Muon moves a matrix by a share of what it holds, so that starts in the parameter.
        fixed = torch.zeros(start.shape) if unit is None else start.float().clone()
        self.register_buffer("start", fixed, persistent=False)
        self.register_buffer("unit", torch.ones(()) if unit is None else unit.clone(), persistent=False)
        self.latent = nn.Parameter(start.float() - self.start)

    def forward(self) -> Tensor:
        return (self.start + self.latent * self.unit).clamp(min=self.least)

    def stored(self) -> Tensor:
        return self().to(self.dtype)


class FakeQuantised(RebuiltModule):
    def __init__(self, model: Model) -> None:
        graph = model.graph
        super().__init__(graph)
        self._graph, self._integer_steps, self._parts = graph, None, dict[str, Any]()
        for node in graph.nodes:
            if stored_roles(graph, node):
                self._parts = _trainable(graph, node) | self._parts
        self.latents_ = nn.ModuleList(self._parts.values())
        binary = (
            (name, part) for name, part in model.module.named_modules() if isinstance(part, BinaryConv2d)
        )
        self.load_state_dict({f"{name}.weight": part.weight for name, part in binary}, strict=False)

    def _run(self, step: Any, operands: list[Tensor], shape: Shape) -> Tensor:
        node, graph = step.node, self._graph
        if node.op == "quantise":
            return _fake_quantise(operands[0], node.attrs["scale"], node.attrs["zero"])
        if not stored_roles(graph, node):
            return super()._run(step, operands, shape)
        form, x = form_of(graph, node), operands[0]
        for factor in form.factors:
            weight, is_last = self._parts[node.tensors[factor.role]](), factor.role == form.factors[-1].role
            if scale := node.tensors.get(f"{factor.role}_scale"):
                weight = weight * self._parts[scale]().view(-1, *[1] * (weight.ndim - 1))
            bias = self._parts[node.tensors["bias"]]() if is_last and "bias" in node.tensors else None
            x = run_factor(form, factor, x, weight, bias)
            if "middle" in node.attrs and not is_last:
                x = _fake_quantise(x, *node.attrs["middle"])
        return x

    def _scale_of(self, key: str) -> str:
        pairs = ((node, role) for node in self._graph.nodes for role in node.tensors)
        return next(node.tensors[f"{role}_scale"] for node, role in pairs if node.tensors[role] == key)

    def pinned(self, key: str) -> tuple[Tensor, Tensor]:
        """Freeze an int8 tensor's scales. Return its parameter, and each filter's real weight for a 1."""
        scale = self._parts[self._scale_of(key)].requires_grad_(False)
        return self._parts[key].latent, scale() * HIGH

    @torch.no_grad()
    def fixed(self, exact: Mapping[str, Stored] | None = None) -> nn.Module:
        """Return the quantised module with the current weights, or for the keys of `exact` with those."""
        stored = {key: part.stored().contiguous() for key, part in self._parts.items()}
        for key, own in (exact or {}).items():
            stored[key], stored[self._scale_of(key)] = own.qvalues, own.scale
        module = RebuiltModule(replace(self._graph, tensors=self._graph.tensors | stored))
        module.load_state_dict(self.state_dict(), strict=False)
        return module


def _trainable(graph: Graph, node: Node) -> dict[str, nn.Module]:
    """Return a trainable module for each tensor of a stored layer, by the tensor's key."""
    parts: dict[str, nn.Module] = {}
    tensors, unit = {role: graph.tensors[key] for role, key in node.tensors.items()}, None
    for role in form_of(graph, node).roles:
        if (scale := tensors.get(f"{role}_scale")) is None:
            parts[role] = _Real(tensors[role])
        else:
            parts[role], parts[f"{role}_scale"] = _QuantisedWeights(tensors[role]), _Real(scale, scale, 0)
            unit = scale * HIGH
    if "bias" in tensors:  # It moves as a weight on an input of 1 would.
        parts["bias"] = _Real(tensors["bias"], unit)
    return {node.tensors[role]: part for role, part in parts.items()}
