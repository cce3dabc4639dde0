"""Apply the user's preprocessing options to a model, and check them against it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import ValidationError

from edgepack.formats.classes import listed_classes
from edgepack.formats.preprocessing import ANCHOR_PARTS, Preprocessing, PreprocessingSource, given_parts
from edgepack.graph.graph import channels_first
from edgepack.util.errors import EdgepackError

if TYPE_CHECKING:
    from torch import nn

    from edgepack.models.model import Model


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


def with_preprocessing(model: Model, given: PreprocessingSource) -> Model:
    """Return the model with the given parts of its preprocessing replaced, and with only `keep_classes`."""
    parts = given_parts(given)
    if (kept := parts.pop("keep_classes", None)) is not None:
        from edgepack.models.classes import with_kept_classes

        return with_kept_classes(with_preprocessing(model, parts), listed_classes(kept))
    if not parts:
        return model
    for name in ("mean", "std"):
        if isinstance(parts.get(name), int | float):
            parts[name] = [parts[name]]
    if parts.get("resize"):
        if parts.get("fit") in ("stretch", "letterbox"):
            raise EdgepackError(f"--resize crops the picture, and --fit {parts['fit']} does not; give one")
        parts.setdefault("fit", None)
    if parts.get("anchors") and parts.setdefault("task", "ssd") not in ("ssd", "detect", "none"):
        raise EdgepackError(f"--anchors are an SSD's, and --task is {parts['task']}; drop one")
    try:
        steps = Preprocessing(**(model.preprocessing or Preprocessing()).model_dump() | parts)
    except ValidationError as error:
        fault = error.errors()[0]
        raise EdgepackError(f"{_option(fault['loc'][0])} has {fault['input']!r}: {fault['msg']}") from error
    decoding = [name for name in ANCHOR_PARTS if parts.get(name)]
    if decoding and not steps.anchors:
        raise EdgepackError(f"{_option(decoding[0])} goes with --anchors; give their file too")
    if bool(steps.mean) != bool(steps.std):
        raise EdgepackError(f"--mean and --std go together; {_choices(model)}")
    if "mean" in parts and steps.mean and max(steps.mean) > 1:
        raise EdgepackError(
            f"--mean has {max(steps.mean):g}, but applies to pixels scaled to [0, 1]; "
            "divide the mean and the std by 255, as in --mean 127.5/255 --std 127.5/255"
        )
    model = replace(model, preprocessing=steps)
    if parts.get("task") or decoding:
        from edgepack.models.heads import find_head

        find_head(model)
    return model


def _option(field: str | int) -> str:
    return f"--{field}".replace("_", "-")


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
        f"answers; {_choices(model)}"
    )


def _choices(model: Model) -> str:
    shape = channels_first(model.input_shapes[0]) if model.input_shapes else ()
    lines = ["give those that it was trained with. The usual ones are:"]
    for name, (mean, std) in CONVENTIONS.items():
        if len(mean) == 1 or shape[1:2] == (len(mean),):
            crop = " --resize 256" * (len(mean) > 1 and shape[2:] == (224, 224))
            lines.append(f"  {name:32} {as_options(mean, std)}{crop}")
    return "\n".join([*lines, 'In Python, pass preprocessing={"mean": ..., "std": ...}.'])
