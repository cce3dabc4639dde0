"""Decide which mean and std a model's pictures get. Those of a trained model are never guessed."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import channels_first
from edgepack.models.model import Model
from edgepack.util.errors import EdgepackError

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CONVENTIONS: dict[str, tuple[tuple[float, ...], tuple[float, ...]]] = {
    "ImageNet's (torchvision, timm)": IMAGENET,
    "0 to 1 (ToTensor alone, YOLO)": ((0,), (1,)),
    "-1 to 1 (Inception, TensorFlow)": ((0.5,), (0.5,)),
    "0 to 255": ((0,), (1 / 255,)),
}
"""These are the usual means and standard deviations."""


def as_options(mean: tuple[float, ...], std: tuple[float, ...]) -> str:
    means, stds = (",".join("1/255" if x == 1 / 255 else f"{x:g}" for x in part) for part in (mean, std))
    return f"--mean {means} --std {stds}"


def for_integers(
    mean: Sequence[float], std: Sequence[float], scale: float, zero: float
) -> dict[str, tuple[float, ...]]:
    """Turn the mean and std that give real values into those that give an input's integers."""
    steps = np.array(std) * scale
    return {"mean": tuple((np.array(mean) - zero * steps).tolist()), "std": tuple(steps.tolist())}


def norms_never_saw_data(module: nn.Module) -> bool:
    """Return whether the module has batch norms, and none of them has seen data."""
    means = [getattr(part, "running_mean", None) for part in module.modules()]
    seen = [bool(mean.any()) for mean in means if mean is not None]
    return bool(seen) and not any(seen)


def is_untrained(model: Model) -> bool:
    """Return whether the model's weights mean nothing. Those in int8 and float16 are in no `state_dict`."""
    module = model.module
    has_weights = module.state_dict() or any(not each.is_floating_point() for each in module.buffers())
    return model.random_weights or not has_weights or norms_never_saw_data(module)


def for_pixels(model: Model) -> Preprocessing:
    """Return the preprocessing with a mean and std. Random weights take any, but others are never guessed."""
    steps = model.preprocessing or Preprocessing()
    if steps.normalises:
        return steps
    if is_untrained(model):
        return steps.model_copy(update={"mean": (0.0,), "std": (1.0,)})
    raise EdgepackError(
        f"{model.name} does not say how pictures are normalised for it, and a wrong guess gives wrong "
        f"answers; {usual_choices(model)}"
    )


def usual_choices(model: Model) -> str:
    shape = channels_first(model.input_shapes[0]) if model.input_shapes else ()
    lines = ["give those that it was trained with. The usual ones are:"]
    for name, (mean, std) in CONVENTIONS.items():
        if len(mean) == 1 or shape[1:2] == (len(mean),):
            crop = " --resize 256" if len(mean) > 1 and shape[2:] == (224, 224) else ""
            lines.append(f"  {name:32} {as_options(mean, std)}{crop}")
    return "\n".join([*lines, 'In Python, pass preprocessing={"mean": ..., "std": ...}.'])
