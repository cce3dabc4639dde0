"""A simplified ONNX model as the layers of `layers.py`, with the ranges that a calibration saw.

A value keeps the order of axes that it was made in, and is transposed only for a reader that needs another.
"""

import math
from collections.abc import Sequence
from functools import partialmethod
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks import layers, onnx_forms
from benchmarks.layers import UNIT_SPAN, WEIGHTED, Layer, Network, Value, channels_last, constant, span_of
from edgepack.util.errors import EdgepackError

Order = tuple[int, ...]
"""ONNX's axes, in the order in which they are stored."""

_CHANNELS_LAST = (0, 2, 3, 1)


class _Stored(NamedTuple):
    value: Value
    order: Order


def _require(condition: object, what: str) -> None:
    if not condition:
        raise EdgepackError(f"the converter to LiteRT has no rule for {what}")


def _reshaped_order(before: Sequence[int], order: Order, after: Sequence[int]) -> Order | None:
    """The order in which a reshape's output is stored if no value moves, or None if some must."""
    cuts = {*accumulate(before, mul)} & {*accumulate(after, mul)}

    def groups(shape: Sequence[int]) -> dict[int, int]:
        """For each axis that is longer than 1, the number of the run of axes that is merged or split."""
        ends = enumerate(accumulate(shape, mul))
        return {axis: sum(cut < end for cut in cuts) for axis, end in ends if shape[axis] > 1}

    old, new = groups(before), groups(after)
    stored = [axis for axis in order if axis in old]
    runs = list(dict.fromkeys(old[axis] for axis in stored))
    if stored != sorted(old, key=lambda axis: runs.index(old[axis])):
        return None
    ones = [axis for axis in range(len(after)) if axis not in new]
    return (*ones, *sorted(new, key=lambda axis: runs.index(new[axis])))


