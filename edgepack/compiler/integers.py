"""The operators of a graph's integer form that are no convolutions, and that do more than move values."""

from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from edgepack.compiler.preludes import Prelude
from edgepack.compiler.relax import Operands, Var, shape_of
from edgepack.compiler.steps import Constant, Step
from edgepack.compiler.values import Values
from edgepack.graph.graph import Node
from edgepack.kernels.codegen.kernel import Kernel
from edgepack.kernels.codegen.requantise import pack_constants
from edgepack.kernels.ops.quantised import (
    ByChannel,
    ImageMean,
    LargestChannel,
    LookUp,
    Pairwise,
    Resize,
    pair_constants,
)
from edgepack.nn.integer import Bilinear, Mean, Product, Sum, Table, largest_channel
from edgepack.util.dtype import INT8


def lower_integer(values: Values, node: Node) -> None:
    if node.op in ("quantise", "dequantise"):
        values.convert(node)
    elif isinstance(node.integer, Mean):
        _mean(values, node, node.integer)
    elif node.integer is largest_channel:
        _classes(values, node)
    elif isinstance(node.integer, Bilinear):
        _resize(values, node, node.integer)
    else:
        _elementwise(values, node)


def _elementwise(values: Values, node: Node) -> None:
    shapes, definition = [values.graph.shapes[name] for name in node.inputs], node.integer
    is_image = any(map(values.is_image, node.inputs)) or shapes[0] != shapes[-1]
    operands: list[Var] = [(values.image if is_image else values.plain)(name) for name in node.inputs]
    shape = shape_of(operands[0])
    kernel: Kernel
    if isinstance(definition, Table):
        kernel, constants = LookUp(values.core, prod(shape), 1), definition.entries
    else:
        assert isinstance(definition, Sum | Product)
        constants, ending = pair_constants(definition), (isinstance(definition, Product), definition.rounding)
        if shapes[0] != shapes[1]:
            stage = ByChannel(values.core, shape[0], prod(shape[1:3]), prod(shape[3:]), *ending)
            values.defer(node.output, Prelude(stage, operands, (Constant(constants.copy), "zeros"), node))
            return
        kernel = Pairwise(values.core, prod(shape), 1, *ending)
    step = Step(kernel, "other", [node], dtype=INT8)
    var = values.function.call(step, [*operands, Constant(constants.copy)], shape, INT8)
    values.define(node.output, "image" if is_image else "plain", var)


def _resize(values: Values, node: Node, bilinear: Bilinear) -> None:
    (batch, channels, height, width), (*_, rows, columns) = (
        values.graph.shapes[each] for each in (*node.inputs, node.output)
    )
    pitch = values.core.padded(channels, INT8)
    kernel = Resize(values.core, batch, (height, width), (rows, columns), pitch, bilinear.rounding)
    operands = [values.image(node.inputs[0]), Constant(partial(kernel.constants, bilinear))]
    if (after := values.graph.sole_consumer(node.output)) and after.integer is largest_channel:
        values.fuse([node])
        _call_for_classes(values, replace(kernel, classes=channels), [node, after], operands)
    else:
        values.call(Step(kernel, "other", [node], dtype=INT8), operands, node.output)


def _classes(values: Values, node: Node) -> None:
    batch, channels, *size = values.graph.shapes[node.inputs[0]]
    kernel = LargestChannel(values.core, batch * prod(size), channels)
    _call_for_classes(values, kernel, [node], [values.image(node.inputs[0])])


def _call_for_classes(values: Values, kernel: Kernel, nodes: list[Node], operands: Operands) -> None:
    name, step = nodes[-1].output, Step(kernel, "other", nodes, dtype=INT8)
    values.define(name, "plain", values.function.call(step, operands, values.graph.shapes[name]))


def _mean(values: Values, node: Node, mean: Mean) -> None:
    core, (batch, channels, *size) = values.core, values.graph.shapes[node.inputs[0]]
    conv = mean.conv(core.block(INT8), size)
    assert conv.requantisation.rounding
    kernel = ImageMean(core, batch, prod(size), core.padded(channels, INT8), conv.requantisation.rounding)
    sums = conv.weight.sum((1, 2, 3), np.int64)
    constants = Constant(partial(pack_constants, core, conv.requantisation, conv.zero, sums))
    values.call(
        Step(kernel, "pool", [node], dtype=INT8), [values.image(node.inputs[0]), constants], node.output
    )
