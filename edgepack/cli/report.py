"""Define `edgepack report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from edgepack.cli.options import RunFolderOption
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note, step

SLOWER_STATUS = 3


def report(
    runs: Annotated[
        list[Path],
        Argument(
            metavar="RUN...", help="Folders that `deploy` wrote, or run.json files; the original first."
        ),
    ],
    out: RunFolderOption = None,
    title: Annotated[str | None, Option(metavar="TEXT", help="The report's heading.")] = None,
    png: Annotated[bool, Option("--png", help="Write the figures as PNG, not SVG.")] = False,
    baseline: Annotated[
        Path | None,
        Option(
            metavar="RUN", help="A stored run. Exit with status 3 if slower; write a report only with --out."
        ),
    ] = None,
    max_slowdown: Annotated[
        float | None, Option(metavar="PERCENT", help="What --baseline allows; by default 5.")
    ] = None,
) -> None:
    """Compare runs in one report, or check a run against a stored one."""
    from edgepack.formats.project import new_folder
    from edgepack.formats.record import read_records
    from edgepack.report.regression import compare_runs
    from edgepack.report.terminal import print_runs

    if max_slowdown is not None and not baseline:
        raise EdgepackError("--max-slowdown needs a run to compare with; give --baseline")
    records = read_records(runs)
    comparisons = []
    if baseline:
        comparisons = compare_runs(records, baseline, 5 if max_slowdown is None else max_slowdown)
        print(*comparisons, sep="\n")
        runs = [baseline, *runs]
    else:
        print_runs(records)
    if out or not baseline:
        with step("Writing the report"):
            from edgepack.report.write import write_report

            folder = out or new_folder("report")
            page = write_report(runs, folder, title=title, figure_format="png" if png else "svg")
        note(f"Report: {page}")
    if not all(comparison.passed for comparison in comparisons):
        raise Exit(SLOWER_STATUS)
