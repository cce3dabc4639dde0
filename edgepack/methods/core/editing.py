"""Modules from edited graphs. A graph holds only bits and scales, so the latent weights travel beside it."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from edgepack.graph.counts import weighted_nodes
from edgepack.graph.graph import Graph
from edgepack.models.latents import latent_weights, restore
from edgepack.models.model import Model
from edgepack.models.rebuild import RebuiltModule, model_from_graph


def rebuilt(model: Model, graph: Graph, latents: Mapping[str, Tensor]) -> Model:
    """The model with this graph. `latents`, by layer, have the graph's signs, and are given its scales."""
    module = RebuiltModule(graph)
    restore(module, latents)
    return model.with_module(module)


def editable(model: Model) -> tuple[Model, dict[str, str]]:
    """A copy in which every layer is a plain submodule named as in its graph, and each layer's new name.

    Names change only where they have to, as for a layer inside another.
    """
    copy = model_from_graph(model.graph, model.name, model.random_weights, model.preprocessing)
    pairs = zip(weighted_nodes(model.graph), weighted_nodes(copy.graph), strict=True)
    names = {old.layer: new.layer for old, new in pairs}
    latents = {names[name]: weight for name, weight in latent_weights(model.module).items() if name in names}
    restore(copy.module, latents)
    return copy, names


@torch.no_grad()
def set_statistics(module: nn.Module, parts: Iterable[nn.Module], inputs: Sequence[Tensor]) -> None:
    """Give the batch norms among `parts` the statistics of one batch. The module is in eval mode."""
    momenta = {part: part.momentum for part in parts if isinstance(part, _BatchNorm)}
    for norm in momenta:
        norm.train().momentum = 1.0
    if momenta:
        module(*inputs)
    for norm, momentum in momenta.items():
        norm.eval().momentum = momentum
