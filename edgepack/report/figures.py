"""Draw the report's figures. Each is small and stands alone, so that a page can stack them on a phone."""

import io
import itertools
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from edgepack.formats.accuracy import MEASURES
from edgepack.formats.record import Layer
from edgepack.report import formatting
from edgepack.report.analysis import Run, moved_bytes
from edgepack.util.formatting import number, printable, weights_label

_STYLE: Any = {
    "font.size": 9.5,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8b949e",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "svg.hashsalt": "edgepack",
}
# Okabe and Ito's colours, which colour-blind readers can tell apart, each with a shape of its own.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333"]
_MARKERS = "os^Dv<>P"
IDEAL: dict[str, Any] = {"color": "#6e7781", "linestyle": "--", "linewidth": 1}
_MAX_SERIES = 6

Legend = list[tuple[Artist, str]]
Ratios = Callable[[Run], tuple[float, float] | None]


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    figure: Figure

    def render(self, file_format: str) -> bytes:
        buffer = io.BytesIO()
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            metadata = {"Date": None, "Creator": None} if file_format == "svg" else None
            self.figure.savefig(buffer, format=file_format, dpi=200, metadata=metadata)
        return buffer.getvalue()


def look(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def chart(name: str, title: str, caption: str, draw: Callable[[Axes], Legend]) -> Chart:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(layout="constrained")
        handles, labels = zip(*draw(figure.add_subplot()), strict=True)
        # Handles are given outright, or matplotlib would drop a name that begins with an underscore.
        wrapped = [textwrap.fill(label, 58, max_lines=3) for label in labels]
        figure.legend(handles, wrapped, loc="outside lower left")
        figure.set_size_inches(4.7, 3.3 + 0.18 * sum(label.count("\n") + 1 for label in wrapped))
    return Chart(name, title, caption, figure)


def _log_axes(axes: Axes, x: np.ndarray, y: np.ndarray) -> None:
    axes.set(xscale="log", yscale="log", xlim=x, ylim=y)
    for axis, (low, high) in ((axes.xaxis, x), (axes.yaxis, y)):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 500 * low else (1,), numticks=12))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())


def _normalised(runs: Sequence[Run], ratios: Ratios, axes: Axes) -> Legend:
    """Draw figure 8 of the ENC paper: latency against FLOPs, both as shares of the original's."""
    series: dict[tuple[str, int], list[tuple[float, float]]] = {}
    for run in runs:
        if run.original and (point := ratios(run)):
            name = run.label
            if run.record.method:
                name = printable(f"{run.original.model}, {run.record.method}")
                name = weights_label(name, run.record.random_weights)
            if run.original.modelled:
                name += ", against a modelled dense baseline"
            series.setdefault((f"{name}; {formatting.setting(run.record)}", run.group), []).append(point)
    right, top = np.max([(1, 1), *itertools.chain(*series.values())], axis=0) * 1.08
    axes.axhspan(1, top, color="#D55E00", alpha=0.07, linewidth=0)
    axes.text(0.02 * right, top, "slower than the original", va="top", fontsize=8, color="#9a4500")
    legend: Legend = []
    for index, ((name, _), points) in enumerate(series.items()):
        x, y = np.transpose(sorted([*points, (1, 1)]))
        legend.append((axes.plot(x, y, linewidth=1.3, markersize=5, **look(index))[0], name))
    axes.plot(1, 1, "o", color="black", markersize=7)
    legend.append((axes.plot([0, right], [0, right], **IDEAL)[0], "ideal: time falls with FLOPs"))
    axes.set(xlim=(0, right), ylim=(0, top), xlabel="FLOPs / original's", ylabel="Latency / original's")
    return legend


def _layer_series(runs: Sequence[Run]) -> dict[str, list[Layer]]:
    """Return the layers that have MACs, grouped by run if there are a few runs, and else by kind."""
    series: dict[str, list[Layer]] = {}
    kinds = {"conv": "convolutions", "linear": "dense layers"}
    for run in runs:
        for layer in run.record.layers:
            # A classifier of a few hundred MACs would stretch the axes, and squeeze all that matters.
            matters = layer.macs > 1e-4 * run.record.macs or layer.latency_ms > 0.02 * run.record.latency_ms
            if layer.macs and layer.latency_ms and matters:
                name = run.label if 1 < len(runs) <= _MAX_SERIES else kinds.get(layer.kind, "other layers")
                series.setdefault(name, []).append(layer)
    return series


def _scatter(runs: Sequence[Run], point: Callable[[Layer], tuple[float, float]], axes: Axes) -> Legend:
    legend: Legend = []
    for index, (name, layers) in enumerate(_layer_series(runs).items()):
        x, y = np.transpose([point(layer) for layer in layers])
        legend.append((axes.scatter(x, y, s=24, alpha=0.65, linewidths=0, zorder=3, **look(index)), name))
    return legend


def _limits(*values: float) -> np.ndarray:
    """Return an axis's limits, with room enough that a log axis always has a labelled tick."""
    return np.array([min(values) / 1.7, max(values) * 1.7])


def _layers(runs: Sequence[Run], axes: Axes) -> Legend:
    record = runs[0].record
    legend = _scatter(runs, lambda layer: (layer.macs / 1e6, layer.latency_ms), axes)
    x = _limits(*axes.dataLim.intervalx)
    y = _limits(*axes.dataLim.intervaly, axes.dataLim.x1 / record.peak_gmacs)
    line = axes.plot(x, x / record.peak_gmacs, **IDEAL)[0]
    _log_axes(axes, x, y)
    axes.set(xlabel="Million MACs", ylabel=f"ms, {record.timing}")
    return [*legend, (line, "what FLOPs predict at the peak rate")]


