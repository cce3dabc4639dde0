"""Pointwise functions as TensorIR expressions, on scalars or vectors.

LLVM turns a vector `exp` into one library call a lane, so the transcendental ones are built from
polynomials here. All are within a few 1e-7 of PyTorch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from edgepack.hardware.core import Core
from edgepack.kernels.codegen.builder import Builder, Expr, element_type, lanes_of, splat, typed_like


@dataclass(frozen=True)
class Activation:
    op: str
    attrs: tuple[tuple[str, Any], ...] = ()
    affine: tuple[float, float] | None = None
    """The result is multiplied by the first number, and the second is added. A clamp has none."""

    @classmethod
    def of(cls, op: str, attrs: dict[str, Any]) -> "Activation":
        return cls(op, tuple(sorted(attrs.items())))

    @property
    def bounds(self) -> tuple[float | None, float | None] | None:
        """Return the lower and upper limit of a clamp, or None for any other operator."""
        attrs = dict(self.attrs)
        return (attrs["min"], attrs["max"]) if self.op == "clamp" else None

    @property
    def instructions(self) -> int:
        """Return roughly how many instructions it takes for one vector."""
        if self.bounds:
            return sum(bound is not None for bound in self.bounds)
        own = 5 if self.op in ("leaky_relu", "hardswish", "hardsigmoid", "abs") else 24
        return own + 2 * bool(self.affine)

    def __call__(self, b: Builder, x: Expr) -> Expr:
        def let(value: Expr) -> Expr:
            # Not `b.let`: TVM substitutes a variable into its uses, in exponential time on a chain of them.
            return b.register(value).get()

        # The polynomials are written for float32.
        wide = x if self.bounds else x.astype(typed_like(x, "float32"))
        y = getattr(VectorMath(b.core, let), self.op)(let(wide), **dict(self.attrs))
        return (y * self.affine[0] + self.affine[1] if self.affine else y).astype(x.ty)


def _like(x: Expr, value: float) -> Expr:
    return splat(float(value), lanes_of(x), element_type(x))


def _polynomial(x: Expr, coefficients: tuple[float, ...]) -> Expr:
    """Evaluate a polynomial by Horner's rule, from its coefficients with the highest power first."""
    result = _like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        result = result * x + coefficient
    return result


