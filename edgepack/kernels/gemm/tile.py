"""The register-tiled multiply at the heart of every convolution, and each core's way to do it for each type.

Every scheme goes in steps. A step takes 32 bits of each pixel's input, and one vector of weights for each
vector of sums. So a step is one product of floats, two of int16 or four of int8. Halves alone take 16 bits.
x86 has VNNI's multiply of bytes, or else widens them to 16 bits first, as its other one would saturate.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from edgepack.hardware.core import Core, ceil_div, round_up
from edgepack.hardware.pipeline import core_table
from edgepack.nn.integer import Rounding
from edgepack.util.dtype import BIT, FLOAT16, FLOAT32, INT8, INT16, DType

_WITH_DOT = ("cortex-a55", "cortex-a510", "cortex-a520", "cortex-a75")
"""These cores have the dot product, as do the A76 and the cores like it."""

BYTE_STEPS = 255 // 8
NUMBERS = np.dtype(np.int32)
"""Stand-ins for weights have this type. Packing them shows where each weight goes."""


def as_words(array: np.ndarray, dtype: DType) -> np.ndarray:
    return array if array.dtype == NUMBERS else array.astype(dtype.word, copy=False)


@dataclass(frozen=True)
class Tile:
    """c[i] = clamp(bias + residual[i] + the sum over taps and k < run of a[i * lda + tap + k] * w[tap, k])

    The residual is added last, and may be c. Sums of integers have 32 bits, and wrap. Given a bias, which is
    then the channels' constants of `requantise`, they are scaled: to int8 by a `rounding`, or to float32.
    """

    rows: int
    vectors: int
    """Each row has this many vectors of sums."""
    run: int
    taps: tuple[tuple[int, int], ...]
    """These loops nest around the run, outermost first. Each has a count and a step in `a`."""
    lda: int
    ldc: int
    bias: bool = False
    residual: bool = False
    bounds: tuple[float | None, float | None] = (None, None)
    skip: int = 0
    """This many rows of the weights follow each run and are not read. Integers have none."""
    dtype: DType = FLOAT32
    """This is the type of a and w. Bits come in 16-bit words, and their sum counts those that differ."""
    narrow: int = 1
    """16 bits can hold this many int8 products, as `int16_terms` proves of the weights."""
    rounding: Rounding | None = None
    widens: bool = False
    """If true, w is stored as halves. `Gemm` widens each block of them before its tiles run."""
    unsigned: bool = False
    """If true, `a` already holds the x + 128 of `UNSIGNED_QUADS`."""
    streamed: bool = True
    """If true, the weights may be outside L1."""
    fetch: int = 0
    """Each pass of the loop prefetches this many bytes into L2, from one more pointer."""
    in_bytes: bool = False
    """If true, NEON adds counts of bits in bytes, which hold those of `BYTE_STEPS` words."""

    @property
    def runs(self) -> int:
        return math.prod(count for count, _ in self.taps)

    @property
    def depth(self) -> int:
        return self.runs * self.run

    @property
    def is_integer(self) -> bool:
        return self.dtype in (INT8, INT16)

    @property
    def is_scaled(self) -> bool:
        return self.is_integer and self.bias

    @property
    def reads_constants(self) -> bool:
        """Return whether the tile reads the constants of the whole layer."""
        return bool(self.rounding and (self.residual or self.rounding.has_offset))

    @property
    def out_bytes(self) -> int:
        return 1 if self.rounding else 2 if self.dtype in (BIT, FLOAT16) else 4


@dataclass(frozen=True)
class Scheme:
    products: int
    """A step takes this many products."""
    multiplies: tuple[tuple[str | None, str], ...] = ()
    """These are a step's NEON operations, each as it starts a sum, if it can, and as it adds to one."""
    granule: int = 1
    """A run has a multiple of this many steps."""
    lead: int = 0
    """This many steps at the start of a panel hold the sums' first values."""

    def steps(self, run: int) -> int:
        return round_up(ceil_div(run, self.products), self.granule)


