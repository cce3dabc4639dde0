import numpy as np
import pytest
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.compiler import codegen
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.cost import Work
from edgepack.measure.calibration import Timed, fit_prices
from edgepack.measure.latency import TERMS, Fit, LatencyModel, LayerTimes
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.nn import BasisConv2d, LowRankConv2d


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("board", ["pi4", "odroid"])
def test_without_compiling_it_comes_near_the_estimate_from_exact_counts(board, monkeypatch):
    counted = edgepack.deploy("resnet20", board, threads=1)
    monkeypatch.setattr(codegen, "cached", lambda *_: pytest.fail("the model looked for compiled code"))
    modelled = LatencyModel.load(board, threads=1).total_ms(open_model("resnet20").graph)
    assert modelled == pytest.approx(counted.latency_ms, rel=0.1)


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


def test_the_fit_recovers_known_prices_in_spite_of_a_few_disturbed_calls():
    rng = np.random.default_rng(0)
    prices_ns, networks = rng.uniform(0.5, 2, len(TERMS)), []
    for _ in range(12):
        amounts = rng.uniform(0, 1e6, (40, len(TERMS))) * (rng.random((40, len(TERMS))) < 0.3) + 1
        networks.append(Timed(amounts, amounts @ prices_ns / 1e6 * np.where(np.arange(40) == 0, 3, 1)))
    fit = fit_prices(networks)
    np.testing.assert_allclose([fit.prices_ns[term] for term in TERMS], prices_ns, rtol=0.05)
    assert 0.005 < fit.error < 0.1


def test_a_calibration_replaces_the_profiles_coefficients():
    networks = [Model(nn.Conv2d(16, 16, 1), [(1, 16, side, 8)]) for side in (8, 32, 128)]
    assert LatencyModel.load("host", 1).fit is None
    path, calibration = edgepack.calibrate("host", threads=[1], networks=networks)
    model = LatencyModel.load("host", 1)
    assert model.fit == calibration.fits[1]
    assert "bits" not in model.fit.prices_ns
    assert "3 networks measured" in model.source
    assert model.total_ms(networks[2].graph) > 0
    other = model.profile.model_copy(update={"l2_bytes": 2 * model.profile.l2_bytes})
    assert LatencyModel.load(other, 1).fit is None

    path.write_text(path.read_text().replace('"calls"', '"cals"'))
    with pytest.raises(EdgepackError, match="cals"):
        LatencyModel.load("host", 1)


def test_work_that_a_calibration_never_timed_keeps_the_profiles_price():
    profile, fit = load_profile("pi4"), Fit(prices_ns={"multiply_add": 2, "tile": 0}, error=0.1)
    calibrated, plain = (LatencyModel(profile, 1, each, "") for each in (fit, None))
    assert calibrated.kernel_ms(Work({"multiply_add": 1e9, "tile": 1e9}), 0) == 2000
    bits = Work({"bits": 1e9})
    assert calibrated.kernel_ms(bits, 0) == pytest.approx(plain.kernel_ms(bits, 0))


def test_qemu_cannot_calibrate():
    with pytest.raises(EdgepackError, match="needs real times"):
        edgepack.calibrate("pi4")
