"""Define the run record, which holds all that one deployment found, and all that a report is made from."""

import json
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from edgepack.formats.accuracy import AccuracyLoss
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath
from edgepack.util.validation import read_json, validate

VERSIONS = (1, 2)
"""Version 2 added the clocks, `paced` and `losses`."""
_MAX_BYTES = 256 << 20

Timing = Literal["measured", "estimated", "emulated"]
Ms = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Box = tuple[float, float, float, float]
"""A box is left, top, right and bottom, in a frame's pixels."""


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Layer(_Part):
    """This records one kernel call, under the user's name for its main layer."""

    name: str
    fused: list[str] = []
    kind: str
    kernel: str
    tuned: bool = False
    binary: bool = False
    precision: str = "float32"
    macs: Count
    weight_bytes: Count
    activation_bytes: Count
    latency_ms: Ms
    flop_predicted_ms: Ms
    """Its MACs would take this long at the board's peak rate for its precision, or for bits at float32's."""
    modelled_ms: Ms | None = None
    """The latency model predicted this time before compiling."""
    instructions: Count | None = None
    traffic_bytes: Count | None = None
    memory_ms: Ms | None = None
    """This part of an estimated time is spent waiting for memory."""


class Conditions(_Part):
    """This is a board's state at one moment. None means that it has no such sensor, not that all is well."""

    temperature_c: float | None = None
    governor: str | None = None
    clock_mhz: float | None = None
    top_clock_mhz: float | None = None
    """The governor may choose no higher clock than this."""
    throttle_word: int | None = None
    """`vcgencmd get_throttled` prints this word."""
    under_voltage: bool | None = None
    thermal_limit: bool | None = None
    """It is true if the kernel holds the clock down to cool the chip."""

    @property
    def clock_follows_load(self) -> bool:
        return self.governor not in (None, "performance", "powersave")


class Estimate(_Part):
    source: str
    error: float | None
    """This is the median relative error of their fit, or None if it was never validated."""
    basis: dict[str, float] = {}
    """It holds the coefficients, the caches' sizes and whether they were warm, if those were recorded."""


class Original(_Part):
    """This describes the dense model that another was compressed from, on the same board and threads."""

    model: str
    macs: Annotated[int, Field(gt=0)]
    latency_ms: Annotated[float, Field(gt=0)]
    conv_macs: Count | None = None
    conv_latency_ms: Ms | None = None
    modelled: bool = False
    """If it is true, the original was not run, and the latency model scaled its time from this run's."""


class Prediction(_Part):
    label: str
    probability: float


class Found(_Part):
    index: Count
    label: str | None = None
    score: float
    """For a segmenter's class, the score is its share of the map."""
    box: Box | None = None
    keypoints: list[tuple[float, float, float]] = []
    """Each is x and y in the frame's pixels, and a score."""

    @property
    def name(self) -> str:
        return f"class {self.index}" if self.label is None else self.label


class Frame(_Part):
    """This records a second run, in which the program was given the picture's own pixels."""

    width: Annotated[int, Field(ge=1, lt=2**31)]
    height: Annotated[int, Field(ge=1, lt=2**31)]
    latency_ms: Ms
    """The time runs from the pixels to the answer."""
    preprocessing_ms: Ms
    answer_ms: Ms
    task: Literal["classify", "detect", "segment"] | None = None
    """It is None if there is no answer, or the weights are random."""
    found: list[Found] = []
    jpeg: Annotated[str, Field(pattern="^[A-Za-z0-9+/=]*$")] = ""
    """This is a small copy of the picture in base64, with a segmenter's map on it."""


class Paced(_Part):
    """This records a further run at a camera's rate, with rests in which a governor lowers the clock."""

    fps: Annotated[int, Field(ge=1)]
    latency_ms: Ms
    """The time runs from the pixels to the answer if the record has a `frame`, and else is the network's."""
    clock_mhz: float | None = None


