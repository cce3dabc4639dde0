"""A workload as LiteRT's converter would leave it: batch norms folded, activations fused, channels last."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.utils import _pair
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from edgepack.util.errors import EdgepackError


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    data: np.ndarray | None = None
    """Of a constant."""
    span: tuple[float, float] = (0, 0)
    """Of an activation: what the calibration saw, and zero."""
    scales: np.ndarray | None = None
    """Of integers: one, or one for each index along `axis`."""
    zero_point: int = 0
    axis: int = 0


@dataclass
class Layer:
    kind: Literal["conv", "depthwise", "linear", "add", "max_pool", "mean", "convert"]
    inputs: list[Value]
    """With the weights and the bias, for the first three kinds."""
    output: Value
    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    clamp: tuple[float, float] = (-math.inf, math.inf)


@dataclass
class Network:
    input: Value
    layers: list[Layer] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


def constant(data: np.ndarray, **quantisation: Any) -> Value:
    return Value(data.shape, np.ascontiguousarray(data), **quantisation)


def channels_last(array: np.ndarray) -> np.ndarray:
    return np.moveaxis(array, 1, -1)


def _activation(x: Tensor) -> Value:
    span = min(float(x.min()), 0), max(float(x.max()), 0)
    return Value((1, *channels_last(x.numpy()).shape[1:]), span=span)


class _Recorder(TorchFunctionMode):
    """Follows a forward pass. Each method takes the result and the arguments of the function of its name."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.values = {x: _activation(x)}
        self.network = Network(self.values[x])
        self.filters: tuple[Tensor, Tensor | None]

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **kwargs or {})
        if isinstance(y, Tensor) and args[0] in self.values:
            rule = getattr(self, f"_{func.__name__}", None)
            if rule is None:
                raise EdgepackError(f"the peers' converter has no rule for {func.__name__}; add one")
            rule(y, *args, **kwargs or {})
        return y

    def _append(self, kind: Any, y: Tensor, inputs: list[Tensor], *window: Any) -> Layer:
        self.values[y] = _activation(y)
        layer = Layer(kind, [self.values[x] for x in inputs], self.values[y], *map(_pair, window))
        self.network.layers.append(layer)
        return layer

    def _fuse(self, y: Tensor, x: Tensor) -> Layer:
        """The last layer now gives `y`. Its `x` is forgotten, so that a second use of it fails."""
        layer = self.network.layers[-1]
        assert self.values.pop(x) is layer.output and layer.clamp == Layer.clamp
        layer.output = self.values[y] = _activation(y)
        return layer

    def _weigh(self, layer: Layer, weight: Tensor, bias: Tensor | None) -> None:
        self.filters = weight, bias
        array = weight.detach().numpy()
        array = np.moveaxis(array, 0, -1) if layer.kind == "depthwise" else channels_last(array)
        biases = torch.zeros(len(weight)) if bias is None else bias.detach()
        layer.inputs[1:] = [constant(array), constant(biases.numpy())]

    def _conv2d(self, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> None:
        stride, padding, dilation, groups = options
        assert dilation == (1, 1)
        kind = "depthwise" if groups == x.shape[1] == y.shape[1] else "conv"
        self._weigh(self._append(kind, y, [x], weight.shape[2:], stride, padding), weight, bias)

    def _linear(self, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self._weigh(self._append("linear", y, [x]), weight, bias)

    def _batch_norm(self, y: Tensor, x: Tensor, mean: Tensor, variance: Tensor, **options: Any) -> None:
        layer = self._fuse(y, x)
        assert layer.kind in ("conv", "depthwise")
        norm = mean, variance, options["eps"], options["weight"], options["bias"]
        self._weigh(layer, *fuse_conv_bn_weights(*self.filters, *norm))

    def _relu(self, y: Tensor, x: Tensor, **_: Any) -> None:
        self._fuse(y, x).clamp = 0, math.inf

    def _hardtanh(self, y: Tensor, x: Tensor, min_val: float, max_val: float, **_: Any) -> None:
        self._fuse(y, x).clamp = min_val, max_val

    def _add(self, y: Tensor, a: Tensor, b: Tensor) -> None:
        self._append("add", y, [a, b])

    def _max_pool2d(self, y: Tensor, x: Tensor, kernel: Any, stride: Any, padding: Any, **_: Any) -> None:
        self._append("max_pool", y, [x], kernel, stride, padding).output.span = self.values[x].span

    def _adaptive_avg_pool2d(self, y: Tensor, x: Tensor, size: int) -> None:
        assert size == 1
        self._append("mean", y, [x]).output.shape = 1, y.shape[1]

    def _flatten(self, y: Tensor, x: Tensor, *_: Any, **__: Any) -> None:
        assert len(self.values[x].shape) == 2
        self.values[y] = self.values[x]

    _dropout = _flatten


def record(module: nn.Module, calibration: Tensor) -> Network:
    with torch.no_grad(), _Recorder(calibration) as recorder:
        outputs = module(calibration)
    recorder.network.outputs = [recorder.values[y] for y in tree_leaves(outputs)]
    return recorder.network


def weight_steps(weight: np.ndarray, axis: int | None) -> np.ndarray:
    """What one step of a symmetric int8 weight is worth, for each index along `axis` or for them all."""
    rows = weight.reshape(1, -1) if axis is None else np.moveaxis(weight, axis, 0)
    return np.abs(rows.reshape(len(rows), -1)).max(1) / np.float32(127)


def quantised(network: Network) -> Network:
    """By LiteRT's int8 specification, between a float input and float outputs.

    Convolutions have a scale for each channel. A linear layer has one, since older runtimes take no more.
    """

    def integers(value: Value) -> Value:
        low, high = value.span
        scale = (high - low) / 255
        return replace(value, scales=np.float32([scale]), zero_point=round(-128 - low / scale))

    values = {each: integers(each) for each in [network.input, *(layer.output for layer in network.layers)]}
    layers = [Layer("convert", [network.input], values[network.input])]
    for layer in network.layers:
        inputs = [values[each] for each in layer.inputs if each.data is None]
        if constants := [each.data for each in layer.inputs if each.data is not None]:
            weight, bias = constants
            axis = {"conv": 0, "depthwise": 3}.get(layer.kind)
            steps = weight_steps(weight, axis)
            rounded = np.rint(weight / (steps.reshape(-1, 1, 1, 1) if axis == 0 else steps))
            inputs.append(constant(rounded.astype("i1"), scales=steps, axis=axis or 0))
            steps = steps * inputs[0].scales
            inputs.append(constant(np.rint(bias / steps).astype("i4"), scales=steps))
        layers.append(replace(layer, inputs=inputs, output=values[layer.output]))
    layers += [Layer("convert", [values[output]], output) for output in network.outputs]
    return replace(network, layers=layers)
