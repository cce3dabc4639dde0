"""Decide which layers share a basis, and how their filters are split."""

from collections import Counter
from collections.abc import Sequence
from math import gcd

from edgepack.methods.factorise.views import View
from edgepack.methods.layers import Layer


def families(layers: Sequence[Layer], sharing: str) -> list[tuple[Layer, ...]]:
    """List the sets of layers that share a basis. Only those with one kernel size can."""
    holders = Counter(parent for layer in layers for parent in _parents(layer.name))

    def scope(layer: Layer) -> object:
        if sharing == "block":  # The innermost module that holds another convolution, past any wrapper.
            return next((parent for parent in _parents(layer.name) if holders[parent] > 1), layer.name)
        # A stage is a resolution. By its input's, a strided layer stays with the stage that feeds it.
        return {"none": layer.name, "stage": layer.form.window.size, "network": None}[sharing]

    found: dict[object, list[Layer]] = {}
    for layer in layers:
        found.setdefault((scope(layer), layer.form.window.kernel), []).append(layer)
    return [tuple(family) for family in found.values()]


def _parents(name: str) -> list[str]:
    """List the modules that hold a layer, innermost first and without the root."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts) - 1, 0, -1)]


def views(family: tuple[Layer, ...], splits: int | str) -> list[View]:
    """List the ways to split a family's filters that a search may choose from.

    For one layer, the fewest weights a basis filter is the paper's optimum s* = sqrt(c k / n), at the better
    of the two divisors of c beside it. Layers of different widths either have pieces of one depth, or the
    same number of pieces and a sliced basis, as in the paper's DenseNet.
    """
    widths = [layer.form.in_channels for layer in family]
    common = gcd(*widths)
    divisors = [number for number in range(1, common + 1) if common % number == 0]
    if isinstance(splits, int):
        return [View("basis", family, (max(d for d in divisors if d <= splits),) * len(family))]
    choices = [(count,) * len(family) for count in divisors]
    choices += [tuple(width // depth for width in widths) for depth in divisors]
    possible = [View("basis", family, choice) for choice in dict.fromkeys(choices)]
    optimal = min(possible, key=lambda view: (sum(view.shape), view.shape[1]))
    # More splits than the optimum would cost both more weights and more MACs.
    return [optimal] if splits == "optimal" else [one for one in possible if one.shape[1] <= optimal.shape[1]]