def _roofline(runs: Sequence[Run], axes: Axes) -> Legend:
    record = runs[0].record
    legend = _scatter(
        runs,
        lambda layer: (layer.macs / max(moved_bytes(layer), 1), layer.macs / layer.latency_ms / 1e6),
        axes,
    )
    ridge = record.peak_gmacs / record.bandwidth_gb_s
    left, right = _limits(*axes.dataLim.intervalx, ridge)
    x = np.array([left, ridge, right])
    line = axes.plot(x, np.minimum(x * record.bandwidth_gb_s, record.peak_gmacs), **IDEAL)[0]
    _log_axes(axes, x[::2], _limits(*axes.dataLim.intervaly))
    axes.set(xlabel="MACs per byte of weights and activations", ylabel=f"GMAC/s, {record.timing}")
    roof = f"roof: {number(record.bandwidth_gb_s)} GB/s, {number(record.peak_gmacs)} GMAC/s"
    return [*legend, (line, roof)]


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the (latency, accuracy) points that no other beats in both."""
    front: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or point[1] > front[-1][1]:
            front.append(point)
    return front


def _accuracies(runs: Sequence[Run]) -> tuple[list[tuple[Run, float]], str]:
    """Return the runs' top-1 in percent, or else what they gain against one model, and the axis's label."""
    if scored := [(run, 100 * run.record.top1) for run in runs if run.record.top1 is not None]:
        return scored, "Top-1, %"
    lost = [(run, run.record.losses[-1]) for run in runs if run.record.losses]
    if len({(loss.original, loss.measure, loss.labelled) for _, loss in lost}) != 1:
        return [], ""
    first, measure = lost[0][1], MEASURES[lost[0][1].measure]
    changes = [(run, -loss.drop.value) for run, loss in lost]
    changes += [(run, 0.0) for run in runs if run.record.model == first.original]
    return changes, f"{'Change' if first.labelled else 'Estimated change'} in {measure.title}, {measure.unit}"


def _accuracy(runs: Sequence[Run], axes: Axes) -> Legend:
    series: dict[str, list[tuple[float, float]]] = {}
    ranked, label = _accuracies(runs)
    for run, accuracy in ranked:
        name = printable(run.record.method or run.label)
        series.setdefault(name, []).append((run.record.latency_ms, accuracy))
    legend: Legend = [
        (axes.scatter([x for x, _ in points], [y for _, y in points], s=36, zorder=3, **look(index)), name)
        for index, (name, points) in enumerate(series.items())
    ]
    x, y = np.transpose(pareto_front(list(itertools.chain(*series.values()))))
    line = axes.step(x, y, where="post", **IDEAL)[0]
    axes.set(xlabel=f"ms, {runs[0].record.timing}", ylabel=label)
    return [*legend, (line, "the best accuracy within each time")]


def _samples(runs: Sequence[Run], axes: Axes) -> Legend:
    legend: Legend = []
    for index, run in enumerate(runs):
        samples = run.record.samples_ms
        line = axes.plot(range(1, len(samples) + 1), samples, markersize=3, linewidth=0.8, **look(index))[0]
        legend.append((line, run.label))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Run, after the warm-up", ylabel=f"ms, {runs[0].record.timing}")
    axes.set_ylim(0, axes.dataLim.y1 * 1.1)
    return legend


def _setting_charts(runs: Sequence[Run]) -> Iterator[Chart]:
    setting = formatting.setting(runs[0].record)
    if len(_accuracies(runs)[0]) > 1:
        caption = f"{setting}. Up and to the left is better."
        yield chart("accuracy", "Accuracy against latency", caption, partial(_accuracy, runs))
    if _layer_series(runs):
        caption = (
            f"{setting}. A point is a layer, the tiniest left out. Above the line is time that FLOPs miss."
        )
        yield chart("layers", "Each layer against its FLOPs", caption, partial(_layers, runs))
        caption = (
            f"{setting}. Under the slope, moving data limits a layer; under the flat part, arithmetic. "
            "Winograd, binary arithmetic or data that stays in cache can lift one above the roof."
        )
        yield chart("roofline", "Roofline", caption, partial(_roofline, runs))
    sampled = [run for run in runs if len(run.record.samples_ms) > 2]
    if 0 < len(sampled) <= _MAX_SERIES + 2:
        caption = f"{setting}. A rise points to throttling, and spikes to other work on the board."
        yield chart("samples", "Every sample", caption, partial(_samples, sampled))


_RATIO_CHARTS: dict[str, tuple[str, str, Ratios]] = {
    "network": (
        "The whole network",
        "The black dot is the original. Above the diagonal, a model gains less time than it saves FLOPs.",
        lambda run: run.ratios,
    ),
    "convolutions": (
        "Convolutions alone",
        "The same without pooling, dense layers and other work.",
        lambda run: run.conv_ratios,
    ),
}


def charts(runs: Sequence[Run]) -> list[Chart]:
    found = [
        chart(name, title, caption, partial(_normalised, runs, ratios))
        for name, (title, caption, ratios) in _RATIO_CHARTS.items()
        if any(map(ratios, runs))
    ]
    groups = dict.fromkeys(run.group for run in runs)
    for index, group in enumerate(groups, 1):
        peers = [run for run in runs if run.group == group]
        for each in _setting_charts(peers):
            title = f"{each.title}: {printable(peers[0].record.board)}"
            found.append(replace(each, name=f"{each.name}-{index}", title=title) if len(groups) > 1 else each)
    return found
