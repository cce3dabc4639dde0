"""The low-rank method from end to end: choose or replay the ranks, factorise, fine-tune."""

from functools import partial

from edgepack.methods import time_budget
from edgepack.methods.context import Context, Outcome
from edgepack.methods.layers import Budget, macs
from edgepack.methods.lowrank import candidates
from edgepack.methods.lowrank.factoriser import Factoriser
from edgepack.methods.lowrank.options import LowRankOptions
from edgepack.methods.lowrank.ranks import Menus, RankChooser, smallest_shares
from edgepack.methods.target import Goal
from edgepack.training.devices import from_first_process
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import step


def run(context: Context, options: LowRankOptions) -> Outcome:
    goals = {"a budget": context.budgets, "--accuracy": options.accuracy is not None, "--plan": context.plan}
    given = [name for name, goal in goals.items() if goal]
    if len(given) != 1:
        raise EdgepackError(
            (f"{' and '.join(given)} contradict each other" if given else "nothing says how far to compress")
            + "; give one of a budget (any of --flops, --params, --latency), --accuracy, or --plan"
        )
    if options.accuracy is not None:
        return _to_accuracy(context, options)
    if context.plan:
        choices, reasons = candidates.choices_of(context.plan, context.layers)
        wanted = [(name, option.form) for name, option in choices.items() if option.rank]
        module = Factoriser(context, wanted, context.calibration_count(options.samples, options.plain)).build(
            choices
        )
        outcome = Outcome(module, candidates.describe(context.model.name, context.layers, choices, reasons))
    else:
        outcome = LowRank(context, options, context.budgets).within(context.budgets)
    context.finetune(outcome.module)
    return outcome


class LowRank:
    """Does the SVDs once, for any number of budgets of the same kinds as `budgets`."""

    def __init__(self, context: Context, options: LowRankOptions, budgets: list[Budget]) -> None:
        self.context, self.options = context, options
        samples = context.calibration_count(options.samples, options.plain)
        form, timed = options.form, time_budget.budget_of_time(budgets)
        if timed and form == "auto" and options.curve != "pca" and options.search != "uniform":
            form = "all"
        compares = form in ("best", "all")
        self.curve = options.curve or ("output" if samples else "weight" if compares else "pca")
        if self.curve == "output" and not samples:
            raise EdgepackError(
                "--curve output needs a data-aware factorisation; give --data, without --plain"
            )
        if compares and (self.curve == "pca" or options.search == "uniform"):
            raise EdgepackError(
                f"--form {form} compares forms by their error; use neither --search uniform nor the pca curve"
            )
        if not context.data and (options.search == "inf" or self.curve in ("measured", "combined")):
            asked = "--search inf" if options.search == "inf" else f"--curve {self.curve}"
            raise EdgepackError(f"{asked} measures accuracy; give --data")
        menus, self.reasons = candidates.menus(context.layers, budgets, form, options.rank_step)
        self.smallest = smallest_shares(context.layers, menus, time_budget.with_time_at(budgets, 1))
        if timed and timed.share < self.smallest[budgets.index(timed)]:
            _require_reachable(context, menus, timed)
        wanted = [(name, option.form) for name, offered in menus.items() for option in offered if option.rank]
        self.factoriser = Factoriser(context, wanted, samples)
        self.chooser = RankChooser(context, menus, self.factoriser, options.samples)

    def within(self, budgets: list[Budget], search: str | None = None, curve: str | None = None) -> Outcome:
        search, curve = search or self.options.search, curve or self.curve
        # Machines may round an SVD differently, and all have to train the same shapes.
        choose = partial(self.chooser.choose, method=search, curve=curve, candidates=self.options.candidates)
        choices = from_first_process(time_budget.within_time(budgets, self.smallest, choose, dict))
        with step("Factorising"):
            module = self.factoriser.build(choices)
        return Outcome(
            module, candidates.describe(self.context.model.name, self.context.layers, choices, self.reasons)
        )


def _require_reachable(context: Context, menus: Menus, budget: time_budget.TimeBudget) -> None:
    """Before any SVD."""
    fastest = {
        layer.name: min(menus[layer.name], key=partial(budget.cost, layer)) for layer in context.layers
    }
    if (share := budget.whole(fastest)) > budget.share:
        raise time_budget.out_of_reach(budget, share)


def _to_accuracy(context: Context, options: LowRankOptions) -> Outcome:
    assert options.accuracy is not None
    goal = Goal(context, options.accuracy, options.tolerance)
    lowrank = LowRank(context, options, [Budget("flops", macs, 1.0)])
    if lowrank.smallest[0] >= 1:
        raise EdgepackError(f"no layer of {context.model.name} gains by factorising; lower --rank-step")
    return goal.smallest(lowrank.smallest[0], lambda share: lowrank.within([Budget("flops", macs, share)]))
