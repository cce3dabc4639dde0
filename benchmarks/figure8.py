"""Figure 8 of the ENC paper: latency against FLOPs for AlexNet, VGG-16 and ResNet-56 at several budgets.

    python -m benchmarks.figure8 --board odroid      # writes reports/figure8-odroid

The weights are random, since time does not depend on them. A search has nothing to go by then, so every layer
keeps the same share of its MACs (`--search uniform`), and its factors are drawn instead of computed.
Each program is checked against PyTorch. Runs under QEMU are kept in `--cache` until their program changes.
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.studies import REPORTS, write_study
from edgepack.boards.runner import Runner
from edgepack.boards.select import find_target
from edgepack.deployment.build import build
from edgepack.deployment.trial import Trial
from edgepack.formats.bundle import Bundle
from edgepack.formats.record import RunRecord, read_records, records_json
from edgepack.hardware.catalogue import load_profile
from edgepack.methods.core.context import Context
from edgepack.methods.factorise.lowrank import LowRank
from edgepack.methods.factorise.move import Factorisation
from edgepack.methods.factorise.options import LowRankOptions
from edgepack.methods.factorise.views import Setting
from edgepack.methods.fitting.moments import AllMoments
from edgepack.methods.fitting.refitting import Edit
from edgepack.methods.layers import Budget, list_layers, macs
from edgepack.methods.search.driver import Driver
from edgepack.methods.search.moves import Curve, choices_of
from edgepack.methods.search.variants import with_forms
from edgepack.models.inputs import read_inputs
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.training.recipe import Recipe
from edgepack.util.files import cache_dir, write_atomic

# Past this, nothing stays in a board's cache from one inference to the next, so QEMU needs no warm-up.
_COLD_BYTES = 32 << 20


class Drawn(Factorisation):
    """Its factors are random, so it needs no SVD."""

    def curves(self, moments: AllMoments) -> Iterator[Curve]:
        yield Curve(dict.fromkeys(self.settings, 0.0))

    def apply(self, edit: Edit, setting: Setting) -> Edit:
        (layer,), (view, rank) = self.layers, setting
        shapes = layer.form.to(view.form, rank).shapes
        # Their product has the variance of the weight that it replaces.
        first = torch.randn(shapes["first"]) * self.graph.tensors[layer.weight_key].std()
        factors = {layer.name: {"first": first, "second": torch.randn(shapes["second"]) / rank**0.5}}
        return Edit(with_forms(edit.graph, choices_of({self: setting}), factors))


class DrawnLowRank(LowRank):
    def offer(self, budgets: Sequence[Budget]) -> list[Drawn]:
        return [Drawn(move.graph, move.settings) for move in super().offer(budgets)]


def uniformly_factorised(model: Model, flops: float) -> Model:
    budgets = [Budget("flops", macs, flops)]
    context = Context(model, list_layers(model), budgets, None, None, Recipe(epochs=0))
    module = (
        Driver(DrawnLowRank(context, LowRankOptions(plain=True, search="uniform")), budgets)
        .within(budgets)
        .module
    )
    return model.with_module(module, name=f"{model.name}-lowrank{100 * flops:.0f}")


def run(model: Model, bundle: Bundle, runner: Runner, threads: int, cache: Path) -> RunRecord:
    trial = Trial(model, read_inputs(model, []), threads, timeout_s=3600)
    if runner.timing != "estimated":
        return trial.run(runner, bundle)[0]
    path = cache / f"{runner.profile.name}-{threads}-{bundle.manifest.sha256[:16]}.json"
    if not path.exists():
        trial.warmup = int(bundle.manifest.weight_bytes < _COLD_BYTES)
        write_atomic(path, records_json([trial.run(runner, bundle)[0]], as_list=False))
    return read_records(path)[0]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--board", required=True)
    parser.add_argument("--host", help="a real board's address")
    parser.add_argument("--models", nargs="+", default=["vgg16", "alexnet", "resnet56"])
    parser.add_argument("--flops", type=float, nargs="+", default=[0.25, 0.5, 0.75])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=2, help="QEMU runs side by side")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--cache", type=Path, default=cache_dir("figure8"), help="delete it after a refit")
    args = parser.parse_args(arguments)

    profile, families = load_profile(args.board), []
    with (
        find_target(profile, args.host).open() as runner,
        tempfile.TemporaryDirectory(prefix="edgepack-figure8-") as folder,
        ThreadPoolExecutor(args.jobs) as pool,
    ):

        def start(model: Model) -> Future[RunRecord]:
            bundle = build(model, profile, Path(folder, model.name), library=False)
            future = pool.submit(run, model, bundle, runner, args.threads, args.cache)
            future.add_done_callback(lambda _: shutil.rmtree(bundle.directory))
            if runner.timing != "estimated":  # A clock needs the machine to itself.
                future.result()
            return future

        for name in args.models:
            torch.manual_seed(0)
            model = open_model(name)
            families.append([start(model), *(start(uniformly_factorised(model, f)) for f in args.flops)])
        records = []
        for dense, *others in families:
            relation = {"original": dense.result().as_original(), "method": "low rank"}
            records += [dense.result(), *(other.result().model_copy(update=relation) for other in others)]
    out = args.out or REPORTS / f"figure8-{profile.name}"
    write_study(records, out, f"Latency against FLOPs on {profile.name}", ("network", "convolutions"))


if __name__ == "__main__":
    main()
