"""What an integer network computes, bit for bit, on every processor.

Quantised values are the integers from -128 to 127. Here they travel in float32 tensors, which hold them
exactly, and which all of PyTorch's operators take.

No sum can overflow, for any input: 255 times the sum of a filter's absolute weights, and its bias, are each
below 2^30. A layer that fails the first, which takes over 33,000 products an output, computes in float32.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edgepack.nn import functional
from edgepack.nn.curves import Curve

LOW, HIGH = -128, 127
SPAN = HIGH - LOW
"""No quantised value is further than this from a zero point."""
MAX_TERM = 2**30 - 1
"""This bounds a bias, and the products' sum for any input, so that together they fit 32 bits."""
SCALES = (2.0**-60, 2.0**60)
"""Within this range, the product of two scales is a normal float32 number."""
_FLOAT32_INTEGERS = 2**24

Bounds = tuple[int, int]
FULL: Bounds = (LOW, HIGH)


class QuantParams(NamedTuple):
    """The quantised value q stands for `(q - zero) * scale`."""

    scale: float
    zero: int = 0

    @classmethod
    def covering(cls, low: float, high: float) -> "QuantParams":
        """Return the finest parameters that cover this range, and zero."""
        low, high = min(float(low), 0.0), max(float(high), 0.0)
        scale = float(np.float32(np.clip((high - low) / SPAN or 1.0, *SCALES)))
        return cls(scale, min(HIGH, LOW + round(-low / scale)))

    @property
    def inverse(self) -> float:
        return float(np.float32(1 / self.scale))

    def quantise(self, x: Tensor) -> Tensor:
        """Quantise x by one float32 product, with ties rounded to even."""
        return (x.float() * self.inverse).round_().add_(self.zero).clamp_(LOW, HIGH)

    def dequantise(self, qvalues: Tensor) -> Tensor:
        return (qvalues - self.zero) * float(np.float32(self.scale))

    def qvalue(self, real: float) -> int:
        return int(self.quantise(torch.tensor(real)))


@dataclass(frozen=True)
class CentredRounding:
    """This quantises `x - centre`, and so also does the scaling and shifting of a model's input."""

    centre: float
    qparams: QuantParams

    def __call__(self, x: Tensor) -> Tensor:
        return self.qparams.quantise(x.float() - float(np.float32(self.centre)))


@dataclass(frozen=True)
class Rounding:
    fraction: int = 1
    """The 16-bit values have this many bits below the point, from 1 to 7."""
    shift: int = 0
    """If not 0, the sum is first shifted left, saturating. That is rare."""
    low: int = LOW
    high: int = HIGH
    curve: Curve | None = None
    """If there is one, the 16-bit values go through it and then through a gain for each channel."""

    @property
    def has_offset(self) -> bool:
        """Return whether the zero point is added in 16 bits, since the bias cannot hold it."""
        return bool(self.shift or self.curve)

    def narrow(self, scaled: Tensor) -> Tensor:
        """Round 16-bit values to int8, as SQRSHRN does, and clamp them to the bounds."""
        return ((scaled + (1 << self.fraction - 1)) >> self.fraction).clamp_(self.low, self.high).float()


def _saturated(x: Tensor, bits: int) -> Tensor:
    return x.clamp_(-(1 << bits - 1), (1 << bits - 1) - 1)


def _high_half(x: Tensor, multiplier: Tensor | int, bits: int) -> Tensor:
    """Compute SQRDMULH. No multiplier here is the most negative number, so it never saturates."""
    return (x * multiplier).add_(1 << bits - 2).bitwise_right_shift_(bits - 1)


def _term(qvalues: Tensor, multiplier: int) -> Tensor:
    """Compute `qvalues * multiplier / 128`, as SHLL by 8 and SQRDMULH do."""
    return _high_half(qvalues.int() << 8, multiplier, 16)


def _by_channel(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array)[:, None, None]


