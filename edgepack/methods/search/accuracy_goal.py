"""The accuracy target, or "lossless" mode: the smallest budget whose model still scores enough."""

from collections.abc import Callable
from dataclasses import replace
from math import ceil
from typing import TypeVar

from torch import nn

from edgepack.data.samples import Samples
from edgepack.formats.accuracy import MEASURES
from edgepack.methods.core.context import Context, Outcome
from edgepack.tasks.scores import Interval, Score
from edgepack.training.data import Data
from edgepack.training.devices import from_first_process
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

T = TypeVar("T")

_RESOLUTION = 0.01
_MAX_MISSES = 4


class Goal:
    """`--accuracy`: steered on validation examples, and borne out on others that the search never saw."""

    def __init__(self, context: Context, accuracy: float | str, tolerance: float) -> None:
        if not context.data or not context.data.test:
            raise EdgepackError("--accuracy needs labelled examples to measure it on; give them with --data")
        if context.loss and not context.metric:
            raise EdgepackError(
                "--accuracy cannot score a task with your own loss; pass a metric to go with it"
            )
        self.context, self.lossless, self.tolerance = context, accuracy == "lossless", tolerance
        self._require_examples(context.data)
        self.validation, self.test = context.data.validation_and_test()
        self.original = self._score(context.model.module, self.validation)
        own = self.original.interval()
        self.slack = tolerance * {"psnr": 10.0, "metric": abs(own.value) or 1.0}.get(own.name, 1.0)
        self.target = own.value if self.lossless else float(accuracy)
        if own.name not in ("psnr", "metric") and not 0 < self.target <= 1:
            raise EdgepackError(
                f"--accuracy is {self.target:g}; give a share above 0 and at most 1, such as 0.9"
            )
        if not context.recipe.epochs and self._credit(self.original) < self.target:
            if self.target >= own.value:
                raise EdgepackError(
                    f"--accuracy {self.target:g} is not under the original's own {own.value:.4f} on "
                    f"{own.examples} validation examples; lower it, or fine-tune with --epochs"
                )
            raise EdgepackError(
                f"{own.examples:,} validation examples are too few to show that even the original "
                f"({own.value:.4f}) scores {self.target:g}; give about "
                f"{_enough(own, max(own.value - self.target, self.slack)):,}, or lower --accuracy"
            )
        title = MEASURES[own.name].title
        note(f"Aiming at a {title} of {self.target:.4f} on {own.examples:,} validation examples")

    def _require_examples(self, data: Data) -> None:
        """With fewer, two examples that change their answer would use up the whole tolerance."""
        assert data.test
        needed, held = max(ceil(4 / self.tolerance), 30), len(data.test)
        if (min(len(data.validation), held) if data.validation else held // 2) < needed:
            has = f"{len(data.validation):,} and {held:,}" if data.validation else f"{held:,} in all"
            whole = f" (a tenth of its {len(data.whole):,}, as it has no test part)" if data.whole else ""
            raise EdgepackError(
                f"--accuracy needs at least {2 * needed:,} held-out examples, {needed:,} to steer by and "
                f"{needed:,} to confirm on, and the data has {has}{whole}; give more, accept a larger "
                f"--tolerance than {self.tolerance:g}, or give a budget such as --flops"
            )

    def _score(self, module: nn.Module, samples: Samples) -> Score:
        return from_first_process(self.context.score(module, samples))

    def _credit(self, found: Score) -> float:
        """The score, or the low end of its interval where that is wider than the tolerance. Otherwise the
        search would settle on whichever candidate was luckiest."""
        known = found.interval(self.original if self.lossless else None)
        credit = known.value if known.value - known.low <= self.slack else known.low
        return credit + self.target * self.lossless

    def smallest(
        self, lowest: float, make: Callable[[float], Outcome], finetune: Callable[[Outcome], None]
    ) -> Outcome:
        """`make(share)` compresses to a share of the MACs from `lowest` to 1."""
        context = self.context
        outcome = smallest_reaching(
            self.target,
            lowest,
            make,
            lambda candidate: self._credit(self._score(candidate.module, self.validation)),
            finetune if context.recipe.epochs else None,
        )
        original = self._score(context.model.module, self.test)
        # Each look passes a model that falls short 2.5% of the time at most, so two keep the claim at 95%.
        for second in (False, True):
            if second:
                note("The test examples do not bear that out; trying half of its saving")
                outcome = make((1 + outcome.plan.share("macs")) / 2)
                finetune(outcome)
            found = self._score(outcome.module, self.test)
            difference = found.interval(original)
            known, floor = (difference, 0.0) if self.lossless else (found.interval(), self.target)
            if (floor := floor - self.slack) <= known.low:
                return replace(outcome, report_on=self.test, difference=difference)
        more = (
            f"give about {_enough(known, known.value - floor):,} test examples, "
            if known.value > floor
            else ""
        )
        raise EdgepackError(
            f"the test examples do not bear out --accuracy: even at {outcome.plan.share('macs'):.0%} "
            f"of the MACs the result scores {found.interval().value:.4f}, a difference of {difference}; "
            f"{more}raise --tolerance or --epochs, or give a budget such as --flops"
        )


def _enough(known: Interval, room: float) -> int:
    """How many examples narrow the interval to this much on either side."""
    return ceil(known.examples * ((known.value - known.low) / room) ** 2)


def smallest_reaching(
    target: float,
    lowest: float,
    make: Callable[[float], T],
    measure: Callable[[T], float],
    finetune: Callable[[T], None] | None,
) -> T:
    """`make(share)` compresses to a share from `lowest` to 1, and `measure` scores the result.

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
