"""A view sees layers as one matrix a group, whose SVD gives them in one form at every rank.

spatial    kh x 1, then 1 x kw
channel    kh x kw, then 1 x 1
tucker     1 x 1, a small kh x kw, then 1 x 1
fc         two dense layers
basis      the same filters on each split of the input, then 1 x 1. Several layers can share them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from edgepack.graph.forms import TUCKER
from edgepack.methods.core.plan import LayerPlan
from edgepack.methods.layers import Layer, Option
from edgepack.util.errors import EdgepackError


class View(NamedTuple):
    """Only a basis has several layers, or cuts their filters into more than one piece."""

    form: str
    layers: tuple[Layer, ...]
    splits: tuple[int, ...] = (1,)

    @property
    def depths(self) -> list[int]:
        """Count the input channels of each layer's pieces. Shallower ones read a basis's first channels."""
        return [
            x.form.in_channels // x.form.groups // s for x, s in zip(self.layers, self.splits, strict=True)
        ]

    @property
    def shape(self) -> tuple[int, int]:
        """Count the rows and columns of each group's matrix."""
        form, pairs = self.layers[0].form, zip(self.layers, self.splits, strict=True)
        across = form.window.kernel[1] if self.form == "spatial" else 1
        pieces = sum(layer.form.out_channels * splits for layer, splits in pairs) // form.groups
        return max(self.depths) * prod(form.window.kernel) // across, pieces * across

    @property
    def max_rank(self) -> int:
        """Find ENC's r_max, the rank at which the factors have about as many weights as the layers."""
        layer = self.layers[0]
        if self.form == TUCKER:
            return sum(layer.option(TUCKER, rank).weights < layer.weights for rank in range(1, self.shape[1]))
        return round(sum(each.weights for each in self.layers) / layer.form.groups / sum(self.shape))

    def option(self, layer: Layer, rank: int, widths: tuple[int, int] | None = None) -> Option:
        """Return what one of the layers becomes. A shared basis counts towards the first one's weights."""
        option = layer.option(self.form, rank, splits := self.splits[self.layers.index(layer)], widths)
        if len(self.layers) == 1:
            return option
        weights = layer.form.out_channels * splits + (self.shape[0] if layer is self.layers[0] else 0)
        return replace(option, weights=rank * weights, basis=self.layers[0].name)


Setting = tuple[View, int]
"""A setting is a view and its rank, which for a basis is its size."""


def basis_obstacle(layer: Layer) -> str | None:
    """Tell why a layer cannot have a basis."""
    if layer.obstacle:
        return layer.obstacle
    if not layer.form.on_images:
        return "not a convolution"
    if layer.form.groups > 1:
        return "grouped"
    return None if layer.form.padding_mode == "zeros" else f"has {layer.form.padding_mode} padding"


def forms_of(layer: Layer) -> list[str]:
    """List the forms that a layer can take, the pairs first."""
    form = layer.form
    if not form.on_images:
        return ["fc"]
    possible = {
        "spatial": form.window.kernel[1] > 1,  # Along an axis of size 1 there is nothing to separate.
        "channel": True,
        TUCKER: form.groups == 1 and form.window.kernel != (1, 1) and form.in_channels > 4,
        "basis": not basis_obstacle(layer),
    }
    return [name for name, is_possible in possible.items() if is_possible]


def planned_views(rows: Sequence[LayerPlan], layers: Mapping[str, Layer]) -> list[Setting]:
    """Check the ranks, splits and shared bases of a plan's rows."""
    together: dict[tuple[str, str], list[LayerPlan]] = {}
    for row in rows:
        width = layers[row.name].form.in_channels
        if row.form == "basis" and row.splits is not None and (row.splits < 1 or width % row.splits):
            raise EdgepackError(f"{row.name}: the plan has {row.splits} splits; choose a divisor of {width}")
        together.setdefault((row.form, (row.form == "basis" and row.basis) or row.name), []).append(row)
    settings = []
    for (form, name), own in together.items():
        if len({(row.rank, layers[row.name].form.window.kernel) for row in own}) > 1:
            raise EdgepackError(
                f"the layers of the basis {name!r} differ in rank or kernel size; give them one rank, "
                "or bases of their own"
            )
        splits = tuple((form == "basis" and row.splits) or 1 for row in own)
        view, rank = View(form, tuple(layers[row.name] for row in own), splits), own[0].rank
        if rank is None or not 1 <= rank <= min(view.shape):
            raise EdgepackError(f"{own[0].name}: the plan's rank is {rank}; choose 1 to {min(view.shape)}")
        settings.append((view, rank))
    return settings
