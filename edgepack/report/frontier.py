"""Show what `optimize` found, as text and as one page."""

import base64
from collections.abc import Callable
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes

from edgepack.formats.accuracy import MEASURES
from edgepack.formats.frontier import PAGE, Cost, Frontier, Point
from edgepack.report.figures import IDEAL, Legend, chart, look, pareto_front
from edgepack.report.write import render
from edgepack.util.columns import align
from edgepack.util.files import write_atomic
from edgepack.util.formatting import count, number, printable, setting_label, size, weights_label


def _setting(frontier: Frontier) -> str:
    return setting_label(frontier.board, frontier.threads, frontier.timing)


def _drop(point: Point) -> str:
    drop = point.drop
    return f"{drop.value:.2f} ({drop.low:.2f} to {drop.high:.2f})"


def _costs(cost: Cost) -> list[str]:
    return [number(cost.ms), size(cost.bytes), count(cost.macs)]


def points_table(frontier: Frontier) -> list[list[str]]:
    rows = [["Point", "Stages", "ms", "Program", "MACs", f"Drop, {frontier.unit} (90% interval)"]]
    rows.append(["", "the original", *_costs(frontier.original), ""])
    for point in sorted(frontier.points, key=lambda point: -point.ms):
        name = f"{point.number} (chosen)" if point.number == frontier.chosen else str(point.number)
        rows.append([name, ", ".join(point.stages), *_costs(point), _drop(point)])
    return rows


def stages_table(frontier: Frontier, point: Point) -> list[list[str]]:
    """Return the rows of a table in which each adds one of the point's stages to those above it."""
    plain, stages, original = frontier.points[0], point.stages, frontier.original
    rows = [["Stage", "ms", "Speed-up", "FLOPs saved", "Program", "MACs", f"Drop, {frontier.unit}"]]
    rows.append(
        ["The original", number(original.ms), "", "", size(original.bytes), count(original.macs), "0"]
    )
    before = original.ms, original.macs

    def add(name: str, ms: float, macs: int, program: int | None = None, drop: str = "") -> None:
        """Add a row. One without a program was never built."""
        nonlocal before
        gains = f"{before[0] / ms:.2f}x", f"{1 - macs / max(before[1], 1):.0%}"
        time = number(ms) if program else f"{number(ms)}, modelled"
        rows.append([name, time, *gains, size(program) if program else "", count(macs), drop])
        before = ms, macs

    if frontier.padded_ms:
        add("int8", frontier.padded_ms, original.macs)
    add(
        f"No padding: {plain.view}" if plain.view else "int8", plain.ms, plain.macs, plain.bytes, _drop(plain)
    )
    if point.base:
        plain = frontier.points[point.base]
        add(f"{plain.stages[-1].capitalize()} instead", plain.ms, plain.macs, plain.bytes, _drop(plain))
    shaped = [stage for stage in stages if stage not in (*plain.stages, "float32", "unchanged", "packed")]
    saved, resized = plain.ms - point.ms, f"input {point.view}"
    if resized in shaped and shaped[1:]:
        add(resized.capitalize(), plain.ms - point.resized_share * saved, point.resized_macs or plain.macs)
        shaped.remove(resized)
    if "pruned" in stages and "factorised" in stages:
        add("Pruned", plain.ms - (point.resized_share + point.pruned_share) * saved, point.pruned_macs)
        shaped.remove("pruned")
    if shaped:
        program, drop = point.unpacked_bytes or point.bytes, "" if "packed" in stages else _drop(point)
        add(" and ".join(shaped).capitalize(), point.ms, point.macs, program, drop)
    if "packed" in stages:
        add("Packed", point.ms, point.macs, point.bytes, _drop(point))
    return rows


def verdict(frontier: Frontier) -> str:
    if frontier.chosen is None:
        return f"No point meets {frontier.goal}."
    point, plain = frontier.points[frontier.chosen], frontier.points[0]
    speed = (
        f"Point {point.number} takes {number(point.ms)} ms, or {number(1000 / point.ms)} frames a second "
        f"({_setting(frontier)}): {frontier.original.ms / point.ms:.2f} times as fast as the original, and "
        f"{plain.ms / point.ms:.2f} times as fast as plain int8. Its program takes {size(point.bytes)}."
    )
    cost = "It is the original, and loses nothing." if point.is_original else frontier.loss_of(point)
    return f"{speed} {_input(frontier, point)}{cost}{_why_precise(frontier, point)}{_unconfirmed(frontier)}"


