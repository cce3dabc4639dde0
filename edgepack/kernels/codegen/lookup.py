"""Looking int8 values up in a table of 256 entries: any activation, or a change of scale and zero point."""

from collections.abc import Callable

from tvm import tirx

from edgepack.hardware.core import Core
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr
from edgepack.kernels.codegen.integer_math import intrinsic, like


def _has_byte_permutes(core: Core) -> bool:
    return "+avx512vbmi" in core.features


def lookup_instructions(core: Core, count: float) -> float:
    if core.isa == "aarch64":
        return count * 28 / 16  # A look-up in four registers takes about as long as five instructions.
    return count * (8 / 64 if _has_byte_permutes(core) else 3)


def _in_registers(b: Builder, table: Ptr) -> Callable[[Expr], Expr] | None:
    """Return a look-up in registers, or None: ARMv7's reach 32 bytes and AVX2's 16, so loads are quicker."""
    if b.core.isa != "aarch64" and not _has_byte_permutes(b.core):
        return None
    size = b.core.vector_bytes
    parts = [b.load(table + at) for at in range(0, 256, size)]

    def by_quarters(qvalues: Expr) -> Expr:
        def place(quarter: int) -> Expr:
            return qvalues ^ like(qvalues, 64 * quarter - 128)

        found = intrinsic(qvalues.ty, "aarch64.neon.tbl4", *parts[:4], place(0))
        for i in (1, 2, 3):
            found = intrinsic(qvalues.ty, "aarch64.neon.tbx4", found, *parts[4 * i : 4 * i + 4], place(i))
        return found

    def by_halves(qvalues: Expr) -> Expr:
        name = "x86.avx512.vpermi2var.qi.512"
        below, above = (intrinsic(qvalues.ty, name, parts[i], qvalues, parts[i + 1]) for i in (0, 2))
        return tirx.Select(qvalues < like(qvalues, 0), below, above)

    return by_quarters if b.core.isa == "aarch64" else by_halves


def look_up(b: Builder, table: Ptr, source: Ptr, target: Ptr, count: int) -> None:
    """Look up `count` neighbouring int8 values. For a look-up in place, give one pointer twice."""
    find, size = _in_registers(b, table), b.core.vector_bytes
    if find is None:
        middle = b.at(b.opaque(b.word(table + 128)), table.dtype)
        for start, length in b.tiles(count, 8):
            qvalues = [b.load(source + start + i, 1) for i in range(length)]
            entries = [b.load(middle + qvalue.astype("int32"), 1) for qvalue in qvalues]
            for i, entry in enumerate(entries):
                b.store(target + start + i, entry)
        return
    for start, length in b.tiles(count, 2 * size):
        loaded = [(at, b.load(source + start + at)) for at in range(0, length, size)]
        for at, entries in [(at, b.let(find(qvalues))) for at, qvalues in loaded]:
            b.store_first(target + start + at, entries, min(size, length - at))
