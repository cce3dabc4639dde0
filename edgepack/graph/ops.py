"""What each operator of the vocabulary computes, in PyTorch and in eval mode."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from edgepack.graph.forms import kind_of
from edgepack.graph.graph import Graph, Node, Shape
from edgepack.graph.stored import described, real_options
from edgepack.graph.vocabulary import RESIZE_TAPS, UNARY, Trait, having
from edgepack.nn import functional
from edgepack.nn.indexing import CHOOSERS
from edgepack.nn.integer import QuantParams


def run_node(graph: Graph, node: Node, *inputs: Tensor) -> Tensor:
    if node.integer:
        return node.integer(*inputs)
    tensors = {role: graph.tensors[key] for role, key in node.tensors.items()}
    return run_operator(node.op, inputs, {**node.attrs, **tensors}, graph.shapes[node.output])


class Walk:
    """One batch on its way through a graph, which can stop between nodes and go on."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor], compute: Callable[..., Tensor]) -> None:
        self.graph, self.compute, self.done = graph, compute, 0
        self.values = dict(zip(graph.inputs, inputs, strict=True))

    def up_to(self, count: int) -> dict[str, Tensor]:
        """Run the first `count` nodes, and return the values that are still needed after them."""
        for node in self.graph.nodes[self.done : count]:
            self.values[node.output] = self.compute(self.graph, node, *(self.values[x] for x in node.inputs))
            for name in self.graph.last_read_by(node):
                del self.values[name]
        self.done = max(self.done, count)
        return self.values


def run_graph(graph: Graph, *inputs: Tensor, compute: Callable[..., Tensor] = run_node) -> list[Tensor]:
    """Run all nodes. For the board's very answer to a quantised graph, give its `integer_form`."""
    values = Walk(graph, inputs, compute).up_to(len(graph.nodes))
    return [values[name] for name in graph.outputs]


def run_operator(op: str, inputs: Sequence[Tensor], options: Mapping[str, Any], shape: Shape) -> Tensor:
    """Run one operator, given a node's attrs and tensors by name in `options`, and its output's `shape`."""
    if kind_of(op, options):
        options = real_options(options)
    if op in _SHAPED:
        return _SHAPED[op](*inputs, shape, **options)
    return _PLAIN[op](*inputs, **options)


def _conv_transpose2d(x: Tensor, padding: list[int], **options: Any) -> Tensor:
    return F.conv_transpose2d(x, padding=padding[:2], **options)


def _binary_conv2d(x: Tensor, weight: Tensor, scale: Tensor, **window: Any) -> Tensor:
    signs = torch.where(weight, 1.0, -1.0).to(x.dtype)
    return functional.conv2d(functional.sign(x), signs, None, **window) * scale[:, None, None]


def _native(kernel: list[int], padding: list[int]) -> bool:
    """Return whether PyTorch's pools take this padding: opposite sides alike, and at most half a window."""
    return padding[:2] == padding[2:] and all(2 * p <= k for p, k in zip(padding, kernel, strict=False))


def _padded_pool(pool: Callable[[Tensor], Tensor], x: Tensor, padding: list[int], fill: float) -> Tensor:
    top, left, bottom, right = padding
    return pool(F.pad(x, (left, right, top, bottom), value=fill))


def _max_pool2d(
    x: Tensor, shape: Shape, kernel: list[int], stride: list[int], padding: list[int], **options: Any
) -> Tensor:
    if _native(kernel, padding):
        return F.max_pool2d(x, kernel, stride, padding[:2], **options)
    pooled = _padded_pool(lambda y: F.max_pool2d(y, kernel, stride, **options), x, padding, -torch.inf)
    return pooled[..., : shape[2], : shape[3]] if options["ceil_mode"] else pooled


