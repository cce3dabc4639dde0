"""Networks in the peers' own formats, kept in the cache, and the check of what a peer makes of them."""

import contextlib
import copy
import json
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from benchmarks import layers, onnx_forms
from benchmarks.onnx_layers import read_layers
from benchmarks.peers import VERSIONS, Precision, Task
from benchmarks.sysroot import made_once
from benchmarks.workloads import Workload
from benchmarks.write_mnn import write_mnn
from benchmarks.write_ncnn import write_ncnn
from benchmarks.write_tflite import tflite
from benchmarks.write_xnnpack import xnnpack
from edgepack.hardware.profile import Profile
from edgepack.util.digests import array_digest, checksum, digest
from edgepack.util.errors import EdgepackError

FP32_TOLERANCE = 1e-4
"""The RMS error over the RMS of the original's outputs. It only has to show that the model is the same."""
MNN_TOLERANCE = 1e-2
"""In float32, MNN approximates exponentials and GELU more coarsely."""
ROUNDING_MARGIN, WIDEST_TOLERANCE = 3, 0.5
"""In int8 and fp16, a peer may be this many times as far off as PyTorch with its layers rounded to int8.

The margin is for chance: with ten outputs, the error of one rounding is up to 2.5 times that of another.
"""
CALIBRATION_SAMPLES = 16
DYNAMIC = "dynamic quantisation"
"""The form of int8 in which only linear layers have it, and quantise their inputs as they run."""

_CHANNELS_LAST = ("litert", "xnnpack")


def _write_litert(source: Path, calibration: np.ndarray, folder: Path) -> None:
    network = read_layers(onnx.load(source), calibration)
    (folder / "fp16.tflite").write_bytes(tflite(network, fp16=True))
    forms = {
        "fp32": network,
        "int8": layers.quantised(network),
        "dynamic": layers.dynamically_quantised(network),
    }
    for form, each in forms.items():
        (folder / f"{form}.tflite").write_bytes(tflite(each))


def _write_xnnpack(source: Path, calibration: np.ndarray, folder: Path) -> None:
    network = read_layers(onnx.load(source), calibration)
    for form, each in {"fp32": network, "int8": layers.quantised(network)}.items():
        calls, constants = xnnpack(each)
        (folder / f"{form}.json").write_text(calls)
        (folder / f"{form}.bin").write_bytes(constants)


_WRITERS = {
    "ncnn": (write_ncnn, ["write_ncnn", "ncnn_param", "ncnn_int8"]),
    "litert": (_write_litert, ["onnx_layers", "layers", "write_tflite"]),
    "xnnpack": (_write_xnnpack, ["onnx_layers", "layers", "write_xnnpack"]),
    "onnxruntime": (onnx_forms.write_int8, []),
    "mnn": (write_mnn, ["write_mnn"]),
}
"""For each peer, what writes its files, and the modules that decide what they hold."""


def _sources(*modules: str) -> list[str]:
    return [checksum(Path(__file__).with_name(f"{name}.py")) for name in modules]


@dataclass(frozen=True)
class Converted:
    """A simplified ONNX file with an input and its outputs. A peer's files are made when first asked for."""

    folder: Path
    shape: tuple[int, ...]
    tolerance: float
    """Of the relative error in int8 and fp16."""
    has_token_layers: bool

    def forms(self, peer: str, precision: Precision) -> list[str]:
        """The ways in which a peer's user could have this precision. The usual one has no name."""
        is_offered = precision == "int8" and peer in ("litert", "onnxruntime", "mnn")
        return ["", DYNAMIC] if is_offered and self.has_token_layers else [""]

    def _files(self, peer: str) -> Path:
        write, modules = _WRITERS[peer]

        def fill(folder: Path) -> None:
            with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
                write(self.folder / "fp32.onnx", np.load(self.folder / "calibration.npy"), folder)

        return made_once(f"{self.folder.name}-{peer}-{digest(_sources(*modules))}", fill)

    def task(
        self,
        peer: str,
        precision: Precision = "fp32",
        threads: int = 1,
        form: str = "",
        on: Profile | None = None,
    ) -> Task:
        """`on` is the board, or None for this machine."""
        stored = "dynamic" if form else "int8" if precision == "int8" else "fp32"
        is_signed = on and on.isa in ("aarch64", "armv7")
        model, weights = {
            "ncnn": (f"{stored}.param", f"{stored}.bin"),
            "litert": (f"{stored if form else precision}.tflite", None),
            "xnnpack": (f"{stored}.json", f"{stored}.bin"),
            "onnxruntime": ("uint8.onnx" if stored == "int8" and not is_signed else f"{stored}.onnx", None),
            "mnn": (f"{stored}.mnn", None),
        }[peer]
        folder = self.folder if model == "fp32.onnx" else self._files(peer)
        source = self.input(peer in _CHANNELS_LAST)
        weights = weights and str(folder / weights)
        return Task(peer, str(folder / model), weights, str(source), self.shape, threads, precision)

    def input(self, channels_last: bool) -> Path:
        return self.folder / f"input-{_layout(channels_last)}.bin"

    def expected(self, channels_last: bool) -> np.ndarray:
        return np.fromfile(self.folder / f"expected-{_layout(channels_last)}.bin", "f4")

    def error(self, task: Task, outputs: np.ndarray) -> float:
        return relative_error(outputs, self.expected(task.peer in _CHANNELS_LAST))

    def refuse(self, task: Task, error: float) -> None:
        """Raises an error unless this relative error is within the tolerance of the task's precision."""
        exact = MNN_TOLERANCE if task.peer == "mnn" else FP32_TOLERANCE
        if not error <= (limit := exact if task.precision == "fp32" else self.tolerance):
            raise EdgepackError(
                f"{task.peer} in {task.precision} differs from the original by {error:.2%} on {task.model}, "
                f"where rounding explains {limit:.2%}; the conversion or the peer is at fault"
            )

    def check(self, task: Task, outputs: np.ndarray) -> None:
        self.refuse(task, self.error(task, outputs))


