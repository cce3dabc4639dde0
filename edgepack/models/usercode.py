"""Import objects from the user's own Python code, named as `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from edgepack.models.torchvision_import import torchvision_may_import
from edgepack.util.errors import EdgepackError


def names_code(spec: str) -> bool:
    home, _, name = spec.rpartition(":")
    return bool(home) and all(part.isidentifier() for part in name.split("."))


@contextmanager
def running(spec: str) -> Iterator[None]:
    """Run the user's code in the block: its faults become one message, and its prints stay off stdout."""
    try:
        with redirect_stdout(sys.stderr), torchvision_may_import():
            yield
    except EdgepackError:
        raise
    except (Exception, SystemExit) as error:
        file = Path(spec.rpartition(":")[0]).name
        frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).name == file]
        where = f" at line {frames[-1].lineno}" if frames else ""
        raise EdgepackError(
            f"cannot create {spec}: {type(error).__name__}{where}: {error}\n"
            "It must import cleanly, and be an object or a callable that needs no arguments."
        ) from error


def import_object(spec: str) -> Any:
    home, _, name = spec.rpartition(":")
    with running(spec):
        namespace = _import(home)
    try:
        return reduce(getattr, name.split("."), namespace)
    except AttributeError as error:
        raise EdgepackError(f"{home} defines no {name}; check the name after the colon") from error


def _import(home: str) -> ModuleType:
    """Import a file or package. As for a script, its folder (or the working one) joins `sys.path`."""
    path = Path(home).expanduser().absolute()
    is_file = path.suffix == ".py"
    if is_file and not path.is_file():
        raise EdgepackError(f"there is no file {home}; check the path")
    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    if not is_file:
        return importlib.import_module(home)
    name = f"_edgepack_model_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    if (path.parent / "__init__.py").is_file():  # Its relative imports need a package around it.
        package = sys.modules[name] = ModuleType(name)
        package.__path__ = [folder]
        name += ".model"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
