"""Products of two computed matrices, and attention.

Their kernel reads and writes by offsets and strides. So the views, scalings and conversions that only lead to
them wait, and as a rule never run, and the moves after them become part of where they write.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from edgepack.compiler.moves import VIEWS, end_of, numbered, places_after, places_in, runs_after
from edgepack.compiler.relax import Var
from edgepack.compiler.steps import Constant, Step
from edgepack.compiler.values import Values
from edgepack.graph.attention import Attention, attention_ending_in, scaling
from edgepack.graph.graph import Graph, Node, Shape
from edgepack.hardware.core import ceil_div, round_up
from edgepack.kernels.ops import computes
from edgepack.kernels.products.blocks import Blocks, block_rows
from edgepack.kernels.products.matrix import Matrix

_SMALLEST = 4
"""A product with fewer rows, columns or terms would leave its register tiles mostly empty."""
_BAND = 384
"""A product's task has at most this many columns. Most tiles' widths divide the step."""
_BAND_STEP = 48


@dataclass(frozen=True)
class _Stack:
    """These are matrices of one shape and one pair of strides."""

    matrix: Matrix
    offsets: np.ndarray
    var: Var = None

    @classmethod
    def at(cls, places: np.ndarray, by_rows: bool = False) -> "_Stack | None":
        """Return the stack whose elements have these offsets, if its rows are contiguous, or its columns."""
        rows, columns = places.shape[-2:]
        first = places[(0,) * (places.ndim - 2)]
        down, across = (int(line[1] - line[0]) if len(line) > 1 else 1 for line in (first[:, 0], first[0]))
        wanted = places[..., :1, :1] + down * numbered((rows, 1)) + across * numbered((columns,))
        fits = (across == 1 or (down == 1 and not by_rows)) and np.array_equal(places, wanted)
        return cls(Matrix(rows, columns, down, across), places[..., 0, 0]) if fits else None

    def spread(self, batch: Shape) -> "_Stack":
        return replace(self, offsets=np.broadcast_to(self.offsets, batch).ravel())


def _passed_on(graph: Graph, node: Node) -> tuple[str, float] | None:
    """If the kernel can do the node's work as it reads, return what the node reads, and its factor."""
    return (node.inputs[0], 1.0) if node.op in (*VIEWS, "expand", "dequantise") else scaling(graph, node)


def _starts(total: int, size: int) -> np.ndarray:
    return np.minimum(np.arange(0, total, size), total - size)


