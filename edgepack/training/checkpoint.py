"""Write and read the checkpoint from which an interrupted training run resumes."""

import hashlib
import pickle
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import nn

from edgepack.data.samples import Samples
from edgepack.util.digests import array_digest, digest
from edgepack.util.errors import EdgepackError
from edgepack.util.files import replacing

VERSION = 2
_REMEDY = "delete it to start afresh, or choose another path"


def weights_digest(module: nn.Module) -> str:
    """Return a digest of the module's layer types, parameters and buffers."""
    contents = [
        array_digest(tensor.numpy(force=True)) for tensor in (*module.parameters(), *module.buffers())
    ]
    return digest([type(part).__name__ for part in module.modules()], contents)


def _same(saved: Any, now: Any) -> bool:
    """Compare a saved setting with this run's. Tensors are recomputed, so their last bits may differ."""
    if isinstance(now, torch.Tensor):
        return getattr(saved, "shape", None) == now.shape and saved.allclose(now, 1e-3, 1e-6, equal_nan=True)
    return saved == now


def write_checkpoint(path: Path, run: dict[str, Any], state: dict[str, Any]) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        torch.save({"edgepack_checkpoint": VERSION, "run": run, "state": state}, file)


def _load(path: Path) -> tuple[int, dict[str, Any], dict[str, Any]]:
    """Return the checkpoint's version, the settings of its run, and the saved state."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        version, run, state = saved["edgepack_checkpoint"], dict(saved["run"]), saved["state"]
    except (OSError, RuntimeError, EOFError, LookupError, TypeError, ValueError, pickle.PickleError) as error:
        raise EdgepackError(f"{path} is damaged or is not an edgepack checkpoint; {_REMEDY}") from error
    if version not in range(1, VERSION + 1):
        raise EdgepackError(
            f"{path} has checkpoint version {version}, and this edgepack reads up to {VERSION}; "
            f"finish that run with the edgepack that began it, or {_REMEDY}"
        )
    return version, run, state


def saved_run(path: Path) -> dict[str, Any] | None:
    """Return the settings that the checkpoint's run depends on, or None if there is no checkpoint."""
    return _load(path)[1] if path.exists() else None


def read_checkpoint(
    path: Path, run: dict[str, Any], origin: nn.Module, samples: Samples
) -> dict[str, Any] | None:
    """Return the saved state, or None without a checkpoint. Raise if its settings differ from `run`.

    `origin` and `samples` are those whose digests are in `run`.
    """
    if not path.exists():
        return None
    version, saved, state = _load(path)
    if version == 1:  # It recorded less, and had other digests.
        run = {key: run[key] for key in run if key in saved} | _digests_of_version_1(origin, samples)
    if changed := [key.replace("_", " ") for key in run if not _same(saved.get(key), run[key])]:
        raise EdgepackError(
            f"{path} is the checkpoint of a run that differs in: {', '.join(changed)}. "
            f"Repeat that run's settings to resume it, or {_REMEDY}"
        )
    return state


def _digests_of_version_1(origin: nn.Module, samples: Samples) -> dict[str, str]:
    """Return the digests that version 1 stored: one of the parameters, and one of 16 examples."""
    inputs, targets = samples.shuffled(0).first(16).seeded()
    is_ours = samples.reader.augmentable
    data = [torch.from_numpy(samples.indices), inputs] if is_ours else [torch.from_numpy(samples.indices)]
    if isinstance(targets, torch.Tensor) and (is_ours or not targets.is_floating_point()):
        data.append(targets)
    return {
        key: hashlib.sha256(b"".join(tensor.numpy(force=True).tobytes() for tensor in tensors)).hexdigest()
        for key, tensors in (("weights", list(origin.parameters())), ("data", data))
    }


def numbered(path: Path, number: int) -> Path:
    """Return the checkpoint's path for a command's n-th training run, counting from 1."""
    return path if number == 1 else path.with_name(f"{path.name}.{number}")


def remove_checkpoints(path: Path) -> None:
    for number in count(1):
        if not numbered(path, number).is_file():
            return
        numbered(path, number).unlink()
