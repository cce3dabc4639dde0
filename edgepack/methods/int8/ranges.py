"""The range of an activation's levels: a wider one rounds more coarsely, and a narrower one clips."""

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
    """Those of the clamp that makes a value, widened to hold zero."""
    clamp = graph.made_by(name, "clamp")
    low, high = (clamp.attrs["min"], clamp.attrs["max"]) if clamp else (None, None)
    return -inf if low is None else min(low, 0), inf if high is None else max(high, 0)


def _live_range(graph: Graph, name: str, spread: ChannelRanges) -> tuple[float, float]:
    """Where the activation that alone reads a value is not yet flat, as hardswish is below -3."""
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


def _ends(spread: ChannelRanges, peaks: Tensor, limit: float, plain: bool) -> tuple[Tensor, Tensor]:
    """The candidates for one end of the range, falling, and the error of clipping at each.

    With an exponential tail, a map that loses a share s of its peak has `elements ** s` elements beyond.
    """
    if plain:
        return peaks.max()[None], torch.zeros(1)
    # A peak that many examples reach exactly, such as white in a picture, is that of many elements too.
    saturated = (peaks[0] * (peaks[0] == peaks[min(3, len(peaks) - 1)]) * (spread.sensitivity > 0)).max()
    peaks = torch.cat([spread.reach(peaks)[None], peaks]).clamp(max=limit)
    ends = (peaks.max() * _SHARES).clamp(min=saturated.clamp(max=limit))
    errors, weights = torch.zeros(len(ends)), (spread.sensitivity / spread.elements).expand_as(peaks)
    for index in reversed(range(len(ends))):
        beyond = peaks > ends[index]
        peaks, weights = peaks[beyond], weights[beyond]
        excess = peaks - ends[index]
        errors[index] = (weights * excess**2 * spread.elements ** (excess / peaks)).sum()
    return ends, errors / spread.examples


def best_qparams(
    graph: Graph, name: str, spread: ChannelRanges, plain: bool = False, peak_weight: float = 1.0
) -> tuple[QuantParams, float]:
    """The grid and the error that it leaves. `plain` takes the extremes that were seen."""
    (low, high), (first, last) = bounds_of(graph, name), _live_range(graph, name, spread)
    lows, below = _ends(spread, spread.lows, -max(low, first), plain)
    highs, above = _ends(spread, spread.highs, min(high, last), plain)
    rounding = ((lows[:, None] + highs) / SPAN) ** 2 / 12 * spread.exposure.sum()
    errors = (rounding + _CLIPPING * peak_weight * (below[:, None] + above)).nan_to_num(inf)
    i, j = divmod(int(errors.argmin()), len(highs))
    return QuantParams.covering(-float(lows[i]), float(highs[j])), float(errors[i, j])
