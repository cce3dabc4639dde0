"""Kernels that work through an image in strips of rows, so that what they keep in between stays in cache.

A `Stage` computes one layer on one strip, as a few passes. A `StripKernel` chains stages: the two
factors of a low-rank or basis layer, or a depthwise convolution and the 1x1 after it. Every stage but the
first has a window one row high, so strips never overlap, and the map in between never leaves the scratch.

Threads either take whole strips, each with its own scratch, or, when the strips are too few to share out,
go through them together, pass by pass.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from tvm import tirx

from edgepack.graph.window import Window
from edgepack.hardware.core import Core, Pair, ceil_div, round_up
from edgepack.hardware.cost import Family, Flow, Phase, Work
from edgepack.kernels.codegen import requantise
from edgepack.kernels.codegen.activations import Activation
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, within
from edgepack.kernels.codegen.kernel import Kernel, Launch
from edgepack.kernels.codegen.lookup import look_up, lookup_instructions
from edgepack.kernels.strip_work import Disorder, strip_work
from edgepack.nn.integer import Rounding
from edgepack.util.dtype import BIT, FLOAT16, FLOAT32, INT8, DType

_LOOKUP_CHUNK = 4096
SUM_BITS = 26
"""No kernel gains from knowing that the sums have fewer bits than this."""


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
    slopes: bool = False
    """If true, the activation is a PReLU. Only a binary layer's can be."""
    sum_bits: int = field(default=SUM_BITS, repr=False)
    """This many bits hold every integer sum with its bias and sign, for any input."""
    narrow_run: int = 1
    """16 bits can hold this many products of its int8 weights, as `direct.with_int16_terms` proves."""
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
    weight_bytes = 0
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
        self.in_pitch, self.out_pitch = conv.in_pitch, conv.out_channels
        self.in_dtype, self.out_dtype, self.has_residual = conv.dtype, conv.out_dtype, conv.residual
        self.has_table, self.weight_dtype = conv.table, conv.weight_dtype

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
        if residual is not None:
            value = value + residual
        return self.conv.activation(b, value) if self.conv.activation else value

    @property
    def finish_instructions(self) -> float:
        conv = self.conv
        integer = requantise.instructions(self.core, conv.rounding, conv.residual)
        own = integer if conv.dtype == INT8 else 2 * conv.residual
        return own + (conv.activation.instructions if conv.activation else 0)


@dataclass(frozen=True)
class StripKernel(Kernel):
    """The arguments are the input, the residual, the zeros, each stage's weights and bias, and the output."""

    stages: tuple[Stage, ...]
    batch: int
    rows: int
    together: bool = field(default=False, kw_only=True)

    ways: ClassVar[tuple[bool, ...]] = (False, True)

    def __repr__(self) -> str:
        return f"StripKernel({self.stages}, {self.batch}, {self.rows}, {self.together})"

    @property
    def name(self) -> str:
        return "+".join(stage.name for stage in self.stages)

    @property
    def core(self) -> Core:
        return self.stages[0].core

    @property
    def height(self) -> int:
        return self.stages[0].window.out[0]

    @property
    def strips(self) -> int:
        return self.batch * ceil_div(self.height, self.rows)

    def _passes(self, rows: int, together: bool) -> list[tuple[int, Pass]]:
        return [
            (i, each)
            for i, stage in enumerate(self.stages)
            for each in (*stage.passes(rows, together), *stage.looking_up(rows))
        ]

    @property
    def rounds_per_strip(self) -> int:
        return 1

    @property
    def cuts(self) -> list[Pair]:
        """Return the (count, rows) of the whole strips, and of the ragged last ones."""
        whole, ragged = divmod(self.height, self.rows)
        return [(n * self.batch, rows) for n, rows in ((whole, self.rows), (1, ragged)) if n * rows]

    def _scratch_layout(self, together: bool) -> tuple[int, int]:
        """Return the bytes that the stages' scratch takes, and those of the map between them."""
        own, first = max(stage.scratch_bytes(self.rows, together) for stage in self.stages), self.stages[0]
        return round_up(own, 64), first.out_bytes(self.rows * first.out_row) * (len(self.stages) > 1)

    @property
    def counts(self) -> Mapping[Family, float]:
        phases = (
            Phase(each.counts, 1, (), strips * self.rounds_per_strip)
            for strips, rows in self.cuts
            for _, each in self._passes(rows, False)
        )
        return Work(tuple(phases)).counts

    @cached_property
    def work(self) -> Work:
        return strip_work(self, self.together)

    @cached_property
    def launch(self) -> Launch:
        scratch = sum(self._scratch_layout(self.together))
        zeros = max(stage.in_bytes(stage.in_row) * stage.reads_zeros for stage in self.stages)
        if self.together:
            tasks = tuple(each.units for _, each in self._passes(self.rows, True))
            return Launch(tasks, self.strips, True, scratch, zeros)
        return Launch((self.strips,), 1, False, scratch, zeros)

    def emit(self, b: Builder) -> None:
        if self.together:
            self._emit_strip(b, b.round)
        else:
            with b.loop(b.end, b.begin) as strip:
                self._emit_strip(b, strip)

    def _emit_strip(self, b: Builder, number: Expr) -> None:
        per_image = ceil_div(self.height, self.rows)
        image, place = (number // per_image, number % per_image) if self.batch > 1 else (0, number)
        for first_row, rows in b.tile_at(place if per_image > 1 else 0, self.height, self.rows):
            for index, (position, each) in enumerate(self._passes(rows, self.together)):
                start, stop = (b.begin, tirx.min(b.end, each.units)) if self.together else (0, each.units)
                with b.when(b.stage == index if self.together else True):
                    strip = self._strip(b, position, image, first_row)
                    with b.loop(stop, start) as unit:
                        each.emit(b, strip, unit)
                    b.fence()

    def _strip(self, b: Builder, position: int, image: Expr, first_row: Expr) -> Strip:
        stage = self.stages[position]
        is_integer, out_word = stage.in_dtype == INT8, stage.out_dtype.word
        word = (FLOAT32 if stage.in_dtype == BIT else stage.in_dtype).word
        scratch, constants = b.scratch(word), b.argument(4 + 2 * position, word)
        bias = constants + requantise.channels_at(stage.has_table)
        middle = scratch + self._scratch_layout(self.together)[0] // scratch.itemsize
        offset = (image * self.height + first_row) * stage.out_row
        strip = Strip(
            source=b.argument(0, stage.in_dtype.word) + image * stage.window.size[0] * stage.in_row,
            first_row=first_row,
            target=b.argument(3 + 2 * len(self.stages), out_word) + offset,
            residual=b.argument(1, out_word if is_integer else word) + offset,
            zeros=b.argument(2, word),
            weights=b.argument(3 + 2 * position, FLOAT16.word if stage.weight_dtype == FLOAT16 else word),
            bias=b.pointer(bias.address, requantise.CHANNEL_WORD) if is_integer else constants,
            scratch=scratch,
            constants=constants,
        )
        if position > 0:
            strip = replace(strip, source=middle, first_row=0)
        if position == len(self.stages) - 1:
            return strip
        return replace(strip, target=middle if word == out_word else b.pointer(middle.address, out_word))
