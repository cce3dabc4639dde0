"""Hold a score on a set of examples, and give an interval for its difference from another on the same set.

Most scores are no mean over the examples: mAP, mIoU and PSNR are functions of the whole set. So the examples
are dealt into groups, and the score is computed again without each group in turn. That is the jackknife,
whose pseudo-values vary as the terms of a mean would (Tukey, 1958), and can be subtracted pair by pair.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from math import sqrt
from typing import Any

import numpy as np
from scipy.stats import t as student

from edgepack.formats.accuracy import MEASURES, AccuracyLoss, Drop, MeasureName
from edgepack.util.errors import EdgepackError

_GROUPS = 256


@dataclass(frozen=True)
class Scores:
    """These are the figures of `eval`. Those that do not apply are None, and accuracies run from 0 to 1."""

    examples: int
    top1: float | None = None
    """This is the share of pictures, or for a class map of pixels, that get the right class."""
    top5: float | None = None
    loss: float | None = None
    """The loss is the cross-entropy, or for real targets the mean squared error."""
    psnr: float | None = None
    """Real targets have a PSNR, in dB against a peak of 1."""
    metric: float | None = None
    bicubic_psnr: float | None = None
    """For super-resolution, this is what bicubic enlargement scores on the same tiles."""
    map: float | None = None
    """This is COCO's mean average precision, over the overlaps from 0.5 to 0.95."""
    map50: float | None = None
    miou: float | None = None
    error: float | None = None
    """For coordinates, this is the root of the mean squared error, as a share of the targets' spread."""
    cosine: float | None = None
    keypoint_map: float | None = None
    """This is COCO's average precision of keypoints, over the similarities from 0.5 to 0.95."""
    keypoint_map50: float | None = None

    @property
    def name(self) -> str:
        """Return the name of the figure that searches and summaries go by."""
        order = ("metric", "keypoint_map", "map", "miou", "top1", "error", "cosine", "psnr")
        return next(name for name in order if getattr(self, name) is not None)

    @property
    def value(self) -> float:
        return getattr(self, self.name)

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def __str__(self) -> str:
        forms = {
            "keypoint_map": "keypoint AP {:.2%}",
            "keypoint_map50": "keypoint AP50 {:.2%}",
            "map": "mAP {:.2%}",
            "map50": "mAP50 {:.2%}",
            "miou": "mIoU {:.2%}",
            "top1": "top-1 {:.2%}" if self.miou is None else "pixels right {:.2%}",
            "top5": "top-5 {:.2%}",
            "error": "error {:.2%} of the spread",
            "cosine": "cosine similarity {:.4f}",
            "psnr": "PSNR {:.2f} dB",
            "bicubic_psnr": "bicubic {:.2f} dB",
            "metric": "metric {:.4g}",
        }
        figures = self.as_dict()
        return ", ".join(form.format(figures[name]) for name, form in forms.items() if name in figures)


@dataclass(frozen=True)
class Interval:
    """This is a score, or a difference of two, with its confidence interval."""

    name: MeasureName
    examples: int
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        measure = MEASURES[self.name]
        factor, form, unit = measure.points, "+.3f" if measure.unit == "dB" else "+.2f", f" {measure.unit}"
        if self.name == "metric":
            factor, form, unit = 1, "+.4g", ""
        value, low, high = (format(factor * each, form) for each in (self.value, self.low, self.high))
        return f"{value}{unit} (95% interval {low} to {high}, on {self.examples:,} examples)"


@dataclass(frozen=True)
class Score:
    """This is one model's score on some examples. Higher is better."""

    measure: MeasureName
    examples: int
    terms: np.ndarray
    """There is a jackknife pseudo-value for each group of examples, and their mean is the score."""
    step: float = 0.0
    """If the score counts answers, one answer that goes wrong can move it this far."""
    figures: dict[str, float] = field(default_factory=dict)
    """These are the figures that `eval` gives, by the field names of `Scores`."""
    beside: "Score | None" = None
    """This scores another part of the same answers. A drop is then the greater of the two."""

    def __post_init__(self) -> None:
        if not np.isfinite(self.terms).all():
            raise EdgepackError(
                f"the model's {self.measure} is {self.value} on these examples; check the data and the metric"
            )

    @property
    def value(self) -> float:
        return float(self.terms.mean())

    @property
    def points(self) -> float:
        """Return the points in a score of 1. A user's metric is taken for a share if it is from 0 to 1."""
        return 1.0 if self.measure == "metric" and not 0 <= self.value <= 1 else MEASURES[self.measure].points

    def as_scores(self) -> Scores:
        return Scores(self.examples, **self.figures)

    def interval(self, baseline: "Score | None" = None, confidence: float = 0.95) -> Interval:
        """Return the confidence interval of the score, or of its paired difference from the baseline.

        Where most groups score alike, one imagined gain and one loss widen it, as in Bonett and Price's
        interval for paired proportions: models that agree on these examples may not agree on all others.
        """
        terms = self.terms - baseline.terms if baseline else self.terms
        count, mean = len(terms), float(terms.mean())
        is_sparse = np.isclose(terms, np.median(terms), rtol=1e-9, atol=1e-9).mean() > 0.5
        variance = (terms.var(ddof=1) / count if count > 1 else 0) + 2 * (is_sparse * self.step) ** 2
        half = float(student.ppf((1 + confidence) / 2, max(count - 1, 1))) * sqrt(variance)
        return Interval(self.measure, self.examples, mean, mean - half, mean + half)

    def drop_from(self, baseline: "Score", as_if: int | None = None) -> Drop:
        """Return the points lost against the baseline, with the interval that `as_if` examples would give."""
        drops = self._drops(baseline, as_if).values()
        return Drop(**{name: max(getattr(each, name) for each in drops) for name in Drop.model_fields})

    def _drops(self, baseline: "Score", as_if: int | None) -> dict[MeasureName, Drop]:
        gain = self.interval(baseline, 0.9)
        half = (gain.high - gain.value) * sqrt(self.examples / (as_if or self.examples))
        value, low, high = (baseline.points * (side * half - gain.value) for side in (0, -1, 1))
        others = self.beside._drops(baseline.beside, as_if) if self.beside and baseline.beside else {}
        return {self.measure: Drop(value=value, low=low, high=high), **others}

    def loss_from(self, baseline: "Score", original: str, labelled: bool) -> AccuracyLoss:
        """Return the drop from the score of the model named `original`, as it is stored with a model."""
        drops = self._drops(baseline, None)
        worst = max(drops, key=lambda measure: drops[measure].value)
        facts = {"measure": worst, "examples": self.examples, "drop": self.drop_from(baseline)}
        return AccuracyLoss.model_validate({"original": original, "labelled": labelled, **facts})


def pseudo_values(whole: float, without: np.ndarray) -> np.ndarray:
    """Return the jackknife terms of a score, from its value and its values without each group."""
    without = np.where(np.isfinite(without), without, whole)  # One group may hold all that is scored.
    return whole + (len(without) - 1) * (without.mean() - without)


def terms_of_sums(rows: np.ndarray, score: Callable[[np.ndarray], Any]) -> np.ndarray:
    """Return the jackknife terms of a score that is a function of the sum of `rows`, one for each example."""
    count, total = min(len(rows), _GROUPS), rows.sum(0)
    with np.errstate(divide="ignore", invalid="ignore"):
        without = [score(total - rows[group::count].sum(0)) for group in range(count)]
        return pseudo_values(float(score(total)), np.array(without, float))
