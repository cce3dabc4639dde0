"""The one way to a budget, an accuracy or a plan, for every method that chooses among options for layers.

A method supplies candidates, their errors, and the network for a choice. The rest is done here.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from edgepack.methods.core.context import Context, Outcome
from edgepack.methods.core.options import SearchOptions
from edgepack.methods.core.plan import NOT_PLANNED, LayerPlan
from edgepack.methods.fitting.batchnorm import recalibrate
from edgepack.methods.fitting.bottom_up import fit_bottom_up
from edgepack.methods.fitting.moments import Moments, collect_moments
from edgepack.methods.layers import Budget, Choices, Layer, Option, macs
from edgepack.methods.search import knapsack, time_budget
from edgepack.methods.search.accuracy_goal import Goal
from edgepack.methods.search.knapsack import Pick, Table
from edgepack.training.devices import from_first_process
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import step


@dataclass(frozen=True)
class Space:
    """What a search picks from: one candidate for each group of layers that are decided together."""

    groups: list[list[Choices]]
    """Each one's last candidate leaves its layers as they are."""
    costs: list[np.ndarray]
    """Each group's `[candidates, budgets]`."""

    def tables(self, error: Callable[[Choices], float]) -> list[Table]:
        return [
            Table(np.array([*(-error(candidate) for candidate in group[:-1]), 0.0]), costs)
            for group, costs in zip(self.groups, self.costs, strict=True)
        ]

    def choices(self, pick: Iterable[int]) -> Choices:
        """Of the layers that change."""
        picked = (group[index] for group, index in zip(self.groups, pick, strict=True))
        return {name: option for one in picked for name, option in one.items() if option.changed}


class SearchMethod(ABC):
    remedies = "Raise it, exclude fewer layers, or lower --rank-step"
    """For a budget that is out of reach."""

    def __init__(self, context: Context, options: SearchOptions) -> None:
        self.context, self.options = context, options
        self.layers = {layer.name: layer for layer in context.layers}
        self.samples = context.calibration_count(options.samples, options.plain)
        """How many examples make it data-aware. With 0 it works from the weights alone."""
        self.reasons = {layer.name: why for layer in context.layers if (why := self.obstacle(layer))}
        """Why layers stay as they are. `candidates` adds to them."""

    def obstacle(self, layer: Layer) -> str | None:
        """Why not even a plan can change it."""
        return layer.obstacle

    @abstractmethod
    def forms(self, layer: Layer) -> Sequence[str]:
        """Those that a plan may give it."""

    @abstractmethod
    def planned(self, rows: Sequence[LayerPlan]) -> Choices:
        """Check what the rows say besides their names and forms."""

    @abstractmethod
    def candidates(self, budgets: Sequence[Budget]) -> list[list[Choices]]:
        """For each group of layers, all that it may become. Quick, so a hopeless budget fails at once."""

    @abstractmethod
    def prepare(self, candidates: Sequence[Choices]) -> None:
        """Do once what `error` and `apply` need for any of these."""

    @abstractmethod
    def error(self, candidate: Choices) -> float:
        """What it costs the network's output, in a unit that adds up over groups."""

    @abstractmethod
    def apply(self, choices: Choices) -> nn.Module:
        """A copy of the network with these choices made."""

    def pick(self, space: Space, limits: np.ndarray) -> Pick:
        """The least total error within the limits."""
        return knapsack.enc_model(space.tables(self.error), limits)[0]

    def finetune(self, outcome: Outcome) -> None:
        self.context.finetune(outcome.module)

    def moments(self, wanted: Sequence[tuple[str, str]]) -> dict[tuple[str, str], Moments]:
        """Of each (layer, form), if it is data-aware."""
        context = self.context
        for name in dict(wanted):
            if not self.layers[name].dense.weight.isfinite().all():
                raise EdgepackError(f"{name} has NaN or infinite weights; check the checkpoint")
        if not self.samples or not wanted:
            return {}
        samples = context.calibration_samples.first(self.samples)
        return collect_moments(context.model.module, context.task, wanted, samples, context.recipe.seed)

    def network(
        self, new: Mapping[str, nn.Module], refit: Callable[[str, Tensor, Tensor], nn.Module]
    ) -> nn.Module:
        """With these layers. If it is data-aware, they are refitted and the batch norms are recalibrated."""
        if not self.samples or not new:
            return self.context.replaced(new)
        original, images = self.context.model.module, self.context.calibration_images(self.samples)
        module = self.context.replaced({**new, **fit_bottom_up(original, new, images, refit)})
        recalibrate(module, original, images)
        return module


