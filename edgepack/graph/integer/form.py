"""From a graph with `quantise` nodes to the integer network that it stands for.

PyTorch and the board both run this form, so they agree on what is fused. In it a node with `qparams` gives
int8, and one with an `integer` computes that, from int8. A node with `qparams` and no `integer` only moves
int8 values. Three operators are its own: `table`, `dequantise`, and a `quantise` that gives int8.

A `quantise` node takes over what leads up to it, as far as `rules.RULES` has a fusion for that. A layer of
int8 weights on int8 whose result is not quantised gives float32, as does one whose filters' scales are too
far apart to share a shift. The rest computes in float32.
"""

from collections.abc import Iterable
from dataclasses import replace

from edgepack.graph.affine import scalar_affine
from edgepack.graph.forms import kind_of
from edgepack.graph.graph import Graph, Node, channels_first
from edgepack.graph.integer.layers import has_integer_weights, integer_layer
from edgepack.graph.integer.rules import (
    MAX_NODES,
    Fusion,
    Scope,
    fusions,
    is_class_map,
    lookup,
    only_moves,
    table,
)
from edgepack.graph.integer.tables import with_joined_tables
from edgepack.graph.stored import is_halved, real_options, stored_roles
from edgepack.nn.integer import FULL, Bounds, CentredRounding, QuantParams, largest_channel
from edgepack.util.dtype import FLOAT16, FLOAT32, INT8


def is_quantised(graph: Graph) -> bool:
    """Return whether the graph has quantised values, or weights that are stored in fewer bits."""
    return any(node.op == "quantise" or stored_roles(graph, node) for node in graph.nodes)


def _without_repeats(graph: Graph) -> Graph:
    """Merge equal `quantise` nodes: exporters quantise a value once for each of its readers."""
    first: dict[object, str] = {}
    same: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        node = replace(node, inputs=tuple(same.get(name, name) for name in node.inputs))
        if node.op == "quantise" and node.output not in graph.outputs:
            same[node.output] = first.setdefault((node.inputs, *sorted(node.attrs.items())), node.output)
        nodes.append(node)
    return replace(graph, nodes=nodes).live()


