"""The boards that can be named: the shipped profiles, this machine, and a user's own file."""

import difflib
from pathlib import Path
from typing import Any

from edgepack.hardware import old_profiles
from edgepack.hardware.host import host_is_supported, host_profile
from edgepack.hardware.profile import Profile
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, shipped_dir
from edgepack.util.validation import read_toml, validate


def board_names() -> list[str]:
    return [*sorted(path.stem for path in shipped_dir("targets").glob("*.toml")), "host"]


def list_boards() -> list[Profile]:
    """Return every shipped profile, and this machine's where it can run programs."""
    return [load_profile(name) for name in board_names() if name != "host" or host_is_supported()]


def load_profile(board: StrPath | Profile) -> Profile:
    if isinstance(board, Profile):
        return board
    path = Path(board)
    if str(board).lower() not in board_names() and (path.suffix == ".toml" or path.is_file()):
        return validate(Profile, _read(path), path, "a board profile")
    return _named(str(board))


def _named(name: str) -> Profile:
    names = board_names()
    if name.lower() == "host":
        return host_profile()
    if name.lower() in names:
        return load_profile(shipped_dir("targets") / f"{name.lower()}.toml")
    if name == "auto":
        raise EdgepackError("the board `auto` is found by asking a host; give --host, or name the board")
    guess = "".join(f" (did you mean {close}?)" for close in difflib.get_close_matches(name, names, 1))
    raise EdgepackError(
        f"unknown board {name!r}{guess}; choose one of {', '.join(names)}, or give the path of a profile"
    )


def _read(path: Path) -> dict[str, Any]:
    """Return the file's keys, over those of the shipped profile that it names as its `base`."""
    data = {"name": path.stem, **read_toml(path, "a board profile")}
    base_name = str(data.pop("base")).lower() if "base" in data else None
    base = _named(base_name).model_dump(exclude={"version"}) if base_name else {}
    own = {"source": f"the profile {path.name}"}
    if type(data.get("version")) is int and data["version"] == 1:
        data["version"] = 2
        if isinstance(data.get("cost"), dict):
            name = base_name and base_name.removesuffix("-32bit")
            keys = old_profiles.SHIPPED.get(name or "", {}) | own | data["cost"]
            old = validate(old_profiles.OldCost, keys, path, "a board profile")
            data["cost"] = old_profiles.converted(old, str((base | data).get("core")), name, _named)
    elif base and isinstance(data.get("cost"), dict):
        # The base's source and error do not hold for other figures.
        data["cost"] = base["cost"] | own | {"error": None, "threaded_error": None} | data["cost"]
    return base | data
