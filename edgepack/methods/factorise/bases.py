"""Find a basis and its coefficients for trained layers.

A layer's weight, as a `(c k) x n` matrix M, is approximated by `(I_s (x) B) A`: each of its s blocks of rows
is a combination of the columns of B. The error E is measured as `|R E Q^T|^2`. With data, R and Q are roots
of the moments of the layer's inputs and output gradients, and that is about the squared change of the
network's output (see `moments`). Without, it is `|E|^2 / |M|^2`, the penalty of the joint loss.

A basis is the truncated SVD of its layers' pieces, side by side. A sliced one, whose layers read different
depths of it, is then improved by alternating least squares.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from edgepack.methods.factorise.pairs import Factors, Weighted, decompose
from edgepack.methods.factorise.views import View
from edgepack.methods.fitting.moments import Moment

_ALTERNATIONS = 20


class _Target:
    """This holds one layer's weight, with the norm in which it is to be matched."""

    def __init__(self, layer: Weighted, splits: int) -> None:
        self.matrix, self.splits, self.moments = layer.matrix()[0].double(), splits, layer.moments
        self.weighted = self.matrix / (self.matrix.norm() + 1e-30)
        if layer.moments:
            self.weighted = layer.moments.gradients.root(torch.float64).times(self.matrix.T[None])[0].T

    def problem(self, filters: Tensor, wanted: Tensor) -> list[Tensor]:
        """Return R times `I_s (x) B`, with its columns in the order (filter, split), and R times `wanted`."""
        rows, eye = len(self.matrix) // self.splits, torch.eye(self.splits, dtype=filters.dtype)
        design = torch.einsum("gh,rj->grjh", eye, F.normalize(filters, dim=0)[:rows]).flatten(0, 1).flatten(1)
        root = self.moments and self.moments.inputs.root(torch.float64)
        return [root.times(each[None])[0] if root else each for each in (design, wanted)]


def _piece_moment(inputs: Moment, splits: int) -> Tensor:
    """Average the moment of what one piece reads over the pieces."""
    if (moment := inputs.matrix[0].double()).ndim == 1:
        return moment.view(splits, -1).mean(0).diag()
    return moment.view(splits, len(moment) // splits, splits, -1).diagonal(dim1=0, dim2=2).mean(2)


class Basis:
    """This holds a view's basis filters, the most useful first."""

    def __init__(self, view: View, layers: Sequence[Weighted]) -> None:
        self.targets = list(map(_Target, layers, view.splits))
        self.sliced, self.kernel = len(set(view.depths)) > 1, layers[0].form.window.kernel
        self.pieces: list[Tensor] = []
        shape, count = torch.zeros(()), 0
        for target in self.targets:
            self.pieces.append(torch.cat(target.weighted.chunk(target.splits), 1))
            if target.moments:  # One whitening has to serve all layers; each keeps its own scale.
                moment = _piece_moment(target.moments.inputs, target.splits)
                scale, count = moment.diagonal().mean() + 1e-30, count + target.moments.inputs.count
                self.pieces[-1] *= scale.sqrt()
                shape = shape if self.sliced else shape + moment / scale / len(layers)
        matrix = torch.cat([F.pad(x, (0, 0, 0, view.shape[0] - len(x))) for x in self.pieces], 1)[None]
        root = Moment(shape[None], count).root(torch.float64) if shape.ndim else None
        first, self.sigma, _ = decompose(root.times(matrix) if root else matrix)
        """The squares of `sigma` are what each filter gains if the pieces are uncorrelated."""
        self.filters = (root.solve(first.double()) if root else first.double())[0]

    def errors(self, largest: int) -> Tensor:
        """Work out the error of a basis of 0, 1, ... `largest` filters, each with its best coefficients.

        Orthogonalising the responses in order, by a Cholesky factor, gives all sizes at the price of one.
        """
        total = torch.zeros(largest + 1, dtype=torch.float64)
        for target in self.targets:
            design, wanted = target.problem(self.filters[:, :largest], target.weighted)
            gains = torch.linalg.solve_triangular(_gram_root(design), design.T @ wanted, upper=False)
            total += wanted.square().sum() - F.pad(
                gains.square().reshape(largest, -1).sum(1).cumsum(0), (1, 0)
            )
        return total.clamp(min=0)

    def factors(self, size: int) -> list[Factors]:
        """All layers get the same basis tensor. Its filters are orthogonal, at the coefficients' scale."""
        filters = self.filters[:, :size]
        filters = torch.linalg.qr(self._alternate(filters) if self.sliced else filters).Q
        solutions = (_least_squares(*target.problem(filters, target.matrix)) for target in self.targets)
        coefficients = [each.unflatten(0, (size, -1)).permute(2, 1, 0) for each in solutions]
        # As in U sqrt(sigma) and sqrt(sigma) V^T, the pair that trains best.
        stacked = torch.cat([part.flatten(0, 1) for part in coefficients])
        energy, turn = torch.linalg.eigh(stacked.T @ stacked / len(coefficients))
        scale = energy.clamp(min=1e-6 * float(energy.max()) + 1e-30) ** 0.25
        basis = (filters @ turn * scale).T.reshape(size, -1, *self.kernel).float().contiguous()
        return [{"basis": basis, "coefficients": (part @ turn / scale).float()} for part in coefficients]

    def _alternate(self, filters: Tensor) -> Tensor:
        """Improve a sliced basis, for which the SVD took the rows that a layer never reads as zeros."""
        filters = filters.clone()
        ends = sorted({len(part) for part in self.pieces})
        for _ in range(_ALTERNATIONS):
            fits = [(part, _least_squares(filters[: len(part)], part)) for part in self.pieces]
            for start, end in zip([0, *ends], ends, strict=False):
                readers = [(part[start:end], mix) for part, mix in fits if len(part) >= end]
                wanted, mixes = (torch.cat(side, 1) for side in zip(*readers, strict=True))
                filters[start:end] = _least_squares(mixes.T, wanted.T).T
        return filters


def _gram_root(design: Tensor) -> Tensor:
    gram = design.T @ design
    gram.diagonal().add_(1e-9 * gram.diagonal().mean() + 1e-30)
    return torch.linalg.cholesky(gram)


def _least_squares(design: Tensor, wanted: Tensor) -> Tensor:
    return torch.cholesky_solve(design.T @ wanted, _gram_root(design))
