"""Describe a bundle: the folder that `build` writes, with the program `run` and its `bundle.json`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from edgepack.formats.preprocessing import Preprocessing
from edgepack.hardware.cost import Family, Flow, Phase, Work
from edgepack.util.digests import checksum
from edgepack.util.dtype import DTYPES, FLOAT16, FLOAT32
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath
from edgepack.util.validation import read_json, validate

MANIFEST = "bundle.json"
_MAX_MANIFEST_BYTES = 32 << 20
_BEYOND_ANY_CACHE = 1 << 40

DTypeName = Annotated[str, Field(pattern=f"^({'|'.join(DTYPES)})$")]


class KernelInfo(BaseModel):
    """This describes one kernel call of the program."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    layer: str
    """This is the user's name for the main layer that the call computes."""
    fused: list[str]
    kind: Literal["conv", "linear", "pool", "layout", "other"]
    kernel: str
    """A name is like `conv3x3_winograd4_4x16`. Those of the generic rule begin with `generic_`."""
    tuned: bool
    macs: int
    """MACs are counted as the model defines them: before Winograd, and without padding to tiles."""
    binary: bool
    precision: DTypeName = FLOAT32.name
    """The kernel multiplies in this type."""
    weight_bytes: int
    activation_bytes: int
    """It counts the bytes read and those written."""
    work: Work
    """The latency model prices this."""

    @field_validator("work", mode="before")
    @classmethod
    def _with_infinities(cls, work: Any) -> Any:
        """Restore infinities. JSON has none, so a flow that no cache holds is written with `null` bytes."""
        return _null_as_infinity(work)


def _null_as_infinity(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _null_as_infinity(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_null_as_infinity(each) for each in value]
    return math.inf if value is None else value


def with_dtypes(description: Any) -> Any:
    """Return a manifest's dict with float32 for the types of inputs and outputs, if it names none."""
    for side in ("input", "output"):
        if isinstance(description, dict) and isinstance(shapes := description.get(f"{side}_shapes"), list):
            description = {f"{side}_dtypes": [FLOAT32.name] * len(shapes)} | description
    return description


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[2] = 2
    model: str
    random_weights: bool
    board: str
    isa: str
    core: str
    input_shapes: list[list[int]]
    output_shapes: list[list[int]]
    input_dtypes: list[DTypeName]
    output_dtypes: list[DTypeName]
    preprocessing: Preprocessing | None = None
    takes_frames: bool = False
    """It is true if the program does the preprocessing itself."""
    task: Literal["classify", "detect", "segment"] | None = None
    """A program that takes frames answers with classes, boxes or a map, as this says."""
    sifts: bool = False
    """It is true if, for an answer alone, the program skips what cannot become a box."""
    macs: int
    parameters: int
    weight_bytes: int
    """The weights are counted as packed for the kernels."""
    working_bytes: int
    """It counts the arena and the scratch of every thread."""
    traced: bool
    """It is true if checking the program needs its `--trace`, as for a binary network."""
    sha256: str
    library: Annotated[str, Field(pattern=r"^libedgepack_\w+\.so$")] | None = None
    companions: dict[str, str] = {}
    """It maps the library's header, wrapper and server to their checksums."""
    kernels: list[KernelInfo]

    _typed = model_validator(mode="before")(with_dtypes)

    @property
    def in_halves(self) -> bool:
        """Return whether the program computes in float16, and does not only store weights in it."""
        return any(kernel.precision == FLOAT16.name for kernel in self.kernels)


@dataclass(frozen=True)
class Bundle:
    directory: Path
    manifest: Manifest
    max_abs_error: float | None = None
    """This is the largest difference from PyTorch's output, if the build was checked just now."""

    @property
    def program(self) -> Path:
        return self.directory / "run"


class _Work1(BaseModel):
    """Version 1 stored only a kernel's totals."""

    counts: dict[Family, float]
    streamed_bytes: float = 0
    written_bytes: float = 0
    weight_bytes: float = 0
    scratch_bytes: float = 0
    spilled_bytes: float = 0
    l1_spilled_bytes: float = 0
    span: float = Field(default=1, gt=0)

    def upgraded(self) -> Work:
        footprint = self.streamed_bytes + self.weight_bytes + self.scratch_bytes
        flows = (
            Flow("passed", False, self.streamed_bytes - self.written_bytes, footprint),
            Flow("passed", True, self.written_bytes, footprint),
            Flow("weights", False, self.weight_bytes, footprint),
            Flow("own", False, self.l1_spilled_bytes, 0, self.scratch_bytes),
            Flow("own", False, self.spilled_bytes, _BEYOND_ANY_CACHE),
        )
        return Work((Phase(self.counts, 1 / self.span, flows),))


class _Kernel1(BaseModel):
    model_config = ConfigDict(extra="allow")

    work: _Work1


class _Manifest1(BaseModel):
    kernels: list[_Kernel1]


def read_manifest(directory: StrPath) -> Manifest:
    path, what = Path(directory) / MANIFEST, "a bundle's description"
    content = read_json(path, what, _MAX_MANIFEST_BYTES)
    if isinstance(content, dict) and content.get("version") == 1:
        old = validate(_Manifest1, content, path, what).kernels
        content |= {"version": 2, "kernels": [dict(each) | {"work": each.work.upgraded()} for each in old]}
    return validate(Manifest, content, path, what)


def open_bundle(directory: StrPath) -> Bundle:
    """Return the bundle in a folder. Raise unless its program is the one that was built."""
    bundle = Bundle(Path(directory), read_manifest(directory))
    if not bundle.program.is_file() or checksum(bundle.program) != bundle.manifest.sha256:
        raise EdgepackError(
            f"{bundle.program} is missing, or its checksum is not the one in {MANIFEST}; build it again"
        )
    return bundle
