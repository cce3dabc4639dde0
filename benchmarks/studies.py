"""Writing the reference reports, in the few small files that are worth keeping in a repository."""

from collections.abc import Collection, Sequence
from pathlib import Path

from edgepack.formats.record import RunRecord
from edgepack.report.terminal import print_runs
from edgepack.report.write import report_files
from edgepack.util.files import write_atomic

REPORTS = Path(__file__).parents[1] / "reports"


def write_study(records: Sequence[RunRecord], out: Path, title: str, figures: Collection[str]) -> None:
    """The Markdown report with these figures, and the table of runs."""
    for name, content in report_files(records, title=title, figure_format="svg", only=figures).items():
        if name not in ("report.html", "layers.csv"):
            write_atomic(out / ("README.md" if name == "report.md" else name), content)
    print_runs(records)
