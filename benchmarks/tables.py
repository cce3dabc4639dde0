"""The comparison's figures as Markdown."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from benchmarks.workloads import workload_named

PEER_NAMES = {
    "ncnn": "ncnn",
    "litert": "LiteRT",
    "xnnpack": "XNNPACK",
    "onnxruntime": "ONNX Runtime",
    "mnn": "MNN",
}

PRECISIONS = ["fp32", "fp16", "int8"]


class Entrant(NamedTuple):
    engine: str
    """A peer, `edgepack`, or the name of a folder of its bundles."""
    precision: str = "fp32"
    form: str = ""
    """What sets it apart, where a peer has this precision in several ways."""

    def __str__(self) -> str:
        name = f"{PEER_NAMES.get(self.engine, self.engine)} {self.precision}"
        return f"{name} with {self.form}" if self.form else name


Row = dict[Entrant, Sequence[float]]
"""A figure for each number of threads."""
Figures = dict[str, Row]
"""By workload."""


def markdown(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *rows]) + "\n"


def _entrants(figures: Figures) -> list[Entrant]:
    return list(dict.fromkeys(entrant for row in figures.values() for entrant in row))


def figure(x: float) -> str:
    return f"{x:.{1 if x >= 10 else 2}f}"


def _cells(row: Row, entrants: list[Entrant]) -> list[str]:
    return [" / ".join(map(figure, row.get(entrant, []))) for entrant in entrants]


def _shares(ours: Sequence[float], others: Iterable[Sequence[float]]) -> str:
    """Of the least of the others, on each number of threads."""
    least = map(min, zip(*others, strict=True))
    return " / ".join(f"{own / best:.2f}" for own, best in zip(ours, least, strict=False))


def _peers(row: Row, precision: str | None = None) -> list[Sequence[float]]:
    return [row[each] for each in row if each.engine in PEER_NAMES and precision in (None, each.precision)]


def plain(title: str, figures: Figures) -> str:
    entrants = _entrants(figures)
    rows = [[name, *_cells(row, entrants)] for name, row in figures.items()]
    return markdown(title, ["Workload", *map(str, entrants)], rows)


def ratios(title: str, figures: Figures) -> str:
    """edgepack's time as a share of others'. A peer's user would run the dense model instead."""
    releases = [each for each in _entrants(figures) if each.engine not in ("edgepack", *PEER_NAMES)]
    header = [
        "Workload",
        *map(str, releases),
        *(f"Fastest {each} peer" for each in PRECISIONS),
        "Fastest peer",
    ]
    rows = []
    for name, row in figures.items():
        dense = figures.get(workload_named(name).rival or "", {})
        others = [[row[each]] if each in row else [] for each in releases]
        others += [
            *(_peers(row, each) for each in PRECISIONS),
            _peers(row),
            _peers(dense, "fp32"),
            _peers(dense),
        ]
        for own in (each for each in row if each.engine == "edgepack"):
            rows.append([f"{name}, {own.precision}", *(_shares(row[own], each) for each in others)])
    header += ["Fastest fp32 peer, dense model", "Fastest peer, dense model"]
    filled = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    if len(filled) < 2:
        return ""
    first, *rest = zip(*filled, strict=True)
    return markdown(f"{title}: edgepack's time as a share of", first, rest)
