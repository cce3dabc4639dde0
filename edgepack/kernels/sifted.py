"""A strip kernel that leaves out the strips on which no kept cell of a detector depends."""

from dataclasses import dataclass, field

from tvm import tirx

from edgepack.kernels.codegen.builder import Builder, Expr
from edgepack.kernels.ops.decoding import KEPT_AT, is_sifting
from edgepack.kernels.strips import StripKernel


@dataclass(frozen=True)
class Sifted(StripKernel):
    """Two arguments follow the output: the sieve, and the first and the end of each strip's cells."""

    sieve_at: int = field(default=0, kw_only=True)

    def __repr__(self) -> str:
        return f"Sifted({super().__repr__()}, {self.sieve_at})"

    def _emit_strip(self, b: Builder, number: Expr) -> None:
        sieve, cells = b.argument(self.sieve_at), b.argument(self.sieve_at + 1, "int32")
        is_needed = b.register(tirx.const(1, "int32"))
        with b.when(is_sifting(b, sieve)):
            # Four cells are read at once. The neighbours among them can only add a strip.
            fours = b.pointer(sieve.address, "int32") + KEPT_AT // 4
            first, end = (b.load(cells + 2 * number + side, 1).astype(b.begin.ty) for side in (0, 1))
            is_needed.set(tirx.const(0, "int32"))
            with b.loop((end + 3) >> 2, first >> 2) as index:
                is_needed.set(is_needed.get() | b.load(fours + index, 1))
        with b.when(tirx.NE(is_needed.get(), 0)):
            super()._emit_strip(b, number)
