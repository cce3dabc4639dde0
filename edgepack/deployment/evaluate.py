"""Implement `edgepack.evaluate`, which scores a model in PyTorch, or its program on a board or under QEMU."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor

from edgepack.boards.runner import Job, Runner
from edgepack.boards.select import SshKeywords, find_target, refuse_unknown
from edgepack.data.joined import inputs_of
from edgepack.data.samples import Samples
from edgepack.deployment.build import build
from edgepack.formats.bundle import Bundle
from edgepack.formats.preprocessing import PreprocessingSource
from edgepack.hardware.profile import Profile
from edgepack.models.sources import ModelSource, ShapeSource, open_model
from edgepack.tasks.metric import Metric
from edgepack.tasks.scores import Scores
from edgepack.training.api import private_copy
from edgepack.training.data import Data, read_data, verify
from edgepack.training.data_checks import check_recognised
from edgepack.training.evaluation import predictions, score_of, task_of
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath
from edgepack.util.progress import note, track

_BYTES_A_RUN = 4 << 20  # The program holds a whole run's inputs, and a board may have little memory.


def program_predictions(
    bundle: Bundle, runner: Runner, samples: Samples
) -> Iterator[tuple[Tensor | list[Tensor], Tensor | None]]:
    built_for = bundle.manifest.input_shapes[0][0]
    room = _BYTES_A_RUN * (1 if runner.host else 8)
    size = max(room // samples.example()[0].nbytes, built_for)
    title = f"Scoring the program for {runner.profile.name}"
    for inputs, targets in track(samples.batches(size), title, samples.batch_count(size)):
        # The program takes whole batches of the size that it was built for.
        filled = torch.cat([inputs, inputs.new_zeros(-len(inputs) % built_for, *inputs.shape[1:])])
        job = Job.of(bundle, [part.numpy() for part in inputs_of(filled)], runs=0, warmup=0, trace=False)
        outputs = [
            torch.from_numpy(y[: len(y) * len(inputs) // len(filled)]) for y in runner.run(job).outputs
        ]
        yield outputs[0] if len(outputs) == 1 else outputs, targets


def evaluate(
    model: ModelSource,
    data: Any,
    *,
    weights: StrPath | None = None,
    shape: ShapeSource | None = None,
    example_input: Any = None,
    outputs: str | Sequence[str] | None = None,
    preprocessing: PreprocessingSource = None,
    trust_data: bool = False,
    metric: Metric | None = None,
    held_out: bool = False,
    limit: int | None = None,
    device: str | torch.device | None = None,
    board: StrPath | Profile | None = None,
    host: str | None = None,
    **ssh: Unpack[SshKeywords],
) -> Scores:
    """Score the model on the data's test part or, if it has none, on all of it.

    `held_out` takes, from data with no test part, only what `train` and `compress` set aside. `limit` takes
    a fixed random choice of that many. With `board` or `host`, the compiled program is what is scored.
    """
    refuse_unknown(ssh)
    target = None if board is None and host is None else find_target(board, host, **ssh)
    opened = open_model(model, weights=weights, shape=shape, example_input=example_input, outputs=outputs)
    if opened.random_weights:
        note(f"{opened.name} has random weights, so its score means nothing.")
    opened = private_copy(opened, preprocessing)
    source = read_data(data, opened, own_task=bool(metric))
    samples = _scored_part(source, held_out)
    if limit is not None:
        if limit < 1:
            raise EdgepackError(f"--limit is {limit}; give 1 or more")
        samples = samples.shuffled(0).first(limit)
    verify(samples)
    opened.preprocessing = source.preprocessing
    if not trust_data:
        check_recognised(opened, samples, labels=metric is None)
    task = task_of(opened, samples, metric)
    if target is None:
        return score_of(task, predictions(opened.module, samples, device, "Scoring"), samples).as_scores()
    with tempfile.TemporaryDirectory() as folder, target.open(count=False) as runner:
        bundle = build(opened, runner.profile, Path(folder, "bundle"), library=False)
        return score_of(task, program_predictions(bundle, runner, samples), samples).as_scores()


def _scored_part(data: Data, held_out: bool) -> Samples:
    if data.whole and not held_out:
        seen = data.preprocessing.trained_on if data.preprocessing else ()
        if seen and data.whole.content() in seen:
            note("The model was trained on this data, so only the part that was held out is scored.")
        elif data.only_training and data.whole.labelled:
            raise EdgepackError(
                "the data has a training part and no labelled test part, and a score on training examples "
                "flatters a model; add a test part, or score the tenth that is set aside with --held-out"
            )
        else:
            return data.whole
    if not data.test:
        raise EdgepackError("the data has no labelled examples held out; give labelled data, or more of it")
    return data.test
