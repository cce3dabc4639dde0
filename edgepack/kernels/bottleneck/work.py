"""What a `Bottleneck` does, for the cost model: its bands in one phase, and its projection in another."""

import math
from collections.abc import Mapping

from edgepack.hardware.core import ceil_div
from edgepack.hardware.cost import Family, Flow, Phase, Work
from edgepack.hardware.pipeline import core_table
from edgepack.hardware.timing import LINE_BYTES
from edgepack.kernels.bottleneck.layout import BottleneckLayout
from edgepack.kernels.bottleneck.sliced import total, with_table


class _Accounts:
    """Sizes are in bytes, and those of flows are of the whole call."""

    def __init__(self, kernel: BottleneckLayout) -> None:
        self.kernel = kernel
        first, last = kernel.stages[0], kernel.stages[-1]
        self.inputs = kernel.batch * first.in_bytes(first.window.size[0] * first.in_row)
        self.outputs = kernel.batch * last.out_bytes(kernel.height * last.out_row)
        self.wide = kernel.batch * kernel.depthwise.out_bytes(kernel.height * kernel.depthwise.out_row)
        self.weights = sum(stage.weight_bytes for stage in kernel.stages)
        self.scratch = sum(kernel._scratch_layout(kernel.together))
        self.strip = self.scratch + (self.inputs + self.outputs * (1 + last.has_residual)) / kernel.strips
        self.whole = self.scratch + self.inputs + self.outputs
        self.pieces = kernel.strips / kernel.piece

    def from_round(self, is_written: bool, size: float, age: float = 1) -> Flow:
        """Return the flow of data that was last touched `age` rounds ago."""
        weights = age * self.weights / self.kernel.chunks
        if self.kernel.together:
            return Flow("passed", is_written, size, weights + age * self.strip)
        return Flow("own", is_written, size, 0, weights + age * self.strip)

    def of_weights(self, size: float) -> list[Flow]:
        later = size * (self.kernel.strips - 1)
        if self.kernel.together:
            again = Flow("own", False, later, self.weights + self.strip)
        else:
            again = Flow("repeated", False, later, self.weights, self.strip)
        return [Flow("weights", False, size, self.whole), again]

    def evicted(self) -> Flow:
        """Return the flow of scratch that a cache with random eviction loses to whatever streams through."""
        kernel, core = self.kernel, self.kernel.core
        share = min(1, self.scratch * (1 if kernel.together else core.count) / core.cache_bytes)
        streamed = (self.inputs + self.outputs) * (1 - 1 / kernel.strips)
        size = streamed * share * core_table(core.name).memory.l2.random
        return Flow("own", True, size, math.inf)

    def phase(self, counts: Mapping[Family, float], units: float, flows: list[Flow]) -> Phase:
        kernel = self.kernel
        rounds = kernel.strips * kernel.chunks if kernel.together else 1
        each = tuple(
            flow._replace(size=flow.size / rounds, is_prefetched=True) for flow in flows if flow.size > 0
        )
        counts = {family: count / rounds for family, count in counts.items()}
        return Phase(counts, units if kernel.together else self.pieces, each, rounds)

    def bands(self) -> Phase:
        kernel, expansion, depthwise = self.kernel, self.kernel.expansion, self.kernel.depthwise
        window, band, bands = depthwise.window, expansion.parts[0], len(expansion.parts)
        extent, rows = window.extent(0, 1), kernel.batch * kernel.height
        halos = 0 if kernel.together else max(0, math.ceil(self.pieces) - kernel.batch)
        expanded = min(kernel.batch * window.size[0], rows * extent) + halos * max(
            0, extent - window.stride[0]
        )
        calls = kernel.batch if expansion.rows > 1 else expanded
        multiplies = [(n * calls, with_table(part, expansion.rows, False)) for n, part in expansion.kinds]
        slides = [(n * rows, kernel.on_ring(part).passes(1, False)) for n, part in expansion.kinds]
        others = [
            (kernel.strips * kernel.chunks, kernel.staging),
            (kernel.batch, depthwise.looking_up(kernel.height)),
        ]
        counts, rereads = total([*multiplies, *slides, *others])

        # A band that does not fill its lines of the output moves all of them, in the window's first steps.
        size, pitch = depthwise.out_bytes(expansion.size), depthwise.out_bytes(kernel.chunk)
        spanned = size + LINE_BYTES - math.gcd(size, pitch, LINE_BYTES) if kernel.bands > 1 else size
        cycles = {family: n * kernel.core.costs.cycles[family] for family, n in counts.items()}
        sliding = cycles["window"] / sum(cycles.values())
        written = self.wide * spanned / size
        wide = expanded * depthwise.in_bytes(depthwise.in_row)
        row = kernel.ring_bytes + band.weight_bytes + (self.inputs + written / bands) / calls
        strip = max(row, kernel.ring_bytes + (self.inputs + written / bands) / kernel.strips)
        carried = kernel.strips * bands * kernel.ring_bytes * kernel.carries
        flows = [
            *self.of_weights(expansion.weight_bytes + depthwise.weight_bytes),
            Flow("passed", False, self.inputs, self.inputs + self.whole / 2 + self.weights / 2),
            self.from_round(False, self.inputs * (kernel.chunks - 1)),
            Flow("repeated", False, self.inputs * (bands - kernel.chunks), strip),
            Flow("repeated", False, expansion.weight_bytes * max(0, calls - kernel.strips), row),
            Flow("repeated", True, wide, row),
            Flow("repeated", False, wide, row / 2, during=sliding),
            self.evicted(),
            self.from_round(True, carried * (bands > 1)),
            self.from_round(True, written)._replace(during=sliding / 2),
            *(Flow("repeated", False, size, since) for size, since in rereads),
        ]
        if not kernel.stages[2:]:
            flows.append(Flow("passed", True, self.outputs, self.whole + self.weights))
        turns = sum(
            ceil_div(min(kernel.bands, bands - at), kernel.core.count) for at in range(0, bands, kernel.bands)
        )
        threads = depthwise.out_pitch / expansion.size / turns
        return self.phase(counts, max(1, threads), flows)

    def tail(self) -> list[Phase]:
        kernel, stage = self.kernel, self.kernel.tail
        if not stage:
            return []
        counts, _ = total([(strips, stage.passes(rows, kernel.together)) for strips, rows in kernel.cuts])
        flows = [
            self.from_round(False, self.wide, 0.5),
            Flow("passed", True, self.outputs, self.whole + self.weights),
        ]
        return [self.phase(counts, stage.passes(kernel.rows, kernel.together)[0].units, flows)]

    def projection(self) -> list[Phase]:
        kernel, stage = self.kernel, self.kernel.projection
        if not stage:
            return []
        counts, rereads = total(
            [
                (strips * n, stage.passes_of(part, rows, kernel.together))
                for strips, rows in kernel.cuts
                for n, part in stage.kinds
            ]
        )
        units: float = stage.passes(kernel.rows, kernel.together)[0].units
        # Each thread fetches what they all read.
        common = stage.weight_bytes * kernel.strips if stage.pieces > 1 else self.wide
        copies = (min(units, kernel.core.count) - 1) * kernel.together
        flows = [
            *self.of_weights(stage.weight_bytes),
            self.from_round(False, self.wide, 0.5),
            Flow("repeated", False, common * copies, 2 * kernel.core.l1_bytes),
            Flow("passed", True, self.outputs, self.whole + self.weights),
            Flow("passed", False, self.outputs * stage.has_residual, self.strip + self.weights),
            self.from_round(True, self.outputs * (kernel.chunks - 1)),
            *(Flow("repeated", False, size, since) for size, since in rereads),
        ]
        if stage.pieces == 1:
            gemm = stage.parts[0].gemm
            units = gemm.vectors / gemm.tile.vectors
        return [self.phase(counts, units, flows)]


def bottleneck_work(kernel: BottleneckLayout) -> Work:
    accounts = _Accounts(kernel)
    return Work((accounts.bands(), *accounts.projection(), *accounts.tail()))
