"""How long each command takes, on a small and a large model, as a process of its own with its imports.

    python -m benchmarks.command_times

Each model starts from an empty cache of kernels and builds, and a warm Zig.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import edgepack
from benchmarks.workloads import WORKLOADS
from edgepack.util.files import cache_dir

COMMANDS = {
    "`inspect`": "inspect m.epk",
    "First `build`": "build m.epk --board pi4 -o first",
    "Repeated `build`": "build m.epk --board pi4 -o second",
    "`build --no-check`, kernels cached": "build m.epk --board pi4 -o third --no-check",
    "`compress --plain`": "compress m.epk --flops 0.5 --plain -o half.epk",
    "`deploy --board pi4`": "deploy m.epk --board pi4 -o run",
    "`deploy --board host`": "deploy m.epk --board host -o here",
    "`report`": "report run -o again",
}


def seconds(command: str, folder: str) -> float:
    environment = os.environ | {"EDGEPACK_CACHE": str(Path(folder, "cache"))}
    start = time.perf_counter()
    arguments = [sys.executable, "-m", "edgepack", *command.split()]
    subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, check=True)
    return time.perf_counter() - start


def main() -> None:
    columns = {}
    for name in ("resnet56", "resnet18"):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "cache").mkdir()
            Path(folder, "cache", "qemu").symlink_to(cache_dir("qemu"))
            workload = WORKLOADS[name]
            edgepack.save(workload.create(), Path(folder, "m.epk"), workload.example_input())
            columns[name] = [f"{seconds(command, folder):.1f}" for command in COMMANDS.values()]
    for row in [
        ["Seconds", *columns],
        ["---"] + ["---:"] * 2,
        *zip(COMMANDS, *columns.values(), strict=True),
    ]:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
