"""How a picture becomes a model's input, and what its outputs are called."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_serializer


class Preprocessing(BaseModel):
    """Pixels are scaled to [0, 1], then normalised as `(x - mean) / std`, by channel or all alike."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    mean: Annotated[tuple[float, ...], Field(min_length=1)] | None = None
    std: Annotated[tuple[Annotated[float, Field(gt=0)], ...], Field(min_length=1)] | None = None
    """Both are None where nobody has said."""
    resize: Annotated[int, Field(gt=0, le=16384)] | None = None
    """Scale the shorter side to this, then crop the centre. None fits the whole picture to the input."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    classes: tuple[str, ...] | None = None
    """The class names, in the order of the output."""
    bgr: bool = False
    """The model takes blue first. The mean and std are in the model's order."""
    trained_on: tuple[str, ...] = ()
    """Digests of the sources with no test part that edgepack trained it on, which `eval` must not score."""

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: Callable[[Preprocessing], dict[str, Any]]) -> dict[str, Any]:
        return {
            name: value for name, value in dump(self).items() if value or name not in ("bgr", "trained_on")
        }

    @property
    def normalises(self) -> bool:
        return bool(self.mean and self.std)

    def unnormalised(self) -> Preprocessing:
        return self.model_copy(update={"mean": None, "std": None})


PreprocessingSource = Preprocessing | Mapping[str, Any] | None
"""Some or all of the fields, as in `{"mean": 0.5, "std": 0.5}`."""


def given_parts(given: PreprocessingSource) -> dict[str, Any]:
    return given.model_dump(exclude_unset=True) if isinstance(given, Preprocessing) else dict(given or {})
