"""Turn the arguments of `optimize` into a search, and its frontier into the chosen model."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from edgepack.boards.select import SshKeywords, find_target
from edgepack.compression.timer import CandidateTimer
from edgepack.data.folders import READING
from edgepack.formats.frontier import FILE, PAGE, Frontier, Point
from edgepack.formats.preprocessing import PreprocessingSource
from edgepack.hardware.host import host_is_supported
from edgepack.hardware.profile import Profile
from edgepack.methods.core.context import Context
from edgepack.methods.core.editing import arranged_like, editable, with_real_numbers
from edgepack.methods.layers import list_layers
from edgepack.models.model import Model
from edgepack.models.sources import ModelSource, ShapeSource, open_model, save
from edgepack.models.usercode import import_object, names_code
from edgepack.optimizing.folder import begun, files_in, frontier_store, key_of, resumed
from edgepack.optimizing.goals import Goals
from edgepack.optimizing.judge import Judge
from edgepack.optimizing.points import Points
from edgepack.optimizing.recovery import check_minutes
from edgepack.optimizing.search import Search
from edgepack.optimizing.sizes import Sizes, parse_frames
from edgepack.optimizing.split import Split
from edgepack.optimizing.stages import Tools
from edgepack.report.frontier import summary, write_page
from edgepack.tasks.metric import Metric
from edgepack.tasks.task import Loss
from edgepack.training.api import private_copy, refuse_leftovers, take_settings
from edgepack.training.data import Data, open_data, verify
from edgepack.training.devices import pick_device, process_count
from edgepack.training.evaluation import task_of
from edgepack.training.recipe import Recipe
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, refuse_overwrite, require_writable
from edgepack.util.function_digest import function_digest
from edgepack.util.progress import note, said_once, step

_SAMPLES, _INPUT_VALUES = 512, 32_000_000
"""At most so many examples calibrate, and fewer large ones: 212 at 224x224."""


@dataclass(frozen=True)
class Optimization:
    model: Model
    frontier: Frontier
    point: Point


def optimize(model: ModelSource, board: StrPath | Profile | None = None, **arguments: Any) -> nn.Module:
    """Return the best model for the goals, as in `optimize(model, "pi4", data=loader, max_drop=1)`.

    It takes the arguments of `optimize_with_frontier`, which also returns what this prints on stderr.
    """
    result = optimize_with_frontier(model, board, **arguments)
    note(summary(result.frontier))
    return result.model.module


@torch.inference_mode(False)
def optimize_with_frontier(
    model: ModelSource,
    board: StrPath | Profile | None = None,
    *,
    data: Any,
    max_drop: float | None = None,
    latency: float | str | None = None,
    size: int | str | None = None,
    frames: str | Sequence[int] | None = None,
    keep_size: bool = False,
    threads: int | None = None,
    minutes: float = 0,
    epochs: int = 0,
    metric: Metric | str | None = None,
    loss: Loss | None = None,
    points: int = 4,
    folder: StrPath | None = None,
    output: StrPath | None = None,
    exclude: str | Sequence[str] = (),
    weights: StrPath | None = None,
    shape: ShapeSource | None = None,
    example_input: Any = None,
    outputs: str | Sequence[str] | None = None,
    preprocessing: PreprocessingSource = None,
    trust_data: bool = False,
    device: str | torch.device | None = None,
    host: str | None = None,
    emulate: bool = False,
    **settings: Any,
) -> Optimization:
    """Search for the goals. `folder` keeps every point and the page, and lets the search resume.

    `frames` is the camera's width and height, as "1280x720" or a pair, for a detector or a segmenter.
    `output` is an .epk for the chosen model, which is written while the folder is still locked.

    `settings` are the fields of the `Recipe` for `epochs`, and the SSH keywords of `deploy`.
    """
    ssh: Any = {name: settings.pop(name) for name in SshKeywords.__optional_keys__ if name in settings}
    settings["epochs"] = epochs
    recipe = take_settings(Recipe, settings)
    refuse_leftovers(settings, Recipe)
    Goals.check(max_drop, latency, size)
    check_minutes(minutes)
    camera = parse_frames(frames)
    if not (isinstance(points, int) and 1 <= points <= 100):
        raise EdgepackError(f"--points is {points}; give a whole number from 1 to 100")
    if process_count() > 1:
        raise EdgepackError("optimize runs in one process; start it without torchrun")
    store = frontier_store(Path(folder)) if folder else None
    if folder:
        require_writable(Path(folder, FILE))
    refuse_overwrite([output, *(files_in(Path(folder)) if folder else ())], [model, weights, data, metric])
    device, metric = pick_device(device), _metric(metric)
    metric_key = function_digest(metric)  # Before it runs, which may fill caches of its own.
    timer = CandidateTimer(find_target(board, host, emulate=emulate, **ssh), threads)
    if timer.qemu_fault:
        if not host_is_supported():  # Then nothing could score a candidate.
            raise timer.qemu_fault
        note(f"Times are only modelled, and may be 30% too short: {timer.qemu_fault}")

    with step("Reading the model"):
        opened = open_model(model, weights=weights, shape=shape, example_input=example_input, outputs=outputs)
        given = private_copy(opened, preprocessing)
        if given.graph.packed:
            raise EdgepackError(f"{given.name} is packed already; give the model that it was made from")
        arrived, given = given, with_real_numbers(given)
        original, layers = editable(given, list_layers(given, exclude))
        arranged_like(given, original.module)
    if original.random_weights:
        note(f"{original.name} has random weights, so its accuracy means nothing; give --weights.")
    if loss and not metric:
        raise EdgepackError("optimize cannot score a task with your own loss; pass a metric to go with it")
    if camera and original.preprocessing:
        original.preprocessing = original.preprocessing.model_copy(update={"cut_to": camera})
    with said_once(READING):
        source = open_data(
            data, original, trains=bool(epochs), trust=trust_data, own_task=bool(metric or loss)
        )
        samples = min(max(_INPUT_VALUES // source.train.example()[0].numel(), 32), _SAMPLES)
        split = Split.of(source, original, recipe.seed, None if epochs or minutes else samples)
        used = split.fitting if minutes else split.fitting.shuffled(recipe.seed).first(samples)
        verify(split.steering, split.held_out, used)
    original.preprocessing = source.preprocessing
    # Without a loss for the user's own targets, the original's outputs are all that can be learnt from.
    fitting = split.fitting.unlabelled() if metric and not loss else split.fitting
    task = task_of(original, split.held_out, metric, loss)
    if task.measure == "closeness":
        note(
            f"Nothing says what the outputs of {original.name} mean, so no loss of accuracy can be "
            "estimated, and only what is safe for any task is applied. To go faster, give --task or --metric."
        )
    fitted = Data(fitting, None, source.preprocessing)
    context = Context(original, layers, [], None, fitted, recipe, loss, device=device, task=task)
    context.arrived = None if arrived is given else replace(arrived, preprocessing=source.preprocessing)
    sizes = Sizes(context, camera, keep_size)
    with said_once("Running the original"):
        steering, held_out = Judge(sizes, split.steering), Judge(sizes, split.held_out)
    tools = Tools(steering, timer, samples)
    if context.arrived:
        steering, held_out = (judge.counted_from(context.arrived) for judge in (steering, held_out))
    key = key_of(tools, metric_key, steering.evaluator, held_out.evaluator)

    with ExitStack() as stack:
        home = Path(folder or stack.enter_context(tempfile.TemporaryDirectory(prefix="edgepack-frontier-")))
        store = stack.enter_context(store or frontier_store(home))
        frontier = resumed(store, key) or begun(key, tools.given, timer, held_out.evaluator, sizes.frames)
        goals = Goals.of(frontier, max_drop, latency, size)
        frontier = Search(Points(tools, steering, held_out, store, frontier), goals, minutes).run(points)
        point = goals.choose(frontier.points)
        faster, needed = (point and goals.unconfirmed(frontier, point)) or (None, None)
        outcome = {"chosen": point and point.number, "unconfirmed": faster, "examples_needed": needed}
        frontier = frontier.model_copy(update={"goal": str(goals), **outcome})
        with store.making(key) as scratch:
            frontier.save(scratch)
            if folder:
                write_page(frontier, scratch)
        if not point:
            page = f". {home / PAGE} shows the frontier" if folder else ""
            raise EdgepackError(f"{goals} is out of reach: {goals.nearest(frontier)}{page}")
        result = open_model(home / point.file)
        if timer.timing != "measured":  # Which checked it already.
            with timer.built(result, check=True):
                pass
        result = replace(result, name=f"{given.name}-optimized")
        result = result.with_module(arranged_like(given, result.module))
        if output:
            save(result, output)
    return Optimization(result, frontier, point)


def _metric(metric: Metric | str | None) -> Metric | None:
    found = import_object(metric) if isinstance(metric, str) and names_code(metric) else metric
    if found is None:
        return None
    if not callable(found):
        raise EdgepackError(f"--metric {metric} is no function; give file.py:name, of outputs and targets")

    def guarded(outputs: Any, targets: Any) -> float:
        try:
            return float(found(outputs, targets))
        except Exception as error:  # The user's own code runs here, and may raise anything.
            raise EdgepackError(
                f"the metric raised {type(error).__name__}: {error}; it takes a batch's outputs and targets, "
                "and returns their mean score as one number"
            ) from error

    return guarded
