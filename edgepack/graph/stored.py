"""Weights that a graph holds in fewer bits: integers with a scale for each filter, or halves.

The integers are int8, or else wide: an asymmetric 8-bit tensor less its zero point, which is held in int16.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from edgepack.graph.forms import form_of, kind_of, tensor_dtype
from edgepack.graph.graph import INTEGER_ATTRS, Graph, Node
from edgepack.graph.vocabulary import require
from edgepack.nn.integer import HIGH, LOW, SPAN
from edgepack.util.dtype import FLOAT16, FLOAT32, INT8, INT16


def _by_filter(scale: Tensor, weight: Tensor) -> Tensor:
    return scale.reshape(-1, *[1] * (weight.ndim - 1))


@dataclass(frozen=True, eq=False)
class Stored:
    """This holds one factor's weights in int8 or float16, in the shape of the float32 ones."""

    qvalues: Tensor
    scale: Tensor | None = None
    """int8 weights have one float32 scale, not negative, for each entry of axis 0."""

    @classmethod
    def nearest(cls, weight: Tensor, finest: Tensor | None = None) -> "Stored":
        """Round to int8, making each filter's largest weight 127 unless that takes a scale below `finest`."""
        scale = weight.abs().flatten(1).amax(1) / HIGH
        scale = scale if finest is None else scale.maximum(finest)
        qvalues = (weight.double() / _by_filter(scale, weight)).nan_to_num(0, 0, 0)
        return cls(qvalues.round().clamp(-HIGH, HIGH).to(torch.int8), scale)

    @classmethod
    def exactly(cls, weight: Tensor, scale: Tensor) -> "Stored | None":
        """Return the weights in int8, or else wide, if they are exact multiples of these scales."""
        qvalues = (weight / _by_filter(scale.abs(), weight)).nan_to_num(0).round().clamp(-SPAN, SPAN)
        fits = torch.equal(qvalues, qvalues.clamp(LOW, HIGH))
        stored = cls(qvalues.to(torch.int8 if fits else torch.int16), scale.abs())
        return stored if torch.equal(stored.real, weight) else None

    @property
    def real(self) -> Tensor:
        wide = self.qvalues.float()
        return wide if self.scale is None else wide * _by_filter(self.scale.float(), wide)

    def by_role(self, role: str) -> dict[str, Tensor]:
        return {role: self.qvalues} | ({} if self.scale is None else {f"{role}_scale": self.scale})


def int8_parts(qvalues: Tensor) -> list[Tensor]:
    """Return int8 tensors that add up to wide weights. All but the first are nearly all zeros."""
    parts = [qvalues.clamp(-HIGH, HIGH).to(torch.int8)]
    rest = qvalues - parts[0]
    return parts + int8_parts(rest) if rest.any() else parts


def stored_roles(graph: Graph, node: Node) -> list[str]:
    """Return the roles of the node's factors that are stored as integers or halves."""
    kind = kind_of(node.op, node.attrs)
    roles = kind.roles if kind and kind.dtype == FLOAT32 else ()
    return [r for r in roles if graph.tensor_dtype(node.tensors[r]) in (INT8, INT16, FLOAT16)]


def is_halved(graph: Graph, node: Node) -> bool:
    """Return whether the node is a layer whose factors are all float16."""
    types = [graph.tensor_dtype(node.tensors[role]) for role in stored_roles(graph, node)]
    return bool(types) and types == [FLOAT16] * len(form_of(graph, node).roles)


def check_stored(graph: Graph, node: Node) -> None:
    """Raise `Unsupported` unless the node's tensors have types that it can take, and int8 ones scales."""
    stored = stored_roles(graph, node)
    for role, key in node.tensors.items():
        dtype = graph.tensor_dtype(key)
        require(role in stored or dtype == tensor_dtype(node.op, role), f"{key!r} has the wrong type")
        require((dtype in (INT8, INT16)) == (f"{role}_scale" in node.tensors), f"{key!r} has the wrong type")
        if dtype == INT16:
            low, high = graph.tensors[key].aminmax()
            require(role == "weight" and low >= -SPAN and high <= SPAN, f"{key!r} has over nine bits")
        if role.endswith("scale"):
            require(not (graph.tensors[key] < 0).any(), f"{key!r} is negative")
        if role.endswith("_scale") or (stored and role == "bias"):
            require(graph.tensors[key].isfinite().all(), f"{key!r} is not finite")


def real_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a layer's attrs and tensors, by name, into those of the float layer with the same weights."""
    return {
        name: Stored(each, options.get(f"{name}_scale")).real
        if isinstance(each, Tensor) and each.dtype in (torch.int8, torch.int16, torch.float16)
        else each
        for name, each in options.items()
        if name not in INTEGER_ATTRS and not name.endswith("_scale")
    }


def describe(node: Node) -> str:
    return json.dumps([node.op, node.attrs, list(node.tensors)])


def described(description: str, tensors: Sequence[Tensor]) -> tuple[str, dict[str, Any], dict[str, Tensor]]:
    """Return the operator, attrs and tensors. Halves travel as int16, which `module.float()` leaves alone."""
    op, attrs, roles = json.loads(description)
    if not kind_of(op, attrs):
        raise ValueError(f"{op!r:.40} is not a weighted layer")
    found = dict(zip(roles, tensors, strict=True))
    halves = (
        role for role, each in found.items() if each.dtype == torch.int16 and f"{role}_scale" not in found
    )
    return op, attrs, found | {role: found[role].view(torch.float16) for role in halves}
