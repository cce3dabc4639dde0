"""What each instruction of a tile says of itself, against its text as Arm's manuals define it."""

import math
import random
import re
from dataclasses import replace

import pytest

from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.core import Core
from edgepack.kernels.gemm import tile_shapes
from edgepack.kernels.instruction import Instruction, Loop, Register, Unit, hoist_loads, instructions
from edgepack.kernels.neon import microkernel, tile_code
from edgepack.kernels.tile import Tile
from edgepack.util.dtype import BIT

MNEMONICS = {
    Unit.MULTIPLY_ADD: "fmla vmla",
    Unit.FLOAT: "fmul fadd fmax fmin vmul vadd vmax vmin",
    Unit.LOGIC: "eor veor movi vmov",
    Unit.BIT_COUNT: "cnt vcnt",
    Unit.PAIRWISE_ADD: "uadalp vpadal",
    Unit.BROADCAST: "dup vdup",
    Unit.LOAD: "ld1 ld1r ldr ldur vld1 vldmia",
    Unit.STORE: "st1 vst1",
    Unit.INTEGER: "mov movk movw movt add sub subs nop",
    Unit.BRANCH: "bne",
}
KEEP_PART_OF_THEIR_TARGET = ("fmla", "vmla", "uadalp", "vpadal", "movk", "movt")
BOARDS = pytest.mark.parametrize("board", ["pi4", "pi3", "odroid", "pi2"])


def named(text, isa):
    """The registers in the text, in order, each by the name of the whole register."""
    for bank, first, last in re.findall(r"(?<![\w.#])([vqdxwr$])(\d+)(?:-d(\d+))?", text):
        if bank == "d":
            yield from (f"q{half // 2}" for half in range(int(first), int(last or first) + 1))
        else:
            yield ({"q": "v", "w": "x"}.get(bank, bank) if isa == "aarch64" else bank) + first


def parsed(text, isa):
    """The unit, and what is read and written."""
    mnemonic, registers = re.match(r"\w+", text)[0], list(named(text, isa))
    unit = next(unit for unit, names in MNEMONICS.items() if mnemonic in names.split())
    if unit in (Unit.LOAD, Unit.STORE):
        data = {name for name in registers if name[0] in "vq"}
        address = [name for name in registers if name not in data]
        moved = {address[0]} if re.search(r"!|\], [#xr]", text) else set()
        return (unit, {*address}, data | moved) if unit is Unit.LOAD else (unit, {*registers}, moved)
    reads = registers[mnemonic not in KEEP_PART_OF_THEIR_TARGET :] + ["flags0"] * (mnemonic == "bne")
    return unit, {*reads}, {*registers[:1], *["flags0"] * (mnemonic == "subs")}


def tiles(core):
    rng = random.Random(0)
    for rows, vectors in tile_shapes(core):
        taps = rng.choice([(), ((3, 70_000),), ((2, 96), (3, 5))])
        tile = Tile(
            rows,
            vectors,
            rng.choice([3, 18, 70]),
            taps,
            rng.choice([3, 8, 70_001]),
            rng.choice([4 * vectors, 40]),
        )
        bounds = rng.choice([(None, None), (0.0, None), (-0.3, 6.0)])
        yield replace(
            tile, bias=bool(taps), residual=rng.random() < 0.5, bounds=bounds, skip=rng.randrange(2)
        )
        if rows <= 2 and vectors <= 4:
            yield replace(tile, dtype=BIT)


def executed(code, unit):
    return sum(
        each.count * executed(each.body, unit) if isinstance(each, Loop) else each.unit is unit
        for each in code
    )


@BOARDS
def test_units_reads_and_writes_are_those_of_the_text(board):
    core, seen = Core.of(load_profile(board)), set()
    for each in {each for tile in tiles(core) for each in instructions(tile_code(core, tile))}:
        said = each.unit, {*map(str, each.reads)}, {*map(str, each.writes)}
        assert said == parsed(each.text, core.isa), each.text
        seen.add(each.unit)
    assert seen == set(Unit)


@BOARDS
def test_loops_state_their_counts_and_llvm_learns_of_every_register(board):
    core = Core.of(load_profile(board))
    for tile in tiles(core):
        code, sums = tile_code(core, tile), tile.rows * tile.vectors
        steps = tile.run * math.prod(count for count, _ in tile.taps)
        if tile.dtype == BIT:
            assert executed(code, Unit.BIT_COUNT) == sums * steps
        else:
            assert executed(code, Unit.MULTIPLY_ADD) == sums * (steps - (not tile.bias and not tile.residual))
        text, constraints = re.search(r'sideeffect "(.*)", "(.*)"', microkernel(core, tile)[1]).groups()
        used = {name for name in named(text, core.isa) if name[0] != "$"}
        assert used <= set(re.findall(r"~\{(\w+)\}", constraints))


def test_a_load_rises_to_the_last_use_of_its_target_and_stays_behind_its_stream():
    a, b, c, total, pointer, other = (Register("v", number) for number in range(6))
    use_a, use_b = (Instruction("", Unit.MULTIPLY_ADD, (total, each), (total,)) for each in (a, b))
    load_a, load_c = (Instruction("", Unit.LOAD, (pointer,), (each,)) for each in (a, c))
    free = Instruction("", Unit.LOAD, (other,), (c,))
    assert hoist_loads([use_a, use_b, load_a, load_c]) == [use_a, load_a, load_c, use_b]
    assert hoist_loads([use_a, use_b, free]) == [free, use_a, use_b]
