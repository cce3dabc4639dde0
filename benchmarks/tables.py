"""The comparison's figures as Markdown."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from benchmarks.workloads import COMPARED

PEER_NAMES = {"ncnn": "ncnn", "litert": "LiteRT", "xnnpack": "XNNPACK", "onnxruntime": "ONNX Runtime"}


class Entrant(NamedTuple):
    engine: str
    """A peer, `edgepack`, or the name of a folder of its bundles."""
    precision: str = "fp32"

    def __str__(self) -> str:
        return f"{PEER_NAMES[self.engine]} {self.precision}" if self.engine in PEER_NAMES else self.engine


Row = dict[Entrant, Sequence[float]]
"""A figure for each number of threads."""
Figures = dict[str, Row]
"""By workload."""


def markdown(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *rows]) + "\n"


def _entrants(figures: Figures) -> list[Entrant]:
    return list(dict.fromkeys(entrant for row in figures.values() for entrant in row))


def _cells(row: Row, entrants: list[Entrant]) -> list[str]:
    return [" / ".join(f"{x:.{1 if x >= 10 else 2}f}" for x in row.get(entrant, [])) for entrant in entrants]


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
    own = [entrant for entrant in _entrants(figures) if entrant.engine not in PEER_NAMES]
    if not own:
        return ""
    header = ["Workload", *map(str, own[1:]), "Fastest fp32 peer", "Fastest peer"]
    rows = []
    for name, row in figures.items():
        dense = figures.get(COMPARED[name].rival or "", {})
        others = [[row[entrant]] for entrant in own[1:]]
        others += [_peers(row, "fp32"), _peers(row), _peers(dense, "fp32"), _peers(dense)]
        rows.append([name, *(_shares(row[own[0]], each) for each in others)])
    header += ["Fastest fp32 peer, dense model", "Fastest peer, dense model"]
    filled = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    first, *rest = zip(*filled, strict=True)
    return markdown(f"{title}: {own[0]}'s time as a share of", first, rest) if len(filled) > 1 else ""
