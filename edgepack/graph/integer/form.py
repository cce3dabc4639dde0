"""From a graph with `quantise` nodes to the integer network that it stands for.

PyTorch and the board both run this form, so they agree on what is fused. In it a node with `qparams` gives
int8, and one with an `integer` computes that, from int8. A node with `qparams` and no `integer` only moves
int8 values. Three operators are its own: `table`, `dequantise`, and a `quantise` that gives int8.

A `quantise` node takes over what leads up to it, as far as nothing else reads the values on the way:

    layer [+ residual] [clamp]      int8 weights on int8; the residual is int8 of the same shape
    add, sub, mul [clamp]           of two values in int8: of one shape, or an image and its channels
    mean or average pool [clamp]    of an image in int8, with one divisor
    batch norm and the like [clamp] of an image in int8, which becomes a depthwise 1x1 layer
    bilinear resize [clamp]         of an image in int8
    pointwise operators             any number, on one value in int8 and on scalars: a table
    moves of any of these           concatenation, slicing, max pooling and the like

A layer of int8 weights on int8 whose result is not quantised gives float32, as does one
whose filters' scales are too far apart to share a shift. The rest computes in float32.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgepack.graph.affine import scaled_image
from edgepack.graph.forms import form_of, kind_of
from edgepack.graph.graph import Graph, Node, Shape
from edgepack.graph.ops import resize_places, run_operator
from edgepack.graph.stored import is_halved, real_options, stored_roles
from edgepack.graph.vocabulary import Trait, having
from edgepack.graph.window import Window
from edgepack.nn.integer import (
    FULL,
    HIGH,
    LOW,
    MAX_TERM,
    SPAN,
    Bilinear,
    Bounds,
    IntegerConv,
    IntegerLayer,
    Mean,
    Product,
    QuantParams,
    Sum,
    Table,
    can_add,
    can_requantise,
    reach_of,
)
from edgepack.util.dtype import FLOAT16, FLOAT32, INT8

_MOVES = (
    *having(Trait.VIEW),
    *("concat", "pad", "resize", "pixel_shuffle", "pixel_unshuffle", "max_pool2d", "adaptive_max_pool2d"),
)
_MAX_NODES = 32
"""A table holds at most this many nodes, and a `quantise` looks back through as many."""


def is_quantised(graph: Graph) -> bool:
    """Return whether the graph has quantised values, or weights that are stored in fewer bits."""
    return any(node.op == "quantise" or stored_roles(graph, node) for node in graph.nodes)


def only_moves(node: Node) -> bool:
    """Return whether each output element is an input element or zero, by a rule that scaling keeps."""
    return node.op in _MOVES and node.attrs.get("mode") != "bilinear" and not node.attrs.get("value")


def scalar(graph: Graph, name: str) -> Tensor | None:
    constant = graph.made_by(name, "constant")
    return graph.tensors[constant.tensors["value"]] if constant and prod(graph.shapes[name]) == 1 else None


def is_elementwise(graph: Graph, node: Node) -> bool:
    return node.op in having(Trait.POINTWISE) + having(Trait.BROADCASTS) and all(
        graph.shapes[name] == graph.shapes[node.output] or scalar(graph, name) is not None
        for name in node.inputs
    )


def pairing(graph: Graph, node: Node) -> int:
    """Return 1 for a sum or product with an integer form, -1 if its inputs must swap for that, else 0.

    They have one shape, or the second has one value for each channel of an image.
    """
    if node.op not in ("add", "sub", "mul"):
        return 0
    for order in (1,) if node.op == "sub" else (1, -1):
        first, second = (graph.shapes[name] for name in node.inputs[::order])
        if first == second or (len(first) == 4 and second == (*first[:2], 1, 1)):
            return order
    return 0


def mean_of(
    graph: Graph, node: Node, source: QuantParams, target: QuantParams, bounds: Bounds = FULL
) -> Mean | None:
    """Return the integer form of an average, or None if the node is no average that has one."""
    if node.op not in ("mean", "adaptive_avg_pool2d", "avg_pool2d"):
        return None
    shape, out, attrs = graph.shapes[node.inputs[0]], graph.shapes[node.output], node.attrs
    count = max(prod(attrs.get("kernel", shape[2:])), attrs.get("divisor") or 1)
    # Its weights of 1 can get no coarser, so the sum and the result's zero point must fit as they are.
    if len(shape) != 4 or count * max(1, target.scale / source.scale) * SPAN > MAX_TERM:
        return None
    whole = Mean(source, target, bounds)
    if node.op == "mean" and sorted(attrs["axes"]) == [2, 3]:
        return replace(whole, keepdim=attrs["keepdim"])
    if node.op == "adaptive_avg_pool2d" and not (shape[2] % out[2] or shape[3] % out[3]):
        kernel = shape[2] // out[2], shape[3] // out[3]
        return whole if out[2:] == (1, 1) else replace(whole, kernel=kernel, stride=kernel)
    if node.op != "avg_pool2d":
        return None
    window = Window.of(attrs, shape[2:], attrs["kernel"])
    if window.out != out[2:] or (
        any(window.padding) and not (attrs["count_include_pad"] or attrs["divisor"])
    ):
        return None
    if window.kernel == shape[2:] and out[2:] == (1, 1) and not (any(window.padding) or attrs["divisor"]):
        return whole
    return Mean(source, target, bounds, window.kernel, window.stride, window.padding, attrs["divisor"])


def _places(attrs: dict[str, Any], resized: Shape, axis: int, size: int) -> Tensor:
    return resize_places(attrs, axis, size, resized[axis])


def _filters(graph: Graph, node: Node) -> list[np.ndarray]:
    """Return each factor's int8 weights, as `[out, in / groups, height, width]`."""
    found = []
    for factor in form_of(graph, node).factors:
        qvalues = graph.tensors[node.tensors[factor.role]].numpy().reshape(factor.shape)
        read = qvalues[:, : factor.in_channels // factor.groups]
        found.append(np.tile(read, (factor.groups, 1, 1, 1)) if factor.shared else read)
    return found


def _has_integer_weights(graph: Graph, node: Node) -> bool:
    kind = kind_of(node.op, node.attrs)
    if not kind or any(graph.tensor_dtype(node.tensors[role]) != INT8 for role in kind.roles):
        return False
    if len(kind.roles) > 1 and "middle" not in node.attrs:
        return False
    return all(reach_of(qvalues).max() <= MAX_TERM for qvalues in _filters(graph, node))


def _scales(graph: Graph, node: Node, role: str, count: int) -> np.ndarray:
    return np.resize(graph.tensors[node.tensors[f"{role}_scale"]].numpy(), count)


def _gives_int8(graph: Graph, node: Node, source: QuantParams, target: QuantParams) -> bool:
    """Return whether the layer's last factor can round straight to the target."""
    role, qvalues = form_of(graph, node).factors[-1].role, _filters(graph, node)[-1]
    step = QuantParams(*node.attrs.get("middle", source)).scale * _scales(
        graph, node, role, len(qvalues)
    ).astype(float)
    return can_requantise(step, reach_of(qvalues), target)


def _integer_layer(
    graph: Graph,
    node: Node,
    source: QuantParams,
    target: QuantParams | None,
    bounds: Bounds,
    residual: QuantParams | None,
) -> IntegerLayer:
    form, factors = form_of(graph, node), []
    for factor, qvalues in zip(form.factors, _filters(graph, node), strict=True):
        scale = _scales(graph, node, factor.role, len(qvalues))
        if factor.role == form.factors[-1].role:
            bias = graph.tensors[node.tensors["bias"]].numpy() if "bias" in node.tensors else None
            conv = IntegerConv.of(qvalues, scale, bias, source, target, bounds, residual)
        else:
            conv = IntegerConv.of(qvalues, scale, None, source, source := QuantParams(*node.attrs["middle"]))
        window = {name: getattr(factor.window, name) for name in ("stride", "padding", "dilation")}
        factors.append(replace(conv, **window, groups=factor.groups, padding_mode=form.padding_mode))
    return IntegerLayer(tuple(factors), form.on_images)


def _without_repeats(graph: Graph) -> Graph:
    """Merge equal `quantise` nodes: exporters quantise a value once for each of its readers."""
    first: dict[object, str] = {}
    same: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        node = replace(node, inputs=tuple(same.get(name, name) for name in node.inputs))
        if node.op == "quantise" and node.output not in graph.outputs:
            same[node.output] = first.setdefault((node.inputs, QuantParams(**node.attrs)), node.output)
        nodes.append(node)
    return replace(graph, nodes=nodes).live()


class _Converter:
    """Each value keeps its name for its float32 form. Nodes that nothing reads in the end are dropped."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.result = graph, replace(graph.copy(), nodes=[])
        self.qvalues: dict[str, tuple[str, QuantParams]] = {}
        """This maps each quantised value of the graph to the name of its int8 form and its parameters."""
        self.layers = {node.output for node in graph.nodes if _has_integer_weights(graph, node)}

    def convert(self) -> Graph:
        for node in self.graph.nodes:
            sources = {self.qparams(name) for name in node.inputs}
            relu = node.op == "clamp" and node.attrs == {"min": 0.0, "max": None}
            if node.op == "quantise":
                qparams = QuantParams(**node.attrs)
                self.define(node, self.quantised_as(node.inputs[0], qparams, FULL, node), qparams)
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
        if node.qparams or not stored_roles(self.graph, node):
            return node
        if self.is_integer(node):
            qvalues, qparams = self.qvalues[node.inputs[0]]
            layer = _integer_layer(self.graph, node, qparams, None, FULL, None)
            return replace(node, inputs=(qvalues,), integer=layer)
        return node

    def is_integer(self, node: Node) -> bool:
        return node.output in self.layers and node.inputs[0] in self.qvalues

    def add(
        self,
        node: Node,
        inputs: list[str],
        qparams: QuantParams,
        integer: Callable[..., Tensor] | None = None,
    ) -> str:
        name = f"{node.output}\0int8 {len(self.result.nodes)}"
        self.result.shapes[name] = self.graph.shapes[node.output]
        self.result.nodes.append(
            replace(node, inputs=tuple(inputs), output=name, dtype=INT8, qparams=qparams, integer=integer)
        )
        return name

    def quantised_as(
        self, name: str, qparams: QuantParams, bounds: Bounds, reader: Node, depth: int = 0
    ) -> str:
        """Return the name of the value's int8 form within the bounds, or "" if nothing can apply them."""
        if self.qparams(name) == qparams and bounds == FULL:
            return self.qvalues[name][0]
        node = self.graph.producers.get(name)
        if found := self.table(name, qparams, bounds, reader):
            return found
        private = node and depth < _MAX_NODES and self.graph.sole_consumer(name)
        if node and private and (found := self.taken_over(node, qparams, bounds, depth)):
            return found
        if bounds != FULL:  # The reader is a clamp, which float kernels take over.
            return ""
        quantise = Node("quantise", node.layer if node else "input", (name,), name)
        return self.add(quantise, [name], qparams, qparams.quantise)

    def taken_over(self, node: Node, qparams: QuantParams, bounds: Bounds, depth: int = 0) -> str | None:
        """Emit the node's integer form and return its output's name, or None if it has none."""
        known = [self.qvalues[name] for name in node.inputs if name in self.qvalues]
        names, sources = [name for name, _ in known], [each for _, each in known]
        if node.op == "clamp":
            low, high = (
                default if limit is None else qparams.qvalue(limit)
                for limit, default in zip((node.attrs["min"], node.attrs["max"]), FULL, strict=True)
            )
            low, high = (min(max(each, bounds[0]), bounds[1]) for each in (min(low, high), high))
            return self.quantised_as(node.inputs[0], qparams, (low, high), node, depth + 1)
        if only_moves(node):
            if node.op == "pad" and not bounds[0] <= qparams.zero <= bounds[1]:
                return None
            inputs = [self.quantised_as(name, qparams, bounds, node, depth + 1) for name in node.inputs]
            attrs = node.attrs | ({"value": float(qparams.zero)} if node.op == "pad" else {})
            return self.add(replace(node, attrs=attrs), inputs, qparams) if all(inputs) else None
        if self.is_integer(node):
            if not _gives_int8(self.graph, node, sources[0], qparams):
                return None
            return self.add(
                node, names, qparams, _integer_layer(self.graph, node, sources[0], qparams, bounds, None)
            )
        if found := self.as_depthwise(node, qparams, bounds):
            return found
        integer: Callable[..., Tensor] | None = None
        if known and node.op == "resize":
            places = partial(_places, node.attrs, self.graph.shapes[node.output][2:])
            integer = Bilinear.of(places, sources[0], qparams, bounds)
        elif len(known) == len(node.inputs) == 1:
            integer = mean_of(self.graph, node, sources[0], qparams, bounds)
        elif len(known) == 2 and (order := pairing(self.graph, node)):
            names, (first, second) = names[::order], sources[::order]
            if node.op == "mul":
                integer = Product.of(first, second, qparams, bounds)
            else:
                integer = Sum.of(first, second, 1 if node.op == "add" else -1, qparams, bounds)
        elif len(known) == 1 and node.op == "add":
            return self.with_residual(node, qparams, bounds)
        return self.add(node, names, qparams, integer) if integer else None

    def as_depthwise(self, last: Node, qparams: QuantParams, bounds: Bounds) -> str | None:
        """Emit a depthwise layer if the node, and any before it, scale and shift an int8 image's channels."""
        node: Node | None = last
        scale, shift = np.ones(1), np.zeros(1)
        while node and (found := scaled_image(self.graph, node)):
            name, (own_scale, own_shift) = found
            scale, shift = scale * own_scale, scale * own_shift + shift
            if name in self.qvalues:
                (qvalues, source), key = self.qvalues[name], f"{last.output}\0signs"
                weight = (np.sign(scale) * HIGH).astype(np.int8).reshape(-1, 1, 1, 1)
                if not can_requantise(source.scale * np.abs(scale) / HIGH, reach_of(weight), qparams):
                    return None
                conv = IntegerConv.of(weight, np.abs(scale) / HIGH, shift, source, qparams, bounds)
                attrs = {"stride": [1, 1], "padding": [0] * 4, "groups": len(weight)}
                self.result.tensors[key] = torch.from_numpy(weight)
                layer = replace(last, op="conv2d", attrs=attrs | {"macs": 0}, tensors={"weight": key})
                return self.add(layer, [qvalues], qparams, IntegerLayer((replace(conv, groups=len(weight)),)))
            node = self.graph.producers.get(name)
        return None

    def with_residual(self, add: Node, qparams: QuantParams, bounds: Bounds) -> str | None:
        branch, shortcut = sorted(add.inputs, key=self.qvalues.__contains__)
        node, (qvalues, own) = self.graph.producers.get(branch), self.qvalues[shortcut]
        shape = self.graph.shapes[branch]
        if not (
            node and self.is_integer(node) and self.graph.sole_consumer(branch) and can_add(own, qparams)
        ):
            return None
        if shape != self.graph.shapes[shortcut] or not (
            form_of(self.graph, node).on_images or len(shape) == 2
        ):
            return None
        source, source_qparams = self.qvalues[node.inputs[0]]
        if not _gives_int8(self.graph, node, source_qparams, qparams):
            return None
        layer = _integer_layer(self.graph, node, source_qparams, qparams, bounds, own)
        return self.add(node, [source, qvalues], qparams, layer)

    def table(self, name: str, qparams: QuantParams, bounds: Bounds, reader: Node) -> str | None:
        """Emit a table if the value is an elementwise function of one int8 value, and return its name."""
        graph, values, sources = self.graph, dict[str, Tensor](), list[str]()
        visits = iter(range(_MAX_NODES))

        def visit(name: str) -> bool:
            node = graph.producers.get(name)
            if name in values:
                return True
            if name in self.qvalues:
                sources.append(name)
                own = self.qvalues[name][1]
                values[name] = (torch.arange(LOW, HIGH + 1).double() - own.zero) * own.scale
            elif (constant := scalar(graph, name)) is not None:
                values[name] = constant.double().reshape(1)
            elif node and is_elementwise(graph, node) and next(visits, None) is not None:
                if not all(map(visit, node.inputs)):
                    return False
                values[name] = run_operator(node.op, [values[each] for each in node.inputs], node.attrs, ())
            return name in values

        if not visit(name) or len(sources) != 1 or graph.shapes[sources[0]] != graph.shapes[name]:
            return None
        entries = ((values[name] / qparams.scale).nan_to_num(0).round() + qparams.zero).clamp(*bounds)
        layer = (reader if name in self.qvalues else graph.producers[name]).layer
        table = Table(entries.to(torch.int8).numpy())
        return self.add(Node("table", layer, (), name), [self.qvalues[sources[0]][0]], qparams, table)


def integer_form(graph: Graph) -> Graph:
    """Return the integer network. A graph that is one already, or has no `quantise`, stays as it is."""
    if not any(node.op == "quantise" and not node.qparams for node in graph.nodes):
        return graph
    return _Converter(_without_repeats(graph)).convert()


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
