import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import edgepack
from edgepack import EdgepackError
from edgepack.boards import debian_qemu
from edgepack.cli import main
from edgepack.compression import compress_with_plan
from edgepack.compression.latency_budget import parse_latency
from edgepack.hardware.cost import CAUSES
from edgepack.measure import interleaved
from edgepack.measure.latency import LatencyModel
from edgepack.methods.core.plan import LayerPlan, Plan
from edgepack.methods.search.time_budget import TimeBudget, within_time
from edgepack.nn import BasisConv2d
from tests.latency.networks import SHAPE, network
from tests.training import toys


def compressed(module=None, **arguments):
    return compress_with_plan(module or network(), shape=SHAPE, **{"board": "pi4", "threads": 1} | arguments)


def time_share(result):
    """Of the real modules' graphs, where the search saw only blank ones."""
    model = LatencyModel.load("pi4", 1)
    return model.total_ms(result.model.graph) / model.total_ms(result.original.graph)


def reached(whole, target, lowest=0.2):
    budget = TimeBudget("latency", None, target, whole=whole, original_ms=10, slack=0.02)
    return whole(within_time([budget], [lowest], lambda budgets: budgets[0].share))


@pytest.mark.parametrize(
    "whole",
    [lambda s: s, lambda s: 0.5 + s / 2, lambda s: s**3, lambda s: min(1.1, 1.6 * s), lambda s: s**0.3],
    ids=["exact", "optimistic", "pessimistic", "slower at first", "curved"],
)
def test_a_wrong_sum_still_ends_just_under_the_target(whole):
    assert 0.66 <= reached(whole, 0.7) <= 0.7


def test_a_step_is_never_crossed_and_a_floor_is_reported():
    assert reached(lambda s: 0.9 if s > 0.4 else 0.5, 0.7) == 0.5
    with pytest.raises(EdgepackError, match=r"smallest possible is 0\.8 \(8 ms\)"):
        reached(lambda s: max(s, 0.8), 0.7)


def test_the_command_ends_under_a_share(capsys):
    edgepack.save(network(), "net.epk", torch.zeros(SHAPE))
    with pytest.raises(SystemExit) as ending:
        main(
            [
                "compress",
                "net.epk",
                "--latency",
                "0.7",
                "--board",
                "pi4",
                "--threads",
                "1",
                "-o",
                "out.epk",
                "--json",
            ]
        )
    assert ending.value.code == 0
    summary = json.loads(capsys.readouterr().out)
    plan = Plan(**summary["plan"])
    assert 0.64 <= summary["latency"] <= 0.7
    assert plan.times.timing == "estimated" and "ncnn" in str(plan) and "ms_after" in str(plan)
    assert all(layer.ms_after < layer.ms_before for layer in plan.layers if layer.rank)
    assert "`deploy`'s estimate is mostly higher" in str(plan)


def test_deploy_finds_a_goal_in_milliseconds_met():
    before = edgepack.deploy(network(), "pi4", shape=SHAPE, threads=1).latency_ms
    result = compressed(latency=f"{0.75 * before}ms")
    after = edgepack.deploy(result.model, "pi4", threads=1).latency_ms
    assert 0.65 * before < after <= 0.75 * before
    result.plan.save("plan.json")
    times = Plan.load("plan.json").times
    assert times.timing == "estimated" and "estimated." in str(result.plan)
    assert (times.before_ms, times.after_ms) == pytest.approx((before, after), rel=0.02)


@pytest.fixture
def no_qemu(monkeypatch):
    """So the latency model alone judges the whole network."""
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(debian_qemu, "command", lambda name: None)


def test_without_qemu_milliseconds_need_a_calibration_and_a_share_does_not(no_qemu, monkeypatch):
    with pytest.raises(EdgepackError, match=r"give a share such as 0\.7, or run `edgepack calibrate"):
        compressed(latency="25ms")
    times = compressed(latency=1).plan.times
    assert times.timing == "modelled"

    calibrated = replace(LatencyModel.load("pi4", 1), scales=dict.fromkeys(CAUSES, 2.0))
    monkeypatch.setattr(LatencyModel, "load", lambda *_: calibrated)
    plan = compressed(latency=f"{1.4 * times.before_ms}ms").plan
    assert plan.times.timing == "modelled" and "estimate is mostly higher" not in str(plan)
    assert plan.times.after_ms <= 1.4 * times.before_ms < plan.times.before_ms


def test_the_smallest_possible_share_can_be_asked_for():
    with pytest.raises(EdgepackError, match="out of reach") as error:
        compressed(latency=0.01)
    smallest = float(re.search(r"smallest possible is ([\d.]+)", str(error.value))[1])
    assert time_share(compressed(latency=smallest)) <= smallest


