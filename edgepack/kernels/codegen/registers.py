"""From straight NEON code on named values to assembly: registers, loads and addresses.

Variables take their registers in turn, which leaves a scheduler room to move them. What is in memory, or is a
constant, is loaded a little before its use, into the register whose value is needed latest. So whatever fits
the registers stays in them, on either instruction set and for a window of any size.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

from edgepack.hardware.core import Core
from edgepack.hardware.pipeline import core_table

_LEAD = 4
"""A load comes this many steps before its use."""
_FEWEST_HELD = 3


class Variable:
    """A variable has a whole register from its first step to its last."""


class Place(NamedTuple):
    pointer: str
    offset: int
    size: int = 16
    """The size in bytes is 8, 16, or 2 that fill every lane."""


class Constant(NamedTuple):
    bits: int
    """Each 32-bit lane holds these bits."""
    size: int = 16


Operand = Variable | Place | Constant


class Step(NamedTuple):
    text: str
    """This is formatted with the `Register`s; or is `load`, `store` or `prefetch`, with its `Place` last."""
    operands: tuple[Operand, ...]

    @property
    def in_registers(self) -> tuple[Operand, ...]:
        return self.operands[:-1] if self.text in ("load", "store", "prefetch") else self.operands


class Register(NamedTuple):
    v: int
    """This is the register's number, or on ARMv7 that of the whole one of which it is a half."""
    d: int
    """This numbers its low 64 bits."""

    @property
    def high(self) -> int:
        return self.d + 1


def _peak(steps: Sequence[Step], last: dict[Operand, int]) -> int:
    live: set[Operand] = set()
    most = 0
    for index, step in enumerate(steps):
        variables = {each for each in step.operands if isinstance(each, Variable)}
        live = {each for each in live | variables if last[each] > index}
        most = max(most, len(live))
    return most


class _Assembler:
    def __init__(self, core: Core) -> None:
        self.is_64_bit, self.code = core.isa == "aarch64", list[str]()
        self.moved: dict[str, int] = defaultdict(int)
        self.splits = self.is_64_bit and core_table(core.name).units["vector_load"].pipes.get("issue", 0) > 1
        self.halves = cycle(("x14", "x15", "x16", "x17"))

    def address(self, place: Place, reach: range) -> str:
        """Return the address operand for a place, moving the pointer on if it is out of reach."""
        pointer, offset = place.pointer, place.offset - self.moved[place.pointer]
        if offset in reach:
            return f"[{pointer}, #{offset}]" if offset else f"[{pointer}]"
        self.moved[pointer], size = place.offset, abs(offset)
        while size:
            low = (size & -size).bit_length() - 1
            part = (size & 0xFFF or min(size, 0xFFF000)) if self.is_64_bit else size & 0xFF << (low & ~1)
            self.code.append(f"{'add' if offset > 0 else 'sub'} {pointer}, {pointer}, #{part}")
            size -= part
        return f"[{pointer}]"

    def transfer(self, verb: str, register: Register, place: Place) -> None:
        """Emit an `ld` or `st`. Where a vector's load stops the core for two cycles, it comes in halves."""
        if place.size == 2:
            lanes = f"{{v{register.v}.8h}}" if self.is_64_bit else f"{{d{register.d}[], d{register.high}[]}}"
            self.code.append(
                f"{'ld1r' if self.is_64_bit else 'vld1.16'} {lanes}, {self.address(place, range(1))}"
            )
        elif self.splits and verb == "ld" and place.size == 16:
            half, reach = next(self.halves), range(0, 1 << 15, 8)
            self.code.append(f"ldr d{register.d}, {self.address(place, reach[:-1])}")
            self.code.append(f"ldr {half}, {self.address(place._replace(offset=place.offset + 8), reach)}")
            self.code.append(f"ins v{register.v}.d[1], {half}")
        elif self.is_64_bit:
            address = self.address(place, range(0, place.size << 12, place.size))
            self.code.append(f"{verb}r {'q' if place.size == 16 else 'd'}{register.v}, {address}")
        elif place.size == 16:
            address = self.address(place, range(1))
            self.code.append(f"v{verb}1.32 {{d{register.d}, d{register.high}}}, {address}")
        else:
            self.code.append(f"v{verb}r d{register.d}, {self.address(place, range(-1020, 1021, 4))}")

    def fetch(self, register: Register, source: Operand) -> None:
        if isinstance(source, Place):
            self.transfer("ld", register, source)
            return
        assert isinstance(source, Constant)
        low, high = source.bits & 0xFFFF, source.bits >> 16
        byte, is_bytes = low & 0xFF, source.bits == (low & 0xFF) * 0x01010101
        target = f"q{register.v}" if source.size == 16 else f"d{register.d}"
        if self.is_64_bit:
            words = [f"mov w13, #{low}", f"movk w13, #{high}, lsl #16", f"dup v{register.v}.4s, w13"]
            self.code += [f"movi v{register.v}.16b, #{byte}"] if is_bytes else words
        else:
            words = [f"movw r12, #{low}", f"movt r12, #{high}", f"vdup.32 {target}, r12"]
            self.code += [f"vmov.i8 {target}, #{byte}"] if is_bytes else words

    def write(self, step: Step, registers: list[Register]) -> None:
        place = step.operands[-1]
        if step.in_registers == step.operands:
            self.code.append(step.text.format(*registers))
        elif not isinstance(place, Place) or step.text == "load":
            self.fetch(registers[0], place)
        elif step.text == "store":
            self.transfer("st", registers[0], place)
        elif self.is_64_bit:
            self.code.append(f"prfm pldl1keep, {self.address(place, range(0, 1 << 15, 8))}")
        else:
            self.code.append(f"pld {self.address(place, range(1 << 12))}")