class _Converter:
    """Each value keeps its name for its float32 form. Nodes that nothing reads in the end are dropped."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph.copy()
        self.result = replace(self.graph, nodes=[])
        self.qvalues: dict[str, tuple[str, QuantParams]] = {}
        """This maps each quantised value of the graph to the name of its int8 form and its parameters."""
        layers = {node.output for node in graph.nodes if has_integer_weights(graph, node)}
        self.scope = Scope(self.graph, layers, self.qvalues.__contains__)

    def convert(self) -> Graph:
        for node in self.graph.nodes:
            sources = {self.qparams(name) for name in node.inputs}
            relu = node.op == "clamp" and node.attrs == {"min": 0.0, "max": None}
            if node.op == "quantise":
                qparams, (name,) = QuantParams(node.attrs["scale"], node.attrs["zero"]), node.inputs
                if "as_rows" in node.attrs:
                    self.define(node, self.rounded_in_place(name, qparams), qparams)
                else:
                    self.define(node, self.quantised_as(name, qparams, FULL, node), qparams)
            elif (relu or only_moves(node)) and len(sources) == 1 and (shared := sources.pop()):
                self.define(node, self.taken_over(node, shared, FULL) or "", shared)
            else:
                self.result.nodes.append(node)
        # Only now is it known which layers are needed in float32.
        self.result = self.result.live().copy()
        return replace(self.result, nodes=[self.in_float(node) for node in self.result.nodes]).live()

    def qparams(self, name: str) -> QuantParams | None:
        return self.qvalues[name][1] if name in self.qvalues else None

    def define(self, node: Node, qvalues: str, qparams: QuantParams) -> None:
        self.qvalues[node.output] = qvalues, qparams
        self.result.nodes.append(
            Node("dequantise", node.layer, (qvalues,), node.output, integer=qparams.dequantise)
        )

    def in_float(self, node: Node) -> Node:
        if is_class_map(self.graph, node) and node.inputs[0] in self.qvalues:
            return replace(node, inputs=(self.qvalues[node.inputs[0]][0],), integer=largest_channel)
        if node.output not in self.scope.layers or node.inputs[0] not in self.qvalues:
            return node
        qvalues, qparams = self.qvalues[node.inputs[0]]
        return replace(node, inputs=(qvalues,), integer=integer_layer(self.graph, node, qparams, None))

    def add(self, node: Node, inputs: list[str], qparams: QuantParams) -> str:
        name = f"{node.output}\0int8 {len(self.result.nodes)}"
        self.result.shapes[name] = self.graph.shapes[node.output]
        self.result.nodes.append(
            replace(node, inputs=tuple(inputs), output=name, dtype=INT8, qparams=qparams)
        )
        return name

    def fused(self, candidates: Iterable[Fusion], qparams: QuantParams, bounds: Bounds) -> str | None:
        """Emit the first of the fusions that can be built, and return its output's name."""
        for fusion in candidates:
            known = [self.qvalues[name] for name in fusion.reads if name in self.qvalues]
            if len(known) == len(fusion.reads) and (
                node := fusion.build([q for _, q in known], qparams, bounds)
            ):
                return self.add(node, [name for name, _ in known], qparams)
        return None

    def quantised_as(
        self, name: str, qparams: QuantParams, bounds: Bounds, reader: Node, depth: int = 0
    ) -> str:
        """Return the name of the value's int8 form within the bounds, or "" if nothing can apply them."""
        if self.qparams(name) == qparams and bounds == FULL:
            return self.qvalues[name][0]
        node = self.graph.producers.get(name)
        if name in self.qvalues:
            found = self.fused([lookup(self.graph, [], name, reader.layer)], qparams, bounds)
        else:
            # A table is cheap enough to compute again what another node reads in float32.
            found = self.fused(table(self.scope, node), qparams, bounds) if node else None
        if node and not found and depth < MAX_NODES and self.graph.sole_consumer(name):
            found = self.taken_over(node, qparams, bounds, depth)
        if found or bounds != FULL:  # With bounds the reader is a clamp, which float kernels take over.
            return found or ""
        return self.rounded(name, qparams)

    def rounded(self, name: str, qparams: QuantParams, **attrs: bool) -> str:
        layer = self.graph.producers[name].layer if name in self.graph.producers else "input"
        return self.add(
            Node("quantise", layer, (name,), name, attrs, integer=qparams.quantise), [name], qparams
        )

    def rounded_in_place(self, name: str, qparams: QuantParams) -> str:
        """Round a value where it stands. The scaling of a channels-last picture becomes part of that."""
        source, scale, shift = scalar_affine(self.graph, name)
        if source == name or channels_first(self.graph.shapes[name]) == self.graph.shapes[name]:
            return self.rounded(name, qparams, as_rows=True)
        rounding = CentredRounding(-shift / scale, QuantParams(qparams.scale / scale, qparams.zero))
        node = Node("quantise", self.graph.producers[name].layer, (), name, {"as_rows": True})
        return self.add(replace(node, integer=rounding), [source], qparams)

    def taken_over(self, node: Node, qparams: QuantParams, bounds: Bounds, depth: int = 0) -> str | None:
        """Emit the node's integer form and return its output's name, or None if it has none."""
        if node.op == "clamp":
            low, high = (
                default if limit is None else qparams.qvalue(limit)
                for limit, default in zip((node.attrs["min"], node.attrs["max"]), FULL, strict=True)
            )
            low, high = (min(max(each, bounds[0]), bounds[1]) for each in (min(low, high), high))
            return self.quantised_as(node.inputs[0], qparams, (low, high), node, depth + 1)
        if not only_moves(node):
            return self.fused(fusions(self.scope, node), qparams, bounds)
        if node.op == "pad" and not bounds[0] <= qparams.zero <= bounds[1]:
            return None
        inputs = [self.quantised_as(name, qparams, bounds, node, depth + 1) for name in node.inputs]
        attrs = node.attrs | ({"value": float(qparams.zero)} if node.op == "pad" else {})
        return self.add(replace(node, attrs=attrs), inputs, qparams) if all(inputs) else None


def integer_form(graph: Graph) -> Graph:
    """Return the integer network. A graph that is one already, or has no `quantise`, stays as it is."""
    if not any(node.op == "quantise" and not node.qparams for node in graph.nodes):
        return graph
    return with_joined_tables(_Converter(_without_repeats(graph)).convert())


def precision(graph: Graph, node: Node) -> str:
    """Return the name of the `DType` that a node of the integer form multiplies in."""
    kind = kind_of(node.op, node.attrs)
    return (INT8 if node.qparams or node.integer else kind.dtype if kind else FLOAT32).name


def layer_precisions(graph: Graph) -> dict[str, str]:
    """Return the `precision` of each weighted layer, by its name. A float graph gives none."""
    form = integer_form(graph)
    names = (
        {node.layer for node in graph.nodes if kind_of(node.op, node.attrs)} if is_quantised(graph) else ()
    )
    layers = [node for node in form.nodes if node.layer in names and kind_of(node.op, node.attrs)]
    return {node.layer: FLOAT16.name if is_halved(form, node) else precision(form, node) for node in layers}


def with_real_weights(graph: Graph) -> Graph:
    """Return the graph with float32 weights for each layer that does not compute in integers."""
    result, nodes = graph.copy(), []
    for node in graph.nodes:
        if not node.integer and (roles := stored_roles(graph, node)):
            real = real_options(node.attrs | {role: graph.tensors[key] for role, key in node.tensors.items()})
            keys = {role: key for role, key in node.tensors.items() if role in real}
            keys |= {role: f"{keys[role]}\0{node.tensors.get(f'{role}_scale')}" for role in roles}
            result.tensors.update({keys[role]: real[role] for role in roles})
            node = replace(node, attrs={k: v for k, v in node.attrs.items() if k in real}, tensors=keys)
        nodes.append(node)
    return replace(result, nodes=nodes).live()