def _activated(x: Tensor, curve: Curve) -> Tensor:
    if not curve.degree:
        return x.maximum(_high_half(x, curve.constants[0], 16))
    reach, first, *others = curve.constants
    u = (reach - x.abs()).clamp_(min=0) << curve.left
    if curve.is_factored:
        square, (b, c) = _high_half(u, u, 16), others
        bump = _high_half(_high_half(square - u + first, u + b, 16).add_(c), square, 16)
    else:
        bump = _high_half(u, first, 16)
        for coefficient in others:
            bump = _high_half(bump.add_(coefficient), u, 16)
    return x.clamp_(min=0).add_(bump.add_(1 << curve.right >> 1).bitwise_right_shift_(curve.right))


@dataclass(frozen=True, eq=False)
class Requantisation:
    """This turns a layer's sums of `weight * (qvalue - zero point)`, channels second, into its result.

    scaled = saturate16(high_half(saturate32((sum + bias) << shift), multiplier))
    scaled = (curve(scaled) * gain) >> 15, if there is a curve
    scaled = saturate16(saturate16(scaled + term(residual)) + offset)
    qvalue = clamp((scaled + 2 ** (fraction - 1)) >> fraction, low, high)

    Without a `rounding` the result is `float32(sum + bias) * multiplier`.
    """

    bias: np.ndarray
    """The bias is int32, and holds the zero points of the result and of the residual too."""
    multiplier: np.ndarray
    """The multiplier is int32 and not negative, or float32 without a `rounding`."""
    rounding: Rounding | None = None
    residual: int = 0
    """The residual's quantised values are multiplied by this int16."""
    offset: int = 0
    gains: np.ndarray | None = None
    """These are int16, and come with a curve."""

    def __call__(self, sums: Tensor, residual: Tensor | None = None) -> Tensor:
        sums = sums.long() + _by_channel(self.bias)
        if self.rounding is None:
            return sums.float() * _by_channel(self.multiplier)
        if self.rounding.shift:
            sums = _saturated(sums << self.rounding.shift, 32)
        scaled = _saturated(_high_half(sums, _by_channel(self.multiplier), 32), 16).int()
        if self.rounding.curve and self.gains is not None:
            scaled = _activated(scaled, self.rounding.curve).mul_(_by_channel(self.gains)) >> 15
        if residual is not None:
            scaled = _saturated(scaled + _term(residual, self.residual), 16)
        return self.rounding.narrow(_saturated(scaled + self.offset, 16) if self.offset else scaled)


