"""`edgepack.tune`: try schedules for each kernel shape of a model, and record the best."""

import hashlib
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Unpack

from filelock import FileLock

from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job, Runner
from edgepack.boards.select import Hosts, SshKeywords, find_target
from edgepack.compiler import link, tuning
from edgepack.compiler.assemble import assemble
from edgepack.formats.preprocessing import PreprocessingSource
from edgepack.formats.project import tuning_folder
from edgepack.formats.record import Conditions
from edgepack.hardware.core import Core
from edgepack.hardware.profile import Profile
from edgepack.hardware.timing import METHOD, Usage
from edgepack.kernels.schedules import Chain, Schedule, blend, conv_kernel, default_schedule, ranked_schedules
from edgepack.measure.confirming import confirmed
from edgepack.measure.full_clock import run_at_full_clock
from edgepack.measure.latency import LatencyModel
from edgepack.measure.tuning_case import TuningCase
from edgepack.models.options import with_preprocessing
from edgepack.models.sources import open_model
from edgepack.util import progress
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, cache_dir, refuse_overwrite

_RUNS = 30
_SETTING = {"features", "vector_lanes", "cores", "l1_bytes", "l2_bytes", "llc_bytes"}
_PROGRAM_BYTES = 160 << 20
"""All candidates of a shape together take at most this much, so that the smallest board can hold them."""
_NOISE = 1.01
"""A gain below this may be chance, and the default stays."""
_HOPELESS = 1.3
"""A schedule that looks this much dearer than the default is not worth a trial."""


@dataclass(frozen=True)
class Tuned:
    path: Path
    records: dict[str, tuning.Record]
    new: int


def tune(
    model: Any,
    board: StrPath | Profile | None,
    *,
    weights: StrPath | None = None,
    shape: Any = None,
    example_input: Any = None,
    outputs: str | Sequence[str] | None = None,
    preprocessing: PreprocessingSource = None,
    host: Hosts = None,
    threads: int | None = None,
    trials: int = 8,
    out: StrPath | None = None,
    again: bool = False,
    **ssh: Unpack[SshKeywords],
) -> Tuned:
    """Find the best of `trials` schedules for each convolution and dense layer, and save it for later builds.

    A schedule is kept only if it also gains in the whole network. Each result is saved as it is found, and
    shapes that have one of the same board, threads and trials are skipped unless `again` is set, so an
    interrupted run resumes. A measured run replaces estimated records, but not the reverse.
    """
    target = find_target(board, host, **ssh)
    opened = open_model(model, weights=weights, shape=shape, example_input=example_input, outputs=outputs)
    graph = with_preprocessing(opened, preprocessing).graph
    folder = Path(out) if out else tuning_folder()
    with target.open() as runner:
        costs = LatencyModel.load(runner.profile, min(threads or runner.cores, runner.cores))
        refuse_overwrite([tuning.records_path(folder, costs.core)], [model, weights, board, *ssh.values()])
        if runner.timing == "emulated":
            progress.note(
                f"{runner.host} is a QEMU machine, so schedules are judged by counts, not by its clock."
            )
        chains = [step.chain for step in costs.lower(graph, tuned=False).steps if step.chain]
        tuned = tune_chains(runner, costs.core, chains, folder, trials, again)
        if not tuned.new:
            return tuned
        own = {key: each for key, each in tuned.records.items() if each.timing == _timing_of(runner)}
        with progress.step("Trying the new schedules in the whole network"):
            own = confirmed(runner, costs.core, [graph], own)
        _save(folder, costs.core, own)
        return replace(tuned, records=tuned.records | own)


def _timing_of(runner: Runner) -> Literal["measured", "estimated"]:
    return "measured" if runner.timing == "measured" else "estimated"


def _save(folder: Path, core: Core, new: dict[str, tuning.Record]) -> dict[str, tuning.Record]:
    """Add records to the file, and return all that it holds. Another run may be tuning into it too."""
    with FileLock(cache_dir("locks") / "tuning.lock"):
        records = tuning.read_records(folder, core) | new
        tuning.write_records(folder, core, records)
    return records


