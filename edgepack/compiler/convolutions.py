"""From convolution and dense layers, plain or compressed, to chains of kernels with packed weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from edgepack.compiler.epilogue import Epilogue, find_epilogue
from edgepack.compiler.rewrite import LINEARS
from edgepack.compiler.steps import Constant, Step
from edgepack.compiler.tuning import Tuning
from edgepack.compiler.values import Values, nchw
from edgepack.graph.graph import Graph, Node
from edgepack.graph.window import Window
from edgepack.hardware.core import Core
from edgepack.kernels import frequency
from edgepack.kernels.activations import Activation
from edgepack.kernels.schedules import Chain, conv_kernel, ranked_schedules, single_kernel
from edgepack.kernels.strips import Conv, ConvMethod, StripKernel


@dataclass(frozen=True)
class Factor:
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

    def folding(self, epilogue: Epilogue) -> "Factor":
        bias = epilogue.shift + (0 if self.bias is None else self.bias * epilogue.scale)
        return replace(self, bias=bias, scale=epilogue.scale, activation=epilogue.activation)


def window_of(node: Node, size: tuple[int, ...], kernel: tuple[int, ...]) -> Window:
    options = [tuple(node.attrs[name]) for name in ("stride", "padding")]
    dilation = tuple(node.attrs.get("dilation", (1, 1)))
    return Window((size[0], size[1]), (kernel[0], kernel[1]), options[0], options[1], dilation)


def _factors(graph: Graph, node: Node) -> list[Factor]:
    shape = graph.shapes[node.inputs[0]]
    arrays = {role: graph.tensors[key].detach().numpy() for role, key in node.tensors.items()}
    bias = arrays.get("bias")
    groups = node.attrs.get("groups", 1)
    if node.op in LINEARS:
        window = Window((math.prod(shape[:-1]), 1))
        roles = ["weight"] if node.op == "linear" else ["first", "second"]
        factors = [Factor(window, arrays[role][:, :, None, None]) for role in roles]
        return [*factors[:-1], replace(factors[-1], bias=bias)]
    if node.op == "conv2d":
        weight = arrays["weight"]
        return [Factor(window_of(node, shape[2:], weight.shape[2:]), weight, bias, groups)]
    if node.op == "basis_conv2d":
        splits, coefficients = node.attrs["splits"], arrays["coefficients"]
        basis = arrays["basis"]
        window = window_of(node, shape[2:], basis.shape[2:])
        mixing = Factor(Window(window.out), coefficients.reshape(len(coefficients), -1, 1, 1), bias)
        return [
            Factor(
                window, basis, None, splits, node.tensors["basis"], unread=basis.shape[1] - shape[1] // splits
            ),
            mixing,
        ]
    first, second = arrays["first"], arrays["second"]
    whole = window_of(node, shape[2:], first.shape[2:])
    if node.attrs["form"] == "channel":
        return [Factor(whole, first, None, groups), Factor(Window(whole.out), second, bias, groups)]
    (sy, sx), (top, left, bottom, right), (dy, dx) = whole.stride, whole.padding, whole.dilation
    down = Window(whole.size, whole.kernel, (sy, 1), (top, 0, bottom, 0), (dy, 1))
    across = Window(down.out, (1, second.shape[3]), (1, sx), (0, left, 0, right), (1, dx))
    return [Factor(down, first, None, groups), Factor(across, second, bias, groups)]


def _joins(first: Factor, second: Factor) -> bool:
    """Whether two layers are best run strip by strip: the halves of a factorised or a separable one."""
    if not second.window.is_pointwise(0) or second.depthwise:
        return False
    if first.depthwise:
        return second.groups == 1
    return first.activation is None and second.groups in (1, first.groups)


def _widened(array: np.ndarray, axis: int, groups: int, lanes: int) -> np.ndarray:
    """With each group along `axis` padded by zeros to whole vectors."""
    grouped = array.reshape(*array.shape[:axis], groups, -1, *array.shape[axis + 1 :])
    widths = [(0, -size % lanes if i == axis + 1 else 0) for i, size in enumerate(grouped.shape)]
    padded = np.pad(grouped, widths) if any(after for _, after in widths) else grouped
    return padded.reshape(*array.shape[:axis], -1, *array.shape[axis + 1 :])


def _widen_outputs(factor: Factor, groups: int, lanes: int) -> Factor:
    bias, scale = (
        None if each is None else _widened(each, 0, groups, lanes) for each in (factor.bias, factor.scale)
    )
    return replace(
        factor,
        weight=_widened(factor.weight, 0, 1 if factor.shared else groups, lanes),
        bias=bias,
        scale=scale,
    )


def _merge_groups(factor: Factor, lanes: int) -> Factor:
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


def _aligned(factors: list[Factor], lanes: int) -> list[Factor]:
    """The same function, with whole vectors of outputs in every group."""
    *leading, last = factors
    for i, first in enumerate(leading):
        if first.groups > 1 and not first.depthwise:
            last = replace(last, weight=_widened(last.weight, 1, first.groups // last.groups, lanes))
        leading[i] = _aligned_outputs(first, lanes)
    return [*leading, _aligned_outputs(last if last.depthwise else _merge_groups(last, lanes), lanes)]


def _aligned_outputs(factor: Factor, lanes: int) -> Factor:
    if not factor.depthwise:
        return _widen_outputs(factor, factor.groups, lanes)
    widened = _widen_outputs(factor, 1, lanes)
    return replace(widened, groups=len(widened.weight))


def _chain(batch: int, factors: list[Factor], pitch: int, residual: bool) -> Chain:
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
    return Chain(batch, tuple(convs))


def chain_of(graph: Graph, node: Node, core: Core, residual: bool, activation: Activation | None) -> Chain:
    """The chain that one layer becomes among images."""
    *leading, last = _aligned(_factors(graph, node), core.lanes)
    factors = [*leading, replace(last, activation=activation)]
    batch = 1 if node.op in LINEARS else graph.shapes[node.inputs[0]][0]
    return _chain(batch, factors, core.padded(factors[0].in_channels), residual)


def _cheaper_by_frequency(dense: StripKernel, chain: Chain, factor: Factor) -> StripKernel | None:
    """The frequency-domain kernel, if the filters' DCT is sparse enough for it to beat `dense`."""
    core, (conv, *others) = dense.core, chain.convs
    if others or not frequency.applies(core, conv):
        return None
    # A few filters are enough to rule out an ordinary layer.
    if np.mean(frequency.coefficients(factor.weight[:: len(factor.weight) // 4 or 1]) != 0) > 0.7:
        return None
    nonzeros = int(np.count_nonzero(frequency.coefficients(factor.weight)))
    sparse = single_kernel(frequency.Frequency(core, conv, nonzeros), chain.batch)
    return sparse if sparse.work.blended_cost(core) < dense.work.blended_cost(core) else None


def _packed_weights(method: ConvMethod, factor: Factor) -> np.ndarray:
    if factor.scale is None:
        return method.pack(factor.weight)
    return method.pack(factor.weight * factor.scale.astype(np.float32)[:, None, None, None])


def _packed_bias(factor: Factor) -> np.ndarray:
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
        is_linear = node.op in LINEARS
        on_rows = is_linear and len(shape) != 2
        nodes, factors, epilogue = self._collect(node, -1 if on_rows else 1)
        factors = _aligned(factors, self._core.lanes)

        if on_rows:
            source, pitch = values.plain(node.inputs[0]), shape[-1]
        elif factors[0].groups == 1:
            source, pitch = values.pixels(node.inputs[0])
        else:
            source, pitch = values.image(node.inputs[0]), self._core.padded(shape[1])
        chain = _chain(1 if is_linear else nchw(shape)[0], factors, pitch, epilogue.residual is not None)
        recorded = self._tuning(chain)
        kernel = conv_kernel(self._core, chain, recorded or ranked_schedules(self._core, chain)[0])
        if sparse := _cheaper_by_frequency(kernel, chain, factors[0]):
            kernel, recorded = sparse, None

        operands = [source, values.image(epilogue.residual) if epilogue.residual else "zeros", "zeros"]
        for method, factor in zip(kernel.methods, factors, strict=True):
            assert isinstance(method, ConvMethod)
            weights = Constant(partial(_packed_weights, method, factor))
            if factor.shared:
                weights = self._bases.setdefault((factor.shared, method.packing), weights)
            operands += [weights, Constant(partial(_packed_bias, factor))]
        step = Step(kernel, "linear" if is_linear else "conv", nodes, chain=chain, tuned=recorded is not None)
        values.fuse(nodes)
        out_shape = values.graph.shapes[epilogue.output]
        if on_rows:
            rows = f"{epilogue.output}\0rows"
            values.declare(rows, (math.prod(out_shape[:-1]), out_shape[-1]), node)
            values.define(
                rows,
                "image",
                values.function.call(step, operands, values.image_shape(values.graph.shapes[rows])),
            )
            values.define(epilogue.output, "plain", values.function.view(values.plain(rows), out_shape))
        else:
            values.define(
                epilogue.output, "image", values.function.call(step, operands, values.image_shape(out_shape))
            )

    def _collect(self, node: Node, axis: int) -> tuple[list[Node], list[Factor], Epilogue]:
        """The layer, a plain one after it if the two belong together, and what they absorb."""
        values = self._values
        nodes: list[Node] = []
        factors: list[Factor] = []
        while True:
            epilogue = find_epilogue(values, node, self._lower, axis)
            *leading, last = _factors(values.graph, node)
            factors += [*leading, last.folding(epilogue)]
            nodes += [node, *epilogue.nodes]
            after = values.graph.sole_consumer(epilogue.output)
            if len(factors) > 1 or epilogue.residual or after is None or after.op != node.op:
                return nodes, factors, epilogue
            if not _joins(factors[0], _factors(values.graph, after)[0]):
                return nodes, factors, epilogue
            node = after
