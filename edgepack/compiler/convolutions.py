"""From convolution and dense layers, plain or compressed, to chains of kernels with packed weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from edgepack.compiler.epilogue import Epilogue, find_epilogue
from edgepack.compiler.joining import Layers, joined
from edgepack.compiler.steps import Constant, Step
from edgepack.compiler.tuning import Tuning
from edgepack.compiler.values import Values
from edgepack.graph.forms import form_of
from edgepack.graph.graph import Graph, Node
from edgepack.graph.window import Window
from edgepack.hardware.core import Core
from edgepack.kernels.activations import Activation
from edgepack.kernels.frequency import few_nonzeros
from edgepack.kernels.schedules import Chain, choose_kernel
from edgepack.kernels.strips import Conv, ConvStage


@dataclass(frozen=True)
class Filters:
    """One convolution with its weights, `[out, in / groups, height, width]`."""

    window: Window
    weight: np.ndarray
    bias: np.ndarray | None = None
    groups: int = 1
    shared: str | None = None
    """The tensor's name, if `weight` holds the filters of one group, which all groups use."""
    scale: np.ndarray | None = None
    """For each output channel, still to be multiplied into the weights."""
    activation: Activation | None = None
    unread: int = 0
    """Input channels at the end of `weight` that only other layers read."""

    @property
    def in_channels(self) -> int:
        return (self.weight.shape[1] - self.unread) * self.groups

    @property
    def out_channels(self) -> int:
        return len(self.weight) * (self.groups if self.shared else 1)

    @property
    def depthwise(self) -> bool:
        return not self.shared and 1 < self.groups == self.in_channels == self.out_channels

    def folding(self, epilogue: Epilogue) -> "Filters":
        bias = epilogue.shift + (0 if self.bias is None else self.bias * epilogue.scale)
        return replace(self, bias=bias, scale=epilogue.scale, activation=epilogue.activation)


def _factors(graph: Graph, node: Node) -> list[Filters]:
    arrays = {role: graph.tensors[key].detach().numpy() for role, key in node.tensors.items()}
    *leading, last = (
        Filters(
            each.window,
            arrays[each.role].reshape(each.shape),
            groups=each.groups,
            shared=node.tensors[each.role] if each.shared else None,
            unread=each.unread,
        )
        for each in form_of(graph, node).factors
    )
    return [*leading, replace(last, bias=arrays.get("bias"))]


def _widened(array: np.ndarray, axis: int, groups: int, lanes: int) -> np.ndarray:
    """With each group along `axis` padded by zeros to whole vectors."""
    grouped = array.reshape(*array.shape[:axis], groups, -1, *array.shape[axis + 1 :])
    widths = [(0, -size % lanes if i == axis + 1 else 0) for i, size in enumerate(grouped.shape)]
    padded = np.pad(grouped, widths) if any(after for _, after in widths) else grouped
    return padded.reshape(*array.shape[:axis], -1, *array.shape[axis + 1 :])


def _widen_outputs(factor: Filters, groups: int, lanes: int) -> Filters:
    bias, scale = (
        None if each is None else _widened(each, 0, groups, lanes) for each in (factor.bias, factor.scale)
    )
    return replace(
        factor,
        weight=_widened(factor.weight, 0, 1 if factor.shared else groups, lanes),
        bias=bias,
        scale=scale,
    )


