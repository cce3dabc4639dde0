"""Writes the shipped records in tuning/, for the benchmark networks and the zoo, in fp32 and int8.

    python -m benchmarks.tune_zoo [--board pi4] [--precision int8] [--no-zoo] [--minutes 30] [--model FILE]

Shapes are taken in order of their share of their network's time. Only records that beat the default in whole
networks are shipped. All stay in the cache, from which a run resumes for as long as the kernels and costs are
the same. `--confirm` tunes nothing, and only tries the shipped records in the networks again. `--model`
tunes trained networks instead, and adds their records to the shipped ones.
"""

import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.compare import chosen, run
from benchmarks.ours import model_of
from benchmarks.workloads import HELD_OUT, WORKLOADS, Workload
from edgepack.boards.qemu import QemuRunner
from edgepack.compiler.tuning import read_records, write_records
from edgepack.graph.graph import Graph
from edgepack.hardware.catalogue import list_boards, load_profile
from edgepack.hardware.profile import Profile
from edgepack.kernels.schedules import Chain
from edgepack.measure.confirming import confirmed
from edgepack.measure.latency import LatencyModel
from edgepack.measure.tuner import tune_chains
from edgepack.models.sources import open_model
from edgepack.models.zoo import ZOO
from edgepack.util.digests import digest, sources_digest
from edgepack.util.files import cache_dir, shipped_dir

PRECISIONS = ["fp32", "int8"]
_MOST_MACS = 250e6  # of a shape: emulating more takes minutes
_PACKAGE = Path(__file__).parents[1] / "edgepack"


def profiles() -> list[Profile]:
    """One for each file of records, which is for an instruction set and a core."""
    emulated = [profile for profile in list_boards() if profile.qemu_cpu]
    return list({(profile.isa, profile.core): profile for profile in emulated}.values())


def workloads(zoo: bool) -> Iterator[Workload]:
    """Whole networks, which take pictures. Weights play no part in tuning."""
    yield from (workload for workload in WORKLOADS.values() if workload.peers and workload.shape[1] == 3)
    for name, entry in ZOO.items() if zoo else ():
        if name not in HELD_OUT | WORKLOADS:
            yield Workload(entry.create, entry.input_shape)


def shares(costs: LatencyModel, graph: Graph) -> Counter[Chain]:
    """Of the network's time."""
    network = costs.lower(graph, tuned=False)
    times, found = costs.network_ms(network), Counter[Chain]()
    by_key: dict[str, Chain] = {}
    for step, ms in zip(network.steps, times, strict=True):
        if step.chain and step.macs <= _MOST_MACS:
            found.update({by_key.setdefault(step.chain.key, step.chain): ms / sum(times)})
    return found


def main(
    board: Annotated[list[str] | None, typer.Option(help="Repeatable. Default: each kind of core.")] = None,
    precision: Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(PRECISIONS)}.")] = None,
    zoo: Annotated[bool, typer.Option(help="The zoo's networks besides the workloads.")] = True,
    share: Annotated[float, typer.Option(help="Leave out shapes with less of their network's time.")] = 0.03,
    trials: Annotated[int, typer.Option(min=2)] = 4,
    minutes: Annotated[float, typer.Option(help="Stop after this long, and ship what is done.")] = 1e9,
    confirm: Annotated[bool, typer.Option(help="Only try the shipped records in whole networks.")] = False,
    model: Annotated[list[Path] | None, typer.Option(help="Repeatable. An .epk, as the race makes.")] = None,
) -> None:
    """Tune under QEMU."""
    deadline = time.monotonic() + 60 * minutes
    code = [sources_digest(_PACKAGE / name, "*") for name in ("kernels", "hardware")]
    folder = cache_dir("tuning") / digest(code)
    models = [LatencyModel(each, each.cores) for each in (map(load_profile, board) if board else profiles())]
    wanted: list[tuple[float, LatencyModel, Chain]] = []
    precisions = chosen("precision", precision, PRECISIONS)
    seeded = (model_of(workload, name).graph for workload in workloads(zoo) for name in precisions)
    graphs = [open_model(path).graph for path in model] if model else list(seeded)
    kept = {costs.core: read_records(shipped_dir("tuning"), costs.core) if model else {} for costs in models}
    for graph in () if confirm else graphs:
        wanted += [(s, costs, c) for costs in models for c, s in shares(costs, graph).items() if s >= share]
    wanted = [each for each in wanted if each[2].key not in kept[each[1].core]]
    wanted.sort(key=lambda each: -each[0])
    try:
        for index, (_, costs, chain) in enumerate(wanted):
            if time.monotonic() > deadline:
                break
            runner = QemuRunner(costs.profile, count=False)
            gain = tune_chains(runner, costs.core, [chain], folder, trials).records[chain.key].gain
            print(
                f"{index + 1} of {len(wanted)}, {costs.profile.name}: {gain:.2f} on {chain.key}", flush=True
            )
    finally:
        for costs in models:
            records = read_records(shipped_dir("tuning") if confirm else folder, costs.core)
            if model:
                own = {key for graph in graphs for key in (chain.key for chain in shares(costs, graph))}
                records = {key: each for key, each in records.items() if key in own}
            records = confirmed(QemuRunner(costs.profile, count=False), costs.core, graphs, records)
            records = kept[costs.core] | records
            write_records(
                shipped_dir("tuning"), costs.core, {key: x for key, x in records.items() if x.schedule}
            )


if __name__ == "__main__":
    run(main)