def _avg_pool2d(
    x: Tensor,
    shape: Shape,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    if _native(kernel, padding):
        return F.avg_pool2d(x, kernel, stride, padding[:2], ceil_mode, count_include_pad, divisor)

    def pool(y: Tensor) -> Tensor:
        pooled = F.avg_pool2d(y, kernel, stride, 0, ceil_mode, True, divisor)
        return pooled[..., : shape[2], : shape[3]] if ceil_mode else pooled

    means = _padded_pool(pool, x, padding, 0)
    if count_include_pad or divisor:
        return means
    return means / _padded_pool(pool, x.new_ones(1, 1, *x.shape[2:]), padding, 0)


def _resize(x: Tensor, shape: Shape, mode: str, align_corners: bool, scales: list[float] | None) -> Tensor:
    corners = align_corners if RESIZE_TAPS[mode] > 1 else None
    return F.interpolate(x, None if scales else shape[2:], scales, mode, corners)


def resize_places(attrs: Mapping[str, Any], axis: int, size: int, resized: int) -> Tensor:
    """Return the input position that each output row (axis 0) or column samples. PyTorch resizes a ramp for
    this, since its rounding rules differ by mode, and by whether a size or a scale was given."""
    return _resized_lines(torch.arange(size)[None], attrs, axis, resized)[0]


def resize_taps(attrs: Mapping[str, Any], axis: int, size: int, resized: int) -> tuple[Tensor, Tensor]:
    """Return the first input that each output row (axis 0) or column reads, and the weights from there on.

    All of them lie inside the input. Of neighbours in a row, each of as many combs picks out one's weight.
    """
    count = min(RESIZE_TAPS[attrs["mode"]], size)
    first = (resize_places(attrs, axis, size, resized).floor().long() - (count - 1) // 2).clamp(
        0, size - count
    )
    weights = _resized_lines(F.one_hot(torch.arange(size) % count).T, attrs, axis, resized).T
    return first, weights.gather(1, (first[:, None] + torch.arange(count)) % count)


def _resized_lines(lines: Tensor, attrs: Mapping[str, Any], axis: int, resized: int) -> Tensor:
    scales = attrs["scales"] and [attrs["scales"][axis], 1.0]
    columns, shape = lines.float()[None, ..., None], (1, len(lines), resized, 1)
    return _resize(columns, shape, attrs["mode"], attrs["align_corners"], scales)[0, ..., 0]


def _pad(x: Tensor, before: list[int], after: list[int], mode: str, value: float) -> Tensor:
    widths = [width for axis in reversed(range(x.ndim)) for width in (before[axis], after[axis])]
    if mode == "constant":
        return F.pad(x, widths, value=value)
    if 3 <= x.ndim <= 5 and not any(before[:2] + after[:2]):
        return F.pad(x, widths[:-4], mode)
    for axis, size in enumerate(x.shape):  # F.pad leaves the first two axes alone in these modes
        places = F.pad(torch.arange(size)[None], (before[axis], after[axis]), mode)[0]
        x = x.index_select(axis, places.to(x.device))
    return x


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axes, keepdim: function(x, axes, keepdim)


def _comparison(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, y: function(x, y).to(x.dtype)


def _clamp(x: Tensor, min: float | None, max: float | None) -> Tensor:
    # Unlike clamp, relu and hardtanh have no gradient at the bound, as in the network that was captured.
    if min is not None and max is not None and min < max:
        return F.hardtanh(x, min, max)
    if max is None and not min:
        return x if min is None else x.relu()
    return x.clamp(min, max)


def _quantise(x: Tensor, scale: float, zero: int, as_rows: bool = False) -> Tensor:
    qparams = QuantParams(scale, zero)
    return qparams.dequantise(qparams.quantise(x)).to(x.dtype)


def _stored_layer(x: Tensor, tensors: list[Tensor], description: str) -> Tensor:
    op, attrs, by_role = described(description, tensors)
    return run_operator(op, [x], attrs | by_role, ())


# What a quantised model calls during export, so that it comes back as the same nodes.
_LIBRARY = torch.library.Library("edgepack", "FRAGMENT")
_LIBRARY.define("quantise(Tensor input, float scale, int zero, bool as_rows=False) -> Tensor")
_LIBRARY.impl("quantise", _quantise, "CompositeExplicitAutograd")
_LIBRARY.define("stored_layer(Tensor input, Tensor[] tensors, str description) -> Tensor")
_LIBRARY.impl("stored_layer", _stored_layer, "CompositeExplicitAutograd")

_SHAPED: dict[str, Callable[..., Tensor]] = {
    "max_pool2d": _max_pool2d,
    "avg_pool2d": _avg_pool2d,
    "adaptive_avg_pool2d": lambda x, shape: F.adaptive_avg_pool2d(x, shape[2:]),
    "adaptive_max_pool2d": lambda x, shape: F.adaptive_max_pool2d(x, shape[2:]),
    "resize": _resize,
    "reshape": torch.reshape,
    "expand": torch.broadcast_to,
}

_PLAIN: dict[str, Callable[..., Tensor]] = {
    "conv2d": partial(functional.conv2d, bias=None),
    "conv_transpose2d": _conv_transpose2d,
    "linear": F.linear,
    "lowrank_conv2d": partial(functional.lowrank_conv2d, bias=None),
    "lowrank_linear": partial(functional.lowrank_linear, bias=None),
    "basis_conv2d": lambda x, splits, bias=None, **options: functional.basis_conv2d(x, bias=bias, **options),
    "binary_conv2d": _binary_conv2d,
    "batch_norm": F.batch_norm,
    "prelu": F.prelu,
    "dropout": lambda x, p, channelwise: x,
    "constant": lambda value, trainable: value,
    "pixel_shuffle": lambda x, factor: F.pixel_shuffle(x, factor),
    "pixel_unshuffle": lambda x, factor: F.pixel_unshuffle(x, factor),
    "pad": _pad,
    "permute": lambda x, axes: x.permute(axes),
    "slice": lambda x, axis, start, stop, step: x[(*[slice(None)] * axis, slice(start, stop, step))],
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "softmax": lambda x, axis: x.softmax(axis),
    "log_softmax": lambda x, axis: x.log_softmax(axis),
    "layer_norm": lambda x, eps: F.layer_norm(x, x.shape[-1:], eps=eps),
    "matmul": torch.matmul,
    "quantise": torch.ops.edgepack.quantise,
    "clamp": _clamp,
    "leaky_relu": lambda x, slope: F.leaky_relu(x, slope),
    "elu": F.elu,
    "gelu": F.gelu,
    "pow": torch.pow,
    "softplus": F.softplus,
    **{op: _reduction(getattr(torch, op)) for op in having(Trait.REDUCES)},
    **{op: getattr(torch, op, None) or getattr(F, op) for op in having(Trait.BROADCASTS) + UNARY},
    **{op: _comparison(getattr(torch, op)) for op in ("greater", "greater_equal", "not_equal")},
    "equal": _comparison(torch.eq),
    "where": lambda condition, x, y: torch.where(condition != 0, x, y),
    **CHOOSERS,
}
