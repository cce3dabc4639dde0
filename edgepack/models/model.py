"""Hold a module together with what edgepack needs to know about it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import nn

from edgepack.formats.accuracy import AccuracyLoss
from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import Graph, Shape
from edgepack.util.digests import array_digest, digest

_ORIGIN = "_edgepack_origin"


@dataclass
class Model:
    module: nn.Module
    input_shapes: list[Shape]
    name: str = "model"
    random_weights: bool = False
    preprocessing: Preprocessing | None = None
    losses: tuple[AccuracyLoss, ...] = ()
    """These are what each compression cost, the earliest first. Any change to the answers clears them."""

    def __post_init__(self) -> None:
        self.input_shapes = [tuple(shape) for shape in self.input_shapes]

    @cached_property
    def graph(self) -> Graph:
        """Return the module's graph as it was on first use. After changing the module, use `with_module`."""
        from edgepack.importers.capture import capture
        from edgepack.models.coding import with_packing

        return with_packing(capture(self.module, self.input_shapes), self.module)

    def with_module(self, module: nn.Module, **changes: Any) -> Model:
        """Return this model with another module, or one trained since, and with any other fields changed."""
        model = replace(self, module=module, **changes)
        model.labelled_module()
        return model

    def labelled_module(self) -> nn.Module:
        """Attach the other fields to the module, so that `save` or `deploy` finds them again, and return it.

        They are plain data, so the module can still be pickled and opened without edgepack.
        """
        vars(self.module)[_ORIGIN] = {
            "input_shapes": self.input_shapes,
            "name": self.name,
            "random_fingerprint": fingerprint(self.module) if self.random_weights else None,
            "preprocessing": self.preprocessing and self.preprocessing.model_dump(),
            "losses": [loss.model_dump() for loss in self.losses],
            "scored_fingerprint": fingerprint(self.module) if self.losses else None,
        }
        return self.module

    @classmethod
    def of(cls, module: nn.Module) -> Model:
        """Return the model that `labelled_module` came from. Any other module gets no input shapes."""
        origin = vars(module).get(_ORIGIN)
        if origin is None:
            return cls(module, [], type(module).__name__)
        # Weights stop being random once the user has trained them or loaded others.
        recorded = origin["random_fingerprint"]
        random_weights = recorded is not None and recorded == fingerprint(module)
        preprocessing = origin["preprocessing"] and Preprocessing(**origin["preprocessing"])
        is_as_scored = origin.get("losses") and origin["scored_fingerprint"] == fingerprint(module)
        losses = tuple(map(AccuracyLoss.model_validate, origin["losses"])) if is_as_scored else ()
        return cls(module, origin["input_shapes"], origin["name"], random_weights, preprocessing, losses)


def fingerprint(module: nn.Module) -> list[list[float]]:
    """Return the first four values of each parameter, which tell whether the weights were changed."""
    ready = (parameter for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))
    return [parameter.detach().flatten()[:4].tolist() for parameter in ready]


def model_digest(model: Model, *, weights: bool = True) -> str:
    graph = model.graph
    contents = [array_digest(tensor.numpy(force=True)) for tensor in graph.tensors.values() if weights]
    return digest(graph.nodes, model.input_shapes, model.preprocessing, contents)
