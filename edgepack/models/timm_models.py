"""Open `timm:NAME` with our own definition of the network where there is one, and else with timm."""

import importlib
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

from torch import nn

from edgepack.models import hub
from edgepack.models.checkpoints import load_weights
from edgepack.models.model import Model
from edgepack.models.source_preprocessing import timm_config_beside, with_timm_config
from edgepack.models.torchvision_import import torchvision_may_import
from edgepack.models.zoo import inverted
from edgepack.models.zoo.inverted import InvertedNet
from edgepack.models.zoo.resnet import BasicBlock, Bottleneck, ResNet
from edgepack.util.errors import EdgepackError

PREFIX = "timm:"
_V2, _SMALL, _LARGE = inverted.MOBILENET_V2, inverted.MOBILENET_V3_SMALL, inverted.MOBILENET_V3_LARGE
DEFINED: dict[str, tuple[Callable[..., nn.Module], str]] = {
    "resnet18": (partial(ResNet, BasicBlock, (2, 2, 2, 2)), "a1_in1k"),
    "resnet34": (partial(ResNet, BasicBlock, (3, 4, 6, 3)), "a1_in1k"),
    "resnet50": (partial(ResNet, Bottleneck, (3, 4, 6, 3)), "a1_in1k"),
    "resnet101": (partial(ResNet, Bottleneck, (3, 4, 23, 3)), "a1h_in1k"),
    "mobilenetv2_050": (partial(InvertedNet, _V2, 0.5), "lamb_in1k"),
    "mobilenetv2_100": (partial(InvertedNet, _V2), "ra_in1k"),
    "mobilenetv2_140": (partial(InvertedNet, _V2, 1.4), "ra_in1k"),
    "mobilenetv3_small_050": (partial(InvertedNet, _SMALL, 0.5), "lamb_in1k"),
    "mobilenetv3_small_075": (partial(InvertedNet, _SMALL, 0.75), "lamb_in1k"),
    "mobilenetv3_small_100": (partial(InvertedNet, _SMALL), "lamb_in1k"),
    "mobilenetv3_large_100": (partial(InvertedNet, _LARGE), "ra_in1k"),
    "efficientnet_lite0": (partial(InvertedNet, inverted.EFFICIENTNET_LITE0), "ra_in1k"),
    "efficientnet_b0": (partial(InvertedNet, inverted.EFFICIENTNET_B0), "ra_in1k"),
}
"""This maps timm's name of an architecture to our network, and to the tag of timm's default weights."""


def from_timm(name: str, pretrained: bool) -> Model:
    """Open ARCHITECTURE[.TAG], OWNER/REPOSITORY on the hub, or a folder with a repository's files."""
    folder = Path(os.path.expanduser(name))
    is_local = name.startswith((".", "/", "~")) or ("/" in name and os.path.isdir(folder))
    is_timms = not is_local and "/" not in name
    model: Model | None
    if is_timms and name.partition(".")[0] not in DEFINED:
        model = _by_package(name, name, pretrained)
    else:
        tagged = f"{name}.{DEFINED[name][1]}" if name in DEFINED else name
        repository = f"timm/{tagged}" if is_timms else name
        remedy = "Check the name and the connection, or download the repository and give timm:./FOLDER."
        file = folder.joinpath if is_local else partial(hub.fetch, repository, remedy=remedy)
        path = file("config.json")
        config = timm_config_beside(path)
        if not config:
            raise EdgepackError(f"{path} is missing, or is not timm's configuration; check {PREFIX}{name}")
        architecture, classes = str(config["architecture"]), config.get("num_classes", 1000)
        if type(classes) is not int or not 0 <= classes <= 1 << 17:
            raise EdgepackError(f"{path} has {classes!r} as num_classes; correct it")
        if architecture in DEFINED and classes and _is_standard(config):
            module = DEFINED[architecture][0](classes=classes)
            if pretrained:
                module = load_weights(module, file(hub.WEIGHTS))
            model = with_timm_config(Model(module, [], folder.absolute().name), path, None)
        else:
            model = _by_package(
                f"local-dir:{folder}" if is_local else f"hf-hub:{repository}", name, pretrained
            )
    assert model and model.preprocessing
    steps, outputs = model.preprocessing, getattr(model.module, "num_classes", None) or _outputs(model.module)
    if pretrained and not steps.classes and outputs == 1000 and (is_timms or name.startswith("timm/")):
        steps = steps.model_copy(update={"classes": hub.imagenet_classes()})
    return replace(model, preprocessing=steps.model_copy(update={"task": "classify" if outputs else None}))


def _is_standard(config: dict[str, object]) -> bool:
    return not config.get("model_args") and config.get("global_pool", "avg") == "avg"


def _outputs(module: nn.Module) -> int | None:
    return getattr(list(module.children())[-1], "out_features", None)


def import_timm(name: str) -> ModuleType:
    """Return the timm package, or raise an error that says how to get it for this model."""
    try:
        with torchvision_may_import():
            return importlib.import_module("timm")
    except Exception as error:  # A torchvision that was built for another torch may raise anything.
        raise EdgepackError(
            f"{PREFIX}{name} needs the timm package, which does not import: {error}\n"
            f"Run pip install 'edgepack[timm]'. Without it there are {', '.join(DEFINED)}."
        ) from error


def _by_package(source: str, name: str, pretrained: bool) -> Model:
    timm = import_timm(name)
    try:
        with redirect_stdout(sys.stderr):
            module = timm.create_model(source, pretrained=pretrained)
    except Exception as error:  # Its own, the hub's and torch's.
        raise EdgepackError(
            f"timm cannot create {name}: {error}\nCheck the name and the connection."
        ) from error
    model = with_timm_config(Model(module, [], Path(name).absolute().name), None, None)
    if model is None:
        raise EdgepackError(f"timm gives no input size and mean for {name}; name it as FILE.py:NAME instead")
    return model
