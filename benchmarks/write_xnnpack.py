"""A network as the calls that define it in XNNPACK's subgraph interface, for `peer_driver` to make."""

import json
import math
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.layers import Layer, Network, Value
from edgepack.util.errors import EdgepackError

_FP32, _QINT8, _QUINT8, _QINT32, _QCINT8, _QCINT32 = 1, 3, 4, 5, 6, 7  # enum xnn_datatype
_EXTERNAL_INPUT, _EXTERNAL_OUTPUT = 1, 2
_LEGACY_MODE, _ALIGN_CORNERS = 4, 8


def _node(layer: Layer) -> list[Any]:
    """The function, and its arguments before the values."""
    (above, left, below, right), clamp = layer.padding, list(map(float, layer.clamp))
    window = [above, right, below, left, *layer.kernel, *layer.stride, *layer.dilation]
    channels = layer.inputs[0].shape[-1]
    match layer.kind:
        case "conv":
            outputs, *_, inputs = layer.inputs[1].shape
            groups = channels // inputs
            return ["convolution_2d", *window, groups, inputs, outputs // groups, *clamp]
        case "depthwise":
            return ["depthwise_convolution_2d", *window, 1, channels, *clamp]
        case "max_pool":
            return ["max_pooling_2d", *window, *clamp]
        case "convert" | "sigmoid" | "hardswish":
            return [layer.kind]
        case "bilinear" if "AlignCorners" in layer.options:
            return ["static_resize_bilinear_2d", *layer.output.shape[1:3]]
        case "mean" if layer.indices == [[1, 2]]:
            return ["global_average_pooling_2d", *clamp]
        case "linear" | "add" | "mul":
            return [{"linear": "fully_connected", "add": "add2", "mul": "multiply2"}[layer.kind], *clamp]
    raise EdgepackError(f"Debian's XNNPACK has no {layer.kind} layer")


def _flags(layer: Layer) -> int:
    if layer.kind != "bilinear" or layer.options["HalfPixelCenters"]:
        return 0
    return _ALIGN_CORNERS if layer.options["AlignCorners"] else _LEGACY_MODE


def _unflattened(network: Network) -> list[Layer]:
    """Without the reshapes before linear layers, which flatten their inputs themselves."""
    layers, unflattened = [], {}
    for layer in network.layers:
        x, y = layer.inputs[0], layer.output
        if layer.kind == "reshape" and y.shape == (1, x.shape[-1]) and y not in network.outputs:
            unflattened[y] = x
        else:
            layers.append(replace(layer, inputs=[unflattened.get(each, each) for each in layer.inputs]))
    return layers


def xnnpack(network: Network) -> tuple[str, bytes]:
    """The calls as JSON, and their constants. A list is an array of sizes; `{"at": n}` points to byte n."""
    ids = {value: index for index, value in enumerate([network.input, *network.outputs])}
    externals = [math.prod(value.shape) for value in ids]
    layers = _unflattened(network)
    for layer in layers:
        for value in [*layer.inputs, layer.output]:
            ids.setdefault(value, len(ids))
    constants = bytearray()

    def pointer(array: np.ndarray | None) -> dict[str, int] | None:
        if array is None:
            return None
        at = len(constants)
        constants.extend(array.tobytes() + bytes(-array.nbytes % 64))
        return {"at": at}

    calls = []
    for value, index in ids.items():
        flags = _EXTERNAL_INPUT if index == 0 else _EXTERNAL_OUTPUT * (index < len(externals))
        scales = pointer(value.scales)
        calls.append([*_value(value, scales), value.shape, pointer(value.data), index, flags, [0]])
    calls += [[*_node(each), *map(ids.get, [*each.inputs, each.output]), _flags(each)] for each in layers]
    return json.dumps({"values": len(ids), "externals": externals, "calls": calls}), bytes(constants)


def _value(value: Value, scales: dict[str, int] | None) -> list[Any]:
    """The function, and its arguments before the shape."""
    rank, is_bias = len(value.shape), value.data is not None and value.data.dtype == np.int32
    if value.scales is None:
        return ["tensor_value", _FP32, rank]
    if len(value.scales) == 1:
        kind = _QINT32 if is_bias else _QUINT8 if value.is_unsigned else _QINT8
        return ["quantized_tensor_value", kind, value.zero_point, float(value.scales[0]), rank]
    return ["channelwise_quantized_tensor_value", _QCINT32 if is_bias else _QCINT8, scales, rank, value.axis]
