"""A network as LiteRT's converter would leave it, with activations fused and channels last, and in int8."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

WEIGHTED = ("conv", "depthwise", "linear")
UNIT_SPAN = (0.0, 255 / 256)
"""LiteRT prescribes it for the output of a sigmoid or a softmax."""

_KEEP_SCALE = ("max_pool", "avg_pool", "reshape", "transpose", "slice", "concat", "space_to_depth")
_KEEP_SCALE += ("nearest", "bilinear")
_LEAST_STEP = 1e-8


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    data: np.ndarray | None = None
    """Of a constant."""
    span: tuple[float, float] = (0, 0)
    """What the calibration saw, and zero."""
    scales: np.ndarray | None = None
    """Of integers: one, or one for each index along `axis`."""
    zero_point: int = 0
    axis: int = 0
    is_unsigned: bool = False


@dataclass
class Layer:
    kind: str
    """A key of `write_tflite.OPERATORS`, or `convert`."""
    inputs: list[Value]
    """With the weights and the bias, for the kinds in `WEIGHTED`."""
    output: Value
    kernel: tuple[int, ...] = (1, 1)
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0, 0, 0)
    """Top, left, bottom and right."""
    dilation: tuple[int, ...] = (1, 1)
    clamp: tuple[float, float] = (-math.inf, math.inf)
    indices: list[Any] = field(default_factory=list)
    """Its operands that are lists of integers, such as axes or a shape."""
    options: dict[str, Any] = field(default_factory=dict)
    """By the names in LiteRT's schema."""


@dataclass
class Network:
    input: Value
    layers: list[Layer] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


def span_of(*arrays: Any) -> tuple[float, float]:
    """The least and the greatest of zero and their values."""
    return float(min(0, *map(np.min, arrays))), float(max(0, *map(np.max, arrays)))


def constant(data: np.ndarray, **quantisation: Any) -> Value:
    return Value(data.shape, np.ascontiguousarray(data), span_of(data), **quantisation)


def channels_last(array: np.ndarray) -> np.ndarray:
    """An array of four axes with its channels moved last. Any other stays."""
    return np.moveaxis(array, 1, -1) if array.ndim == 4 else array


def weight_steps(weight: np.ndarray, axis: int | None) -> np.ndarray:
    """What one step of a symmetric int8 weight is worth, for each index along `axis` or for them all."""
    rows = weight.reshape(1, -1) if axis is None else np.moveaxis(weight, axis, 0)
    return np.maximum(np.abs(rows.reshape(len(rows), -1)).max(1) / np.float32(127), np.float32(_LEAST_STEP))


def _in_steps(weight: np.ndarray, steps: np.ndarray, axis: int) -> Value:
    rounded = np.rint(weight / steps.reshape(-1, *[1] * (weight.ndim - 1 - axis)))
    return constant(rounded.astype("i1"), scales=steps, axis=axis)


def _integers(value: Value, span: tuple[float, float]) -> Value:
    low, high = span
    scale = max((high - low) / 255, _LEAST_STEP)
    zero_point = round(-128 - low / scale)
    data = None if value.data is None else (np.rint(value.data / scale) + zero_point).clip(-128, 127)
    data = None if data is None else data.astype("i1")
    return replace(value, data=data, span=span, scales=np.float32([scale]), zero_point=zero_point)


def _shared_spans(network: Network) -> dict[Value, tuple[float, float]]:
    """Each value's span, widened to that of all the values with which it must share a scale."""
    groups = {network.input: {network.input}}
    for layer in network.layers:
        operands = layer.inputs[:1] if layer.kind in WEIGHTED else layer.inputs
        joined = [groups.setdefault(each, {each}) for each in operands]
        group = {layer.output}.union(*joined if layer.kind in _KEEP_SCALE else [])
        groups |= dict.fromkeys(group, group)
    return {value: span_of([each.span for each in group]) for value, group in groups.items()}


def hard_sigmoid(x: Value) -> list[Layer]:
    shifted, gate = Value(x.shape, span=(0, 6)), Value(x.shape, span=(0, 1))
    add = Layer("add", [x, constant(np.float32([3]))], shifted, clamp=(0, 6))
    return [add, Layer("mul", [shifted, constant(np.float32([1 / 6]))], gate)]


def _without_hardswish(layers: list[Layer]) -> Iterator[Layer]:
    """XNNPACK has none in int8, and runs its three steps more quickly than LiteRT's own kernel runs it."""
    for layer in layers:
        if layer.kind == "hardswish":
            yield from (steps := hard_sigmoid(layer.inputs[0]))
            layer = Layer("mul", [layer.inputs[0], steps[-1].output], layer.output)
        yield layer


def quantised(network: Network) -> Network:
    """By LiteRT's int8 specification, between a float input and float outputs.

    Convolutions have a scale for each channel. A linear layer has one, since older runtimes take no more.
    """
    network = replace(network, layers=list(_without_hardswish(network.layers)))
    values = {value: _integers(value, span) for value, span in _shared_spans(network).items()}
    layers = [Layer("convert", [network.input], values[network.input])]
    for layer in network.layers:
        inputs, output = [values[each] for each in layer.inputs if each in values], values[layer.output]
        if layer.kind in WEIGHTED:
            weight, bias = (each.data for each in layer.inputs[1:])
            axis = {"conv": 0, "depthwise": 3}.get(layer.kind)
            # A filter that is nearly zero gets coarser steps, so that its bias fits in 32 bits.
            least = weight_steps(bias, None if axis is None else 0) / inputs[0].scales / 2**23
            steps = np.maximum(weight_steps(weight, axis), least)
            inputs.append(_in_steps(weight, steps, axis or 0))
            steps = steps * inputs[0].scales
            inputs.append(constant(np.rint(bias / steps).astype("i4"), scales=steps))
        if layer.kind in ("sigmoid", "softmax") and output.span != UNIT_SPAN:
            own = _integers(layer.output, UNIT_SPAN)
            layers += [replace(layer, inputs=inputs, output=own), Layer("convert", [own], output)]
        else:
            layers.append(replace(layer, inputs=inputs, output=output))
    layers += [Layer("convert", [values[output]], output) for output in network.outputs]
    return replace(network, layers=layers)


def dynamically_quantised(network: Network) -> Network:
    """With int8 weights in its linear layers, which then quantise their float inputs as they run."""

    def with_integers(layer: Layer) -> Layer:
        x, weight, bias = layer.inputs
        inputs = [x, _in_steps(weight.data, weight_steps(weight.data, 0), 0), bias]
        return replace(layer, inputs=inputs, options=layer.options | {"asymmetricQuantizeInputs": True})

    layers = [with_integers(layer) if layer.kind == "linear" else layer for layer in network.layers]
    return replace(network, layers=layers)
