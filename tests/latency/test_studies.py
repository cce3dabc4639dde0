import csv
from pathlib import Path

import pytest
import torch

import edgepack
from benchmarks import figure8, latency_target
from tests.latency.networks import SHAPE, network
from tests.training import toys

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def model_file(in_empty_project):
    edgepack.save(network(), "net.epk", torch.zeros(SHAPE))


def test_figure_8_has_a_point_at_each_budget():
    figure8.main(["--board=pi4", "--models=net.epk", "--flops", "0.3", "0.6", "--out=out", "--cache=cache"])
    _, quick, slow = csv.DictReader(Path("out/runs.csv").read_text().splitlines())
    assert 0.25 < float(quick["macs_ratio"]) <= 0.3 < float(slow["macs_ratio"]) <= 0.6
    assert float(quick["latency_ratio"]) < float(slow["latency_ratio"])
    assert {path.name for path in Path("out").glob("*.svg")} == {"network.svg", "convolutions.svg"}


def test_the_built_model_and_its_rival_take_the_time_asked_for(capsys):
    latency_target.main(["net.epk", "--board=pi4", "--threads=1", f"--data={toys.write_npz('toy.npz', 96)}"])
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "`--" in line]
    ours, rival = (float(row[4]) for row in rows)
    assert 0.6 < ours <= 0.7
    assert 0.5 < rival <= 0.735  # It is matched by the latency model alone.
