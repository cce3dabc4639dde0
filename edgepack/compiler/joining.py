"""Which layers run as one kernel: factorised and separable pairs, and inverted residuals."""

from collections.abc import Callable
from typing import NamedTuple

from edgepack.compiler.epilogue import Epilogue
from edgepack.compiler.filters import Filters
from edgepack.compiler.values import Values
from edgepack.graph.forms import form_of
from edgepack.graph.graph import Node
from edgepack.hardware.core import Core
from edgepack.kernels.schedules import Chain, default_schedule, schedule_cost

_FUSING_MARGIN = 1.05
"""Where the times are this near, the kernel that keeps the wide maps out of memory wins."""


class Layers(NamedTuple):
    nodes: list[Node]
    factors: list[Filters]
    epilogue: Epilogue

    def then(self, other: "Layers") -> "Layers":
        return Layers(self.nodes + other.nodes, self.factors + other.factors, other.epilogue)


def _joins(first: Filters, second: Filters) -> bool:
    """Return whether two layers are best run strip by strip, as halves of a factorised or separable one."""
    if not second.window.is_pointwise(0) or second.depthwise:
        return False
    if first.depthwise:
        return second.groups == 1
    return first.is_linear and second.groups in (1, first.groups)


def _expands(first: Filters, second: Filters) -> bool:
    """Return whether two layers can begin a `Bottleneck`."""
    return first.groups == 1 and not first.shared and second.depthwise


def _projects(factor: Filters) -> bool:
    """Return whether a layer can end a `Bottleneck`, whose chunks pass their sums on as its residual."""
    is_pointwise = factor.window.is_pointwise(0) and factor.window.is_pointwise(1)
    return factor.groups == 1 and is_pointwise and not factor.adds_last


def _feeds_floats(values: Values, first: Layers, after: Node) -> bool:
    """Return whether an int8 layer gives float32 to a depthwise one, as a sensitive stem does."""
    factors, expansion = form_of(values.graph, after).factors, first.factors[0]
    is_depthwise = len(factors) == 1 and factors[0].groups == factors[0].out_channels > 1
    return bool(expansion.integer) and not after.integer and expansion.groups == 1 and is_depthwise


def fusing_pays(core: Core, fused: Chain, apart: list[Chain]) -> bool:
    """Compare the chains by their default schedules, so that tuning does not change which chains exist."""

    def cost(chain: Chain) -> float:
        return schedule_cost(core, chain, default_schedule(core, chain))

    return cost(fused) < _FUSING_MARGIN * sum(map(cost, apart))


def joined(
    values: Values, node: Node, layer: Callable[[Node], Layers], chain: Callable[[Layers, int], Chain]
) -> Layers:
    """Return the layers that run as one kernel with `node`. `layer` gives one layer with what it absorbs, and
    `chain` what layers become on an input of a pitch."""

    def following(last: Layers) -> Layers | None:
        """Return the next layer, if it alone reads a plain one's output as that is."""
        after = values.graph.sole_consumer(last.epilogue.output, node.op)
        if len(last.factors) > 1 or last.epilogue.residual or after is None:
            return None
        # An integer layer's second input is its residual.
        is_ready = all(map(values.is_done, after.inputs[1:])) and after.inputs[0] == last.epilogue.output
        is_alike = bool(after.integer) == bool(node.integer)
        if not (is_ready and (is_alike or (last.nodes[0] is node and _feeds_floats(values, last, after)))):
            return None
        found = layer(after)
        return found if found.factors[0].real == last.factors[0].real else None

    first = layer(node)
    second = following(first)
    if second is None or first.factors[0].is_wide or second.factors[0].is_wide:
        return first
    is_mixed = first.factors[0].dtype != second.factors[0].dtype
    third = None if is_mixed else following(second)
    if _joins(first.factors[0], second.factors[0]) and not is_mixed:
        # A projection leaves the expansion after it to the next block, which keeps a wider map in cache.
        is_wanted = third and _projects(first.factors[0]) and _expands(second.factors[0], third.factors[0])
        return first if is_wanted else first.then(second)
    if not _expands(first.factors[0], second.factors[0]):
        return first
    rest = second.then(third) if third and _projects(third.factors[0]) else second
    whole, core, pitch = first.then(rest), values.core, values.pitch(node.inputs[0])
    apart = [
        chain(first, pitch),
        chain(rest, core.padded(second.factors[0].in_channels, second.factors[0].dtype)),
    ]
    return whole if fusing_pays(core, chain(whole, pitch), apart) else first
