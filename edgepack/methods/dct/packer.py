"""Quantise a network's weights so that its file has a given size.

Each layer has a step of its own. The paper's fixed lambda, b and Omega would erase or saturate layers whose
scale a batch norm has left free.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from edgepack.graph.packed import MAX_QVALUE, Centres, Packed, kernel_of
from edgepack.methods.core.editing import norm_statistics, written_back
from edgepack.methods.dct.options import DctOptions
from edgepack.methods.dct.sensitivity import sensitivities
from edgepack.methods.dct.storage import Packing, Storage
from edgepack.methods.dct.weights import Weight
from edgepack.methods.fitting.refitting import Edit, refitted
from edgepack.methods.fitting.rounding import round_qvalues
from edgepack.models.model import Model
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import step

_TOLERANCE = 0.004
_MAX_TRIALS = 24


def require_reachable(
    storage: Storage, weights: list[Weight], centres: Mapping[Weight, Centres], ratio: float
) -> None:
    empty = {
        w: Packed(w.kernels(torch.zeros(w.shape, dtype=torch.int8)), 1.0, centres.get(w)) for w in weights
    }
    least = storage.file_bytes(empty)
    if least >= storage.float_bytes / ratio:
        raise EdgepackError(
            f"--ratio {ratio:g} is out of reach: with every packed coefficient dropped, the file still takes "
            f"{least:,} bytes, a ratio of {storage.float_bytes / least:.3g}. Ask for well under that"
            + (", or for fewer --centres" if centres else "")
        )


class Packer:
    """This measures one model's weights once, to round them with any steps."""

    def __init__(
        self,
        storage: Storage,
        options: DctOptions,
        model: Model,
        weights: list[Weight],
        centres: Mapping[Weight, Centres],
        masks: Mapping[Weight, Tensor],
    ) -> None:
        self.storage, self.options, self.model = storage, options, model
        self.centres, self.masks, context = centres, masks, storage.context
        self.inputs = (
            context.examples.first(options.samples) if context.examples.are_used(options.plain) else None
        )
        self.sensitivities = sensitivities(model.graph, context.task, weights, self.inputs)
        self.residuals = {weight: weight.coefficients(model.graph) for weight in weights}
        for weight, own in centres.items():
            self.residuals[weight] = self.residuals[weight] - own.coefficients(kernel_of(weight.shape))

    def at_steps(self, steps: Mapping[Weight, float]) -> Packing:
        packing = {}
        for weight, residuals in self.residuals.items():
            # No finer than the alphabet allows, and a number that the file's float32 holds exactly.
            finest = max(float(residuals.abs().max()) / MAX_QVALUE, 1e-30)
            size = float(np.float32(min(max(steps[weight], finest), 1e30)))
            feedback = self.sensitivities[weight].feedback
            qvalues = round_qvalues(residuals, size, self.options.shrink, self.masks.get(weight), feedback)
            packing[weight] = Packed(qvalues, size, self.centres.get(weight))
        return packing

    def at_ratio(self, ratio: float) -> Packing:
        """Halving a step costs a bit a coefficient and quarters its error. So the total error is least when
        `cost * step^2` is the same in all layers, and only that one value is searched for."""
        units = {weight: (one.cost + 1e-30) ** -0.5 for weight, one in self.sensitivities.items()}
        count = sum(residuals.numel() for residuals in self.residuals.values())
        limit = self.storage.float_bytes / ratio
        aim = limit * (1 - _TOLERANCE / 2)
        # The steps are `units` times 2 ** exponent. The first guess takes the coefficients for Gaussian.
        energy = sum(float(r.square().sum()) / units[weight] ** 2 for weight, r in self.residuals.items())
        exponent = math.log2(energy / count + 1e-60) / 2 + 2 - 32 / ratio
        slope, last = -count / 8, None
        too_fine, fits, best = -math.inf, math.inf, None
        with step("Searching for the quantisation steps"):
            for _ in range(_MAX_TRIALS):
                packing = self.at_steps({weight: unit * 2**exponent for weight, unit in units.items()})
                size = self.storage.file_bytes(packing)
                if size <= limit:
                    fits, best = exponent, packing
                    if size >= limit * (1 - _TOLERANCE) or (last and size == last[1]):
                        break
                else:
                    too_fine = exponent
                if last and (size - last[1]) * (exponent - last[0]) < 0:
                    slope = (size - last[1]) / (exponent - last[0])
                last = exponent, size
                exponent += min(max((aim - size) / slope, -4), 4)
                if not too_fine < exponent < fits:
                    exponent = (too_fine + fits) / 2
        if best is None:
            raise EdgepackError(f"--ratio {ratio:g} leaves no room for any coefficient; ask for less")
        return best

    @torch.no_grad()
    def build(self, packing: Packing) -> nn.Module:
        """Copy the module with the decoded weights, and recalibrate its batch norms."""
        graph = self.model.graph
        decoded = {weight.path: packed.weight(weight.shape) for weight, packed in packing.items()}
        result = replace(graph, tensors=graph.tensors | decoded)
        if self.inputs:
            result = refitted(
                Edit(result), graph, self.inputs, graph.tensors.keys() - norm_statistics(self.model)
            )
        module = written_back(self.model, result, {})
        for path, tensor in decoded.items():
            module.get_parameter(path).copy_(tensor.view(module.get_parameter(path).shape))
        return module
