"""The models that can be named without a file."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn

from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import Shape
from edgepack.models.preprocessing import IMAGENET
from edgepack.models.zoo.binary import BinaryNIN, BinaryResNet18, BinaryVGG11
from edgepack.models.zoo.cifar import CifarDenseNet, CifarVGG16
from edgepack.models.zoo.mobilenet import MobileNetV2
from edgepack.models.zoo.plain import VGG16, AlexNet
from edgepack.models.zoo.resnet import BasicBlock, Bottleneck, CifarResNet, ResNet
from edgepack.models.zoo.upscalers import EDSR, SRResNet
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import step

DEFAULT = "resnet20"


@dataclass(frozen=True)
class ZooEntry:
    create: Callable[[], nn.Module]
    """The network, with random weights."""
    input_shape: Shape
    preprocessing: Preprocessing
    """What the pretrained weights expect."""
    weights_preprocessing: Preprocessing
    """What published checkpoints of this network usually expect: for `--weights` that bear it out."""
    pretrained: Callable[[], dict[str, Tensor]] | None = None


def _from_hub(repository: str, revision: str) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download

    try:
        with step(f"Fetching the weights of {repository}"):
            return load_file(hf_hub_download(repository, "model.safetensors", revision=revision))
    except Exception as error:  # The hub's HTTP client and its storage back end each raise their own kinds.
        raise EdgepackError(
            f"cannot fetch the weights of {repository} from Hugging Face: {error}\n"
            "Check the connection, or download its model.safetensors and pass it with --weights."
        ) from error


_MEAN, _STD = IMAGENET
_CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_CIFAR = Preprocessing(mean=_MEAN, std=_STD, classes=_CIFAR_CLASSES)
_IMAGENET = Preprocessing(mean=_MEAN, std=_STD, resize=256)
_TIMM_A1 = Preprocessing(mean=_MEAN, std=_STD, resize=235, interpolation="bicubic")  # A 95% centre crop.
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
    "mobilenet_v2": ZooEntry(MobileNetV2, _LARGE, _IMAGENET, _IMAGENET),
}
