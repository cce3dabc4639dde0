"""Running a built program once, to check it against PyTorch."""

import numpy as np

from edgepack.boards.runner import Job, Runner
from edgepack.compiler.verify import Agreement, UndefinedOutput, verify
from edgepack.formats.bundle import Bundle
from edgepack.models.inputs import read_inputs
from edgepack.models.model import Model


def check_program(model: Model, bundle: Bundle, runner: Runner) -> Agreement:
    """Run the program on noise, and `verify` it. A model that takes roots or logarithms gets positive
    noise."""

    def attempt(inputs: list[np.ndarray]) -> Agreement:
        result = runner.run(Job.of(bundle, inputs, runs=0, warmup=0))
        return verify(model, inputs, result.outputs, result.trace, bundle.manifest.in_halves)

    noise = read_inputs(model)
    try:
        return attempt(noise)
    except UndefinedOutput:
        return attempt([np.abs(np.tanh(x)) for x in noise])
