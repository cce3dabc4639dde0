"""Two of ENC's curves run the network: `measured`, and `combined`, its blend with the PCA energy.

Each layer alone is truncated at up to four ranks, which VBMF places, and the accuracies are joined by PCHIP.
The other layers stay dense meanwhile, which is what the paper's r_max means in a result.
"""

from collections.abc import Callable, Mapping, Sequence
from math import ceil, sqrt

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.optimize import minimize_scalar

from edgepack.methods.factorise.curves import FLOOR
from edgepack.methods.factorise.move import Factorisation
from edgepack.methods.search.knapsack import Pick, Table, enc_model, total_cost, total_score
from edgepack.methods.search.moves import Errors, Settings
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import track

_POOL = 40
"""So many of the best under each half of the combined metric are scored by the whole."""


def measured_errors(moves: Sequence[Factorisation], score: Callable[[Settings], float]) -> Errors:
    """Measure minus ln y for every setting. The moves have their spectra already."""
    if not (baseline := score({})) > 0:
        raise EdgepackError(
            f"the original model scores {baseline:g} on this data, so measured curves say nothing; "
            "check the labels and the preprocessing, or use another --curve"
        )
    errors: dict = {}
    for move in track(moves, "Measuring each layer's curve"):
        curves = {}
        for view, spectrum in move.spectra.items():
            ranks = sample_ranks(vbmf_rank(spectrum.sigma.mean(0).numpy(), view.shape), view.max_rank)
            curves[view] = measured_curve(
                {r: score({move: (view, r)}) / baseline for r in ranks}, view.max_rank
            )
        errors[move] = {(view, rank): -curves[view][rank] for view, rank in move.settings}
    return errors


def best_combined(pca: list[Table], measured: list[Table], limits: np.ndarray, count: int) -> list[Pick]:
    """Find the best picks by `A_p * C / C_orig + A_m`. That is no sum over layers, so its halves propose."""
    original = sum(table.costs[-1, 0] for table in pca)

    def combined(pick: Pick) -> float:
        share = total_cost(pca, pick)[0] / original
        return np.logaddexp(total_score(pca, pick) + np.log(share), total_score(measured, pick))

    pool = [pick for half in (pca, measured) for pick in enc_model(half, limits, max(count, _POOL))]
    return sorted(dict.fromkeys(pool), key=combined, reverse=True)[:count]


def measured_curve(accuracies: Mapping[int, float], max_rank: int) -> np.ndarray:
    """Join relative accuracies at a few ranks into a curve. They are noisy, so are first made to rise."""
    knots = dict(sorted({**accuracies, 0: 0.0, max_rank: 1.0}.items()))
    heights = np.maximum.accumulate(np.clip(list(knots.values()), 0, 1))
    curve = PchipInterpolator(list(knots), heights)(np.arange(max_rank + 1))
    return np.log(np.maximum.accumulate(np.clip(curve, FLOOR, 1)))


def sample_ranks(vbmf: int, max_rank: int) -> list[int]:
    """List the ranks at which the authors measure a layer, besides `max_rank`."""
    floor = max(max_rank / 10, 1)
    ranks = {round(max(rank, floor)) for rank in (floor, (floor + vbmf / 4) / 2, vbmf / 4, vbmf / 2)}
    return sorted(rank for rank in ranks if rank < max_rank)


def vbmf_rank(sigma: np.ndarray, shape: tuple[int, int]) -> int:
    """Count the singular values above the noise, by empirical variational Bayes (Nakajima et al.)."""
    short, long = sorted(shape)
    if not sigma.any():
        return 0
    energy = np.maximum((sigma / sigma[0]) ** 2, 1e-24) / long
    alpha = short / long
    tau = 2.5129 * sqrt(alpha)
    threshold = (1 + tau) * (1 + alpha / tau)

    def free_energy(log_variance: float) -> float:
        x = energy / np.exp(log_variance)
        noise, signal = x[x <= threshold], x[x > threshold]
        z = signal - 1 - alpha
        t = (z + np.sqrt(z**2 - 4 * alpha)) / 2
        kept = signal - t + np.log((t + 1) / signal) + alpha * np.log(t / alpha + 1)
        return float((noise - np.log(noise)).sum() + kept.sum())

    tail = energy[ceil(short / (1 + alpha)) - 1 :]
    low, high = max(tail[0] / threshold, tail.mean()), energy.mean()
    variance = high
    if low < high:
        variance = np.exp(minimize_scalar(free_energy, bounds=np.log([low, high]), method="bounded").x)
    return int((energy / variance > threshold).sum())
