"""Define what the three ways to run a program share: the protocol, job, result and command line."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Protocol

import numpy as np
from pydantic import BaseModel, ValidationError

from edgepack.formats.bundle import Bundle
from edgepack.formats.record import Conditions, Timing
from edgepack.hardware.profile import Profile
from edgepack.hardware.timing import Usage
from edgepack.util.dtype import DTYPES, FLOAT32, DType
from edgepack.util.errors import EdgepackError

TRACE_FILE = "trace.bin"
DEADLINE_STATUS = 124

_STATUS_CAUSES = {
    DEADLINE_STATUS: "it passed its deadline; ask for fewer runs or allow more time",
    126: "it may not be executed there; the directory may be mounted noexec, or the program built for "
    "another architecture",
    127: "it was not found; build and deploy it again",
    132: "it met an instruction that this core lacks (SIGILL); build for the board that runs it",
    135: "it made a bad memory access (SIGBUS); the program may be damaged, so build it again",
    137: "it was killed (SIGKILL), most often for lack of memory; free some, or use a smaller model",
    139: "it crashed (SIGSEGV); the program may be damaged, so build it again",
}


@dataclass(frozen=True)
class Job:
    program: Path
    inputs: list[np.ndarray]
    """Each may hold k times the model's first dimension: the outputs are then those of k inferences."""
    output_count: int = 1
    threads: int | None = None
    """None means every core of the board's cluster."""
    runs: int = 1
    """This many inferences are timed. With 0, only outputs are wanted, and nothing is timed or counted."""
    warmup: int = 1
    """This many inferences come first, and more if a governor needs them. The very first is the cold one."""
    trace: bool = False
    deadline_s: int = 3600
    """The program ends itself after this long, even if its connection is gone."""
    input_dtypes: Sequence[DType] = ()
    """The program takes these types, or float32 throughout if there are none. Nothing is converted."""
    fps: int | None = None
    """This many inferences begin each second. With None, one follows straight after another."""

    def __post_init__(self) -> None:
        wanted = self.input_dtypes or [FLOAT32] * len(self.inputs)
        for index, (array, dtype) in enumerate(zip(self.inputs, wanted, strict=False)):
            if array.dtype != dtype.array:
                raise EdgepackError(
                    f"input {index} holds {array.dtype} values, and the program takes {dtype.name}; "
                    "prepare them as the model expects"
                )

    @classmethod
    def of(cls, bundle: Bundle, inputs: list[np.ndarray], **settings: Any) -> "Job":
        """Return a job for a bundle's program, with the trace if checking it needs one."""
        manifest = bundle.manifest
        dtypes = [DTYPES[name] for name in manifest.input_dtypes]
        settings = {"trace": manifest.traced} | settings
        return cls(bundle.program, inputs, len(manifest.output_shapes), input_dtypes=dtypes, **settings)


@dataclass(frozen=True)
class Counts:
    """This is the work of one kernel call on all its threads, as counted under QEMU."""

    instructions: int
    traffic_bytes: int | None = None
    """It counts last-level cache misses and write-backs, and is None if the cache was not simulated."""
    usage: Usage = field(default=Usage(()), repr=False)
    """This holds all that was counted, thread by thread. `hardware.timing.price` turns it into time."""


@dataclass(frozen=True)
class Result:
    outputs: list[np.ndarray]
    trace: bytes | None
    timing: Timing
    samples_ms: list[float]
    """Each sample is a whole inference. An estimated run has one."""
    cold_ms: float | None
    kernel_ms: list[float]
    """Each call has the median of runs made apart from the samples, or its estimate."""
    kernel_counts: list[Counts] | None
    threads: int
    peak_memory_bytes: int | None
    cpus: list[int] = field(default_factory=list)
    """The threads were allowed on these CPUs. There are none under `qemu-user`."""
    basis: dict[str, float] = field(default_factory=dict)
    """An estimate's time depends on these numbers, besides the counts."""
    answer: dict[str, Any] | None = None
    """There is an answer only if the input was pixels."""
    clock_mhz: float | None = None
    """Real cores ran at this clock among the timed inferences. An earlier release's program gives None."""


