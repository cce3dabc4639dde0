"""Compute definitions of the operators that go through the generic rule.

They take tensors of any rank and axes by number, so each serves both plain tensors and images.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from edgepack.hardware.core import ceil_div
from edgepack.kernels.codegen.builder import Expr
from edgepack.nn.integer import HIGH, LOW

Tensor = Any
Shape = Sequence[int]
Index = tuple[Expr, ...]


def vector_width(extent: int, lanes: int) -> int:
    return max(size for size in range(1, lanes + 1) if extent % size == 0)


def _sizes(x: Tensor) -> list[int]:
    return [int(size) for size in x.shape]


def _put(index: Sequence[Expr], changes: dict[int, Expr]) -> Index:
    return tuple(changes.get(axis, value) for axis, value in enumerate(index))


def _compute(shape: Shape, body: Callable[[Index], Expr], name: str) -> Tensor:
    return te.compute(tuple(tirx.const(size, "int64") for size in shape), lambda *index: body(index), name)


def pointwise(
    shape: Shape, function: Callable[..., Expr], operands: Sequence[Tensor], one_channel: Sequence[bool]
) -> Tensor:
    """Map with NumPy's broadcasting. An image flagged in `one_channel` broadcasts its first lane."""

    def read(x: Tensor, index: Index, first_lane: bool) -> Expr:
        sizes = [*_sizes(x)[:-1], 1] if first_lane else _sizes(x)
        places = zip(index[-len(sizes) :], sizes, shape[-len(sizes) :], strict=True)
        return x(*(place if size == full else 0 for place, size, full in places))

    return _compute(shape, lambda i: function(*map(read, operands, [i] * len(operands), one_channel)), "map")


def strided_slice(x: Tensor, shape: Shape, axis: int, start: int, step: int) -> Tensor:
    return _compute(shape, lambda i: x[_put(i, {axis: start + i[axis] * step})], "slice")


