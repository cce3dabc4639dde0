"""Define the arguments and options that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from edgepack.formats.classes import names_or_file
from edgepack.util.errors import EdgepackError

if TYPE_CHECKING:
    from edgepack.models.model import Model

_MODEL_HELP = "A zoo name, timm:name, file.py:name, package.module:name, or a .pt2, .onnx or .epk file."
_TASK_HELP = (
    "What the outputs mean: classify, detect, segment, pose, regress, embed, image or none, "
    "or a detector's head: yolov5, yolov8, yolov10, yolox or ssd."
)
_BOARD_HELP = "A name from `edgepack boards`, or the path of a profile."


def data_option(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Data", show_default=False)


def _ssh(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="SSH")


BoardOption = Annotated[str, Option("--board", metavar="NAME", help=_BOARD_HELP, show_default=False)]
OptionalBoardOption = Annotated[str | None, Option("--board", metavar="NAME", help=_BOARD_HELP)]
JsonOption = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]
ThreadsOption = Annotated[
    int | None, Option("--threads", metavar="N", min=1, help="By default, one for each core of the board.")
]
EmulateOption = Annotated[bool, Option("--emulate", help="Pass over the hosts in edgepack.toml.")]
RunFolderOption = Annotated[
    Path | None, Option("--out", "-o", metavar="DIR", help="By default a new folder in ./edgepack-runs.")
]


def _ssd(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="An SSD's anchors")


def _numbers(name: str, text: str, wanted: str) -> list[float]:
    try:
        ratios = [part.partition("/") for part in text.strip("()[] ").replace(",", " ").split()]
        return [float(top) / float(bottom or 1) for top, _, bottom in ratios]
    except (ValueError, ZeroDivisionError) as error:
        raise EdgepackError(f"--{name} has {text!r}; give {wanted}") from error


@dataclass
class ModelGroup:
    spec: Annotated[str, Argument(metavar="MODEL", help=_MODEL_HELP, show_default=False)]
    weights: Annotated[Path | None, Option(metavar="FILE", help="A checkpoint for MODEL.")] = None
    shape: Annotated[
        str | None, Option(metavar="N,C,H,W", help="The shape of MODEL's input, such as 1,3,224,224.")
    ] = None
    outputs: Annotated[
        str | None, Option(metavar="NAME,...", help="End MODEL at these layers or values.")
    ] = None
    mean: Annotated[str | None, data_option("R,G,B", "Subtracted from pixels scaled to [0, 1].")] = None
    std: Annotated[str | None, data_option("R,G,B", "What they are then divided by.")] = None
    resize: Annotated[int | None, data_option("N", "Scale the shorter side to N, then crop the centre.")] = (
        None
    )
    fit: Annotated[str | None, data_option("HOW", "How a picture is fitted: crop, stretch or letterbox.")] = (
        None
    )
    bgr: Annotated[
        bool | None,
        Option(
            "--bgr/--rgb", help="Whether MODEL takes blue first.", rich_help_panel="Data", show_default=False
        ),
    ] = None
    classes: Annotated[
        str | None, data_option("A,B,...|FILE", "Class names, in the order of the output.")
    ] = None
    keep_classes: Annotated[
        str | None, data_option("A,B,...|FILE", "Cut MODEL down to these classes, by name or number.")
    ] = None
    task: Annotated[str | None, Option("--task", metavar="TASK", help=_TASK_HELP, rich_help_panel="Data")] = (
        None
    )
    anchors: Annotated[Path | None, _ssd("FILE", "An .npy, CSV or text file, with a row for each.")] = None
    anchor_format: Annotated[str | None, _ssd("ORDER", "Its columns: cxcywh, cycxhw, xyxy or yxyx.")] = None
    offsets: Annotated[str | None, _ssd("ORDER", "The model's offsets from them: xywh or yxhw.")] = None
    variances: Annotated[str | None, _ssd("A,B", "By default 0.1,0.2, which are the scales 10,10,5,5.")] = (
        None
    )
    scores: Annotated[str | None, _ssd("HOW", "For logits: softmax, sigmoid or sigmoid-no-background.")] = (
        None
    )

    def preprocessing(self) -> dict[str, Any]:
        """Return the parts of the preprocessing that are on the command line."""
        plain = ("resize", "fit", "bgr", "task", "anchors", "anchor_format", "offsets", "scores")
        given = {name: vars(self)[name] for name in plain if vars(self)[name] not in (None, "")}
        for name, text in (("mean", self.mean), ("std", self.std)):
            if text is not None:
                given[name] = _numbers(
                    name, text, "one number or one a channel, such as 0.5,0.4,0.3 or 1/255"
                )
        if self.variances is not None:
            given["variances"] = _numbers("variances", self.variances, "two or four numbers, such as 0.1,0.2")
        for name, text in (("classes", self.classes), ("keep_classes", self.keep_classes)):
            if text is not None:
                given[name] = names_or_file(text)
        return given

    def keywords(self) -> dict[str, Any]:
        """Return the Python functions' keywords, filled in from `edgepack.toml`. This imports no torch."""
        from edgepack.formats.project import load_project

        return load_project().model_keywords(
            self.spec, self.weights, self.shape, self.preprocessing(), self.outputs
        )

    def open(self) -> "Model":
        keywords = self.keywords()  # A mistake in them shows before the slow import.
        from edgepack.models.sources import open_model

        return open_model(self.spec, **keywords)


@dataclass
class OptionalModelGroup(ModelGroup):
    spec: Annotated[str | None, Argument(metavar="[MODEL]", help=_MODEL_HELP)] = None  # type: ignore[assignment]


@dataclass
class SshGroup:
    """Its fields are the keywords of the Python functions."""

    host: Annotated[
        list[str] | None,
        _ssh(
            "[USER@]HOST[:PORT]",
            "The board's address, or its name in ~/.ssh/config. Repeat it for several boards.",
        ),
    ] = None
    identity: Annotated[Path | None, _ssh("KEY", "A private key to log in with.")] = None
    known_hosts: Annotated[Path | None, _ssh("FILE", "In place of ~/.ssh/known_hosts.")] = None
    ssh_config: Annotated[Path | None, _ssh("FILE", "In place of ~/.ssh/config.")] = None
    remote_dir: Annotated[
        str | None, _ssh("DIR", "edgepack's own directory on the board; by default ~/.edgepack.")
    ] = None


@dataclass
class OneHostGroup(SshGroup):
    host: Annotated[str | None, _ssh("[USER@]HOST[:PORT]", "The address of the one board.")] = None  # type: ignore[assignment]