def test_a_time_already_met_changes_nothing():
    assert compressed(latency="1 s").plan.share("macs") == 1


def test_a_latency_of_one_forbids_the_slower_model_that_flops_alone_gives():
    slower = compressed(flops=0.9)
    assert time_share(slower) > 1 and "slower than the original" in str(slower.plan)
    both = compressed(flops=0.9, latency=1)
    assert time_share(both) <= 1 and both.plan.share("macs") <= 0.9


def test_the_basis_method_takes_a_budget_of_time():
    assert 0.7 < time_share(compressed(method="basis", latency=0.85)) <= 0.85


@pytest.mark.parametrize("data", [False, True], ids=["weights", "data"])
def test_the_search_finds_the_form_that_a_layer_really_has(no_qemu, data):
    hidden = BasisConv2d(32, 32, 3, padding=1, splits=2, basis_size=8)
    module = network()
    module[4].weight.data = hidden.dense_weight().detach()
    # In the time of this plan, no other is exact.
    times = compressed(
        plan=Plan(method="lowrank", layers=(LayerPlan(name="4", form="basis", splits=2, rank=8),))
    ).plan.times
    latency = times.after_ms / times.before_ms * 1.01
    source = {"data": toys.write_npz("toy.npz", 96), "trust_data": True} if data else {"plain": True}
    result = compressed(module, latency=latency, preprocessing=toys.UNIT, **source)
    assert [(row.name, row.form, row.splits, row.rank) for row in result.plan.layers if row.rank] == [
        ("4", "basis", 2, 8)
    ]
    x = toys.as_inputs(toys.pictures(4, seed=3)[0])
    torch.testing.assert_close(result.model.module[:6](x), module[:6](x), atol=2e-4, rtol=0)


def test_a_planned_basis_has_the_stated_macs_and_gains_from_data():
    module = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 12, (3, 2), 2, 1), nn.Flatten())
    plan = Plan(method="lowrank", layers=(LayerPlan(name="2", form="basis", splits=4, rank=6),))
    x = toys.as_inputs(toys.pictures(64, seed=3)[0])
    np.savez("x.npz", x=toys.pictures(256)[0])
    errors = []
    for data in (None, "x.npz"):
        result = compress_with_plan(
            module, shape=SHAPE, plan=plan, data=data, plain=not data, preprocessing=toys.UNIT
        )
        errors.append((result.model.module(x) - module(x)).square().mean())
    with FlopCounterMode(display=False) as counter:
        result.model.module(x[:1])
    assert counter.get_total_flops() // 2 == result.plan.totals("macs")[1]
    assert errors[1] < errors[0] / 3


def test_on_the_host_a_measurement_overrules_the_model(monkeypatch):
    """The programs are really built and run; only the times are replaced, by ones that the model lacks."""
    real_job, real_turns, times = interleaved.job_for, interleaved.time_in_turns, {}

    def job_for(model, graph, program):
        pairs = sum(node.op in ("lowrank_conv2d", "basis_conv2d") for node in graph.nodes)
        times[program] = 10 - 1.5 * pairs
        return real_job(model, graph, program)

    def fixed_turns(profile, jobs):
        assert all(turns[0] > 0 for turns in real_turns(profile, jobs, 1))
        return [[times[job.program]] * 7 for job in jobs]

    monkeypatch.setattr(interleaved, "job_for", job_for)
    monkeypatch.setattr(interleaved, "time_in_turns", fixed_turns)
    plan = compressed(latency="5.6ms", board="host", form="spatial", exclude="0").plan
    assert (plan.times.timing, plan.times.before_ms, plan.times.after_ms) == ("measured", 10, 5.5)
    assert "edgepack calibrate" in str(plan) and "error is unknown" in str(plan)


@pytest.mark.parametrize(
    ("text", "parsed"),
    [(0.7, (0.7, False)), ("70%", (0.7, False)), (" 25 MS", (25, True)), (".5s", (500, True))],
)
def test_latencies_as_people_type_them(text, parsed):
    assert parse_latency(text) == pytest.approx(parsed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"latency": text}, "such as 25ms") for text in (25, 0, -1, "nan", "0,7", "fast", "1e999ms", "")),
        ({"latency": 0.7, "board": None}, "give --board"),
        ({"latency": 0.7, "threads": 9}, "choose 1 to 4"),
        ({"latency": 0.7, "method": "dct"}, "cannot search by time"),
    ],
    ids=str,
)
def test_bad_requests_are_refused(arguments, message):
    with pytest.raises(EdgepackError, match=message):
        compressed(**arguments)
