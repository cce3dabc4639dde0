"""Does `--latency 0.7` give 0.7 of the time, and is it as accurate as `--flops` for the same time?

    python -m benchmarks.latency_target resnet56 resnet18 --board host
    python -m benchmarks.latency_target resnet56 --weights resnet56.th --board odroid --data cifar10

The model is compressed as `edgepack compress` would, and both it and the original are built. On `host` the
time is the median of interleaved runs; elsewhere it is the estimate from counts under QEMU. With `--data`,
the rival is the default `--flops` model at the largest budget whose modelled time is no more than ours.
"""

import argparse
import statistics
import tempfile
from bisect import bisect_left
from pathlib import Path

from benchmarks.tables import markdown
from edgepack.boards.select import runner_here
from edgepack.compression import compress_with_plan
from edgepack.deployment.build import build
from edgepack.deployment.trial import Trial
from edgepack.graph.counts import total_macs
from edgepack.measure import interleaved
from edgepack.measure.latency import LatencyModel
from edgepack.methods.core.context import Context
from edgepack.methods.factorise.lowrank import LowRank
from edgepack.methods.factorise.options import LowRankOptions
from edgepack.methods.layers import Budget, list_layers, macs
from edgepack.methods.search.driver import Driver
from edgepack.methods.search.moves import choices_of
from edgepack.methods.search.variants import with_choices
from edgepack.models.inputs import read_inputs
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.training.data import open_data
from edgepack.training.evaluation import score
from edgepack.training.recipe import Recipe
from edgepack.util.formatting import number, plural
from edgepack.util.progress import note


def flop_rival(original: Model, data: str, latency: LatencyModel, ms: float) -> tuple[Model, float | None]:
    """With its top-1."""
    source = open_data(data, original)
    context = Context(original, list_layers(original), [], None, source, Recipe(epochs=0))
    driver = Driver(LowRank(context, LowRankOptions()), [Budget("flops", macs, 1.0)])

    def too_slow(flops: float) -> bool:
        choices = choices_of(driver.choose([Budget("flops", macs, flops)]))
        return latency.total_ms(with_choices(original.graph, choices)) > ms

    shares = [step / 400 for step in range(1, 400) if step / 400 >= driver.smallest[0]]
    flops = shares[max(bisect_left(shares, True, key=too_slow) - 1, 0)]
    rival = original.with_module(
        driver.within([Budget("flops", macs, flops)]).module, name=f"--flops {flops:g}"
    )
    return rival, score(rival, source.test, title="Scoring the rival").value if source.test else None


def built_times(models: list[Model], latency: LatencyModel, turns: int) -> list[float]:
    runner = runner_here(latency.profile)
    with tempfile.TemporaryDirectory(prefix="edgepack-target-") as name:
        if runner.timing == "measured":
            jobs = [
                interleaved.job_for(latency, model.graph, Path(name, str(i)))
                for i, model in enumerate(models)
            ]
            return [
                statistics.median(times) for times in interleaved.time_in_turns(latency.profile, jobs, turns)
            ]
        return [
            Trial(model, read_inputs(model, []), latency.threads)
            .run(runner, build(model, latency.profile, name, threads=latency.threads, library=False))[0]
            .latency_ms
            for model in models
        ]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--weights")
    parser.add_argument("--data")
    parser.add_argument("--board", required=True)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--latency", default="0.7")
    parser.add_argument("--turns", type=int, default=21, help="of the interleaved runs")
    args = parser.parse_args(arguments)

    latency, rows = LatencyModel.load(args.board, args.threads), []
    for spec in args.models:
        result = compress_with_plan(
            open_model(spec, weights=args.weights),
            latency=args.latency,
            board=args.board,
            threads=latency.threads,
            data=args.data,
        )
        note(str(result.plan))
        models = {"dense": result.original, f"`--latency {args.latency}`": result.model}
        top1 = [None, result.after and result.after.top1]
        if args.data:
            rival, its_top1 = flop_rival(
                result.original, args.data, latency, latency.total_ms(result.model.graph)
            )
            models[f"`{rival.name}`"] = rival
            top1.append(its_top1)
        times = built_times(list(models.values()), latency, args.turns)
        for (goal, model), ms, accuracy in zip(models.items(), times, top1, strict=True):
            shares = total_macs(model.graph) / total_macs(result.original.graph), ms / times[0]
            cells = [number(ms), *(f"{share:.3f}" for share in shares), f"{accuracy:.2%}" if accuracy else ""]
            rows.append([f"{result.original.name}, {goal}", *cells])
    timing = "measured" if latency.profile.is_native else "estimated"
    title = f"{latency.profile.name}, {plural(latency.threads, 'thread')}"
    print(markdown(title, ["Model", f"ms, {timing}", "MAC share", "Time share", "Top-1"], rows))


if __name__ == "__main__":
    main()
