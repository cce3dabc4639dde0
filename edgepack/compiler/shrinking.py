"""From the crop and resize at the start of a graph, and the `quantise` after them, to one call."""

import numpy as np

from edgepack.compiler.steps import Constant, Step
from edgepack.compiler.values import Values
from edgepack.graph.graph import channels_first
from edgepack.graph.ops import resize_taps
from edgepack.graph.shrinking import Shrinking
from edgepack.kernels.ops.shrinking import Shrink


def lower_shrinking(values: Values, shrinking: Shrinking) -> None:
    graph, resize, window = values.graph, shrinking.resize, shrinking.window
    batch, channels, height, width = channels_first(graph.shapes[graph.inputs[0]])
    rows, columns = graph.shapes[resize.output][2:]
    starts, weights = [], []
    for axis, (size, count, pitch) in enumerate([(window[2], rows, 1), (window[3], columns, channels)]):
        first, taps = resize_taps(resize.attrs, axis, size, count)
        starts.append(first.int().numpy() * pitch)
        weights.append(taps.numpy())
    tables = [Constant(np.concatenate(each).copy) for each in (starts, weights)]

    nodes, layout = [resize, *(node for node in shrinking.nodes if node is not resize)], "plain"
    output, rounding = shrinking.output, None
    if shrinking.is_planar:
        rounding, layout = graph.sole_consumer(output, "quantise"), "tight"
        rounding = rounding if rounding and values.can_write(rounding, layout) else None
    if rounding:
        nodes, output = [*nodes, rounding], rounding.output
    sizes = (height, width), shrinking.is_planar, window, (rows, columns), taps.shape[1]
    kernel = Shrink(values.core, batch, channels, *sizes, rounding.qparams if rounding else None)
    step = Step(kernel, "layout", nodes, trace=-1 if rounding else None)
    values.fuse(nodes)
    operands = [values.plain(graph.inputs[0]), *tables]
    var = values.function.call(step, operands, (batch, rows, columns, channels), kernel.dtype)
    values.define(output, layout, var)
