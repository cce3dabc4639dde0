"""A convolution of one-bit inputs with one-bit weights."""

import torch
from torch import Tensor, nn

from edgepack.nn import functional
from edgepack.nn.options import Size2, convolution_options, require_positive, sides

_FEWEST_TO_CENTRE = 4  # Centring would zero a lone channel's weights, and force two to have opposite signs.


class BinaryConv2d(nn.Module):
    """This computes `conv(sign(x), mean|W[o]| * sign(W))`, with sign(0) = +1, true zero padding and no bias.

    `weight` holds the real latent values that training moves, through straight-through gradients. The layer
    signs its own input, so put a batch norm in front of it: the sign of a ReLU's output is constant.
    """

    trains_real_weights = False
    """If true, only the inputs are signs, for a first stage of training."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size2,
        stride: Size2 = 1,
        padding: Size2 | str = 0,
        *,
        dilation: Size2 = 1,
    ) -> None:
        super().__init__()
        require_positive("BinaryConv2d", in_channels=in_channels, out_channels=out_channels)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride, self.padding, self.dilation = convolution_options(
            "BinaryConv2d", kernel_size, stride, padding, dilation
        )
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, *self.kernel_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, a=5**0.5)  # Conv2d's default

    @torch.no_grad()
    def constrain(self) -> None:
        """Centre the latent weights over the input channels and clamp them. Call it after each update."""
        if self.in_channels >= _FEWEST_TO_CENTRE:
            self.weight.sub_(self.weight.mean(1, keepdim=True))
        self.weight.clamp_(-1, 1)

    def effective_weight(self) -> Tensor:
        return functional.sign(self.weight) * self.weight.abs().mean((1, 2, 3), keepdim=True)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """Convolve the signs of `x` with any real `weight`, at this layer's stride, padding and dilation."""
        padding = sides(self.padding, self.kernel_size, self.dilation)
        return functional.conv2d(functional.sign(x), weight, None, self.stride, padding, self.dilation)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and not torch.compiler.is_exporting():
            # Scaling the weights is cheaper than scaling the sums, and training does not need them exact.
            return self.convolve(x, self.weight if self.trains_real_weights else self.effective_weight())
        operators = torch.ops.edgepack if torch.compiler.is_exporting() else functional
        padding = sides(self.padding, self.kernel_size, self.dilation)
        return operators.binary_conv2d(x, self.weight, self.stride, padding, self.dilation)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}"
        )
