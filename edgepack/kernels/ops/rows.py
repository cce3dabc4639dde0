"""Kernels that treat a tensor as rows: softmax, layer norm, and putting rows in another order."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from edgepack.hardware.core import Core, ceil_div, round_up
from edgepack.hardware.cost import Work
from edgepack.hardware.timing import LINE_BYTES
from edgepack.kernels.codegen.activations import VectorMath
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, lanes_of, splat, typed_like
from edgepack.kernels.codegen.integer_math import pieces
from edgepack.kernels.codegen.kernel import Kernel, Launch
from edgepack.kernels.ops.quantised import conversion_instructions, quantise
from edgepack.nn.integer import QuantParams
from edgepack.util.dtype import FLOAT32, INT8, DType

_TASK = 2048
"""A task has at least this many values."""
_REDUCTION_INSTRUCTIONS = 40
"""Reducing across lanes and dividing take as long as this many instructions."""
_AHEAD_BYTES = 1024
_TO_EXPONENT = 1.5 * 2**23 + 127
"""Adding it rounds a small float32 to an integer, and leaves that in the low bits as a biased exponent."""
_POWER_OF_TWO = (1.3264722e-3, 9.6715130e-3, 5.5507336e-2, 2.4022242e-1, 6.9314698e-1, 1.0)
"""This polynomial is within 2e-7 of 2^r, for r from -1/2 to 1/2."""

Read = Callable[[Expr, int], Expr]
"""Given a place in a row and a number of lanes, this returns the float32 values from there on."""


def spans(b: Builder, count: int) -> Iterator[tuple[Expr, int]]:
    """Cover `count` floats and what fills their last vector, with a few vectors at a time."""
    lanes = b.core.channel_block
    size, padded = lanes * b.core.registers // 8, round_up(count, lanes)
    yield from b.tiles(start := count - count % size, size)
    while start < padded:
        if start + size <= padded:
            yield start, size
            start += size
        size //= 2


def _filled(x: Expr, start: Expr, count: int, fill: float) -> Expr:
    """Return one of the `spans` with `fill` in the lanes beyond the row."""
    lanes = lanes_of(x)
    if not isinstance(start, int) or start + lanes <= count:
        return x
    return tirx.Shuffle([x, splat(fill, lanes)], [i + lanes * (start + i >= count) for i in range(lanes)])


def _folded(b: Builder, count: int, read: Read, combine: Callable[[Expr, Expr], Expr], first: float) -> Expr:
    """Return the scalar that combines all the `spans` of a row."""
    lanes = b.core.channel_block
    total = b.register(splat(first, lanes))
    for start, size in spans(b, count):
        x = b.register(read(start, size)).get()
        total.set(combine(total.get(), reduce(combine, pieces(x, lanes))))
    for bit in reversed(range(lanes.bit_length() - 1)):
        x = total.get()
        total.set(combine(x, tirx.Shuffle([x], [i ^ 1 << bit for i in range(lanes)])))
    return b.register(tirx.Shuffle([total.get()], [0])).get()


def _exp_of_negative(b: Builder, x: Expr) -> Expr:
    """Return exp(x) as 2^n 2^r, for x up to 0. At -88 the biased exponent is 0, and so is the result."""
    x = b.register(VectorMath(b.core).clamp(x, -88.0, None)).get()
    rounded = b.register(x * math.log2(math.e) + _TO_EXPONENT).get()
    r = b.register(x * math.log2(math.e) + (_TO_EXPONENT - rounded)).get()
    exponent = tirx.reinterpret(typed_like(x, "int32"), rounded) << splat(23, lanes_of(x), "int32")
    return reduce(lambda total, each: total * r + each, _POWER_OF_TWO) * tirx.reinterpret(x.ty, exponent)


def exponentiate(b: Builder, count: int, row: Ptr, read: Read | None = None) -> Expr:
    """Fill `row` with a softmax's numerators, and return the scalar that they are to be multiplied by.

    The scores are what `read` gives, or else are in the row, which has room for whole vectors.
    """

    def score(start: Expr, size: int) -> Expr:
        given = read(start, size) if read else b.load(row + start, size)
        x = _filled(given, start, count, -math.inf)
        if read or x is not given:
            b.store(row + start, x := b.let(x))
        return x

    def power(start: Expr, size: int) -> Expr:
        x = b.register(_exp_of_negative(b, b.load(row + start, size) - splat(top, size))).get()
        b.store(row + start, x)
        return x

    top = _folded(b, count, score, VectorMath(b.core).maximum, -math.inf)
    return b.register(1.0 / _folded(b, count, power, operator.add, 0.0)).get()


def _row_instructions(core: Core, count: int, each: float, reductions: int) -> float:
    """Return what a row's time is worth in instructions. Its chains stall a core with little room ahead."""
    stalls = 1.8 if core.in_order or core.isa == "armv7" else 1.15
    return stalls * (each * ceil_div(count, core.channel_block) + reductions * _REDUCTION_INSTRUCTIONS)


def exponentiating_instructions(core: Core, count: int) -> float:
    return _row_instructions(core, count, 24, 1)


def write_row(b: Builder, target: Ptr, count: int, read: Read, qparams: QuantParams | None = None) -> None:
    """Write exactly `count` values, which are quantised if there are `qparams`."""
    block = b.core.block(INT8 if qparams else FLOAT32)
    for start, length in b.tiles(count, 16):
        x = b.let(read(start, round_up(length, block)))
        b.store_first(target + start, b.let(quantise(b, x, qparams)) if qparams else x, length)


def writing_instructions(core: Core, count: int, qparams: QuantParams | None) -> float:
    return (3 + conversion_instructions(core) * bool(qparams)) * ceil_div(count, core.channel_block)


