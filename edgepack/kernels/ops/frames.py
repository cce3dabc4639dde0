"""From a camera's frame to a network's input: Pillow's two passes of resampling, in its own fixed point.

A frame's size and format are known only on the board, so `runtime/frames.c` works out the taps and tells
these kernels of them in the records of `runtime/frames.h`. Both passes filter across whole vectors. For that
the first turns a band of rows on its side: any byte of a row is then a vector, whatever the format.

Pillow rounds to whole pixel values after each pass, and so do these. Where colours are still to be converted
there is nothing of Pillow's to repeat, and the fine form of each keeps six more bits until that is done.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

from tvm import tirx

from edgepack.hardware.core import Core, round_up
from edgepack.hardware.cost import Work
from edgepack.hardware.timing import LINE_BYTES
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, lanes_of, splat, typed_like
from edgepack.kernels.codegen.kernel import Kernel, Launch

_SIDE = 16
_PIECE = 64
"""The first pass makes this many pixels of a band's width at a time, so that what it turns stays in L1."""
_TAP_BITS, _COLOUR_BITS, _FINE_BITS = 22, 20, 6

# Each field is a word: a number, or the address of elements of the type after its colon.
_PLANE = "pixels:uint8 stride rows bytes first_channel end_channel"
_CHANNEL = (
    "offset step narrowed:{} across_starts:int32 across_weights:int32 across_taps "
    "down_starts:int32 down_weights:int32 down_taps"
)
_PLACE = "left top width height pitch channels colours:int32 mixes"
_AT_PLACE, _AT_TABLE, _AT_TARGET, _AT_PLANES, _AT_CHANNELS = 0, 1, 2, 3, 6


def band_of(core: Core) -> int:
    """Return how many bytes are filtered at once."""
    return min(core.vector_bytes, 2 * _SIDE)


def _record(b: Builder, position: Expr, fields: str) -> SimpleNamespace:
    words = b.argument(position, str(b.begin.ty.dtype))
    values = {}
    for index, field in enumerate(fields.split()):
        name, _, element = field.partition(":")
        word = b.load(words + index, 1)
        values[name] = b.at(word, element) if element else word
    return SimpleNamespace(**values)


