"""Decoding and the pipelines, against loops whose cycles are published or follow from a core's peak."""

from typing import get_args

import pytest

from edgepack.hardware.decoding import decode, parse
from edgepack.hardware.pipeline import Instruction, Unit, core_table, core_tables, cycles, loop_cycles


def fmas(count, size=1):
    return [Instruction("multiply_add", ("a", "b", n), (n,), size) for n in range(count)]


@pytest.mark.parametrize(
    ("core", "each", "through_accumulator"),
    [
        ("cortex-a7", 4, 4),
        ("cortex-a15", 1, 4),
        ("cortex-a53", 1, 4),
        ("cortex-a72", 1, 3),
        ("cortex-a76", 0.5, 2),
    ],
)
def test_independent_multiply_adds_reach_the_peak_and_a_chain_does_not(core, each, through_accumulator):
    """The cycles are insn_bench's for the 64-bit cores, and MegPeak's and GCC's for the others.

    No source confirms the A15's latency through the accumulator, so that one figure is only held steady.
    """
    table = core_table(core)
    assert set(get_args(Unit)) - set(table.units) <= {"dot"}
    assert loop_cycles(table, fmas(16)) / 16 == pytest.approx(each, rel=0.02)
    assert loop_cycles(table, fmas(1)) == pytest.approx(through_accumulator, rel=0.05)


def test_the_a53_loads_in_halves_at_half_the_cost():
    """gemmlowp's 12x8 kernel: 24 multiply-adds and 5 vectors."""
    work, table = fmas(24), core_table("cortex-a53")
    whole, halves = [], []
    for n in range(5):
        whole += [Instruction("vector_load", ("p",), (f"v{n}",)), *work[4 * n : 4 * n + 4]]
        halves += [
            Instruction("half_load", ("p",), (f"v{n}",)),
            Instruction("insert", (f"x{(n - 1) % 5}", f"v{(n - 1) % 5}"), (f"v{(n - 1) % 5}",)),
            work[4 * n],
            Instruction("load", ("p",), (f"x{n}",)),
            *work[4 * n + 1 : 4 * n + 4],
        ]
    assert [round(loop_cycles(table, body + work[20:])) for body in (whole, halves)] == [34, 29]
    assert loop_cycles(core_table("cortex-a72"), whole + work[20:]) == pytest.approx(24, rel=0.02)


def test_only_a_core_in_order_waits_for_a_load_just_before():
    load, use = [Instruction("vector_load", ("p",), ("a",))], fmas(8)
    assert cycles(core_table("cortex-a53"), use, load) > cycles(core_table("cortex-a53"), use) + 1
    assert cycles(core_table("cortex-a72"), use, load) == 8


def test_integer_pairs_overlap_on_the_a72_and_not_on_the_a53():
    body = []
    for step in (0, 1, 2):
        unit = "pair_add" if step == 2 else "long_multiply"
        for n in range(8):
            reads, writes = [("a",), ("a", f"t{n}"), (f"t{n}", n)][step], (n if step == 2 else f"t{n}",)
            body.append(Instruction(unit, reads, writes))
    per_cycle = [8 * 16 / loop_cycles(core_table(core), body) for core in ("cortex-a53", "cortex-a72")]
    # gemmlowp measured 6.2 on the A57, with loads.
    assert per_cycle[0] == pytest.approx(4)
    assert 6.2 < per_cycle[1] <= 8


TABLE = "{v28.16b, v29.16b, v30.16b, v31.16b}"


@pytest.mark.parametrize(
    ("core", "line", "each", "latency"),
    [
        ("cortex-a72", f"tbl v#.16b, {TABLE}, v#.16b", 7, 16),
        ("cortex-a72", "tbl v#.16b, {v31.16b}, v#.16b", 1.5, 6),
        ("cortex-a53", f"tbl v#.16b, {TABLE}, v#.16b", 4, 5),
        ("cortex-a53", f"tbx v#.16b, {TABLE}, v#.16b", 5, 6),
        ("cortex-a76", f"tbl v#.16b, {TABLE}, v#.16b", 1.5, 4),
        ("cortex-a76", f"tbx v#.16b, {TABLE}, v#.16b", 2.5, 6),
        ("cortex-a76", "str q#, [x0]", 3, 3),
        *((f"cortex-{core}", "sqrshrn v#.8b, v#.8h, 2", 1, 4) for core in ("a72", "a76")),
        *((f"cortex-{core}", "sqshl v#.4s, v#.4s, 2", 1, 4) for core in ("a53", "a72", "a76")),
        ("cortex-a76", "shl v#.4s, v#.4s, 2", 1, 2),
    ],
)
def test_rates_and_latencies_are_those_that_insn_bench_measured(core, line, each, latency):
    """Its results for an LX2160A, a Raspberry Pi 3 and a Graviton2."""
    apart = [parse(line.replace("#", str(n)), "a64") for n in range(16)]
    assert loop_cycles(core_table(core), apart * 8) / 128 == pytest.approx(each, rel=0.05)
    assert loop_cycles(core_table(core), apart[:1] * 128) / 128 == pytest.approx(latency, rel=0.05)


def test_a_core_without_a_table_takes_the_nearest():
    assert core_table("cortex-a55") is core_tables()["cortex-a53"]


