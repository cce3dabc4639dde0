"""Finding a basis and its coefficients for trained layers.

A layer's weight, as a `(c k) x n` matrix M, is approximated by `(I_s (x) B) A`: each of its s blocks of rows
is a combination of the columns of B. The error E is measured as `|R E Q^T|^2`. With data, R and Q are roots
of the moments of the layer's inputs and output gradients, and that is about the squared change of the
network's output (see `moments`). Without, it is `|E|^2 / |M|^2`, the penalty of the joint loss.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from edgepack.methods.factorise.basis_layout import BasisLayout
from edgepack.methods.fitting.bottom_up import ridge
from edgepack.methods.fitting.matrices import as_matrix, by_position, in_form
from edgepack.methods.fitting.moments import Moment, Moments, decompose
from edgepack.methods.layers import Layer
from edgepack.nn import BasisConv2d

_ALTERNATIONS = 20


class WeightedFilters:
    """One layer's weight, with the norm in which it is to be matched."""

    def __init__(self, layer: Layer, moments: Moments | None) -> None:
        self.matrix = as_matrix(layer.dense, "channel")[0].double()
        self.inputs = moments.inputs if moments else None
        if moments:
            self.weighted = (
                moments.gradients.root(moments.images, torch.float64).times(self.matrix.T[None])[0].T
            )
        else:
            self.weighted = self.matrix / (self.matrix.norm() + 1e-30)

    def whiten(self, *matrices: Tensor) -> list[Tensor]:
        """R times each."""
        root = self.inputs and self.inputs.root(self.inputs.count, torch.float64)
        return [root.times(matrix[None])[0] if root else matrix for matrix in matrices]

    def piece_moment(self, splits: int) -> Tensor | None:
        """The moment of what one piece reads, averaged over the pieces."""
        if not self.inputs:
            return None
        moment = self.inputs.sum[0].double() / self.inputs.count
        if moment.ndim == 1:
            return moment.view(splits, -1).mean(0).diag()
        rows = len(moment) // splits
        return moment.view(splits, rows, splits, rows).diagonal(dim1=0, dim2=2).mean(2)


