"""Fit the boards' cost coefficients to ncnn's published times, and validate them. Prints Markdown tables.

python -m benchmarks.fit_profiles --data FOLDER [--write]
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from scipy.optimize import least_squares

from benchmarks.published import counted, emulated_core
from benchmarks.tables import markdown
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.cost import estimate_ms
from edgepack.hardware.profile import Cost, Profile
from edgepack.util.errors import EdgepackError
from edgepack.util.files import cache_dir, shipped_dir, write_atomic

# For each profile: the published board that it takes its coefficients from, and how it differs from that.
_32_BIT = "extrapolated from 64-bit code"
SOURCES = {
    "odroid": ("RK3288", "extrapolated from its Cortex-A17, for lack of Cortex-A15 times"),
    "odroid-little": ("Banana Pi M2 Zero", "extrapolated from another board with the Cortex-A7"),
    "pi2": ("Banana Pi M2 Zero", "extrapolated from another board with the Cortex-A7"),
    "pi3": ("Raspberry Pi 3B+", ""),
    "pi3-32bit": ("Raspberry Pi 3B+", _32_BIT),
    "pi4": ("Raspberry Pi 4B", ""),
    "pi4-32bit": ("Raspberry Pi 4B", _32_BIT),
    "pi5": ("Raspberry Pi 5", "with fp16 on"),
    "pi5-32bit": ("Raspberry Pi 5", f"with fp16 on, and {_32_BIT}"),
    "pi-zero2": ("Raspberry Pi Zero 2 W", ""),
    "pi-zero2-32bit": ("Raspberry Pi Zero 2 W", _32_BIT),
}

_ONE_THREAD = ("cycles_per_multiply_add", "cycles_per_instruction", "traffic_gb_s")
_THREADS = ("thread_efficiency", "thread_traffic_gain")
_WIDEST_ISSUE = 4  # instructions a cycle, on the Cortex-A76
_LINES_MOVED_BY_A_COPY = 3  # memcpy fetches its source, fetches its destination, and writes that back


@dataclass(frozen=True)
class Validated:
    cost: Cost
    errors: pd.DataFrame
    """A row for each time, with the relative `error` of a fit that never saw its network."""

    def error(self, threads: int, quantile: float = 0.5) -> float:
        return float(self.errors.query("threads == @threads").error.quantile(quantile))


def predict(profile: Profile, rows: pd.DataFrame, threads: int) -> np.ndarray:
    counts = zip(rows.instructions, rows.traffic_bytes, rows.multiply_adds, strict=True)
    return np.array([estimate_ms(profile, total, traffic, threads, fmas) for total, traffic, fmas in counts])


def _with(profile: Profile, names: tuple[str, ...], values: np.ndarray) -> Profile:
    cost = profile.cost.model_copy(update=dict(zip(names, map(float, values), strict=True)))
    return profile.model_copy(update={"cost": cost})


def _solve(
    profile: Profile,
    rows: pd.DataFrame,
    threads: int,
    names: tuple[str, ...],
    low: list[float],
    high: list[float],
) -> Profile:
    """Least squares on log(estimate / time), softened beyond 10% so that one odd network cannot lead it."""
    rows = rows[rows.threads == threads]

    def misfit(values: np.ndarray) -> np.ndarray:
        return np.log(predict(_with(profile, names, values), rows, threads) / rows.min_ms.to_numpy())

    start = np.clip(1.0, np.array(low) + 0.1, np.array(high) - 0.1)
    best = least_squares(misfit, start, bounds=(low, high), loss="soft_l1", f_scale=0.1)
    return _with(profile, names, best.x)


def _fastest_traffic(profile: Profile) -> float:
    return _LINES_MOVED_BY_A_COPY * profile.bandwidth_gb_s


def fit(profile: Profile, rows: pd.DataFrame) -> Profile:
    """The one-thread coefficients, within the peaks of the core and the memory; then those of four."""
    low = [4 / profile.macs_per_cycle, 1 / _WIDEST_ISSUE, 0.1]
    profile = _solve(profile, rows, 1, _ONE_THREAD, low, [20, 20, _fastest_traffic(profile)])
    return _solve(profile, rows, 4, _THREADS, [0, 0], [1, 1])


def validate(profile: Profile, rows: pd.DataFrame) -> Validated:
    held_out = []
    for network, own in rows.groupby("network"):
        others = fit(profile, rows[rows.network != network])
        for threads in (1, 4):
            row = own[own.threads == threads]
            held_out.append(row.assign(error=abs(predict(others, row, threads) / row.min_ms - 1)))
    return Validated(fit(profile, rows).cost, pd.concat(held_out))


def proportional_error(rows: pd.DataFrame, column: str) -> float:
    """The same validation for a one-thread time that is merely proportional to one count."""
    rows = rows[rows.threads == 1]
    rates = (rows.min_ms / rows[column]).to_numpy()
    return float(np.median([abs(np.median(np.delete(rates, i)) / rate - 1) for i, rate in enumerate(rates)]))


def cost_table(name: str, result: Validated) -> str:
    """The `[cost]` of a profile, as TOML."""
    board, caveat = SOURCES[name]
    values = {key: getattr(result.cost, key) for key in _ONE_THREAD + _THREADS}
    # The times may be those of another board, with faster memory.
    values["traffic_gb_s"] = min(values["traffic_gb_s"], _fastest_traffic(load_profile(name)))
    values |= {"error": result.error(1), "threaded_error": result.error(4)}
    source = f"a fit to ncnn's published times on the {board}" + f", {caveat}" * bool(caveat)
    source += "; the error is that on ncnn's kernels, so a lower bound"
    lines = [f"{key} = {round(value, 3)}" for key, value in values.items()]
    return "\n".join(["[cost]", *lines, f"source = {json.dumps(source)}", ""])


def report(results: dict[str, Validated]) -> str:
    coefficients, errors = [], []
    for board, result in results.items():
        coefficients.append([board, *(f"{getattr(result.cost, key):.2f}" for key in _ONE_THREAD + _THREADS)])
        shares = [result.error(1), result.error(1, 0.9), result.error(4)]
        shares.append(proportional_error(result.errors, "instructions"))
        errors.append([board, str(result.errors.network.nunique()), *(f"{share:.1%}" for share in shares)])
    header = ["Board", "Networks", "One thread", "90th percentile", "Four threads", "Instructions alone"]
    return markdown(
        "Coefficients", ["Board", *(f"`{key}`" for key in _ONE_THREAD + _THREADS)], coefficients
    ) + (markdown("Median error, leaving one network out", header, errors))


def main(
    data: Annotated[Path, typer.Option(help="Holds published.csv, inputs.csv and models/*.param.")],
    counts: Annotated[Path | None, typer.Option(help="Keeps the counts, so that a run can resume.")] = None,
    without: Annotated[list[str] | None, typer.Option(help="A network to leave out. Repeatable.")] = None,
    write: Annotated[bool, typer.Option(help="Replace the [cost] tables in targets/.")] = False,
) -> None:
    """Count ncnn's benchmark networks under QEMU, and fit each board's coefficients to its times."""
    times = counted(data, counts or cache_dir("peers") / "published", without or [])
    results = {}
    for (board, core, ghz), rows in times.groupby(["board", "core", "ghz"]):
        profile = emulated_core(str(core)).model_copy(update={"clock_ghz": ghz})
        results[str(board)] = validate(profile, rows)
    print(report(results), end="")
    for name, (board, _) in SOURCES.items():
        if write and board in results:
            path = shipped_dir("targets") / f"{name}.toml"
            facts = path.read_text().partition("[cost]")[0].rstrip()
            write_atomic(path, f"{facts}\n\n{cost_table(name, results[board])}")


if __name__ == "__main__":
    try:
        typer.run(main)
    except EdgepackError as error:
        sys.exit(f"error: {error}")
