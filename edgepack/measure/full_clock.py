"""Timing a program for a result that is saved, which a passing dip of the clock must not spoil."""

from edgepack.boards.runner import Job, Result, Runner
from edgepack.boards.sensors import low_clock
from edgepack.formats.record import Conditions
from edgepack.util.errors import EdgepackError

_ATTEMPTS = 3


def run_at_full_clock(runner: Runner, job: Job, conditions: Conditions | None) -> Result:
    """Run the job until the clock holds. `conditions` predate any load, as heat lowers the top clock."""
    for _ in range(_ATTEMPTS):
        result = runner.run(job)
        if not (slow := low_clock(result.clock_mhz, conditions, runner.profile)):
            return result
    raise EdgepackError(
        f"in {_ATTEMPTS} runs in a row on {runner.host or 'this machine'}, {slow}, so the times would "
        "mislead later builds; check the cooling and the power supply, and choose the governor `ondemand` or "
        "`performance`. For a board that is meant to run slower, lower its scaling_max_freq"
    )
