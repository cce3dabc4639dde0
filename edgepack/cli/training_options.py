"""The options for data, preprocessing and training that several commands share."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from edgepack.training.recipe import Augmentation, Optimizer, Precision
from edgepack.util.errors import EdgepackError

if TYPE_CHECKING:
    from edgepack.models.model import Model


def _data(name: str, metavar: str, text: str) -> Any:
    return Option(name, metavar=metavar, help=text, rich_help_panel="Data", show_default=False)


def _training(text: str, metavar: str | None = None) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Training")


_DATA = _data("--data", "SRC", "An image folder, an .npz with x and y, or file.py:name giving a Dataset.")
DataOption = Annotated[str, _DATA]
OptionalDataOption = Annotated[str | None, _DATA]
MeanOption = Annotated[str | None, _data("--mean", "R,G,B", "Subtracted from pixels scaled to [0, 1].")]
StdOption = Annotated[str | None, _data("--std", "R,G,B", "What they are then divided by.")]
ResizeOption = Annotated[
    int | None, _data("--resize", "N", "Scale the shorter side to N, then crop the centre.")
]
ClassesOption = Annotated[
    str | None, _data("--classes", "A,B,...", "Class names, in the order of the output.")
]
TrustDataOption = Annotated[
    bool, Option("--trust-data", help="Take data that the model does badly on.", rich_help_panel="Data")
]
OutputOption = Annotated[
    Path, Option("--output", "-o", metavar="OUT.epk", help="The file to write.", show_default=False)
]
DeviceOption = Annotated[
    str | None, Option(metavar="NAME", help="cpu, cuda, cuda:1, ... By default a GPU if any.")
]

EpochsOption = Annotated[int, _training("Passes over the data.", "N")]
BatchSizeOption = Annotated[int, _training("Examples a step, over all processes.", "N")]
OptimizerOption = Annotated[Optimizer, _training("muon needs the fewest epochs.")]
LrOption = Annotated[float | None, _training("The peak learning rate; by default one that suits.", "F")]
WeightDecayOption = Annotated[float | None, _training("By default one that suits the optimiser.", "F")]
AugmentOption = Annotated[Augmentation, _training("Use crop for digits and text, which do not mirror.")]
DistillOption = Annotated[float, _training("The teacher's share of the loss, from 0 to 1.", "F")]
PrecisionOption = Annotated[Precision, _training("auto is bfloat16 where the hardware has it.")]
SeedOption = Annotated[int, _training("Fixes every random choice.", "N")]


def given_preprocessing(
    mean: str | None, std: str | None, resize: int | None, classes: str | None = None
) -> dict[str, Any]:
    """The options that were given, as the `preprocessing` argument of the Python functions."""
    given: dict[str, Any] = {} if resize is None else {"resize": resize}
    if classes is not None:
        given["classes"] = [part.strip() for part in classes.strip("()[] ").split(",")]
    for name, text in (("mean", mean), ("std", std)):
        if text is not None:
            try:
                ratios = [part.partition("/") for part in text.strip("()[] ").replace(",", " ").split()]
                given[name] = [float(top) / float(bottom or 1) for top, _, bottom in ratios]
            except (ValueError, ZeroDivisionError) as error:
                raise EdgepackError(
                    f"--{name} has {text!r}; give one number or one a channel, such as 0.5,0.4,0.3 or 1/255"
                ) from error
    return given


def open_with_preprocessing(
    spec: str,
    weights: Path | None,
    shape: str | None,
    mean: str | None,
    std: str | None,
    resize: int | None,
    classes: str | None = None,
) -> Model:
    """The model, with whichever parts of its preprocessing were given on the command line replaced."""
    from edgepack.formats.project import load_project
    from edgepack.models.preprocessing import with_preprocessing
    from edgepack.models.sources import open_model

    given = given_preprocessing(mean, std, resize, classes)
    project = load_project()
    found, sizes = project.weights_and_shape(spec, weights, shape)
    return with_preprocessing(
        open_model(spec, weights=found, shape=sizes), project.preprocessing(spec) | given
    )


def require_writable(path: Path) -> None:
    """Refuse now what would otherwise fail after the work is done."""
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    if os.path.isdir(path) or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise EdgepackError(f"cannot write {path}; choose a file path in a writable folder")


def checkpoint_beside(output: Path) -> Path:
    """Check the output's path, and name the checkpoint that goes with it."""
    if output.suffix.lower() != ".epk":
        raise EdgepackError(f"the output {output} must end in .epk; try -o {output.stem or 'model'}.epk")
    require_writable(output)
    return output.with_name(f"{output.name}.checkpoint")
