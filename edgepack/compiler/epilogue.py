"""What follows a convolution and can be computed inside it: scales and shifts, a residual, an activation."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from edgepack.compiler.values import Values
from edgepack.graph.affine import following_affine
from edgepack.graph.graph import Node
from edgepack.graph.vocabulary import Trait, having
from edgepack.kernels.codegen.activations import Activation
from edgepack.nn.integer import LOW, IntegerLayer, Table
from edgepack.util.dtype import INT8

_SHORTCUT_OPS = ("slice", "pad", "avg_pool2d")


@dataclass
class Epilogue:
    """output = activation(scale * x + shift + residual), or with `adds_last` the residual comes after."""

    nodes: list[Node]
    output: str
    scale: np.ndarray
    shift: np.ndarray
    residual: str | None = None
    activation: Activation | None = None
    adds_last: bool = False
    table: np.ndarray | None = None
    """int8 outputs have this in place of the activation. An integer layer has taken over the rest already."""

    def take(self, node: Node) -> None:
        self.nodes.append(node)
        self.output = node.output


def find_epilogue(values: Values, node: Node, lower: Callable[[Node], None], axis: int = 1) -> Epilogue:
    """Return what the layer absorbs. `lower` computes a shortcut early if it comes after the branch."""
    shape = values.graph.shapes[node.output]
    found = Epilogue([], node.output, np.ones(shape[axis]), np.zeros(shape[axis]))
    if node.qparams:
        found.residual = node.inputs[1] if len(node.inputs) > 1 else None
        while (after := values.graph.sole_consumer(found.output)) and isinstance(after.integer, Table):
            if (
                isinstance(node.integer, IntegerLayer)
                and node.integer.factors[-1].requantisation.gains is not None
            ):
                break  # The constants of its curve lie where a table would.
            entries = after.integer.entries
            found.table = entries if found.table is None else entries[found.table.astype(int) - LOW]
            found.take(after)
        return found
    if not node.integer:  # Whose bias is an integer, which cannot take a shift.
        nodes, affine = following_affine(values.graph, node, axis)
        found = Epilogue(nodes, [node, *nodes][-1].output, *affine)
    # Depthwise sums come in vectors of int8, which a residual in float32 may not fill.
    # And rows have no padding.
    can_add = (axis == 1 and not node.integer) or shape[axis] % values.core.block(INT8) == 0
    if can_add:
        _take_residual(values, found, lower)
    if after := values.graph.sole_consumer(found.output, *having(Trait.POINTWISE)):
        found.activation = Activation.of(after.op, after.attrs)
        found.take(after)
        nodes, (scale, shift) = following_affine(values.graph, after, axis)
        if nodes and not (found.activation.bounds or np.ptp(scale) or np.ptp(shift)):
            found.activation = replace(found.activation, affine=(float(scale[0]), float(shift[0])))
            for each in nodes:
                found.take(each)
        if can_add and not (found.residual or found.activation.bounds):
            found.adds_last = _take_residual(values, found, lower)
    return found


def _take_residual(values: Values, found: Epilogue, lower: Callable[[Node], None]) -> bool:
    shapes, add = values.graph.shapes, values.graph.sole_consumer(found.output, "add")
    other = add and add.inputs[add.inputs[0] == found.output]
    if add and other and shapes[other] == shapes[found.output] and _bring_forward(values, other, lower):
        found.residual = other
        found.take(add)
    return bool(found.residual)


def _bring_forward(values: Values, name: str, lower: Callable[[Node], None]) -> bool:
    if values.is_done(name):
        return True
    node = values.graph.producers[name]
    if node.op not in _SHORTCUT_OPS or not _bring_forward(values, node.inputs[0], lower):
        return False
    lower(node)
    return True
