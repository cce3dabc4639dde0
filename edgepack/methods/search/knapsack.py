"""Choose one option a layer under one or more budgets, by ENC-Map or ENC-Model (Kim et al., 2019).

A search sees only tables. An option may be any form at any rank, and its costs any numbers that add up
over layers; nothing has to be linear in rank, or even ordered.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

Pick = tuple[int, ...]
"""A pick is the index of the chosen option in each layer's table."""

# ENC-Model is exhaustive until it holds this many partial solutions; past that it thins them by cost.
_BUCKETS = 4096


@dataclass(frozen=True)
class Table:
    scores: np.ndarray
    """Each option's score is ln y, so that a network's metric, the product of its layers' y, is the sum."""
    costs: np.ndarray
    """The costs are `[options, budgets]`."""


def total_cost(tables: Sequence[Table], pick: Pick) -> np.ndarray:
    return np.sum([table.costs[index] for table, index in zip(tables, pick, strict=True)], axis=0)


def total_score(tables: Sequence[Table], pick: Pick) -> float:
    return float(sum(table.scores[index] for table, index in zip(tables, pick, strict=True)))


def cheapest(tables: Sequence[Table], limits: np.ndarray) -> Pick:
    return _at_heights(tables, limits, np.full(len(tables), -np.inf))


def enc_map(tables: Sequence[Table], limits: np.ndarray) -> Pick:
    """Hold every layer to the same height of its curve, the greatest that fits. `cheapest` must fit."""
    heights = np.full(len(tables), -np.inf)
    heights = _raised(tables, limits, heights, np.ones(len(tables), bool), slice(None))
    if len(limits) > 1:
        heights = _by_family(tables, limits, heights)
    # Heights are coarse, so spend what is left on the layers that stand lowest.
    return _fill(tables, limits, _at_heights(tables, limits, heights), lambda score, gain, cost: -score)


def enc_model(tables: Sequence[Table], limits: np.ndarray, count: int = 1) -> list[Pick]:
    """Find the `count` best picks that fit, best first.

    The paper enumerates a band around ENC-Map's answer. The sum of scores under a sum of costs is a
    multiple-choice knapsack, so dynamic programming covers the whole space in less time. Partial
    solutions carry their true costs: thinning can lose the optimum by a hair, but never break a budget.
    """
    floors = np.array([table.costs.min(axis=0) for table in tables])
    still_to_come = floors[::-1].cumsum(axis=0)[::-1] - floors
    scores, costs = np.zeros(1), np.zeros((1, len(limits)))
    history = []
    for table, reserve in zip(tables, still_to_come, strict=True):
        scores = (scores[:, None] + table.scores).ravel()
        costs = (costs[:, None] + table.costs).reshape(-1, len(limits))
        kept = np.flatnonzero((costs + reserve <= limits).all(axis=1))
        if len(kept) > _BUCKETS:
            kept = kept[_best_by_bucket(scores[kept], costs[kept], count)]
        scores, costs = scores[kept], costs[kept]
        history.append(np.divmod(kept, len(table.scores)))

    picks = [enc_map(tables, limits)]
    for place, state in enumerate(np.argsort(-scores, kind="stable")[:count]):
        backwards = []
        for parents, options in reversed(history):
            backwards.append(int(options[state]))
            state = parents[state]
        picks.insert(place, _fill(tables, limits, tuple(backwards[::-1]), lambda _, gain, cost: gain / cost))
    return sorted(dict.fromkeys(picks), key=lambda pick: -total_score(tables, pick))[:count]


def _best_by_bucket(scores: np.ndarray, costs: np.ndarray, count: int) -> np.ndarray:
    """Find the indices of the `count` best in each bucket of similar costs."""
    cells = int(max(_BUCKETS // count, _BUCKETS // 8) ** (1 / costs.shape[1]))
    spread = (costs - costs.min(axis=0)) / np.maximum(np.ptp(costs, axis=0), np.finfo(float).tiny)
    cell = tuple((spread * (cells - 1)).round().astype(int).T)
    bucket = np.ravel_multi_index(cell, (cells,) * costs.shape[1]).astype(np.uint16)
    order = np.argsort(-scores)
    order = order[np.argsort(bucket[order], kind="stable")]
    starts = np.searchsorted(bucket[order], np.arange(_BUCKETS))
    return order[np.arange(len(order)) - starts[bucket[order]] < count]


def _weight(table: Table, limits: np.ndarray) -> np.ndarray:
    """Turn each option's costs into one number, the sum of its shares of the budgets."""
    return (table.costs / limits).sum(axis=1)


def _at_heights(tables: Sequence[Table], limits: np.ndarray, heights: np.ndarray) -> Pick:
    """Pick in each layer the cheapest option that reaches its height, or else the best there is."""
    return tuple(
        int(
            np.where(table.scores >= min(height, table.scores.max()), _weight(table, limits), np.inf).argmin()
        )
        for table, height in zip(tables, heights, strict=True)
    )


def _raised(
    tables: Sequence[Table],
    limits: np.ndarray,
    heights: np.ndarray,
    members: np.ndarray,
    budgets: int | slice,
) -> np.ndarray:
    """Raise the members' `heights` to the greatest common one that keeps the given budgets."""
    candidates = np.unique(np.concatenate([[-np.inf], *(table.scores for table in tables)]))

    def too_dear(height: float) -> bool:
        pick = _at_heights(tables, limits, np.where(members, height, heights))
        return bool(np.any((total_cost(tables, pick) > limits)[budgets]))

    return np.where(members, candidates[max(bisect_left(candidates, True, key=too_dear) - 1, 0)], heights)


def _by_family(tables: Sequence[Table], limits: np.ndarray, common: np.ndarray) -> np.ndarray:
    """One height leaves all budgets but one slack. So put each layer in the family of the budget that it
    weighs on most (convolutions on MACs, dense layers on weights), and let each family fill its own."""
    family = np.array([(table.costs.max(axis=0) / limits).argmax() for table in tables])
    best = heights = common
    for _ in range(8):
        for budget in np.unique(family):
            heights = _raised(tables, limits, heights, family == budget, int(budget))
            pick, rival = _at_heights(tables, limits, heights), _at_heights(tables, limits, best)
            if (total_cost(tables, pick) <= limits).all() and (
                total_score(tables, pick) > total_score(tables, rival)
            ):
                best = heights
    return best


def _fill(
    tables: Sequence[Table], limits: np.ndarray, pick: Pick, urgency: Callable[[float, float, float], float]
) -> Pick:
    """Step layers up to their next option, by `urgency(score, gain, added cost)`, until no step fits."""
    chosen, weights = list(pick), [_weight(table, limits) for table in tables]
    while True:
        room = limits - total_cost(tables, tuple(chosen))
        steps = []
        for layer, (table, weight, now) in enumerate(zip(tables, weights, chosen, strict=True)):
            gains, added = table.scores - table.scores[now], weight - weight[now]
            possible = (gains >= 0) & (added > 0) & (table.costs - table.costs[now] <= room).all(axis=1)
            if possible.any():
                option = int(np.where(possible, added, np.inf).argmin())
                steps.append((urgency(table.scores[now], gains[option], added[option]), layer, option))
        if not steps:
            return tuple(chosen)
        _, layer, chosen[layer] = max(steps)
