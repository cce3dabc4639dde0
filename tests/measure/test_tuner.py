import json
from dataclasses import replace

import pytest
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.compiler import tuning
from edgepack.formats.project import tuning_folder
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.core import Core
from edgepack.kernels.schedules import ranked_schedules
from edgepack.measure import tuner
from edgepack.measure.latency import LatencyModel
from edgepack.models.model import Model
from edgepack.models.sources import open_model

PI4 = Core.of(load_profile("pi4"))


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = nn.Sequential(nn.Conv2d(20, 20, 3, padding=1), nn.ReLU(), nn.Conv2d(20, 12, 3), nn.SiLU())
    return Model(module, [(1, 20, 26, 26)])


def tuned_calls(model, board):
    return [step for step in LatencyModel.load(board).lower(model.graph).steps if step.tuned]


def test_an_interrupted_run_resumes_and_builds_use_its_records(model, monkeypatch):
    real, done = tuner._tune_chain, []

    def interrupted(*arguments):
        if len(done) == 1:
            done.append(None)
            raise KeyboardInterrupt
        done.append(real(*arguments))
        return done[-1]

    monkeypatch.setattr(tuner, "_tune_chain", interrupted)
    assert not tuned_calls(model, "host")
    with pytest.raises(KeyboardInterrupt):
        edgepack.tune(model, "host", trials=3)
    result = edgepack.tune(model, "host", trials=3)
    assert (result.new, result.path.parent.name) == (1, "edgepack-tuning")
    assert [record.timing for record in result.records.values()] == ["measured"] * 2
    assert [step.kernel.rows for step in tuned_calls(model, "host")] == [
        r.rows for r in result.records.values()
    ]


def test_a_record_is_reused_only_for_the_setting_that_made_it(model, monkeypatch):
    def default(runner, core, chain, *_):
        timing = "estimated" if runner.profile.qemu_cpu else "measured"
        return tuning.Record(**vars(ranked_schedules(core, chain)[0]), timing=timing, gain=1)

    monkeypatch.setattr(tuner, "_tune_chain", default)
    smaller = load_profile("pi4").model_copy(update={"l2_bytes": 1 << 18})
    for board, options in (("pi4", {}), ("pi4", {"threads": 1}), ("pi4", {"trials": 9}), (smaller, {})):
        assert [edgepack.tune(model, board, **options).new for _ in range(2)] == [2, 0]


def test_under_qemu_it_finds_the_better_schedule_and_drops_a_wrong_one(model, monkeypatch):
    def direct_first(core, chain):
        ranked = ranked_schedules(core, chain)
        return [next(each for each in ranked if each.winograd == (None,)), ranked[0]]

    monkeypatch.setattr(tuner, "candidates", direct_first)
    records = edgepack.tune(model, "pi4").records.values()
    assert all(r.winograd != (None,) and r.gain > 1.1 and r.timing == "estimated" for r in records)

    monkeypatch.setattr(
        tuner.Winograd, "pack", lambda self, w, pack=tuner.Winograd.pack: pack(self, w * 1.01)
    )
    assert all(r.winograd == (None,) for r in edgepack.tune(model, "pi4", again=True).records.values())


def test_a_record_that_the_kernels_cannot_run_is_passed_over(model):
    chain = next(step.chain for step in LatencyModel.load("pi4").lower(model.graph).steps if step.chain)
    good = ranked_schedules(PI4, chain)[0]
    bad = [
        {"rows": 0},
        {"rows": 27},
        {"winograd": ((5, 5),)},
        {"tiles": ((9, 9),)},
        {"winograd": ((4, 4),), "rows": 3},
    ]
    for schedule, used in [(good, 1), *((replace(good, **change), 0) for change in bad)]:
        record = tuning.Record(**vars(schedule), timing="measured", gain=1)
        tuning.write_records(tuning_folder(), PI4, {chain.key: record})
        assert len(tuned_calls(model, "pi4")) == used


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not valid JSON"), (json.dumps({"version": 2}), "version"), (" " * (17 << 20), "too large")],
    ids=["truncated", "newer", "oversized"],
)
def test_a_damaged_file_is_refused(model, text, message):
    path = tuning.records_path(tuning_folder(), PI4)
    path.parent.mkdir()
    path.write_text(text)
    with pytest.raises(EdgepackError, match=message):
        tuned_calls(model, "pi4")


@pytest.mark.parametrize("board", ["odroid-little", "odroid", "pi3", "pi4", "pi5"])
@pytest.mark.parametrize("name", ["resnet20", "mobilenet_v2"])
def test_the_shipped_records_cover_the_zoo(board, name):
    steps = LatencyModel.load(board).lower(open_model(name).graph).steps
    assert all(step.tuned for step in steps if step.chain)
