"""The cost model: what a kernel will do, told from its schedule, and the time of that or of what was counted.

A kernel states its `Work`. For a board and a number of threads that becomes the `Usage` that the simulator
would count, and `timing` prices both alike. A calibration then scales each cause of the time.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np

from edgepack.hardware.pipeline import Cache, Instruction, Unit, core_table, loop_cycles
from edgepack.hardware.profile import Profile
from edgepack.hardware.timing import LINE_BYTES, Access, Level, Share, Transfer, Usage, stage_times
from edgepack.util.dtype import FLOAT16, INT8

Family = Literal["multiply_add", "tile", "transform", "window", "bits", "pointwise", "copy"]
"""The families are: vector multiply-adds in register tiles, after padding and Winograd; what the tiles take
beyond those; Winograd's transforms; windows; binary tiles; elementwise work; and moving data."""
Cause = Literal[Family, "l2", "l3", "memory", "sync", "call"]
"""Time goes to the pipeline, by family; to waits for each level; to barriers; and to the runtime's calls."""
FAMILIES: tuple[Family, ...] = get_args(Family)
CAUSES: tuple[Cause, ...] = get_args(Cause)

_CALL_CYCLES = 60
_PREFETCH_LEAD = 1000  # cycles from a prefetch to the use of its line
_STREAM_LINES = 2  # by which the hardware's prefetcher is ahead
_MIXES: dict[Family, dict[Unit, int]] = {
    "multiply_add": {"multiply_add": 1},
    "transform": {"vector_load": 5, "vector_store": 4, "float": 7, "multiply_add": 4, "integer": 3},
    "window": {"vector_load": 7, "vector_store": 1, "multiply_add": 10, "float": 2, "integer": 4},
    "bits": {"vector_load": 1, "simple": 6, "count": 3},
    "pointwise": {"vector_load": 3, "vector_store": 2, "float": 5, "multiply_add": 4, "integer": 4},
    "copy": {"vector_load": 4, "vector_store": 4, "permute": 2, "integer": 2},
}
"""These are typical instructions of each family. A register tile's are known, and it states its cycles."""


class Flow(NamedTuple):
    """A flow is data that a phase reads or writes. What was touched since its last use tells its cache."""

    kind: Literal["own", "passed", "weights", "repeated"]
    """It was last used by this thread; by any thread; by the last inference; or by each thread, in step."""
    is_written: bool
    size: float
    """The size is in bytes, for all threads together."""
    since: float
    """All threads touched this many bytes since the last use, each the same ones or a part of them."""
    since_each: float = 0
    """Each thread touched this many further bytes of its own."""
    during: float = 1
    """The flow is spread over this share of the phase's cycles."""
    is_prefetched: bool = False


class Phase(NamedTuple):
    """A phase is the work between two barriers."""

    counts: Mapping[Family, float]
    """This counts the instructions of each family."""
    units: float
    """This many tasks are dealt to the threads. A last one that is smaller is a fraction."""
    flows: tuple[Flow, ...] = ()
    repeats: int = 1


@dataclass(frozen=True)
class Work:
    phases: tuple[Phase, ...]

    @classmethod
    def streaming(
        cls, family: Family, instructions: float, units: int, read: float, written: float
    ) -> "Work":
        """Return the work of one pass over the activations, which reads and writes so many bytes."""
        flows = Flow("passed", False, read, read + written), Flow("passed", True, written, read + written)
        return cls((Phase({family: instructions}, units, flows),))

    @property
    def counts(self) -> Mapping[Family, float]:
        total: Counter[Family] = Counter()
        for phase in self.phases:
            total.update({family: phase.repeats * count for family, count in phase.counts.items()})
        return total

    @property
    def weight_bytes(self) -> float:
        return sum(p.repeats * flow.size for p in self.phases for flow in p.flows if flow.kind == "weights")


@cache
def _mix_cycles(core: str) -> dict[Family, float]:
    def each(mix: dict[Unit, int]) -> float:
        evenly = sorted(((i + 0.5) / count, unit) for unit, count in mix.items() for i in range(count))
        return loop_cycles(core_table(core), [Instruction(unit) for _, unit in evenly]) / len(evenly)

    return {"tile": 1.0, **{family: each(mix) for family, mix in _MIXES.items()}}


def instruction_cycles(profile: Profile) -> Mapping[Family, float]:
    """Return the cycles of an instruction by family. No table describes x86, so there all are alike."""
    if profile.isa == "x86_64":
        return dict.fromkeys(FAMILIES, profile.vector_lanes / profile.macs_per_cycle)
    return _mix_cycles(profile.core)


def peak_gain(profile: Profile, precision: str) -> float:
    """Return the peak rate of multiplying in a type, as a multiple of float32's. Bits count as float32."""
    if precision != INT8.name:
        return 2 if precision == FLOAT16.name else 1
    if profile.isa == "x86_64":
        return 4 if any(feature.startswith("+") and "vnni" in feature for feature in profile.features) else 2
    table = core_table(profile.core)
    has_dot = profile.isa == "aarch64" and ("dot" in table.units or "+dotprod" in profile.features)
    multiplies = [Instruction("dot" if has_dot else "long_multiply")] * 16
    each = loop_cycles(table, multiplies) / len(multiplies)
    return round((4 if has_dot else 2) * _mix_cycles(profile.core)["multiply_add"] / each)


def _losses(size: int, cache: Cache) -> tuple[float, float]:
    """Return after how many bytes a cache begins to lose data, and after how many more all is lost."""
    return (0.5 * size, 1.5 * size) if cache.random else (0.7 * size, 0.6 * size)


