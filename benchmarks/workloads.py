"""The networks and layers on which edgepack is compared with its peers, with seeded weights."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from edgepack.models.zoo.mobilenet import InvertedResidual, MobileNetV2
from edgepack.models.zoo.resnet import BasicBlock, Bottleneck, CifarResNet, ResNet
from edgepack.nn import BasisConv2d, BinaryConv2d, LowRankConv2d
from edgepack.util.errors import EdgepackError


@dataclass(frozen=True)
class Workload:
    architecture: Callable[[], nn.Module]
    shape: tuple[int, ...]
    rival: str | None = None
    """The uncompressed workload that a peer's user would run instead."""
    peers: bool = True
    """Whether the peers can run it. They have no binary convolution."""

    def example_input(self) -> np.ndarray:
        return np.random.default_rng(1).standard_normal(self.shape, dtype=np.float32)

    def create(self) -> nn.Module:
        """In eval mode, with batch norms that fit the activations, as a trained network's do."""
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            module = self.architecture()
            for layer in module.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.momentum = None  # the statistics become those of the one batch below
                    layer.weight.uniform_(0.5, 1.0)
                    layer.bias.uniform_(-0.2, 0.2)
            module.train()(torch.randn(2, *self.shape[1:]))
        return module.eval()

    def create_plain(self) -> nn.Module:
        """The same function in layers that the peers' converters know."""
        module = self.create()
        first = next(module.children())
        return _as_grouped(first).eval() if isinstance(first, BasisConv2d) else module


def _as_grouped(layer: BasisConv2d) -> nn.Module:
    middle = layer.splits * layer.basis_size
    grouped = nn.Conv2d(layer.in_channels, middle, 3, padding=1, groups=layer.splits, bias=False)
    grouped.weight.data = layer.basis.data.repeat(layer.splits, 1, 1, 1)
    combination = nn.Conv2d(middle, layer.out_channels, 1)
    combination.weight.data = layer.coefficients.data.reshape(layer.out_channels, middle, 1, 1)
    combination.bias = layer.bias
    return nn.Sequential(grouped, combination)


def _resnet56() -> nn.Module:
    return CifarResNet(56, projection=True)


def _resnet18() -> nn.Module:
    return ResNet(BasicBlock, (2, 2, 2, 2))


def _low_rank(dense: Callable[[], nn.Module]) -> nn.Module:
    """Every block's 3x3 as a 3x1 and a 1x3, at half the break-even rank, rounded down to a multiple of 4."""
    module = dense()
    for block in [block for block in module.modules() if isinstance(block, BasicBlock)]:
        for name in ("conv1", "conv2"):
            conv = getattr(block, name)
            inputs, outputs = conv.in_channels, conv.out_channels
            # The 3x1 factor strides only down, so it computes `stride` times as many pixels as the 1x3.
            rank = 3 * inputs * outputs // (conv.stride[0] * inputs + outputs) // 2 // 4 * 4
            setattr(block, name, LowRankConv2d(inputs, outputs, 3, conv.stride, 1, bias=False, rank=rank))
    return module


class BinaryBlock(nn.Module):
    """Batch norm, sign and convolution, twice, around a real shortcut. About half of the bits are set."""

    def __init__(self, dense: BasicBlock) -> None:
        super().__init__()
        inputs, outputs = dense.conv1.in_channels, dense.conv1.out_channels
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = BinaryConv2d(inputs, outputs, 3, dense.conv1.stride[0], 1)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = BinaryConv2d(outputs, outputs, 3, 1, 1)
        self.downsample = dense.downsample

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.bn2(self.conv1(self.bn1(x)))) + self.downsample(x)


def _binary_resnet18() -> nn.Module:
    module = _resnet18()
    for stage in module.children():
        if isinstance(stage, nn.Sequential):
            for index, block in enumerate(stage):
                assert isinstance(block, BasicBlock)
                stage[index] = BinaryBlock(block)
    return module


def _layer(kind: Callable[..., nn.Module], channels: int, **options: int) -> Callable[[], nn.Module]:
    return lambda: nn.Sequential(kind(channels, channels, 3, padding=1, **options))


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


def single_conv(text: str) -> Workload:
    """From `conv:INPUTS,OUTPUTS,KERNEL,STRIDE,SIZE[,GROUPS]`."""
    if not re.fullmatch(r"conv:[1-9]\d*(,[1-9]\d*){4,5}", text):
        raise EdgepackError(f"cannot read {text!r}; write conv:INPUTS,OUTPUTS,KERNEL,STRIDE,SIZE[,GROUPS]")
    inputs, outputs, kernel, stride, size, *groups = map(int, text.removeprefix("conv:").split(","))
    return Workload(partial(_unit, inputs, outputs, kernel, stride, *groups), (1, inputs, size, size))