class _Cache:
    """Loaded values live in the registers that variables leave. ARMv7's hold two values of 8 bytes."""

    def __init__(self, core: Core, first: int, steps: Sequence[Step]) -> None:
        self.per_register = 1 if core.isa == "aarch64" else 2
        slots = range(first * self.per_register, core.registers * self.per_register)
        self.held: dict[int, Operand | None] = dict.fromkeys(slots)
        self.last_use = dict.fromkeys(slots, -1)
        self.slots: dict[Operand, range] = {}
        self.uses: dict[Operand | None, deque[int]] = defaultdict(deque)
        for index, step in enumerate(steps):
            for each in step.in_registers:
                self.uses[each].append(index)

    def register(self, value: Operand) -> Register:
        return Register(self.slots[value].start // self.per_register, self.slots[value].start)

    def use(self, value: Operand) -> Register:
        self.last_use |= dict.fromkeys(self.slots[value], self.uses[value].popleft())
        return self.register(value)

    def admit(self, value: Place | Constant, step: int) -> bool:
        """Give the value a register and return True, unless every register is needed by this step."""
        width = 1 if value.size == 8 else self.per_register

        def idleness(slots: range) -> tuple[float, int]:
            uses = (self.uses[self.held[slot]] for slot in slots)
            return min(each[0] if each else math.inf for each in uses), -self.last_use[slots.start]

        chosen = max((range(slot, slot + width) for slot in self.held if slot % width == 0), key=idleness)
        if idleness(chosen)[0] <= step:
            return False
        for evicted in {self.held[slot] for slot in chosen}:
            self.held |= dict.fromkeys(self.slots.pop(evicted) if evicted else ())
        self.held |= dict.fromkeys(chosen, value)
        self.slots[value] = chosen
        return True


def assembly(core: Core, steps: Sequence[Step], spare: int) -> list[str] | None:
    """Return the lines, or None if registers are too few. Variables get `spare` more than they need.

    A step may write the register of a variable that it is the last to read.
    """
    last = {each: index for index, step in enumerate(steps) for each in step.operands}
    count = _peak(steps, last) + spare
    if count + _FEWEST_HELD > core.registers:
        return None
    cache, assembler = _Cache(core, count, steps), _Assembler(core)
    free = deque(Register(number, number * cache.per_register) for number in range(count))
    wanted = deque(
        (index, each)
        for index, step in enumerate(steps)
        for each in step.in_registers
        if not isinstance(each, Variable)
    )
    own: dict[Operand, Register] = {}
    for index, step in enumerate(steps):
        while wanted and wanted[0][0] <= index + _LEAD:
            when, value = wanted[0]
            if value not in cache.slots:
                if not cache.admit(value, when):
                    break
                assembler.fetch(cache.register(value), value)
            wanted.popleft()
        variables = [each for each in dict.fromkeys(step.operands) if isinstance(each, Variable)]
        free.extend(own[each] for each in variables if last[each] == index)
        own |= {each: free.popleft() for each in variables if each not in own}
        assembler.write(step, [own.get(each) or cache.use(each) for each in step.in_registers])
    return assembler.code