class BasisSpectrum:
    """A layout's basis filters, the most useful first, and what each further one gains."""

    def __init__(self, layout: BasisLayout, targets: Mapping[str, WeightedFilters]) -> None:
        self.layout = layout
        self.targets = [targets[layer.name] for layer in layout.layers]
        self.sliced = len(set(layout.depths)) > 1
        self.pieces: list[Tensor] = []
        rows, shape, count = max(layout.depths) * layout.taps, torch.zeros(()), 0
        for target, splits in zip(self.targets, layout.splits, strict=True):
            pieces = torch.cat(target.weighted.chunk(splits), 1)
            if (moment := target.piece_moment(splits)) is not None and target.inputs:
                # One whitening has to serve all layers; each keeps its own scale.
                scale = moment.diagonal().mean() + 1e-30
                pieces, count = pieces * scale.sqrt(), count + target.inputs.seen
                shape = shape if self.sliced else shape + moment / scale
            self.pieces.append(pieces)
        matrix = torch.cat([F.pad(part, (0, 0, 0, rows - len(part))) for part in self.pieces], 1)[None]
        root = None
        if shape.ndim:
            root = Moment.of(shape[None], count).root(len(self.targets), torch.float64)
        spectrum = decompose(root.times(matrix) if root else matrix)
        self.filters = (root.solve(spectrum.first.double()) if root else spectrum.first.double())[0]
        self.sigma = spectrum.sigma
        """Its squares are what each filter gains if the pieces are uncorrelated: quicker than `errors`."""

    def errors(self, largest: int) -> Tensor:
        """The error left by a basis of 1, 2, ... `largest` filters, each with its best coefficients.

        Orthogonalising the responses in order, by a Cholesky factor, gives all sizes at the price of one.
        """
        total = torch.zeros(largest, dtype=torch.float64)
        for target, splits in zip(self.targets, self.layout.splits, strict=True):
            design, wanted = target.whiten(
                _design(self.filters[:, :largest], target, splits), target.weighted
            )
            gains = torch.linalg.solve_triangular(_gram_root(design), design.T @ wanted, upper=False)
            total += wanted.square().sum() - gains.square().reshape(largest, -1).sum(1).cumsum(0)
        return total.clamp(min=0)

    def layers(self, size: int) -> dict[str, BasisConv2d]:
        """New layers around one basis. Its filters are orthogonal, and at the coefficients' scale."""
        filters = self.filters[:, :size]
        filters = torch.linalg.qr(self._alternate(filters) if self.sliced else filters).Q
        coefficients = []
        for target, splits in zip(self.targets, self.layout.splits, strict=True):
            solution = _least_squares(*target.whiten(_design(filters, target, splits), target.matrix))
            coefficients.append(solution.reshape(size, splits, -1).permute(2, 1, 0))
        # As in U sqrt(sigma) and sqrt(sigma) V^T, the pair that trains best.
        stacked = torch.cat([part.flatten(0, 1) for part in coefficients])
        energy, turn = torch.linalg.eigh(stacked.T @ stacked / len(coefficients))
        scale = energy.clamp(min=1e-6 * float(energy.max()) + 1e-30) ** 0.25
        kernel = self.layout.layers[0].dense.kernel_size
        basis = torch.nn.Parameter((filters @ turn * scale).T.reshape(size, -1, *kernel).float().contiguous())
        return {
            layer.name: in_form(
                layer.dense, "basis", size, part.shape[1], basis=basis, coefficients=part @ turn / scale
            )
            for layer, part in zip(self.layout.layers, coefficients, strict=True)
        }

    def _alternate(self, filters: Tensor) -> Tensor:
        """Alternating least squares: the SVD took the rows that a shallow layer never reads for zeros."""
        filters = filters.clone()
        ends = sorted({len(part) for part in self.pieces})
        for _ in range(_ALTERNATIONS):
            fits = [(part, _least_squares(filters[: len(part)], part)) for part in self.pieces]
            for start, end in zip([0, *ends], ends, strict=False):
                readers = [(part[start:end], mix) for part, mix in fits if len(part) >= end]
                wanted, mixes = (torch.cat(side, 1) for side in zip(*readers, strict=True))
                filters[start:end] = _least_squares(mixes.T, wanted.T).T
        return filters


def _design(filters: Tensor, target: WeightedFilters, splits: int) -> Tensor:
    """`I_s (x) B`, with its columns in the order (filter, split)."""
    rows = len(target.matrix) // splits
    eye = torch.eye(splits, dtype=filters.dtype)
    return torch.einsum("gh,rj->grjh", eye, F.normalize(filters, dim=0)[:rows]).reshape(splits * rows, -1)


def _gram_root(design: Tensor) -> Tensor:
    gram = design.T @ design
    gram.diagonal().add_(1e-9 * gram.diagonal().mean() + 1e-30)
    return torch.linalg.cholesky(gram)


def _least_squares(design: Tensor, wanted: Tensor) -> Tensor:
    return torch.cholesky_solve(design.T @ wanted, _gram_root(design))


def refit_coefficients(layer: BasisConv2d, inputs: Tensor, wanted: Tensor) -> BasisConv2d:
    """In place, towards giving the wanted outputs."""
    repeated = layer.basis[:, : layer.in_channels // layer.splits].repeat(layer.splits, 1, 1, 1)

    def terms(part: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        responses = F.conv2d(part, repeated, None, layer.stride, layer.padding, layer.dilation, layer.splits)
        outputs = F.conv2d(responses, layer.coefficients.flatten(1)[..., None, None], layer.bias)
        return by_position(layer, responses), by_position(layer, target - outputs)

    ridge(layer.coefficients, inputs, wanted, terms)
    return layer