def run(method: SearchMethod, given: Choices | None = None) -> Outcome:
    """`given` are choices that a goal of the method's own has settled."""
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
        forms = {
            name: method.forms(layer) for name, layer in method.layers.items() if name not in method.reasons
        }
        given = method.planned(plan.rows_to_apply(forms, method.reasons))
        written = {row.name: row.reason for row in plan.layers if row.reason}
        method.reasons = dict.fromkeys(method.layers, NOT_PLANNED) | written | method.reasons
    if given is None:
        outcome = Driver(method, context.budgets).within(context.budgets)
    else:
        method.prepare([given])
        outcome = _outcome(method, given)
    method.finetune(outcome)
    return outcome


def _outcome(method: SearchMethod, choices: Choices) -> Outcome:
    with step("Fitting the new layers"):
        module = method.apply(choices)
    rows = [
        LayerPlan.of(
            layer, choices.get(name), method.reasons.get(name, "the budget is better saved elsewhere")
        )
        for name, layer in method.layers.items()
    ]
    return Outcome(module, method.context.describe(rows))


class Driver:
    """Prepares a method once, for any number of budgets of the same kinds as `budgets`."""

    def __init__(self, method: SearchMethod, budgets: Sequence[Budget]) -> None:
        self.method, layers = method, method.layers
        offered = [group for group in method.candidates(budgets) if group]
        taken = {name for group in offered for name in group[0]}

        def unchanged(names: Iterable[str]) -> Choices:
            return {name: Option.dense(layers[name]) for name in names}

        def costs(candidate: Choices) -> list[float]:
            return [sum(b.cost(layers[name], option) for name, option in candidate.items()) for b in budgets]

        groups = [[*group, unchanged(group[0])] for group in offered]
        groups.append([unchanged(name for name in layers if name not in taken)])
        self.space = Space(groups, [np.array(list(map(costs, group)), float) for group in groups])
        self._tables = self.space.tables(lambda _: 0.0)
        self.smallest = self._smallest_shares(budgets)
        """What remains of each budget's cost at the cheapest candidates."""
        method.prepare([candidate for group in offered for candidate in group])

    def _limits(self, budgets: Sequence[Budget]) -> np.ndarray:
        return np.array([budget.limit(self.method.context.layers) for budget in budgets])

    def _smallest_shares(self, budgets: Sequence[Budget]) -> list[float]:
        # A time is only nearly the sum of its layers', so the whole network decides if one is out of reach.
        limits, shares = self._limits(time_budget.with_time_at(budgets, 1)), []
        least = knapsack.total_cost(self._tables, knapsack.cheapest(self._tables, np.maximum(limits, 1e-30)))
        for budget, cost, limit in zip(budgets, least, limits, strict=True):
            shares.append(min(budget.share_of(cost, self.method.context.layers), 1.0))
            if cost > limit:
                raise EdgepackError(
                    f"--{budget.name} {budget.share:g} is out of reach: the smallest possible is "
                    f"{shares[-1]:g}. {self.method.remedies}"
                )
        if (timed := time_budget.budget_of_time(budgets)) and timed.share < shares[
            at := budgets.index(timed)
        ]:
            fastest = self.space.choices(int(costs[:, at].argmin()) for costs in self.space.costs)
            if (share := timed.whole(fastest)) > timed.share:
                raise time_budget.out_of_reach(timed, share)
        return shares

    def choose(self, budgets: Sequence[Budget]) -> Choices:
        """By the sums over layers alone."""
        limits = self._limits(budgets)
        pick = self.method.pick(self.space, limits)
        if (knapsack.total_cost(self._tables, pick) > limits * (1 + 1e-9)).any():
            names = " and ".join(f"--{budget.name}" for budget in budgets)
            raise EdgepackError(f"no choice keeps {names} together; loosen one")
        return self.space.choices(pick)

    def within(self, budgets: Sequence[Budget]) -> Outcome:
        # Machines may round an SVD differently, and all have to train the same shapes.
        choices = from_first_process(time_budget.within_time(budgets, self.smallest, self.choose))
        return _outcome(self.method, choices)
