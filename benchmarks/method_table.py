"""Accuracy, program bytes, MACs and time of some models, each as its built program.

python -m benchmarks.method_table --data cifar10 MODEL.epk ...
"""

import argparse
from pathlib import Path

from benchmarks.optimize_study import top1
from benchmarks.tables import markdown
from edgepack.boards.select import find_target
from edgepack.compression.timer import CandidateTimer
from edgepack.models.sources import open_model
from edgepack.training.data import read_data
from edgepack.util.formatting import count, number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--data", required=True)
    parser.add_argument("--boards", nargs="+", default=["pi4", "odroid"])
    args = parser.parse_args()

    timers, rows = [CandidateTimer(find_target(board, emulate=True), None) for board in args.boards], []
    for path in args.models:
        model = open_model(path)
        costs = [timer.cost(model, read_data(args.data, model).train) for timer in timers]
        figures = [f"{top1(model, args.data):.2f}", f"{costs[0].bytes:,}", count(costs[0].macs)]
        rows.append([path.stem, *figures, *(number(cost.ms) for cost in costs)])
    print(markdown("Models", ["", "Top-1, %", "Program", "MACs", *(f"{b}, ms" for b in args.boards)], rows))


if __name__ == "__main__":
    main()
