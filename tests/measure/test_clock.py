"""A run at a low clock is flagged, and never saved. The programs are real, and the sensors are stated."""

import pytest
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.boards.local import LocalRunner
from edgepack.boards.sensors import low_clock
from edgepack.formats.preprocessing import Preprocessing
from edgepack.formats.record import Conditions, read_records
from edgepack.hardware.catalogue import load_profile
from edgepack.models.model import Model


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("edgepack.report.write.charts", lambda runs: [])
    return Model(nn.Conv2d(3, 8, 3), [(1, 3, 8, 8)], preprocessing=Preprocessing(mean=(0.5,), std=(0.5,)))


@pytest.fixture
def far_below_its_top(monkeypatch):
    state = Conditions(governor="ondemand", top_clock_mhz=90_000)
    monkeypatch.setattr(LocalRunner, "conditions", lambda self: state)


@pytest.mark.parametrize(
    ("mhz", "top_mhz", "is_low"),
    [(600, 1800, True), (1500, 1800, True), (1770, 1800, False), (1490, 1500, False), (600, None, True)],
)
def test_a_clock_is_low_against_the_boards_own_top(mhz, top_mhz, is_low):
    assert bool(low_clock(mhz, Conditions(top_clock_mhz=top_mhz), load_profile("pi4"))) == is_low


def test_deploy_flags_a_low_clock_and_times_a_cameras_rate(model, far_below_its_top, capsys):
    record = edgepack.deploy(model, "host", out="out")
    assert (
        f"ran at {record.clock_mhz:.0f} of their 90000 MHz, under the governor ondemand" in record.suspect[-1]
    )
    assert record.paced.fps == 10 and record.paced.latency_ms > 0 and read_records("out") == [record]
    assert "At 10 frames a second" in capsys.readouterr().err


def test_an_estimate_has_no_clock(model):
    record = edgepack.deploy(model, "pi4", out="out")
    assert (record.clock_mhz, record.paced, record.suspect) == (None, None, [])


def test_calibrate_and_tune_save_nothing_from_a_low_clock(model, far_below_its_top, tmp_path):
    with pytest.raises(EdgepackError, match=r"of their 90000 MHz.*cooling"):
        edgepack.calibrate("host", networks=[model] * 3)
    with pytest.raises(EdgepackError, match=r"of their 90000 MHz.*cooling"):
        edgepack.tune(model, "host", trials=2)
    assert not list(tmp_path.rglob("*.json"))
