"""Print runs as tables in the terminal."""

from collections.abc import Mapping, Sequence
from itertools import compress

from rich import box
from rich.console import Console
from rich.table import Table

from edgepack.formats.record import RunRecord
from edgepack.report import formatting, summary
from edgepack.report.analysis import relate
from edgepack.report.summary import TextTable
from edgepack.util.formatting import count, number, printable

_MAX_ROWS = 30


def stdout_console() -> Console:
    """Return a console that takes users' text as text, and does not squeeze tables that go to a file."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 140)
    return console


def rich_table(cells: TextTable, text_columns: int = 1) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, column in enumerate(cells.columns):
        is_text = index < text_columns
        table.add_column(column, justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text)
    for row in cells.rows:
        table.add_row(*row)
    return table


def facts_table(facts: Mapping[str, str]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for row in facts.items():
        table.add_row(*row)
    return table


def _layers_table(record: RunRecord, with_kernels: bool) -> Table:
    """Return the layers in order of execution. Of a long network, the quicker ones share one row."""
    layers = record.layers
    slowest = set(sorted(range(len(layers)), key=lambda index: -layers[index].latency_ms)[:_MAX_ROWS])
    rest = [layer for index, layer in enumerate(layers) if index not in slowest]

    shown = True, with_kernels, formatting.precisions(record) is not None

    def row(name: str, kernel: str, precision: str, macs: int, ms: float, predicted_ms: float) -> list[str]:
        ratio = f"{ms / predicted_ms:.1f}x" if predicted_ms else ""
        names = compress([printable(name), printable(kernel), precision], shown)
        return [*names, count(macs), number(ms), number(predicted_ms), ratio]

    rows = [
        row(
            layer.name,
            layer.kernel,
            formatting.precision(layer),
            layer.macs,
            layer.latency_ms,
            layer.flop_predicted_ms,
        )
        for index, layer in enumerate(layers)
        if index in slowest
    ]
    if rest:
        sums = (
            sum(getattr(layer, key) for layer in rest) for key in ("macs", "latency_ms", "flop_predicted_ms")
        )
        rows.append(row(f"{len(rest)} quicker ones", "", "", *sums))
    rows.append(row("Total", "", "", record.macs, record.latency_ms, record.flop_predicted_ms))
    headings = list(compress(["Layer", "Kernel", "Precision"], shown))
    columns = [*headings, "MACs", f"ms,\n{record.timing}", "ms by\nFLOPs", "Ratio"]
    table = rich_table(TextTable(columns, rows), len(headings))
    table.rows[-1].style = "bold"
    return table


def print_runs(records: Sequence[RunRecord]) -> None:
    """Print one run layer by layer, or several side by side."""
    console, runs = stdout_console(), relate(records)
    if len(runs) == 1:
        console.print(f"{runs[0].label} on {printable(records[0].board)}\n", style="bold")
        console.print(
            _layers_table(records[0], console.width >= 110), "", facts_table(formatting.facts(records[0])), ""
        )
    else:
        console.print(rich_table(summary.overview(runs)), "")
    if len(runs) <= 2:
        for run in runs:
            if run.verdict and not run.is_slower:
                console.print(run.verdict, soft_wrap=True)
    for note in summary.timing_notes(runs):
        console.print(note, soft_wrap=True)
    for warning in summary.warnings(runs):
        console.print(printable(warning), style="yellow", soft_wrap=True)
