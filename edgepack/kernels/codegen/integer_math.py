"""Saturating and rounding operations on vectors of integers, which give the same bits on every processor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from edgepack.hardware.core import Core
from edgepack.kernels.codegen.builder import Expr, lanes_of, splat, typed_like


def bits_of(x: Expr) -> int:
    return int(x.ty.dtype.bits)


def like(x: Expr, value: int) -> Expr:
    return splat(value, lanes_of(x), f"int{bits_of(x)}")


def widened(x: Expr) -> Expr:
    return x.astype(typed_like(x, f"int{2 * bits_of(x)}"))


def joined(vectors: Sequence[Expr]) -> Expr:
    total = sum(map(lanes_of, vectors))
    return vectors[0] if len(vectors) == 1 else tirx.Shuffle(list(vectors), list(range(total)))


def pieces(x: Expr, lanes: int) -> list[Expr]:
    total = lanes_of(x)
    return (
        [x]
        if total <= lanes
        else [tirx.Shuffle([x], list(range(i, i + lanes))) for i in range(0, total, lanes)]
    )


def intrinsic(result: str, name: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(result, f"llvm.{name}", *operands)


def hidden(value: Expr) -> Expr:
    """Return the same vector of integers, with its origin hidden from LLVM. It costs no instruction."""
    real = tirx.reinterpret(f"float32x{lanes_of(value) * bits_of(value) // 32}", value)
    return tirx.reinterpret(value.ty, intrinsic(real.ty, "arithmetic.fence", real))


def _pmulhw(a: Expr, b: Expr) -> Expr:
    names = {8: "sse2.pmulh.w", 16: "avx2.pmulh.w", 32: "avx512.pmulh.w.512"}
    if lanes_of(a) in names:
        # Seeing this and the low half of one product, LLVM would multiply in 32 bits.
        return hidden(intrinsic(a.ty, f"x86.{names[lanes_of(a)]}", a, b))
    return (widened(a) * widened(b) >> like(widened(a), 16)).astype(a.ty)


@dataclass(frozen=True)
class IntegerMath:
    """A vector may be any number of registers. An argument may be used several times, so pass variables."""

    core: Core

    def _by_register(self, function: Callable[..., Expr], *operands: Expr) -> Expr:
        lanes = 8 * self.core.vector_bytes // bits_of(operands[0])
        return joined([function(*each) for each in zip(*(pieces(x, lanes) for x in operands), strict=True)])

    def _neon(self, result: str, aarch64: str, armv7: str, *operands: Expr) -> Expr:
        name = f"aarch64.neon.{aarch64}" if self.core.isa == "aarch64" else f"arm.neon.{armv7}"
        return intrinsic(typed_like(operands[0], result), name, *operands)

    def add(self, a: Expr, b: Expr) -> Expr:
        """Add with saturation, as SQADD does."""
        return intrinsic(a.ty, "sadd.sat", a, b)

    def maximum(self, a: Expr, b: Expr) -> Expr:
        return intrinsic(a.ty, "smax", a, b)

    def minimum(self, a: Expr, b: Expr) -> Expr:
        return intrinsic(a.ty, "smin", a, b)

    def absolute(self, x: Expr) -> Expr:
        """Compute ABS, which leaves the most negative number as it is."""
        return intrinsic(x.ty, "abs", x, tirx.const(False, "bool"))

    def unsigned_excess(self, a: Expr, b: Expr) -> Expr:
        """Compute UQSUB."""
        return intrinsic(a.ty, "usub.sat", a, b)

    def doubled(self, x: Expr, bits: int) -> Expr:
        return x << like(x, bits)

    def wrapping_sum(self, a: Expr, b: Expr) -> Expr:
        return a + b

    def wrapping_difference(self, a: Expr, b: Expr) -> Expr:
        return a - b

    def shifted_sum(self, a: Expr, b: Expr, bits: int) -> Expr:
        """Compute SRSRA, of int16."""
        if not self.core.is_arm:
            return a + self.high_half(b, like(b, 1 << 15 - bits))
        return a + self._by_register(lambda v: self._neon("int16", "srshl", "vrshifts", v, like(v, -bits)), b)

    def floored_half(self, a: Expr, b: Expr) -> Expr:
        """Compute SQDMULH, of int16. No lane may be the most negative number in both."""
        if self.core.is_arm:
            return self._by_register(lambda *v: self._neon("int16", "sqdmulh", "vqdmulh", *v), a, b)
        high = self._by_register(_pmulhw, a, b)
        return high + high - (a * b >> like(a, 15))

    def clamp(self, x: Expr, low: int, high: int) -> Expr:
        """Clamp x. A bound that is the type's own costs nothing."""
        return self.minimum(self.maximum(x, like(x, low)), like(x, high))

    def shift_left(self, x: Expr, bits: int) -> Expr:
        """Shift left with saturation, as SQSHL does."""
        if not self.core.is_arm:
            return intrinsic(x.ty, "sshl.sat", x, like(x, bits))
        return self._by_register(
            lambda v: self._neon(f"int{bits_of(v)}", "sqshl", "vqshifts", v, like(v, bits)), x
        )

    def high_half(self, a: Expr, b: Expr) -> Expr:
        """Compute SQRDMULH of int16 or int32. No lane may be the most negative number in both."""
        if self.core.is_arm:
            return self._by_register(
                lambda *v: self._neon(f"int{bits_of(a)}", "sqrdmulh", "vqrdmulh", *v), a, b
            )
        return self._by_register(self._high_half_of_words if bits_of(a) == 32 else self._pmulhrsw, a, b)

    def _pmulhrsw(self, a: Expr, b: Expr) -> Expr:
        names = {8: "ssse3.pmul.hr.sw.128", 16: "avx2.pmul.hr.sw", 32: "avx512.pmul.hr.sw.512"}
        if lanes_of(a) in names and self.core.name != "x86-64":
            return intrinsic(a.ty, f"x86.{names[lanes_of(a)]}", a, b)
        return ((widened(a) * widened(b) + (1 << 14)) >> 15).astype(a.ty)

    def _products_of_words(self, a: Expr, b: Expr, plus: int) -> list[Expr]:
        """Return the 64-bit products of the even lanes, then of the odd: x86 multiplies only the even."""
        lanes = lanes_of(a)

        def products(first: int) -> Expr:
            places = [i // 2 * 2 + first for i in range(lanes)]
            x, y = (
                tirx.reinterpret(f"int64x{lanes // 2}", tirx.Shuffle([v], places) if first else v)
                for v in (a, b)
            )
            x, y = ((v << like(v, 32)) >> like(v, 32) for v in (x, y))
            return x * y + like(x, plus)

        return [products(0), products(1)]

    def _high_half_of_words(self, a: Expr, b: Expr) -> Expr:
        lanes, (even, odd) = lanes_of(a), self._products_of_words(a, b, 1 << 30)
        words = [tirx.reinterpret(a.ty, each) for each in (even >> like(even, 31), odd << like(odd, 1))]
        return tirx.Shuffle(words, [i + i % 2 * lanes for i in range(lanes)])

    def rounded_high_half(self, a: Expr, b: Expr, fraction: int) -> Expr:
        """Compute SQRDMULH of int32, then a rounding shift. On x86 one addition does for both."""
        lanes, products = lanes_of(a), self._products_of_words(a, b, (1 << 30) + (1 << 30 + fraction))
        words = [tirx.reinterpret(a.ty, each) for each in products]
        return tirx.Shuffle(words, [(i | 1) + i % 2 * lanes for i in range(lanes)]) >> like(a, fraction - 1)

    def narrow(self, x: Expr) -> Expr:
        """Narrow to half the bits with saturation, as SQXTN does."""
        half = bits_of(x) // 2
        if self.core.is_arm:
            return self._by_register(lambda v: self._neon(f"int{half}", "sqxtn", "vqmovns", v), x)
        return self.clamp(x, -(1 << half - 1), (1 << half - 1) - 1).astype(typed_like(x, f"int{half}"))

    def round_to_bytes(self, x: Expr, fraction: int) -> Expr:
        """Shift int16 right with rounding, and saturate it to int8, as SQRSHRN does."""
        if not self.core.is_arm:
            return self.narrow(self.high_half(x, like(x, 1 << 15 - fraction)))

        def one(v: Expr) -> Expr:
            amount = tirx.const(fraction, "int32") if self.core.isa == "aarch64" else like(v, -fraction)
            return self._neon("int8", "sqrshrn", "vqrshiftns", v, amount)

        return self._by_register(one, x)

    def term(self, qvalues: Expr, multiplier: Expr) -> Expr:
        """Compute `qvalues * multiplier / 128` in int16, as SHLL by 8 and SQRDMULH do."""
        wide = widened(qvalues)
        return self.high_half(wide << like(wide, 8), multiplier)
