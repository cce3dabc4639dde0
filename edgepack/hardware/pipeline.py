"""A core's table, read from `cores/`, and the cycles that instructions take on it with their data in L1."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from edgepack.util.validation import read_toml

Unit = Literal[
    "integer",
    "integer_multiply",
    "divide",
    "branch",
    "load",
    "store",
    "prefetch",
    "vector_load",
    "half_load",  # 64 bits or fewer into a vector register: a half, a lane, or one value for all lanes
    "structure_load",  # LD2 to LD4
    "vector_store",
    "multiply_add",  # of floats
    "float",  # add, multiply, maximum
    "float_divide",
    "long_multiply",  # SMULL, SMLAL
    "multiply",  # MUL, MLA
    "high_multiply",  # SQRDMULH
    "dot",
    "pair_add",  # SADALP
    "convert",
    "shift",  # also widening and narrowing
    "saturating_shift",  # SQXTN, SQRSHRN, SQSHL; and those that round, as SRSHL
    "count",
    "simple",  # integer and bitwise vector arithmetic, and moves
    "permute",
    "lookup",  # TBL, whose size is that of its result times the registers of its table
    "merging_lookup",  # TBX
    "insert",  # from an integer register
    "extract",  # to one
]

Source = Literal["insn_bench", "cpufp", "megpeak", "gemmlowp", "gcc", "unverified"]
"""A figure comes from ocxtal/insn_bench_aarch64, pigirons/cpufp, MegEngine/MegPeak or google/gemmlowp; or
from GCC's pipeline descriptions; or, in whole or in part, none of them confirms it."""


class Instruction(NamedTuple):
    """Registers are any labels. One that is both read and written is the accumulator, if the unit has one."""

    unit: Unit
    reads: tuple[Hashable, ...] = ()
    writes: tuple[Hashable, ...] = ()
    size: float = 1
    """The operands take this many 128-bit vectors: 0.5 for a 64-bit form, 4 for a load of four registers."""
    advances: tuple[Hashable, ...] = ()
    """The instruction steps these address registers, which are ready a cycle later."""


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class UnitTiming(_Frozen):
    pipes: dict[str, float]
    """An instruction of size 1 occupies each pipe for these cycles; two pipes alike are one at half the time.
    Every instruction also takes a slot of the pipe `issue`, or more where that is given."""
    latency: int
    accumulate: int | None = None
    """This is the latency from one accumulation to the next, if it is shorter."""
    by_size: tuple[tuple[float, int], ...] = ()
    """Sizes 1, 2 and so on, if they were measured apart, each have a multiple of `pipes` and a latency."""
    sources: tuple[Source, ...]


class Cache(_Frozen):
    ways: int
    random: bool
    """If true, victims are chosen at random, not by age."""
    latency: float = 0
    line_cycles: float = 0
    """Two lines are this many cycles apart for one core, and `shared_line_cycles` for all together."""
    shared_line_cycles: float = 0


class Streams(_Frozen):
    """The hardware's prefetcher follows `count` streams, `distance` lines ahead."""

    count: int
    distance: int
    cross_pages: bool
    fill_l1: bool


class Memory(_Frozen):
    l1: Cache
    l2: Cache
    l3: Cache | None = None
    lookahead: float
    """This many instructions go on past a load that misses."""
    misses: float
    """This many lines can be on their way at once for loads and stores, and `prefetches` with prefetches."""
    prefetches: float
    streams: Streams


class CoreTable(_Frozen):
    name: str
    like: tuple[str, ...]
    """These cores have no table, and this one is the nearest."""
    width: int
    window: int
    """This many instructions can be in flight. It is 0 for a core that issues in order."""
    mispredict_cycles: float
    narrowest: float
    """Operands smaller than this are no quicker."""
    units: dict[Unit, UnitTiming]
    memory: Memory


@cache
def core_tables() -> dict[str, CoreTable]:
    paths = sorted(Path(__file__).with_name("cores").glob("*.toml"))
    return {path.stem: CoreTable(name=path.stem, **read_toml(path, "a core's table")) for path in paths}


@cache
def core_table(core: str) -> CoreTable:
    """Return the table for LLVM's name of a core. One that no table names is taken for the newest."""
    tables = core_tables()
    return next((t for t in tables.values() if core in (t.name, *t.like)), tables["cortex-a76"])


_FULL = 0.998  # of a cycle, so that thirds add up


