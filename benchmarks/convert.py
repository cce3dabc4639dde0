"""Workloads in the peers' own formats, kept in the cache, and the check of what a peer makes of them."""

import contextlib
import copy
import sys
import tempfile
import warnings
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from benchmarks import layers, ncnn_int8
from benchmarks.peers import Precision, Task, host_packages
from benchmarks.sysroot import call, made_once
from benchmarks.workloads import Workload
from benchmarks.write_tflite import tflite
from benchmarks.write_xnnpack import xnnpack
from edgepack.util.digests import array_digest, checksum, digest
from edgepack.util.errors import EdgepackError

FP32_TOLERANCE = 1e-4
"""The RMS error over the RMS of PyTorch's outputs. It only has to show that the peer ran the same model."""
ROUNDING_MARGIN, WIDEST_TOLERANCE = 3, 0.5
"""In int8 and fp16, a peer may be this many times as far off as PyTorch with its layers rounded to int8.

The margin is for chance: with ten outputs, the error of one rounding is up to 2.5 times that of another.
"""
CALIBRATION_SAMPLES = 16

_SOURCES = ["convert.py", "layers.py", "ncnn_int8.py", "write_tflite.py", "write_xnnpack.py"]
_CHANNELS_LAST = ("litert", "xnnpack")


@dataclass(frozen=True)
class Converted:
    folder: Path
    shape: tuple[int, ...]

    def task(self, peer: str, precision: Precision = "fp32", threads: int = 1) -> Task:
        stored = "int8" if precision == "int8" else "fp32"
        model, weights = {
            "ncnn": (f"{stored}.ncnn.param", f"{stored}.ncnn.bin"),
            "litert": (f"{precision}.tflite", None),
            "xnnpack": (f"{stored}.xnnpack.json", f"{stored}.xnnpack.bin"),
            "onnxruntime": (f"{stored}.onnx", None),
        }[peer]
        source = self.folder / f"input-{_layout(peer)}.bin"
        weights = weights and str(self.folder / weights)
        return Task(peer, str(self.folder / model), weights, str(source), self.shape, threads, precision)

    def check(self, task: Task, outputs: np.ndarray) -> float:
        """The relative error of the task's outputs, which must be within its precision's tolerance."""
        error = _error(outputs, self._stored(f"expected-{_layout(task.peer)}"))
        limit = ROUNDING_MARGIN * _error(self._stored("rounded-nchw"), self._stored("expected-nchw"))
        limit = FP32_TOLERANCE if task.precision == "fp32" else min(limit, WIDEST_TOLERANCE)
        if not error <= limit:
            raise EdgepackError(
                f"{task.peer} in {task.precision} differs from PyTorch by {error:.2%} on {task.model}, "
                f"where rounding explains {limit:.2%}; the conversion or the peer is at fault"
            )
        return error

    def _stored(self, name: str) -> np.ndarray:
        return np.fromfile(self.folder / f"{name}.bin", "f4")


def _error(outputs: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(outputs - expected) / np.linalg.norm(expected))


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


def _layout(peer: str) -> str:
    return "nhwc" if peer in _CHANNELS_LAST else "nchw"


def convert(workload: Workload) -> Converted:
    packages, module = host_packages(), workload.create_plain()
    if str(packages) not in sys.path:
        sys.path.append(str(packages))
    example = torch.from_numpy(workload.example_input())
    outputs = _outputs(module, example)

    def fill(folder: Path) -> None:
        rounded = _outputs(_rounded(module), example)
        for name, arrays in {"input": [example.numpy()], "expected": outputs, "rounded": rounded}.items():
            for layout, arranged in {"nchw": arrays, "nhwc": map(layers.channels_last, arrays)}.items():
                (folder / f"{name}-{layout}.bin").write_bytes(b"".join(each.tobytes() for each in arranged))
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
            torch.onnx.export(module, (example,), folder / "fp32.onnx", dynamo=False)
            traced = torch.jit.trace(module, example, check_trace=False)
        size = CALIBRATION_SAMPLES, *workload.shape[1:]
        calibration = np.random.default_rng(2).standard_normal(size, dtype=np.float32)
        _write_ncnn(traced, calibration, folder)
        _write_onnx_int8(calibration, folder)
        _write_channels_last(layers.record(module, torch.from_numpy(calibration)), folder)

    # The outputs stand for the architecture.
    arrays = [*outputs, *(x.numpy() for x in module.state_dict().values())]
    contents = [array_digest(array) for array in arrays]
    key = digest(packages.name, contents, [checksum(Path(__file__).with_name(name)) for name in _SOURCES])
    return Converted(made_once(f"model-{key}", fill), workload.shape)


def _write_ncnn(traced: torch.jit.ScriptModule, calibration: np.ndarray, folder: Path) -> None:
    param, weights = folder / "fp32.ncnn.param", folder / "fp32.ncnn.bin"
    shape = ",".join(map(str, (1, *calibration.shape[1:])))
    with tempfile.TemporaryDirectory() as name:
        traced.save(Path(name, "model.pt"))
        options = [f"inputshape=[{shape}]", "fp16=0", f"ncnnparam={param}", f"ncnnbin={weights}"]
        call(host_packages() / "pnnx" / "pnnx", "model.pt", *options, cwd=Path(name))
    (folder / "int8.ncnn.param").write_text(ncnn_int8.int8_param(param.read_text()))
    (folder / "int8.ncnn.bin").write_bytes(ncnn_int8.int8_weights(param, weights, calibration))


def _write_onnx_int8(calibration: np.ndarray, folder: Path) -> None:
    """By ONNX Runtime's own quantiser, with the unsigned activations that its x86 kernels are quickest on."""
    onnx, quantization = import_module("onnx"), import_module("onnxruntime.quantization")
    model = onnx.load(folder / "fp32.onnx")
    feeds = ({model.graph.input[0].name: x[None]} for x in calibration)
    quantization.quantize_static(
        model,
        folder / "int8.onnx",
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def _write_channels_last(network: layers.Network, folder: Path) -> None:
    (folder / "fp16.tflite").write_bytes(tflite(network, fp16=True))
    for precision, each in {"fp32": network, "int8": layers.quantised(network)}.items():
        (folder / f"{precision}.tflite").write_bytes(tflite(each))
        calls, constants = xnnpack(each)
        (folder / f"{precision}.xnnpack.json").write_text(calls)
        (folder / f"{precision}.xnnpack.bin").write_bytes(constants)
