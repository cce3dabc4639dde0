"""Latency against FLOPs for the models that `optimize` made of a real network, as a reference report.

    python -m benchmarks.optimized_report --board odroid --out reports/NAME fast.frontier/*.epk

The first model is the baseline, such as plain int8. Each program is checked against PyTorch.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import edgepack
from benchmarks.studies import write_study
from edgepack.formats.frontier import FILE, Frontier
from edgepack.models.model import Model
from edgepack.models.sources import open_model


def named_by_stages(path: Path) -> Model:
    """Open a model, and if it is a point of a frontier, name it by what was done to it."""
    model = open_model(path)
    points = Frontier.load(path.parent).points if (path.parent / FILE).exists() else ()
    stages = [", ".join(point.stages) for point in points if point.file == path.name]
    return replace(model, name=stages[0]) if stages else model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--board", default="odroid")
    parser.add_argument("--title", default="Latency against FLOPs")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    first, *others = (
        edgepack.deploy(named_by_stages(path), args.board, emulate=True) for path in args.models
    )
    others = [record.model_copy(update={"original": first.as_original()}) for record in others]
    write_study([first, *others], args.out, args.title, ("network",))


if __name__ == "__main__":
    main()
