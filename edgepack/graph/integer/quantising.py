"""Making a quantised graph: putting the rounding of values, and the rounded weights, in place."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from edgepack.graph.folding import fold_into_layers
from edgepack.graph.forms import form_of, kind_of
from edgepack.graph.graph import Graph, Node, channels_first
from edgepack.graph.integer.factors import run_factor
from edgepack.graph.integer.sites import quantisation_sites
from edgepack.graph.names import Names
from edgepack.graph.ops import run_graph, run_node
from edgepack.graph.patterns import with_whole_operators
from edgepack.graph.stored import Stored
from edgepack.graph.subpixel import without_transposed
from edgepack.graph.vocabulary import Trait, having
from edgepack.nn.curves import finest_fraction
from edgepack.nn.integer import QuantParams
from edgepack.util.dtype import FLOAT32


@dataclass(frozen=True)
class Weights:
    """These are the quantised weights of one layer."""

    factors: Mapping[str, Stored] = field(default_factory=dict)
    """The factors go by role. One that is missing stays as it is."""
    bias: Tensor | None = None
    """The bias is float32, or None if it does not change."""
    middle: QuantParams | None = None
    """This quantises the map between two factors. Without it the layer computes in float32."""


def can_quantise(node: Node) -> bool:
    kind = kind_of(node.op, node.attrs)
    return bool(kind and kind.dtype == FLOAT32)


def _is_rows(graph: Graph, name: str) -> bool:
    """Return whether only linear layers read the value, and a norm or a product writes its elements."""
    kinds = [kind_of(node.op, node.attrs) for node in graph.consumers[name]]
    while (node := graph.producers.get(name)) and node.op in (*having(Trait.VIEW), "concat", "add", "mul"):
        computed = [each for each in node.inputs if not graph.made_by(each, "constant")]
        if not computed or (computed[1:] and node.op != "concat"):
            return False
        name = computed[0]
    return bool(graph.made_by(name, "layer_norm", "matmul")) and all(x and not x.on_images for x in kinds)


def _to_channels_first(graph: Graph, name: str) -> Node | None:
    """Return the permute that makes the value of a channels-last picture, which is rounded as it lies."""
    node = graph.made_by(name, "permute")
    is_turn = node and node.attrs["axes"] == [0, 3, 1, 2]
    return (
        node
        if is_turn and node and channels_first(graph.shapes[node.inputs[0]]) == graph.shapes[name]
        else None
    )


def quantised(
    graph: Graph,
    params: Mapping[str, QuantParams],
    weights: Mapping[str, Weights],
    readers: Mapping[str, Collection[str]] | None = None,
) -> Graph:
    """Return the graph with these values quantised, and these weights. Nodes go by their outputs' names.

    Without `readers`, every node reads the int8 form. An output of the graph stays as it was computed.
    Layers that are given one tensor share it.
    """
    result, nodes = graph.copy(), list[Node]()
    values, keys, known = Names(set(graph.shapes)), Names(set(graph.tensors)), dict[int, str]()
    qvalues: dict[str, str] = {}

    def quantise(name: str, layer: str) -> None:
        if name in params:
            qvalues[name] = values.new(f"{name}q")
            result.shapes[qvalues[name]] = graph.shapes[name]
            attrs = {"scale": float(params[name].scale), "zero": int(params[name].zero)}
            if turn := _to_channels_first(graph, name):
                source = values.new(f"{turn.inputs[0]}q")
                result.shapes[source] = graph.shapes[turn.inputs[0]]
                nodes.append(Node("quantise", layer, turn.inputs, source, attrs | {"as_rows": True}))
                nodes.append(replace(turn, inputs=(source,), output=qvalues[name]))
                return
            attrs |= {"as_rows": True} if _is_rows(graph, name) else {}
            nodes.append(Node("quantise", layer, (name,), qvalues[name], attrs))

    def with_weights(node: Node, new: Weights) -> Node:
        tensors = {} if new.bias is None else {"bias": new.bias}
        for role, stored in new.factors.items():
            tensors |= stored.by_role(role)
        for role, tensor in tensors.items():
            if id(tensor) not in known:
                known[id(tensor)] = keys.new(f"{node.layer}.{role}")
                result.tensors[known[id(tensor)]] = tensor.detach().clone(
                    memory_format=torch.contiguous_format
                )
        replaced = {f"{role}_scale" for role in new.factors}
        kept = {role: key for role, key in node.tensors.items() if role not in replaced}
        middle = {"middle": [float(new.middle.scale), int(new.middle.zero)]} if new.middle else {}
        own = {role: known[id(tensor)] for role, tensor in tensors.items()}
        return replace(node, attrs=node.attrs | middle, tensors=kept | own)

    for name in graph.inputs:
        quantise(name, "input")
    for node in graph.nodes:
        inputs = (
            qvalues[name] if name in qvalues and (readers is None or node.output in readers[name]) else name
            for name in node.inputs
        )
        node = replace(node, inputs=tuple(inputs))
        nodes.append(with_weights(node, weights[node.output]) if node.output in weights else node)
        quantise(node.output, node.layer)
    return replace(result, nodes=nodes).live()


def with_curves(graph: Graph, fractions: Mapping[str, int]) -> Graph:
    """Give the layers that write these values a `sum_fraction`, so that they take over their activations."""
    attrs = {name: {"sum_fraction": fraction} for name, fraction in fractions.items()}
    return replace(graph, nodes=[replace(n, attrs=n.attrs | attrs.get(n.output, {})) for n in graph.nodes])


def middle_map(graph: Graph, node: Node, x: Tensor) -> Tensor:
    form = form_of(graph, node)
    return run_factor(form, form.factors[0], x, graph.tensors[node.tensors[form.factors[0].role]])


@torch.no_grad()
def by_extremes(graph: Graph, inputs: Sequence[Tensor], keep_float: Collection[str] = ()) -> Graph:
    """Quantise in the plainest way: nearest weights, and ranges that hold all that these inputs give.

    `keep_float` names layers.
    """
    graph = fold_into_layers(with_whole_operators(without_transposed(graph, keep_float)))
    layers = {node.output for node in graph.nodes if can_quantise(node) and node.layer not in keep_float}
    weights, stored = {}, dict[str, Stored]()
    ends = {name: torch.stack(x.aminmax()) for name, x in zip(graph.inputs, inputs, strict=True)}

    def qparams(x: Tensor) -> QuantParams:
        return QuantParams.covering(float(x.min()), float(x.max()))

    def compute(graph: Graph, node: Node, *operands: Tensor) -> Tensor:
        if node.output in layers:
            keys = {role: node.tensors[role] for role in form_of(graph, node).roles}
            stored.update({key: Stored.nearest(graph.tensors[key]) for key in keys.values() - stored.keys()})
            middle = qparams(middle_map(graph, node, *operands)) if len(keys) > 1 else None
            weights[node.output] = Weights({role: stored[key] for role, key in keys.items()}, None, middle)
        result = run_node(graph, node, *operands)
        ends[node.output] = torch.stack(result.aminmax())
        return result

    run_graph(graph, *inputs, compute=compute)
    fractions = {
        name: fraction
        for name in layers
        if (after := graph.sole_consumer(name))
        and (fraction := finest_fraction(after.op, after.attrs, *ends[name].tolist()))
    }
    graph = with_curves(graph, fractions)
    sites = quantisation_sites(graph, layers)
    params = {
        name: qparams(torch.cat([ends[x] for x in sources])) for own, sources in sites.groups for name in own
    }
    return quantised(graph, params, weights, sites.readers)
