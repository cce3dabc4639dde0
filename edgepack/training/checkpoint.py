"""The file that lets an interrupted run go on from where it was."""

import pickle
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import nn

from edgepack.util.digests import array_digest, digest
from edgepack.util.errors import EdgepackError
from edgepack.util.files import replacing

VERSION = 2


def weights_digest(module: nn.Module) -> str:
    """Of its layers' kinds and all its tensors, batch norms' statistics included."""
    contents = [
        array_digest(tensor.numpy(force=True)) for tensor in (*module.parameters(), *module.buffers())
    ]
    return digest([type(part).__name__ for part in module.modules()], contents)


def _same(saved: Any, now: Any) -> bool:
    """A tensor holds figures that are computed anew on resuming, and may then differ in their last bits."""
    if isinstance(now, torch.Tensor):
        return getattr(saved, "shape", None) == now.shape and saved.allclose(now, 1e-3, 1e-6, equal_nan=True)
    return saved == now


def write_checkpoint(path: Path, run: dict[str, Any], state: dict[str, Any]) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        torch.save({"edgepack_checkpoint": VERSION, "run": run, "state": state}, file)


def read_checkpoint(path: Path, run: dict[str, Any]) -> dict[str, Any] | None:
    """The saved state, if there is one. `run` holds all that has to be the same for it to apply."""
    if not path.exists():
        return None
    remedy = "delete it to start afresh, or choose another path"
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        version, saved_run, state = saved["edgepack_checkpoint"], saved["run"], saved["state"]
    except (OSError, RuntimeError, EOFError, LookupError, TypeError, ValueError, pickle.PickleError) as error:
        raise EdgepackError(f"{path} is damaged or is not an edgepack checkpoint; {remedy}") from error
    if version != VERSION:
        raise EdgepackError(
            f"{path} has checkpoint version {version}, and this edgepack reads {VERSION}; "
            f"finish that run with the edgepack that began it, or {remedy}"
        )
    if changed := [key.replace("_", " ") for key in run if not _same(saved_run.get(key), run[key])]:
        raise EdgepackError(
            f"{path} is the checkpoint of a run that differs in: {', '.join(changed)}. "
            f"Repeat that run's settings to resume it, or {remedy}"
        )
    return state


def numbered(path: Path, number: int) -> Path:
    """The checkpoint of a command's first, second, ... training run."""
    return path if number == 1 else path.with_name(f"{path.name}.{number}")


def remove_checkpoints(path: Path) -> None:
    for number in count(1):
        if not numbered(path, number).is_file():
            return
        numbered(path, number).unlink()
