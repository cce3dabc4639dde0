"""What `edgepack compress --method int8` makes of a raced file by default, and how accurate that is."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

import edgepack
from benchmarks.networks import NetworkFiles
from benchmarks.sysroot import kept, remembered
from edgepack.formats.accuracy import MEASURES
from edgepack.models.inputs import read_inputs
from edgepack.models.model import Model
from edgepack.models.options import with_preprocessing
from edgepack.models.sources import open_model
from edgepack.util.digests import checksum, digest
from edgepack.util.errors import EdgepackError
from edgepack.util.files import cache_dir
from edgepack.util.progress import note

_SEGMENTED = 64  # pictures, whose inputs are all held in memory


@dataclass(frozen=True)
class Sources:
    int8: Path | None = None
    """The folder of each network's NAME.epk."""
    calibration: Path | None = None
    imagenet: Path | None = None
    coco: Path | None = None

    def fitted(self, task: str | None) -> Path | None:
        """The data that calibrates a network of this task."""
        if task in ("detect", "segment"):
            return self.coco and self.coco / ("data.yaml" if task == "detect" else "images/train2017")
        return self.calibration

    def scored(self, task: str | None) -> Path | None:
        if task in ("detect", "segment"):
            return self.coco and self.coco / ("data.yaml" if task == "detect" else "images/val2017")
        return self.imagenet if task else None


def float_model(files: NetworkFiles) -> Model:
    return with_preprocessing(open_model(files.onnx), files.preprocessing)


def _kept_int8(files: NetworkFiles, sources: Sources) -> Path:
    if sources.int8:
        return sources.int8 / f"{files.name}.epk"
    key = digest(checksum(files.onnx), files.preprocessing, sources.fitted(files.task))
    return cache_dir("peers") / f"{files.name}-{key}.epk"


def require_data(files: NetworkFiles, sources: Sources) -> None:
    """A network of the standing list is calibrated on real pictures, never on synthesised ones."""
    if files.task and not sources.fitted(files.task) and not _kept_int8(files, sources).exists():
        option = "--calibration" if files.task == "classify" else "--coco"
        raise EdgepackError(
            f"there is no int8 model of {files.name} yet, and nothing to calibrate one on; "
            f"give {option}, or an --int8 folder that has {files.name}.epk"
        )


def default_int8(files: NetworkFiles, sources: Sources) -> Path:
    """The .epk file, which is made only if it is not there."""
    if not (path := _kept_int8(files, sources)).exists():
        if not (data := sources.fitted(files.task)):
            note(f"With no --calibration, {files.name} gets --plain int8; pictures may change its time.")
        edgepack.save(edgepack.compress(float_model(files), "int8", data=data, plain=not data), path)
    return path


def _own_masks(model: Model, folder: Path) -> TensorDataset:
    """Pictures, labelled with the classes that the model itself gives their pixels."""
    paths = sorted(folder.glob("*.jpg"))[:_SEGMENTED]
    if not paths:
        raise EdgepackError(f"{folder} has no .jpg files; check --coco")
    inputs = torch.from_numpy(np.concatenate([read_inputs(model, [path])[0] for path in paths]))
    with torch.no_grad():
        return TensorDataset(inputs, torch.cat([model.module(x[None]).argmax(1) for x in inputs]))


def _score(files: NetworkFiles, path: Path, data: Path, board: str | None) -> str:
    scored: Any = _own_masks(float_model(files), data) if files.task == "segment" else data
    steps = float_model(files).preprocessing
    return f"{100 * edgepack.evaluate(path, scored, preprocessing=steps, board=board).value:.1f}"


def accuracy(files: NetworkFiles, sources: Sources, compute: bool) -> str:
    """The float model's score in PyTorch and the int8 program's on this machine, or nothing if not known.

    Each is kept by its file's checksum and the data's path. Without `compute`, only those are given.
    """
    if not (data := sources.scored(files.task)):
        return ""

    def score(path: Path, board: str | None) -> str | None:
        key = f"accuracy-{digest(checksum(path), files.preprocessing, data.resolve(), board)}"
        return remembered(key, partial(_score, files, path, data, board)) if compute else kept(key)

    int8 = default_int8(files, sources) if compute else _kept_int8(files, sources)
    if not (int8.exists() and (after := score(int8, "host"))):
        return ""
    if files.task == "segment":
        return f"{MEASURES['miou'].title} {after} against float32's masks"
    measure = MEASURES["map" if files.task == "detect" else "top1"]
    return f"{measure.title} {score(files.onnx, None)} / {after}"