@pytest.mark.parametrize(
    ("instruction_set", "code", "unit", "reads", "writes", "size"),
    [
        ("a64", "2010a24f", "multiply_add", "v0 v1 v2", "v0", 1),  # fmla v0.4s, v1.4s, v2.s[1]
        ("a64", "200c424e", "multiply_add", "v0 v1 v2", "v0", 1),  # fmla v0.8h, v1.8h, v2.8h
        ("a64", "2094824e", "dot", "v0 v1 v2", "v0", 1),  # sdot v0.4s, v1.16b, v2.16b
        ("a64", "2080224e", "long_multiply", "v0 v1 v2", "v0", 1),  # smlal2 v0.8h, v1.16b, v2.16b
        ("a64", "2068604e", "pair_add", "v0 v1", "v0", 1),  # sadalp v0.4s, v1.8h
        ("a64", "2028df4c", "vector_load", "r1", "v0 v1 v2 v3", 4),  # ld1 {v0.4s-v3.4s}, [x1], #64
        ("a64", "200440fd", "half_load", "r1", "v0", 1),  # ldr d0, [x1, #8]
        ("a64", "201c184e", "insert", "r1 v0", "v0", 1),  # mov v0.d[1], x1
        ("a64", "400400ad", "vector_store", "r2 v0 v1", "", 2),  # stp q0, q1, [x2]
        ("a64", "00040071", "integer", "r0", "flags r0", 1),  # subs w0, w0, #1
        ("a64", "c1ffff54", "branch", "flags", "", 1),  # b.ne
        ("a64", "208080f9", "prefetch", "r1", "", 1),  # prfm pldl1keep, [x1, #256]
        ("a32", "540d02f2", "multiply_add", "d0 d1 d2 d3 d4 d5", "d0 d1", 1),  # vmla.f32 q0, q1, q2
        ("a32", "8d0a21f4", "vector_load", "r1", "d0 d1", 1),  # vld1.32 {d0, d1}, [r1]!
        ("thumb", "82ef0308", "long_multiply", "d0 d1 d2 d3", "d0 d1", 1),  # vmlal.s8 q0, d2, d3
        ("thumb", "0844", "integer", "r0 r1", "r0", 1),  # add r0, r1
    ],
)
def test_decoding(instruction_set, code, unit, reads, writes, size):
    found = decode(bytes.fromhex(code), instruction_set)
    assert (found.unit, found.size) == (unit, size)
    assert (set(found.reads), set(found.writes)) == (set(reads.split()), set(writes.split()))


@pytest.mark.parametrize(
    ("line", "unit", "size", "accumulates"),
    [
        ("sdot v0.4s, v1.16b, v2.4b[1]", "dot", 1, True),
        ("smull2 v0.8h, v1.16b, v2.16b", "long_multiply", 1, False),
        ("smlal v0.4s, v1.4h, v2.h[7]", "long_multiply", 1, True),
        ("mla v0.8h, v1.8h, v2.h[0]", "multiply", 1, True),
        ("sqrdmulh v0.4s, v1.4s, v2.4s", "high_multiply", 1, False),
        ("sqxtn v0.4h, v1.4s", "saturating_shift", 1, False),
        ("sqrshrn2 v0.16b, v1.8h, #3", "saturating_shift", 1, True),
        ("shll v0.8h, v1.8b, #8", "shift", 1, False),
        ("sqadd v0.8h, v1.8h, v2.8h", "simple", 1, False),
        ("trn2 v0.8h, v1.8h, v2.8h", "permute", 1, False),
        ("tbl v0.16b, {v1.16b, v2.16b, v3.16b, v4.16b}, v5.16b", "lookup", 4, False),
        ("tbx v0.16b, {v1.16b}, v5.16b", "merging_lookup", 1, True),
        ("fcvtl v0.4s, v1.4h", "convert", 1, False),
        ("ld3 {v0.16b, v1.16b, v2.16b}, [x0]", "structure_load", 3, False),
        ("ld4r {v0.4s, v1.4s, v2.4s, v3.4s}, [x0]", "half_load", 4, False),
        ("vmull.s8 q0, d2, d3", "long_multiply", 1, False),
        ("vpadal.s16 q0, q1", "pair_add", 1, True),
        ("vqrdmulh.s32 q0, q1, d4[0]", "high_multiply", 1, False),
        ("vqmovn.s32 d0, q1", "saturating_shift", 1, False),
        ("vqrshrn.s16 d0, q1, #3", "saturating_shift", 1, False),
        ("vtbl.8 d0, {d2, d3}, d4", "lookup", 1, False),
        ("vcvt.f32.f16 q0, d2", "convert", 1, False),
        ("vld4.8 {d0, d1, d2, d3}, [r0]!", "structure_load", 2, False),
    ],
)
def test_integer_and_half_precision_instructions(line, unit, size, accumulates):
    found = parse(line, "a32" if line[0] == "v" else "a64")
    assert (found.unit, found.size, set(found.writes) <= set(found.reads)) == (unit, size, accumulates)


def test_an_unknown_instruction_takes_a_cycle_or_more_on_every_core():
    unknown = decode(b"\xff" * 4, "a64")
    assert all(loop_cycles(table, [unknown] * 8) >= 8 for table in core_tables().values())
