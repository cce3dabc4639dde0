"""Kernels that work through an image in strips of rows, so that what they keep in between stays in cache.

A `Stage` computes one layer on one strip, as a few passes. A `StripKernel` chains stages: the two
factors of a low-rank or basis layer, or a concatenation and the 1x1 layer after it. Every stage but the
first has a window one row high, so strips never overlap, and the map in between never leaves the scratch.

Threads either take whole strips, each with its own scratch, or, when the strips are too few to share out,
go through them together, pass by pass.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import ClassVar

from tvm import tirx

from edgepack.hardware.core import Core, Pair, ceil_div, round_up
from edgepack.hardware.cost import Family, Flow, Phase, Work
from edgepack.kernels.codegen import requantise
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr
from edgepack.kernels.codegen.kernel import Kernel, Launch
from edgepack.kernels.stages import Pass, Stage, Strip
from edgepack.util.dtype import BIT, FLOAT16, FLOAT32, INT8


@dataclass(frozen=True)
class StripKernel(Kernel):
    """The arguments are the input, the residual, the zeros, each stage's weights and bias, the first
    stage's other inputs, and the outputs."""

    stages: tuple[Stage, ...]
    batch: int
    rows: int
    together: bool = field(default=False, kw_only=True)

    ways: ClassVar[tuple[bool, ...]] = (False, True)

    def __repr__(self) -> str:
        return f"StripKernel({self.stages}, {self.batch}, {self.rows}, {self.together})"

    @property
    def name(self) -> str:
        return "+".join(stage.name for stage in self.stages)

    @property
    def core(self) -> Core:
        return self.stages[0].core

    @property
    def height(self) -> int:
        return self.stages[0].window.out[0]

    @property
    def strips(self) -> int:
        return self.batch * ceil_div(self.height, self.rows)

    def _passes(self, rows: int, together: bool) -> list[tuple[int, Pass]]:
        return [
            (i, each)
            for i, stage in enumerate(self.stages)
            for each in (*stage.passes(rows, together), *stage.looking_up(rows))
        ]

    @property
    def rounds_per_strip(self) -> int:
        return 1

    @property
    def cuts(self) -> list[Pair]:
        """Return the (count, rows) of the whole strips, and of the ragged last ones."""
        whole, ragged = divmod(self.height, self.rows)
        return [(n * self.batch, rows) for n, rows in ((whole, self.rows), (1, ragged)) if n * rows]

    @property
    def middles(self) -> list[int]:
        """Return the bytes of the map that each stage but the last hands on."""
        return [stage.out_bytes(self.rows * stage.out_row) for stage in self.stages[:-1]]

    def _scratch_layout(self, together: bool) -> tuple[int, int]:
        """Return the bytes that the stages' scratch takes, and those of the maps between them."""
        return round_up(max(stage.scratch_bytes(self.rows, together) for stage in self.stages), 64), sum(
            self.middles
        )

    @property
    def counts(self) -> Mapping[Family, float]:
        phases = (
            Phase(each.counts, 1, (), strips * self.rounds_per_strip)
            for strips, rows in self.cuts
            for _, each in self._passes(rows, False)
        )
        return Work(tuple(phases)).counts

    @cached_property
    def work(self) -> Work:
        return _work(self, self.together)

    @cached_property
    def launch(self) -> Launch:
        scratch = sum(self._scratch_layout(self.together))
        zeros = max(stage.in_bytes(stage.in_row) * stage.reads_zeros for stage in self.stages)
        if self.together:
            tasks = tuple(each.units for _, each in self._passes(self.rows, True))
            return Launch(tasks, self.strips, True, scratch, zeros)
        return Launch((self.strips,), 1, False, scratch, zeros)

    def emit(self, b: Builder) -> None:
        if self.together:
            self._emit_strip(b, b.round)
        else:
            with b.loop(b.end, b.begin) as strip:
                self._emit_strip(b, strip)

    def _emit_strip(self, b: Builder, number: Expr) -> None:
        per_image = ceil_div(self.height, self.rows)
        image, place = (number // per_image, number % per_image) if self.batch > 1 else (0, number)
        for first_row, rows in b.tile_at(place if per_image > 1 else 0, self.height, self.rows):
            for index, (position, each) in enumerate(self._passes(rows, self.together)):
                start, stop = (b.begin, tirx.min(b.end, each.units)) if self.together else (0, each.units)
                with b.when(b.stage == index if self.together else True):
                    strip = self._strip(b, position, image, first_row)
                    with b.loop(stop, start) as unit:
                        each.emit(b, strip, unit)
                    b.fence()

    def _strip(self, b: Builder, position: int, image: Expr, first_row: Expr) -> Strip:
        stage = self.stages[position]
        is_integer, out_word = stage.in_dtype == INT8, stage.out_dtype.word
        word = (FLOAT32 if stage.in_dtype == BIT else stage.in_dtype).word
        scratch, constants = b.scratch(word), b.argument(4 + 2 * position, word)
        offset, after = (image * self.height + first_row) * stage.out_row, 3 + 2 * len(self.stages)
        outputs = after + self.stages[0].more_inputs

        def middle(index: int, typed: str) -> Ptr:
            start = self._scratch_layout(self.together)[0] + sum(self.middles[:index])
            place = scratch + start // scratch.itemsize
            return place if typed == word else b.pointer(place.address, typed)

        strip = Strip(
            source=b.argument(0, stage.in_dtype.word) + image * stage.window.size[0] * stage.in_row,
            first_row=first_row,
            place=first_row,
            target=b.argument(outputs, out_word) + offset,
            residual=b.argument(1, out_word if is_integer else word) + offset,
            zeros=b.argument(2, word),
            weights=b.argument(3 + 2 * position, FLOAT16.word if stage.weight_dtype == FLOAT16 else word),
            bias=requantise.channels_of(b, constants, stage.rounding, stage.has_table)
            if is_integer
            else constants,
            scratch=scratch,
            constants=constants,
            more=tuple(b.argument(after + index, word) for index in range(stage.more_inputs)),
            plane=(lambda index: b.argument(outputs + index, out_word) + offset)
            if stage.planes > 1
            else None,
        )
        if position > 0:
            strip = replace(strip, source=middle(position - 1, word), first_row=0)
        if position == len(self.stages) - 1:
            return strip
        return replace(strip, target=middle(position, out_word))


def _phases(kernel: StripKernel, together: bool, rows: int, strips: int) -> list[Phase]:
    """Return a phase for each pass, repeated for this many strips of this height.

    The first pass reads the input and the last writes the output. Each hands its results to the next through
    the scratch, and the weights go to the passes that multiply.
    """
    first, last, rounds = kernel.stages[0], kernel.stages[-1], kernel.rounds_per_strip
    image_in = first.in_bytes(first.window.size[0] * first.in_row)
    image_out = last.out_bytes(kernel.height * last.out_row) * last.planes
    weights, all_strips = sum(stage.weight_bytes for stage in kernel.stages), kernel.strips
    whole = kernel.batch * (image_in + image_out * (1 + last.has_residual))
    read, written = (image * rows / kernel.height for image in (image_in, image_out))
    own, middle = kernel._scratch_layout(together)
    scratch, streamed = own + middle, read + written * (1 + last.has_residual)

    passes = kernel._passes(rows, together)
    places = Counter(position for position, _ in passes)
    handed = [
        kernel.middles[a] * rows / kernel.rows
        if a != b
        else each.hands or kernel.stages[a].scratch_bytes(rows, together) / (places[a] - 1)
        for (a, each), (b, _) in pairwise(passes)
    ]
    multiplies = [each.counts.get("multiply_add", 0) + each.counts.get("bits", 0) for _, each in passes]
    if not any(multiplies):
        multiplies = [sum(each.counts.values()) for _, each in passes]

    def in_scratch(is_written: bool, size: float, common: float, each: float) -> Flow:
        if together:
            return Flow("passed", is_written, size, common + each)
        return Flow("own", is_written, size, common, each)

    def reread(size: float, since: float) -> Flow:
        return Flow("repeated", False, size, since) if together else Flow("own", False, size, 0, since)

    phases, times = [], strips * rounds
    for index, (position, each) in enumerate(passes):
        part = weights * multiplies[index] / sum(multiplies)
        before, after = [0, *handed, 0][index : index + 2]
        # Once a call: from the layer before, the last inference, or whatever used the scratch last.
        once = strips / all_strips
        flows = [
            Flow("weights", False, part * once, whole + scratch, is_prefetched=True),
            in_scratch(True, after * once, whole + weights, scratch),
            in_scratch(True, after * (times - once), weights / rounds, scratch + streamed),
            in_scratch(False, before * times, part / rounds / 2, before + after),
            *(reread(size * times, since) for size, since in each.rereads),
            *(flow._replace(size=flow.size * times) for flow in each.flows),
        ]
        between = (weights + scratch + streamed, 0) if together else (weights, scratch + streamed)
        again = Flow("own" if together else "repeated", False, part * (strips - once), *between)
        flows.append(again._replace(is_prefetched=True))
        if index == 0:
            flows.append(Flow("passed", False, read * strips, image_in + whole / 2 + scratch + weights / 2))
            flows.append(in_scratch(False, read * (times - strips), weights / rounds, scratch + streamed))
        if index == len(passes) - 1:
            older = whole + scratch + weights
            flows.append(Flow("passed", True, written * strips, older))
            flows.append(Flow("passed", False, written * strips * last.has_residual, older))
            flows.append(in_scratch(True, written * (times - strips), weights / rounds, scratch + streamed))
        if "multiply_add" in each.counts:
            flows = [flow._replace(is_prefetched=True) for flow in flows]
        flows = [flow._replace(size=flow.size / times) for flow in flows if flow.size > 0]
        kept = tuple(kernel.stages[position].disorder.applied(flows, kernel.core.l1_bytes, together))
        phases.append(Phase(each.counts, each.units, kept, times))
    return phases


def _work(kernel: StripKernel, together: bool) -> Work:
    phases = [phase for strips, rows in kernel.cuts for phase in _phases(kernel, together, rows, strips)]
    if together:
        return Work(tuple(phases))
    # Each thread goes through whole strips, with no barrier.
    counts: dict[Family, float] = dict(Work(tuple(phases)).counts)
    cycles = kernel.core.costs.cycles
    lengths = [p.repeats * sum(n * cycles[family] for family, n in p.counts.items()) for p in phases]
    flows = tuple(
        flow._replace(size=flow.size * phase.repeats, during=flow.during * length / sum(lengths))
        for phase, length in zip(phases, lengths, strict=True)
        for flow in phase.flows
    )
    return Work((Phase(counts, kernel.strips - 1 + kernel.cuts[-1][1] / kernel.rows, flows),))
