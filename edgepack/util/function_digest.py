"""Make a key for a user's function, such as a metric, that changes with all that the function refers to."""

import dis
import hashlib
import importlib
import inspect
import io
import pickle
import secrets
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_INSTALLED = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    Path(__file__).parents[1],
)
_BOOKKEEPING = {"_abc_impl", "__module__", "__firstlineno__", "__slotnames__", "__dataclass_fields__"}


def function_digest(function: object) -> str:
    """Return a digest of the code, defaults and closure, and of the user's objects that the code names.

    An installed library counts by its version. What cannot be described gets a key that never comes again.
    """
    described = io.BytesIO()
    try:
        _Describer(described).dump(function)
    except Exception:  # The user's objects run their own code to be pickled, and may raise anything.
        return secrets.token_hex(8)
    return hashlib.sha256(described.getvalue()).hexdigest()[:16]


class _Describer(pickle.Pickler):
    """This pickles the user's code by value. The result is only ever hashed."""

    def persistent_id(self, value: Any) -> Any:
        """Sort a set, whose order differs in each process as the hashes of strings do."""
        return sorted(value, key=repr) if type(value) in (set, frozenset) else None

    def reducer_override(self, value: Any) -> Any:
        state = _state(value)
        return NotImplemented if state is None else (list, (), state)


def _state(value: Any) -> Any:
    """Return what is pickled in place of the value, or None if its own pickle will do."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames
    if isinstance(value, ModuleType):
        if _is_installed(value.__name__):
            package = sys.modules.get(value.__name__.partition(".")[0])
            return value.__name__, str(getattr(package, "__version__", ""))
        return [item for item in vars(value).items() if not item[0].startswith("__")]
    if isinstance(value, FunctionType):
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        if not _is_installed(value.__globals__.get("__name__", "")):
            return value.__code__, value.__defaults__, value.__kwdefaults__, closure, list(_named(value))
        # A library's decorator holds the user's function in its closure.
        return sys.modules.get(value.__module__), value.__qualname__, closure
    if isinstance(value, type):
        if _is_installed(value.__module__):
            return None
        members = [item for item in vars(value).items() if not inspect.isgetsetdescriptor(item[1])]
        return value.__bases__, [item for item in members if item[0] not in _BOOKKEEPING]
    if isinstance(value, property):
        return (value.fget,)
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if "__wrapped__" in getattr(value, "__dict__", ()) or isinstance(value, staticmethod | classmethod):
        return (value.__wrapped__,)
    if type(value).__module__.startswith("torch") and hasattr(value, "numpy"):  # Its pickle holds an address.
        return (value.numpy(force=True),)
    return None


def _is_installed(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    if file is None:
        return name.partition(".")[0] in sys.stdlib_module_names or name.startswith("torch.")
    return any(Path(file).is_relative_to(str(folder)) for folder in _INSTALLED)


def _named(function: FunctionType) -> Iterator[object]:
    """Yield the globals that a function reads and the modules that it imports, also in nested functions."""
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                yield function.__globals__.get(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                yield importlib.import_module(instruction.argval)
