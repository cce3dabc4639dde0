"""Read what `optimize` is asked for, and choose the point of a frontier that gives it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from edgepack.compression.latency_budget import parse_latency
from edgepack.formats.accuracy import MEASURES
from edgepack.formats.frontier import Frontier, Point
from edgepack.methods.search.promise import Promise
from edgepack.optimizing.split import MOST_HELD_OUT
from edgepack.util.errors import EdgepackError
from edgepack.util.formatting import number

_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}
_PLACEMENT = 1.03
"""Packing leaves the kernels as they are, but where the weights lie moves a time by this much."""


def parse_size(size: int | str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([kmg]i?|)b?", str(size).strip().lower())
    if not found or float(found[1]) * _BYTES[found[2]] < 1000:
        raise EdgepackError(
            f"--size is {size!r}; give the program's bytes with their unit, such as 2MB or 800kB"
        )
    return int(float(found[1]) * _BYTES[found[2]])


@dataclass(frozen=True)
class Goals:
    max_drop: float | None
    ms: float | None
    size: int | None

    @staticmethod
    def check(max_drop: float | None, latency: float | str | None, size: int | str | None) -> None:
        """Refuse bad goals before any work is done."""
        if max_drop is not None and not 0 <= max_drop < math.inf:
            raise EdgepackError(f"--max-drop is {max_drop:g}; give the points that may be lost, such as 1")
        if latency is not None:
            parse_latency(latency)
        if size is not None:
            parse_size(size)

    @classmethod
    def of(
        cls, frontier: Frontier, max_drop: float | None, latency: float | str | None, size: int | str | None
    ) -> "Goals":
        if max_drop is None and latency is None and size is None:
            max_drop = MEASURES[frontier.measure].default_drop
        if max_drop and frontier.measure == "closeness":  # No error is known to cost so many points.
            max_drop = min(max_drop, MEASURES["closeness"].default_drop)
        ms = None
        if latency is not None:
            value, is_time = parse_latency(latency)
            ms = value if is_time else value * frontier.original.ms
        return cls(max_drop, ms, None if size is None else parse_size(size))

    def __str__(self) -> str:
        parts = [f"--max-drop {self.max_drop:g}"] if self.max_drop is not None else []
        parts += [f"--latency {self.ms:.4g}ms"] if self.ms else []
        return " ".join([*parts, *([f"--size {self.size}"] if self.size else [])])

    @property
    def promise(self) -> Promise | None:
        return None if self.max_drop is None else Promise(self.max_drop)

    def fits(self, point: Point) -> bool:
        return point.bytes <= (self.size or math.inf)

    def choose(self, points: Sequence[Point]) -> Point | None:
        """Choose the fastest point that keeps any drop, or else the most accurate within the limits.

        The held-out examples try the points of one precision in an order that was fixed without them, and the
        first to fail ends that. So the chance of passing any point that loses more is that of one test: 5%
        (Angelopoulos et al., "Learn then Test", 2021). A higher precision is made only where the one below it
        failed, and loses so much less that at most one of the two can be near the limit.
        """
        able = [p for p in _no_slower(points) if self.fits(p) and p.ms <= (self.ms or math.inf)]
        if not (promise := self.promise):
            return next(iter(_best_first([point for point in able if not point.base])), None)
        passed: list[Point] = []
        for base in {point.base for point in able}:
            own = _best_first([point for point in able if point.base == base])
            passed += takewhile(lambda point: promise.is_kept(point.drop), own)
        return min(passed, key=lambda point: point.ms, default=None)

    def unconfirmed(self, frontier: Frontier, chosen: Point) -> tuple[int, int] | None:
        """Find the next faster point that more examples could confirm, and how many must be held out."""
        own = [p for p in frontier.points if p.ms < chosen.ms and self.fits(p)]
        for point in sorted(own, key=lambda point: -point.ms) if self.promise else ():
            needed = self.promise and self.promise.examples_needed(point.drop, frontier.examples)
            if needed and frontier.examples < needed <= MOST_HELD_OUT:
                return point.number, needed
        return None

    def nearest(self, frontier: Frontier) -> str:
        """Say why no point will do, and the goal that one would meet."""
        points = [point for point in _no_slower(frontier.points) if self.fits(point)]
        if not points:
            return f"the nearest possible is --size {min(point.bytes for point in frontier.points)}"
        if not (quick := [point for point in points if point.ms <= (self.ms or math.inf)]):
            fastest = min(points, key=lambda point: point.ms)
            return (
                f"the fastest possible is --latency {_up(fastest.ms):g}ms, which loses "
                f"{number(max(fastest.drop.value, 0))} {frontier.unit}"
            )
        best, limit = _best_first(quick)[0], self.max_drop or 0.0
        remedies = [f"the nearest possible is --max-drop {_up(best.drop.high):g}"]
        if self.ms and (other := Goals(limit, None, self.size).choose(frontier.points)):
            remedies.append(f"--latency {_up(other.ms):g}ms")
        if needed := Promise(limit).examples_needed(best.drop, frontier.examples):
            remedies.append(f"more data, to hold out about {needed:,} examples")
        return (
            f"the most accurate candidate loses {best.drop.value:.2f} {frontier.unit}, or up to "
            f"{best.drop.high:.2f} as far as {frontier.examples:,} held-out examples show; "
            + ", or ".join(remedies)
        )


def _no_slower(points: Sequence[Point]) -> list[Point]:
    """List the points that are no slower than the uncompressed one of their precision."""
    bases = [points[point.base] for point in points]
    pairs = zip(points, bases, strict=True)
    return [p for p, base in pairs if p.ms <= base.ms * (_PLACEMENT if p.macs == base.macs else 1)]


def _best_first(points: Sequence[Point]) -> list[Point]:
    """Sort points by closeness, the steadier guide, unless training may have moved them for the better.

    Closeness is noisy too, so a point is taken to be no closer than those before it on its path.
    """
    if any(point.epochs for point in points):
        return sorted(points, key=lambda point: point.steering.high)

    def distance(point: Point) -> float:
        alike = (p for p in points if (p.base, p.path, p.minutes) == (point.base, point.path, point.minutes))
        earlier = (p for p in alike if p.step < point.step and not (p.unpacked_bytes or p.is_lowered))
        return max(p.closeness for p in (point, *earlier))

    return sorted(points, key=lambda point: (point.step > 0, distance(point), point.step))


def _up(value: float) -> float:
    """Round up to three digits, so that as a goal the value is met."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return round(math.ceil(value / unit + 1e-9) * unit, 12)
