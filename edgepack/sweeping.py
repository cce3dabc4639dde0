"""`edgepack.sweep` reports on one model under several methods and budgets, on several boards.

Each compressed model and each run is stored as soon as it is done, so the same command goes on from there.
Each has a key, made of all that it depends on, and is made again when that changes.
"""

import secrets
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from pydantic import BaseModel

from edgepack.boards.runner import Runner
from edgepack.boards.select import SshKeywords, find_target
from edgepack.compiler.tuning import Tuning
from edgepack.compression import compress_with_plan
from edgepack.compression.latency_budget import parse_latency
from edgepack.deployment.build import build
from edgepack.deployment.trial import Trial
from edgepack.formats.calibration import read_calibration
from edgepack.formats.preprocessing import PreprocessingSource
from edgepack.formats.record import RunRecord, SomeRunsFailed, read_records, records_json
from edgepack.hardware.core import Core
from edgepack.hardware.profile import Profile
from edgepack.methods.core.options import flag
from edgepack.methods.layers import Budget, macs
from edgepack.methods.registry import BUDGETS, either, find_method, swept_goals
from edgepack.models.inputs import read_inputs
from edgepack.models.model import Model, model_digest
from edgepack.models.sources import ModelSource, ShapeSource, open_model, save
from edgepack.report.write import report_files
from edgepack.tasks.scores import Scores
from edgepack.training.api import private_copy
from edgepack.training.checkpoint import remove_checkpoints
from edgepack.training.data import Data, open_data
from edgepack.training.evaluation import score
from edgepack.util.digests import code_digest, digest
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, refuse_overwrite, write_atomic
from edgepack.util.function_digest import function_digest
from edgepack.util.progress import note, step
from edgepack.util.store import Store
from edgepack.util.validation import load_json

Board = StrPath | Profile
_SETTINGS = "sweep.json"


class PointsFailed(SomeRunsFailed):
    """Some points of a sweep failed."""


@dataclass(frozen=True)
class Point:
    method: str
    goal: str | None = None
    value: float | str | None = None

    @property
    def name(self) -> str:
        value = f"{self.value:g}" if isinstance(self.value, float) else self.value
        return f"{self.method}-{self.goal}-{value}" if self.goal else self.method

    @property
    def series(self) -> str:
        """Points of one series are joined by a line in the figures."""
        return f"{self.method} by {self.goal}" if self.goal else self.method


class _Settings(BaseModel):
    """These say what a sweep is of. Its folder is never used for another."""

    version: Literal[1] = 1
    model: str
    data: str | None
    settings: dict[str, str]


class _Scored(BaseModel):
    version: Literal[1] = 1
    top1: float | None


def points_of(methods: Sequence[str], goals: Mapping[str, Sequence[float | str]]) -> list[Point]:
    """Pair each method with each budget that applies to it."""
    chosen = [find_method(name) for name in methods]
    for goal, able in swept_goals().items():
        if goals[goal] and not set(methods) & set(able):
            raise EdgepackError(f"{flag(goal)} applies to no method given; add --method {able[0]}")
    points = []
    for method in chosen:
        found = [(goal, value) for goal in method.swept for value in goals[goal]]
        if not found and method.needs_goal:
            raise EdgepackError(
                f"--method {method.name} has no budget; give {either(map(flag, method.swept))}"
            )
        for goal, value in found:  # Each checks its value.
            if goal == "latency":
                parse_latency(value)
            elif goal in BUDGETS:
                Budget(goal, macs, float(value))
            else:
                method.options(**{goal: value})  # type: ignore[arg-type]
        points += [Point(method.name, *each) for each in found] or [Point(method.name)]
    return list(dict.fromkeys(points))


