"""What users stored with the second release opens, whole. `write_version2.py` made the files with it."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import edgepack
from edgepack.compiler.tuning import Tuning
from edgepack.compression import compress_with_plan
from edgepack.formats.bundle import open_bundle
from edgepack.formats.frontier import Frontier
from edgepack.formats.record import read_records
from edgepack.hardware.catalogue import load_profile
from edgepack.measure.latency import LatencyModel
from edgepack.methods.core.plan import Plan
from edgepack.models.sources import open_model
from edgepack.report.frontier import summary, write_page
from tests.boards import servers
from tests.released.test_version1 import assert_holds

STORED = Path(__file__).with_name("version2")
OUTPUTS = np.load(STORED / "outputs.npz")
X = torch.from_numpy(OUTPUTS["x"])


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project", symlinks=True))


def stored(name):
    """Without its version, which reading may raise."""
    text = (STORED / name).read_text()
    return json.loads(
        text, object_pairs_hook=lambda pairs: dict(pair for pair in pairs if pair[0] != "version")
    )


@pytest.mark.parametrize("name", sorted(set(OUTPUTS) - {"x"}))
def test_a_model_computes_what_it_did_and_survives_saving(name):
    edgepack.save(edgepack.load(name), "again.epk", latents=True)
    for path in (name, "again.epk"):
        model = open_model(path)
        np.testing.assert_allclose(model.module(X).detach(), OUTPUTS[name], atol=1e-5)
        steps = model.preprocessing
        assert (steps.mean, steps.std, steps.resize, steps.bgr) == ((0.5, 0.4, 0.3), (0.25,), 14, True)
        assert (steps.classes, steps.task) == (("a", "b", "c"), "classify")
    assert Path("again.epk").stat().st_size == pytest.approx(Path(name).stat().st_size, rel=0.03)


def test_a_detector_keeps_its_anchors():
    steps = open_model("ssd.epk").preprocessing
    assert steps.anchors.rows.tolist() == np.loadtxt("anchors.csv", delimiter=",", skiprows=1).tolist()
    assert (steps.task, steps.anchors.format, steps.offsets, steps.scores) == (
        "ssd",
        "cxcywh",
        "xywh",
        "sigmoid",
    )


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("*.plan.json")))
def test_a_plan_is_read_and_replayed(name):
    written = stored(name)
    assert_holds(Plan.load(name).model_dump(mode="json"), written)
    if "int8" not in name and written["method"] != "fp16":
        layers = compress_with_plan("dense.epk", written["method"], plan=name, plain=True).plan.layers
        costs = [(row["name"], row["macs_after"], row["weights_after"]) for row in written["layers"]]
        assert [(layer.name, layer.macs_after, layer.weights_after) for layer in layers] == costs


@pytest.mark.parametrize("name", ["estimated", "measured", "with-original", "picture", "sweep"])
def test_run_records_are_read_reported_and_compared(name):
    records, written = read_records(name), stored(f"{name}/run.json")
    assert_holds(
        [each.model_dump(mode="json") for each in records], written if name == "sweep" else [written]
    )
    assert records[0].model in edgepack.write_report(name, "report").read_text()
    assert all(each.passed for each in edgepack.compare_runs(name, name))


def test_a_bundle_with_an_inverted_residual_is_read_runs_and_is_replaced():
    manifest = open_bundle("bundle").manifest
    assert any("_by" in kernel.kernel for kernel in manifest.kernels)
    assert_holds(json.loads(manifest.model_dump_json()), stored("bundle/bundle.json"))
    record = edgepack.deploy("block.epk", bundle="bundle", threads=1, out="run")
    assert record.program_sha256 == manifest.sha256 and record.max_abs_error < 1e-5
    assert edgepack.build("dense.epk", "host", "bundle", library=False, check=False).manifest.model == "tiny"


def test_a_frontier_is_read_and_shown():
    frontier, written = Frontier.load(Path("fast.frontier")), stored("fast.frontier/frontier.json")
    assert (frontier.board, frontier.chosen) == (written["board"], written["chosen"])
    for point, row in zip(frontier.points, written["points"], strict=True):
        assert_holds(point.model_dump(), {key: row[key] for key in ("ms", "bytes", "macs", "drop", "forms")})
        assert f"fast.frontier/{point.file}" in OUTPUTS
    write_page(frontier, Path())
    assert "tiny" in Path("report.html").read_text() and "pi4" in summary(frontier)


def everything_in(folder):
    return {path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.slow
def test_optimize_goes_on_in_its_folder_and_loses_nothing():
    np.savez("data.npz", x=torch.randn(128, 3, 12, 12))
    settings = {"max_drop": 50, "points": 1, "threads": 1, "folder": "fast.frontier", "trust_data": True}
    edgepack.optimize("dense.epk", "pi4", data="data.npz", **settings)
    assert everything_in("fast.frontier") > everything_in(STORED / "fast.frontier")


def test_a_sweep_goes_on_in_its_folder_and_loses_nothing():
    records = edgepack.sweep("dense.epk", "host", "sweep", methods="dct", ratio=[4], threads=1, plain=True)
    assert [record.macs for record in records] == [row["macs"] for row in stored("sweep/run.json")]
    assert everything_in("sweep") > everything_in(STORED / "sweep")


def test_a_board_rolls_back_and_takes_a_new_deployment(tmp_path):
    current, previous = (Path("board", link).resolve() for link in ("run", "previous"))
    with servers.openssh(tmp_path / "sshd") as server:
        options = {
            name: getattr(server.options(), name) for name in ("identity", "known_hosts", "ssh_config")
        }
        options |= {"host": server.host, "remote_dir": str(Path("board").absolute())}
        (version,) = edgepack.rollback(**options).values()
        assert Path("board/run").resolve() == previous and Path("board/previous").resolve() == current
        assert_holds(
            version.manifest,
            stored(f"board/versions/{previous.parent.name}/bundle.json"),
        )
        assert edgepack.deploy("dense.epk", "host", threads=1, runs=1, replace=True, **options).deployed_to
    assert Path("board/previous").resolve() == previous and previous.exists()


def test_tuning_records_are_read():
    records = Tuning.load(LatencyModel.load("pi4").core).records
    written = stored("edgepack-tuning/aarch64-cortex-a72.json")["records"]
    assert_holds({key: record.model_dump(mode="json") for key, record in records.items()}, written)
    steps = LatencyModel.load("pi4").lower(open_model("dense.epk").graph).steps
    assert {step.chain.key for step in steps if step.chain} == set(written)


def test_a_calibration_prices_its_board():
    written = stored("edgepack-tuning/calibration-host.json")
    facts = written["hardware"] | {
        "core": written["core"],
        "features": tuple(written["hardware"]["features"]),
    }
    model, fit = (
        LatencyModel.load(load_profile("host").model_copy(update=facts), threads=1),
        written["fits"]["1"],
    )
    assert (model.source, model.error, model.scales) == (written["source"], fit["error"], fit["scales"])


@pytest.mark.parametrize("name", ["slow-pi4.toml", "whole-odroid.toml"])
def test_a_profile_is_read(name):
    written = tomllib.loads(Path(name).read_text())
    facts = {key: value for key, value in written.items() if key not in ("version", "base")}
    assert_holds(load_profile(name).model_dump(mode="json"), facts)


def test_a_projects_settings_are_used():
    Path("project.toml").rename("edgepack.toml")
    record = edgepack.deploy(out="run")
    assert (record.model, record.board, record.threads) == ("tiny", "pi4", 2)