class RunRecord(_Part):
    version: Literal[1, 2] = 2
    edgepack_version: str = ""
    created: str = ""
    model: str
    random_weights: bool = False
    board: str
    board_description: str = ""
    isa: str = ""
    core: str = ""
    host: str | None = None
    timing: Timing
    threads: Annotated[int, Field(ge=1)]
    cpus: list[int] = []

    latency_ms: Annotated[float, Field(gt=0)]
    """This is the median of `samples_ms`. It runs from the input tensors to the whole outputs."""
    sifts: bool = False
    """It is true if, for a frame's answer, the program skips what cannot become a box."""
    flop_predicted_ms: Ms
    modelled_ms: Ms | None = None
    latency_model: Estimate | None = None
    estimate: Estimate | None = None
    spread_ms: tuple[Ms, Ms] | None = None
    """These are the 10th and 90th percentiles of the samples."""
    samples_ms: list[Ms] = []
    cold_ms: Ms | None = None
    clock_mhz: float | None = None
    """The cores ran at this clock among the samples, going by the time of a fixed loop."""
    paced: Paced | None = None
    instructions: Count | None = None
    traffic_bytes: Count | None = None
    peak_memory_bytes: Count | None = None
    before: Conditions | None = None
    after: Conditions | None = None
    suspect: list[str] = []

    macs: Count
    parameters: Count = 0
    weight_bytes: Count = 0
    input_shapes: list[list[int]] = []
    peak_gmacs: Annotated[float, Field(gt=0)]
    """The cores used peak at this many 10^9 MACs a second, for the layers' mix of precisions."""
    bandwidth_gb_s: Annotated[float, Field(gt=0)]
    """It counts reads and writes together."""

    max_abs_error: Ms
    max_abs_output: Ms = 0
    tolerance: Ms = 0
    predictions: list[Prediction] = []
    frame: Frame | None = None
    losses: tuple[AccuracyLoss, ...] = ()
    """These are what each compression of the model cost, the earliest first."""
    top1: Annotated[float, Field(ge=0, le=1)] | None = None
    method: str | None = None
    """Runs of one method are joined by a line in the figures."""
    original: Original | None = None
    dense_twin: Original | None = None
    """This is the same network with plain layers for its compressed ones. It stands in for `original`."""
    program_sha256: str = ""
    deployed_to: str | None = None
    not_deployed: str | None = None
    layers: Annotated[list[Layer], Field(min_length=1)]

    @property
    def setting(self) -> tuple[str, str, int]:
        return self.board, self.timing, self.threads

    def mismatch(self, other: "RunRecord") -> str | None:
        """Return why the two records' times cannot be compared, or None if they can."""
        if self.setting != other.setting:
            return "they differ in board, threads or kind of time"
        if (self.isa, self.core) != (other.isa, other.core):
            return "they ran on different cores"
        if self.timing != "estimated":
            return None
        ours, theirs = (record.estimate or Estimate(source="", error=None) for record in (self, other))
        if ours.basis.get("method") != theirs.basis.get("method"):
            return "one was estimated by another release's method, and must be deployed again"
        if (self.traffic_bytes is None) != (other.traffic_bytes is None):
            return "cache misses were counted for only one, since the other's QEMU takes no plugin"
        if ours.basis and theirs.basis:
            keys = [key for key in ours.basis | theirs.basis if ours.basis.get(key) != theirs.basis.get(key)]
            return f"their estimates differ in {', '.join(keys)}" if keys else None
        if (ours.source, ours.error, self.peak_gmacs) != (theirs.source, theirs.error, other.peak_gmacs):
            return "their estimates come from different coefficients"
        return None

    def as_original(self) -> Original:
        convolutions = [layer for layer in self.layers if layer.kind == "conv"]
        return Original(
            model=self.model,
            macs=max(self.macs, 1),
            latency_ms=self.latency_ms,
            conv_macs=sum(layer.macs for layer in convolutions),
            conv_latency_ms=sum(layer.latency_ms for layer in convolutions),
        )


