"""Models that others quantised: ONNX Runtime's tools, and PyTorch's training with quantisation in the loop.

Their requantisation rounds otherwise than ours, so results are held to one step.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from onnxruntime import quantization as tools
from torch import nn
from torch.ao import quantization

import edgepack
from edgepack import EdgepackError
from edgepack.graph.forms import kind_of
from edgepack.graph.integer.form import integer_form, precision
from edgepack.models.model import Model
from edgepack.models.qat import check_capture, with_fixed_quantisers
from edgepack.models.sources import open_model
from tests.models.onnx_files import expected, node, noise, write

pytestmark = pytest.mark.filterwarnings("ignore")

X = noise(1, 3, 12, 12)
INT8, UINT8 = tools.QuantType.QInt8, tools.QuantType.QUInt8


def precisions(model):
    form = integer_form(model.graph)
    return [precision(form, each) for each in form.nodes if kind_of(each.op, each.attrs)]


def steps_apart(model, wanted, step, x=X):
    return ((model.module(torch.tensor(x)) - torch.as_tensor(wanted)).abs() / step).round()


def last_step(model):
    return [each for each in model.graph.nodes if each.op == "quantise"][-1].attrs["scale"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = quantization.QuantStub(), quantization.DeQuantStub()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.depthwise, self.join = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.quantized.FloatFunctional()
        self.fc = nn.Linear(16, 40)
        nn.init.normal_(self.stem[1].weight)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.stem(self.enter(x)), 2)
        y = self.join.add(x, self.depthwise(x))
        y = torch.cat([y, y * y.sigmoid()], 1)
        return self.leave(self.fc(nn.functional.adaptive_avg_pool2d(y, 1).flatten(1)))


def exported(folder):
    torch.onnx.export(
        Block().eval(), (torch.tensor(X),), folder / "float.onnx", input_names=["x"], dynamo=False
    )
    return folder / "float.onnx"


def statically(folder, **options):
    class Samples(tools.CalibrationDataReader):
        left = iter([{"x": noise(*X.shape, seed=seed)} for seed in range(4)])

        def get_next(self):
            return next(self.left, None)

    tools.quantize_static(exported(folder), folder / "m.onnx", Samples(), **options)
    return folder / "m.onnx"


@pytest.mark.parametrize("form", [tools.QuantFormat.QDQ, tools.QuantFormat.QOperator])
@pytest.mark.parametrize(
    ("activations", "weights", "per_channel"),
    [(INT8, INT8, True), (UINT8, INT8, False), (UINT8, UINT8, False)],
)
def test_onnx_runtimes_files_keep_their_scales(form, activations, weights, per_channel, tmp_path):
    # Without VNNI, ONNX Runtime's products of uint8 and int8 saturate unless the weights have 7 bits.
    narrow = form == tools.QuantFormat.QOperator and weights == INT8
    options = {"activation_type": activations, "weight_type": weights, "reduce_range": narrow}
    path = statically(tmp_path, quant_format=form, per_channel=per_channel, **options)
    edgepack.save(path, tmp_path / "m.epk")
    model = open_model(tmp_path / "m.epk")
    assert steps_apart(model, expected(path, {"x": X})[0], last_step(model)).max() <= 1
    assert precisions(model) == ["int8"] * 3
    assert [each.layer for each in model.graph.nodes if "weight" in each.tensors][1:] == ["depthwise", "fc"]


QVALUES = np.random.default_rng(0).integers(-128, 128, (8, 3, 3, 3)).astype(np.int8)
QVALUES[:2] = -128
QPARAMS = {"xs": np.float32(0.03), "xz": np.uint8(120), "ys": np.float32(0.09), "yz": np.int8(-7)}


def one_layer(path, qvalues, zero, scale):
    nodes = [
        node("QuantizeLinear", ["x", "xs", "xz"], ["xq"]),
        node("DequantizeLinear", ["xq", "xs", "xz"], ["xf"]),
        node("DequantizeLinear", ["w", "ws", "wz"], ["wf"], axis=0),
        node("Conv", ["xf", "wf", "b"], ["c"], pads=[1] * 4),
        node("QuantizeLinear", ["c", "ys", "yz"], ["y"]),
    ]
    stored = QPARAMS | {
        "w": qvalues,
        "ws": np.float32(scale),
        "wz": np.array(zero, qvalues.dtype),
        "b": noise(8),
    }
    return write(path, nodes, {"x": X}, stored=stored)


@pytest.mark.parametrize(
    ("qvalues", "zero", "scale", "computed"),
    [
        (QVALUES, 0, 0.005, "int8"),
        (QVALUES, [0] * 8, np.arange(1, 9) / 1000, "int8"),
        (QVALUES.view(np.uint8) ^ 128, 128, 0.005, "int8"),
        (QVALUES // 2, range(-40, 40, 10), np.arange(1, 9) / 1000, "int8"),
        (QVALUES.view(np.uint8), 100, 0.005, "int8"),
    ],
)
def test_any_weights_of_one_layer_give_onnx_runtimes_integers(qvalues, zero, scale, computed, tmp_path):
    path = one_layer(tmp_path / "m.onnx", qvalues, zero, scale)
    model = open_model(path)
    apart = steps_apart(model, expected(path, {"x": X})[0], 1)
    assert apart.max() <= 1 and apart.mean() < 0.01
    assert precisions(model) == [computed]


def test_integers_come_in_and_are_worked_on_as_onnx_says(tmp_path):
    nodes = [
        node("DequantizeLinear", ["x", "xs", "xz"], ["real"]),
        node("QuantizeLinear", ["real", "ys", "yz"], ["q"]),
        node("Clip", ["q", "low", "high"], ["clipped"]),
        node("MaxPool", ["clipped"], ["pooled"], kernel_shape=[2, 2]),
        node("Pad", ["pooled", "pads"], ["padded"]),
        node("DequantizeLinear", ["padded", "xs"], ["y"]),
    ]
    stored = QPARAMS | {"low": np.int8(-20), "high": np.int8(30), "pads": np.array([0, 0, 1, 1] * 2)}
    x = np.random.default_rng(0).integers(0, 256, (1, 3, 6, 6), np.uint8)
    path = write(tmp_path / "m.onnx", nodes, {"x": x}, stored=stored)
    assert not steps_apart(open_model(path), expected(path, {"x": x})[0], 0.03, np.float32(x)).any()


@pytest.mark.parametrize("opset", [13, 21])
def test_weights_alone_stay_int8_and_compute_in_float(opset, tmp_path):
    nodes = [node("DequantizeLinear", ["w", "ws"], ["wf"], axis=1), node("MatMul", ["x", "wf"], ["y"])]
    stored = {"w": QVALUES.reshape(12, 18), "ws": abs(noise(18))}
    path = write(tmp_path / "m.onnx", nodes, {"x": X}, stored=stored, opset=opset)
    graph = (model := open_model(path)).graph
    assert torch.equal(graph.tensors[graph.nodes[0].tensors["weight"]], torch.tensor(stored["w"].T))
    np.testing.assert_allclose(model.module(torch.tensor(X)), expected(path, {"x": X})[0], atol=1e-3)


def trained(engine, data=True, **options):
    module = Block().train()
    module.qconfig = quantization.get_default_qat_qconfig(engine, **options)
    quantization.fuse_modules_qat(module, ["stem.0", "stem.1", "stem.2"], inplace=True)
    quantization.prepare_qat(module, inplace=True)
    for _ in range(3 * data):
        module(torch.randn(4, *X.shape[1:]))
    return module.eval()


@pytest.mark.parametrize(("engine", "version"), [("qnnpack", 1), ("x86", 1), ("x86", 0)])
@torch.no_grad()
def test_a_qat_module_keeps_its_scales_and_is_left_alone(engine, version, tmp_path):
    module = trained(engine, version=version)
    torch.save(module.state_dict(), tmp_path / "w.pt")
    models = [
        open_model(module, shape=X.shape),
        open_model(trained(engine, False, version=version), weights=tmp_path / "w.pt", shape=X.shape),
    ]
    torch.testing.assert_close(module.state_dict(), torch.load(tmp_path / "w.pt"))
    wanted = module.apply(quantization.disable_observer)(torch.tensor(X))
    for model in models:
        assert last_step(model) == module.fc.activation_post_process.scale
        assert steps_apart(model, wanted, last_step(model)).max() <= 1
        assert precisions(model)[:2] == ["int8"] * 2


@pytest.mark.parametrize("fault", ["bias", "scale", "zero"])
def test_the_check_of_a_qat_module_sees_less_than_a_step(fault):
    module = with_fixed_quantisers(trained("qnnpack"))
    graph = Model(module, [X.shape]).graph
    check_capture(module, graph)
    (layer,) = (each for each in graph.nodes if each.layer == "depthwise" and each.tensors)
    (qparams,) = graph.consumers[layer.output]
    attrs = qparams.attrs | {"scale": {"scale": 1.01 * qparams.attrs["scale"]}, "zero": {"zero": 100}}.get(
        fault, {}
    )
    graph.tensors[layer.tensors["bias"]][0] += 0.2 * qparams.attrs["scale"] * (fault == "bias")
    with pytest.raises(EdgepackError, match=r"differs from PyTorch at depthwise\."):
        check_capture(
            module,
            replace(graph, nodes=[replace(n, attrs=attrs) if n is qparams else n for n in graph.nodes]),
        )


@pytest.mark.parametrize(
    "board", ["host", *(pytest.param(b, marks=pytest.mark.slow) for b in ("pi3", "pi4", "pi5", "odroid"))]
)
def test_built_programs_give_the_imported_networks_integers(board, tmp_path):
    layer = one_layer(tmp_path / "layer.onnx", QVALUES, 0, 0.005)
    for path in (
        layer,
        statically(tmp_path, activation_type=UINT8, weight_type=UINT8, per_channel=False),
        trained("x86"),
    ):
        model, saved = open_model(path, shape=X.shape), tmp_path / "y.npy"
        edgepack.deploy(model, board, inputs=X, save_output=saved, out=tmp_path / "run", runs=1)
        assert not steps_apart(model, np.load(saved), last_step(model)).any()


def test_a_module_that_is_only_observed_is_the_float_one(capfd):
    module = nn.Sequential(quantization.QuantStub(), nn.Conv2d(3, 8, 3)).eval()
    module.qconfig = quantization.get_default_qconfig("qnnpack")
    assert precisions(open_model(quantization.prepare(module), shape=X.shape)) == ["float32"]
    assert "observers" in capfd.readouterr().err


def converted():
    module = nn.Sequential(
        quantization.QuantStub(), nn.Conv2d(3, 8, 3), nn.ReLU(), quantization.DeQuantStub()
    )
    module.qconfig = quantization.get_default_qat_qconfig("qnnpack")
    quantization.prepare_qat(module, inplace=True)(torch.randn(4, *X.shape[1:]))
    return quantization.convert(module.eval())


def test_an_eager_int8_module_is_refused_with_a_way_that_works(tmp_path, monkeypatch):
    # The x86 engine's sums saturate at 16 bits on a CPU without VNNI.
    monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack")
    module = converted()
    with pytest.raises(EdgepackError, match=r"quantised as an eager int8 module.*torch\.onnx\.export"):
        edgepack.save(module, tmp_path / "m.epk", torch.tensor(X))
    torch.onnx.export(module, (torch.tensor(X),), tmp_path / "m.onnx", dynamo=False)
    model = open_model(tmp_path / "m.onnx")
    assert steps_apart(model, module(torch.tensor(X)), module[1].scale).max() <= 1
    assert precisions(model) == ["int8"]


def dynamically(folder):
    tools.quantize_dynamic(exported(folder), folder / "m.onnx")
    return folder / "m.onnx"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (dynamically, "DynamicQuantizeLinear"),
        (lambda folder: statically(folder, activation_type=tools.QuantType.QInt16), "other than 8 bits"),
        (lambda _: trained("qnnpack", data=False), "never seen data"),
    ],
)
def test_other_quantisation_is_refused_in_a_few_lines(make, cause, tmp_path):
    with pytest.raises(EdgepackError, match=rf"(?s)quantised.*{cause}.*(--method int8|--weights)") as raised:
        open_model(make(tmp_path), shape=X.shape)
    assert len(str(raised.value).splitlines()) <= 7


@pytest.mark.parametrize("scale", [0, -0.005, 1, 1e3, 1e6, 1e20])
def test_one_filters_scale_leaves_the_others_alone(scale, tmp_path):
    path = one_layer(tmp_path / "m.onnx", QVALUES.clip(-127), [0] * 8, [0.005] * 7 + [scale])
    model = open_model(path)
    apart = steps_apart(model, expected(path, {"x": X})[0], 1)
    assert apart.max() <= 1 and apart.mean() < 0.01 and precisions(model) == ["int8"]
    if scale == 1e6:
        assert edgepack.build(path, "host", tmp_path / "built", library=False).max_abs_error == 0


@pytest.mark.parametrize(
    ("name", "scale"),
    [("ws", np.nan), ("ws", np.inf), ("ws", 3e38), *(("ys", each) for each in (np.nan, np.inf, 0, -1))],
)
def test_a_scale_that_gives_no_numbers_is_refused(name, scale, tmp_path, monkeypatch):
    monkeypatch.setitem(QPARAMS, name, np.float32(scale))
    path = one_layer(tmp_path / "m.onnx", QVALUES, [0] * 8, [0.005] * 7 + [scale if name == "ws" else 0.005])
    with pytest.raises(EdgepackError, match="its scale"):
        open_model(path)


@pytest.mark.parametrize("scale", [np.nan, np.inf, 0, -1])
@pytest.mark.parametrize("part", ["weight_fake_quant", "activation_post_process"])
def test_a_qat_module_with_such_a_scale_is_refused(part, scale):
    module = trained("fbgemm")
    getattr(module.depthwise, part).scale[0] = scale
    with pytest.raises(EdgepackError, match=f"depthwise.{part} has a scale"):
        open_model(module, shape=X.shape)


def test_one_filters_large_scale_in_a_qat_module_leaves_the_others_alone():
    module = trained("fbgemm", version=0).apply(quantization.disable_observer)
    module.depthwise.weight.data[0] *= 1e8
    module.depthwise.weight_fake_quant.scale[0] *= 1e8
    model = open_model(module, shape=X.shape)
    assert steps_apart(model, module(torch.tensor(X)).detach(), last_step(model)).max() <= 1
