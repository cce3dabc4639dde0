"""What users stored with the first release opens, whole. `write_version1.py` made the files with it."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import edgepack
from edgepack.compression import compress_with_plan
from edgepack.formats.bundle import open_bundle
from edgepack.formats.calibration import read_calibration
from edgepack.formats.record import read_records
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.cost import Work
from edgepack.measure.latency import LatencyModel
from edgepack.methods.core.plan import Plan
from edgepack.models.sources import open_model

STORED = Path(__file__).with_name("version1")
OUTPUTS = np.load(STORED / "outputs.npz")
PLANS = ["lowrank", "split", "basis", "binary", "dct"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))


def stored(name):
    return json.loads((STORED / name).read_text())


def assert_holds(read, written, where="the file"):
    """Every value that was written is there. Later releases may add others."""
    if isinstance(written, dict):
        for key, value in written.items():
            assert_holds(read[key], value, f"{where}.{key}")
    elif isinstance(written, list):
        for index, pair in enumerate(zip(read, written, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    else:
        assert read == written, where


@pytest.mark.parametrize("name", ["dense", *PLANS])
def test_a_model_computes_what_it_did_and_survives_saving(name):
    edgepack.save(edgepack.load(f"{name}.epk"), "again.epk")
    for path in (f"{name}.epk", "again.epk"):
        model = open_model(path)
        output = model.module(torch.from_numpy(OUTPUTS["x"])).detach()
        np.testing.assert_allclose(output, OUTPUTS[name], atol=1e-5)
        steps = model.preprocessing
        assert (steps.mean, steps.std, steps.resize) == ((0.5, 0.4, 0.3), (0.25,), 14)
        assert steps.classes == ("a", "b", "c")
    assert Path("again.epk").stat().st_size < 1.02 * Path(f"{name}.epk").stat().st_size


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_is_read_and_replayed(name):
    written = stored(f"{name}.plan.json")
    if name != "split":  # Its `basis2` may be spelt otherwise once read.
        assert_holds(Plan.load(f"{name}.plan.json").model_dump(mode="json"), written)
    options = {"binary": {"criterion": "msf-layerwise"}, "dct": {"centres": 4}}.get(name, {})
    result = compress_with_plan(
        "dense.epk", written["method"], plan=f"{name}.plan.json", plain=True, **options
    )
    costs = [(layer.name, layer.macs_after, layer.weights_after) for layer in result.plan.layers]
    assert costs == [(row["name"], row["macs_after"], row["weights_after"]) for row in written["layers"]]
    output = result.model.module(torch.from_numpy(OUTPUTS["x"])).detach()
    np.testing.assert_allclose(output, OUTPUTS[name], atol=1e-3)


@pytest.mark.parametrize("name", ["estimated", "measured", "with-original"])
def test_a_run_record_is_read_reported_and_compared(name):
    (record,) = read_records(name)
    assert_holds(record.model_dump(mode="json"), stored(f"{name}/run.json"))
    edgepack.write_report(name, "report")
    assert record.model in Path("report/report.html").read_text()
    edgepack.compare_runs(name, name)


def test_a_bundle_is_read_and_runs_as_it_did():
    manifest, written = open_bundle("bundle").manifest, stored("bundle/bundle.json") | {"version": 2}
    for kernel, row in zip(manifest.kernels, written["kernels"], strict=True):
        work, (phase,) = row.pop("work"), kernel.work.phases
        assert (phase.counts, 1 / phase.units) == (work["counts"], pytest.approx(work["span"]))
        assert kernel.work.weight_bytes == work["weight_bytes"]
        assert sum(flow.size for flow in phase.flows if flow.kind == "passed") == work["streamed_bytes"]
    assert_holds(manifest.model_dump(mode="json"), written)
    record = edgepack.deploy(
        "lowrank.epk", bundle="bundle", inputs=OUTPUTS["x"], save_output="y.npy", out="run"
    )
    assert record.modelled_ms == pytest.approx(record.latency_ms, rel=0.5)
    np.testing.assert_allclose(np.load("y.npy"), OUTPUTS["lowrank"], atol=1e-5)


def test_tuning_records_steer_the_build():
    path = Path("edgepack-tuning/aarch64-cortex-a72.json")
    content = json.loads(path.read_text())
    records = content["records"]
    for record in records.values():
        record["gain"] = 1.1  # The default won them all, and such a record follows today's default.
    path.write_text(json.dumps(content))
    steps = [
        step
        for name in ("dense", "lowrank")
        for step in LatencyModel.load("pi4").lower(open_model(f"{name}.epk").graph).steps
        if step.chain
    ]
    assert all(step.tuned for step in steps)
    assert len({step.chain.key for step in steps}) == len(records)
    assert sorted(step.kernel.rows for step in {step.chain.key: step for step in steps}.values()) == sorted(
        record["rows"] for record in records.values()
    )


def test_a_calibration_prices_its_board():
    written = stored("edgepack-tuning/calibration-host.json")
    profile = load_profile("pi4").model_copy(update={"name": "host", "core": written["core"]})
    model = LatencyModel.load(profile, threads=1)
    prices = written["fits"]["1"]["prices_ns"]
    assert (model.source, model.error) == (written["source"], None)
    assert read_calibration(profile).fits[1].prices_ns == prices
    (ms,) = model.ms([Work.streaming("transform", 1e9, 1, 0, 0)], 0)
    assert ms == pytest.approx(1e3 * prices["transform"], rel=1e-3)
    assert model.total_ms(open_model("dense.epk").graph) > 0


@pytest.mark.parametrize("name", ["slow-pi4.toml", "whole-odroid.toml"])
def test_a_profile_is_read(name):
    written = tomllib.loads(Path(name).read_text())
    facts = {key: value for key, value in written.items() if key not in ("version", "base", "cost")}
    assert_holds(load_profile(name).model_dump(mode="json"), facts)


def test_a_profiles_coefficients_keep_their_meaning():
    """A copy of a shipped table is that board, and the Pi 4's traffic was 7.5 GB/s."""
    assert load_profile("whole-odroid.toml").cost == load_profile("odroid").cost
    slow, pi4 = load_profile("slow-pi4.toml").cost, load_profile("pi4").cost
    assert slow.memory_gb_s / pi4.memory_gb_s == pytest.approx(4 / 7.5)
    assert slow.cycle_scale / pi4.cycle_scale == pytest.approx(2.3 / 2.241)
    assert (slow.source, slow.error) == ("the profile slow-pi4.toml, as a ratio to pi4", None)
