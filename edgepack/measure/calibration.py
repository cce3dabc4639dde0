"""`edgepack.calibrate`: time a set of networks on a board, and fit the latency model's scales to them."""

import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import compress, product
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from scipy.optimize import nnls

from edgepack.boards.runner import Runner
from edgepack.boards.select import Hosts, SshKeywords, find_target
from edgepack.compiler.verify import verify
from edgepack.formats.calibration import Calibration, Fit, calibration_path, hardware_of, read_calibration
from edgepack.hardware.cost import CAUSES, FAMILIES
from edgepack.hardware.profile import Profile
from edgepack.measure.full_clock import run_at_full_clock
from edgepack.measure.interleaved import compiled_job, undisturbed_ms
from edgepack.measure.latency import LatencyModel, weight_bytes
from edgepack.measure.probes import probe_networks
from edgepack.models.model import Model
from edgepack.util import progress
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, write_atomic

_RUNS = 10
_TURNS = 9
_PULL = 0.03


@dataclass(frozen=True)
class Timed:
    amounts: np.ndarray
    """These are the model's milliseconds, as `[calls, causes]`."""
    ms: np.ndarray
    """These are the measured milliseconds of each call."""


def calibrate(
    board: StrPath | Profile | None,
    *,
    host: Hosts = None,
    threads: Sequence[int] | None = None,
    networks: Iterable[Model] | None = None,
    **ssh: Unpack[SshKeywords],
) -> tuple[Path, Calibration]:
    """Measure the board, and save the result in the project, where every later prediction finds it."""
    with find_target(board, host, **ssh).open() as runner:
        profile = runner.profile
        if runner.timing == "estimated":
            raise EdgepackError(
                f"calibrating needs real times, and QEMU has none; give the --host of a {profile.name}"
            )
        if runner.timing == "emulated":
            raise EdgepackError(
                f"{runner.host} is an emulated machine, whose times say nothing; use a real board"
            )
        earlier = read_calibration(profile)
        counts = sorted({min(count, runner.cores) for count in threads or (1, runner.cores)})
        models = list(networks or probe_networks())
        timed = time_networks(runner, models, counts)
    fits = {count: fit_scales(timed[count]) for count in counts}
    calibration = Calibration(
        board=profile.name,
        core=profile.core,
        hardware=hardware_of(profile),
        source=f"a fit to {len(models)} networks measured on this board on {date.today()}",
        fits=(earlier.fits if earlier else {}) | fits,
    )
    path = calibration_path(profile)
    write_atomic(path, calibration.model_dump_json(indent=1) + "\n")
    return path, calibration


def time_networks(runner: Runner, models: Sequence[Model], threads: Sequence[int]) -> dict[int, list[Timed]]:
    """Time the networks, by thread count. On this machine they take turns, so no busy spell spoils one."""
    profile, conditions = runner.profile, runner.conditions()
    networks, jobs = [], []
    turns: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="edgepack-calibrate-") as folder:
        for number, model in enumerate(progress.track(models, "Building networks")):
            networks.append(LatencyModel(profile, max(threads)).lower(model.graph))
            job = compiled_job(networks[-1], profile, Path(folder, str(number)))
            jobs.append(replace(job, runs=_RUNS, warmup=4, trace=True))
        visits = product(range(1 if runner.host else _TURNS), range(len(jobs)), threads)
        for turn, number, count in progress.track(list(visits), "Timing them"):
            result = run_at_full_clock(runner, replace(jobs[number], threads=count), conditions)
            if turn == 0:
                verify(models[number], jobs[number].inputs, result.outputs, result.trace)
            turns[number, count].append(np.array([statistics.median(result.samples_ms), *result.kernel_ms]))

    def timed(number: int, count: int) -> Timed:
        whole, *calls = (undisturbed_ms(list(column)) for column in np.transpose(turns[number, count]))
        works = [step.kernel.work for step in networks[number].steps]
        # Timing each call disturbs it a little, so scale the calls to the whole.
        ms = np.array(calls) * whole / sum(calls)
        return Timed(LatencyModel(profile, count).causes(works, weight_bytes(networks[number])), ms)

    return {count: [timed(number, count) for number in range(len(jobs))] for count in threads}


def _scales(networks: Sequence[Timed]) -> np.ndarray:
    """Fit a scale for each cause, by least squares on each call's relative error, weighted by its share of
    its network. A few rounds of reweighting keep one disturbed or odd kernel from bending the rest.

    A weak pull towards 1 settles causes that the times hardly show, lest the chooser take them as free.
    """
    amounts = np.concatenate([each.amounts for each in networks])
    ms = np.concatenate([each.ms for each in networks])
    shares = np.concatenate([each.ms / each.ms.sum() for each in networks])
    rows = amounts / np.maximum(ms, 1e-6)[:, None]
    weights, pull = np.sqrt(shares), np.full(len(CAUSES), _PULL)
    for _ in range(5):
        scales = nnls(np.vstack([rows * weights[:, None], np.diag(pull)]), np.append(weights, pull))[0]
        weights = np.sqrt(shares / np.maximum(np.abs(rows @ scales - 1), 0.1))
    return scales


def fit_scales(networks: Sequence[Timed]) -> Fit:
    if len(networks) < 3:
        raise EdgepackError(f"a calibration needs at least 3 networks, and has {len(networks)}; give more")
    errors = [
        abs((left_out.amounts @ _scales([*networks[:i], *networks[i + 1 :]])).sum() / left_out.ms.sum() - 1)
        for i, left_out in enumerate(networks)
    ]
    # What no network did gets no scale, rather than one of zero.
    totals, scales = sum(each.amounts.sum(axis=0) / each.ms.sum() for each in networks), _scales(networks)
    fitted: dict[Any, float] = dict(compress(zip(CAUSES, scales, strict=True), np.array(totals) > 0))
    fitted["pipeline"] = np.average(scales[: len(FAMILIES)], weights=np.array(totals)[: len(FAMILIES)])
    rounded = {cause: float(f"{scale:.4g}") for cause, scale in fitted.items()}
    return Fit(scales=rounded, error=round(float(np.median(errors)), 4))
