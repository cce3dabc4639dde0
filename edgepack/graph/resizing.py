"""Work out the graph that the same network would have been exported as, for pictures of another size.

An export has its input's size written into reshapes, slices, resizes and constants. So each axis of each
value is followed from the input as the factors that it is made of: 400 attention tokens are 20 rows times 20
columns, and a YOLO's 8400 cells are three such grids, end to end. Each node then gets the options that keep
those meanings. A constant along a grid is continued if it counts cells or pixels, as anchors and strides do.

Whatever could mean two things is refused, since a wrong guess would give wrong answers without any error.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgepack.graph.forms import kind_of
from edgepack.graph.graph import Graph, Node, Shape, channels_first
from edgepack.graph.names import Names
from edgepack.graph.vocabulary import Trait, Unsupported, Use, having, output_shape, require

_SLIDING = ("max_pool2d", "avg_pool2d", "conv_transpose2d", "pixel_shuffle", "pixel_unshuffle")
_TRIMMED = 2
"""A slice that leaves out at most so many rows trims a border, which is as wide at any size."""


class _Factor(NamedTuple):
    old: int
    new: int
    side: int | None = None
    """It counts a map's rows (0) or its columns (1), or with None does not depend on the picture's size."""


_Grid = tuple[_Factor, ...]
"""The factors are nested as the axes of an array are."""


class _Axis(NamedTuple):
    grids: tuple[_Grid, ...]
    """These lie end to end."""

    @classmethod
    def fixed(cls, size: int) -> "_Axis":
        return cls.of([_Factor(size, size)])

    @classmethod
    def of(cls, factors: Sequence[_Factor]) -> "_Axis":
        """Make an axis of one grid, in which fixed neighbours are one factor."""
        merged: list[_Factor] = []
        for factor in factors:
            if factor.side is None and merged and merged[-1].side is None:
                size = merged.pop().old * factor.old
                factor = _Factor(size, size)
            if factor != _Factor(1, 1):
                merged.append(factor)
        return cls((tuple(merged),))

    @property
    def olds(self) -> list[int]:
        return [prod(factor.old for factor in grid) for grid in self.grids]

    @property
    def news(self) -> list[int]:
        return [prod(factor.new for factor in grid) for grid in self.grids]

    @property
    def varies(self) -> bool:
        return any(factor.side is not None for grid in self.grids for factor in grid)

    @property
    def line(self) -> _Factor:
        """Return the axis as the rows or the columns of one map."""
        require(list(map(len, self.grids)) == [1], "it works along a flattened map")
        return self.grids[0][0]


_Axes = tuple[_Axis, ...]


def _joined(axes: Sequence[_Axis]) -> _Axis:
    grids = tuple(grid for axis in axes for grid in axis.grids)
    return _Axis(grids) if _Axis(grids).varies else _Axis.fixed(sum(_Axis(grids).olds))


def _regrouped(axes: _Axes, shape: Shape) -> _Axes:
    """Deal the factors out to the axes of a reshape. Only fixed ones may be split."""
    waiting: list[_Factor | _Axis] = []
    for axis in axes:
        waiting += [axis] if axis.grids[1:] else axis.grids[0]
    require(all(each.old > 1 or each.new == 1 for each in waiting if isinstance(each, _Factor)), "it is 1x1")
    result = []
    for size in shape:
        taken: list[Any] = []
        while size > 1:
            first = waiting.pop(0)
            while _is_fixed(first) and waiting and _is_fixed(waiting[0]):
                first = _Axis.of([first, waiting.pop(0)]).line  # type: ignore[list-item]
            length = sum(first.olds) if isinstance(first, _Axis) else first.old
            if size % length:
                require(_is_fixed(first) and length % size == 0, "it cuts a map into a fixed number of parts")
                waiting.insert(0, _Factor(length // size, length // size))
                first, length = _Factor(size, size), size
            taken += [first] if length > 1 else []
            size //= length
        if any(isinstance(each, _Axis) for each in taken):
            require(len(taken) == 1, "it mixes the cells of several maps with another axis")
        result.append(taken[0] if taken and isinstance(taken[0], _Axis) else _Axis.of(taken))
    return tuple(result)


def _is_fixed(part: _Factor | _Axis) -> bool:
    return isinstance(part, _Factor) and part.side is None


def _continued(tensor: Tensor, at: int, axis: _Axis) -> Tensor:
    """Continue a constant along an axis. From one row or column to the next it must gain a whole number."""
    pieces = []
    for grid, piece in zip(axis.grids, tensor.movedim(at, 0).split(axis.olds), strict=True):
        piece = piece.reshape(*(factor.old for factor in grid), *piece.shape[1:])
        for place, factor in ((place, each) for place, each in enumerate(grid) if each.side is not None):
            lines = piece.movedim(place, -1)
            require(factor.old > 1, "its constant has only one row or column to go by")
            first, step = lines[..., :1], (lines[..., 1:2] - lines[..., :1]).round()
            counts = torch.allclose(first + step * torch.arange(factor.old), lines, rtol=0, atol=1e-5)
            require(counts, "it reads a constant that was learnt or computed for each place")
            piece = (first + step * torch.arange(factor.new)).movedim(-1, place)
        pieces.append(piece.reshape(-1, *piece.shape[len(grid) :]))
    return torch.cat(pieces).movedim(0, at).contiguous()


class _Resizer:
    def __init__(self, graph: Graph, size: Shape) -> None:
        self.old, self.graph = graph, replace(graph.copy(), nodes=[])
        self.names, self.keys = Names(set(graph.shapes)), Names(set(graph.tensors))
        self.axes = {name: tuple(map(_Axis.fixed, shape)) for name, shape in graph.shapes.items()}
        self.levels: dict[tuple[int | None, int], _Factor] = {}
        """Each side and old length of a map so far has its factor."""
        name = graph.inputs[0]
        shape, axes = graph.shapes[name], list(self.axes[name])
        first = 2 if channels_first(shape) == shape else 1
        for side, new in enumerate(size):
            axes[first + side] = _Axis.of([_Factor(shape[first + side], new, side)])
        self.define(name, tuple(axes))

    def define(self, name: str, axes: _Axes) -> None:
        self.axes[name], self.graph.shapes[name] = axes, tuple(sum(axis.news) for axis in axes)
        for factor in (factor for axis in axes for grid in axis.grids for factor in grid):
            self.levels.setdefault((factor.side, factor.old), factor)

    def run(self) -> Graph:
        for node in self.old.nodes:
            try:
                if node.op in ("resize", "expand") or any(
                    a.varies for x in node.inputs for a in self.axes[x]
                ):
                    node, axes = self.changed(node)
                    self.define(node.output, axes)
                    require(self.shape_of(node) == self.graph.shapes[node.output], "its shapes do not match")
            except Unsupported as error:
                raise Unsupported(f"{node.layer} ({node.op}): {error}") from error
            self.graph.nodes.append(node)
        return self.graph.live()

    def shape_of(self, node: Node) -> Shape:
        shapes = self.graph.shapes
        tensors = {role: tuple(self.graph.tensors[key].shape) for role, key in node.tensors.items()}
        inputs = [shapes[name] for name in node.inputs]
        return output_shape(Use(node.op, inputs, node.attrs, tensors, shapes[node.output]))

    def changed(self, node: Node) -> tuple[Node, _Axes]:
        """Return the node for the new size, and its output's axes."""
        op, attrs, x, own = node.op, node.attrs, self.axes[node.inputs[0]], self.axes[node.output]
        kind = kind_of(op, attrs)
        if op in _SLIDING or (kind and kind.on_images):
            return self.sliding(node)
        if kind:
            require(not x[-1].varies, "it has a weight for each place")
            return node, (*x[:-1], own[-1])
        if op in having(Trait.BROADCASTS):
            return self.matched(node, len(own))
        if op in having(Trait.REDUCES):
            varies = any(x[axis].varies for axis in attrs["axes"])
            require(op != "sum" or not varies, "it sums over a map, which may be to divide by its old size")
            kept = [(_Axis.fixed(1) if at in attrs["axes"] else axis, at) for at, axis in enumerate(x)]
            return node, tuple(axis for axis, at in kept if attrs["keepdim"] or at not in attrs["axes"])
        match op:
            case "reshape":
                return node, _regrouped(x, self.old.shapes[node.output])
            case "permute":
                return node, tuple(x[axis] for axis in attrs["axes"])
            case "adaptive_avg_pool2d" | "adaptive_max_pool2d":
                pairs = zip(x, own, strict=True)
                return node, tuple(before if before.olds == after.olds else after for before, after in pairs)
            case "concat":
                node, axes = self.matched(node, len(own), attrs["axis"])
                return node, _with(axes, attrs["axis"], self.concatenated(node))
            case "matmul":
                y = self.axes[node.inputs[1]]
                require(x[-1] == y[-2], "it has a weight for each place")
                return node, (*_common([x[:-2], y[:-2]], own[:-2]), x[-2], y[-1])
            case "top_indices":
                return node, _with(x, attrs["axis"], own[attrs["axis"]])
            case "gather":
                return node, _with(x, attrs["axis"], self.axes[node.inputs[1]][attrs["axis"]])
            case "suppress":
                return node, own
            case "pad" | "slice" | "resize" | "expand":
                return getattr(self, op)(node, x)
        return node, x

    def sliding(self, node: Node) -> tuple[Node, _Axes]:
        x, attrs, old = self.axes[node.inputs[0]], node.attrs, self.old.shapes
        require(not (x[0].varies or x[1].varies), "it has a weight for each place")
        axes, padding = list(self.axes[node.output]), attrs.get("padding", [0] * 4)
        if attrs.get("kernel") == list(old[node.inputs[0]][2:]) and not any(padding):
            require(not attrs.get("divisor"), "it divides by a fixed number")
            return replace(node, attrs=attrs | {"kernel": [sum(axis.news) for axis in x[2:]]}), tuple(axes)
        for at, new in enumerate(self.shape_of(node)[2:], 2):
            if x[at].olds == axes[at].olds or (sum(x[at].olds), sum(x[at].news)) == (
                old[node.output][at],
                new,
            ):
                is_same = sum(x[at].news) == new
                axes[at] = x[at] if is_same else _Axis.of([x[at].line._replace(new=new)])
            elif x[at].varies:
                line, stride = x[at].line, attrs.get("stride", [1, 1])[at - 2]
                is_even = padding[at - 2] == padding[at] or (line.old - line.new) % stride == 0
                require(is_even, f"its padding was worked out for {line.old} pixels, and it gets {line.new}")
                axes[at] = _Axis.of([_Factor(old[node.output][at], new, line.side)])
        return node, tuple(axes)

    def matched(self, node: Node, rank: int, skipped: int | None = None) -> tuple[Node, _Axes]:
        """Give the inputs the same axes, but for the skipped one, by continuing the constants among them."""
        own = self.axes[node.output]
        given = [self.axes[name] for name in node.inputs]
        if skipped is not None:
            given = [_with(each, skipped, own[skipped]) for each in given]
        axes, inputs = _common(given, own), []
        for name, its in zip(node.inputs, given, strict=True):
            pairs = enumerate(zip(its, axes[rank - len(its) :], strict=True))
            stale = {at: axis for at, (mine, axis) in pairs if mine != axis and mine != _Axis.fixed(1)}
            inputs.append(self.constant(name, stale) if stale else name)
        return replace(node, inputs=tuple(inputs)), axes

    def constant(self, name: str, axes: dict[int, _Axis]) -> str:
        """Add a copy of a constant that is continued along these of its axes, and return its name."""
        node = self.old.made_by(name, "constant")
        require(node, "its inputs differ in size")
        assert node
        tensor = self.old.tensors[node.tensors["value"]]
        for at, axis in axes.items():
            tensor = _continued(tensor, at, axis)
        name, key = self.names.new(name), self.keys.new(node.tensors["value"])
        self.graph.tensors[key] = tensor
        self.graph.nodes.append(replace(node, output=name, tensors={"value": key}))
        self.define(name, tuple(axes.get(at, axis) for at, axis in enumerate(self.axes[node.output])))
        return name

    def concatenated(self, node: Node) -> _Axis:
        return _joined([self.axes[name][node.attrs["axis"]] for name in node.inputs])

    def pad(self, node: Node, x: _Axes) -> tuple[Node, _Axes]:
        axes = []
        for axis, *widths in zip(x, node.attrs["before"], node.attrs["after"], strict=True):
            if added := sum(widths):
                old, new, side = axis.line if axis.varies else _Factor(*axis.olds, *axis.news)
                # Such as the padding up to a whole number of windows, or to the size of another map.
                is_fitted = abs(widths[0] - widths[1]) > 1 or (widths[0] != widths[1] and (old - new) % 2)
                require(not (is_fitted and old != new), f"its padding was worked out for {old} pixels")
                axis = _Axis.of([_Factor(old + added, new + added, side)])
            axes.append(axis)
        return node, tuple(axes)

    def slice(self, node: Node, x: _Axes) -> tuple[Node, _Axes]:
        at, start, stop, step = (node.attrs[name] for name in ("axis", "start", "stop", "step"))
        axis, olds = x[at], [0, *accumulate(x[at].olds)]
        if not axis.varies:
            return node, _with(x, at, self.axes[node.output][at])
        if step == 1 and start in olds and stop in olds:
            first, end, news = olds.index(start), olds.index(stop), [0, *accumulate(axis.news)]
            attrs = node.attrs | {"start": news[first], "stop": news[end]}
            return replace(node, attrs=attrs), _with(x, at, _joined([_Axis(axis.grids[first:end])]))
        old, new, side = axis.line
        left_out = start + old - stop
        require(left_out <= max(_TRIMMED, step) and 2 * left_out <= old, "it takes a fixed part of a map")
        new_stop = new - (old - stop)
        factor = _Factor(self.old.shapes[node.output][at], len(range(start, new_stop, step)), side)
        return replace(node, attrs=node.attrs | {"stop": new_stop}), _with(x, at, _Axis.of([factor]))

    def resize(self, node: Node, x: _Axes) -> tuple[Node, _Axes]:
        """A resize without scales goes to the size of an earlier map, or else by a whole factor."""
        sizes, axes = self.old.shapes[node.output][2:], list(x)
        is_scaled = node.attrs["scales"] and all(axis.varies for axis in x[2:])
        for side, (axis, size) in enumerate(zip(x[2:], sizes, strict=True)):
            factor = self.levels.get((side, size), _Factor(size, size))
            if is_scaled:
                factor = _Factor(size, self.shape_of(node)[2 + side], axis.line.side)
            elif axis.varies and factor.side is None:
                old, new, _ = axis.line
                require(size % old == 0, f"it resizes to a fixed {sizes[1]}x{sizes[0]}")
                factor = _Factor(size, size // old * new, side)
            axes[2 + side] = _Axis.of([factor])
        keeps = is_scaled or not any(axis.varies for axis in axes[2:])
        return node if keeps else replace(node, attrs=node.attrs | {"scales": None}), tuple(axes)

    def expand(self, node: Node, x: _Axes) -> tuple[Node, _Axes]:
        own = self.axes[node.output]
        axes, given = list(_common([x], own)), (1,) * (len(own) - len(x)) + self.old.shapes[node.inputs[0]]
        for side, size in enumerate(self.old.shapes[node.output][2:]) if len(own) == 4 else ():
            if given[2 + side] < size:
                axes[2 + side] = _Axis.of([self.levels.get((side, size), _Factor(size, size))])
        return node, tuple(axes)


def _with(axes: _Axes, at: int, axis: _Axis) -> _Axes:
    return (*axes[:at], axis, *axes[at + 1 :])


def _common(inputs: Sequence[_Axes], fixed: _Axes) -> _Axes:
    """Broadcast the inputs' axes. Where none varies, the result has that of `fixed`."""
    result = []
    for at, axis in enumerate(fixed, -len(fixed)):
        varying = {each[at] for each in inputs if -at <= len(each) and each[at].varies}
        require(len(varying) <= 1, "its inputs differ in size")
        result.append(varying.pop() if varying else axis)
    return tuple(result)


def resized(graph: Graph, size: Shape) -> Graph:
    """Return the graph for a first input of this height and width, with the same names and weights.

    Raise `Unsupported`, naming the layer, if the graph does not show what it would be at that size.
    """
    return _Resizer(graph, size).run()
