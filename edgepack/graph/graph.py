"""The graph that every model becomes, whatever file it came from.

A graph is data: a list of operators from the closed vocabulary below, float32 values in PyTorch's
layout with static shapes, and named tensors. Each operator has one output. Axes are non-negative,
2-D options are `[height, width]`, and `padding` is `[top, left, bottom, right]`.

    operator            attrs                                           tensors (? may be absent)
    conv2d              stride padding dilation groups padding_mode     weight bias?
    conv_transpose2d    stride padding output_padding dilation groups   weight bias?
    linear                                                              weight bias?
    lowrank_conv2d      form, and those of conv2d                       first second bias?
    lowrank_linear                                                      first second bias?
    basis_conv2d        stride padding dilation splits                  basis coefficients bias?
    binary_conv2d       stride padding dilation                         weight (bool, True is +1) scale
    batch_norm          eps momentum                                    weight? bias? running_mean running_var
    prelu                                                               weight
    dropout             p channelwise
    constant            trainable (a parameter of the user's model)     value
    max_pool2d          kernel stride padding dilation ceil_mode
    avg_pool2d          kernel stride padding ceil_mode count_include_pad divisor (or None)
    adaptive_avg_pool2d, adaptive_max_pool2d    (the size is the output's)
    resize              mode (nearest, nearest-exact, bilinear) align_corners scales (or None)
    pixel_shuffle, pixel_unshuffle              factor
    pad                 before after (one entry an axis) mode (constant, reflect, replicate, circular) value
    reshape, expand     (the shape is the output's)
    permute             axes
    slice               axis start stop step
    concat              axis
    mean, sum, amax, amin                       axes keepdim
    softmax, log_softmax                        axis
    matmul
    add, sub, mul, div, maximum, minimum        (broadcasting; a scalar operand is a constant)
    clamp               min max (either may be None); ReLU, ReLU6 and hardtanh are clamps
    leaky_relu          slope
    elu                 alpha
    gelu                approximate (none, tanh)
    pow                 exponent
    softplus            beta threshold
    sigmoid, silu, tanh, hardswish, hardsigmoid, mish, exp, log, sqrt, abs, erf

Normalisations that take their statistics from the input (layer, group, instance, local response) are
written out in these operators. A basis is `[m, p, kh, kw]`, of which a layer reads the first
`in_channels / splits` of p; its coefficients are `[out_channels, splits, m]`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Node:
    op: str
    layer: str
    """The user's name for it: the module's path, or for a function its parent's path and the operator."""
    inputs: tuple[str, ...]
    output: str
    attrs: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, str] = field(default_factory=dict)
    """From a role in the table above to a key of `Graph.tensors`. A shared tensor has one key."""


@dataclass
class Graph:
    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]
    """In the order of execution."""
    shapes: dict[str, Shape]
    tensors: dict[str, torch.Tensor]
