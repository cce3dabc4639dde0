"""Writes the shipped records in tuning/, for the zoo and the workloads.

python -m benchmarks.tune_zoo [BOARD ...]

Only those that beat the default are shipped. All stay in build/tuning, from which an interrupted run resumes:
delete that folder when the kernels have changed.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.workloads import WORKLOADS
from edgepack.compiler.tuning import read_records, write_records
from edgepack.graph.counts import total_macs
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.core import Core
from edgepack.measure.tuner import tune
from edgepack.models.model import Model
from edgepack.models.zoo import ZOO

BOARDS = ["pi4", "odroid", "pi3", "pi5", "odroid-little"]
"""One for each core: the A72, A15, A53, A76 and A7."""
_LARGE_MACS = 2.5e9
_ROOT = Path(__file__).parents[1]


def models() -> Iterator[Model]:
    """Weights play no part in tuning."""
    for name, workload in WORKLOADS.items():
        yield Model(workload.create(), [workload.shape], name)
    zoo = [Model(entry.create().eval(), [entry.input_shape], name) for name, entry in ZOO.items()]
    yield from sorted(zoo, key=lambda model: total_macs(model.graph))


def main(boards: list[str]) -> None:
    for model in models():
        trials = 4 if total_macs(model.graph) < _LARGE_MACS else 2
        for board in boards:
            tuned = tune(model, load_profile(board), trials=trials, out=_ROOT / "build/tuning")
            print(f"{model.name} on {board}: {tuned.new} new shapes", flush=True)
    for core in (Core.of(load_profile(board)) for board in boards):
        records = read_records(_ROOT / "build/tuning", core)
        write_records(_ROOT / "tuning", core, {key: each for key, each in records.items() if each.schedule})


if __name__ == "__main__":
    main(sys.argv[1:] or BOARDS)
