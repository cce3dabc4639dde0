"""The four ways to prune a binary network, and not pruning it, all with the same total training.

    python -m benchmarks.binary_pruning --data cifar10 --out binary-pruning

For each seed, every row but `scratch` goes on from one converted network. The baselines keep as many filters
in each layer as the gates do, and the time that the gates train is theirs to retrain in. Results stay in
`--out`, so a stopped run goes on; use a new folder for other settings.
"""

import argparse
import shutil
import statistics
from pathlib import Path
from typing import Any

from benchmarks.binary_network import trained
from benchmarks.tables import markdown
from edgepack.methods.api import compress_with_plan
from edgepack.methods.binary.options import BinaryOptions
from edgepack.methods.binary.retraining import Runs
from edgepack.methods.core.context import Context
from edgepack.methods.layers import list_layers
from edgepack.models.sources import open_model
from edgepack.training.checkpoint import numbered
from edgepack.training.data import open_data
from edgepack.training.recipe import Recipe
from edgepack.util.files import write_atomic

GATES = {"gates": {}, "gates-bottom-up": {"settle": 0.0}}
"""The second is the paper's schedule, with no last run of all layers."""
ROWS = (*GATES, "msf-layerwise", "msf-cascade", "scratch", "msf-equal-shares", "unpruned")
GROUPS = 4
"""Of the network's five layers, two meet in a residual sum."""


class Experiment:
    def __init__(self, args: argparse.Namespace, seed: int) -> None:
        self.args, self.seed, self.out = args, seed, args.out / f"seed{seed}"
        self.out.mkdir(parents=True, exist_ok=True)
        self.original = trained(args.out / "float.epk", args.data, args.width, args.float_epochs)

    def top1(self, row: str) -> float:
        if not (path := self.out / f"{row}.top1").exists():
            write_atomic(path, str(self._run(row)))
        return float(path.read_text())

    def _run(self, row: str) -> float:
        args, plan, checkpoint = self.args, self.out / "gates.json", self.out / f"{row}.checkpoint"
        settings: dict[str, Any] = {"epochs": args.epochs, "block": "xnor", "warm_up": 0.0, "filter_step": 4}
        if row in GATES:
            gating = (GROUPS + 1) * args.gate_epochs
            settings |= {"criterion": "gates", "prune": args.prune, "gate_epochs": args.gate_epochs}
            settings |= {"retrain_epochs": (args.more - gating) / GROUPS}
            settings |= GATES[row]
        elif row != "unpruned":
            settings |= {"criterion": row, "plan": plan, "retrain_epochs": args.more / GROUPS}
        if row == "msf-equal-shares":  # Without data, no gates share the target out.
            even = compress_with_plan(
                self.original, "binary", prune=args.prune, filter_step=4, plain=True
            ).plan
            settings |= {"criterion": "msf-layerwise", "plan": even}
        if row == "scratch":
            settings["epochs"] += args.more
        elif row != "gates":
            shutil.copy(numbered(self.out / "gates.checkpoint", 1), checkpoint)
        common = {"data": args.data, "seed": self.seed, "batch_size": 256}
        result = compress_with_plan(self.original, "binary", checkpoint=checkpoint, **common, **settings)
        result.plan.save(self.out / f"{row}.json")
        if row == "unpruned":
            original = open_model(self.original)
            data, recipe = open_data(args.data, original), Recipe(seed=self.seed, batch_size=256)
            context = Context(original, list_layers(original), [], None, data, recipe)
            assert data.test
            settled = Runs(context, BinaryOptions()).settle(result.model, args.more)
            return context.score(settled.module, data.test).value
        assert result.after
        return result.after.value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--width", type=int, default=32, help="of the stem")
    parser.add_argument("--prune", type=float, default=0.33)
    parser.add_argument("--float-epochs", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=3, help="of the binary network, before pruning")
    parser.add_argument("--more", type=int, default=2, help="epochs after those, for gates and retraining")
    parser.add_argument("--gate-epochs", type=float, default=0.05)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    experiments = [Experiment(args, seed) for seed in range(args.seeds)]
    found = [{row: 100 * experiment.top1(row) for row in ROWS} for experiment in experiments]
    columns = {row: [each[row] for each in found] for row in ROWS}
    rows = [[row, *(f"{x:.2f}" for x in (*xs, statistics.mean(xs)))] for row, xs in columns.items()]
    print(markdown("Top-1, %", ["", *(f"Seed {seed}" for seed in range(args.seeds)), "Mean"], rows))


if __name__ == "__main__":
    main()
