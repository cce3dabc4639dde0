"""Assembly as lines of text, put in order and timed by a core's pipeline.

`hardware.decoding` says what each line reads and writes, as it does for the programs that are simulated.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

import numpy as np

from edgepack.hardware.core import Core
from edgepack.hardware.decoding import parse
from edgepack.hardware.pipeline import Instruction, Pipeline, core_table

_REACH = 48
"""Scheduling moves an instruction forward by at most this many places."""
_HALVES = ("half_load", "insert")
_SCALAR = ("integer", "load", "prefetch")


@dataclass(frozen=True)
class Loop:
    label: int
    count: int
    body: "Code"
    """The body sets the flags for the branch back."""


Code = list[str | Loop]


def lines(code: Code) -> Iterator[str]:
    for each in code:
        if isinstance(each, Loop):
            yield from [f"{each.label}:", *lines(each.body), f"bne {each.label}b"]
        else:
            yield each


def decoded(core: Core, code: Code) -> tuple[Instruction, ...]:
    """Decode the instructions as they are written, so that a loop's body comes once."""
    instruction_set = "a64" if core.isa == "aarch64" else "a32"
    return tuple(parse(line, instruction_set) for line in lines(code) if not line.endswith(":"))


def scheduled(core: Core, code: Code) -> Code:
    """Reorder each straight part of the code to suit an in-order core. Any other finds its own order.

    Only registers order the instructions, so no store may overwrite what an unrelated load reads.
    """
    if core_table(core.name).window:
        return code
    result: Code = []
    for straight, parts in groupby(code, lambda each: isinstance(each, str)):
        block = list(parts)
        if straight:
            result += [block[i] for i in _order(core.name, decoded(core, block))]
        else:
            result += [replace(x, body=scheduled(core, x.body)) for x in block if isinstance(x, Loop)]
    return result


def _predecessors(block: Sequence[Instruction]) -> Iterator[set[int]]:
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = defaultdict(list)
    for index, each in enumerate(block):
        written = each.writes + each.advances
        before = {writer[register] for register in each.reads + written if register in writer}
        yield before.union(*(readers.pop(register, ()) for register in written))
        for register in each.reads:
            readers[register].append(index)
        writer |= dict.fromkeys(written, index)


@cache
def _order(core: str, block: tuple[Instruction, ...]) -> list[int]:
    """Order a block by soonest start, with vector instructions first so that scalar ones pair with them.

    A half load and an insert share a cycle, and either takes a whole one alone, so they wait for each other.
    """
    pipeline, waiting = Pipeline(core_table(core)), list(_predecessors(block))
    successors: list[list[int]] = [[] for _ in block]
    for index, before in enumerate(waiting):
        for each in before:
            successors[each].append(index)
    free = [index for index, before in enumerate(waiting) if not before]
    order: list[int] = []
    while free:
        oldest = min(free)
        starts = {index: pipeline.start(block[index]) for index in free if index < oldest + _REACH}
        soonest = min(starts.values())
        now = [index for index, start in starts.items() if start == soonest]
        paired = {block[index].unit for index in now}.issuperset(_HALVES)
        leads = all(block[index].unit != "insert" for index in starts)
        ranks = {"half_load": -1 if paired or leads else 2, "insert": 2} | dict.fromkeys(_SCALAR, 1)
        if order and block[order[-1]].unit == "half_load":
            ranks["insert"] = -2
        chosen = min((ranks.get(block[index].unit, 0), index) for index in now)[1]
        pipeline.run([block[chosen]])
        order.append(chosen)
        free.remove(chosen)
        for index in successors[chosen]:
            waiting[index].remove(chosen)
            if not waiting[index]:
                free.append(index)
    return order


def for_halves(text: str) -> str:
    """Turn an AArch64 instruction on vectors of float32 into that on float16."""
    return text.replace(".4s", ".8h") if text.startswith("f") else text


def float_bits(value: float, halves: bool) -> int:
    """Return the bits of a 32-bit lane that holds the value, or holds it twice as halves."""
    with np.errstate(over="ignore"):
        return int(np.full(1 + halves, value, "float16" if halves else "float32").view("uint32")[0])
