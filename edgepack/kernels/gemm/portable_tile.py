"""The tile as TensorIR, for x86, where LLVM's own code is good: it broadcasts each input from memory."""

from collections.abc import Iterator
from contextlib import ExitStack

from tvm import tirx

from edgepack.hardware.core import Core, ceil_div, round_up
from edgepack.kernels.codegen.activations import VectorMath
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, Walk, lanes_of, splat
from edgepack.kernels.codegen.integer_math import hidden, widened
from edgepack.kernels.codegen.requantise import Requantiser, instructions
from edgepack.kernels.gemm.tile import (
    BITS,
    FLOATS,
    PAIRS,
    UNSIGNED_QUADS,
    Scheme,
    Tile,
    has_vnni,
    scheme_of,
    widens_bytes,
)
from edgepack.util.dtype import INT16

_WIDENED_INPUTS = 256
_MULTIPLY_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def _seen_as(value: Expr, bits: int) -> Expr:
    return tirx.reinterpret(f"int{bits}x{lanes_of(value) * value.ty.dtype.bits // bits}", value)


def _widened_inputs(b: Builder, tile: Tile, a: Ptr) -> Iterator[tuple[list[Ptr], int]]:
    """Visit the run piece by piece, yielding each pixel's inputs as int16 on the stack, and their number.

    Widening a pair in a register would take as many instructions as its multiplies.
    """
    lanes = b.core.lanes(INT16)
    pitch = min(round_up(tile.run, lanes), _WIDENED_INPUTS)
    held = b.pointer(b.stack(tile.rows * pitch // 2).address, "int16")
    for start, count in b.tiles(tile.run, pitch):
        b.fence()
        with b.loop(ceil_div(count, lanes)) as vector:
            for i in range(tile.rows):
                at = vector * lanes
                b.store(held + (at + i * pitch), widened(b.load(a + (start + at + i * tile.lda), lanes)))
        b.fence()
        yield [held + i * pitch for i in range(tile.rows)], count


def multiply_add(b: Builder, scheme: Scheme, total: Expr, x: Expr, w: Expr) -> Expr:
    def x86(name: str, *operands: Expr) -> Expr:
        return tirx.call_llvm_pure_intrin(total.ty, f"llvm.x86.{name}", *operands)

    if scheme in (FLOATS, BITS):
        return (x * w if scheme == FLOATS else tirx.popcount(x ^ w)) + total
    if scheme == UNSIGNED_QUADS:
        return x86("avx512.vpdpbusd.512", total, _seen_as(x, 8), _seen_as(w, 8))
    if has_vnni(b.core):
        return x86("avx512.vpdpwssd.512", total, _seen_as(x, 16), _seen_as(w, 16))
    # LLVM would add up the products of several steps first, and run out of registers.
    return hidden(x86(_MULTIPLY_PAIRS[lanes_of(total)], _seen_as(x, 16), _seen_as(w, 16)) + total)


def portable_tile(b: Builder, tile: Tile, a: Ptr, w: Ptr, c: Ptr, *extra: Ptr) -> None:
    bias, residual = extra[0] if tile.bias else None, extra[tile.bias] if tile.residual else None
    scheme, lanes = scheme_of(b.core, tile.dtype), b.core.sum_lanes(tile.dtype)
    widens, word = widens_bytes(b.core, tile.dtype), "int32" if tile.is_integer else w.dtype
    w = b.pointer(w.address, "int16" if widens else word)
    panel = Walk(b, [w + j * lanes for j in range(tile.vectors)], tile.vectors * lanes)
    if bias and tile.is_scaled:
        requantiser = Requantiser(b, tile.rounding, extra[-1], tile.residual)
        starts = requantiser.channels(bias, tile.vectors).biases
    else:
        starts = [b.load(bias + j * lanes) if bias else splat(0, lanes, word) for j in range(tile.vectors)]
    if scheme.lead:
        # If LLVM 22 sees these sign bits, it never finishes the broadcast.
        signs = b.let(hidden(splat(-0x7F7F7F80, lanes, "int32")))
        starts = [b.let(start + lead) for start, lead in zip(starts, panel.load(lanes), strict=True)]
    sums = {(i, j): b.register(start) for i in range(tile.rows) for j, start in enumerate(starts)}
    # While one large panel is in use, fetch the next: the first tile to read it would wait for memory.
    size = tile.runs * scheme.steps(tile.run) * tile.vectors * lanes
    ahead = min(size, 16_384) if size >= 4096 and tile.streamed and scheme != BITS else 0
    # Where each product needs a register of its own, LLVM spills the sums of an unrolled loop.
    unroll = 1 if scheme == PAIRS and not has_vnni(b.core) else 4
    with ExitStack() as loops:
        for count, stride in tile.taps:
            a += loops.enter_context(b.loop(count)) * stride
        rows = [a + i * tile.lda for i in range(tile.rows)]
        for places, length in _widened_inputs(b, tile, a) if widens else [(rows, tile.run)]:
            pixels = Walk(b, places, scheme.products)
            for _ in b.repeat(scheme.steps(length), unroll):
                for j in range(0, tile.vectors, 1 + widens) if ahead else ():
                    b.prefetch(panel.here() + (ahead + j * lanes))
                weights = panel.load(lanes)
                if widens:
                    weights = [b.let(widened(_seen_as(each, 8))) for each in weights]
                for i, value in enumerate(pixels.load(scheme.products)):
                    x = splat(tirx.reinterpret(word, value), lanes)
                    x = b.let(x ^ signs if scheme.lead and not tile.unsigned else x)
                    for j, each in enumerate(weights):
                        sums[i, j].set(multiply_add(b, scheme, sums[i, j].get(), x, each))
        panel.skip(tile.skip)
    group = 2 if tile.rounding else 1
    for first in range(0, tile.vectors, group):
        columns = range(first, min(first + group, tile.vectors))
        channels = (
            requantiser.channels(bias + first * lanes, len(columns)) if bias and tile.is_scaled else None
        )
        for i in range(tile.rows):
            at, values = i * tile.ldc + first * lanes, [sums[i, j].get() for j in columns]
            added = b.load(residual + at, len(columns) * lanes) if residual else None
            if channels:
                value = requantiser(values, channels, added)
            else:
                value = values[0] if added is None else values[0] + added
            b.store(c + at, VectorMath(b.core).clamp(value, *tile.bounds))


def portable_cycles(core: Core, tile: Tile) -> float:
    """Return a tile's cost in instructions, since no table describes these cores."""
    scheme = scheme_of(core, tile.dtype)
    ending = instructions(core, tile.rounding, tile.residual) / 2 if tile.is_scaled else tile.residual
    sums, clamps = tile.rows * tile.vectors, sum(bound is not None for bound in tile.bounds)
    # Loads issue beside the multiplies, so they count for little.
    loads = 0.3 * (tile.rows + 2 * tile.vectors)
    loads += 0.5 * tile.rows * bool(scheme.lead and not tile.unsigned)
    # A chain of multiply-adds on one register waits for itself; eight chains keep the pipes full.
    stalls = 0.5 * max(0, 8 - sums)
    step = sums + loads + stalls + 0.5 * tile.vectors * widens_bytes(core, tile.dtype)
    return tile.runs * scheme.steps(tile.run) * step + sums * (1 + tile.bias + clamps + ending) + 8
