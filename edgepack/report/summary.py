"""Make the report's tables of runs as text cells, which the terminal, the page and the Markdown all show."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from edgepack.report import formatting
from edgepack.report.analysis import Run
from edgepack.util.formatting import count, number, printable


@dataclass(frozen=True)
class TextTable:
    """The first column names the row; the others hold figures."""

    columns: list[str]
    rows: list[list[str]]


def _table(rows: Sequence[dict[str, str | None]]) -> TextTable:
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    return TextTable(columns, [[row[column] or "" for column in columns] for row in rows])


def overview(runs: Sequence[Run]) -> TextTable:
    several_boards = len({run.record.board for run in runs}) > 1
    return _table(
        [
            {
                "Run": run.label,
                "Board": printable(run.record.board) if several_boards else None,
                "ms": number(run.record.latency_ms),
                "Timing": run.record.timing + (", suspect" if run.record.suspect else ""),
                "MACs": count(run.record.macs),
                "MAC share": run.ratios and f"{run.ratios[0]:.0%}",
                "Time share": run.ratios and f"{run.ratios[1]:.0%}",
                "Top-1": None if run.record.top1 is None else f"{run.record.top1:.2%}",
                "Loses": run.record.losses[-1].brief if run.record.losses else None,
            }
            for run in runs
        ]
    )


def _error(predicted_ms: float, run: Run) -> float:
    return predicted_ms / run.record.latency_ms - 1


def predictions(runs: Sequence[Run]) -> TextTable:
    """Return a table of FLOP-only, modelled and found times, with the errors of the first two."""
    return _table(
        [
            {
                "Run": run.label,
                "FLOP-only ms": number(run.flop_only_ms) + ("" if run.original else " †"),
                "Its error": f"{_error(run.flop_only_ms, run):+.0%}",
                "Modelled ms": number(modelled) if (modelled := run.record.modelled_ms) else None,
                "Model's error": f"{_error(modelled, run):+.0%}" if modelled else None,
                **{
                    f"{timing.capitalize()} ms": number(run.record.latency_ms)
                    if run.record.timing == timing
                    else None
                    for timing in ("measured", "estimated", "emulated")
                },
            }
            for run in runs
        ]
    )


def median_errors(runs: Sequence[Run]) -> str | None:
    scaled = [abs(_error(run.flop_only_ms, run)) for run in runs if run.original]
    modelled = [abs(_error(run.record.modelled_ms, run)) for run in runs if run.record.modelled_ms]
    parts = [
        f"{statistics.median(errors):.0%} for {name} ({len(errors)} runs)"
        for name, errors in (("FLOPs scaled from the original", scaled), ("the latency model", modelled))
        if len(errors) > 1
    ]
    return f"Median error: {'; '.join(parts)}." if parts else None


def warnings(runs: Sequence[Run], failures: Sequence[str] = ()) -> list[str]:
    slower = [run.verdict for run in runs if run.is_slower and run.verdict]
    if len(slower) > 2:
        names = "; ".join(run.label for run in runs if run.is_slower)
        slower = [f"{len(slower)} models have fewer MACs than their originals, yet are slower: {names}."]
    apart = []
    for run in runs:
        first = next(other for other in runs if other.record.setting == run.record.setting)
        if reason := run.record.mismatch(first.record):
            apart.append(f"{run.label} is not compared with {first.label}: {reason}.")
    return [
        *(f"Failed: {failure}" for failure in failures),
        *slower,
        *apart,
        *(
            f"The time of {run.label} is suspect: {'; '.join(run.record.suspect)}."
            for run in runs
            if run.record.suspect
        ),
    ]


def timing_notes(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(formatting.timing_note(run.record) for run in runs))
