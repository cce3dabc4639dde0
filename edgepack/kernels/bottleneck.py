"""An inverted residual as one kernel, so that its wide maps never reach memory.

The layers are an expansion, a depthwise convolution and, unless the map is needed whole, a 1x1 projection.
Threads go through them together and keep one copy of everything in the cache that they share. A round takes a
strip of the output's rows and a chunk of the wide channels, in two steps:

1. Each task takes a band of the chunk's channels down the strip. It expands row by row into a ring as high as
   the depthwise window, which stays in L1, and slides the window over the ring. The ring waits for the band's
   next strip, so nothing is computed twice.
2. The projection adds the chunk's share to the strip of the output.

Large maps have small weights, and take many strips of all channels. Small maps have large weights, and take
one strip of many chunks, so that the weights are read once.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import groupby

import numpy as np
from tvm import tirx

from edgepack.graph.window import Window
from edgepack.hardware.core import Core, Pair, ceil_div, round_up
from edgepack.hardware.cost import Family
from edgepack.kernels.base import Launch
from edgepack.kernels.builder import Builder, Expr
from edgepack.kernels.direct import Direct
from edgepack.kernels.strips import Choice, Conv, ConvStage, Pass, Strip, StripKernel
from edgepack.kernels.window import Depthwise

_RING_SHARE = 0.55
"""Of L1."""
_MIDDLE_SHARE = 0.3
"""Of the cache, for the depthwise layer's outputs of one round."""
_WIDEST_BAND = 12
"""Vectors."""
_DEEPEST_CHUNK = 1024
"""Channels. A much longer sum passes through its target, which here holds the chunks before."""


def _run(b: Builder, passes: Sequence[Pass], strip: Strip) -> None:
    """All of them, on this thread."""
    for each in passes:
        with b.loop(each.units) as unit:
            each.emit(b, strip, unit)
        b.fence()


def _total(passes: Sequence[Pass], times: float = 1) -> Mapping[Family, float]:
    counts: Counter[Family] = Counter()
    for each in passes:
        counts.update({family: times * count for family, count in each.counts.items()})
    return counts


def _cycles(core: Core, passes: Sequence[Pass]) -> float:
    return sum(count * core.costs.cycles[family] for family, count in _total(passes).items())


def _busiest(core: Core, passes: Sequence[Pass]) -> float:
    return sum(_cycles(core, [each]) * ceil_div(each.units, core.count) / each.units for each in passes)


@cache
def _direct(core: Core, conv: Conv, rows: int, tile: Pair | None) -> Direct:
    return Direct(core, conv, Choice((1, 1), rows, tile))


class _Sliced(ConvStage):
    """A convolution as several, each of `size` of its wide channels. Their weights lie one after another."""

    axis: int
    """Of the wide channels in the weights."""

    def __init__(self, core: Core, conv: Conv, size: int, parts: Sequence[Direct]) -> None:
        super().__init__(core, conv, Choice((1, 1), 1, None))
        self.size, self.parts, self.tile_shapes = size, parts, parts[0].tile_shapes
        self.weight_bytes = sum(part.weight_bytes for part in parts)

    @staticmethod
    def blocks(core: Core, conv: Conv) -> list[Pair]:
        return [(1, 1)]

    @property
    def name(self) -> str:
        return f"{self.parts[0].name}_by{self.size}"

    def __repr__(self) -> str:
        return f"{super().__repr__()}{list(dict.fromkeys(self.parts))}"

    @property
    def packing(self) -> tuple[object, ...]:
        return (type(self), self.size, *(part.packing for part in self.parts))

    def pack(self, weight: np.ndarray) -> np.ndarray:
        pieces = np.split(weight, range(self.size, weight.shape[self.axis], self.size), self.axis)
        return np.concatenate([part.pack(w).ravel() for part, w in zip(self.parts, pieces, strict=True)])

    def part(self, b: Builder, index: Expr, strip: Strip) -> Iterator[tuple[Direct, Strip]]:
        """The one whose number is known at run time, and the strip with its weights."""
        words, start = self.parts[0].weight_bytes // self.in_dtype.word_bytes, 0
        for part, run in groupby(self.parts):
            count = len(list(run))
            with b.when(count == len(self.parts) or tirx.all(index >= start, index < start + count)):
                yield part, replace(strip, weights=strip.weights + index * words)
            start += count


