"""Define the module that recovery trains: a network, and a change to each of some of its weights."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from edgepack.graph.graph import Graph
from edgepack.models.rebuild import RebuiltModule, tensor_paths

_LEAST_SIZE = 0.05
"""A filter or an input counts as at least this share of the median one, so that an empty one can grow."""


class _Change(nn.Module):
    """This is a change to a weight, in units of the typical size of each entry.

    Folded norms and factorisations leave filters whose sizes differ a hundredfold, and Adam would move them
    all equally far.
    """

    units: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.amounts = nn.Parameter(torch.zeros_like(weight))
        self.register_buffer("units", _typical_sizes(weight.detach()), persistent=False)

    def forward(self, weight: Tensor) -> Tensor:
        return torch.addcmul(weight, self.amounts, self.units)


def _typical_sizes(weight: Tensor) -> Tensor:
    """Return the product of each filter's root mean square and each input's, or for a vector its sizes."""
    if weight.ndim < 2:
        return weight.abs().clamp(min=weight.abs().median())
    sizes = torch.ones(())
    for axis in (0, 1):
        others = [each for each in range(weight.ndim) if each != axis]
        own = (weight / sizes).square().mean(others, keepdim=True).sqrt()
        sizes = sizes * own.clamp(min=_LEAST_SIZE * own.median() + 1e-12)
    return sizes


class Student(nn.Module):
    """The network stays in eval mode, so that dropout is off and batch norms keep their statistics."""

    def __init__(self, graph: Graph, trained: Collection[str]) -> None:
        """`trained` are keys of the graph's tensors."""
        super().__init__()
        self.network = RebuiltModule(graph).requires_grad_(False)
        self.paths = {key: path for key, path in tensor_paths(self.network).items() if key in trained}
        self.changes = nn.ModuleList(_Change(graph.tensors[key]) for key in self.paths)

    def train(self, mode: bool = True) -> "Student":
        return super().train(False)

    def tensors(self) -> dict[str, Tensor]:
        """Return the changed tensors by their keys."""
        pairs = zip(self.paths.items(), self.changes, strict=True)
        return {key: change(self.network.get_parameter(path)) for (key, path), change in pairs}

    def forward(self, *inputs: Tensor) -> Any:
        return functional_call(self.network, {self.paths[k]: x for k, x in self.tensors().items()}, inputs)