def prefetch_row(b: Builder, row: Ptr, count: int) -> None:
    """Prefetch the start of a row. The core's own prefetcher follows a long one."""
    for at in range(0, min(count * row.itemsize, _AHEAD_BYTES), LINE_BYTES) if b.core.is_arm else ():
        b.prefetch(row + at // row.itemsize, 1)


@dataclass(frozen=True)
class _ByRows(Kernel):
    core: Core
    rows: int
    length: int

    @property
    def _task(self) -> int:
        return ceil_div(_TASK, self.length)

    @property
    def launch(self) -> Launch:
        return Launch((ceil_div(self.rows, self._task),))

    def _rows(self, b: Builder) -> Iterator[Expr]:
        with b.loop(tirx.min(b.end * self._task, self.rows), b.begin * self._task) as row:
            yield row

    def _listed(self, b: Builder, source: Ptr, table: Ptr, row: Expr) -> Ptr:
        """Return the row at the offset that the table lists, and prefetch a later one."""
        ahead = ceil_div(_AHEAD_BYTES, self.length * source.itemsize)
        prefetch_row(b, source + b.load(table + tirx.min(row + ahead, self.rows - 1), 1), self.length)
        return source + b.load(table + row, 1)

    def _work(self, instructions: float, read: int, written: int) -> Work:
        """Return the kernel's work, from a row's instructions, and the bytes of a value read and written."""
        count = self.rows * self.length
        return Work.streaming(
            "pointwise", self.rows * instructions, self.launch.tasks[0], read * count, written * count
        )


@dataclass(frozen=True)
class Softmax(_ByRows):
    name = "softmax"

    @property
    def launch(self) -> Launch:
        return Launch(super().launch.tasks, scratch_bytes=FLOAT32.nbytes(self.core.padded(self.length)))

    @property
    def work(self) -> Work:
        writing = writing_instructions(self.core, self.length, None)
        return self._work(exponentiating_instructions(self.core, self.length) + writing, 4, 4)

    def emit(self, b: Builder) -> None:
        for row in self._rows(b):
            self._row(b, *(b.argument(i) + row * self.length for i in range(2)))

    def _row(self, b: Builder, source: Ptr, target: Ptr) -> None:
        powers = b.scratch()
        factor = exponentiate(b, self.length, powers, lambda at, size: b.load(source + at, size))
        write_row(b, target, self.length, lambda at, size: b.load(powers + at, size) * splat(factor, size))


@dataclass(frozen=True)
class LayerNorm(_ByRows):
    """The arguments are the input, each row's offset in it, the scales, the shifts, and the output."""

    eps: float
    zero: int | None
    """With a zero point it gives int8, and the scales and shifts count steps."""

    @property
    def name(self) -> str:
        return "layer_norm_quantise" if self._qparams else "layer_norm"

    @property
    def _qparams(self) -> QuantParams | None:
        return None if self.zero is None else QuantParams(1.0, self.zero)

    @property
    def work(self) -> Work:
        own = _row_instructions(self.core, self.length, 10, 2)
        writing = writing_instructions(self.core, self.length, self._qparams)
        return self._work(own + writing, 4, 1 if self._qparams else 4)

    def emit(self, b: Builder) -> None:
        source, table = b.argument(0), b.argument(1, "int32")
        target = b.argument(4, (INT8 if self._qparams else FLOAT32).word)
        for row in self._rows(b):
            self._row(b, self._listed(b, source, table, row), target + row * self.length)

    def _row(self, b: Builder, source: Ptr, target: Ptr) -> None:
        count, scales, shifts = self.length, b.argument(2), b.argument(3)

        def mean_of(read: Read) -> Expr:
            total = _folded(b, count, lambda at, n: _filled(read(at, n), at, count, 0.0), operator.add, 0.0)
            return b.register(total * (1 / count)).get()

        def centred(at: Expr, size: int) -> Expr:
            return b.let(b.load(source + at, size) - splat(mean, size))

        def square(at: Expr, size: int) -> Expr:
            return (x := centred(at, size)) * x

        def result(at: Expr, size: int) -> Expr:
            standard = centred(at, size) * splat(factor, size)
            return standard * b.load(scales + at, size) + b.load(shifts + at, size)

        mean = mean_of(lambda at, size: b.load(source + at, size))
        factor = b.register(1.0 / tirx.sqrt(mean_of(square) + self.eps)).get()
        write_row(b, target, count, result, self._qparams)


@dataclass(frozen=True)
class GatherRows(_ByRows):
    """The arguments are the input, each row's offset in it, any float32 tensor to add, and the output."""

    dtype: DType
    adds: bool

    @property
    def name(self) -> str:
        return "gather_rows_add" if self.adds else "gather_rows"

    @property
    def work(self) -> Work:
        size, vectors = self.dtype.word_bytes, ceil_div(self.length, self.core.lanes(self.dtype))
        return self._work((2 + 2 * self.adds) * vectors + 10, size * (1 + self.adds), size)

    def emit(self, b: Builder) -> None:
        source, other, target = (b.argument(i, self.dtype.word) for i in (0, 2, 2 + self.adds))
        table = b.argument(1, "int32")
        for row in self._rows(b):
            at = row * self.length
            self._row(b, self._listed(b, source, table, row), other + at, target + at)

    def _row(self, b: Builder, source: Ptr, other: Ptr, target: Ptr) -> None:
        if self.adds:
            write_row(b, target, self.length, lambda at, n: b.load(source + at, n) + b.load(other + at, n))
        else:
            b.copy(source, target, self.length)
