"""The micro-kernel of `tile` in AArch64 and ARMv7 assembly: its cycles, and LLVM IR that TVM inlines."""

import hashlib
from collections import Counter
from dataclasses import replace
from functools import cache
from typing import ClassVar

from edgepack.hardware.core import Core
from edgepack.hardware.pipeline import core_table, loop_cycles
from edgepack.kernels.codegen.instruction import Code, decoded, lines, scheduled
from edgepack.kernels.gemm.tile import Tile, scheme_of
from edgepack.kernels.gemm.tile_ending import write_ending
from edgepack.kernels.gemm.tile_writer import HEAD, UNROLL, TileWriter
from edgepack.util.dtype import BIT

CALL_CYCLES = 6
"""It takes this long to work out a tile's pointers, and to go round the loop that it is in."""


class _AArch64(TileWriter):
    OPERATIONS: ClassVar = {
        "zero": "movi v{}.4s, #0",
        "copy": "mov v{}.16b, v{}.16b",
        "broadcast": "dup v{}.4s, w{}",
        **{name: "f" + name + " v{}.4s, v{}.4s, v{}.4s" for name in ("add", "max", "min")},
        "multiply": "fmul v{}.4s, v{}.4s, {element}",
        "multiply_add": "fmla v{}.4s, v{}.4s, {element}",
        "long": "smull v{}.4s, v{}.4h, {element}",
        "long_add": "smlal v{}.4s, v{}.4h, {element}",
        "long_add_high": "smlal2 v{}.4s, v{}.8h, {element}",
        "dot": "sdot v{}.4s, v{}.16b, v{}.4b[{lane}]",
        "bytes": "smull v{}.8h, v{}.8b, v{}.8b",
        "bytes_add": "smlal v{}.8h, v{}.8b, v{}.8b",
        "bytes_high": "smull2 v{}.8h, v{}.16b, v{}.16b",
        "bytes_add_high": "smlal2 v{}.8h, v{}.16b, v{}.16b",
        "swap_pairs": "rev32 v{}.8h, v{}.8h",
        "swap_words": "rev64 v{}.4s, v{}.4s",
        "double_words": "zip1 v{0}.4s, v{0}.4s, v{0}.4s",
        "widen_pairs": "saddlp v{}.4s, v{}.8h",
        "add_signed_pairs": "sadalp v{}.4s, v{}.8h",
        "add_integers": "add v{}.4s, v{}.4s, v{}.4s",
        "to_float": "scvtf v{}.4s, v{}.4s",
        "scale": "fmul v{}.4s, v{}.4s, v{}.4s",
        "shift_left": "sqshl v{}.4s, v{}.4s, #{bits}",
        "high_half": "sqrdmulh v{}.4s, v{}.4s, v{}.4s",
        "high_half_by_lane": "sqrdmulh v{}.8h, v{}.8h, {element}",
        "narrow": "sqxtn v{}.4h, v{}.4s",
        "narrow_high": "sqxtn2 v{}.8h, v{}.4s",
        "widen_bytes": "shll v{}.8h, v{}.8b, #8",
        "add_saturating": "sqadd v{}.8h, v{}.8h, v{}.8h",
        "spread": "dup v{}.8h, {element}",
        "round": "sqrshrn v{}.8b, v{}.8h, #{bits}",
        "round_high": "sqrshrn2 v{}.16b, v{}.8h, #{bits}",
        "bytes_of": "movi v{}.16b, #{value}",
        "at_least": "smax v{}.16b, v{}.16b, v{}.16b",
        "at_most": "smin v{}.16b, v{}.16b, v{}.16b",
        "xor": "eor v{}.16b, v{}.16b, v{}.16b",
        "count": "cnt v{}.16b, v{}.16b",
        "add_pairs": "uadalp v{}.8h, v{}.16b",
        "add_bytes": "add v{}.16b, v{}.16b, v{}.16b",
        "sum_bytes": "uaddlp v{}.8h, v{}.16b",
        "add_counts": "add v{}.8h, v{}.8h, v{}.8h",
    }
    POINTERS = ("x0", "x1", "x2", "x3", "x4", "x6", "x5")
    SCALARS = ("x9", "x10", "x11", "x12", "x13")
    SPARES = ("x14", "x15", "x16", "x17")
    HALF = 1
    CHUNK = 4

    def can_index(self) -> bool:
        rows = (self.tile.rows - 1) * self.pitch
        return rows + 12 * UNROLL < 1 << 15 if self.pitch % 16 == 0 else rows + 4 * min(self.steps, 48) < 240

    def load_at(self, target: int, pointer: str, offset: int) -> None:
        self.code.append(f"ldr q{target}, [{pointer}, #{offset}]")

    def move_bytes(self, verb: str, data: int, start: int, size: int, pointer: str, step: str | None) -> None:
        part = f"{{v{data}.s}}[{start // 4}]" if size == 4 else f"{{v{data}.{size}b}}"
        self.code.append(f"{verb}1 {part}, [{pointer}], {step or f'#{size}'}")

    def constant(self, target: str, value: int) -> None:
        low, high = value & 0xFFFF, value >> 16 & 0xFFFF
        self.code.append(f"mov {target}, #{low if value >= 0 else low - 0x10000}")
        if high != (0 if value >= 0 else 0xFFFF):
            self.code.append(f"movk {target}, #{high}, lsl #16")

    def immediate(self, size: int) -> int:
        return size & 0xFFF or min(size, 0xFFF000)

    def element(self, register: int, lane: int, size: int) -> str:
        return f"v{register}.{'s' if size == 4 else 'h'}[{lane}]"

    def prefetch(self, pointer: str, offset: int, level: int = 1) -> None:
        if 0 <= offset < 1 << 15:
            kind = "st" if pointer == self.c else "ld"
            self.code.append(f"prfm p{kind}l{level}keep, [{pointer}, #{offset & -8}]")

    def load_many(self, targets: range, pointer: str, advance: bool) -> None:
        self.code.append(
            f"ld1 {_vectors(targets)}, [{pointer}]" + (f", #{16 * len(targets)}" if advance else "")
        )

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
        "long": "vmull.s16 q{0}, d{low[1]}, {element}",
        "long_add": "vmlal.s16 q{0}, d{low[1]}, {element}",
        "long_add_high": "vmlal.s16 q{0}, d{high[1]}, {element}",
        "dot": "vsdot.s8 q{}, q{}, {element}",
        "bytes": "vmull.s8 q{0}, d{low[1]}, d{low[2]}",
        "bytes_add": "vmlal.s8 q{0}, d{low[1]}, d{low[2]}",
        "bytes_high": "vmull.s8 q{0}, d{high[1]}, d{high[2]}",
        "bytes_add_high": "vmlal.s8 q{0}, d{high[1]}, d{high[2]}",
        "swap_pairs": "vrev32.16 q{}, q{}",
        "swap_words": "vrev64.32 q{}, q{}",
        "double_words": "vdup.32 d{high[0]}, d{low[0]}[1]; vdup.32 d{low[0]}, d{low[0]}[0]",
        "widen_pairs": "vpaddl.s16 q{}, q{}",
        "add_signed_pairs": "vpadal.s16 q{}, q{}",
        "add_integers": "vadd.i32 q{}, q{}, q{}",
        "to_float": "vcvt.f32.s32 q{}, q{}",
        "scale": "vmul.f32 q{}, q{}, q{}",
        "shift_left": "vqshl.s32 q{}, q{}, #{bits}",
        "high_half": "vqrdmulh.s32 q{}, q{}, q{}",
        "high_half_by_lane": "vqrdmulh.s16 q{}, q{}, {element}",
        "narrow": "vqmovn.s32 d{low[0]}, q{1}",
        "narrow_high": "vqmovn.s32 d{high[0]}, q{1}",
        "widen_bytes": "vshll.i8 q{0}, d{low[1]}, #8",
        "add_saturating": "vqadd.s16 q{}, q{}, q{}",
        "spread": "vdup.16 q{}, {element}",
        "round": "vqrshrn.s16 d{low[0]}, q{1}, #{bits}",
        "round_high": "vqrshrn.s16 d{high[0]}, q{1}, #{bits}",
        "bytes_of": "vmov.i8 q{}, #{value}",
        "at_least": "vmax.s8 q{}, q{}, q{}",
        "at_most": "vmin.s8 q{}, q{}, q{}",
        "xor": "veor q{}, q{}, q{}",
        "count": "vcnt.8 q{}, q{}",
        "add_pairs": "vpadal.u8 q{}, q{}",
        "add_bytes": "vadd.i8 q{}, q{}, q{}",
        "sum_bytes": "vpaddl.u8 q{}, q{}",
        "add_counts": "vadd.i16 q{}, q{}, q{}",
    }
    POINTERS = ("r0", "r1", "r2", "r3", "r4", "r9", "r5")
    SCALARS = ("r12", "r10", "r8", "r6", "r7")
    SPARES = ("lr",)
    HALF = 2
    CHUNK = 2

    def load_at(self, target: int, pointer: str, offset: int) -> None:
        self.code += [f"vldr d{2 * target + half}, [{pointer}, #{offset + 8 * half}]" for half in range(2)]

    def move_bytes(self, verb: str, data: int, start: int, size: int, pointer: str, step: str | None) -> None:
        low = 2 * data + start // 8
        part = {4: f"d{low}[0]", 8: f"d{low}", 16: f"d{low}, d{low + 1}"}[size]
        self.code.append(f"v{verb}1.32 {{{part}}}, [{pointer}]{f', {step}' if step else '!'}")

    def constant(self, target: str, value: int) -> None:
        self.code.append(f"movw {target}, #{value & 0xFFFF}")
        if value >> 16:
            self.code.append(f"movt {target}, #{value >> 16 & 0xFFFF}")

    def immediate(self, size: int) -> int:
        return size & 0xFF << ((size & -size).bit_length() - 1 & ~1)  # eight bits at an even position

    def element(self, register: int, lane: int, size: int) -> str:
        return f"d{2 * register + lane * size // 8}[{lane % (8 // size)}]"

    def prefetch(self, pointer: str, offset: int, level: int = 1) -> None:
        if 0 <= offset < 1 << 12:
            self.code.append(f"pld [{pointer}, #{offset}]")

    def load_many(self, targets: range, pointer: str, advance: bool) -> None:
        self.code.append(f"vldmia {pointer}{'!' if advance else ''}, {_halves(targets)}")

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


