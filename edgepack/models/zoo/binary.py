"""Define binary CIFAR networks after Xu et al. (CVPR 2019), in XNOR-Net's order: norm, sign, conv, ReLU."""

import torch.nn.functional as F
from torch import Tensor, nn

from edgepack.nn import BinaryConv2d


def _unit(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(inputs), BinaryConv2d(inputs, outputs, kernel, padding=kernel // 2), nn.ReLU()]


class BinaryNIN(nn.Module):
    """This is Network in Network (Lin et al., 2014), with its seven inner convolutions binary."""

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 192, 5, padding=2, bias=False), nn.BatchNorm2d(192), nn.ReLU()),
            *(*_unit(192, 160, 1), *_unit(160, 96, 1), nn.MaxPool2d(3, 2, 1)),
            *(*_unit(96, 192, 5), *_unit(192, 192, 1), *_unit(192, 192, 1), nn.AvgPool2d(3, 2, 1)),
            *(*_unit(192, 192, 3), *_unit(192, 192, 1), nn.BatchNorm2d(192)),
        )
        self.classifier = nn.Conv2d(192, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(self.classifier(self.features(x)), 1).flatten(1)


class BinaryVGG11(nn.Module):
    """This is Simonyan and Zisserman's configuration A, with seven binary convolutions and a dense layer."""

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        channels = 64
        for width, count in ((128, 1), (256, 2), (512, 2), (512, 2)):
            for _ in range(count):
                self.features.extend(_unit(channels, width, 3))
                channels = width
            self.features.append(nn.MaxPool2d(2))
        self.features.append(nn.BatchNorm2d(channels))
        self.classifier = nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x).flatten(1))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), BinaryConv2d(inputs, outputs, 3, stride, 1)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), BinaryConv2d(outputs, outputs, 3, 1, 1)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.conv1(self.bn1(x)))
        return self.conv2(self.bn2(y)) + self.downsample(x)


class BinaryResNet18(nn.Module):
    """Its sixteen 3x3 convolutions are binary. The stem, three 1x1 shortcuts and dense layer are real."""

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(_Block(inputs, outputs, outputs // inputs), _Block(outputs, outputs, 1))
            for inputs, outputs in ((64, 64), (64, 128), (128, 256), (256, 512))
        )
        self.bn2, self.fc = nn.BatchNorm2d(512), nn.Linear(512, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer4(self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x))))))
        return self.fc(F.adaptive_avg_pool2d(F.relu(self.bn2(x)), 1).flatten(1))