class Products:
    def __init__(self, values: Values, lower: Callable[[Node], None]) -> None:
        self._values, self._graph, self._lower = values, values.graph, lower
        self._attentions: dict[str, Attention] = {}
        self.waiting: set[str] = set()
        """The nodes that write these values are lowered only if a product asks for it."""
        for node in reversed(self._graph.nodes):
            readers = self._graph.consumers[node.output]
            if node.output in self.waiting:
                continue
            if found := attention_ending_in(self._graph, node):
                self._attentions[node.output] = found
                self.waiting.update(each.output for each in found.nodes[:-1])
            elif (
                node.output not in self._graph.outputs
                and all(each.op == "matmul" or each.output in self.waiting for each in readers)
                and _passed_on(self._graph, node)
            ):
                self.waiting.add(node.output)

    def lower(self, node: Node) -> bool:
        """Lower a `matmul`. Return False if it is too small, once its inputs are there."""
        shapes = self._graph.shapes
        if attention := self._attentions.get(node.output):
            self._attend(attention)
        elif min(shapes[node.inputs[0]][-1], *shapes[node.output][-2:]) >= _SMALLEST:
            left, right = (self._read(name).spread(shapes[node.output][:-2]) for name in node.inputs)
            self._call([node], left, [right])
        else:
            for name in node.inputs:
                self._require(name)
            return False
        return True

    def _attend(self, attention: Attention) -> None:
        shapes, (first, *_, last), flips = self._graph.shapes, attention.nodes, attention.is_transposed
        queries, keys = (self._read(name).spread(shapes[first.output][:-2]) for name in first.inputs)
        queries = replace(
            queries, matrix=replace(queries.matrix, scale=queries.matrix.scale * attention.scale)
        )
        values = self._read(last.inputs[not flips], flips).spread(shapes[last.output][:-2])
        biases = [
            self._read(name, size=shapes[add.output][-2:]).spread(shapes[add.output][:-2])
            for add, name in attention.biases
        ]
        self._call(list(attention.nodes), queries, [keys, values], biases, flips)

    def _require(self, name: str) -> None:
        if not self._values.is_done(name):
            for each in self._graph.producers[name].inputs:
                self._require(each)
            if not self._values.is_done(name):
                self._lower(self._graph.producers[name])

    def _read(self, name: str, flips: bool = False, size: Shape | None = None) -> _Stack:
        """Return the value's matrices, transposed if it `flips`. A bias broadcasts to `size`, by rows."""
        values, graph = self._values, self._graph
        source, scale, views = name, 1.0, list[Node]()
        while not values.is_done(source) and (step := _passed_on(graph, node := graph.producers[source])):
            source, scale = step[0], scale * step[1]
            views.insert(0, node if node.op in (*VIEWS, "expand") else _as_reshape(node, source))

        def moved(array: np.ndarray) -> np.ndarray:
            array = places_after(graph, source, views, array)
            array = np.broadcast_to(array, (*array.shape[:-2], *size)) if size else array
            return array.swapaxes(-1, -2) if flips else array

        if source in values.constants:
            return _held(moved(values.constants[source].astype(np.float32)) * np.float32(scale))
        qparams = graph.producers[source].qparams if source in graph.producers else None
        for layout in ("image", "plain") if values.is_image(source) else ("plain",):
            if found := _Stack.at(moved(places_in(values, source, layout, graph.dtype(source))), bool(size)):
                var = values.image(source) if layout == "image" else values.plain(source)
                return _Stack(replace(found.matrix, scale=scale, qparams=qparams), found.offsets, var)
        self._require(name)
        return self._read(name, flips, size)

    def _written(self, name: str, flips: bool) -> tuple[_Stack, str, list[Node]] | None:
        """Return where the result's rows go, in which layout, and the nodes after it that this does for."""
        values, graph = self._values, self._graph
        own = numbered(graph.shapes[name])
        for nodes in runs_after(graph, name):
            if any(node.op not in ("reshape", "permute") for node in nodes):
                continue
            end, order = end_of(name, nodes), places_after(graph, name, nodes, own).ravel()
            after = graph.sole_consumer(end, "quantise")
            for layout in ("plain", "image") if len(graph.shapes[end]) == 4 else ("plain",):
                taken = [*nodes, after] if after and values.can_write(after, layout) else nodes
                places = np.empty_like(own)
                places.ravel()[order] = places_in(
                    values, end, layout, graph.dtype(end_of(name, taken))
                ).ravel()
                if found := _Stack.at(places.swapaxes(-1, -2) if flips else places, by_rows=True):
                    return found, layout, taken
        return None

    def _call(
        self,
        nodes: list[Node],
        left: _Stack,
        rights: list[_Stack],
        biases: Sequence[_Stack] = (),
        flips: bool = False,
    ) -> None:
        values, last = self._values, nodes[-1]
        shape = self._graph.shapes[last.output]
        flipped = (*shape[:-2], shape[-1], shape[-2])
        found = self._written(last.output, flips)
        output, layout, after = found or (_Stack.at(numbered(flipped)), "plain", [])
        assert output
        end = [last, *after][-1]
        output = _Stack(replace(output.matrix, qparams=end.qparams), output.offsets.ravel())
        kernel, table = self._kernel(left, rights, biases, output)
        step = Step(kernel, "other", nodes + after, trace=-1 if end.qparams else None)
        operands = [*(each.var for each in (left, *rights, *biases)), Constant(table.copy)]
        values.fuse(step.nodes)
        if layout == "image":
            values.call(step, operands, end.output)
            return
        var = values.function.call(
            step, operands, self._graph.shapes[end.output] if found else flipped, end.dtype
        )
        if not found:
            axes = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            var = values.function.compute(nodes[-2], lambda x: computes.permute(x, shape, axes), var)
        values.define(end.output, "plain", var)

    def _kernel(
        self, left: _Stack, rights: list[_Stack], biases: Sequence[_Stack], output: _Stack
    ) -> tuple[Blocks, np.ndarray]:
        """Return the kernel and its table, whose tasks go by matrix, band of columns, and block of rows."""
        core, depth, columns = self._values.core, rights[-1].matrix.rows, rights[-1].matrix.columns
        bands = 1 if rights[1:] else ceil_div(columns, _BAND)
        width = min(columns, round_up(ceil_div(columns, bands), _BAND_STEP))
        height = block_rows(
            core, len(output.offsets) * ceil_div(columns, width), left.matrix.rows, depth + width
        )
        tops, sides = _starts(left.matrix.rows, height), _starts(columns, width)[:, None]

        def column(stack: _Stack, is_cut: bool, is_banded: bool) -> np.ndarray:
            within = tops * stack.matrix.down * is_cut + sides * stack.matrix.across * is_banded
            return (stack.offsets[:, None, None] + within).ravel()

        table = [column(left, True, False), *(column(each, False, True) for each in rights)]
        table += [*(column(each, True, False) for each in biases), column(output, True, True)]
        kernel = Blocks(
            core,
            len(table[0]),
            replace(left.matrix, rows=height),
            (*(each.matrix for each in rights[:-1]), replace(rights[-1].matrix, columns=width)),
            tuple(replace(each.matrix, rows=height) for each in biases),
            replace(output.matrix, rows=height, columns=width),
        )
        return kernel, np.stack(table, 1).astype(np.int32)


def _as_reshape(node: Node, source: str) -> Node:
    return Node("reshape", node.layer, (source,), node.output)


def _held(array: np.ndarray) -> _Stack:
    """Return a constant's matrices, of which equal ones are held once, as most of a Swin's masks are."""
    rows, columns = array.shape[-2:]
    numbers: dict[bytes, int] = {}
    found = [numbers.setdefault(each.tobytes(), len(numbers)) for each in array.reshape(-1, rows, columns)]
    constant = Constant(lambda: np.frombuffer(b"".join(numbers), np.float32))
    offsets = np.reshape(found, array.shape[:-2]) * prod((rows, columns))
    return _Stack(Matrix(rows, columns, columns, 1), offsets, constant)