def sweep(
    model: ModelSource,
    boards: Board | Sequence[Board],
    out: StrPath,
    *,
    methods: str | Sequence[str] = "lowrank",
    weights: StrPath | None = None,
    shape: ShapeSource | None = None,
    example_input: Any = None,
    outputs: str | Sequence[str] | None = None,
    data: Any = None,
    preprocessing: PreprocessingSource = None,
    trust_data: bool = False,
    threads: int | None = None,
    host: str | None = None,
    emulate: bool = False,
    **settings: Any,
) -> list[RunRecord]:
    """Compress, run and check every point on every board, and write the models and the report to `out`.

    `settings` are the lists of budgets, as in `flops=[0.3, 0.5]` or `ratio=[10]`, `deploy`'s SSH keywords,
    and those for every compression, such as `epochs`. Nothing is left deployed on a board. If some points
    fail, the report is written all the same, and `PointsFailed` carries the records of the rest.
    """
    goals = {goal: settings.pop(goal, ()) for goal in swept_goals()}
    points = points_of([methods] if isinstance(methods, str) else methods, goals)
    boards = [boards] if isinstance(boards, str) or not isinstance(boards, Sequence) else boards
    if not boards or (host and len(boards) > 1):
        raise EdgepackError("give one --board with --host, or several with their hosts in edgepack.toml")
    if settings.get("epochs") and data is None:
        raise EdgepackError("--epochs needs examples to train on; give --data")
    refuse_overwrite([out], [model, weights, data, *boards])
    ssh = {name: settings.pop(name) for name in SshKeywords.__optional_keys__ & settings.keys()}
    targets = [find_target(board, host, emulate=emulate, **ssh) for board in dict.fromkeys(boards)]
    with step("Opening the model"):
        opened = open_model(model, weights=weights, shape=shape, example_input=example_input, outputs=outputs)
        original = private_copy(opened, preprocessing)

    records: list[RunRecord] = []
    failures: list[str] = []
    examples = (
        None
        if data is None
        else open_data(data, original, trust=trust_data, own_task=_has_own_task(settings))
    )
    with Store(Path(out), _SETTINGS, ["*"]) as store:
        sweeper = _Sweeper(store, original, data, examples, trust_data, settings)
        for target in targets:
            try:
                with target.open() as runner:
                    count = threads or target.threads
                    dense = sweeper.run(None, runner, count)
                    records.append(dense)
                    for point in points:
                        try:
                            record = sweeper.run(point, runner, count)
                        except EdgepackError as error:
                            failures.append(f"{point.name} on {runner.profile.name}: {error}")
                            note(f"warning: {failures[-1]}")
                        else:
                            records.append(record.model_copy(update={"original": dense.as_original()}))
            except EdgepackError as error:
                if len(targets) == 1:
                    raise
                failures.append(f"{target.profile.name if target.profile else target.hosts[0]}: {error}")
        if records:
            with step("Writing the report"):
                files = report_files(records, failures=failures, figure_format="svg")
            with store.making("report") as scratch:
                for name, content in (files | {"run.json": records_json(records, True).encode()}).items():
                    write_atomic(scratch / name, content)
            note(f"Report: {Path(out) / 'report.html'}")
    if failures:
        raise PointsFailed("part of the sweep failed; the same command tries it again", failures, records)
    return records


def _board_key(runner: Runner, threads: int | None) -> str:
    """Digest all that a time on this board depends on, besides the model and edgepack itself."""
    profile = runner.profile
    machine = runner.machine()
    return digest(profile, threads, Tuning.load(Core.of(profile)).records, read_calibration(profile), machine)


def _top1(scores: Scores | None) -> float | None:
    """Return a classifier's score. The reports rank other models by the loss that each carries."""
    return scores.top1 if scores and scores.name == "top1" else None


def _has_own_task(settings: dict[str, Any]) -> bool:
    return any(map(callable, settings.values()))


