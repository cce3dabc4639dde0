"""Pick the candidate of the path to build next, by the steering examples and never the held-out ones."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from edgepack.formats.frontier import Point
from edgepack.methods.search.descent import Candidate
from edgepack.optimizing.goals import Goals

_FIRST = 0.8
"""This share of the cost is tried when nothing is known."""
_LOADS = (0.9, 1.4, 0.55)
"""These shares of the allowed drop are aimed at, as held-out examples may find a point better or worse."""
_LEAST_ROOM = 0.15
"""This share of the allowed drop is aimed at even where plain int8 seems to use it all up."""
_FURTHEST_ERROR = 4
"""Nothing is tried with more than so many times the largest error that is known. Training starts there."""
_LEAST_TRAINED = 0.95
"""Training is too dear for a network that keeps more of the cost than this."""
_SMALLER = (0.75, 0.55, 0.4)
"""For a size alone, these shares of the weights are tried in turn."""
_FARTHEST, _STRIDE = 0.5, 0.1
"""Spare points extend the frontier down to this share of the cost, by so much at a time."""
_NEAR = 0.025
"""A candidate within this share of the cost of a point would say nothing new."""
_CLOSE, _AIM = 0.97, 0.985
"""A point from this share of a time up is close enough to it, and the middle of that range is aimed at."""
_LEAST_SLOPE = 0.3
"""All of the layers' cost is taken to be worth at least this share of the time, even on a plateau."""


class CandidatePicker:
    def __init__(self, candidates: Sequence[Candidate], goals: Goals) -> None:
        self.goals, self.errors = goals, np.array([each.error for each in candidates])
        self.shares = np.array([each.cost for each in candidates]) / (candidates[0].cost or 1)

    def _at_share(self, share: float) -> int:
        """Find the first step that is within this share of the cost, or else the last."""
        within = np.flatnonzero(self.shares <= share)
        return int(within[0]) if len(within) else len(self.shares) - 1

    def _at_error(self, error: float) -> int:
        return int(np.flatnonzero(self.errors <= max(error, self.errors[0]))[-1])

    def _is_new(self, step: int, points: Sequence[Point]) -> bool:
        return all(abs(self.shares[step] - self.shares[point.step]) > _NEAR for point in points)

    def _for_time(self, points: Sequence[Point], ms: float) -> Iterator[int]:
        quick = [point for point in points if point.ms <= ms]
        if quick and (max(p.ms for p in quick) >= _CLOSE * ms or min(p.step for p in quick) == 0):
            return
        slow = max((p for p in points if p.ms > ms), key=lambda point: point.step)
        other = min((p for p in quick if p.step > slow.step), key=lambda point: point.step, default=points[0])
        run = self.shares[slow.step] - self.shares[other.step]
        slope = max((slow.ms - other.ms) / run if run else slow.ms, _LEAST_SLOPE * points[0].ms)
        # Each miss aims further below, so that a plateau is soon crossed.
        aim = ms * (_AIM if quick else _AIM ** len(points))
        step = max(self._at_share(self.shares[slow.step] - (slow.ms - aim) / slope), slow.step + 1)
        if step < min((p.step for p in quick if p.step > slow.step), default=len(self.shares)):
            yield step

    def _error_for(self, points: Sequence[Point], drop: float) -> float:
        """Find the estimated error at which the promised drop would be this.

        Each point's drop is noisy and its closeness is not. So one slope from all points turns the drop into
        a closeness, and that is found between the points, or in proportion beyond them.
        """
        errors = self.errors[[point.step for point in points]]
        moved = np.maximum.accumulate([point.closeness - points[0].closeness for point in points])
        lost = sum(point.steering.high - points[0].steering.high for point in points)
        aim = max(drop - points[0].steering.high, _LEAST_ROOM * drop) * moved.sum() / max(lost, 1e-12)
        if aim <= moved[-1]:
            return float(np.interp(aim, moved, errors))
        return errors[-1] * min(aim / max(moved[-1], 1e-30), _FURTHEST_ERROR)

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
        """Fill in the frontier: at the middle of its widest gap, or at its far end."""
        shares = sorted(self.shares[point.step] for point in points)
        gaps = [(high - low, (high + low) / 2) for low, high in pairwise(shares)]
        yield self._at_share(max([*gaps, (shares[0] - _FARTHEST, max(shares[0] - _STRIDE, _FARTHEST))])[1])

    def untrained(self, points: Sequence[Point], fills: bool) -> int | None:
        """Choose the next step, by the path's untrained points that fit the size, step 0 among them."""
        goals, points = self.goals, sorted(points, key=lambda point: point.step)
        is_timed = goals.max_drop is None or all(point.ms > (goals.ms or 0) for point in points)
        if goals.ms and is_timed and (step := next(self._for_time(points, goals.ms), None)):
            return step
        aims = [*self._for_drop(points, goals.max_drop)] if goals.max_drop is not None else []
        aims += self._for_size(points) if goals.max_drop is None and not goals.ms else []
        aims += self._filling(points) if fills and not goals.size else []
        return next((step for step in aims if self._is_new(step, points)), None)

    def trained(self, untrained: Sequence[Point], trained: Sequence[Point]) -> int | None:
        """Choose the next step to train: the best point, or for a drop one between those kept and lost."""
        goals = self.goals
        if goals.max_drop is None:
            best = goals.choose(untrained)
            return best.step if best and best.step and all(p.step != best.step for p in trained) else None
        kept = [self.errors[p.step] for p in trained if p.steering.high <= goals.max_drop]
        lost = [self.errors[p.step] for p in trained if p.steering.high > goals.max_drop]
        free = self._error_for(sorted(untrained, key=lambda point: point.step), goals.max_drop)
        low = max([free, *kept, self.errors[self._at_share(_LEAST_TRAINED)]])
        step = self._at_error((low * min(lost)) ** 0.5 if lost else _FURTHEST_ERROR * low)
        step = max(step, min((p.step for p in untrained if p.ms <= goals.ms), default=0) if goals.ms else 0)
        return step if step and self._is_new(step, trained) else None
