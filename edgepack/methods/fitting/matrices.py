"""How each form sees a weight as a matrix.

Every form is `M = P Q`, one matrix a group, with M's rows on the input side and its columns on the output
side. P becomes the first layer and Q the second.

    spatial    M[(i, y), (o, x)] = W[o, i, y, x]     kh x 1, then 1 x kw
    channel    M[(i, y, x), o]   = W[o, i, y, x]     kh x kw, then 1 x 1
    fc         M[i, o]           = W[o, i]
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from edgepack.graph.forms import form_of_module

Dense = nn.Conv2d | nn.Linear


def groups_of(dense: nn.Module) -> int:
    return getattr(dense, "groups", 1)


def as_matrix(dense: Dense, form: str) -> Tensor:
    """`[groups, rows, columns]`."""
    weight = dense.weight.detach().unflatten(0, (groups_of(dense), -1))
    if form == "spatial":
        return weight.permute(0, 2, 3, 1, 4).flatten(3).flatten(1, 2)
    return weight.flatten(2).mT


def in_form(dense: Dense, name: str, rank: int, splits: int = 1, **tensors: Tensor) -> Any:
    """A layer to stand for `dense`, with its bias and these tensors by role. A Parameter is not copied."""
    form = form_of_module(dense).to(name, rank, splits)
    shapes: Any = form.shapes | {"bias": -1}
    tensors |= {} if dense.bias is None else {"bias": dense.bias.detach()}
    parameters = {
        role: tensor
        if isinstance(tensor, nn.Parameter)
        else nn.Parameter(tensor.float().flatten().clone().view(shapes[role]))
        for role, tensor in tensors.items()
    }
    return form.module(parameters).requires_grad_(dense.weight.requires_grad).train(dense.training)


def patches(layer: nn.Module, inputs: Tensor, form: str = "channel") -> Tensor:
    """`[groups, rows, positions]`: the vectors that M's rows read, for a Conv2d or Linear in this form."""
    if isinstance(layer, nn.Linear):
        return inputs.reshape(1, -1, inputs.shape[-1]).mT
    assert isinstance(layer, nn.Conv2d)
    sides = layer._reversed_padding_repeated_twice
    axes = list(zip(layer.kernel_size, layer.stride, layer.dilation, strict=True))
    if form == "spatial":
        sides, axes[1] = [0, 0, *sides[2:]], (1, 1, 1)
    windows = F.pad(inputs, sides, "constant" if layer.padding_mode == "zeros" else layer.padding_mode)
    for axis, (size, stride, dilation) in enumerate(axes, 2):
        windows = windows.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    return windows.permute(1, 4, 5, 0, 2, 3).flatten(3).flatten(0, 2).unflatten(0, (layer.groups, -1))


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
