"""Give the runs and their layers as pandas tables, for CSV and for users' own analysis."""

from collections.abc import Sequence

import pandas as pd

from edgepack.report.analysis import Run

_RUN_COLUMNS = ("model", "random_weights", "board", "host", "timing", "threads")


def _identity(run: Run) -> dict[str, object]:
    return {"run": run.label} | {column: getattr(run.record, column) for column in _RUN_COLUMNS}


def runs_table(runs: Sequence[Run]) -> pd.DataFrame:
    rows = []
    for run in runs:
        record = run.record
        macs_ratio, latency_ratio = run.ratios or (None, None)
        conv_macs_ratio, conv_latency_ratio = run.conv_ratios or (None, None)
        rows.append(
            _identity(run)
            | record.model_dump(
                include={"method", "macs", "latency_ms", "modelled_ms", "top1", "instructions"}
            )
            | {
                "loss": record.losses[-1].drop.value if record.losses else None,
                "loss_measure": record.losses[-1].measure if record.losses else None,
                "estimate_error": record.estimate and record.estimate.error,
                "flop_only_ms": run.flop_only_ms,
                "original": run.original and run.original.model,
                "macs_ratio": macs_ratio,
                "latency_ratio": latency_ratio,
                "conv_macs_ratio": conv_macs_ratio,
                "conv_latency_ratio": conv_latency_ratio,
                "max_abs_error": record.max_abs_error,
                "suspect": "; ".join(record.suspect),
            }
        )
    return pd.DataFrame(rows)


def layers_table(runs: Sequence[Run]) -> pd.DataFrame:
    return pd.DataFrame(
        _identity(run)
        | {"layer": layer.name}
        | layer.model_dump(exclude={"name"})
        | {"fused": "; ".join(layer.fused)}
        for run in runs
        for layer in run.record.layers
    )


def to_csv(table: pd.DataFrame) -> str:
    """Return CSV, with an apostrophe before any text that a spreadsheet would run as a formula."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    return table.map(as_text).to_csv(index=False)
