"""The files that `benchmarks.compare` races: the standing list of trained networks, and any others."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib.cbook import get_sample_data

from benchmarks import onnx_forms
from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.graph import channels_first
from edgepack.models.pictures import normalise, read_pixels
from edgepack.models.source_preprocessing import from_onnx_metadata
from edgepack.util.errors import EdgepackError


@dataclass(frozen=True)
class NetworkFiles:
    name: str
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """What the ONNX file does not state."""
    onnx: Path | None = None
    tflite: Path | None = None
    """Somebody's own conversion, which LiteRT runs beside that of `benchmarks.convert`."""

    @property
    def task(self) -> Literal["classify", "detect", "segment"] | None:
        return "detect" if self.preprocessing.get("task") == "yolox" else self.preprocessing.get("task")

    def samples(self) -> np.ndarray:
        """Two inputs, stacked: a photograph mirrored and as it is, or noise if no preprocessing is known."""
        assert self.onnx
        model, shape = onnx_forms.read(self.onnx)
        picture = channels_first(shape)
        stated = from_onnx_metadata({each.key: each.value for each in model.metadata_props}, picture)
        steps = Preprocessing(**(stated.model_dump() if stated else {}) | self.preprocessing)
        if not steps.normalises:
            return np.random.default_rng(1).standard_normal((2, *shape), np.float32)
        pixels = read_pixels(get_sample_data("grace_hopper.jpg", asfileobj=False), picture, steps)
        both = normalise(np.stack([pixels[:, ::-1], pixels]), steps)
        both = both if picture == shape else np.moveaxis(both, 1, -1)
        return np.repeat(both[:, None], shape[0], 1)


# The pictures that these are scored on are already about 224x224, so nothing is cropped away.
_CLASSIFIER = {"task": "classify", "resize": 224, "interpolation": "bicubic"}
_IMAGENET = _CLASSIFIER | {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_AROUND_ZERO = {"mean": (0.5,), "std": (0.5,)}

TRAINED = {
    "yolo11n": {"task": "detect"},
    "yolox_nano": {"task": "yolox", "bgr": True, "mean": (0,), "std": (1 / 255,)},
    "efficientnet_b0": _IMAGENET,
    "mobilenetv3_small": _IMAGENET,
    "mobilenetv4": _IMAGENET,
    "deeplabv3": {"task": "segment"} | _AROUND_ZERO,
    "vit_tiny": _CLASSIFIER | _AROUND_ZERO,
}
"""The preprocessing of each, by the name of its ONNX file."""

LITERT = [
    "yolo11n_int8",
    "ssd_mobilenet_v1_quant",
    "mobilenet_v2_1.0_224_quant",
    "tf2_mobilenet_v2_1.0_224_ptq",
    "movenet_single_pose_lightning_ptq",
    "deeplabv3_mnv2_dm05_pascal_quant",
]
"""These published .tflite files race as they are, in a table of their own."""


def _found(file: str, folders: Sequence[Path]) -> Path | None:
    return next((folder / file for folder in folders if (folder / file).is_file()), None)


def listed(name: str, folders: Sequence[Path]) -> NetworkFiles:
    """NAME.onnx, and NAME_int8.tflite if there is one, from the first of the folders that has each."""
    file = f"{name}.tflite" if name in LITERT else f"{name}.onnx"
    if not (path := _found(file, folders)):
        raise EdgepackError(
            f"no folder of --models has {file}; docs/performance.md says where "
            "to get it, or choose other networks with --workload"
        )
    if name in LITERT:
        return NetworkFiles(name, tflite=path)
    return NetworkFiles(name, TRAINED[name], path, _found(f"{name}_int8.tflite", folders))


def named(paths: Sequence[Path]) -> list[NetworkFiles]:
    """NAME.tflite or NAME_….tflite is taken for the same network as NAME.onnx."""
    found: dict[str, NetworkFiles] = {}
    for path in sorted(paths, key=lambda path: path.suffix != ".onnx"):
        if path.suffix not in (".onnx", ".tflite") or not path.is_file():
            raise EdgepackError(f"{path} is no .onnx or .tflite file; check the path")
        free = [name for name, each in found.items() if not each.tflite and path.suffix == ".tflite"]
        if name := max(
            (name for name in free if f"{path.stem}_".startswith(f"{name}_")), key=len, default=""
        ):
            found[name] = replace(found[name], tflite=path)
        elif path.stem in found:
            raise EdgepackError(f"two of the files are called {path.name}; rename one")
        else:
            found[path.stem] = NetworkFiles(path.stem, **{path.suffix[1:]: path})
    return list(found.values())
