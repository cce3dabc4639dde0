"""An ONNX file in ncnn's format, through pnnx."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks import ncnn_int8, ncnn_param
from benchmarks.peers import host_packages
from benchmarks.sysroot import call


def write_ncnn(source: Path, calibration: np.ndarray, folder: Path) -> None:
    param, weights = folder / "fp32.param", folder / "fp32.bin"
    with tempfile.TemporaryDirectory() as name:
        shutil.copyfile(source, Path(name, "model.onnx"))  # pnnx leaves files beside it
        options = ["fp16=0", f"ncnnparam={param}", f"ncnnbin={weights}"]
        call(host_packages() / "pnnx" / "pnnx", "model.onnx", *options, cwd=Path(name))
    lines = ncnn_param.fused(ncnn_param.parse(param.read_text()))
    if any(node.op_type == "SpaceToDepth" for node in onnx.load(source).graph.node):
        for line in (line for line in lines if line.kind == "Reorg"):
            line.options["1"] = "1"  # ONNX's order of channels, where pnnx takes PyTorch's
    param.write_text(ncnn_param.text_of(lines))
    (folder / "int8.param").write_text(ncnn_int8.int8_param(param.read_text()))
    (folder / "int8.bin").write_bytes(ncnn_int8.int8_weights(param, weights, calibration))