class _Expansion(_Sliced):
    """In bands of its outputs, a row at a time. If it pads, they all read one padded copy of the strip."""

    axis = 0

    def __init__(self, core: Core, conv: Conv, band: int, tile: Pair | None) -> None:
        window = conv.window
        self.reads_zeros = any(window.padding)
        if self.reads_zeros:
            size = window.extent(0, window.out[0]), window.extent(1, window.out[1])
            window = replace(window, size=size, padding=(0, 0, 0, 0))
        widths = [min(band, conv.out_channels - start) for start in range(0, conv.out_channels, band)]
        bands = {w: _direct(core, replace(conv, window=window, out_channels=w), 1, tile) for w in set(widths)}
        super().__init__(core, conv, band, [bands[width] for width in widths])

    def passes(self, rows: int, together: bool) -> list[Pass]:
        """Those that come before the bands."""
        return [self.staging(rows)] * self.reads_zeros

    def scratch_bytes(self, rows: int, together: bool) -> int:
        return self.in_bytes(self.window.extent(0, rows) * self.staged_row()) * self.reads_zeros


class _OnRing(Depthwise):
    """A band of a depthwise layer."""

    def __init__(self, core: Core, conv: Conv, band: int, out_pitch: int) -> None:
        narrow = replace(conv, in_channels=band, in_pitch=band, out_channels=band, groups=band)
        super().__init__(core, narrow, Choice((1, 1), 1, None))
        self.out_pitch = out_pitch

    @property
    def segment(self) -> int:
        return self.window.out[1]

    def row_start(self, row: Expr) -> Expr:
        return tirx.truncmod(row, self.window.extent(0, 1)) * self.in_row


class _Projection(_Sliced):
    """In chunks of its inputs. Threads share out the panels of the outputs or, with `pieces`, the pixels."""

    axis = 1

    def __init__(self, core: Core, conv: Conv, chunk: int, rows: int, pieces: int, tile: Pair | None) -> None:
        height, width = conv.window.size
        self.pieces = pieces

        def part(start: int, shape: Pair | None) -> Direct:
            left = conv.in_channels - start
            sliced = replace(
                conv,
                window=Window((height * width, 1)),
                in_channels=min(chunk, left),
                in_pitch=chunk,
                residual=conv.residual or start > 0,
                activation=conv.activation if left <= chunk else None,
            )
            return _direct(core, sliced, ceil_div(rows * width, pieces), shape)

        shape = tile or part(0, None).tile_shapes[0]
        super().__init__(core, conv, chunk, [part(at, shape) for at in range(0, conv.in_channels, chunk)])

    @property
    def name(self) -> str:
        return super().name + f"_in{self.pieces}" * (self.pieces > 1)

    def passes(self, rows: int, together: bool) -> list[Pass]:
        """Of the last chunk, which alone has an activation."""
        return self.passes_of(self.parts[-1], rows)

    def passes_of(self, part: Direct, rows: int) -> list[Pass]:
        pixels = rows * self.window.size[1]
        if self.pieces == 1:
            return part.passes(pixels, True)
        size = ceil_div(pixels, self.pieces)

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            for start, count in b.tile_at(unit, pixels, size):
                at = start * self.out_pitch
                piece = replace(
                    strip, first_row=start, target=strip.target + at, residual=strip.residual + at
                )
                with b.when(unit * size < pixels):
                    _run(b, part.passes(count, False), piece)

        return [Pass(self.pieces, emit, _total(part.passes(size, False), pixels / size))]


