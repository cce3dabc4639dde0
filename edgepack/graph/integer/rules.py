"""The table of integer fusions: the groups of nodes that run as one operator from int8 to int8.

The quantiser reads `RULES` to decide which values to quantise, and `integer_form` reads it to build the
operators, so the two cannot disagree. A new fusion is a function and a row.

Both also let a clamp, or an operator that only moves values, pass its quantisation on to whatever it reads.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgepack.graph.affine import affine_of, scaled_image
from edgepack.graph.forms import form_of
from edgepack.graph.graph import Graph, Node, Shape
from edgepack.graph.integer.layers import integer_layer
from edgepack.graph.ops import resize_places, run_operator
from edgepack.graph.vocabulary import RESIZE_TAPS, Trait, having
from edgepack.graph.window import Window
from edgepack.nn.curves import Curve, curve_of
from edgepack.nn.integer import (
    HIGH,
    LOW,
    MAX_CLASSES,
    MAX_TERM,
    SPAN,
    Bilinear,
    Bounds,
    Ending,
    IntegerConv,
    IntegerLayer,
    Mean,
    Product,
    QuantParams,
    Sum,
    Table,
    reach_of,
)

_MOVES = (
    *having(Trait.VIEW),
    *("concat", "pad", "resize", "pixel_shuffle", "pixel_unshuffle", "max_pool2d", "adaptive_max_pool2d"),
)
MAX_NODES = 32
"""A fusion holds at most this many nodes."""

Sources = Sequence[QuantParams]


@dataclass(frozen=True)
class Scope:
    """This is the graph as a rule sees it."""

    graph: Graph
    layers: Collection[str]
    """These are the outputs of the layers that have int8 weights."""
    stops_at: Callable[[str], bool]
    """A fusion may read a value for which this is true, but may not compute it."""

    def inner(self, name: str) -> Node | None:
        """Return the node that makes a value, if the value's one reader may absorb it."""
        is_free = self.graph.sole_consumer(name) and not self.stops_at(name)
        return self.graph.producers.get(name) if is_free else None


@dataclass(frozen=True)
class Fusion:
    nodes: tuple[Node, ...]
    """These are the nodes that it replaces, in their order."""
    reads: tuple[str, ...]
    """These are the values that it reads in int8. If its first node is a layer, that layer's comes first."""
    build: Callable[[Sources, QuantParams, Bounds], Node | None]
    """From the parameters of what it reads, and the result's parameters and bounds, this makes a node with
    an `integer`. It gives None if those scales are too far apart."""


def only_moves(node: Node) -> bool:
    """Return whether each output element is an input element or zero, by a rule that scaling keeps."""
    blends = node.op == "resize" and RESIZE_TAPS[node.attrs["mode"]] > 1
    return node.op in _MOVES and not blends and not node.attrs.get("value")


def is_class_map(graph: Graph, node: Node) -> bool:
    """Return whether the node gives each pixel of an image the number of its largest channel."""
    shape = graph.shapes[node.inputs[0]] if node.op == "top_indices" else ()
    is_map = len(shape) == 4 and shape[1] <= MAX_CLASSES and prod(shape[2:]) > 1
    return is_map and (node.attrs["axis"], node.attrs["count"]) == (1, 1)


def is_elementwise(graph: Graph, node: Node) -> bool:
    return node.op in having(Trait.POINTWISE) + having(Trait.BROADCASTS) and all(
        graph.shapes[name] == graph.shapes[node.output] or graph.scalar(name) is not None
        for name in node.inputs
    )


def _computing(node: Node, integer: Callable[..., Tensor] | None) -> Node | None:
    return replace(node, integer=integer) if integer else None


def _channel_axis(graph: Graph, layer: Node) -> int:
    return 1 if form_of(graph, layer).on_images or len(graph.shapes[layer.output]) == 2 else -1


def _branches(scope: Scope, node: Node) -> Iterator[tuple[Node, str]]:
    """Yield each input of a sum that could add the other in its own ending, with that other."""
    shapes = {scope.graph.shapes[name] for name in node.inputs}
    for own, other in (node.inputs, node.inputs[::-1]) if node.op == "add" and len(shapes) == 1 else ():
        if branch := scope.inner(own):
            yield branch, other


