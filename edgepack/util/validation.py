"""Read the small TOML and JSON files that users write or keep, into pydantic models."""

import json
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from edgepack.util.errors import EdgepackError

M = TypeVar("M", bound=BaseModel)

_SMALL_BYTES = 1 << 20


def read_text(path: Path, what: str, limit: int = _SMALL_BYTES) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
        if len(content) > limit:
            raise EdgepackError(f"{path} is over {limit >> 20} MiB, too large for {what}; check the path")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise EdgepackError(f"cannot read {path} as {what}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise EdgepackError(f"{path} is not UTF-8 text, as {what} must be; save it as UTF-8") from error


def read_toml(path: Path, what: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, what))
    except (ValueError, RecursionError) as error:
        raise EdgepackError(f"{path} is not valid TOML, as {what} must be: {error}") from error


def read_json(path: Path, what: str, limit: int) -> Any:
    try:
        return json.loads(read_text(path, what, limit))
    except (ValueError, RecursionError) as error:
        raise EdgepackError(f"{path} is not valid JSON, as {what} must be: {error}") from error


def validate(schema: type[M], data: object, path: Path, what: str) -> M:
    """Return `data` as a `schema`, or raise an error that names the first few keys at fault."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc'])) or 'the file'}: "
            + ("unknown key" if fault["type"] == "extra_forbidden" else fault["msg"])
            for fault in error.errors()[:5]
        ]
        raise EdgepackError(f"{path} is not valid as {what}:\n  " + "\n  ".join(faults)) from error


def load_json(schema: type[M], path: Path, what: str, limit: int = _SMALL_BYTES) -> M:
    """Read a JSON file as a `schema`. Messages call the file `what`, such as "a plan"."""
    return validate(schema, read_json(path, what, limit), path, what)
