"""Define networks of inverted residuals, with timm's layer names.

They are MobileNetV2 (Sandler et al., 2018), MobileNetV3 (Howard et al., 2019) and EfficientNet (Tan and Le,
2019).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Activation = Callable[[Tensor], Tensor]


class Blocks(NamedTuple):
    """This describes `count` blocks in a row, of which only the first has the stride."""

    count: int  # type: ignore[assignment]
    kernel: int
    stride: int
    expansion: float
    channels: int
    excites: bool = False
    relu: bool = False
    """If it is true, ReLU takes the place of the network's own activation."""


@dataclass(frozen=True)
class Family:
    stem: int
    stages: Sequence[Sequence[Blocks]]
    activation: Activation
    features: int
    last_stage: int | None = None
    """MobileNetV3 widens to this before it pools, and to `features` after."""


def _stages(*rows: Blocks) -> list[list[Blocks]]:
    return [[row] for row in rows]


MOBILENET_V2 = Family(
    32,
    _stages(
        *(Blocks(1, 3, 1, 1, 16), Blocks(2, 3, 2, 6, 24), Blocks(3, 3, 2, 6, 32), Blocks(4, 3, 2, 6, 64)),
        *(Blocks(3, 3, 1, 6, 96), Blocks(3, 3, 2, 6, 160), Blocks(1, 3, 1, 6, 320)),
    ),
    F.relu6,
    1280,
)
_EFFICIENT = (
    *(Blocks(1, 3, 1, 1, 16), Blocks(2, 3, 2, 6, 24), Blocks(2, 5, 2, 6, 40), Blocks(3, 3, 2, 6, 80)),
    *(Blocks(3, 5, 1, 6, 112), Blocks(4, 5, 2, 6, 192), Blocks(1, 3, 1, 6, 320)),
)
EFFICIENTNET_LITE0 = Family(32, _stages(*_EFFICIENT), F.relu6, 1280)
EFFICIENTNET_B0 = Family(32, _stages(*(row._replace(excites=True) for row in _EFFICIENT)), F.silu, 1280)
MOBILENET_V3_SMALL = Family(
    16,
    [
        [Blocks(1, 3, 2, 1, 16, excites=True, relu=True)],
        [Blocks(1, 3, 2, 4.5, 24, relu=True), Blocks(1, 3, 1, 3.67, 24, relu=True)],
        [Blocks(1, 5, 2, 4, 40, excites=True), Blocks(2, 5, 1, 6, 40, excites=True)],
        [Blocks(2, 5, 1, 3, 48, excites=True)],
        [Blocks(3, 5, 2, 6, 96, excites=True)],
    ],
    F.hardswish,
    1024,
    last_stage=576,
)
MOBILENET_V3_LARGE = Family(
    16,
    [
        [Blocks(1, 3, 1, 1, 16, relu=True)],
        [Blocks(1, 3, 2, 4, 24, relu=True), Blocks(1, 3, 1, 3, 24, relu=True)],
        [Blocks(3, 5, 2, 3, 40, excites=True, relu=True)],
        [Blocks(1, 3, 2, 6, 80), Blocks(1, 3, 1, 2.5, 80), Blocks(2, 3, 1, 2.3, 80)],
        [Blocks(2, 3, 1, 6, 112, excites=True)],
        [Blocks(3, 5, 2, 6, 160, excites=True)],
    ],
    F.hardswish,
    1280,
    last_stage=960,
)


def _rounded(channels: float) -> int:
    """Round to the nearest multiple of 8 that loses no more than a tenth."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * channels else nearest


def _conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, reduced: int, activation: Activation, gate: Activation) -> None:
        super().__init__()
        self.conv_reduce, self.conv_expand = nn.Conv2d(channels, reduced, 1), nn.Conv2d(reduced, channels, 1)
        self.activation, self.gate = activation, gate

    def forward(self, x: Tensor) -> Tensor:
        squeezed = self.activation(self.conv_reduce(F.adaptive_avg_pool2d(x, 1)))
        return x * self.gate(self.conv_expand(squeezed))


class Block(nn.Module):
    def __init__(self, family: Family, row: Blocks, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activation = F.relu if row.relu else family.activation
        self.expands, self.residual = row.expansion != 1, stride == 1 and inputs == outputs
        width = _rounded(inputs * row.expansion)
        if self.expands:
            self.conv_pw, self.bn1 = _conv(inputs, width), nn.BatchNorm2d(width)
        self.conv_dw = _conv(width, width, row.kernel, stride, width)
        self.add_module("bn2" if self.expands else "bn1", nn.BatchNorm2d(width))
        self.se: nn.Module = nn.Identity()
        if row.excites and family.last_stage:
            self.se = SqueezeExcite(width, _rounded(width / 4), F.relu, F.hardsigmoid)
        elif row.excites:
            self.se = SqueezeExcite(width, round(inputs / 4), self.activation, torch.sigmoid)
        if self.expands:
            self.conv_pwl, self.bn3 = _conv(width, outputs), nn.BatchNorm2d(outputs)
        else:
            self.conv_pw, self.bn2 = _conv(width, outputs), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        if self.expands:
            y = self.activation(self.bn2(self.conv_dw(self.activation(self.bn1(self.conv_pw(x))))))
            y = self.bn3(self.conv_pwl(self.se(y)))
        else:
            y = self.bn2(self.conv_pw(self.se(self.activation(self.bn1(self.conv_dw(x))))))
        return y + x if self.residual else y


class Widening(nn.Module):
    def __init__(self, inputs: int, outputs: int, activation: Activation) -> None:
        super().__init__()
        self.conv, self.bn1, self.activation = _conv(inputs, outputs), nn.BatchNorm2d(outputs), activation

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.bn1(self.conv(x)))


class InvertedNet(nn.Module):
    def __init__(self, family: Family, width: float = 1, classes: int = 1000) -> None:
        super().__init__()
        self.activation, self.pools_early = family.activation, bool(family.last_stage)
        channels = family.stem if self.pools_early and width < 0.75 else _rounded(family.stem * width)
        self.conv_stem, self.bn1 = _conv(3, channels, 3, 2), nn.BatchNorm2d(channels)
        self.blocks = nn.Sequential()
        for rows in family.stages:
            self.blocks.append(stage := nn.Sequential())
            for row in rows:
                for index in range(row.count):
                    inputs, channels = channels, _rounded(row.channels * width)
                    stage.append(Block(family, row, inputs, channels, 1 if index else row.stride))
        if family.last_stage:
            wide, features = _rounded(family.last_stage * width), family.features
            self.blocks.append(nn.Sequential(Widening(channels, wide, self.activation)))
            self.conv_head = nn.Conv2d(wide, features, 1)
        else:
            features = _rounded(family.features * max(width, 1))
            self.conv_head, self.bn2 = _conv(channels, features), nn.BatchNorm2d(features)
        self.classifier = nn.Linear(features, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(self.activation(self.bn1(self.conv_stem(x))))
        if self.pools_early:
            x = self.activation(self.conv_head(F.adaptive_avg_pool2d(x, 1)))
        else:
            x = F.adaptive_avg_pool2d(self.activation(self.bn2(self.conv_head(x))), 1)
        return self.classifier(x.flatten(1))
