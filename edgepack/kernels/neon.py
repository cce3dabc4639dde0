"""The micro-kernel of `tile` in AArch64 and ARMv7 assembly: its cycles, and LLVM IR that TVM inlines."""

import hashlib
from functools import cache
from typing import ClassVar

from edgepack.hardware.core import Core
from edgepack.hardware.pipeline import Unit, core_table, loop_cycles
from edgepack.kernels.instruction import Code, decoded, lines, scheduled
from edgepack.kernels.tile import HEAD, UNROLL, Tile, TileWriter
from edgepack.util.dtype import BIT, DType

_CALL_CYCLES = 6
"""To work out a tile's pointers, and go round the loop that it is in."""


class _AArch64(TileWriter):
    OPERATIONS: ClassVar = {
        "zero": "movi v{}.4s, #0",
        "copy": "mov v{}.16b, v{}.16b",
        "broadcast": "dup v{}.4s, w{}",
        **{name: "f" + name + " v{}.4s, v{}.4s, v{}.4s" for name in ("add", "max", "min")},
        "multiply": "fmul v{}.4s, v{}.4s, {element}",
        "multiply_add": "fmla v{}.4s, v{}.4s, {element}",
        "xor": "eor v{}.16b, v{}.16b, v{}.16b",
        "count": "cnt v{}.16b, v{}.16b",
        "add_pairs": "uadalp v{}.8h, v{}.16b",
    }
    POINTERS = ("x0", "x1", "x2", "x3", "x4", "x5")
    SCALARS = ("x9", "x10", "x11", "x12", "x13")
    HALVES = (("x3",), ("x14",), ("x15",), ("x16",), ("x17",))
    CHUNK = 4

    def can_index(self) -> bool:
        rows = (self.tile.rows - 1) * self.pitch
        return (
            rows + 12 * UNROLL < 1 << 15 if self.pitch % 16 == 0 else rows + 4 * min(self.tile.run, 48) < 240
        )

    def load_indexed(self, target: int, offset: int) -> None:
        self.code.append(f"ldr q{target}, [{self.a}, #{offset}]")

    def constant(self, target: str, value: int) -> None:
        low, high = value & 0xFFFF, value >> 16 & 0xFFFF
        self.code.append(f"mov {target}, #{low if value >= 0 else low - 0x10000}")
        if high != (0 if value >= 0 else 0xFFFF):
            self.code.append(f"movk {target}, #{high}, lsl #16")

    def immediate(self, size: int) -> int:
        return size & 0xFFF or min(size, 0xFFF000)

    def element(self, register: int, lane: int) -> str:
        return f"v{register}.s[{lane}]"

    def prefetch(self, pointer: str, offset: int, level: int = 1) -> None:
        if 0 <= offset < 1 << 15:
            kind = "st" if pointer == self.c else "ld"
            self.code.append(f"prfm p{kind}l{level}keep, [{pointer}, #{offset & -8}]")

    def load_many(self, targets: range, pointer: str, advance: bool) -> None:
        self.code.append(f"ld1 {_vectors(targets)}, [{pointer}]" + f", #{16 * len(targets)}" * advance)

    def load_halves(self, target: int, pointer: str, offset: int, step: str | None) -> None:
        (half,) = next(self.halves)
        self.code += [
            f"ldr {half}, [{pointer}, #{offset + 8}]",
            f"ld1 {{v{target}.2s}}, [{pointer}], {step}"
            if step
            else f"ldr d{target}, [{pointer}, #{offset}]",
            f"ins v{target}.d[1], {half}",
        ]

    def transfer(self, verb: str, data: range, pointer: str, step: str | None) -> None:
        self.code.append(f"{verb}1 {_vectors(data)}, [{pointer}], {step or f'#{16 * len(data)}'}")

    def load_word(self, target: int, step: str) -> None:
        self.code.append(f"ld1r {{v{target}.8h}}, [{self.a}], {step}")


def _vectors(registers: range) -> str:
    return "{" + ", ".join(f"v{each}.4s" for each in registers) + "}"


def _halves(registers: range) -> str:
    return "{" + ", ".join(f"d{each}" for each in range(2 * registers.start, 2 * registers.stop)) + "}"


