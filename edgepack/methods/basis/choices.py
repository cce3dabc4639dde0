"""Each basis's layout and size: from a budget, a fixed size or a plan."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import Tensor

from edgepack.methods import search, time_budget
from edgepack.methods.basis.layout import Layout, conv_of, obstacle
from edgepack.methods.layers import Budget, Layer, Option
from edgepack.methods.plan import LayerPlan, Plan
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import track

Choice = tuple[Layout, int]
"""With the basis size."""


class Menu:
    """All sizes of all layouts that save weights. Made before any SVD, so a hopeless budget fails at once."""

    def __init__(
        self, layers: Sequence[Layer], offered: list[list[Layout]], budgets: list[Budget], step: int
    ) -> None:
        self.choices: list[list[Choice | None]] = []
        self.costs = []
        for layouts in offered:
            choices = [
                (one, size) for one in layouts for size in range(step, one.largest_saving_size + 1, step)
            ]
            family = layouts[0].layers
            rows = [*(one.options(size) for one, size in choices), [Option.dense(layer) for layer in family]]
            self.choices.append([*choices, None])
            self.costs.append(
                np.array([[sum(map(b.cost, family, row)) for b in budgets] for row in rows], float)
            )
        members = {layer for layouts in offered for layer in layouts[0].layers}
        others = [layer for layer in layers if layer not in members]
        self.layers, self.budgets = layers, budgets
        self.untouched = np.array([budget.original(others) - budget.fixed for budget in budgets])

        least = self.untouched + sum(costs.min(0) for costs in self.costs)
        self.smallest = [budget.share_of(cost, layers) for budget, cost in zip(budgets, least, strict=True)]
        for budget, cost, share in zip(budgets, least, self.smallest, strict=True):
            if cost > budget.limit(layers) and not isinstance(budget, time_budget.TimeBudget):
                raise EdgepackError(
                    f"--{budget.name} {budget.share:g} is out of reach: the smallest bases leave "
                    f"{min(share, 1):g}. Ask for that or more, lower --rank-step, or use --method lowrank, "
                    "which also takes dense and grouped layers"
                )

    def best(self, errors: Callable[[Layout], Tensor]) -> list[Choice]:
        """The least total error within the budgets. `errors` gives a layout's, by size from 1."""
        tables = []
        for choices, costs in track(list(zip(self.choices, self.costs, strict=True)), "Decomposing layers"):
            curves = {layout: errors(layout) for layout in dict.fromkeys(c[0] for c in choices if c)}
            scores = [-float(curves[choice[0]][choice[1] - 1]) if choice else 0.0 for choice in choices]
            tables.append(search.Table(np.array(scores), costs))

        def choose(budgets: Sequence[Budget]) -> list[Choice]:
            limits = np.array([budget.limit(self.layers) for budget in budgets]) - self.untouched
            if (search.total_cost(tables, search.cheapest(tables, limits)) > limits).any():
                names = " and ".join(f"--{budget.name}" for budget in budgets)
                raise EdgepackError(f"no choice of bases keeps {names} together; loosen one")
            picks = zip(self.choices, search.enc_model(tables, limits)[0], strict=True)
            return [choice for choices, index in picks if (choice := choices[index])]

        return time_budget.within_time(self.budgets, self.smallest, choose, options_of)


def options_of(choices: Sequence[Choice]) -> dict[str, Option]:
    return {
        layer.name: option
        for layout, size in choices
        for layer, option in zip(layout.layers, layout.options(size), strict=True)
    }


def from_plan(plan: Plan, layers: Sequence[Layer]) -> list[Choice]:
    """Check a plan against the model. Layers that it does not list stay dense."""
    by_name = {layer.name: layer for layer in layers}
    bases: dict[str, list[LayerPlan]] = {}
    for entry in plan.layers:
        layer = by_name.get(entry.name)
        if layer is None:
            raise EdgepackError(
                f"the plan names the layer {entry.name!r}, which this model lacks; make it anew"
            )
        if entry.form == "dense" or layer.obstacle == "excluded":
            continue
        if entry.form != "basis":
            raise EdgepackError(f"{entry.name}: the plan's form is {entry.form!r}; choose basis or dense")
        if reason := obstacle(layer):
            raise EdgepackError(f"{entry.name} cannot have a basis ({reason}); set its form to dense")
        width = conv_of(layer).in_channels
        if entry.splits is not None and (entry.splits < 1 or width % entry.splits):
            raise EdgepackError(
                f"{entry.name}: the plan has {entry.splits} splits; choose a divisor of {width}"
            )
        bases.setdefault(entry.basis or entry.name, []).append(entry)

    choices = []
    for name, entries in bases.items():
        layout = Layout(tuple(by_name[e.name] for e in entries), tuple(e.splits or 1 for e in entries))
        if len({(entry.rank, conv_of(by_name[entry.name]).kernel_size) for entry in entries}) > 1:
            raise EdgepackError(
                f"the layers of the basis {name!r} differ in rank or kernel size; give them one rank, "
                "or bases of their own"
            )
        size = entries[0].rank
        if size is None or not 1 <= size <= layout.full_size:
            raise EdgepackError(
                f"{entries[0].name}: the plan's rank is {size}; choose 1 to {layout.full_size}"
            )
        choices.append((layout, size))
    return choices


def describe(
    model: str, layers: Sequence[Layer], choices: Sequence[Choice], reasons: Mapping[str, str], otherwise: str
) -> Plan:
    chosen = options_of(choices)
    shared = {layer: one.layers[0].name for one, _ in choices if len(one.layers) > 1 for layer in one.layers}
    rows = []
    for layer in layers:
        option = chosen.get(layer.name, Option.dense(layer))
        rows.append(
            LayerPlan(
                name=layer.name,
                form=option.form,
                rank=option.rank,
                splits=option.splits if option.rank else None,
                basis=shared.get(layer),
                macs_before=layer.macs,
                macs_after=option.macs,
                weights_before=layer.weights,
                weights_after=option.weights,
                reason=None if option.rank else reasons.get(layer.name, otherwise),
            )
        )
    plan = Plan(method="basis", model=model, layers=tuple(rows))
    return plan.model_copy(update={"notes": _about_added_macs(plan)})


def _about_added_macs(plan: Plan) -> tuple[str, ...]:
    dearer = [layer.name for layer in plan.layers if layer.macs_after > layer.macs_before]
    if not dearer:
        return ()
    if plan.share("macs") > 1:
        effect = "saves weights but adds MACs" if plan.share("weights") < 1 else "adds both weights and MACs"
        return (
            f"This setting {effect}: {plan.share('macs'):.1%} of the original's, so expect it to run slower. "
            "Bound them with --flops, or use fewer --splits or less sharing.",
        )
    names = ", ".join(dearer[:3]) + (f" and {len(dearer) - 3} more" if len(dearer) > 3 else "")
    return (f"In {names}, the basis adds MACs; the network as a whole has no more than before.",)
