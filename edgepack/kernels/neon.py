"""The micro-kernel of `tile` in AArch64 and ARMv7 assembly, wrapped in LLVM IR that TVM inlines."""

import hashlib
from collections.abc import Iterator
from functools import cache
from typing import ClassVar

from edgepack.hardware.core import Core
from edgepack.kernels.instruction import Code, Instruction, Register, Unit, instructions, lines
from edgepack.kernels.tile import UNROLL, A, Tile, TileWriter


def _access(
    text: str, unit: Unit, data: list[Register], pointer: Register, step: Register | None, moves: bool = True
) -> Instruction:
    address, moved = (pointer, step) if step else (pointer,), (pointer,) * moves
    if unit is Unit.LOAD:
        return Instruction(text, unit, address, (*data, *moved))
    return Instruction(text, unit, (*data, *address), moved)


class _AArch64(TileWriter):
    OPERATIONS: ClassVar = {
        "zero": "movi {}.4s, #0",
        "broadcast": "dup {0}.4s, w{1.number}",
        **{name: "f" + name + " {}.4s, {}.4s, {}.4s" for name in ("add", "max", "min")},
        "multiply": "fmul {}.4s, {}.4s, {element}",
        "multiply_add": "fmla {}.4s, {}.4s, {element}",
        "xor": "eor {}.16b, {}.16b, {}.16b",
        "count": "cnt {}.16b, {}.16b",
        "add_pairs": "uadalp {}.8h, {}.16b",
    }
    VECTOR, CHUNK = "v", 4
    SCALARS = tuple(Register("x", number) for number in range(9, 14))

    def can_index(self) -> bool:
        size = self.tile.dtype.word_bytes
        reach = size * ((self.tile.rows - 1) * self.tile.lda + 2 * UNROLL)
        return reach < 1 << 16 if size * self.tile.lda % 16 == 0 else reach < 256

    def load_indexed(self, target: Register, offset: int) -> Instruction:
        text = f"{'ldur' if offset % 16 else 'ldr'} q{target.number}, [{A}, #{offset}]"
        return _access(text, Unit.LOAD, [target], A, None, moves=False)

    def constant(self, target: Register, value: int) -> Iterator[Instruction]:
        low, high = value & 0xFFFF, value >> 16 & 0xFFFF
        yield Instruction(
            f"mov {target}, #{low if value >= 0 else low - 0x10000}", Unit.INTEGER, (), (target,)
        )
        if high != (0 if value >= 0 else 0xFFFF):
            yield Instruction(f"movk {target}, #{high}, lsl #16", Unit.INTEGER, (target,), (target,))

    def immediate(self, size: int) -> int:
        return size & 0xFFF or min(size, 0xFFF000)

    def element(self, register: Register, lane: int) -> str:
        return f"{register}.s[{lane}]"

    def load_many(self, targets: list[Register], pointer: Register, advance: bool) -> Instruction:
        text = self.transfer(Unit.LOAD, targets, pointer, None).text
        return _access(
            text if advance else text.rpartition(",")[0], Unit.LOAD, targets, pointer, None, advance
        )

    def transfer(
        self, unit: Unit, data: list[Register], pointer: Register, step: Register | None
    ) -> Instruction:
        names, name = ", ".join(f"{each}.4s" for each in data), "ld1" if unit is Unit.LOAD else "st1"
        text = f"{name} {{{names}}}, [{pointer}], {step or f'#{16 * len(data)}'}"
        return _access(text, unit, data, pointer, step)

    def load_word(self, target: Register, step: Register | None) -> Instruction:
        return _access(f"ld1r {{{target}.8h}}, [{A}], {step or '#2'}", Unit.LOAD, [target], A, step)


def _halves(vectors: list[Register]) -> str:
    return f"{{d{2 * vectors[0].number}-d{2 * vectors[-1].number + 1}}}"


def _post_increment(pointer: Register, step: Register | None) -> str:
    return f"[{pointer}], {step}" if step else f"[{pointer}]!"


