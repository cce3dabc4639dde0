"""The families of convolution kernels, their schedules for a chain, and the choice among them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from edgepack.hardware.core import Core, Pair, ceil_div
from edgepack.kernels.binary import BinaryConv
from edgepack.kernels.direct import Direct
from edgepack.kernels.frequency import Frequency
from edgepack.kernels.gemm import tile_shapes
from edgepack.kernels.strips import Choice, Conv, ConvStage, Stage, StripKernel
from edgepack.kernels.window import Depthwise
from edgepack.kernels.winograd import Winograd

FAMILIES: dict[str, type[ConvStage]] = {
    "direct": Direct,
    "winograd": Winograd,
    "depthwise": Depthwise,
    "dct": Frequency,
    "binary": BinaryConv,
}
"""By their names in tuning records. Of two that cost the same, the earlier is chosen."""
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
        dtypes = [self.convs[0].dtype.name, *(conv.out_dtype.name for conv in self.convs)]
        types = ">".join(dtypes) if len(set(dtypes)) > 1 else dtypes[0]
        return f"{types} {self.batch}x{height}x{width} " + " + ".join(map(describe, self.convs))

    @property
    def ordinary(self) -> "Chain":
        """With nothing known of its weights, as it is tuned."""
        return Chain(self.batch, tuple(replace(conv, dct_nonzeros=None) for conv in self.convs))


class Algorithm(NamedTuple):
    family: str
    outputs: Pair = (1, 1)
    """One of the family's blocks, such as Winograd's output tile."""


@dataclass(frozen=True)
class Schedule:
    algorithms: tuple[Algorithm, ...]
    """For each convolution."""
    rows: int
    """In a strip."""
    tiles: tuple[Pair | None, ...]
    """For each convolution, the register tile's pixels and vectors, or None for the default."""


def conv_kernel(core: Core, chain: Chain, schedule: Schedule) -> StripKernel:
    stages = (
        FAMILIES[family](core, conv, Choice(outputs, schedule.rows, tile))
        for conv, (family, outputs), tile in zip(
            chain.convs, schedule.algorithms, schedule.tiles, strict=True
        )
    )
    return StripKernel(tuple(stages), chain.batch, schedule.rows)


def _algorithms(core: Core, chain: Chain) -> list[tuple[Algorithm, ...]]:
    def of(conv: Conv) -> list[Algorithm]:
        families = {name: family for name, family in FAMILIES.items() if conv.dtype in family.dtypes}
        return [Algorithm(name, block) for name in families for block in families[name].blocks(core, conv)]

    return list(itertools.product(*map(of, chain.convs)))


def is_valid(core: Core, chain: Chain, schedule: Schedule) -> bool:
    """Whether a schedule from a tuning record can run this chain."""
    height = chain.convs[0].window.out[0]
    return (
        schedule.algorithms in _algorithms(core, chain)
        and len(schedule.tiles) == len(chain.convs)
        and all(tile is None or tile in tile_shapes(core) for tile in schedule.tiles)
        and 0 < schedule.rows <= height
        and (schedule.rows == height or schedule.rows % schedule.algorithms[0].outputs[0] == 0)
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


def _schedules(core: Core, chain: Chain) -> list[Schedule]:
    height, width = chain.convs[0].window.out
    return [
        Schedule(algorithms, rows, (None,) * len(algorithms))
        for algorithms in _algorithms(core, chain)
        for rows in _strip_heights(height, algorithms[0].outputs[0], width)
    ]


@cache
def ranked_schedules(core: Core, chain: Chain) -> list[Schedule]:
    """Every algorithm with every sensible strip. The first looks best, and is the default."""
    return sorted(_schedules(core, chain), key=partial(schedule_cost, core, chain))


def choose_kernel(
    core: Core, chain: Chain, tuning: Callable[[Chain], Schedule | None] = lambda _: None
) -> tuple[StripKernel, bool]:
    """The kernel that a build runs, and whether a tuning record chose it.

    Records are for ordinary weights, so a family that exploits these very weights may still beat one.
    """
    ordinary = chain.ordinary
    recorded = tuning(ordinary)
    best = recorded or ranked_schedules(core, ordinary)[0]
    if chain != ordinary:
        usual = _algorithms(core, ordinary)
        special = [each for each in _schedules(core, chain) if each.algorithms not in usual]
        best = min([best, *special], key=partial(schedule_cost, core, chain))
    return conv_kernel(core, chain, best), best is recorded


def single_kernel(stage: Stage, batch: int) -> StripKernel:
    """The kernel of a stage that has no choice but its strips."""
    height, width = stage.window.out
    return min((StripKernel((stage,), batch, rows) for rows in _strip_heights(height, 1, width)), key=_cost)
