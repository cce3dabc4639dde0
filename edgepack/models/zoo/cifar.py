"""Define the CIFAR networks of the filter-basis paper, other than ResNet."""

import torch
from torch import Tensor, nn

from edgepack.models.zoo.plain import vgg16_features


class DenseLayer(nn.Module):
    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(inputs)
        self.conv = nn.Conv2d(inputs, growth, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.conv(self.norm(x).relu())], 1)


class CifarDenseNet(nn.Module):
    """This is DenseNet-12-40 by default (Huang et al., 2017), with no bottlenecks and no narrowing."""

    def __init__(self, growth: int = 12, depth: int = 40, classes: int = 10) -> None:
        super().__init__()
        count, width = (depth - 4) // 3, 2 * growth
        self.features = nn.Sequential()
        self.features.add_module("conv", nn.Conv2d(3, width, 3, padding=1, bias=False))
        for stage in (1, 2, 3):
            layers = [DenseLayer(width + number * growth, growth) for number in range(count)]
            self.features.add_module(f"block{stage}", nn.Sequential(*layers))
            width += count * growth
            if stage < 3:
                mixing = nn.Conv2d(width, width, 1, bias=False)
                transition = nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), mixing, nn.AvgPool2d(2))
                self.features.add_module(f"transition{stage}", transition)
        self.norm = nn.BatchNorm2d(width)
        self.classifier = nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.norm(self.features(x)).relu().mean((2, 3)))


class CifarVGG16(nn.Module):
    """This has VGG-16's thirteen convolutions with batch norm, and then one dense layer."""

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.features = vgg16_features(batch_norm=True)
        self.classifier = nn.Linear(512, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x).flatten(1))
