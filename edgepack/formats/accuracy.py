"""Define the measures of accuracy, and the record of what a model was found to lose in one of them."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from edgepack.util.formatting import printable

MeasureName = Literal["top1", "map", "keypoint_map", "miou", "psnr", "error", "cosine", "metric", "closeness"]


class Measure(NamedTuple):
    title: str
    unit: str = "points"
    points: float = 100.0
    """A score of 1 is this many of the unit."""
    default_drop: float = 1.0
    """`optimize` may lose this many of the unit when it is given no goal."""


MEASURES: dict[MeasureName, Measure] = {
    "top1": Measure("top-1"),
    "map": Measure("box mAP"),
    "keypoint_map": Measure("keypoint AP"),
    "miou": Measure("mIoU"),
    "psnr": Measure("PSNR", "dB", 1.0, 0.1),
    "error": Measure("precision, as a share of the values' spread"),
    "cosine": Measure("cosine similarity"),
    "metric": Measure("your metric"),
    # No task that was tried shows an error of 0.3%: in a picture it is under one pixel value in 255.
    "closeness": Measure("closeness to the original's outputs", default_drop=0.3),
}


class Drop(BaseModel):
    """A drop is the original's score less a model's, in points, with its 90% interval. `high` is promised."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    value: float
    low: float
    high: float


class AccuracyLoss(BaseModel):
    """This records what a compression cost, on examples that it was not fitted to."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    original: str = Field(max_length=1024)
    measure: MeasureName
    labelled: bool
    """Without labels, the drop is estimated from the original's own answers."""
    examples: int
    drop: Drop

    @property
    def brief(self) -> str:
        """Return the drop with its unit, for a table."""
        unit = "% of the outputs" if self.measure == "closeness" else f" {MEASURES[self.measure].unit}"
        return f"{self.drop.value:.2f}{unit}{'' if self.labelled else ', estimated'}"

    def __str__(self) -> str:
        measure, drop, original = MEASURES[self.measure], self.drop, printable(self.original)
        bound = f"at most {max(drop.high, 0):.2f}, with 95% confidence"
        examples = f"{self.examples:,} held-out examples"
        if self.measure == "closeness":
            return (
                f"Its outputs differ from those of {original} by {drop.value:.2f}% ({bound}) on {examples}. "
                "What that costs depends on the task, which --task would state."
            )
        change = f"{'loses' if drop.value >= 0 else 'gains'} {abs(drop.value):.2f} {measure.unit}"
        how = "on" if self.labelled else "as estimated without labels on"
        return f"Against {original} it {change} of {measure.title} (it loses {bound}), {how} {examples}."
