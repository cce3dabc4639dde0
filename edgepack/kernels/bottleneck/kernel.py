"""An inverted residual as one kernel, so that its wide maps never reach memory.

The layers are an expansion, a depthwise convolution and, unless the map is needed whole, a 1x1 projection.
Without one, an int8 expansion may feed a float32 depthwise layer, and a `Scaling` may round the result.
A round takes a strip of the output's rows and a chunk of the wide channels, in two steps:

1. Each band of the chunk's channels goes down the strip. It expands row by row into a ring as high as the
   depthwise window, which stays in L1, and slides the window over the ring. The ring waits for the band's
   next strip. A small map is instead expanded whole, in fuller tiles.
2. The projection adds the chunk's share to the strip of the output.

Threads that go through the rounds together share out the bands, compute nothing twice, and keep one copy of
everything in the cache that they share. Otherwise each takes a piece of the image's height, with no barrier,
and expands the rows above its piece once more.

Large maps have small weights, and take many strips of all channels. Small maps have large weights, and take
one strip of many chunks, so that the weights are read once.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property

from tvm import tirx

from edgepack.hardware.core import Core, Pair, ceil_div, round_up
from edgepack.hardware.cost import Family, Work
from edgepack.kernels.bottleneck.layout import BottleneckLayout
from edgepack.kernels.bottleneck.sliced import Expansion, Projection, run, with_table
from edgepack.kernels.bottleneck.work import bottleneck_work
from edgepack.kernels.codegen.builder import Builder, Expr
from edgepack.kernels.codegen.kernel import Launch
from edgepack.kernels.codegen.requantise import zero_point
from edgepack.kernels.depthwise.conv import Depthwise
from edgepack.kernels.stages import Choice, Conv, Pass, Strip
from edgepack.util.dtype import INT8

_MIDDLE_SHARE = 0.3
"""The depthwise layer's outputs of one round may take this share of the cache."""
_BAND_BLOCKS = (1, 2, 3, 4, 5, 6, 8, 9, 10, 12, 16, 18, 24)
_LARGEST_RING = 1.5
"""No ring is tried that is larger than this many times L1."""
_DEEPEST_CHUNK = 1024
"""A chunk has at most so many channels: a much longer sum would overwrite the chunks before in its target."""
_USUAL_ROWS = 4
"""The band is chosen for a strip of this many rows, unless the strip has the whole height."""
_SHAPES = 4
"""This many shapes of the projection's tile are tried, since its panels must also share out evenly."""


def _cheapest(kernels: Sequence["Bottleneck"], phase: int) -> "Bottleneck":
    works = [Work((kernel.work.phases[phase],)) for kernel in kernels]
    times = kernels[0].core.costs.ms(works, 32 * kernels[0].work.weight_bytes)
    return kernels[times.index(min(times))]


