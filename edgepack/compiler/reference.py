"""What a program's outputs are held against: the model in float64, and how far rounding may move it."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from edgepack.compiler.choices import is_choice
from edgepack.compiler.rewrite import with_stable_logarithms
from edgepack.compiler.trace import Trace, is_traced
from edgepack.graph.discrete import whole_values
from edgepack.graph.forms import form_of, kind_of
from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.rules import only_moves
from edgepack.graph.ops import run_graph, run_node
from edgepack.util.dtype import FLOAT32

_JITTER = 2**-19
"""This is 32 roundings of float32, which leaves room for another order of a sum, and for polynomials."""
_HALF_JITTER = 2**-10
"""This is two roundings of float16, of a channel's largest value. Winograd's algorithm gets twice that."""
_BAND_VALUES = 1 << 24


class InBands(TorchFunctionMode):
    """This convolves in bands: in float64 PyTorch unfolds the whole input, which at 1080p takes 10 GB."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function is not F.conv2d or len(args) < 7 or isinstance(args[4], str):
            return function(*args, **kwargs or {})
        x, weight, bias, stride, (top, left), dilation, groups = args
        x, reach = F.pad(x, (0, 0, top, top)), (weight.shape[2] - 1) * dilation[0] + 1
        step = stride[0] * max(1, _BAND_VALUES // (x[:, :, 0].numel() * weight[0, 0].numel()))
        bands = (x[:, :, y : y + step - stride[0] + reach] for y in range(0, x.shape[2] - reach + 1, step))
        return torch.cat([function(b, weight, bias, stride, (0, left), dilation, groups) for b in bands], 2)


def _run(graph: Graph, inputs: list[Tensor], traced: Trace, compute: Callable[..., Tensor]) -> list[Tensor]:
    def run(graph: Graph, node: Node, *operands: Tensor) -> Tensor:
        if is_choice(graph, node):
            return traced.choices.get(node.output, partial(compute, node))(*operands)
        if is_traced(graph, node):
            return traced(node, *operands) if node.qparams else compute(node, traced(node, *operands))
        if node.qparams:
            return run_node(graph, node, *(x.float() for x in operands))
        return compute(node, *operands)

    return run_graph(graph.live(), *inputs, compute=run)


def exact_outputs(graph: Graph, inputs: list[Tensor], traced: Trace) -> list[Tensor]:
    graph = with_stable_logarithms(graph)

    def compute(node: Node, *operands: Tensor) -> Tensor:
        if node.integer:
            return node.integer(*operands).double()
        own = {key: graph.tensors[key] for key in node.tensors.values()}
        wide = {key: tensor.double() if tensor.is_floating_point() else tensor for key, tensor in own.items()}
        return run_node(replace(graph, tensors=wide), node, *operands)

    with InBands():
        return _run(graph, [x.double() for x in inputs], traced, compute)


def _may_use_winograd(graph: Graph, node: Node) -> bool:
    if node.op != "conv2d":
        kind = kind_of(node.op, node.attrs)
        return kind.on_images and kind.dtype == FLOAT32 if kind else node.op == "conv_transpose2d"
    form = form_of(graph, node)
    return form.window.kernel != (1, 1) and (form.in_channels > form.groups or form.groups == 1)


def rounded_outputs(
    graph: Graph, inputs: list[Tensor], traced: Trace, seed: int, halves: Set[str] = frozenset()
) -> list[Tensor]:
    """Return PyTorch's float32 outputs, with every value jittered as another right program might round it.

    `halves` has the outputs of the layers that compute in float16.
    """
    generator, whole = torch.Generator().manual_seed(seed), whole_values(graph)

    def jittered(x: Tensor, size: Tensor) -> Tensor:
        noise = torch.empty(x.shape).uniform_(-_JITTER, _JITTER, generator=generator)
        return noise.mul_(size.nan_to_num(0, 0, 0)).add_(x)

    def spread(x: Tensor, size: float = 1) -> Tensor:
        """Jitter by each channel's largest value: Winograd spreads a pixel's rounding over its tile."""
        return jittered(x, 2 * size * x.abs().amax((2, 3), keepdim=True))

    # Integers do not round. But a kernel may fuse their last product with the sum that follows it.
    exact: set[str] = set()
    for node in reversed(graph.nodes):
        if (node.integer or only_moves(node)) and all(
            each.output in exact for each in graph.consumers[node.output]
        ):
            exact.add(node.output)
    exact &= graph.dependents(node.output for node in graph.nodes if node.integer)
    exact |= {node.output for node in graph.nodes if node.op == "dequantise"}
    quantised = {node.inputs[0] for node in graph.nodes if node.op == "quantise"}

    def compute(node: Node, *operands: Tensor) -> Tensor:
        if node.output in exact:
            return run_node(graph, node, *operands)
        if node.output in halves and form_of(graph, node).on_images:
            size = _HALF_JITTER / _JITTER / (1 if _may_use_winograd(graph, node) else 2)
            return spread(run_node(graph, node, spread(operands[0], size / 2)), size)
        if _may_use_winograd(graph, node) and not node.integer:
            return spread(run_node(graph, node, spread(operands[0])))
        y = run_node(graph, node, *operands)
        if node.output in whole:
            return y
        # GELU's tail is the difference of two numbers of its input's size.
        return jittered(y, operands[0] if node.op == "gelu" else y)

    given = [x if name in quantised else jittered(x, x) for name, x in zip(graph.inputs, inputs, strict=True)]
    return _run(graph, given, traced, compute)
