"""How many channels each group loses: to meet a target, or as a plan says."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import floor

import numpy as np

from edgepack.methods.channels import Channels, Group
from edgepack.methods.layers import Budget, Layer, Option
from edgepack.util.dtype import BIT
from edgepack.util.errors import EdgepackError

Removals = dict[tuple[str, ...], int]
"""By a group's layers, which identify it from one cut to the next."""


def sizes(group: Group, step: int) -> list[int]:
    """The numbers of channels that it may keep, falling. A narrow group has finer steps."""
    width = len(group.channels)
    while step > 1 and width < 4 * step:
        step //= 2
    return [width, *range((width - 1) // step * step, 0, -step)]


def without(channels: Channels, removals: Removals, merit: np.ndarray | None = None) -> np.ndarray:
    """Which channels are kept, if each group loses those of least merit."""
    kept = channels.all_kept()
    for group in channels.groups:
        order = slice(None) if merit is None else merit[group.channels].argsort(kind="stable")
        kept[group.channels[order][: removals.get(group.layers, 0)]] = False
    return kept


def option_of(layer: Layer, channels: Channels, kept: np.ndarray) -> Option:
    left, total = channels.weights_left(layer.nodes[0], kept)
    macs, weights = layer.macs * left // total, layer.weights * left // total
    if layer.name in channels.binary:
        return Option("binary", channels.filters(layer.name, kept), macs, weights, dtype=BIT)
    return Option("dense", None, macs, weights, changed=left < total)


def filter_count(channels: Channels, kept: np.ndarray) -> int:
    return sum(channels.filters(name, kept) for name in channels.binary)


class Target:
    """Remove `prune` of the binary filters, and keep within the budgets."""

    def __init__(
        self,
        channels: Channels,
        layers: Sequence[Layer],
        prune: float | None,
        budgets: Sequence[Budget],
        step: int,
    ) -> None:
        self.channels, self.layers, self.step = channels, layers, step
        self.prune, self.budgets = prune, budgets
        self.filters = filter_count(channels, channels.all_kept())
        fewest = {group.layers: len(group.channels) - sizes(group, step)[-1] for group in channels.groups}
        if missed := self._missed(fewest):
            raise EdgepackError(
                f"{missed}, with every layer at its narrowest; ask for less, or give a smaller --filter-step"
            )

    def _missed(self, removals: Removals) -> str | None:
        kept = without(self.channels, removals)
        removed = 1 - filter_count(self.channels, kept) / self.filters
        if self.prune and removed < self.prune - 1e-9:
            most = floor(removed * 1e4) / 1e4
            return f"--prune {self.prune:g} is out of reach: {most:g} of the filters can go"
        for budget in self.budgets:
            cost = sum(budget.cost(layer, option_of(layer, self.channels, kept)) for layer in self.layers)
            if cost > budget.limit(self.layers):
                share = budget.share_of(cost, self.layers)
                return f"--{budget.name} {budget.share:g} is out of reach: {share:g} remains"
        return None

    def removals(self, merit: np.ndarray | None = None) -> Removals:
        """Take the steps of least merit until the target is met. Without merits, equal shares."""
        steps = []
        for index, group in enumerate(self.channels.groups):
            width = len(group.channels)
            ranked = np.arange(width) / width if merit is None else np.sort(merit[group.channels])
            cuts = width - np.array(sizes(group, self.step))
            steps += [(ranked[start:stop].mean(), stop, index) for start, stop in pairwise(cuts)]
        removals: Removals = {}
        for _, count, index in sorted(steps):
            if not self._missed(removals):
                break
            layers = self.channels.groups[index].layers
            removals[layers] = max(removals.get(layers, 0), int(count))
        return removals


def planned_removals(channels: Channels, filters: Mapping[str, int]) -> Removals:
    """Those that leave each binary layer with this many filters."""
    removals: Removals = {}
    for _ in channels.groups:  # A layer that is in several groups waits until all but one are settled.
        for name in channels.binary:
            pending = [
                group for group in channels.groups if name in group.layers and group.layers not in removals
            ]
            if len(pending) == 1:
                surplus = channels.filters(name, without(channels, removals)) - filters[name]
                removals[pending[0].layers] = min(max(surplus, 0), len(pending[0].channels) - 1)
    kept = without(channels, removals)
    for name in channels.binary:
        if (found := channels.filters(name, kept)) != filters[name]:
            groups = [group for group in channels.groups if name in group.layers]
            most = len(channels.makers[name])
            least = most - sum(len(group.channels) - 1 for group in groups)
            if least <= filters[name] <= most:
                tied = dict.fromkeys(other for group in groups for other in group.layers if other != name)
                cause = f"its channels are added to those of {', '.join(tied)}, which leave it {found}"
            elif groups:
                cause = f"it can have from {least} to {most}"
            else:
                cause = f"all of its {most} are tied to channels that cannot be removed"
            raise EdgepackError(f"the plan gives {name} {filters[name]} filters, but {cause}; edit the plan")
    return removals
