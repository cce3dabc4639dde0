"""Define AlexNet and VGG-16, which are convolutions in a row and then three dense layers."""

from torch import Tensor, nn


class AlexNet(nn.Module):
    """This is the original of Krizhevsky et al. (2012): two groups, 227x227 inputs, and Caffe's order."""

    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 96, 11, 4), nn.ReLU(), nn.LocalResponseNorm(5), nn.MaxPool2d(3, 2)),
            *(nn.Conv2d(96, 256, 5, padding=2, groups=2), nn.ReLU()),
            *(nn.LocalResponseNorm(5), nn.MaxPool2d(3, 2)),
            *(nn.Conv2d(256, 384, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(384, 384, 3, padding=1, groups=2), nn.ReLU()),
            *(nn.Conv2d(384, 256, 3, padding=1, groups=2), nn.ReLU(), nn.MaxPool2d(3, 2)),
        )
        self.classifier = _classifier(256 * 6 * 6, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x).flatten(1))


class VGG16(nn.Module):
    """This is configuration D of Simonyan and Zisserman (2015), with torchvision's layer names."""

    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        self.features = vgg16_features(batch_norm=False)
        self.classifier = _classifier(512 * 7 * 7, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x).flatten(1))


def vgg16_features(batch_norm: bool) -> nn.Sequential:
    features, channels = nn.Sequential(), 3
    for width, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(count):
            conv = nn.Conv2d(channels, width, 3, padding=1, bias=not batch_norm)
            features.extend([conv, nn.BatchNorm2d(width), nn.ReLU()] if batch_norm else [conv, nn.ReLU()])
            channels = width
        features.append(nn.MaxPool2d(2))
    return features


def _classifier(features: int, classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(features, 4096), nn.ReLU(), nn.Dropout()),
        *(nn.Linear(4096, 4096), nn.ReLU(), nn.Dropout()),
        nn.Linear(4096, classes),
    )
