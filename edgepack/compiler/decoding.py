"""From a `decode` node to a call for each map, joined to the 1x1 layer that makes the map."""

from collections import Counter
from dataclasses import replace
from math import prod

from edgepack.compiler.formulas import Decoding
from edgepack.compiler.steps import Constant, Network, Operand, Step
from edgepack.compiler.values import Values
from edgepack.graph.graph import Node
from edgepack.graph.window import Window
from edgepack.kernels.conv.direct import Direct
from edgepack.kernels.conv.gathered import Gathered
from edgepack.kernels.ops.decoding import BLOCK, Decode
from edgepack.kernels.schedules import cheapest_strips
from edgepack.kernels.stages import Stage
from edgepack.kernels.strips import StripKernel
from edgepack.util.dtype import FLOAT16

_HEIGHTS = tuple(BLOCK * blocks for blocks in (1, 2, 3, 4, 6, 7, 12))


def lower_decoder(values: Values, node: Node) -> None:
    """Add the calls. Each takes the one before as its residual, until `in_place` gives them one buffer."""
    decoding: Decoding = node.attrs["decoding"]
    graph, earlier, replaced = values.graph, "zeros", decoding.replaced
    constants = Constant(decoding.constants.copy) if decoding.constants.size else "zeros"
    for name, parts in decoding.parts.items():
        in_halves, producer = values.get(name, "half") is not None, graph.producers.get(name)
        source, pitch = values.halves(name) if in_halves else values.pixels(name)
        window, dtype = Window((prod(graph.shapes[name][2:]), 1)), FLOAT16 if in_halves else graph.dtype(name)
        stage = Decode(values.core, window, pitch, parts, dtype, producer.qparams if producer else None)
        step = Step(cheapest_strips([stage], _HEIGHTS), "other", [node, *replaced])
        operands = [source, earlier, "zeros", constants, "zeros"]
        earlier, replaced = values.function.call(step, operands, graph.shapes[node.output]), []
    values.define(node.output, "plain", earlier)


def decoder_of(step: Step) -> Decode | None:
    last = step.kernel.stages[-1] if isinstance(step.kernel, StripKernel) else None
    return last if isinstance(last, Decode) else None


def _stages_before(layer: Step, decoder: Decode) -> tuple[Stage, ...]:
    """Return the stages of a step that can go through the decoder's strips, or none."""
    stages = layer.kernel.stages if type(layer.kernel) is StripKernel and layer.trace is None else ()
    fits = all(each.window == decoder.window and not each.has_residual for each in stages)
    is_layer = stages and isinstance(stages[-1], Direct | Gathered)
    return stages if fits and is_layer and stages[-1].out_pitch == decoder.in_pitch else ()


def in_place(network: Network) -> Network:
    """Return the network with one buffer for each decoded value, and no map that a decoder alone reads."""
    uses = Counter(each for step in network.steps for each in step.operands)
    uses.update(buffer for buffer, *_ in network.outputs)
    makers = {step.operands[-1]: step for step in network.steps}
    targets: dict[Operand, Operand] = {}
    steps, joined = [], set()
    for step in reversed(network.steps):
        if id(step) in joined:
            continue
        if decoder := decoder_of(step):
            source, earlier, zeros, *own, target = step.operands
            target = targets[earlier] = targets.get(target, target)
            step = replace(step, operands=[source, zeros, zeros, *own, target])
            layer = makers.get(source) if uses[source] == 2 else None
            if layer and (stages := _stages_before(layer, decoder)):
                at = 3 + 2 * len(stages)
                operands = [*layer.operands[:at], *own, *layer.operands[at:-1], target]
                kernel = cheapest_strips([*stages, decoder], _HEIGHTS)
                step = Step(kernel, layer.kind, layer.nodes + step.nodes, operands, dtype=layer.dtype)
                joined.add(id(layer))
        steps.append(step)
    return replace(network, steps=steps[::-1])
