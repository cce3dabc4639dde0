"""Booleans, whole numbers and indexing, written in the vocabulary.

All are float32 values: a boolean is 0 or 1, and a whole number is exact up to 2**24.
"""

from collections.abc import Sequence
from functools import reduce
from math import prod

import torch
from torch import Tensor

from edgepack.graph.builder import Builder
from edgepack.graph.graph import Graph, Node
from edgepack.graph.vocabulary import MAX_WHOLE, Trait, broadcast, having, require
from edgepack.graph.writer import Operand, Value

_SWAPPED = {"less": "greater", "less_equal": "greater_equal"}
COMPARISONS = ("greater", "greater_equal", "equal", "not_equal", *_SWAPPED)
_KEEP_WHOLE = ("add", "sub", "mul", "maximum", "minimum", "abs", "sum", "amax", "amin", "concat", "expand")


def whole_values(graph: Graph) -> set[str]:
    """Return the names of the values that are whole numbers for any input, and so are never rounded."""
    found: set[str] = set()

    def is_whole(node: Node) -> bool:
        if node.op == "constant":
            return not graph.tensors[node.tensors["value"]].frac().any()
        if node.op in ("clamp", "pad"):
            numbers = [node.attrs.get(name) or 0 for name in ("min", "max", "value")]
            return node.inputs[0] in found and not any(number % 1 for number in numbers)
        if node.op in ("where", "gather"):
            return found.issuperset(node.inputs[1:] if node.op == "where" else node.inputs[:1])
        keeps = node.op in _KEEP_WHOLE + having(Trait.VIEW)
        return node.op in having(Trait.WHOLE) or (keeps and found.issuperset(node.inputs))

    for node in graph.nodes:
        if is_whole(node):
            found.add(node.output)
    return found


def compare(op: str, b: Builder, x: Operand, y: Operand) -> Value:
    return b.emit(_SWAPPED[op], y, x) if op in _SWAPPED else b.emit(op, x, y)


def _made_by(b: Builder, x: Value, ops: Sequence[str]) -> bool:
    while (node := b.producers.get(x.name)) and node.op in (*having(Trait.VIEW), "expand"):
        (x,) = b.operands(node)
    return node is not None and node.op in ops


def as_boolean(b: Builder, x: Operand) -> Value:
    x = b.value(x)
    return x if _made_by(b, x, COMPARISONS) else b.emit("not_equal", x, 0)


def logical(op: str, b: Builder, x: Operand, y: Operand = 0) -> Value:
    """Emit the boolean operation `op`, which is not, and, or or xor."""
    if op == "not":
        return b.emit("equal", x, 0)
    return b.emit(
        {"and": "minimum", "or": "maximum", "xor": "not_equal"}[op], as_boolean(b, x), as_boolean(b, y)
    )


def where(b: Builder, condition: Operand, chosen: Operand, other: Operand) -> Value:
    condition = b.value(condition)
    node = b.producers.get(condition.name)
    if node and node.op == "not_equal":  # `where` itself asks whether its condition is 0.
        tested, zero = b.operands(node)
        if (number := b.known(zero)) is not None and number.ndim == 0 and number == 0:
            condition = tested
    return b.emit("where", condition, chosen, other)


def ceil(b: Builder, x: Value) -> Value:
    return b.scale(b.emit("floor", b.scale(x, -1)), -1)


def sign(b: Builder, x: Operand) -> Value:
    return b.emit("sub", compare("greater", b, x, 0), compare("less", b, x, 0))


def truncate(b: Builder, x: Value) -> Value:
    if _made_by(b, x, having(Trait.WHOLE)):
        return x
    return b.emit("mul", sign(b, x), b.emit("floor", b.emit("abs", x)))


def convert(b: Builder, x: Value, source: torch.dtype, target: torch.dtype) -> Value:
    """Convert x to another type, which its numbers must fit: nothing wraps around."""
    if target == torch.bool != source:
        return as_boolean(b, x)
    return truncate(b, x) if source.is_floating_point and not target.is_floating_point else x


def typed_input(b: Builder, shape: Sequence[int], dtype: torch.dtype) -> Value:
    """Add a float input in place of one of any type. Bytes are pixels, and are left unrounded."""
    x = b.input(shape)
    if dtype.is_floating_point or dtype == torch.uint8:
        return x
    return as_boolean(b, x) if dtype == torch.bool else b.emit("round", x)


def floor_divide(b: Builder, x: Operand, y: Operand) -> Value:
    """Emit `x // y`. A whole quotient may be rounded to just under itself, so the remainder decides."""
    x, y = b.value(x), b.value(y)
    nearest = b.emit("round", b.emit("div", x, y))
    excess = b.emit("sub", b.emit("mul", nearest, y), x)
    return b.emit("sub", nearest, compare("greater", b, b.emit("mul", excess, y), 0))


def truncated_divide(b: Builder, x: Operand, y: Operand) -> Value:
    size = floor_divide(b, b.emit("abs", x), b.emit("abs", y))
    return b.emit("mul", sign(b, b.emit("mul", x, y)), size)


def remainder(b: Builder, x: Operand, y: Operand, truncated: bool = False) -> Value:
    """Emit the remainder of `x / y`, which has the sign of y, or if `truncated` that of x."""
    return b.emit("sub", x, b.emit("mul", (truncated_divide if truncated else floor_divide)(b, x, y), y))


