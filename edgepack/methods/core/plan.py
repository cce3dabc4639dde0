"""A plan says what a compression does to each layer. It can be printed, saved, edited and replayed."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from edgepack.methods.layers import Layer, Option
from edgepack.util.columns import align
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, write_atomic
from edgepack.util.validation import load_json

NOT_PLANNED = "dense in the plan"

# Columns that only some methods fill.
_EXTRAS = {
    "filters": "{}",
    "splits": "{}",
    "basis": "{}",
    "step": "{:.3g}",
    "density": "{:.1%}",
    "bytes": "{:,}",
    "activation": "{}",
    "runs": "{}",
    "error": "{:.4f}",
    "ms_before": "{:.3f}",
    "ms_after": "{:.3f}",
}


class LayerPlan(BaseModel):
    """A replay reads `name`, `form` and the method's choices, such as `rank`, and works the rest out anew."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    form: str
    """`dense` leaves the layer as it is. The other forms are the method's."""
    rank: int | None = Field(default=None, strict=True)
    filters: int | None = Field(default=None, strict=True)
    """A binary or a pruned layer keeps this many filters."""
    splits: int | None = Field(default=None, strict=True)
    basis: str | None = None
    """Layers that name the same basis share it."""
    step: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """DCT coefficients are quantised to multiples of this."""
    density: float | None = None
    """This share of the quantised coefficients is not zero."""
    bytes: int | None = None
    activation: Literal["int16", "table", "float32"] | None = None
    """The activation after an int8 layer is computed in this way, unless it is a clamp."""
    runs: bool | None = Field(default=None, strict=True)
    """It says whether int8 weights are small enough for the ARM kernels' long 16-bit sums."""
    error: float | None = None
    """int8 is estimated to leave this relative error in the outputs. The squares add up."""
    macs_before: int = 0
    macs_after: int = 0
    weights_before: int = 0
    weights_after: int = 0
    ms_before: float | None = None
    ms_after: float | None = None
    """Both times are on the plan's board, and include what is fused into the layer."""
    reason: str | None = None
    """This says why the layer is left alone."""

    @model_validator(mode="before")
    @classmethod
    def _splits_from_form(cls, row: Any) -> Any:
        """Plans of version 0.1 put the splits of a low-rank search's basis in its form."""
        if isinstance(row, dict) and row.get("form") in ("basis2", "basis4"):
            return row | {"form": "basis", "splits": int(row["form"][-1])}
        return row

    @classmethod
    def of(cls, layer: Layer, option: Option | None, reason: str | None, **columns: Any) -> "LayerPlan":
        """Make a row. Without an option the layer stays, for the reason. `columns` are the method's own."""
        option = option or Option.dense(layer)
        row = cls(
            name=layer.name,
            form=option.form,
            rank=option.rank,
            splits=option.splits if option.form == "basis" else None,
            basis=option.basis,
            filters=option.widths and option.widths[1],
            macs_before=layer.macs,
            macs_after=option.macs,
            weights_before=layer.weights,
            weights_after=option.weights,
            reason=None if option.changed else reason,
        )
        return row.model_copy(update=columns)


class Times(BaseModel):
    """These are the whole network's times."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    board: str
    threads: int
    timing: Literal["modelled", "estimated", "measured"]
    before_ms: float
    after_ms: float


class Plan(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    method: str
    model: str = ""
    layers: tuple[LayerPlan, ...]
    notes: tuple[str, ...] = ()
    times: Times | None = None
    figures: dict[str, int | float] = {}
    """These are the method's own totals, which the notes put in words."""

    def rows_to_apply(
        self, forms: Mapping[str, Sequence[str]], obstacles: Mapping[str, str]
    ) -> list[LayerPlan]:
        """List the rows that change a layer, checked against each layer's possible forms or its obstacle.

        Layers that are excluded, or that the plan does not list, stay as they are.
        """
        rows = []
        for row in self.layers:
            if row.name not in forms and row.name not in obstacles:
                raise EdgepackError(
                    f"the plan names the layer {row.name!r}, which this model lacks; "
                    f"it was made for {self.model or 'another model'}"
                )
            if row.form == "dense" or obstacles.get(row.name) == "excluded":
                continue
            if row.name not in forms:
                raise EdgepackError(
                    f"{row.name} cannot take the form {row.form} ({obstacles[row.name]}); "
                    "set its form to dense"
                )
            if row.form not in forms[row.name]:
                raise EdgepackError(
                    f"{row.name}: the plan's form is {row.form!r}; "
                    f"choose {', '.join(forms[row.name])} or dense"
                )
            rows.append(row)
        return rows

    def totals(self, measure: Literal["macs", "weights"]) -> tuple[int, int]:
        """Sum a measure over the layers, before and after."""
        return (
            sum(getattr(layer, f"{measure}_before") for layer in self.layers),
            sum(getattr(layer, f"{measure}_after") for layer in self.layers),
        )

    def share(self, measure: Literal["macs", "weights"]) -> float:
        before, after = self.totals(measure)
        return after / before if before else 1.0

    def save(self, path: StrPath) -> None:
        """Write the plan as JSON with one layer a line, for editing."""
        head = json.dumps(self.model_dump(exclude={"layers"}), ensure_ascii=False)
        rows = (json.dumps(layer.model_dump(exclude_none=True), ensure_ascii=False) for layer in self.layers)
        write_atomic(path, head[:-1] + ', "layers": [\n  ' + ",\n  ".join(rows) + "\n]}\n")

    @classmethod
    def load(cls, path: StrPath) -> "Plan":
        plan = load_json(cls, Path(path), "a compression plan", 16 << 20)
        for name, count in Counter(layer.name for layer in plan.layers).items():
            if count > 1:
                raise EdgepackError(f"{path} lists the layer {name!r} {count} times; keep one")
        return plan

    def __str__(self) -> str:
        def change(before: int, after: int) -> list[str]:
            return [f"{before:,}", f"{after:,}", f"{after / before:.1%}" if before else ""]

        extras = [name for name in _EXTRAS if any(getattr(layer, name) is not None for layer in self.layers)]
        heads = ["layer", "form", "rank", "MACs", "after", "share", "weights", "after", "share"]
        rows = [[*heads, *extras, "left alone"]]
        for row in self.layers:
            costs = change(row.macs_before, row.macs_after) + change(row.weights_before, row.weights_after)
            own = ["" if (value := getattr(row, x)) is None else _EXTRAS[x].format(value) for x in extras]
            rows.append([row.name, row.form, str(row.rank or ""), *costs, *own, row.reason or ""])
        totals = change(*self.totals("macs")) + change(*self.totals("weights"))
        rows.append(["total", "", "", *totals, *[""] * len(extras), ""])
        return "\n".join([align(rows, right=range(2, len(heads + extras))), *self.notes])