@dataclass(frozen=True)
class VectorMath:
    """Each pointwise operator has a method here. It may use its argument many times, so pass a variable."""

    core: Core
    let: Callable[[Expr], Expr] = field(default_factory=lambda: lambda value: value)
    """This binds a value that is used again to a variable."""

    def maximum(self, a: Expr, b: Expr) -> Expr:
        # TVM's own max is a compare and a select: one instruction on x86, but two or three in NEON.
        return tirx.call_llvm_pure_intrin(a.ty, "llvm.maximum", a, b) if self.core.is_arm else tirx.max(b, a)

    def minimum(self, a: Expr, b: Expr) -> Expr:
        return tirx.call_llvm_pure_intrin(a.ty, "llvm.minimum", a, b) if self.core.is_arm else tirx.min(b, a)

    def _over(self, a: Expr, b: Expr) -> Expr:
        """Return a / b, for 1 <= b < 1e37."""
        if self.core.isa != "armv7":
            return a / b
        # ARMv7 has no vector division. Negating the exponent bits gives 1/b within 13%, and each Newton
        # step squares the error.
        b = self.let(b)
        bits = splat(0x7EF311C7, lanes_of(b), "int32") - tirx.reinterpret(typed_like(b, "int32"), b)
        inverse = self.let(tirx.reinterpret(b.ty, bits))
        for _ in range(3):
            inverse = self.let(inverse * (2.0 - b * inverse))
        return a * inverse

    def clamp(self, x: Expr, min: float | None, max: float | None) -> Expr:
        if min is not None:
            x = self.maximum(x, _like(x, min))
        return x if max is None else self.minimum(x, _like(x, max))

    def _exp_up_to(self, x: Expr, limit: float) -> Expr:
        """Return exp(x) as 2^n exp(r), with n the integer nearest to x / ln 2, and ln 2 in two parts."""
        # At -88 the biased exponent is 0, which makes the result exactly 0.
        x = self.let(self.clamp(x, -88.0, limit))
        biased = self.let((x * (1 / math.log(2)) + 127.5).astype(typed_like(x, "int32")))
        n = self.let(biased.astype(x.ty) - 127.0)
        r = self.let(n * 2.12194440e-4 + (n * -0.693359375 + x))
        taylor = tuple(1 / math.factorial(k) for k in range(6, -1, -1))
        return _polynomial(r, taylor) * tirx.reinterpret(x.ty, biased * (1 << 23))

    def exp(self, x: Expr) -> Expr:
        return self._exp_up_to(x, 89.0)

    def sigmoid(self, x: Expr) -> Expr:
        return self._over(_like(x, 1), self._exp_up_to(x * -1.0, 80.0) + 1.0)

    def silu(self, x: Expr) -> Expr:
        return x * self.sigmoid(x)

    def tanh(self, x: Expr) -> Expr:
        # 2 sigmoid(2x) - 1 cancels near zero, where the series takes over.
        series = x * _polynomial(self.let(x * x), (-17 / 315, 2 / 15, -1 / 3, 1))
        return tirx.Select(self.abs(x) < 0.2, series, self.sigmoid(x * 2.0) * 2.0 - 1.0)

    def erf(self, x: Expr) -> Expr:
        # Abramowitz and Stegun, 7.1.26.
        coefficients = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0)
        t = self._over(_like(x, 1), self.clamp(self.abs(x), None, 10.0) * 0.3275911 + 1.0)
        size = 1.0 - _polynomial(self.let(t), coefficients) * self.exp(x * x * -1.0)
        series = x * _polynomial(self.let(x * x), (-1 / 42, 1 / 10, -1 / 3, 1))
        signed = size * tirx.Select(x < 0.0, _like(x, -1), _like(x, 1))
        return tirx.Select(self.abs(x) < 0.2, series * (2 / math.sqrt(math.pi)), signed)

    def gelu(self, x: Expr, approximate: str) -> Expr:
        if approximate == "tanh":
            return x * self.sigmoid(x * (x * x * 0.044715 + 1.0) * (2 * math.sqrt(2 / math.pi)))
        return x * (self.erf(self.let(x * math.sqrt(0.5))) * 0.5 + 0.5)

    def mish(self, x: Expr) -> Expr:
        # tanh(log(1 + e)) = n / (n + 2), with n = e (e + 2).
        e = self.let(self._exp_up_to(x, 20.0))
        n = self.let(e * (e + 2.0))
        return x * self._over(n, n + 2.0)

    def softplus(self, x: Expr, beta: float, threshold: float) -> Expr:
        # log(1 + e^y) = max(y, 0) + 2 artanh(z), with z = t / (2 + t) <= 1/3 and t = e^-|y|.
        odd = tuple(2 / k for k in range(13, 0, -2))
        y = x * float(beta)
        t = self.let(self.exp(self.abs(y) * -1.0))
        z = self.let(self._over(t, t + 2.0))
        logarithm = z * _polynomial(self.let(z * z), odd)
        return tirx.Select(y > float(threshold), x, (self.clamp(y, 0.0, None) + logarithm) * (1 / beta))

    def elu(self, x: Expr, alpha: float) -> Expr:
        series = x * _polynomial(x, (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1))
        below = tirx.Select(x > -0.1, series, self.exp(x) - 1.0)
        return tirx.Select(x > 0.0, x, below * float(alpha))

    def leaky_relu(self, x: Expr, slope: float) -> Expr:
        return (self.maximum if slope <= 1 else self.minimum)(x, x * float(slope))

    def hardsigmoid(self, x: Expr) -> Expr:
        return self.clamp(x * (1 / 6) + 0.5, 0.0, 1.0)

    def hardswish(self, x: Expr) -> Expr:
        return x * self.hardsigmoid(x)

    def abs(self, x: Expr) -> Expr:
        return tirx.abs(x)

    def round(self, x: Expr) -> Expr:
        # ARMv7 cannot round a vector. From 2^23 on every float is whole, so a sum of that size is rounded.
        large = self.let(tirx.Select(x < 0.0, _like(x, -(2**23)), _like(x, 2**23)))
        return tirx.Select(self.abs(x) < float(2**23), self.let(x + large) - large, x)

    def floor(self, x: Expr) -> Expr:
        nearest = self.let(self.round(x))
        return tirx.Select(nearest > x, nearest - 1.0, nearest)

    def sqrt(self, x: Expr) -> Expr:
        return tirx.sqrt(x)

    def log(self, x: Expr) -> Expr:
        return tirx.log(x)

    def pow(self, x: Expr, exponent: float) -> Expr:
        if exponent in (1, 2, 3, 4):
            return math.prod([x] * (int(exponent) - 1), start=x)
        if exponent in (-2, -1, -0.75, -0.5):
            return 1.0 / self.pow(x, -exponent)
        if exponent in (0.5, 0.75):
            root = self.let(tirx.sqrt(x))
            return root if exponent == 0.5 else root * tirx.sqrt(root)
        # TVM's own `power` warns of a large exponent.
        return tirx.call_llvm_pure_intrin(x.ty, "llvm.pow", x, _like(x, exponent))
