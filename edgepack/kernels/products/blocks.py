"""Matrix products and attention, a block of rows at a time.

A task copies its rows of the left operand to its thread's scratch, and multiplies them by the right operand,
which it packs unless its last task did. In attention it then exponentiates those rows of scores, multiplies
them by the values, and divides by their sums as it writes the result. So no score reaches memory.

A table has each task's offset in each operand and in the output. That serves any batch, heads and
broadcasting. All blocks have one size, so the last of a matrix may overlap the one before.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from tvm import tirx

from edgepack.hardware.core import Core, ceil_div, round_up
from edgepack.hardware.cost import Family, Flow, Phase, Work
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, splat
from edgepack.kernels.codegen.kernel import Kernel, Launch
from edgepack.kernels.ops.rows import (
    exponentiate,
    exponentiating_instructions,
    write_row,
    writing_instructions,
)
from edgepack.kernels.products.matrix import Matrix, Product, pitch_of
from edgepack.util.dtype import FLOAT32

_BLOCK_FLOATS = 16_384
"""A block's rows take at most this much of the scratch, unless they would be fewer than `_FEWEST_ROWS`."""
_FEWEST_ROWS = 16
_PACKING_ROWS = 4
"""Packing a matrix takes about as long as multiplying this many rows by it."""


def block_rows(core: Core, matrices: int, rows: int, floats: int) -> int:
    """Return the height of the blocks that keep the threads busiest, if a row has this many floats."""
    fewest = ceil_div(rows, max(_FEWEST_ROWS, _BLOCK_FLOATS // floats))
    heights = (ceil_div(rows, blocks) for blocks in range(fewest, fewest + core.count))
    return min(
        heights, key=lambda x: ceil_div(matrices * ceil_div(rows, x), core.count) * (x + _PACKING_ROWS)
    )


@dataclass(frozen=True)
class Blocks(Kernel):
    """The arguments are `left`, `rights`, `biases`, the table with a column for each and one more, and the
    output. `left`, `biases` and `output` have the rows of one block."""

    core: Core
    tasks: int
    matrices: int
    """The tasks come in this many runs, which each share their `rights`."""
    left: Matrix
    rights: tuple[Matrix, ...]
    """A product has one. Attention has the transposed keys, then the values."""
    biases: tuple[Matrix, ...]
    """These are added to the scores."""
    output: Matrix

    @property
    def name(self) -> str:
        parts = ["attention" if self.rights[1:] else "matmul", *(each.gemm.name for each in self._products)]
        return "_".join(parts + ["quantise"] * bool(self.output.qparams))

    @cached_property
    def _products(self) -> list[Product]:
        return [Product(self.core, self.left.rows, right) for right in self.rights]

    @cached_property
    def _places(self) -> list[int]:
        """Return where the scratch has the left rows, the rows' factors, each product's panels and result,
        and its end, in floats."""
        sizes = [self.left.rows * pitch_of(self.core, self.left.columns), self.left.rows]
        sizes += [size for each in self._products for size in (each.gemm.weight_words, each.result_floats)]
        return [0, *accumulate(round_up(size, 16) for size in sizes)]

    @property
    def launch(self) -> Launch:
        return Launch((self.tasks,), scratch_bytes=FLOAT32.nbytes(self._places[-1]))

    @cached_property
    def work(self) -> Work:
        core, rows, tasks = self.core, self.left.rows, self.tasks
        packs = min(tasks, self.matrices + 2 * core.count - 2)  # A thread takes its tasks in a few goes.
        scores, scratch = self.rights[0].columns, self.launch.scratch_bytes
        each_row = writing_instructions(core, self.output.columns, self.output.qparams)
        if self.rights[1:]:
            each_row += exponentiating_instructions(core, scores)
            each_row += 3 * len(self.biases) * scores / core.channel_block
        counts: Counter[Family] = Counter()
        counts.update({"pointwise": tasks * rows * each_row})
        counts.update({"copy": tasks * self.left.copying_instructions(core)})
        flows = []
        for each in self._products:
            counts.update({family: tasks * count for family, count in each.counts.items()})
            counts.update({"copy": packs * each.right.copying_instructions(core)})
            panels, result = each.gemm.weight_bytes, FLOAT32.nbytes(each.result_floats)
            flows.append(Flow("own", True, packs * panels + tasks * result, 0, scratch))
            flows.append(Flow("own", False, tasks * (panels + result), 0, scratch, is_prefetched=True))
        read = tasks * self.left.nbytes + packs * sum(each.nbytes for each in self.rights)
        written, since = tasks * self.output.nbytes, (read + tasks * self.output.nbytes, scratch)
        flows += [Flow("passed", False, read, *since, 0.1, True), Flow("passed", True, written, *since)]
        return Work((Phase(dict(counts), tasks, tuple(flows)),))

    def emit(self, b: Builder) -> None:
        operands, count = (self.left, *self.rights, *self.biases), len(self.rights)
        starts = [b.argument(i, each.dtype.word) for i, each in enumerate(operands)]
        starts.append(b.argument(len(operands) + 1, self.output.dtype.word))
        table, scratch = b.argument(len(operands), "int32"), b.scratch()
        rows, factors, *parts, _ = (scratch + place for place in self._places)
        packed = [b.register(tirx.const(-1, "int32")) for _ in self.rights]
        with b.loop(b.end, b.begin) as task:
            offsets = [b.load(table + (task * len(starts) + i), 1) for i in range(len(starts))]
            left, *others, target = (
                b.at(b.opaque(b.word(start + offset)), start.dtype)
                for start, offset in zip(starts, offsets, strict=True)
            )
            self.left.copy(b, left, rows, pitch_of(self.core, self.left.columns), self.left.columns)
            for i, product in enumerate(self._products):
                panels, result = parts[2 * i : 2 * i + 2]
                if i:
                    with b.loop(self.left.rows) as row:
                        b.store(factors + row, self._exponentiate(b, rows, others[count:], row))
                with b.when(tirx.NE(packed[i].get(), offsets[1 + i])):
                    product.pack(b, others[i], panels)
                    packed[i].set(offsets[1 + i])
                product.multiply(b, rows, panels, result)
                rows = result
            with b.loop(self.left.rows) as row:
                self._write(b, rows, b.load(factors + row, 1) if count > 1 else None, target, row)
            b.fence()

    def _exponentiate(self, b: Builder, scores: Ptr, biases: list[Ptr], row: Expr) -> Expr:
        columns = self.rights[0].columns
        scores += row * pitch_of(self.core, columns)

        def biased(at: Expr, size: int) -> Expr:
            x = b.load(scores + at, size)
            for bias, start in zip(self.biases, biases, strict=True):
                x += bias.load(b, start + (row * bias.down + at), size)
            return x

        return exponentiate(b, columns, scores, biased if biases else None)

    def _write(self, b: Builder, result: Ptr, factor: Expr | None, target: Ptr, row: Expr) -> None:
        output = self.output

        def read(at: Expr, size: int) -> Expr:
            x = b.load(result + (row * pitch_of(self.core, output.columns) + at), size)
            return x if factor is None else x * splat(factor, size)

        write_row(b, target + row * output.down, output.columns, read, output.qparams)
