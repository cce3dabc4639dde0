"""Which layers run as one kernel: factorised and separable pairs, and inverted residuals."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from edgepack.compiler.epilogue import Epilogue
from edgepack.compiler.values import Values
from edgepack.graph.graph import Node
from edgepack.hardware.core import Core
from edgepack.kernels.schedules import Chain, default_schedule, schedule_cost

if TYPE_CHECKING:
    from edgepack.compiler.convolutions import Filters


class Layers(NamedTuple):
    """Those of one kernel."""

    nodes: list[Node]
    factors: list["Filters"]
    epilogue: Epilogue
    """The last one's."""

    def then(self, other: "Layers") -> "Layers":
        return Layers(self.nodes + other.nodes, self.factors + other.factors, other.epilogue)


def _joins(first: "Filters", second: "Filters") -> bool:
    """Whether two layers are best run strip by strip: the halves of a factorised or a separable one."""
    if not second.window.is_pointwise(0) or second.depthwise:
        return False
    if first.depthwise:
        return second.groups == 1
    return first.activation is None and second.groups in (1, first.groups)


def _expands(first: "Filters", second: "Filters") -> bool:
    """Whether two layers can begin a `Bottleneck`."""
    return first.groups == 1 and not first.shared and second.depthwise


def _projects(factor: "Filters") -> bool:
    return factor.groups == 1 and factor.window.is_pointwise(0) and factor.window.is_pointwise(1)


def fusing_pays(core: Core, fused: Chain, apart: list[Chain]) -> bool:
    """By their default schedules, so that tuning records do not change which chains there are to tune."""

    def cost(chain: Chain) -> float:
        return schedule_cost(core, chain, default_schedule(core, chain))

    return cost(fused) < sum(map(cost, apart))


def joined(
    values: Values, node: Node, layer: Callable[[Node], Layers], chain: Callable[[Layers, int], Chain]
) -> Layers:
    """`layer` gives one layer with what it absorbs, and `chain` what layers become on an input of a pitch."""

    def following(last: Layers) -> Layers | None:
        """The next layer, if it alone reads a plain one's output as that is."""
        after = values.graph.sole_consumer(last.epilogue.output, node.op)
        return None if len(last.factors) > 1 or last.epilogue.residual or after is None else layer(after)

    first = layer(node)
    second = following(first)
    if second is None:
        return first
    if _joins(first.factors[0], second.factors[0]):
        return first.then(second)
    if not _expands(first.factors[0], second.factors[0]):
        return first
    third = following(second)
    rest = second.then(third) if third and _projects(third.factors[0]) else second
    whole, core, channels = first.then(rest), values.core, values.graph.shapes[node.inputs[0]][1]
    pitch = core.padded(channels) if values.is_image(node.inputs[0]) or channels > 3 else channels
    apart = [chain(first, pitch), chain(rest, core.padded(second.factors[0].in_channels))]
    return whole if fusing_pays(core, chain(whole, pitch), apart) else first
