"""Keep a binary layer's latent weights, which say how near each sign is to flipping, and graphs lack."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from edgepack.nn import BinaryConv2d
from edgepack.nn.functional import binary_scale


def latent_weights(module: nn.Module) -> dict[str, Tensor]:
    layers = module.named_modules()
    return {name: layer.weight.detach() for name, layer in layers if isinstance(layer, BinaryConv2d)}


@torch.no_grad()
def restore(module: nn.Module, latents: Mapping[str, Tensor]) -> None:
    """Write latent weights, by layer, into a module that has the same signs, and keep the module's scales."""
    for name, latent in latents.items():
        weight = module.get_parameter(f"{name}.weight")
        ratio = (binary_scale(weight) / binary_scale(latent))[:, None, None, None]
        weight.copy_(torch.where(ratio.isfinite(), latent * ratio, weight))


def magnitudes(latent: Tensor) -> Tensor:
    """Return each latent weight's magnitude as uint8, in 256ths of its filter's largest, rounded down."""
    shares = latent.abs() / latent.abs().amax((1, 2, 3), keepdim=True)
    return (256 * shares.nan_to_num(0)).clamp(max=255).to(torch.uint8).cpu().contiguous()


def from_magnitudes(bits: Tensor, sizes: Tensor) -> Tensor:
    return torch.where(bits, 1.0, -1.0) * (sizes + 0.5)
