"""What a kernel of strips does, put together from its passes, for the cost model.

The first pass reads the input and the last writes the output. Each hands its results to the next through the
scratch, and the weights go to the passes that multiply.
"""

from collections import Counter
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from edgepack.hardware.cost import Family, Flow, Phase, Work

if TYPE_CHECKING:
    from edgepack.kernels.strips import StripKernel

_BURST = 0.01
"""A pass's bursts of misses are spread over this share of its cycles."""


class Disorder(NamedTuple):
    """This says how much worse a stage's many short streams suit the caches than a few long ones would."""

    alone: float = 1
    """Beyond L1 the data takes this many times its size, if threads take whole strips, or share one."""
    together: float = 1
    bursts: float = 0
    """This share of the misses come too close together for anything to hide them."""

    def applied(self, flows: list[Flow], l1_bytes: int, together: bool) -> list[Flow]:
        def crowded(size: float) -> float:
            far = self.together if together else self.alone
            return min(size, l1_bytes) + far * max(0, size - l1_bytes)

        return [
            Flow(kind, is_written, size * share, crowded(since), crowded(each), during, is_prefetched)
            for kind, is_written, size, since, each, _, is_prefetched in flows
            for share, during in ((1 - self.bursts, 1), (self.bursts, _BURST))
            if share
        ]


def _phases(kernel: "StripKernel", together: bool, rows: int, strips: int) -> list[Phase]:
    """Return a phase for each pass, repeated for this many strips of this height."""
    first, last, rounds = kernel.stages[0], kernel.stages[-1], kernel.rounds_per_strip
    image_in = first.in_bytes(first.window.size[0] * first.in_row)
    image_out = last.out_bytes(kernel.height * last.out_row)
    weights, all_strips = sum(stage.weight_bytes for stage in kernel.stages), kernel.strips
    whole = kernel.batch * (image_in + image_out * (1 + last.has_residual))
    read, written = (image * rows / kernel.height for image in (image_in, image_out))
    own, middle = kernel._scratch_layout(together)
    scratch, streamed = own + middle, read + written * (1 + last.has_residual)

    passes = kernel._passes(rows, together)
    places = Counter(position for position, _ in passes)
    handed = [
        middle * rows / kernel.rows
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


def strip_work(kernel: "StripKernel", together: bool) -> Work:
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
