"""From 32-bit sums to int8 or float32, as `edgepack.nn.integer.Requantisation` defines it.

An integer layer's constants are one operand, so that layers of one shape share their code:

    bytes 0, 2      int16: the residual's multiplier, and the offset
    byte 4          int8: the input's zero point, which its borders hold
    from byte 64    the 256 entries of a table, if it has one
    then            for each vector of sums: a vector of int32 biases, and one of int32 or float32 multipliers

`Strip.constants` points to the start and `Strip.bias` to the channels, in words of 8 bytes, so that adding a
channel to it works as it does for floats. The biases are for sums of `weight * qvalue`, zero point and all.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgepack.hardware.core import Core
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, lanes_of, splat
from edgepack.kernels.codegen.integer_math import IntegerMath, joined
from edgepack.nn.integer import Requantisation, Rounding

RESIDUAL_AT, OFFSET_AT, ZERO_AT, TABLE_AT = 0, 2, 4, 64
CHANNEL_WORD = "int64"


def channels_at(has_table: bool) -> int:
    return TABLE_AT + 256 * has_table


def pack_constants(
    core: Core,
    requantisation: Requantisation,
    zero: int,
    filter_sums: np.ndarray,
    table: np.ndarray | None = None,
) -> np.ndarray:
    """Pack a layer's constants, given the sum of each filter's weights. The channels fill whole vectors."""
    header = np.zeros(TABLE_AT, np.int8)
    header.view(np.int16)[[RESIDUAL_AT // 2, OFFSET_AT // 2]] = requantisation.residual, requantisation.offset
    header[ZERO_AT] = zero
    bias = (requantisation.bias - zero * filter_sums.astype(np.int64)).astype(np.int32)
    vectors = [
        each.view(np.int32).reshape(-1, core.channel_block) for each in (bias, requantisation.multiplier)
    ]
    return np.concatenate(
        [header, *([] if table is None else [table]), np.hstack(vectors).ravel().view(np.int8)]
    )


def zero_point(b: Builder, constants: Ptr) -> Expr:
    """Load the input's zero point, as an int8 scalar."""
    return b.load(constants + ZERO_AT, 1)


def instructions(core: Core, rounding: Rounding | None, residual: bool) -> float:
    """Return how many instructions requantise one vector of sums."""
    if rounding is None:
        return 2 + 2 * residual
    if not core.is_arm and not residual and not rounding.shift:
        return 9
    on_halves = 1 + 4 * residual + bool(rounding.shift) + (rounding.low > -128) + (rounding.high < 127)
    return bool(rounding.shift) + (2 + on_halves / 2 if core.is_arm else 10 + on_halves)


@dataclass(frozen=True)
class Channels:
    biases: list[Expr]
    multipliers: list[Expr]


class Requantiser:
    """Making one loads the layer's constants, so do that outside the loops. No `rounding` means float32."""

    def __init__(self, b: Builder, rounding: Rounding | None, constants: Ptr, residual: bool = False) -> None:
        self._b, self._rounding, self._math = b, rounding, IntegerMath(b.core)
        halves = b.pointer(constants.address, "int16")
        self._residual = b.load(halves + RESIDUAL_AT // 2, 1) if rounding and residual else None
        self._offset = b.load(halves + OFFSET_AT // 2, 1) if rounding and rounding.shift else None

    def channels(self, place: Ptr, vectors: int) -> Channels:
        """Load the constants of this many vectors of sums from `place`, which is `strip.bias + channel`."""
        b, lanes = self._b, self._b.core.channel_block
        biases, multipliers = (
            b.pointer(place.address, t) for t in ("int32", "int32" if self._rounding else "float32")
        )
        return Channels(
            [b.load(biases + 2 * i * lanes) for i in range(vectors)],
            [b.load(multipliers + (2 * i + 1) * lanes) for i in range(vectors)],
        )

    def __call__(self, sums: Sequence[Expr], channels: Channels, residual: Expr | None = None) -> Expr:
        """Turn sums that hold their biases into one vector of int8 or float32, the type of the residual too.

        For int8 on ARM the sums come in pairs.
        """
        b, rounding, math = self._b, self._rounding, self._math
        pairs = list(zip(sums, channels.multipliers, strict=True))
        if rounding is None:
            real = joined([total.astype(scale.ty) * scale for total, scale in pairs])
            return real if residual is None else real + residual
        if not b.core.is_arm and residual is None and not rounding.shift:
            # What would saturate in 16 bits does in 8 too.
            words = [math.rounded_high_half(b.let(total), scale, rounding.fraction) for total, scale in pairs]
            qvalues = math.clamp(b.let(joined(words)), rounding.low, rounding.high)
            return qvalues.astype(f"int8x{lanes_of(qvalues)}")
        if rounding.shift:
            pairs = [(math.shift_left(b.let(total), rounding.shift), scale) for total, scale in pairs]
        scaled = b.let(
            math.narrow(b.let(joined([math.high_half(b.let(total), scale) for total, scale in pairs])))
        )
        if residual is not None:
            scaled = b.let(math.add(scaled, math.term(residual, splat(self._residual, lanes_of(scaled)))))
        if rounding.shift:
            scaled = b.let(math.add(scaled, splat(self._offset, lanes_of(scaled))))
        return to_int8(math, scaled, rounding)


def to_int8(math: IntegerMath, scaled: Expr, rounding: Rounding) -> Expr:
    return math.clamp(math.round_to_bytes(scaled, rounding.fraction), rounding.low, rounding.high)
