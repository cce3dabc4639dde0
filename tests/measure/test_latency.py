import numpy as np
import pytest
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.compiler import codegen
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.cost import CAUSES, CostModel, Work
from edgepack.measure.calibration import Timed, fit_scales
from edgepack.measure.latency import LatencyModel, LayerTimes
from edgepack.measure.probes import probe_networks
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.nn import BasisConv2d, LowRankConv2d
from edgepack.util.dtype import INT8
from tests.kernels.test_attention import Heads


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("board", ["pi4", "odroid"])
def test_without_compiling_it_is_within_its_stated_range_of_the_estimate(board, monkeypatch):
    counted = edgepack.deploy("resnet20", board, threads=1)
    monkeypatch.setattr(codegen, "cached", lambda *_: pytest.fail("the model looked for compiled code"))
    modelled = LatencyModel.load(board, threads=1).total_ms(open_model("resnet20").graph)
    assert modelled == pytest.approx(counted.latency_ms, rel=0.1)


def inverted_residual():
    """Its wide maps outgrow the caches of a Pi 3, as a MobileNet's first ones do."""
    depthwise = nn.Conv2d(96, 96, 3, 2, 1, groups=96)
    layers = nn.Sequential(nn.Conv2d(16, 96, 1), nn.ReLU6(), depthwise, nn.ReLU6(), nn.Conv2d(96, 24, 1))
    return Model(layers, [(1, 16, 112, 112)])


def large_weights():
    """Its weights come from memory, as those of ResNet-18's last layers do."""
    return Model(nn.Sequential(nn.Conv2d(256, 512, 3, 2, 1), nn.ReLU()), [(1, 256, 14, 14)])


def attention():
    return Model(Heads(128, 2), [(1, 145, 128)])


@pytest.mark.parametrize(
    ("make", "board"), [(inverted_residual, "pi3"), (large_weights, "pi4"), (attention, "pi4")]
)
def test_on_four_threads_and_beyond_the_caches_it_is_within_30_percent(make, board):
    model = make()
    counted = edgepack.deploy(model, board, threads=4)
    modelled = LatencyModel.load(board, threads=4).total_ms(model.graph)
    assert modelled == pytest.approx(counted.latency_ms, rel=0.3)


def test_a_layers_price_in_another_form_is_that_of_the_layer_once_built():
    def graph_of(layer):
        return Model(nn.Sequential(layer, nn.ReLU()), [(1, 32, 14, 14)]).graph

    model, dense = LatencyModel.load("pi4", 1), graph_of(nn.Conv2d(32, 48, 3, 2, 1))
    times = LayerTimes(model, dense)
    forms = {
        (form, 12): LowRankConv2d(32, 48, 3, 2, 1, rank=12, form=form) for form in ("spatial", "channel")
    }
    forms["basis", 8, 2] = BasisConv2d(32, 48, 3, 2, 1, splits=2, basis_size=8)
    for option, layer in forms.items():
        built = model.network_ms(model.lower(graph_of(layer)))[1]
        assert times.ms(dense.nodes[0], *option) == pytest.approx(built)
        assert built < times.ms(dense.nodes[0])


def test_an_int8_stem_is_priced_as_it_is_built():
    stem = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(64, 8, 1))
    dense, model = Model(stem.eval(), [(1, 3, 64, 64)]), LatencyModel.load("pi4", 1)
    built = max(model.network_ms(model.lower(open_model(edgepack.compress(dense, "int8", plain=True)).graph)))
    assert LayerTimes(model, dense.graph, INT8).ms(dense.graph.nodes[0]) == pytest.approx(built, rel=0.15)


def test_the_fit_recovers_known_scales_in_spite_of_a_few_disturbed_calls():
    rng = np.random.default_rng(0)
    scales, networks = rng.uniform(0.5, 2, len(CAUSES)), []
    for _ in range(12):
        amounts = rng.uniform(0, 1e6, (40, len(CAUSES))) * (rng.random((40, len(CAUSES))) < 0.3) + 1
        networks.append(Timed(amounts, amounts @ scales * np.where(np.arange(40) == 0, 3, 1)))
    fit = fit_scales(networks)
    np.testing.assert_allclose([fit.scales[cause] for cause in CAUSES], scales, rtol=0.05)
    assert 0.005 < fit.error < 0.1


def test_a_calibration_scales_the_model():
    networks = [Model(nn.Conv2d(16, 16, 1), [(1, 16, side, 8)]) for side in (8, 32, 128)]
    assert not LatencyModel.load("host", 1).scales
    path, calibration = edgepack.calibrate("host", threads=[1], networks=networks)
    model = LatencyModel.load("host", 1)
    assert model.scales == calibration.fits[1].scales
    assert "bits" not in model.scales
    assert "3 networks measured" in model.source
    assert model.total_ms(networks[2].graph) > 0
    other = model.profile.model_copy(update={"l2_bytes": 2 * model.profile.l2_bytes})
    assert not LatencyModel.load(other, 1).scales

    path.write_text(path.read_text().replace('"pipeline"', '"pipline"'))
    with pytest.raises(EdgepackError, match="pipline"):
        LatencyModel.load("host", 1)


def test_work_that_a_calibration_never_timed_keeps_the_profiles_price():
    works = [Work.streaming(family, 1.8e9, 1, 0, 0) for family in ("multiply_add", "bits")]
    plain, calibrated = (CostModel(load_profile("pi4"), 1, s).ms(works, 0) for s in ({}, {"multiply_add": 2}))
    # One vector multiply-add a cycle, at 1.8 GHz.
    assert plain[0] == pytest.approx(1000 * load_profile("pi4").cost.cycle_scale)
    assert calibrated == pytest.approx([2 * plain[0], plain[1]])


@pytest.mark.slow
def test_the_calibrations_networks_multiply_integers_too():
    model = LatencyModel.load("pi4")
    quantised = [each for each in probe_networks() if each.name.endswith("int8")]
    assert len(quantised) == 8
    for each in quantised:
        assert {step.dtype.name for step in model.lower(each.graph).steps if step.macs} == {"int8"}


def test_qemu_cannot_calibrate():
    with pytest.raises(EdgepackError, match="needs real times"):
        edgepack.calibrate("pi4")