class _Reader:
    """A method named after an ONNX operator takes the node's inputs, and its attributes as keywords."""

    def __init__(self, model: onnx.ModelProto, calibration: np.ndarray) -> None:
        graph = model.graph
        self.constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        self.readers = onnx_forms.readers(graph)
        self.nodes = {name: node for node in graph.node for name in node.output}
        self.arrays: dict[str, np.ndarray] = {}
        self.spans: dict[str, tuple[float, float]] = {}
        self._calibrate(model, calibration)
        self.layers: dict[Value, Layer] = {}
        order = self.outer_order("in0")
        self.input = Value(self.shape("in0", order), span=self.spans["in0"])
        self.stored = {"in0": _Stored(self.input, order)}
        self.moved: dict[tuple[str, Order], Value] = {}
        self.outputs: Sequence[str] = ()

    def _calibrate(self, model: onnx.ModelProto, calibration: np.ndarray) -> None:
        opened = onnx.ModelProto()
        opened.CopyFrom(model)
        del opened.graph.output[:]
        opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.nodes if name)
        session = onnx_forms.session(opened)
        for x in calibration:
            names = [each.name for each in opened.graph.output]
            self.arrays = {"in0": x, **dict(zip(names, session.run(None, {"in0": x}), strict=True))}
            self.spans = {name: span_of(y, self.spans.get(name, 0)) for name, y in self.arrays.items()}

    def array(self, name: str) -> np.ndarray:
        return self.constants[name] if name in self.constants else self.arrays[name]

    def weights(self, name: str) -> np.ndarray:
        _require(name in self.constants, f"a computed value in place of the constant {name}")
        return self.constants[name]

    def shape(self, name: str, order: Order) -> tuple[int, ...]:
        return tuple(self.array(name).shape[axis] for axis in order)

    def plain_order(self, name: str) -> Order:
        return tuple(range(self.array(name).ndim))

    def outer_order(self, name: str) -> Order:
        """The order of one of the network's inputs or outputs."""
        return _CHANNELS_LAST if self.array(name).ndim == 4 else self.plain_order(name)

    def order_of(self, *names: str) -> Order:
        """That of the largest, so that only smaller operands are transposed."""
        computed = [name for name in names if name in self.stored]
        return self.stored[max(computed, key=lambda name: self.array(name).size)].order

    def layer(self, kind: str, inputs: list[Value], shape: Sequence[int], span: Any, **fields: Any) -> Value:
        output = Value(tuple(shape), span=span)
        self.layers[output] = Layer(kind, inputs, output, **fields)
        return output

    def reshaped(self, x: Value, shape: tuple[int, ...]) -> Value:
        if x in self.layers and self.layers[x].kind == "reshape":
            x = self.layers[x].inputs[0]
        return x if x.shape == shape else self.layer("reshape", [x], shape, x.span, indices=[shape])

    def get(self, name: str, order: Order) -> Value:
        """The value with its axes in this order."""
        if name in self.constants:
            array = self.constants[name].astype("f4")
            return constant(array.reshape((1,) * (len(order) - array.ndim) + array.shape).transpose(order))
        x, now = self.stored[name]
        _require(len(now) == len(order), "operands with different numbers of axes")
        if (name, order) not in self.moved:
            shape, axes = self.shape(name, order), [now.index(axis) for axis in order]
            long = [axis for axis in axes if x.shape[axis] > 1]
            self.moved[name, order] = (
                self.reshaped(x, shape)
                if long == sorted(long)
                else self.layer("transpose", [x], shape, x.span, indices=[axes])
            )
        return self.moved[name, order]

    def give(self, kind: str, inputs: list[Value], order: Order, index: int = 0, **fields: Any) -> Value:
        """Adds the layer that makes one of the current node's outputs."""
        name = self.outputs[index]
        value = self.layer(kind, inputs, self.shape(name, order), self.spans[name], **fields)
        self.stored[name] = _Stored(value, order)
        return value

    def extended(self, x: str, *kinds: str) -> Layer | None:
        """The layer that made `x`, which now makes this node's output instead, if that is possible."""
        layer = self.layers.get(self.stored[x].value)
        if not layer or layer.kind not in kinds or layer.clamp != Layer.clamp or self.readers[x] > 1:
            return None
        if self.nodes[x].op_type == "Transpose":  # What it transposes may have other readers.
            return None
        layer.output.span, self.stored[self.outputs[0]] = self.spans[self.outputs[0]], self.stored[x]
        return layer

    def window(self, kernel: Sequence[int], given: dict[str, Any]) -> dict[str, Any]:
        is_plain = given.get("auto_pad", b"NOTSET") == b"NOTSET" and not given.get("ceil_mode")
        _require(len(kernel) == 2 and is_plain, "this kind of window")
        names = {"strides": "stride", "pads": "padding", "dilations": "dilation"}
        return {"kernel": tuple(kernel)} | {names[key]: tuple(given[key]) for key in names if key in given}

    def Conv(self, x: str, weight: str, bias: str = "", group: int = 1, **given: Any) -> None:
        filters = self.weights(weight)
        window = self.window(filters.shape[2:], given)
        kind = "depthwise" if 1 < group == self.array(x).shape[1] == len(filters) else "conv"
        arranged = np.moveaxis(filters, 0, -1) if kind == "depthwise" else channels_last(filters)
        biases = self.weights(bias) if bias else np.zeros(len(filters), "f4")
        inputs = [self.get(x, _CHANNELS_LAST), constant(arranged), constant(biases)]
        self.give(kind, inputs, _CHANNELS_LAST, **window)

    def Gemm(self, x: str, weight: str, bias: str = "", transB: int = 0, **given: Any) -> None:
        _require(given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA"), "this Gemm")
        rows, order = self.weights(weight) if transB else self.weights(weight).T, self.plain_order(x)
        biases = np.zeros(len(rows), "f4") + (self.weights(bias).ravel() if bias else 0)
        inputs = [self.get(x, order), constant(rows), constant(biases)]
        self.give("linear", inputs, order, options={"keepNumDims": len(order) > 2})

    def MatMul(self, a: str, b: str) -> None:
        if b in self.constants and self.constants[b].ndim == 2:
            return self.Gemm(a, b)
        order = self.plain_order(self.outputs[0])
        swapped = b in self.stored and self.stored[b].order[-1] == order[-2]
        second = self.get(b, (*order[:-2], order[-1], order[-2]) if swapped else order)
        self.give("matmul", [self.get(a, order), second], order, options={"adjY": swapped})

    def _pool(self, kind: str, x: str, kernel_shape: list[int], **given: Any) -> None:
        _require(kind == "max_pool" or not any(given.get("pads", [])), "a padded average")
        self.give(kind, [self.get(x, _CHANNELS_LAST)], _CHANNELS_LAST, **self.window(kernel_shape, given))

    MaxPool, AveragePool = partialmethod(_pool, "max_pool"), partialmethod(_pool, "avg_pool")

    def GlobalAveragePool(self, x: str) -> None:
        inputs = [self.get(x, _CHANNELS_LAST)]
        self.give("mean", inputs, _CHANNELS_LAST, indices=[[1, 2]], options={"keepDims": True})

    def Relu(self, x: str, clamp: tuple[float, float] = (0, math.inf)) -> None:
        if layer := self.extended(x, *WEIGHTED, "add", "mul"):
            layer.clamp = clamp
        else:
            self._elementwise("relu6" if clamp[1] == 6 else "relu", x)

    def Clip(self, x: str, *limits: str) -> None:
        _require([self.weights(each).item() for each in limits] == [0, 6], "a Clip other than ReLU6")
        self.Relu(x, (0, 6))

    def _elementwise(self, kind: str, *operands: str, **options: Any) -> Value:
        order = self.order_of(*operands)
        return self.give(kind, [self.get(each, order) for each in operands], order, options=options)

    Sub, HardSwish = partialmethod(_elementwise, "sub"), partialmethod(_elementwise, "hardswish")

    def Add(self, *operands: str) -> None:
        x, other = sorted(operands, key=lambda name: name in self.constants)
        is_bias = other in self.constants and self.array(other).shape == self.array(x).shape[-1:]
        if is_bias and (layer := self.extended(x, "linear")):
            layer.inputs[2] = constant(layer.inputs[2].data + self.constants[other])
        else:
            self._elementwise("add", *operands)

    def Mul(self, a: str, b: str) -> None:
        for x, gate in ((a, b), (b, a)):
            node = self.nodes.get(gate)
            if node and node.op_type == "HardSigmoid" and node.input[0] == x:
                return self.HardSwish(x)
        self._elementwise("mul", a, b)

    def Div(self, x: str, divisor: str) -> None:
        self.constants[f"1/{divisor}"] = np.asarray(1 / self.weights(divisor))
        self.Mul(x, f"1/{divisor}")

    def Sigmoid(self, x: str) -> None:
        self._elementwise("sigmoid", x).span = UNIT_SPAN

    def Gelu(self, x: str, approximate: bytes = b"none") -> None:
        self._elementwise("gelu", x, approximate=approximate == b"tanh")

    def HardSigmoid(self, x: str, alpha: float = 0.2, beta: float = 0.5) -> None:
        _require(np.allclose([alpha, beta], [1 / 6, 0.5]), "a HardSigmoid other than PyTorch's")
        value, order = self.stored[x]
        steps = layers.hard_sigmoid(value)
        self.layers |= {step.output: step for step in steps}
        self.stored[self.outputs[0]] = _Stored(steps[-1].output, order)

    def Softmax(self, x: str, axis: int = -1) -> None:
        last = self.plain_order(x)[axis]
        order = (*(each for each in self.order_of(x) if each != last), last)
        self.give("softmax", [self.get(x, order)], order, options={"beta": 1.0}).span = UNIT_SPAN

    def LayerNormalization(self, x: str, weight: str, bias: str = "", **given: Any) -> None:
        order, seen = self.plain_order(x), self.array(x)
        _require(bias and order[given.get("axis", -1)] == order[-1], "this LayerNormalization")

        def step(kind: str, inputs: list[Value], result: np.ndarray) -> Value:
            fields = {"indices": [order[-1:]], "options": {"keepDims": True}} if kind == "mean" else {}
            return self.layer(kind, inputs, result.shape, span_of(result), **fields)

        epsilon, mean = np.float32([given.get("epsilon", 1e-5)]), seen.mean(-1, keepdims=True)
        variance, value = seen.var(-1, keepdims=True), self.get(x, order)
        normal = (seen - mean) / np.sqrt(variance + epsilon)
        centred = step("sub", [value, step("mean", [value], mean)], seen - mean)
        spread = step("mean", [step("mul", [centred, centred], (seen - mean) ** 2)], variance)
        spread = step("add", [spread, constant(epsilon)], variance + epsilon)
        y = step("mul", [centred, step("rsqrt", [spread], (variance + epsilon) ** -0.5)], normal)
        y = step("mul", [y, self.get(weight, order)], normal * self.weights(weight))
        self.give("add", [y, self.get(bias, order)], order)

    def Concat(self, *parts: str, axis: int) -> None:
        order = self.order_of(*parts)
        options = {"axis": order.index(axis % len(order))}
        self.give("concat", [self.get(each, order) for each in parts], order, options=options)

    def _part(self, x: str, starts: dict[int, int], index: int = 0) -> None:
        value, order = self.stored[x]
        corner = [starts.get(axis, starts.get(axis - len(order), 0)) for axis in order]
        self.give("slice", [value], order, index, indices=[corner, self.shape(self.outputs[index], order)])

    def Split(self, x: str, *_: str, axis: int = 0, **__: Any) -> None:
        sizes = [self.array(name).shape[axis] for name in self.outputs]
        for index in range(len(sizes)):
            self._part(x, {axis: sum(sizes[:index])}, index)

    def Slice(self, x: str, starts: str, _: str, axes: str = "", steps: str = "") -> None:
        _require(not steps or set(self.weights(steps)) == {1}, "a Slice with steps")
        cut = self.weights(axes).tolist() if axes else range(len(self.weights(starts)))
        pairs = zip(cut, self.weights(starts).tolist(), strict=True)
        self._part(x, {axis: start % self.array(x).shape[axis] for axis, start in pairs})

    def Gather(self, x: str, index: str, axis: int = 0) -> None:
        _require(self.weights(index).size == 1, "a Gather of several indices")
        value, corner = self.get(x, self.plain_order(x)), [0] * self.array(x).ndim
        size = list(value.shape)
        corner[axis], size[axis] = self.weights(index).item() % size[axis], 1
        part, name = self.layer("slice", [value], size, value.span, indices=[corner, size]), self.outputs[0]
        self.stored[name] = _Stored(self.reshaped(part, self.array(name).shape), self.plain_order(name))

    def Transpose(self, x: str, perm: list[int] | None = None) -> None:
        value, order = self.stored[x]
        axes = perm or self.plain_order(x)[::-1]
        self.stored[self.outputs[0]] = _Stored(value, tuple(map(axes.index, order)))

    def Reshape(self, x: str, *_: str, **__: Any) -> None:
        (value, order), name = self.stored[x], self.outputs[0]
        after = _reshaped_order(self.array(x).shape, order, self.array(name).shape)
        if after is None:
            value, after = self.get(x, self.plain_order(x)), self.plain_order(name)
        self.stored[name] = _Stored(self.reshaped(value, self.shape(name, after)), after)

    Flatten = Squeeze = Unsqueeze = Reshape

    def SpaceToDepth(self, x: str, blocksize: int) -> None:
        inputs = [self.get(x, _CHANNELS_LAST)]
        self.give("space_to_depth", inputs, _CHANNELS_LAST, options={"blockSize": blocksize})

    def Resize(self, x: str, *_: str, mode: bytes = b"nearest", **given: Any) -> None:
        _require(mode in (b"nearest", b"linear"), "a cubic Resize")
        grid = given.get("coordinate_transformation_mode", b"half_pixel")
        options = {"alignCorners": grid == b"align_corners", "halfPixelCenters": b"half_pixel" in grid}
        kind, size = "nearest" if mode == b"nearest" else "bilinear", self.array(self.outputs[0]).shape[2:]
        self.give(kind, [self.get(x, _CHANNELS_LAST)], _CHANNELS_LAST, indices=[size], options=options)


def read_layers(model: onnx.ModelProto, calibration: np.ndarray) -> Network:
    """`calibration` is a stack of inputs. Inputs and outputs of four axes become channels last."""
    reader = _Reader(model, calibration)
    for node in model.graph.node:
        _require(hasattr(reader, node.op_type), node.op_type)
        reader.outputs = node.output
        getattr(reader, node.op_type)(*node.input, **onnx_forms.attributes(node))
    outputs = [reader.get(y.name, reader.outer_order(y.name)) for y in model.graph.output]
    needed = set(outputs)
    for layer in reversed(reader.layers.values()):
        needed.update(layer.inputs if layer.output in needed else [])
    return Network(reader.input, [each for each in reader.layers.values() if each.output in needed], outputs)
