"""Computing only what is wanted: some entries of an output, or the rows that later nodes read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from edgepack.graph.forms import form_of, kind_of
from edgepack.graph.graph import Graph, Node, Shape
from edgepack.graph.names import Names
from edgepack.graph.vocabulary import Trait, having


class Part(NamedTuple):
    """A part is some entries along one axis, in this order."""

    axis: int
    indices: tuple[int, ...]

    def shape_in(self, whole: Shape) -> Shape:
        return (*whole[: self.axis], len(self.indices), *whole[self.axis + 1 :])


class _Narrowing(NamedTuple):
    """A node needs these parts of its inputs, and of its tensors by role, for a part of its output."""

    inputs: Sequence[tuple[str, Part | None]] = ()
    tensors: Sequence[tuple[str, Part]] = ()


_Rule = Callable[[Graph, Node, Part], _Narrowing | None]


def taken(graph: Graph, output: str, part: Part, renormalise: bool = False) -> Graph:
    """Return the graph that gives only this part of one output.

    A softmax across the entries needs them all, and so saves nothing before it, unless it may `renormalise`.
    """
    parts = {output: part}
    return _narrowed(graph, parts, *_held_parts(graph, parts, partial(_narrowing, renormalise=renormalise)))


def without_unread_rows(graph: Graph) -> Graph:
    """Return the graph with linear layers only on rows that are read, such as a ViT's last class token."""
    held, narrowings = _held_parts(graph, {}, _by_rows)
    saves = any(kind_of(node.op, node.attrs) for node in graph.nodes if node.output in held)
    return _narrowed(graph, {}, held, narrowings) if saves else graph


def _narrowed(
    graph: Graph, parts: Mapping[str, Part], held: dict[str, Part], narrowings: dict[str, _Narrowing]
) -> Graph:
    result, nodes = graph.copy(), list[Node]()
    values, keys = Names(set(graph.shapes)), Names(set(graph.tensors))
    renamed = {name: values.new(name) for name in parts}

    def emit(op: str, layer: str, inputs: Sequence[str], shape: Shape, **attrs: int) -> str:
        nodes.append(Node(op, layer, tuple(inputs), values.new(f"{layer}.{op}"), attrs))
        result.shapes[nodes[-1].output] = shape
        return nodes[-1].output

    def read(name: str, wanted: Part | None, layer: str) -> str:
        source = renamed.get(name, name)
        if wanted is None or wanted == held.get(name):
            return source
        axis, shape = wanted.axis, result.shapes[source]
        places = [held[name].indices.index(i) for i in wanted.indices] if name in held else wanted.indices
        pieces = []
        for run in np.split(np.array(places), np.flatnonzero(np.diff(places) != 1) + 1):
            span = {"axis": axis, "start": int(run[0]), "stop": int(run[-1]) + 1, "step": 1}
            pieces.append(emit("slice", layer, [source], Part(axis, tuple(run)).shape_in(shape), **span))
        return emit("concat", layer, pieces, wanted.shape_in(shape), axis=axis) if pieces[1:] else pieces[0]

    for node in graph.nodes:
        if not (narrowing := narrowings.get(node.output)):
            continue
        name, own, tensors = node.output, held.get(node.output), dict(node.tensors)
        inputs = tuple(read(*each, node.layer) for each in narrowing.inputs)
        if _is_replaced(node, narrowing, own):
            renamed[name] = inputs[0]
            continue
        for role, (axis, indices) in narrowing.tensors:
            key = tensors[role]
            if sum(key in each.tensors.values() for each in graph.nodes) > 1:
                tensors[role] = keys.new(key)
            result.tensors[tensors[role]] = graph.tensors[key].index_select(axis, torch.tensor(indices))
        nodes.append(replace(node, inputs=inputs, output=renamed.get(name, name), tensors=tensors))
        result.shapes[nodes[-1].output] = own.shape_in(graph.shapes[name]) if own else graph.shapes[name]
    ends = {name: read(name, parts.get(name), "output") for name in graph.outputs}
    for name, last in ends.items():
        result.shapes[name], nodes = result.shapes[last], [node.renamed(last, name) for node in nodes]
    return replace(result, nodes=nodes).live()


def _is_replaced(node: Node, narrowing: _Narrowing, held: Part | None) -> bool:
    """Return whether the part that the node reads is already all that it gives."""
    if node.op not in ("slice", "concat") or len(narrowing.inputs) > 1:
        return False
    return bool((part := narrowing.inputs[0][1] or held) and part.axis == node.attrs["axis"])


def _held_parts(
    graph: Graph, parts: Mapping[str, Part], rule: _Rule
) -> tuple[dict[str, Part], dict[str, _Narrowing]]:
    """Return the part still computed of each value that shrinks, and how each live node is narrowed."""
    wanted: dict[str, list[Part | None]] = {name: [parts.get(name)] for name in graph.outputs}
    whole_slices: dict[str, list[Node]] = {}
    held, narrowings = dict[str, Part](), dict[str, _Narrowing]()
    for node in reversed(graph.nodes):
        name, narrowing = node.output, None
        if name not in wanted:
            continue
        slices = {each.output: _sliced(each) for each in whole_slices.get(name, ())}
        # With no part of an output to follow, the graph's own slices are where narrowing starts.
        if (wanted[name] or not parts) and (own := _union([*wanted[name], *slices.values()])):
            narrowing = rule(graph, node, own)
        if narrowing:
            assert own
            held[name] = own
            narrowings |= {reader: _Narrowing([(name, span)]) for reader, span in slices.items()}
        narrowings[name] = narrowing or _Narrowing([(each, None) for each in node.inputs])
        for source, needed in narrowings[name].inputs:
            wanted.setdefault(source, [])
            if node.op == "slice" and not narrowing:
                whole_slices.setdefault(source, []).append(node)
            else:
                wanted[source].append(needed)
    return held, narrowings


