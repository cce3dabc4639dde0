"""Fitting replacement layers one after another, each to the input that it will really get."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from edgepack.data.joined import inputs_of

M = TypeVar("M", bound=nn.Module)


@torch.no_grad()
def fit_bottom_up(
    module: nn.Module, names: Iterable[str], images: Tensor, fit: Callable[[str, Tensor, Tensor], M]
) -> dict[str, M]:
    """`fit(name, inputs, wanted)` makes the layer that best turns those inputs into the original's outputs.

    Each sees the input that the new layers before it produce, and so corrects their errors too. One pass
    does it all: the batch holds the images twice, the first half going through the original layers and the
    second through each new one as soon as it is fitted. A layer whose first axis is not the batch has no
    such halves, and is missing from the result.
    """
    fitted: dict[str, M] = {}
    ours: Tensor | None = None

    def hide_second_half(dense: nn.Module, args: Any) -> Tensor:
        nonlocal ours
        theirs, ours = (args[0], None) if len(args[0]) % (2 * len(images)) else args[0].chunk(2)
        return theirs

    def fit_and_run(name: str, dense: nn.Module, args: Any, wanted: Tensor) -> Tensor:
        if ours is None:
            return wanted
        if name not in fitted:
            fitted[name] = fit(name, ours, wanted)
        return torch.cat([wanted, fitted[name](ours)])

    with ExitStack() as hooks:
        for name in names:
            dense = module.get_submodule(name)
            hooks.enter_context(dense.register_forward_pre_hook(hide_second_half))
            hooks.enter_context(dense.register_forward_hook(partial(fit_and_run, name)))
        module(*inputs_of(torch.cat([images, images])))
    return fitted


def ridge(
    weight: Tensor, inputs: Tensor, wanted: Tensor, terms: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
) -> None:
    """Move a layer's last weight, in place, by a ridge regression of the layer's error on what that reads.

    From some inputs and wanted outputs, `terms` gives what it reads and the error: `[groups, n, positions]`.
    """
    gram, cross, count = torch.zeros(()), torch.zeros(()), 0
    chunk = max(1, (1 << 18) // inputs[0].numel())
    for features, error in map(terms, inputs.split(chunk), wanted.split(chunk)):
        gram, cross = gram + (features @ features.mT).double(), cross + (features @ error.mT).double()
        count += features.shape[2]
    if count >= 2 * (size := gram.shape[1]):  # With fewer equations, it would not improve on the SVD.
        diagonal = gram.diagonal(dim1=1, dim2=2)
        diagonal += (1e-5 + size / count) * diagonal + 1e-6 * diagonal.mean() + 1e-20
        weight.add_(torch.linalg.solve(gram, cross).mT.reshape(weight.shape))
