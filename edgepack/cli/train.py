"""Define `edgepack train`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from edgepack.cli import training_options as shared
from edgepack.cli.options import ModelGroup
from edgepack.util.errors import EdgepackError
from edgepack.util.files import refuse_overwrite


def train(
    data: shared.DataOption,
    output: shared.OutputOption,
    model: ModelGroup,
    from_scratch: Annotated[bool, Option("--from-scratch", help="Start from new random weights.")] = False,
    teacher: Annotated[str | None, Option(metavar="MODEL", help="A trained model to distil from.")] = None,
    teacher_weights: Annotated[
        Path | None, Option(metavar="FILE", help="A checkpoint for the teacher.")
    ] = None,
    device: shared.DeviceOption = None,
    epochs: Annotated[
        int | None,
        shared.training_option("Passes over the data: 1, or for new classes as many as suit.", "N"),
    ] = None,
    latents: shared.LatentsOption = True,
    *,
    recipe: shared.RecipeGroup,
    trust_data: shared.TrustDataOption = False,
) -> None:
    """Train or fine-tune a model. After an interruption, the same command resumes."""
    checkpoint = shared.checkpoint_beside(output)
    refuse_overwrite([output, checkpoint], [model.spec, model.weights, data, teacher, teacher_weights])
    if teacher_weights and not teacher:
        raise EdgepackError("--teacher-weights needs the model that they belong to; give --teacher")

    from edgepack.models.sources import open_model, save
    from edgepack.training import api
    from edgepack.training.checkpoint import remove_checkpoints
    from edgepack.training.devices import process_rank

    keywords = model.keywords()
    preprocessing = keywords.pop("preprocessing")
    student = open_model(model.spec, **keywords)
    _ = student.graph  # A model that cannot be saved should fail before it is trained.
    trained = api.train(
        student,
        data,
        preprocessing=preprocessing,
        trust_data=trust_data,
        from_scratch=from_scratch,
        teacher=open_model(teacher, weights=teacher_weights, shape=model.shape) if teacher else None,
        device=device,
        checkpoint=checkpoint,
        epochs=epochs,
        **vars(recipe),
    )
    if process_rank() == 0:
        save(trained, output, latents=latents)
        if epochs != 0:
            remove_checkpoints(checkpoint)
        print(f"Wrote {output}")