def _sliced(node: Node) -> Part:
    return Part(node.attrs["axis"], tuple(range(*(node.attrs[key] for key in ("start", "stop", "step")))))


def _union(parts: Sequence[Part | None]) -> Part | None:
    some = [part for part in parts if part]
    if len(some) < len(parts) or len({part.axis for part in some}) > 1:
        return None
    return Part(some[0].axis, tuple(dict.fromkeys(index for part in some for index in part.indices)))


def _by_rows(graph: Graph, node: Node, part: Part) -> _Narrowing | None:
    """Narrow a float32 node to a run of its rows, which changes none of its tensors."""
    shape, kind = graph.shapes[node.output], kind_of(node.op, node.attrs)
    is_run = len(part.indices) < shape[part.axis] and (np.diff(part.indices) == 1).all()
    if node.integer or node.qparams or part.axis == len(shape) - 1 or not is_run:
        return None
    if node.op == "layer_norm" or (kind and not kind.on_images):
        return _Narrowing([(node.inputs[0], part)])
    if node.op == "matmul" and part.axis == len(shape) - 2:
        left, right = node.inputs
        return _Narrowing([(left, part._replace(axis=len(graph.shapes[left]) - 2)), (right, None)])
    passes = node.op in (*having(Trait.BROADCASTS), *having(Trait.POINTWISE), "softmax", "reshape", "permute")
    return _narrowing(graph, node, part, False) if passes else None


def _narrowing(graph: Graph, node: Node, part: Part, renormalise: bool) -> _Narrowing | None:
    """Return what the node needs to compute this part, or None if it has to compute all of its output."""
    op, attrs, shape, (axis, indices) = node.op, node.attrs, graph.shapes[node.output], part
    filters = Part(0, indices)
    if op == "constant":
        return _Narrowing([], [("value", part)])
    source = node.inputs[0]
    if kind_of(op, attrs):
        form = form_of(graph, node)
        last = form.factors[-1]
        if last.groups > 1 or axis != (1 if form.on_images else len(shape) - 1):
            return None
        roles = [role for role in (last.role, f"{last.role}_scale", "bias", "scale") if role in node.tensors]
        return _Narrowing([(source, None)], [(role, filters) for role in roles])
    if op == "conv_transpose2d" and axis == 1 and attrs["groups"] == 1:
        return _Narrowing([(source, None)], [(r, part if r == "weight" else filters) for r in node.tensors])
    if op in having(Trait.CHANNELWISE) and axis == 1:
        roles = [role for role, key in node.tensors.items() if len(graph.tensors[key]) == shape[1]]
        return _Narrowing([(source, part)], [(role, filters) for role in roles])
    if op in having(Trait.BROADCASTS):
        own = {name: axis - len(shape) + len(graph.shapes[name]) for name in node.inputs}
        spans = {name for name, at in own.items() if at >= 0 and graph.shapes[name][at] == shape[axis]}
        return _Narrowing([(x, Part(own[x], indices) if x in spans else None) for x in node.inputs])
    if op == "concat" and axis == attrs["axis"]:
        starts = np.cumsum([0, *(graph.shapes[name][axis] for name in node.inputs)])
        runs = groupby(indices, lambda index: int(np.searchsorted(starts, index, "right")) - 1)
        pieces = [(node.inputs[at], tuple(i - int(starts[at]) for i in run)) for at, run in runs]
        return _Narrowing(
            [
                (x, None if run == tuple(range(graph.shapes[x][axis])) else Part(axis, run))
                for x, run in pieces
            ]
        )
    if op == "slice" and axis == attrs["axis"]:
        return _Narrowing([(source, Part(axis, tuple(_sliced(node).indices[i] for i in indices)))])
    if op in ("softmax", "log_softmax") and axis == attrs["axis"] and not renormalise:
        return None
    if op in (*having(Trait.POINTWISE), "quantise", "dropout", "concat", "slice", "softmax", "log_softmax"):
        return _Narrowing([(name, part) for name in node.inputs])
    moved = _in_input(node, graph.shapes[source], shape, part)
    return moved and _Narrowing([(source, moved)])


def _in_input(node: Node, source: Shape, shape: Shape, part: Part) -> Part | None:
    """Return the same entries in the input of a node that changes the axes, or None."""
    axis, attrs = part.axis, node.attrs
    if node.op == "permute":
        return part._replace(axis=attrs["axes"][axis])
    if node.op in having(Trait.REDUCES):
        left = [at for at in range(len(source)) if attrs["keepdim"] or at not in attrs["axes"]]
        return None if left[axis] in attrs["axes"] else part._replace(axis=left[axis])
    if node.op == "reshape":
        for at, size in enumerate(source):
            before, rest = divmod(prod(shape[:axis]), prod(source[:at]))
            after, more = divmod(prod(shape[axis + 1 :]), prod(source[at + 1 :]))
            if not rest and not more:
                places = np.arange(size).reshape(before, -1, after)[:, list(part.indices)]
                return Part(at, tuple(places.ravel().tolist()))
    return None
