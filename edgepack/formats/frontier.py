"""Define `frontier.json`, which lists the models that `optimize` made with their accuracy, time and size."""

from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from edgepack.formats.accuracy import AccuracyLoss, Drop, MeasureName
from edgepack.util.files import write_atomic
from edgepack.util.validation import load_json

FILE, PAGE = "frontier.json", "report.html"


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Cost(_Part):
    ms: float
    bytes: int
    macs: int


class View(_Part):
    """A network sees the original's input in this way. Sizes have the height first, and all are centred."""

    shown: tuple[int, int]
    """So much of the original's input is kept."""
    inner: tuple[int, int]
    """That is resized to this."""
    size: tuple[int, int]
    """The network's input has this size. What `inner` leaves of it is a letterbox's padding."""

    def __str__(self) -> str:
        return f"{self.size[1]}x{self.size[0]}"


class Point(Cost):
    number: int = Field(ge=0)
    """Point 0 is plain int8."""
    drop: Drop
    """This drop is found on the held-out examples."""
    steering: Drop
    """This drop is found on the examples that steer the search, with an interval for the held-out count."""
    closeness: float
    """The answers to the steering examples moved this far, by the task's own measure."""
    forms: dict[str, int] = {}
    """It counts the layers that are pruned, of each form, or left in float32."""
    base: int = 0
    """The point takes its precision from the uncompressed point of this number, which may be itself."""
    layer_error: float | None = None
    """This limits each int8 layer's error. It is 0 if no layer is in int8, and None if all may be."""
    step: int = Field(0, validation_alias=AliasChoices("rung", "step"), serialization_alias="rung")
    """The point is this many steps from the original, along the path that saves the most time or weights."""
    path: Literal["time", "weights"] = Field(
        "time", validation_alias=AliasChoices("ladder", "path"), serialization_alias="ladder"
    )
    view: View | None = None
    """Without a view, its layers get the original's input."""
    resized_macs: int | None = None
    resized_share: float = 0.0
    """The latency model puts this share of the time saved over plain int8 down to a smaller input."""
    pruned_macs: int
    pruned_share: float = 0.0
    """The latency model puts this share of the time saved over plain int8 down to pruning."""
    unpacked_bytes: int | None = None
    epochs: int = 0
    minutes: float = 0
    """Its recovery was allowed this long."""
    is_recovered: bool = False
    """It is true if that recovery gained, and so was kept."""
    goal: str = ""

    @property
    def file(self) -> str:
        return f"point{self.number}.epk"

    @property
    def is_original(self) -> bool:
        return self.layer_error == 0 and self.base == self.number

    @property
    def is_lowered(self) -> bool:
        """Return whether the point is plain int8, except that less of it is in float32."""
        is_changed = self.step or self.unpacked_bytes or self.epochs
        return self.number != self.base and self.layer_error is not None and not is_changed

    @property
    def stages(self) -> list[str]:
        names = {"prune": "pruned"} | dict.fromkeys(
            ("spatial", "channel", "tucker", "fc", "basis"), "factorised"
        )
        forms = sorted(
            self.forms.keys() - {"float32"}, key=lambda form: (form != "prune", form not in names, form)
        )
        done: dict[str, object] = {f"input {self.view}": self.view}
        done |= {names.get(form, form): True for form in forms}
        precision = "float32" if self.layer_error == 0 else "more precise int8" if self.base else "int8"
        precision = "unchanged" if self.is_original else precision
        precision = "less precise int8" if self.is_lowered else precision
        done |= {"recovered": self.is_recovered, "trained": self.epochs}
        done |= {precision: True, "packed": self.unpacked_bytes}
        return [stage for stage, is_done in done.items() if is_done]


class Frontier(_Part):
    version: Literal[1, 2] = 2
    key: str
    """The key is a digest of all that the points depend on, except the goals."""
    model: str
    random_weights: bool
    board: str
    threads: int
    timing: Literal["modelled", "estimated", "measured"]
    measure: MeasureName
    labelled: bool
    """Without labels, each drop is estimated from the original's own answers."""
    unit: str
    score: float | None
    """This is the original's score, in `unit`. Only labels can show it."""
    examples: int
    frames: str | None = None
    """The points are for a camera of this width and height, and take smaller inputs than the original."""
    original: Cost
    points: tuple[Point, ...] = ()
    searched: tuple[str, ...] = ()
    """The search is complete for these goals."""
    goal: str = ""
    chosen: int | None = None
    padded_ms: float | None = None
    """If plain int8 has dropped a letterbox's padding, the latency model gives it this time with that."""
    unconfirmed: int | None = None
    """This is the next faster point than the chosen one, if it may keep the goal and is not shown to."""
    examples_needed: int | None = None
    """About so many held-out examples would show it."""

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, stored: Any) -> Any:
        """Upgrade version 1, which called an estimated top-1 `agreement`."""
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
        write_atomic(folder / FILE, self.model_dump_json(indent=1, by_alias=True))

    @classmethod
    def load(cls, folder: Path) -> "Frontier":
        return load_json(cls, folder / FILE, "the frontier of `edgepack optimize`", 16 << 20)
