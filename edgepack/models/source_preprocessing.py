"""Read the preprocessing that comes with a model, in timm's configuration or an ONNX file's metadata."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from math import floor
from pathlib import Path
from typing import Any

from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import Shape
from edgepack.graph.vocabulary import check_shape
from edgepack.graph.writer import FAULTS
from edgepack.models.model import Model
from edgepack.util.errors import EdgepackError

_MALFORMED = (*FAULTS, SyntaxError, MemoryError)
# ONNX's Image.NominalPixelRange, as the values that black and white take.
_RANGES = {
    "nominalrange_0_255": (0, 255),
    "nominalrange_16_235": (16, 235),
    "normalized_0_1": (0, 1),
    "normalized_1_1": (-1, 1),
}
# What it calls segmentation is a detector that also gives a mask for each box.
_ULTRALYTICS_TASKS = {"detect": "detect", "segment": "detect", "semantic": "segment", "pose": "pose"}


def with_timm_config(model: Model, weights: Path | None, architecture: str | None) -> Model | None:
    """Apply the config.json beside the weights, if it is this architecture's, or else the module's own."""
    own = getattr(model.module, "pretrained_cfg", None)
    own = own if isinstance(own, Mapping) else {}
    beside = timm_config_beside(weights) if weights else {}
    if weights and beside and (architecture or own.get("architecture")) in (None, beside["architecture"]):
        config, source = beside, str(weights.with_name("config.json"))
    elif "mean" in own and model.preprocessing is None and not model.input_shapes:
        config, source = dict(own), f"the pretrained_cfg of {model.name}"
    else:
        return None
    try:
        shape = check_shape((1, *config["input_size"]))
        shapes = model.input_shapes or [shape]
        count = getattr(model.module, "num_classes", None)
        preprocessing = _timm(config, shapes[0], count)
    except _MALFORMED as error:
        raise EdgepackError(
            f"{source} has no usable input_size, mean, std, crop_pct and interpolation; correct or remove it"
        ) from error
    return replace(model, input_shapes=shapes, preprocessing=preprocessing)


def timm_config_beside(weights: Path) -> dict[str, Any]:
    """Return timm's config.json beside the weights, or {}. Older ones have no `pretrained_cfg` level."""
    with suppress(OSError, *_MALFORMED):
        whole = json.loads(weights.with_name("config.json").read_bytes())
        config = {**whole.get("pretrained_cfg", {}), **whole}
        if "architecture" in config and "mean" in config:
            return config
    return {}


def _timm(config: Mapping[str, Any], shape: Shape, count: int | None) -> Preprocessing:
    cropped = config.get("crop_mode") in (None, "center")
    names = config.get("label_names")
    return Preprocessing(
        mean=config["mean"],
        std=config["std"],
        resize=floor(min(shape[2:]) / (config.get("crop_pct") or 0.875)) if cropped else None,
        interpolation="bilinear" if config.get("interpolation") == "bilinear" else "bicubic",
        classes=_names(names) if names and count in (None, len(names)) else None,  # The head may be new.
    )


def _names(names: Any) -> tuple[str, ...]:
    if isinstance(names, Mapping):
        indexed = {int(index): name for index, name in names.items()}
        names = [indexed[index] for index in range(len(indexed))]
    return tuple(map(str, names))


def from_onnx_metadata(metadata: Mapping[str, str], shape: Shape) -> Preprocessing | None:
    """Return the preprocessing that the metadata settles. Anyone may use its keys, so the rest is skipped."""
    entries = {key.lower(): value.strip() for key, value in metadata.items()}
    options: dict[str, Any] = {}
    with suppress(*_MALFORMED):
        if entries.get("image.colorspacegamma", "srgb").lower() == "srgb":
            options = Preprocessing(**_onnx_scale(entries, shape)).model_dump(exclude_unset=True)
    with suppress(*_MALFORMED):
        names = _literal(entries, "names", "class_names", "classes", "labels", "label_names", "id2label")
        if names and isinstance(names, list | tuple | dict):
            options["classes"] = _names(names)
    if entries.get("image.bitmappixelformat", "").lower().startswith("bgr"):
        options["bgr"] = True
    return Preprocessing(**options) if options else None


def _literal(entries: Mapping[str, str], *keys: str) -> Any:
    texts = [entries[key] for key in keys if key in entries]
    return ast.literal_eval(texts[0]) if texts else None


def _onnx_scale(entries: Mapping[str, str], shape: Shape) -> dict[str, Any]:
    mean, std = (_literal(entries, key, f"image_{key}") for key in ("mean", "std"))
    span = entries.get("image.nominalpixelrange")
    if len(shape) != 4 or (mean is None) != (std is None) or (span and mean is not None):
        return {}
    if span:
        black, white = _RANGES[span.lower()]
        return {"mean": [-black / (white - black)], "std": [1 / (white - black)]}
    if mean is not None:
        mean, std = (list(each) if isinstance(each, list | tuple) else [each] for each in (mean, std))
        unit = 255 if min(std) > 1 else 1
        # A mean of 0 to 255 with a std of 1 is Caffe's convention, whose channel order is left unsaid.
        if max(mean + std) > unit or not {len(mean), len(std)} <= {1, shape[1]}:
            return {}
        return {"mean": [each / unit for each in mean], "std": [each / unit for each in std]}
    return _ultralytics(entries, shape) if entries.get("author") == "Ultralytics" else {}


def _ultralytics(entries: Mapping[str, str], shape: Shape) -> dict[str, Any]:
    """Return Ultralytics' options: RGB in [0, 1], letterboxed except for classes, depth and RT-DETR."""
    task, options = entries.get("task", ""), dict[str, Any](mean=[0], std=[1])
    if task == "classify":
        return options | {"resize": min(shape[2:])}
    if task in ("detect", "segment", "semantic", "pose", "obb") and entries.get("head") != "RTDETRDecoder":
        options["fit"] = "letterbox"
    if task == "pose" and "kpt_shape" in entries:
        options["keypoint_shape"] = _literal(entries, "kpt_shape")
    return options | {"task": _ULTRALYTICS_TASKS.get(task)}