def _input(frontier: Frontier, point: Point) -> str:
    if not (view := point.view):
        return ""
    if frontier.frames:
        return f"Its input is {view}, for frames of {frontier.frames}. "
    central = f"the central {view.shown[1]}x{view.shown[0]}"
    action = f"uses {central}" if view.shown == view.size else f"resizes {central} to {view}"
    return f"It takes the original's input, and {action}. "


def _unconfirmed(frontier: Frontier) -> str:
    if frontier.unconfirmed is None or not frontier.examples_needed:
        return ""
    point, more = frontier.points[frontier.unconfirmed], frontier.examples_needed - frontier.examples
    return (
        f" Point {point.number} takes {number(point.ms)} ms and may keep the goal too: about "
        f"{float(f'{more:.2g}'):,.0f} more held-out examples would confirm it."
    )


def _why_precise(frontier: Frontier, point: Point) -> str:
    if not point.base:
        return ""
    if frontier.measure == "closeness":
        return " With no task given, only what is safe for any was applied; --task or --metric allows more."
    drop = frontier.points[0].drop
    return (
        f" Plain int8, point 0, loses {drop.value:.2f} {frontier.unit}, or up to {drop.high:.2f} as far as "
        f"{frontier.examples:,} examples show. More examples narrow that, and a larger --max-drop allows it."
    )


def summary(frontier: Frontier) -> str:
    return f"{align(points_table(frontier), right=range(2, 6))}\n{verdict(frontier)}"


def _marked(frontier: Frontier, axes: Axes, places: list[tuple[float, float]]) -> Legend:
    x, y = zip(*places, strict=True)
    legend: Legend = [(axes.scatter(x, y, s=30, zorder=3, **look(0)), "a point, by its number")]
    for point, place in zip(frontier.points, places, strict=True):
        axes.annotate(str(point.number), place, xytext=(5, 4), textcoords="offset points", fontsize=8.5)
        if point.number == frontier.chosen:
            ring = axes.scatter(*place, s=150, facecolors="none", edgecolors=look(1)["color"], zorder=4)
            legend.append((ring, "chosen"))
    return legend


def _accuracy(frontier: Frontier, of: Callable[[Cost], float], label: str, axes: Axes) -> Legend:
    score = (frontier.labelled and frontier.score) or 0.0
    places = [(of(point), score - point.drop.value) for point in frontier.points]
    halves = [point.drop.high - point.drop.value for point in frontier.points]
    x, y = zip(*places, strict=True)
    axes.errorbar(x, y, halves, fmt="none", ecolor=look(0)["color"], linewidth=1)
    original = of(frontier.original), score
    legend = [*_marked(frontier, axes, places), (axes.plot(*original, "o", color="black")[0], "the original")]
    front = axes.step(*zip(*pareto_front([*places, original]), strict=True), where="post", **IDEAL)[0]
    axes.set(xlabel=label, ylabel=f"{'Score' if frontier.labelled else 'Estimated change'}, {frontier.unit}")
    axes.set_xlim(left=0)
    return [*legend, (front, "the best so far")]


def _flops(frontier: Frontier, axes: Axes) -> Legend:
    plain = frontier.points[0]
    legend = _marked(frontier, axes, [(p.macs / plain.macs, p.ms / plain.ms) for p in frontier.points])
    legend.append((axes.plot([0, 1], [0, 1], **IDEAL)[0], "ideal: time falls with FLOPs"))
    axes.set(xlabel="FLOPs / plain int8's", ylabel="Latency / plain int8's")
    return legend


def write_page(frontier: Frontier, folder: Path) -> None:
    bars = "Up and to the left is better. Bars are 90% intervals of the difference from the original."
    time = partial(_accuracy, frontier, lambda cost: cost.ms, f"ms, {frontier.timing}")
    room = partial(_accuracy, frontier, lambda cost: cost.bytes / 1e6, "Program, MB")
    above = "Above the diagonal, a model gains less time than it saves FLOPs."
    charts = [
        chart("time", "Accuracy against time", bars, time),
        chart("size", "Accuracy against size", bars, room),
        chart("flops", "Latency against FLOPs", above, partial(_flops, frontier)),
    ]
    point = None if frontier.chosen is None else frontier.points[frontier.chosen]
    page = render(
        "frontier.html",
        title=f"{weights_label(printable(frontier.model), frontier.random_weights)} on {_setting(frontier)}",
        frontier=frontier,
        verdict=verdict(frontier),
        measure=MEASURES[frontier.measure].title,
        charts=charts,
        images={each.name: base64.b64encode(each.render("svg")).decode() for each in charts},
        points=points_table(frontier),
        stages=point and stages_table(frontier, point),
        point=point,
    )
    write_atomic(folder / PAGE, page)
