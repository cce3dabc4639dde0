"""Kernels on int8 that are no convolutions: conversions, tables, sums, products, means, resizing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from edgepack.graph.window import Window
from edgepack.hardware.core import Core, Pair, ceil_div, round_up
from edgepack.hardware.cost import Work
from edgepack.kernels.codegen import requantise
from edgepack.kernels.codegen.activations import VectorMath
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, lanes_of, splat, typed_like
from edgepack.kernels.codegen.integer_math import IntegerMath, intrinsic, joined, like, pieces, widened
from edgepack.kernels.codegen.kernel import Kernel, Launch
from edgepack.kernels.codegen.lookup import look_up, lookup_instructions
from edgepack.kernels.stages import Pass, Stage, Strip
from edgepack.nn.integer import HIGH, LOW, MAX_CLASSES, Bilinear, Product, QuantParams, Rounding, Sum
from edgepack.util.dtype import FLOAT16, FLOAT32, INT8, INT16, INT32, DType

_TASK = 4096
"""A task has this many values, since fewer are not worth handing to another thread."""
_TO_INTEGER = 1.5 * 2**23
"""Adding it rounds a small float32 to an integer, ties to even, which is then in the low bits."""
_INT16_PIXELS = 256
"""The sum of this many int8 values fits an int16."""


def quantise(b: Builder, x: Expr, qparams: QuantParams) -> Expr:
    """Compute `QuantParams.quantise` on whole vectors, in pairs."""
    scaled, math = b.let(x * qparams.inverse), IntegerMath(b.core)
    if b.core.isa == "aarch64":
        nearest = joined([intrinsic("int32x4", "aarch64.neon.fcvtns", each) for each in pieces(scaled, 4)])
        halves = b.let(math.narrow(b.let(nearest)))
        return math.narrow(b.let(math.add(halves, like(halves, qparams.zero))))
    # The clamp also keeps the product from being fused with the sum, which would round once for both.
    rounded = VectorMath(b.core).clamp(scaled, LOW - qparams.zero, HIGH - qparams.zero) + _TO_INTEGER
    low_bytes = tirx.reinterpret(typed_like(x, "uint32"), rounded).astype(typed_like(x, "uint8"))
    return tirx.reinterpret(
        typed_like(x, "int8"), low_bytes + splat(qparams.zero % 256, lanes_of(x), "uint8")
    )


def dequantise(qvalues: Expr, qparams: QuantParams) -> Expr:
    wide = widened(qvalues)
    return widened(wide - like(wide, qparams.zero)).astype(typed_like(qvalues, "float32")) * qparams.scale


def conversion_instructions(core: Core) -> float:
    """Return how many instructions quantise or dequantise one vector of floats."""
    return 6 if core.isa == "armv7" else 4


@dataclass(frozen=True)
class _ByPixels(Kernel):
    """This treats `pixels` pixels of `channels` values alike. Any tensor is pixels of one channel."""

    core: Core
    pixels: int
    channels: int

    @property
    def _task(self) -> int:
        return ceil_div(_TASK, self.channels)

    @property
    def launch(self) -> Launch:
        return Launch((ceil_div(self.pixels, self._task),))

    def _work(self, instructions: float, read: float, written: float) -> Work:
        """Return the kernel's work, from one value's instructions, bytes read and bytes written."""
        count = self.pixels * self.channels
        return Work.streaming(
            "pointwise", instructions * count, self.launch.tasks[0], read * count, written * count
        )

    def _pieces(self, b: Builder) -> Iterator[tuple[Expr, int]]:
        with b.loop(b.end, b.begin) as task:
            yield from b.tile_at(task, self.pixels, self._task)

    def _vectors(self, b: Builder, lanes: int, flat: bool) -> Iterator[tuple[Expr, Expr, int]]:
        """Yield the pixel, channel and length of each vector of this thread's tasks."""
        for first, count in self._pieces(b):
            if flat:
                yield from ((first + start, 0, length) for start, length in b.tiles(count, lanes))
            else:
                with b.loop(count) as pixel:
                    yield from ((first + pixel, *each) for each in b.tiles(self.channels, lanes))


