"""A packed model's program: its bytes beside the fixed runtime's, and the time to decode its weights.

python -m benchmarks.packed_program MODEL.epk [BOARD ...]
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

import edgepack
from benchmarks.tables import markdown
from edgepack.boards.runner import Job
from edgepack.boards.select import runner_here
from edgepack.compiler.assemble import assemble
from edgepack.compiler.link import link
from edgepack.measure.latency import LatencyModel
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.util.formatting import number


def program_bytes(model: Model, board: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        return edgepack.build(model, board, folder, library=False, check=False).program.stat().st_size


def decoding_ms(model: Model, board: str, threads: int) -> float:
    """Of a program whose one call is the decoding. An estimate leaves out the kernel's page faults."""
    costs = LatencyModel.load(board)
    program = assemble(costs.lower(model.graph), costs.core)
    assert program.setup, f"{model.name} is not packed"
    with tempfile.TemporaryDirectory() as folder:
        link(replace(program, calls=(program.setup,), setup=None), costs.profile, path := Path(folder, "run"))
        inputs = [np.zeros(shape, np.float32) for shape in model.input_shapes]
        job = Job(path, inputs, len(program.outputs), threads, warmup=0)
        return runner_here(costs.profile).run(job).samples_ms[0]


def main(path: str, boards: list[str]) -> None:
    model, rows = open_model(path), []
    for board in boards:
        size, fixed = program_bytes(model, board), program_bytes(Model(nn.ReLU(), [(1, 4)]), board)
        times = [number(decoding_ms(model, board, threads)) for threads in (1, 4)]
        rows.append([board, f"{size:,}", f"{fixed:,}", f"{size - fixed:,}", *times])
    header = ["Board", "Program", "Runtime", "The rest", "Decoding, ms: 1 thread", "4 threads"]
    print(markdown(model.name, header, rows))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:] or ["pi3"])
