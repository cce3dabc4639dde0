"""Machine instructions as values, for whatever orders them or counts their cycles."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class Unit(Enum):
    """The classes of instruction that a core's tables give a rate and a latency for."""

    MULTIPLY_ADD = auto()
    """Its accumulator, which it both reads and writes, may arrive later than its other operands."""
    FLOAT = auto()
    """Add, multiply, minimum and maximum."""
    LOGIC = auto()
    BIT_COUNT = auto()
    PAIRWISE_ADD = auto()
    BROADCAST = auto()
    """From a general register to a vector."""
    LOAD = auto()
    """It costs as many loads as it writes vectors; so does a store, for those that it reads."""
    STORE = auto()
    INTEGER = auto()
    BRANCH = auto()


class Register(NamedTuple):
    bank: str
    """v or q for vectors, x or r for general registers, and $ for the pointers that LLVM allocates."""
    number: int

    def __str__(self) -> str:
        return f"{self.bank}{self.number}"


FLAGS = Register("flags", 0)


@dataclass(frozen=True)
class Instruction:
    text: str
    unit: Unit
    reads: tuple[Register, ...] = ()
    writes: tuple[Register, ...] = ()


@dataclass(frozen=True)
class Loop:
    label: int
    count: int
    body: "Code"
    """It ends with the branch back."""


Code = list[Instruction | Loop]


def instructions(code: Code) -> Iterator[Instruction]:
    """As they are written, so a loop's body comes once."""
    for each in code:
        yield from instructions(each.body) if isinstance(each, Loop) else [each]


def lines(code: Code) -> Iterator[str]:
    for each in code:
        yield from [f"{each.label}:", *lines(each.body)] if isinstance(each, Loop) else [each.text]


def hoist_loads(block: list[Instruction]) -> list[Instruction]:
    """Move each load of a block without stores up to just after the last use of any of its registers.

    Its pointer is one of them, so each stream is still read in order.
    """
    result: list[Instruction] = []
    for each in block:
        position = len(result)
        if each.unit is Unit.LOAD:
            used = {*each.reads, *each.writes}
            while position and used.isdisjoint(result[position - 1].reads + result[position - 1].writes):
                position -= 1
        result.insert(position, each)
    return result
