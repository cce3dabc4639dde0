"""An ncnn model in int8, as `ncnn2table` and `ncnn2int8` would make it. ncnn's wheels have neither tool."""

import io
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks.layers import weight_steps

_CONVOLUTIONS = ("Convolution", "ConvolutionDepthWise")
_INT8_TAG = 0x000D4B38


@dataclass
class _Line:
    """One layer of a .param file."""

    text: str
    kind: str
    inputs: list[str]
    outputs: list[str]
    options: dict[str, str]
    next: "_Line | None" = None
    """The convolution to which this one hands integers."""

    @property
    def weighted(self) -> bool:
        return self.kind in (*_CONVOLUTIONS, "InnerProduct")


def _parse(param: str) -> tuple[list[str], list[_Line]]:
    magic, counts, *rest = param.splitlines()
    lines = []
    for text in rest:
        kind, _, inputs, outputs, *fields = text.split()
        first, end = int(inputs), int(inputs) + int(outputs)
        options = dict(field.split("=") for field in fields[end:])
        lines.append(_Line(text, kind, fields[:first], fields[first:end], options))
    readers = {name: line for line in lines for name in line.inputs}  # only a Split shares a value
    for line in lines:
        reader = readers.get(line.outputs[0])
        if line.kind in _CONVOLUTIONS and reader and reader.kind in _CONVOLUTIONS:
            line.next = reader
    return [magic, counts], lines


def int8_param(param: str) -> str:
    """The text of the .param file. With zeros for weights, it needs nothing else."""
    header, lines = _parse(param)
    for line in lines:
        if line.weighted:
            line.text += f" 8={(1 if line.kind == 'ConvolutionDepthWise' else 2) + 100 * bool(line.next)}"
    return "\n".join([*header, *(line.text for line in lines), ""])


def _input_scales(param: Path, weights: Path, names: list[str], calibration: np.ndarray) -> dict[str, float]:
    ncnn = import_module("ncnn")
    net, largest = ncnn.Net(), dict.fromkeys(names, 0.0)
    net.opt.lightmode = net.opt.use_fp16_storage = net.opt.use_bf16_storage = False
    net.opt.num_threads = 1
    assert net.load_param(str(param)) == net.load_model(str(weights)) == 0
    for sample in calibration:
        with net.create_extractor() as extractor:
            extractor.input(net.input_names()[0], ncnn.Mat(sample).clone())
            for name in names:
                largest[name] = max(largest[name], np.abs(np.array(extractor.extract(name)[1])).max())
    return {name: 127 / value for name, value in largest.items()}


def int8_weights(param: Path, weights: Path, calibration: np.ndarray) -> bytes:
    """The .bin file, from one of float32 in which only convolutions and linear layers have weights."""
    lines = [line for line in _parse(param.read_text())[1] if line.weighted]
    scales = _input_scales(param, weights, [line.inputs[0] for line in lines], calibration)
    source, out = io.BytesIO(weights.read_bytes()), bytearray()
    for line in lines:
        has_bias, size = ("1", "2") if line.kind == "InnerProduct" else ("5", "6")
        outputs = int(line.options["0"])
        assert source.read(4) == bytes(4), "the tag of float32"
        weight = np.frombuffer(source.read(4 * int(line.options[size])), "f4")
        weight = weight.reshape(int(line.options.get("7", outputs)), -1)  # a scale for each group, if any
        steps = weight_steps(weight, 0)
        out += _INT8_TAG.to_bytes(4, "little") + np.rint(weight / steps[:, None]).astype("i1").tobytes()
        out += bytes(-len(out) % 4) + source.read(4 * outputs * int(line.options.get(has_bias, 0)))
        out += np.float32([*1 / steps, *(scales[each.inputs[0]] for each in (line, line.next) if each)]).data
    assert not source.read()
    return bytes(out)
