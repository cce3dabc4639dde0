"""Open a model, build it, run it on the board, check it against PyTorch, and report."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from edgepack.boards.runner import Runner
from edgepack.boards.select import Hosts, SshKeywords, Target, find_target
from edgepack.boards.ssh import SshRunner, naming
from edgepack.deployment import HostsFailed
from edgepack.deployment.policy import ReplacePolicy
from edgepack.formats.bundle import MANIFEST, Bundle, open_bundle
from edgepack.formats.preprocessing import PreprocessingSource
from edgepack.formats.project import RUNS_FOLDER, load_project, new_folder
from edgepack.formats.record import RunRecord, Runs, read_records, record_files, records_json
from edgepack.hardware.profile import Profile
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, refuse_overwrite, require_writable, write_atomic
from edgepack.util.progress import note, step

if TYPE_CHECKING:
    import torch

    from edgepack.deployment.trial import Trial
    from edgepack.models.model import Model


_REPORT_FILES = ("run.json", "report.html", "layers.csv")


def deploy(
    model: StrPath | torch.nn.Module | Model | None = None,
    board: StrPath | Profile | None = None,
    *,
    host: Hosts = None,
    example_input: Any = None,
    outputs: str | Sequence[str] | None = None,
    weights: StrPath | None = None,
    shape: str | Sequence[int] | None = None,
    preprocessing: PreprocessingSource = None,
    bundle: StrPath | Bundle | None = None,
    inputs: Any = None,
    save_output: StrPath | Sequence[StrPath] | None = None,
    threads: int | None = None,
    runs: int | None = None,
    warmup: int = 3,
    original: Runs | None = None,
    out: StrPath | None = None,
    emulate: bool = False,
    replace: bool | None = None,
    timeout_s: int = 600,
    **ssh: Unpack[SshKeywords],
) -> RunRecord | list[RunRecord]:
    """Build the model, run it, check it against PyTorch, and write `run.json` and `report.html` to `out`.

    The arguments are those of `edgepack deploy`, and `edgepack.toml` fills in what is missing. A module
    needs an `example_input`. `inputs` is a file, an array or a tensor, or a list with one for each input.
    `preprocessing` is a dict with any of `mean`, `std`, `resize`, `fit`, `classes`, `task`, and
    an SSD's `anchors`, `anchor_format`, `offsets`, `variances` and `scores`.
    `bundle` is an earlier build of the model, to run in place of a new one.

    On a host, the model replaces only an earlier version of itself, and random or shipped weights replace
    nothing. `replace=True` deploys it whatever the board holds, and `replace=False` never does.

    Returns the record, or a list of them for several hosts. If only some of those fail, the report is
    written all the same, and `HostsFailed` carries the records of the rest.
    """
    project = load_project()
    model = project.model if model is None else model
    known = project.model_keywords(model, weights, shape, preprocessing, outputs)
    if example_input is not None:
        known["shape"] = shape
    prebuilt = (
        open_bundle(bundle.directory if isinstance(bundle, Bundle) else Path(bundle)) if bundle else None
    )
    if board is None and prebuilt:
        board = prebuilt.manifest.board
    target = find_target(board, host, emulate=emulate, project=project, **ssh)
    several = len(target.hosts) > 1
    limits = {"threads": (threads, 1), "runs": (runs, 1), "warmup": (warmup, 0), "timeout": (timeout_s, 1)}
    for name, (value, least) in limits.items():
        if value is not None and value < least:
            raise EdgepackError(f"--{name} is {value}; choose {least} or more")
    saved = [Path(path) for path in _listed(save_output)]
    for path in (Path(out or RUNS_FOLDER, "run.json"), *saved):
        require_writable(path)
    original = list(record_files(original or []))
    originals = read_records(original)
    sources = [model, known["weights"], board, *_listed(inputs), *original]
    sources += [prebuilt.program, prebuilt.directory / MANIFEST] if prebuilt else []
    reports = [Path(out, name) for name in _REPORT_FILES] if out else []
    refuse_overwrite([*saved, *reports], sources)
    if replace and not target.hosts:
        raise EdgepackError("--replace needs a board to deploy to; give --host, or drop it")

    with ExitStack() as stack:
        # Before the slow imports and the build, so that a prompt or a wrong address comes at once.
        remotes, failures = _connect(target, stack) if target.hosts else ([], [])
        runners: Sequence[Runner] = remotes or [stack.enter_context(target.open())]
        opened = _open(model, example_input=example_input, **known)
        from edgepack.deployment.frames import frame_pixels
        from edgepack.deployment.outputs import encode_output, output_paths, predictions
        from edgepack.deployment.trial import Trial

        trial = Trial(
            opened, _read_inputs(opened, inputs), threads or target.threads, runs, warmup, timeout_s
        )
        trial.pixels = frame_pixels(opened, _listed(inputs))
        saved = output_paths(saved, [opened.graph.shapes[name] for name in opened.graph.outputs], opened)
        refuse_overwrite([*saved, *reports], sources)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="edgepack-")))
        bundles = _build(opened, [runner.profile for runner in runners], trial.threads, prebuilt, folder)
        policy = ReplacePolicy.of(model, known["weights"], opened, project, replace)
        with step("Running, and checking against PyTorch"):
            if remotes:
                outcomes = _run_on_hosts(trial, remotes, bundles, policy, failures if several else None)
            else:
                outcomes = [trial.run(runner, bundles[runner.profile]) for runner in runners]
    if not outcomes:
        raise HostsFailed(failures, [])

    # Scores for random pixels, or from random weights, mean nothing.
    is_meaningful = bool(_listed(inputs)) and not opened.random_weights
    classes = opened.preprocessing.classes if is_meaningful and opened.preprocessing else None
    records = [
        _with_original(record, originals).model_copy(
            update={"predictions": predictions(record.frame, results[0], classes)}
        )
        for record, results in outcomes
    ]
    if not all(record.original for record in records):
        from edgepack.deployment.dense_baseline import with_dense_baseline

        profiles = {runner.profile.name: runner.profile for runner in runners}
        records = [
            record if record.original else with_dense_baseline(record, opened.graph, profiles[record.board])
            for record in records
        ]
    files = {
        path: encode_output(output, path, opened.preprocessing, opened.input_shapes[0])
        for path, output in zip(saved, outcomes[0][1], strict=False)
    }
    _write(records, failures, several, Path(out) if out else None, files)
    if failures:
        raise HostsFailed(failures, records)
    return records if several else records[0]


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _connect(target: Target, stack: ExitStack) -> tuple[list[SshRunner], list[str]]:
    """Connect to one host after another, since each may ask a question. Return the runners and failures."""
    runners, failures = [], []
    for host in target.hosts:
        try:
            runner = stack.enter_context(SshRunner(target.profile, host, target.options))
        except EdgepackError as error:
            if len(target.hosts) == 1:
                raise
            failures.append(str(error))
        else:
            note(f"{host}: {runner.probe.cores}; using the profile {runner.profile.name}.")
            runners.append(runner)
    if not runners:
        raise HostsFailed(failures, [])
    return runners, failures


def _open(model: Any, **keywords: Any) -> Model:
    with step("Opening the model"):
        from edgepack.models.sources import open_model
        from edgepack.models.zoo import DEFAULT

        return open_model(DEFAULT if model is None else model, **keywords)


def _read_inputs(model: Model, inputs: Any) -> list[np.ndarray]:
    import torch

    from edgepack.models.inputs import read_inputs

    # Arrays go through files, so that they meet the same checks and conversions.
    with tempfile.TemporaryDirectory(prefix="edgepack-") as folder:
        paths = _listed(inputs)
        for index, given in enumerate(paths):
            if isinstance(given, np.ndarray | torch.Tensor):
                paths[index] = Path(folder, f"input-{index}.npy")
                np.save(paths[index], given if isinstance(given, np.ndarray) else given.numpy(force=True))
        return read_inputs(model, [Path(path) for path in paths])


def _build(
    model: Model, profiles: list[Profile], threads: int | None, prebuilt: Bundle | None, folder: Path
) -> dict[Profile, Bundle]:
    from edgepack.deployment.build import build

    if prebuilt is None:
        return {
            profile: build(model, profile, folder / str(index), threads=threads, library=False, check=False)
            for index, profile in enumerate(dict.fromkeys(profiles))
        }
    manifest = prebuilt.manifest
    for profile in profiles:
        if (manifest.isa, manifest.core) != (profile.isa, profile.core):
            raise EdgepackError(
                f"{prebuilt.directory} is built for {manifest.board} ({manifest.core}, {manifest.isa}), "
                f"not for {profile.name}; build it again with --board {profile.name}"
            )
    if list(map(tuple, manifest.input_shapes)) != model.input_shapes:
        raise EdgepackError(
            f"{prebuilt.directory} is a build of {manifest.model} for inputs {manifest.input_shapes}, and "
            f"{model.name} takes {model.input_shapes}; name the model that it was built from"
        )
    return dict.fromkeys(profiles, prebuilt)


def _run_on_hosts(
    trial: Trial,
    runners: list[SshRunner],
    bundles: dict[Profile, Bundle],
    policy: ReplacePolicy,
    failures: list[str] | None,
) -> list[tuple[RunRecord, list[np.ndarray]]]:
    """Run side by side, and apply the policy on each host. Errors go to `failures`, if that is a list."""

    def run_one(runner: SshRunner) -> tuple[RunRecord, list[np.ndarray]]:
        bundle = bundles[runner.profile]
        # Closed at once, since another of the hosts may be the same board, waiting for its lock.
        with runner, naming(runner.host):
            record, outputs = trial.run(runner, bundle)
            return record.model_copy(update=policy.settle(runner, bundle)), outputs

    if failures is None:
        return [run_one(runners[0])]
    outcomes = []
    pool = ThreadPoolExecutor(len(runners))
    try:
        for future in [pool.submit(run_one, runner) for runner in runners]:
            try:
                outcomes.append(future.result())
            except EdgepackError as error:
                failures.append(str(error))
    finally:
        # After an interrupt, the workers end when the caller closes their connections.
        pool.shutdown(wait=False)
    return outcomes


def _with_original(record: RunRecord, originals: list[RunRecord]) -> RunRecord:
    peers = [other for other in originals if not record.mismatch(other)]
    if peers:
        nearest = max(peers, key=lambda other: other.host == record.host)
        return record.model_copy(update={"original": nearest.as_original()})
    if originals:
        nearest = max(originals, key=lambda other: other.setting == record.setting)
        note(
            f"warning: the run on {record.board} is not compared with --original: {record.mismatch(nearest)}"
        )
    return record


def _write(
    records: list[RunRecord], failures: list[str], as_list: bool, out: Path | None, files: dict[Path, bytes]
) -> None:
    """Write the run's files. Everything is rendered before anything is written, and `run.json` comes last."""
    with step("Writing the report"):
        from edgepack.report.write import report_files

        report = report_files(records, failures=failures)
    out = out or new_folder(f"{records[0].model}-{records[0].board}")
    files = files | {out / name: content for name, content in report.items()}
    files[out / "run.json"] = records_json(records, as_list).encode()
    for path, content in files.items():
        write_atomic(path, content)
    note(f"Report: {out / 'report.html'}")
