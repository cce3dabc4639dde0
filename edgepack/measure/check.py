"""Running a built program once, to check it against PyTorch."""

from pathlib import Path

import numpy as np

from edgepack.boards.runner import Job, Runner
from edgepack.compiler.verify import Agreement, UndefinedOutput, verify
from edgepack.models.inputs import read_inputs
from edgepack.models.model import Model


def check_program(model: Model, program: Path, runner: Runner, traced: bool) -> Agreement:
    """Run it once on noise, and `verify` it. A model that takes a root or a logarithm gets positive noise."""

    def attempt(inputs: list[np.ndarray]) -> Agreement:
        result = runner.run(Job(program, inputs, len(model.graph.outputs), runs=0, warmup=0, trace=traced))
        return verify(model, inputs, result.outputs, result.trace)

    noise = read_inputs(model)
    try:
        return attempt(noise)
    except UndefinedOutput:
        return attempt([np.abs(np.tanh(x)) for x in noise])