@cache
def _expansion(core: Core, conv: Conv, depthwise: Conv, tile: Pair | None) -> _Expansion:
    """With the band that leaves the busiest thread least to do, of those whose ring stays in L1."""
    lanes, window = core.channel_block, depthwise.window
    fitting = _RING_SHARE * core.l1_bytes // (window.extent(0, 1) * window.size[1] * core.vector_bytes)
    widest = min(max(int(fitting), 2), _WIDEST_BAND, conv.out_channels // lanes)

    def cost(stage: _Expansion) -> float:
        band = stage.parts[0]
        # Each band fetches the input from L2 anew.
        row = _cycles(core, band.passes(1, False)) + band.in_row / lanes
        return row * ceil_div(len(stage.parts), core.count)

    return min((_Expansion(core, conv, v * lanes, tile) for v in range(1, widest + 1)), key=cost)


def _projection(core: Core, conv: Conv, band: int, rows: int, tile: Pair | None) -> _Projection:
    """With as many bands in a chunk for each thread, and the sharing that leaves the busiest least to do."""
    step = band * core.count
    fitting = _MIDDLE_SHARE * core.cache_bytes * core.channel_block / core.vector_bytes
    steps = max(1, int(min(fitting / (rows * conv.window.size[1]), _DEEPEST_CHUNK) // step))
    chunks = ceil_div(conv.in_pitch, steps * step)
    chunk = min(conv.in_pitch, round_up(ceil_div(conv.in_pitch, chunks), step))
    options = []
    for pieces in (1, core.count):
        default = _Projection(core, conv, chunk, rows, pieces, tile)
        shapes = () if tile or pieces > 1 else default.tile_shapes[1:6]
        options += [default, *(_Projection(core, conv, chunk, rows, pieces, shape) for shape in shapes)]
    return min(options, key=lambda stage: _busiest(core, stage.passes(rows, True)))


@dataclass(frozen=True, repr=False)
class Bottleneck(StripKernel):
    expansion: _Expansion
    depthwise: Depthwise
    projection: _Projection | None
    together: bool = field(default=True, kw_only=True)

    ways = (True,)

    @classmethod
    def of(
        cls, core: Core, convs: Sequence[Conv], batch: int, rows: int, tiles: Sequence[Pair | None]
    ) -> "Bottleneck":
        expansion = _expansion(core, convs[0], convs[1], tiles[0])
        depthwise = Depthwise(core, convs[1], Choice((1, 1), rows, None))
        last = [_projection(core, conv, expansion.size, rows, tiles[2]) for conv in convs[2:]]
        return cls((expansion, depthwise, *last), batch, rows, expansion, depthwise, next(iter(last), None))

    @property
    def height(self) -> int:
        return self.depthwise.window.out[0]

    @property
    def _chunk(self) -> int:
        return self.projection.size if self.projection else self.depthwise.out_pitch

    @property
    def rounds_per_strip(self) -> int:
        return ceil_div(self.depthwise.out_pitch, self._chunk)

    @property
    def _bands(self) -> int:
        """In a chunk."""
        return ceil_div(self._chunk, self.expansion.size)

    @property
    def _ring_words(self) -> int:
        window = self.depthwise.window
        return round_up(window.extent(0, 1) * window.size[1] * self.expansion.size, 16)

    @property
    def _staged_bytes(self) -> int:
        return round_up(self.expansion.scratch_bytes(self.depthwise.window.extent(0, self.rows), True), 64)

    def _scratch_layout(self, together: bool) -> tuple[int, int]:
        rings = self._bands if self.rows == self.height else len(self.expansion.parts)
        middle = self.rows * self.depthwise.window.out[1] * self._chunk * bool(self.projection)
        in_bytes = self.depthwise.in_bytes
        return self._staged_bytes + in_bytes(rings * self._ring_words), in_bytes(middle)

    def _on_ring(self, band: Direct) -> _OnRing:
        return _OnRing(self.core, self.depthwise.conv, band.out_pitch, self._chunk)

    def _passes(self, rows: int, together: bool) -> list[tuple[int, Pass]]:
        """Of a round, for their counts."""
        window, band = self.depthwise.window, self.expansion.parts[0]
        expanded = rows * min(window.size[0] / self.height, window.extent(0, 1))
        bands = len(self.expansion.parts) / self.rounds_per_strip
        sliding = self._on_ring(band).passes(rows, False)
        counts = Counter(_total(band.passes(1, False), expanded * bands)) + Counter(_total(sliding, bands))
        passes = [(0, each) for each in self.expansion.passes(window.extent(0, rows), True)]
        passes.append((1, Pass(self._bands, sliding[0].emit, counts)))
        return passes + [(2, each) for stage in self.stages[2:] for each in stage.passes(rows, True)]

    @cached_property
    def launch(self) -> Launch:
        zeros = max(
            self.expansion.in_bytes(self.expansion.in_row) * self.expansion.reads_zeros,
            self.depthwise.in_bytes(self._ring_words),
            self.depthwise.out_bytes(self.stages[-1].out_pitch),
        )
        tasks = tuple(each.units for _, each in self._passes(self.rows, True))
        return Launch(
            tasks, self.strips * self.rounds_per_strip, True, sum(self._scratch_layout(True)), zeros
        )

    def emit(self, b: Builder) -> None:
        per_image, window = ceil_div(self.height, self.rows), self.depthwise.window
        number, chunk = b.round // self.rounds_per_strip, b.round % self.rounds_per_strip
        image, place = number // per_image, number % per_image
        first_row = place * self.rows
        expand, slide, *project = (self._strip(b, i, image, first_row) for i in range(len(self.stages)))
        expand = replace(expand, first_row=window.tap(0, first_row, 0))
        staging = self.expansion.passes(window.extent(0, self.rows), True)
        self._share(b, 0, staging, expand)
        with b.when(b.stage == len(staging)):
            # The last chunk may have fewer bands than there are tasks, and all threads should share them.
            bands = tirx.min(self._bands, len(self.expansion.parts) - chunk * self._bands)
            with b.loop(b.end * bands // self._bands, b.begin * bands // self._bands) as band:
                self._emit_band(b, chunk * self._bands, band, expand, replace(slide, first_row=first_row))
        for strip in project:
            assert self.projection
            later = chunk > 0
            strip = replace(
                strip,
                bias=b.either(later, strip.zeros, strip.bias),
                residual=b.either(later, strip.target, strip.residual),
            )
            for _, rows in b.tile_at(place, self.height, self.rows):
                for part, own in self.projection.part(b, chunk, strip):
                    self._share(b, len(staging) + 1, self.projection.passes_of(part, rows), own)

    @staticmethod
    def _share(b: Builder, first_stage: int, passes: Sequence[Pass], strip: Strip) -> None:
        for stage, each in enumerate(passes, first_stage):
            with b.when(b.stage == stage), b.loop(tirx.min(b.end, each.units), b.begin) as unit:
                each.emit(b, strip, unit)

    def _emit_band(self, b: Builder, before: Expr, band: Expr, expand: Strip, slide: Strip) -> None:
        """`band` counts within the chunk, and `before` those of the chunks before it."""
        window, size, index = self.depthwise.window, self.expansion.size, before + band
        extent, channel, at = window.extent(0, 1), index * size, band * size
        # Where no strip follows, a thread's bands take turns in one ring.
        slot = b.begin if self.rows == self.height else index
        ring = expand.scratch + self._staged_bytes // expand.scratch.itemsize + slot * self._ring_words
        origin = 0
        if self.expansion.reads_zeros:
            expand, origin = replace(expand, source=expand.scratch), expand.first_row
        slide = replace(
            slide,
            source=ring,
            target=slide.target + at,
            residual=slide.residual + at,
            weights=slide.weights + channel * window.kernel[0] * window.kernel[1],
            bias=slide.bias + channel,
        )
        for part, own in self.expansion.part(b, index, replace(expand, bias=expand.bias + channel)):
            on_ring = self._on_ring(part)
            with b.loop(tirx.min(self.rows, self.height - slide.first_row)) as unit:
                top = b.let(window.tap(0, slide.first_row + unit, 0))
                kept = tirx.Select(slide.first_row + unit > 0, max(0, extent - window.stride[0]), 0)
                with b.loop(tirx.min(top + extent, window.size[0]), tirx.max(top + kept, 0)) as row:
                    target = ring + on_ring.row_start(row)
                    _run(b, part.passes(1, False), replace(own, first_row=row - origin, target=target))
                on_ring.passes(1, False)[0].emit(b, slide, unit)
                b.fence()
