"""Write a layer's matrix as `M = P Q`, where P becomes the first of two layers and Q the second.

In the norm `|A E B^T|` of `moments`, the best matrix of rank r is the truncated SVD of A M B^T, mapped back
through A^-1 and B^-1, and the squares of the singular values left out are the error that remains. Without
moments it is the plain SVD, as in ENC.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from edgepack.graph.forms import Form
from edgepack.methods.factorise.views import View
from edgepack.methods.fitting.moments import Moments

Factors = dict[str, Tensor]
"""These are a layer's new tensors by role, with their values in the order in which its form holds them."""


class Weighted(NamedTuple):
    """This is a dense layer, and the moments that weight its errors."""

    form: Form
    weight: Tensor
    moments: Moments | None = None

    def matrix(self, form: str = "channel") -> Tensor:
        """Return M as `[groups, rows, columns]`."""
        weight = self.weight.unflatten(0, (self.form.groups, -1))
        if form == "spatial":
            return weight.permute(0, 2, 3, 1, 4).flatten(3).flatten(1, 2)
        return weight.flatten(2).mT


def decompose(matrix: Tensor, moments: Moments | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Return P, the falling `[groups, rank]` singular values, and Q. Any leading part of them is the best."""
    dtype = torch.float64 if matrix.numel() <= 1 << 24 else torch.float32
    matrix = matrix.to(dtype)
    if moments:
        rows, columns = moments.inputs.root(dtype), moments.gradients.root(dtype)
        matrix = columns.times(rows.times(matrix).mT).mT

    # The smaller Gram matrix gives one side's singular vectors several times faster than an SVD. The
    # other factor is the projection onto them, so the full rank is exact however small the last sigma.
    wide = matrix.shape[1] <= matrix.shape[2]
    energy, vectors = torch.linalg.eigh(matrix @ matrix.mT if wide else matrix.mT @ matrix)
    sigma, vectors = energy.flip(1).clamp(min=0).sqrt(), vectors.flip(2)
    first, second = (vectors, vectors.mT @ matrix) if wide else (matrix @ vectors, vectors.mT)
    if moments:
        first, second = rows.solve(first), columns.solve(second.mT).mT
    return first.float(), sigma.double(), second.float()


def balance(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the same product as `U sqrt(sigma)` and `sqrt(sigma) V^T`, the pair that trains best."""
    (left, a), (right, b) = torch.linalg.qr(first), torch.linalg.qr(second.mT)
    u, sigma, vh = torch.linalg.svd(a.double() @ b.double().mT)
    root = sigma.sqrt()
    return left @ (u * root[:, None]).float(), (root[..., None] * vh).float() @ right.mT


class Pair:
    """This holds a view's SVD, so that trying other ranks costs none."""

    def __init__(self, view: View, layers: Sequence[Weighted]) -> None:
        (layer,) = layers
        self._outputs = layer.form.out_channels // layer.form.groups
        self._first, self.sigma, self._second = decompose(layer.matrix(view.form), layer.moments)

    def factors(self, rank: int) -> list[Factors]:
        first, second = balance(self._first[..., :rank], self._second[:, :rank])
        return [{"first": first.mT, "second": second.unflatten(2, (self._outputs, -1)).transpose(1, 2)}]
