"""Implement `edgepack.train`, and make the private copy of a model that training and compression change."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from edgepack.formats.preprocessing import Preprocessing, PreprocessingSource, given_parts
from edgepack.graph.graph import Shape
from edgepack.models.classes import with_kept_classes
from edgepack.models.model import Model
from edgepack.models.options import with_preprocessing
from edgepack.models.preprocessing import for_pixels, is_untrained
from edgepack.models.sources import ModelSource, ShapeSource, open_model, seeded
from edgepack.tasks.metric import Metric
from edgepack.tasks.task import Loss
from edgepack.training.data import open_data
from edgepack.training.data_checks import check_recognised
from edgepack.training.devices import from_first_process, process_rank
from edgepack.training.evaluation import score
from edgepack.training.loop import Extension
from edgepack.training.new_classes import (
    few_of_its_classes,
    other_classes,
    with_other_classes,
    without_spare_outputs,
)
from edgepack.training.quantised import is_quantised_module
from edgepack.training.recipe import Recipe
from edgepack.training.run import Run
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, refuse_overwrite
from edgepack.util.progress import note


def private_copy(model: Model, preprocessing: PreprocessingSource = None, *, to_train: bool = False) -> Model:
    """Return the model with a copy of its module in eval mode. It shares the weights unless `to_train`.

    A `forward` that changes its input in place is given copies, until `released` takes that hook away.
    """
    model = with_preprocessing(model, preprocessing)
    shared: dict[int, Any] = {} if to_train else {id(weight): weight for weight in model.module.parameters()}
    module = copy.deepcopy(model.module, shared).eval()
    if _changes_its_inputs(module, model.input_shapes):
        module.register_forward_pre_hook(_copy_inputs, prepend=True)
    return model.with_module(module)


def released(module: nn.Module) -> nn.Module:
    """Remove the hook of `private_copy` from the module and all its parts, and return the module."""
    for part in module.modules():
        for key in [key for key, hook in part._forward_pre_hooks.items() if hook is _copy_inputs]:
            del part._forward_pre_hooks[key]
    return module


def _copy_inputs(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(x.clone() for x in inputs)


@torch.no_grad()
def _changes_its_inputs(module: nn.Module, shapes: Sequence[Shape]) -> bool:
    generator = torch.Generator().manual_seed(0)
    inputs = tuple(1000 * torch.randn(shape, generator=generator) for shape in shapes)
    given = _copy_inputs(module, inputs)
    with suppress(Exception):  # Whoever runs it next explains why it does not run.
        module(*given)
    return not all(map(torch.equal, inputs, given))


def take_settings(kind: Any, settings: dict[str, Any]) -> Any:
    """Make the dataclass `kind` from those of `settings` that are its fields, and remove them.

    None stands for a field's default.
    """
    return kind(**{f.name: value for f in fields(kind) if (value := settings.pop(f.name, None)) is not None})


def refuse_leftovers(settings: dict[str, Any], *kinds: Any) -> None:
    if settings:
        known = ", ".join(field.name for kind in kinds for field in fields(kind))
        raise EdgepackError(f"{next(iter(settings))} is not a setting here; the settings are {known}")


def train(
    model: ModelSource,
    data: Any,
    *,
    weights: StrPath | None = None,
    shape: ShapeSource | None = None,
    example_input: Any = None,
    outputs: str | Sequence[str] | None = None,
    preprocessing: PreprocessingSource = None,
    trust_data: bool = False,
    from_scratch: bool = False,
    teacher: ModelSource | None = None,
    loss: Loss | None = None,
    metric: Metric | None = None,
    extension: Extension | None = None,
    device: str | torch.device | None = None,
    checkpoint: StrPath | None = None,
    **settings: Any,
) -> nn.Module:
    """Return a trained copy of the model. `settings` are the fields of `Recipe`, such as `epochs` and `lr`.

    `from_scratch` first draws new weights. Data of other classes gives a classifier a new head. A run that
    finds its `checkpoint` file goes on from there.
    """
    given = {name for name, value in settings.items() if value is not None}
    recipe = take_settings(Recipe, settings)
    refuse_leftovers(settings, Recipe)
    refuse_overwrite([checkpoint], [model, weights, data, teacher])
    opened = open_model(model, weights=weights, shape=shape, example_input=example_input, outputs=outputs)
    student = private_copy(opened, preprocessing, to_train=True)
    if from_scratch:
        _start_afresh(student, recipe.seed)
    taught_by = None if teacher is None else _open_teacher(teacher, student, preprocessing)
    is_cut = given_parts(preprocessing).get("keep_classes") is not None
    reopen = partial(open_data, data, trains=bool(recipe.epochs), trust=trust_data, own_task=bool(loss))
    source = reopen(student, new_classes=not is_cut)
    if taught_by:
        if source.train.reader.from_pixels:
            for_pixels(taught_by)
        if not trust_data:
            check_recognised(taught_by, source.train, labels=False, adapts=True)
    run = Run(taught_by, loss, extension, device, Path(checkpoint) if checkpoint else None)
    own_classes = is_cut or loss or from_first_process(run.began_with_its_own_head())
    if not (own_classes or taught_by) and (few := few_of_its_classes(student, source)):
        student = with_kept_classes(student, few)
        source, count = reopen(student, trust=True), len(few)
    else:
        count = 0 if own_classes else other_classes(student, source, device)
    student.preprocessing, before = source.preprocessing, None
    if count:
        student = with_other_classes(student, count, source, recipe, given, run)
    else:
        before = private_copy(student, to_train=True)
        student = run.trained(student, source.train, recipe)
        student = without_spare_outputs(student, cut=not loss)
    if source.test and process_rank() == 0 and (metric or not loss):
        result = score(student, source.test, metric=metric, device=device, title="Scoring")
        note(f"On {result.examples:,} held-out examples: {result}")
        if not trust_data and (count or recipe.epochs):
            run.refuse_chance(student, result, source, before, recipe)
    return student.with_module(released(student.module), losses=()).module


def _start_afresh(model: Model, seed: int) -> None:
    if is_quantised_module(model.module):
        raise EdgepackError(
            f"{model.name} is quantised, and its ranges fit the weights that it has; "
            "train the float model from scratch, and quantise the result"
        )
    draw_weights(model.module, seed)
    model.random_weights = True


def draw_weights(module: nn.Module, seed: int) -> None:
    with seeded(seed):
        for part in module.modules():
            if callable(reset := getattr(part, "reset_parameters", None)):
                reset()


def _open_teacher(source: ModelSource, student: Model, given: PreprocessingSource) -> Model:
    """Open a teacher for the student's batches. An untrained student may take on its preprocessing."""
    teacher = private_copy(open_model(source, shape=student.input_shapes))
    if teacher.random_weights:
        raise EdgepackError(f"the teacher {teacher.name} has random weights; give --teacher-weights")
    if not (teacher.preprocessing and teacher.preprocessing.normalises):
        teacher = with_preprocessing(teacher, given)
    elif (kept := given_parts(given).get("keep_classes")) is not None:
        teacher = with_preprocessing(teacher, {"keep_classes": kept})
    ours, theirs = (model.preprocessing or Preprocessing() for model in (student, teacher))
    if theirs.normalises and not ours.normalises and is_untrained(student):
        ours = student.preprocessing = theirs.model_copy(update=ours.model_dump(exclude_defaults=True))
    if ours.normalises and theirs.normalises and _scale(ours) != _scale(theirs):
        raise EdgepackError(
            f"the teacher expects inputs with {_scale(theirs)}, and the model with {_scale(ours)}; "
            "give the teacher's with --mean and --std"
        )
    return teacher


def _scale(steps: Preprocessing) -> str:
    return f"mean {steps.mean} and std {steps.std}{', blue first' if steps.bgr else ''}"