class _Sweeper:
    """This fills the store's `models/` and `runs/`, each entry when it is first wanted."""

    def __init__(
        self,
        store: Store,
        original: Model,
        data: Any,
        source: Data | None,
        trust: bool,
        settings: dict[str, Any],
    ) -> None:
        self.store, self.original, self.data, self.settings = store, original, data, settings
        self.trust = trust
        own_task = _has_own_task(settings)
        self._samples = source.test if source and not own_task else None
        self._as_read = replace(original, preprocessing=source.preprocessing) if source else original
        # A user's loss or metric may read anything, so what was made with one is never taken for the same.
        self._opaque = secrets.token_hex() if own_task else None
        described = type(data).__name__
        if isinstance(data, str | Path):
            described = str(Path(data).resolve() if Path(data).exists() else data)
        texts = {name: getattr(value, "__name__", None) or str(value) for name, value in settings.items()}
        texts.pop("device", None)  # A sweep may go on elsewhere.
        # Random weights may be drawn anew by each run, and one draw is as good as another.
        identity = f"{original.name} {model_digest(original, weights=not original.random_weights)}"
        now = _Settings(model=identity, data=None if data is None else described, settings=texts)
        self._claim(now)
        self._sources = digest(
            now,
            original.graph.outputs,
            original.random_weights,
            source and source.fingerprint(),
            [function_digest(value) for value in settings.values() if callable(value)],
            code_digest(),
        )
        self._failed: dict[str, EdgepackError] = {}

    def _claim(self, now: _Settings) -> None:
        store, path = self.store, self.store.folder / _SETTINGS
        is_current = store.has(code_digest(), _SETTINGS)
        if path.exists() and not store.is_damaged(_SETTINGS):
            old = load_json(_Settings, path, "a sweep's settings")
            if not is_current and old.model.rpartition(" ")[0] == self.original.name:
                old.model = now.model  # Another release digests the same model differently.
            for name, value in old:
                if value != getattr(now, name):
                    raise EdgepackError(
                        f"{store.folder} holds a sweep of other {name} ({value}, not {getattr(now, name)}); "
                        "choose another --out, or delete it"
                    )
        if not is_current:
            with store.making(code_digest()) as scratch:
                write_atomic(scratch / _SETTINGS, now.model_dump_json(indent=1) + "\n")

    def run(self, point: Point | None, runner: Runner, threads: int | None) -> RunRecord:
        """Return the record of a run of the point's model, or without a point of the original."""
        profile = runner.profile
        name = point.name if point else "dense"
        setting = f"{profile.name}-{threads or 'all'}"
        board, timed = _board_key(runner, threads), point and point.goal == "latency"
        note(f"{name} on {profile.name}:")
        key = digest(self._sources, board if timed else None)
        model, top1 = self._model(point, f"{name}-{setting}" if timed else name, key, profile, threads)
        where = runner.host or "here"
        key = digest(key, self._opaque, board, top1, point and model_digest(model))
        file = f"runs/{quote(f'{name}-{setting}-{where}', safe='')}-{key}.json"
        if self.store.has(key, file):
            note("It is done already.")
            return read_records(self.store.folder / file)[0]
        with tempfile.TemporaryDirectory(prefix="edgepack-sweep-") as folder:
            bundle = build(model, profile, folder, threads=threads, library=False, check=False)
            with step("Running, and checking against PyTorch"):
                record, _ = Trial(model, read_inputs(model, []), threads).run(runner, bundle)
        record = record.model_copy(update={"top1": top1, "method": point.series if point else "dense"})
        with self.store.making(key) as scratch:
            write_atomic(scratch / file, records_json([record], False))
        return record

    def _model(
        self, point: Point | None, name: str, key: str, profile: Profile, threads: int | None
    ) -> tuple[Model, float | None]:
        """Return the point's model, with its top-1 if there are labelled examples."""
        if name in self._failed:
            raise self._failed[name]
        stem, folder = f"models/{quote(name, safe='')}", self.store.folder
        scored, made = f"{stem}.json", digest(key, self._opaque)
        if not self.store.has(made, scored, *([f"{stem}.epk", f"{stem}.plan.json"] if point else [])):
            checkpoint = self.store.checkpoint(stem, key)
            try:
                with self.store.making(made) as scratch:
                    if point:
                        top1 = self._compress(point, scratch / f"{stem}.epk", checkpoint, profile, threads)
                    else:
                        top1 = self._score_original()
                    write_atomic(scratch / scored, _Scored(top1=top1).model_dump_json() + "\n")
            except EdgepackError as error:
                self._failed[name] = error
                raise
            remove_checkpoints(checkpoint)
        top1 = load_json(_Scored, folder / scored, "a sweep's score").top1
        return open_model(folder / f"{stem}.epk") if point else self.original, top1

    def _score_original(self) -> float | None:
        if not self._samples:
            return None
        return _top1(score(self._as_read, self._samples, device=self.settings.get("device"), title="Scoring"))

    def _compress(
        self, point: Point, path: Path, checkpoint: Path, profile: Profile, threads: int | None
    ) -> float | None:
        goal: dict[str, Any] = {point.goal: point.value} if point.goal else {}
        if point.goal == "latency":
            goal |= {"board": profile, "threads": threads}
        result = compress_with_plan(
            self.original,
            point.method,
            data=self.data,
            trust_data=self.trust,
            checkpoint=checkpoint,
            **goal,
            **self.settings,
        )
        note("\n".join(result.findings()))
        save(replace(result.model, name=f"{self.original.name}-{point.name}"), path)
        result.plan.save(path.with_suffix(".plan.json"))
        return _top1(result.after)
