"""edgepack against ncnn, LiteRT, XNNPACK, ONNX Runtime and MNN, on the same models. Prints Markdown tables.

    python -m benchmarks.compare FILE...
    python -m benchmarks.compare --models FOLDER --calibration FOLDER --coco FOLDER [--imagenet FOLDER]
    python -m benchmarks.compare [--board pi4] [--workload resnet18@160] [--bundles FOLDER]
    python -m benchmarks.compare --host me@mypi.local

The first races ONNX and LiteRT files, and the second the standing list of `networks.py`, each into one table
for a board. The third gives times, traffic and sizes for the workloads with seeded weights. With --host
those are timed on that board and estimated too, and one page of both is written.

ARM boards are estimated from counts under QEMU, which are kept in the cache; the host is timed.
"""

import os
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks import counts, networks, peers, race, tables
from benchmarks.board_check import check_board
from benchmarks.board_page import TITLE
from benchmarks.contest import Choice, Contest, WorkloadContest
from benchmarks.default_int8 import Sources, accuracy, require_data
from benchmarks.file_contest import FileContest
from benchmarks.litert_contest import LiteRTContest
from benchmarks.summary import summary
from benchmarks.tables import PEER_NAMES, PRECISIONS, Entrant, Figures
from benchmarks.workloads import COMPARED, workload_named
from edgepack.boards.local import LocalRunner
from edgepack.boards.select import find_target
from edgepack.cli.groups import with_groups
from edgepack.cli.options import OneHostGroup
from edgepack.formats.bundle import Bundle
from edgepack.hardware import timing
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.profile import Profile
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

BOARDS = ["pi3", "pi4", "pi5", "odroid", "host"]
CLAIMED = ["resnet56", "resnet18", "mobilenet_v2"]
"""The workloads that a board runs by default, and that end the standing list."""
STANDING = [*networks.TRAINED, *CLAIMED, *networks.LITERT]


def _times(title: str, board: str, figures: Figures) -> str:
    return tables.plain(f"{board}: {title}", figures) + tables.ratios(board, figures)


def _sizes(board: str, sizes: Figures) -> str:
    return tables.plain(f"{board}: MB of edgepack's programs", sizes) if sizes else ""


def _megabytes(bundles: dict[int, Bundle]) -> list[float]:
    return [bundle.program.stat().st_size / 1e6 for bundle in bundles.values()]


def estimated_tables(contests: list[Contest], profile: Profile, choice: Choice) -> str:
    threads = choice.threads_on(profile.cores)
    times: Figures = defaultdict(dict)
    traffic: Figures = defaultdict(dict)
    sizes: Figures = defaultdict(dict)
    errors: dict[str, float] = defaultdict(float)
    outside: dict[str, None] = {}
    for contest in contests:
        usages = {}
        for entrant, bundles in contest.bundles(profile, threads).items():
            note(f"Counting {entrant} on {contest.name} for {profile.name}")
            for count in threads if choice.check else ():
                contest.check_own(entrant, bundles, profile, count)
            usages[entrant] = [
                counts.count(bundles[count], contest.inputs, profile, count) for count in threads
            ]
            sizes[contest.name][entrant] = _megabytes(bundles)
        for entrant, task in contest.tasks(profile).items():
            note(f"Counting {entrant} on {contest.name} for {profile.name}")
            if choice.check:
                error, outside_xnnpack = contest.peer_error(task, profile)
                contest.converted.refuse(task, error)
                errors[entrant.precision] = max(errors[entrant.precision], error)
                outside |= {contest.name: None} if outside_xnnpack else {}
            usages[entrant] = [peers.count(replace(task, threads=count), profile) for count in threads]
        for entrant, counted in usages.items():
            times[contest.name][entrant] = [timing.price(profile, each).ms for each in counted]
            traffic[contest.name][entrant] = [each.traffic_bytes / 1e6 for each in counted]
    on = f"on {' / '.join(map(str, threads))} threads"
    text = _times(f"estimated ms {on}", profile.name, times)
    text += tables.plain(f"{profile.name}: simulated MB to and from memory {on}", traffic)
    text += _sizes(profile.name, sizes) + "The outputs were not checked.\n\n" * (not choice.check)
    if errors:
        largest = ", ".join(f"{error:.2g} in {precision}" for precision, error in errors.items())
        text += f"The peers' largest relative errors from PyTorch: {largest}.\n\n"
    if outside:
        text += f"LiteRT ran some or all of these without XNNPACK: {', '.join(outside)}.\n\n"
    return text


