"""Define the options for data and training that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from edgepack.cli.options import data_option
from edgepack.training.recipe import Augmentation, Optimizer, Precision, Recipe
from edgepack.util.errors import EdgepackError
from edgepack.util.files import require_writable


def training_option(text: str, metavar: str | None = None) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Training")


_DATA = data_option(
    "SRC",
    "An image folder, a data.yaml, COCO's JSON, an .npz with x and y, or file.py:name giving a Dataset.",
)
DataOption = Annotated[str, _DATA]
OptionalDataOption = Annotated[str | None, _DATA]
TrustDataOption = Annotated[
    bool, Option("--trust-data", help="Take data that the model does badly on.", rich_help_panel="Data")
]
OutputOption = Annotated[
    Path, Option("--output", "-o", metavar="OUT.epk", help="The file to write.", show_default=False)
]
ExcludeOption = Annotated[
    list[str] | None, Option(metavar="LAYER", help="Leave a layer, a block or a glob alone. Repeatable.")
]
DeviceOption = Annotated[
    str | None, Option(metavar="NAME", help="cpu, cuda, cuda:1, ... By default a GPU if any.")
]

_BATCH_HELP = f"Examples a step, over all processes: {Recipe.batch_size}, or for new classes as many as suit."
EpochsOption = Annotated[int, training_option("Passes over the data.", "N")]
LatentsOption = Annotated[
    bool, training_option("Whether binary layers are saved with their latent weights, to train further.")
]


@dataclass
class RecipeGroup:
    """These are the fields of `Recipe` except `epochs`, whose default differs from command to command."""

    batch_size: Annotated[int | None, training_option(_BATCH_HELP, "N")] = None
    optimizer: Annotated[Optimizer, training_option("muon needs the fewest epochs.")] = Recipe.optimizer
    lr: Annotated[
        float | None, training_option("The peak learning rate; by default one that suits.", "F")
    ] = None
    weight_decay: Annotated[
        float | None, training_option("By default one that suits the optimiser.", "F")
    ] = None
    augment: Annotated[Augmentation, training_option("auto mirrors pictures unless that swaps classes.")] = (
        Recipe.augment
    )
    distill: Annotated[float, training_option("The teacher's share of the loss, from 0 to 1.", "F")] = (
        Recipe.distill
    )
    precision: Annotated[Precision, training_option("auto is bfloat16 where the hardware has it.")] = (
        Recipe.precision
    )
    seed: Annotated[int, training_option("Fixes every random choice.", "N")] = Recipe.seed


def checkpoint_beside(output: Path) -> Path:
    """Check the output's path, and name the checkpoint that goes with it."""
    if output.suffix.lower() != ".epk":
        raise EdgepackError(f"the output {output} must end in .epk; try -o {output.stem or 'model'}.epk")
    require_writable(output)
    return output.with_name(f"{output.name}.checkpoint")
