"""Work out how many channels each group loses, and which."""

from collections.abc import Mapping

import numpy as np

from edgepack.methods.search.channels import Channels
from edgepack.util.errors import EdgepackError

Removals = dict[tuple[str, ...], int]
"""Removals go by a group's layers, which identify it from one cut to the next."""


def without(channels: Channels, removals: Removals, merit: np.ndarray | None = None) -> np.ndarray:
    """Mark the channels that are kept, if each group loses those of least merit."""
    kept = channels.all_kept()
    for group in channels.groups:
        order = slice(None) if merit is None else merit[group.channels].argsort(kind="stable")
        kept[group.channels[order][: removals.get(group.layers, 0)]] = False
    return kept


def planned_removals(channels: Channels, filters: Mapping[str, int]) -> Removals:
    """Find the removals that leave each of these layers with this many filters."""
    removals: Removals = {}
    for _ in channels.groups:  # A layer that is in several groups waits until all but one are settled.
        for name in filters:
            pending = [
                group for group in channels.groups if name in group.layers and group.layers not in removals
            ]
            if len(pending) == 1:
                surplus = channels.filters(name, without(channels, removals)) - filters[name]
                removals[pending[0].layers] = min(max(surplus, 0), len(pending[0].channels) - 1)
    kept = without(channels, removals)
    for name in filters:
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
