"""Learned gates against the paper's three baselines, at the same number of filters in every layer.

    python -m benchmarks.binary_pruning --data cifar10 --out binary-results

It trains `binary_network.Network` in float, makes it binary, and prunes that in each way. Each finished
model stays in `--out`, so a stopped run goes on; use a new folder for other settings.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file, save_file
from torch import nn

import edgepack
from benchmarks.binary_network import Network
from benchmarks.tables import markdown
from edgepack.boards import runner
from edgepack.boards.qemu import QemuRunner
from edgepack.hardware.catalogue import load_profile
from edgepack.methods.api import compress_with_plan
from edgepack.methods.binary.accounting import accounts
from edgepack.methods.binary.options import BinaryOptions
from edgepack.methods.binary.runs import Runs
from edgepack.methods.channels import Channels
from edgepack.methods.context import Context
from edgepack.methods.editing import editable, latent_weights
from edgepack.methods.layers import survey
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.models.zoo import ZOO
from edgepack.training.data import open_data
from edgepack.training.evaluation import Scores
from edgepack.training.recipe import Recipe
from edgepack.util.files import write_atomic
from edgepack.util.progress import note

ROWS = ("float", "unpruned", "gates", "msf-layerwise", "msf-cascade", "scratch", "control")


class Experiment:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.out = args, args.out
        # Its models are trained on this very data, however briefly.
        self.shared = {"data": args.data, "seed": args.seed, "trust_data": True}
        self.model = cache(self._model)
        self.scores: dict[str, Scores | None] = {}

    def _model(self, row: str) -> Model:
        path, latents = self.out / f"{row}.epk", self.out / f"{row}.latents.safetensors"
        if not path.exists():
            makers: dict[str, Callable[[], nn.Module]] = {"float": self._float, "control": self._control}
            made = open_model(makers.get(row, partial(self._compress, row))())
            # With these, pruning starts just as it does when one command converts and prunes.
            save_file({f"{name}.weight": weight for name, weight in latent_weights(made).items()}, latents)
            edgepack.save(made, path)
        model = open_model(path)
        if latents.exists():
            model.module.load_state_dict(load_file(latents), strict=False)
        return model

    def top1(self, row: str) -> float:
        model, path = self.model(row), self.out / f"{row}.top1"
        if not path.exists():
            write_atomic(path, str((self.scores.get(row) or edgepack.evaluate(model, self.args.data)).top1))
        return float(path.read_text())

    def _float(self) -> nn.Module:
        entry = ZOO["resnet20"]
        settings = {"epochs": self.args.float_epochs, "batch_size": 256, **self.shared}
        return edgepack.train(
            Network(),
            shape=entry.input_shape,
            preprocessing=entry.preprocessing,
            from_scratch=True,
            **settings,
        )

    def _compress(self, row: str) -> nn.Module:
        args, plan = self.args, self.out / "gates.json"
        settings: dict[str, Any] = {"gate_epochs": args.gate_epochs, "retrain_epochs": args.retrain_epochs}
        if row == "unpruned":
            start, settings = "float", {"epochs": args.epochs, "batch_size": 256}
        elif row == "gates":
            start, settings["prune"] = "unpruned", args.prune
        else:
            self.model("gates")
            start = "unpruned"
            settings |= {"criterion": row, "plan": plan}
            if row == "scratch":
                start = "float"
                settings |= {"epochs": args.scratch_epochs, "batch_size": 256, "distill": 0.0}
        settings |= {"checkpoint": self.out / "checkpoints" / row, "score_original": False}
        result = compress_with_plan(self.model(start), "binary", **settings, **self.shared)
        self.scores[row] = result.after
        result.plan.save(self.out / f"{row}.json")
        return result.model.module

    def _control(self) -> nn.Module:
        """The unpruned network after the same retraining, layer by layer, as the gated one had."""
        model, _ = editable(self.model("unpruned"))
        recipe = Recipe(epochs=0, seed=self.args.seed)
        runs = Runs(
            Context(model, survey(model), [], None, open_data(self.args.data, model, trust=True), recipe),
            BinaryOptions(),
        )
        after = dict(zip(latent_weights(model), widths(self.model("gates")), strict=True))
        channels = Channels(model.graph, ["stem"])
        pruned = [group for group in channels.groups if after[group.layers[0]] < len(group.channels)]
        for stage, group in enumerate(pruned):
            model = runs.retrain(model, group.layers, self.args.retrain_epochs, stage, model)
        return model.module


def widths(model: Model) -> list[int]:
    return [len(weight) for weight in latent_weights(model).values()]


def instructions(model: Model, board: str) -> int:
    """Of one inference on one thread, counted under QEMU."""
    with tempfile.TemporaryDirectory() as folder:
        bundle = edgepack.build(model, board, Path(folder, "bundle"), library=False)
        job = runner.Job(bundle.program, [np.zeros(model.input_shapes[0], np.float32)], threads=1, warmup=0)
        counts = QemuRunner(load_profile(board), cache=False).run(job).kernel_counts
    return sum(call.instructions for call in counts or ())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--boards", nargs="*", default=["odroid", "pi4"])
    parser.add_argument("--prune", type=float, default=0.3)
    parser.add_argument("--float-epochs", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=5, help="of the unpruned binary network")
    parser.add_argument("--gate-epochs", type=float, default=0.1)
    parser.add_argument("--retrain-epochs", type=float, default=0.75)
    parser.add_argument("--scratch-epochs", type=int, default=8, help="--epochs and all the retraining")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    (args.out / "checkpoints").mkdir(parents=True, exist_ok=True)

    experiment, scores, sizes = Experiment(args), [], []
    for row in args.rows:
        model, top1 = experiment.model(row), experiment.top1(row)
        note(f"{row}: {top1:.2%}")
        scores.append([row, ", ".join(map(str, widths(model))), f"{100 * top1:.2f}"])
        if row in ROWS[:3]:
            found = accounts(model.graph)
            figures = [
                found.filters,
                found.flops,
                found.memory_bits,
                (args.out / f"{row}.epk").stat().st_size,
            ]
            figures += [instructions(model, board) for board in args.boards]
            sizes.append([row, *(f"{figure:,}" for figure in figures)])
    print(markdown("Accuracy", ["Network", "Binary filters", "Top-1, %"], scores))
    header = ["Network", "Filters", "FLOPs", "Memory bits", ".epk bytes"]
    print(markdown("Size", [*header, *(f"Instructions, {board}" for board in args.boards)], sizes))


if __name__ == "__main__":
    main()
