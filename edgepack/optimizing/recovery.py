"""Decide which candidates are recovered, and share `--minutes` out among them.

For a time or a size, the best candidate gets all the minutes. For a drop, how far to go depends on how much
recovery wins back, which differs from model to model. So a short trial finds that out first.
"""

from collections.abc import Sequence
from math import inf

import numpy as np

from edgepack.formats.frontier import Point
from edgepack.optimizing.picker import CandidatePicker
from edgepack.util.errors import EdgepackError

_TRIAL_SHARE = 0.2
_FIRST_REACH, _FURTHEST_REACH = 2.5, 8.0
"""A recovered candidate has so many times the estimated error that an untrained one could have: in the trial,
and at most."""
_GROWTH = 0.15
"""The reach grows with this power of the time."""


def check_minutes(minutes: float) -> None:
    if isinstance(minutes, bool) or not (isinstance(minutes, int | float) and 0 <= minutes < inf):
        raise EdgepackError(
            f"--minutes is {minutes!r}; give the most time that recovery may take, such as 10"
        )


def next_recovery(
    picker: CandidatePicker, untrained: Sequence[Point], recovered: Sequence[Point], minutes: float
) -> tuple[int, float] | None:
    """Choose the next step to recover, and how many of the minutes that are left it gets."""
    goals, untrained = picker.goals, sorted(untrained, key=lambda point: point.step)
    if goals.max_drop is None:
        best = goals.choose(untrained)
        return (best.step, minutes) if best and best.step else None
    if recovered:
        reach = _reach(picker, untrained, recovered[-1], minutes)
    else:
        reach, minutes = _FIRST_REACH, _TRIAL_SHARE * minutes
    step = picker._at_error(reach * picker._error_for(untrained, goals.max_drop))
    step = max(step, min((p.step for p in untrained if p.ms <= (goals.ms or inf)), default=0))
    return (step, minutes) if step else None


def _reach(picker: CandidatePicker, untrained: Sequence[Point], trial: Point, minutes: float) -> float:
    """Work out by what factor so many minutes will lower the error, from what they did for the trial."""
    errors = picker.errors[[point.step for point in untrained]]
    moved = np.maximum.accumulate([point.closeness - untrained[0].closeness for point in untrained])
    own = max(trial.closeness - untrained[0].closeness, 0)
    like = np.interp(own, moved, errors) if own <= moved[-1] else errors[-1] * own / max(moved[-1], 1e-30)
    reach = picker.errors[trial.step] / max(like, 1e-30) * (minutes / trial.minutes) ** _GROWTH
    return float(np.clip(reach, 1, _FURTHEST_REACH))
