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
    size: int


@dataclass(frozen=True, eq=False)
class Constant:
    """A constant holds weights. They are packed only for a program, as tuning and predicting need none."""

    pack: Callable[[], np.ndarray]
    recipe: Callable[[np.ndarray], Recipe | None] = lambda _: None
    """Given the result of `pack`, this returns how the program can decode it for itself."""


Operand = Buffer | Constant | Literal["zeros"]


@dataclass
class Step:
    kernel: Kernel
    kind: Kind
    nodes: list[Node]
    """The step computes these, the main one first. A change of layout has the node that needs it."""
    operands: list[Operand] = field(default_factory=list)
    chain: Chain | None = None
    """Only convolutions that can be tuned have a chain."""
    tuned: bool = False
    dtype: DType = FLOAT32
    trace: int | None = None
    """The operand at this position goes to the trace."""

    @property
    def macs(self) -> int:
        return 0 if self.kind == "layout" else sum(node.attrs.get("macs", 0) for node in self.nodes)


@dataclass(frozen=True)
class Sieve:
    """A detector's sieve says which cells may become boxes."""

    buffer: Buffer
    calls: int
    """This many steps at the network's end use it."""
    inputs: frozenset[Buffer]
    """They read these results of the earlier steps."""


@dataclass(frozen=True)
class Network:
    steps: list[Step]
    inputs: list[tuple[Buffer, Shape, DType]]
    outputs: list[tuple[Buffer, Shape, DType]]
    sieve: Sieve | None = None
