"""Comparisons, and the operators that choose elements."""

from collections.abc import Callable
from math import prod

from tvm import tirx

from edgepack.compiler.choices import is_choice
from edgepack.compiler.steps import Step
from edgepack.compiler.values import Values
from edgepack.graph.graph import Node
from edgepack.kernels.codegen.builder import Expr
from edgepack.kernels.codegen.kernel import Kernel
from edgepack.kernels.ops import computes, indexing


def _number(condition: Expr) -> Expr:
    return tirx.Select(condition, tirx.const(1, "float32"), tirx.const(0, "float32"))


ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    "greater": lambda x, y: _number(x > y),
    "greater_equal": lambda x, y: _number(x >= y),
    "equal": lambda x, y: _number(tirx.EQ(x, y)),
    "not_equal": lambda x, y: 1.0 - _number(tirx.EQ(x, y)),  # TVM's own is false of NaN.
    "where": lambda condition, x, y: tirx.Select(tirx.EQ(condition, tirx.const(0, "float32")), y, x),
}


def lower_chooser(values: Values, node: Node) -> None:
    function, core, attrs = values.function, values.core, node.attrs
    operands, shape = list(map(values.plain, node.inputs)), values.graph.shapes[node.output]
    x, axis = values.graph.shapes[node.inputs[0]], attrs.get("axis", 0)
    if node.op == "gather":
        var = function.compute(node, lambda x, indices: computes.gather(shape, x, indices, axis), *operands)
    elif not is_choice(values.graph, node):
        var = function.compute(
            node, lambda x: computes.index_of_largest(x, axis, core.channel_block), *operands
        )
    else:
        kernel: Kernel = (
            indexing.Suppress(core, *values.graph.shapes[node.inputs[1]], **attrs)
            if node.op == "suppress"
            else indexing.TopIndices(core, prod(x[:axis]), x[axis], prod(x[axis + 1 :]), attrs["count"])
        )
        var = function.call(Step(kernel, "other", [node], trace=-1), operands, shape)
    values.define(node.output, "plain", var)
