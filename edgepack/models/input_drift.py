"""Measure how far inputs are from those that a model was trained on, as its first batch norm recalls them."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from math import inf

import numpy as np
import torch
from torch import Tensor, nn

from edgepack.formats.preprocessing import Preprocessing
from edgepack.importers.capture import evaluating
from edgepack.models.model import Model
from edgepack.models.pictures import normalise
from edgepack.models.preprocessing import CONVENTIONS, as_options
from edgepack.util.errors import EdgepackError

NEAR = 0.9
"""Inputs whose drift is under this are near the training data.

ResNets for CIFAR-10 and ImageNet are within 0.85 of their own data, even of one class or in JPEG, and over
1.1 away from it in any other usual normalisation.
"""


class _Reached(Exception):
    pass


@torch.no_grad()
def drift(module: nn.Module, inputs: Tensor) -> float | None:
    """Return the doublings by which the spread is off, plus the standard deviations by which the mean is.

    None if no batch norm knows. The module runs only as far as that layer.
    """
    seen: list[tuple[nn.BatchNorm2d, Tensor]] = []

    def stop(norm: nn.BatchNorm2d, args: tuple[Tensor, ...]) -> None:
        seen.append((norm, args[0]))
        raise _Reached

    with evaluating(module), ExitStack() as hooks:
        for part in filter(_remembers, module.modules()):
            hooks.enter_context(part.register_forward_pre_hook(stop))
        if any(map(_remembers, module.modules())):
            with suppress(_Reached):
                module(inputs.clone())
    if not seen:
        return None
    norm, values = seen[0]
    variance, mean = torch.var_mean(values, (0, 2, 3))
    usual_variance, usual_mean = norm.get_buffer("running_var"), norm.get_buffer("running_mean")
    alive = usual_variance > 1e-3 * usual_variance.median()  # Weight decay leaves many filters at zero.
    spread = (variance / usual_variance)[alive].sqrt().median()
    shift = ((mean - usual_mean).square() / usual_variance)[alive].mean().sqrt()
    return float((spread.log2().abs() + shift).nan_to_num(inf, inf))


def _remembers(part: nn.Module) -> bool:
    if not isinstance(part, nn.BatchNorm2d) or part.running_mean is None or not part.running_mean.any():
        return False
    # After only a few batches, the variance still holds much of the 1 that it started from.
    batches = int(part.num_batches_tracked or 0)
    start = (1 - part.momentum) ** batches if batches and part.momentum else 0
    return bool(start < 0.2 * part.get_buffer("running_var").median())


def with_confirmed_normalisation(model: Model) -> Model:
    """Return the model without its mean and std, which are merely usual, unless its weights bear them out."""
    steps = model.preprocessing
    if steps is None or not steps.normalises or _on_scenes(model, steps) < NEAR:
        return model
    return replace(model, preprocessing=steps.unnormalised())


def refuse_stored_guess(model: Model, picture: np.ndarray) -> None:
    """Raise if the 0 to 1 that earlier releases stored by default fits neither the picture nor scenes."""
    steps = model.preprocessing
    if not steps or (steps.mean, steps.std) != ((0,), (1,)) or model.random_weights:
        return
    if (drift(model.module, torch.from_numpy(picture[None])) or 0) < NEAR or _on_scenes(model, steps) < NEAR:
        return
    for mean, std in CONVENTIONS.values():
        if len(mean) in (1, len(picture)) and _on_scenes(model, Preprocessing(mean=mean, std=std)) < NEAR / 2:
            raise EdgepackError(
                f"{model.name} is set to take pictures from 0 to 1, but its batch norms were trained on "
                f"another scale; give the right one, probably {as_options(mean, std)}, or an .npy as input"
            )


def _on_scenes(model: Model, steps: Preprocessing) -> float:
    inputs = torch.from_numpy(normalise(_scenes(model.input_shapes[0]).numpy(), steps))
    distance = drift(model.module, inputs)
    return inf if distance is None else distance


def _scenes(shape: tuple[int, ...]) -> Tensor:
    """Return pixels `[N, H, W, C]` of noise with the brightness, contrast, colour and spectrum of photos."""
    _, channels, height, width = shape
    count = max(2, min(16, (1 << 20) // (height * width)))
    noise = torch.randn(count, channels + 1, height, width, generator=torch.Generator().manual_seed(0))
    frequency = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width))
    falling = frequency.clamp(min=0.5 / max(height, width)) ** -1.2
    fields = torch.fft.irfft2(torch.fft.rfft2(noise) * falling, (height, width))
    fields = fields[:, :1] + 0.35 * fields[:, 1:]
    return 255 * (0.45 + 0.25 * (fields - fields.mean((0, 2, 3), True)) / fields.std()).permute(0, 2, 3, 1)
