"""Many networks in every engine that can run them. An engine that cannot is noted, and the race goes on."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from benchmarks import counts, peers
from benchmarks.contest import Contest
from benchmarks.file_contest import GIVEN
from benchmarks.litert_contest import LEADING
from benchmarks.summary import Outcome
from benchmarks.tables import Entrant
from edgepack.boards.local import LocalRunner
from edgepack.hardware import timing
from edgepack.hardware.profile import Profile
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note


@contextmanager
def _noting_failure(row: dict[Entrant, Outcome], entrant: Entrant) -> Iterator[None]:
    try:
        yield
    except EdgepackError as error:
        note(f"{entrant}: {error}")
        row[entrant] = Outcome(failure=str(error).strip().splitlines()[-1])


def _checked(contest: Contest, entrant: Entrant, profile: Profile, emulated: bool) -> Outcome:
    """Rounding can ruin a network, so the peer's float32 file has to show the conversion right."""
    task, native = contest.task(entrant, profile), None if entrant.engine != "xnnpack" else profile
    if entrant.form not in (GIVEN, LEADING):
        exact = contest.task(Entrant(entrant.engine), profile)
        contest.converted.refuse(exact, contest.peer_error(exact, native)[0])
    error, outside_xnnpack = contest.peer_error(task, profile if emulated else native)
    outside_xnnpack |= entrant.engine == "litert" and profile.isa == "armv7"  # That wheel has none.
    return Outcome(error=error, outside_xnnpack=outside_xnnpack)


def estimated(contest: Contest, profile: Profile, threads: int) -> dict[Entrant, Outcome]:
    """A peer that is not chosen is not run, but has its count if the cache does."""
    row: dict[Entrant, Outcome] = {}
    choice = contest.choice
    for entrant in contest.own_entrants(profile):
        note(f"Counting {entrant} on {contest.name} for {profile.name}")
        with _noting_failure(row, entrant):
            bundle = contest.bundle(entrant.precision, profile, threads)
            if choice.check:
                contest.check_own(entrant, {threads: bundle}, profile, threads)
            usage = counts.count(bundle, contest.inputs, profile, threads)
            row[entrant] = Outcome(timing.price(profile, usage).ms)
    for entrant in contest.peer_entrants(profile):
        with _noting_failure(row, entrant):
            task = replace(contest.task(entrant, profile), threads=threads)
            if is_chosen := entrant.engine in choice.engines:
                note(f"Counting {entrant} on {contest.name} for {profile.name}")
            elif not peers.was_tried(task, profile):
                row[entrant] = Outcome()
                continue
            ms = timing.price(profile, peers.count(task, profile, retry=is_chosen)).ms
            row[entrant] = _checked(contest, entrant, profile, choice.check and is_chosen)._replace(ms=ms)
    return row


def measured(contest: Contest, profile: Profile, threads: int, rounds: int) -> dict[Entrant, Outcome]:
    """The engines take turns, so that a busy spell on the machine falls on all of them."""
    row: dict[Entrant, Outcome] = {}
    timers: dict[Entrant, Callable[[], list[float]]] = {}
    choice = contest.choice

    def time_peer(task: peers.Task) -> list[float]:
        return peers.time_on_host(replace(task, threads=threads), choice.warmup, choice.runs).samples_ms

    for entrant in contest.own_entrants(profile):
        with _noting_failure(row, entrant):
            bundles, row[entrant] = {threads: contest.bundle(entrant.precision, profile, threads)}, Outcome()
            timers[entrant] = partial(contest.run, entrant, bundles, LocalRunner(profile), threads)
    for entrant in (each for each in contest.peer_entrants(profile) if each.engine in choice.engines):
        with _noting_failure(row, entrant):
            row[entrant] = _checked(contest, entrant, profile, emulated=False)
            timers[entrant] = partial(time_peer, contest.task(entrant, profile))
    samples: dict[Entrant, list[float]] = defaultdict(list)
    for turn in range(rounds):
        note(f"Timing {contest.name} on the host, round {turn + 1} of {rounds}")
        for entrant in (each for each in timers if not row[each].failure):
            with _noting_failure(row, entrant):
                samples[entrant] += timers[entrant]()
                row[entrant] = row[entrant]._replace(ms=statistics.median(samples[entrant]))
    return row
