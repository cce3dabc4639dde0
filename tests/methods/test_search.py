import itertools

import numpy as np
import pytest

from edgepack.methods.factorise import curves, enc
from edgepack.methods.search.accuracy_goal import smallest_reaching
from edgepack.methods.search.knapsack import Table, enc_map, enc_model, total_cost, total_score
from edgepack.util.errors import EdgepackError


def test_the_two_layer_toy():
    spectra, per_rank = ((8, 4, 2, 1), (4, 3, 2, 1)), (10, 20)
    scores = [curves.energy_curve(np.array([sigma], float), 4)[1:] for sigma in spectra]
    np.testing.assert_allclose(np.exp(scores), [[0, 4 / 7, 6 / 7, 1], [0, 1 / 2, 5 / 6, 1]], atol=1e-9)
    tables = [Table(s, np.arange(1.0, 5)[:, None] * c) for s, c in zip(scores, per_rank, strict=True)]
    by_map, (by_model,) = enc_map(tables, np.array([80.0])), enc_model(tables, np.array([80.0]))
    assert [index + 1 for index in by_map] == [2, 3]
    assert np.exp(total_score(tables, by_map)) == pytest.approx(10 / 21)
    assert [index + 1 for index in by_model] == [4, 2]
    assert np.exp(total_score(tables, by_model)) == pytest.approx(1 / 2)


def random_tables(seed, layers, options, budgets, ordered):
    rng = np.random.default_rng(seed)
    tables = []
    for _ in range(layers):
        scores, costs = -rng.random(options), rng.integers(1, 60, (options, budgets)).astype(float)
        costs[0] = 1
        tables.append(Table(np.sort(scores), costs.cumsum(axis=0)) if ordered else Table(scores, costs))
    return tables, rng.uniform(0.2, 0.7, budgets) * sum(table.costs.max(axis=0) for table in tables)


@pytest.mark.parametrize("ordered", [True, False], ids=["rising costs", "any costs"])
@pytest.mark.parametrize("budgets", [1, 2])
def test_enc_model_equals_exhaustive_search(budgets, ordered):
    for seed in range(8):
        tables, limits = random_tables(seed, 4, 5, budgets, ordered)
        every = itertools.product(range(5), repeat=4)
        best = max(total_score(tables, p) for p in every if (total_cost(tables, p) <= limits).all())
        picks = enc_model(tables, limits, count=5)
        scores = [total_score(tables, pick) for pick in picks]
        assert scores[0] == pytest.approx(best)
        assert scores == sorted(scores, reverse=True) and len(set(picks)) == len(picks)
        assert all((total_cost(tables, pick) <= limits).all() for pick in [*picks, enc_map(tables, limits)])


def test_thinning_keeps_the_optimum_of_a_large_search():
    tables, limits = random_tables(0, 20, 12, 1, ordered=True)
    best = np.zeros(int(limits[0]) + 1)  # The textbook knapsack table, over whole costs.
    for table in tables:
        rows = zip(table.scores, table.costs[:, 0].astype(int), strict=True)
        best = np.max([np.concatenate([np.full(c, -np.inf), best[:-c] + s]) for s, c in rows], axis=0)
    assert total_score(tables, enc_model(tables, limits)[0]) == pytest.approx(best[-1])


@pytest.mark.parametrize("budgets", [1, 2])
def test_no_further_step_fits(budgets):
    for seed in range(3):
        tables, limits = random_tables(seed, 12, 10, budgets, ordered=True)
        for pick in (enc_map(tables, limits), *enc_model(tables, limits, 3)):
            room = limits - total_cost(tables, pick)
            steps = [t.costs[i + 1] - t.costs[i] for t, i in zip(tables, pick, strict=True) if i < 9]
            assert (room >= 0).all() and all((step > room).any() for step in steps)


def test_enc_map_uses_both_budgets_when_layers_weigh_on_different_ones():
    ranks = np.arange(1.0, 101)
    tables = [Table(np.log(ranks / 100), np.outer(ranks, unit)) for unit in ((50, 1), (1, 50))]
    limits = np.array([4000.0, 1000.0])
    assert (total_cost(tables, enc_map(tables, limits)) / limits > 0.95).all()


@pytest.mark.parametrize("rank", [0, 3, 17])
def test_vbmf_finds_a_planted_rank(rank):
    rng = np.random.default_rng(rank)
    matrix = rng.normal(size=(120, rank)) @ rng.normal(size=(rank, 60)) + 0.5 * rng.normal(size=(120, 60))
    assert enc.vbmf_rank(np.linalg.svd(matrix, compute_uv=False), matrix.shape) == rank


def test_sample_ranks_are_the_authors():
    assert enc.sample_ranks(vbmf=400, max_rank=768) == [77, 88, 100, 200]
    assert enc.sample_ranks(vbmf=0, max_rank=24) == [2]


def test_a_noisy_measured_curve_is_made_to_rise_to_one():
    curve = np.exp(enc.measured_curve({2: 0.6, 4: 0.5, 8: 1.02}, 12))
    assert curve[[0, 2, 4, 8, 12]] == pytest.approx([0, 0.6, 0.6, 1, 1], abs=1e-9)
    assert (np.diff(curve) >= 0).all()


class TestAccuracyTarget:
    """A candidate is [share, score], with a score known in closed form."""

    def find(self, target, gain=None):
        def finetune(candidate):
            candidate[1] = gain(candidate[1])

        return smallest_reaching(target, 0.1, lambda s: [s, s], lambda c: c[1], gain and finetune)

    def test_without_fine_tuning_it_bisects(self):
        assert 0.62 <= self.find(0.62)[0] <= 0.63

    def test_a_linear_gain_is_predicted(self):
        assert 0.4 <= self.find(0.7, lambda score: 0.5 + score / 2)[0] <= 0.41

    def test_a_miss_loosens_the_budget(self):
        share, score = self.find(0.16, lambda score: score**2)
        assert score >= 0.16 and share < 0.5

    def test_an_unreachable_target_is_an_error(self):
        with pytest.raises(EdgepackError, match="no smaller model reaches"):
            self.find(0.999)