Runs = RunRecord | StrPath | Iterable[RunRecord | StrPath]


class SomeRunsFailed(EdgepackError):
    """Some runs failed. The others' records are in `records`, and their report is written."""

    def __init__(self, heading: str, failures: list[str], records: list[RunRecord]) -> None:
        super().__init__("\n".join([f"{heading}:", *failures]))
        self.failures, self.records = failures, records


def records_json(records: Sequence[RunRecord], as_list: bool) -> str:
    data = [record.model_dump(mode="json") for record in records]
    return json.dumps(data if as_list else data[0], indent=2) + "\n"


def record_files(runs: Runs) -> Iterator[RunRecord | Path]:
    """Yield each run as the record that it is, or else as its file, which in a folder is `run.json`."""
    if isinstance(runs, RunRecord):
        yield runs
    elif not isinstance(runs, str) and isinstance(runs, Iterable):
        for run in runs:
            yield from record_files(run)
    else:
        yield Path(runs, "run.json") if Path(runs).is_dir() else Path(runs)


def read_records(runs: Runs) -> list[RunRecord]:
    return [
        record for run in record_files(runs) for record in (_read(run) if isinstance(run, Path) else [run])
    ]


def _read(path: Path) -> list[RunRecord]:
    data = read_json(path, "a run record", _MAX_BYTES)
    entries = data if isinstance(data, list) and data else [data]
    for entry in entries:
        if isinstance(entry, dict) and entry.get("version") not in VERSIONS:
            raise EdgepackError(
                f"{path} is not a run record of version 1 or 2 (its version is {entry.get('version')!r}); "
                "give a run.json from this release of edgepack"
            )
    return [validate(RunRecord, entry, path, "a run record") for entry in entries]


def spread(samples_ms: Sequence[float]) -> tuple[float, float] | None:
    if len(samples_ms) < 2:
        return None
    deciles = statistics.quantiles(samples_ms, n=10, method="inclusive")
    return deciles[0], deciles[-1]


# Bits 0 to 3 of the Pi's throttle word say that this holds now; bits 16 to 19, that it has since boot.
_THROTTLE_BITS = ("under-voltage", "a capped clock", "throttling", "the soft temperature limit")
_HOT_C = 80


def suspicions(samples_ms: Sequence[float], before: Conditions | None, after: Conditions | None) -> list[str]:
    """Return the reasons why these samples may say more about the board's state than about the program."""
    before, after = before or Conditions(), after or Conditions()
    reasons = []
    first, last = before.throttle_word or 0, after.throttle_word or 0
    # A sticky bit that was already set may be days old; one that appeared is ours.
    during = first | last | (last & ~first) >> 16
    if faults := [name for bit, name in enumerate(_THROTTLE_BITS) if during >> bit & 1]:
        reasons.append(f"the firmware reports {' and '.join(faults)} (throttle word {last:#x})")
    elif before.under_voltage or after.under_voltage:
        reasons.append("the supply voltage is too low")
    hottest = max(before.temperature_c or 0, after.temperature_c or 0)
    if before.thermal_limit or after.thermal_limit:
        reasons.append("the kernel held the clock down to cool the chip")
    elif hottest >= _HOT_C:
        reasons.append(f"the chip reached {hottest:.0f} °C, near where it slows down")
    if before.governor != after.governor:
        reasons.append(f"the governor changed from {before.governor} to {after.governor}")

    if len(samples_ms) >= 6 and min(samples_ms) > 0:
        third = len(samples_ms) // 3
        rise = statistics.median(samples_ms[-third:]) / statistics.median(samples_ms[:third]) - 1
        low, high = spread(samples_ms) or (1, 1)
        if rise > 0.1:
            reasons.append(f"the samples rose by {rise:.0%} during the run, as they do when a board heats up")
        elif high > 1.25 * low:
            reasons.append(
                f"the samples range from {low:.3g} to {high:.3g} ms; something else may be running"
            )
    return reasons
