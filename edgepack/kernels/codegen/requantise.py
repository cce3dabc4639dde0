"""From 32-bit sums to int8 or float32, as `edgepack.nn.integer.Requantisation` defines it.

An integer layer's constants are one operand, so that layers of one shape share their code:

    bytes 0, 2      int16: the residual's multiplier, and the offset
    byte 4          int8: the input's zero point, which its borders hold
    from byte 64    the 256 entries of a table, or the constants of a curve, if it has either
    then            for each vector of channels: one of int32 biases, one of multipliers, and
                    with a curve, one of int16 gains too, for this vector's channels and the next one's

`Strip.constants` points to the start and `Strip.bias` to the channels, in such steps that adding a channel
to it works as it does for floats. The biases are for sums of `weight * qvalue`, zero point and all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgepack.hardware.core import Core
from edgepack.kernels.codegen import curve
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, lanes_of, splat
from edgepack.kernels.codegen.integer_math import IntegerMath, joined
from edgepack.nn.curves import Curve
from edgepack.nn.integer import Requantisation, Rounding

RESIDUAL_AT, OFFSET_AT, ZERO_AT, TABLE_AT = 0, 2, 4, 64


def channel_words(rounding: Rounding | None) -> int:
    return 3 if rounding and rounding.curve else 2


def channels_of(b: Builder, constants: Ptr, rounding: Rounding | None, has_table: bool = False) -> Ptr:
    """Return the place of the first channel's constants."""
    start = TABLE_AT + (curve.CONSTANT_BYTES if has_table or (rounding and rounding.curve) else 0)
    return replace(b.pointer((constants + start).address, "int32"), step=channel_words(rounding))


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
    if requantisation.rounding and requantisation.rounding.curve and requantisation.gains is not None:
        table, gains = (
            curve.constants(requantisation.rounding.curve),
            requantisation.gains.reshape(len(vectors[0]), -1),
        )
        vectors.append(np.hstack([gains, np.roll(gains, -1, 0)]).view(np.int32))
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
    if not core.is_arm and not residual and not rounding.has_offset:
        return 9
    on_halves = 1 + 4 * residual + rounding.has_offset + (rounding.low > -128) + (rounding.high < 127)
    if rounding.curve:
        # A multiply takes most cores twice as long.
        on_halves += sum(1 + (step.operation == "high_half") for step in curve.steps(rounding.curve))
    return bool(rounding.shift) + (2 + on_halves / 2 if core.is_arm else 10 + on_halves)


@dataclass(frozen=True)
class Channels:
    biases: list[Expr]
    multipliers: list[Expr]
    gains: list[Expr]

    def repeated(self, count: int) -> "Channels":
        return Channels(self.biases * count, self.multipliers * count, self.gains * count)


class Requantiser:
    """Making one loads the layer's constants, so do that outside the loops. No `rounding` means float32."""

    def __init__(self, b: Builder, rounding: Rounding | None, constants: Ptr, residual: bool = False) -> None:
        self._b, self._rounding, self._math = b, rounding, IntegerMath(b.core)
        halves = b.pointer(constants.address, "int16")
        self._residual = b.load(halves + RESIDUAL_AT // 2, 1) if rounding and residual else None
        self._offset = b.load(halves + OFFSET_AT // 2, 1) if rounding and rounding.has_offset else None
        self._curve_constants = halves + TABLE_AT // 2

    def channels(self, place: Ptr, vectors: int) -> Channels:
        """Load the constants of this many vectors of sums from `place`, which is `strip.bias + channel`."""
        b, lanes = self._b, self._b.core.channel_block
        biases, multipliers = (
            b.pointer(place.address, t) for t in ("int32", "int32" if self._rounding else "float32")
        )
        starts = range(0, vectors * place.step * lanes, place.step * lanes)
        halves = b.pointer(place.address, "int16") if self._rounding and self._rounding.curve else None
        return Channels(
            [b.load(biases + at) for at in starts],
            [b.load(multipliers + (at + lanes)) for at in starts],
            [b.load(halves + (2 * at + 4 * lanes), lanes) for at in starts] if halves else [],
        )

    def _activated(self, x: Expr, own: Curve, gains: Expr) -> Expr:
        b, values = self._b, {"x": x, curve.GAINS: gains}

        def value(operand: str | int) -> Expr:
            if isinstance(operand, str):
                return values[operand]
            return splat(b.load(self._curve_constants + operand // 2, 1), lanes_of(x))

        for operation, (target, *operands), bits in curve.steps(own):
            result = getattr(self._math, operation)(*map(value, operands), *([bits] if bits else []))
            # A register, as TVM would substitute a variable into its uses, in exponential time.
            values[str(target)] = b.register(result).get()
        return values["x"]

    def __call__(self, sums: Sequence[Expr], channels: Channels, residual: Expr | None = None) -> Expr:
        """Turn sums that hold their biases into one vector of int8 or float32, the type of the residual too.

        For int8 on ARM the sums come in pairs.
        """
        b, rounding, math = self._b, self._rounding, self._math
        pairs = list(zip(sums, channels.multipliers, strict=True))
        if rounding is None:
            real = joined([total.astype(scale.ty) * scale for total, scale in pairs])
            return real if residual is None else real + residual
        if not b.core.is_arm and residual is None and not rounding.has_offset:
            # What would saturate in 16 bits does in 8 too.
            words = [math.rounded_high_half(b.let(total), scale, rounding.fraction) for total, scale in pairs]
            qvalues = math.clamp(b.let(joined(words)), rounding.low, rounding.high)
            return qvalues.astype(f"int8x{lanes_of(qvalues)}")
        if rounding.shift:
            pairs = [(math.shift_left(b.let(total), rounding.shift), scale) for total, scale in pairs]
        scaled = b.let(
            math.narrow(b.let(joined([math.high_half(b.let(total), scale) for total, scale in pairs])))
        )
        if rounding.curve:
            scaled = self._activated(b.register(scaled).get(), rounding.curve, joined(channels.gains))
        if residual is not None:
            scaled = b.let(math.add(scaled, math.term(residual, splat(self._residual, lanes_of(scaled)))))
        if rounding.has_offset:
            scaled = b.let(math.add(scaled, splat(self._offset, lanes_of(scaled))))
        return to_int8(math, scaled, rounding)


def to_int8(math: IntegerMath, scaled: Expr, rounding: Rounding) -> Expr:
    return math.clamp(math.round_to_bytes(scaled, rounding.fraction), rounding.low, rounding.high)
