"""The module that a method works on: the user's own, or one rebuilt from its graph as an .epk's is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from edgepack.methods.core.editing import editable
from edgepack.methods.layers import NEGLIGIBLE, Layer, list_layers
from edgepack.models.model import Model
from edgepack.tasks.task import tensors_of
from edgepack.training.data import example_shapes
from edgepack.util.errors import EdgepackError


def takes_any_batch(model: Model) -> bool:
    """Whether the model gives one output for each example, however many there are."""
    try:
        return bool(example_shapes(model)[0])
    except EdgepackError:
        return False


def accessible(model: Model, exclude: Sequence[str], *, needs_batches: bool) -> tuple[Model, list[Layer]]:
    """The model and its layers. It is rebuilt if that frees layers that matter, such as a `Conv1d` or a call
    of `F.conv2d`, or lets it run on calibration batches; otherwise the result keeps the user's class."""
    layers = list_layers(model, exclude)
    stuck = needs_batches and not takes_any_batch(model)
    if not stuck and all(layer.obstacle in (None, "excluded", "already compressed") for layer in layers):
        return model, layers
    copy, names = editable(model)
    rebuilt = list_layers(copy, [names[layer.name] for layer in layers if layer.obstacle == "excluded"])
    free = {layer.name for layer in rebuilt if not layer.obstacle}
    freed = [layer for layer in layers if layer.obstacle and names[layer.name] in free]
    matters = any(
        sum(getattr(layer, cost) for layer in freed)
        > NEGLIGIBLE * sum(getattr(layer, cost) for layer in layers)
        for cost in ("macs", "weights")
    )
    if not matters and not (stuck and takes_any_batch(copy)):
        return model, layers
    arranged_like(model, copy.module)
    return copy, rebuilt


def arranged_like(model: Model, module: nn.Module) -> nn.Module:
    """A module that was rebuilt from the model's graph, made to return its outputs as the model does."""
    with torch.no_grad():
        outputs = model.module(*map(torch.zeros, model.input_shapes))
    if not isinstance(outputs, Tensor):
        module.register_forward_hook(_Arranged(tree_map_only(Tensor, lambda _: torch.empty(0), outputs)))
    return module


@dataclass
class _Arranged:
    """Puts a rebuilt module's outputs back in the dict or nested sequence that the original returns."""

    template: Any

    def __call__(self, module: nn.Module, inputs: Any, outputs: Any) -> Any:
        tensors = iter(tensors_of(outputs))
        return tree_map_only(Tensor, lambda _: next(tensors), self.template)
