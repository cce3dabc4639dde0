"""A `Curve` as steps on vectors of int16, which the tiles' assembly and TensorIR both follow.

The steps turn `x` into its activation times a gain for each channel, with the temporaries `u`, `p` and `v`.
"""

from typing import NamedTuple

import numpy as np

from edgepack.nn.curves import Curve

CONSTANT_BYTES = 256
_LANES = 8
GAINS = "gains"

NEON = {
    "absolute": ("abs v{0.v}.8h, v{1.v}.8h", "vabs.s16 q{0.v}, q{1.v}"),
    "unsigned_excess": ("uqsub v{0.v}.8h, v{1.v}.8h, v{2.v}.8h", "vqsub.u16 q{0.v}, q{1.v}, q{2.v}"),
    "wrapping_difference": ("sub v{0.v}.8h, v{1.v}.8h, v{2.v}.8h", "vsub.i16 q{0.v}, q{1.v}, q{2.v}"),
    "doubled": ("shl v{0.v}.8h, v{1.v}.8h, #", "vshl.i16 q{0.v}, q{1.v}, #"),
    "high_half": ("sqrdmulh v{0.v}.8h, v{1.v}.8h, v{2.v}.8h", "vqrdmulh.s16 q{0.v}, q{1.v}, q{2.v}"),
    "floored_half": ("sqdmulh v{0.v}.8h, v{1.v}.8h, v{2.v}.8h", "vqdmulh.s16 q{0.v}, q{1.v}, q{2.v}"),
    "wrapping_sum": ("add v{0.v}.8h, v{1.v}.8h, v{2.v}.8h", "vadd.i16 q{0.v}, q{1.v}, q{2.v}"),
    "maximum": ("smax v{0.v}.8h, v{1.v}.8h, v{2.v}.8h", "vmax.s16 q{0.v}, q{1.v}, q{2.v}"),
    "shifted_sum": ("srsra v{0.v}.8h, v{2.v}.8h, #", "vrsra.s16 q{0.v}, q{2.v}, #"),
}
"""Each operation has its text for AArch64 and for ARMv7, and is a method of `IntegerMath`."""


class CurveStep(NamedTuple):
    operation: str
    operands: tuple[str | int, ...]
    """The target comes first. Each is a variable, `GAINS`, or the byte offset of one of the `constants`."""
    bits: int = 0

    def text(self, isa: str) -> str:
        """Return the instruction, to be formatted with the operands' `Register`s."""
        return NEON[self.operation][isa == "armv7"] + (str(self.bits) if self.bits else "")


def constants(curve: Curve) -> np.ndarray:
    """Return zero and the curve's constants as bytes, each in all lanes of a NEON vector."""
    vectors = np.repeat(np.array([0, *curve.constants], np.int16), _LANES).view(np.int8)
    return np.pad(vectors, (0, CONSTANT_BYTES - len(vectors)))


def _horner(highest: int, *others: int) -> list[CurveStep]:
    found = [CurveStep("high_half", ("p", "u", highest))]
    for each in others:
        found += [CurveStep("wrapping_sum", ("p", "p", each)), CurveStep("high_half", ("p", "p", "u"))]
    return found


def _factored(a: int, b: int, c: int) -> list[CurveStep]:
    return [
        CurveStep("high_half", ("v", "u", "u")),
        CurveStep("wrapping_difference", ("p", "v", "u")),
        CurveStep("wrapping_sum", ("u", "u", b)),
        CurveStep("wrapping_sum", ("p", "p", a)),
        CurveStep("high_half", ("p", "p", "u")),
        CurveStep("wrapping_sum", ("p", "p", c)),
        CurveStep("high_half", ("p", "p", "v")),
    ]


def temporaries(curve: Curve) -> str:
    """Return the names of the variables that the steps use besides `x`."""
    return "upv" if curve.is_factored else "up"


def steps(curve: Curve) -> list[CurveStep]:
    zero, first, *coefficients = range(0, 2 * _LANES * (len(curve.constants) + 1), 2 * _LANES)
    scaling = CurveStep("floored_half", ("x", "x", GAINS))
    if not curve.degree:
        return [CurveStep("high_half", ("u", "x", first)), CurveStep("maximum", ("x", "x", "u")), scaling]
    found = [CurveStep("absolute", ("u", "x")), CurveStep("unsigned_excess", ("u", first, "u"))]
    if curve.left:
        found.append(CurveStep("doubled", ("u", "u"), curve.left))
    multiply, *rest = _factored(*coefficients) if curve.is_factored else _horner(*coefficients)
    return [
        *found,
        multiply,
        CurveStep("maximum", ("x", "x", zero)),
        *rest,
        CurveStep("shifted_sum" if curve.right else "wrapping_sum", ("x", "x", "p"), curve.right),
        scaling,
    ]