@dataclass(frozen=True, eq=False)
class Ending:
    """This is all that an int8 layer does to its sums, in real numbers."""

    target: QuantParams
    bounds: Bounds = FULL
    residual: QuantParams | None = None
    curve: Curve | None = None
    gains: np.ndarray | float = 1.0
    """These multiply each channel after the curve, and before the residual is added."""

    @property
    def _ratio(self) -> float:
        return self.residual.scale / self.target.scale if self.residual else 0.0

    @property
    def _zero(self) -> float:
        return self.target.zero - (self._ratio * self.residual.zero if self.residual else 0.0)

    @property
    def _unit(self) -> float:
        """Return the real value that the sums are scaled to."""
        return self.curve.unit if self.curve else self.target.scale

    @property
    def _fraction_after_curve(self) -> int:
        """Return the most bits below the point at which the gains fit 16 bits, and the residual half that."""
        gain = np.abs(self.gains).max() * self._unit / self.target.scale * (1 + 2**-15)
        return min(4, -math.frexp(gain)[1], -math.frexp((self._ratio + 1) / 120)[1])

    def suits(self, step: np.ndarray, reach: np.ndarray) -> bool:
        """Return whether 16 bits can do it for sums that have the real unit `step` and the bound `reach`.

        One shift must serve all of a layer's channels. The largest sets it, at the others' cost.
        """
        if self._ratio > 32 or (self.curve and self._fraction_after_curve < 1):
            return False
        gain = step * (reach > 0) / self._unit
        audible = gain[gain * reach > 0.5]
        return bool(gain.max() < 0.25 or gain.max() < min(2**15, 2**14 * audible.min(initial=np.inf)))

    def requantisation(
        self, step: np.ndarray, bias: np.ndarray, reach: np.ndarray
    ) -> Requantisation | np.ndarray:
        """Return the integers for such sums and a real `bias`.

        If some channels' steps are too fine for 32 bits, it gives instead how much coarser each must be.
        """
        ratio = self._ratio
        # Beyond 2 ** 15 steps for a 1 in the sum, all but a sum of 0 saturates anyway.
        gain = (step * (reach > 0) / self._unit).clip(2.0**-31, 2.0**15)
        # Past this the result saturates for every input, so more changes nothing.
        limit = reach * gain + (2**16 if self.curve else (ratio + 2) * (SPAN + 1))
        start, gains = (bias / self._unit).clip(-limit, limit), None
        exponent = math.frexp(gain.max() * (1 + 2**-20))[1]
        if self.curve:
            fraction, early, shift = self._fraction_after_curve, 0, max(0, exponent)
            offset = round(self._zero * 2**fraction)
            gains = np.rint(
                np.ones(len(step)) * self.gains * self._unit / self.target.scale * 2 ** (15 + fraction)
            )
        else:
            # One bit of fraction is exact where nothing is added to it. Else a saturated product must stay
            # beyond the range of int8, whatever is added.
            if exponent >= 0:
                fraction = min(4, 8 - math.ceil(math.log2(2 * ratio + 2.01)))
            else:
                fraction = min(4, 8 - math.ceil(math.log2(ratio + 1.01)), -exponent) if self.residual else 1
            early, shift = fraction, max(0, exponent + fraction)
            offset = round(self._zero * 2**fraction) if shift else 0
            # Rounding twice would add half of the fraction's last bit.
            start += self._zero - (offset + 0.5) / 2**fraction

        unit = 2.0 ** (31 + early - shift)
        multiplier = np.where(reach > 0, np.rint(gain * unit).clip(1), 2**20)
        steps = np.rint(start * unit / multiplier)
        # A shifted sum that saturates is harmless only if its product saturates too.
        shifted = (np.abs(steps) + reach) * (multiplier < 2**16) * 2.0 ** (shift - 31)
        excess = np.maximum(np.abs(steps) / MAX_TERM, shifted)
        if excess.max() > 1:
            return excess
        return Requantisation(
            steps.astype(np.int32),
            multiplier.astype(np.int32),
            Rounding(fraction, shift, *self.bounds, self.curve),
            round(ratio * 2 ** (fraction + 7)),
            offset,
            None if gains is None else gains.astype(np.int16),
        )


def _to_float32(step: np.ndarray, bias: np.ndarray, reach: np.ndarray) -> Requantisation | np.ndarray:
    """Do what `Ending.requantisation` does, for a layer that gives float32."""
    step = np.where(reach > 0, step, np.abs(bias) / _FLOAT32_INTEGERS).clip(2.0**-126).astype(np.float32)
    steps = np.rint(bias / step)
    excess = np.abs(steps) / MAX_TERM
    return excess if excess.max() > 1 else Requantisation(steps.astype(np.int32), step)


def reach_of(weight: np.ndarray) -> np.ndarray:
    """Return for each filter a bound on every partial sum of its products, for any input and zero point.

    It also holds for a kernel that sums `weight * qvalue` onto a bias less `zero * sum(weight)`.
    """
    return SPAN * np.abs(weight, dtype=np.int16).sum((1, 2, 3), dtype=np.int64)


