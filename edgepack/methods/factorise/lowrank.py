"""`--method lowrank` splits each layer into thinner ones, and chooses all ranks together for a budget.

The searches are those of ENC (Kim, Khan and Kyung, "Efficient Neural Network Compression", CVPR 2019), over
each layer's `curves`. The default curve and the factorisation are weighted by data, which ENC's are not.
Unlike in the paper, a layer at its break-even rank stays dense, and the lowest rank is one step.

    uniform    Every layer keeps the same share of its cost.
    map        Every layer is at the same height of its curve.
    model      The product of the curves is the largest.
    inf        Of the best few by that product, the most accurate on training examples is taken.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from edgepack.methods.core.context import Context, Outcome
from edgepack.methods.factorise import enc
from edgepack.methods.factorise.method import Factorising
from edgepack.methods.factorise.move import Factorisation
from edgepack.methods.factorise.offers import offer
from edgepack.methods.factorise.options import LowRankOptions
from edgepack.methods.factorise.views import forms_of
from edgepack.methods.layers import Budget, Layer
from edgepack.methods.search import driver, knapsack
from edgepack.methods.search.knapsack import Pick, Table
from edgepack.methods.search.moves import Errors
from edgepack.methods.search.time_budget import budget_of_time
from edgepack.training.evaluation import Evaluator
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import track


def run(context: Context, options: LowRankOptions) -> Outcome:
    return driver.run(LowRank(context, options))


class LowRank(Factorising):
    options: LowRankOptions
    moves: Sequence[Factorisation]

    def forms(self, layer: Layer) -> Sequence[str]:
        return forms_of(layer)

    def offer(self, budgets: Sequence[Budget]) -> Sequence[Factorisation]:
        options, form, timed = self.options, self.options.form, budget_of_time(budgets)
        if timed and form == "auto" and options.curve != "pca" and options.search != "uniform":
            form = "all"
        compares = form in ("best", "all")
        curve = options.curve or ("output" if self.is_fitted else "weight" if compares else "pca")
        if curve == "output" and not self.is_fitted:
            raise EdgepackError(
                "--curve output needs a data-aware factorisation; give --data, without --plain"
            )
        if compares and (curve == "pca" or options.search == "uniform"):
            raise EdgepackError(
                f"--form {form} compares forms by their error; use neither --search uniform nor the pca curve"
            )
        if not self.context.data and (options.search == "inf" or self._measures):
            asked = "--search inf" if options.search == "inf" else f"--curve {curve}"
            raise EdgepackError(f"{asked} measures accuracy; give --data")
        offered, reasons = offer(
            self.context.layers, budgets, form, options.rank_step, timed.cost if timed else None
        )
        self.reasons |= reasons
        return [
            Factorisation(self.context.model.graph, x, "pca" if self._measures else curve) for x in offered
        ]

    def pick(self, space: driver.Space, limits: np.ndarray) -> Pick:
        search, tables = self.options.search, space.tables(self.errors)
        if search == "uniform":  # It is ENC-Map, with the share of its own cost as every layer's curve.
            shares = [(costs / limits).sum(axis=1) for costs in space.costs]
            tables = [Table(s / (s[-1] or 1), costs) for s, costs in zip(shares, space.costs, strict=True)]
        elif self._measures:
            energies, tables = tables, space.tables(self._measured)
        if search in ("uniform", "map"):
            return knapsack.enc_map(tables, limits)
        count = self.options.candidates if search == "inf" else 1
        if self.options.curve == "combined":
            picks = enc.best_combined(energies, tables, limits, count)
        else:
            picks = knapsack.enc_model(tables, limits, count)
        if len(picks) == 1:
            return picks[0]

        def merit(pick: Pick) -> tuple[float, float]:
            found = self._evaluator(self.module(space.settings(pick)))
            return round(found.score.value, 12), -found.distance  # The distance breaks the many ties.

        return max(track(picks, "Trying the best candidates"), key=merit)

    @property
    def _measures(self) -> bool:
        return self.options.curve in ("measured", "combined")

    @cached_property
    def _measured(self) -> Errors:
        return enc.measured_errors(
            self.moves, lambda settings: self._evaluator(self.module(settings, refits=False)).score.value
        )

    @cached_property
    def _evaluator(self) -> Evaluator:
        """Judge on the end of the training examples, since calibration takes the start."""
        samples = self.context.examples.shuffled.select(slice(-self.options.samples, None))
        return self.context.evaluator(self.context.scorable(samples))