class _ARMv7(TileWriter):
    OPERATIONS: ClassVar = {
        "zero": "vmov.i32 q{}, #0",
        "copy": "vmov q{}, q{}",
        "broadcast": "vdup.32 q{}, r{}",
        **{name: "v" + name + ".f32 q{}, q{}, q{}" for name in ("add", "max", "min")},
        "multiply": "vmul.f32 q{}, q{}, {element}",
        "multiply_add": "vmla.f32 q{}, q{}, {element}",
        "xor": "veor q{}, q{}, q{}",
        "count": "vcnt.8 q{}, q{}",
        "add_pairs": "vpadal.u8 q{}, q{}",
    }
    POINTERS = ("r0", "r1", "r2", "r3", "r4", "r5")
    SCALARS = ("r12", "r10", "r8", "r6", "r7")
    HALVES = (("r3", "r7"), ("r9", "lr"))
    CHUNK = 2

    def constant(self, target: str, value: int) -> None:
        self.code.append(f"movw {target}, #{value & 0xFFFF}")
        if value >> 16:
            self.code.append(f"movt {target}, #{value >> 16 & 0xFFFF}")

    def immediate(self, size: int) -> int:
        return size & 0xFF << ((size & -size).bit_length() - 1 & ~1)  # eight bits at an even position

    def element(self, register: int, lane: int) -> str:
        return f"d{2 * register + lane // 2}[{lane % 2}]"

    def prefetch(self, pointer: str, offset: int, level: int = 1) -> None:
        if 0 <= offset < 1 << 12:
            self.code.append(f"pld [{pointer}, #{offset}]")

    def load_many(self, targets: range, pointer: str, advance: bool) -> None:
        self.code.append(f"vldmia {pointer}{'!' * advance}, {_halves(targets)}")

    def load_halves(self, target: int, pointer: str, offset: int, step: str | None) -> None:
        words, low = next(self.halves), f"d{2 * target}"
        self.code += [
            *(f"ldr {word}, [{pointer}, #{offset + 8 + 4 * i}]" for i, word in enumerate(words)),
            f"vld1.32 {{{low}}}, [{pointer}], {step}" if step else f"vldr {low}, [{pointer}, #{offset}]",
            f"vmov d{2 * target + 1}, {', '.join(words)}",
        ]

    def transfer(self, verb: str, data: range, pointer: str, step: str | None) -> None:
        self.code.append(f"v{verb}1.32 {_halves(data)}, [{pointer}]{f', {step}' if step else '!'}")

    def load_word(self, target: int, step: str) -> None:
        self.code.append(f"vld1.16 {{d{2 * target}[], d{2 * target + 1}[]}}, [{self.a}], {step}")


def _writer(core: Core, tile: Tile) -> TileWriter:
    return (_AArch64 if core.isa == "aarch64" else _ARMv7)(core, tile)


def tile_code(core: Core, tile: Tile) -> Code:
    # LLVM's fix for the A53 does not see the store that ends our assembly.
    return scheduled(core, _writer(core, tile).write()) + ["nop"] * core.may_be_a53


@cache
def _shape_cycles(core: Core, rows: int, vectors: int, dtype: DType) -> tuple[float, float]:
    """Of one step in the loop, and what a tile without bias or activation takes beyond its steps."""

    def cycles(code: Code) -> float:
        return loop_cycles(core_table(core.name), decoded(core, scheduled(core, code)))

    steps = 2 if dtype == BIT else 8
    loop = _writer(core, Tile(rows, vectors, 1024, (), 64, 64, dtype=dtype))
    if dtype == BIT:
        loop.binary_steps(steps)
    else:
        loop.float_steps(range(HEAD, HEAD + steps), 1024)
    step, short = cycles(loop.code) / steps, Tile(rows, vectors, steps // 2, (), 64, 64, dtype=dtype)
    return step, max(0, cycles(_writer(core, short).write()) - short.run * step)


def tile_cycles(core: Core, tile: Tile) -> float:
    """With its data in L1. Two short pieces of each shape go through the pipeline, and the rest is added."""
    table, sums = core_table(core.name), tile.rows * tile.vectors
    step, ends = _shape_cycles(core, tile.rows, tile.vectors, tile.dtype)

    def each_sum(unit: Unit, hidden: bool = bool(table.window)) -> float:
        """Out of order, only the floating-point instructions take the multiplies' time."""
        return 0 if hidden else sums * max(table.units[unit].pipes.values())

    floats = tile.residual + sum(bound is not None for bound in tile.bounds)
    finish = floats * each_sum("float", False) + tile.residual * each_sum("vector_load")
    start = (tile.bias or bool(tile.taps)) * each_sum("simple")
    again = (tile.runs - 1) * max(0, ends - each_sum("vector_store"))
    return _CALL_CYCLES + start + tile.depth * step + ends + again + finish


@cache
def microkernel(core: Core, tile: Tile) -> tuple[str, str]:
    """The name and LLVM IR of a function of the writer's `pointers`."""
    code, given = tile_code(core, tile), _writer(core, tile).pointers
    text = "\\0A".join(lines(code))
    digest = hashlib.sha256(repr(tile).encode()).hexdigest()[:12]
    name = f"tile_{tile.rows}x{core.lanes(tile.dtype) * tile.vectors}_{digest}"
    general, vector = ("x", "v") if core.isa == "aarch64" else ("r", "q")
    written = {str(register) for each in decoded(core, code) for register in each.writes}
    scalars = {general + each[1:] if each[0] == "r" else each for each in written if each[0] in "rl"}
    # A tile claims every vector register: those that a small one could leave to LLVM save no instructions.
    clobbers = [*sorted(scalars - {*given}), *(f"{vector}{i}" for i in range(core.registers)), "cc", "memory"]
    constraints = [f"={{{each}}}" for each in given] + [str(i) for i in range(len(given))]
    constraints += [f"~{{{each}}}" for each in clobbers]
    pointers = ", ".join(f"ptr %p{i}" for i in range(len(given)))
    return name, (
        f"define internal i32 @{name}({pointers}) alwaysinline {{\n"
        f'  %moved = call {{{", ".join(["ptr"] * len(given))}}} asm sideeffect "{text}", '
        f'"{",".join(constraints)}"({pointers})\n'
        "  ret i32 0\n}"
    )
