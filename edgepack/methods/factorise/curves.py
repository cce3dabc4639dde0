"""A layer's accuracy curve y(r) is an array of ln y, indexed by rank. The dense layer has y = 1.

These curves are read off the singular values `sigma`, which are `[groups, full rank]`.
"""

import numpy as np

FLOOR = 1e-12  # In place of y = 0, whose logarithm would make all of a layer's rivals look alike.


def energy_curve(sigma: np.ndarray, max_rank: int) -> np.ndarray:
    """y is ENC's PCA energy `(E(r) - E(1)) / (E(max_rank) - E(1))`, where E sums singular values."""
    energy = np.concatenate([[0], sigma.mean(axis=0).cumsum()])[: max_rank + 1]
    span = energy[-1] - energy[1]
    return np.log(np.clip((energy - energy[1]) / span, FLOOR, 1)) if span > 0 else np.zeros_like(energy)


def output_error_curve(sigma: np.ndarray, max_rank: int) -> np.ndarray:
    """ln y is minus the squared error that a rank leaves in the outputs, if the spectrum is weighted."""
    tails = np.concatenate([(sigma**2).sum(axis=0)[::-1].cumsum()[::-1], [0]])
    return -tails[: max_rank + 1]


def weight_error_curve(sigma: np.ndarray, max_rank: int) -> np.ndarray:
    """y is the share of the weight's squared norm that a rank keeps, which means the same in every form."""
    errors = output_error_curve(sigma, max_rank)
    return np.log(np.maximum(1 + errors / (-errors[0] or 1), FLOOR))


FROM_SPECTRUM = {"pca": energy_curve, "weight": weight_error_curve, "output": output_error_curve}
