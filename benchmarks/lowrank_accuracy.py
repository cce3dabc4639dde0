"""Top-1 of every rank search, plain and data-aware, at several FLOP budgets, with no fine-tuning.

    python -m benchmarks.lowrank_accuracy resnet56 --weights resnet56.th --data cifar10 --results table.json

Each cell is what `edgepack compress --search S [--plain] --flops F` scores on the data's test part. The SVDs
are done once for each curve, and `--results` keeps finished cells, so that a stopped run goes on.
"""

import argparse
import json
from dataclasses import replace
from functools import cache
from pathlib import Path

from edgepack.methods.core.context import Context
from edgepack.methods.factorise.lowrank import LowRank
from edgepack.methods.factorise.options import LowRankOptions
from edgepack.methods.layers import Budget, list_layers, macs
from edgepack.methods.search.driver import Driver
from edgepack.models.sources import open_model
from edgepack.training.data import open_data
from edgepack.training.evaluation import score
from edgepack.training.recipe import Recipe
from edgepack.util.files import write_atomic
from edgepack.util.progress import note


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--weights")
    parser.add_argument("--data", required=True)
    parser.add_argument("--results", type=Path, required=True, help="a JSON file of finished cells")
    parser.add_argument("--flops", type=float, nargs="+", default=[0.3, 0.5, 0.7])
    parser.add_argument(
        "--searches",
        nargs="+",
        default=["uniform", "map", "model", "inf"],
        help="each SEARCH or SEARCH:CURVE, such as map:measured",
    )
    parser.add_argument(
        "--kinds", nargs="+", choices=["data-aware", "plain"], default=["data-aware", "plain"]
    )
    parser.add_argument("--candidates", type=int, default=LowRankOptions.candidates)
    args = parser.parse_args()

    model = open_model(args.model, weights=args.weights)
    data = open_data(args.data, model)
    context = Context(model, list_layers(model), [], None, data, Recipe(epochs=0))
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    cells = results.setdefault(f"{args.model} {args.weights} {args.data} {args.candidates}", {})

    @cache
    def driver(kind: str, curve: str | None) -> Driver:
        options = LowRankOptions(plain=kind == "plain", curve=curve, candidates=args.candidates)
        return Driver(LowRank(context, options), [Budget("flops", macs, 1.0)])

    def top1(kind: str, search: str, flops: float) -> float:
        key = f"{kind} {search} {flops}"
        if key not in cells:
            name, _, curve = search.partition(":")
            own = driver(kind, curve or None)
            own.method.options = replace(own.method.options, search=name)
            outcome = own.within([Budget("flops", macs, flops)])
            ranks = [layer.rank for layer in outcome.plan.layers]
            # Searches often agree, and the same ranks give the same network.
            same = [c["top1"] for c in cells.values() if (c["kind"], c["ranks"]) == (kind, ranks)]
            accuracy = same[0] if same else score(model.with_module(outcome.module), data.test).value
            cells[key] = {"kind": kind, "top1": accuracy, "flops": outcome.plan.share("macs"), "ranks": ranks}
            write_atomic(args.results, json.dumps(results))
            note(f"{key}: {accuracy:.2%}")
        return cells[key]["top1"]

    lines = ["| Factorisation | Search | " + " | ".join(f"{f:.0%}" for f in args.flops) + " |"]
    lines.append("|---|---|" + "---|" * len(args.flops))
    for kind in args.kinds:
        for search in args.searches:
            row = " | ".join(f"{100 * top1(kind, search, flops):.2f}" for flops in args.flops)
            lines.append(f"| {kind} | {search} | {row} |")
    print(f"Dense: {100 * top1('plain', 'map', 1.0):.2f} on {len(data.test):,} examples")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
