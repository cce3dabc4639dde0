"""Which rung of the ladder to build next. It goes by the steering examples, never the held-out ones."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from edgepack.formats.frontier import Point
from edgepack.methods.search.descent import Candidate
from edgepack.optimizing.goals import Goals

_FIRST = 0.8
"""The share of the cost that is tried when nothing is known."""
_LOADS = (0.9, 1.4, 0.55)
"""Shares of the allowed drop to aim at, since the held-out examples may find a point better or worse."""
_SMALLER = (0.75, 0.55, 0.4)
_FARTHEST = 0.5
_NEAR = 0.025
"""Of the cost: a rung so near a point would say nothing new."""


class CandidatePicker:
    def __init__(self, rungs: Sequence[Candidate], goals: Goals) -> None:
        self.goals, self.errors = goals, np.array([rung.error for rung in rungs])
        self.shares = np.array([rung.cost for rung in rungs]) / (rungs[0].cost or 1)

    def _at_share(self, share: float) -> int:
        """The gentlest that is within it, or the last."""
        within = np.flatnonzero(self.shares <= share)
        return int(within[0]) if len(within) else len(self.shares) - 1

    def _at_error(self, error: float) -> int:
        return int(np.flatnonzero(self.errors <= max(error, self.errors[0]))[-1])

    def _is_new(self, rung: int, points: Sequence[Point]) -> bool:
        return all(abs(self.shares[rung] - self.shares[point.rung]) > _NEAR for point in points)

    def _for_time(self, points: Sequence[Point], ms: float) -> Iterator[int]:
        quick = [point for point in points if point.ms <= ms]
        if quick and (max(p.ms for p in quick) >= 0.97 * ms or min(p.rung for p in quick) == 0):
            return
        slow = max((p for p in points if p.ms > ms), key=lambda point: point.rung)
        other = min((p for p in quick if p.rung > slow.rung), key=lambda point: point.rung, default=points[0])
        run = self.shares[slow.rung] - self.shares[other.rung]
        slope = max((slow.ms - other.ms) / run if run else slow.ms, 0.3 * points[0].ms)
        # Each miss aims further below, so that a plateau is soon crossed.
        aim = ms * (0.985 if quick else 0.985 ** len(points))
        rung = max(self._at_share(self.shares[slow.rung] - (slow.ms - aim) / slope), slow.rung + 1)
        if rung < min((p.rung for p in quick if p.rung > slow.rung), default=len(self.shares)):
            yield rung

    def _error_for(self, points: Sequence[Point], drop: float) -> float:
        """Where the promised drop would be this.

        Each point's drop is noisy and its closeness is not. So one slope from all points turns the drop into
        a closeness, and that is found between the points, or in proportion beyond them.
        """
        errors = self.errors[[point.rung for point in points]]
        moved = np.maximum.accumulate([point.closeness - points[0].closeness for point in points])
        lost = sum(point.steering.high - points[0].steering.high for point in points)
        aim = max(drop - points[0].steering.high, 0.15 * drop) * moved.sum() / max(lost, 1e-12)
        if aim <= moved[-1]:
            return float(np.interp(aim, moved, errors))
        return errors[-1] * min(aim / max(moved[-1], 1e-30), 4)

    def _for_drop(self, points: Sequence[Point], limit: float) -> Iterator[int]:
        if len(points) == 1:
            yield self._at_share(_FIRST)
        for load in _LOADS:
            yield self._at_error(self._error_for(points, load * limit))

    def _for_size(self, points: Sequence[Point]) -> Iterator[int]:
        """Fewer weights leave more bits for each. That helps for as long as the outputs come closer."""
        if points[0].unpacked_bytes and min(points, key=lambda point: point.closeness) is points[-1]:
            yield from map(self._at_share, _SMALLER)

    def _filling(self, points: Sequence[Point]) -> Iterator[int]:
        """For the sake of the frontier: the middle of its widest gap, or its far end."""
        shares = sorted(self.shares[point.rung] for point in points)
        gaps = [(high - low, (high + low) / 2) for low, high in pairwise(shares)]
        yield self._at_share(max([*gaps, (shares[0] - _FARTHEST, max(shares[0] - 0.1, _FARTHEST))])[1])

    def untrained(self, points: Sequence[Point], fills: bool) -> int | None:
        """`points` are the untrained ones of this ladder that fit the size, rung 0 among them."""
        goals, points = self.goals, sorted(points, key=lambda point: point.rung)
        is_timed = goals.max_drop is None or all(point.ms > (goals.ms or 0) for point in points)
        if goals.ms and is_timed and (rung := next(self._for_time(points, goals.ms), None)):
            return rung
        aims = [*self._for_drop(points, goals.max_drop)] if goals.max_drop is not None else []
        aims += self._for_size(points) if goals.max_drop is None and not goals.ms else []
        aims += self._filling(points) if fills and not goals.size else []
        return next((rung for rung in aims if self._is_new(rung, points)), None)

    def trained(self, untrained: Sequence[Point], trained: Sequence[Point]) -> int | None:
        goals = self.goals
        if goals.max_drop is None:
            best = goals.choose(untrained)
            return best.rung if best and best.rung and all(p.rung != best.rung for p in trained) else None
        kept = [self.errors[p.rung] for p in trained if p.steering.high <= goals.max_drop]
        lost = [self.errors[p.rung] for p in trained if p.steering.high > goals.max_drop]
        free = self._error_for(sorted(untrained, key=lambda point: point.rung), goals.max_drop)
        low = max([free, *kept, self.errors[self._at_share(0.95)]])
        rung = self._at_error((low * min(lost)) ** 0.5 if lost else 4 * low)
        rung = max(rung, min((p.rung for p in untrained if p.ms <= goals.ms), default=0) if goals.ms else 0)
        return rung if rung and self._is_new(rung, trained) else None