def _ended(
    graph: Graph,
    nodes: tuple[Node, ...],
    residual: str | None,
    curves: Sequence[Curve | None] = (None,),
    gains: np.ndarray | float = 1.0,
) -> Iterator[Fusion]:
    """Yield the fusion of a layer, which is the first node, with the first curve that suits."""
    layer = nodes[0]

    def build(sources: Sources, target: QuantParams, bounds: Bounds) -> Node | None:
        endings = (Ending(target, bounds, sources[1] if residual else None, each, gains) for each in curves)
        found = (integer_layer(graph, layer, sources[0], ending) for ending in endings)
        return _computing(layer, next(filter(None, found), None))

    if residual is None:
        yield Fusion(nodes, layer.inputs, build)
    elif _channel_axis(graph, layer) == 1:
        yield Fusion(nodes, (*layer.inputs, residual), build)


def layer(scope: Scope, node: Node) -> Iterator[Fusion]:
    """A layer of int8 weights may add a residual."""
    if node.output in scope.layers:
        yield from _ended(scope.graph, (node,), None)
    for branch, residual in _branches(scope, node):
        if branch.output in scope.layers:
            yield from _ended(scope.graph, (branch, node), residual)


def layer_with_curve(scope: Scope, node: Node) -> Iterator[Fusion]:
    """A layer with `sum_fraction` takes its activation, then a gain for each channel, then a residual."""
    graph = scope.graph
    for last, residual in [(node, None), *_branches(scope, node)]:
        activation = scope.inner(last.inputs[0]) if last.op == "mul" else last
        first = activation and activation.inputs and scope.inner(activation.inputs[0])
        if not (activation and first and first.output in scope.layers and "sum_fraction" in first.attrs):
            continue
        fraction = first.attrs["sum_fraction"]
        curves = [curve_of(activation.op, activation.attrs, fraction, each) for each in (True, False)]
        affine = affine_of(graph, last, activation.output, _channel_axis(graph, first))
        if all(curves) and (affine or last is activation):
            nodes = {each.output: each for each in (first, activation, last, node)}
            gains = affine[0] if affine else np.ones(1)
            yield from _ended(graph, tuple(nodes.values()), residual, curves, gains)


def lookup(graph: Graph, nodes: Sequence[Node], source: str, layer: str) -> Fusion:
    """Return the table of these elementwise nodes. With none, it only changes the source's parameters."""

    def build(sources: Sources, target: QuantParams, bounds: Bounds) -> Node:
        values = {name: graph.scalar(name) for node in nodes for name in node.inputs}
        known = {name: value.double().reshape(1) for name, value in values.items() if value is not None}
        result = known[source] = (torch.arange(LOW, HIGH + 1).double() - sources[0].zero) * sources[0].scale
        for node in nodes:
            result = known[node.output] = run_operator(
                node.op, [known[x] for x in node.inputs], node.attrs, ()
            )
        entries = ((result / target.scale).nan_to_num(0).round() + target.zero).clamp(*bounds)
        return Node("table", layer, (), source, integer=Table(entries.to(torch.int8).numpy()))

    return Fusion(tuple(nodes), (source,), build)


def table(scope: Scope, node: Node) -> Iterator[Fusion]:
    """Elementwise operators on one value and on scalars become a table of 256 entries."""
    graph = scope.graph

    @cache
    def traced(name: str, depth: int) -> tuple[str, tuple[str, ...]]:
        """Return the one value that this one is a function of, and the values on the way, in order."""
        own = graph.producers.get(name)
        if not own or not is_elementwise(graph, own) or (depth and scope.stops_at(name)) or depth > MAX_NODES:
            return name, ()
        found = [traced(each, depth + 1) for each in own.inputs if graph.scalar(each) is None]
        if len({source for source, _ in found}) != 1:
            return name, ()
        return found[0][0], (*dict.fromkeys(each for _, way in found for each in way), name)

    source, way = traced(node.output, 0)
    if 0 < len(way) <= MAX_NODES:
        yield lookup(graph, [graph.producers[name] for name in way], source, node.layer)


def scaled_channels(scope: Scope, node: Node) -> Iterator[Fusion]:
    """Batch norms and the like on an image become a depthwise 1x1 layer."""
    graph, nodes, source = scope.graph, list[Node](), ""
    scale, shift = np.ones(1), np.zeros(1)
    first: Node | None = node
    while first and (found := scaled_image(graph, first)):
        source, (own_scale, own_shift) = found
        scale, shift, nodes = scale * own_scale, scale * own_shift + shift, [first, *nodes]
        first = None if scope.stops_at(source) else graph.producers.get(source)

    def build(sources: Sources, target: QuantParams, bounds: Bounds) -> Node | None:
        weight = (np.sign(scale) * HIGH).astype(np.int8).reshape(-1, 1, 1, 1)
        ending, key = Ending(target, bounds), f"{node.output}\0signs"
        if not ending.suits(sources[0].scale * np.abs(scale) / HIGH, reach_of(weight)):
            return None
        conv = IntegerConv.of(weight, np.abs(scale) / HIGH, shift, sources[0], ending)
        graph.tensors[key] = torch.from_numpy(weight)
        attrs = {"stride": [1, 1], "padding": [0] * 4, "groups": len(weight), "macs": 0}
        integer = IntegerLayer((replace(conv, groups=len(weight)),))
        return replace(node, op="conv2d", attrs=attrs, tensors={"weight": key}, integer=integer)

    if nodes:
        yield Fusion(tuple(nodes), (source,), build)


