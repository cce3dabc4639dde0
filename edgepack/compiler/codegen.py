"""From kernels to object files, through TVM's LLVM back end and a cache keyed by content."""

import hashlib
import json
import os
import tempfile
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import tvm

from edgepack.hardware.core import Core
from edgepack.kernels.codegen.builder import Builder
from edgepack.kernels.codegen.kernel import Kernel, Launch
from edgepack.util.cache import is_sealed, seal
from edgepack.util.digests import checksum, sources_digest
from edgepack.util.errors import EdgepackError
from edgepack.util.files import cache_dir, replacing, write_atomic

_PACKAGE = Path(__file__).parents[1]
_SOURCES = (
    "kernels",
    "hardware",
    "graph/packed.py",
    "graph/window.py",
    "nn/curves.py",
    "nn/integer.py",
    "util/dtype.py",
    "compiler/codegen.py",
)
"""These folders and files decide a kernel's code, beside the kernel's own description."""


@dataclass(frozen=True)
class Compiled:
    symbol: str
    path: Path
    launch: Launch


@cache
def _generator_digest() -> str:
    tools = [version(name) for name in ("apache-tvm", "apache-tvm-ffi")]
    paths = [_PACKAGE / name for name in _SOURCES]
    return repr([*tools, *(sources_digest(path, "*") if path.is_dir() else checksum(path) for path in paths)])


def symbol_of(core: Core, kernel: Kernel) -> str:
    return "ep_" + hashlib.sha256(f"{_generator_digest()}{core}{kernel!r}".encode()).hexdigest()[:32]


def cached(symbol: str) -> Compiled | None:
    path = cache_dir("kernels") / f"{symbol}.o"
    if not is_sealed(path, path.with_suffix(".json")):
        return None
    launch = json.loads(path.with_suffix(".json").read_text())
    return Compiled(symbol, path, Launch(**launch | {"tasks": tuple(launch["tasks"])}))


def generate(core: Core, kernel: Kernel, symbol: str) -> tvm.runtime.Module:
    builder = Builder(core)
    kernel.emit(builder)
    _check_target(core)
    return _compile(builder, symbol)


def _compile(builder: Builder, symbol: str) -> tvm.runtime.Module:
    target = tvm.target.Target(builder.core.llvm_target())
    module = tvm.IRModule({symbol: builder.finish(symbol).with_attr("target", target)})
    return tvm.get_global_func("target.build.llvm")(tvm.tirx.transform.LowerIntrin()(module), target)


@cache
def _check_target(core: Core) -> None:
    """Refuse a core or a feature that LLVM does not know: it would only complain, and compile for another."""
    builder = Builder(core)
    builder.fence()
    with tempfile.TemporaryFile() as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            _compile(builder, "empty")
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        said = log.read().decode(errors="replace")
    names = [f"the core {core.name}"] if f"-mcpu={core.name}` is not valid" in said else []
    names += [f"the feature {each}" for each in core.features if f"'{each}' is not a recognized" in said]
    if names:
        raise EdgepackError(f"LLVM does not know {names[0]} on {core.isa}; correct the board's profile")


def compile_kernel(core: Core, kernel: Kernel, symbol: str) -> Compiled:
    path = cache_dir("kernels") / f"{symbol}.o"
    with replacing(path) as temporary:
        generate(core, kernel, symbol).write_to_file(str(temporary))
    write_atomic(path.with_suffix(".json"), json.dumps(asdict(kernel.launch)))
    seal(path, path.with_suffix(".json"))
    return Compiled(symbol, path, kernel.launch)