def timed_tables(contests: list[Contest], profile: Profile, choice: Choice, rounds: int) -> str:
    """The engines take turns, so that a busy spell on the machine falls on all of them."""
    threads = choice.threads_on(profile.cores)
    sizes: Figures = defaultdict(dict)
    timers: dict[tuple[str, Entrant], Callable[[int], list[float]]] = {}
    for contest in contests:
        for entrant, bundles in contest.bundles(profile, threads).items():
            timers[contest.name, entrant] = partial(contest.run, entrant, bundles, LocalRunner(profile))
            sizes[contest.name][entrant] = _megabytes(bundles)
        for entrant, task in contest.tasks(profile).items():
            timers[contest.name, entrant] = partial(contest.time_peer, task)
    samples: dict[tuple[str, Entrant, int], list[float]] = defaultdict(list)
    load = os.getloadavg()[0]
    for turn in range(rounds):
        note(f"Timing on the host, round {turn + 1} of {rounds}")
        for (name, entrant), measure in timers.items():
            for count in threads:
                samples[name, entrant, count] += measure(count)
    medians: Figures = defaultdict(dict)
    for name, entrant in timers:
        medians[name][entrant] = [statistics.median(samples[name, entrant, count]) for count in threads]
    title = f"measured median ms on {' / '.join(map(str, threads))} threads"
    text = _times(title, f"host ({profile.core})", medians) + _sizes("host", sizes)
    return text + f"Load average before timing: {load:.1f}, on {os.cpu_count()} CPUs.\n\n"


def race_tables(
    contests: list[Contest], profile: Profile, threads: int, rounds: int, accuracies: dict[str, str]
) -> str:
    if profile.qemu_cpu is None:
        load, kind = os.getloadavg()[0], f"host ({profile.core}): measured median ms"
        outcomes = {each.name: race.measured(each, profile, threads, rounds) for each in contests}
        ending = f"Load average before timing: {load:.1f}, on {os.cpu_count()} CPUs.\n\n"
    else:
        outcomes = {each.name: race.estimated(each, profile, threads) for each in contests}
        kind, ending = f"{profile.name}: estimated ms", ""
    on = f"on {threads} thread{'s' * (threads > 1)}"
    titles = {precision: f"{kind} in {precision} {on}" for precision in reversed(PRECISIONS)}
    scores = {"int8": accuracies}
    return "".join(summary(titles[each], outcomes, each, scores.get(each, {})) for each in titles) + ending


def chosen(kind: str, given: list[str] | None, known: Sequence[str]) -> list[str]:
    """Those given, or all."""
    if unknown := [name for name in given or [] if name not in known]:
        raise EdgepackError(f"unknown {kind} {unknown[0]!r}; choose among {', '.join(known)}")
    return given or list(known)


def with_rivals(workloads: list[str] | None) -> list[str]:
    pairs = ((workload_named(name).rival, name) for name in workloads or COMPARED)
    return list(dict.fromkeys(name for pair in pairs for name in pair if name))


ENGINES = ["edgepack", *PEER_NAMES]
Boards = Annotated[list[str] | None, typer.Option(help=f"Repeatable. Default: {', '.join(BOARDS)}.")]
Workloads = Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(COMPARED)}.")]


def _folder(help_text: str) -> typer.models.OptionInfo:
    return typer.Option(exists=True, file_okay=False, help=help_text, rich_help_panel="The standing list")


