"""Store a calibration, which says how a board's measured times scale each cause of time in the cost model."""

from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict, Field

from edgepack.formats.project import tuning_folder
from edgepack.hardware.cost import FAMILIES, Cause, CostModel
from edgepack.hardware.profile import Profile
from edgepack.util.validation import read_json, validate

_CLOSED = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
_Size = Annotated[float, Field(ge=0)]


class Fit(BaseModel):
    model_config = _CLOSED

    scales: dict[Literal[Cause, "pipeline"], _Size]
    """A cause that the calibration never met has no scale, and keeps the profile's time."""
    error: float | None = Field(ge=0)
    """This is the median relative error on the calibration networks, each left out of the fit in turn."""
    prices_ns: dict[str, _Size] | None = None
    """If the scales come from a fit of version 1, these are its prices."""


class _Board(BaseModel):
    model_config = _CLOSED

    board: str
    core: str
    hardware: dict[str, Any] | None = None
    """This holds the fields of the board's profile that the fits depend on."""
    source: str


class Calibration(_Board):
    version: Literal[2] = 2
    fits: dict[int, Fit]
    """There is a fit for each number of threads."""


_WEIGHTS = "near_weights", "outer_weights", "far_weights", "exposed_weights"
_TERMS = (
    *FAMILIES,
    *_WEIGHTS,
    "calls",
    "near_activations",
    "outer_activations",
    "spilled",
    "l1_spilled",
    "reread",
)


class _Fit1(BaseModel):
    """Version 1 had a price for each family's instructions, and for bytes by where they came from."""

    model_config = _CLOSED

    prices_ns: dict[Annotated[str, Field(pattern=f"^({'|'.join(_TERMS)})$")], _Size]
    error: float = Field(ge=0)

    def upgraded(self, profile: Profile) -> Fit:
        """Convert to scales, without the old model's error. Only the weights tell the memory's rate."""
        prices, model = self.prices_ns, CostModel(profile, 1)
        scales: dict[Any, float] = {
            family: prices[family] / model.milliseconds(model.cycles[family]) / 1e6
            for family in FAMILIES
            if prices.get(family)
        }
        if "multiply_add" in scales:
            scales["pipeline"] = scales["multiply_add"]
        if profile.isa != "x86_64":  # whose tiles now state cycles
            scales["tile"] = scales.get("pipeline", 1)
        if byte_ns := sum(prices.get(term, 0) for term in _WEIGHTS):
            scales["memory"] = byte_ns * profile.cost.memory_gb_s
        return Fit(scales=scales, error=None, prices_ns=prices)


class _Calibration1(_Board):
    version: Literal[1] = 1
    fits: dict[int, _Fit1]


def calibration_path(profile: Profile) -> Path:
    return tuning_folder() / f"calibration-{quote(profile.name, safe='')}.json"


def hardware_of(profile: Profile) -> dict[str, Any]:
    fields = {"isa", "features", "vector_lanes", "l1_bytes", "l2_bytes", "llc_bytes"}
    # This machine's clock is read as it is just now, and changes with the load.
    return profile.model_dump(
        mode="json", include=fields | ({"clock_ghz"} if profile.name != "host" else set())
    )


def read_calibration(profile: Profile) -> Calibration | None:
    """Return the project's calibration of this board, or None if it has none or the board has changed."""
    path, what = calibration_path(profile), "a calibration"
    if not path.exists():
        return None
    content = read_json(path, what, 1 << 20)
    if isinstance(content, dict) and content.get("version", 1) == 1:
        old = validate(_Calibration1, content, path, what)
        fits = {threads: fit.upgraded(profile) for threads, fit in old.fits.items()}
        content = old.model_dump() | {"version": 2, "fits": fits}
    found = validate(Calibration, content, path, what)
    return found if found.core == profile.core and found.hardware in (None, hardware_of(profile)) else None


def cost_model(profile: Profile, threads: int | None = None) -> CostModel:
    """Return the cost model for this many threads, or all cores, with the project's calibration if any."""
    threads = min(threads or profile.cores, profile.cores)
    calibration, cost = read_calibration(profile), profile.cost
    if calibration and (fit := calibration.fits.get(threads)):
        return CostModel(profile, threads, dict(fit.scales.items()), calibration.source, fit.error)
    return CostModel(profile, threads, {}, cost.source, cost.error if threads == 1 else cost.threaded_error)