def top_indices(b: Builder, x: Value, axis: int, count: int, largest: bool = True) -> Value:
    return b.emit("top_indices", x if largest else b.scale(x, -1), axis=x.axis(axis), count=count)


def top(b: Builder, x: Value, axis: int, count: int, largest: bool = True) -> list[Value]:
    indices = top_indices(b, x, axis, count, largest)
    return [b.emit("gather", x, indices, axis=x.axis(axis)), indices]


def _from_start(b: Builder, index: Value | Tensor, size: int) -> Value | Tensor:
    """Make negative indices count from the end, except the -1 that fills up the rows of `suppress`."""
    if isinstance(index, Tensor):
        require(not index.is_floating_point() and index.dtype != torch.bool, "its indices are not integers")
        require(((-size <= index) & (index < size)).all(), "an index is too large")
        return index.long() % size
    if b.is_filled_up(index) or _made_by(b, index, ["top_indices"]):
        return index
    return b.emit("add", index, b.scale(compare("less", b, index, 0), size))


def gather_elements(b: Builder, x: Operand, axis: int, indices: Value | Tensor) -> Value:
    """Emit what `torch.gather` computes."""
    x = b.value(x)
    axis = x.axis(axis)
    require(indices.ndim == x.ndim, "its indices have other axes than its input")
    for other, size in enumerate(indices.shape):
        x = x if other == axis else b.slice(x, other, 0, size)
    return b.emit("gather", x, _from_start(b, indices, x.shape[axis]), axis=axis)


def columns(b: Builder, indices: Value | Tensor) -> list[Value | Tensor]:
    """Split indices whose last axis runs over the axes that they index."""
    if isinstance(indices, Tensor):
        return list(indices.unbind(-1))
    return [b.squeeze(column, [-1]) for column in b.split(indices, -1, 1)]


def index(b: Builder, x: Operand, axis: int, indices: Sequence[Value | Tensor]) -> Value:
    """Emit `x[:, ..., i, j]`, where `i` is on `axis` and the indices broadcast together."""
    x = b.value(x)
    end = axis + len(indices)
    require(end <= x.ndim, "it has more indices than axes")
    shape = reduce(broadcast, (tuple(each.shape) for each in indices))
    terms = [
        b.scale(_from_start(b, each, x.shape[place]), prod(x.shape[place + 1 : end]))
        for place, each in enumerate(indices, axis)
    ]
    flat = b.reshape(reduce(lambda total, term: b.emit("add", total, term), terms), (1, -1, 1))
    table = b.reshape(x, (prod(x.shape[:axis]), -1, prod(x.shape[end:])))
    return b.reshape(b.emit("gather", table, flat, axis=1), (*x.shape[:axis], *shape, *x.shape[end:]))


def assign(b: Builder, x: Operand, axis: int, indices: Sequence[Value | Tensor], new: Operand) -> Value:
    """Return x after `x[:, ..., i, j] = new`, for fixed indices that broadcast together."""
    x = b.value(x)
    fixed = [each for each in indices if isinstance(each, Tensor)]
    require(len(fixed) == len(indices), "its indices are computed from the input")
    end = axis + len(fixed)
    require(end <= x.ndim, "it has more indices than axes")
    spread = torch.broadcast_tensors(
        *(_from_start(b, i, n) for i, n in zip(fixed, x.shape[axis:], strict=False))
    )
    new = b.expand(new, (*x.shape[:axis], *spread[0].shape, *x.shape[end:]))
    points = torch.stack([each.flatten() for each in spread], 1)
    lines = [list(dict.fromkeys(column.tolist())) for column in points.t()]
    if prod(map(len, lines)) == len(points) and torch.equal(
        torch.cartesian_prod(*map(torch.tensor, lines)).view(points.shape), points
    ):
        return _assign_block(
            b, x, axis, lines, b.reshape(new, (*x.shape[:axis], *map(len, lines), *x.shape[end:]))
        )
    size, flat = prod(x.shape[axis:end]), (prod(x.shape[:axis]), -1, prod(x.shape[end:]))
    require(size + len(points) <= MAX_WHOLE, f"it indexes over {MAX_WHOLE:,} places")
    places = points @ torch.tensor([prod(x.shape[place + 1 : end]) for place in range(axis, end)])
    order = torch.arange(size).scatter_reduce(0, places, size + torch.arange(len(points)), "amax")
    both = b.concat([b.reshape(x, flat), b.reshape(new, flat)], 1)
    return b.reshape(b.emit("gather", both, order.view(1, -1, 1), axis=1), x.shape)


def _assign_block(b: Builder, x: Value, axis: int, lines: list[list[int]], new: Value) -> Value:
    """Assign by slicing and joining, where the places are every combination of an index from each line."""
    if not lines:
        return new
    line, size = lines[0], x.shape[axis]
    new = _assign_block(b, b.take(x, axis, line), axis + 1, lines[1:], new)
    if line == list(range(line[0], line[-1] + 1)):
        return b.write_back(x, b.slice(x, axis, line[0], line[-1] + 1), new)
    written = {place: size + number for number, place in enumerate(line)}
    return b.take(b.concat([x, new], axis), axis, [written.get(place, place) for place in range(size)])
