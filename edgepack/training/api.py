"""`edgepack.train`, and the private copy of a model that training and compression work on."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

from edgepack.formats.preprocessing import Preprocessing, PreprocessingSource
from edgepack.graph.graph import Shape
from edgepack.models.model import Model
from edgepack.models.preprocessing import for_pixels, is_untrained, with_preprocessing
from edgepack.models.sources import ModelSource, ShapeSource, open_model
from edgepack.tasks.metric import Metric
from edgepack.tasks.task import Loss
from edgepack.training.checkpoint import weights_digest
from edgepack.training.data import open_data
from edgepack.training.devices import process_rank
from edgepack.training.evaluation import score, task_of
from edgepack.training.fitness import check_fitness
from edgepack.training.loop import Extension, fit
from edgepack.training.packed import KeptPacked
from edgepack.training.quantised import Twin, gentler, is_quantised_module
from edgepack.training.recipe import Recipe
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, refuse_overwrite
from edgepack.util.progress import note


def private_copy(model: Model, preprocessing: PreprocessingSource = None, *, to_train: bool = False) -> Model:
    """The model around a copy of its module in eval mode, which shares the weights unless `to_train`.

    A `forward` that changes its input in place is given copies, until `released` takes that hook away.
    """
    model = with_preprocessing(model, preprocessing)
    shared: dict[int, Any] = {} if to_train else {id(weight): weight for weight in model.module.parameters()}
    module = copy.deepcopy(model.module, shared).eval()
    if _changes_its_inputs(module, model.input_shapes):
        module.register_forward_pre_hook(_copy_inputs, prepend=True)
    return model.with_module(module)


def released(module: nn.Module) -> nn.Module:
    """What was made from a private copy, fit to hand to the user."""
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
    """Make the dataclass `kind` from those of `settings` that are its fields, and remove them."""
    return kind(**{f.name: settings.pop(f.name) for f in fields(kind) if f.name in settings})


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
    """A trained copy of the model. `settings` are the fields of `Recipe`, such as `epochs` and `lr`.

    `from_scratch` first draws new weights. A run that finds its `checkpoint` file goes on from there.
    """
    recipe = take_settings(Recipe, settings)
    refuse_leftovers(settings, Recipe)
    refuse_overwrite([checkpoint], [model, weights, data, teacher])
    opened = open_model(model, weights=weights, shape=shape, example_input=example_input, outputs=outputs)
    student = private_copy(opened, preprocessing, to_train=True)
    twin = Twin(student) if is_quantised_module(student.module) else None
    if twin and from_scratch:
        raise EdgepackError(
            f"{student.name} is quantised, and its ranges fit the weights that it has; "
            "train the float model from scratch, and quantise the result"
        )
    if from_scratch:
        draw_weights(student.module, recipe.seed)
        student.random_weights = True
    from_scratch = student.random_weights
    taught_by = None if teacher is None else _open_teacher(teacher, student, preprocessing)
    source = open_data(
        data, student, new_classes=True, trains=bool(recipe.epochs), trust=trust_data, own_task=bool(loss)
    )
    if taught_by:
        if source.train.reader.from_pixels:
            for_pixels(taught_by)
        if not trust_data:
            check_fitness(taught_by, source.train, labels=False, adapts=True)
    student.preprocessing = source.preprocessing
    task = task_of(student, source.train, loss=loss)
    trained, packed = twin or student.module, KeptPacked.of(student, twin, extension)
    fit(
        trained,
        source.train,
        gentler(recipe) if twin else recipe,
        task,
        teacher=taught_by.module if taught_by else None,
        loss=loss,
        extension=packed or extension,
        from_scratch=from_scratch,
        device=device,
        checkpoint=Path(checkpoint) if checkpoint else None,
        context={"student": weights_digest(trained)} if checkpoint and taught_by else None,
    )
    if packed:
        student.module = packed.finished(student, twin)
    elif twin:
        student.module = twin.fixed()
    if source.test and process_rank() == 0 and (metric or not loss):
        result = score(
            student.with_module(student.module), source.test, metric=metric, device=device, title="Scoring"
        )
        note(f"On {result.examples:,} held-out examples: {result}")
    random_weights = from_scratch and not recipe.epochs
    return student.with_module(released(student.module), random_weights=random_weights, losses=()).module


def draw_weights(module: nn.Module, seed: int) -> None:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for part in module.modules():
            if callable(reset := getattr(part, "reset_parameters", None)):
                reset()


def _open_teacher(source: ModelSource, student: Model, given: PreprocessingSource) -> Model:
    """Both see the same batches. A student with random weights and no preprocessing takes the teacher's."""
    teacher = private_copy(open_model(source, shape=student.input_shapes))
    if teacher.random_weights:
        raise EdgepackError(f"the teacher {teacher.name} has random weights; give --teacher-weights")
    if not (teacher.preprocessing and teacher.preprocessing.normalises):
        teacher = with_preprocessing(teacher, given)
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
    return f"mean {steps.mean} and std {steps.std}{', blue first' * steps.bgr}"
