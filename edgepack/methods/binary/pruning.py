"""Prune by gates from the bottom up, or by one of the paper's three baselines.

From the input upwards, each layer's gates are trained with all weights frozen, the closed filters go, and
that layer and those above it are retrained. Unlike in the paper, a target can stand in for alpha: one run of
all gates shares it out, and each layer's own run then chooses which filters go.
"""

from collections.abc import Collection

import numpy as np

from edgepack.methods.binary.counts import PruningGoal, sizes
from edgepack.methods.binary.gates import learn_gates
from edgepack.methods.binary.retraining import Runs
from edgepack.methods.search.channels import Channels, Group
from edgepack.methods.search.removals import Removals, without
from edgepack.models.model import Model
from edgepack.nn.functional import binary_scale
from edgepack.util.progress import note


def scales(model: Model, channels: Channels) -> np.ndarray:
    """Sum the magnitude of the scaling factor (MSF) over the filters that make each channel."""
    merit = np.zeros(channels.count)
    for name in channels.binary:
        weight = model.module.get_parameter(f"{name}.weight").detach()
        np.add.at(merit, channels.makers[name], binary_scale(weight).numpy())
    return merit


def share_out(runs: Runs, model: Model, target: PruningGoal) -> Removals:
    """Divide a target between the layers by one run of all gates at once. It decides no more than counts."""
    channels, even = target.channels, target.removals()
    if not even or len(channels.groups) == 1:
        return even
    note("Sharing the target out between the layers")
    groups = channels.groups
    return target.removals(learn_gates(runs, model, channels, groups, model, len(groups), sum(even.values())))


def all_at_once(runs: Runs, model: Model, channels: Channels, removals: Removals) -> Model:
    """Prune as MSF-Layerwise, with as much retraining in one run as the other schedules have in all."""
    stages = sum(bool(removals.get(group.layers)) for group in channels.groups)
    pruned = channels.cut(model, without(channels, removals, scales(model, channels)))
    return runs.settle(pruned, runs.options.retrain_epochs * stages)


def bottom_up(runs: Runs, model: Model, whole: Collection[str], removals: Removals | None) -> Model:
    """Prune and retrain each group in turn, by gates or as MSF-Cascade. Without `removals`, alpha decides."""
    unpruned, options = model, runs.options
    channels = Channels(model.graph, whole)
    order = [group.layers for group in channels.groups if removals is None or removals.get(group.layers)]
    saved = 0.0
    for stage, layers in enumerate(order):
        group = next(group for group in channels.groups if group.layers == layers)
        count = removals[layers] if removals else 0
        note(f"Pruning {group} ({stage + 1} of {len(order)})")
        if options.criterion == "gates":
            merit = learn_gates(runs, model, channels, [group], unpruned, stage, count)
            count = count or _closed_on_average(group, merit, options.filter_step)
        else:
            merit = scales(model, channels)
        note(f"{group}: keeping {len(group.channels) - count} of {len(group.channels)}")
        if count:
            model = channels.cut(model, without(channels, {layers: count}, merit))
            model = runs.retrain(
                model, layers, options.retrain_epochs * (1 - options.settle), stage, unpruned
            )
            channels, saved = Channels(model.graph, whole), saved + options.retrain_epochs * options.settle
    return runs.settle(model, saved)


def _closed_on_average(group: Group, openness: np.ndarray, step: int) -> int:
    still_open = openness[group.channels].sum()
    return len(group.channels) - min(sizes(group, step), key=lambda size: abs(size - still_open))