def relative_error(outputs: np.ndarray, expected: np.ndarray) -> float:
    if outputs.shape != expected.shape:
        raise EdgepackError(f"its outputs have {outputs.size} values, and the original's {expected.size}")
    return float(np.linalg.norm(outputs - expected) / np.linalg.norm(expected))


def _layout(channels_last: bool) -> str:
    return "nhwc" if channels_last else "nchw"


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([each.ravel() for each in arrays], dtype="f4")


def _store(
    folder: Path,
    model: onnx.ModelProto,
    calibration: np.ndarray,
    x: np.ndarray,
    y: list[np.ndarray],
    tolerance: float,
) -> None:
    for name, arrays in {"input": [x], "expected": y}.items():
        _joined(arrays).tofile(folder / f"{name}-nchw.bin")
        _joined([*map(layers.channels_last, arrays)]).tofile(folder / f"{name}-nhwc.bin")
    np.save(folder / "calibration.npy", calibration)
    onnx.save(model := onnx_forms.simplified(model), folder / "fp32.onnx")
    (folder / "facts.json").write_text(json.dumps([x.shape, tolerance, onnx_forms.has_token_layers(model)]))


def _converted(contents: object, fill: Callable[[Path], None]) -> Converted:
    key = digest(VERSIONS, contents, _sources("convert", "onnx_forms"))
    folder = made_once(f"model-{key}", fill)
    shape, *facts = json.loads((folder / "facts.json").read_text())
    return Converted(folder, tuple(shape), *facts)


def convert_file(path: Path, calibration: np.ndarray) -> Converted:
    """`calibration` is a stack of inputs, of which the last is the one that is run."""

    def fill(folder: Path) -> None:
        model, x = onnx_forms.read(path)[0], calibration[-1]
        _store(folder, model, calibration, x, onnx_forms.outputs(model, x), WIDEST_TOLERANCE)

    return _converted([checksum(path), array_digest(calibration)], fill)


@torch.no_grad()
def _outputs(module: nn.Module, x: Tensor) -> list[np.ndarray]:
    return [y.numpy() for y in tree_leaves(module(x))]


def _rounded(module: nn.Module) -> nn.Module:
    """A copy whose convolutions and linear layers round their weights, inputs and outputs to 255 steps."""

    def to_steps(x: Tensor) -> Tensor:
        """With a scale for each filter, or for the one sample."""
        step = x.abs().amax(list(range(1, x.ndim)), keepdim=True) / 127
        return (x / step).round() * step

    module = copy.deepcopy(module)
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.data = to_steps(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: to_steps(*inputs))
            layer.register_forward_hook(lambda _, __, y: to_steps(y))
    return module


def convert(workload: Workload) -> Converted:
    module, example = workload.create_plain(), torch.from_numpy(workload.example_input())
    outputs = _outputs(module, example)

    def fill(folder: Path) -> None:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, (example,), folder / "fp32.onnx", dynamo=False)
        noise = np.random.default_rng(2).standard_normal((CALIBRATION_SAMPLES, *workload.shape), np.float32)
        rounding = relative_error(_joined(_outputs(_rounded(module), example)), _joined(outputs))
        tolerance = min(ROUNDING_MARGIN * rounding, WIDEST_TOLERANCE)
        _store(folder, onnx.load(folder / "fp32.onnx"), noise, example.numpy(), outputs, tolerance)

    # The outputs stand for the architecture.
    arrays = [*outputs, *(x.numpy() for x in module.state_dict().values())]
    return _converted([array_digest(array) for array in arrays], fill)
