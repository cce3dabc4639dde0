"""Pick the candidate of the path to build next, by the steering examples and never the held-out ones."""

from collections.abc import Iterator, Sequence

import numpy as np

from edgepack.formats.frontier import Point
from edgepack.methods.search.descent import Candidate
from edgepack.optimizing.goals import Goals

_FIRST = 0.8
"""This share of the cost is tried when nothing is known."""
_LOADS, _SPARE_LOADS = (0.9, 0.6, 1.2, 1.05, 0.75), (1.6, 2.0, 2.6)
"""Candidates are aimed at these shares of the allowed drop, the most useful first. Held-out examples may find
one better or worse than expected. The spare ones stand in for aims that would say nothing new."""
_OWN_SHARE = 0.65
"""This share of a first candidate's aim is taken to be its drop, and the rest its wider interval."""
_LEAST_ROOM = 0.15
"""This share of the allowed drop is aimed at even where plain int8 seems to use it all up."""
_FURTHEST_ERROR = 4
"""Nothing is tried with more than so many times the largest error that is known. Training starts there."""
_LEAST_TRAINED = 0.95
"""Training is too dear for a network that keeps more of the cost than this."""
_SMALLER = (0.75, 0.55, 0.4)
"""For a size alone, these shares of the weights are tried in turn."""
_NEAR = 0.025
"""A candidate within this share of the cost of a point would say nothing new."""
_CLOSE, _AIM = 0.95, 0.975
"""A point from this share of a time up is close enough to it, and the middle of that range is aimed at."""
_LEAST_SLOPE = 0.3
"""All of the layers' cost is taken to be worth at least this share of the time, even on a plateau."""
_PRIOR_RUN = 0.1
"""Time is taken to be in proportion to cost, as firmly as if points this far apart had shown it."""


def _room(plain: Point, drop: float) -> float:
    """Return how much of a drop the uncompressed point leaves for the moves."""
    return max(drop - plain.steering.high, _LEAST_ROOM * drop)


class CandidatePicker:
    def __init__(self, candidates: Sequence[Candidate], goals: Goals, points_per_error: float = 0) -> None:
        self.points_per_error = points_per_error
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
        share, whole = self.shares[slow.step], points[0].ms
        run, rise = abs(share - self.shares[other.step]), abs(slow.ms - other.ms)
        slope = max((rise + _PRIOR_RUN * whole) / (run + _PRIOR_RUN), _LEAST_SLOPE * whole)
        expected = slow.ms - slope * (share - self.shares)
        # Each miss after the first aims further below, so that a plateau is soon crossed.
        misses = sum(point.step > 0 and point.goal == str(self.goals) for point in points)
        aim = ms * (_AIM if quick else _AIM ** max(misses, 1))
        # The sizes leave gaps in the path, so the nearest step may be the one above the aim.
        gaps = np.where(expected <= ms, abs(expected - aim), np.inf)
        step = max(int(gaps.argmin()) if expected[-1] <= ms else len(gaps) - 1, slow.step + 1)
        end = min((p.step for p in quick if p.step > slow.step), default=len(self.shares))
        if step < end and self._is_new(step, quick):
            yield step

    def _error_for(self, points: Sequence[Point], drop: float) -> float:
        """Find the estimated error at which the promised drop would be this.

        Each point's drop is noisy and its closeness is not. So one slope from all points turns the drop into
        a closeness, and that is found between the points, or in proportion beyond them.
        """
        room = _room(points[0], drop)
        if len(points) == 1 and self.points_per_error:
            return _OWN_SHARE * room / self.points_per_error
        errors = self.errors[[point.step for point in points]]
        moved = np.maximum.accumulate([point.closeness - points[0].closeness for point in points])
        lost = sum(point.steering.high - points[0].steering.high for point in points)
        aim = room * moved.sum() / max(lost, 1e-12)
        if aim <= moved[-1]:
            return float(np.interp(aim, moved, errors))
        return errors[-1] * min(aim / max(moved[-1], 1e-30), _FURTHEST_ERROR)

    def _for_drop(self, points: Sequence[Point], limit: float, left: int) -> Iterator[int]:
        if len(points) == 1 and not self.points_per_error:
            yield self._at_share(_FIRST)
        reached = max((p.steering.high for p in points[1:] if p.steering.high <= limit), default=0)
        loads = [load for load in _LOADS if load * limit > 1.1 * reached]
        for load in (*sorted(loads[:left]), *loads[left:], *_SPARE_LOADS):
            yield self._at_error(self._error_for(points, load * limit))
        # Where the estimates rise steeply, all the aims may lie near a point that leaves much of the room.
        used = points[-1].steering.high - points[0].steering.high
        if len(points) > 1 and used < min(_LOADS) * _room(points[0], limit):
            yield self._at_share(self.shares[points[-1].step] - 1.01 * _NEAR)

    def _for_size(self, points: Sequence[Point]) -> Iterator[int]:
        """Fewer weights leave more bits for each. That helps for as long as the outputs come closer."""
        if points[0].unpacked_bytes and min(points, key=lambda point: point.closeness) is points[-1]:
            yield from map(self._at_share, _SMALLER)

    def untrained(self, points: Sequence[Point], left: int) -> int | None:
        """Choose the next step, by the path's untrained points that fit the size, step 0 among them.

        So many candidates are `left` for these goals.
        """
        goals, points = self.goals, sorted(points, key=lambda point: point.step)
        is_timed = goals.max_drop is None or all(point.ms > (goals.ms or 0) for point in points)
        if goals.ms and is_timed and (step := next(self._for_time(points, goals.ms), None)):
            return step
        aims = [*self._for_drop(points, goals.max_drop, left)] if goals.max_drop is not None else []
        aims += self._for_size(points) if goals.max_drop is None and not goals.ms else []
        return next((step for step in aims if self._is_new(step, points)), None)

    def halfway_to(self, step: int, points: Sequence[Point]) -> int | None:
        """Choose the last step that saves at most half as much as this one, unless it is near a point."""
        found = int(np.flatnonzero(self.shares >= (1 + self.shares[step]) / 2)[-1])
        return found if self._is_new(found, points) else None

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
