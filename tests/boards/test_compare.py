"""`benchmarks.compare --host`: its page, and what it does to a board."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import compare
from benchmarks.board_page import BoardPage, Case
from benchmarks.on_board import BoardBench
from benchmarks.tables import Entrant
from edgepack.cli.options import OneHostGroup
from edgepack.formats.record import Conditions
from edgepack.hardware.catalogue import load_profile
from edgepack.util.errors import EdgepackError
from tests.boards.sites import on

OURS, NCNN, LITERT = (Case("resnet18", Entrant(name), 4) for name in ("edgepack", "ncnn", "litert"))
STATE = Conditions(governor="ondemand", top_clock_mhz=1800)
PAGE = BoardPage(
    "Raspberry Pi 4",
    load_profile("pi4"),
    "measured",
    [STATE, STATE],
    clocks_mhz=[1790, 600],
    samples_ms={OURS: [50, 50, 50], NCNN: [100, 100, 100], LITERT: [1]},
    estimated_ms={OURS: 40, NCNN: 110},
    failures={LITERT: "it was\nkilled"},
    outside_xnnpack={"resnet56"},
)


def test_the_page_sets_measured_times_against_estimated_ones():
    lines = PAGE.markdown().splitlines()
    assert "| resnet18 | edgepack fp32 | 4 | 50.00 | 50.00 to 50.00 | 40.00 | -20% |" in lines
    shares = [line for line in lines if line.startswith("| resnet18, fp32")]
    assert shares == ["| resnet18, fp32 | 0.50 | 0.50 |", "| resnet18, fp32 | 0.36 | 0.36 |"]
    assert "- **Suspect:** the cores ran at 600 of their 1800 MHz, under the governor ondemand." in lines
    assert [line for line in lines if "LiteRT" in line] == [
        "- LiteRT ran without XNNPACK: resnet56.",
        "- **Failed:** LiteRT fp32 on resnet18, threads 4: it was killed",
    ]


def test_an_emulated_machines_page_claims_no_measurement():
    text = replace(PAGE, timing="emulated").markdown()
    assert "Emulated ms" in text and not any(word in text.lower() for word in ("measured", "error", "share"))


@on("sshd", "armv7")
def test_turns_upload_each_program_once_and_leave_nothing(site, capsys):
    with BoardBench(None, site.server.host, site.options()) as bench:
        outputs = [bench.run(site.job(rounds)).outputs[1] for rounds in (2, 3, 2)]
    assert (outputs[0] == outputs[2]).all() and (outputs[0] != outputs[1]).all()
    assert capsys.readouterr().err.count("Sending") == 2
    assert site.server.shell(f"[ -e {site.directory} ] || echo gone").strip() == "gone"


def test_a_deployment_stays(site):
    site.deploy(5)
    with BoardBench(None, site.server.host, site.options()) as bench:
        bench.run(site.job(2))
    site.assert_runs(5)
    site.assert_clean()


def test_a_file_of_the_users_is_not_overwritten():
    Path("notes.md").write_text("mine")
    with pytest.raises(EdgepackError, match="no page of this command"):
        compare.main(out=Path("notes.md"), ssh=OneHostGroup(host="127.0.0.1:1"))


@on(slow=["armv7", "aarch64"])
def test_every_peer_runs_on_a_board_that_has_no_python(site):
    options = ["--workload=resnet56", "--precision=fp32", "--threads=1", "--rounds=1", "--runs=1"]
    command = [
        sys.executable,
        "-m",
        "benchmarks.compare",
        *site.flags(),
        *options,
        "-o",
        Path("page.md").absolute(),
    ]
    subprocess.run(command, cwd=Path(compare.__file__).parents[1], check=True)
    text = Path("page.md").read_text()
    rows = [line.split(" | ") for line in text.splitlines() if line.startswith("| resnet56")]
    assert len(rows) == (5 if "MNN fp32" in text else 4) and ("MNN fp32" in text) != ("XNNPACK fp32" in text)
    assert all(float(row[3]) > 0 < float(row[5].strip(" |")) for row in rows)
    assert "measured" not in text.lower() and "127.0.0.1" not in text
    assert site.server.shell(f"[ -e {site.directory} ] || echo gone").strip() == "gone"