class _ARMv7(TileWriter):
    OPERATIONS: ClassVar = {
        "zero": "vmov.i32 {}, #0",
        "broadcast": "vdup.32 {}, {}",
        **{name: "v" + name + ".f32 {}, {}, {}" for name in ("add", "max", "min")},
        "multiply": "vmul.f32 {}, {}, {element}",
        "multiply_add": "vmla.f32 {}, {}, {element}",
        "xor": "veor {}, {}, {}",
        "count": "vcnt.8 {}, {}",
        "add_pairs": "vpadal.u8 {}, {}",
    }
    VECTOR, CHUNK = "q", 2
    SCALARS = tuple(Register("r", number) for number in (12, 10, 8, 6, 5))

    def constant(self, target: Register, value: int) -> Iterator[Instruction]:
        yield Instruction(f"movw {target}, #{value & 0xFFFF}", Unit.INTEGER, (), (target,))
        if value >> 16:
            yield Instruction(f"movt {target}, #{value >> 16 & 0xFFFF}", Unit.INTEGER, (target,), (target,))

    def immediate(self, size: int) -> int:
        return size & 0xFF << ((size & -size).bit_length() - 1 & ~1)  # eight bits at an even position

    def element(self, register: Register, lane: int) -> str:
        return f"d{2 * register.number + lane // 2}[{lane % 2}]"

    def load_many(self, targets: list[Register], pointer: Register, advance: bool) -> Instruction:
        text = f"vldmia {pointer}{'!' * advance}, {_halves(targets)}"
        return _access(text, Unit.LOAD, targets, pointer, None, advance)

    def transfer(
        self, unit: Unit, data: list[Register], pointer: Register, step: Register | None
    ) -> Instruction:
        text = (
            f"{'vld1' if unit is Unit.LOAD else 'vst1'}.32 {_halves(data)}, {_post_increment(pointer, step)}"
        )
        return _access(text, unit, data, pointer, step)

    def load_word(self, target: Register, step: Register | None) -> Instruction:
        text = f"vld1.16 {{d{2 * target.number}[], d{2 * target.number + 1}[]}}, {_post_increment(A, step)}"
        return _access(text, Unit.LOAD, [target], A, step)


def tile_code(core: Core, tile: Tile) -> Code:
    code = (_AArch64 if core.isa == "aarch64" else _ARMv7)(core, tile).write()
    # LLVM's fix for the A53 does not see the store that ends our assembly.
    return code + [Instruction("nop", Unit.INTEGER)] * core.may_be_a53


@cache
def microkernel(core: Core, tile: Tile) -> tuple[str, str]:
    """The name and LLVM IR of a function of a, w, c and, as far as the tile has them, bias and residual."""
    code = tile_code(core, tile)
    text = "\\0A".join(lines(code))
    digest = hashlib.sha256(repr(tile).encode()).hexdigest()[:12]
    name = f"tile_{tile.rows}x{core.lanes(tile.dtype) * tile.vectors}_{digest}"
    count = 5 if tile.residual else 4 if tile.bias else 3
    written = {register for each in instructions(code) for register in each.writes}
    # A tile claims every vector register: those that a small one could leave to LLVM save no instructions.
    vectors = {Register("v" if core.isa == "aarch64" else "q", i) for i in range(core.registers)}
    clobbers = sorted(each for each in written | vectors if each.bank not in ("$", "flags"))
    constraints = ["=&r"] * count + [str(i) for i in range(count)]
    constraints += [f"~{{{name}}}" for name in (*clobbers, "cc", "memory")]
    pointers = ", ".join(f"ptr %p{i}" for i in range(count))
    return name, (
        f"define internal i32 @{name}({pointers}) alwaysinline {{\n"
        f'  %moved = call {{{", ".join(["ptr"] * count)}}} asm sideeffect "{text}", '
        f'"{",".join(constraints)}"({pointers})\n'
        "  ret i32 0\n}"
    )
