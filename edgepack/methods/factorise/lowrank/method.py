"""The low-rank method: the metrics and searches of ENC, put together."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import nn

from edgepack.graph.forms import TUCKER
from edgepack.methods.core.context import Context, Outcome
from edgepack.methods.core.plan import LayerPlan
from edgepack.methods.factorise.basis_layout import basis_obstacle, planned_bases
from edgepack.methods.factorise.lowrank import candidates, curves
from edgepack.methods.factorise.lowrank.factoriser import Factoriser, View, refit, views_in
from edgepack.methods.factorise.lowrank.options import LowRankOptions
from edgepack.methods.factorise.lowrank.pairs import forms_of
from edgepack.methods.factorise.lowrank.tucker import takes_tucker
from edgepack.methods.fitting.matrices import as_matrix
from edgepack.methods.layers import Budget, Choices, Layer
from edgepack.methods.search import driver, knapsack
from edgepack.methods.search.driver import Space
from edgepack.methods.search.knapsack import Pick, Table
from edgepack.methods.search.time_budget import budget_of_time
from edgepack.training.evaluation import Evaluator
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import track

_POOL = 40  # How many of the best under each half of the combined metric are scored by the whole.


def run(context: Context, options: LowRankOptions) -> Outcome:
    return driver.run(LowRank(context, options))


class LowRank(driver.SearchMethod):
    options: LowRankOptions

    def forms(self, layer: Layer) -> Sequence[str]:
        return [
            *forms_of(layer.dense),
            *[TUCKER] * takes_tucker(layer.dense),
            *["basis"] * (not basis_obstacle(layer)),
        ]

    def planned(self, rows: Sequence[LayerPlan]) -> Choices:
        choices = dict(planned_bases(rows, self.layers))
        for row in (row for row in rows if row.form != "basis"):
            layer = self.layers[row.name]
            full = min(as_matrix(layer.dense, row.form).shape[1:])
            choices[row.name] = layer.option(row.form, row.rank_up_to(full))
        return choices

    def candidates(self, budgets: Sequence[Budget]) -> list[list[Choices]]:
        options, form = self.options, self.options.form
        if (
            budget_of_time(budgets)
            and form == "auto"
            and options.curve != "pca"
            and options.search != "uniform"
        ):
            form = "all"
        compares = form in ("best", "all")
        self.curve = options.curve or ("output" if self.samples else "weight" if compares else "pca")
        if self.curve == "output" and not self.samples:
            raise EdgepackError(
                "--curve output needs a data-aware factorisation; give --data, without --plain"
            )
        if compares and (self.curve == "pca" or options.search == "uniform"):
            raise EdgepackError(
                f"--form {form} compares forms by their error; use neither --search uniform nor the pca curve"
            )
        if not self.context.data and (options.search == "inf" or self.curve in ("measured", "combined")):
            asked = "--search inf" if options.search == "inf" else f"--curve {self.curve}"
            raise EdgepackError(f"{asked} measures accuracy; give --data")
        offered, reasons = candidates.offer(self.context.layers, budgets, form, options.rank_step)
        self.reasons |= reasons
        return [[{name: option} for option in own] for name, own in offered.items()]

    def prepare(self, candidates: Sequence[Choices]) -> None:
        views = dict.fromkeys(view for candidate in candidates for view in views_in(candidate, self.layers))
        last_use = {key: view for view in views for key in view.moments}
        moments = self.moments(list(last_use))
        self._factorisers: dict[View, Factoriser] = {}
        self._curves: dict[str, dict[View, np.ndarray]] = {}
        for view in track(views, "Decomposing layers"):
            self._factorisers[view] = Factoriser(view, moments)
            moments = {key: sums for key, sums in moments.items() if last_use[key] != view}  # They are large.

    def apply(self, choices: Choices) -> nn.Module:
        new: dict[str, nn.Module] = {}
        for view, rank in views_in(choices, self.layers).items():
            new |= self._factorisers[view].at(rank)
        return self.network(new, lambda name, *examples: refit(self.layers[name], new[name], *examples))

    def error(self, candidate: Choices, curve: str | None = None) -> float:
        if (curve := curve or self.curve) not in self._curves:
            make = curves.FROM_SPECTRUM.get(curve)
            self._curves[curve] = (
                {view: make(one.sigma, one.max_rank) for view, one in self._factorisers.items()}
                if make
                else self._measure()
            )
        return -sum(
            self._curves[curve][view][rank] for view, rank in views_in(candidate, self.layers).items()
        )

    def pick(self, space: Space, limits: np.ndarray) -> Pick:
        if (
            self.options.search == "uniform"
        ):  # ENC-Map, with the share of its own cost as every layer's curve.
            shares = [(costs / limits).sum(axis=1) for costs in space.costs]
            tables = [Table(s / (s[-1] or 1), costs) for s, costs in zip(shares, space.costs, strict=True)]
            return knapsack.enc_map(tables, limits)
        curve = "measured" if self.curve == "combined" else self.curve
        tables = space.tables(partial(self.error, curve=curve))
        if self.options.search == "map":
            return knapsack.enc_map(tables, limits)
        count = self.options.candidates if self.options.search == "inf" else 1
        if self.curve == "combined":
            picks = _best_combined(space.tables(partial(self.error, curve="pca")), tables, limits, count)
        else:
            picks = knapsack.enc_model(tables, limits, count)
        if len(picks) == 1:
            return picks[0]
        rivals = track(picks, "Trying the best candidates")
        return max(rivals, key=lambda pick: self._judge(self.apply(space.choices(pick))))

    def _measure(self) -> dict[View, np.ndarray]:
        """Truncate one layer at a time. The others stay dense, which is what r_max means in a result."""
        module: Any = nn.ModuleDict({"model": self.context.replaced({})})
        baseline = self._judge(module.model)[0]
        if not baseline > 0:
            raise EdgepackError(
                f"the original model scores {baseline:g} on this data, so measured curves say nothing; "
                "check the labels and the preprocessing, or use another --curve"
            )
        found = {}
        for view, one in track(self._factorisers.items(), "Measuring each layer's curve"):
            path = f"model.{one.layer.name}".strip(".")
            kept, accuracies = module.get_submodule(path), {}
            for rank in curves.sample_ranks(curves.vbmf_rank(one.sigma.mean(0), one.shape), one.max_rank):
                module.set_submodule(path, one.at(rank)[one.layer.name])
                accuracies[rank] = self._judge(module.model)[0] / baseline
            module.set_submodule(path, kept)
            found[view] = curves.measured_curve(accuracies, one.max_rank)
        return found

    def _judge(self, module: nn.Module) -> tuple[float, float]:
        """A key to rank by: the score, then closeness to the original, which breaks the many ties."""
        found = self._evaluator(module)
        return round(found.score.value, 12), -found.distance

    @cached_property
    def _evaluator(self) -> Evaluator:
        """It takes the end of the training examples, where calibration takes the start."""
        context = self.context
        samples = context.search_samples.select(slice(-self.options.samples, None))
        return Evaluator(context.task, context.model.module, context.scorable(samples), context.device)


def _best_combined(pca: list[Table], measured: list[Table], limits: np.ndarray, count: int) -> list[Pick]:
    """By `A_p * C / C_orig + A_m`, which is no sum over layers, so its two halves propose."""
    original = sum(table.costs[-1, 0] for table in pca)

    def combined(pick: Pick) -> float:
        share = knapsack.total_cost(pca, pick)[0] / original
        return np.logaddexp(
            knapsack.total_score(pca, pick) + np.log(share), knapsack.total_score(measured, pick)
        )

    pool = [pick for half in (pca, measured) for pick in knapsack.enc_model(half, limits, max(count, _POOL))]
    return sorted(dict.fromkeys(pool), key=combined, reverse=True)[:count]
