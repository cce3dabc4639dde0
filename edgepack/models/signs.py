"""Tell from a sample of an output's values what kind of quantity they are."""

import numpy as np

_MOST_SHARES = 4  # A box that is given in shares of the input may reach well outside it.


def units_of(coordinates: np.ndarray, size: tuple[int, int]) -> tuple[float, float]:
    """Return the pixels in one unit of x and of y, for an input of this width and height."""
    return size if 0 < np.quantile(np.abs(coordinates), 0.9) <= _MOST_SHARES else (1, 1)


def are_whole(values: np.ndarray) -> bool:
    return bool(np.all(values == np.rint(values)) and values.min() >= 0)


def are_probabilities(values: np.ndarray) -> bool:
    """Return whether all values lie from 0 to 1, allowing for a quantised model's last step."""
    return bool(values.min() >= -0.01 and values.max() <= 1.01)


def are_shares(rows: np.ndarray) -> bool:
    return are_probabilities(rows) and np.allclose(rows.sum(1), 1, atol=0.02)


def follows(values: np.ndarray, places: np.ndarray) -> bool:
    """Return whether two series are closely correlated, and long enough for that to be no accident."""
    values, places = values - values.mean(), places - places.mean()
    return len(values) >= 32 and values @ places > 0.8 * np.linalg.norm(values) * np.linalg.norm(places)


def in_order(boxes: np.ndarray) -> float:
    return float(np.mean(boxes[:, :2] <= boxes[:, 2:]))
