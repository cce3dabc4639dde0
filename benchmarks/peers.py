"""ncnn and ONNX Runtime, installed into edgepack's cache folder, and run on the host or under QEMU."""

import json
import os
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.sysroot import board_prefix, call, debian_root, made_once
from edgepack.boards import counting
from edgepack.boards.qemu import find_qemu
from edgepack.boards.runner import Counts
from edgepack.hardware.profile import Profile
from edgepack.util.errors import EdgepackError

VERSIONS = {"ncnn": "1.0.20261020", "onnxruntime": "1.32.0"}
DRIVER = Path(__file__).with_name("peer_driver.py")

_MACHINES = {"aarch64": "aarch64", "armv7": "armv7l"}
_ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}


@dataclass(frozen=True)
class Task:
    peer: str
    model: str
    weights: str | None
    """ncnn's .bin file; None for zeros."""
    input: str
    """A file of raw float32 values."""
    shape: tuple[int, ...]
    output: str | None = None
    threads: int = 1
    fp16: bool = False
    warmup: int = 1


def peers_for(isa: str) -> list[str]:
    """ONNX Runtime has no ARMv7 wheel."""
    return ["ncnn"] if isa == "armv7" else list(VERSIONS)


def _install(folder: Path, *arguments: str) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    call(*pip, "--no-deps", "--target", folder, *arguments)


def _pins(isa: str) -> list[str]:
    return [f"{peer}=={VERSIONS[peer]}" for peer in peers_for(isa)]


def host_packages() -> Path:
    """The peers and their converters, for this Python. They find NumPy and PyTorch in its environment."""
    packages = [*_pins("host"), "pnnx", "onnx", "protobuf"]
    name = "-".join(["host", sys.implementation.cache_tag, *VERSIONS.values()])
    return made_once(name, lambda folder: _install(folder, *packages))


def _arm_python(isa: str) -> Path:
    return (debian_root(isa) / "usr/bin/python3").resolve()


def _arm_packages(isa: str) -> Path:
    python = _arm_python(isa).name.removeprefix("python")
    tags = [f"manylinux_2_{minor}_{_MACHINES[isa]}" for minor in range(17, 37)]
    options = [f"--python-version={python}", *(f"--platform={tag}" for tag in tags)]
    packages = _pins(isa) + ["numpy"] * (isa == "aarch64")
    name = "-".join([isa, python, *VERSIONS.values()])
    return made_once(name, lambda folder: _install(folder, *options, *packages))


def count(task: Task, profile: Profile) -> Counts:
    """One inference under QEMU."""
    qemu = find_qemu(profile)
    if not counting.takes_plugin(qemu[0], profile.isa):
        raise EdgepackError(
            "counting the peers needs a QEMU that takes edgepack's plugin, such as Debian 12's"
        )
    marks = [counting.MARK_START, counting.MARK_BOUNDARY, counting.MARK_STOP]
    environment = _ENVIRONMENT | {"PYTHONPATH": str(_arm_packages(profile.isa)), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as prefix, counting.by_plugin(profile) as tally:
        board_prefix(profile, Path(prefix))
        python = [
            str(_arm_python(profile.isa)),
            "-S",
            str(DRIVER),
            json.dumps(asdict(task) | {"marks": marks}),
        ]
        call(*qemu, "-L", prefix, *tally.options, *python, env=environment)
    return tally.intervals()[0]


def time_on_host(task: Task, warmup: int, runs: int) -> list[float]:
    """Milliseconds of each inference, in a process of its own: no idle threads outlive it."""
    environment = {**os.environ, **_ENVIRONMENT, "PYTHONPATH": str(host_packages())}
    environment["OMP_NUM_THREADS"] = str(task.threads)
    request = json.dumps(asdict(task) | {"marks": None, "warmup": warmup, "runs": runs})
    return json.loads(call(sys.executable, DRIVER, request, env=environment))
