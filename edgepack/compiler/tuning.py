"""Tuning records: the best schedule found for each kernel shape, in one JSON file for each kind of core."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tvm
from pydantic import BaseModel, ConfigDict

from edgepack.formats.project import tuning_folder
from edgepack.hardware.core import Core, Pair
from edgepack.kernels.schedules import Chain, Schedule, is_valid
from edgepack.util.files import shipped_dir, write_atomic
from edgepack.util.validation import read_json, validate

_MAX_BYTES = 16 << 20


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    winograd: tuple[Pair | None, ...]
    rows: int
    tiles: tuple[Pair | None, ...]
    timing: Literal["measured", "estimated"]
    """What chose it: the clock of real cores, or counts under QEMU."""
    gain: float
    """The default schedule's time over this one's."""
    setting: str = ""
    """A digest of the board's caches and cores, and of the threads and the trials that it was tuned with."""

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.winograd, self.rows, self.tiles)


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1]
    target: str
    tvm: str
    records: dict[str, Record]


def target_name(core: Core) -> str:
    return f"{core.isa}-{core.name}"


def records_path(folder: Path, core: Core) -> Path:
    return folder / f"{target_name(core)}.json"


def read_records(folder: Path, core: Core) -> dict[str, Record]:
    path, what = records_path(folder, core), "a tuning file"
    if not path.exists():
        return {}
    return validate(_File, read_json(path, what, _MAX_BYTES), path, what).records


def write_records(folder: Path, core: Core, records: dict[str, Record]) -> None:
    """One record a line, in order, so that a change reads well in a diff."""
    head = json.dumps({"version": 1, "target": target_name(core), "tvm": tvm.__version__})
    lines = [
        f"{json.dumps(key)}: {each.model_dump_json(exclude_defaults=True)}"
        for key, each in sorted(records.items())
    ]
    write_atomic(records_path(folder, core), head[:-1] + ', "records": {\n' + ",\n".join(lines) + "\n}}\n")


@dataclass(frozen=True)
class Tuning:
    """Gives a chain's recorded schedule, if it has one that these kernels can run."""

    core: Core
    records: dict[str, Record]

    @classmethod
    def load(cls, core: Core) -> "Tuning":
        """The shipped records, and over them the project's own."""
        return cls(core, read_records(shipped_dir("tuning"), core) | read_records(tuning_folder(), core))

    def __call__(self, chain: Chain) -> Schedule | None:
        record = self.records.get(chain.key)
        return record.schedule if record and is_valid(self.core, chain, record.schedule) else None
