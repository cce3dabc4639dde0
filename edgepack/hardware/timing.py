"""Milliseconds from what a call does: its threads' cycles, and the lines that they move between the caches.

The result is an estimate, and is always shown as one. A thread takes its pipeline's cycles, and waits for
each line as long as the slower of two things demands: the line's latency, less what prefetching and other
misses hide of it, or the level's bandwidth. Threads queue for the levels that they share, and a stage of the
call lasts as long as its slowest thread.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from edgepack.hardware.pipeline import CoreTable, Memory, core_table
from edgepack.hardware.profile import Profile

METHOD = 3
"""Raise it when the same counts and figures give another time. The first method priced instruction counts."""
LINE_BYTES = 64
_ROUNDS = 8  # in which the threads' queues settle


class Level(IntEnum):
    L2 = 0
    L3 = 1
    MEMORY = 2


class Access(IntEnum):
    LOAD = 0
    STORE = 1
    """A store fetches the line in order to write it."""
    WRITE_BACK = 2


class Transfer(NamedTuple):
    level: Level
    access: Access
    lines: float
    gap: float
    """This many instructions pass between two of this thread's transfers with the level."""
    lead: float = 0
    """This many instructions pass from a line's prefetch to its first use."""


class Share(NamedTuple):
    instructions: float
    cycles: float
    """The cycles are those with all data in L1."""
    transfers: Sequence[Transfer] = ()
    copies: float = 1
    """This many threads do as much: a prediction states the busiest thread alone."""


@dataclass(frozen=True)
class Usage:
    """This is what a call does: stage after stage, each shared among one or more threads."""

    stages: Sequence[Sequence[Share]]

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return columns of shares (stage, instructions, cycles, copies) and transfers (share, fields)."""
        shares = [(index, share) for index, stage in enumerate(self.stages) for share in stage]
        transfers = [(index, *row) for index, (_, share) in enumerate(shares) for row in share.transfers]
        return (
            np.array([(index, *share[:2], share.copies) for index, share in shares], float).reshape(-1, 4).T,
            np.array(transfers, float).reshape(-1, 6).T,
        )

    @property
    def instructions(self) -> int:
        return round(self._arrays[0][1] @ self._arrays[0][3])

    @property
    def cycles(self) -> float:
        """Return the cycles of all threads, with all data in L1."""
        return float(self._arrays[0][2] @ self._arrays[0][3])

    def bytes_moved(self, level: Level) -> int:
        shares, levels, _, lines, _, _ = self._arrays[1]
        lines = lines * self._arrays[0][3][shares.astype(int)]
        return round(lines[levels == level].sum()) * LINE_BYTES

    @property
    def traffic_bytes(self) -> int:
        return self.bytes_moved(Level.MEMORY)


class Time(NamedTuple):
    """This is the time of each stage's slowest thread, by cause. A calibration can scale the parts."""

    pipeline_ms: float
    cache_ms: float
    memory_ms: float
    sync_ms: float

    @property
    def ms(self) -> float:
        return sum(self)


def _levels(profile: Profile, memory: Memory) -> np.ndarray:
    """Return `[3, levels]` in cycles: the latency, and a line's time for one thread and for all together."""
    cost, l2, l3 = profile.cost, memory.l2, memory.l3 or memory.l2
    line = LINE_BYTES * profile.clock_ghz
    is_private = profile.llc_bytes > profile.l2_bytes
    return np.array(
        [
            (l2.latency, l2.line_cycles, 0 if is_private else l2.shared_line_cycles),
            (l3.latency, l3.line_cycles, l3.shared_line_cycles),
            (
                cost.memory_latency_ns * profile.clock_ghz,
                line / cost.memory_gb_s,
                line / cost.memory_gb_s / cost.threaded_memory_gain,
            ),
        ]
    ).T


def price(profile: Profile, usage: Usage, table: CoreTable | None = None) -> Time:
    """Return the estimated time of a call. `table` replaces that of the profile's core."""
    pipeline, l2, l3, memory, sync = stage_times(profile, usage, table).sum(axis=0).tolist()
    return Time(pipeline, l2 + l3, memory, sync)


def stage_times(profile: Profile, usage: Usage, table: CoreTable | None = None) -> np.ndarray:
    """Return `[stages, 5]` in milliseconds: in the pipeline, waiting for each level, and at the barrier."""
    memory = (table or core_table(profile.core)).memory
    (stage, instructions, cycles, copies), (share, level, access, lines, gap, lead) = usage._arrays
    stage, share, level = stage.astype(int), share.astype(int), level.astype(int)
    is_shared = np.bincount(stage, copies)[stage] > 1
    cycles = cycles * profile.cost.cycle_scale * np.where(is_shared, profile.cost.threaded_cycle_scale, 1)
    latency, own_line, shared_line = _levels(profile, memory)

    cell = share * len(Level) + level

    def by_share(values: np.ndarray) -> np.ndarray:
        return np.bincount(cell, values, len(stage) * len(Level)).reshape(-1, len(Level))

    def by_stage(values: np.ndarray, combine: np.ufunc) -> np.ndarray:
        combined = np.zeros((len(usage.stages), *values.shape[1:]))
        combine.at(combined, stage, values)
        return combined

    pace = (cycles / np.maximum(instructions, 1))[share]
    ahead = np.minimum(lead, 1e9) + memory.lookahead
    at_once = np.clip(ahead / np.maximum(gap, 1), 1, np.where(lead > 0, memory.prefetches, memory.misses))
    at_once[access == Access.STORE] = memory.misses  # the core goes on while the store buffer has room
    # A line's wait is the larger of its latency's and its bandwidth's, and a queue lengthens both.
    late = np.where(access == Access.WRITE_BACK, -np.inf, latency[level] - ahead * pace)
    slow = shared_line[level] * is_shared[share] - gap * pace
    alone = np.maximum(own_line[level] - gap * pace, 0)
    service = by_share(lines) * shared_line * is_shared[:, None]
    least = by_stage(service * copies[:, None], np.add).max(axis=1, initial=0)
    queue = np.zeros_like(service)  # how many other threads a line finds ahead of it
    for _ in range(_ROUNDS if is_shared.any() else 1):
        delay = (queue * shared_line).ravel()[cell]
        waits = by_share(lines * np.maximum(np.maximum((late + delay) / at_once, slow + delay), alone))
        busy = cycles + waits.sum(axis=1)
        lasts = np.maximum(by_stage(busy, np.maximum), least)
        present = np.minimum(service * (1 + queue) / np.maximum(lasts, 1)[stage, None], 1)
        queue = by_stage(present * copies[:, None], np.add)[stage] - present

    slowest = np.lexsort((busy, stage))[np.diff(stage, append=-1) != 0]
    core = np.column_stack([cycles, waits[:, : Level.MEMORY]])[slowest]
    sync = is_shared[slowest] * profile.cost.sync_us * profile.clock_ghz * 1e3
    return np.column_stack([core, np.maximum(lasts - core.sum(axis=1), 0), sync]) / (profile.clock_ghz * 1e6)


def basis(profile: Profile) -> dict[str, float]:
    """Return every number but the counts that an estimate depends on. Two compare only if these agree."""
    numbers = profile.cost.model_dump(exclude={"source", "error", "threaded_error"}, exclude_none=True)
    numbers |= profile.model_dump(include={"clock_ghz", "cores", "l1_bytes", "l2_bytes", "llc_bytes"})
    table = core_table(profile.core).model_dump_json(exclude={"like"})
    return {"method": METHOD, "core_table": zlib.crc32(table.encode()), **numbers}
