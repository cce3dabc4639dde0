"""The ways PyTorch spells a convolution's options, brought to one form."""

from collections.abc import Sequence

from edgepack.util.errors import EdgepackError

Size2 = int | Sequence[int]


def pair(value: Size2) -> tuple[int, int]:
    if isinstance(value, int):
        return value, value
    height, width = (value[0], value[0]) if len(value) == 1 else value
    return height, width


def sides(padding: Size2 | str, kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """Return padding as `[top, left, bottom, right]`. As in PyTorch, "same" puts an odd pixel at the end."""
    if not isinstance(padding, str):
        return [*pair(padding)] * 2
    if padding == "valid":
        return [0] * 4
    totals = [step * (size - 1) for size, step in zip(kernel, dilation, strict=True)]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def require_positive(layer: str, **values: int) -> None:
    for name, value in values.items():
        if value < 1:
            raise EdgepackError(f"{layer}: {name} is {value}; choose 1 or more")


def convolution_options(
    layer: str, kernel_size: Size2, stride: Size2, padding: Size2 | str, dilation: Size2
) -> tuple[tuple[int, int], tuple[int, int], tuple[int, int] | str, tuple[int, int]]:
    """Return the kernel size, stride, padding and dilation as `Conv2d` would store them."""
    kernel, strides, dilations = pair(kernel_size), pair(stride), pair(dilation)
    require_positive(layer, kernel_size=min(kernel), stride=min(strides), dilation=min(dilations))
    if isinstance(padding, str):
        if padding != "valid" and (padding != "same" or strides != (1, 1)):
            raise EdgepackError(
                f'{layer}: padding is {padding!r}; use numbers, "valid", or "same" at stride 1'
            )
        return kernel, strides, padding, dilations
    if min(pair(padding)) < 0:
        raise EdgepackError(f"{layer}: padding is {padding}; choose 0 or more")
    return kernel, strides, pair(padding), dilations
