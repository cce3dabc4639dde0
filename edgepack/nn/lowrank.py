"""Layers whose weight is the product of two thin factors."""

from typing import Any

import torch
from torch import Tensor, nn

from edgepack.nn import functional  # noqa: F401  (registers torch.ops.edgepack)
from edgepack.nn.options import Size2, convolution_options, require_positive, sides
from edgepack.util.errors import EdgepackError


def _exports_whole(first: nn.Module, second: nn.Module, kind: type[nn.Module]) -> bool:
    """A pair whose factors were replaced or hooked is no longer this operator, and is exported as it runs."""
    return (
        torch.compiler.is_exporting()
        and all(type(f).forward is kind.forward for f in (first, second))
        and not any(f._forward_hooks or f._forward_pre_hooks for f in (first, second))
        and first.bias is None
    )


class LowRankConv2d(nn.Module):
    """This is a `Conv2d` as two, with `rank` channels a group between them and the bias on the second.

    The spatial form is a `kh x 1` convolution and then a `1 x kw` one, each with the stride, padding and
    dilation of its own axis. The channel form is a `kh x kw` convolution and then a 1x1 one.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size2,
        stride: Size2 = 1,
        padding: Size2 | str = 0,
        dilation: Size2 = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        rank: int,
        form: str = "spatial",
    ) -> None:
        super().__init__()
        require_positive("LowRankConv2d", rank=rank, groups=groups)
        if form not in ("spatial", "channel"):
            raise EdgepackError(f'LowRankConv2d: form is {form!r}; choose "spatial" or "channel"')
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.rank, self.form, self.padding_mode = rank, form, padding_mode
        options = convolution_options("LowRankConv2d", kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.padding, self.dilation = options

        first: list[Any] = list(options)
        second: list[Any] = [1, 1, 0, 1]
        if form == "spatial":
            for index, (option, neutral) in enumerate(zip(options, tuple(second), strict=True)):
                named = isinstance(option, str)
                first[index] = option if named else (option[0], neutral)
                second[index] = option if named else (neutral, option[1])
        first += [groups, False, padding_mode]
        second += [groups, bias, padding_mode if form == "spatial" else "zeros"]
        self.first = nn.Conv2d(in_channels, groups * rank, *first)
        self.second = nn.Conv2d(groups * rank, out_channels, *second)

    def forward(self, x: Tensor) -> Tensor:
        if not _exports_whole(self.first, self.second, nn.Conv2d):
            return self.second(self.first(x))
        return torch.ops.edgepack.lowrank_conv2d(
            x,
            self.first.weight,
            self.second.weight,
            self.second.bias,
            self.form,
            self.stride,
            sides(self.padding, self.kernel_size, self.dilation),
            self.dilation,
            self.groups,
            self.padding_mode,
        )

    def extra_repr(self) -> str:
        return f"rank={self.rank}, form={self.form!r}"


class LowRankLinear(nn.Module):
    """This is a `Linear` as two, with `rank` features between them and the bias on the second."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True, *, rank: int) -> None:
        super().__init__()
        require_positive("LowRankLinear", rank=rank)
        self.in_features, self.out_features, self.rank = in_features, out_features, rank
        self.first = nn.Linear(in_features, rank, bias=False)
        self.second = nn.Linear(rank, out_features, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        if not _exports_whole(self.first, self.second, nn.Linear):
            return self.second(self.first(x))
        return torch.ops.edgepack.lowrank_linear(x, self.first.weight, self.second.weight, self.second.bias)

    def extra_repr(self) -> str:
        return f"rank={self.rank}"
