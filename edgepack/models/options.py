"""Apply the user's options for preprocessing, classes and the task to a model, and check them against it."""

from dataclasses import replace

from pydantic import ValidationError

from edgepack.formats.classes import listed_classes
from edgepack.formats.outputs import ANCHOR_PARTS
from edgepack.formats.preprocessing import Preprocessing, PreprocessingSource, given_parts
from edgepack.graph.affine import entry_affine
from edgepack.models.classes import with_kept_classes
from edgepack.models.heads import find_head
from edgepack.models.model import Model
from edgepack.models.preprocessing import for_integers, usual_choices
from edgepack.util.errors import EdgepackError

_BYTES_STD = 1 / 64
"""A smaller std spreads pixels over about the range of a byte."""


def with_preprocessing(model: Model, given: PreprocessingSource) -> Model:
    """Return the model with the given parts of its preprocessing replaced, and with only `keep_classes`."""
    parts = given_parts(given)
    if (kept := parts.pop("keep_classes", None)) is not None:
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
        raise EdgepackError(f"--mean and --std go together; {usual_choices(model)}")
    if "mean" in parts and steps.mean and max(steps.mean) > 1:
        raise EdgepackError(
            f"--mean has {max(steps.mean):g}, but applies to pixels scaled to [0, 1]; "
            "divide the mean and the std by 255, as in --mean 127.5/255 --std 127.5/255"
        )
    if "mean" in parts or "std" in parts:
        steps = _for_own_input(model, steps)
    model = replace(model, preprocessing=steps)
    if parts.get("task") or decoding:
        find_head(model)
    return model


def _for_own_input(model: Model, steps: Preprocessing) -> Preprocessing:
    """Where a model takes 8-bit integers, turn a mean and std for its real values into theirs."""
    own = model.preprocessing
    if not (own and own.std and steps.mean and steps.std and max(own.std) < _BYTES_STD <= min(steps.std)):
        return steps
    scale, shift = entry_affine(model.graph)
    return steps.model_copy(update=for_integers(steps.mean, steps.std, scale, -shift / scale))


def _option(field: str | int) -> str:
    return f"--{field}".replace("_", "-")
