"""What a `Scaling` can take over on a float32 image: a PReLU or products by channel, then a `quantise`."""

from dataclasses import dataclass, field
from math import prod

import numpy as np

from edgepack.compiler.relax import Operands
from edgepack.compiler.steps import Constant, Step
from edgepack.compiler.values import Values
from edgepack.graph.affine import affine_of
from edgepack.graph.graph import Node
from edgepack.graph.window import Window
from edgepack.kernels.codegen.activations import Activation
from edgepack.kernels.ops.scaling import Scaling
from edgepack.kernels.schedules import single_kernel
from edgepack.nn.integer import QuantParams


@dataclass
class Tail:
    output: str
    nodes: list[Node] = field(default_factory=list)
    gains: np.ndarray | None = None
    are_slopes: bool = False
    """If true, the gains are a PReLU's, and apply only below zero."""
    gate: str | None = None
    qparams: QuantParams | None = None

    @property
    def trace(self) -> int | None:
        return -1 if self.qparams else None

    def stage(
        self, values: Values, window: Window, pitch: int, activation: Activation | None = None
    ) -> Scaling:
        out_pitch = values.core.padded(values.graph.shapes[self.output][1], values.graph.dtype(self.output))
        has_gains = self.gains is not None
        qparams = QuantParams(1.0, self.qparams.zero) if self.qparams and self._scales else self.qparams
        steps = activation, has_gains, self.gate is not None, qparams, self.are_slopes
        return Scaling(values.core, window, pitch, out_pitch, *steps)

    @property
    def _scales(self) -> bool:
        return self.gains is not None and not self.are_slopes

    def operands(self, values: Values) -> Operands:
        """Return the gains, which hold the quantisation's scale, and the gate."""
        gate = values.image(self.gate) if self.gate else "zeros"
        if self.gains is None:
            return "zeros", gate
        gains = self.gains / (self.qparams.scale if self.qparams and self._scales else 1)
        return Constant(lambda: np.pad(gains, (0, -len(gains) % 16)).astype(np.float32)), gate


def find_tail(values: Values, name: str, node: Node | None) -> Tail:
    """Return the tail that starts at the image `name` and goes on through its reader `node`."""
    graph, tail = values.graph, Tail(name)
    shape = graph.shapes[name]
    while node and len(shape) == 4 and not tail.qparams:
        other = node.inputs[-1] if node.inputs[0] == tail.output else node.inputs[0]
        affine = affine_of(graph, node, tail.output) if node.op == "mul" else None
        if node.op == "prelu" and not tail.nodes:
            tail.gains, tail.are_slopes = np.resize(values.array(node, "weight"), shape[1]), True
        elif affine and not tail.are_slopes:
            tail.gains = affine[0] * (1 if tail.gains is None else tail.gains)
        elif node.op == "mul" and not tail.gate and is_gate(values, other, shape):
            tail.gate = other
        elif node.op == "quantise" and values.can_write(node, "image"):
            tail.qparams = node.qparams
        else:
            break
        tail.nodes.append(node)
        tail.output, node = node.output, graph.sole_consumer(node.output)
    return tail


def is_gate(values: Values, name: str, shape: tuple[int, ...]) -> bool:
    """Return whether the value is computed, and has one number for each channel of an image of this shape."""
    fits = shape[0] == 1 and values.graph.shapes[name] == (*shape[:2], 1, 1)
    return fits and prod(shape[2:]) > 1 and values.is_done(name) and name not in values.constants


def lower_scaling(values: Values, node: Node) -> bool:
    """Lower a product of an image that leads to a `quantise`. Return False for any other node."""
    shapes = values.graph.shapes
    images = [name for name in node.inputs if shapes[name] == shapes[node.output] and values.is_image(name)]
    if node.op != "mul" or len(images) != 1 or not (tail := find_tail(values, images[0], node)).qparams:
        return False
    batch, channels, *size = shapes[node.output]
    stage = tail.stage(values, Window((batch * prod(size), 1)), values.core.padded(channels))
    step = Step(single_kernel(stage, 1), "other", tail.nodes, trace=tail.trace)
    values.fuse(tail.nodes)
    values.call(step, [values.image(images[0]), "zeros", "zeros", *tail.operands(values)], tail.output)
    return True
