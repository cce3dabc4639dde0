"""Define MobileNetV2 (Sandler et al., 2018), with torchvision's layer names."""

import torch.nn.functional as F
from torch import Tensor, nn

from edgepack.models.zoo.inverted import MOBILENET_V2


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU6())


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        width = inputs * expansion
        self.residual = stride == 1 and inputs == outputs
        self.conv = nn.Sequential(
            *([_unit(inputs, width, 1)] if expansion > 1 else []),
            _unit(width, width, 3, stride, groups=width),
            nn.Conv2d(width, outputs, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv(x) if self.residual else self.conv(x)


class MobileNetV2(nn.Module):
    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        channels = 32
        self.features = nn.Sequential(_unit(3, channels, 3, 2))
        for (row,) in MOBILENET_V2.stages:
            for index in range(row.count):
                stride = 1 if index else row.stride
                self.features.append(InvertedResidual(channels, row.channels, stride, int(row.expansion)))
                channels = row.channels
        self.features.append(_unit(channels, 1280, 1))
        self.classifier = nn.Sequential(nn.Dropout(0.2), nn.Linear(1280, classes))

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(F.adaptive_avg_pool2d(self.features(x), 1).flatten(1))
