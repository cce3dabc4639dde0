"""Tucker's form is a 1x1 convolution to fewer channels, a small `kh x kw` one, and a 1x1 back out.

The input channels are first turned so that they come in the order of their worth. With L the Cholesky factor
of their patches' moment, the first of them span the first columns of L. So `A = G^1/2 W L` holds every choice
at once: the best layer on the first channels keeps the first columns of A, and its SVD gives the other rank.
Without moments it is the plain higher-order SVD.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edgepack.graph.forms import TUCKER, stages
from edgepack.methods.factorise.pairs import Factors, Weighted, balance, decompose
from edgepack.methods.factorise.views import View

_KNOTS = 12
"""The error is computed at so many ranks on a geometric scale, and at eight even ones, and interpolated."""


class Tucker:
    def __init__(self, view: View, layers: Sequence[Weighted]) -> None:
        ((self._form, weight, moments),) = layers
        outputs, inputs, self._taps = (weight := weight.flatten(2)).shape
        self._columns = moments and moments.gradients.root(torch.float32)
        if self._columns:
            weight = self._columns.times(weight.flatten(1)[None])[0].view(weight.shape)
        moment = None
        if moments and moments.inputs.matrix.ndim == 3:
            moment = moments.inputs.shrunk().view(inputs, self._taps, inputs, self._taps)
        across = torch.eye(inputs) if moment is None else moment.diagonal(dim1=1, dim2=3).mean(2)
        root = torch.linalg.cholesky(across.double())
        whitened = torch.einsum("oit,ij->jot", weight.double(), root).flatten(1)
        order = torch.linalg.eigh(whitened @ whitened.T).eigenvectors.flip(1)
        self._turn = torch.linalg.solve_triangular(root.T, order, upper=True).T.float()
        self._whole = (order.T @ whitened).view(inputs, outputs, -1).transpose(0, 1).flatten(1).float()
        self._root: Tensor | None = None
        if moment is not None:
            turn = self._turn.to(moment)
            for _ in range(2):
                moment = (turn @ moment.flatten(1)).view(moment.shape).permute(2, 3, 0, 1).contiguous()
            self._root = torch.linalg.cholesky(moment.view(inputs * self._taps, -1)).float()
            self._whole = self._whole @ self._root

    def _features(self, rank: int) -> int:
        return stages(self._form, TUCKER, rank)[0].out_channels * self._taps

    @cached_property
    def sigma(self) -> Tensor:
        """Return values whose squares after a rank sum to its error, as singular values do."""
        full, total = len(self._whole), float(self._whole.square().sum())
        knots = sorted({*np.geomspace(1, full, _KNOTS).round().astype(int), *range(0, full, -(-full // 8))})
        errors = []
        for rank in knots:
            part = self._whole[:, : self._features(rank)].double()
            kept = torch.linalg.eigvalsh(part @ part.T).flip(0)[:rank].sum()
            errors.append(max(total - float(kept), 1e-6 * total) + 1e-30)
        tails = np.exp(np.interp(np.arange(full + 1), knots, np.log(errors)))
        return torch.from_numpy(np.sqrt(np.maximum(-np.diff(tails[:-1], append=0), 0)))[None]

    def factors(self, rank: int) -> list[Factors]:
        count = self._features(rank)
        first, _, second = decompose(self._whole[None, :, :count].mT)
        first, second = first[..., :rank], second[:, :rank]
        if self._root is not None:
            first = torch.linalg.solve_triangular(self._root[:count, :count].T, first, upper=True)
        first, second = balance(first, self._columns.solve(second.mT).mT if self._columns else second)
        missing = rank - first.shape[2]  # A rank that its few inputs cannot fill.
        first, second = F.pad(first[0], (0, missing)), F.pad(second[0].T, (0, missing))
        # Rows of one length train best, and take int8 scales alike.
        lengths = (turn := self._turn[: count // self._taps]).norm(dim=1, keepdim=True)
        first = first.T.unflatten(1, (len(turn), -1)) * lengths
        return [{"weight": turn / lengths, "first": first, "second": second}]