def tune_chains(
    runner: Runner, core: Core, wanted: Iterable[Chain], folder: Path, trials: int, again: bool = False
) -> Tuned:
    chains, records = {chain.key: chain for chain in wanted}, tuning.read_records(folder, core)
    timing = _timing_of(runner)
    setting = runner.profile.model_dump(include=_SETTING), core.count, trials, METHOD
    digest = hashlib.sha256(repr(setting).encode()).hexdigest()[:12]
    done = {
        key
        for key, record in records.items()
        if (record.timing, record.setting) == (timing, digest)
        or (record.timing, timing) == ("measured", "estimated")
    }
    missing = [key for key in chains if again or key not in done]
    conditions = runner.conditions()
    for key in progress.track(missing, f"Tuning {len(missing)} of {len(chains)} shapes for {core.name}"):
        record = _tune_chain(runner, core, chains[key], trials, conditions)
        records = _save(folder, core, {key: record.model_copy(update={"setting": digest})})
    return Tuned(tuning.records_path(folder, core), {key: records[key] for key in chains}, len(missing))


def candidates(core: Core, chain: Chain) -> Iterator[Schedule]:
    """Yield the default, then in turn another algorithm, another strip height and another register tile."""
    best, *rest = ranked_schedules(core, chain, _HOPELESS)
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
    last = chain.convs[-1]
    weights = conv_kernel(core, chain, default_schedule(core, chain)).work.weight_bytes
    return weights + last.out_dtype.nbytes(chain.batch * math.prod(last.window.out) * last.out_channels)


@contextmanager
def _job(profile: Profile, core: Core, case: TuningCase, schedules: Sequence[Schedule]) -> Iterator[Job]:
    """Build one program that calls all the schedules, so that a board is visited once for a shape."""
    network = case.network([conv_kernel(core, case.chain, schedule) for schedule in schedules])
    with tempfile.TemporaryDirectory(prefix="edgepack-tune-") as folder:
        program = Path(folder) / "run"
        link.link(assemble(network, core, quiet=True), profile, program)
        dtypes = [dtype for _, _, dtype in network.inputs]
        yield Job(program, case.inputs, len(schedules), core.count, runs=0, warmup=0, input_dtypes=dtypes)


def _counted_scores(core: Core, job: Job) -> list[float]:
    """Score each call as the default was chosen, with its shares one by one as the time on one thread."""
    result = QemuRunner(core.costs.profile, dry=True).run(replace(job, runs=1))
    alone = [
        core.costs.counted_ms(Usage([[share] for stage in counts.usage.stages for share in stage]))[0]
        for counts in result.kernel_counts or []
    ]
    return [blend(core.count, *times) for times in zip(result.kernel_ms, alone, strict=True)]


def _tune_chain(
    runner: Runner, core: Core, chain: Chain, trials: int, conditions: Conditions | None
) -> tuning.Record:
    fitting = max(1, min(trials, int(_PROGRAM_BYTES // _bytes_of(core, chain))))
    schedules, case = list(islice(candidates(core, chain), fitting)), TuningCase(chain)
    is_timed = runner.timing == "measured"
    # The first call alone finds the scratch out of cache, so the default runs twice and counts once.
    with _job(runner.profile, core, case, [schedules[0], *schedules]) as job:
        timed = (
            run_at_full_clock(runner, replace(job, runs=_RUNS, warmup=3), conditions) if is_timed else None
        )
        scores = (timed.kernel_ms if timed else _counted_scores(core, job))[3::2]

    def is_right(index: int) -> bool:
        """Check a schedule's output. A count skips the arithmetic, slow to emulate, so only a winner runs."""
        if timed:
            return case.is_right(timed.outputs[index + 1])
        with _job(runner.profile, core, case, [schedules[index]]) as job:
            return case.is_right(runner.run(job).outputs[0])

    if timed and not is_right(0):
        raise EdgepackError(
            f"the default kernel for {chain.key} gives a wrong output; report this as a fault"
        )
    ranked = sorted(range(len(scores)), key=lambda i: scores[i] * (_NOISE if i else 1))
    best = next(i for i in ranked if i == 0 or is_right(i))
    return tuning.Record(
        schedule=schedules[best] if best else None,
        timing="measured" if timed else "estimated",
        gain=round(scores[0] / max(scores[best], 1e-9), 3),
    )
