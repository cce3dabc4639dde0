"""From one of a detector's maps to its part of an output, in one pass.

Each element of the output is a formula of one pixel's channels. The stage takes 16 pixels at a time. Where
neighbouring channels go to neighbouring elements, a vector is of channels. For all else the channels are
first turned into rows of the scratch, and a vector is of pixels.

After a 1x1 layer it is one more stage of the strip, so that the map never leaves the cache.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from math import inf
from typing import Any, NamedTuple

from tvm import tirx

from edgepack.graph.window import Window
from edgepack.hardware.core import Core, Pair, ceil_div
from edgepack.kernels.codegen.activations import Activation, VectorMath
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, splat, typed_like
from edgepack.kernels.codegen.integer_math import pieces
from edgepack.kernels.ops.layout import transposed
from edgepack.kernels.ops.quantised import conversion_instructions, dequantise
from edgepack.kernels.stages import Pass, Stage, Strip
from edgepack.nn.integer import QuantParams
from edgepack.util.dtype import FLOAT32, DType

BLOCK = 16
"""This many pixels are decoded at once. They fill a cache line of each plane of the output."""
ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
KEPT_AT = 64
"""A sieve is the least score, its logit, and from this byte on whether each cell is kept."""
_EXP = Activation("exp")
_FEWEST_IN_A_ROW = 4


class Formula(NamedTuple):
    """A formula gives one number for each pixel. Its `op` is one of `ARITHMETIC`, or one of these:

    channel       the pixel's channel `value`
    number        `value` itself
    table         the pixel's entry in the constants, of which the first pixel's is at `value`
    activation    the `Activation` that is `value`, of the operand
    expectation   the mean of some numbers, weighted by the softmax of as many channels. `value` has the first
                  channel, their count, and the numbers' place in the constants
    """

    op: str
    value: Any = None
    operands: tuple["Formula", ...] = ()

    def terms(self) -> Iterator["Formula"]:
        yield self
        for each in self.operands:
            yield from each.terms()

    def shifted(self, channels: int) -> "Formula":
        if self.op == "channel":
            return self._replace(value=self.value + channels)
        return self._replace(operands=tuple(each.shifted(channels) for each in self.operands))

    @property
    def instructions(self) -> int:
        """Return roughly how many instructions its last step takes for one vector."""
        if self.op == "expectation":
            return self.value[1] * _EXP.instructions
        return self.value.instructions if self.op == "activation" else int(self.op != "number")


class Part(NamedTuple):
    """Element `start + i * step + pixel * stride` is the formula `shifted` by i, for i below `length`."""

    formula: Formula
    start: int
    stride: int
    length: int = 1
    step: int = 1

    @property
    def is_row(self) -> bool:
        by_pixel = any(term.op in ("table", "expectation") for term in self.formula.terms())
        return self.step == 1 and self.length >= _FEWEST_IN_A_ROW and not by_pixel

    def channels(self) -> Iterator[int]:
        for term in self.formula.terms():
            if term.op == "channel":
                yield from range(term.value, term.value + self.length)
            elif term.op == "expectation":
                yield from range(term.value[0], sum(term.value[:2]))


class Gate(NamedTuple):
    """A gate keeps the blocks in which some score may reach the sieve's least. No other is decoded."""

    channels: tuple[Pair, ...]
    """These are the `spans` of the scores."""
    has_logits: bool
    cells: tuple[int, ...]
    anchors: int
    """Each pixel has runs of this many cells. `cells` has where those of the first pixel start."""


def is_sifting(b: Builder, sieve: Ptr) -> Expr:
    return b.load(sieve, 1) > 0.0


def spans(numbers: Iterable[int]) -> tuple[Pair, ...]:
    """Return the first and the count of each run of consecutive numbers."""
    found = set(numbers)
    firsts, lasts = (sorted(each for each in found if each + side not in found) for side in (-1, 1))
    return tuple((first, last + 1 - first) for first, last in zip(firsts, lasts, strict=True))


