"""The families of convolution kernels, their schedules for a chain, and the choice among them."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

from edgepack.hardware.core import Core, Pair, ceil_div
from edgepack.kernels.bottleneck.kernel import Bottleneck
from edgepack.kernels.conv.binary import BinaryConv
from edgepack.kernels.conv.direct import Direct
from edgepack.kernels.conv.frequency import Frequency
from edgepack.kernels.conv.gathered import Gathered
from edgepack.kernels.depthwise.conv import Depthwise
from edgepack.kernels.gemm.product import tile_shapes
from edgepack.kernels.stages import Choice, Conv, ConvStage, Stage
from edgepack.kernels.strips import StripKernel
from edgepack.kernels.winograd.conv import CompactWinograd, Winograd

FAMILIES: dict[str, type[ConvStage]] = {
    "direct": Direct,
    "gathered": Gathered,
    "winograd": Winograd,
    "winograd_compact": CompactWinograd,
    "depthwise": Depthwise,
    "dct": Frequency,
    "binary": BinaryConv,
}
"""The keys are the names in tuning records. Of two families that cost the same, the earlier is chosen."""
_MAX_SCRATCH_BYTES = 4 << 20
_NETWORK_LAYERS = 32
"""A layer's weights are taken to share the caches with those of this many like it."""
_ONE_THREAD = 0.15
"""A schedule's time on one thread has this weight beside that on several: a program runs on any number."""
_SPECIAL_MARGIN = 1.5
"""The frequency-domain kernel must look this much quicker, as the cost model flatters it by up to that."""
_NEAR = 1.5
_BATCH = 12
"""This many kernels are priced at once."""
_COMMON_VECTORS = 4
_FAR_BEHIND = 2.0
"""An algorithm whose instructions take this many times as long as another's is never the cheapest."""


@dataclass(frozen=True)
class Chain:
    """A chain is one convolution, two of which the second has a window one row high, or a `Bottleneck`'s."""

    batch: int
    convs: tuple[Conv, ...]

    @property
    def is_bottleneck(self) -> bool:
        return len(self.convs) > 1 and self.convs[0].groups == 1 and self.convs[1].depthwise

    @property
    def key(self) -> str:
        """Return its name in tuning records, without the epilogue, which never changes the winner."""

        def describe(conv: Conv) -> str:
            window = conv.window
            options = {"k": window.kernel, "s": window.stride, "p": window.padding, "d": window.dilation}
            geometry = " ".join(name + ",".join(map(str, value)) for name, value in options.items())
            groups = f" g{conv.groups}{'shared' if conv.shared else ''}" if conv.groups > 1 else ""
            stored = " halves" if conv.widens else ""
            return f"{conv.in_channels}/{conv.in_pitch}>{conv.out_channels} {geometry}{groups}{stored}"

        height, width = self.convs[0].window.size
        dtypes = [self.convs[0].dtype.name, *(conv.out_dtype.name for conv in self.convs)]
        types = ">".join(dtypes) if len(set(dtypes)) > 1 else dtypes[0]
        return f"{types} {self.batch}x{height}x{width} " + " + ".join(map(describe, self.convs))

    @property
    def ordinary(self) -> "Chain":
        """Return the chain with nothing known of its weights' sparsity, as it is tuned."""
        return Chain(
            self.batch, tuple(replace(conv, dct_nonzeros=None, dct_centres=()) for conv in self.convs)
        )


class Algorithm(NamedTuple):
    family: str
    outputs: Pair = (1, 1)
    """This is one of the family's blocks, such as Winograd's output tile."""


@dataclass(frozen=True)
class Schedule:
    algorithms: tuple[Algorithm, ...]
    rows: int
    tiles: tuple[Pair | None, ...]
    """Each convolution has its register tile's pixels and vectors here, or None for the default."""
    together: bool | None = None
    """If true, threads go through the strips together. None takes the way that looks quicker."""


def conv_kernel(core: Core, chain: Chain, schedule: Schedule) -> StripKernel:
    kernel = _kernel(core, chain, schedule)
    if schedule.together in kernel.ways:
        return replace(kernel, together=bool(schedule.together))
    return _cheapest([kernel])[1]


