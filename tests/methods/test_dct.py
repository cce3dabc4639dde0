import json
from io import BytesIO

import numpy as np
import pytest
import scipy.fft
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import edgepack
from edgepack import EdgepackError
from edgepack.graph import huffman, packed
from edgepack.graph.counts import total_macs
from edgepack.graph.packed import Centres, Packed
from edgepack.graph.vocabulary import Unsupported
from edgepack.methods.api import compress_with_plan
from edgepack.methods.core.plan import LayerPlan, Plan
from edgepack.methods.fitting.moments import Moment
from edgepack.methods.fitting.rounding import Feedback, quantise, round_qvalues
from edgepack.models import coding
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.models.zoo import ZOO
from edgepack.nn import BinaryConv2d
from tests.training import toys


def compressed(module=None, shape=toys.SHAPE, **arguments):
    return compress_with_plan(toys.trained() if module is None else module, "dct", shape=shape, **arguments)


def ratio_on_disk(model, path):
    edgepack.save(model, path)
    return 4 * sum(parameter.numel() for parameter in model.module.parameters()) / path.stat().st_size


def spectrum(weight):
    return scipy.fft.dctn(weight.detach().double().numpy(), axes=(-2, -1), norm="ortho")


@pytest.fixture(scope="module")
def npz(tmp_path_factory):
    return toys.write_npz(tmp_path_factory.mktemp("data") / "toy.npz", 640)


def test_the_transform_is_the_orthonormal_dct():
    expected = [[15, -2.4495, 0], [-7.3485, 0, 0], [0, 0, 0]]
    np.testing.assert_allclose(packed.dct(torch.arange(1.0, 10).view(3, 3)), expected, atol=1e-4)
    kernels = torch.randn(2, 3, 5, 2)
    np.testing.assert_allclose(packed.dct(kernels), spectrum(kernels), atol=1e-5)
    torch.testing.assert_close(packed.inverse_dct(packed.dct(kernels)), kernels)


def test_the_papers_defaults_shrink_clip_and_round():
    defaults = {"step": 1 / 500, "threshold": 0.04 / 2, "clip": 0.05}
    assert quantise(np.array([0.1, -0.03, 0.015, 0.0312, -0.0449]), **defaults).tolist() == [
        25,
        -5,
        0,
        6,
        -12,
    ]
    assert len(np.unique(quantise(np.linspace(-1, 1, 10_000), **defaults))) == 51


def test_huffman_takes_the_fewest_bits():
    values = np.repeat(np.arange(5), [8, 4, 2, 1, 1])
    # Eight more copies add eight times the bits, and nothing to the table.
    assert len(huffman.encode(np.tile(values, 16))) - len(huffman.encode(np.tile(values, 8))) == 30


def test_alexnet_has_the_size_that_cnnpack_starts_from():
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        module = ZOO["alexnet"].create()
        module(torch.zeros(ZOO["alexnet"].input_shape))
    assert counter.get_total_flops() // 2 == 724_406_816
    assert round(sum(parameter.nbytes for parameter in module.parameters()) / 2**20, 2) == 232.56


@pytest.mark.parametrize("values", [[], [7], [3] * 100, [0, 70_000], list(range(300))], ids=len)
def test_huffman_round_trips_at_the_edges(values):
    stream = BytesIO(huffman.encode(np.array(values, int)) + b"rest")
    assert huffman.decode(stream, len(values)).tolist() == values and stream.read() == b"rest"


def random_packing(seed):
    generator = np.random.default_rng(seed)
    shape = tuple(generator.integers(1, 6, 4).tolist())
    qvalues = generator.integers(-300, 300, shape) * (generator.random(shape) < (0, 0.05, 0.5, 1)[seed % 4])
    centres = Centres(torch.randn(5, 3, 3), torch.randint(5, shape[:2]), 0.5) if seed % 3 else None
    return Packed(torch.from_numpy(qvalues).int(), 0.25, centres), shape


def test_streams_decode_to_centre_plus_residual():
    for seed in range(48):
        one, shape = random_packing(seed)
        expected = one.qvalues.numpy() * 0.25
        if one.centres:
            chosen = one.centres.table.numpy()[one.centres.indices.numpy()]
            expected[..., :3, :3] += 0.5 * chosen[..., : shape[2], : shape[3]]
        np.testing.assert_allclose(spectrum(packed.decode(one.streams(), shape)), expected, atol=1e-3)


