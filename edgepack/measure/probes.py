"""The seeded networks that calibration times: every family of kernel, in and out of each cache."""

import random
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from edgepack.graph.integer.quantising import by_extremes
from edgepack.models.model import Model
from edgepack.models.rebuild import model_from_graph
from edgepack.nn import BasisConv2d, BinaryConv2d, LowRankConv2d

Block = Callable[[random.Random, int, int, int], list[nn.Module]]
"""A block makes layers from a generator, the input and output channels, and the stride."""


class _Shortcut(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(super().forward(x) + x)


def _rank(rng: random.Random, channels: int) -> int:
    return 4 * max(1, round(channels * rng.uniform(0.15, 0.9) / 4))


def _plain(rng: random.Random, inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    size = rng.choice([3, 3, 3, 5]) if inputs <= 64 else 3
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2)]


def _factorised(rng: random.Random, inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    form = rng.choice(["spatial", "spatial", "channel", "basis"])
    if form == "basis":
        return [BasisConv2d(inputs, outputs, 3, stride, 1, splits=2, basis_size=_rank(rng, inputs // 2))]
    return [LowRankConv2d(inputs, outputs, 3, stride, 1, rank=_rank(rng, inputs), form=form)]


def _bottleneck(rng: random.Random, inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    middle = max(8, outputs // 2)
    narrow = [nn.Conv2d(inputs, middle, 1), nn.ReLU(), nn.Conv2d(middle, middle, 3, stride, 1), nn.ReLU()]
    return [*narrow, nn.Conv2d(middle, outputs, 1)]


def _separable(rng: random.Random, inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    wide, size, activation = (
        inputs * rng.choice([2, 4]),
        rng.choice([3, 3, 5]),
        rng.choice([nn.ReLU6, nn.SiLU]),
    )
    depthwise = nn.Conv2d(wide, wide, size, stride, size // 2, groups=wide)
    return [nn.Conv2d(inputs, wide, 1), activation(), depthwise, activation(), nn.Conv2d(wide, outputs, 1)]


def _binary(rng: random.Random, inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(inputs), BinaryConv2d(inputs, outputs, 3, stride, 1)]


def _network(rng: random.Random, block: Block, widths: list[int], repeats: int, hidden: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, widths[0], 3, 1, 1), nn.ReLU()]
    for stage, (inputs, outputs) in enumerate(zip([widths[0], *widths], widths, strict=False)):
        if stage and rng.random() < 0.4:
            layers += [nn.MaxPool2d(rng.choice([2, 3]), 2, 1), *block(rng, inputs, outputs, 1), nn.ReLU()]
        elif stage:
            layers += [*block(rng, inputs, outputs, 2), nn.ReLU()]
        # Copies of one block share its kernels, so depth costs no compiling.
        seed = rng.random()
        layers += [_Shortcut(*block(random.Random(seed), outputs, outputs, 1)) for _ in range(repeats)]
    head = [
        nn.Linear(widths[-1], hidden),
        nn.ReLU(),
        nn.Linear(hidden, hidden),
        nn.ReLU(),
        nn.Linear(hidden, 10),
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head)


# The side of the input, the widths of the stages, the blocks in each, and the width of the dense head.
_SIZES = [
    (36, [16, 32, 64], 5, 64),
    (24, [40, 80, 160], 3, 512),
    (120, [24, 48, 96], 1, 64),
    (44, [64, 128, 256, 448], 2, 3000),
    (10, [144, 288, 480, 560], 2, 64),
    (60, [112, 208], 1, 64),
]
_ALSO_IN_INT8 = 0, 5


def probe_networks() -> Iterator[Model]:
    for block in (_plain, _factorised, _bottleneck, _separable, _binary):
        for number, (side, widths, repeats, hidden) in enumerate(_SIZES[:: 2 if block is _binary else 1]):
            name = f"{block.__name__.strip('_')}-{number}"
            with torch.random.fork_rng():
                torch.manual_seed(number)
                module = _network(random.Random(name), block, widths, repeats, hidden)
                example = torch.randn(1, 3, side, side)
            model = Model(module.eval(), [tuple(example.shape)], name, random_weights=True)
            yield model
            if block is not _binary and number in _ALSO_IN_INT8:
                yield model_from_graph(
                    by_extremes(model.graph, [example]), f"{name}-int8", random_weights=True
                )
