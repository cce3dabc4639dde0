"""Define ResNets (He et al., 2016), with the layer names that published checkpoints use."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn


class PaddingShortcut(nn.Module):
    """This is the paper's option A: every second pixel, with zero channels added equally on both sides."""

    def __init__(self, added_channels: int) -> None:
        super().__init__()
        self.padding = added_channels // 2

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))


def _shortcut(inputs: int, outputs: int, stride: int, projection: bool) -> nn.Module:
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    if projection:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
    return PaddingShortcut(outputs - inputs)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, projection: bool) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride, projection)

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, projection: bool) -> None:
        super().__init__()
        width = outputs // 4
        self.conv1 = nn.Conv2d(inputs, width, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = nn.Conv2d(width, outputs, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride, projection)

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        y = F.relu(self.bn2(self.conv2(y)))
        return F.relu(self.bn3(self.conv3(y)) + self.downsample(x))


Block = type[BasicBlock] | type[Bottleneck]


def _stage(block: Block, count: int, inputs: int, outputs: int, stride: int, projection: bool) -> nn.Module:
    first = block(inputs, outputs, stride, projection)
    return nn.Sequential(first, *(block(outputs, outputs, 1, projection) for _ in range(count - 1)))


class CifarResNet(nn.Module):
    """This ResNet takes 32x32 images. `projection` puts 1x1 convolutions in the two resizing shortcuts."""

    def __init__(self, depth: int = 20, classes: int = 10, projection: bool = False) -> None:
        super().__init__()
        if depth < 8 or depth % 6 != 2:
            raise ValueError(f"a CIFAR ResNet has 6n + 2 layers, such as 20 or 56, not {depth}")
        count = depth // 6
        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = _stage(BasicBlock, count, 16, 16, 1, projection)
        self.layer2 = _stage(BasicBlock, count, 16, 32, 2, projection)
        self.layer3 = _stage(BasicBlock, count, 32, 64, 2, projection)
        self.linear = nn.Linear(64, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.bn1(self.conv1(x)))
        x = self.layer3(self.layer2(self.layer1(x)))
        return self.linear(F.adaptive_avg_pool2d(x, 1).flatten(1))


class ResNet(nn.Module):
    """This is the ImageNet ResNet, which loads torchvision's and timm's weights."""

    def __init__(self, block: Block, counts: Sequence[int], classes: int = 1000) -> None:
        super().__init__()
        width = 256 if block is Bottleneck else 64
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = _stage(block, counts[0], 64, width, 1, True)
        self.layer2 = _stage(block, counts[1], width, 2 * width, 2, True)
        self.layer3 = _stage(block, counts[2], 2 * width, 4 * width, 2, True)
        self.layer4 = _stage(block, counts[3], 4 * width, 8 * width, 2, True)
        self.fc = nn.Linear(8 * width, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(F.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))
