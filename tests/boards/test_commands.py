"""`tune`, `calibrate`, `sweep` and `eval` over SSH, on a whole emulated machine."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import edgepack
from edgepack.boards.probe import Probe
from edgepack.cli import main
from edgepack.compiler.tuning import Tuning
from edgepack.formats.record import read_records
from edgepack.measure import tuner
from edgepack.measure.latency import LatencyModel
from edgepack.models.model import Model
from edgepack.util.errors import EdgepackError
from tests.boards.sites import on

pytestmark = on("armv7", slow=["aarch64"])
SHAPE = (1, 8, 6, 6)


def network(side=6):
    torch.manual_seed(0)
    layers = nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return Model(nn.Sequential(*layers).eval(), [(1, 8, side, side)], "net")


@pytest.fixture
def run(site):
    """A command on net.epk, after which nothing is left on the board."""
    edgepack.save(network(), "net.epk")

    def command(name, *arguments):
        with pytest.raises(SystemExit) as ended:
            main([name, "net.epk", "--board", site.board, *site.flags(), *arguments])
        assert not ended.value.code
        site.assert_clean()
        assert "run" not in site.shell("ls").split()

    return command


@pytest.fixture
def as_if_real(monkeypatch):
    parse = Probe.parse
    monkeypatch.setattr(Probe, "parse", lambda text: replace(parse(text), is_emulated=False))


def records(site):
    return list(Tuning.load(LatencyModel.load(site.board, 2).core).records.values())


def test_tune_does_not_trust_the_machines_clock_and_resumes(site, run, monkeypatch):
    def worst_first(core, chain):
        ranked = tuner.ranked_schedules(core, chain)
        return [ranked[-1], ranked[0]]

    monkeypatch.setattr(tuner, "candidates", worst_first)
    run("tune")
    (record,) = records(site)
    # The winner is what a build takes anyway, so the whole network gains nothing by it.
    assert (record.timing, record.schedule, record.gain) == ("estimated", None, 1)
    assert edgepack.tune("net.epk", site.board, **site.keywords()).new == 0


@pytest.mark.slow
def test_tune_times_a_real_board(site, run, as_if_real):
    run("tune", "--trials", "2")
    assert [record.timing for record in records(site)] == ["measured"]


def test_calibrate_refuses_an_emulated_machine(site):
    with pytest.raises(EdgepackError, match="is an emulated machine"):
        edgepack.calibrate(site.board, **site.keywords())
    assert not Path("edgepack-tuning").exists()


@pytest.mark.slow
def test_calibrate_fits_the_cores_that_the_board_has(site, as_if_real):
    before = LatencyModel.load(site.board, 1).total_ms(network().graph)
    _, calibration = edgepack.calibrate(site.board, networks=map(network, (6, 12, 24)), **site.keywords())
    assert set(calibration.fits) == {1, 2}
    assert LatencyModel.load(site.board, 1).total_ms(network().graph) > before  # emulation is slow
    site.assert_clean()


@pytest.mark.slow
def test_sweep(site, run):
    run("sweep", "--flops", "0.5", "--plain", "--out", "out")
    dense, half = read_records("out")
    assert (dense.timing, half.timing, half.host) == ("emulated", "emulated", site.server.host)
    assert half.macs <= dense.macs / 2 and half.original.latency_ms == dense.latency_ms


def test_eval_scores_the_program_as_pytorch_does(run, capsys):
    x = np.random.default_rng(0).standard_normal((20, *SHAPE[1:]), np.float32)
    y = network().module(torch.from_numpy(x)).argmax(1).numpy()
    y[:5] = (y[:5] + 1) % 16
    np.savez("data.npz", x=x, y=y)
    run("eval", "--data", "data.npz")
    assert "75.0" in capsys.readouterr().out
