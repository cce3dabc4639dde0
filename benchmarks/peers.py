"""The engines that edgepack is compared with, installed into its cache folder, and run here or under QEMU."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np

from benchmarks.in_turn import openmp_options
from benchmarks.sysroot import (
    board_prefix,
    call,
    cpu_files,
    debian_root,
    kept,
    kept_at,
    made_once,
    remembered,
)
from edgepack.boards import counting
from edgepack.boards.emulator import find_qemu
from edgepack.hardware.profile import Profile
from edgepack.hardware.timing import Usage
from edgepack.runtime import zig
from edgepack.util.digests import checksum, digest, sources_digest
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, write_atomic

Precision = Literal["fp32", "fp16", "int8"]

VERSIONS = {
    "ncnn": "1.0.20261020",
    "onnxruntime": "1.32.0",
    "ai-edge-litert": "2.4.1",
    "tflite-runtime": "2.14.0",
    "mnn": "3.6.1",
    "pnnx": "20261020",
}
DRIVER = Path(__file__).with_name("peer_driver.py")

_MACHINES = {"aarch64": "aarch64", "armv7": "armv7l"}
_ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}


@dataclass(frozen=True)
class Task:
    peer: str
    model: str
    weights: str | None
    """The second file of ncnn or XNNPACK. ncnn takes None for zeros."""
    input: str
    """A file of raw float32 values."""
    shape: tuple[int, ...]
    threads: int = 1
    precision: Precision = "fp32"
    warmup: int = 1
    version: str | None = None
    """Under QEMU, another release of the peer's wheel."""


@dataclass(frozen=True)
class Report:
    outputs: np.ndarray
    """All of them, one after another."""
    samples_ms: list[float] = field(default_factory=list)
    outside_xnnpack: bool = False
    """Whether LiteRT ran any of the graph with its own kernels."""


def entrants(profile: Profile) -> list[tuple[str, Precision]]:
    """For ARMv7, ONNX Runtime and MNN have no wheel, and LiteRT's lacks XNNPACK, so Debian's also runs."""
    peers = ["ncnn", "litert", *(["xnnpack"] if profile.isa == "armv7" else ["onnxruntime", "mnn"])]
    precisions: list[Precision] = ["fp32", "int8"]
    if profile.isa == "aarch64" and profile.core == "cortex-a76":
        precisions.insert(1, "fp16")
    pairs = [(peer, precision) for precision in precisions for peer in peers]
    return [pair for pair in pairs if pair != ("onnxruntime", "fp16")]


def _installed(name: str, *arguments: str) -> Path:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    return made_once(
        f"{name}-{digest(*arguments)}", lambda folder: call(*pip, "--no-deps", "--target", folder, *arguments)
    )


def host_packages() -> Path:
    """The peers and their converters, for this Python. They find NumPy and PyTorch in its environment."""
    pins = [f"{name}=={version}" for name, version in VERSIONS.items() if name != "tflite-runtime"]
    return _installed(f"host-{sys.implementation.cache_tag}", *pins, "onnx", "protobuf", "flatbuffers")


def import_peer(name: str) -> ModuleType:
    if (packages := str(host_packages())) not in sys.path:
        sys.path.append(packages)
    return import_module(name)


def arm_python(isa: str) -> Path:
    return (debian_root(isa) / "usr/bin/python3").resolve()


def arm_paths(task: Task, isa: str) -> list[Path]:
    """Where the emulated Python finds the peer and NumPy."""
    debian = debian_root(isa) / "usr/lib/python3/dist-packages"
    if task.peer == "xnnpack":
        return [debian]
    litert = "tflite-runtime" if isa == "armv7" else "ai-edge-litert"
    wheel = litert if task.peer == "litert" else task.peer
    tags = [f"--platform=manylinux_2_{minor}_{_MACHINES[isa]}" for minor in range(17, 37)]
    python = f"--python-version={arm_python(isa).name.removeprefix('python')}"
    return [
        _installed(f"{isa}-{wheel}", python, *tags, f"{wheel}=={task.version or VERSIONS[wheel]}"),
        debian,
    ]


def environment_of(task: Task) -> dict[str, str]:
    return _ENVIRONMENT | {"OMP_NUM_THREADS": str(task.threads)}