def _places(attrs: dict[str, Any], resized: Shape, axis: int, size: int) -> Tensor:
    return resize_places(attrs, axis, size, resized[axis])


def bilinear(scope: Scope, node: Node) -> Iterator[Fusion]:
    """An image is resized in 16 bits."""

    def build(sources: Sources, target: QuantParams, bounds: Bounds) -> Node | None:
        places = partial(_places, node.attrs, scope.graph.shapes[node.output][2:])
        return _computing(node, Bilinear.of(places, sources[0], target, bounds))

    if node.op == "resize" and node.attrs["mode"] == "bilinear":
        yield Fusion((node,), node.inputs, build)


def _pooling(graph: Graph, node: Node) -> dict[str, Any] | None:
    """Return the options of a `Mean` that computes the node, or None if it is no average with one divisor."""
    if node.op not in ("mean", "adaptive_avg_pool2d", "avg_pool2d") or len(graph.shapes[node.inputs[0]]) != 4:
        return None
    size, out, attrs = graph.shapes[node.inputs[0]][2:], graph.shapes[node.output][2:], node.attrs
    if node.op == "mean":
        return {"keepdim": attrs["keepdim"]} if sorted(attrs["axes"]) == [2, 3] else None
    if node.op == "adaptive_avg_pool2d":
        if size[0] % out[0] or size[1] % out[1]:
            return None
        return (
            {}
            if out == (1, 1)
            else dict.fromkeys(("kernel", "stride"), (size[0] // out[0], size[1] // out[1]))
        )
    window = Window.of(attrs, size, attrs["kernel"])
    if window.out != out or (any(window.padding) and not (attrs["count_include_pad"] or attrs["divisor"])):
        return None
    if window.kernel == size and out == (1, 1) and not (any(window.padding) or attrs["divisor"]):
        return {}
    return {name: getattr(window, name) for name in ("kernel", "stride", "padding")} | {
        "divisor": attrs["divisor"]
    }


def mean(scope: Scope, node: Node) -> Iterator[Fusion]:
    """An average over an image, or over windows with one divisor, sums in 32 bits."""
    if (options := _pooling(scope.graph, node)) is None:
        return
    size = node.attrs.get("kernel", scope.graph.shapes[node.inputs[0]][2:])
    count = max(prod(size), node.attrs.get("divisor") or 1)

    def build(sources: Sources, target: QuantParams, bounds: Bounds) -> Node | None:
        # Its weights of 1 can get no coarser, so the sum and the result's zero point must fit as they are.
        fits = count * max(1, target.scale / sources[0].scale) * SPAN <= MAX_TERM
        return _computing(node, Mean(sources[0], target, bounds, **options) if fits else None)

    yield Fusion((node,), node.inputs, build)


def pairwise(scope: Scope, node: Node) -> Iterator[Fusion]:
    """A sum, difference or product takes two values of one shape, or an image and one value a channel."""

    def build(sources: Sources, target: QuantParams, bounds: Bounds) -> Node | None:
        if node.op == "mul":
            return _computing(node, Product.of(sources[0], sources[1], target, bounds))
        return _computing(node, Sum.of(sources[0], sources[1], 1 if node.op == "add" else -1, target, bounds))

    orders = {"add": (1, -1), "mul": (1, -1), "sub": (1,)}.get(node.op, ())
    for reads in (node.inputs[::order] for order in orders):
        first, second = (scope.graph.shapes[name] for name in reads)
        if first == second or (len(first) == 4 and second == (*first[:2], 1, 1)):
            yield Fusion((node,), reads, build)
            return


Rule = Callable[[Scope, Node], Iterator[Fusion]]
"""A rule yields the fusions that end in a node."""

RULES: tuple[Rule, ...] = (layer_with_curve, table, layer, scaled_channels, bilinear, mean, pairwise)
"""Where several rules apply, the earliest is taken."""


def fusions(scope: Scope, node: Node) -> Iterator[Fusion]:
    return (fusion for rule in RULES for fusion in rule(scope, node))
