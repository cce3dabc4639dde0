"""`edgepack train`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from edgepack.cli import training_options as shared
from edgepack.cli.options import ModelArgument, ShapeOption, WeightsOption
from edgepack.training.recipe import Recipe
from edgepack.util.errors import EdgepackError
from edgepack.util.files import refuse_overwrite


def train(
    model: ModelArgument,
    data: shared.DataOption,
    output: shared.OutputOption,
    weights: WeightsOption = None,
    shape: ShapeOption = None,
    from_scratch: Annotated[bool, Option("--from-scratch", help="Start from new random weights.")] = False,
    teacher: Annotated[str | None, Option(metavar="MODEL", help="A trained model to distil from.")] = None,
    teacher_weights: Annotated[
        Path | None, Option(metavar="FILE", help="A checkpoint for the teacher.")
    ] = None,
    device: shared.DeviceOption = None,
    epochs: shared.EpochsOption = Recipe.epochs,
    batch_size: shared.BatchSizeOption = Recipe.batch_size,
    optimizer: shared.OptimizerOption = Recipe.optimizer,
    lr: shared.LrOption = None,
    weight_decay: shared.WeightDecayOption = None,
    augment: shared.AugmentOption = Recipe.augment,
    distill: shared.DistillOption = Recipe.distill,
    precision: shared.PrecisionOption = Recipe.precision,
    seed: shared.SeedOption = Recipe.seed,
    mean: shared.MeanOption = None,
    std: shared.StdOption = None,
    resize: shared.ResizeOption = None,
    classes: shared.ClassesOption = None,
    trust_data: shared.TrustDataOption = False,
) -> None:
    """Train or fine-tune a model. After an interruption, the same command resumes."""
    checkpoint = shared.checkpoint_beside(output)
    refuse_overwrite([output, checkpoint], [model, weights, data, teacher, teacher_weights])
    if teacher_weights and not teacher:
        raise EdgepackError("--teacher-weights needs the model that they belong to; give --teacher")

    from edgepack.models.sources import open_model, save
    from edgepack.training import api
    from edgepack.training.checkpoint import remove_checkpoints
    from edgepack.training.devices import process_rank

    student = shared.open_with_preprocessing(model, weights, shape, mean, std, resize, classes)
    _ = student.graph  # A model that cannot be saved should fail before it is trained.
    trained = api.train(
        student,
        data,
        preprocessing=shared.given_preprocessing(mean, std, resize, classes),
        trust_data=trust_data,
        from_scratch=from_scratch,
        teacher=open_model(teacher, weights=teacher_weights, shape=shape) if teacher else None,
        device=device,
        checkpoint=checkpoint,
        epochs=epochs,
        batch_size=batch_size,
        optimizer=optimizer,
        lr=lr,
        weight_decay=weight_decay,
        augment=augment,
        distill=distill,
        precision=precision,
        seed=seed,
    )
    if process_rank() == 0:
        save(trained, output)
        if epochs:
            remove_checkpoints(checkpoint)
        print(f"Wrote {output}")
