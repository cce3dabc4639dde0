"""Load weights from checkpoints as people save them, without running pickled code."""

import pickle
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from edgepack.importers.reparametrised import baked, baked_state
from edgepack.models import foreign
from edgepack.util.errors import EdgepackError
from edgepack.util.formatting import abridged
from edgepack.util.progress import note

State = dict[str, Tensor]

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "weights", "params")
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_SIZED_BY_DATA = re.compile(r"(fake_quant|activation_post_process)\.(scale|zero_point|min_val|max_val)$")
"""This matches a fake quantiser's buffers, which take their size as they are loaded."""
_COUNTER = "num_batches_tracked"


class _Ignored:
    """This takes the place of a harmless object saved beside the weights, such as the training arguments."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


_BESIDE_THE_WEIGHTS = (
    *("argparse.Namespace", "types.SimpleNamespace", "datetime.datetime", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{home}.{name}" for home in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
    "torch.torch_version.TorchVersion",
)


def load_weights(module: nn.Module, path: Path) -> nn.Module:
    """Load the file's weights, which must be exactly the module's. Otherwise raise, and change nothing.

    Return the module, or a plain copy of it if only one of module and file has masks or weight norm.
    """
    states = dict(_states(_read(path), ""))
    if not states:
        raise EdgepackError(f"{path} holds no weights; save them with torch.save(model.state_dict(), path)")
    for plain in (False, True):
        if plain:
            module, states = baked(module), {where: baked_state(state) for where, state in states.items()}
        expected = module.state_dict(keep_vars=True)
        found = {where: _rename(state, expected) for where, state in states.items()}
        faults = {where: _faults(state, expected) for where, state in found.items()}
        if fitting := [where for where in found if not faults[where]]:
            break
    else:
        nearest = max(found, key=lambda where: len(found[where].keys() & expected.keys()))
        raise EdgepackError(
            "\n  ".join([f"the weights in {path} do not fit the model:", *faults[nearest]])
            + "\nCheck that the checkpoint was trained for this very network."
        )
    chosen = next((key for key in ("", *_USUAL_KEYS) if key in fitting), fitting[0])
    if len(fitting) > 1:
        if chosen not in ("", *_USUAL_KEYS):
            raise EdgepackError(
                f"{path} holds several sets of weights ({_some(fitting)}); save one by itself"
            )
        note(f"{path} holds several sets of weights ({_some(fitting)}); using {chosen or 'the outermost'}.")
    state = found[chosen]
    if broken := [key for key, tensor in state.items() if tensor.is_meta or tensor.float().isnan().any()]:
        raise EdgepackError(f"{path} holds NaN or no data in {_some(broken)}; use an earlier checkpoint")
    module.load_state_dict(state, strict=False)
    return module


def _read(path: Path) -> object:
    try:
        with path.open("rb") as file:
            # A safetensors file is the length of its header, and then JSON.
            if file.read(9)[8:] == b"{":
                return safetensors.torch.load_file(path)
            file.seek(0)
            ignored: list[Any] = [(_Ignored, name) for name in _BESIDE_THE_WEIGHTS]
            with torch.serialization.safe_globals(ignored), warnings.catch_warnings(action="ignore"):
                return torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise EdgepackError(f"cannot read the weights {path}: {error.strerror}; check the path") from error
    except Exception as error:  # A damaged file can fail anywhere in the unpickler.
        if kind := foreign.describe(path):
            raise EdgepackError(f"{path} is {kind}") from error
        named = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        cause = (
            f"holds a pickled {named[1]}, and loading that could run code"
            if named
            else "is damaged, or is not a PyTorch or safetensors checkpoint"
        )
        raise EdgepackError(
            f"{path} {cause}; save the weights alone, with torch.save(model.state_dict(), path)"
        ) from error


def _states(content: object, where: str, depth: int = 3) -> Iterator[tuple[str, State]]:
    """Yield the dotted path and the content of every dictionary of tensors in the checkpoint."""
    if isinstance(content, list | tuple):
        content = dict(enumerate(content[:16]))
    if isinstance(content, Mapping) and depth:
        if state := {k: v for k, v in content.items() if isinstance(k, str) and isinstance(v, Tensor)}:
            yield where, state
        for key, value in content.items():
            yield from _states(value, f"{where}.{key}" if where else str(key), depth - 1)


def _rename(state: State, expected: State) -> State:
    """Drop what DataParallel and torch.compile add to names, and a prefix from any other wrapper."""
    if state.keys() <= expected.keys():
        return state
    plain = {_WRAPPERS.sub("", key): key for key in expected}
    stripped = {_WRAPPERS.sub("", key): tensor for key, tensor in state.items()}
    if len(stripped) < len(state) or len(plain) < len(expected):
        return state
    cuts = ((key, cut) for key in stripped for cut in (0, *(m.end() for m in re.finditer(r"\.", key))))
    prefixes = Counter(key[:cut] for key, cut in cuts if key[cut:] in plain)
    prefix = max(prefixes, key=lambda p: (prefixes[p], -len(p)), default="")
    renamed = {
        plain.get(k.removeprefix(prefix), k) if k.startswith(prefix) else k: t for k, t in stripped.items()
    }
    return renamed if len(renamed) == len(state) else state


def _faults(state: State, expected: State) -> list[str]:
    # safetensors keeps one name of a shared tensor, and old checkpoints have no batch counters.
    present = {id(expected[key]) for key in state if key in expected}
    groups = {
        "missing": [
            key
            for key, tensor in expected.items()
            if isinstance(tensor, Tensor) and id(tensor) not in present and not key.endswith(_COUNTER)
        ],
        "not in the model": [key for key in state if key not in expected and not key.endswith(_COUNTER)],
        "of another shape": [
            f"{key} is {list(tensor.shape)}, not {list(expected[key].shape)}"
            for key, tensor in state.items()
            if key in expected
            and not nn.parameter.is_lazy(expected[key])
            and not _SIZED_BY_DATA.search(key)
            and tensor.shape != expected[key].shape
        ],
    }
    return [f"{len(keys)} {fault}: {_some(keys)}" for fault, keys in groups.items() if keys]


def _some(names: list[str]) -> str:
    return ", ".join(abridged(names, 5))
