"""How each form sees a weight as a matrix, and what it costs.

Every form is `M = P Q`, one matrix a group, with M's rows on the input side and its columns on the output
side. P becomes the first layer and Q the second.

    spatial    M[(i, y), (o, x)] = W[o, i, y, x]     kh x 1, then 1 x kw
    channel    M[(i, y, x), o]   = W[o, i, y, x]     kh x kw, then 1 x 1
    basisS     M[(q, y, x), (o, g)] = W[o, g p + q, y, x], for S splits g of depth p; P is the layer's basis
    fc         M[i, o]           = W[o, i]
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgepack.graph.graph import Shape
from edgepack.nn import BasisConv2d, LowRankConv2d, LowRankLinear

Dense = nn.Conv2d | nn.Linear
Pair = LowRankConv2d | LowRankLinear | BasisConv2d

_SPLITS = {"basis2": 2, "basis4": 4}


def forms_of(dense: Dense) -> tuple[str, ...]:
    if isinstance(dense, nn.Linear):
        return ("fc",)
    # Along an axis of size 1 there is nothing to separate.
    return ("spatial", "channel") if dense.kernel_size[1] > 1 else ("channel",)


def basis_forms_of(dense: Dense, least_depth: int = 1) -> tuple[str, ...]:
    if isinstance(dense, nn.Linear) or (dense.groups, dense.padding_mode) != (1, "zeros"):
        return ()
    depths = {form: dense.in_channels / splits for form, splits in _SPLITS.items()}
    return tuple(form for form, depth in depths.items() if depth.is_integer() and depth >= least_depth)


def splits_of(form: str) -> int:
    return _SPLITS.get(form, 1)


def groups_of(dense: nn.Module) -> int:
    return getattr(dense, "groups", 1)


def matrix_shape(dense: Dense, form: str) -> tuple[int, int]:
    outputs, inputs, *kernel = dense.weight.shape
    width = kernel[1] if form == "spatial" else splits_of(form)
    return inputs * prod(kernel) // width, outputs // groups_of(dense) * width


def weights_per_rank(dense: Dense, form: str) -> int:
    return groups_of(dense) * sum(matrix_shape(dense, form))


def break_even_rank(dense: Dense, form: str) -> int:
    """The paper's r_max: the rank at which the pair has as many weights as the layer."""
    return round(dense.weight.numel() / weights_per_rank(dense, form))


def macs_per_rank(dense: Dense, form: str, calls: Sequence[tuple[Shape, Shape]]) -> int:
    """The spatial form's middle map keeps the input's width, which the paper's formula overlooks."""
    rows, columns = matrix_shape(dense, form)
    total = 0
    for input_shape, output_shape in calls:
        positions = prod(output_shape) // dense.weight.shape[0]
        middle = positions // output_shape[-1] * input_shape[-1] if form == "spatial" else positions
        total += groups_of(dense) * (middle * rows * splits_of(form) + positions * columns)
    return total


def as_matrix(dense: Dense, form: str) -> Tensor:
    """`[groups, rows, columns]`."""
    weight = dense.weight.detach().unflatten(0, (groups_of(dense), -1))
    if form == "spatial":
        weight = weight.permute(0, 2, 3, 1, 4)
        return weight.reshape(len(weight), *matrix_shape(dense, form))
    return weight.reshape(len(weight), -1, matrix_shape(dense, form)[0]).mT


