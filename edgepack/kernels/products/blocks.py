"""Matrix products and attention, a block of rows at a time.

A task copies its rows of the left operand to its thread's scratch, and multiplies them by the right operand,
a panel at a time. Each panel is packed into L1 just before its use: kept whole, the threads' copies would
overflow their shared cache. In attention the task then exponentiates its rows of scores, multiplies them by
the values, and divides by their sums as it writes the result. So no score reaches memory.

A table has each task's offset in each operand and in the output. That serves any batch, heads and
broadcasting. All blocks have one size, so the last of a matrix may overlap the one before.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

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

_BLOCK_BYTES, _CACHE_SHARE = 128 << 10, 0.25
"""A block takes at most so much, and all threads' blocks this share of the cache, as far as they can."""
_FEWEST_ROWS = 32
_PACKING_ROWS = 4
"""Packing a matrix takes about as long as multiplying this many rows by it."""
_COPYING_SHARE = 0.02
"""The operands are read in bursts, which take about this share of a task's cycles."""


def block_rows(core: Core, matrices: int, rows: int, floats: int) -> int:
    """Return the height of the blocks that keep the threads busiest, if a row has this many floats."""
    room = min(_BLOCK_BYTES, int(_CACHE_SHARE * core.costs.profile.llc_bytes / core.count))
    fewest = ceil_div(rows, max(_FEWEST_ROWS, room // FLOAT32.nbytes(floats)))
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
        """Return where the scratch has the panel, the rows' factors, the left rows, each product's result,
        and its end, in floats."""
        rows, products = self.left.rows, self._products
        sizes = [
            max(each.panel_floats for each in products),
            rows,
            rows * pitch_of(self.core, self.left.columns),
        ]
        sizes += [each.result_floats for each in products]
        return [0, *accumulate(round_up(size, 16) for size in sizes)]

    @property
    def launch(self) -> Launch:
        return Launch((self.tasks,), scratch_bytes=FLOAT32.nbytes(self._places[-1]))

    @cached_property
    def work(self) -> Work:
        core, rows, tasks = self.core, self.left.rows, self.tasks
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
            left, result = FLOAT32.nbytes(rows * each.gemm.depth), FLOAT32.nbytes(each.result_floats)
            since = left + FLOAT32.nbytes(each.panel_floats) + result / each.gemm.panels
            flows.append(Flow("own", True, tasks * result, 0, scratch, _COPYING_SHARE))
            flows.append(Flow("own", False, tasks * left * each.gemm.panels, 0, since, is_prefetched=True))
        # There are taken to be as many keys as queries, so each task is the first to read its share of them.
        rights = tasks * sum(each.nbytes for each in self.rights)
        first, written = rights * min(1, rows / scores), tasks * self.output.nbytes
        read = first + tasks * self.left.nbytes
        flows.append(Flow("passed", False, read, 1.5 * read + written, scratch, _COPYING_SHARE))
        flows.append(Flow("repeated", False, rights - first, read / core.count, scratch, _COPYING_SHARE))
        flows.append(Flow("passed", True, written, read + written, scratch, _COPYING_SHARE))
        return Work((Phase(dict(counts), tasks, tuple(flows)),))

    def emit(self, b: Builder) -> None:
        operands, count = (self.left, *self.rights, *self.biases), len(self.rights)
        starts = [b.argument(i, each.dtype.word) for i, each in enumerate(operands)]
        starts.append(b.argument(len(operands) + 1, self.output.dtype.word))
        table, scratch = b.argument(len(operands), "int32"), b.scratch()
        panel, factors, rows, *results, _ = (scratch + place for place in self._places)
        with b.loop(b.end, b.begin) as task:
            offsets = [b.load(table + (task * len(starts) + i), 1) for i in range(len(starts))]
            left, *others, target = (
                b.at(b.opaque(b.word(start + offset)), start.dtype)
                for start, offset in zip(starts, offsets, strict=True)
            )
            self.left.copy(b, left, rows, pitch_of(self.core, self.left.columns), self.left.columns)
            for i, (product, result) in enumerate(zip(self._products, results, strict=True)):
                if i:
                    with b.loop(self.left.rows) as row:
                        b.store(factors + row, self._exponentiate(b, rows, others[count:], row))
                product.emit(b, rows, others[i], panel, result)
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
