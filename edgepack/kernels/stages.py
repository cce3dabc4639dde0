"""A stage computes one layer on one strip of rows, as a few passes. `strips` chains stages into a kernel."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edgepack.graph.window import Window
from edgepack.hardware.core import Core, Pair, ceil_div
from edgepack.hardware.cost import Family, Flow
from edgepack.kernels.codegen import requantise
from edgepack.kernels.codegen.activations import Activation
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, within
from edgepack.kernels.codegen.lookup import look_up, lookup_instructions
from edgepack.nn.integer import Rounding
from edgepack.util.dtype import FLOAT16, FLOAT32, INT8, DType

_BURST = 0.01
"""A pass's bursts of misses are spread over this share of its cycles."""
_LOOKUP_CHUNK = 4096
SUM_BITS = 26
"""No kernel gains from knowing that the sums have fewer bits than this."""


class Disorder(NamedTuple):
    """This says how much worse a stage's many short streams suit the caches than a few long ones would."""

    alone: float = 1
    """Beyond L1 the data takes this many times its size, if threads take whole strips, or share one."""
    together: float = 1
    bursts: float = 0
    """This share of the misses come too close together for anything to hide them."""

    def applied(self, flows: list[Flow], l1_bytes: int, together: bool) -> list[Flow]:
        def crowded(size: float) -> float:
            far = self.together if together else self.alone
            return min(size, l1_bytes) + far * max(0, size - l1_bytes)

        return [
            Flow(kind, is_written, size * share, crowded(since), crowded(each), during, is_prefetched)
            for kind, is_written, size, since, each, _, is_prefetched in flows
            for share, during in ((1 - self.bursts, 1), (self.bursts, _BURST))
            if share
        ]


@dataclass(frozen=True)
class Conv:
    """This is a convolution on a channels-last image, then its bias, residual and activation."""

    window: Window
    in_channels: int
    in_pitch: int
    """There are this many words from one input pixel to the next."""
    out_channels: int
    """These fill whole vectors, in each group too unless it is depthwise. A binary layer may have any."""
    groups: int = 1
    shared: bool = False
    """If true, all groups use the same filters, as the splits of a basis layer do."""
    residual: bool = False
    activation: Activation | None = None
    adds_last: bool = field(default=False, kw_only=True)
    """If true, a float residual is added after the activation, which is then no clamp."""
    unread: int = 0
    """The shared filters have this many input channels beyond those that this layer reads."""
    common: bool = False
    """If true, other layers read the same filters, so all must pack them alike."""
    dtype: DType = FLOAT32
    """This is the type of the input and the filters."""
    out_dtype: DType = FLOAT32
    widens: bool = False
    """If true, the filters are stored as halves, and widened to float32."""
    rounding: Rounding | None = None
    """With a rounding it gives int8, has no activation but these bounds, and takes an int8 residual."""
    table: bool = False
    """If true, the int8 outputs go through a table."""
    planes: int = 1
    """The output is this many images, which each hold a run of its channels. Only a 1x1 layer has several."""
    slopes: bool = False
    """If true, the activation is a PReLU. Only a binary layer's can be."""
    sum_bits: int = field(default=SUM_BITS, repr=False)
    """This many bits hold every integer sum with its bias and sign, for any input."""
    int16_terms: int = 1
    """16 bits can hold this many products of its int8 weights, as `direct.with_int16_terms` proves."""
    repeats: tuple[tuple[int, tuple[int, ...]], ...] = field(default=(), kw_only=True)
    """A depthwise layer reads these rows again, for what the weights of these taps have beyond 127."""
    dct_nonzeros: int | None = field(default=None, repr=False)
    """This counts the non-zero DCT coefficients, if they are few. It changes the cost, and not the code."""
    dct_centres: tuple[tuple[float, ...], ...] = ()
    """These are the coefficients of each centre that the filters share. A centre counts as a non-zero."""

    @property
    def weight_dtype(self) -> DType:
        return FLOAT16 if self.widens else self.dtype

    @property
    def depthwise(self) -> bool:
        return not self.shared and self.groups == self.in_channels == self.out_channels


@dataclass(frozen=True)
class Choice:
    outputs: Pair
    rows: int
    tile: Pair | None
    """These are the register tile's pixels and vectors, or None for the default."""


@dataclass(frozen=True)
class Strip:
    source: Ptr
    """This points to row 0 of the input."""
    first_row: Expr
    """The strip starts at this row of the output."""
    target: Ptr
    """This and `residual` point to the strip's first row."""
    residual: Ptr
    weights: Ptr
    bias: Ptr
    zeros: Ptr
    """This is a row of padding for the first stage: zeros, or the zero point of its input."""
    scratch: Ptr
    constants: Ptr
    """An integer stage's constants lie here, as `requantise` describes."""
    place: Expr = field(default=0, kw_only=True)
    """This is the first stage's `first_row`. A later one's is 0, since its input is the strip alone."""
    more: tuple[Ptr, ...] = ()
    """These are the first stage's other inputs."""
    plane: Callable[[Expr], Ptr] | None = None
    """If the stage writes several images, this gives the `target` in each."""


@dataclass(frozen=True)
class Pass:
    units: int
    """The pass has this many independent pieces."""
    emit: Callable[[Builder, Strip, Expr], None]
    counts: Mapping[Family, float]
    rereads: Sequence[tuple[float, float]] = ()
    """Each pair is bytes that it rereads, and the bytes that a thread touches between two readings."""
    flows: Sequence[Flow] = ()
    """This is its other traffic within the scratch."""
    hands: float | None = None
    """It leaves this many bytes for the stage's next pass. None means its part of the whole scratch."""