def _separable(inputs: int, *steps: tuple[int, int], kernel: int = 3) -> nn.Sequential:
    """A depthwise and a 1x1 convolution for each step's output channels and stride."""
    units = nn.Sequential()
    for outputs, stride in steps:
        units.extend([_unit(inputs, inputs, kernel, stride, groups=inputs), _unit(inputs, outputs, 1)])
        inputs = outputs
    return units


def _classifier(inputs: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


def _mobilenet_v1() -> nn.Module:
    steps = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)]
    return nn.Sequential(_unit(3, 32, 3, 2), _separable(32, *steps), _classifier(1024, 1000))


class Detector(nn.Module):
    """Like SSD: at four scales, a box and three scores for each of three anchors."""

    def __init__(self) -> None:
        super().__init__()
        stem = _unit(3, 16, 3, 2), _separable(16, (32, 1), (48, 2), (48, 1), (64, 2))
        self.stages = nn.ModuleList(
            [
                nn.Sequential(*stem, BasicBlock(64, 64, 1, True)),
                _separable(64, (128, 2), (128, 1), (128, 1), kernel=5),
                _separable(128, (256, 2), (256, 1)),
                nn.Sequential(_unit(256, 64, 1), _unit(64, 128, 3, 2)),
            ]
        )
        self.heads = nn.ModuleList(nn.Conv2d(width, 21, 3, padding=1) for width in (64, 128, 256, 128))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        outputs = []
        for stage, head in zip(self.stages, self.heads, strict=True):
            x = stage(x)
            outputs.append(head(x))
        return tuple(outputs)


def _odd_widths() -> nn.Module:
    """As channel pruning leaves a network: no width is a multiple of a vector, and no map of a tile."""
    return nn.Sequential(
        _unit(3, 19, 3, 2),
        BasicBlock(19, 19, 1, True),
        BasicBlock(19, 37, 2, True),
        InvertedResidual(37, 37, 1, 5),
        BasicBlock(37, 75, 2, True),
        InvertedResidual(75, 75, 1, 3),
        Bottleneck(75, 157, 2, True),
        BasicBlock(157, 157, 1, True),
        _classifier(157, 43),
    )


_CIFAR, _IMAGENET = (1, 3, 32, 32), (1, 3, 224, 224)

WORKLOADS = {
    "resnet56": Workload(_resnet56, _CIFAR),
    "resnet56-lowrank": Workload(partial(_low_rank, _resnet56), _CIFAR, "resnet56"),
    "resnet18": Workload(_resnet18, _IMAGENET),
    "resnet18-lowrank": Workload(partial(_low_rank, _resnet18), _IMAGENET, "resnet18"),
    "resnet18-binary": Workload(_binary_resnet18, _IMAGENET, "resnet18", peers=False),
    "mobilenet_v2": Workload(MobileNetV2, _IMAGENET),
    "conv64": Workload(_layer(nn.Conv2d, 64), (1, 64, 56, 56)),
    "conv128": Workload(_layer(nn.Conv2d, 128), (1, 128, 48, 48)),
    "basis-layer": Workload(_layer(BasisConv2d, 128, splits=2, basis_size=32), (1, 128, 48, 48)),
    "binary-layer": Workload(_layer(BinaryConv2d, 256), (1, 256, 14, 14), peers=False),
}

HELD_OUT = {
    "resnet50": Workload(partial(ResNet, Bottleneck, (3, 4, 6, 3)), _IMAGENET),
    "detector": Workload(Detector, (1, 3, 240, 320)),
    "odd-widths": Workload(_odd_widths, (1, 3, 145, 177)),
}
"""Nothing is tuned on these, so they show whether a gain is general."""

COMPARED = WORKLOADS | HELD_OUT


def workload_named(text: str) -> Workload:
    """From `NAME`, or `NAME@SIDE` for another size of input, as a peer's user could export it."""
    found = re.fullmatch(r"([^@]+)(?:@([1-9]\d{1,2}))?", text)
    if not found or found[1] not in COMPARED:
        raise EdgepackError(
            f"unknown workload {text!r}; choose among {', '.join(COMPARED)}, or a size too: resnet18@160"
        )
    workload, side = COMPARED[found[1]], found[2]
    if not side:
        return workload
    rival = workload.rival and f"{workload.rival}@{side}"
    return replace(workload, shape=(*workload.shape[:2], int(side), int(side)), rival=rival)


MOBILENET_V1 = Workload(_mobilenet_v1, _IMAGENET)
"""XNNPACK has published times for it."""
