"""The tile of a depthwise convolution in NEON: one vector of channels, along a part of a row.

Each output is a list of steps, and neighbouring outputs overlap, so that one's multiplies hide another's
latency. Floats and bytes differ in how taps add up:

- Floats multiply and add, column by column, so that each input serves its outputs in a row and is done with.
- Bytes multiply into 16 bits, for as many taps as the weights allow, and each such group joins the sum.
- With SDOT, four rows of a column are interleaved once, and take one instruction for each output they reach.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby

from edgepack.hardware.core import Core
from edgepack.hardware.pipeline import core_table, loop_cycles
from edgepack.kernels.codegen import curve
from edgepack.kernels.codegen.instruction import Code, decoded, float_bits, for_halves, scheduled
from edgepack.kernels.codegen.registers import Constant, Operand, Place, Step, Variable, assembly
from edgepack.kernels.codegen.requantise import OFFSET_AT, TABLE_AT, channel_words
from edgepack.kernels.depthwise.window import Columns
from edgepack.kernels.gemm.neon import CALL_CYCLES, inline_assembly
from edgepack.nn.integer import HIGH, LOW, Rounding

_OPERATIONS = {
    "copy": ("mov v{0.v}.16b, v{1.v}.16b", "vmov q{0.v}, q{1.v}"),
    "multiply_add": ("fmla v{0.v}.4s, v{1.v}.4s, v{2.v}.4s", "vmla.f32 q{0.v}, q{1.v}, q{2.v}"),
    "max": ("fmax v{0.v}.4s, v{0.v}.4s, v{1.v}.4s", "vmax.f32 q{0.v}, q{0.v}, q{1.v}"),
    "min": ("fmin v{0.v}.4s, v{0.v}.4s, v{1.v}.4s", "vmin.f32 q{0.v}, q{0.v}, q{1.v}"),
    "bytes": ("smull v{0.v}.8h, v{1.v}.8b, v{2.v}.8b", "vmull.s8 q{0.v}, d{1.d}, d{2.d}"),
    "bytes_add": ("smlal v{0.v}.8h, v{1.v}.8b, v{2.v}.8b", "vmlal.s8 q{0.v}, d{1.d}, d{2.d}"),
    "add_low": ("saddw v{0.v}.4s, v{1.v}.4s, v{2.v}.4h", "vaddw.s16 q{0.v}, q{1.v}, d{2.d}"),
    "add_high": ("saddw2 v{0.v}.4s, v{1.v}.4s, v{2.v}.8h", "vaddw.s16 q{0.v}, q{1.v}, d{2.high}"),
    "shift": ("sqshl v{0.v}.4s, v{0.v}.4s, #", "vqshl.s32 q{0.v}, q{0.v}, #"),
    "convert": ("scvtf v{0.v}.4s, v{0.v}.4s", "vcvt.f32.s32 q{0.v}, q{0.v}"),
    "multiply": ("fmul v{0.v}.4s, v{0.v}.4s, v{1.v}.4s", "vmul.f32 q{0.v}, q{0.v}, q{1.v}"),
    "offset": ("sqadd v{0.v}.8h, v{0.v}.8h, v{1.v}.8h", "vqadd.s16 q{0.v}, q{0.v}, q{1.v}"),
    "scale": ("sqrdmulh v{0.v}.4s, v{0.v}.4s, v{1.v}.4s", "vqrdmulh.s32 q{0.v}, q{0.v}, q{1.v}"),
    "narrow_low": ("sqxtn v{0.v}.4h, v{0.v}.4s", "vqmovn.s32 d{0.d}, q{0.v}"),
    "narrow_high": ("sqxtn2 v{0.v}.8h, v{1.v}.4s", "vqmovn.s32 d{0.high}, q{1.v}"),
    "round": ("sqrshrn v{0.v}.8b, v{0.v}.8h, #", "vqrshrn.s16 d{0.d}, q{0.v}, #"),
    "max_bytes": ("smax v{0.v}.8b, v{0.v}.8b, v{1.v}.8b", "vmax.s8 d{0.d}, d{0.d}, d{1.d}"),
    "min_bytes": ("smin v{0.v}.8b, v{0.v}.8b, v{1.v}.8b", "vmin.s8 d{0.d}, d{0.d}, d{1.d}"),
    "zip_low": ("zip1 v{0.v}.16b, v{1.v}.16b, v{2.v}.16b",),
    "zip_high": ("zip2 v{0.v}.16b, v{1.v}.16b, v{2.v}.16b",),
    "dot": ("sdot v{0.v}.4s, v{1.v}.16b, v{2.v}.16b",),
}
"""Each operation has its text for AArch64, then for ARMv7."""
DOT_ROWS = 4
_ORDERS = ((2, 1), (2, 3), (3, 0), (4, 1), (5, 0), (10, 0), (1, 0))
"""Each order says how many outputs overlap, and how many spare registers their variables get."""
_SAMPLE = 7
"""The orders are compared on a tile of this many outputs."""


def spare_pointers(core: Core, rows: int) -> int:
    """Return how many pointers a window of so many rows leaves for prefetches. Below 0 it has no tile."""
    return (13 if core.isa == "aarch64" else 10) - 5 - rows


@dataclass(frozen=True)
class WindowTile:
    """Its pointers are to the first output, the weights, the bias and column 0 of each row.

    As far as it needs them, there follow some padding, what it fetches, and the layer's constants.
    """

    rows: int
    columns: Columns
    stride: int
    in_step: int
    out_step: int
    """The steps are the bytes from a pixel to the next."""
    bounds: tuple[float | None, float | None] = (None, None)
    halves: bool = False
    is_integer: bool = False
    rounding: Rounding | None = None
    """Without a rounding, integers give float32."""
    int16_terms: int = 1
    repeats: tuple[tuple[int, tuple[int, ...]], ...] = field(default=(), kw_only=True)
    """The weights have a further row for each of these rows, which is zero but for these taps."""
    dots: bool = False
    fetch: tuple[tuple[int, int], ...] = ()
    """Each further pointer prefetches this many lines, with this many bytes between them."""

    @property
    def reads_constants(self) -> bool:
        return bool(self.rounding and self.rounding.has_offset)

    @property
    def reads_padding(self) -> bool:
        return self.is_integer and any(None in taps for taps in self.columns)


class _Writer:
    def __init__(self, core: Core, tile: WindowTile) -> None:
        self.core, self.tile, self.taps = core, tile, len(tile.columns[0])
        bank = "x" if core.isa == "aarch64" else "r"
        self.pointers = [
            f"{bank}{i}"
            for i in range(3 + tile.rows + tile.reads_padding + len(tile.fetch) + tile.reads_constants)
        ]
        self.target, self.weights, self.bias, *self.sources = self.pointers
        self.rows = [*((row, range(self.taps)) for row in range(tile.rows)), *tile.repeats]
        self.size = 8 if tile.is_integer else 16
        self.high_at = 16 * channel_words(tile.rounding)
        """The constants of the high four channels start here."""
        self.zipped: dict[tuple[int, int], tuple[Operand, Operand]] = {}

    def step(self, operation: str, *operands: Operand, suffix: object = "") -> Step:
        text = f"{_OPERATIONS[operation][self.core.isa == 'armv7']}{suffix}"
        return Step(for_halves(text) if self.tile.halves else text, operands)

    def input(self, row: int, column: int | None) -> Operand:
        if column is None:
            return Place(self.sources[self.tile.rows], 0, self.size)
        return Place(self.sources[row], column * self.tile.in_step, self.size)

    def start(self, total: Variable, offset: int) -> Step:
        """Start a sum from the bias. Out of order that is a load, which takes no time from the arithmetic."""
        bias = Place(self.bias, offset)
        return self.step("copy", total, bias) if self.core.in_order else Step("load", (total, bias))

    def floats(self, columns: tuple[int | None, ...], total: Variable) -> Iterator[Step]:
        yield self.start(total, 0)
        for tap, column in enumerate(columns):
            for row in range(self.tile.rows) if column is not None else ():
                weight = Place(self.weights, 16 * (row * self.taps + tap))
                yield self.step("multiply_add", total, self.input(row, column), weight)

    def clamped(self, total: Variable, at: int) -> Iterator[Step]:
        for operation, bound in zip(("max", "min"), self.tile.bounds, strict=True):
            if bound is not None:
                yield self.step(operation, total, Constant(float_bits(bound, self.tile.halves)))
        yield Step("store", (total, Place(self.target, at)))

    def groups(self, columns: tuple[int | None, ...], low: Variable, high: Variable) -> Iterator[Step]:
        inputs = {
            number * self.taps + tap: self.input(row, columns[tap])
            for number, (row, taps) in enumerate(self.rows)
            for tap in taps
        }
        before: tuple[Operand, Operand] = Place(self.bias, 0), Place(self.bias, self.high_at)
        for _, group in groupby(inputs, lambda tap: tap // self.tile.int16_terms):
            part = Variable()
            for at, tap in enumerate(group):
                weight = Place(self.weights, 8 * tap, 8)
                yield self.step("bytes_add" if at else "bytes", part, inputs[tap], weight)
            yield self.step("add_low", low, before[0], part)
            yield self.step("add_high", high, before[1], part)
            before = low, high

    def interleave(self, top: int, column: int) -> Iterator[Step]:
        """Interleave four rows of a column. Missing rows meet zero weights, so any values do."""
        rows = [self.input(row, column) for row, _ in self.rows[top : top + DOT_ROWS]]
        even, low, high = Variable(), Variable(), Variable()
        odd = Variable() if rows[1:] else even
        yield self.step("zip_low", even, rows[0], rows[::2][-1])
        if rows[1:]:
            yield self.step("zip_low", odd, rows[1], rows[1::2][-1])
        yield self.step("zip_low", low, even, odd)
        yield self.step("zip_high", high, even, odd)
        self.zipped[top, column] = low, high

    def dots(self, columns: tuple[int | None, ...], low: Variable, high: Variable) -> Iterator[Step]:
        yield from (self.start(low, 0), self.start(high, self.high_at))
        for top in range(0, len(self.rows), DOT_ROWS):
            for tap in sorted({tap for _, taps in self.rows[top : top + DOT_ROWS] for tap in taps}):
                column = columns[tap]
                if column is not None and (top, column) not in self.zipped:
                    yield from self.interleave(top, column)
                values = (
                    [Place(self.sources[self.tile.rows], 0)] * 2
                    if column is None
                    else self.zipped[top, column]
                )
                at = 32 * (top // DOT_ROWS * self.taps + tap)
                for half, (total, value) in enumerate(zip((low, high), values, strict=True)):
                    yield self.step("dot", total, value, Place(self.weights, at + 16 * half))

    def requantised(self, rounding: Rounding, low: Variable, high: Variable, at: int) -> Iterator[Step]:
        for each in (low, high) if rounding.shift else ():
            yield self.step("shift", each, suffix=rounding.shift)
        yield self.step("scale", low, Place(self.bias, 16))
        yield self.step("scale", high, Place(self.bias, self.high_at + 16))
        yield self.step("narrow_low", low)
        yield self.step("narrow_high", low, high)
        named: dict[str | int, Operand] = {
            "x": low,
            **{name: Variable() for name in (curve.temporaries(rounding.curve) if rounding.curve else "")},
            curve.GAINS: Place(self.bias, 32),
        }
        for step in curve.steps(rounding.curve) if rounding.curve else ():
            operands = (named.get(x) or Place(self.pointers[-1], TABLE_AT + int(x)) for x in step.operands)
            yield Step(step.text(self.core.isa), tuple(operands))
        if rounding.has_offset:
            yield self.step("offset", low, Place(self.pointers[-1], OFFSET_AT, 2))
        yield self.step("round", low, suffix=rounding.fraction)
        for operation, bound, limit in (("max_bytes", rounding.low, LOW), ("min_bytes", rounding.high, HIGH)):
            if bound != limit:
                yield self.step(operation, low, Constant((bound & 0xFF) * 0x01010101, 8))
        yield Step("store", (low, Place(self.target, at, 8)))

    def output(self, columns: tuple[int | None, ...], at: int) -> Iterator[Step]:
        """Yield the steps of one output. The constants of integers are as `requantise` packs them."""
        tile, low, high = self.tile, Variable(), Variable()
        if not tile.is_integer:
            yield from (*self.floats(columns, low), *self.clamped(low, at))
            return
        yield from (self.dots if tile.dots else self.groups)(columns, low, high)
        if tile.rounding:
            yield from self.requantised(tile.rounding, low, high, at)
            return
        for half, total in enumerate((low, high)):
            yield self.step("convert", total)
            yield self.step("multiply", total, Place(self.bias, 16 + 32 * half))
            yield from self.clamped(total, at + 16 * half)

    def steps(self, overlap: float) -> list[Step]:
        """Merge the outputs' steps, `overlap` at once. One begins once those before have interleaved."""
        tile = self.tile
        outputs = [[*self.output(columns, i * tile.out_step)] for i, columns in enumerate(tile.columns)]
        period, timed, start = len(outputs[len(outputs) // 2]) / overlap, [], 0.0
        for output in outputs:
            timed += [(start + i, step) for i, step in enumerate(output)]
            start += max([period, *(i + 1 for i, step in enumerate(output) if step.text.startswith("zip"))])
        for pointer, (lines, step) in zip(
            self.sources[tile.rows + tile.reads_padding :], tile.fetch, strict=False
        ):
            timed += [
                (start * i / lines, Step("prefetch", (Place(pointer, i * step),))) for i in range(lines)
            ]
        return [step for _, step in sorted(timed, key=lambda each: each[0])]


def _code(core: Core, tile: WindowTile, overlap: float, spare: int) -> Code | None:
    code = assembly(core, _Writer(core, tile).steps(overlap), spare)
    return None if code is None else scheduled(core, [*code])


def _cycles(core: Core, tile: WindowTile, order: tuple[int, int]) -> float:
    code = _code(core, tile, *order)
    return loop_cycles(core_table(core.name), decoded(core, code)) if code else math.inf


def _sample(tile: WindowTile, outputs: int) -> WindowTile:
    columns = tuple(tuple(tile.stride * i + j for j in range(len(tile.columns[0]))) for i in range(outputs))
    rounding = tile.rounding and replace(
        tile.rounding,
        fraction=1,
        low=-1 if tile.rounding.low > LOW else LOW,
        high=1 if tile.rounding.high < HIGH else HIGH,
    )
    return replace(tile, columns=columns, in_step=64, out_step=64, rounding=rounding, fetch=())


@cache
def _orders(core: Core, sample: WindowTile) -> list[tuple[float, tuple[int, int]]]:
    """Return each of `_ORDERS` with its cycles, the quickest first."""
    return sorted((_cycles(core, sample, order), order) for order in _ORDERS)


@cache
def _cycles_by_output(core: Core, sample: WindowTile) -> tuple[float, float]:
    """Return the cycles of a tile without outputs, and those that each output adds."""
    short, order = _orders(core, sample)[0]
    each = (_cycles(core, _sample(sample, 2 * _SAMPLE), order) - short) / _SAMPLE
    return short - _SAMPLE * each, each if math.isfinite(each) else short / _SAMPLE


def tile_cycles(core: Core, tile: WindowTile) -> float:
    """Return the cycles of a tile whose data is in L1."""
    fixed, each = _cycles_by_output(core, _sample(tile, _SAMPLE))
    return CALL_CYCLES + max(0, fixed) + len(tile.columns) * each


@cache
def microkernel(core: Core, tile: WindowTile) -> tuple[str, str]:
    """Return the name and LLVM IR of a function of the tile's pointers."""
    codes = (_code(core, tile, *order) for _, order in _orders(core, _sample(tile, _SAMPLE)))
    # LLVM's fix for the A53 does not see the store that ends our assembly.
    code = next(filter(None, codes)) + (["nop"] if core.may_be_a53 else [])
    return inline_assembly(core, "window", code, _Writer(core, tile).pointers)
