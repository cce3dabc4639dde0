"""The first and last layers of a `Bottleneck`, cut along their wide channels into direct convolutions."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby

import numpy as np
from tvm import tirx

from edgepack.graph.window import Window
from edgepack.hardware.core import Core, Pair, ceil_div
from edgepack.hardware.cost import Family
from edgepack.kernels.codegen.builder import Builder, Expr
from edgepack.kernels.conv.direct import Direct
from edgepack.kernels.stages import Choice, Conv, ConvStage, Pass, Stage, Strip


def run(b: Builder, passes: Sequence[Pass], strip: Strip) -> None:
    """Emit all of the passes for one thread to run."""
    for each in passes:
        with b.loop(each.units) as unit:
            each.emit(b, strip, unit)
        b.fence()


def total(repeated: Sequence[tuple[float, Sequence[Pass]]]) -> tuple[Mapping[Family, float], list[Pair]]:
    """Add up the counts and the rereads of passes that each run the given number of times."""
    counts: Counter[Family] = Counter()
    rereads = []
    for times, passes in repeated:
        for each in passes:
            counts.update({family: times * count for family, count in each.counts.items()})
            rereads += [(round(times * size), round(since)) for size, since in each.rereads]
    return counts, rereads


def with_table(stage: Stage, rows: int, together: bool) -> list[Pass]:
    return [*stage.passes(rows, together), *stage.looking_up(rows)]


@cache
def _direct(core: Core, conv: Conv, rows: int, tile: Pair | None) -> Direct:
    return Direct(core, conv, Choice((1, 1), rows, tile))


class _Sliced(ConvStage):
    """This cuts a convolution into parts of `size` wide channels, whose weights lie one after another."""

    axis: int
    """The wide channels lie along this axis of the weights."""

    def __init__(self, core: Core, conv: Conv, size: int, parts: Sequence[Direct]) -> None:
        super().__init__(core, conv, Choice((1, 1), 1, None))
        self.size, self.parts, self.tile_shapes = size, parts, parts[0].tile_shapes
        self.weight_bytes = sum(part.weight_bytes for part in parts)
        self.kinds = [(len(list(same)), part) for part, same in groupby(parts)]
        """This lists each stretch of equal parts as its length and the part."""

    @staticmethod
    def blocks(core: Core, conv: Conv) -> list[Pair]:
        return [(1, 1)]

    @property
    def name(self) -> str:
        return self.parts[0].name + (f"_by{self.size}" if len(self.parts) > 1 else "")

    def __repr__(self) -> str:
        return f"{super().__repr__()}{self.kinds}"

    @property
    def packing(self) -> tuple[object, ...]:
        return (type(self), self.size, *(part.packing for part in self.parts))

    def pack(self, weight: np.ndarray) -> np.ndarray:
        pieces = np.split(weight, range(self.size, weight.shape[self.axis], self.size), self.axis)
        return np.concatenate([part.pack(w).ravel() for part, w in zip(self.parts, pieces, strict=True)])

    def part(self, b: Builder, index: Expr, strip: Strip) -> Iterator[tuple[Direct, Strip]]:
        """Visit the part whose number is known at run time, with the strip that points to its weights."""
        words, start = self.parts[0].weight_bytes // strip.weights.itemsize, 0
        for count, part in self.kinds:
            with b.when(count == len(self.parts) or tirx.all(index >= start, index < start + count)):
                yield part, replace(strip, weights=strip.weights + index * words)
            start += count


class Expansion(_Sliced):
    """This runs in bands of outputs, `rows` at a time. If it pads, all read one padded copy of the strip."""

    axis = 0

    def __init__(self, core: Core, conv: Conv, band: int, rows: int, tile: Pair | None) -> None:
        window = conv.window
        self.rows, self.reads_zeros = rows, any(window.padding)
        if self.reads_zeros:
            size = window.extent(0, window.out[0]), window.extent(1, window.out[1])
            window = replace(window, size=size, padding=(0, 0, 0, 0))
        widths = [min(band, conv.out_channels - start) for start in range(0, conv.out_channels, band)]
        bands = {
            width: _direct(core, replace(conv, window=window, out_channels=width), rows, tile)
            for width in set(widths)
        }
        super().__init__(core, conv, band, [bands[width] for width in widths])

    @property
    def name(self) -> str:
        return super().name + ("_whole" if self.rows > 1 else "")

    def passes(self, rows: int, together: bool) -> list[Pass]:
        """Return the passes that come before the bands."""
        return [self.staging(rows)] if self.reads_zeros else []

    def scratch_bytes(self, rows: int, together: bool) -> int:
        return self.in_bytes(self.window.extent(0, rows) * self.staged_row()) * self.reads_zeros


class Projection(_Sliced):
    """This runs in chunks of inputs. Threads share out the outputs' panels or, with `pieces`, the pixels."""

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
        return super().name + (f"_in{self.pieces}" if self.pieces > 1 else "")

    def passes(self, rows: int, together: bool) -> list[Pass]:
        """Return the passes of the last chunk, which alone has an activation."""
        return self.passes_of(self.parts[-1], rows, together)

    def passes_of(self, part: Direct, rows: int, together: bool) -> list[Pass]:
        pixels = rows * self.window.size[1]
        if self.pieces == 1:
            return with_table(part, pixels, together)
        size = ceil_div(pixels, self.pieces)

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            for start, count in b.tile_at(unit, pixels, size):
                at = start * self.out_pitch
                piece = replace(
                    strip, first_row=start, target=strip.target + at, residual=strip.residual + at
                )
                with b.when(unit * size < pixels):
                    run(b, with_table(part, count, False), piece)

        return [Pass(self.pieces, emit, *total([(self.pieces, with_table(part, size, False))]))]
