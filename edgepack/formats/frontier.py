"""`frontier.json`: the models that `optimize` made, with their accuracy, time and size."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from edgepack.util.files import write_atomic
from edgepack.util.validation import load_json

FILE, PAGE = "frontier.json", "report.html"


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Drop(_Part):
    """The original's score less a model's, in points, with its 90% interval. `high` is what is promised."""

    value: float
    low: float
    high: float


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
    """The squared relative error of its outputs on those."""
    forms: dict[str, int] = {}
    """How many layers are pruned, of each form, or left in float32."""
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
    def stages(self) -> list[str]:
        factorised = self.forms.keys() - {"prune", "float32", "binary"}
        done = {"pruned": "prune" in self.forms, "factorised": factorised, "binary": "binary" in self.forms}
        done |= {"trained": self.epochs, "int8": True, "packed": self.unpacked_bytes}
        return [stage for stage, is_done in done.items() if is_done]


class Frontier(_Part):
    version: Literal[1] = 1
    key: str
    """A digest of all that the points depend on, but for the goals."""
    model: str
    random_weights: bool
    board: str
    threads: int
    timing: Literal["modelled", "estimated", "measured"]
    measure: Literal["top1", "psnr", "metric", "agreement", "closeness"]
    unit: str
    """Of a drop."""
    score: float
    """The original's, in that unit."""
    examples: int
    original: Cost
    points: tuple[Point, ...] = ()
    searched: tuple[str, ...] = ()
    """The goals for which the search is complete."""
    goal: str = ""
    chosen: int | None = None

    def save(self, folder: Path) -> None:
        write_atomic(folder / FILE, self.model_dump_json(indent=1))

    @classmethod
    def load(cls, folder: Path) -> "Frontier":
        return load_json(cls, folder / FILE, "the frontier of `edgepack optimize`", 16 << 20)
