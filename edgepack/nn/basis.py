"""A convolution whose filters are combinations of a few basis filters."""

import torch
from torch import Tensor, nn

from edgepack.nn import functional
from edgepack.nn.options import Size2, convolution_options, require_positive, sides
from edgepack.util.errors import EdgepackError


def _draw_basis(filters: Tensor) -> Tensor:
    """Draw filters of unit norm on average, so that W has the variance that the coefficients give it."""
    return nn.init.kaiming_uniform_(filters, nonlinearity="linear")


def _draw_coefficients(coefficients: Tensor) -> Tensor:
    return nn.init.kaiming_uniform_(coefficients, a=5**0.5)  # Conv2d's default, for the 1x1 combination


class BasisConv2d(nn.Module):
    """Each filter is cut into `splits` pieces of depth p, and each piece combines `basis_size` basis filters:

        W[o, g*p + q, y, x] = sum_j coefficients[o, g, j] * basis[j, q, y, x]

    To share a basis, pass another layer's as `basis`, or assign it. It may be deeper than p; the layer
    then reads its first p channels.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size2,
        stride: Size2 = 1,
        padding: Size2 | str = 0,
        *,
        splits: int,
        basis_size: int,
        dilation: Size2 = 1,
        bias: bool = True,
        basis: nn.Parameter | None = None,
    ) -> None:
        super().__init__()
        require_positive(
            "BasisConv2d",
            in_channels=in_channels,
            out_channels=out_channels,
            splits=splits,
            basis_size=basis_size,
        )
        if in_channels % splits:
            raise EdgepackError(f"BasisConv2d: {splits} splits do not divide {in_channels} input channels")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.splits, self.basis_size = splits, basis_size
        self.kernel_size, self.stride, self.padding, self.dilation = convolution_options(
            "BasisConv2d", kernel_size, stride, padding, dilation
        )
        depth = in_channels // splits
        height, width = self.kernel_size
        if basis is None:
            basis = nn.Parameter(_draw_basis(torch.empty(basis_size, depth, height, width)))
        elif (basis.shape[0], *basis.shape[2:]) != (basis_size, height, width) or basis.shape[1] < depth:
            raise EdgepackError(
                f"BasisConv2d: the shared basis is {list(basis.shape)}; "
                f"this layer needs [{basis_size}, {depth} or more, {height}, {width}]"
            )
        self.basis = basis
        self.coefficients = nn.Parameter(_draw_coefficients(torch.empty(out_channels, splits, basis_size)))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.zeros(out_channels)) if bias else None)

    def reset_parameters(self) -> None:
        _draw_basis(self.basis)
        _draw_coefficients(self.coefficients)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def dense_weight(self) -> Tensor:
        """Return w, the weight of the `Conv2d` that computes the same."""
        basis = self.basis[:, : self.in_channels // self.splits]
        return torch.einsum("ogj,jqyx->ogqyx", self.coefficients, basis).flatten(1, 2)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-3] != self.in_channels:  # a deeper shared basis would accept it in silence
            raise EdgepackError(f"BasisConv2d: the input has {x.shape[-3]} channels, not {self.in_channels}")
        padding = sides(self.padding, self.kernel_size, self.dilation)
        if self.training and not torch.compiler.is_exporting():
            # The same function, and PyTorch trains one convolution faster than two with a wide map between.
            return functional.conv2d(x, self.dense_weight(), self.bias, self.stride, padding, self.dilation)
        operators = torch.ops.edgepack if torch.compiler.is_exporting() else functional
        return operators.basis_conv2d(
            x, self.basis, self.coefficients, self.bias, self.stride, padding, self.dilation
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}, "
            f"padding={self.padding}, splits={self.splits}, basis_size={self.basis_size}"
        )
