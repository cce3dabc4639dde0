"""Board profiles: the facts about a board that compiling and estimating need, read from `targets/`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

Isa = Literal["armv7", "aarch64", "x86_64"]

# These names end up on the command lines of LLVM, Zig and QEMU.
_TOOL_NAME = r"^[a-z][a-z0-9._-]*$"
STRICT = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class Cost(BaseModel):
    """What `hardware.timing` needs of a board beyond its core's table."""

    model_config = STRICT

    memory_gb_s: float = Field(gt=0)
    """The rate at which lines move between memory and one thread, read or written."""
    threaded_memory_gain: float = Field(default=1.0, gt=0)
    """The rate for all threads together, as a multiple of that. Below 1 where their streams interfere."""
    memory_latency_ns: float = Field(ge=0)
    sync_us: float = Field(default=2.0, ge=0)
    """What it costs to deal a stage to the threads and to learn that they are done."""
    cycle_scale: float = Field(default=1.0, gt=0)
    """Real cycles for each one simulated: the pipeline's model leaves out some stalls."""
    threaded_cycle_scale: float = Field(default=1.0, gt=0)
    """A further factor while threads share a stage, as on a board that throttles."""
    source: str
    error: float | None = Field(default=None, ge=0)
    """The median relative error of the fit on one thread; absent if it was never validated."""
    threaded_error: float | None = Field(default=None, ge=0)


class Profile(BaseModel):
    model_config = STRICT

    version: Literal[2]
    name: str = Field(min_length=1)
    description: str = ""
    isa: Isa
    core: str = Field(pattern=_TOOL_NAME)
    """LLVM's name for it."""
    features: tuple[str, ...] = Field(default=(), strict=False)
    """LLVM attributes beyond those that the core implies, such as `+dotprod`."""
    cpu_part: int = Field(ge=0, le=0xFFF)
    """The `CPU part` of /proc/cpuinfo that picks the cluster; 0 for any core."""
    only_model: str | None = None
    """`--board auto` picks this profile only for a board whose device-tree model holds this text."""
    cores: int = Field(ge=1, le=1024)
    clock_ghz: float = Field(gt=0, le=10)
    vector_lanes: Literal[4, 8, 16] = 4
    l1_bytes: int = Field(ge=1 << 10, le=1 << 24)
    l2_bytes: int = Field(ge=1 << 10, le=1 << 30)
    llc_bytes: int = Field(ge=1 << 10, le=1 << 32)
    macs_per_cycle: float = Field(gt=0)
    """Of one core, in fp32."""
    bandwidth_gb_s: float = Field(gt=0)
    """Of memcpy: this much is read and as much written."""
    memory_bytes: int = Field(ge=1 << 20)
    qemu_cpu: str | None = Field(default=None, pattern=_TOOL_NAME)
    cost: Cost

    @field_validator("features")
    @classmethod
    def _signed(cls, features: tuple[str, ...]) -> tuple[str, ...]:
        if not all(feature.startswith(("+", "-")) for feature in features):
            raise ValueError("each feature begins with + or -")
        return features

    @property
    def is_native(self) -> bool:
        """Whether its programs run on this machine's own cores when no host is given."""
        return self.qemu_cpu is None and self.cpu_part == 0

    def peak_macs_per_ms(self, threads: int) -> float:
        return self.macs_per_cycle * self.clock_ghz * 1e6 * min(threads, self.cores)