def _turned(b: Builder, vectors: list[Expr]) -> list[Expr]:
    """Transpose each square of as many lanes as there are vectors."""
    lanes, side, half = lanes_of(vectors[0]), len(vectors), len(vectors) // 2
    zips = [
        [i // side * side + start + i % side // 2 + i % 2 * lanes for i in range(lanes)]
        for start in (0, half)
    ]
    for _ in range(side.bit_length() - 1):
        vectors = [b.let(tirx.Shuffle([vectors[i], vectors[i + half]], z)) for i in range(half) for z in zips]
    return vectors


def _product(pixels: Expr, weight: Expr) -> Expr:
    return pixels.astype(typed_like(pixels, "int32")) * splat(weight, lanes_of(pixels))


def _blocks(b: Builder, count: Expr, size: int) -> Iterator[Expr]:
    with b.loop(tirx.truncdiv(count + (size - 1), size)) as index:
        yield b.let(index * size)


@dataclass(frozen=True)
class _Pass(Kernel):
    core: Core
    is_fine: bool

    @property
    def work(self) -> Work:
        """Return no work, since none can be stated before the frame's size is known."""
        return Work(())

    @property
    def _pixel_type(self) -> str:
        return "uint16" if self.is_fine else "uint8"

    def _channel(self, b: Builder, index: Expr) -> SimpleNamespace:
        return _record(b, index + _AT_CHANNELS, _CHANNEL.format(self._pixel_type))

    def _pixels(self, b: Builder, total: Expr, bits: int, kept: int) -> Expr:
        """Turn a sum with `bits` of fraction into pixels by its upper half, in half the instructions."""
        lanes = lanes_of(total)
        halves = (total >> splat(16, lanes, "int32")).astype(typed_like(total, "int16"))
        halves = halves >> splat(bits - 16 - kept, lanes, "int16")
        clipped = tirx.min(tirx.max(halves, splat(0, lanes, "int16")), splat(255 << kept, lanes, "int16"))
        return b.let(clipped.astype(typed_like(total, self._pixel_type)))

    def _filtered(self, b: Builder, first: Ptr, distance: Expr, weights: Ptr, taps: Expr) -> Expr:
        lanes, kept = band_of(self.core), _FINE_BITS * self.is_fine
        total = b.register(splat(1 << _TAP_BITS - kept - 1, lanes, "int32"))
        with b.loop(taps) as tap:
            total.set(total.get() + _product(b.load(first + tap * distance, lanes), b.load(weights + tap, 1)))
        return self._pixels(b, total.get(), _TAP_BITS, kept)


@dataclass(frozen=True)
class Across(_Pass):
    """This narrows a plane's channels to the input's width. A stage is a plane, and a task a band of rows."""

    name = "frame_across"

    @property
    def launch(self) -> Launch:
        return Launch(())

    def emit(self, b: Builder) -> None:
        band = band_of(self.core)
        place, plane = _record(b, _AT_PLACE, _PLACE), _record(b, b.stage + _AT_PLANES, _PLANE)
        square = b.pointer(b.scratch().address, self._pixel_type)
        side = _SIDE // square.itemsize
        columns = b.pointer((square + side * band).address, "uint8")
        with b.loop(b.end, b.begin) as task:
            for piece in _blocks(b, place.width, _PIECE):
                top, width = b.let(task * band), b.let(tirx.min(place.width - piece, _PIECE))
                low, high = self._bytes_read(b, plane, piece, piece + width - 1)
                self._turn(b, plane, top, low, high, columns)
                span = b.let(
                    tirx.Select(width < _PIECE, plane.bytes, high - low)
                )  # Of the next piece, at most.
                with b.loop(plane.end_channel, plane.first_channel) as index:
                    channel = self._channel(b, index)
                    taps, distance = channel.across_taps, b.let(channel.step * band)
                    origin = b.let((channel.offset - low) * band)
                    for block in _blocks(b, width, side):
                        left = b.let(piece + block)
                        if self.core.is_arm:
                            done = (index - plane.first_channel) * width + block
                            self._fetch(b, plane, top, high, span, done, side)
                        with b.loop(side) as x:
                            first = columns + (
                                origin + b.load(channel.across_starts + (left + x), 1) * distance
                            )
                            weights = channel.across_weights + (left + x) * taps
                            b.store(square + x * band, self._filtered(b, first, distance, weights, taps))
                        rows = _turned(b, [b.load(square + x * band, band) for x in range(side)])
                        target = channel.narrowed + (top * place.pitch + left)
                        for y in range(band):
                            part = range(y // side * side, (y // side + 1) * side)
                            b.store(target + y * place.pitch, tirx.Shuffle([rows[y % side]], list(part)))

    def _bytes_read(self, b: Builder, plane: SimpleNamespace, first: Expr, last: Expr) -> tuple[Expr, Expr]:
        """Return the first and the end of the bytes of a row that these pixels are made of."""
        low, high = b.register(plane.bytes - _SIDE), b.register(tirx.const(0, b.begin.ty))
        with b.loop(plane.end_channel, plane.first_channel) as index:
            channel = self._channel(b, index)
            start, stop = (b.load(channel.across_starts + pixel, 1) for pixel in (first, last))
            low.set(tirx.min(low.get(), channel.offset + start * channel.step))
            high.set(
                tirx.max(high.get(), channel.offset + (stop + channel.across_taps - 1) * channel.step + 1)
            )
        return low.get(), high.get()

    def _fetch(
        self, b: Builder, plane: SimpleNamespace, top: Expr, high: Expr, span: Expr, done: Expr, count: int
    ) -> None:
        """Prefetch a line of the next piece for each pixel: its rows are more streams than a core follows."""
        band = band_of(self.core)
        ahead = b.let((done >> band.bit_length() - 1) * LINE_BYTES)
        with b.when(ahead < span + LINE_BYTES):
            wraps = b.let((high + _SIDE > plane.bytes).astype(high.ty))
            first = b.let(
                (top + wraps * band + (done & band - 1)) * plane.stride + (1 - wraps) * high + ahead
            )
            with b.loop(count) as row:
                b.prefetch(plane.pixels + (first + row * plane.stride))

    def _turn(
        self, b: Builder, plane: SimpleNamespace, top: Expr, low: Expr, high: Expr, columns: Ptr
    ) -> None:
        """Transpose these bytes of a band. The last row and 16 bytes are read again, for what lies beyond."""
        band = band_of(self.core)
        rows = [plane.pixels + b.let(tirx.min(top + y, plane.rows - 1) * plane.stride) for y in range(band)]
        for start in _blocks(b, high - low, _SIDE):
            left = b.let(tirx.min(low + start, plane.bytes - _SIDE))
            loaded = [b.load(row + left, _SIDE) for row in rows]
            joined = [b.let(tirx.Shuffle(loaded[y::_SIDE], list(range(band)))) for y in range(_SIDE)]
            for x, column in enumerate(_turned(b, joined)):
                b.store(columns + (left - low) * band + x * band, column)


@dataclass(frozen=True)
class Down(_Pass):
    """Each task makes a row of the input: it filters, mixes colours, and looks each pixel up in a table.

    The table holds what the first layer is to read, whatever its normalisation and precision.
    """

    channels: int
    height: int
    width: int
    word: str
    pixel_pitch: int
    channel_pitch: int
    margin: int
    """This pixel value surrounds a picture that does not fill the input."""
    shifts: tuple[int, ...] = ()
    """If the table only adds a number to each channel's bytes, these are the numbers, and it is not read."""

    name = "frame_down"

    @property
    def _line_length(self) -> int:
        return round_up(self.width, band_of(self.core)) + band_of(self.core)

    @property
    def launch(self) -> Launch:
        return Launch((self.height,), scratch_bytes=2 * 3 * self._line_length)

    def emit(self, b: Builder) -> None:
        band = band_of(self.core)
        place, grey = _record(b, _AT_PLACE, _PLACE), splat(self.margin, band, self._pixel_type)
        target = b.argument(_AT_TARGET, self.word)
        scratch = b.pointer(b.scratch().address, self._pixel_type)
        lines = [scratch + index * self._line_length for index in range(3)]
        with b.loop(b.end, b.begin) as y:
            with b.loop(3 * self._line_length // band) as block:
                b.store(scratch + block * band, grey)
            row = b.let(y - place.top)
            with b.when(tirx.all(row >= 0, row < place.height)):
                with b.loop(place.channels) as index:
                    self._filter(b, place, index, row, scratch + (index * self._line_length + place.left))
                with b.when(place.mixes > 0):
                    self._mix(b, place, [line + place.left for line in lines])
                for line in lines:
                    b.store(line + (place.left + place.width), grey)
            is_shifted = self.shifts and (self.pixel_pitch, self.channel_pitch) == (self.channels, 1)
            (self._shift if is_shifted else self._look_up)(
                b, lines, target + y * self.width * self.pixel_pitch
            )

    def _shift(self, b: Builder, lines: Sequence[Ptr], row: Ptr) -> None:
        for left, count in b.tiles(self.width, _SIDE):
            channels = [
                b.let(b.load(line + left, _SIDE).astype(f"int8x{_SIDE}") + splat(shift, _SIDE, "int8"))
                for line, shift in zip(lines, self.shifts, strict=False)
            ]
            order = [c * _SIDE + x for x in range(count) for c in range(self.channels)]
            b.store(row + left * self.channels, tirx.Shuffle(channels, order))

    def _look_up(self, b: Builder, lines: Sequence[Ptr], row: Ptr) -> None:
        table = b.argument(_AT_TABLE, self.word)
        for left, count in b.tiles(self.width, 4):
            places = [(x, c) for x in range(count) for c in range(self.channels)]
            pixels = [b.load(lines[c] + left + x, 1).astype(b.begin.ty.dtype) for x, c in places]
            values = [b.load(table + at + 256 * c, 1) for at, (_, c) in zip(pixels, places, strict=True)]
            for value, (x, c) in zip(values, places, strict=True):
                b.store(
                    row + left * self.pixel_pitch + (x * self.pixel_pitch + c * self.channel_pitch), value
                )

    def _filter(self, b: Builder, place: SimpleNamespace, index: Expr, row: Expr, line: Ptr) -> None:
        channel = self._channel(b, index)
        first = channel.narrowed + b.let(b.load(channel.down_starts + row, 1) * place.pitch)
        weights = channel.down_weights + row * channel.down_taps
        for left in _blocks(b, place.width, band_of(self.core)):
            b.store(line + left, self._filtered(b, first + left, place.pitch, weights, channel.down_taps))

    def _mix(self, b: Builder, place: SimpleNamespace, lines: Sequence[Ptr]) -> None:
        """Convert colours by a matrix whose rows have three weights, then a constant."""
        band = band_of(self.core)
        for left in _blocks(b, place.width, band):
            pixels = [b.load(line + left, band) for line in lines]
            for c in range(self.channels):
                *weights, constant = (b.load(place.colours + (4 * c + i), 1) for i in range(4))
                total = sum(map(_product, pixels, weights), splat(constant, band))
                b.store(lines[c] + left, self._pixels(b, total, _COLOUR_BITS, 0))