@dataclass(frozen=True)
class Convert(_ByPixels):
    """This converts float32 to int8 by `qparams`, or without them to halves; or back."""

    qparams: QuantParams | None
    narrows: bool
    in_pitch: int = 1
    """This is the input's pitch, and `channels` is the output's."""
    centre: float = 0
    """This is subtracted before a value is quantised."""

    @property
    def name(self) -> str:
        return (("dequantise", "quantise") if self.qparams else ("widen_halves", "round_to_halves"))[
            self.narrows
        ]

    @property
    def _types(self) -> list[DType]:
        return [FLOAT32, INT8 if self.qparams else FLOAT16][:: 1 if self.narrows else -1]

    @property
    def work(self) -> Work:
        instructions = (conversion_instructions(self.core) if self.qparams else 1) + 2
        return self._work(instructions / self.core.channel_block, *(each.word_bytes for each in self._types))

    def emit(self, b: Builder) -> None:
        source, target = (b.argument(i, each.word) for i, each in enumerate(self._types))
        for pixel, channel, length in self._vectors(b, 16, self.channels == self.in_pitch == 1):
            x = b.load(source + (pixel * self.in_pitch + channel), round_up(length, self.core.block(INT8)))
            if self.qparams:
                x = b.let(x - self.centre) if self.centre else x
                value = quantise(b, x, self.qparams) if self.narrows else dequantise(x, self.qparams)
            else:
                value = b.let(x.astype(typed_like(x, target.dtype)))
            b.store_first(target + (pixel * self.channels + channel), value, length)


@dataclass(frozen=True)
class LookUp(_ByPixels):
    """The arguments are the input, the table and the output."""

    name = "table"

    @property
    def work(self) -> Work:
        return self._work(lookup_instructions(self.core, 1), 1, 1)

    def emit(self, b: Builder) -> None:
        source, table, target = (b.argument(i, INT8.word) for i in range(3))
        for first, count in self._pieces(b):
            at = first * self.channels
            look_up(b, table, source + at, target + at, count * self.channels)


def pair_constants(definition: Sum | Product) -> np.ndarray:
    if isinstance(definition, Sum):
        return np.array([*definition.multipliers, definition.offset, 0], np.int16)
    return np.array(
        [*(zero << 7 for zero in definition.zeros), definition.offset, definition.multiplier], np.int16
    )


