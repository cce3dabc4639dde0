"""Pricing, on cases that can be worked out by hand, and the fit of a board's figures."""

import tomllib

import numpy as np
import pandas as pd
import pytest

from benchmarks import fit_profiles
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.cost import peak_gain
from edgepack.hardware.profile import Cost
from edgepack.hardware.timing import Access, Level, Share, Transfer, Usage, price


def board(**figures):
    cost = Cost(**{"memory_gb_s": 4, "memory_latency_ns": 100, "sync_us": 10, "source": ""} | figures)
    return load_profile("pi3").model_copy(update={"clock_ghz": 2.0, "cost": cost})


def reading(megabytes, cycles, lead=1e4):
    """Evenly, at a cycle an instruction."""
    lines = megabytes * 1e6 / 64
    return Share(cycles, cycles, [Transfer(Level.MEMORY, Access.LOAD, lines, cycles / lines, lead)])


@pytest.mark.parametrize(
    ("shares", "ms"),
    [
        ([Share(1e6, 2e6)], 1),
        ([reading(4, 8e6)], 4),  # prefetched, and hidden
        ([reading(40, 8e6)], 10),  # the bandwidth
        ([reading(0.64, 8e6, lead=0)], 4 + 0.98),  # 10,000 latencies, less the core's lookahead
        ([reading(0.64, 8e6, lead=100)], 4 + 0.48),
        ([Share(1e6, 2e6), Share(1e6, 6e6)], 3 + 0.01),  # the slowest, and a barrier
        ([reading(1, 8e6)] * 4, 4 + 0.01),
        ([reading(10, 2e6)] * 4, 10 + 0.01),  # one memory for all
    ],
)
def test_a_stage_takes_what_bounds_it(shares, ms):
    assert price(board(), Usage([shares])).ms == pytest.approx(ms, rel=0.01)


@pytest.mark.parametrize(("name", "int8"), [("pi2", 4), ("odroid", 8), ("pi3", 8), ("pi4", 8), ("pi5", 32)])
def test_the_peak_of_int8_is_that_of_long_multiplies_or_dot_products(name, int8):
    profile = load_profile(name)
    peaks = [profile.macs_per_cycle * peak_gain(profile, each) for each in ("int8", "float32", "bit")]
    assert peaks == [int8, profile.macs_per_cycle, profile.macs_per_cycle]


def spread(usage, threads):
    return Usage([stage * threads for stage in usage.stages])


def test_the_figures_for_threads_leave_one_thread_alone():
    slow = board(threaded_memory_gain=0.5, threaded_cycle_scale=2)
    for usage in (Usage([[reading(40, 8e6)]]), Usage([[Share(1e6, 8e6)]])):
        assert price(slow, usage) == price(board(), usage)
        assert price(slow, spread(usage, 4)).ms == pytest.approx(
            2 * price(board(), spread(usage, 4)).ms, rel=0.02
        )


def test_the_fit_recovers_known_figures_and_does_not_see_the_held_out_network():
    truth = board(memory_gb_s=3.8, cycle_scale=1.1, threaded_memory_gain=0.8)
    rows = []
    for network, (megabytes, cycles) in enumerate(np.random.default_rng(0).uniform(1, 9, (6, 2))):
        for threads in (1, 4):
            usage = spread(Usage([[reading(10 * megabytes, 1e6)], [Share(1e6, 1e7 * cycles)]]), threads)
            ms = price(truth, usage).ms * (2 if network == 5 else 1)
            rows.append(
                {"peer": "ncnn", "network": str(network), "threads": threads, "usage": usage, "ms": ms}
            )
    rows = pd.DataFrame(rows)
    ranges = {"memory_gb_s": (3, 5), "cycle_scale": (1, 1.3), "threaded_memory_gain": (0.7, 1.3)}

    clean = fit_profiles.fit(board(), rows[rows.network != "5"], ranges).cost
    assert [getattr(clean, key) for key in ranges] == pytest.approx([3.8, 1.1, 0.8], rel=0.02)
    cost, errors = fit_profiles.validate(board(), rows, ranges)
    assert list(errors.query("network == '5'").error) == pytest.approx([-0.5, -0.5], abs=0.005)
    written = Cost(**tomllib.loads(fit_profiles.cost_table("Pi", cost, errors))["cost"])
    assert written.error == pytest.approx(errors.query("threads == 1").error.abs().median(), abs=1e-3)