@dataclass(frozen=True)
class CostModel:
    profile: Profile
    threads: int
    scales: Mapping[str, float] = field(default_factory=dict, hash=False)
    """Calibration gives one a `Cause`. `pipeline` is the families' mean: counted cycles have no family."""
    source: str = ""
    error: float | None = None
    """This is the median relative error of the calibration, or else of the profile; None if it is unknown."""

    @cached_property
    def cycles(self) -> Mapping[Family, float]:
        return instruction_cycles(self.profile)

    @cached_property
    def _caches(self) -> list[tuple[float, float]]:
        """Return the `_losses` of L1, of a private L2 if there is one, and of the shared level."""
        profile, memory = self.profile, core_table(self.profile.core).memory
        caches = [_losses(profile.l1_bytes, memory.l1), _losses(profile.l2_bytes, memory.l2)]
        if profile.llc_bytes > profile.l2_bytes:
            caches.append(_losses(profile.llc_bytes, memory.l3 or memory.l2))
        return caches

    def _misses(self, flow: Flow, threads: float, network_bytes: float) -> list[float]:
        """Return the shares of a flow that miss L1, L2 and all caches."""
        kind, _, _, since, each, _, _ = flow
        if kind == "weights":
            since += network_bytes
        private = each + (since if kind == "repeated" else since / threads)
        *near, far = (
            min(1, max(0, (distance - start) / width))
            for distance, (start, width) in zip(
                [private] * (len(self._caches) - 1) + [since + threads * each],
                self._caches,
                strict=True,
            )
        )
        if kind == "passed":
            near = [max(miss, 0.5 - 0.5 / threads) for miss in near]
        far = min(far / (threads if kind == "repeated" else 1), *near)
        return [near[0], min(near[0], near[1]) if near[1:] else far, far]

    def _load(self, phase: Phase) -> tuple[float, float]:
        """Return how many threads' worth of the busiest's work a phase is, and the busiest's cycles."""
        threads = max(1, phase.units / math.ceil(math.ceil(phase.units) / self.threads))
        return threads, sum(count * self.cycles[family] for family, count in phase.counts.items()) / threads

    def _share(self, phase: Phase, network_bytes: float) -> Share:
        """Return the busiest thread's share of a phase, in which cycles stand in for instructions."""
        (threads, cycles), transfers = self._load(phase), []
        misses = [self._misses(flow, threads, network_bytes) for flow in phase.flows]
        for level in Level:
            rows = []
            for flow, (first, second, last) in zip(phase.flows, misses, strict=True):
                lines = flow.size / threads / LINE_BYTES
                fetched = lines * (first - second, second - last, last)[level]
                written = lines * flow.is_written * (first, 0, last)[level]
                rows += [(flow, Access(flow.is_written), fetched)] if fetched > 0 else []
                rows += [(flow, Access.WRITE_BACK, written)] if written > 0 else []
            # Flows of one pass come between each other.
            crowds: dict[float, float] = {}
            for flow, _, lines in rows:
                crowds[flow.during] = crowds.get(flow.during, 0) + lines
            for flow, access, lines in rows:
                gap = cycles * flow.during / crowds[flow.during]
                lead = _PREFETCH_LEAD if flow.is_prefetched else _STREAM_LINES * gap * (access == Access.LOAD)
                transfers.append(Transfer(level, access, lines, gap, lead))
        return Share(cycles, cycles, transfers, threads)

    def causes(self, works: Sequence[Work], network_bytes: float) -> np.ndarray:
        """Return milliseconds before calibration, as `[works, CAUSES]`. Many at once are much quicker.

        `network_bytes` are the weights of all the network's kernels.
        """
        phases = [phase for work in works for phase in work.phases]
        times = stage_times(self.profile, Usage([[self._share(phase, network_bytes)] for phase in phases]))
        mix = np.array(
            [[p.counts.get(family, 0) * self.cycles[family] for family in FAMILIES] for p in phases]
        )
        pipeline = times[:, :1] * mix / np.maximum(mix.sum(axis=1, keepdims=True), 1e-9)
        rows = np.hstack([pipeline, times[:, 1:]]) * np.array([[phase.repeats] for phase in phases])
        totals = np.add.reduceat(rows, np.cumsum([0, *(len(work.phases) for work in works[:-1])]))
        return np.hstack([totals, np.full((len(works), 1), self.milliseconds(_CALL_CYCLES))])

    def milliseconds(self, cycles: float) -> float:
        return cycles * self.profile.cost.cycle_scale / (self.profile.clock_ghz * 1e6)

    def ms(self, works: Sequence[Work], network_bytes: float) -> list[float]:
        return (self.causes(works, network_bytes) @ [self.scales.get(c, 1) for c in CAUSES]).tolist()

    def least_ms(self, counts: Mapping[Family, float]) -> float:
        """Return the least time that these instructions could take, in even shares with all data in L1."""
        cycles = sum(n * self.cycles[family] * self.scales.get(family, 1) for family, n in counts.items())
        return self.milliseconds(cycles / self.threads)

    def counted_ms(self, usage: Usage) -> tuple[float, float]:
        """Return the time of what the simulator counted, and how much of it is waiting for memory."""
        causes = "pipeline", "l2", "l3", "memory", "sync"
        times = stage_times(self.profile, usage).sum(axis=0) * [self.scales.get(c, 1) for c in causes]
        return float(times.sum()), float(times[causes.index("memory")])