class Stage(ABC):
    core: Core
    window: Window
    in_pitch: int
    out_pitch: int
    in_dtype = out_dtype = weight_dtype = FLOAT32
    has_residual = has_table = reads_zeros = False
    weight_bytes = more_inputs = 0
    planes = 1
    rounding: Rounding | None = None
    disorder = Disorder()
    tile_shapes: Sequence[Pair] = ()
    """A tuner may try these register tiles, which come cheapest first."""

    @property
    @abstractmethod
    def name(self) -> str:
        """Return a name that shows every choice that changes the code: it is in the object cache's key."""

    @abstractmethod
    def passes(self, rows: int, together: bool) -> list[Pass]:
        """Return a strip's passes. With `together`, a pass's units may run at once on one scratch."""

    @property
    def finish_instructions(self) -> float:
        """Return the instructions that each vector of the output takes after its sum."""
        return 0

    def scratch_bytes(self, rows: int, together: bool) -> int:
        return 0

    @property
    def lanes(self) -> int:
        return self.core.lanes(self.in_dtype)

    @property
    def in_row(self) -> int:
        return self.window.size[1] * self.in_pitch

    @property
    def out_row(self) -> int:
        return self.window.out[1] * self.out_pitch

    def in_bytes(self, words: int) -> int:
        return words * self.in_dtype.word_bytes

    def out_bytes(self, words: int) -> int:
        return words * self.out_dtype.word_bytes

    def staged_row(self) -> int:
        return self.window.extent(1, self.window.out[1]) * self.in_pitch

    def staging(self, rows: int, flip: int = 0) -> Pass:
        """Return a pass that copies the rows that a strip reads to the scratch, with padding around them."""
        window, pitch, length = self.window, self.in_pitch, self.staged_row()
        left = min(window.padding[1] * pitch, length)
        inside = min(self.in_row, length - left)

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            row = b.let(window.tap(0, strip.first_row, 0) + unit)
            target = b.pointer(strip.scratch.address, self.in_dtype.word) + unit * length
            zeros = b.pointer(strip.zeros.address, self.in_dtype.word)
            source = b.either(within(row, window.size[0]), strip.source + row * self.in_row, zeros)
            fill = requantise.zero_point(b, strip.constants) if self.in_dtype == INT8 else 0
            b.copy(None, target, left, fill, flip)
            b.copy(source, target + left, inside, flip=flip)
            b.copy(None, target + (left + inside), length - left - inside, fill, flip)

        units = window.extent(0, rows)
        return Pass(units, emit, {"copy": units * (25 + 1.8 * (length / self.lanes))})

    def looking_up(self, rows: int) -> list[Pass]:
        """Return any pass that takes the output's strip through the stage's table, while it is in cache."""
        count = rows * self.out_row

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            for start, length in b.tile_at(unit, count, _LOOKUP_CHUNK):
                place = strip.target + start
                look_up(b, strip.constants + requantise.TABLE_AT, place, place, length)

        counts: dict[Family, float] = {"pointwise": lookup_instructions(self.core, count) + 20}
        return [Pass(ceil_div(count, _LOOKUP_CHUNK), emit, counts)] if self.has_table else []


class ConvStage(Stage):
    """Each subclass is a family of convolution kernels. `schedules.FAMILIES` lists them."""

    dtypes: tuple[DType, ...] = (FLOAT32,)
    takes_any_rows = False
    """If true, a strip may end in a part of a block."""

    def __init__(self, core: Core, conv: Conv, choice: Choice) -> None:
        self.core, self.conv, self.window = core, conv, conv.window
        self.in_pitch, self.out_pitch = conv.in_pitch, conv.out_channels // conv.planes
        self.planes = conv.planes
        self.in_dtype, self.out_dtype, self.has_residual = conv.dtype, conv.out_dtype, conv.residual
        self.has_table, self.weight_dtype, self.rounding = conv.table, conv.weight_dtype, conv.rounding

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.conv}, {self.name})"

    @staticmethod
    @abstractmethod
    def blocks(core: Core, conv: Conv) -> list[Pair]:
        """Return the blocks of output pixels that the family can compute at once; none if it does not apply.

        Unless it `takes_any_rows`, a strip holds whole blocks, or the whole image.
        """

    @abstractmethod
    def pack(self, weight: np.ndarray) -> np.ndarray:
        """Pack weights from PyTorch's `[out, in / groups, height, width]`; for shared filters, one group's.

        Given the weights' `NUMBERS`, from 1, it gives the numbers of the values that `spread` makes of them.
        """

    @property
    def spread(self) -> np.ndarray:
        """Return the matrix `[values, taps]` that turns a kernel's taps into the values stored of it."""
        return np.eye(math.prod(self.window.kernel))

    @property
    def packing(self) -> tuple[object, ...]:
        """Return a key on which stages agree if they pack the same weights to the same bytes."""
        return (type(self),)

    def finish(self, b: Builder, value: Expr, residual: Expr | None) -> Expr:
        activation = self.conv.activation or (lambda _, x: x)
        if residual is None:
            return activation(b, value)
        return activation(b, value) + residual if self.conv.adds_last else activation(b, value + residual)

    def finish_sums(
        self, b: Builder, requantised: Callable[[Expr | None], Expr], residual: Expr | None
    ) -> Expr:
        """Finish integer sums, given what requantises them with a residual that precedes the activation."""
        early, late = (None, residual) if self.conv.adds_last else (residual, None)
        return self.finish(b, requantised(early), late)

    @property
    def finish_instructions(self) -> float:
        conv = self.conv
        integer = requantise.instructions(self.core, conv.rounding, conv.residual)
        own = integer if conv.dtype == INT8 else 2 * conv.residual
        return own + (conv.activation.instructions if conv.activation else 0)
