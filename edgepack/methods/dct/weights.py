"""Find the weight tensors of a model that can be packed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from edgepack.graph.graph import Graph, Shape
from edgepack.graph.packed import SPARSE_SIDE, dct, kernel_of
from edgepack.methods.layers import Layer, excluded_names
from edgepack.models.model import Model
from edgepack.util.errors import EdgepackError

_ROLES = ("weight", "first", "second", "basis", "coefficients")


@dataclass(frozen=True, eq=False)
class Weight:
    name: str
    """The plan uses the layer's name, with the role after it where a layer has several weights."""
    layer: Layer
    path: str
    """The parameter's path is also its key in the graph."""
    shape: Shape
    """The shape is that in the graph, where every convolution has two spatial axes."""
    has_moments: bool
    """The filters of a basis or of a transposed layer have none."""

    @property
    def runs_sparse(self) -> bool:
        """Tell whether the frequency-domain kernel takes its layer."""
        node = self.layer.nodes[0]
        plain = node.op == "conv2d" and {
            node.attrs["groups"],
            *node.attrs["stride"],
            *node.attrs["dilation"],
        } == {1}
        return plain and 1 < max(self.shape[2:]) <= SPARSE_SIDE and not self.layer.reads_input

    def kernels(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self.shape[0], -1, *kernel_of(self.shape))

    def coefficients(self, graph: Graph) -> Tensor:
        """Transform its kernels, into `[outputs, inputs, kh, kw]`."""
        return dct(self.kernels(graph.tensors[self.path]))


def find_weights(model: Model, layers: Sequence[Layer]) -> tuple[list[Weight], dict[str, str]]:
    """List each weight once, however many layers share it, and say why each other layer stays as it is."""
    parameters = dict(model.module.named_parameters(remove_duplicate=False))
    reasons = dict.fromkeys(excluded_names(layers), "excluded")
    seen = {key for layer in layers if layer.name in reasons for key in layer.nodes[0].tensors.values()}
    found = []
    for layer in layers:
        node = layer.nodes[0]
        if node.op == "binary_conv2d":
            raise EdgepackError(
                f"{layer.name} is binary and already takes one bit a weight, which DCT packing cannot "
                "improve on; pack the float network instead"
            )
        for role, key in node.tensors.items():
            if role not in _ROLES or key in seen:
                continue
            seen.add(key)
            tensor = model.graph.tensors[key]
            if not tensor.isfinite().all():
                raise EdgepackError(f"{layer.name} has NaN or infinite weights; check the checkpoint")
            if key not in parameters or not torch.equal(parameters[key].flatten(), tensor.flatten()):
                reasons[layer.name] = "its weight is computed, or is no parameter"
                continue
            name = layer.name if role == "weight" else f"{layer.name}.{role}"
            has_moments = bool(layer.forms) and role != "basis"
            found.append(Weight(name, layer, key, tuple(tensor.shape), has_moments))
        reasons.setdefault(layer.name, "shares another layer's weight" if node.tensors else "has no weight")
    return found, reasons