FLOATS = Scheme(1, (("multiply", "multiply_add"),))
BITS = Scheme(1)
LONG = Scheme(2, (("long", "long_add"), (None, "long_add_high")))
"""A vector of weights is four channels' first product, then their second."""
DOT = Scheme(4, ((None, "dot"),))
WIDENING = Scheme(4, (("bytes", "bytes_add"), ("bytes_high", "bytes_add_high")), granule=2)
"""Bytes multiply into 16 bits, lane by lane, and after `Tile.narrow` products pairs of lanes join the sums.

There is no such multiply by one lane, and to spread each input over a vector would take an instruction for
each. So the 16 inputs stay as they were loaded, each channel meeting another pair of them. The pairs then
change places three times, and the weights are packed to match. A last 8 inputs take two steps.
"""
PAIRS = Scheme(2)
UNSIGNED_QUADS = Scheme(4, lead=1)
"""VNNI takes unsigned inputs, so it is given x + 128, and the sums start at -128 times their weights."""


def has_vnni(core: Core) -> bool:
    return "+avx512vnni" in core.features


def widens_bytes(core: Core, dtype: DType) -> bool:
    """Return whether the type is int8, and the core multiplies it as int16."""
    return dtype == INT8 and scheme_of(core, dtype) == PAIRS


def _has_dots(core: Core) -> bool:
    a76 = core_table("cortex-a76")
    return core.name in (a76.name, *a76.like, *_WITH_DOT)


def has_halves(core: Core) -> bool:
    """Return whether the core computes in float16, which came to ARM's cores with the dot product."""
    return core.isa == "aarch64" and _has_dots(core)


@cache
def scheme_of(core: Core, dtype: DType) -> Scheme:
    if dtype == INT16:
        return LONG if core.is_arm else PAIRS
    if dtype == INT8 and core.is_arm:
        return DOT if _has_dots(core) else WIDENING
    if dtype == INT8:
        return UNSIGNED_QUADS if has_vnni(core) else PAIRS
    return BITS if dtype == BIT else FLOATS


def _rows_read(scheme: Scheme, lanes: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the row of each weight in each step's vector, and its column."""
    step, place = np.arange(steps)[:, None], np.arange(lanes * scheme.products)
    if scheme == LONG:
        return 2 * step + place // lanes, place % lanes
    if scheme != WIDENING:
        return scheme.products * step + place % scheme.products, place // scheme.products
    half, column, turn = place // 8, place // 2 % 4, np.array([0, 1, 3, 2])[step % 4]
    pair = np.where(step < steps - steps % 4, 4 * half + (column ^ turn), 2 * half + (column % 2 ^ turn))
    return 16 * (step // 4) + 2 * pair + place % 2, column


def weight_vectors(scheme: Scheme, lanes: int, weights: np.ndarray) -> np.ndarray:
    """Rearrange `[count, runs, run, vectors * lanes]` as `[count, steps, vectors, a vector's weights]`."""
    count, runs, run, width = weights.shape
    vectors = width // lanes
    if scheme.products == 1:
        return weights.reshape(count, -1, vectors, lanes)
    rows, columns = _rows_read(scheme, lanes, scheme.steps(run))
    padded = np.pad(weights, ((0, 0), (0, 0), (0, len(rows) * scheme.products - run), (0, 0)))
    places = rows[:, None] * width + lanes * np.arange(vectors)[:, None] + columns
    steps = padded.reshape(count * runs, -1).take(places, axis=1).reshape(count, -1, vectors, len(columns))
    if not scheme.lead:
        return steps
    if weights.dtype == NUMBERS:
        return np.pad(steps, ((0, 0), (1, 0), (0, 0), (0, 0)))
    starts = np.ascontiguousarray(-128 * weights.sum(axis=(1, 2), dtype=np.int32))
    return np.concatenate([starts.view(weights.dtype).reshape(count, 1, vectors, -1), steps], axis=1)


def int16_terms(weights: np.ndarray) -> int:
    """Return how many products of int8 weights `[runs, run, columns]` no input can overflow 16 bits with."""
    runs, _, columns = weights.shape
    sizes = np.pad(np.abs(weights, dtype=np.int16), ((0, 0), (0, 0), (0, -columns % 4)))
    # Each lane's products come step by step, and in each half by half.
    halves = weight_vectors(WIDENING, 4, sizes[None]).reshape(-1, sizes.shape[2] // 4, 2, 8)
    ordered = halves.swapaxes(1, 2).reshape(runs, -1, 2 * sizes.shape[2])
    narrow = 1
    while narrow < 16:
        ordered = np.pad(ordered, ((0, 0), (0, ordered.shape[1] % 2), (0, 0)))
        ordered = ordered[:, ::2] + ordered[:, 1::2]
        if 128 * int(ordered.max()) >= 1 << 15:
            break
        narrow *= 2
    return narrow
