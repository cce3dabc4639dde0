"""The layers of a filter basis and what they cost, for every method that can choose one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from torch import nn

from edgepack.methods.core.plan import LayerPlan
from edgepack.methods.layers import Choices, Layer, Option
from edgepack.util.errors import EdgepackError


@dataclass(frozen=True)
class BasisLayout:
    """The layers of one basis, and the number of pieces that each cuts its filters into."""

    layers: tuple[Layer, ...]
    splits: tuple[int, ...]

    @property
    def depths(self) -> list[int]:
        """The basis is as deep as the deepest piece. Shallower ones read its first channels."""
        return [layer.dense.in_channels // s for layer, s in zip(self.layers, self.splits, strict=True)]

    @property
    def taps(self) -> int:
        return prod(self.layers[0].dense.kernel_size)

    @property
    def pieces(self) -> int:
        return sum(layer.dense.out_channels * s for layer, s in zip(self.layers, self.splits, strict=True))

    @property
    def weights_per_filter(self) -> int:
        return max(self.depths) * self.taps + self.pieces

    @property
    def full_size(self) -> int:
        """A basis of this many filters loses nothing."""
        return min(max(self.depths) * self.taps, self.pieces)

    @property
    def largest_saving_size(self) -> int:
        return (sum(layer.weights for layer in self.layers) - 1) // self.weights_per_filter

    def options(self, size: int) -> Choices:
        """The basis counts towards the first layer's weights."""
        options: dict[str, Option] = {}
        shared = self.layers[0].name if len(self.layers) > 1 else None
        for layer, splits in zip(self.layers, self.splits, strict=True):
            weights = layer.dense.out_channels * splits + (0 if options else max(self.depths) * self.taps)
            options[layer.name] = replace(
                layer.option("basis", size, splits), weights=size * weights, basis=shared
            )
        return options


def basis_obstacle(layer: Layer) -> str | None:
    """Why a layer cannot have a basis."""
    if layer.obstacle:
        return layer.obstacle
    if not isinstance(layer.module, nn.Conv2d):
        return "not a convolution"
    if layer.module.groups > 1:
        return "grouped"
    return None if layer.module.padding_mode == "zeros" else f"has {layer.module.padding_mode} padding"


def bases_in(choices: Choices, layers: Mapping[str, Layer]) -> dict[BasisLayout, int]:
    """With the size of each."""
    members: dict[tuple[str, int], list[str]] = {}
    for name, option in choices.items():
        if option.form == "basis" and option.rank:
            members.setdefault((option.basis or name, option.rank), []).append(name)
    return {
        BasisLayout(
            tuple(layers[name] for name in names), tuple(choices[name].splits for name in names)
        ): size
        for (_, size), names in members.items()
    }


def planned_bases(rows: Sequence[LayerPlan], layers: Mapping[str, Layer]) -> Choices:
    """Check the rows that have the form `basis`."""
    bases: dict[str, list[LayerPlan]] = {}
    for row in (row for row in rows if row.form == "basis"):
        width = layers[row.name].dense.in_channels
        if row.splits is not None and (row.splits < 1 or width % row.splits):
            raise EdgepackError(f"{row.name}: the plan has {row.splits} splits; choose a divisor of {width}")
        bases.setdefault(row.basis or row.name, []).append(row)
    choices: dict[str, Option] = {}
    for name, own in bases.items():
        if len({(row.rank, layers[row.name].dense.kernel_size) for row in own}) > 1:
            raise EdgepackError(
                f"the layers of the basis {name!r} differ in rank or kernel size; give them one rank, "
                "or bases of their own"
            )
        layout = BasisLayout(tuple(layers[row.name] for row in own), tuple(row.splits or 1 for row in own))
        choices |= layout.options(own[0].rank_up_to(layout.full_size))
    return choices
