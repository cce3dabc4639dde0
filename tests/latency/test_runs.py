import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import edgepack
from edgepack import EdgepackError, sweeping
from edgepack.cli import main
from edgepack.compiler.tuning import Record, write_records
from edgepack.deployment.trial import Trial
from edgepack.formats.project import tuning_folder
from edgepack.graph.counts import total_macs
from edgepack.graph.forms import dense_baseline
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.core import Core
from edgepack.measure.latency import LatencyModel
from edgepack.models.sources import open_model
from edgepack.nn import BasisConv2d, BinaryConv2d, LowRankConv2d, LowRankLinear
from edgepack.report.analysis import relate
from tests.latency.networks import SHAPE, network
from tests.training import toys


def test_the_dense_baseline_takes_as_long_as_the_dense_network():
    def graph(*layers):
        return open_model(nn.Sequential(*layers[:-1], nn.Flatten(), layers[-1]), shape=(1, 32, 16, 16)).graph

    compressed = graph(
        LowRankConv2d(32, 32, (3, 5), 2, (1, 2), groups=2, rank=4),
        LowRankConv2d(32, 64, 3, padding=1, rank=8, form="channel"),
        BasisConv2d(64, 64, 3, padding=1, splits=2, basis_size=8),
        BinaryConv2d(64, 32, 3),
        LowRankLinear(1152, 10, rank=4),
    )
    dense = graph(
        nn.Conv2d(32, 32, (3, 5), 2, (1, 2), groups=2),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.Conv2d(64, 64, 3, padding=1),
        nn.Conv2d(64, 32, 3, bias=False),
        nn.Linear(1152, 10),
    )
    model, baseline = LatencyModel.load("odroid"), dense_baseline(compressed)
    assert (total_macs(baseline), model.total_ms(baseline)) == (total_macs(dense), model.total_ms(dense))
    assert dense_baseline(dense) is None


def test_a_plain_deployment_says_that_fewer_flops_made_it_slower():
    shape = (1, 3, 24, 24)  # Large enough for Winograd's algorithm to pay in two dimensions.
    slower = edgepack.compress(network(), flops=0.9, shape=shape)
    record = edgepack.deploy(slower, "pi4", threads=1, out="slower")
    assert "of its dense baseline, yet it is slower" in Path("slower/report.html").read_text()
    assert relate([record])[0].verdict.endswith("(modelled).")
    assert record.modelled_ms == pytest.approx(record.latency_ms, rel=0.15)

    dense = edgepack.deploy(network(), "pi4", shape=shape, threads=1, out="dense")
    assert dense.dense_twin is None and dense.latency_ms < record.latency_ms
    assert record.dense_twin.latency_ms == pytest.approx(dense.latency_ms, rel=0.1)
    assert relate([dense, record])[1].original == dense.as_original()


def test_a_sweep_goes_on_where_it_stopped_and_outlives_a_bad_point(monkeypatch, capsys):
    edgepack.save(toys.trained(), "toy.epk", torch.zeros(toys.SHAPE))
    toys.write_npz("toy.npz", 160)
    command = (
        "sweep toy.epk --board pi4 --method lowrank,dct --ratio 3 --data toy.npz --threads 1 -o out --json"
    )
    compressions = []

    def counting(model, method, **arguments):
        compressions.append(method)
        if compressions == ["lowrank", "dct"]:
            raise KeyboardInterrupt
        return edgepack.compression.compress_with_plan(model, method, **arguments)

    def status(extra):
        with pytest.raises(SystemExit) as ending:
            main(f"{command} {extra}".split())
        return ending.value.code

    monkeypatch.setattr(sweeping, "compress_with_plan", counting)
    assert status("--flops 0.5") == 130
    assert status("--flops 0.5,0.001") == 1
    assert compressions == ["lowrank", "dct", "lowrank", "dct"]
    printed = capsys.readouterr()
    dense, lowrank, dct = json.loads(printed.out)
    assert "lowrank-flops-0.001 on pi4" in printed.err and "out of reach" in Path("out/report.md").read_text()
    assert lowrank["macs"] <= dense["macs"] / 2 and dct["macs"] == dense["macs"]
    assert lowrank["original"]["latency_ms"] == dense["latency_ms"]
    stored = edgepack.evaluate("out/models/lowrank-flops-0.5.epk", "toy.npz", held_out=True)
    assert lowrank["top1"] == stored.top1 and Path("out/accuracy.svg").exists()

    with pytest.raises(EdgepackError, match="a sweep of other model"):
        edgepack.sweep(toys.network(), "pi4", "out", flops=[0.5], shape=toys.SHAPE, data="toy.npz")


def test_a_sweep_makes_again_what_a_change_bears_on(monkeypatch):
    """Only the first program is built and run; its record stands in for the others."""
    pixels, labels = toys.pictures(160)
    np.savez("toy.npz", x=pixels, y=labels)
    profile, real_run, real_build, runs, first = load_profile("pi4"), Trial.run, sweeping.build, [], []

    def run(trial, runner, bundle):
        runs.append(trial.model.name)
        first[:] = first or real_run(trial, runner, bundle)
        return first

    def swept():
        """How many programs ran, how many earlier models were set aside, and the original's top-1."""
        runs.clear()
        records = edgepack.sweep(toys.trained(), profile, "out", flops=[0.5], data="toy.npz", threads=1)
        return len(runs), len(list(Path("out/models").glob("superseded/*/*.epk"))), records[0].top1

    monkeypatch.setattr(Trial, "run", run)
    monkeypatch.setattr(sweeping, "build", lambda *args, **options: first or real_build(*args, **options))
    assert swept() == (2, 0, 1.0)
    assert swept() == (0, 0, 1.0)
    profile = profile.model_copy(update={"clock_ghz": 1.0})
    assert swept() == (2, 0, 1.0)
    core = Core.of(profile)
    write_records(tuning_folder(), core, {"a shape": Record(timing="measured", gain=1)})
    assert swept() == (2, 0, 1.0)
    labels[np.random.default_rng(0).permutation(160)[:4]] ^= 1  # Four of the 16 that are held out.
    np.savez("toy.npz", x=pixels, y=labels)
    assert swept() == (2, 1, 0.75)
    monkeypatch.setattr(sweeping, "code_digest", lambda: "another release")
    assert swept() == (2, 2, 0.75)


@pytest.mark.slow
def test_a_sweep_by_latency_compresses_for_each_board():
    records = edgepack.sweep(network(), ["pi4", "odroid"], "out", latency=[0.7], shape=SHAPE, threads=1)
    assert [run.record.board for run in relate(records) if run.ratios and run.ratios[1] < 0.76] == [
        "pi4",
        "odroid",
    ]
    assert len(list(Path("out/models").glob("*.epk"))) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "has no budget"),
        ({"flops": [50]}, "such as 0.5"),
        ({"flops": [0.5], "ratio": [4]}, "add --method dct"),
        ({"flops": [0.5], "methods": ["lowrank", "svd"]}, "no method 'svd'"),
        ({"flops": [0.5], "epochs": 1}, "give --data"),
        ({"flops": [0.5]}, "holds other files"),
    ],
    ids=str,
)
def test_a_bad_sweep_is_refused_before_any_work(arguments, message):
    Path("notes.txt").write_text("mine")
    with pytest.raises(EdgepackError, match=message):
        edgepack.sweep(network(), "pi4", ".", shape=SHAPE, **arguments)
    assert [path.name for path in Path().iterdir()] == ["notes.txt"]