def _tile(core: Core, conv: Conv, wanted: Pair | None) -> Pair | None:
    """Return the tile's shape. Filters that several layers read get one panel width, to be stored once."""
    if not conv.common:
        return wanted
    width = min(_COMMON_VECTORS, conv.out_channels // conv.groups // core.sum_lanes(conv.dtype))
    shapes = [shape for shape in tile_shapes(core, conv.dtype) if shape[1] == width]
    return wanted if wanted in shapes else max(shapes, default=wanted)


@lru_cache(maxsize=1024)
def _stage(family: type[ConvStage], core: Core, conv: Conv, choice: Choice) -> ConvStage:
    return family(core, conv, choice)


def _kernel(core: Core, chain: Chain, schedule: Schedule) -> StripKernel:
    if chain.is_bottleneck:
        together = schedule.together is not False
        return Bottleneck.of(core, chain.convs, chain.batch, schedule.rows, schedule.tiles, together)
    stages = (
        _stage(FAMILIES[family], core, conv, Choice(outputs, schedule.rows, _tile(core, conv, tile)))
        for conv, (family, outputs), tile in zip(
            chain.convs, schedule.algorithms, schedule.tiles, strict=True
        )
    )
    return StripKernel(tuple(stages), chain.batch, schedule.rows)


def _algorithms(core: Core, chain: Chain) -> list[tuple[Algorithm, ...]]:
    def of(conv: Conv) -> list[Algorithm]:
        families = {name: family for name, family in FAMILIES.items() if conv.dtype in family.dtypes}
        return [Algorithm(name, block) for name in families for block in families[name].blocks(core, conv)]

    if chain.is_bottleneck:
        return [tuple(Algorithm("depthwise" if conv.depthwise else "direct") for conv in chain.convs)]
    return list(itertools.product(*map(of, chain.convs)))


def is_valid(core: Core, chain: Chain, schedule: Schedule) -> bool:
    """Return whether a schedule from a tuning record can run this chain."""
    height = chain.convs[-1].window.out[0]
    return (
        schedule.algorithms in _algorithms(core, chain)
        and len(schedule.tiles) == len(chain.convs)
        and all(tile is None or tile in tile_shapes(core) for tile in schedule.tiles)
        and 0 < schedule.rows <= height
        and (schedule.rows == height or _can_cut(schedule.algorithms[0], schedule.rows))
    )


def _can_cut(algorithm: Algorithm, rows: int) -> bool:
    block = algorithm.outputs[0]
    return rows % block == 0 or (rows > block and FAMILIES[algorithm.family].takes_any_rows)


def _strip_heights(height: int, step: int, width: int) -> list[int]:
    steps = ceil_div(height, step)
    heights = {ceil_div(steps, strips) for strips in (1, 2, 3, 4, 8, 12, 16, 32, 64, 128, 256, 1024)} | {1, 2}
    if width == 1:
        # The rows are the pixels of a 1x1 convolution, and should fill whole register tiles.
        heights = {ceil_div(rows, unit) * unit for rows in heights for unit in (12, 28)}
    return sorted({min(height, count * step) for count in heights})


def _network_bytes(kernels: Iterable[StripKernel]) -> float:
    return _NETWORK_LAYERS * min(sum(stage.weight_bytes for stage in kernel.stages) for kernel in kernels)


def blend(threads: int, ms: float, one_thread_ms: float) -> float:
    """Return the cost that schedules are compared by, which also weighs the time on one thread."""
    return ms + _ONE_THREAD * one_thread_ms * (threads > 1)


def _costs(kernels: Sequence[StripKernel], network_bytes: float) -> list[float]:
    costs, works = kernels[0].core.costs, [kernel.work for kernel in kernels]
    shared = costs.ms(works, network_bytes)
    alone = replace(costs, threads=1).ms(works, network_bytes) if costs.threads > 1 else shared
    # Scratch adds to the peak memory, so much of it is a last resort.
    return [
        blend(costs.threads, *times)
        * (1 + sum(kernel._scratch_layout(kernel.together)) // _MAX_SCRATCH_BYTES)
        for kernel, *times in zip(kernels, shared, alone, strict=True)
    ]


def _priced(kernels: Sequence[StripKernel], within: float) -> list[tuple[float, int, StripKernel]]:
    """Return the cost, index and kernel of each way that costs at most `within` times the cheapest.

    The cheapest is first. Most kernels are never priced: their instructions alone take too long.
    """
    costs, network_bytes = kernels[0].core.costs, _network_bytes(kernels)
    least = [costs.least_ms(kernel.counts) for kernel in kernels]
    waiting = sorted((blend(costs.threads, ms, ms * costs.threads), i) for i, ms in enumerate(least))
    found: list[tuple[float, int, StripKernel]] = []
    while waiting:
        batch = [
            (i, replace(kernels[i], together=way)) for _, i in waiting[:_BATCH] for way in kernels[i].ways
        ]
        prices = _costs([kernel for _, kernel in batch], network_bytes)
        found += [(cost, *each) for cost, each in zip(prices, batch, strict=True)]
        found.sort(key=lambda each: each[:2])
        waiting = [each for each in waiting[_BATCH:] if each[0] <= within * found[0][0]]
    return [each for each in found if each[0] <= within * found[0][0]]


def _cheapest(kernels: Sequence[StripKernel]) -> tuple[int, StripKernel]:
    return _priced(kernels, 1)[0][1:]


def cheapest(kernels: Sequence[StripKernel]) -> int:
    """Return the index of the kernel that costs least."""
    return _cheapest(kernels)[0]


def schedule_cost(core: Core, chain: Chain, schedule: Schedule) -> float:
    kernel = conv_kernel(core, chain, schedule)
    return _costs([kernel], _network_bytes([kernel]))[0]


def _promising(core: Core, chain: Chain, within: float) -> list[tuple[Algorithm, ...]]:
    """Return the algorithms that are worth trying with each height of strip."""
    found, height = _algorithms(core, chain), chain.convs[-1].window.out[0]
    if len(found) < _BATCH or within == math.inf:
        return found
    kernels = (_kernel(core, chain, Schedule(each, height, (None,) * len(each))) for each in found)
    least = [core.costs.least_ms(kernel.counts) for kernel in kernels]
    return [each for each, ms in zip(found, least, strict=True) if ms <= _FAR_BEHIND * within * min(least)]


def _schedules(core: Core, chain: Chain, within: float = math.inf) -> list[Schedule]:
    height, width = chain.convs[-1].window.out
    even = {ceil_div(height, core.count * strips) for strips in (1, 2)} if width > 1 else set()
    return [
        Schedule(algorithms, rows, (None,) * len(algorithms), together)
        for together in (StripKernel.ways if chain.is_bottleneck else [None])
        for algorithms in _promising(core, chain, within)
        for rows in sorted({*_strip_heights(height, algorithms[0].outputs[0], width), *even})
        if rows == height or _can_cut(algorithms[0], rows)
    ]


def _ranked(core: Core, chain: Chain, schedules: list[Schedule], within: float) -> list[Schedule]:
    priced = _priced([_kernel(core, chain, schedule) for schedule in schedules], within)
    return [replace(schedules[index], together=kernel.together) for _, index, kernel in priced]


@cache
def ranked_schedules(core: Core, chain: Chain, within: float = math.inf) -> list[Schedule]:
    """Rank every algorithm with every sensible strip, as far as `within` times the cost of the first."""
    return _ranked(core, chain, _schedules(core, chain, within), within)


def default_schedule(core: Core, chain: Chain) -> Schedule:
    return ranked_schedules(core, chain, 1)[0]


def choose_kernel(
    core: Core, chain: Chain, tuning: Callable[[Chain], Schedule | None] = lambda _: None
) -> tuple[StripKernel, bool]:
    """Return the kernel that a build runs, and whether a tuning record chose it.

    Records are for ordinary weights, so a family that exploits these very weights may still beat one.
    """
    ordinary = chain.ordinary
    recorded = tuning(ordinary)
    best = recorded or default_schedule(core, ordinary)
    if chain != ordinary:
        usual = _algorithms(core, ordinary)
        special = [each for each in _schedules(core, chain) if each.algorithms not in usual]
        if special:
            kernels = [conv_kernel(core, chain, each) for each in (best, _ranked(core, chain, special, 1)[0])]
            usual_cost, special_cost = _costs(kernels, _network_bytes(kernels))
            if _SPECIAL_MARGIN * special_cost < usual_cost:
                return kernels[1], False
    return conv_kernel(core, chain, best), best is recorded


def between(
    core: Core, chain: Chain, recorded: Schedule | None, before: Stage | None, after: Stage | None
) -> StripKernel:
    """Return the kernel of a chain with other stages on its strips, which may favour other strips."""
    schedules = [recorded] if recorded else ranked_schedules(core, chain.ordinary, _NEAR)
    kernels = (_kernel(core, chain, each) for each in schedules)
    return _cheapest(
        [replace(each, stages=tuple(filter(None, (before, *each.stages, after)))) for each in kernels]
    )[1]


def single_kernel(stage: Stage, batch: int) -> StripKernel:
    """Return the kernel of a stage that has no choice but its strips."""
    height, width = stage.window.out
    return _cheapest([StripKernel((stage,), batch, rows) for rows in _strip_heights(height, 1, width)])[1]


def cheapest_strips(stages: Sequence[Stage], heights: Iterable[int]) -> StripKernel:
    """Return the kernel of these stages on one image, with the best of these heights of strip."""
    heights = sorted({min(rows, stages[0].window.out[0]) for rows in heights})
    return _cheapest([StripKernel(tuple(stages), 1, rows) for rows in heights])[1]
