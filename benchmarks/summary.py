"""One table of a race: each network's time in every engine, and edgepack's share of the fastest peer's."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from benchmarks.convert import WIDEST_TOLERANCE
from benchmarks.tables import PEER_NAMES, Entrant, figure, markdown


class Outcome(NamedTuple):
    ms: float | None = None
    """None if it failed or was not run."""
    failure: str = ""
    error: float = 0.0
    """The RMS error of a peer's outputs over the RMS of the original's."""
    outside_xnnpack: bool = False


def _best(row: Mapping[Entrant, Outcome], engine: str, precision: str) -> tuple[Entrant, Outcome] | None:
    """The quickest of the forms in which the engine ran. Failing that, one that was not run or failed."""
    forms = [pair for pair in row.items() if pair[0][:2] == (engine, precision)]
    return min(forms, key=lambda pair: (pair[1].ms is None, pair[1].ms or 0, pair[1].failure), default=None)


def _remarks(entrant: Entrant, outcome: Outcome) -> list[str]:
    engine = PEER_NAMES.get(entrant.engine, entrant.engine)
    facts = {
        f"{engine} cannot run it ({outcome.failure})": outcome.failure,
        f"{engine}'s time is with {entrant.form}": entrant.form and outcome.ms,
        f"Rounding ruins {engine}'s outputs (*), and its time counts all the same": _is_ruined(outcome),
        "LiteRT runs some or all of it without XNNPACK": outcome.outside_xnnpack,
    }
    return [remark for remark, holds in facts.items() if holds]


def _is_ruined(outcome: Outcome) -> bool:
    return not outcome.error <= WIDEST_TOLERANCE


def _cell(outcome: Outcome) -> str:
    if outcome.ms is None:
        return "cannot" if outcome.failure else "not run"
    return figure(outcome.ms) + "*" * _is_ruined(outcome)


def summary(
    title: str,
    outcomes: Mapping[str, Mapping[Entrant, Outcome]],
    precision: str,
    accuracies: Mapping[str, str],
) -> str:
    """Markdown, or nothing if no engine has this precision. The mean is of the networks that have a share."""
    present = {each.engine for row in outcomes.values() for each in row if each.precision == precision}
    engines = [engine for engine in ("edgepack", *PEER_NAMES) if engine in present]
    rows, shares, remarks = [], [], defaultdict(list)
    for name, row in outcomes.items():
        best = {engine: pair for engine in engines if (pair := _best(row, engine, precision))}
        times = {engine: outcome.ms for engine, (_, outcome) in best.items() if outcome.ms}
        ours = times.pop("edgepack", None)
        share = [ours / min(times.values())] if ours and times else []
        shares += share
        cells = [_cell(best[engine][1]) if engine in best else "" for engine in engines]
        rows.append([name, accuracies.get(name, ""), *cells, "".join(f"**{each:.2f}**" for each in share)])
        for remark in (remark for pair in best.values() for remark in _remarks(*pair)):
            remarks[remark].append(name)
    if len(shares) > 1:
        mean = f"**{statistics.geometric_mean(shares):.2f}**"
        rows.append([f"Geometric mean of {len(shares)}", *[""] * (1 + len(engines)), mean])
    names = [PEER_NAMES.get(engine, engine) for engine in engines]
    header = ["Network", "Accuracy, float32 / int8", *names, "Share of the fastest peer"]
    first, *rest = zip(
        *(column for column in zip(header, *rows, strict=True) if any(column[1:])), strict=True
    )
    notes = "".join(f"- {remark}: {', '.join(names)}.\n" for remark, names in remarks.items())
    return markdown(title, first, rest) + notes + "\n" * bool(notes) if engines else ""
