"""Write a report as one self-contained page, and again as Markdown, figures and CSV."""

import base64
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

import jinja2

from edgepack.formats.record import RunRecord, Runs, read_records, record_files
from edgepack.report import formatting, summary, tables
from edgepack.report.analysis import relate, slow_layers
from edgepack.report.answer import marks
from edgepack.report.figures import charts
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, refuse_overwrite, write_atomic
from edgepack.util.formatting import count, number, plural, printable

FigureFormat = Literal["svg", "png"]


def _markdown_text(value: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", printable(str(value)))


def render(template: str, **context: object) -> bytes:
    is_html = template.endswith(".html")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("edgepack.report"),
        autoescape=is_html,
        finalize=None if is_html else _markdown_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(formatting=formatting, summary=summary, slow_layers=slow_layers, marks=marks)
    environment.globals.update(printable=printable, number=number, count=count, plural=plural)
    return environment.get_template(template).render(context).encode()


def report_files(
    records: Sequence[RunRecord],
    *,
    title: str | None = None,
    failures: Sequence[str] = (),
    figure_format: FigureFormat | None = None,
    only: Collection[str] | None = None,
) -> dict[str, bytes]:
    """Return the report's files by name: the page and the layers, and with a figure format all the rest.

    `only` names the figures to keep.
    """
    runs = relate(records)
    figures = [chart for chart in charts(runs) if only is None or chart.name in only]
    svgs = {chart.name: chart.render("svg") for chart in figures}
    if title is None and len(runs) == 1:
        title = f"{runs[0].label} on {printable(records[0].board)}"
    context = {
        "title": title or "Latency against FLOPs",
        "runs": runs,
        "charts": figures,
        "failures": failures,
    }
    images = {name: base64.b64encode(svg).decode() for name, svg in svgs.items()}
    files = {
        "report.html": render("report.html", images=images, **context),
        "layers.csv": tables.to_csv(tables.layers_table(runs)).encode(),
    }
    if figure_format:
        files["runs.csv"] = tables.to_csv(tables.runs_table(runs)).encode()
        files["report.md"] = render("report.md", figure_format=figure_format, **context)
        for chart in figures:
            content = svgs[chart.name] if figure_format == "svg" else chart.render(figure_format)
            files[f"{chart.name}.{figure_format}"] = content
    return files


def write_report(
    runs: Runs, out: StrPath, *, title: str | None = None, figure_format: FigureFormat = "svg"
) -> Path:
    """Report on these runs (records, `run.json` files or their folders) in the folder `out`.

    Returns the path of `report.html`. Unless the records name their originals, give the original first.
    """
    runs = list(record_files(runs))
    records = read_records(runs)
    if not records:
        raise EdgepackError("there are no runs to report on; give the folders that `deploy` wrote")
    files = report_files(records, title=title, figure_format=figure_format)
    refuse_overwrite([Path(out, name) for name in files], runs)
    for name, content in files.items():
        write_atomic(Path(out) / name, content)
    return Path(out) / "report.html"
