"""Activations in 16-bit fixed point, which a layer applies to its sums before it rounds them to int8.

SiLU, GELU and hardswish are each a ReLU less a bump that is symmetric about zero and soon dies out:

    f(x) = max(x, 0) + P(u), with u = max(1 - |x| / reach, 0)

P has no constant term, so beyond the reach f is exactly a ReLU. The coefficients are a minimax fit that is
exact at zero and stresses small inputs. SiLU's is within 0.005, GELU's within 0.004, and hardswish's exact.

Horner's rule would take five multiplies for SiLU's, which has no linear term. It takes three in the form

    P = v * ((v - u + a) * (u + b) + c), with v = u * u

in which every step stays within 1. The leading coefficient must be a power of two, and the unit of the input
is stretched by a tenth to make it so. A layer whose result is too fine for that takes Horner's rule.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class _Bump(NamedTuple):
    reach: float
    coefficients: tuple[float, ...]
    """These belong to u, its square, and so on."""
    fraction: int
    """With this many bits below the point, 16 bits hold every step."""


_BUMPS = {
    "silu": _Bump(7.5, (0.0, -1.34334, 6.64878, -13.18113, 7.87569), 10),
    "gelu": _Bump(3.25, (-0.08814, 0.67554, -2.80061, 2.21321), 12),
    "hardswish": _Bump(3.0, (-1.5, 1.5), 13),
}
FRACTIONS = range(2, 14)
"""A curve's input has this many bits below the point, and saturates at the ends of 16 bits."""


@dataclass(frozen=True)
class Curve:
    """This is an activation on int16 values with `fraction` bits below the point. A kernel's code depends
    only on the fields that it is compared by."""

    degree: int
    """This is the polynomial's degree. A leaky ReLU has none."""
    left: int
    """This shift makes u of the distance from the reach."""
    right: int
    """This shift brings P to the input's format."""
    fraction: int = field(repr=False, compare=False)
    constants: tuple[int, ...] = field(repr=False, compare=False)
    """These are the reach and the coefficients from the highest down, or the reach and a, b and c, or a leaky
    ReLU's slope."""
    is_factored: bool = False
    """If true, the polynomial has the form with three multiplies."""
    stretch: float = field(default=1.0, repr=False, compare=False)

    @property
    def unit(self) -> float:
        """Return the real value of a 1 in the input and in the output."""
        return self.stretch * 2.0**-self.fraction


def _factored(bump: _Bump, fraction: int) -> Curve:
    *_, linear, square, leading = bump.coefficients
    share, bits = math.frexp(bump.reach)
    stretch = (2.0 ** (14 - bump.fraction) * share**5 / leading) ** 0.25
    left, top = 15 - bits - fraction, share / stretch
    b = round((square / leading * top + 1) * 2**15)
    reach, a = round(bump.reach / stretch * 2**fraction), round(linear / leading * top**2 * 2**15) + b
    # c makes the polynomial exactly 0 for an input of 0.
    u = reach << left
    c = -((((u * u + 2**14 >> 15) - u + a) * (u + b) + 2**14) >> 15)
    return Curve(5, left, bump.fraction + 1 - fraction, fraction, (reach, a, b, c), True, stretch)


def curve_of(op: str, attrs: Mapping[str, Any], fraction: int, may_stretch: bool = True) -> Curve | None:
    """Return the curve of a graph's operator, or None if it has none with so fine an input."""
    if op == "leaky_relu" and abs(slope := round(attrs["slope"] * 2**15)) < 2**15:
        return Curve(0, 0, 0, fraction, (slope,))
    bump = _BUMPS.get(op)
    if not bump or fraction > bump.fraction:
        return None
    if may_stretch and not bump.coefficients[0]:
        return _factored(bump, fraction)
    share, bits = math.frexp(bump.reach)
    coefficients = [round(c / share**k * 2**bump.fraction) for k, c in enumerate(bump.coefficients, 1)]
    constants = (round(bump.reach * 2**fraction), *reversed(coefficients))
    return Curve(len(coefficients), 15 - bits - fraction, bump.fraction - fraction, fraction, constants)


def finest_fraction(op: str, attrs: Mapping[str, Any], low: float, high: float) -> int | None:
    """Return the most bits below the point with which the operator has a curve on this range of inputs."""
    reach = max(high, -low if op == "leaky_relu" else 0)  # The other curves are flat below zero.
    return max((x for x in FRACTIONS if reach < 2 ** (15 - x) and curve_of(op, attrs, x)), default=None)
