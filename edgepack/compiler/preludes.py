"""A stage that makes a layer's input strip by strip, inside the layer's kernel, so that it stays in cache."""

from dataclasses import dataclass

from edgepack.compiler.relax import Operands, Var
from edgepack.graph.graph import Node
from edgepack.kernels.stages import Stage


@dataclass(frozen=True)
class Prelude:
    stage: Stage
    inputs: list[Var]
    operands: Operands = ("zeros", "zeros")
    """These are the stage's `weights` and `bias`."""
    computes: Node | None = None
    """This is the node that the stage stands for, unless it only moves values."""

    @property
    def alone(self) -> Operands:
        """Return the operands of a kernel that has no other stage."""
        return [self.inputs[0], "zeros", "zeros", *self.operands, *self.inputs[1:]]
