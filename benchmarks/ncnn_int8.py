"""An ncnn model in int8, as `ncnn2table` and `ncnn2int8` would make it. ncnn's wheels have neither tool."""

import io
import math
from pathlib import Path

import numpy as np

from benchmarks.layers import weight_steps
from benchmarks.ncnn_param import CONVOLUTIONS, Line, parse, text_of
from benchmarks.peers import import_peer
from edgepack.util.errors import EdgepackError

_CALIBRATED = (*CONVOLUTIONS, "InnerProduct")
_DYNAMIC = ("Gemm", "SDPA")
"""These quantise their inputs as they run."""
_INT8_TAG = 0x000D4B38


def _handing_on(lines: list[Line]) -> dict[Line, Line]:
    """The convolutions that hand integers straight to another, and those others."""
    readers = {name: line for line in lines for name in line.inputs}  # only a Split shares a value
    pairs = ((line, readers.get(line.outputs[0])) for line in lines if line.kind in CONVOLUTIONS)
    return {line: reader for line, reader in pairs if reader and reader.kind in CONVOLUTIONS}


def int8_param(param: str) -> str:
    """The text of the .param file. With zeros for weights, it needs nothing else."""
    handing_on = _handing_on(lines := parse(param))
    for line in lines:
        if line.kind in _CALIBRATED:
            term = (1 if line.kind == "ConvolutionDepthWise" else 2) + 100 * (line in handing_on)
            line.options["8"] = str(term)
        elif line.kind in _DYNAMIC:
            line.options["18"] = "2"
    return text_of(lines)


def _input_scales(param: Path, weights: Path, names: list[str], calibration: np.ndarray) -> dict[str, float]:
    ncnn = import_peer("ncnn")
    net, largest = ncnn.Net(), dict.fromkeys(names, 1e-8)
    net.opt.lightmode = net.opt.use_fp16_storage = net.opt.use_bf16_storage = False
    net.opt.num_threads = 1
    if net.load_param(str(param)) or net.load_model(str(weights)):
        raise EdgepackError("ncnn cannot load what pnnx made of the network")
    for sample in calibration:
        with net.create_extractor() as extractor:
            extractor.input(net.input_names()[0], ncnn.Mat(sample[0]).clone())
            for name in names:
                largest[name] = max(largest[name], np.abs(np.array(extractor.extract(name)[1])).max())
    return {name: 127 / value for name, value in largest.items()}


def _rounded(source: io.BytesIO, size: int, rows: int) -> tuple[bytes, np.ndarray]:
    """The next weights in int8, and the scale of each row."""
    if source.read(4) != bytes(4):  # the tag of float32
        raise EdgepackError("the quantiser for ncnn has no rule for a layer that has weights")
    weight = np.frombuffer(source.read(4 * size), "f4").reshape(rows, -1)
    steps = weight_steps(weight, 0)
    data = np.rint(weight / steps[:, None]).astype("i1").tobytes()
    return _INT8_TAG.to_bytes(4, "little") + data + bytes(-size % 4), 1 / steps


def int8_weights(param: Path, weights: Path, calibration: np.ndarray) -> bytes:
    """The .bin file, from one of float32."""
    handing_on = _handing_on(lines := parse(param.read_text()))
    names = [line.inputs[0] for line in lines if line.kind in _CALIBRATED]
    scales = _input_scales(param, weights, names, calibration)
    source, out = io.BytesIO(weights.read_bytes()), bytearray()
    for line in lines:
        option = {int(key): int(value) for key, value in line.options.items() if value.isdigit()}
        if line.kind in _CALIBRATED:
            has_bias, size = (1, 2) if line.kind == "InnerProduct" else (5, 6)
            data, own = _rounded(source, option[size], option.get(7, option[0]))  # a scale a group, if any
            ends = [scales[each.inputs[0]] for each in (line, handing_on.get(line)) if each]
            out += (
                data + source.read(4 * option[0] * option.get(has_bias, 0)) + np.float32([*own, *ends]).data
            )
        elif line.kind == "Gemm" and option.get(5):
            data, own = _rounded(source, option[8] * option[9], 1)
            out += data + source.read((4 + 4 * option[8]) * (option.get(10) == 4)) + own.tobytes()
        elif line.kind == "LayerNorm":
            out += source.read(8 * option[0] * option.get(2, 1))
        elif line.kind == "MemoryData":
            out += source.read(4 * math.prod(option.get(key, 1) for key in (0, 1, 2, 11)))
    if source.read():
        raise EdgepackError("the quantiser for ncnn has no rule for a layer that has weights")
    return bytes(out)
