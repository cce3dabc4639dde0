"""Tucker's form: a 1x1 convolution to fewer channels, a small `kh x kw` one, and a 1x1 back out.

The input channels are first turned so that they come in the order of their worth. With L the Cholesky factor
of their patches' moment, the first of them span the first columns of L. So `A = G^1/2 W L` holds every choice
at once: the best layer on the first channels keeps the first columns of A, and its SVD gives the other rank.
"""

import copy
from collections import OrderedDict

import numpy as np
import torch
from torch import Tensor, nn

from edgepack.graph.forms import TUCKER, form_of_module, stages
from edgepack.methods.factorise.lowrank.pairs import balance, make_pair
from edgepack.methods.fitting.moments import Moments, decompose
from edgepack.methods.search.variants import TUCKER_PARTS

_KNOTS = 12


def takes_tucker(dense: nn.Module) -> bool:
    return (
        isinstance(dense, nn.Conv2d)
        and dense.groups == 1
        and dense.kernel_size != (1, 1)
        and dense.in_channels > 4
    )


class Tucker:
    """Without moments it is the plain higher-order SVD."""

    def __init__(self, dense: nn.Conv2d, moments: Moments | None) -> None:
        self.dense, weight = dense, dense.weight.detach().flatten(2)
        outputs, inputs, taps = weight.shape
        self._columns = moments and moments.gradients.root(moments.images, torch.float32)
        moment = moments.inputs.shrunk(moments.inputs.count)[0] if moments else None
        moment = moment.view(inputs, taps, inputs, taps) if moment is not None and moment.ndim == 2 else None
        if self._columns:
            weight = self._columns.times(weight.flatten(1)[None])[0].view(weight.shape)
        across = torch.eye(inputs) if moment is None else moment.diagonal(dim1=1, dim2=3).mean(2)
        root = torch.linalg.cholesky(across.double())
        whitened = torch.einsum("oit,ij->jot", weight.double(), root).flatten(1)
        order = torch.linalg.eigh(whitened @ whitened.T).eigenvectors.flip(1)
        self._turn = torch.linalg.solve_triangular(root.T, order, upper=True).T.float()
        self._whole = (order.T @ whitened).view(inputs, outputs, taps).transpose(0, 1).flatten(1).float()
        self._root: Tensor | None = None
        if moment is not None:
            turn = self._turn.to(moment)
            for _ in range(2):
                moment = (turn @ moment.flatten(1)).view(moment.shape).permute(2, 3, 0, 1).contiguous()
            self._root = torch.linalg.cholesky(moment.view(inputs * taps, -1)).float()
            self._whole = self._whole @ self._root

    def _features(self, rank: int) -> int:
        reduced = stages(form_of_module(self.dense), TUCKER, rank)[0].out_channels
        return reduced * self._whole.shape[1] // self.dense.in_channels

    @property
    def sigma(self) -> Tensor:
        """Such that the squares after a rank sum to its error, as singular values do."""
        full, total = len(self._whole), float(self._whole.square().sum())
        knots = sorted({*np.geomspace(1, full, _KNOTS).round().astype(int), *range(0, full, -(-full // 8))})
        errors = []
        for rank in knots:
            part = self._whole[:, : self._features(rank)].double()
            kept = torch.linalg.eigvalsh(part @ part.T).flip(0)[:rank].sum()
            errors.append(max(total - float(kept), 1e-6 * total) + 1e-30)
        tails = np.exp(np.interp(np.arange(full + 1), knots, np.log(errors)))
        return torch.from_numpy(np.sqrt(np.maximum(-np.diff(tails[:-1], append=0), 0)))[None]

    def at(self, rank: int) -> nn.Module:
        dense, count = self.dense, self._features(rank)
        first, second = decompose(self._whole[None, :, :count].mT).factors(rank)
        missing = rank - first.shape[2]  # A rank that its few inputs cannot fill.
        if self._root is not None:
            first = torch.linalg.solve_triangular(self._root[:count, :count].T, first, upper=True)
        first, second = balance(first, self._columns.solve(second.mT).mT if self._columns else second)
        first, second = nn.functional.pad(first, (0, missing)), nn.functional.pad(second, (0, 0, 0, missing))
        turn = self._turn[: count * dense.in_channels // self._whole.shape[1]]
        # Rows of one length train best, and take int8 scales alike.
        lengths = turn.norm(dim=1, keepdim=True)
        first = (first[0].unflatten(0, (len(turn), -1)) * lengths[..., None]).flatten(0, 1)[None]
        reduce, core = nn.Conv2d(dense.in_channels, len(turn), 1, bias=False, device="meta"), copy.copy(dense)
        reduce.weight = nn.Parameter((turn / lengths)[..., None, None], dense.weight.requires_grad)
        narrow = nn.Parameter(dense.weight.detach()[:, : len(turn)], dense.weight.requires_grad)
        core._parameters = dense._parameters | {"weight": narrow}
        parts = reduce.train(dense.training), make_pair(core, "channel", first, second)
        return nn.Sequential(OrderedDict(zip(TUCKER_PARTS, parts, strict=True)))
