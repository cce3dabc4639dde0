"""Fit each board's few free figures to published times, and validate the estimate. Prints Markdown.

python -m benchmarks.fit_profiles --data FOLDER [--write]
"""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from scipy.optimize import least_squares

from benchmarks.published import BOARDS, counted
from benchmarks.tables import markdown
from edgepack.hardware.profile import Cost, Profile
from edgepack.hardware.timing import price
from edgepack.util.errors import EdgepackError
from edgepack.util.files import shipped_dir, write_atomic

FITTED = [
    "blazeface",
    "squeezenet",
    "mobilenet_v2",
    "mobilenet",
    "mobilenet_int8",
    "resnet18",
    "resnet18_int8",
]
UNSEEN = ["shufflenet", "mnasnet", "squeezenet_int8", "googlenet"]
"""In no fit, and first counted once the simulator and the cores' tables were settled."""

Ranges = Mapping[str, tuple[float, float]]
_ASSUMED: Ranges = {"cycle_scale": (1.0, 1.3), "threaded_memory_gain": (0.7, 1.3)}
# The span of the published rates of reading, mostly sbc-bench's. The Pi 5's starts at a llama.cpp user's 9.3
# on one thread. None was found for the Banana Pi, which has the span of the other boards with its core.
MEMORY_GB_S = {
    "Raspberry Pi 2": (0.7, 1.3),
    "Banana Pi M2 Zero": (0.5, 1.3),
    "ODROID-XU4": (3.5, 4.5),
    "Raspberry Pi Zero 2 W": (2.1, 2.3),
    "Raspberry Pi 3B+": (2.1, 2.35),
    "Raspberry Pi 4B": (3.7, 4.4),
    "Raspberry Pi 5": (9.3, 15.0),
}
SOURCES = {
    "pi2": "Raspberry Pi 2",
    "odroid": "ODROID-XU4",
    "pi-zero2": "Raspberry Pi Zero 2 W",
    "pi3": "Raspberry Pi 3B+",
    "pi4": "Raspberry Pi 4B",
    "pi5": "Raspberry Pi 5",
}
_PULL = 0.1  # of each figure towards the middle of its range, for where the times cannot tell


def errors(profile: Profile, rows: pd.DataFrame) -> np.ndarray:
    """Relative, and positive where the estimate is too slow."""
    return np.array([price(profile, usage).ms for usage in rows.usage]) / rows.ms.to_numpy() - 1


def fit(profile: Profile, rows: pd.DataFrame, ranges: Ranges) -> Profile:
    """Least squares on log(estimate / time), softened beyond 10% so that one odd network cannot lead it."""
    low, high = np.log(list(ranges.values())).T
    middle = (low + high) / 2

    def at(logs: np.ndarray) -> Profile:
        cost = profile.cost.model_copy(update=dict(zip(ranges, np.exp(logs).round(6).tolist(), strict=True)))
        return profile.model_copy(update={"cost": cost})

    def misfit(step: np.ndarray) -> np.ndarray:
        return np.concatenate([np.log1p(errors(at(middle + step - 1), rows)), _PULL * (step - 1)])

    bounds = (1 + low - middle, 1 + high - middle)
    options = {"loss": "soft_l1", "f_scale": 0.1, "diff_step": 0.003, "ftol": 0.003}
    return at(middle - 1 + least_squares(misfit, np.ones_like(middle), bounds=bounds, **options).x)


def validate(profile: Profile, rows: pd.DataFrame, ranges: Ranges) -> tuple[Cost, pd.DataFrame]:
    """The fit, and the rows with the `error` of a fit that saw their network in no precision and no peer."""
    family, is_unseen = rows.network.str.removesuffix("_int8"), rows.network.isin(UNSEEN)
    held_out = []
    for name in family.unique():
        own = rows[family == name]
        held_out.append(
            own.assign(error=errors(fit(profile, rows[~is_unseen & (family != name)], ranges), own))
        )
    return fit(profile, rows[~is_unseen], ranges).cost, pd.concat(held_out)


def _engine(peer: str) -> str:
    return peer if peer == "ncnn" else "XNNPACK"


def cost_table(board: str, cost: Cost, rows: pd.DataFrame) -> str:
    """The `[cost]` of a profile, as TOML."""
    values = cost.model_dump(include={"memory_gb_s", "memory_latency_ns", *_ASSUMED})
    for key, threads in {"error": 1, "threaded_error": 4}.items():
        if threads in rows.threads.to_numpy():
            values[key] = rows[rows.threads == threads].error.abs().median()
    peers = " and ".join(sorted(set(map(_engine, rows.peer)), key=str.lower))
    source = f"a simulation fitted to published times of {peers} on the {board}; the error is on their code"
    lines = [f"{key} = {value:.3g}" for key, value in values.items()]
    return "\n".join(["[cost]", *lines, f"source = {json.dumps(source)}", ""])


def report(results: dict[str, tuple[Cost, pd.DataFrame]]) -> str:
    def median(rows: pd.DataFrame) -> str:
        return f"{rows.error.abs().median():.1%} ({len(rows)})" if len(rows) else ""

    keys, figures, medians = ["memory_gb_s", *_ASSUMED], [], []
    for board, (cost, rows) in results.items():
        figures.append([board, *(f"{getattr(cost, key):.2f}" for key in keys)])
        for peer, own in rows.groupby("peer"):
            worst = own.iloc[int(own.error.abs().argmax())]
            groups = [own[own.threads == 1], own[own.threads == 4], own[own.network.isin(UNSEEN)]]
            medians.append(
                [board, _engine(str(peer)), *map(median, groups), f"{worst.error:+.0%}, {worst.network}"]
            )
    return markdown("Fitted figures", ["Board", *(f"`{key}`" for key in keys)], figures) + markdown(
        "Median error on networks left out of the fit (number of times)",
        ["Board", "Peer", "One thread", "Four threads", "Unseen", "Worst"],
        medians,
    )


def main(
    data: Annotated[Path, typer.Option(help="Holds published.csv, inputs.csv and models/*.param.")],
    write: Annotated[bool, typer.Option(help="Replace the [cost] tables in targets/.")] = False,
) -> None:
    """Count the published runs under QEMU, unless that has been done, and fit each board to its times."""
    results = {}
    for board, gb_s in MEMORY_GB_S.items():
        rows = counted(data, FITTED + UNSEEN, [board])
        results[board] = validate(BOARDS[board].emulated(), rows, {"memory_gb_s": gb_s, **_ASSUMED})
    print(report(results), end="")
    for name, board in SOURCES.items() if write else ():
        path = shipped_dir("targets") / f"{name}.toml"
        facts = path.read_text().partition("[cost]")[0].rstrip()
        write_atomic(path, f"{facts}\n\n{cost_table(board, *results[board])}")


if __name__ == "__main__":
    try:
        typer.run(main)
    except EdgepackError as error:
        sys.exit(f"error: {error}")
