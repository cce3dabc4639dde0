"""Times that others have published for ncnn and XNNPACK on real boards, and the same runs counted under QEMU.

`more_times.csv` adds to ncnn's fp32 table: int8 rows of the same README; the ODROID-XU4's Cortex-A15s, from
Tencent/ncnn#4175; and XNNPACK's MobileNets, from its README at fd2d933 and (one thread) google/XNNPACK#970.
The rows for LiteRT are Arm's times of ExecuTorch, which runs the same XNNPACK; their threads are inferred.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import peers
from benchmarks.convert import convert
from benchmarks.ncnn_int8 import int8_param
from benchmarks.workloads import MOBILENET_V1, WORKLOADS
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.profile import Profile
from edgepack.hardware.timing import Usage
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import track


@dataclass(frozen=True)
class Board:
    profile: str
    """The one that emulates it."""
    ghz: float
    ncnn: str = "1.0.20250428"
    """The wheel nearest to the date of its times. PyPI has none older than this for ARMv7."""

    def emulated(self, suffix: str = "") -> Profile:
        return load_profile(self.profile + suffix).model_copy(update={"clock_ghz": self.ghz})


BOARDS = {
    "Raspberry Pi 2": Board("pi2", 0.9),
    "Banana Pi M2 Zero": Board("pi2", 1.2),
    "ODROID-XU4": Board("odroid", 2.0),
    "Raspberry Pi Zero 2 W": Board("pi-zero2-32bit", 1.0),
    "Raspberry Pi 3B+": Board("pi3", 1.4, "1.0.20230517"),
    # ncnn's README says 1.8 GHz, but its author's list of small boards has the same times at 1.5.
    "Raspberry Pi 4B": Board("pi4", 1.5, "1.0.20230517"),
    "Raspberry Pi 5": Board("pi5", 2.4, "1.0.20240102"),
}
_32_BIT = " (32-bit)"


def read_table(path: Path) -> pd.DataFrame:
    try:
        return pd.read_csv(path)
    except (OSError, ValueError) as error:
        raise EdgepackError(f"cannot read {path}: {error}; see --help for what --data holds") from error


def counted(data: Path, networks: Sequence[str], boards: Sequence[str]) -> pd.DataFrame:
    """A row for each time: `board`, `peer`, `network`, `threads`, `ms`, and the `usage` that was counted."""
    fp32 = read_table(data / "published.csv").rename(columns={"min_ms": "ms"}).assign(peer="ncnn")
    times = pd.concat([fp32, read_table(Path(__file__).with_name("more_times.csv"))], join="inner")
    times = times.assign(suffix=np.where(times.board.str.endswith(_32_BIT), "-32bit", ""))
    times["board"] = times.board.str.removesuffix(_32_BIT)
    times = times[times.board.isin(boards) & (times.network.isin(networks) | (times.peer != "ncnn"))]
    rows = times[["board", "suffix", "peer", "network", "threads"]].to_numpy().tolist()
    return times.assign(usage=[_count(data, *row) for row in track(rows, "Counting the published runs")])


def _count(data: Path, name: str, suffix: str, peer: str, network: str, threads: int) -> Usage:
    board, plain = BOARDS[name], network.removesuffix("_int8")
    if peer != "ncnn":
        workload = MOBILENET_V1 if plain == "mobilenet" else WORKLOADS[plain]
        task = convert(workload).task(peer, "fp32" if plain == network else "int8", threads)
        return peers.count(task, board.emulated(suffix))
    # As ncnn's own benchmark runs: zero weights, inputs of 0.01, and fp16 wherever the core has it.
    # It has no warm-up, which halves the work: these networks flush the caches in every inference anyway.
    sizes = read_table(data / "inputs.csv").set_index("network").loc[plain]
    shape = (1, *sizes[["channels", "height", "width"]].to_numpy().tolist())
    text = (data / "models" / f"{plain}.param").read_text()
    with tempfile.TemporaryDirectory() as folder:
        model, source = Path(folder, "model.param"), Path(folder, "input")
        model.write_text(text if plain == network else int8_param(text))
        np.full(shape, 0.01, np.float32).tofile(source)
        task = peers.Task(peer, str(model), None, str(source), shape, threads, "fp16", 0, board.ncnn)
        return peers.count(task, board.emulated(suffix))
