"""What the compressed layers compute, as functions. `padding` is `[top, left, bottom, right]`.

Each is also registered as `torch.ops.edgepack.NAME`. A layer calls that form only during export, where
it stays one node, so the compiler sees the structure. Otherwise autograd sees the ordinary operators.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Ints = Sequence[int]


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int = 1,
    padding_mode: str = "zeros",
) -> Tensor:
    """Compute `F.conv2d` with a padding for each side, in any mode."""
    top, left, bottom, right = padding
    if padding_mode != "zeros" or (top, left) != (bottom, right):
        x = F.pad(x, (left, right, top, bottom), "constant" if padding_mode == "zeros" else padding_mode)
        top = left = 0
    return F.conv2d(x, weight, bias, tuple(stride), (top, left), tuple(dilation), groups)


def lowrank_conv2d(
    x: Tensor,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    form: str,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
    padding_mode: str,
) -> Tensor:
    if form == "channel":
        middle = conv2d(x, first, None, stride, padding, dilation, groups, padding_mode)
        return F.conv2d(middle, second, bias, groups=groups)
    top, left, bottom, right = padding
    x = conv2d(x, first, None, (stride[0], 1), (top, 0, bottom, 0), (dilation[0], 1), groups, padding_mode)
    return conv2d(
        x, second, bias, (1, stride[1]), (0, left, 0, right), (1, dilation[1]), groups, padding_mode
    )


def lowrank_linear(x: Tensor, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(F.linear(x, first), second, bias)


def basis_conv2d(
    x: Tensor,
    basis: Tensor,
    coefficients: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
) -> Tensor:
    """Every split goes through the basis as a sample of its own; a 1x1 convolution combines the responses."""
    out_channels, splits, size = coefficients.shape
    depth = x.shape[-3] // splits
    pieces = x.unflatten(-3, (splits, depth)).flatten(0, -4)
    responses = conv2d(pieces, basis[:, :depth], None, stride, padding, dilation)
    # Channel g * size + j is split g under basis filter j, the order of the flattened coefficients.
    responses = responses.reshape(*x.shape[:-3], splits * size, *responses.shape[-2:])
    return F.conv2d(responses, coefficients.reshape(out_channels, splits * size, 1, 1), bias)


class _Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.sign().add_(0.5).sign_()  # Several times faster than by way of a boolean mask.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        bound = 1 + torch.finfo(x.dtype).eps  # The next number after 1, since hardtanh's bounds are strict.
        return torch.ops.aten.hardtanh_backward(gradient, x, -bound, bound)


def sign(x: Tensor) -> Tensor:
    """Return +1 where x >= 0, else -1. The gradient passes straight through where |x| <= 1."""
    return _Sign.apply(x)


def binary_scale(weight: Tensor) -> Tensor:
    """Return the mean of |W| over each filter.

    Summed in double precision, where the mean of equal float32 values is exact: a layer rebuilt from its
    bits and scales then has the very same scales. (Apple's GPUs have no doubles.)
    """
    precision = torch.float32 if weight.is_mps else torch.float64
    return weight.abs().mean((1, 2, 3), dtype=precision).to(weight.dtype)


def binary_conv2d(x: Tensor, weight: Tensor, stride: Ints, padding: Ints, dilation: Ints) -> Tensor:
    """Padding comes after the sign, so it adds true zeros. Scaling comes last, so the sums are exact."""
    sums = conv2d(sign(x), sign(weight), None, stride, padding, dilation)
    return sums * binary_scale(weight).to(sums.dtype)[:, None, None]


_WINDOW = "int[] stride, int[] padding, int[] dilation"
EXPORTED = {
    "lowrank_conv2d": (
        f"Tensor first, Tensor second, Tensor? bias, str form, {_WINDOW}, int groups, str padding_mode"
    ),
    "lowrank_linear": "Tensor first, Tensor second, Tensor? bias",
    "basis_conv2d": f"Tensor basis, Tensor coefficients, Tensor? bias, {_WINDOW}",
    "binary_conv2d": f"Tensor weight, {_WINDOW}",
}
"""These are each exported operator's arguments after the input."""

_LIBRARY = torch.library.Library("edgepack", "DEF")
for _name, _arguments in EXPORTED.items():
    _LIBRARY.define(f"{_name}(Tensor input, {_arguments}) -> Tensor")
    _LIBRARY.impl(_name, globals()[_name], "CompositeExplicitAutograd")
