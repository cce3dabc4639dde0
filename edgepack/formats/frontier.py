"""`frontier.json`: the models that `optimize` made, with their accuracy, time and size."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from edgepack.formats.accuracy import AccuracyLoss, Drop, MeasureName
from edgepack.util.files import write_atomic
from edgepack.util.validation import load_json

FILE, PAGE = "frontier.json", "report.html"


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Cost(_Part):
    ms: float
    bytes: int
    """Of the built program."""
    macs: int


class Point(Cost):
    number: int = Field(ge=0)
    """0 is plain int8."""
    drop: Drop
    """On the held-out examples."""
    steering: Drop
    """On the examples that steer the search, with the interval that as many as are held out would give."""
    closeness: float
    """How far its answers moved on those, by the task's own measure of that."""
    forms: dict[str, int] = {}
    """How many layers are pruned, of each form, or left in float32."""
    base: int = 0
    """The uncompressed point whose precision it takes, which may be itself."""
    layer_error: float | None = None
    """The limit on each int8 layer's error. It is 0 if no layer is in int8, and None if all may be."""
    rung: int = 0
    ladder: Literal["time", "weights"] = "time"
    pruned_macs: int
    pruned_share: float = 0.0
    """Of the time that it saves over plain int8, what the latency model puts down to pruning."""
    unpacked_bytes: int | None = None
    epochs: int = 0
    goal: str = ""
    """That it was made for."""

    @property
    def file(self) -> str:
        return f"point{self.number}.epk"

    @property
    def is_original(self) -> bool:
        return self.layer_error == 0 and self.base == self.number

    @property
    def is_lowered(self) -> bool:
        """Whether it is plain int8 but for having less in float32."""
        is_changed = self.rung or self.unpacked_bytes or self.epochs
        return self.number != self.base and self.layer_error is not None and not is_changed

    @property
    def stages(self) -> list[str]:
        factorised = self.forms.keys() - {"prune", "float32", "binary"}
        done = {"pruned": "prune" in self.forms, "factorised": factorised, "binary": "binary" in self.forms}
        precision = "float32" if self.layer_error == 0 else "more precise int8" if self.base else "int8"
        precision = "less precise int8" if self.is_lowered else precision
        done |= {"trained": self.epochs, precision: True, "packed": self.unpacked_bytes}
        return [stage for stage, is_done in done.items() if is_done]


class Frontier(_Part):
    version: Literal[1, 2] = 2
    key: str
    """A digest of all that the points depend on, but for the goals."""
    model: str
    random_weights: bool
    board: str
    threads: int
    timing: Literal["modelled", "estimated", "measured"]
    measure: MeasureName
    labelled: bool
    """Without labels, each drop is estimated from the original's own answers."""
    unit: str
    """Of a drop."""
    score: float | None
    """The original's, in that unit. Only labels can show it."""
    examples: int
    original: Cost
    points: tuple[Point, ...] = ()
    searched: tuple[str, ...] = ()
    """The goals for which the search is complete."""
    goal: str = ""
    chosen: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, stored: Any) -> Any:
        """It called an estimated top-1 `agreement`."""
        if not isinstance(stored, dict) or stored.get("version") != 1 or "labelled" in stored:
            return stored
        measure = stored.get("measure")
        return stored | {
            "measure": "top1" if measure == "agreement" else measure,
            "labelled": measure not in ("agreement", "closeness"),
        }

    def loss_of(self, point: Point) -> AccuracyLoss:
        facts = self.model_dump(include={"measure", "labelled", "examples"})
        return AccuracyLoss(original=self.model, drop=point.drop, **facts)

    def save(self, folder: Path) -> None:
        write_atomic(folder / FILE, self.model_dump_json(indent=1))

    @classmethod
    def load(cls, folder: Path) -> "Frontier":
        return load_json(cls, folder / FILE, "the frontier of `edgepack optimize`", 16 << 20)
