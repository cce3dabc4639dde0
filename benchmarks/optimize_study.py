"""How `optimize` compares with each single method, and whether its promise holds.

    python -m benchmarks.optimize_study methods --checkpoint resnet56.th --data cifar10.npz --out study
    python -m benchmarks.optimize_study promise --data cifar10.npz

Every accuracy is that of the program built for this machine. `cifar10.npz` has x and y of train and test.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import edgepack
from benchmarks.tables import markdown
from edgepack.boards.select import find_target
from edgepack.compression.timer import CandidateTimer
from edgepack.models.sources import open_model
from edgepack.optimizing import optimize_with_frontier
from edgepack.training.data import read_data
from edgepack.util.formatting import number

SINGLE = {
    "Low rank": {"method": "lowrank"},
    "Tucker": {"method": "lowrank", "form": "tucker"},
    "Pruning": {"method": "prune"},
    "Filter basis": {"method": "basis", "splits": "search"},
}


def top1(model: object, data: object) -> float:
    return 100 * edgepack.evaluate(model, data, board="host", trust_data=True).top1


def methods(args: argparse.Namespace) -> None:
    """Each method at one budget and then int8; and `optimize`, asked for the time that this took."""
    original, rows = open_model("resnet56", weights=args.checkpoint), []
    timer = CandidateTimer(find_target(args.board, emulate=True), None)
    examples = read_data(args.data, original).train
    for name in args.methods:
        if not (path := args.out / f"{name}.epk").exists():
            common = {"data": args.data}
            shaped = edgepack.compress(original, flops=args.flops, **common, **SINGLE[name])
            edgepack.save(edgepack.compress(shaped, "int8", **common), path)
        ms = timer.cost(model := open_model(path), examples).ms
        search = {"data": args.data, "latency": f"{ms}ms", "points": 2, "folder": args.out / "frontier"}
        ours = optimize_with_frontier(original, args.board, emulate=True, **search)
        scores = [f"{top1(each, args.data):.2f}" for each in (model, ours.model)]
        rows.append([name, number(ms), scores[0], number(ours.point.ms), scores[1]])
    print(
        markdown("At equal time", ["Method, then int8", "ms", "Top-1, %", "optimize: ms", "Top-1, %"], rows)
    )


def promise(args: argparse.Namespace) -> None:
    """Each run gets other test images, with or without labels, and is then scored on all the rest."""
    with np.load(args.data) as file:
        x, y = file["x_test"], file["y_test"]
    rows = []
    for run, given in enumerate(np.random.default_rng(0).permutation(len(x)).reshape(args.runs, -1)):
        with tempfile.TemporaryDirectory() as folder:
            own, rest = Path(folder, "own.npz"), Path(folder, "rest.npz")
            np.savez(own, x=x[given], **({"y": y[given]} if run % 2 else {}))
            np.savez(rest, x=np.delete(x, given, 0), y=np.delete(y, given))
            settings = {"data": own, "max_drop": args.max_drop, "points": 3, "emulate": True}
            result = optimize_with_frontier("resnet20", args.board, **settings)
            lost = 100 * edgepack.evaluate("resnet20", rest).top1 - top1(result.model, rest)
        point, share = result.point, result.point.ms / result.frontier.points[0].ms
        figures = (f"{each:.2f}" for each in (share, point.drop.value, point.drop.high, lost))
        rows.append([str(run), "yes" if run % 2 else "no", *figures])
        print(rows[-1], flush=True)
    print(markdown("Promises", ["Run", "Labels", "Time / int8's", "Drop", "At most", "On fresh data"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=("methods", "promise"))
    parser.add_argument("--data", required=True)
    parser.add_argument("--checkpoint")
    parser.add_argument("--out", type=Path, default=Path("build/optimize"))
    parser.add_argument("--board", default="pi4")
    parser.add_argument("--methods", nargs="+", choices=SINGLE, default=list(SINGLE))
    parser.add_argument("--flops", type=float, default=0.5)
    parser.add_argument("--max-drop", type=float, default=2)
    parser.add_argument("--runs", type=int, default=10)
    args = parser.parse_args()
    {"methods": methods, "promise": promise}[args.study](args)


if __name__ == "__main__":
    main()
