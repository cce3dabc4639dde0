"""Implement `edgepack.build`, which turns a model into a folder with its program."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgepack.compiler import link
from edgepack.compiler.library import DEFAULT_NAME, library_file
from edgepack.deployment import build_cache
from edgepack.deployment.publish import earlier_names, publish, written_names
from edgepack.formats.bundle import Bundle
from edgepack.formats.preprocessing import PreprocessingSource, given_parts
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.profile import Profile
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, refuse_overwrite


def build(
    model: Any,
    board: StrPath | Profile,
    out: StrPath,
    *,
    example_input: Any = None,
    outputs: str | Sequence[str] | None = None,
    weights: StrPath | None = None,
    shape: Any = None,
    preprocessing: PreprocessingSource = None,
    threads: int | None = None,
    library: bool = True,
    name: str = DEFAULT_NAME,
    tuned: bool = True,
    check: bool = True,
) -> Bundle:
    """Compile a model for a board into the folder `out`.

    `model` is anything that `edgepack.load` takes, or a module with its `example_input`. The folder gets the
    program `run`, its description `bundle.json` and, with `library`, a shared library with its header and a
    Python wrapper; libraries of different `name`s link into one application.
    It runs on any number of threads, with kernels chosen for `threads`, or else all cores.
    `tuned=False` ignores all tuning records. Unless `check` is off, the program runs here or
    under QEMU, and one that differs from PyTorch replaces nothing. A build that was made before, from
    the same file in the same way, is copied from the cache.
    """
    profile, out = load_profile(board), Path(out)
    if threads is not None and threads < 1:
        raise EdgepackError(f"threads is {threads}; give at least 1")
    threads = min(threads or profile.cores, profile.cores)
    file = library_file(name) if library else None
    refuse_overwrite([out / each for each in written_names(file)], [model, weights, board])
    earlier_names(out, file)
    key = None
    if weights is None and example_input is None:
        key = build_cache.key(
            model, profile, shape, outputs, given_parts(preprocessing), threads, file, tuned, check
        )
    with tempfile.TemporaryDirectory(prefix="edgepack-build-") as temporary:
        staging = Path(temporary)
        bundle = build_cache.fetch(key, staging) if key else None
        if bundle is None:
            link.warm_up(profile, library)
            # Only now, since torch and TVM take longer to import than a kept build takes to copy.
            from edgepack.deployment.bundling import write_bundle
            from edgepack.models.sources import open_model

            options: dict[str, Any] = {"shape": shape, "outputs": outputs, "preprocessing": preprocessing}
            opened = open_model(model, weights=weights, example_input=example_input, **options)
            bundle = write_bundle(
                opened, profile, threads, staging, library=name if library else None, tuned=tuned, check=check
            )
            if key and (bundle.max_abs_error is not None or not check):
                build_cache.keep(key, bundle)
        publish(staging, out, file)
    return replace(bundle, directory=out)