def _written(core: Core, tile: Tile) -> Code:
    writer = _writer(core, tile)
    writer.write()
    write_ending(writer)
    return writer.code


def tile_code(core: Core, tile: Tile) -> Code:
    # LLVM's fix for the A53 does not see the store that ends our assembly.
    return scheduled(core, _written(core, tile)) + (["nop"] if core.may_be_a53 else [])


def _cycles(core: Core, code: Code) -> float:
    return loop_cycles(core_table(core.name), decoded(core, scheduled(core, code)))


def _busy_cycles(core: Core, tile: Tile) -> float:
    """Return the cycles of the pipe that has most to do in the tile."""
    table, busy = core_table(core.name), Counter[str]()
    for (unit, size), count in Counter((x.unit, x.size) for x in decoded(core, _written(core, tile))).items():
        pipes = (table.units.get(unit) or table.units["long_multiply"]).pipes
        busy.update({pipe: count * cycles * max(size, table.narrowest) for pipe, cycles in pipes.items()})
    return max(busy.values())


@cache
def _step_cycles(core: Core, short: Tile) -> tuple[float, float]:
    """Return the cycles of one step in the loop, and those that a plain tile takes beyond its steps."""
    loop, steps = _writer(core, replace(short, run=1024, streamed=True)), 2 if short.dtype == BIT else 8
    if short.dtype == BIT:
        loop.binary_steps(steps)
    else:
        loop.multiply_steps(range(HEAD, HEAD + steps), loop.steps)
    step = _cycles(core, loop.code) / steps
    return step, max(0, _cycles(core, _written(core, short)) - loop.scheme.steps(short.run) * step)