class Runner(Protocol):
    """A runner is a place where programs run: this machine, QEMU, or a board over SSH."""

    profile: Profile
    """Programs for this runner are built for this profile."""
    timing: Timing

    @property
    def host(self) -> str | None:
        return None

    @property
    def cores(self) -> int:
        return self.profile.cores

    def run(self, job: Job) -> Result: ...

    def machine(self) -> object:
        """Return what the runner's times depend on besides the profile, for the keys of stored results."""

    def conditions(self) -> Conditions | None:
        """Return the board's present state, or None if there is no hardware to ask."""
        return None

    def reserve(self, program: Path, memory_bytes: int) -> AbstractContextManager[object]:
        """Make ready for a timed run, which no other disturbs until the block ends."""
        if memory_bytes > self.profile.memory_bytes:
            raise EdgepackError(
                f"the model needs about {memory_bytes >> 20} MiB of memory, and {self.profile.name} has "
                f"{self.profile.memory_bytes >> 20} MiB; compress the model, or use a smaller input"
            )
        return nullcontext()


class _Printed(BaseModel):
    version: Literal[1]
    threads: int
    cpus: list[int]
    cold_ms: float
    samples_ms: list[float]
    kernel_ms: list[float]
    peak_memory_bytes: int | None
    answer: dict[str, Any] | None = None
    clock_mhz: float | None = None


def input_files(job: Job) -> list[str]:
    return [f"input{index}.npy" for index in range(len(job.inputs))]


def output_files(job: Job) -> list[str]:
    """Return the files that the program leaves in its working folder: the outputs, then any trace."""
    return [f"output{index}.npy" for index in range(job.output_count)] + ([TRACE_FILE] if job.trace else [])


def write_inputs(job: Job, folder: Path) -> None:
    for name, array in zip(input_files(job), job.inputs, strict=True):
        np.save(folder / name, np.ascontiguousarray(array))


def arguments(job: Job, folder: str = ".", *, profile_runs: int | None = None) -> list[str]:
    """Return the program's arguments, unquoted, for `input_files` and `output_files` in `folder`."""
    options: list[tuple[str, object]] = [
        ("--input", PurePosixPath(folder, name)) for name in input_files(job)
    ]
    for name in output_files(job):
        options.append(("--trace" if name == TRACE_FILE else "--output", PurePosixPath(folder, name)))
    options += [
        ("--runs", job.runs),
        ("--warmup", job.warmup),
        ("--profile", job.runs if profile_runs is None else profile_runs),
        ("--deadline", job.deadline_s),
    ]
    options += [each for each in (("--threads", job.threads), ("--fps", job.fps)) if each[1] is not None]
    return [str(part) for option in options for part in option]


def read_result(job: Job, stdout: str | bytes, folder: Path, timing: Timing) -> Result:
    """Return the result of a program that printed `stdout`, and whose `output_files` are now in `folder`."""
    try:
        # The last line, since a login script on a board may print before the program does.
        printed = _Printed.model_validate_json((stdout.strip().splitlines() or [""])[-1])
    except ValidationError as error:
        raise EdgepackError(
            f"the program printed {stdout[-200:]!r} instead of its timings; build it again"
        ) from error
    try:
        outputs = [np.load(folder / name) for name in output_files(job)[: job.output_count]]
        trace = (folder / TRACE_FILE).read_bytes() if job.trace else None
    except (OSError, ValueError, EOFError) as error:
        raise EdgepackError(f"cannot read the program's output: {error}; run it again") from error
    return Result(
        outputs=outputs,
        trace=trace,
        timing=timing,
        kernel_counts=None,
        **printed.model_dump(exclude={"version"} if timing == "measured" else {"version", "clock_mhz"}),
    )


def check_status(status: int, stderr: str, where: str, command: str = "") -> None:
    """Raise an error that explains a `status` other than 0, be it a shell's 128 + signal or -signal."""
    if status == 0:
        return
    status = 128 - status if status < 0 else status
    lines = [f"the program failed {where} with status {status}"]
    if status in _STATUS_CAUSES:
        lines[0] += f": {_STATUS_CAUSES[status]}"
    if stderr.strip():
        lines.append(stderr.strip()[-2000:])
    if command:
        lines.append(f"command: {command}")
    raise EdgepackError("\n".join(lines))
