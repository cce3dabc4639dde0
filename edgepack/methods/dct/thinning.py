"""Fine-tune so that dropped coefficients stay dropped, and drop more until a density is reached."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from edgepack.graph.packed import Packed
from edgepack.methods.dct.weights import Weight
from edgepack.training.loop import Extension
from edgepack.training.packed import Mask

_THINNING = 2 / 3
"""The density falls over this share of the steps."""
_TIMES = 20


def largest(residuals: Tensor, density: float) -> Tensor:
    """Make a mask of the largest residuals, which are this share of all."""
    kept = torch.zeros(residuals.numel(), dtype=torch.bool, device=residuals.device)
    kept[residuals.abs().flatten().topk(int(density * len(kept))).indices] = True
    return kept.view(residuals.shape)


class MaskedTraining(Extension):
    """The layers stay ordinary ones. A gradient g becomes `T^T (mask * T g T^T) T`, and since an optimiser
    may still step outside the mask, the weights are projected after each step too.

    With a `density`, the weights that the frequency-domain kernel can run lose their smallest coefficients
    on the cubic schedule of Zhu and Gupta (2017).
    """

    def __init__(self, packing: Mapping[Weight, Packed], density: float | None = None) -> None:
        super().__init__()
        self.by_weight = {weight: Mask(packed) for weight, packed in packing.items()}
        self.parts, self.density = nn.ModuleList(self.by_weight.values()), density

    def masks(self) -> dict[Weight, Tensor]:
        return {weight: weight.kernels(mask.kept) for weight, mask in self.by_weight.items()}

    def parameter_groups(self, module: nn.Module) -> list[dict[str, Any]]:
        for weight, mask in self.by_weight.items():
            if (parameter := module.get_parameter(weight.path)).requires_grad:
                parameter.register_hook(partial(mask.project, dropped=0.0))
        return []

    def after_step(self, module: nn.Module, step: int, total_steps: int) -> None:
        last = max(int(_THINNING * total_steps), 1)
        is_due = step <= last and (last - step) % max(last // _TIMES, 1) == 0
        for weight, mask in self.by_weight.items():
            if not (parameter := module.get_parameter(weight.path)).requires_grad:
                continue
            if self.density and is_due and weight.runs_sparse:
                share = self.density + (1 - self.density) * (1 - step / last) ** 3
                mask.kept &= largest((mask.spectrum(parameter) - mask.centres) * mask.kept, share)
            parameter.copy_(mask.project(parameter, mask.centres))