@cache
def _added_cycles(core: Core, short: Tile, plain: Tile) -> float:
    return 0 if short == plain else _busy_cycles(core, short) - _busy_cycles(core, plain)


def tile_cycles(core: Core, tile: Tile) -> float:
    """Return a tile's cycles with its data in L1, extended from two short pieces run through the pipeline."""
    table, scheme = core_table(core.name), scheme_of(core, tile.dtype)
    plain = Tile(
        tile.rows,
        tile.vectors,
        core.lanes(tile.dtype) if tile.dtype != BIT else 4,
        (),
        64,
        64,
        dtype=tile.dtype,
        narrow=tile.narrow,
    )
    low, high = (None if bound is None else 0.0 for bound in tile.bounds)
    bias = tile.bias or bool(tile.taps and not tile.is_integer)
    short = replace(plain, bias=bias, residual=tile.residual, bounds=(low, high), rounding=tile.rounding)
    step, ends = _step_cycles(core, plain)
    # Each run but the last ends without stores. Out of order, those only take the vector pipes' time.
    pipes = table.units["vector_store"].pipes
    stores = tile.rows * tile.vectors * (pipes.get("vector", 0) if table.window else max(pipes.values()))
    steps = scheme.steps(tile.run)
    again = (tile.runs - 1) * max(0, ends - stores)
    return CALL_CYCLES + tile.runs * steps * step + ends + again + _added_cycles(core, short, plain)


@cache
def microkernel(core: Core, tile: Tile) -> tuple[str, str]:
    """Return the name and LLVM IR of a function of the writer's `pointers`."""
    prefix = f"tile_{tile.rows}x{core.sum_lanes(tile.dtype) * tile.vectors}"
    return inline_assembly(core, prefix, tile_code(core, tile), _writer(core, tile).pointers)


def inline_assembly(core: Core, prefix: str, code: Code, given: list[str]) -> tuple[str, str]:
    """Return the name and LLVM IR of a function that runs the code, with arguments in `given` registers."""
    text = "\\0A".join(lines(code))
    name = f"{prefix}_{hashlib.sha256(f'{given}{text}'.encode()).hexdigest()[:12]}"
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
