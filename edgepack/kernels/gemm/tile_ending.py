"""What a NEON tile does with its sums: the residual, the bounds and the stores, and for integers the scaling.

The registers below the sums are free by then. There are at least four.
"""

from collections.abc import Callable, Iterator
from itertools import cycle

from edgepack.hardware.core import ceil_div
from edgepack.kernels.codegen import curve
from edgepack.kernels.codegen.instruction import float_bits
from edgepack.kernels.codegen.registers import Register
from edgepack.kernels.codegen.requantise import OFFSET_AT, RESIDUAL_AT, TABLE_AT
from edgepack.kernels.gemm.tile_writer import TileWriter
from edgepack.nn.curves import Curve
from edgepack.nn.integer import HIGH, LOW, Rounding
from edgepack.util.dtype import FLOAT16


def write_ending(w: TileWriter) -> None:
    if w.tile.rounding:
        _requantise(w, w.tile.rounding)
        return
    for j, multiplier in _multipliers(w) if w.tile.is_scaled else ():
        for row in w.sums:
            w.vector("to_float", row[j], row[j])
            w.vector("scale", row[j], row[j], multiplier)
    for row in w.sums if w.tile.in_bytes else ():
        w.each("sum_bytes", row, row)
    _store_words(w)


def _multipliers(w: TileWriter) -> Iterator[tuple[int, int]]:
    """Yield the number of each vector of a pixel's sums, and the register that now holds its multipliers."""
    for j, spare in zip(range(w.tile.vectors), cycle(range(w.sums[0][0]))):
        w.load_constant(spare, j, 1)
        yield j, spare


def _store_words(w: TileWriter) -> None:
    tile, sums, spares = w.tile, [each for row in w.sums for each in row], w.sums[0][0]
    *leading, last = w.chunks(min(w.CHUNK, spares))
    pitch = tile.out_bytes * tile.ldc
    step = w.stride if pitch != 16 * tile.vectors and tile.rows > 1 else None

    def each_chunk(move: Callable[[range, str | None], None]) -> None:
        for row in w.sums:
            for chunk in leading:
                move(row[chunk], None)
            move(row[last], step)

    def add_residual(data: range, step: str | None) -> None:
        first = (data[0] - spares) // len(data) % (spares // len(data)) * len(data)
        spare = range(first, first + len(data))
        w.transfer("ld", spare, w.residual, step)
        whole = tile.is_integer and not tile.is_scaled
        w.each("add_counts" if w.binary else "add_integers" if whole else "add", data, data, spare)

    if step:
        w.constant(step, pitch - 16 * last.start)
    if tile.residual:
        each_chunk(add_residual)
    for register, bound, operation in zip((0, 1), tile.bounds, ("max", "min"), strict=True):
        if bound is None:
            continue
        if bits := float_bits(bound, tile.dtype == FLOAT16):
            w.constant(w.back, bits)
            w.vector("broadcast", register, w.back[1:])
        else:
            w.vector("zero", register)
        w.each(operation, sums, sums, [register] * len(sums))
    each_chunk(lambda data, step: w.transfer("st", data, w.c, step))


def _requantise(w: TileWriter, rounding: Rounding) -> None:
    """Two vectors of sums become one of 16 bits, in the first's register, and two of those one of bytes."""
    for j, multiplier in _multipliers(w):
        for row in w.sums:
            if rounding.shift:
                w.vector("shift_left", row[j], row[j], bits=rounding.shift)
            w.vector("high_half", row[j], row[j], multiplier)
        for row in w.sums:
            w.vector("narrow_high" if j % 2 else "narrow", row[j - j % 2], row[j])
    if rounding.curve:
        _activate(w, rounding.curve)
    if w.tile.reads_constants:
        w.move_bytes("ld", 0, 0, 8, w.constants, None)
    if w.tile.residual:
        _add_int8_residual(w)
    if rounding.has_offset:
        w.vector("spread", 0, element=w.element(0, OFFSET_AT // 2, 2))
        halves = [each for row in w.sums for each in row[::2]]
        w.each("add_saturating", halves, halves, [0] * len(halves))
    _store_int8(w, rounding)


def _activate(w: TileWriter, own: Curve) -> None:
    """Take the 16-bit vectors through the curve, as many side by side as there are registers for."""
    halves = [(j, row[j]) for j in range(0, w.tile.vectors, 2) for row in w.sums]
    first, second, *free = sorted({*range(w.core.registers)} - {x for _, x in halves})
    names = curve.temporaries(own)
    size = ceil_div(len(halves), ceil_div(len(halves), len(free) // len(names)))
    constants = cycle((first, second))
    for start in range(0, len(halves), size):
        for step in curve.steps(own):
            loaded: dict[object, int] = {}
            for number, (j, x) in enumerate(halves[start : start + size]):
                if curve.GAINS in step.operands and j not in loaded:
                    w.load_constant(loaded.setdefault(j, next(constants)), j, 2)
                for at in (each for each in step.operands if isinstance(each, int) and not loaded):
                    w.load_vector(loaded.setdefault(None, next(constants)), w.constants, TABLE_AT + at)
                named: dict[str | int, int] = {
                    "x": x,
                    **dict(zip(names, free[number * len(names) :], strict=False)),
                }
                constant = loaded.get(j if curve.GAINS in step.operands else None, 0)
                numbers = (named.get(each, constant) for each in step.operands)
                w.code.append(step.text(w.core.isa).format(*(Register(v, 2 * v) for v in numbers)))


def _step(w: TileWriter, register: str, moved: int, last: int) -> str | None:
    """Return the step to the next pixel after its `last` bytes, which follow `moved` others; None if none."""
    if w.tile.rows == 1 or moved + last == w.tile.ldc:
        return None
    w.constant(register, w.tile.ldc - moved)
    return register


def _add_int8_residual(w: TileWriter) -> None:
    """Add the int8 residual, whose multiplier is in register 0."""
    spares, step = cycle(range(1, w.sums[0][0])), _step(w, w.back, (w.tile.vectors - 1) // 2 * 8, 8)
    for row in w.sums:
        for target, spare in zip(row[::2], spares, strict=False):
            w.move_bytes("ld", spare, 0, 8, w.residual, step if target + 2 >= row.stop else None)
            w.vector("widen_bytes", spare, spare)
            w.vector("high_half_by_lane", spare, spare, element=w.element(0, RESIDUAL_AT // 2, 2))
            w.vector("add_saturating", target, target, spare)


def _store_int8(w: TileWriter, rounding: Rounding) -> None:
    width = 4 * w.tile.vectors
    pieces = [(start, 16) for start in range(0, width - 15, 16)]
    pieces += [(width - width % (2 * size), size) for size in (8, 4) if width & size]
    limits = [(0, "at_least", rounding.low), (1, "at_most", rounding.high)]
    limits = [limit for limit, widest in zip(limits, (LOW, HIGH), strict=True) if limit[2] != widest]
    for register, _, qvalue in limits:
        w.vector("bytes_of", register, value=qvalue & 0xFF)
    step = _step(w, w.stride, *pieces[-1])
    for row in w.sums:
        for j in range(0, len(row), 2):
            w.vector("round_high" if j % 4 else "round", row[j - j % 4], row[j], bits=rounding.fraction)
        for register, operation, _ in limits:
            w.each(operation, row[::4], row[::4], [register] * len(row[::4]))
        for start, size in pieces:
            w.move_bytes(
                "st", row[start // 16 * 4], start % 16, size, w.c, step if start + size == width else None
            )
