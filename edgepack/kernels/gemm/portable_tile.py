"""The tile as TensorIR, for x86, where LLVM's own code is good: it broadcasts each input from memory."""

from contextlib import ExitStack

from tvm import tirx

from edgepack.hardware.core import Core
from edgepack.kernels.codegen.activations import VectorMath
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, Walk, lanes_of, splat
from edgepack.kernels.codegen.requantise import Requantiser, instructions
from edgepack.kernels.gemm.tile import (
    BITS,
    FLOATS,
    QUADS,
    UNSIGNED_QUADS,
    Scheme,
    Tile,
    has_vnni,
    scheme_of,
)

_MULTIPLY_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def _seen_as(value: Expr, bits: int) -> Expr:
    return tirx.reinterpret(f"int{bits}x{lanes_of(value) * value.ty.dtype.bits // bits}", value)


def _signs(lanes: int) -> Expr:
    """Return a vector of bytes' sign bits. If LLVM 22 sees its value, it never finishes the broadcast."""
    real = tirx.reinterpret(f"float32x{lanes}", splat(-0x7F7F7F80, lanes, "int32"))
    return tirx.reinterpret(
        f"int32x{lanes}", tirx.call_llvm_pure_intrin(real.ty, "llvm.arithmetic.fence", real)
    )


def _operands(b: Builder, scheme: Scheme, value: Expr) -> list[Expr]:
    """Split the even and odd bytes into int16 without VNNI: the multiply of bytes would saturate."""
    if scheme != QUADS:
        return [b.let(value)]
    words = b.let(_seen_as(value, 16))
    eight = splat(8, lanes_of(words), "int16")
    return [b.let(words << eight >> eight), b.let(words >> eight)]


def multiply_add(b: Builder, scheme: Scheme, total: Expr, x: Expr, w: Expr) -> Expr:
    def x86(name: str, *operands: Expr) -> Expr:
        return tirx.call_llvm_pure_intrin(total.ty, f"llvm.x86.{name}", *operands)

    if scheme in (FLOATS, BITS):
        return (x * w if scheme == FLOATS else tirx.popcount(x ^ w)) + total
    if scheme == UNSIGNED_QUADS:
        return x86("avx512.vpdpbusd.512", total, _seen_as(x, 8), _seen_as(w, 8))
    if has_vnni(b.core):
        return x86("avx512.vpdpwssd.512", total, _seen_as(x, 16), _seen_as(w, 16))
    return x86(_MULTIPLY_PAIRS[lanes_of(total)], _seen_as(x, 16), _seen_as(w, 16)) + total


def portable_tile(b: Builder, tile: Tile, a: Ptr, w: Ptr, c: Ptr, *extra: Ptr) -> None:
    bias, residual = extra[0] if tile.bias else None, extra[tile.bias] if tile.residual else None
    scheme, lanes = scheme_of(b.core, tile.dtype), b.core.sum_lanes(tile.dtype)
    w = b.pointer(w.address, "int32") if tile.is_integer else w
    panel = Walk(b, [w + j * lanes for j in range(tile.vectors)], tile.vectors * lanes)
    if bias and tile.is_scaled:
        requantiser = Requantiser(b, tile.rounding, extra[-1], tile.residual)
        starts = requantiser.channels(bias, tile.vectors).biases
    else:
        starts = [b.load(bias + j * lanes) if bias else splat(0, lanes, w.dtype) for j in range(tile.vectors)]
    if scheme.lead:
        signs = b.let(_signs(lanes))
        starts = [b.let(start + lead) for start, lead in zip(starts, panel.load(lanes), strict=True)]
    sums = {(i, j): b.register(start) for i in range(tile.rows) for j, start in enumerate(starts)}
    # While one large panel is in use, fetch the next: the first tile to read it would wait for memory.
    size = tile.runs * scheme.steps(tile.run) * tile.vectors * lanes
    ahead = min(size, 16_384) if size >= 4096 and tile.streamed and scheme != BITS else 0
    with ExitStack() as loops:
        for count, stride in tile.taps:
            a += loops.enter_context(b.loop(count)) * stride
        pixels = Walk(b, [a + i * tile.lda for i in range(tile.rows)], scheme.products)
        for _ in b.repeat(scheme.steps(tile.run)):
            for j in range(tile.vectors) if ahead else ():
                b.prefetch(panel.here() + (ahead + j * lanes))
            weights = [_operands(b, scheme, each) for each in panel.load(lanes)]
            for i, value in enumerate(pixels.load(scheme.products)):
                x = splat(tirx.reinterpret(w.dtype, value), lanes)
                inputs = _operands(b, scheme, x ^ signs if scheme.lead and not tile.unsigned else x)
                for j, parts in enumerate(weights):
                    for pair in zip(inputs, parts, strict=True):
                        sums[i, j].set(multiply_add(b, scheme, sums[i, j].get(), *pair))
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
    step = (sums + loads + stalls) * (3 if scheme == QUADS else 1)
    return tile.runs * scheme.steps(tile.run) * step + sums * (1 + tile.bias + clamps + ending) + 8
