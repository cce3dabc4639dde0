"""Choosing the ranks: the metrics and searches of ENC, put together."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from edgepack.methods import search
from edgepack.methods.context import Context
from edgepack.methods.layers import Budget, Layer, Option
from edgepack.methods.lowrank import curves, forms
from edgepack.methods.lowrank.factoriser import Choices, Factoriser
from edgepack.methods.search import Pick, Table
from edgepack.training.evaluation import Judge
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import track

Menus = Mapping[str, Sequence[Option]]
_POOL = 40  # How many of the best under each half of the combined metric are scored by the whole.


def cost_tables(layers: Sequence[Layer], menus: Menus, budgets: Sequence[Budget]) -> list[np.ndarray]:
    return [
        np.array([[budget.cost(layer, option) for budget in budgets] for option in menus[layer.name]], float)
        for layer in layers
    ]


def uniform_tables(costs: list[np.ndarray], limits: np.ndarray) -> list[Table]:
    """For ENC-Map, with the share of its own cost that a layer keeps as every layer's curve."""
    shares = [(table / limits).sum(axis=1) for table in costs]
    return [Table(share / (share[-1] or 1), table) for share, table in zip(shares, costs, strict=True)]


def smallest_shares(layers: Sequence[Layer], menus: Menus, budgets: Sequence[Budget]) -> list[float]:
    """What remains at the cheapest options. Raises if that is over a budget."""
    limits = np.array([budget.limit(layers) for budget in budgets])
    tables = [Table(np.zeros(len(costs)), costs) for costs in cost_tables(layers, menus, budgets)]
    least = search.total_cost(tables, search.cheapest(tables, np.maximum(limits, 1e-30)))
    shares = [min(budget.share_of(cost, layers), 1.0) for budget, cost in zip(budgets, least, strict=True)]
    for budget, cost, limit, share in zip(budgets, least, limits, shares, strict=True):
        if cost > limit:
            raise EdgepackError(
                f"--{budget.name} {budget.share:g} is out of reach: the smallest possible is {share:g}. "
                "Raise it, exclude fewer layers, or lower --rank-step"
            )
    return shares


class RankChooser:
    def __init__(self, context: Context, menus: Menus, factoriser: Factoriser, samples: int) -> None:
        self.context, self.menus, self.factoriser, self.samples = context, menus, factoriser, samples
        self._curves: dict[str, dict[tuple[str, str], np.ndarray]] = {}

    def choose(self, budgets: Sequence[Budget], method: str, curve: str, candidates: int = 1) -> Choices:
        costs = cost_tables(self.context.layers, self.menus, budgets)
        limits = np.array([budget.limit(self.context.layers) for budget in budgets])
        if method == "uniform":
            return self._choices(search.enc_map(uniform_tables(costs, limits), limits))
        if method == "map":
            tables = self._tables("measured" if curve == "combined" else curve, costs)
            return self._choices(search.enc_map(tables, limits))

        count = candidates if method == "inf" else 1
        if curve == "combined":
            picks = self._best_combined(costs, limits, count)
        else:
            picks = search.enc_model(self._tables(curve, costs), limits, count)
        if len(picks) == 1:
            return self._choices(picks[0])
        rivals = track([self._choices(pick) for pick in picks], "Trying the best candidates")
        return max(rivals, key=lambda choices: self._judge(self.factoriser.build(choices)))

    def _best_combined(self, costs: list[np.ndarray], limits: np.ndarray, count: int) -> list[Pick]:
        """By `A_p * C / C_orig + A_m`, which is no sum over layers, so its two halves propose."""
        pca, measured = self._tables("pca", costs), self._tables("measured", costs)
        original = sum(table[-1, 0] for table in costs)

        def combined(pick: Pick) -> float:
            share = search.total_cost(pca, pick)[0] / original
            return np.logaddexp(
                search.total_score(pca, pick) + np.log(share), search.total_score(measured, pick)
            )

        pool = [
            pick for half in (pca, measured) for pick in search.enc_model(half, limits, max(count, _POOL))
        ]
        return sorted(dict.fromkeys(pool), key=combined, reverse=True)[:count]

    def _choices(self, pick: Pick) -> Choices:
        return {name: menu[index] for (name, menu), index in zip(self.menus.items(), pick, strict=True)}

    def _tables(self, curve: str, costs: list[np.ndarray]) -> list[Table]:
        if curve not in self._curves:
            self._curves[curve] = self._measure() if curve == "measured" else self._from_spectra(curve)
        known = self._curves[curve]
        return [
            Table(np.array([known[name, o.form][o.rank] if o.rank else 0.0 for o in menu]), table)
            for (name, menu), table in zip(self.menus.items(), costs, strict=True)
        ]

    def _max_rank(self, name: str, form: str) -> int:
        return forms.break_even_rank(self.factoriser.layers[name], form)

    def _from_spectra(self, curve: str) -> dict[tuple[str, str], np.ndarray]:
        makers = {"pca": curves.energy_curve, "weight": curves.weight_error_curve}
        make = makers.get(curve, curves.output_error_curve)
        return {
            key: make(s.sigma.numpy(), self._max_rank(*key)) for key, s in self.factoriser.spectra.items()
        }

    def _measure(self) -> dict[tuple[str, str], np.ndarray]:
        """Truncate one layer at a time. The others stay dense, which is what r_max means in a result."""
        module: Any = nn.ModuleDict({"model": self.context.replaced({})})
        baseline = self._judge(module.model)[0]
        if not baseline > 0:
            raise EdgepackError(
                f"the original model scores {baseline:g} on this data, so measured curves say nothing; "
                "check the labels and the preprocessing, or use another --curve"
            )
        found = {}
        for (name, form), spectrum in track(self.factoriser.spectra.items(), "Measuring each layer's curve"):
            dense, top, path = (
                self.factoriser.layers[name],
                self._max_rank(name, form),
                f"model.{name}".strip("."),
            )
            vbmf = curves.vbmf_rank(spectrum.sigma.mean(0).numpy(), forms.matrix_shape(dense, form))
            kept, accuracies = module.get_submodule(path), {}
            for rank in curves.sample_ranks(vbmf, top):
                module.set_submodule(path, self.factoriser.pair(name, form, rank))
                accuracies[rank] = self._judge(module.model)[0] / baseline
            module.set_submodule(path, kept)
            found[name, form] = curves.measured_curve(accuracies, top)
        return found

    @cached_property
    def _judge(self) -> Judge:
        """On the end of the training examples, where calibration takes the start."""
        samples = self.context.search_samples.select(slice(-self.samples, None))
        return Judge(self.context.model.module, samples, self.context.metric, self.context.device)
