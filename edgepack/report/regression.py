"""Compare a run with a stored one, for CI."""

import math
from collections import defaultdict
from dataclasses import dataclass

from edgepack.formats.record import RunRecord, Runs, read_records
from edgepack.report import formatting
from edgepack.report.formatting import model_name, setting
from edgepack.util.errors import EdgepackError
from edgepack.util.formatting import number, printable


@dataclass(frozen=True)
class Comparison:
    run: RunRecord
    baseline: RunRecord
    max_slowdown_percent: float

    @property
    def slowdown_percent(self) -> float:
        return 100 * (self.run.latency_ms / self.baseline.latency_ms - 1)

    @property
    def passed(self) -> bool:
        return round(self.slowdown_percent, 9) <= self.max_slowdown_percent

    def layer_changes(self) -> list[tuple[str, float]]:
        """Return the milliseconds added by each layer that got slower or is new, the worst first."""
        changes: dict[str, float] = defaultdict(float)
        for sign, record in ((1, self.run), (-1, self.baseline)):
            for layer in record.layers:
                changes[layer.name] += sign * layer.latency_ms
        return sorted(
            ((name, ms) for name, ms in changes.items() if ms > 1e-9), key=lambda change: -change[1]
        )

    def __str__(self) -> str:
        run, baseline = self.run, self.baseline
        lines = [
            f"{'ok' if self.passed else 'SLOWER'}: {model_name(run)} ({setting(run)}) takes "
            f"{number(run.latency_ms)} ms against {number(baseline.latency_ms)} stored: "
            f"{self.slowdown_percent:+.1f}%, with {self.max_slowdown_percent:g}% allowed"
        ]
        if run.instructions and baseline.instructions:
            lines.append(f"instructions: {run.instructions:,} against {baseline.instructions:,}")
        for name, record in (("this run", run), ("the stored run", baseline)):
            lines += [f"{name} is suspect: {printable(reason)}" for reason in record.suspect]
        if not self.passed:
            lines += [f"{printable(name)}: +{number(ms)} ms" for name, ms in self.layer_changes()[:5]]
        return "\n  ".join(lines)


def compare_runs(runs: Runs, baseline: Runs, max_slowdown_percent: float = 5) -> list[Comparison]:
    """Set each run against the stored one of the same board, threads, and kind and basis of time."""
    if not (math.isfinite(max_slowdown_percent) and max_slowdown_percent >= 0):
        raise EdgepackError(f"the allowed slowdown is {max_slowdown_percent}; give a percentage of 0 or more")
    stored = read_records(baseline)
    comparisons = []
    for run in read_records(runs):
        if run.timing == "emulated":
            raise EdgepackError(
                "an emulated machine's clock cannot show a slowdown; deploy without its --host"
            )
        matches = [record for record in stored if record.setting == run.setting]
        for key in ("model", "host"):
            matches = [record for record in matches if getattr(record, key) == getattr(run, key)] or matches
        if not matches:
            held = "; ".join(dict.fromkeys(map(formatting.setting, stored)))
            raise EdgepackError(
                f"the run ({setting(run)}) cannot be compared with the baseline ({held}); "
                "deploy with the same --board, --threads and --host, or store a new baseline"
            )
        nearest, matches = matches[0], [record for record in matches if not run.mismatch(record)]
        if not matches:
            raise EdgepackError(
                f"the run ({setting(run)}) cannot be compared with the baseline: "
                f"{run.mismatch(nearest)}; store a new baseline, made in the same way as the run"
            )
        if len(matches) > 1:
            raise EdgepackError(
                f"{len(matches)} stored runs could be the baseline of {model_name(run)}; store just one"
            )
        comparisons.append(Comparison(run, matches[0], max_slowdown_percent))
    return comparisons