class Pipeline:
    """This gives each instruction the first cycle in which its operands are ready and its pipes have room."""

    def __init__(self, table: CoreTable) -> None:
        self.table = table
        self.demands: dict[tuple[Unit, float], tuple[list[tuple[str, float]], int, int]] = {}
        self.ready: dict[Hashable, int] = defaultdict(int)
        self.used: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        self.full_until: dict[str, int] = defaultdict(int)
        self.busy: dict[str, float] = defaultdict(float)
        self.retired = [0] * table.window
        self.front = 0.0
        """In this cycle the next instruction can be issued if in order, and otherwise be dispatched."""

    def _demand(self, unit: Unit, size: float) -> tuple[list[tuple[str, float]], int, int]:
        """Return the cycles of each pipe, the latency, and how late the accumulator may come."""
        table = self.table
        timing = table.units.get(unit) or table.units["long_multiply"]  # only `dot` can be missing
        scale, measured = max(size, table.narrowest), None
        if 1 <= size <= len(timing.by_size):
            scale, measured = timing.by_size[math.ceil(size) - 1]
        pipes = {pipe: cycles * scale for pipe, cycles in timing.pipes.items()}
        pipes["issue"] = max(pipes.get("issue", 0), min(timing.pipes.get("issue", 0), 1), 1 / table.width)
        # The last register of a long load comes as much later as the load is longer.
        latency = measured or timing.latency + int(max(pipes.values()) * max(0, 1 - 1 / size))
        late = timing.latency - (timing.accumulate or timing.latency)
        return self.demands.setdefault((unit, size), (list(pipes.items()), latency, late))

    def start(self, instruction: Instruction) -> int:
        """Return the cycle in which the instruction would start, if it came next."""
        unit, reads, writes, size, _ = instruction
        pipes, _, late = self.demands.get((unit, size)) or self._demand(unit, size)
        cycle, used = int(self.front), self.used
        for register in reads:
            cycle = max(cycle, self.ready[register] - (late if register in writes else 0))
        if self.table.window:
            cycle = max(cycle, *(self.full_until[pipe] for pipe, _ in pipes[:-1]))
            while any(used[pipe][cycle] > _FULL for pipe, _ in pipes[:-1]):
                cycle += 1
        else:
            while any(used[pipe][cycle] + min(cycles, 1) > 1 for pipe, cycles in pipes):
                cycle += 1
        return cycle

    def run(self, instructions: Iterable[Instruction]) -> float:
        ready, used, retired, window = self.ready, self.used, self.retired, self.table.window
        for instruction in instructions:
            unit, _, writes, size, advances = instruction
            pipes, latency, _ = self.demands.get((unit, size)) or self._demand(unit, size)
            if window:
                self.front = max(self.front, retired[-window]) + pipes[-1][1]
                self.busy["issue"] += pipes[-1][1]
                pipes = pipes[:-1]
            cycle = self.start(instruction)
            for pipe, cycles in pipes:
                self._occupy(pipe, cycle, cycles)
            for register in writes:
                ready[register] = cycle + latency
            for register in advances:
                ready[register] = (max(ready[register], int(self.front)) if window else cycle) + 1
            if window:
                retired.append(max(retired[-1], cycle + latency))
            else:
                self.front = cycle + used["issue"][cycle] * 0.999
        return self.front

    def _occupy(self, pipe: str, cycle: int, cycles: float) -> None:
        used = self.used[pipe]
        self.busy[pipe] += cycles
        while cycles > 1e-9:
            taken = min(cycles, 1 - used[cycle])
            used[cycle] += taken
            cycles -= taken
            cycle += 1
        first = max(self.full_until[pipe], int(self.front))
        while used[first] > _FULL:
            first += 1
        self.full_until[pipe] = first


def loop_cycles(table: CoreTable, body: Sequence[Instruction]) -> float:
    """Return the cycles of one pass through a loop, once it has settled."""
    pipeline = Pipeline(table)
    settling = -(-2 * table.window // len(body)) or 1
    passes = -(-max(table.window, 16) // len(body))
    start = pipeline.run([*body] * settling)
    cycles = (pipeline.run([*body] * passes) - start) / passes
    return max(cycles, max(pipeline.busy.values()) / (settling + passes))


def cycles(table: CoreTable, code: Sequence[Instruction], after: Sequence[Instruction] = ()) -> float:
    """Return the cycles that straight code adds to the code around it, of which `after` comes just before.

    Out of order, the latency of its last instructions is hidden by what follows, and `after` changes nothing.
    """
    pipeline = Pipeline(table)
    if table.window:
        return max(pipeline.run(code), *pipeline.busy.values(), 0)
    start = pipeline.run(after)
    return pipeline.run(code) - start