def test_damaged_streams_are_refused_or_still_fit_their_shape():
    generator, refused = np.random.default_rng(0), 0
    for seed in range(400):
        one, shape = random_packing(seed)
        content, *rest = one.streams()
        place = generator.integers(len(content))
        with pytest.raises(Unsupported):
            packed.decode([content[:place], *rest], shape)
        content[place] = int(generator.integers(256))
        try:
            assert packed.decode([content, *rest], shape).shape == shape
        except Unsupported:
            refused += 1
    assert refused > 100


def test_feedback_cuts_the_error_of_the_output_and_keeps_to_the_mask():
    mixing = torch.randn(2, 90, 90) * torch.logspace(0, -2, 90)
    moment, weights = mixing @ mixing.mT, torch.randn(8, 10, 3, 3)
    feedback = Feedback.of(Moment(moment, 10**6))

    def error(feedback):
        difference = (weights - 0.2 * round_qvalues(weights, 0.2, 0, None, feedback)).view(2, 4, 90)
        return float(((difference @ moment) * difference).sum())

    assert error(feedback) < 0.5 * error(None)
    assert error(feedback) == pytest.approx(weights.numel() * feedback.variance * 0.2**2 / 12, rel=0.3)
    mask = weights.abs() > 0.5
    assert not round_qvalues(weights, 0.2, 0, mask, feedback)[~mask].any()


@pytest.mark.parametrize(
    "options", [{"ratio": 3}, {"ratio": 5, "centres": 4}, {"ratio": 6, "shrink": 1}], ids=str
)
def test_the_file_has_the_size_asked_for(options, tmp_path):
    result = compressed(**options)
    assert options["ratio"] <= ratio_on_disk(result.model, tmp_path / "m.epk") < 1.03 * options["ratio"]
    assert toys.same_weights(edgepack.load(tmp_path / "m.epk")[6], result.model.module[6])


def test_the_weights_are_the_plans_levels_and_data_keeps_more(npz):
    x, original = toys.as_inputs(toys.pictures(200, seed=5)[0]), toys.trained()
    results = [compressed(original, ratio=6, data=npz, samples=128, plain=plain) for plain in (False, True)]
    aware, plain = ((result.model.module(x) - original(x)).square().mean() for result in results)
    assert aware < plain / 2 and toys.same_weights(original, toys.trained())
    row = results[0].plan.layers[2]
    qvalues = spectrum(results[0].model.module[6].weight) / row.step
    np.testing.assert_allclose(qvalues, qvalues.round(), atol=1e-3)
    assert (qvalues.round() != 0).mean() == row.density < 0.9


@pytest.mark.parametrize("centres", [0, 4])
def test_fine_tuning_keeps_dropped_coefficients_and_the_size(centres, tmp_path):
    # With a test part of its own, the trained file has nothing more to record, so both pack alike.
    (x, y), npz = toys.pictures(320), tmp_path / "split.npz"
    np.savez(npz, x_train=x[32:], y_train=y[32:], x_test=x[:32], y_test=y[:32])
    arguments = {"ratio": 6, "centres": centres, "data": npz, "samples": 64, "batch_size": 32, "lr": 0.02}
    start, tuned = (compressed(epochs=epochs, **arguments) for epochs in (0, 1))
    unmoved = np.isclose(*(spectrum(result.model.module[6].weight) for result in (start, tuned)), 0, 1e-6)
    assert unmoved.mean() == pytest.approx(1 - start.plan.layers[2].density, abs=0.005)
    assert 0.2 < unmoved.mean() < 0.95 and ratio_on_disk(tuned.model, tmp_path / "m.epk") >= 6


def test_a_checkpoint_resumes_to_the_same_weights_and_only_at_its_own_ratio(npz, tmp_path, capsys):
    arguments = {"data": npz, "plain": True, "epochs": 1, "checkpoint": tmp_path / "run.checkpoint"}
    first, second = (compressed(ratio=5, **arguments).model.module for _ in range(2))
    assert "Resuming" in capsys.readouterr().err and toys.same_weights(first, second)
    with pytest.raises(EdgepackError, match="differs in: ratio"):
        compressed(ratio=6, **arguments)