def make_pair(dense: Dense, form: str, first: Tensor, second: Tensor, bias: Tensor | None) -> Pair:
    """The layer for `P [groups, rows, rank]` and `Q [groups, rank, columns]`."""
    if form in _SPLITS:
        assert isinstance(dense, nn.Conv2d)
        return _make_basis(dense, _SPLITS[form], first[0], second[0], bias)
    groups, _, rank = first.shape
    pair: LowRankConv2d | LowRankLinear
    with torch.device("meta"):  # Initialising would waste time, and draw on the caller's generator.
        if isinstance(dense, nn.Linear):
            pair = LowRankLinear(dense.in_features, dense.out_features, bias is not None, rank=rank)
        else:
            geometry = (dense.kernel_size, dense.stride, dense.padding, dense.dilation)
            options = (*geometry, groups, bias is not None, dense.padding_mode)
            pair = LowRankConv2d(dense.in_channels, dense.out_channels, *options, rank=rank, form=form)
    pair.to_empty(device=dense.weight.device)
    second = second.reshape(groups, rank, dense.weight.shape[0] // groups, -1).transpose(1, 2)
    with torch.no_grad():
        pair.first.weight.copy_(first.mT.reshape(pair.first.weight.shape))
        pair.second.weight.copy_(second.reshape(pair.second.weight.shape))
        if bias is not None and pair.second.bias is not None:
            pair.second.bias.copy_(bias)
    return pair.requires_grad_(dense.weight.requires_grad).train(dense.training)


@torch.no_grad()
def _make_basis(dense: nn.Conv2d, splits: int, first: Tensor, second: Tensor, bias: Tensor | None) -> Pair:
    geometry: Any = (dense.in_channels, dense.out_channels, dense.kernel_size, dense.stride, dense.padding)
    options: Any = {"dilation": dense.dilation, "bias": bias is not None}
    with torch.device("meta"):
        layer = BasisConv2d(*geometry, splits=splits, basis_size=len(second), **options)
    layer.to_empty(device=dense.weight.device)
    layer.basis.copy_(first.mT.reshape(layer.basis.shape))
    layer.coefficients.copy_(second.mT.reshape(layer.coefficients.shape))
    if bias is not None and layer.bias is not None:
        layer.bias.copy_(bias)
    return layer.requires_grad_(dense.weight.requires_grad).train(dense.training)


def halves(pair: Pair) -> tuple[nn.Module, nn.Module]:
    """Two plain layers that together compute it. A basis is a grouped convolution whose groups are alike."""
    if not isinstance(pair, BasisConv2d):
        return pair.first, pair.second
    middle = pair.splits * pair.basis_size
    window = (pair.kernel_size, pair.stride, pair.padding, pair.dilation)
    first = nn.Conv2d(pair.in_channels, middle, *window, groups=pair.splits, bias=False, device="meta")
    second = nn.Conv2d(middle, pair.out_channels, 1, device="meta")
    first.weight = nn.Parameter(pair.basis.repeat(pair.splits, 1, 1, 1))
    second.weight, second.bias = nn.Parameter(pair.coefficients.reshape(second.weight.shape)), pair.bias
    return first, second


def patches(layer: nn.Module, inputs: Tensor) -> Tensor:
    """`[groups, features, positions]`: the vectors that a Conv2d or Linear multiplies by its weight."""
    if isinstance(layer, nn.Linear):
        return inputs.reshape(1, -1, inputs.shape[-1]).mT
    assert isinstance(layer, nn.Conv2d)
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    windows = F.pad(inputs, layer._reversed_padding_repeated_twice, mode)
    for axis, size, stride, dilation in zip(
        (2, 3), layer.kernel_size, layer.stride, layer.dilation, strict=True
    ):
        windows = windows.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    features = prod(layer.weight.shape[1:])
    return windows.permute(1, 4, 5, 0, 2, 3).reshape(layer.groups, features, -1)


def by_position(layer: nn.Module, outputs: Tensor) -> Tensor:
    """`[groups, outputs, positions]`, in the order of `patches`."""
    if isinstance(layer, nn.Linear):
        return patches(layer, outputs)
    return outputs.transpose(0, 1).reshape(groups_of(layer), outputs.shape[1] // groups_of(layer), -1)


def column_gradients(dense: Dense, form: str, gradient: Tensor) -> Tensor:
    """`[groups, columns, positions]`: from the gradient at the layer's output, that at M's columns.

    In the spatial form, column (o, x) at middle place w feeds output o at (w - x * dilation) / stride.
    """
    if form != "spatial":
        return by_position(dense, gradient)
    assert isinstance(dense, nn.Conv2d)
    taps, stride, dilation = dense.kernel_size[1], dense.stride[1], dense.dilation[1]
    count, channels, height, width = gradient.shape
    span = stride * (width - 1) + 1
    spread = gradient.new_zeros(channels, taps, count, height, span + dilation * (taps - 1))
    for tap in range(taps):
        spread[:, tap, :, :, tap * dilation : tap * dilation + span : stride] = gradient.transpose(0, 1)
    return spread.reshape(dense.groups, channels // dense.groups * taps, -1)