def _pair_lanes(core: Core) -> int:
    return max(16, core.vector_bytes // 2)


class _Pair:
    """This is the arithmetic of a `Sum` or a `Product`. Making one loads the `pair_constants`."""

    def __init__(self, b: Builder, multiplies: bool, rounding: Rounding, constants: Ptr) -> None:
        self._b, self._multiplies, self._rounding, self._math = b, multiplies, rounding, IntegerMath(b.core)
        halves = b.pointer(constants.address, "int16")
        self._constants = [b.load(halves + i, 1) for i in range(4)]

    def operand(self, which: int, place: Ptr, length: int) -> Expr:
        b, math = self._b, self._math
        qvalues = b.load(place, round_up(length, b.core.block(INT8) if length <= 16 else _pair_lanes(b.core)))
        own, multiplier = (splat(self._constants[i], lanes_of(qvalues)) for i in (which, 3))
        if not self._multiplies:
            return b.let(math.term(qvalues, own))
        wide = widened(qvalues)
        centred = b.let((wide << like(wide, 7)) - own)
        return b.let(math.high_half(centred, multiplier)) if which else centred

    def finish(self, first: Ptr, second: Expr, target: Ptr, length: int) -> None:
        b, math, own = self._b, self._math, self.operand(0, first, length)
        scaled = b.let(math.high_half(own, second) if self._multiplies else own + second)
        scaled = b.let(math.add(scaled, splat(self._constants[2], lanes_of(scaled))))
        b.store_first(target, requantise.to_int8(math, scaled, self._rounding), length)


@dataclass(frozen=True)
class Pairwise(_ByPixels):
    """This computes a `Sum` or a `Product`. Its arguments are two inputs, the constants and the output."""

    multiplies: bool
    rounding: Rounding

    @property
    def name(self) -> str:
        return "mul" if self.multiplies else "add"

    @property
    def work(self) -> Work:
        return self._work(20 / _pair_lanes(self.core), 2, 1)

    def emit(self, b: Builder) -> None:
        first, second, constants, target = (b.argument(i, INT8.word) for i in range(4))
        pair = _Pair(b, self.multiplies, self.rounding, constants)
        for at, _, length in self._vectors(b, _pair_lanes(self.core), True):
            pair.finish(first + at, pair.operand(1, second + at, length), target + at, length)


@dataclass
class ByChannel(Stage):
    """This is a `Pairwise` whose other input has one pixel an image. Its `weights` are the constants."""

    core: Core
    images: int
    pixels: int
    in_pitch: int
    multiplies: bool
    narrowing: Rounding

    def __post_init__(self) -> None:
        self.window, self.out_pitch = Window((self.images * self.pixels, 1)), self.in_pitch
        self.in_dtype, self.out_dtype, self.more_inputs = INT8, INT8, 1

    @property
    def name(self) -> str:
        return "mul_by_channel" if self.multiplies else "add_by_channel"

    def passes(self, rows: int, together: bool) -> list[Pass]:
        pitch, lanes = self.in_pitch, _pair_lanes(self.core)
        size = ceil_div(_TASK, pitch) if self.images == 1 else 1

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            pair = _Pair(b, self.multiplies, self.narrowing, strip.weights)
            for start, count in b.tile_at(unit, rows, size):
                first = b.let(strip.first_row + start)
                gates = strip.more[0] + (first // self.pixels * pitch if self.images > 1 else 0)
                source, target = strip.source + first * pitch, strip.target + start * pitch
                for channel, length in b.tiles(pitch, lanes):
                    gate = pair.operand(1, gates + channel, length)
                    with b.loop(count) as pixel:
                        # The whole of the next unit is fetched, in order, while this one is read by columns.
                        if self.core.is_arm:
                            b.prefetch(source + (size * pitch + channel * count + pixel * length), level=1)
                        pair.finish(
                            source + (pixel * pitch + channel),
                            gate,
                            target + (pixel * pitch + channel),
                            length,
                        )

        return [Pass(ceil_div(rows, size), emit, {"pointwise": 14 * rows * pitch / lanes})]


@dataclass(frozen=True)
class ImageMean(Kernel):
    """The arguments are the input, the constants of `requantise` for a vector of channels, and the output."""

    core: Core
    batch: int
    pixels: int
    pitch: int
    rounding: Rounding

    name = "mean"

    @property
    def _band(self) -> int:
        """Return the channels of a task, which fill a cache line."""
        return min(64 if self.core.isa != "armv7" else 32, self.pitch)

    @property
    def _tasks(self) -> int:
        return self.batch * ceil_div(self.pitch, self._band)

    @property
    def launch(self) -> Launch:
        return Launch((self._tasks,))

    @property
    def work(self) -> Work:
        size = self.batch * self.pixels * self.pitch
        instructions = 3.5 * size / self.core.vector_bytes + 2 * self.batch * self.pitch
        return Work.streaming("pointwise", instructions, self._tasks, size, size / self.pixels)

    def emit(self, b: Builder) -> None:
        source, constants, target = (b.argument(i, INT8.word) for i in range(3))
        bands, lanes, block = self._tasks // self.batch, self.core.channel_block, self.core.block(INT8)
        finish = requantise.Requantiser(b, self.rounding, constants)
        place = requantise.channels_of(b, constants, self.rounding)
        with b.loop(b.end, b.begin) as task:
            image, band = (task // bands, task % bands) if self.batch > 1 else (0, task)
            for channel, width in b.tile_at(band, self.pitch, self._band):
                totals = [b.register(splat(0, block, "int32")) for _ in range(width // block)]
                for start, count in b.tiles(self.pixels, _INT16_PIXELS):
                    part = b.register(splat(0, width, "int16"))
                    with b.loop(count) as pixel:
                        at = (image * self.pixels + start + pixel) * self.pitch + channel
                        part.set(part.get() + widened(b.load(source + at, width)))
                    for total, piece in zip(totals, pieces(part.get(), block), strict=True):
                        total.set(total.get() + widened(piece))
                own = finish.channels(place, block // lanes)
                for i, total in enumerate(totals):
                    sums = [a + c for a, c in zip(pieces(total.get(), lanes), own.biases, strict=True)]
                    b.store(target + (image * self.pitch + channel + i * block), finish(sums, own))


def _largest_channel(b: Builder, vectors: Sequence[Expr], classes: int) -> Expr:
    """Compute `largest_channel` of one pixel. A value is ranked with its channel in the low byte."""
    lanes, best = lanes_of(vectors[0]), None
    for first, qvalues in zip(range(0, classes, lanes), vectors, strict=True):
        wide = widened(qvalues)
        # Padding repeats the vector's first channel.
        channels = [at if first + at < classes else 0 for at in range(lanes)]
        wide = tirx.Shuffle([wide], channels) if first + lanes > classes else wide
        numbers = [tirx.const(MAX_CLASSES - 1 - first - at, "int16") for at in channels]
        ranks = b.let(wide << like(wide, 8) | tirx.Shuffle(numbers, list(range(lanes))))
        best = ranks if best is None else b.let(tirx.max(best, ranks))
    top = b.let(intrinsic("int16", "vector.reduce.smax", best))
    return (MAX_CLASSES - 1 - (top.astype("int32") & (MAX_CLASSES - 1))).astype("float32")


@dataclass(frozen=True)
class LargestChannel(_ByPixels):
    """This reads an image of int8, and writes one float32 for each pixel."""

    name = "largest_channel"

    @property
    def work(self) -> Work:
        return self._work(4 / self.core.block(INT8) + 6 / self.channels, 1, 4 / self.channels)

    def emit(self, b: Builder) -> None:
        source, target = b.argument(0, INT8.word), b.argument(1)
        lanes, pitch = self.core.block(INT8), self.core.padded(self.channels, INT8)
        for first, count in self._pieces(b):
            with b.loop(count) as at:
                vectors = [b.load(source + ((first + at) * pitch + i), lanes) for i in range(0, pitch, lanes)]
                b.store(target + (first + at), _largest_channel(b, vectors, self.channels))


@dataclass(frozen=True)
class Resize(Kernel):
    """This computes a `Bilinear`. A task blends two input rows into the scratch, then makes an output row.

    The arguments are the input, the `constants` and the output.
    """

    core: Core
    batch: int
    size: Pair
    resized: Pair
    pitch: int
    rounding: Rounding
    classes: int = 0
    """If not 0, it writes only each pixel's `largest_channel` among so many."""

    @property
    def name(self) -> str:
        return "bilinear+largest_channel" if self.classes else "bilinear"

    @property
    def launch(self) -> Launch:
        return Launch((self.batch * self.resized[0],), scratch_bytes=INT16.nbytes(self.size[1] * self.pitch))

    @property
    def work(self) -> Work:
        rows, row = self.launch.tasks[0], self.resized[1] * self.pitch
        instructions = rows * (8 * self.size[1] * self.pitch + 14 * row) / self.core.block(INT8)
        read = self.batch * self.size[0] * self.size[1] * self.pitch
        written = 4 * self.resized[1] if self.classes else row
        return Work.streaming("pointwise", instructions, rows, read, rows * written)

    def constants(self, definition: Bilinear) -> np.ndarray:
        """Return rows of three int32: the multiplier and the offset, then row and column samples."""
        samples = (definition.samples(axis, self.size[axis]).numpy() for axis in (0, 1))
        return np.concatenate([[[definition.multiplier, definition.offset, 0]], *samples]).astype(np.int32)

    def emit(self, b: Builder) -> None:
        types = INT8, INT32, FLOAT32 if self.classes else INT8
        source, table, target = (b.argument(i, each.word) for i, each in enumerate(types))
        math, lanes, blended = IntegerMath(self.core), self.core.block(INT8), b.scratch(INT16.word)
        row, (rows, columns) = self.size[1] * self.pitch, self.resized
        multiplier, offset = (splat(b.load(table + i, 1).astype("int16"), lanes) for i in (0, 1))

        def sample(number: Expr, step: int) -> tuple[Expr, Expr, Expr]:
            near, far, weight = (b.load(table + (3 * number + i), 1) for i in range(3, 6))
            return near * step, far * step, b.let(splat(weight.astype("int16"), lanes))

        def blend(near: Expr, far: Expr, weight: Expr) -> Expr:
            return b.let(near + math.high_half(b.let(far - near), weight))

        def pixel(starts: list[Expr], weight: Expr, at: Expr) -> Expr:
            near, far = (b.load(blended + (i + at), lanes) for i in starts)
            scaled = b.let(math.add(math.high_half(blend(near, far, weight), multiplier), offset))
            return requantise.to_int8(math, scaled, self.rounding)

        with b.loop(b.end, b.begin) as task:
            image, y = (task // rows, task % rows) if self.batch > 1 else (0, task)
            *starts, weight = sample(y, row)
            for at, _ in b.tiles(row, lanes):
                near, far = (
                    widened(b.load(source + (image * self.size[0] * row + i + at), lanes)) for i in starts
                )
                b.store(blended + at, blend(b.let(near << like(near, 7)), far << like(far, 7), weight))
            with b.loop(columns) as x:
                *starts, weight = sample(rows + x, self.pitch)
                if self.classes:
                    vectors = [pixel(starts, weight, at) for at in range(0, self.pitch, lanes)]
                    b.store(target + (task * columns + x), _largest_channel(b, vectors, self.classes))
                for at, _ in () if self.classes else b.tiles(self.pitch, lanes):
                    b.store(target + ((task * columns + x) * self.pitch + at), pixel(starts, weight, at))
