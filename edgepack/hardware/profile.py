"""Board profiles: the facts about a board that compiling and estimating need, read from `targets/`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

Isa = Literal["armv7", "aarch64", "x86_64"]

# These names end up on the command lines of LLVM, Zig and QEMU.
_TOOL_NAME = r"^[a-z][a-z0-9._-]*$"
STRICT = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class Cost(BaseModel):
    """This is what `hardware.timing` needs of a board beyond its core's table."""

    model_config = STRICT

    memory_gb_s: float = Field(gt=0)
    """Lines move between memory and one thread at this rate, read or written."""
    threaded_memory_gain: float = Field(default=1.0, gt=0)
    """All threads together reach this multiple of `memory_gb_s`. It is below 1 where streams interfere."""
    memory_latency_ns: float = Field(ge=0)
    sync_us: float = Field(default=2.0, ge=0)
    """It takes this long to deal a stage to the threads and to learn that they are done."""
    cycle_scale: float = Field(default=1.0, gt=0)
    """Each simulated cycle takes this many real ones: the pipeline's model leaves out some stalls."""
    threaded_cycle_scale: float = Field(default=1.0, gt=0)
    """This further factor applies while threads share a stage, as on a board that throttles."""
    source: str
    error: float | None = Field(default=None, ge=0)
    """This is the fit's median relative error on one thread; it is absent if it was never validated."""
    threaded_error: float | None = Field(default=None, ge=0)


class Profile(BaseModel):
    model_config = STRICT

    version: Literal[2]
    name: str = Field(min_length=1)
    description: str = ""
    isa: Isa
    core: str = Field(pattern=_TOOL_NAME)
    """The core goes by LLVM's name for it."""
    features: tuple[str, ...] = Field(default=(), strict=False)
    """These are LLVM attributes beyond those that the core implies, such as `+dotprod`."""
    cpu_part: int = Field(ge=0, le=0xFFF)
    """This `CPU part` of /proc/cpuinfo picks the cluster; 0 stands for any core."""
    only_model: str | None = None
    """`--board auto` picks this profile only for a board whose device-tree model holds this text."""
    cores: int = Field(ge=1, le=1024)
    clock_ghz: float = Field(gt=0, le=10)
    vector_lanes: Literal[4, 8, 16] = 4
    l1_bytes: int = Field(ge=1 << 10, le=1 << 24)
    l2_bytes: int = Field(ge=1 << 10, le=1 << 30)
    llc_bytes: int = Field(ge=1 << 10, le=1 << 32)
    macs_per_cycle: float = Field(gt=0)
    """This is the peak of one core, in float32."""
    bandwidth_gb_s: float = Field(gt=0)
    """This is memcpy's rate: this much is read and as much written."""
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
        """Return whether the board's programs run on this machine's own cores when no host is given."""
        return self.qemu_cpu is None and self.cpu_part == 0

    def peak_macs_per_ms(self, threads: int) -> float:
        return self.macs_per_cycle * self.clock_ghz * 1e6 * min(threads, self.cores)
