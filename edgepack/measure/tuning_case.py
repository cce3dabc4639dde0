"""A chain of convolutions with seeded weights, as a program that runs it with several kernels."""

from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F

from edgepack.compiler.steps import Buffer, Constant, Network, Operand, Step
from edgepack.graph.graph import Shape
from edgepack.graph.ops import run_operator
from edgepack.hardware.core import ceil_div
from edgepack.kernels.layout import GatherChannels
from edgepack.kernels.schedules import Chain
from edgepack.kernels.strips import ConvStage, StripKernel
from edgepack.util.dtype import FLOAT32

SHARED_BYTES = 64 << 20
"""Kernels that pack weights of this size alike share them."""

_TOLERANCE = 1e-4
"""Of the largest output, for one chain on noise."""


class TuningCase:
    """Its inputs and outputs are channels-last, as the kernels keep them."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        first, last = chain.convs[0], chain.convs[-1]
        rng = np.random.default_rng(0)

        def normal(*shape: int) -> np.ndarray:
            return rng.standard_normal(shape, np.float32)

        self.out_shape: Shape = (chain.batch, *last.window.out, last.out_channels)
        self.inputs = [normal(chain.batch, *first.window.size, first.in_pitch), normal(*self.out_shape)]
        self.filters = []
        for conv in chain.convs:
            count = conv.out_channels // conv.groups if conv.shared else conv.out_channels
            weight = normal(count, conv.in_channels // conv.groups + conv.unread, *conv.window.kernel)
            self.filters.append((weight / np.float32(weight[0].size ** 0.5), normal(conv.out_channels)))

    def network(self, kernels: list[StripKernel]) -> Network:
        """Two calls for each kernel: a copy, which leaves the input in cache as the layer before would,
        then the chain."""
        core = kernels[0].core
        source, residual = (Buffer(array.nbytes) for array in self.inputs)
        lanes = core.channel_block
        copy = GatherChannels(
            core, ceil_div(self.inputs[0].size, lanes), (lanes,), tuple((0, i) for i in range(lanes))
        )
        steps, outputs = [], []
        packed: dict[tuple[object, ...], Constant] = {}
        for kernel in kernels:
            fresh = Buffer(source.size)
            operands: list[Operand] = [fresh, residual, "zeros"]
            for i, (stage, (weight, bias)) in enumerate(zip(kernel.stages, self.filters, strict=True)):
                assert isinstance(stage, ConvStage)
                weights = Constant(partial(stage.pack, weight))
                # Small weights get a copy for each kernel, so that none finds them in cache.
                if stage.weight_bytes > SHARED_BYTES:
                    weights = packed.setdefault((i, stage.packing), weights)
                operands += [weights, Constant(bias.copy)]
            outputs.append((Buffer(residual.size), self.out_shape, FLOAT32))
            steps += [
                Step(copy, "layout", [], [source, fresh]),
                Step(kernel, "conv", [], [*operands, outputs[-1][0]]),
            ]
        return Network(
            steps, [(source, self.inputs[0].shape, FLOAT32), (residual, self.out_shape, FLOAT32)], outputs
        )

    def is_right(self, output: np.ndarray) -> bool:
        return bool(np.abs(output - self.expected).max() <= _TOLERANCE * np.abs(self.expected).max())

    @cached_property
    def expected(self) -> np.ndarray:
        """By PyTorch."""
        x, residual = (torch.from_numpy(array).permute(0, 3, 1, 2) for array in self.inputs)
        for conv, (weight, bias) in zip(self.chain.convs, self.filters, strict=True):
            window, (top, left, bottom, right) = conv.window, conv.window.padding
            filters = torch.from_numpy(weight[:, : conv.in_channels // conv.groups]).repeat(
                conv.groups if conv.shared else 1, 1, 1, 1
            )
            x = F.pad(x[:, : conv.in_channels], (left, right, top, bottom))
            x = F.conv2d(x, filters, torch.from_numpy(bias), window.stride, 0, window.dilation, conv.groups)
            if conv.residual:
                x = x + residual
            if conv.activation:
                x = run_operator(conv.activation.op, [x], dict(conv.activation.attrs), x.shape)
        return x.permute(0, 2, 3, 1).numpy()
