"""Define super-resolution networks, whose input and output are normalised alike."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from edgepack.util.errors import EdgepackError


def _conv(inputs: int, outputs: int, size: int = 3, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=bias)


def _upsampler(width: int, scale: int, activation: Callable[[], nn.Module] | None = None) -> nn.Sequential:
    if scale not in (2, 3, 4, 8):
        raise EdgepackError(f"the scale is {scale}; choose 2, 3, 4 or 8")
    layers = nn.Sequential()
    for factor in [3] if scale == 3 else [2] * (scale.bit_length() - 1):
        layers.extend([_conv(width, width * factor**2), nn.PixelShuffle(factor)])
        if activation:
            layers.append(activation())
    return layers


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module, gain: float = 1.0) -> None:
        super().__init__()
        self.body, self.gain = nn.Sequential(*layers), gain

    def forward(self, x: Tensor) -> Tensor:
        return x + (self.body(x) if self.gain == 1 else self.body(x) * self.gain)


class EDSR(nn.Module):
    """This is the large model of Lim et al. (2017). Their baseline is `EDSR(scale, 16, 64, gain=1)`.

    With `skip`, it adds its output to a bilinear enlargement of the input, and so learns in far fewer steps.
    """

    def __init__(
        self, scale: int = 4, blocks: int = 32, width: int = 256, gain: float = 0.1, skip: bool = False
    ) -> None:
        super().__init__()
        self.scale, self.skip = scale, skip
        self.head = nn.Sequential(_conv(3, width))
        body = [
            Residual(_conv(width, width), nn.ReLU(), _conv(width, width), gain=gain) for _ in range(blocks)
        ]
        self.body = nn.Sequential(*body, _conv(width, width))
        self.tail = nn.Sequential(_upsampler(width, scale), _conv(width, 3))

    def forward(self, x: Tensor) -> Tensor:
        features = self.head(x)
        y = self.tail(features + self.body(features))
        if not self.skip:
            return y
        # What it adds is fine detail, a small share of the pixels' range. Scaling it so steadies training.
        return F.interpolate(x, scale_factor=self.scale, mode="bilinear") + 0.1 * y


class SRResNet(nn.Module):
    """This is the generator of Ledig et al. (2017)."""

    def __init__(self, scale: int = 4, blocks: int = 16, width: int = 64) -> None:
        super().__init__()

        def normalised() -> list[nn.Module]:
            return [_conv(width, width, bias=False), nn.BatchNorm2d(width)]

        self.head = nn.Sequential(_conv(3, width, 9), nn.PReLU())
        body = [Residual(*normalised(), nn.PReLU(), *normalised()) for _ in range(blocks)]
        self.body = nn.Sequential(*body, *normalised())
        self.tail = nn.Sequential(_upsampler(width, scale, nn.PReLU), _conv(width, 3, 9))

    def forward(self, x: Tensor) -> Tensor:
        features = self.head(x)
        return self.tail(features + self.body(features))