@dataclass(frozen=True, eq=False)
class IntegerConv:
    weight: np.ndarray
    """The weight is int8, or wide in int16, as `[out, in / groups, height, width]`."""
    zero: int
    requantisation: Requantisation
    stride: Sequence[int] = (1, 1)
    padding: Sequence[int] = (0, 0, 0, 0)
    dilation: Sequence[int] = (1, 1)
    groups: int = 1
    padding_mode: str = "zeros"

    @classmethod
    def of(
        cls,
        weight: np.ndarray,
        scale: np.ndarray,
        bias: np.ndarray | None,
        source: QuantParams,
        ending: Ending | None,
    ) -> "IntegerConv":
        """Make a convolution in which no sum can overflow, if `reach_of(weight)` is within `MAX_TERM`.

        A filter so faint that its bias would outgrow 32 bits gets coarser weights, which that bias hides.
        """
        step = source.scale * scale.astype(np.float64)
        real_bias = np.zeros(len(weight)) if bias is None else bias.astype(np.float64)
        while True:
            reach = reach_of(weight)
            found = (ending.requantisation if ending else _to_float32)(step, real_bias, reach)
            if isinstance(found, Requantisation):
                assert (np.abs(found.bias.astype(np.int64)) + reach).max() < 2**31, "a sum could overflow"
                return cls(weight, source.zero, found)
            coarser = 2 ** np.ceil(np.log2(found.clip(1)))
            weight, step = np.rint(weight / coarser[:, None, None, None]).astype(weight.dtype), step * coarser

    @cached_property
    def _reach(self) -> int:
        return int(reach_of(self.weight).max())

    def sums(self, qvalues: Tensor) -> Tensor:
        """Return the exact sums. With few enough products float32 holds them, and is much quicker."""
        weight = torch.from_numpy(self.weight).float()
        x = qvalues - self.zero
        if self._reach >= _FLOAT32_INTEGERS:
            x, weight = x.double(), weight.double()
        window = self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        # NNPACK would use Winograd's algorithm, which rounds.
        with torch.backends.nnpack.flags(enabled=False), torch.autocast("cpu", enabled=False):
            return functional.conv2d(x, weight, None, *window)

    def __call__(self, qvalues: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.requantisation(self.sums(qvalues), residual)


@dataclass(frozen=True, eq=False)
class IntegerLayer:
    factors: tuple[IntegerConv, ...]
    on_images: bool = True

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = x.shape[:-1]
        if not self.on_images:
            x = x.reshape(-1, x.shape[-1], 1, 1)
            residual = None if residual is None else residual.reshape(len(x), -1, 1, 1)
        for factor in self.factors[:-1]:
            x = factor(x)
        x = self.factors[-1](x, residual)
        return x if self.on_images else x.reshape(*rows, -1)


@dataclass(frozen=True, eq=False)
class Table:
    """A table holds any function of one quantised value."""

    entries: np.ndarray

    def __call__(self, qvalues: Tensor) -> Tensor:
        return torch.from_numpy(self.entries).float()[qvalues.long() - LOW]


MAX_CLASSES = 256
"""A kernel holds a value and its channel's number in 16 bits."""


def largest_channel(qvalues: Tensor) -> Tensor:
    """Return the number of each pixel's largest channel, the first of equals."""
    return qvalues.argmax(1, keepdim=True).float()


def _fraction(largest: float) -> int:
    """Return the most bits, up to 7, below the point of int16 values that reach this far."""
    return min(7, 15 - math.frexp(largest + 1)[1])


@dataclass(frozen=True)
class Sum:
    """A sum is `saturate16(term(a) + term(b) + offset)`, in which only the last addition can saturate."""

    multipliers: tuple[int, int]
    offset: int
    rounding: Rounding

    @classmethod
    def of(
        cls, a: QuantParams, b: QuantParams, sign: int, target: QuantParams, bounds: Bounds
    ) -> "Sum | None":
        """Return the integer form of `a + sign * b`, or None if 16 bits cannot hold it finely enough."""
        first, second = a.scale / target.scale, sign * b.scale / target.scale
        zero = target.zero - first * a.zero - second * b.zero
        fraction = _fraction(max((first + abs(second)) * -LOW, abs(zero)))
        if fraction < 2:
            return None
        multipliers = round(first * 2 ** (fraction + 7)), round(second * 2 ** (fraction + 7))
        return cls(multipliers, round(zero * 2**fraction), Rounding(fraction, 0, *bounds))

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        scaled = _term(a, self.multipliers[0]) + _term(b, self.multipliers[1])
        return self.rounding.narrow(_saturated(scaled + self.offset, 16))


@dataclass(frozen=True)
class Product:
    """This takes two 16-bit products. The first is of the second input alone, as a rule a channel's gate.

    gate   = high_half((b - its zero) << 7, multiplier)
    scaled = saturate16(high_half((a - its zero) << 7, gate) + offset)
    """

    zeros: tuple[int, int]
    multiplier: int
    offset: int
    rounding: Rounding

    @classmethod
    def of(cls, a: QuantParams, b: QuantParams, target: QuantParams, bounds: Bounds) -> "Product | None":
        """Return the integer form of `a * b`, or None if 16 bits cannot hold it finely enough."""
        ratio = a.scale * b.scale / target.scale
        fraction = _fraction(ratio * 2**16)
        if fraction < 1:
            return None
        rounding = Rounding(fraction, 0, *bounds)
        return cls((a.zero, b.zero), round(ratio * 2 ** (fraction + 16)), target.zero << fraction, rounding)

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = ((x.int() - zero) << 7 for x, zero in zip((a, b), self.zeros, strict=True))
        scaled = _high_half(a, _high_half(b, self.multiplier, 16), 16)
        return self.rounding.narrow(_saturated(scaled + self.offset, 16))


@dataclass(frozen=True)
class Mean:
    """An average pool is a depthwise convolution with weights of 1. Without a kernel it spans the image."""

    source: QuantParams
    target: QuantParams
    bounds: Bounds = FULL
    kernel: tuple[int, int] | None = None
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    divisor: int | None = None
    keepdim: bool = True

    def conv(self, channels: int, size: Sequence[int]) -> IntegerConv:
        kernel = self.kernel or tuple(size)
        scale = np.full(channels, 1 / (self.divisor or math.prod(kernel)))
        ones = np.ones((channels, 1, *kernel), np.int8)
        conv = IntegerConv.of(ones, scale, None, self.source, Ending(self.target, self.bounds))
        return replace(conv, stride=self.stride, padding=self.padding, groups=channels)

    def __call__(self, qvalues: Tensor) -> Tensor:
        top, left, bottom, right = self.padding
        x = F.pad(qvalues.double() - self.source.zero, (left, right, top, bottom))
        sums = F.avg_pool2d(x, self.kernel or x.shape[2:], self.stride, divisor_override=1)
        result = self.conv(1, qvalues.shape[2:]).requantisation(sums)
        return result if self.keepdim else result.flatten(1)


@dataclass(frozen=True)
class Bilinear:
    """This resizes in int16: values shifted left by 7 are blended down the columns, then along the rows.

    blend  = near + high_half(far - near, weight)
    scaled = saturate16(high_half(blend, multiplier) + offset)
    """

    places: Callable[[int, int], Tensor]
    """Given an axis and its length, this returns where each output row or column samples."""
    multiplier: int
    offset: int
    rounding: Rounding

    @classmethod
    def of(
        cls, places: Callable[[int, int], Tensor], source: QuantParams, target: QuantParams, bounds: Bounds
    ) -> "Bilinear | None":
        """Return the integer form of a resize, or None if 16 bits cannot hold it finely enough."""
        ratio = source.scale / target.scale
        zero = target.zero - ratio * source.zero
        fraction = _fraction(max(ratio * 2**8, abs(zero)))
        if fraction < 2:
            return None
        return cls(
            places,
            round(ratio * 2 ** (fraction + 8)),
            round(zero * 2**fraction),
            Rounding(fraction, 0, *bounds),
        )

    def samples(self, axis: int, size: int) -> Tensor:
        """Return `[outputs, 3]` along an axis: the near input, the far one, and its 15-bit weight."""
        place = (self.places(axis, size).double().clamp(0, size - 1) * 2**15).round().long()
        return torch.stack([place >> 15, ((place >> 15) + 1).clamp(max=size - 1), place % 2**15], 1).int()

    def __call__(self, qvalues: Tensor) -> Tensor:
        x = qvalues.int() << 7
        for axis in (0, 1):
            near, far, weight = self.samples(axis, x.shape[2 + axis]).t()
            first, second = x.index_select(2 + axis, near), x.index_select(2 + axis, far)
            x = first + _high_half(second - first, weight if axis else weight[:, None], 16)
        return self.rounding.narrow(_saturated(_high_half(x, self.multiplier, 16) + self.offset, 16))
