"""A bundle: the folder that `build` writes, with the program `run` and its description `bundle.json`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from edgepack.formats.preprocessing import Preprocessing
from edgepack.hardware.cost import Work
from edgepack.util.digests import checksum
from edgepack.util.dtype import DTYPES, FLOAT32
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath
from edgepack.util.validation import load_json

MANIFEST = "bundle.json"
_MAX_MANIFEST_BYTES = 32 << 20

DTypeName = Annotated[str, Field(pattern=f"^({'|'.join(DTYPES)})$")]


class KernelInfo(BaseModel):
    """One call of the program, in the order of execution."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    layer: str
    """The user's name for the main layer in it."""
    fused: list[str]
    """The other layers that it computes."""
    kind: Literal["conv", "linear", "pool", "layout", "other"]
    kernel: str
    """Such as `conv3x3_winograd4_4x16`. Those of the generic rule begin with `generic_`."""
    tuned: bool
    macs: int
    """As the model defines them: before Winograd, and without padding to tiles."""
    binary: bool
    weight_bytes: int
    activation_bytes: int
    """Read and written."""
    work: Work
    """What the latency model prices."""


def with_dtypes(description: Any) -> Any:
    """One that names no types is of float32 throughout."""
    for side in ("input", "output"):
        if isinstance(description, dict) and isinstance(shapes := description.get(f"{side}_shapes"), list):
            description = {f"{side}_dtypes": [FLOAT32.name] * len(shapes)} | description
    return description


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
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
    """How the caller is to turn a picture into the input."""
    macs: int
    parameters: int
    weight_bytes: int
    """As packed for the kernels."""
    working_bytes: int
    """The arena and the scratch of every thread."""
    traced: bool
    """Whether checking it needs the program's `--trace`, as a binary network does."""
    sha256: str
    """Of `run`."""
    companions: dict[str, str] = {}
    """The checksums of the library's header and wrapper."""
    kernels: list[KernelInfo]

    _typed = model_validator(mode="before")(with_dtypes)


@dataclass(frozen=True)
class Bundle:
    directory: Path
    manifest: Manifest
    max_abs_error: float | None = None
    """From PyTorch's output, if this build was checked just now."""

    @property
    def program(self) -> Path:
        return self.directory / "run"


def read_manifest(directory: StrPath) -> Manifest:
    return load_json(Manifest, Path(directory) / MANIFEST, "a bundle's description", _MAX_MANIFEST_BYTES)


def open_bundle(directory: StrPath) -> Bundle:
    """The bundle in a folder, once its program is found to be the one that was built."""
    bundle = Bundle(Path(directory), read_manifest(directory))
    if not bundle.program.is_file() or checksum(bundle.program) != bundle.manifest.sha256:
        raise EdgepackError(
            f"{bundle.program} is missing, or its checksum is not the one in {MANIFEST}; build it again"
        )
    return bundle