def test_the_command_writes_a_file_that_stays_coded_until_its_weights_change(tmp_path, capsys):
    source, first, second, plan = (tmp_path / name for name in ("in.epk", "a.epk", "b.epk", "plan.json"))
    edgepack.save(toys.trained(), source, torch.zeros(toys.SHAPE))
    command = ["compress", str(source), "--method", "dct", "--centres", "2"]
    toys.command([*command, "--ratio", "5", "--save-plan", str(plan), "-o", str(first), "--json"])
    assert json.loads(capsys.readouterr().out)["bytes"] == first.stat().st_size < source.stat().st_size / 4
    toys.command([*command, "--plan", str(plan), "-o", str(second)])
    assert f"{first.stat().st_size:,} bytes" in capsys.readouterr().out
    assert second.read_bytes() == first.read_bytes()

    module = edgepack.load(first)
    edgepack.save(module, second)
    assert second.read_bytes() == first.read_bytes()
    module[6].weight.data[0, 0, 0, 0] += 1
    edgepack.save(module, second)
    assert "1 packed tensor(s) changed" in capsys.readouterr().err
    assert toys.same_weights(edgepack.load(second), module)
    assert first.stat().st_size < second.stat().st_size < source.stat().st_size


@pytest.mark.parametrize("first", [{"method": "lowrank"}, {"method": "basis", "share": "network"}], ids=str)
def test_packing_comes_after_factorising(first, npz, tmp_path):
    small = edgepack.compress(toys.trained(), params=0.6, shape=toys.SHAPE, data=npz, samples=64, **first)
    result = compressed(small, ratio=2.5, data=npz, samples=64, epochs=1)
    assert ratio_on_disk(result.model, tmp_path / "m.epk") >= 2.5 and toys.accuracy(result.model.module) > 0.9
    loaded = open_model(tmp_path / "m.epk")
    assert total_macs(loaded.graph) == total_macs(Model.of(small).graph)
    matrices = {key for key, tensor in loaded.graph.tensors.items() if tensor.ndim > 1}
    assert coding.remembered_coding(loaded.module, loaded.graph).keys() == matrices
    with pytest.raises(EdgepackError, match="pack last"):
        edgepack.compress(loaded, params=0.5, **first)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.depthwise = nn.Conv2d(3, 32, (5, 3), padding=(2, 1)), nn.Conv2d(32, 32, 3, groups=32)
        self.up, self.line = nn.ConvTranspose2d(32, 16, 2, 2), nn.Conv1d(16, 32, 3)
        self.zero, self.head = nn.Linear(32, 32), nn.Linear(32, 4)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        nn.init.zeros_(self.zero.weight)

    def forward(self, x):
        x = self.line(self.up(self.depthwise(self.wide(x)).relu()).flatten(2)).mean(2)
        return self.normed(self.head(x + self.zero(x)))


@pytest.mark.parametrize("with_data", [False, True])
def test_any_kind_of_weight_is_packed_or_named(with_data, npz, tmp_path):
    network, x = Odd(), torch.rand(4, 3, 8, 8)
    source = {"data": npz, "preprocessing": toys.UNIT, "trust_data": True} if with_data else {"plain": True}
    result = compressed(network, ratio=2, centres=3, exclude="head", samples=32, **source)
    assert [row.form for row in result.plan.layers] == ["dct"] * 5 + ["dense", "dct"]
    assert result.plan.layers[5].reason == "excluded"
    assert ratio_on_disk(result.model, tmp_path / "m.epk") >= 2
    torch.testing.assert_close(edgepack.load(tmp_path / "m.epk")(x), network(x), atol=0.01, rtol=0)


@pytest.mark.parametrize("board", ["pi4", pytest.param("odroid", marks=pytest.mark.slow)])
def test_a_trained_model_deploys(board, npz, tmp_path):
    edgepack.save(compressed(ratio=6, data=npz, samples=64, epochs=1).model, tmp_path / "m.epk")
    record = edgepack.deploy(tmp_path / "m.epk", board, emulate=True, threads=1, out=tmp_path / "run")
    assert record.max_abs_error < 1e-4 and toys.accuracy(edgepack.load(tmp_path / "m.epk")) > 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing says how far"),
        ({"ratio": 0.1}, "such as 10 for 10%"),
        ({"ratio": 100}, "out of reach"),
        ({"ratio": 4, "flops": 0.5}, "cannot keep --flops"),
        ({"ratio": 4, "centres": 300}, "from 0 to 256"),
        ({"ratio": 4, "exclude": "*"}, "no weight to pack"),
        ({"plan": Plan(method="dct", layers=(LayerPlan(name="3", form="dct"),))}, "with a step"),
        ({"ratio": 4, "module": nn.Sequential(BinaryConv2d(3, 8, 3))}, "one bit a weight"),
    ],
)
def test_bad_requests_are_refused(arguments, message):
    with pytest.raises(EdgepackError, match=message):
        compressed(**arguments)
