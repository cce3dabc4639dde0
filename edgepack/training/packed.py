"""Train a DCT-packed model so that it stays packed, with the same quantisation steps, centres and zeros."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from edgepack.graph.graph import Shape
from edgepack.graph.packed import MAX_QVALUE, Packed, packed_form
from edgepack.models.coding import DCT, DCT_INT8, Coded, remember_coding, remembered_count
from edgepack.models.model import Model
from edgepack.training.loop import Extension
from edgepack.training.quantised import FakeQuantised


class Mask(nn.Module):
    """A mask holds which DCT coefficients of a tensor are kept, and the centres that they differ from."""

    kept: Tensor
    centres: Tensor
    transform: Tensor

    def __init__(self, packed: Packed) -> None:
        super().__init__()
        centres = packed.centres.coefficients(packed.kernel).flatten(2) if packed.centres else torch.zeros(())
        self.register_buffer("kept", packed.qvalues.flatten(2) != 0)
        self.register_buffer("centres", centres)
        self.register_buffer("transform", packed.basis.T.contiguous())

    def spectrum(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self.kept.shape) @ self.transform

    def spatial(self, coefficients: Tensor, shape: Shape) -> Tensor:
        return (coefficients @ self.transform.T).view(shape)

    def project(self, tensor: Tensor, dropped: Tensor | float) -> Tensor:
        """Return the tensor with each DCT coefficient that is not kept set to `dropped`."""
        return self.spatial(torch.where(self.kept, self.spectrum(tensor), dropped), tensor.shape)


class _Rounded(Mask):
    """Updates add up in latent quantised values, and the parameter is set to their rounding."""

    latent: Tensor
    unit: Tensor

    def __init__(self, packed: Packed, unit: Tensor) -> None:
        """`unit` is the real weight that a 1 in the parameter stands for, in each filter."""
        super().__init__(packed)
        self.packed = packed
        self.register_buffer("latent", packed.qvalues.flatten(2).float())
        self.register_buffer("unit", unit.reshape(-1, 1, 1).clamp(min=1e-30))

    def _coefficients(self) -> Tensor:
        return (self.latent.round() * self.packed.step + self.centres) / self.unit

    def follow(self, parameter: Tensor) -> None:
        moved = (self.spectrum(parameter) - self._coefficients()) * self.unit / self.packed.step
        self.latent.add_(moved * self.kept).clamp_(-MAX_QVALUE, MAX_QVALUE)
        parameter.copy_(self.spatial(self._coefficients(), parameter.shape))

    def result(self) -> Packed:
        return replace(self.packed, qvalues=self.latent.round().int().view(self.packed.qvalues.shape))


class KeptPacked(Extension):
    """This extension keeps packed tensors packed after each step, and also runs the `inner` extension."""

    def __init__(
        self, parameters: Mapping[str, Tensor], parts: Mapping[str, _Rounded], inner: Extension
    ) -> None:
        super().__init__()
        self.tensors, self.by_key, self.inner = parameters, parts, inner
        self.parts = nn.ModuleList(parts.values())

    @classmethod
    def of(
        cls, model: Model, fake_quantised: FakeQuantised | None, inner: Extension | None
    ) -> "KeptPacked | None":
        """Return None for a model that is not packed. A quantised model trains as `fake_quantised`."""
        if not remembered_count(model.module):
            return None
        graph, parameters, parts = model.graph, dict[str, Tensor](), {}
        own = dict((fake_quantised or model.module).named_parameters(remove_duplicate=False))
        for key, tensor in graph.tensors.items():
            if not (packed := packed_form(graph, tensor.numpy())):
                continue
            if fake_quantised and tensor.dtype == torch.int8:
                parameters[key], unit = fake_quantised.pinned(key)
                parts[key] = _Rounded(packed, unit)
            elif key in own:
                parameters[key], parts[key] = own[key], _Rounded(packed, torch.ones(1))
        return cls(parameters, parts, inner or Extension()) if parts else None

    def parameter_groups(self, module: nn.Module) -> list[dict[str, Any]]:
        return self.inner.parameter_groups(module)

    def loss(self, module: nn.Module, inputs: Tensor, outputs: Any) -> Tensor | float:
        return self.inner.loss(module, inputs, outputs)

    def after_step(self, module: nn.Module, step: int, total_steps: int) -> None:
        self.inner.after_step(module, step, total_steps)
        for key, part in self.by_key.items():
            part.follow(self.tensors[key])

    @torch.no_grad()
    def finished(self, model: Model, fake_quantised: FakeQuantised | None) -> nn.Module:
        """Return the trained module, whose weights are exactly those of the streams that it carries."""
        coded, exact = [], {}
        for key, part in self.by_key.items():
            packed, old = part.result(), model.graph.tensors[key]
            if old.dtype == torch.int8:
                exact[key] = packed.quantised(old.shape)
                coded.append((exact[key].qvalues, Coded(DCT_INT8, packed.streams())))
            else:
                weight = packed.weight(old.shape)
                self.tensors[key].copy_(weight.view(self.tensors[key].shape))
                coded.append((weight, Coded(DCT, packed.streams())))
        module = fake_quantised.fixed(exact) if fake_quantised else model.module
        remember_coding(module, coded)
        return module
