"""Work out how many channels each group of a binary network loses, to meet a target."""

from collections.abc import Sequence
from itertools import pairwise
from math import floor

import numpy as np

from edgepack.methods.layers import Budget, Layer, Option
from edgepack.methods.search.channels import Channels, Group
from edgepack.methods.search.removals import Removals, without
from edgepack.util.dtype import BIT
from edgepack.util.errors import EdgepackError


def sizes(group: Group, step: int) -> list[int]:
    """List the numbers of channels that a group may keep, falling. A narrow group has finer steps."""
    width = len(group.channels)
    while step > 1 and width < 4 * step:
        step //= 2
    return [width, *range((width - 1) // step * step, 0, -step)]


def option_of(layer: Layer, channels: Channels, kept: np.ndarray) -> Option:
    left, total = channels.weights_left(layer.nodes[0], kept)
    macs, weights = layer.macs * left // total, layer.weights * left // total
    if layer.name in channels.binary:
        return Option("binary", channels.filters(layer.name, kept), macs, weights, dtype=BIT)
    return Option("dense", None, macs, weights, changed=left < total)


def filter_count(channels: Channels, kept: np.ndarray) -> int:
    return sum(channels.filters(name, kept) for name in channels.binary)


class PruningGoal:
    """The goal is to remove `prune` of the binary filters, and to keep within the budgets."""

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
        """Take the steps of least merit until the target is met. Without merits, groups lose equal shares."""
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
