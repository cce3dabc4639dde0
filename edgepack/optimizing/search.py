"""Decide which points to make for some goals, and in what order.

1. Plain int8. Where it may lose too much, more layers stay float32, until the last is the original itself.
   Where it leaves room, fewer do.
2. The same network packed, if it is over the size.
3. Networks on the `path`, of smaller inputs and cheaper layers, which the `picker` chooses by the points so
   far. With epochs, those nearest the goal are then made again and trained.
4. With epochs, a binary network is the last resort for a time, since it loses the most.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from math import inf
from typing import Any

from edgepack.formats.frontier import Frontier, Point
from edgepack.optimizing.goals import Goals
from edgepack.optimizing.path import By
from edgepack.optimizing.picker import CandidatePicker
from edgepack.optimizing.points import Points
from edgepack.optimizing.recovery import next_recovery
from edgepack.optimizing.stages import Design
from edgepack.optimizing.views import int8_ms
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

_SPARE_TRIES, _TRAININGS = 3, 3
"""So many more points may be made while none meets a time, and so many may be trained."""
_RAISES, _RAISED_ERROR = 3, 0.3
"""So many precisions may follow plain int8, each with this share of the error of the one before."""
_LOWERINGS, _LOWERED_ERROR = 2, 4.0
"""So many lower precisions may be tried, each with at most this many times the error of the one before."""


class Search:
    def __init__(self, maker: Points, goals: Goals, minutes: float = 0) -> None:
        self.maker, self.goals, self.minutes = maker, goals, minutes
        self.tools = maker.tools.at(maker.tools.sizes.home)
        self.epochs = maker.tools.context.recipe.epochs
        self.by: By = "time" if goals.ms or goals.max_drop is not None else "weights"
        self.base = 0
        """New points take their precision from the point of this number."""

    @property
    def points(self) -> tuple[Point, ...]:
        return self.maker.frontier.points

    def run(self, count: int) -> Frontier:
        """Make at most `count` points on the path, and a few spare ones to meet a time."""
        maker = self.maker
        for point in self.points:
            if not maker.store.has(maker.frontier.key, point.file):
                note(f"{maker.store.folder / point.file} is damaged or missing, so it is made again")
                maker.make(replace(Design.of(point), step=point.step and self._clipped(point)))
        if not self.points:
            self._make("plain int8")
        if self.tools.view and maker.frontier.padded_ms is None:
            padded, own = (int8_ms(each.context, each.timer.costs) for each in (maker.tools, self.tools))
            maker.update(padded_ms=self.points[0].ms * padded / own)
        if (search := f"{self.goals} --points {count}") not in maker.frontier.searched:
            self.base = self._precise_enough()
            if self.tools.context.arrived and not any(point.is_original for point in self.points):
                self._raised(None)  # It may be the fastest that keeps the goals.
            self._lower()
            if not any(point.step == 0 for point in self._steering()):
                self._make("plain int8, packed")
            self._descend(count)
            is_slow = all(point.ms > (self.goals.ms or inf) for point in self.points)
            if self.epochs and is_slow and not any("binary" in point.forms for point in self.points):
                try:
                    self._make("binary, as no other is fast enough", is_binary=True, epochs=self.epochs)
                except EdgepackError as error:
                    note(f"It cannot be binary: {error}")
            maker.update(searched=(*maker.frontier.searched, search))
        self._recover()
        return maker.frontier

    def _make(self, title: str, **fields: Any) -> Point:
        note(f"Point {len(self.points)}: {title}")
        design = replace(Design(len(self.points), self.base, goal=str(self.goals)), **fields)
        size = None if design.base == design.number else self.goals.size
        return self.maker.make(replace(design, size=size))

    def _clipped(self, point: Point) -> int:
        """Other threads round differently, so a resumed path may be a step shorter."""
        return min(point.step, len(self.tools.path(point.path).candidates) - 1)

    def _precise_enough(self) -> int:
        """Find the number of the first uncompressed point that keeps the drop."""
        goals, base, arrived = self.goals, self.points[0], self.tools.context.arrived
        for raises in range(_RAISES + 1):
            is_worth_it = base.ms < self.maker.frontier.original.ms
            # Plain int8 may only tie with a model that arrived quantised, and the moves can still beat that.
            is_start = is_worth_it or (arrived and not base.number)
            if not goals.promise or (goals.promise.is_kept(base.drop) and is_start):
                break
            if base.is_original or not goals.fits(base):
                break
            made = (point for point in self.points if point.base == point.number > base.number)
            base = next(made, None) or self._raised(base if raises < _RAISES and is_worth_it else None)
        return base.number if goals.fits(base) else 0

    def _raised(self, below: Point | None) -> Point:
        """Make a point that is more precise than this one, or with none the original."""
        limit = 0.0
        if below:
            precisions = self.tools.precisions
            precision = precisions.raised(precisions.at(below.layer_error or inf), _RAISED_ERROR)
            limit = precision.limit if precision.draft.choice.integer else 0.0
        title = "int8 with more layers in float32" if limit else "the original"
        return self._make(title, base=len(self.points), layer_error=limit)

    def _lower(self) -> None:
        """Put more of plain int8's layers and activations in int8, while the steering examples leave room."""
        limit, last = self.goals.max_drop, self.points[0]
        if limit is None or self.base or not self.goals.fits(last):
            return
        for _ in range(_LOWERINGS):
            if made := [point for point in self.points[last.number + 1 :] if point.is_lowered]:
                last = made[0]
                continue
            if not last.layer_error or max(last.steering.high, 0) >= 0.9 * limit:
                return
            # A loss grows about as the root of the squared error.
            factor = min((limit / max(last.steering.high, 1e-9)) ** 2, _LOWERED_ERROR)
            precisions = self.tools.precisions
            if not (precision := precisions.lowered(precisions.at(last.layer_error), factor)):
                return
            last = self._make("int8 with less in float32", layer_error=precision.limit)

    def _steering(self, trained: bool = False) -> list[Point]:
        """List the points that the picker goes by."""
        own = (p for p in self.points if p.base == self.base and (p.step == 0 or p.path == self.by))
        own = (p for p in own if not p.minutes)
        own = (p for p in own if not p.is_lowered and "binary" not in p.forms and bool(p.epochs) == trained)
        return [p for p in own if self.goals.fits(p) and (self.goals.size or not p.unpacked_bytes)]

    def _made(self, trained: bool) -> int:
        own = (point for point in self.points if point.goal == str(self.goals))
        return sum(point.step > 0 and bool(point.epochs) == trained for point in own)

    def _descend(self, count: int) -> None:
        if self.by == "weights" and self.goals.fits(self.points[0]):
            return
        if self.tools.context.arrived and self.points[self.base].is_original:  # Float32 would not beat it.
            return
        candidates, started = self.tools.path(self.by).candidates, time.monotonic()
        clipped = (
            p.model_copy(update={"step": self._clipped(p)}) if p.path == self.by else p for p in self.points
        )
        self.maker.update(points=tuple(clipped))
        rate = self.tools.path(self.by).points_per_error if self.goals.promise else 0
        wanted = self._wanted(CandidatePicker(candidates, self.goals, rate), count)
        for done, (step, epochs, left) in enumerate(wanted):
            title = f"{candidates[step].cost / candidates[0].cost:.0%} of the layers' {self.by}"
            title += f", at {view}" if (view := candidates[step].view) else ""
            if done and not epochs:
                title += f"; at most about {left * (time.monotonic() - started) / done / 60:.1f} min left"
            self._make(title, step=step, path=self.by, epochs=epochs)

    def _recover(self) -> None:
        """Spend the minutes, unless an earlier run with these goals has."""
        goal = f"{self.goals} --minutes {self.minutes:g}"
        while (left := self.minutes - sum(p.minutes for p in self.points if p.goal == goal)) > 1e-9:
            self.base = self._precise_enough()
            if not any(point.step for point in self._steering()):
                return
            picker = CandidatePicker(self.tools.path(self.by).candidates, self.goals)
            earlier = [p for p in self.points if p.minutes and (p.base, p.path) == (self.base, self.by)]
            if not (chosen := next_recovery(picker, self._steering(), earlier, left)):
                return
            step, minutes = chosen
            title = f"{picker.shares[step]:.0%} of the layers' {self.by}, recovered for {minutes:.3g} min"
            self._make(title, step=step, path=self.by, minutes=minutes, goal=goal)

    def _is_past_a_failure(self, step: int) -> bool:
        """Return whether a point before this step broke the promise, so that this one could not be chosen."""
        promise, earlier = self.goals.promise, (p for p in self._steering() if 0 < p.step < step)
        return promise is not None and not all(promise.is_kept(point.drop) for point in earlier)

    def _retreat(self, picker: CandidatePicker) -> int | None:
        """If even the mildest step broke the promise, find one that saves half as much.

        That loses half as much or less, so at most one of the two can be near the limit and pass by luck.
        """
        promise, changed = self.goals.promise, (p for p in self._steering() if p.step)
        mildest = min(changed, key=lambda point: point.step, default=None)
        if not (promise and mildest) or promise.is_kept(mildest.drop):
            return None
        return picker.halfway_to(mildest.step, self._steering())

    def _wanted(self, picker: CandidatePicker, count: int) -> Iterator[tuple[int, int, int]]:
        """Yield each step to make, its epochs, and how many points of its kind may still come."""
        while True:
            is_slow = all(point.ms > (self.goals.ms or inf) for point in self._steering())
            left = count + (_SPARE_TRIES if is_slow else 0) - self._made(False)
            step = picker.untrained(self._steering(), left) if left > 0 else None
            if left > 0 and not is_slow and (step is None or self._is_past_a_failure(step)):
                step = self._retreat(picker)
            if step is None:
                break
            yield step, 0, min(left, max(count - self._made(False), 1))
        while self.epochs and (left := min(count, _TRAININGS) - self._made(True)) > 0:
            if (step := picker.trained(self._steering(), self._steering(trained=True))) is None:
                break
            yield step, self.epochs, left
