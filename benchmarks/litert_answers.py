"""The answers of edgepack's program for a .tflite file, against LiteRT's own. Prints Markdown.

    python -m benchmarks.litert_answers FILE.tflite --data DATA [--optimized FILE.epk] [--classes labels.txt]

LiteRT runs with its default kernels. For a scale, its plain kernels are held against those too. With labels
the loss is in the task's score, and without them it is estimated. A float model of no known task gets the
largest difference of an output, as a share of that output's largest value.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from torch import Tensor, nn

from benchmarks.compare import run
from benchmarks.peers import import_peer
from benchmarks.tables import markdown
from edgepack.boards.select import find_target
from edgepack.data.samples import Samples
from edgepack.deployment.build import build
from edgepack.deployment.evaluate import program_predictions
from edgepack.formats.accuracy import MEASURES
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.training.data import read_data
from edgepack.training.evaluation import Comparison, Evaluator, predictions, task_of


class LiteRT(nn.Module):
    def __init__(self, path: Path, kernels: str) -> None:
        super().__init__()
        self.path, self.kernels = path, kernels

    def forward(self, batch: Tensor) -> list[Tensor]:
        package = import_peer("ai_edge_litert.interpreter")
        resolver = getattr(package.OpResolverType, self.kernels)
        engine = package.Interpreter(str(self.path), experimental_op_resolver_type=resolver, num_threads=1)
        engine.allocate_tensors()
        (source,), rows = engine.get_input_details(), []
        for x in batch.numpy():
            x = x if source["dtype"] == np.float32 else x.round()
            engine.set_tensor(source["index"], x[None].astype(source["dtype"]))
            engine.invoke()
            rows.append(
                [_real(engine.get_tensor(each["index"]), each) for each in engine.get_output_details()]
            )
        return [torch.from_numpy(np.concatenate(each)) for each in zip(*rows, strict=True)]


def _real(values: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    scale, zero = details["quantization"]
    return (values.astype(np.float32) - zero) * np.float32(scale or 1)


def _program(model: Model, samples: Samples) -> Iterator[Any]:
    with (
        tempfile.TemporaryDirectory() as folder,
        find_target("host", emulate=True).open(count=False) as runner,
    ):
        yield from program_predictions(build(model, runner.profile, folder, library=False), runner, samples)


def _cells(found: Comparison) -> list[str]:
    evaluator = found.evaluator
    if evaluator.task.measure == "closeness":
        pairs = (
            pair
            for each in zip(found.answers, evaluator.originals, strict=True)
            for pair in zip(*each, strict=True)
        )
        largest = max((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1) for ours, theirs in pairs)
        return ["", f"{largest:.1e}"]
    drop, score = found.drop(), found.score
    return [
        f"{score.points * score.value:.2f}" * evaluator.labelled,
        f"{drop.value:.2f} ± {drop.high - drop.value:.2f}",
    ]


def main(
    file: Path,
    data: Annotated[Path, typer.Option(help="Its test part is used, or all of it.")],
    optimized: Annotated[Path | None, typer.Option(help="An .epk that was made from the file.")] = None,
    classes: Annotated[Path | None, typer.Option(help="The names, if the file has none.")] = None,
    unit_range: Annotated[bool, typer.Option(help="Give it pixels from 0 to 1.")] = False,
    limit: Annotated[int, typer.Option(min=1, help="The most examples.")] = 10_000,
) -> None:
    """Score each engine on the same examples."""
    given = ({"classes": classes} if classes else {}) | ({"mean": 0, "std": 1} if unit_range else {})
    model = open_model(file, preprocessing=given)
    source = read_data(data, model, own_task=False)
    samples, model.preprocessing = (source.whole or source.test).first(limit), source.preprocessing
    evaluator = Evaluator(task_of(model, samples), LiteRT(file, "AUTO"), samples, "cpu")
    runs = {
        "LiteRT's plain kernels": predictions(
            LiteRT(file, "BUILTIN_WITHOUT_DEFAULT_DELEGATES"), evaluator.samples
        ),
        "edgepack": _program(model, evaluator.samples),
    } | ({optimized.name: _program(open_model(optimized), evaluator.samples)} if optimized else {})
    rows = [[name, *_cells(evaluator.compare(batches))] for name, batches in runs.items()]
    rows.insert(0, ["LiteRT", _cells(evaluator.baseline)[0], ""])
    header = ["Engine", MEASURES[evaluator.task.measure].title, "Loss against LiteRT, with its 90% interval"]
    print(markdown(f"{file.stem} on {len(evaluator.samples):,} examples", header, rows), end="")


if __name__ == "__main__":
    run(main)
