"""Milliseconds from a call's counts under QEMU. The result is an estimate, and is always shown as one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from edgepack.hardware.core import Core
from edgepack.hardware.profile import Profile
from edgepack.hardware.timing import LINE_BYTES, Access, Level, Share, Transfer, Usage, price


def estimate_ms(profile: Profile, instructions: float, traffic_bytes: float, threads: int = 1) -> float:
    """The time of a call whose instructions each take as long as a multiply-add, and whose misses come in bursts."""
    cycles = instructions * profile.vector_lanes / profile.macs_per_cycle
    lines = Transfer(Level.MEMORY, Access.LOAD, traffic_bytes / LINE_BYTES, gap=0, lead=math.inf)
    return price(
        profile, Usage([[Share(instructions, cycles, [lines])]]).spread(min(threads, profile.cores))
    ).ms


def estimate_error(profile: Profile, threads: int = 1) -> float | None:
    """The median relative error of the profile's fit, or None if it was never validated."""
    return profile.cost.error if threads == 1 else profile.cost.threaded_error


def missing(size: float, cache: float, start: float = 0.7, width: float = 1) -> float:
    """The share of data, read over and over, that a cache has lost by the next time.

    Losses begin at `start` times the cache's size, and are complete `width` times its size later.
    """
    return min(1, max(0, (size / cache - start) / width))


_L2_BYTES_PER_INSTRUCTION = 12

Family = Literal["multiply_add", "tile", "transform", "window", "bits", "pointwise", "copy"]
"""Vector multiply-adds in register tiles, after padding and Winograd; the tiles' other instructions;
Winograd's transforms; depthwise and pooling windows; binary tiles; elementwise work; moving data."""


@dataclass(frozen=True)
class Work:
    """What a kernel does on one thread, counted from its schedule without compiling it."""

    counts: Mapping[Family, float]
    """Instructions, by what they are for."""
    streamed_bytes: float = 0
    """Activations read and written."""
    written_bytes: float = 0
    weight_bytes: float = 0
    spilled_bytes: float = 0
    """Further traffic, where a strip's working set does not fit the cache."""
    span: float = 1
    """The share of the instructions that the busiest of the board's cores executes."""
    threaded_spilled_bytes: float = 0
    scratch_bytes: float = 0
    reread_bytes: float = 0
    """Weights that each further tile of pixels reads again, from panels too large to stay near."""
    l1_spilled_bytes: float = 0
    """Scratch that leaves the L1 cache between two passes."""

    @property
    def instructions(self) -> float:
        return sum(self.counts.values())

    def _traffic_cost(self, core: Core, spilled_bytes: float) -> float:
        """It leaves out the activations, which no schedule changes."""
        if not core.outer_cache_bytes:
            return (self.weight_bytes + spilled_bytes) * core.instructions_per_byte
        # An outer cache serves the spills, and the weights of a network whose layers are this small.
        near = spilled_bytes + self.weight_bytes * (self.weight_bytes < core.outer_cache_bytes / 32)
        return (self.weight_bytes + spilled_bytes - 0.7 * near) * core.instructions_per_byte

    def cost(self, core: Core) -> float:
        """The time on one thread, in instructions."""
        return self.instructions + self._traffic_cost(core, self.spilled_bytes)

    def threaded_cost(self, core: Core) -> float:
        """The same on all cores, which share one memory bus."""
        return self.instructions * self.span + self._traffic_cost(core, self.threaded_spilled_bytes)

    def blended_cost(self, core: Core) -> float:
        """What schedules are chosen by, since one program serves every thread count."""
        return (
            self.cost(core) + self.threaded_cost(core) / 2 + self.l1_spilled_bytes / _L2_BYTES_PER_INSTRUCTION
        )