@dataclass
class Decode(Stage):
    """The stage's `weights` are the formulas' constants, and with a gate its `bias` is the sieve."""

    core: Core
    window: Window
    """The map is one column of pixels."""
    in_pitch: int
    parts: tuple[Part, ...]
    dtype: DType = FLOAT32
    qparams: QuantParams | None = None
    """These are the type of the map, and its parameters if that is int8."""
    gate: Gate | None = None

    def __post_init__(self) -> None:
        self.in_dtype, self.out_pitch = self.dtype, sum(part.length for part in self.parts)

    @property
    def name(self) -> str:
        return "decode"

    @cached_property
    def _turned(self) -> tuple[Pair, ...]:
        """Return the `spans` of the channels that are read as vectors of pixels."""
        return spans(channel for part in self.parts if not part.is_row for channel in part.channels())

    def scratch_bytes(self, rows: int, together: bool) -> int:
        channels = sum(self._turned[-1]) if self._turned else 0
        return FLOAT32.nbytes(BLOCK * channels * (ceil_div(rows, BLOCK) if together else 1))

    def passes(self, rows: int, together: bool) -> list[Pass]:
        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            own = unit * (self.scratch_bytes(BLOCK, False) // FLOAT32.word_bytes) if together else 0
            for first, count in b.tile_at(unit, rows, BLOCK):
                block = _Block(self, b, strip, first, count, own)
                with b.when(
                    block.passes(self.gate, b.pointer(strip.constants.address)) if self.gate else True
                ):
                    block.emit()

        lanes, turned = self.core.channel_block, sum(count for _, count in self._turned)
        terms = {(term, part.length) for part in self.parts for term in part.formula.terms()}
        stores = sum(part.length * (1 if part.is_row or part.stride == 1 else lanes) for part in self.parts)
        widening = conversion_instructions(self.core) * self.in_pitch * (self.dtype != FLOAT32)
        computing = sum(term.instructions * length for term, length in terms) + stores + widening
        moving = (1 + lanes.bit_length()) * turned
        counts = {"pointwise": computing * rows / lanes, "copy": moving * rows / lanes}
        return [Pass(ceil_div(rows, BLOCK), emit, counts)]  # type: ignore[arg-type]


class _Block:
    """This writes the code for `count` pixels of a strip, from its pixel `first`."""

    def __init__(self, stage: Decode, b: Builder, strip: Strip, first: Expr, count: int, own: Expr) -> None:
        self.stage, self.b, self.count, self.math = stage, b, count, VectorMath(b.core)
        self.pixel = b.let(strip.place + first)
        self.source = strip.source + (strip.first_row + first) * stage.in_pitch
        self.output = strip.target + strip.place * -stage.out_row
        self.constants, self.rows = b.pointer(strip.weights.address), b.pointer(strip.scratch.address) + own

    def passes(self, gate: Gate, sieve: Ptr) -> Expr:
        """Return whether the block is to be decoded, and mark its cells in the sieve."""
        b, lanes = self.b, min(BLOCK, *(1 << count.bit_length() - 1 for _, count in gate.channels))
        is_kept = b.register(tirx.const(1, "uint8"))
        with b.when(is_sifting(b, sieve)):
            largest = b.register(splat(-inf, lanes))
            with b.loop(self.count) as pixel:
                for first, count in gate.channels:
                    for start, length in b.tiles(count, lanes):  # A ragged last vector overlaps the others.
                        scores = self._load(pixel, start + (first + length - lanes), lanes)
                        largest.set(self.math.maximum(largest.get(), scores))
            best = largest.get()
            while (lanes := lanes // 2) > 0:
                best = b.register(self.math.maximum(*pieces(best, lanes))).get()
            is_kept.set(tirx.Not(best < b.load(sieve + int(gate.has_logits), 1)).astype("uint8"))
            kept = b.pointer(sieve.address, "uint8") + KEPT_AT + self.pixel * gate.anchors
            for cell in gate.cells:
                b.copy(None, kept + cell, self.count * gate.anchors, is_kept.get())
        return tirx.NE(is_kept.get(), tirx.const(0, "uint8"))

    def emit(self) -> None:
        b = self.b
        for first, count in self.stage._turned:
            self._turn(first, count)
        b.fence()
        known: dict[Formula, Expr] = {}
        for part in self.stage.parts:
            target = self.output + part.start + self.pixel * part.stride
            if part.is_row:
                self._by_channels(part, target)
            else:
                self._by_pixels(part, target, known if part.length == 1 else {})
        b.fence()

    def _load(self, pixel: Expr, channel: Expr, lanes: int) -> Expr:
        x = self.b.load(self.source + pixel * self.stage.in_pitch + channel, lanes)
        qparams = self.stage.qparams
        return self.b.let(dequantise(x, qparams) if qparams else x.astype(typed_like(x, "float32")))

    def _turn(self, first: int, count: int) -> None:
        b, lanes = self.b, self.b.core.channel_block
        for channel, length in b.tiles(count, lanes):
            for left in range(0, self.count, lanes):
                pixels = (min(left + i, self.count - 1) for i in range(lanes))
                square = transposed(b, [self._load(pixel, first + channel, lanes) for pixel in pixels])
                for i, row in enumerate(square[:length]):
                    b.store(self.rows + channel * BLOCK + ((first + i) * BLOCK + left), row)

    def _row(self, shift: Expr, channel: Expr) -> Expr:
        return self.b.load(self.rows + shift * BLOCK + channel * BLOCK, BLOCK)

    def _by_pixels(self, part: Part, target: Ptr, known: dict[Formula, Expr]) -> None:
        b = self.b
        with b.loop(part.length) as index:
            value = self._value(part.formula, partial(self._row, index), BLOCK, known)
            if part.stride == 1:
                b.store_first(target + index * part.step, value, self.count)
            else:
                for pixel, lane in enumerate(pieces(value, 1)[: self.count]):
                    b.store(target + index * part.step + pixel * part.stride, lane)

    def _by_channels(self, part: Part, target: Ptr) -> None:
        def load(pixel: Expr, shift: Expr, lanes: int, channel: int) -> Expr:
            return self._load(pixel, shift + channel, lanes)

        b = self.b
        with b.loop(self.count) as pixel:
            for shift, length in b.tiles(part.length, BLOCK):
                lanes = 1 << (length - 1).bit_length()
                value = self._value(part.formula, partial(load, pixel, shift, lanes), lanes, {})
                b.store_first(target + pixel * part.stride + shift, value, length)

    def _value(
        self, formula: Formula, channel: Callable[[int], Expr], lanes: int, known: dict[Formula, Expr]
    ) -> Expr:
        if formula not in known:
            operands = [self._value(each, channel, lanes, known) for each in formula.operands]
            match formula.op:
                case "channel":
                    value = channel(formula.value)
                case "number":
                    value = splat(formula.value, lanes)
                case "table":
                    value = self.b.load(self.constants + self.pixel + formula.value, lanes)
                case "activation":
                    value = formula.value(self.b, *operands)
                case "expectation":
                    value = self._expectation(*formula.value)
                case _:
                    value = ARITHMETIC[formula.op](*operands)
            # A register, as TVM would substitute a variable into its uses, in exponential time.
            known[formula] = self.b.register(value).get()
        return known[formula]

    def _expectation(self, first: int, count: int, place: int) -> Expr:
        b = self.b
        largest, total, weighted = (b.register(splat(start, BLOCK)) for start in (-inf, 0.0, 0.0))
        with b.loop(count) as index:
            largest.set(self.math.maximum(largest.get(), self._row(index, first)))
        with b.loop(count) as index:
            share = b.register(_EXP(b, self._row(index, first) - largest.get())).get()
            total.set(total.get() + share)
            weighted.set(weighted.get() + share * splat(b.load(self.constants + index + place, 1), BLOCK))
        return weighted.get() / total.get()