def permute(x: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
    return _compute(shape, lambda i: x[tuple(i[axes.index(axis)] for axis in range(len(axes)))], "permute")


def concat(parts: Sequence[Tensor], shape: Shape, axis: int) -> Tensor:
    def choose(index: Index, parts: Sequence[Tensor], start: int) -> Expr:
        if len(parts) == 1:
            return parts[0][_put(index, {axis: index[axis] - start})]
        half = len(parts) // 2
        middle = start + sum(_sizes(part)[axis] for part in parts[:half])
        return tirx.if_then_else(
            index[axis] < middle, choose(index, parts[:half], start), choose(index, parts[half:], middle)
        )

    return _compute(shape, lambda i: choose(i, parts, 0), "concat")


def pad(x: Tensor, shape: Shape, before: Shape, mode: str, value: float) -> Tensor:
    """Pad x to `shape`. Negative amounts crop."""

    def body(index: Index) -> Expr:
        places, inside = [], []
        for place, lead, size, total in zip(index, before, _sizes(x), shape, strict=True):
            place = place - lead
            if lead > 0 or total - lead > size:
                inside += [place >= 0, place < size]
                if mode == "reflect":
                    place = tirx.min(tirx.max(place, -place), 2 * size - 2 - place)
                elif mode == "replicate":
                    place = tirx.min(tirx.max(place, 0), size - 1)
                elif mode == "circular":
                    place = (place + size * ceil_div(max(lead, 0), size)) % size
            places.append(place)
        if mode == "constant" and inside:
            return tirx.if_then_else(tirx.all(*inside), x[tuple(places)], _constant(value, x.dtype))
        return x[tuple(places)]

    return _compute(shape, body, "pad")


def _constant(value: float, dtype: object) -> Expr:
    """Return a constant of this type. For int8, infinity becomes the last value in range."""
    return tirx.const(int(min(max(value, LOW), HIGH)) if str(dtype) == "int8" else value, str(dtype))


def _reducer(op: str) -> Callable[..., Expr]:
    if op in ("sum", "mean"):
        return te.sum
    combine, start = (tirx.max, -math.inf) if op == "amax" else (tirx.min, math.inf)
    return te.comm_reducer(lambda a, b: combine(a, b), lambda dtype: _constant(start, dtype), op)


def _axis(size: int) -> Any:
    return te.reduce_axis((tirx.const(0, "int64"), tirx.const(size, "int64")), "k")


def _fold(
    shape: Shape, op: str, counts: Shape, term: Callable[[Index, Index], Expr], block: int = 16
) -> Tensor:
    """Reduce by `op`, at each index i, over `term(i, k)` for all k below `counts`.

    A running float32 sum loses a digit for each tenfold of its length. So a long one is taken in blocks,
    whose sums are summed in the same way.
    """
    if op not in ("sum", "mean") or math.prod(counts) <= 4 * block:
        over = tuple(map(_axis, counts))
        return _compute(shape, lambda i: _reducer(op)(term(i, over), axis=list(over)), op)
    # The axes after `cut` fit a block whole, and that one is split: evenly, if it can be.
    cut = max(axis for axis in range(len(counts)) if math.prod(counts[axis:]) > block)
    count, room = counts[cut], block // math.prod(counts[cut + 1 :])
    size = next((n for n in range(2 * room, room // 2, -1) if count % n == 0), room)
    outer = (*counts[:cut], ceil_div(count, size))

    def within_block(i: Index, k: Index) -> Expr:
        place = i[cut] * size + k[0]
        value = term(i[cut + 1 :], (*i[:cut], place, *k[1:]))
        return tirx.if_then_else(place < count, value, tirx.const(0, "float32")) if count % size else value

    blocks = _fold((*outer, *shape), op, (size, *counts[cut + 1 :]), within_block, block)
    return _fold(shape, op, outer, lambda i, k: blocks[*k, *i])


def reduce(x: Tensor, op: str, axes: Sequence[int], lanes: int) -> Tensor:
    """Reduce the axes to length 1. The last axis is first reduced to one vector, in vectors."""
    sizes, last, axes = _sizes(x), x.ndim - 1, sorted(axes)
    shape = _put(sizes, dict.fromkeys(axes, 1))
    width = vector_width(sizes[last], lanes) if last in axes and sizes[last] > lanes else 1

    def term(i: Index, k: Index) -> Expr:
        places = dict(zip(axes, k, strict=True))
        return x[_put(i, places | ({last: places[last] * width + i[last]} if width > 1 else {}))]

    counts = [sizes[axis] // (width if axis == last else 1) for axis in axes]
    total = _fold((*shape[:-1], shape[-1] * width), op, counts, term)
    if width > 1:
        total = reduce(total, "sum" if op == "mean" else op, [last], lanes)
    if op != "mean":
        return total
    return _compute(shape, lambda i: total[i] * (math.prod(shape) / math.prod(sizes)), "divide")


def softmax(x: Tensor, axis: int, logarithm: bool, lanes: int, exp: Callable[[Expr], Expr]) -> Tensor:
    shape, top = _sizes(x), reduce(x, "amax", [axis], lanes)
    powers = _compute(shape, lambda i: exp(x[i] - top[_put(i, {axis: 0})]), "exp")
    total = reduce(powers, "sum", [axis], lanes)
    if logarithm:
        offset = _compute(_sizes(top), lambda i: tirx.log(total[i]), "log")
        return _compute(shape, lambda i: x[i] - top[_put(i, {axis: 0})] - offset[_put(i, {axis: 0})], "shift")
    scale = _compute(_sizes(top), lambda i: 1.0 / total[i], "invert")
    return _compute(shape, lambda i: powers[i] * scale[_put(i, {axis: 0})], "scale")


def matmul(a: Tensor, b: Tensor, shape: Shape) -> Tensor:
    """Multiply matrices, or stacks of them that broadcast."""
    depth = _sizes(a)[-1]

    def stack(x: Tensor, index: Index) -> list[Expr]:
        return [place if size > 1 else 0 for place, size in zip(index[-x.ndim : -2], _sizes(x), strict=False)]

    def term(i: Index, k: Index) -> Expr:
        return a[*stack(a, i), i[-2], *k] * b[*stack(b, i), *k, i[-1]]

    # Each block's sums take as much scratch as the result.
    return _fold(shape, "sum", [depth], term, max(128, math.isqrt(depth)))


def adaptive_pool(image: Tensor, shape: Shape, op: str) -> Tensor:
    """Pool so that output i of n covers the inputs from floor(i * size / n) to ceil((i + 1) * size / n)."""
    sizes = _sizes(image)

    def span(axis: int, place: Expr) -> tuple[Expr, Expr]:
        size, count = sizes[axis], shape[axis]
        return place * size // count, ((place + 1) * size + count - 1) // count

    def longest(axis: int) -> int:
        return max(stop - start for start, stop in (span(axis, place) for place in range(shape[axis])))

    def term(i: Index, k: Index) -> Expr:
        places = {axis: span(axis, i[axis])[0] + k[axis - 1] for axis in (1, 2)}
        inside = tirx.all(*(place < span(axis, i[axis])[1] for axis, place in places.items()))
        neutral = _constant(0 if op == "mean" else -math.inf, image.dtype)
        return tirx.if_then_else(inside, image[_put(i, places)], neutral)

    total = _fold(shape, op, [longest(1), longest(2)], term)
    if op != "mean":
        return total

    def mean(i: Index) -> Expr:
        rows, columns = (span(axis, i[axis])[1] - span(axis, i[axis])[0] for axis in (1, 2))
        return total[i] * (1.0 / (rows * columns).astype("float32"))

    return _compute(shape, mean, "divide")


def resize(image: Tensor, shape: Shape, tables: Sequence[Tensor]) -> Tensor:
    """Resize by tables that give, for an output row or column, its first input and any weights."""

    def sample(i: Index, axis: int, chosen: dict[int, Expr]) -> Expr:
        if axis == 3:
            return image[_put(i, chosen)]
        table = tables[axis - 1]
        place = table[i[axis], 0].astype("int32")
        if not (taps := _sizes(table)[1] - 1):
            return sample(i, axis + 1, chosen | {axis: place})
        terms = (sample(i, axis + 1, chosen | {axis: place + k}) * table[i[axis], 1 + k] for k in range(taps))
        return sum(terms, next(terms))

    return _compute(shape, lambda i: sample(i, 1, {}), "resize")


def depth_to_space(image: Tensor, shape: Shape, factor: Sequence[int]) -> Tensor:
    """Shuffle pixels out of an image whose channels go by row phase, column phase, then padded channel."""
    down, across = factor

    def body(i: Index) -> Expr:
        vector = (i[1] % down * across + i[2] % across) * shape[3] + i[3]
        return image[i[0], i[1] // down, i[2] // across, vector, i[4]]

    return _compute(shape, body, "shuffle")


def gather(shape: Shape, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    def body(i: Index) -> Expr:
        index = indices[
            tuple(place if size > 1 else 0 for place, size in zip(i, _sizes(indices), strict=True))
        ]
        inside = tirx.all(index >= 0.0, index < float(_sizes(x)[axis]))
        place = tirx.Select(inside, index, tirx.const(0, "float32")).astype("int32")
        return tirx.Select(inside, x[_put(i, {axis: place})], tirx.const(0, "float32"))

    return _compute(shape, body, "gather")


def index_of_largest(x: Tensor, axis: int, lanes: int) -> Tensor:
    """Find the argmax by two reductions in vectors: the largest, then the first index that has it."""
    top, last = reduce(x, "amax", [axis], lanes), tirx.const(_sizes(x)[axis] - 1, "float32")

    def candidate(i: Index) -> Expr:
        return tirx.Select(x[i] < top[_put(i, {axis: 0})], last, i[axis].astype("int32").astype("float32"))

    return reduce(_compute(_sizes(x), candidate, "candidate"), "amin", [axis], lanes)
