"""The micro-kernel of `tile` in AArch64 and ARMv7 assembly, wrapped in LLVM IR that TVM inlines."""

import hashlib
from functools import cache

from edgepack.hardware.core import Core
from edgepack.kernels.tile import UNROLL, Tile, TileWriter


class _AArch64(TileWriter):
    STRIDE, BACK, COUNTERS, CHUNK = "x9", "x10", ("x11", "x12", "x13"), 4

    def can_index(self) -> bool:
        reach = 4 * ((self.tile.rows - 1) * self.tile.lda + 2 * UNROLL)
        return reach < 1 << 16 if self.tile.lda % 4 == 0 else reach < 256

    def load_indexed(self, register: int, offset: int) -> str:
        return f"{'ldur' if offset % 16 else 'ldr'} q{register}, [$0, #{offset}]"

    def constant(self, register: str, value: int) -> None:
        low, high = value & 0xFFFF, value >> 16 & 0xFFFF
        self.lines.append(f"mov {register}, #{low if value >= 0 else low - 0x10000}")
        if high != (0 if value >= 0 else 0xFFFF):
            self.lines.append(f"movk {register}, #{high}, lsl #16")

    def add(self, register: str, value: int) -> None:
        size = abs(value)
        while size:
            part = size & 0xFFF or min(size, 0xFFF000)
            self.lines.append(f"{'add' if value > 0 else 'sub'} {register}, {register}, #{part}")
            size -= part

    def fill(self, register: int, bits: int) -> None:
        if bits:
            self.constant(self.BACK, bits)
        self.lines.append(f"dup v{register}.4s, w10" if bits else f"movi v{register}.4s, #0")

    def arithmetic(self, operation: str, target: int, other: int) -> str:
        return f"f{operation} v{target}.4s, v{target}.4s, v{other}.4s"

    def multiply(self, target: int, weights: int, inputs: int, lane: int, fresh: bool) -> str:
        return f"{'fmul' if fresh else 'fmla'} v{target}.4s, v{weights}.4s, v{inputs}.s[{lane}]"

    def load_many(self, first: int, count: int, pointer: str, advance: bool) -> str:
        text = self.transfer("ld", first, count, pointer, None)
        return text if advance else text.rpartition(",")[0]

    def transfer(self, direction: str, first: int, count: int, pointer: str, step: str | None) -> str:
        registers = ", ".join(f"v{first + i}.4s" for i in range(count))
        return f"{direction}1 {{{registers}}}, [{pointer}], {step or f'#{16 * count}'}"

    def load_word(self, register: int, step: str | None) -> str:
        return f"ld1r {{v{register}.8h}}, [$0], {step or '#2'}"

    def count_bits(self, target: int, weights: int, inputs: int, temporary: int) -> list[str]:
        t = f"v{temporary}.16b"
        return [f"eor {t}, v{weights}.16b, v{inputs}.16b", f"cnt {t}, {t}", f"uadalp v{target}.8h, {t}"]


class _ARMv7(TileWriter):
    STRIDE, BACK, COUNTERS, CHUNK = "r12", "r10", ("r8", "r6", "r5"), 2

    def constant(self, register: str, value: int) -> None:
        self.lines.append(f"movw {register}, #{value & 0xFFFF}")
        if value >> 16:
            self.lines.append(f"movt {register}, #{value >> 16 & 0xFFFF}")

    def add(self, register: str, value: int) -> None:
        size = abs(value)
        while size:  # an immediate is eight bits at an even position
            part = size & 0xFF << ((size & -size).bit_length() - 1 & ~1)
            self.lines.append(f"{'add' if value > 0 else 'sub'} {register}, {register}, #{part}")
            size -= part

    def fill(self, register: int, bits: int) -> None:
        if bits:
            self.constant(self.BACK, bits)
        self.lines.append(f"vdup.32 q{register}, {self.BACK}" if bits else f"vmov.i32 q{register}, #0")

    def arithmetic(self, operation: str, target: int, other: int) -> str:
        return f"v{operation}.f32 q{target}, q{target}, q{other}"

    def multiply(self, target: int, weights: int, inputs: int, lane: int, fresh: bool) -> str:
        return (
            f"{'vmul' if fresh else 'vmla'}.f32 q{target}, q{weights}, d{2 * inputs + lane // 2}[{lane % 2}]"
        )

    def load_many(self, first: int, count: int, pointer: str, advance: bool) -> str:
        return f"vldmia {pointer}{'!' * advance}, {{d{2 * first}-d{2 * (first + count) - 1}}}"

    def transfer(self, direction: str, first: int, count: int, pointer: str, step: str | None) -> str:
        registers = f"{{d{2 * first}-d{2 * (first + count) - 1}}}"
        return f"v{direction}1.32 {registers}, [{pointer}]{f', {step}' if step else '!'}"

    def load_word(self, register: int, step: str | None) -> str:
        return f"vld1.16 {{d{2 * register}[], d{2 * register + 1}[]}}, [$0]{f', {step}' if step else '!'}"

    def count_bits(self, target: int, weights: int, inputs: int, temporary: int) -> list[str]:
        t = f"q{temporary}"
        return [f"veor {t}, q{weights}, q{inputs}", f"vcnt.8 {t}, {t}", f"vpadal.u8 q{target}, {t}"]


@cache
def microkernel(core: Core, tile: Tile) -> tuple[str, str]:
    """The name and LLVM IR of a function of a, w, c and, as far as the tile has them, bias and residual."""
    writer = (_AArch64 if core.isa == "aarch64" else _ARMv7)(core, tile)
    # LLVM's fix for the A53 does not see the store that ends our assembly.
    text = "\\0A".join(writer.write() + ["nop"] * core.may_be_a53)
    name = f"tile_{tile.rows}x{4 * tile.vectors}_{hashlib.sha256(repr(tile).encode()).hexdigest()[:12]}"
    count = 5 if tile.residual else 4 if tile.bias else 3
    scalars = [writer.STRIDE, writer.BACK, *writer.COUNTERS]
    clobbers = [register for register in scalars if f"{register}," in text]
    clobbers += [f"{'v' if core.isa == 'aarch64' else 'q'}{i}" for i in range(core.registers)]
    constraints = ["=&r"] * count + [str(i) for i in range(count)]
    constraints += [f"~{{{name}}}" for name in (*clobbers, "cc", "memory")]
    pointers = ", ".join(f"ptr %p{i}" for i in range(count))
    return name, (
        f"define internal i32 @{name}({pointers}) alwaysinline {{\n"
        f'  %moved = call {{{", ".join(["ptr"] * count)}}} asm sideeffect "{text}", '
        f'"{",".join(constraints)}"({pointers})\n'
        "  ret i32 0\n}"
    )
