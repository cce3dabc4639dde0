"""Products of a float32 image with a gate for each channel, which wait to join the operator after them."""

from dataclasses import replace

from edgepack.compiler.preludes import Prelude
from edgepack.compiler.scaling import is_gate
from edgepack.compiler.values import Values
from edgepack.graph.graph import Node
from edgepack.kernels.ops.gather import Source
from edgepack.kernels.ops.gating import Gating


def lower_gating(values: Values, node: Node) -> bool:
    """Lower such a product, or its sum with another image. Return False for any other node."""
    shapes = values.graph.shapes
    shape = shapes[node.output]
    if node.op not in ("mul", "add") or len(shape) != 4:
        return False
    for name, other in (node.inputs, node.inputs[::-1]):
        if shapes[name] != shape or not values.is_image(name):
            continue
        if node.op == "mul" and is_gate(values, other, shape):
            stage = Gating(values.core, shape[2] * shape[3], shape[3], values.core.padded(shape[1]))
            values.defer(
                node.output, Prelude(stage, [values.image(name)], ("zeros", values.image(other)), node)
            )
            return True
        if node.op == "add" and shapes[other] == shape and _joins_sum(values, node, name, other):
            return True
    return False


def _joins_sum(values: Values, node: Node, name: str, other: str) -> bool:
    if name == other or not values.is_image(other):
        return False
    gated = values.deferred(name)
    if not (gated and isinstance(gated.stage, Gating)) or gated.stage.added:
        return False
    source, zoom = values.unzoomed(other)
    stage = replace(gated.stage, added=Source(gated.stage.in_pitch, zoom))
    values.defer(node.output, replace(gated, stage=stage, inputs=[*gated.inputs, values.image(source)]))
    return True
