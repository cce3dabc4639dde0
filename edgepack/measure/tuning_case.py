"""A chain of convolutions with seeded weights, as a program that runs it with several kernels."""

from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F

from edgepack.compiler.steps import Buffer, Constant, Network, Operand, Step
from edgepack.graph.graph import Shape
from edgepack.graph.ops import run_operator
from edgepack.hardware.core import Core, ceil_div
from edgepack.kernels.codegen.requantise import pack_constants
from edgepack.kernels.ops.gather import Gather, Source
from edgepack.kernels.schedules import Chain, single_kernel
from edgepack.kernels.stages import Conv, ConvStage
from edgepack.kernels.strips import StripKernel
from edgepack.nn.integer import HIGH, LOW, IntegerConv, Requantisation, Table
from edgepack.util.dtype import FLOAT16, FLOAT32, INT8, DType

SHARED_BYTES = 64 << 20
"""Kernels that pack weights of this size alike share them."""
_TOLERANCES = {INT8: 0, FLOAT32: 1e-4, FLOAT16: 3e-2}
"""One chain on noise may be off by this share of its largest output."""
_LARGEST_WEIGHT = 3
"""int8 weights are kept this small, so that every scheme of 16-bit sums is safe for them."""
_TABLE = np.arange(HIGH, LOW - 1, -1).astype(np.int8)


def _requantisation(conv: Conv, weight: np.ndarray, bias: np.ndarray) -> Requantisation:
    """Return a requantisation that gives results about as large as the inputs."""
    gain, rounding = np.full(len(bias), 0.4 / weight[0].size ** 0.5), conv.rounding
    steps = (100 * bias).astype(np.int32)
    if rounding is None:
        return Requantisation(steps, (gain / HIGH).astype(np.float32))
    multiplier = (gain * 2.0 ** (31 + rounding.fraction - rounding.shift)).clip(1, 2**31 - 1)
    gains = np.full(len(bias), 2**15 - 1, np.int16) if rounding.curve else None
    return Requantisation(steps, multiplier.astype(np.int32), rounding, 64 << rounding.fraction, 0, gains)


def _constants(core: Core, conv: Conv, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    if conv.dtype != INT8:
        return bias.astype(conv.dtype.word)
    table = _TABLE if conv.table else None
    # With a zero point of 0, the filters' sums play no part.
    return pack_constants(core, _requantisation(conv, weight, bias), 0, np.zeros(len(bias)), table)


class TuningCase:
    """A case's inputs and outputs are channels-last, as the kernels keep them."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        first, last = chain.convs[0], chain.convs[-1]
        rng = np.random.default_rng(0)

        def noise(dtype: DType, *shape: int, largest: int = HIGH) -> np.ndarray:
            if dtype == INT8:
                return rng.integers(-largest, largest + 1, shape, np.int8)
            return rng.standard_normal(shape, np.float32).astype(dtype.array)

        self.out_shape: Shape = (chain.batch, *last.window.out, last.out_channels)
        self.inputs = [
            noise(first.dtype, chain.batch, *first.window.size, first.in_pitch),
            noise(last.out_dtype, *self.out_shape),
        ]
        self.filters = []
        for conv in chain.convs:
            count = conv.out_channels // conv.groups if conv.shared else conv.out_channels
            shape = count, conv.in_channels // conv.groups + conv.unread, *conv.window.kernel
            if conv.dtype == INT8:
                weight = noise(INT8, *shape, largest=_LARGEST_WEIGHT)
            else:
                weight = noise(FLOAT32, *shape) / np.float32(np.prod(shape[1:]) ** 0.5)
                weight = weight.astype(np.float16).astype(np.float32)  # which halves hold exactly
            self.filters.append((weight, noise(FLOAT32, conv.out_channels)))

    def network(self, kernels: list[StripKernel]) -> Network:
        """Return a network with two calls for each kernel: a copy, which leaves the input in cache as the
        layer before would, and then the chain."""
        core = kernels[0].core
        source, residual = ports = [(Buffer(x.nbytes), x.shape, DType.of(x.dtype)) for x in self.inputs]
        lanes = core.channel_block
        vectors = ceil_div(source[0].size, core.vector_bytes)
        copy = single_kernel(
            Gather(core, vectors, 1, (Source(lanes),), tuple((0, i) for i in range(lanes))), 1
        )
        steps, outputs = [], []
        packed: dict[tuple[object, ...], Constant] = {}
        unused: list[Operand] = ["zeros"] * 4
        for kernel in kernels:
            fresh = Buffer(vectors * core.vector_bytes)
            operands: list[Operand] = [fresh, residual[0], "zeros"]
            for i, (stage, (weight, bias)) in enumerate(zip(kernel.stages, self.filters, strict=True)):
                assert isinstance(stage, ConvStage)
                weights = Constant(partial(stage.pack, weight))
                # Small weights get a copy for each kernel, so that none finds them in cache.
                if stage.weight_bytes > SHARED_BYTES:
                    weights = packed.setdefault((i, stage.packing), weights)
                operands += [weights, Constant(partial(_constants, core, self.chain.convs[i], weight, bias))]
            outputs.append((Buffer(residual[0].size), *residual[1:]))
            steps += [
                Step(copy, "layout", [], [source[0], *unused, fresh]),
                Step(kernel, "conv", [], [*operands, outputs[-1][0]]),
            ]
        return Network(steps, ports, outputs)

    def is_right(self, output: np.ndarray) -> bool:
        types = [dtype for conv in self.chain.convs for dtype in (conv.dtype, conv.out_dtype)]
        limit = max(_TOLERANCES[dtype] for dtype in types) * np.abs(self.expected).max()
        return bool(np.abs(output - self.expected).max() <= limit)

    @cached_property
    def expected(self) -> np.ndarray:
        """Return the chain's output as PyTorch computes it, in float32."""
        x, residual = (torch.from_numpy(array).float().permute(0, 3, 1, 2) for array in self.inputs)
        for conv, (weight, bias) in zip(self.chain.convs, self.filters, strict=True):
            window, (top, left, bottom, right) = conv.window, conv.window.padding
            repeats = conv.groups if conv.shared else 1, 1, 1, 1
            filters = np.tile(weight[:, : conv.in_channels // conv.groups], repeats)
            x = F.pad(x[:, : conv.in_channels], (left, right, top, bottom))
            if conv.dtype == INT8:
                finish = _requantisation(conv, weight, bias)
                layer = IntegerConv(
                    filters, 0, finish, window.stride, dilation=window.dilation, groups=conv.groups
                )
                x = layer(x, residual if conv.residual and conv.rounding else None)
            else:
                tensors = torch.from_numpy(filters), torch.from_numpy(bias)
                x = F.conv2d(x, *tensors, window.stride, 0, window.dilation, conv.groups)
            if conv.residual and not (conv.rounding or conv.adds_last):
                x = x + residual
            if conv.activation:
                x = run_operator(conv.activation.op, [x], dict(conv.activation.attrs), x.shape)
                scale, shift = conv.activation.affine or (1, 0)
                x = x * scale + shift
            if conv.adds_last:
                x = x + residual
            if conv.table:
                x = Table(_TABLE)(x)
        return x.permute(0, 2, 3, 1).numpy()
