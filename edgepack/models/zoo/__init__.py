"""List the models that can be named without a file."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import Shape
from edgepack.models import hub
from edgepack.models.preprocessing import IMAGENET
from edgepack.models.zoo.binary import BinaryNIN, BinaryResNet18, BinaryVGG11
from edgepack.models.zoo.cifar import CifarDenseNet, CifarVGG16
from edgepack.models.zoo.inverted import MOBILENET_V2, InvertedNet
from edgepack.models.zoo.mobilenet import MobileNetV2
from edgepack.models.zoo.plain import VGG16, AlexNet
from edgepack.models.zoo.resnet import BasicBlock, Bottleneck, CifarResNet, ResNet
from edgepack.models.zoo.upscalers import EDSR, SRResNet

DEFAULT = "resnet20"


@dataclass(frozen=True)
class ZooEntry:
    create: Callable[[], nn.Module]
    input_shape: Shape
    preprocessing: Preprocessing
    """The pretrained weights expect this preprocessing."""
    weights_preprocessing: Preprocessing
    """Published checkpoints usually expect this. It is used for `--weights` that bear it out."""
    pretrained: Callable[[], dict[str, Tensor]] | None = None

    @property
    def is_imagenet(self) -> bool:
        return self.pretrained is not None and self.input_shape == _LARGE


def _from_hub(repository: str, revision: str, other: str = f"its {hub.WEIGHTS}") -> dict[str, Tensor]:
    remedy = f"Check the connection, or download {other} and pass it with --weights."
    return load_file(hub.fetch(repository, hub.WEIGHTS, revision, remedy=remedy))


def _mobilenet_v2() -> dict[str, Tensor]:
    """Return timm's weights under torchvision's names. Both list the same layers in the same order."""
    repository, revision = "timm/mobilenetv2_100.ra_in1k", "5afa12513b048c79b9147a5d210e9bdc50035481"
    state = _from_hub(repository, revision, "a checkpoint of torchvision's")
    with torch.device("meta"):
        names = zip(MobileNetV2().state_dict(), InvertedNet(MOBILENET_V2).state_dict(), strict=True)
    return {ours: state[timms] for ours, timms in names}


_MEAN, _STD = IMAGENET
_CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_CIFAR = Preprocessing(mean=_MEAN, std=_STD, classes=_CIFAR_CLASSES)
_IMAGENET = Preprocessing(mean=_MEAN, std=_STD, resize=256)
_TIMM_A1 = Preprocessing(mean=_MEAN, std=_STD, resize=235, interpolation="bicubic")  # A 95% centre crop.
_TIMM_RA = Preprocessing(mean=_MEAN, std=_STD, resize=256, interpolation="bicubic")
_PHOTOS = Preprocessing(mean=(0.45,), std=(0.25,), interpolation="bicubic")
_RESNET20 = Path(__file__).with_name("resnet20.safetensors")
_PATCH = (1, 3, 48, 48)
_SMALL, _LARGE = (1, 3, 32, 32), (1, 3, 224, 224)

ZOO: dict[str, ZooEntry] = {
    "resnet20": ZooEntry(partial(CifarResNet, 20), _SMALL, _CIFAR, _CIFAR, partial(load_file, _RESNET20)),
    "resnet56": ZooEntry(partial(CifarResNet, 56), _SMALL, _CIFAR, _CIFAR),
    "resnet18": ZooEntry(
        partial(ResNet, BasicBlock, (2, 2, 2, 2)),
        _LARGE,
        _TIMM_A1,
        _IMAGENET,
        partial(_from_hub, "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"),
    ),
    "resnet50": ZooEntry(
        partial(ResNet, Bottleneck, (3, 4, 6, 3)),
        _LARGE,
        _TIMM_A1,
        _IMAGENET,
        partial(_from_hub, "timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef"),
    ),
    "densenet40": ZooEntry(CifarDenseNet, _SMALL, _CIFAR, _CIFAR),
    "vgg16_cifar": ZooEntry(CifarVGG16, _SMALL, _CIFAR, _CIFAR),
    "srresnet": ZooEntry(SRResNet, _PATCH, _PHOTOS, _PHOTOS),
    "edsr": ZooEntry(EDSR, _PATCH, _PHOTOS, _PHOTOS),
    "edsr_small": ZooEntry(partial(EDSR, 2, 4, 32, gain=1, skip=True), _PATCH, _PHOTOS, _PHOTOS),
    "binary_nin": ZooEntry(BinaryNIN, _SMALL, _CIFAR, _CIFAR),
    "binary_vgg11": ZooEntry(BinaryVGG11, _SMALL, _CIFAR, _CIFAR),
    "binary_resnet18": ZooEntry(BinaryResNet18, _SMALL, _CIFAR, _CIFAR),
    "alexnet": ZooEntry(AlexNet, (1, 3, 227, 227), _IMAGENET, _IMAGENET),
    "vgg16": ZooEntry(VGG16, _LARGE, _IMAGENET, _IMAGENET),
    "mobilenet_v2": ZooEntry(MobileNetV2, _LARGE, _TIMM_RA, _IMAGENET, _mobilenet_v2),
}
