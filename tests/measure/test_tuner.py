import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import edgepack
from benchmarks.ours import model_of
from benchmarks.workloads import single_conv
from edgepack import EdgepackError
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.select import runner_here
from edgepack.compiler import tuning
from edgepack.compiler.lowering import lower
from edgepack.compiler.tuning import Record, Tuning
from edgepack.formats.project import tuning_folder
from edgepack.graph.counts import total_macs
from edgepack.graph.integer.quantising import by_extremes
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.core import Core
from edgepack.kernels.schedules import Algorithm, default_schedule, ranked_schedules
from edgepack.kernels.winograd.conv import Winograd
from edgepack.measure import tuner
from edgepack.measure.confirming import confirmed
from edgepack.measure.latency import LatencyModel
from edgepack.measure.tuning_case import TuningCase
from edgepack.models.model import Model
from edgepack.models.rebuild import model_from_graph
from edgepack.util.dtype import BIT
from edgepack.util.files import shipped_dir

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
    assert len(tuned_calls(model, "host")) == 2


def test_a_record_is_reused_only_for_the_setting_that_made_it(model, monkeypatch):
    def default(runner, core, chain, *_):
        timing = "estimated" if runner.profile.qemu_cpu else "measured"
        return tuning.Record(timing=timing, gain=1)

    monkeypatch.setattr(tuner, "_tune_chain", default)
    smaller = load_profile("pi4").model_copy(update={"l2_bytes": 1 << 18})
    for board, options in (("pi4", {}), ("pi4", {"threads": 1}), ("pi4", {"trials": 9}), (smaller, {})):
        assert [edgepack.tune(model, board, **options).new for _ in range(2)] == [2, 0]


def test_under_qemu_it_finds_the_better_schedule_and_drops_a_wrong_one(model, monkeypatch):
    def direct_first(core, chain):
        ranked = ranked_schedules(core, chain)
        return [next(s for s in ranked if s.algorithms[0].family == name) for name in ("direct", "winograd")]

    monkeypatch.setattr(tuner, "candidates", direct_first)
    monkeypatch.setattr(tuner, "confirmed", lambda *given: given[-1])  # The real default is Winograd already.
    records = edgepack.tune(model, "pi4", threads=1).records.values()
    assert all(r.schedule.algorithms[0].family == "winograd" for r in records)
    assert all(r.gain > 1.1 and r.timing == "estimated" for r in records)

    monkeypatch.setattr(Winograd, "pack", lambda self, w, pack=Winograd.pack: pack(self, w * 1.01))
    assert all(
        r.schedule is None for r in edgepack.tune(model, "pi4", threads=1, again=True).records.values()
    )


@pytest.mark.parametrize("board", ["host", pytest.param("odroid", marks=pytest.mark.slow)])
def test_int8_layers_are_tuned_and_held_to_their_exact_values(model, board):
    layers = [*model.module, nn.Conv2d(12, 12, 3, groups=12), nn.ReLU(), nn.Conv2d(12, 10, 1)]
    graph = Model(nn.Sequential(*layers), model.input_shapes).graph
    model = model_from_graph(by_extremes(graph, [torch.randn(model.input_shapes[0])]), "int8")
    assert all(key.startswith("int8") for key in edgepack.tune(model, board, trials=2).records)
    steps, runner = tuned_calls(model, board), runner_here(load_profile(board), count=False)
    assert sum(step.macs for step in steps) == total_macs(graph)
    for step in steps:
        case, core = TuningCase(step.chain), step.kernel.core
        with tuner._job(runner.profile, core, case, ranked_schedules(core, step.chain, 1)[:1]) as job:
            (output,) = runner.run(job).outputs
        assert len(np.unique(output)) > 50 and case.is_right(output)
        output.flat[7] += 1
        assert not case.is_right(output)


@pytest.mark.parametrize("board", ["pi5", "pi4"])
def test_a_layer_of_halves_passes_the_tuners_check(board):
    costs, layer = LatencyModel.load(board), model_of(single_conv("conv:16,16,3,1,10"), "fp16")
    (chain,) = (step.chain for step in costs.lower(layer.graph).steps if step.chain)
    assert "float16" in chain.key or "halves" in chain.key
    case = TuningCase(chain)
    with tuner._job(costs.profile, costs.core, case, ranked_schedules(costs.core, chain, 1)[:1]) as job:
        (output,) = runner_here(costs.profile, count=False).run(job).outputs
    assert case.is_right(output) and not case.is_right(output * 1.1)


