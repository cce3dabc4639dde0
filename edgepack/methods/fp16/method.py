"""`--method fp16` stores each layer's weights as halves, unless a value of it would not fit one.

A core with half-precision arithmetic computes such a convolution in it, with its residual and activation.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from edgepack.graph.folding import fold_into_layers
from edgepack.graph.forms import form_of
from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.factors import middle_of
from edgepack.graph.integer.form import with_real_weights
from edgepack.graph.integer.quantising import can_quantise
from edgepack.graph.vocabulary import Trait, having
from edgepack.methods.core.context import Context, Outcome
from edgepack.methods.core.editing import arranged_like, rebuilt
from edgepack.methods.core.options import CalibratedOptions
from edgepack.methods.core.plan import LayerPlan
from edgepack.methods.fitting.batches import Calibration
from edgepack.util.errors import EdgepackError

_LARGEST = torch.finfo(torch.float16).max
_HEADROOM = 16
"""This factor leaves room for partial sums, and for inputs unlike those that calibrate."""
_WINOGRAD_GAIN = 100
"""The transform of F(4x4, 3x3) magnifies an input by at most this."""
_SMALLEST = 2**-8
"""A map's largest value must be at least this, since halves lose bits below 2^-14."""
_ROUNDING = 2**-10
"""A larger relative error in a tensor of weights comes only from a lack of range."""


def run(context: Context, options: CalibratedOptions) -> Outcome:
    model = context.model
    if context.recipe.epochs:
        raise EdgepackError(
            "--method fp16 has nothing to train; leave --epochs out, or train the model first"
        )
    graph = fold_into_layers(with_real_weights(model.graph))
    nodes = defaultdict[str, list[Node]](list)
    for node in filter(can_quantise, graph.nodes):
        nodes[node.layer].append(node)
    reasons = {
        layer.name: "excluded" if layer.is_excluded else f"a {layer.nodes[0].op}"
        for layer in context.layers
        if layer.is_excluded or layer.name not in nodes
    }
    able = [layer.name for layer in context.layers if layer.name not in reasons]
    if context.plan:
        rows = context.plan.rows_to_apply(dict.fromkeys(able, ("fp16",)), reasons)
        reasons |= dict.fromkeys(set(able) - {row.name for row in rows}, "float32 in the plan")
    else:
        peaks = _peaks(graph, context.examples.for_ranges(options.samples, options.plain, graph))
        for name in able:
            if fault := next((each for node in nodes[name] for each in _faults(graph, node, peaks)), None):
                reasons[name] = fault
    if not (chosen := [node for name in able if name not in reasons for node in nodes[name]]):
        why = "; ".join([*dict.fromkeys(reasons.values())][:3])
        raise EdgepackError(f"no layer of {model.name} can be in fp16 ({why}); keep it in float32")
    result = rebuilt(model, _halved(graph, chosen))
    rows = [
        LayerPlan.of(layer, None, reasons[layer.name])
        if layer.name in reasons
        else LayerPlan.of(layer, None, None, form="fp16")
        for layer in context.layers
    ]
    return Outcome(arranged_like(model, result.module), context.describe(rows), label="fp16")


def _peaks(graph: Graph, inputs: Calibration) -> dict[str, float]:
    """Find the largest size that each value reaches."""
    peaks = defaultdict[str, float](float)

    def watch(name: str, x: Tensor) -> None:
        peaks[name] = max(peaks[name], *(abs(float(each)) for each in x.aminmax()))

    inputs.observe(inputs.prepared(graph), "Measuring ranges", watch)
    return peaks


def _faults(graph: Graph, node: Node, peaks: Mapping[str, float]) -> Iterator[str]:
    form = form_of(graph, node)
    for role, key in node.tensors.items():
        tensor = graph.tensors[key].detach()
        if not tensor.half().isfinite().all():
            yield f"its {role} reaches {tensor.abs().max():.3g}, which overflows"
        if role in form.roles and (tensor.half() - tensor).norm() > _ROUNDING * tensor.norm():
            yield f"its {role} is too small for halves"
    if not form.on_images:  # Which computes in float32 everywhere.
        return
    rooms = {
        name: _WINOGRAD_GAIN if each.window.kernel != (1, 1) and each.shape[1] > 1 else _HEADROOM
        for name, each in zip((node.inputs[0], middle_of(node)), form.factors, strict=False)
    }
    for name, room in (dict.fromkeys(_results(graph, node), _HEADROOM) | rooms).items():
        if peaks[name] * room > _LARGEST:
            yield f"values reach {peaks[name]:.3g}, and could overflow"
        if 0 < peaks[name] < _SMALLEST:
            yield f"values stay below {peaks[name]:.2g}, where halves lose bits"


def _results(graph: Graph, node: Node) -> list[str]:
    """List the layer's output, and the values of any residual sum and activation that may fuse with it."""
    names = [node.output]
    for ops in (("add",), having(Trait.POINTWISE)):
        if after := graph.sole_consumer(names[-1], *ops):
            names += [*after.inputs, after.output]
    return names


def _halved(graph: Graph, chosen: list[Node]) -> Graph:
    """Store these layers' weights as halves. A tensor that a float32 layer reads too is held twice."""
    result, outputs, nodes = graph.copy(), {node.output for node in chosen}, []
    kept = {key for node in graph.nodes if node.output not in outputs for key in node.tensors.values()}
    for node in graph.nodes:
        for role in form_of(graph, node).roles if node.output in outputs else ():
            old = node.tensors[role]
            key = f"{old}_half" if old in kept else old
            result.tensors[key] = graph.tensors[old].detach().half()
            node = replace(node, tensors=node.tensors | {role: key})
        nodes.append(node)
    return replace(result, nodes=nodes)
