"""The float network that the binary studies start from: small enough to train on one core in minutes."""

from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn

import edgepack
from edgepack.models.zoo import ZOO


class Network(nn.Module):
    """A real stem, two convolutions at 8x8 and three at 4x4, the last two in a residual block."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        stem, middle, wide = width, 2 * width, 3 * width
        self.stem = nn.Conv2d(3, stem, 4, 2, 1, bias=False)
        self.norm1, self.conv1 = nn.BatchNorm2d(stem), nn.Conv2d(stem, middle, 3, padding=1, bias=False)
        self.norm2, self.conv2 = nn.BatchNorm2d(middle), nn.Conv2d(middle, middle, 3, padding=1, bias=False)
        self.norm3, self.conv3 = nn.BatchNorm2d(middle), nn.Conv2d(middle, wide, 3, padding=1, bias=False)
        self.norm4, self.conv4 = nn.BatchNorm2d(wide), nn.Conv2d(wide, wide, 3, padding=1, bias=False)
        self.norm5, self.conv5 = nn.BatchNorm2d(wide), nn.Conv2d(wide, wide, 3, padding=1, bias=False)
        self.norm6, self.linear = nn.BatchNorm2d(wide), nn.Linear(wide, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(F.max_pool2d(self.stem(x), 2))
        x = F.relu(self.conv1(self.norm1(x)))
        x = F.relu(F.max_pool2d(self.conv2(self.norm2(x)), 2))
        x = self.conv3(self.norm3(x))
        x = x + self.conv5(self.norm5(F.relu(self.conv4(self.norm4(x)))))
        return self.linear(F.relu(self.norm6(x)).mean((2, 3)))


def trained(path: Path, data: str, width: int, epochs: int) -> Path:
    """The file of the network, which is trained on CIFAR-10 unless it is there."""
    if not path.exists():
        like = ZOO["resnet20"]
        settings = {"shape": like.input_shape, "preprocessing": like.preprocessing, "batch_size": 256}
        edgepack.save(
            edgepack.train(Network(width), data, from_scratch=True, epochs=epochs, **settings), path
        )
    return path