def _merge_groups(factor: Filters, lanes: int) -> Filters:
    """Join neighbouring groups, with zero weights between them, until each has whole vectors of outputs."""
    outputs, inputs = len(factor.weight) // factor.groups, factor.weight.shape[1]
    divisors = (m for m in range(1, factor.groups + 1) if factor.groups % m == 0)
    merged = next((m for m in divisors if m * outputs % lanes == 0), factor.groups)
    if merged == 1:
        return factor
    blocks = factor.weight.reshape(-1, merged, outputs, 1, *factor.weight.shape[1:])
    weight = blocks * np.eye(merged, dtype=np.float32)[:, None, :, None, None, None]
    weight = weight.reshape(len(factor.weight), merged * inputs, *factor.weight.shape[2:])
    return replace(factor, weight=weight, groups=factor.groups // merged)


def _aligned(factors: list[Filters], lanes: int) -> list[Filters]:
    """The same function, with whole vectors of outputs in every group."""
    *leading, last = factors
    for i, first in enumerate(leading):
        if first.groups > 1 and not first.depthwise:
            last = replace(last, weight=_widened(last.weight, 1, first.groups // last.groups, lanes))
        leading[i] = _aligned_outputs(first, lanes)
    return [*leading, _aligned_outputs(last if last.depthwise else _merge_groups(last, lanes), lanes)]


def _aligned_outputs(factor: Filters, lanes: int) -> Filters:
    if not factor.depthwise:
        return _widen_outputs(factor, factor.groups, lanes)
    widened = _widen_outputs(factor, 1, lanes)
    return replace(widened, groups=len(widened.weight))


def _chain(batch: int, factors: list[Filters], pitch: int, residual: bool) -> Chain:
    windows = [factor.window for factor in factors]
    if all(window.is_pointwise(0) and window.is_pointwise(1) for window in windows):
        # Pixels are independent, so strips need not follow the rows.
        batch, windows = 1, [Window((batch * math.prod(windows[0].size), 1))] * len(factors)
    convs = []
    for factor, window in zip(factors, windows, strict=True):
        shared = factor.shared is not None and factor.groups > 1
        adds = residual and factor is factors[-1]
        channels = factor.in_channels, pitch, factor.out_channels
        convs.append(Conv(window, *channels, factor.groups, shared, adds, factor.activation, factor.unread))
        pitch = factor.out_channels
    if len(convs) == 1 and convs[0].groups == 1:
        convs = [replace(convs[0], dct_nonzeros=few_nonzeros(factors[0].weight))]
    return Chain(batch, tuple(convs))


def chain_of(graph: Graph, node: Node, core: Core, residual: bool, activation: Activation | None) -> Chain:
    """The chain that one layer becomes among images."""
    *leading, last = _aligned(_factors(graph, node), core.channel_block)
    factors = [*leading, replace(last, activation=activation)]
    return _chain(form_of(graph, node).batch, factors, core.padded(factors[0].in_channels), residual)


def _packed_weights(stage: ConvStage, factor: Filters) -> np.ndarray:
    if factor.scale is None:
        return stage.pack(factor.weight)
    return stage.pack(factor.weight * factor.scale.astype(np.float32)[:, None, None, None])


def _packed_bias(factor: Filters) -> np.ndarray:
    return (
        np.zeros(factor.out_channels, np.float32) if factor.bias is None else factor.bias.astype(np.float32)
    )


class Convolutions:
    def __init__(self, values: Values, tuning: Tuning, lower: Callable[[Node], None]) -> None:
        self._values, self._tuning, self._lower = values, tuning, lower
        self._core: Core = values.core
        self._bases: dict[tuple[object, ...], Constant] = {}

    def lower(self, node: Node) -> None:
        values = self._values
        shape = values.graph.shapes[node.inputs[0]]
        form = form_of(values.graph, node)
        on_rows = not form.on_images and len(shape) != 2
        nodes, factors, epilogue = self._collect(node, -1 if on_rows else 1)
        factors = _aligned(factors, self._core.channel_block)

        if on_rows:
            source, pitch = values.plain(node.inputs[0]), shape[-1]
        elif factors[0].groups == 1:
            source, pitch = values.pixels(node.inputs[0])
        else:
            source, pitch = values.image(node.inputs[0]), self._core.padded(shape[1])
        chain = _chain(form.batch, factors, pitch, epilogue.residual is not None)
        kernel, tuned = choose_kernel(self._core, chain, self._tuning)

        operands = [source, values.image(epilogue.residual) if epilogue.residual else "zeros", "zeros"]
        for stage, factor in zip(kernel.stages, factors, strict=True):
            assert isinstance(stage, ConvStage)
            weights = Constant(partial(_packed_weights, stage, factor))
            if factor.shared:
                weights = self._bases.setdefault((factor.shared, stage.packing), weights)
            operands += [weights, Constant(partial(_packed_bias, factor))]
        step = Step(kernel, "conv" if form.on_images else "linear", nodes, chain=chain.ordinary, tuned=tuned)
        values.fuse(nodes)
        if not on_rows:
            values.call(step, operands, epilogue.output)
            return
        rows, out_shape = f"{epilogue.output}\0rows", values.graph.shapes[epilogue.output]
        values.declare(rows, (math.prod(out_shape[:-1]), out_shape[-1]), node)
        values.call(step, operands, rows)
        values.define(epilogue.output, "plain", values.function.view(values.plain(rows), out_shape))

    def _collect(self, node: Node, axis: int) -> Layers:
        """The layer, the plain ones after it that belong with it, and what they absorb."""
        values, lanes = self._values, self._core.channel_block

        def layer(each: Node) -> Layers:
            epilogue = find_epilogue(values, each, self._lower, axis)
            *leading, last = _factors(values.graph, each)
            return Layers([each, *epilogue.nodes], [*leading, last.folding(epilogue)], epilogue)

        def chain(layers: Layers, pitch: int) -> Chain:
            batch = form_of(values.graph, node).batch
            return _chain(batch, _aligned(layers.factors, lanes), pitch, layers.epilogue.residual is not None)

        return joined(values, node, layer, chain)
