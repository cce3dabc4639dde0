"""Choose the range of an activation's integers: a wider one rounds more coarsely, and a narrower clips."""

from collections.abc import Mapping
from math import inf

import torch
from torch import Tensor

from edgepack.graph.graph import Graph
from edgepack.graph.ops import run_node
from edgepack.graph.vocabulary import Trait, having
from edgepack.methods.int8.statistics import ChannelRanges
from edgepack.nn.integer import SPAN, QuantParams

_CLIPPING = 16.0
"""A clipped element has clipped neighbours, whose errors have its sign, and so add up far more than noise."""
_SHARES = 2.0 ** (-torch.arange(33) / 8)


def bounds_of(graph: Graph, name: str) -> tuple[float, float]:
    """Return the bounds of the clamp that makes a value, widened to hold zero."""
    clamp = graph.made_by(name, "clamp")
    low, high = (clamp.attrs["min"], clamp.attrs["max"]) if clamp else (None, None)
    return -inf if low is None else min(low, 0), inf if high is None else max(high, 0)


def _live_range(graph: Graph, name: str, spread: ChannelRanges) -> tuple[float, float]:
    """Find where the activation that alone reads a value is not yet flat, as hardswish is below -3."""
    reader = graph.sole_consumer(name, *having(Trait.POINTWISE))
    if not reader:
        return -inf, inf
    shares = torch.logspace(-12, 1, 1024, base=2)
    x = torch.cat([-spread.lows.max() * shares.flip(0), spread.highs.max() * shares])
    y = run_node(graph, reader, x)
    left, right = ((y - y[end]).abs() > (y.max() - y.min()) / SPAN / 64 for end in (0, -1))
    if not (left.any() and right.any()):
        return -inf, inf
    return min(float(x[left.nonzero()[0] - 1]), 0), max(float(x[right.nonzero()[-1] + 1]), 0)


def _ends(spread: ChannelRanges, peaks: Tensor, limit: float, plain: bool) -> Tensor:
    """Return the candidates for one end of a value's range, falling."""
    if plain:
        return peaks.max()[None]
    # A peak that many examples reach exactly, such as white in a picture, is that of many elements too.
    saturated = (peaks[0] * (peaks[0] == peaks[min(3, len(peaks) - 1)]) * (spread.sensitivity > 0)).max()
    return (spread.reach(peaks).max().clamp(max=limit) * _SHARES).clamp(min=saturated.clamp(max=limit))


def _clipping(spread: ChannelRanges, peaks: Tensor, limit: float, ends: Tensor) -> Tensor:
    """Return the error of clipping at each of these falling ends.

    With an exponential tail, a map that loses a share s of its peak has `elements ** s` elements beyond.
    """
    peaks = torch.cat([spread.reach(peaks)[None], peaks]).clamp(max=limit)
    errors, weights = torch.zeros(len(ends)), (spread.sensitivity / spread.elements).expand_as(peaks)
    for index in reversed(range(len(ends))):
        beyond = peaks > ends[index]
        peaks, weights = peaks[beyond], weights[beyond]
        excess = peaks - ends[index]
        errors[index] = (weights * excess**2 * spread.elements ** (excess / peaks)).sum()
    return errors / spread.examples


def best_qparams(
    graph: Graph, spreads: Mapping[str, ChannelRanges], finest: float, plain: bool, peak_weight: float
) -> tuple[QuantParams, dict[str, float]]:
    """Return the one range for all these values, with a scale of at least `finest`, and each value's error.

    `plain` takes the extremes that were seen.
    """
    sides: list[list[tuple[ChannelRanges, Tensor, float]]] = [[], []]
    for name, spread in spreads.items():
        (low, high), (first, last) = bounds_of(graph, name), _live_range(graph, name, spread)
        sides[0].append((spread, spread.lows, -max(low, first)))
        sides[1].append((spread, spread.highs, min(high, last)))
    lows, highs = (torch.stack([_ends(*each, plain) for each in side]).amax(0) for side in sides)
    below, above = (
        torch.stack([_clipping(*each, ends) for each in side]) * (0 if plain else _CLIPPING * peak_weight)
        for side, ends in zip(sides, (lows, highs), strict=True)
    )
    scales = ((lows[:, None] + highs) / SPAN).clamp(min=finest)
    exposures = torch.stack([spread.exposure.sum() for spread in spreads.values()])
    errors = (scales**2 / 12 * exposures[:, None, None] + below[:, :, None] + above[:, None]).nan_to_num(inf)
    i, j = divmod(int(errors.sum(0).argmin()), len(highs))
    qparams = QuantParams.covering(-float(lows[i]), max(float(highs[j]), SPAN * finest - float(lows[i])))
    return qparams, dict(zip(spreads, errors[:, i, j].tolist(), strict=True))
