"""One convolution with its weights, before a kernel is chosen for it."""

from dataclasses import dataclass, field, replace

import numpy as np

from edgepack.compiler.epilogue import Epilogue
from edgepack.graph.packed import Packed
from edgepack.graph.window import Window
from edgepack.kernels.codegen.activations import Activation
from edgepack.nn.integer import IntegerConv, Rounding
from edgepack.util.dtype import FLOAT32, INT8, DType


@dataclass(frozen=True)
class Filters:
    window: Window
    weight: np.ndarray
    """The shape is `[out, in / groups, height, width]`."""
    bias: np.ndarray | None = None
    groups: int = 1
    shared: str | None = None
    """This names the tensor, if `weight` holds the filters of one group, which all groups use."""
    scale: np.ndarray | None = None
    """This factor for each output channel is still to be multiplied into the weights."""
    activation: Activation | None = None
    adds_last: bool = field(default=False, kw_only=True)
    unread: int = 0
    """`weight` ends in this many input channels that only other layers read."""
    common: bool = False
    """If true, other layers read `weight` too."""
    basis: np.ndarray | None = None
    """This is the whole of a `common` int8 tensor, of which `weight` has the first input channels."""
    integer: IntegerConv | None = None
    """int8 weights have this. Then `bias` and `scale` are its requantisation's, and stay as they are."""
    table: np.ndarray | None = None
    gains: np.ndarray | None = None
    """These are the requantisation's too, if it has a curve."""
    rectifies: bool = False
    """If true, the int8 outputs stand for no negative number."""
    halved: bool = False
    """If true, halves hold the weights exactly."""
    real: DType = FLOAT32
    """It computes in this type, unless in integers."""
    packed: Packed | None = None
    """This is the DCT-packed form of `weight` as the graph has it, before any padding."""

    @property
    def dtype(self) -> DType:
        return INT8 if self.integer else self.real

    @property
    def rounding(self) -> Rounding | None:
        return self.integer.requantisation.rounding if self.integer else None

    @property
    def out_dtype(self) -> DType:
        return INT8 if self.rounding else self.real

    @property
    def is_linear(self) -> bool:
        return self.activation is None and self.table is None and self.gains is None and not self.rectifies

    @property
    def in_channels(self) -> int:
        return (self.weight.shape[1] - self.unread) * self.groups

    @property
    def out_channels(self) -> int:
        return len(self.weight) * (self.groups if self.shared else 1)

    @property
    def depthwise(self) -> bool:
        return not self.shared and 1 < self.groups == self.in_channels == self.out_channels

    @property
    def is_wide(self) -> bool:
        """Return whether the layer must run on patches, since only those can split its wide weights."""
        return self.weight.dtype == np.int16 and not self.depthwise

    def folding(self, epilogue: Epilogue) -> "Filters":
        ended = replace(
            self, activation=epilogue.activation, adds_last=epilogue.adds_last, table=epilogue.table
        )
        if self.integer:
            return ended
        bias = epilogue.shift + (0 if self.bias is None else self.bias * epilogue.scale)
        return replace(ended, bias=bias, scale=epilogue.scale)
