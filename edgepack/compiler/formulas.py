"""Recognises a detector's head: maps of several sizes that are joined along the anchors, and decoded.

Exporters write a head in many orders of reshapes, transposes and concatenations. So no pattern is matched:
the nodes are run on labels, which say of each element what formula it is, and of which pixel of which map.
A value whose formulas each lie at even steps becomes one `decode` node, which reads the maps.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from edgepack.graph.distributions import is_expectation
from edgepack.graph.graph import Graph, Node
from edgepack.graph.ops import run_node
from edgepack.graph.vocabulary import Trait, having
from edgepack.kernels.codegen.activations import Activation
from edgepack.kernels.ops.decoding import ARITHMETIC, BLOCK, Formula, Part
from edgepack.util.dtype import FLOAT32

_MOVES = ("reshape", "permute", "slice", "concat")
_BEFORE_FLATTENING = ("slice", "concat", "sigmoid", "exp", "dequantise", "mul")
"""A head may begin with these, on images. Any other activation is better left to its layer."""
_MOST_ELEMENTS, _MOST_TERMS, _MOST_PARTS = 1 << 25, 100, 128
_PIXEL_BITS = 32
"""A label is the number of its term, and then the pixel in this many bits."""


@dataclass(frozen=True)
class Decoding:
    """This is what a `decode` node computes."""

    parts: dict[str, tuple[Part, ...]]
    """Each map has its parts of the value."""
    constants: np.ndarray
    replaced: list[Node]


class _Term(NamedTuple):
    map: str
    formula: Formula


class _Unknown(Exception):
    """The value has no formulas that a kernel can compute."""


def _require(holds: object) -> None:
    if not holds:
        raise _Unknown


def _split(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return labels >> _PIXEL_BITS, labels & (1 << _PIXEL_BITS) - 1


def _variables(graph: Graph, node: Node) -> list[str]:
    return [name for name in node.inputs if not graph.made_by(name, "constant")]


def _can_label(graph: Graph, node: Node) -> bool:
    if node.integer:
        return node.op == "dequantise"
    if node.op == "matmul":
        return _variables(graph, node) == [node.inputs[0]] and graph.shapes[node.inputs[1]][1:] == (1,)
    known = (*_MOVES, *ARITHMETIC, *having(Trait.POINTWISE), "softmax", "sum")
    return node.op in known or is_expectation(graph, node)


def _flattened_and_joined(graph: Graph) -> tuple[set[str], set[str]]:
    """Return the values that come of maps and are images no more, and those that join maps of two sizes."""
    sizes: dict[str, frozenset[int]] = {}
    joined: set[str] = set()

    def sizes_of(name: str) -> frozenset[int]:
        shape = graph.shapes[name]
        return sizes.get(name, frozenset([prod(shape[2:])] if len(shape) == 4 and shape[0] == 1 else []))

    for node in graph.nodes:
        names = _variables(graph, node)
        found = set(map(sizes_of, names))
        leaves_images = node.op in ("reshape", "permute") or any(name in sizes for name in names)
        if leaves_images and found and all(found) and _can_label(graph, node):
            sizes[node.output] = frozenset().union(*found)
            if (node.op == "concat" and len(found) > 1) or not joined.isdisjoint(names):
                joined.add(node.output)
    return set(sizes), joined


class _Labeller:
    def __init__(self, graph: Graph, flattened: set[str]) -> None:
        self._graph, self._flattened = graph, flattened
        self._terms: list[_Term] = []
        self._numbers: dict[_Term, int] = {}
        self._places: dict[bytes, int] = {}
        self._labels = cache(self._labelled)

    @property
    def constants(self) -> np.ndarray:
        return np.frombuffer(b"".join(self._places), np.float32)

    def parts(self, name: str) -> dict[str, tuple[Part, ...]] | None:
        """Return each map's parts of the value, or None if no `Decode` can write it."""
        try:
            return self._parts(self._labels(name).ravel())
        except _Unknown:
            return None

    def _parts(self, labels: np.ndarray) -> dict[str, tuple[Part, ...]]:
        terms, pixels = _split(labels)
        seconds, parts, covered = defaultdict[int, list[int]](list), defaultdict[str, list[Part]](list), 0
        for place in np.flatnonzero(pixels == 1).tolist():
            seconds[terms[place]].append(place)
        for start in np.flatnonzero(pixels == 0).tolist():
            name, formula = self._terms[terms[start]]
            stride = (seconds[terms[start]] or [start + 1]).pop(0) - start
            wanted = labels[start] + np.arange(self._pixels(name))
            _require(stride > 0 and np.array_equal(labels[start::stride][: len(wanted)], wanted))
            _require(all(term.op != "share" for term in formula.terms()))
            _extend(parts[name], Part(formula, start, stride))
            covered += len(wanted)
        _require(covered == len(labels) and max(map(len, parts.values())) <= _MOST_PARTS)
        return {name: tuple(own) for name, own in parts.items()}

    def _pixels(self, name: str) -> int:
        return prod(self._graph.shapes[name][2:])

    def _place(self, numbers: Iterable[float]) -> int:
        """Return where these numbers lie in the constants."""
        array = np.asarray(numbers, np.float32)
        end = sum(map(len, self._places)) // array.itemsize
        return self._places.setdefault(np.pad(array, (0, -len(array) % BLOCK)).tobytes(), end)

    def _label(self, terms: Iterable[_Term], which: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """Return the labels of elements, of which `which` says what term each is."""
        numbers = []
        for term in terms:
            _require(len(list(term.formula.terms())) <= _MOST_TERMS)
            if term not in self._numbers:
                self._numbers[term] = len(self._terms)
                self._terms.append(term)
            numbers.append(self._numbers[term])
        return np.array(numbers, np.int64)[which] << _PIXEL_BITS | pixels

    def _distinct(self, labels: np.ndarray) -> tuple[list[_Term], np.ndarray, np.ndarray]:
        """Return what `_label` makes these labels of."""
        terms, pixels = _split(labels)
        is_used = np.bincount(terms.ravel()) > 0
        return [self._terms[i] for i in np.flatnonzero(is_used)], (is_used.cumsum() - 1)[terms], pixels

    def _is_map(self, name: str) -> bool:
        node = self._graph.made_by(name, *_BEFORE_FLATTENING)
        if name in self._flattened or not node:
            return name not in self._flattened
        scales = node.op != "mul" or len(_variables(self._graph, node)) == 1
        return not (_can_label(self._graph, node) and scales and node.attrs.get("axis", 1) == 1)

    def _labelled(self, name: str) -> np.ndarray:
        graph, shape, node = self._graph, self._graph.shapes[name], self._graph.producers.get(name)
        _require(prod(shape) <= _MOST_ELEMENTS and not graph.made_by(name, "constant"))
        if not node or self._is_map(name):
            _require(len(shape) == 4 and shape[0] == 1)
            _require(graph.dtype(name) == FLOAT32 or (node and node.qparams))
            channels = [_Term(name, Formula("channel", channel)) for channel in range(shape[1])]
            return self._label(channels, *np.ogrid[: shape[1], : prod(shape[2:])]).reshape(shape)
        if node.op in ARITHMETIC:
            return self._arithmetic(node)
        if node.op in _MOVES:
            return run_node(graph, node, *map(torch.from_numpy, map(self._labels, node.inputs))).numpy()
        x = self._labels(node.inputs[0])
        if node.op == "dequantise":  # A map of int8 is dequantised as it is read.
            return x
        if node.op == "softmax":
            return self._softmax(x, node.attrs["axis"])
        if node.op in having(Trait.POINTWISE):
            activation, (terms, *places) = Activation.of(node.op, node.attrs), self._distinct(x)
            return self._label((_Term(m, Formula("activation", activation, (f,))) for m, f in terms), *places)
        if node.op == "sum":
            _require(len(node.attrs["axes"]) == 1)
            return self._expectation(x, *node.attrs["axes"]).reshape(shape)
        weights = self._constant(node.inputs[1]) if node.op == "matmul" else self._tensor(node, "weight")
        axis = 1 if node.op == "conv2d" else x.ndim - 1
        products = self._with_constant("mul", x, weights.reshape(-1, *[1] * (x.ndim - 1 - axis)))
        return self._expectation(products, axis).reshape(shape)

    def _tensor(self, node: Node, role: str) -> np.ndarray:
        return self._graph.tensors[node.tensors[role]].detach().float().numpy()

    def _constant(self, name: str) -> np.ndarray:
        return self._tensor(self._graph.producers[name], "value")

    def _arithmetic(self, node: Node) -> np.ndarray:
        names = _variables(self._graph, node)
        if len(names) == 1:
            at = node.inputs.index(names[0])
            x, constant = self._labels(names[0]), self._constant(node.inputs[1 - at])
            if node.op == "div" and not at and np.all((abs(constant) > 1e-30) & (abs(constant) < 1e30)):
                return self._with_constant("mul", x, 1 / constant)  # ARMv7 has no vector division.
            return self._with_constant(node.op, x, constant, comes_first=at == 1 and node.op != "mul")
        (first, pixels), (second, others) = map(_split, np.broadcast_arrays(*map(self._labels, names)))
        pairs, which = np.unique(first * len(self._terms) + second, return_inverse=True)
        terms = [[self._terms[i] for i in divmod(pair, len(self._terms))] for pair in pairs]
        _require(np.array_equal(pixels, others) and all(a.map == b.map for a, b in terms))
        results = [_Term(a.map, Formula(node.op, None, (a.formula, b.formula))) for a, b in terms]
        return self._label(results, which.reshape(pixels.shape), pixels)

    def _with_constant(
        self, op: str, x: np.ndarray, constant: np.ndarray, comes_first: bool = False
    ) -> np.ndarray:
        x, constant = np.broadcast_arrays(x, constant)
        terms, which, pixels = self._distinct(x)
        tables = np.zeros((len(terms), max(self._pixels(term.map) for term in terms)), np.float32)
        tables[which, pixels] = constant
        _require(np.isfinite(tables).all() and np.array_equal(tables[which, pixels], constant))

        def result(term: _Term, table: np.ndarray) -> _Term:
            own = table[: self._pixels(term.map)]
            other = Formula("table", self._place(own)) if np.ptp(own) else Formula("number", float(own[0]))
            return _Term(term.map, Formula(op, None, (term.formula, other)[:: -1 if comes_first else 1]))

        return self._label(map(result, terms, tables), which, pixels)

    def _along(
        self, x: np.ndarray, axis: int, combine: Callable[[list[Formula]], list[Formula]]
    ) -> np.ndarray:
        """Replace the formulas of each line along an axis, which must all be of one pixel."""
        lines, pixels = _split(np.moveaxis(x, axis, -1))
        _, firsts, which = np.unique(lines[..., 0], return_index=True, return_inverse=True)
        kinds, which = lines.reshape(-1, lines.shape[-1])[firsts], which.reshape(lines.shape[:-1])
        _require(np.array_equal(kinds[which], lines) and (pixels == pixels[..., :1]).all())
        results = []
        for kind in kinds:
            names, formulas = zip(*(self._terms[i] for i in kind), strict=True)
            _require(len(set(names)) == 1)
            results += [_Term(names[0], each) for each in combine(list(formulas))]
        length = len(results) // len(kinds)
        labels = self._label(results, which[..., None] * length + np.arange(length), pixels[..., :1])
        return np.moveaxis(labels, -1, axis)

    def _softmax(self, x: np.ndarray, axis: int) -> np.ndarray:
        """Label a softmax with shares, which no kernel computes but as parts of an expectation."""

        def shares(line: list[Formula]) -> list[Formula]:
            _require(line[0].op == "channel" and line == [line[0].shifted(i) for i in range(len(line))])
            return [Formula("share", (line[0].value, len(line), i)) for i in range(len(line))]

        return self._along(x, axis, shares)

    def _expectation(self, products: np.ndarray, axis: int) -> np.ndarray:
        def total(line: list[Formula]) -> list[Formula]:
            _require(all(each.op == "mul" for each in line))
            shares, weights = zip(*(each.operands for each in line), strict=True)
            _require(shares[0].op == "share" and all(each.op == "number" for each in weights))
            span = shares[0].value[0], len(line)
            _require(shares == tuple(Formula("share", (*span, i)) for i in range(len(line))))
            return [Formula("expectation", (*span, self._place([each.value for each in weights])))]

        return self._along(products, axis, total)


def _extend(parts: list[Part], new: Part) -> None:
    """Add a part of one element a pixel, as the next of the last part's if it is."""
    if parts:
        last = parts[-1]
        step = last.step if last.length > 1 else new.start - last.start
        if new == Part(last.formula.shifted(last.length), last.start + last.length * step, last.stride):
            parts[-1] = last._replace(length=last.length + 1, step=step)
            return
    parts.append(new)


def with_decoders(graph: Graph) -> Graph:
    """Return the same function with a `decode` node for as much of each head as has formulas."""
    flattened, joined = _flattened_and_joined(graph)
    labeller, needed, nodes = _Labeller(graph, flattened), set(graph.outputs), []
    for node in reversed(graph.nodes):
        if node.output in needed:
            if node.output in joined and node.dtype == FLOAT32 and (parts := labeller.parts(node.output)):
                decoding = Decoding(parts, labeller.constants, [])
                node = Node("decode", node.layer, tuple(parts), node.output, {"decoding": decoding})
            needed.update(node.inputs)
            nodes.append(node)
    gone = graph.producers.keys() - needed
    for node in nodes:
        if node.op == "decode":
            own = graph.sources([node.output]) & gone
            node.attrs["decoding"].replaced.extend(each for each in graph.nodes if each.output in own)
            gone -= own
    return replace(graph, nodes=nodes[::-1])
