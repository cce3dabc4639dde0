"""Count a program's work under `qemu-user`, between the marks that it makes (`runtime/marks.h`).

Our plugin (`runtime/qemu_plugin.c`) says which code ran, and where its data came from. Here that code is
priced on the core's pipeline.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

from edgepack.boards.emulator import plugin_options
from edgepack.hardware import pipeline
from edgepack.hardware.decoding import InstructionSet, decode
from edgepack.hardware.pipeline import Instruction, core_table
from edgepack.hardware.profile import Profile
from edgepack.hardware.timing import Access, Level, Share, Transfer, Usage

MARK_START, MARK_BOUNDARY, MARK_STOP = -7700001, -7700002, -7700003
FLUSHES = 6
"""With weights of this many times the shared cache, nothing stays there from one inference to the next."""

_CONTEXT = 12  # instructions before a run that can still hold it up


@dataclass
class Tally:
    profile: Profile
    options: list[str]
    text: str = ""
    """After the run, this holds the plugin's output. It depends on caches and prefetcher, but no timing."""

    def calls(self) -> list[Usage]:
        return read_calls(self.text, self.profile)


def memory_arguments(profile: Profile) -> list[str]:
    """Return the plugin's arguments for the caches and prefetcher, which are all that it knows of a board."""
    memory = core_table(profile.core).memory
    caches = {"l1": (profile.l1_bytes, memory.l1), "shared": (profile.llc_bytes, memory.l2)}
    if profile.llc_bytes > profile.l2_bytes:
        caches |= {"l2": (profile.l2_bytes, memory.l2), "shared": (profile.llc_bytes, memory.l3 or memory.l2)}
    streams = ":".join(f"{value:d}" for value in memory.streams.model_dump().values())
    return [
        *(f"{key}={size}:{c.ways}:{c.random:d}" for key, (size, c) in caches.items()),
        f"streams={streams}",
    ]


@contextmanager
def counted(
    profile: Profile, cache: bool = True, dry: bool = False, cold: bool = False, turns: bool = False
) -> Iterator[Tally]:
    """Count the run that `find_qemu(profile)` makes inside the block, given the tally's options.

    The board's caches are simulated unless `cache` is off; if `cold`, only from the first boundary. A `dry`
    run skips vector multiply-adds. It is quicker, its outputs are void, and it counts the same unless they
    steer it. `turns` counts the real threads of a program that does not mark their shares.
    """
    with TemporaryDirectory(prefix="edgepack-count-") as name:
        out = Path(name, "counts")
        caches = memory_arguments(profile) if cache else []
        arguments = [*caches, f"dry={dry:d}", f"cold={cold:d}", f"turns={turns:d}"]
        tally = Tally(profile, plugin_options(profile, out, arguments))
        yield tally
        tally.text = out.read_text()


@lru_cache(maxsize=1 << 14)
def _run_cycles(core: str, code: tuple[Instruction, ...], after: tuple[Instruction, ...] | None) -> float:
    table = core_table(core)
    return pipeline.loop_cycles(table, code) if after is None else pipeline.cycles(table, code, after)


def read_calls(text: str, profile: Profile) -> list[Usage]:
    """Return the work between each boundary and the next, from what the plugin printed."""
    table = core_table(profile.core)
    ending_at: dict[int, tuple[bytes, InstructionSet]] = {}

    def backwards(end: int, start: int) -> tuple[Instruction, ...]:
        code = []
        while end > start and end in ending_at:
            code.append(decode(*ending_at[end]))
            end -= len(ending_at[end][0])
        return tuple(reversed(code))

    @cache
    def run(after: int, start: int, end: int) -> tuple[int, float]:
        """Return a run's instructions and cycles. One that follows its own last branch is a loop's body."""
        code = backwards(end, start)
        before = () if table.window else backwards(after, after - 4 * _CONTEXT)
        return len(code), _run_cycles(profile.core, code, None if after == end else before)

    calls: list[Usage] = []
    stages: list[list[Share]] = []
    instructions: dict[int, int] = defaultdict(int)
    cycles: dict[int, float] = defaultdict(float)
    transfers: dict[int, list[Transfer]] = defaultdict(list)
    for line in text.splitlines():
        kind, *fields = line.split()
        match kind, [*map(int, fields)]:
            case "code", [address, instruction_set, size, word]:
                ending_at[address + size] = (
                    word.to_bytes(size, "little"),
                    get_args(InstructionSet)[instruction_set],
                )
            case "run", [thread, after, start, end, times]:
                length, each = run(after, start, end)
                instructions[thread] += times * length
                cycles[thread] += times * each
            case "wrong", [thread, branches]:
                cycles[thread] += branches * table.mispredict_cycles
            case "lines", [thread, level, access, lines, gaps, leads]:
                transfers[thread].append(
                    Transfer(Level(level), Access(access), lines, gaps / lines, leads / lines)
                )
            case "join", [] if instructions:
                stages.append([Share(count, cycles[t], transfers[t]) for t, count in instructions.items()])
                for totals in (instructions, cycles, transfers):
                    totals.clear()
            case "boundary", []:
                calls.append(Usage(stages))
                stages = []
    return calls[1:]
