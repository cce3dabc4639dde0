"""Check each node of an ONNX file, as edgepack reads it, against ONNX's reference evaluator.

A node is judged alone and in float64, so no rounding builds up. It keeps its attributes and its fixed
inputs, while its data becomes seeded noise, cut short along the axes whose length decides nothing. That takes
milliseconds, and leaves few distinct cases in a network.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from math import ceil, prod
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from edgepack.graph.builder import Builder
from edgepack.graph.graph import Shape
from edgepack.graph.ops import run_graph
from edgepack.graph.vocabulary import Unsupported
from edgepack.graph.writer import Value
from edgepack.importers import onnx_reference
from edgepack.importers.onnx_rule import Attrs
from edgepack.importers.onnx_rules import RESIZES, apply_rule

_TOLERANCE = 1e-5
_NOISE_PERIOD = 100_003
_WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")
_DIFFERS = "as edgepack reads it, it differs from ONNX's reference; please report this"


class Checker:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.verdicts: dict[str, bool | None] = {}

    def check(self, op: str, attrs: Attrs, inputs: Sequence[Any], results: Sequence[Value]) -> None:
        """Raise `Unsupported` if the rule that gave these results is wrong for this node."""
        attrs, inputs = _shrunk(op, dict(attrs), list(inputs), results[0].shape)
        case = repr((op, attrs, [x.tolist() if isinstance(x, Tensor) else x for x in inputs], len(results)))
        if case not in self.verdicts:
            self.verdicts[case] = self.agrees(op, attrs, inputs, len(results))
        if self.verdicts[case] is False:
            raise Unsupported(_DIFFERS)

    def agrees(self, op: str, attrs: Attrs, inputs: list[Any], count: int) -> bool | None:
        """Return whether the rule matches the evaluator on noise, or None if that cannot compute the node."""
        generator, builder = np.random.default_rng(0), Builder()
        tensors, operands, fed = list(inputs), list(inputs), []
        for index, x in enumerate(inputs):
            if isinstance(x, Value):
                noise = 3 * generator.standard_normal(min(prod(x.shape), _NOISE_PERIOD), np.float32)
                variance = op == "BatchNormalization" and index == 4
                tensors[index] = torch.from_numpy(np.resize(abs(noise) if variance else noise, x.shape))
                operands[index] = tensors[index] if x.name == "stored" else builder.input(x.shape)
                fed += [] if x.name == "stored" else [tensors[index].double()]
        arrays = [t if t is None else (t.double() if t.is_floating_point() else t).numpy() for t in tensors]
        try:
            with warnings.catch_warnings(action="ignore"):
                wanted = onnx_reference.evaluate(op, attrs, arrays, self.opset, count)
        except Exception:  # It is NumPy throughout, and raises whatever that does.
            return None
        graph = builder.finish(apply_rule(builder, op, attrs, operands, self.opset, count), op)
        graph = replace(graph, tensors={key: tensor.double() for key, tensor in graph.tensors.items()})
        # A resize's positions are float32, so their error grows with the size.
        tolerance = _TOLERANCE * (max(inputs[0].shape) if op in RESIZES else 1)
        return all(
            _close(a.numpy(), b, tolerance) for a, b in zip(run_graph(graph, *fed), wanted, strict=True)
        )


def _close(got: np.ndarray, wanted: np.ndarray, tolerance: float) -> bool:
    """Compare a result with the reference, which is NaN where the result is not defined."""
    if got.shape != wanted.shape or np.array_equal(got, wanted):
        return got.shape == wanted.shape
    return bool((np.isclose(got, wanted, _TOLERANCE, tolerance) | np.isnan(wanted)).all())


def _shrunk(op: str, a: Attrs, inputs: list[Any], result: Shape) -> tuple[Attrs, list[Any]]:
    """Return a small node of the same kind. Its data are `Value`s, named "stored" where they were weights."""
    shapes = {
        index: tuple(x.shape)
        for index, x in enumerate(inputs)
        if isinstance(x, Value)
        or (op not in RESIZES and x is not None and x.is_floating_point() and x.numel() > 1)
    }
    x = tuple(inputs[0].shape)
    if op == "Cast":  # A float16 model is computed in float32, without its roundings.
        a["to"] = onnx.TensorProto.DOUBLE
    if op in _WINDOWED:
        shapes = {i: shape for i, shape in enumerate(_small_window(op, a, inputs)) if i in shapes}
    elif op in RESIZES:
        shapes[0] = (1, min(x[1], 2), *x[2:])
        if len(inputs) > 3 and inputs[3] is not None and inputs[3].numel():
            inputs[3] = torch.tensor([(*shapes[0][:2], *result[2:])[i] for i in a.get("axes", range(4))])
    else:  # Equal sizes stay equal, and different ones different.
        sizes = sorted({size for shape in shapes.values() for size in shape} - {1})
        small = {1: 1} | {size: min(size, 3 + rank) for rank, size in enumerate(sizes)}
        if (kept := _decisive_axes(op, a, x, result)) is None:
            shapes = {index: tuple(small[size] for size in shape) for index, shape in shapes.items()}
        else:
            shapes[0] = tuple(size if axis in kept else small[size] for axis, size in enumerate(x))
    for index, shape in shapes.items():
        inputs[index] = Value("varying" if isinstance(inputs[index], Value) else "stored", shape)
    return a, inputs


def _decisive_axes(op: str, a: Attrs, x: Shape, result: Shape) -> Sequence[int] | None:
    """Return the axes of the first input whose sizes the node's attributes or fixed inputs depend on."""
    match op:
        case "Reshape" | "Expand":
            return range(len(x))
        case "Slice" | "Pad":
            return [axis for axis, size in enumerate(x) if size != result[axis]]
        case "Gather" | "Split":
            return [a.get("axis", 0) % len(x)]
        case "GroupNormalization" | "LRN" | "DepthToSpace":
            return [1]
        case "SpaceToDepth":
            return [2, 3]
    return None


def _small_window(op: str, a: Attrs, inputs: list[Any]) -> list[Shape]:
    """Return small shapes for the input, filters and bias. Whole strides are cut, so borders stay alike."""
    _, channels, *sizes = inputs[0].shape
    kernel, transposed = a.get("kernel_shape") or inputs[1].shape[2:], op == "ConvTranspose"
    for axis, size in enumerate(sizes):
        stride, dilation = (a.get(name, [1, 1])[axis] for name in ("strides", "dilations"))
        reach = dilation * (kernel[axis] - 1) + 1 + sum(a.get("pads", [])[axis :: len(sizes)])
        step, least = (1, ceil(reach / stride) + 1) if transposed else (stride, reach + stride)
        cut = max(size - least - axis * step, 0) // step * step
        if "output_shape" in a:
            a["output_shape"] = list(a["output_shape"])
            cut = min(cut, (a["output_shape"][axis - len(sizes)] - 1) // stride)
            a["output_shape"][axis - len(sizes)] -= cut * stride
        sizes[axis] -= cut
    if len(inputs) == 1:
        return [(1, min(channels, 2), *sizes)]
    whole, (first, second) = a.get("group", 1), inputs[1].shape[:2]
    groups, first, second = min(whole, 2), min(first // whole, 3), min(second, 2)
    depth, filters = (first, second) if transposed else (second, first)
    a["group"] = groups
    return [(1, groups * depth, *sizes), (groups * first, second, *kernel), (groups * filters,)]
