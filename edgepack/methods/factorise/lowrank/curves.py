"""A layer's accuracy curve y(r), as an array of ln y indexed by rank. The dense layer has y = 1."""

from collections.abc import Mapping
from math import ceil, sqrt

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.optimize import minimize_scalar

_FLOOR = 1e-12  # In place of y = 0, whose logarithm would make all of a layer's rivals look alike.


def energy_curve(sigma: np.ndarray, max_rank: int) -> np.ndarray:
    """The paper's PCA energy: `(E(r) - E(1)) / (E(max_rank) - E(1))`, E summing singular values, not squares.

    `sigma` is `[groups, full rank]`.
    """
    energy = np.concatenate([[0], sigma.mean(axis=0).cumsum()])[: max_rank + 1]
    span = energy[-1] - energy[1]
    return np.log(np.clip((energy - energy[1]) / span, _FLOOR, 1)) if span > 0 else np.zeros_like(energy)


def output_error_curve(sigma: np.ndarray, max_rank: int) -> np.ndarray:
    """Minus the squared error that each rank leaves in the network's output, from a weighted spectrum."""
    tails = np.concatenate([(sigma**2).sum(axis=0)[::-1].cumsum()[::-1], [0]])
    return -tails[: max_rank + 1]


def weight_error_curve(sigma: np.ndarray, max_rank: int) -> np.ndarray:
    """y is the share of the weight's squared norm that a rank keeps, which means the same in every form."""
    errors = output_error_curve(sigma, max_rank)
    return np.log(np.maximum(1 + errors / (-errors[0] or 1), _FLOOR))


FROM_SPECTRUM = {"pca": energy_curve, "weight": weight_error_curve, "output": output_error_curve}


def measured_curve(accuracies: Mapping[int, float], max_rank: int) -> np.ndarray:
    """PCHIP through relative accuracies at a few ranks. They are noisy, so are first made to rise."""
    knots = dict(sorted({**accuracies, 0: 0.0, max_rank: 1.0}.items()))
    heights = np.maximum.accumulate(np.clip(list(knots.values()), 0, 1))
    curve = PchipInterpolator(list(knots), heights)(np.arange(max_rank + 1))
    return np.log(np.maximum.accumulate(np.clip(curve, _FLOOR, 1)))


def sample_ranks(vbmf: int, max_rank: int) -> list[int]:
    """Where the authors measure a layer, besides `max_rank`."""
    floor = max(max_rank / 10, 1)
    ranks = {round(max(rank, floor)) for rank in (floor, (floor + vbmf / 4) / 2, vbmf / 4, vbmf / 2)}
    return sorted(rank for rank in ranks if rank < max_rank)


def vbmf_rank(sigma: np.ndarray, shape: tuple[int, int]) -> int:
    """How many singular values stand above the noise: empirical variational Bayes (Nakajima et al.)."""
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
