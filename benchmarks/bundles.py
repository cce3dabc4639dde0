"""The workloads built by another release of edgepack, for `benchmarks.compare --bundles`.

python -m benchmarks.bundles CHECKOUT FOLDER [--board pi4] [--workload resnet56]
"""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks import compare
from benchmarks.sysroot import call
from benchmarks.workloads import workload_named
from edgepack.formats.bundle import MANIFEST
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

_BUILD = """
import sys, edgepack
model, folder, name, *boards = sys.argv[1:]
for board in boards:
    edgepack.build(model, board, f"{folder}/{board}/{name}", library=False)
"""


def main(
    checkout: Annotated[Path, typer.Argument(help="The other release's source folder.")],
    folder: Annotated[Path, typer.Argument(help="Gets BOARD/WORKLOAD. Bundles that are there stay.")],
    board: compare.Boards = None,
    workload: compare.Workloads = None,
) -> None:
    """Build the workloads with another release's code and profiles, in this Python's environment."""
    if not (checkout / "edgepack" / "__init__.py").is_file():
        raise EdgepackError(f"{checkout} holds no package edgepack; name the root of a checkout")
    for name in compare.with_rivals(workload):
        if boards := [
            each for each in board or compare.BOARDS if not (folder / each / name / MANIFEST).exists()
        ]:
            note(f"Building {name} for {', '.join(boards)}")
            example = torch.from_numpy(workload_named(name).example_input())
            with tempfile.NamedTemporaryFile(suffix=".pt2") as model:
                torch.export.save(torch.export.export(workload_named(name).create(), (example,)), model.name)
                # Python looks for edgepack in its working folder first.
                call(sys.executable, "-c", _BUILD, model.name, folder.absolute(), name, *boards, cwd=checkout)


if __name__ == "__main__":
    compare.run(main)
