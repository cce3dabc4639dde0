"""This is the one way to a budget, an accuracy or a plan, for every method that chooses among `moves`.

A method supplies the moves, and the module for their settings. The rest is done here.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import nn

from edgepack.methods.core.context import Context, Outcome
from edgepack.methods.core.finetuning import finetune
from edgepack.methods.core.options import SearchOptions
from edgepack.methods.core.plan import NOT_PLANNED, LayerPlan
from edgepack.methods.fitting.batches import Calibration
from edgepack.methods.layers import Budget, Layer, Option, macs
from edgepack.methods.search import knapsack, time_budget
from edgepack.methods.search.accuracy_goal import Goal
from edgepack.methods.search.descent import descend
from edgepack.methods.search.knapsack import Pick, Table
from edgepack.methods.search.moves import Errors, Move, Settings, choices_of, estimate
from edgepack.training.devices import from_first_process
from edgepack.util.errors import EdgepackError


@dataclass(frozen=True)
class Space:
    """The knapsack picks one candidate for each group of layers that are decided together."""

    groups: list[list[Settings]]
    """Each group's last candidate leaves its layers as they are."""
    costs: list[np.ndarray]
    """Each group's costs are `[candidates, budgets]`."""

    def tables(self, errors: Errors) -> list[Table]:
        return [
            Table(-np.array([sum(errors[m][s] for m, s in each.items()) for each in group], float), costs)
            for group, costs in zip(self.groups, self.costs, strict=True)
        ]

    def settings(self, pick: Iterable[int]) -> Settings:
        return {m: s for group, index in zip(self.groups, pick, strict=True) for m, s in group[index].items()}


class SearchMethod(ABC):
    remedies = "Raise it, exclude fewer layers, or lower --rank-step"
    """The user is told this of a budget that is out of reach."""
    checks = False
    """If true, the last examples are kept back, to check the estimates that the first ones give."""

    def __init__(self, context: Context, options: SearchOptions) -> None:
        self.context, self.options = context, options
        self.layers = {layer.name: layer for layer in context.layers}
        self.is_fitted = context.examples.are_used(options.plain)
        self.reasons = {layer.name: why for layer in context.layers if (why := self.obstacle(layer))}
        """These say why layers stay as they are. `offer` adds to them."""
        self.moves: Sequence[Move] = ()

    def obstacle(self, layer: Layer) -> str | None:
        """Tell why not even a plan can change the layer."""
        return layer.obstacle

    @abstractmethod
    def forms(self, layer: Layer) -> Sequence[str]:
        """List the forms that a plan may give the layer."""

    @abstractmethod
    def planned(self, rows: Sequence[LayerPlan]) -> Settings:
        """Turn a plan's rows into settings, and check what they say besides their names and forms."""

    @abstractmethod
    def offer(self, budgets: Sequence[Budget]) -> Sequence[Move]:
        """List the moves to choose among. This is quick, so that a hopeless budget fails at once."""

    @abstractmethod
    def module(self, settings: Settings) -> nn.Module:
        """Make a copy of the network with these settings applied."""

    def pick(self, space: Space, limits: np.ndarray) -> Pick:
        """Find the least total error within the limits."""
        return knapsack.enc_model(space.tables(self.errors), limits)[0]

    def finetune(self, outcome: Outcome) -> None:
        finetune(self.context, outcome.module)

    @cached_property
    def inputs(self) -> tuple[Calibration | None, Calibration | None]:
        """These are the examples to fit to, and those that check the estimates."""
        if not self.is_fitted:
            return None, None
        examples, count = self.context.examples, self.options.samples
        have = len(examples.shuffled)
        spared = min(count, have) // 4 if self.checks else 0
        others = examples.shuffled.select(slice(have - spared, None))
        is_checked = spared and not self.context.plan
        return examples.first(min(count, have - spared)), examples.batches(others) if is_checked else None

    @cached_property
    def errors(self) -> Errors:
        return estimate(self.context, self.moves, *self.inputs)

    def outcome(self, settings: Settings) -> Outcome:
        choices, otherwise = choices_of(settings), "the budget is better saved elsewhere"
        rows = [
            LayerPlan.of(x, choices.get(x.name), self.reasons.get(x.name, otherwise))
            for x in self.layers.values()
        ]
        return Outcome(self.module(settings), self.context.describe(rows))


