"""Keep a budget of time, which is only nearly a sum over layers.

Layers share the caches and fuse with their neighbours. So a search works on the sum, its answer is then
timed as a whole network, and the search is asked for less or more until that time is just under the target.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import ceil

from edgepack.methods.layers import Budget, Layer
from edgepack.methods.search.moves import Settings
from edgepack.util.errors import EdgepackError

_TRIES = 6


@dataclass(frozen=True)
class TimeBudget(Budget):
    """This budget's `cost` is a layer's milliseconds."""

    whole: Callable[[Settings], float] = field(kw_only=True)
    """This gives a whole network's time, as a share of the original's."""
    original_ms: float = field(kw_only=True)
    slack: float = field(kw_only=True)
    """A result within this share below the target is near enough."""

    def limit(self, layers: Iterable[Layer]) -> float:
        # Times are not whole numbers, and rounding must not put the original itself over a share of 1.
        return super().limit(layers) * (1 + 1e-9)


def budget_of_time(budgets: Sequence[Budget]) -> TimeBudget | None:
    return next((budget for budget in budgets if isinstance(budget, TimeBudget)), None)


def with_time_at(budgets: Sequence[Budget], share: float) -> list[Budget]:
    return [replace(budget, share=share) if isinstance(budget, TimeBudget) else budget for budget in budgets]


def out_of_reach(budget: TimeBudget, smallest: float) -> EdgepackError:
    share = ceil(min(smallest, 1) * 1000) / 1000
    return EdgepackError(
        f"--{budget.name} {budget.share:.3g} ({budget.share * budget.original_ms:.4g} ms) "
        f"is out of reach: the smallest possible is {share:g} "
        f"({ceil(share * budget.original_ms * 1000) / 1000:g} ms). Raise it, or exclude fewer layers"
    )


def within_time(
    budgets: Sequence[Budget], smallest: Sequence[float], choose: Callable[[Sequence[Budget]], Settings]
) -> Settings:
    """Return what `choose` gives for these budgets, with any time checked on the whole network.

    `smallest` is the least share of each budget that `choose` can reach.
    """
    budget = budget_of_time(budgets)
    if budget is None:
        return choose(budgets)
    lowest, target = smallest[budgets.index(budget)], budget.share
    aim = target * (1 - budget.slack / 2)
    # What was asked and what came of it, at the nearest tries on either side of the target.
    over, under = (1.0, 1.0), None
    best: tuple[float, Settings] | None = None
    asked, tries = aim if target < 1 else 1.0, 0
    while True:
        asked, tries = max(asked, lowest), tries + 1
        found = choose(with_time_at(budgets, asked))
        share = budget.whole(found)
        if share <= target:
            under = (asked, share)
            if best is None or share > best[0]:
                best = (share, found)
        elif asked <= lowest and best is None:
            raise out_of_reach(budget, share)
        else:
            over = (asked, share)
        if best and (best[0] >= target * (1 - budget.slack) or tries >= _TRIES or asked >= 1):
            return best[1]
        if under:
            asked = under[0] + (over[0] - under[0]) * max(aim - under[1], 0) / (over[1] - under[1] or 1)
        else:
            # Along the line from the original, and further each time, so that a plateau is soon crossed.
            asked -= (share - aim) * min((1 - asked) / max(1 - share, 1e-9), 2) + 0.005 * (2**tries - 2)