def test_a_schedule_that_is_slower_in_the_whole_network_is_dropped(model):
    profile = load_profile("pi4")
    core = Core.of(profile)
    chain = next(step.chain for step in lower(model.graph, core, Tuning(core, {})).steps if step.chain)
    slow = replace(default_schedule(core, chain), tiles=((1, 1),) * len(chain.convs))
    claimed = Record(schedule=slow, timing="estimated", gain=2.0)
    found = confirmed(QemuRunner(profile), core, [model.graph], {chain.key: claimed, "unused": claimed})
    assert found == {chain.key: Record(timing="estimated", gain=1.0), "unused": claimed}


def test_a_record_that_the_kernels_cannot_run_is_passed_over(model):
    chain = next(step.chain for step in LatencyModel.load("pi4").lower(model.graph).steps if step.chain)
    good = ranked_schedules(PI4, chain)[0]
    bad = [
        {"rows": 0},
        {"rows": 27},
        {"algorithms": (Algorithm("winograd", (5, 5)),)},
        {"algorithms": (Algorithm("depthwise"),)},
        {"algorithms": (Algorithm("of a later release"),)},
        {"algorithms": ()},
        {"tiles": ((9, 9),)},
        {"algorithms": (Algorithm("winograd", (4, 4)),), "rows": 3},
    ]
    for schedule, used in [(good, 1), *((replace(good, **change), 0) for change in bad)]:
        record = tuning.Record(schedule=schedule, timing="measured", gain=1)
        tuning.write_records(tuning_folder(), PI4, {chain.key: record})
        assert len(tuned_calls(model, "pi4")) == used


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not valid JSON"), (json.dumps({"version": 3}), "version"), (" " * (17 << 20), "too large")],
    ids=["truncated", "newer", "oversized"],
)
def test_a_damaged_file_is_refused(model, text, message):
    path = tuning.records_path(tuning_folder(), PI4)
    path.parent.mkdir()
    path.write_text(text)
    with pytest.raises(EdgepackError, match=message):
        tuned_calls(model, "pi4")


def test_version_1_records_steer_float32_alone_and_only_where_they_beat_the_default(model):
    separable = [nn.Conv2d(20, 20, 3, groups=20), nn.Conv2d(20, 8, 1), nn.ReLU()]
    model = Model(nn.Sequential(*model.module[:2], *separable, nn.Conv2d(8, 8, 3)), [(1, 20, 26, 26)])
    defaults = [step for step in LatencyModel.load("pi4").lower(model.graph).steps if step.chain]
    plain = "s1,1 p0,0,0,0 d1,1"
    written = {
        "1x26x26 20/20>20 k3,3 s1,1 p1,1,1,1 d1,1": ([[2, 4]], 10, [[3, 2]], 1.2),
        f"1x26x26 20/20>20 k3,3 {plain} g20 + 20/20>8 k1,1 {plain}": ([None, None], 7, [None, [5, 1]], 1.1),
        f"1x24x24 8/8>8 k3,3 {plain}": ([None], 13, [[1, 1]], 1.0),
    }
    records = {
        key: dict(zip(("winograd", "rows", "tiles", "gain"), values, strict=True), timing="measured")
        for key, values in written.items()
    }
    path = tuning.records_path(tuning_folder(), PI4)
    path.parent.mkdir()
    path.write_text(json.dumps({"version": 1, "target": path.stem, "tvm": "0.27.0", "records": records}))

    for _ in ("as written", "as saved again"):
        winograd, pair, unchanged = (step.kernel for step in tuned_calls(model, "pi4"))
        assert (winograd.name, winograd.rows) == ("conv3x3_winograd2x4_3x8", 10)
        assert (pair.name.rpartition("+")[2], pair.rows) == ("conv1x1_direct_5x4", 7)
        assert (unchanged.name, unchanged.rows) == (defaults[2].kernel.name, defaults[2].kernel.rows)
        assert edgepack.tune(model, "pi4").new == 0
        tuning.write_records(path.parent, PI4, tuning.read_records(path.parent, PI4))
    chain = defaults[0].chain
    for types in ({"dtype": BIT}, {"out_dtype": BIT}, {"dtype": BIT, "out_dtype": BIT}):
        assert (
            replace(chain, convs=(replace(chain.convs[0], **types),)).key
            not in tuning.Tuning.load(PI4).records
        )


@pytest.mark.parametrize("board", ["odroid-little", "odroid", "pi3", "pi4", "pi5"])
def test_every_shipped_record_beats_the_default(board):
    records = tuning.read_records(shipped_dir("tuning"), Core.of(load_profile(board))).values()
    assert all(record.schedule and record.gain > 1 for record in records)
