"""Widths and forms chosen together: a path from the original down to the cheapest network.

A layer's cost depends on its neighbours' widths, so it is no sum of separate choices, as the knapsack of
`search` needs. Each step here is the change that adds the least error for the cost that it saves, as the
network stands by then.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import inf

import numpy as np

from edgepack.graph.forms import PRUNE
from edgepack.methods.layers import Choices, Cost, Layer, Option
from edgepack.methods.search.channels import Channels, Group
from edgepack.methods.search.removals import Removals

Widths = tuple[int, int]
Move = Group | Layer


@dataclass(frozen=True)
class Candidate:
    removals: Removals
    choices: Choices
    """Of every layer that changes, with its widths if it is pruned."""
    error: float
    cost: float
    price: float
    """The error that the last step added for each unit of cost."""


class _Descent:
    def __init__(
        self,
        layers: Sequence[Layer],
        channels: Channels,
        cuts: Mapping[Group, Mapping[int, float]],
        forms: Mapping[Layer, Mapping[Option, float]],
        cost: Cost,
    ) -> None:
        self.layers, self._cost = [layer for layer in layers if layer.forms], cost
        self.errors: dict[Move, Mapping] = {group: {0: 0.0, **own} for group, own in cuts.items()}
        self.errors |= {layer: {None: 0.0, **own} for layer, own in forms.items()}
        self.state = {knob: next(iter(own)) for knob, own in self.errors.items()}
        self.touched: dict[Move, list[Layer]] = {group: [] for group in cuts}
        self.touched |= {layer: [layer] for layer in forms}
        self.ties: dict[Layer, list[tuple[Group, int, int]]] = {layer: [] for layer in self.layers}
        """The groups in a layer's input or output, and how often each channel of theirs is in each."""
        for layer in self.layers:
            node = layer.nodes[0]
            ends = [channels.of_value.get(name, np.zeros(0)) for name in (node.inputs[0], node.output)]
            for group in cuts:
                inputs, outputs = (int((each == group.channels[0]).sum()) for each in ends)
                if inputs or outputs:
                    self.ties[layer].append((group, inputs, outputs))
                    self.touched[group].append(layer)
        self.option, self.estimate = cache(self._option), cache(self._estimate)

    def widths(self, layer: Layer) -> Widths:
        inputs, outputs = layer.widths
        for group, read, made in self.ties[layer]:
            inputs, outputs = inputs - read * self.state[group], outputs - made * self.state[group]
        return inputs, outputs

    def _option(self, layer: Layer, form: Option | None, widths: Widths) -> Option:
        if widths == layer.widths:
            return form or Option.dense(layer)
        if form is None:
            return layer.option(PRUNE, None, widths=widths)
        return layer.option(form.form, form.rank, form.splits, widths)

    def _estimate(self, layer: Layer, form: Option | None, widths: Widths) -> float:
        """From prices with one thing changed at a time, since there are too many combinations to price."""
        option, (inputs, outputs) = self.option(layer, form, widths), layer.widths
        if form and option.widths:
            if form.splits > 1 and widths[0] != inputs:
                return inf
            if option.macs >= self.option(layer, None, widths).macs:
                return self.estimate(layer, None, widths)
            return self._cost(layer, form) * option.macs / form.macs
        if form or layer.forms[0].groups > 1 or inputs == widths[0] or outputs == widths[1]:
            return self._cost(layer, option)
        across, down = (
            self.estimate(layer, None, each) for each in ((widths[0], outputs), (inputs, widths[1]))
        )
        return across * down / (self.estimate(layer, None, layer.widths) or 1)

    def cost(self, layers: Sequence[Layer]) -> float:
        return sum(self.estimate(layer, self.state.get(layer), self.widths(layer)) for layer in layers)

    def best_move(self, knob: Move) -> tuple[float, object]:
        """Its price, and the knob's new setting. One that lessens the error for nothing costs -inf."""
        now, errors, layers = self.state[knob], self.errors[knob], self.touched[knob]
        before, best = self.cost(layers), (inf, now)
        for setting, error in errors.items():
            if isinstance(knob, Group) and setting <= now:
                continue
            self.state[knob] = setting
            saved, added = before - self.cost(layers), error - errors[now]
            is_free = saved >= 0 and (added < 0 or (added == 0 and now and not setting))
            price = -inf if is_free else added / saved if saved > 1e-9 * before else inf
            best = min(best, (price, setting), key=lambda move: move[0])
        self.state[knob] = now
        return best

    def rung(self, price: float) -> Candidate:
        options = {x.name: self.option(x, self.state.get(x), self.widths(x)) for x in self.layers}
        return Candidate(
            {knob.layers: count for knob, count in self.state.items() if isinstance(knob, Group) and count},
            {name: option for name, option in options.items() if option.changed},
            sum(self.errors[knob][setting] for knob, setting in self.state.items()),
            self.cost(self.layers),
            price,
        )

    def rungs(self) -> Iterator[Candidate]:
        moves, dearest = {knob: self.best_move(knob) for knob in self.state}, 0.0
        while True:
            knob = min(moves, key=lambda each: moves[each][0], default=None)
            price, setting = moves[knob] if knob else (inf, None)
            if price > -inf:
                yield self.rung(dearest)
            if knob is None or price == inf:
                return
            self.state[knob], dearest = setting, max(dearest, price)
            near = {tie[0] for layer in self.touched[knob] for tie in self.ties[layer]}
            moves |= {each: self.best_move(each) for each in (*near, *self.touched[knob]) if each in moves}


def descend(
    layers: Sequence[Layer],
    channels: Channels,
    cuts: Mapping[Group, Mapping[int, float]],
    forms: Mapping[Layer, Mapping[Option, float]],
    cost: Cost,
) -> list[Candidate]:
    """From the original on. `cuts` has the error of each count of channels that a group may lose, and `forms`
    that of each form that a layer may take."""
    return list(_Descent(layers, channels, cuts, forms, cost).rungs())
