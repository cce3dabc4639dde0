"""The choices for a chain of convolutions, and the default among them."""

import itertools
from dataclasses import dataclass
from functools import cache, partial

from edgepack.hardware.core import Core, Pair, ceil_div
from edgepack.kernels.direct import Direct
from edgepack.kernels.gemm import tile_shapes
from edgepack.kernels.strips import Conv, ConvMethod, Method, StripKernel
from edgepack.kernels.window import Depthwise
from edgepack.kernels.winograd import Winograd, output_tiles

_MAX_SCRATCH_BYTES = 4 << 20


@dataclass(frozen=True)
class Chain:
    """One convolution, or two of which the second has a window one row high."""

    batch: int
    convs: tuple[Conv, ...]

    @property
    def key(self) -> str:
        """Its name in tuning records. The epilogue is left out, as it does not change which schedule wins."""

        def describe(conv: Conv) -> str:
            window = conv.window
            options = {"k": window.kernel, "s": window.stride, "p": window.padding, "d": window.dilation}
            geometry = " ".join(name + ",".join(map(str, value)) for name, value in options.items())
            groups = f" g{conv.groups}{'shared' * conv.shared}" if conv.groups > 1 else ""
            return f"{conv.in_channels}/{conv.in_pitch}>{conv.out_channels} {geometry}{groups}"

        height, width = self.convs[0].window.size
        return f"{self.batch}x{height}x{width} " + " + ".join(map(describe, self.convs))


@dataclass(frozen=True)
class Schedule:
    winograd: tuple[Pair | None, ...]
    """For each convolution, Winograd's output tile, or None to compute it directly."""
    rows: int
    """In a strip."""
    tiles: tuple[Pair | None, ...]
    """For each convolution, the register tile's pixels and vectors, or None for the default."""


def _method(core: Core, conv: Conv, outputs: Pair | None, rows: int, tile: Pair | None) -> ConvMethod:
    if conv.depthwise:
        return Depthwise(core, conv)
    return Winograd(core, conv, rows, outputs, tile) if outputs else Direct(core, conv, rows, tile)


def conv_kernel(core: Core, chain: Chain, schedule: Schedule) -> StripKernel:
    choices = zip(chain.convs, schedule.winograd, schedule.tiles, strict=True)
    methods = tuple(_method(core, conv, outputs, schedule.rows, tile) for conv, outputs, tile in choices)
    return StripKernel(methods, chain.batch, schedule.rows)


def _algorithms(core: Core, conv: Conv) -> list[Pair | None]:
    return [None] if conv.depthwise else [None, *output_tiles(core, conv)]


def is_valid(core: Core, chain: Chain, schedule: Schedule) -> bool:
    """Whether a schedule from a tuning record can run this chain."""
    height = chain.convs[0].window.out[0]
    return (
        len(schedule.winograd) == len(schedule.tiles) == len(chain.convs)
        and all(tile is None or tile in tile_shapes(core) for tile in schedule.tiles)
        and all(
            tile in _algorithms(core, conv) for conv, tile in zip(chain.convs, schedule.winograd, strict=True)
        )
        and 0 < schedule.rows <= height
        and (schedule.rows == height or schedule.rows % (schedule.winograd[0] or (1, 1))[0] == 0)
    )


def _strip_heights(height: int, step: int, width: int) -> list[int]:
    steps = ceil_div(height, step)
    heights = {ceil_div(steps, strips) for strips in (1, 2, 3, 4, 8, 12, 16, 32, 64, 128, 256, 1024)} | {1, 2}
    if width == 1:
        # The rows are the pixels of a 1x1 convolution, and should fill whole register tiles.
        heights = {ceil_div(rows, unit) * unit for rows in heights for unit in (12, 28)}
    return sorted({min(height, count * step) for count in heights})


def _cost(kernel: StripKernel) -> float:
    # Scratch adds to the peak memory, so much of it is a last resort.
    return kernel.work.blended_cost(kernel.core) * (1 + kernel.launch.scratch_bytes // _MAX_SCRATCH_BYTES)


def schedule_cost(core: Core, chain: Chain, schedule: Schedule) -> float:
    return _cost(conv_kernel(core, chain, schedule))


@cache
def ranked_schedules(core: Core, chain: Chain) -> list[Schedule]:
    """Every algorithm with every sensible strip, the one that looks best first."""
    height, width = chain.convs[0].window.out
    schedules = [
        Schedule(algorithms, rows, (None,) * len(algorithms))
        for algorithms in itertools.product(*(_algorithms(core, conv) for conv in chain.convs))
        for rows in _strip_heights(height, (algorithms[0] or (1, 1))[0], width)
    ]
    return sorted(schedules, key=partial(schedule_cost, core, chain))


def single_kernel(method: Method, batch: int) -> StripKernel:
    """The kernel of a method that has no choice but its strips."""
    height, width = method.window.out
    return min((StripKernel((method,), batch, rows) for rows in _strip_heights(height, 1, width)), key=_cost)
