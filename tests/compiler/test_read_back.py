"""Whatever edgepack writes reads back as it was, for every method and every family of kernels."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import edgepack
from edgepack.compiler.tuning import Record, read_records, write_records
from edgepack.compression import compress_with_plan
from edgepack.formats import record as run_records
from edgepack.formats.bundle import KernelInfo, open_bundle
from edgepack.kernels.schedules import FAMILIES, Chain, Schedule, _algorithms, _kernel
from edgepack.measure.latency import LatencyModel
from edgepack.methods.core.plan import Plan
from edgepack.methods.registry import METHODS
from edgepack.models.sources import open_model
from tests.training import toys

BUDGETS = {"lowrank": {"flops": 0.6}, "prune": {"flops": 0.6}, "basis": {"flops": 0.6}, "dct": {"ratio": 4}}
BUDGETS["binary"] = {"plain": True}


@pytest.fixture(autouse=True)
def in_empty_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def strict_json(path):
    """As other languages read it, with no NaN or Infinity."""
    return json.loads(Path(path).read_text(), parse_constant=pytest.fail)


def test_an_inverted_residual_builds_again_from_the_cache_and_into_the_same_folder():
    block = nn.Conv2d(16, 96, 1), nn.ReLU6(), nn.Conv2d(96, 96, 3, 2, 1, groups=96), nn.Conv2d(96, 24, 1)
    edgepack.save(nn.Sequential(*block), "block.epk", torch.zeros(1, 16, 112, 112))
    built = [edgepack.build("block.epk", "pi4", out, library=False, check=False) for out in "aba"]
    assert any("_by" in kernel.kernel for kernel in built[0].manifest.kernels)
    assert built[0].manifest == built[2].manifest == open_bundle("b").manifest
    strict_json("b/bundle.json")
    lowered = LatencyModel.load("pi4").lower(open_model("block.epk").graph)
    assert [each.work for each in built[1].manifest.kernels] == [step.kernel.work for step in lowered.steps]


@pytest.mark.parametrize("method", METHODS)
def test_each_methods_model_plan_bundle_and_record_read_back(method):
    data = toys.write_npz("toy.npz", 64)
    result = compress_with_plan(
        toys.trained(), method, **BUDGETS.get(method, {}), data=None if method == "binary" else data
    )
    result.plan.save("plan.json")
    assert Plan.load("plan.json") == result.plan
    edgepack.save(result.model, "first.epk")
    edgepack.save(open_model("first.epk"), "second.epk")
    assert Path("first.epk").read_bytes() == Path("second.epk").read_bytes()
    bundle = edgepack.build("first.epk", "host", "bundle", library=False, check=False)
    assert open_bundle("bundle") == bundle
    record = edgepack.deploy("first.epk", bundle="bundle", out="run", threads=1, runs=1)
    assert run_records.read_records("run") == [record]
    for path in ("plan.json", "bundle/bundle.json", "run/run.json"):
        strict_json(path)


def test_each_familys_work_and_schedule_read_back():
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.MaxPool2d(2)]
    layers += [
        nn.Conv2d(16, 32, 3),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 32, 1, 2),
        edgepack.nn.BinaryConv2d(32, 32, 3),
    ]
    costs = LatencyModel.load("pi4")
    core, records = costs.core, {}
    for step in costs.lower(open_model(nn.Sequential(*layers), shape=(1, 3, 40, 40)).graph).steps:
        if step.kind != "conv":
            continue
        chain = Chain(1, tuple(replace(stage.conv, dct_nonzeros=99) for stage in step.kernel.stages))
        for algorithms in _algorithms(core, chain):
            schedule = Schedule(algorithms, chain.convs[-1].window.out[0], (None,) * len(algorithms))
            records[str(algorithms)] = Record(timing="estimated", gain=1.5, schedule=schedule)
            work = _kernel(core, chain, schedule).work
            info = KernelInfo.model_validate(json.loads(described(work)))
            assert info.work == work
    write_records(Path(), core, records)
    assert read_records(Path(), core) == records
    assert {each.family for record in records.values() for each in record.schedule.algorithms} == set(
        FAMILIES
    )


def described(work):
    names = {"layer": "", "fused": [], "kind": "conv", "kernel": "", "tuned": False, "binary": False}
    return KernelInfo(**names, macs=0, weight_bytes=0, activation_bytes=0, work=work).model_dump_json()
