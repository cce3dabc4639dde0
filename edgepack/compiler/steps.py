"""A network as a list of kernel calls, before memory is planned and code is generated."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from edgepack.compiler.unpacking import Recipe
from edgepack.graph.graph import Node, Shape
from edgepack.kernels.codegen.kernel import Kernel
from edgepack.kernels.schedules import Chain
from edgepack.util.dtype import FLOAT32, DType

Kind = Literal["conv", "linear", "pool", "layout", "other"]


@dataclass(frozen=True, eq=False)
class Buffer:
    """A place in the arena."""

    size: int


@dataclass(frozen=True, eq=False)
class Constant:
    """Weights. Packing them waits until a program is written, as tuning and predicting do not need it."""

    pack: Callable[[], np.ndarray]
    recipe: Callable[[np.ndarray], Recipe | None] = lambda _: None
    """From what `pack` gives, how the program can decode it for itself."""


Operand = Buffer | Constant | Literal["zeros"]


@dataclass
class Step:
    kernel: Kernel
    kind: Kind
    nodes: list[Node]
    """Those that it computes, the main one first; for a change of layout, the one that needs it."""
    operands: list[Operand] = field(default_factory=list)
    """The output comes last."""
    chain: Chain | None = None
    """For convolutions that can be tuned."""
    tuned: bool = False
    dtype: DType = FLOAT32
    """What it computes in."""
    trace: int | None = None
    """The position of an operand that goes to the trace."""

    @property
    def macs(self) -> int:
        return 0 if self.kind == "layout" else sum(node.attrs.get("macs", 0) for node in self.nodes)


@dataclass(frozen=True)
class Network:
    steps: list[Step]
    inputs: list[tuple[Buffer, Shape, DType]]
    outputs: list[tuple[Buffer, Shape, DType]]
