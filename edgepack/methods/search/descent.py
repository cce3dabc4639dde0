"""Choose moves that share layers together, along a path from the original down to the cheapest network.

A layer's cost depends on its neighbours' widths, so it is no sum of separate choices, as `knapsack` needs.
Each step here is the change that adds the least error for the cost that it saves, as the network stands then.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import inf

from edgepack.graph.forms import PRUNE
from edgepack.methods.layers import Cost, Layer, Option
from edgepack.methods.search.moves import Errors, Move, Settings


@dataclass(frozen=True)
class Candidate:
    """A candidate is one network on the path."""

    settings: Settings
    error: float
    cost: float
    price: float
    """No step so far added more error than this for each unit of cost."""


def _interpolated(cost: Cost) -> Cost:
    """Price a narrowed layer from prices with one thing changed at a time, as there are too many to price."""

    @cache
    def estimate(layer: Layer, option: Option) -> float:
        if not option.widths:
            return cost(layer, option) if option.macs else 0.0
        (inputs, outputs), narrow = layer.widths, layer.option(PRUNE, None, widths=option.widths)
        if option.form != PRUNE:
            if option.splits > 1 and option.widths[0] != inputs:
                return inf
            wide = layer.option(option.form, option.rank, option.splits)
            is_smaller = option.macs < narrow.macs
            return cost(layer, wide) * option.macs / wide.macs if is_smaller else estimate(layer, narrow)
        if layer.form.groups > 1 or inputs == option.widths[0] or outputs == option.widths[1]:
            return cost(layer, option)
        sides = (option.widths[0], outputs), (inputs, option.widths[1])
        across, down = (estimate(layer, layer.option(PRUNE, None, widths=each)) for each in sides)
        return across * down / (estimate(layer, Option.dense(layer)) or 1)

    return estimate


class _Descent:
    def __init__(self, layers: Sequence[Layer], errors: Errors, cost: Cost) -> None:
        self.errors = {move: {None: 0.0, **own} for move, own in errors.items()}
        self.state: dict[Move, Hashable] = dict.fromkeys(errors)
        self.moves = {layer: [move for move in errors if layer in move.layers] for layer in layers}
        self._estimate, self._cached = _interpolated(cost), cache(self._cost_at)

    def _cost_at(self, layer: Layer, *settings: Hashable) -> float:
        option = Option.dense(layer)
        for move, setting in zip(self.moves[layer], settings, strict=True):
            option = option if setting is None else move.option(layer, option, setting)
        return self._estimate(layer, option)

    def cost(self, layers: Sequence[Layer]) -> float:
        return sum(self._cached(layer, *map(self.state.get, self.moves[layer])) for layer in layers)

    def best_step(self, move: Move) -> tuple[float, Hashable]:
        """Return the lowest price of another setting, and that setting. Less error for nothing costs -inf."""
        now, errors = self.state[move], self.errors[move]
        before, best = self.cost(move.layers), (inf, now)
        for setting, error in errors.items():
            self.state[move] = setting
            saved, added = before - self.cost(move.layers), error - errors[now]
            is_free = saved >= 0 and (
                added < 0 or (added == saved == 0 and now is not None and setting is None)
            )
            price = -inf if is_free else added / saved if saved > 1e-9 * before else inf
            best = min(best, (price, setting), key=lambda step: step[0])
        self.state[move] = now
        return best

    def candidates(self) -> Iterator[Candidate]:
        steps, dearest = {move: self.best_step(move) for move in self.state}, 0.0
        while True:
            move = min(steps, key=lambda each: steps[each][0], default=None)
            price, setting = steps[move] if move else (inf, None)
            if price > -inf:
                settings = {each: own for each, own in self.state.items() if own is not None}
                error = sum(self.errors[each][own] for each, own in settings.items())
                yield Candidate(settings, error, self.cost(list(self.moves)), dearest)
            if move is None or price == inf:
                return
            self.state[move], dearest = setting, max(dearest, price)
            near = dict.fromkeys(each for layer in move.layers for each in self.moves[layer])
            steps |= {each: self.best_step(each) for each in near}


def descend(layers: Sequence[Layer], errors: Errors, cost: Cost) -> list[Candidate]:
    """List the path's networks, from the original on."""
    return list(_Descent([layer for layer in layers if layer.forms], errors, cost).candidates())