def run(method: SearchMethod, given: Settings | None = None) -> Outcome:
    """Reach the context's goal, unless a goal of the method's own has `given` the settings."""
    context, options = method.context, method.options
    if options.accuracy is not None:
        goal = Goal(context, options.accuracy, options.tolerance)
        driver = Driver(method, [Budget("flops", macs, 1.0)])
        if driver.smallest[0] >= 1:
            raise EdgepackError(
                f"--method {context.method} saves MACs in no layer of {context.model.name}; lower --rank-step"
            )
        return goal.smallest(
            driver.smallest[0], lambda share: driver.within([Budget("flops", macs, share)]), method.finetune
        )
    if plan := context.plan:
        forms = {name: method.forms(x) for name, x in method.layers.items() if name not in method.reasons}
        given = method.planned(plan.rows_to_apply(forms, method.reasons))
        written = {row.name: row.reason for row in plan.layers if row.reason}
        method.reasons = dict.fromkeys(method.layers, NOT_PLANNED) | written | method.reasons
    if given is None:
        outcome = Driver(method, context.budgets).within(context.budgets)
    else:
        estimate(context, list(given), *method.inputs)
        outcome = method.outcome(given)
    method.finetune(outcome)
    return outcome


class Driver:
    """This prepares a method once, for any number of budgets of the same kinds as `budgets`."""

    def __init__(self, method: SearchMethod, budgets: Sequence[Budget]) -> None:
        self.method, self.layers = method, method.context.layers
        moves = method.moves = method.offer(budgets)
        touched = [layer for move in moves for layer in move.layers]
        groups: list[tuple[Sequence[Layer], list[Settings]]]
        if len(touched) == len(set(touched)):
            groups = [(move.layers, [*({move: each} for each in move.settings), {}]) for move in moves]
        else:  # The moves' costs depend on each other, so the candidates are whole networks.
            totals = [budget.original(self.layers) or 1 for budget in budgets]

            def cost(layer: Layer, option: Option) -> float:
                return sum(b.cost(layer, option) / total for b, total in zip(budgets, totals, strict=True))

            path = descend(self.layers, method.errors, cost)
            groups = [(list(dict.fromkeys(touched)), [candidate.settings for candidate in reversed(path)])]
        groups.append(([layer for layer in self.layers if layer not in touched], [{}]))

        def costs(layers: Sequence[Layer], settings: Settings) -> list[float]:
            choices = choices_of(settings)
            return [sum(b.cost(x, choices.get(x.name) or Option.dense(x)) for x in layers) for b in budgets]

        tables = [np.array([costs(layers, each) for each in group], float) for layers, group in groups]
        self.space = Space([group for _, group in groups], tables)
        self._tables = [Table(np.zeros(len(each)), each) for each in tables]
        self.smallest = self._smallest_shares(budgets)
        """This share of each budget's cost remains at the cheapest candidates."""

    def _limits(self, budgets: Sequence[Budget]) -> np.ndarray:
        return np.array([budget.limit(self.layers) for budget in budgets])

    def _smallest_shares(self, budgets: Sequence[Budget]) -> list[float]:
        # A time is only nearly the sum of its layers', so the whole network decides if one is out of reach.
        limits, shares = self._limits(time_budget.with_time_at(budgets, 1)), []
        least = knapsack.total_cost(self._tables, knapsack.cheapest(self._tables, np.maximum(limits, 1e-30)))
        for budget, cost, limit in zip(budgets, least, limits, strict=True):
            shares.append(min(budget.share_of(cost, self.layers), 1.0))
            if cost > limit:
                raise EdgepackError(
                    f"--{budget.name} {budget.share:g} is out of reach: the smallest possible is "
                    f"{shares[-1]:g}. {self.method.remedies}"
                )
        timed = time_budget.budget_of_time(budgets)
        if timed and timed.share < shares[at := budgets.index(timed)]:
            fastest = self.space.settings(int(costs[:, at].argmin()) for costs in self.space.costs)
            if (share := timed.whole(fastest)) > timed.share:
                raise time_budget.out_of_reach(timed, share)
        return shares

    def choose(self, budgets: Sequence[Budget]) -> Settings:
        """Choose by the sums over layers alone."""
        limits = self._limits(budgets)
        pick = self.method.pick(self.space, limits)
        if (knapsack.total_cost(self._tables, pick) > limits * (1 + 1e-9)).any():
            names = " and ".join(f"--{budget.name}" for budget in budgets)
            raise EdgepackError(f"no choice keeps {names} together; loosen one")
        return self.space.settings(pick)

    def within(self, budgets: Sequence[Budget]) -> Outcome:
        """Choose, with any time checked on the whole network, and make the result."""
        settings, moves = time_budget.within_time(budgets, self.smallest, self.choose), self.method.moves
        # Machines may round an SVD differently, and all have to train the same shapes.
        first = from_first_process([(moves.index(m), m.settings.index(s)) for m, s in settings.items()])
        return self.method.outcome({moves[m]: moves[m].settings[s] for m, s in first})
