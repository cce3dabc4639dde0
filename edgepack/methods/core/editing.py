"""Make the module that a method works on and gives back: the user's own, or one rebuilt from a graph."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from edgepack.graph.counts import weighted_nodes
from edgepack.graph.graph import Graph
from edgepack.graph.integer.form import is_quantised
from edgepack.graph.integer.unrounding import unrounded
from edgepack.graph.patterns import without_focus
from edgepack.methods.fitting.synthesis import takes_any_batch
from edgepack.methods.layers import NEGLIGIBLE, Layer, excluded_names, list_layers
from edgepack.models.latents import latent_weights, restore
from edgepack.models.model import Model
from edgepack.models.rebuild import RebuiltModule, model_from_graph
from edgepack.tasks.task import tensors_of
from edgepack.util.progress import note


def rebuilt(model: Model, graph: Graph, latents: Mapping[str, Tensor] | None = None) -> Model:
    """Give the model another graph, which holds only the bits and scales of binary layers.

    Their `latents`, by default the model's own, have the graph's signs, and are given its scales.
    """
    module = RebuiltModule(graph)
    restore(module, latent_weights(model.module) if latents is None else latents)
    return model.with_module(module)


def with_real_numbers(model: Model) -> Model:
    """Return the float network of a model that is quantised, and any other model as it is."""
    if not is_quantised(model.graph):
        return model
    note(f"{model.name} is quantised, so the work starts from its weights in float32.")
    return rebuilt(model, unrounded(model.graph))


def editable(model: Model, layers: Sequence[Layer] = ()) -> tuple[Model, list[Layer]]:
    """Make a copy in which every layer is a plain submodule, and list its layers, with the same excluded.

    Names change only where they have to, as for a layer inside another.
    """
    result = model_from_graph(
        without_focus(model.graph), model.name, model.random_weights, model.preprocessing
    )
    pairs = zip(weighted_nodes(model.graph), weighted_nodes(result.graph), strict=True)
    names = {old.layer: new.layer for old, new in pairs}
    latents = {names[name]: weight for name, weight in latent_weights(model.module).items() if name in names}
    restore(result.module, latents)
    return result, list_layers(result, [names[name] for name in excluded_names(layers)])


def accessible(
    model: Model, exclude: str | Sequence[str], *, needs_batches: bool
) -> tuple[Model, list[Layer]]:
    """Return the model to work on and its layers.

    It is rebuilt if that frees layers that matter, such as a `Conv1d` or a call of `F.conv2d`, or lets it run
    on batches. Otherwise the result keeps the user's class.
    """
    layers = list_layers(model, exclude)
    stuck = needs_batches and not takes_any_batch(model)
    if not stuck and all(layer.obstacle in (None, "excluded", "already compressed") for layer in layers):
        return model, layers
    other, its_layers = editable(model, layers)

    def free_share(own: list[Layer], cost: str) -> float:
        total = sum(getattr(layer, cost) for layer in own) or 1
        return sum(getattr(layer, cost) for layer in own if not layer.obstacle) / total

    freed = max(free_share(its_layers, cost) - free_share(layers, cost) for cost in ("macs", "weights"))
    if freed <= NEGLIGIBLE and not (stuck and takes_any_batch(other)):
        return model, layers
    arranged_like(model, other.module)
    return other, its_layers


def arranged_like(model: Model, module: nn.Module) -> nn.Module:
    """Make a module that was rebuilt from the model's graph return its outputs as the model does."""
    with torch.no_grad():
        outputs = model.module(*map(torch.zeros, model.input_shapes))
    if not isinstance(outputs, Tensor):
        module.register_forward_hook(_Arranged(tree_map_only(Tensor, lambda _: torch.empty(0), outputs)))
    return module


@dataclass
class _Arranged:
    """This puts a rebuilt module's outputs back in the dict or nested sequence that the original returns."""

    template: Any

    def __call__(self, module: nn.Module, inputs: Any, outputs: Any) -> Any:
        tensors = iter(tensors_of(outputs))
        return tree_map_only(Tensor, lambda _: next(tensors), self.template)


def norm_statistics(model: Model) -> dict[str, str]:
    """Map the graph's key of each batch norm's mean and variance to its name in the module's `state_dict`."""
    graph, state = model.graph, model.module.state_dict()
    return {
        key: path
        for node in graph.nodes
        for role, key in node.tensors.items()
        if role.startswith("running_") and (path := f"{node.layer}.{role}") in state
    }


def written_back(model: Model, graph: Graph, layers: Mapping[str, nn.Module]) -> nn.Module:
    """Copy the model's own module, with these layers exchanged and the batch norms' statistics of `graph`."""
    memo: dict[int, Any] = {id(model.module.get_submodule(name)): new for name, new in layers.items()}
    module = copy.deepcopy(model.module, memo).eval()
    state = module.state_dict()
    for key, path in norm_statistics(model).items():
        state[path].copy_(graph.tensors[key])
    return module
