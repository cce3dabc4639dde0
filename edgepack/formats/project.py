"""Read `edgepack.toml`, which names a project's model and its boards' hosts, so they need not be typed."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from edgepack.formats.anchors import AnchorFormat
from edgepack.formats.classes import listed_classes
from edgepack.formats.outputs import Offsets, Scores, TaskName
from edgepack.formats.preprocessing import Fit, Preprocessing, PreprocessingSource, given_parts
from edgepack.hardware.catalogue import board_names
from edgepack.hardware.profile import Profile
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath
from edgepack.util.validation import read_toml, validate

FILE_NAME = "edgepack.toml"
RUNS_FOLDER = Path("edgepack-runs")
_STRICT = ConfigDict(frozen=True, extra="forbid", strict=True)
Text = Annotated[str, Field(min_length=1)]


class BoardSettings(BaseModel):
    model_config = _STRICT

    host: Text | Annotated[list[Text], Field(min_length=1)] | None = None
    identity: Text | None = None
    known_hosts: Text | None = None
    ssh_config: Text | None = None
    remote_dir: Text | None = None
    threads: Annotated[int, Field(ge=1)] | None = None


class Settings(BaseModel):
    model_config = _STRICT

    version: Literal[1] = 1
    model: Text | None = None
    weights: Text | None = None
    shape: Text | list[int] | None = None
    outputs: Text | list[Text] | None = None
    mean: float | list[float] | None = None
    std: float | list[float] | None = None
    resize: int | None = None
    fit: Fit | None = None
    bgr: bool | None = None
    task: TaskName | None = None
    classes: list[str] | Text | None = None
    keep_classes: list[str | int] | Text | None = None
    anchors: Text | None = None
    anchor_format: AnchorFormat | None = None
    offsets: Offsets | None = None
    variances: list[float] | None = None
    scores: Scores | None = None
    board: Text | None = None
    boards: dict[str, BoardSettings] = {}


@dataclass(frozen=True)
class Project:
    settings: Settings
    folder: Path
    """The file lies in this folder, and its paths are relative to it."""

    def path(self, text: str | None) -> Path | None:
        return self.folder / os.path.expanduser(text) if text else None

    @property
    def model(self) -> str | None:
        """Return the model's spec, with any path in it made absolute."""
        spec = self.settings.model
        is_file = spec and (".py:" in spec or spec.lower().endswith((".py", ".epk", ".pt2", ".onnx")))
        return str(self.path(spec)) if is_file else spec

    def _is_own(self, model: object) -> bool:
        """Return whether this is the file's model, however it is spelt. None stands for that model."""
        own = self.settings.model
        if own and isinstance(model, str | os.PathLike):
            return model_key(model) == model_key(own, self.folder)
        return model is None

    def model_keywords(
        self,
        model: object,
        weights: StrPath | None,
        shape: Any,
        preprocessing: PreprocessingSource,
        outputs: Any = None,
    ) -> dict[str, Any]:
        """Return the keywords for opening a model: those given, then the file's if `model` is its own."""
        own = self.settings if self._is_own(model) else Settings()
        parts = own.model_dump(include={*Preprocessing.model_fields, "keep_classes"}, exclude_none=True)
        parts |= {
            key: self.path(parts[key]) for key in ("classes", "anchors") if isinstance(parts.get(key), str)
        }
        if isinstance(own.keep_classes, str) and os.path.isfile(self.folder / own.keep_classes):
            parts["keep_classes"] = self.folder / own.keep_classes
        parts = given_parts(parts | given_parts(preprocessing))
        if parts.get("keep_classes") is not None:
            parts["keep_classes"] = listed_classes(parts["keep_classes"])
        return {
            "weights": weights or self.path(own.weights),
            "shape": shape or own.shape,
            "preprocessing": parts,
            "outputs": own.outputs if outputs is None else outputs,
        }

    def board_key(self, board: str) -> str:
        """Return one spelling for a board that the file names: in lower case, or its profile's full path."""
        if board.lower() in (*board_names(), "auto"):
            return board.lower()
        path = self.folder / os.path.expanduser(board)
        if not path.is_file():
            # Ignoring a misspelt board would emulate a run that was meant for hardware.
            raise EdgepackError(
                f"{self.folder / FILE_NAME} names the board {board!r}, which is neither a profile's path nor "
                f"one of {', '.join(board_names())} and auto; correct it"
            )
        return str(path.resolve())

    def for_board(self, board: StrPath | Profile) -> BoardSettings:
        name = board.name if isinstance(board, Profile) else str(board)
        tables = {self.board_key(key): table for key, table in self.settings.boards.items()}
        return tables.get(name.lower()) or tables.get(str(Path(name).resolve())) or BoardSettings()


def model_key(spec: StrPath, folder: Path = Path()) -> str:
    """Return one spelling for a model: its file's full path with any `:NAME`, or else the spec as it is."""
    source, name = re.findall(r"(?s)(.*?)(:[\w.]+)?$", os.fspath(spec))[0]
    as_module = [source.replace(".", "/") + ".py"] if name else []
    for file in (os.path.expanduser(source), *as_module):
        if (path := folder / file).suffix and os.path.isfile(path):
            # The file itself may be a link that is moved from one version to the next.
            return f"{path.parent.resolve() / path.name}{name}"
    return os.fspath(spec)


def load_project() -> Project:
    """Return the nearest `edgepack.toml`, here or above, or an empty project if there is none."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        path = folder / FILE_NAME
        # It can name code to run, so one that another user left in /tmp must not count.
        if path.is_file() and (folder == here or path.stat().st_uid == os.getuid()):
            project = Project(
                validate(Settings, read_toml(path, "a project file"), path, "a project file"), folder
            )
            if len(set(map(project.board_key, project.settings.boards))) < len(project.settings.boards):
                raise EdgepackError(f"{path} has two tables for one board; merge them")
            return project
    return Project(Settings(), here)


def new_folder(name: str) -> Path:
    """Return the path of a folder under ./edgepack-runs that does not exist yet."""
    name = re.sub(r"[^\w.-]+", "-", name)[:60].strip("-")
    folder = first = RUNS_FOLDER / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"
    count = 1
    while folder.exists():
        count += 1
        folder = first.with_name(f"{first.name}-{count}")
    return folder


def tuning_folder() -> Path:
    return load_project().folder / "edgepack-tuning"
