"""`benchmarks.compare --host`: time every engine on a board in turns, then estimate the same runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import counts, peers
from benchmarks.board_page import BoardPage, Case
from benchmarks.contest import Contest
from benchmarks.on_board import BoardBench, EngineFailed, failing_alone
from benchmarks.tables import Entrant
from edgepack.boards.select import Target
from edgepack.formats.bundle import Bundle
from edgepack.hardware import timing
from edgepack.hardware.timing import Usage
from edgepack.util.errors import EdgepackError
from edgepack.util.files import require_writable, write_atomic
from edgepack.util.progress import note, track

Counters = dict[Case, Callable[[], Usage]]


def check_board(contests: Sequence[Contest], target: Target, rounds: int, out: Path) -> BoardPage:
    """The page is written as it grows, so that an interruption keeps the times that were taken."""
    require_writable(out)
    counters: Counters = {}
    with BoardBench(target.profile, target.hosts[0], target.options) as bench:
        page = _empty_page(bench)
        for contest in contests:
            counters |= _take_turns(contest, bench, page, rounds)
            write_atomic(out, page.markdown())
            bench.forget_models()
    note(f"The board is free again, and its times are in {out}.")
    for case, count in track(list(counters.items()), "Estimating the same runs under QEMU"):
        page.estimated_ms[case] = timing.price(page.profile, count()).ms
        write_atomic(out, page.markdown())
    return page


def _empty_page(bench: BoardBench) -> BoardPage:
    probe, profile, conditions = bench.probe, bench.profile, bench.conditions()
    if profile.qemu_cpu is None:
        raise EdgepackError(
            f"{bench.host} has the profile {profile.name}, for which nothing is estimated; "
            "name an ARM board, or run this there with --board host"
        )
    if conditions.top_clock_mhz:
        profile = profile.model_copy(update={"clock_ghz": conditions.top_clock_mhz / 1e3})
    board = f"{probe.model or 'unnamed'}, {probe.cores}, {probe.machine}"
    return BoardPage(board, profile, bench.timing, [conditions])


def _take_turns(contest: Contest, bench: BoardBench, page: BoardPage, rounds: int) -> Counters:
    """Fills in the page, and tells how to count each case that ran."""
    profile, choice = bench.profile, contest.choice
    threads = choice.threads_on(bench.cores)

    def own(entrant: Entrant, bundle: Bundle, count: int) -> list[float]:
        result = bench.run(contest.job(bundle, count))
        page.clocks_mhz += filter(None, [result.clock_mhz])
        with failing_alone():
            contest.check_result(entrant, bundle, result)
        return result.samples_ms

    def peer(task: peers.Task) -> list[float]:
        report = bench.time_peer(task, choice.warmup, choice.runs)
        if report.outside_xnnpack:
            page.outside_xnnpack.add(contest.name)
        with failing_alone():
            contest.converted.check(task, report.outputs)
        return report.samples_ms

    timers: dict[Case, Callable[[], list[float]]] = {}
    counters: Counters = {}
    for entrant, bundles in contest.bundles(profile, threads).items():
        for count, bundle in bundles.items():
            case = Case(contest.name, entrant, count)
            timers[case] = partial(own, entrant, bundle, count)
            counters[case] = partial(counts.count, bundle, contest.inputs, profile, count)
    for entrant, task in contest.tasks(profile).items():
        for count in threads:
            case, threaded = Case(contest.name, entrant, count), replace(task, threads=count)
            timers[case], counters[case] = partial(peer, threaded), partial(peers.count, threaded, profile)
    for turn in range(rounds):
        note(f"Timing {contest.name} on {bench.host}, round {turn + 1} of {rounds}")
        for case in [case for case in timers if case not in page.failures]:
            try:
                page.samples_ms[case] += timers[case]()
            except EngineFailed as error:
                page.failures[case] = str(error)
        page.conditions.append(bench.conditions())
    return {case: count for case, count in counters.items() if case not in page.failures}