def _chunk(core: Core, conv: Conv, band: int, rows: int, together: bool) -> int:
    """Return a chunk's channels, with equal bands a thread. int8 cannot hold partial sums, so takes all."""
    if conv.dtype == INT8:
        return conv.in_pitch
    step, copies = (band * core.count, 1) if together else (band, core.count)
    fitting = _MIDDLE_SHARE * core.cache_bytes / copies / conv.dtype.word_bytes
    steps = max(1, int(min(fitting / (rows * conv.window.size[1]), _DEEPEST_CHUNK) // step))
    chunks = ceil_div(conv.in_pitch, steps * step)
    return min(conv.in_pitch, round_up(ceil_div(conv.in_pitch, chunks), step))


def _kernel(
    expansion: Expansion, convs: Sequence[Conv], batch: int, rows: int, together: bool, tile: Pair | None
) -> "Bottleneck":
    core = expansion.core
    depthwise, pieces = Depthwise(core, convs[1], Choice((1, 1), rows, None)), core.count if together else 1
    projections = [
        Projection(core, conv, _chunk(core, conv, expansion.size, rows, together), rows, pieces, tile)
        for conv in convs[2:]
    ]
    return Bottleneck((expansion, depthwise, *projections), batch, rows, together=together)


@cache
def _expansion(
    core: Core, convs: tuple[Conv, ...], batch: int, rows: int, together: bool, tile: Pair | None
) -> Expansion:
    first, window = convs[0], convs[1].window
    bands = {min(blocks * core.block(first.out_dtype), first.out_channels) for blocks in _BAND_BLOCKS}
    ways = [(window.extent(0, 1), 1), *([(window.size[0],) * 2] if rows == window.out[0] else [])]
    options = [
        Expansion(core, first, band, at_once, tile)
        for held, at_once in ways
        for band in sorted(bands)
        if (band, at_once) == (min(bands), 1)
        or first.out_dtype.nbytes(held * window.size[1] * band) <= _LARGEST_RING * core.l1_bytes
    ]
    return _cheapest([_kernel(each, convs, batch, rows, together, None) for each in options], 0).expansion


@dataclass(frozen=True, repr=False)
class Bottleneck(BottleneckLayout):
    @classmethod
    def of(
        cls,
        core: Core,
        convs: tuple[Conv, ...],
        batch: int,
        rows: int,
        tiles: Sequence[Pair | None],
        together: bool,
    ) -> "Bottleneck":
        """Return the kernel with the band, and the way to share out the projection, that cost least."""
        height, tile = convs[1].window.out[0], tiles[-1]
        usual = rows if rows == height else min(_USUAL_ROWS, height - 1)
        expansion = _expansion(core, convs, batch, usual, together, tiles[0])
        kernel = _kernel(expansion, convs, batch, rows, together, tile)
        if not kernel.projection or kernel.projection.pieces == 1:
            return kernel
        layer = core, convs[2], kernel.chunk, rows, 1
        shapes = [tile] if tile else Projection(*layer, None).tile_shapes[:_SHAPES]
        by_panels = (replace(kernel, stages=(*kernel.stages[:2], Projection(*layer, s))) for s in shapes)
        return _cheapest([kernel, *by_panels], 1)

    @property
    def counts(self) -> Mapping[Family, float]:
        return self.work.counts

    @cached_property
    def work(self) -> Work:
        return bottleneck_work(self)

    @cached_property
    def launch(self) -> Launch:
        zeros = max(
            self.expansion.in_bytes(self.expansion.in_row) * self.expansion.reads_zeros,
            self.ring_bytes,
            self.depthwise.out_bytes(self.stages[-1].out_pitch),
        )
        scratch = sum(self._scratch_layout(self.together))
        if not self.together:
            return Launch((ceil_div(self.strips, self.piece),), 1, False, scratch, zeros)
        last = self.depthwise.looking_up(self.rows)
        last += [each for stage in self.stages[2:] for each in stage.passes(self.rows, True)]
        tasks = (*(each.units for each in self.staging), self.bands, *(each.units for each in last))
        return Launch(tasks, self.strips * self.chunks, True, scratch, zeros)

    def emit(self, b: Builder) -> None:
        if self.together:
            self._emit_round(b, b.round // self.chunks, b.round % self.chunks, 0)
            return
        first = b.begin * self.piece
        with b.loop(tirx.min(b.end * self.piece, self.strips), first) as number, b.loop(self.chunks) as chunk:
            self._emit_round(b, number, chunk, first)

    @contextmanager
    def _share(self, b: Builder, stage: int, units: Expr, tasks: int) -> Iterator[Expr]:
        """Loop over this thread's units of a step, which all share even if they are fewer than tasks."""
        start, stop = (b.begin * units // tasks, b.end * units // tasks) if self.together else (0, units)
        with b.when(b.stage == stage if self.together else True):
            with b.loop(stop, start) as unit:
                yield unit
            b.fence()

    def _emit_round(self, b: Builder, number: Expr, chunk: Expr, first: Expr) -> None:
        """Emit a round of the strip `number`. The rings hold nothing before the strip `first`."""
        per_image, tasks = ceil_div(self.height, self.rows), self.launch.tasks
        image, place = number // per_image, number % per_image
        first_row = place * self.rows
        expand, slide, *project = (self._strip(b, i, image, first_row) for i in range(len(self.stages)))
        expand = replace(expand, first_row=self.depthwise.window.tap(0, first_row, 0))
        for each in self.staging:
            with self._share(b, 0, each.units, each.units) as unit:
                each.emit(b, expand, unit)
        stage, before = len(self.staging), chunk * self.bands
        bands = tirx.min(self.bands, len(self.expansion.parts) - before) if self.chunks > 1 else self.bands
        is_carried = tirx.all(place > 0, number > first) if self.carries else tirx.const(False, "bool")
        with self._share(b, stage, bands, self.bands) as band:
            self._emit_band(b, before, band, is_carried, expand, replace(slide, first_row=first_row))
        for _, rows in b.tile_at(place, self.height, self.rows):
            for at, (strip, each) in self._after_bands(b, chunk, rows, slide, project):
                with self._share(b, stage + at, each.units, tasks[(stage + at) * self.together]) as unit:
                    each.emit(b, strip, unit)

    def _after_bands(
        self, b: Builder, chunk: Expr, rows: int, slide: Strip, project: Sequence[Strip]
    ) -> Iterator[tuple[int, tuple[Strip, Pass]]]:
        """Visit the passes that follow the bands, each with its number."""
        table = [(slide, each) for each in self.depthwise.looking_up(rows)]
        yield from enumerate(table, 1)
        for strip in project:
            if self.tail:
                yield from enumerate([(strip, each) for each in self.tail.passes(rows, self.together)], 1)
                return
            assert self.projection
            if self.chunks > 1:
                bias = b.either(chunk > 0, strip.zeros, strip.bias)
                strip = replace(strip, bias=bias, residual=b.either(chunk > 0, strip.target, strip.residual))
            for part, own in self.projection.part(b, chunk, strip):
                passes = self.projection.passes_of(part, rows, self.together)
                yield from enumerate([(own, each) for each in passes], 1 + len(table))

    def _emit_band(
        self, b: Builder, before: Expr, band: Expr, is_carried: Expr, expand: Strip, slide: Strip
    ) -> None:
        """Emit the band numbered `band` in its chunk, which follows `before` bands of earlier chunks."""
        window, size, index = self.depthwise.window, self.expansion.size, before + band
        extent, channel, at = window.extent(0, 1), index * size, band * size
        slot = index if self.carries else b.begin if self.together else 0
        ring = expand.scratch + (self.staged_bytes + slot * self.ring_bytes) // expand.scratch.itemsize
        if self.is_mixed:
            ring = b.pointer(ring.address, self.depthwise.in_dtype.word)
        origin = 0
        if self.expansion.reads_zeros:
            expand, origin = replace(expand, source=expand.scratch), expand.first_row
        slide = replace(
            slide,
            source=ring,
            target=slide.target + at,
            residual=slide.residual + at,
            weights=slide.weights + channel * self.depthwise.filter_words,
            bias=slide.bias + channel,
        )
        if self.holds_padding:
            slide = replace(slide, zeros=ring + self._held * self._ring_row)
            self._fill_padding(b, slide)
        for part, own in self.expansion.part(b, index, replace(expand, bias=expand.bias + channel)):
            on_ring, passes = self.on_ring(part), with_table(part, self.expansion.rows, False)
            if self.expansion.rows > 1:
                run(b, passes, replace(own, first_row=0 - origin, target=ring))
            with b.loop(tirx.min(self.rows, self.height - slide.first_row)) as unit:
                if self.expansion.rows == 1:
                    top = b.let(window.tap(0, slide.first_row + unit, 0))
                    kept = tirx.Select(tirx.any(unit > 0, is_carried), max(0, extent - window.stride[0]), 0)
                    with b.loop(tirx.min(top + extent, window.size[0]), tirx.max(top + kept, 0)) as row:
                        target = ring + on_ring.row_start(row)
                        run(b, passes, replace(own, first_row=row - origin, target=target))
                on_ring.passes(1, False)[0].emit(b, slide, unit)
                b.fence()

    def _fill_padding(self, b: Builder, slide: Strip) -> None:
        """Fill a vector of padding for the sides, or a whole row if the strip's windows leave the image."""
        window, fill = self.depthwise.window, 0.0 if self.is_mixed else zero_point(b, slide.constants)
        top = window.tap(0, slide.first_row, 0)
        b.copy(None, slide.zeros, 16, fill)
        with b.when(tirx.any(top < 0, top + window.extent(0, self.rows) > window.size[0])):
            b.copy(None, slide.zeros, self._ring_row, fill)
        b.fence()
