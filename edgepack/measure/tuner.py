"""`edgepack.tune`: try schedules for each kernel shape of a model, and record the best."""

import hashlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from filelock import FileLock

from edgepack.boards.runner import Job, Runner
from edgepack.boards.select import Hosts, SshKeywords, find_target
from edgepack.compiler import link, tuning
from edgepack.compiler.assemble import assemble
from edgepack.compiler.lowering import lower
from edgepack.formats.preprocessing import PreprocessingSource
from edgepack.formats.project import tuning_folder
from edgepack.hardware.core import Core
from edgepack.hardware.profile import Profile
from edgepack.kernels.schedules import Chain, Schedule, conv_kernel, ranked_schedules, schedule_cost
from edgepack.measure.tuning_case import TuningCase
from edgepack.models.preprocessing import with_preprocessing
from edgepack.models.sources import open_model
from edgepack.util import progress
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, cache_dir, refuse_overwrite

_RUNS = 30
_SETTING = {"features", "vector_lanes", "cores", "l1_bytes", "l2_bytes", "llc_bytes"}
_PROGRAM_BYTES = 160 << 20
"""For all candidates of a shape together, so that the smallest board can hold them."""
_TOLERANCE = 1e-4
"""Of the largest output, for one chain on noise."""
_NOISE = 1.01
"""A gain below this may be chance, and the default stays."""
_HOPELESS = 1.3
"""A schedule that looks this much dearer than the default is not worth a trial."""


@dataclass(frozen=True)
class Tuned:
    path: Path
    """The file of records."""
    records: dict[str, tuning.Record]
    """For this model's shapes."""
    new: int


def tune(
    model: Any,
    board: StrPath | Profile | None,
    *,
    weights: StrPath | None = None,
    shape: Any = None,
    example_input: Any = None,
    preprocessing: PreprocessingSource = None,
    host: Hosts = None,
    threads: int | None = None,
    trials: int = 8,
    out: StrPath | None = None,
    again: bool = False,
    **ssh: Unpack[SshKeywords],
) -> Tuned:
    """Find the best of `trials` schedules for each convolution and dense layer, and save it for later builds.

    Each result is saved as it is found, and shapes that have one of the same board, threads and trials are
    skipped unless `again` is set, so an interrupted run resumes. A measured run replaces estimated records,
    but not the reverse.
    """
    target = find_target(board, host, **ssh)
    opened = open_model(model, weights=weights, shape=shape, example_input=example_input)
    graph = with_preprocessing(opened, preprocessing).graph
    folder = Path(out) if out else tuning_folder()
    with target.open() as runner:
        core = Core.of(runner.profile)
        path = tuning.records_path(folder, core)
        refuse_overwrite([path], [model, weights, board, *ssh.values()])
        steps = lower(graph, core, tuning.Tuning(core, {})).steps
        chains = {step.chain.key: step.chain for step in steps if step.chain}
        records = tuning.read_records(folder, core)
        timing = "estimated" if runner.timing == "estimated" else "measured"
        setting = runner.profile.model_dump(include=_SETTING), threads or core.count, trials
        digest = hashlib.sha256(repr(setting).encode()).hexdigest()[:12]
        done = {
            key
            for key, record in records.items()
            if (record.timing, record.setting) == (timing, digest)
            or (record.timing, timing) == ("measured", "estimated")
        }
        missing = [key for key in chains if again or key not in done]
        for key in progress.track(missing, f"Tuning {len(missing)} of {len(chains)} shapes for {core.name}"):
            record = _tune_chain(runner, core, chains[key], trials, threads).model_copy(
                update={"setting": digest}
            )
            # Another run may be tuning another model into the same file.
            with FileLock(cache_dir("locks") / "tuning.lock"):
                records = tuning.read_records(folder, core) | {key: record}
                tuning.write_records(folder, core, records)
    return Tuned(path, {key: records[key] for key in chains}, len(missing))


def candidates(core: Core, chain: Chain) -> Iterator[Schedule]:
    """The default; then, in turn, another algorithm, another strip height and another register tile."""
    ranked = ranked_schedules(core, chain)
    limit = _HOPELESS * schedule_cost(core, chain, ranked[0])
    best, *rest = (each for each in ranked if schedule_cost(core, chain, each) <= limit)
    firsts = {each.algorithms: each for each in reversed(rest) if each.algorithms != best.algorithms}
    algorithms = [each for each in rest if each in firsts.values()]
    shapes = [stage.tile_shapes for stage in conv_kernel(core, chain, best).stages]
    tiles = [
        replace(best, tiles=tuple(each[rank] if rank < len(each) else None for each in shapes))
        for rank in range(1, min(4, max(map(len, shapes))))
    ]
    queues = [algorithms, [each for each in rest if each not in algorithms], tiles]
    yield best
    while any(queues):
        yield from (queue.pop(0) for queue in queues if queue)


def _bytes_of(core: Core, chain: Chain) -> float:
    work = conv_kernel(core, chain, ranked_schedules(core, chain)[0]).work
    return work.weight_bytes + work.written_bytes


def _tune_chain(runner: Runner, core: Core, chain: Chain, trials: int, threads: int | None) -> tuning.Record:
    """All candidates run as the calls of one program, so that a board is visited once for a shape."""
    fitting = max(1, min(trials, int(_PROGRAM_BYTES // _bytes_of(core, chain))))
    schedules = list(islice(candidates(core, chain), fitting))
    # The first call alone finds the scratch out of cache, so the default runs twice and counts once.
    schedules.insert(0, schedules[0])
    case = TuningCase(chain)
    network = case.network([conv_kernel(core, chain, schedule) for schedule in schedules])
    counted = runner.timing == "estimated"
    with tempfile.TemporaryDirectory(prefix="edgepack-tune-") as folder:
        program = Path(folder) / "run"
        link.link(assemble(network, core, quiet=True), runner.profile, program)
        job = Job(program, case.inputs, len(schedules), threads, runs=_RUNS, warmup=3)
        result = runner.run(replace(job, threads=1, warmup=0) if counted else job)

    scores = result.kernel_ms[1::2]
    if counted:
        # Counts are of one thread. Judge them as the default was chosen: with the time on all cores too.
        works = [step.kernel.work for step in network.steps[1::2]]
        scores = [
            ms * work.blended_cost(core) / work.cost(core) for ms, work in zip(scores, works, strict=True)
        ]
    expected = case.expected()
    limit = _TOLERANCE * np.abs(expected).max()
    right = [i for i, output in enumerate(result.outputs) if np.abs(output - expected).max() <= limit]
    if 1 not in right:
        raise EdgepackError(
            f"the default kernel for {chain.key} gives a wrong output; report this as a fault"
        )
    best = min((i for i in right if i), key=lambda i: scores[i] * (_NOISE if i > 1 else 1))
    return tuning.Record(
        schedule=schedules[best] if best > 1 else None,
        timing="measured" if result.timing == "measured" else "estimated",
        gain=round(scores[1] / max(scores[best], 1e-9), 3),
    )