def main(
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="ONNX and LiteRT files. NAME_….tflite races as LiteRT's form of NAME.onnx."),
    ] = None,
    board: Boards = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(help=f"Repeatable: {', '.join(COMPARED)}. With --models: {', '.join(STANDING)}."),
    ] = None,
    engine: Annotated[
        list[str] | None,
        typer.Option(help=f"Repeatable: peers, {', '.join(ENGINES)}. A race shows others' kept counts too."),
    ] = None,
    precision: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Repeatable: {', '.join(PRECISIONS)}. A race has int8, and on the host also fp32."
        ),
    ] = None,
    bundles: Annotated[
        Path | None, typer.Option(help="Adds the programs in FOLDER/BOARD/WORKLOAD; see benchmarks.bundles.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns on the host or the board.")] = 5,
    runs: Annotated[int, typer.Option(min=1, help="Timed inferences in a turn.")] = Choice.runs,
    threads: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Repeatable. Default: 1 and 4. A race has 4, and on the host 1."),
    ] = None,
    check: Annotated[bool, typer.Option(help="Under QEMU, the outputs cost more than the counts.")] = True,
    out: Annotated[Path, typer.Option("--out", "-o", help="The page of --host.")] = Path("board-times.md"),
    models: Annotated[list[Path] | None, _folder("Repeatable: where its ONNX and LiteRT files are.")] = None,
    int8: Annotated[Path | None, _folder("Has edgepack's NAME.epk. One that is missing is made.")] = None,
    optimized: Annotated[Path | None, _folder("edgepack runs its NAME.epk for a lone NAME.tflite.")] = None,
    calibration: Annotated[Path | None, _folder("Pictures that calibrate classifiers and any FILE.")] = None,
    coco: Annotated[Path | None, _folder("With data.yaml, images/train2017 and images/val2017.")] = None,
    imagenet: Annotated[Path | None, _folder("Validation pictures, in a folder for each class.")] = None,
    score: Annotated[
        bool, typer.Option(help="Score on --coco and --imagenet. Kept scores show anyway.")
    ] = False,
    *,
    ssh: OneHostGroup,
) -> None:
    """Compare edgepack with its peers. Installs them in edgepack's cache folder."""
    engines = chosen("engine", engine, [*ENGINES, "peers"])
    choice = Choice(
        [*engines, *PEER_NAMES] if "peers" in engines else engines,
        chosen("precision", precision, PRECISIONS),
        bundles and bundles.resolve(),
        threads or Choice.threads,
        check,
        runs,
    )
    with tempfile.TemporaryDirectory(prefix="edgepack-compare-") as name:
        folder = Path(name)
        if files or models:
            if ssh.host or bundles or (files and (models or workload)):
                raise EdgepackError(
                    "FILE goes with none of --models and --workload, and a race with neither --host nor "
                    "--bundles; leave one out"
                )
            names = [] if files else chosen("network", workload, STANDING)
            sources = Sources(int8, calibration, imagenet, coco)
            raced = networks.named(files or [])
            raced += [networks.listed(name, models or []) for name in names if name not in CLAIMED]
            alone = [LiteRTContest(each.tflite, optimized, choice, folder) for each in raced if not each.onnx]
            raced = [each for each in raced if each.onnx]
            contests: list[Contest] = [FileContest(each, sources, choice, folder) for each in raced]
            contests += [WorkloadContest(name, choice, folder) for name in names if name in CLAIMED]
            for each in raced if "edgepack" in choice.engines and "int8" in choice.precisions else ():
                require_data(each, sources)
            accuracies = {each.name: accuracy(each, sources, score) for each in raced}
            if any(accuracies.values()):
                accuracies |= dict.fromkeys(CLAIMED, "random weights")
            for table in filter(None, (contests, alone)):
                _race(table, board or BOARDS, precision, threads, rounds, accuracies)
            return
        names = with_rivals(workload or (CLAIMED if ssh.host else None))
        contests = [WorkloadContest(name, choice, folder) for name in names]
        if ssh.host is not None:
            return _on_board(contests, board or ["auto"], ssh, rounds, out)
        for profile in [load_profile(name) for name in board or BOARDS]:
            if profile.qemu_cpu is None:
                print(timed_tables(contests, profile, choice, rounds), end="", flush=True)
            else:
                print(estimated_tables(contests, profile, choice), end="", flush=True)


def _race(
    contests: list[Contest],
    boards: list[str],
    precisions: list[str] | None,
    threads: list[int] | None,
    rounds: int,
    accuracies: dict[str, str],
) -> None:
    for profile in [load_profile(name) for name in boards]:
        is_host = profile.qemu_cpu is None
        choice = replace(
            contests[0].choice,
            precisions=precisions or ["int8", *["fp32"] * is_host],
            threads=threads or [1 if is_host else 4],
        )
        for contest in contests:
            contest.choice = choice
        for count in choice.threads_on(profile.cores):
            print(race_tables(contests, profile, count, rounds, accuracies), end="", flush=True)


def _on_board(contests: list[Contest], boards: list[str], ssh: OneHostGroup, rounds: int, out: Path) -> None:
    if len(boards) > 1:
        raise EdgepackError("--host names one board, and --board was given several times; give it once")
    if out.exists() and not (out.is_file() and out.read_bytes().startswith(TITLE.encode())):
        raise EdgepackError(f"{out} exists, and is no page of this command; name another with -o")
    login = asdict(ssh)
    page = check_board(contests, find_target(boards[0], login.pop("host"), **login), rounds, out)
    print(page.markdown(), end="")
    if page.failures:
        raise EdgepackError(f"{len(page.failures)} of the runs failed; {out} says why, and has the others")
    note(f"Wrote {out}." + " Please send it to us." * (page.timing == "measured"))


def run(command: Callable[..., None]) -> None:
    # Or the last bits of the weights, and so the cache's keys, vary with the threads.
    torch.set_num_threads(1)
    try:
        typer.run(command)
    except EdgepackError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    run(with_groups(main))
