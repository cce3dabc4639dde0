"""From the factors P and Q of a layer's matrix to the two layers that stand for it."""

from typing import Any

import torch
from torch import Tensor, nn

from edgepack.methods.fitting.bottom_up import ridge
from edgepack.methods.fitting.matrices import Dense, as_matrix, by_position, in_form, patches
from edgepack.nn import LowRankConv2d, LowRankLinear

Pair = LowRankConv2d | LowRankLinear


def forms_of(dense: Dense) -> tuple[str, ...]:
    if isinstance(dense, nn.Linear):
        return ("fc",)
    # Along an axis of size 1 there is nothing to separate.
    return ("spatial", "channel") if dense.kernel_size[1] > 1 else ("channel",)


def make_pair(dense: Dense, form: str, first: Tensor, second: Tensor) -> Pair:
    """The layer for `P [groups, rows, rank]` and `Q [groups, rank, columns]`."""
    groups, _, rank = first.shape
    second = second.reshape(groups, rank, len(dense.weight) // groups, -1).transpose(1, 2)
    return in_form(dense, form, rank, first=first.mT, second=second)


def balance(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The same product as `U sqrt(sigma)` and `sqrt(sigma) V^T`, the pair that trains best."""
    (left, a), (right, b) = torch.linalg.qr(first), torch.linalg.qr(second.mT)
    u, sigma, vh = torch.linalg.svd(a.double() @ b.double().mT)
    root = sigma.sqrt()
    return left @ (u * root[:, None]).float(), (root[..., None] * vh).float() @ right.mT


def regress(pair: Any, inputs: Tensor, wanted: Tensor) -> None:
    """Move the pair's second layer towards giving the wanted outputs."""

    def terms(part: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        middle = pair.first(part)
        return patches(pair.second, middle), by_position(pair.second, target - pair.second(middle))

    ridge(pair.second.weight, inputs, wanted, terms)


def refit_pair(dense: Dense, pair: Pair, inputs: Tensor, wanted: Tensor) -> Pair:
    """`regress`, and balanced again. `pair` is used up."""
    regress(pair, inputs, wanted)
    form = pair.form if isinstance(pair, LowRankConv2d) else "fc"
    return make_pair(dense, form, *balance(as_matrix(pair.first, "channel"), as_matrix(pair.second, form)))
