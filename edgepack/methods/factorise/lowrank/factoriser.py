"""From a choice of forms and ranks to layers."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from edgepack.graph.forms import TUCKER
from edgepack.methods.factorise.basis_fitting import BasisSpectrum, WeightedFilters, refit_coefficients
from edgepack.methods.factorise.basis_layout import BasisLayout, bases_in
from edgepack.methods.factorise.lowrank.pairs import balance, make_pair, refit_pair, regress
from edgepack.methods.factorise.lowrank.tucker import Tucker
from edgepack.methods.fitting.matrices import as_matrix
from edgepack.methods.fitting.moments import Moments, decompose
from edgepack.methods.layers import Choices, Layer
from edgepack.nn import BasisConv2d


class View(NamedTuple):
    """Layers seen as one matrix, whose SVD gives them at every rank. Only a basis has several, or splits."""

    form: str
    layout: BasisLayout

    @property
    def moments(self) -> list[tuple[str, str]]:
        """Those that weight it. All forms but one see the channel form's matrix."""
        return [
            (layer.name, "spatial" if self.form == "spatial" else "channel") for layer in self.layout.layers
        ]


def views_in(choices: Choices, layers: Mapping[str, Layer]) -> dict[View, int]:
    """With the rank of each."""
    views = {View("basis", layout): size for layout, size in bases_in(choices, layers).items()}
    return views | {
        View(option.form, BasisLayout((layers[name],), (1,))): option.rank or 0
        for name, option in choices.items()
        if option.form != "basis"
    }


class Factoriser:
    """Holds a view's SVD, so that trying other ranks costs none. Without moments it is the paper's."""

    def __init__(self, view: View, moments: Mapping[tuple[str, str], Moments]) -> None:
        self.form, self.layer = view.form, view.layout.layers[0]
        self._spectrum: Any
        if view.form == "basis":
            targets = {
                x.name: WeightedFilters(x, moments.get((x.name, "channel"))) for x in view.layout.layers
            }
            self._spectrum = BasisSpectrum(view.layout, targets)
            self.shape = max(view.layout.depths) * view.layout.taps, view.layout.pieces
        elif view.form == TUCKER:
            self._spectrum = Tucker(self.layer.dense, moments.get(view.moments[0]))
            self.shape = self.layer.weights // self.layer.widths[1], self.layer.widths[1]
        else:
            matrix = as_matrix(self.layer.dense, view.form)
            self._spectrum, self.shape = (
                decompose(matrix, moments.get(view.moments[0])),
                (matrix.shape[1], matrix.shape[2]),
            )
        self._splits = view.layout.splits[0]

    @cached_property
    def sigma(self) -> np.ndarray:
        return self._spectrum.sigma.numpy()

    @cached_property
    def max_rank(self) -> int:
        """The paper's r_max: the rank at which the factors have as many weights as the layer."""
        layer = self.layer
        if self.form == TUCKER:
            return sum(layer.option(TUCKER, rank).weights < layer.weights for rank in range(1, self.shape[1]))
        return round(layer.weights / layer.option(self.form, 1, self._splits).weights)

    def at(self, rank: int) -> dict[str, nn.Module]:
        if self.form == "basis":
            return self._spectrum.layers(rank)
        if self.form == TUCKER:
            return {self.layer.name: self._spectrum.at(rank)}
        return {
            self.layer.name: make_pair(self.layer.dense, self.form, *balance(*self._spectrum.factors(rank)))
        }


def refit(layer: Layer, new: Any, inputs: Tensor, wanted: Tensor) -> nn.Module:
    if isinstance(new, BasisConv2d):
        return refit_coefficients(new, inputs, wanted)
    if isinstance(new, nn.Sequential):
        regress(new[1], new[0](inputs), wanted)
        return new
    return refit_pair(layer.dense, new, inputs, wanted)
