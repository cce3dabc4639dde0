"""`--accuracy` finds the smallest budget whose model still scores enough, or what the original scores.

The budget is found by bisection on validation examples, and the `promise` is then checked on others that the
search never saw. A result that fails there is tried once more, with half of its saving.
"""

from collections.abc import Callable
from dataclasses import replace
from math import ceil
from typing import TypeVar

from edgepack.formats.accuracy import MEASURES, Drop
from edgepack.methods.core.context import Context, Outcome
from edgepack.methods.search.promise import Promise
from edgepack.tasks.scores import Score
from edgepack.training.data import Data
from edgepack.training.devices import from_first_process
from edgepack.training.evaluation import Evaluator
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

T = TypeVar("T")

_RESOLUTION = 0.01
_MAX_MISSES = 4


def _require_examples(data: Data, tolerance: float) -> None:
    """Refuse so few examples that two which change their answer would use up the whole tolerance."""
    needed, held = max(ceil(4 / tolerance), 30), len(data.test or ())
    if (min(len(data.validation), held) if data.validation else held // 2) < needed:
        has = f"{len(data.validation):,} and {held:,}" if data.validation else f"{held:,} in all"
        whole = f" (a tenth of its {len(data.whole):,}, as it has no test part)" if data.whole else ""
        raise EdgepackError(
            f"--accuracy needs at least {2 * needed:,} held-out examples, {needed:,} to steer by and "
            f"{needed:,} to confirm on, and the data has {has}{whole}; give more, accept a larger "
            f"--tolerance than {tolerance:g}, or give a budget such as --flops"
        )


class Goal:
    def __init__(self, context: Context, accuracy: float | str, tolerance: float) -> None:
        if not context.data or not context.data.test:
            raise EdgepackError("--accuracy needs labelled examples to measure it on; give them with --data")
        if context.loss and not context.metric:
            raise EdgepackError(
                "--accuracy cannot score a task with your own loss; pass a metric to go with it"
            )
        _require_examples(context.data, tolerance)
        self.trains, self.lossless = bool(context.recipe.epochs), accuracy == "lossless"
        self.steering, self.held_out = map(context.evaluator, context.data.validation_and_test())
        original = from_first_process(self.steering.baseline.score)
        own, examples = original.value, original.examples
        self.promise = Promise(
            tolerance * {"psnr": 10.0, "metric": abs(own) or 1.0}.get(original.measure, 1.0)
        )
        self.target = own if self.lossless else float(accuracy)
        if original.measure not in ("psnr", "metric") and not 0 < self.target <= 1:
            raise EdgepackError(
                f"--accuracy is {self.target:g}; give a share above 0 and at most 1, such as 0.9"
            )
        if not self.trains and self._credit(original) < self.target:
            if self.target >= own:
                raise EdgepackError(
                    f"--accuracy {self.target:g} is not under the original's own {own:.4f} on "
                    f"{examples} validation examples; lower it, or fine-tune with --epochs"
                )
            drop = self._drop(original, self.steering)
            needed = Promise(max(drop.value + self.promise.limit, 0)).examples_needed(drop, examples)
            raise EdgepackError(
                f"{examples:,} validation examples are too few to show that even the original "
                f"({own:.4f}) scores {self.target:g}; give about {needed:,}, or lower --accuracy"
            )
        title = MEASURES[original.measure].title
        note(f"Aiming at a {title} of {self.target:.4f} on {examples:,} validation examples")

    def _drop(self, found: Score, evaluator: Evaluator) -> Drop:
        """Work out how far a score is under the goal. Its interval is one of 95%, as there are two tries."""
        known = found.interval(evaluator.baseline.score if self.lossless else None)
        goal = 0.0 if self.lossless else self.target
        return from_first_process(
            Drop(value=goal - known.value, low=goal - known.high, high=goal - known.low)
        )

    def _credit(self, found: Score) -> float:
        """Take the score, or the low end of an interval wider than the tolerance, lest the luckiest win."""
        drop = self._drop(found, self.steering)
        return self.target - (drop.value if drop.high - drop.value <= self.promise.limit else drop.high)

    def smallest(
        self, lowest: float, make: Callable[[float], Outcome], finetune: Callable[[Outcome], None]
    ) -> Outcome:
        """Find the smallest result of `make(share)`, for shares of the MACs from `lowest` to 1."""
        outcome = smallest_reaching(
            self.target,
            lowest,
            make,
            lambda candidate: self._credit(self.steering(candidate.module).score),
            finetune if self.trains else None,
        )
        for second in (False, True):
            if second:
                note("The test examples do not bear that out; trying half of its saving")
                outcome = make((1 + outcome.plan.share("macs")) / 2)
                finetune(outcome)
            found = self.held_out(outcome.module).score
            difference, drop = found.interval(self.held_out.baseline.score), self._drop(found, self.held_out)
            if self.promise.is_kept(drop):
                return replace(outcome, report_on=self.held_out.samples, difference=difference)
        needed = self.promise.examples_needed(drop, found.examples)
        raise EdgepackError(
            f"the test examples do not bear out --accuracy: even at {outcome.plan.share('macs'):.0%} "
            f"of the MACs the result scores {found.value:.4f}, a difference of {difference}; "
            + (f"give about {needed:,} test examples, " if needed else "")
            + "raise --tolerance or --epochs, or give a budget such as --flops"
        )


def smallest_reaching(
    target: float,
    lowest: float,
    make: Callable[[float], T],
    measure: Callable[[T], float],
    finetune: Callable[[T], None] | None,
) -> T:
    """Find the smallest `make(share)` that `measure` scores at the target, for shares from `lowest` to 1.

    Without fine-tuning, this is a bisection. Fine-tuning at every step would take too long, so two runs
    give a line from the score before it to the score after (Kim and Kyung, 2018), and the bisection aims
    at the score before that the line sends to the target. Whatever is returned was measured to reach it.
    """
    known: dict[float, float] = {}

    def before(share: float) -> float:
        if share not in known:
            known[share] = measure(make(share))
            note(f"At {share:.1%} of the cost it is good for {known[share]:.4f}")
        return known[share]

    def bisect(threshold: float) -> float:
        low, high = lowest, 1.0
        while high - low > _RESOLUTION:
            middle = (low + high) / 2
            low, high = (low, middle) if before(middle) >= threshold else (middle, high)
        return lowest if low == lowest and before(lowest) >= threshold else high

    reached: dict[float, T] = {}
    after: dict[float, float] = {}

    def attempt(share: float) -> None:
        if share not in after:
            candidate = make(share)
            if finetune:
                finetune(candidate)
            after[share] = measure(candidate)
            if after[share] >= target:
                reached[share] = candidate
            if finetune:
                note(f"At {share:.1%} of the cost it is good for {after[share]:.4f} after fine-tuning")

    threshold = target
    if finetune:
        probes = [lowest + (1 - lowest) * part for part in (0.15, 0.5)]
        for probe in probes:
            attempt(probe)
        (u0, v0), (u1, v1) = ((before(probe), after[probe]) for probe in probes)
        if u1 > u0 and v1 > v0:
            threshold = u0 + (target - v0) * (u1 - u0) / (v1 - v0)
    share = bisect(threshold)
    for misses in range(_MAX_MISSES + 1):
        if reached and min(reached) <= share:
            break
        attempt(share)
        share += (min(reached, default=1.0) - share) / max(_MAX_MISSES - misses, 1)
    if not reached or min(reached) >= 1:
        best = max((score for share, score in (known | after).items() if share < 1), default=0.0)
        raise EdgepackError(
            f"no smaller model reaches a score of {target:.4f} (the best tried is good for {best:.4f}); "
            "lower --accuracy, raise --epochs or --tolerance, or give more validation examples"
        )
    return reached[min(reached)]
