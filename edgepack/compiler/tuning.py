"""Tuning records: the best schedule found for each kernel shape, in one JSON file for each kind of core."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from edgepack.formats.project import tuning_folder
from edgepack.hardware.core import Core, Pair
from edgepack.kernels.schedules import Algorithm, Chain, Schedule, default_schedule, is_valid
from edgepack.util.files import shipped_dir, write_atomic
from edgepack.util.validation import read_json, validate

_MAX_BYTES = 16 << 20


class _Outcome(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    timing: Literal["measured", "estimated"]
    """The schedule was chosen by the clock of real cores, or by counts under QEMU."""
    gain: float
    """This is the default schedule's time over this one's."""
    setting: str = ""
    """This is a digest of the board's caches and cores, and of the threads and trials of the tuning."""


class Record(_Outcome):
    schedule: Schedule | None = None
    """This is None where the default won, since a later release may have a better default."""


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[2]
    records: dict[str, Record]


class _Record1(_Outcome):
    winograd: tuple[Pair | None, ...]
    rows: int
    tiles: tuple[Pair | None, ...]

    def upgraded(self, key: str) -> Record:
        plain = [
            "depthwise" if re.search(r"(?<!\d)(\d+)/\d+>\1 .* g\1$", conv) else "direct"
            for conv in key.split(" + ")
        ]
        algorithms = tuple(
            Algorithm("winograd", outputs) if outputs else Algorithm(family)
            for family, outputs in zip(plain, self.winograd, strict=False)
        )
        schedule = Schedule(algorithms, self.rows, self.tiles) if self.gain > 1 else None
        return Record(schedule=schedule, timing=self.timing, gain=self.gain, setting=self.setting)


class _File1(BaseModel):
    records: dict[str, _Record1]


def records_path(folder: Path, core: Core) -> Path:
    return folder / f"{core.isa}-{core.name}.json"


def read_records(folder: Path, core: Core) -> dict[str, Record]:
    path, what = records_path(folder, core), "a tuning file"
    if not path.exists():
        return {}
    content = read_json(path, what, _MAX_BYTES)
    if isinstance(content, dict) and content.get("version") == 1:
        old = validate(_File1, content, path, what).records
        return {f"float32 {key}": record.upgraded(key) for key, record in old.items()}
    return validate(_File, content, path, what).records


def write_records(folder: Path, core: Core, records: dict[str, Record]) -> None:
    """Write one record a line, in order, so that a change reads well in a diff."""
    lines = [
        f"{json.dumps(key)}: {each.model_dump_json(exclude_defaults=True)}"
        for key, each in sorted(records.items())
    ]
    write_atomic(records_path(folder, core), '{"version": 2, "records": {\n' + ",\n".join(lines) + "\n}}\n")


@dataclass(frozen=True)
class Tuning:
    """Calling this gives a chain's recorded schedule, if it has one that these kernels can run."""

    core: Core
    records: dict[str, Record]

    @classmethod
    def load(cls, core: Core) -> "Tuning":
        """Load the project's records, over those shipped for all cores of an uncalibrated board."""
        is_usual = core.count == core.costs.profile.cores and not core.costs.scales
        shipped = read_records(shipped_dir("tuning"), core) if is_usual else {}
        return cls(core, shipped | read_records(tuning_folder(), core))

    def __call__(self, chain: Chain) -> Schedule | None:
        record = self.records.get(chain.key)
        if record is None:
            return None
        schedule = record.schedule or default_schedule(self.core, chain)
        return schedule if is_valid(self.core, chain, schedule) else None
