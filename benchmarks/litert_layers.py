"""The leading layers of a .tflite file that Debian's XNNPACK can run, with the file's own integers.

LiteRT's wheel for ARMv7 lacks XNNPACK. This stands in for it, and since it leaves out a network's last
operators, its time is a lower bound.
"""

from dataclasses import replace
from math import inf
from pathlib import Path

import numpy as np

from benchmarks.layers import Layer, Network, Value
from edgepack.importers.litert.layers import FUSED_BOUNDS, window_padding
from edgepack.importers.litert.schema import FileTensor, Operator, parse
from edgepack.util.errors import EdgepackError

_LAYERS = {"CONV_2D": "conv", "DEPTHWISE_CONV_2D": "depthwise"}
_LEAST_SHARE = 0.9
"""It must reach this share of the file's convolutions."""


def _layer(op: Operator, inputs: list[Value]) -> Layer | None:
    shape, steps, x = tuple(size or 1 for size in op.outputs[0].sizes), op.outputs[0], inputs[0]
    layer = Layer("", inputs, _value(steps, shape))
    if op.name in (*_LAYERS, "ADD", "AVERAGE_POOL_2D"):
        low, high = FUSED_BOUNDS[op.option("FusedActivationFunction")]
        layer.clamp = -inf if low is None else low, inf if high is None else high
    if op.name in _LAYERS:
        kernel = inputs[1].shape[1:3]
        stride, dilation = (
            (op.option(name.format("H")), op.option(name.format("W")))
            for name in ("Stride{}", "Dilation{}Factor")
        )
        padding = tuple(window_padding(op, x.shape[1:3], kernel, dilation))
        return replace(
            layer, kind=_LAYERS[op.name], kernel=kernel, stride=stride, padding=padding, dilation=dilation
        )
    if op.name == "ADD" and all(each.data is None for each in inputs):
        return replace(layer, kind="add")
    if op.name in ("AVERAGE_POOL_2D", "MEAN") and len(x.shape) == 4 and np.prod(shape) == x.shape[3]:
        return replace(layer, kind="mean", inputs=[x], indices=[[1, 2]])
    if op.name == "RESIZE_BILINEAR":
        flags = {name: op.option(name) for name in ("AlignCorners", "HalfPixelCenters")}
        return replace(layer, kind="bilinear", inputs=[x], options=flags)
    return None


def _value(tensor: FileTensor, shape: tuple[int, ...]) -> Value:
    scales, zero = (tensor.scales, int(tensor.zeros[0])) if tensor.is_quantised else (None, 0)
    axis = tensor.axis if len(shape) > 1 else 0
    return Value(
        shape, tensor.data, scales=scales, zero_point=zero, axis=axis, is_unsigned=tensor.dtype == "uint8"
    )


def leading_layers(path: Path) -> tuple[Network, FileTensor, list[FileTensor]]:
    """Return the network from the first convolution on, which gives float32, and the tensors at its ends."""
    operators = parse(path.read_bytes()).operators
    source = next(op.inputs[0] for op in operators if op.name in _LAYERS)
    values = {source: _value(source, tuple(size or 1 for size in source.sizes))}
    network, unread = Network(values[source]), dict[FileTensor, None]()
    for op in operators:
        is_ready = op.inputs[0] in values and all(
            x in values or (x and x.data is not None) for x in op.inputs
        )
        if is_ready and (layer := _layer(op, [values.get(x) or _value(x, x.sizes) for x in op.inputs])):
            network.layers.append(layer)
            values[op.outputs[0]] = layer.output
            unread = {x: None for x in (*unread, op.outputs[0]) if x not in op.inputs}
    reached = sum(layer.kind in _LAYERS.values() for layer in network.layers)
    if not source.is_quantised or reached < _LEAST_SHARE * sum(op.name in _LAYERS for op in operators):
        raise EdgepackError("Debian's XNNPACK lacks too many of its operators")
    for tensor in unread:
        network.outputs.append(Value(values[tensor].shape))
        network.layers.append(Layer("convert", [values[tensor]], network.outputs[-1]))
    return network, source, list(unread)
