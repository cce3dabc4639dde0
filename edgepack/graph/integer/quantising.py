"""Making a quantised graph: choosing the values to quantise, and putting them and the weights in place."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from edgepack.graph.affine import scaled_image
from edgepack.graph.folding import fold_into_layers
from edgepack.graph.forms import form_of, kind_of
from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.factors import run_factor
from edgepack.graph.integer.form import is_elementwise, mean_of, only_moves, pairing, scalar
from edgepack.graph.names import Names
from edgepack.graph.ops import run_graph, run_node
from edgepack.graph.stored import Stored
from edgepack.graph.subpixel import without_transposed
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


class _Sites:
    def __init__(self, graph: Graph, layers: Collection[str], floats: Collection[str]) -> None:
        self.graph, self.layers = graph, layers
        self.integer: set[str] = set()
        """These values can come from integer layers with no float32 on the way."""
        for node in graph.nodes:
            if node.output in layers or (node.output not in floats and self.follows(node)):
                self.integer.add(node.output)

    def variables(self, node: Node) -> list[str]:
        if scaled := scaled_image(self.graph, node):
            return [scaled[0]]
        return [name for name in node.inputs if scalar(self.graph, name) is None]

    def follows(self, node: Node) -> bool:
        variables = self.variables(node)
        if not self.integer.intersection(variables):
            return False
        if scaled_image(self.graph, node):
            return True
        if (
            only_moves(node)
            or (node.op == "add" and pairing(self.graph, node))
            or mean_of(self.graph, node, QuantParams(1.0), QuantParams(1.0))
        ):
            return self.integer.issuperset(variables) or any(map(self.is_layers_input, variables))
        if len(set(variables)) == 1:
            return node.op == "resize" or is_elementwise(self.graph, node)
        pair = pairing(self.graph, node) or (is_elementwise(self.graph, node) and self.source(node.output))
        return bool(pair) and self.integer.issuperset(variables)

    def is_layers_input(self, name: str) -> bool:
        return any(each.output in self.layers for each in self.graph.consumers[name])

    def source(self, name: str) -> str | None:
        """Return the one other value from which a table could compute this one, or None."""
        node = self.graph.producers.get(name)
        if not (node and is_elementwise(self.graph, node)):
            return None
        inputs = set(self.variables(node))
        found = {self.source(each) or each if self.graph.sole_consumer(each) else each for each in inputs}
        return found.pop() if len(found) == 1 else None

    def takes_bounds(self, name: str) -> bool:
        """Return whether the node that makes the value can clamp it too."""
        if name not in self.integer or not self.graph.sole_consumer(name):
            return False
        node = self.graph.producers[name]
        return node.op != "pad" and (not only_moves(node) or all(map(self.takes_bounds, node.inputs)))

    def find(self) -> dict[str, set[str]]:
        graph = self.graph
        readers: dict[str, set[str]] = {}
        passing: set[str] = set()  # Values that are quantised like what they lead to.
        for node in reversed(graph.nodes):
            name, inputs = node.output, self.variables(node)
            if name not in self.layers and not (
                name in self.integer and (name in readers or name in passing)
            ):
                continue
            private = [each for each in inputs if each in self.integer and graph.sole_consumer(each)]
            if name in self.layers:
                fused = []
            elif node.op == "concat":
                fused = private
            elif only_moves(node):
                fused = private if name in passing else []
                if name not in passing:  # It is quantised like its input.
                    del readers[name]
            elif node.op == "clamp":
                fused = [each for each in private if self.takes_bounds(each)]
            elif scaled_image(graph, node) and not self.source(name):
                fused = [each for each in private if scaled_image(graph, graph.producers[each])]
            elif source := self.source(name):
                fused = [each for each in private if each != source]
            else:
                same = [each for each in private if graph.shapes[each] == graph.shapes[name]]
                fused = [each for each in same if each in self.layers][:1] if node.op == "add" else []
            passing.update(fused)
            for each in set(inputs) - set(fused):
                readers.setdefault(each, set()).add(name)
        for name in self.integer.intersection(readers):  # Nothing has it in float32.
            readers[name] = {each.output for each in graph.consumers[name]}
        return readers


def quantisation_sites(
    graph: Graph, layers: Collection[str], floats: Collection[str] = ()
) -> dict[str, set[str]]:
    """Return the values to quantise so that these layers, and all between them that can, compute in int8.

    With each value come the readers of its int8 form; any other reads float32. Nodes go by their outputs'
    names. The `floats`, which are no layers, compute in float32.
    """
    return _Sites(graph, layers, floats).find()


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


def middle_map(graph: Graph, node: Node, x: Tensor) -> Tensor:
    form = form_of(graph, node)
    return run_factor(form, form.factors[0], x, graph.tensors[node.tensors[form.factors[0].role]])


@torch.no_grad()
def by_extremes(graph: Graph, inputs: Sequence[Tensor], keep_float: Collection[str] = ()) -> Graph:
    """Quantise in the plainest way: nearest weights, and ranges that hold all that these inputs give.

    `keep_float` names layers.
    """
    graph = fold_into_layers(without_transposed(graph, keep_float))
    layers = {node.output for node in graph.nodes if can_quantise(node) and node.layer not in keep_float}
    readers, params, weights, stored = quantisation_sites(graph, layers), {}, {}, dict[str, Stored]()

    def qparams(x: Tensor) -> QuantParams:
        return QuantParams.covering(float(x.min()), float(x.max()))

    def compute(graph: Graph, node: Node, *operands: Tensor) -> Tensor:
        if node.output in layers:
            keys = {role: node.tensors[role] for role in form_of(graph, node).roles}
            stored.update({key: Stored.nearest(graph.tensors[key]) for key in keys.values() - stored.keys()})
            middle = qparams(middle_map(graph, node, *operands)) if len(keys) > 1 else None
            weights[node.output] = Weights({role: stored[key] for role, key in keys.items()}, None, middle)
        result = run_node(graph, node, *operands)
        params[node.output] = qparams(result)
        return result

    run_graph(graph, *inputs, compute=compute)
    params |= dict(zip(graph.inputs, map(qparams, inputs), strict=True))
    return quantised(graph, {name: params[name] for name in readers}, weights, readers)
