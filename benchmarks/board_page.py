"""One page of Markdown that sets a board's own times against the estimates. It names no host and no user."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import date
from importlib.metadata import version
from typing import NamedTuple

from benchmarks import tables
from benchmarks.peers import VERSIONS
from benchmarks.tables import Entrant, Figures
from edgepack.boards.sensors import low_clock
from edgepack.formats.record import Conditions, Timing, spread, suspicions
from edgepack.hardware.profile import Profile
from edgepack.report.formatting import state

TITLE = "# edgepack and its peers"


class Case(NamedTuple):
    workload: str
    entrant: Entrant
    threads: int


@dataclass
class BoardPage:
    board: str
    """Its model, cores and kernel."""
    profile: Profile
    """At the board's own top clock."""
    timing: Timing
    conditions: list[Conditions]
    """Before the first turn, and after each."""
    clocks_mhz: list[float] = field(default_factory=list)
    samples_ms: dict[Case, list[float]] = field(default_factory=lambda: defaultdict(list))
    estimated_ms: dict[Case, float] = field(default_factory=dict)
    failures: dict[Case, str] = field(default_factory=dict)
    outside_xnnpack: set[str] = field(default_factory=set)
    """The workloads of which LiteRT ran some or all with its own, slower kernels."""

    def markdown(self) -> str:
        peers = ", ".join(f"{name} {number}" for name, number in VERSIONS.items() if name != "pnnx")
        facts = [
            f"Board: {self.board}.",
            f"Estimates: the profile `{self.profile.name}` at {self.profile.clock_ghz:g} GHz.",
            f"Software: edgepack {version('edgepack')}, {peers}. Run on {date.today()}.",
            "Method: the engines took turns, and every output was checked against PyTorch.",
        ]
        if self.timing == "measured":
            facts += self._state()
        else:
            facts.append("**This is an emulated machine. Its times say nothing of a board.**")
        if self.outside_xnnpack:
            facts.append(f"LiteRT ran without XNNPACK: {', '.join(sorted(self.outside_xnnpack))}.")
        for (workload, entrant, threads), cause in self.failures.items():
            facts.append(f"**Failed:** {entrant} on {workload}, threads {threads}: {' '.join(cause.split())}")
        heading = f"{TITLE}: {self.timing} against estimated times\n\n"
        return heading + "".join(f"- {fact}\n" for fact in facts) + "\n" + self._times() + self._shares()

    def _state(self) -> list[str]:
        first, *later = self.conditions
        facts = [f"Before: {state(first)}.", f"After: {state(self.conditions[-1])}."]
        doubts = [doubt for now in later for doubt in suspicions([], first, now)][-1:]
        if self.clocks_mhz:
            lowest, highest = min(self.clocks_mhz), max(self.clocks_mhz)
            facts.append(f"Clock during edgepack's runs: {lowest:.0f} to {highest:.0f} MHz.")
            doubts += filter(None, [low_clock(lowest, first, self.profile)])
        return facts + [f"**Suspect:** {doubt}." for doubt in doubts]

    def _medians(self) -> dict[Case, float]:
        timed = {case: samples for case, samples in self.samples_ms.items() if case not in self.failures}
        return {case: statistics.median(samples) for case, samples in timed.items()}

    def _times(self) -> str:
        header = ["Workload", "Engine", "Threads", f"{self.timing.capitalize()} ms", "10% to 90%"]
        header += ["Estimated ms", *["Estimate's error"] * (self.timing == "measured")]
        rows = []
        for case, ms in self._medians().items():
            low, high = spread(self.samples_ms[case]) or (ms, ms)
            estimate = self.estimated_ms.get(case)
            against = [f"{estimate:.2f}", f"{estimate / ms - 1:+.0%}"] if estimate else ["", ""]
            rows.append([*map(str, case), f"{ms:.2f}", f"{low:.2f} to {high:.2f}", *against][: len(header)])
        return tables.markdown("Median times", header, rows)

    def _shares(self) -> str:
        """Of the entrants that ran on every number of threads."""
        if self.timing != "measured":
            return ""
        threads, text = sorted({case.threads for case in self.samples_ms}), ""
        for kind, times in (("Measured", self._medians()), ("Estimated", self.estimated_ms)):
            figures: Figures = defaultdict(dict)
            for workload, entrant, _ in times:
                cases = [Case(workload, entrant, count) for count in threads]
                if all(case in times for case in cases):
                    figures[workload][entrant] = [times[case] for case in cases]
            text += tables.ratios(f"{kind}, on {' / '.join(map(str, threads))} threads", figures)
        return text