def request_of(task: Task, output: str, **settings: object) -> str:
    """The driver's argument."""
    return json.dumps(asdict(task) | {"marks": None, "runs": 1, "cpus": None, "output": output} | settings)


def report_in(printed: str) -> dict[str, Any]:
    """The driver's report, from among what its peer prints."""
    return json.loads(next(line for line in printed.splitlines() if line.startswith("{")))


def _drive(python: Sequence[StrPath], task: Task, environment: dict[str, str], **settings: object) -> Report:
    with tempfile.NamedTemporaryFile() as output:
        request = request_of(task, output.name, **settings)
        printed = call(*python, DRIVER, request, env=environment | environment_of(task))
        return Report(np.fromfile(output.name, "f4"), **report_in(printed))


def emulate(task: Task, profile: Profile, options: Sequence[str] = ()) -> Report:
    """The warm-up and one marked inference, under QEMU with these options."""
    marks = [counting.MARK_START, counting.MARK_BOUNDARY, counting.MARK_STOP]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, arm_paths(task, profile.isa)))}
    with tempfile.TemporaryDirectory() as prefix:
        board_prefix(profile, Path(prefix))
        python = [*find_qemu(profile), "-L", prefix, *options, arm_python(profile.isa), "-S"]
        return _drive(python, task, environment, marks=marks)


def run_key(task: Task, profile: Profile | None) -> str:
    """Of all that decides which instructions the peer runs, on the emulated board or else on this machine."""
    files = [name and checksum(Path(name)) for name in (task.model, task.weights, task.input, str(DRIVER))]
    settings = replace(task, model="", weights=None, input="")
    if profile is None:
        return digest(files, settings, host_packages().name)
    packages = [path.relative_to(debian_root(profile.isa).parent) for path in arm_paths(task, profile.isa)]
    return digest(files, settings, packages, _ENVIRONMENT, profile.qemu_cpu, cpu_files(profile))


def plugin_key(profile: Profile) -> str:
    """Of all that decides what the plugin prints of a program's run. No timing does."""
    sources = [sources_digest(zig.RUNTIME, pattern) for pattern in ("qemu_*", "marks.h")]
    return digest(sources, counting.memory_arguments(profile))


def _is_in_turn(task: Task) -> bool:
    return task.peer == "ncnn" and task.threads > 1


def _is_cold(task: Task, profile: Profile) -> bool:
    return Path(task.weights or task.model).stat().st_size > counting.FLUSHES * profile.llc_bytes


def _count_key(task: Task, profile: Profile) -> str:
    preloaded = _is_in_turn(task) and checksum(DRIVER.with_name("openmp_in_turn.c"))
    return digest(run_key(task, profile), plugin_key(profile), preloaded, _is_cold(task, profile))


def was_tried(task: Task, profile: Profile) -> bool:
    """Whether the cache has the task's count, or how its last count failed."""
    key = _count_key(task, profile)
    return any(kept_at(f"{kind}-{key}").exists() for kind in ("counts", "failure"))


def count(task: Task, profile: Profile, retry: bool = True) -> Usage:
    """One inference under QEMU, or from the cache. Without `retry`, a count that failed before fails at once.

    ncnn's threads have fixed shares, which are counted in turn like edgepack's. The other peers' threads
    steal work from each other, so they really run, in step.
    """
    in_turn, cold, key = _is_in_turn(task), _is_cold(task, profile), _count_key(task, profile)

    def text() -> str:
        if not retry and (failure := kept(f"failure-{key}")):
            raise EdgepackError(failure)
        with counting.counted(profile, dry=True, cold=cold, turns=task.threads > 1 and not in_turn) as tally:
            try:
                emulate(task, profile, [*tally.options, *(openmp_options(profile) if in_turn else [])])
            except EdgepackError as error:
                write_atomic(kept_at(f"failure-{key}"), str(error))
                raise
        return tally.text

    return counting.read_calls(remembered(f"counts-{key}", text), profile)[0]


def time_on_host(task: Task, warmup: int, runs: int) -> Report:
    """In a process of its own: no idle threads outlive it."""
    environment = {**os.environ, "PYTHONPATH": str(host_packages())}
    return _drive([sys.executable], task, environment, warmup=warmup, runs=runs)
