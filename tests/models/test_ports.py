"""A model's two ends: inputs of other types and layouts, and `--outputs`."""

import json
import re

import numpy as np
import pytest
import torch
from onnx import TensorProto
from PIL import Image
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.cli import main
from edgepack.models.inputs import read_inputs
from edgepack.models.options import with_preprocessing
from edgepack.models.sources import open_model
from tests.kernels.harness import Lambda, check
from tests.models.networks import Net, assert_same
from tests.models.onnx_files import expected, node, noise, write

pytestmark = pytest.mark.filterwarnings("ignore")

FILTERS = {"w": noise(4, 3, 3, 3)}
X = noise(1, 3, 6, 8)
PIXELS = np.random.default_rng(0).integers(0, 256, (1, 6, 8, 3), np.uint8)


def channels_last(path, x):
    nodes = [
        node("Cast", ["x"], ["f"], to=TensorProto.FLOAT),
        node("Transpose", ["f"], ["t"], perm=[0, 3, 1, 2]),
        node("Conv", ["t", "w"], ["y"]),
    ]
    return write(path, nodes, {"x": x}, stored=FILTERS)


@pytest.mark.parametrize("name", ["x.png", "x.npy"])
def test_an_input_of_channels_last_bytes_takes_a_picture_or_its_array(name, tmp_path):
    path = channels_last(tmp_path / "m.onnx", PIXELS)
    Image.fromarray(PIXELS[0]).save(tmp_path / "x.png")
    np.save(tmp_path / "x.npy", PIXELS)
    edgepack.save(path, tmp_path / "m.epk")
    options = {"inputs": tmp_path / name, "save_output": tmp_path / "y.npy", "out": tmp_path / "run"}
    edgepack.deploy(tmp_path / "m.epk", "host", threads=1, runs=1, **options)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected(path, {"x": PIXELS})[0], atol=1e-2)


@pytest.mark.parametrize("board", ["host", pytest.param("odroid", marks=pytest.mark.slow)])
def test_a_channels_last_picture_goes_to_the_first_convolution_as_it_is(board):
    def stem(x, conv):
        return conv(x.permute(0, 3, 1, 2))

    def planes(x):
        return x.permute(0, 3, 1, 2).flatten(1) + 1

    cases = [(Lambda(stem, nn.Conv2d(3, 8, 3)), (1, 7, 9, 3)), (Lambda(planes), (2, 7, 9, 3))]
    assert not any(
        "permute" in name or "to_nhwc" in name for name in check(board, cases, threads=[2]).kernels
    )


def test_a_channels_last_float_input_is_normalised_by_channel(tmp_path):
    model = open_model(channels_last(tmp_path / "m.onnx", PIXELS.astype(np.float32)))
    Image.fromarray(PIXELS[0]).save(tmp_path / "x.png")
    (x,) = read_inputs(with_preprocessing(model, {"mean": [0.1, 0.2, 0.3], "std": 0.5}), [tmp_path / "x.png"])
    np.testing.assert_allclose(x, (PIXELS / 255 - [0.1, 0.2, 0.3]) / 0.5, atol=1e-6)


def test_a_module_or_its_export_may_take_bytes(tmp_path):
    module, x = Net(lambda _, x: x.float().mean(3) / 255), torch.tensor(PIXELS)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "m.pt2")
    np.save(tmp_path / "x.npy", PIXELS)
    for model in (open_model(module, example_input=x), open_model(tmp_path / "m.pt2")):
        assert_same(model.module(torch.tensor(read_inputs(model, [tmp_path / "x.npy"])[0])), module(x))


@pytest.mark.parametrize(
    ("spare", "shape", "inputs"),
    [
        (np.array(16000), None, ["x"]),
        (np.array(16000), "1,3,6,8", ["x"]),
        (noise(1, 2), "1,3,6,8", ["x"]),
        (noise(1, 2), None, ["spare", "x"]),
        (np.array([1]), "1+1,3,6,8", ["spare", "x"]),
    ],
)
def test_an_input_that_nothing_reads_needs_no_shape_and_no_file(spare, shape, inputs, tmp_path):
    path = write(
        tmp_path / "m.onnx", [node("Conv", ["x", "w"], ["y"])], {"spare": spare, "x": X}, stored=FILTERS
    )
    model = open_model(path, shape=shape)
    assert model.graph.inputs == inputs
    np.save(tmp_path / "x.npy", X)
    y = model.module(*map(torch.tensor, read_inputs(model, [tmp_path / "x.npy"])))
    assert_same(y, torch.tensor(expected(path, {"spare": spare, "x": X})[0]))


def refusal(model, **options):
    with pytest.raises(EdgepackError) as raised:
        open_model(model, **options).graph  # noqa: B018
    return str(raised.value)


def test_a_refusal_names_each_operator_once_and_the_outputs_that_work(tmp_path, capsys):
    nodes = [node("Conv", ["x", "w"], ["/head/scores"]), node("Relu", ["/head/scores"], ["kept"])]
    nodes += [node("Atan", ["/head/scores"], [f"a{n}"]) for n in range(40)]
    nodes += [
        node("Sigmoid", ["kept"], ["s"]),
        node("Sum", ["s", "size", *(f"a{n}" for n in range(40))], ["y"]),
    ]
    path = write(tmp_path / "m.onnx", nodes, {"x": X, "size": noise(1)}, ["y", "kept"], FILTERS)
    message = refusal(path)
    assert message.count("Atan") == 1 and "and 37 more" in message
    assert message.endswith("add --outputs /head/scores,s,kept")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["inspect", str(path), "--json", *message.split()[-2:]])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["input_shapes"], summary["output_shapes"]) == ([[1, 3, 6, 8]], [[1, 4, 4, 6]] * 3)
    assert "Atan" in refusal(path, outputs="a3")
    assert "the nearest are kept" in refusal(path, outputs="kep")


def detector(ending):
    def forward(net, x):
        return ending(net.act(net.head(net.act(net.stem(x)))))

    head = nn.Sequential(nn.Conv2d(4, 5, 1), nn.BatchNorm2d(5))
    return Net(forward, stem=nn.Conv2d(3, 4, 3), act=nn.ReLU(), head=head).eval()


@torch.no_grad()
def test_a_module_its_export_and_its_epk_end_at_any_layer(tmp_path):
    module, x = detector(torch.sigmoid), torch.tensor(X)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "m.pt2")
    edgepack.save(module, tmp_path / "m.epk", x)
    first = module.stem(x).relu()
    for source in (module, tmp_path / "m.pt2", tmp_path / "m.epk"):
        ended = edgepack.load(source, shape=X.shape, outputs=["head", "head.0", "act#1"])
        assert_same(ended(x), (module.head(first), module.head[0](first), first))


@pytest.mark.parametrize("ending", [lambda y: y.cumsum(1), lambda y: y.clone().atan_()[0], torch.nonzero])
@torch.no_grad()
def test_the_suggested_outputs_of_a_module_work(ending):
    module, x = detector(ending), torch.tensor(X)
    (names,) = re.findall(r"add --outputs (\S+)$", refusal(module, shape=X.shape))
    assert_same(
        edgepack.load(module, shape=X.shape, outputs=names)(x), module.head(module.stem(x).relu()).relu()
    )


@torch.no_grad()
def test_a_module_ends_before_a_branch_that_cannot_be_traced():
    module, x = detector(lambda y: y if y.sum() > 0 else -y), torch.tensor(X)
    assert "--outputs" in refusal(module, shape=X.shape)
    assert_same(edgepack.load(module, shape=X.shape, outputs="head")(x), module.head(module.stem(x).relu()))
    assert "forward" not in vars(module) and not module.head._forward_hooks


def test_a_cut_keeps_the_preprocessing_and_only_the_classes_that_fit():
    assert open_model("resnet20", outputs="linear").preprocessing.classes
    features = open_model("resnet20", outputs="layer1").preprocessing
    assert features.mean and not features.classes


def test_a_kept_build_is_not_taken_for_one_with_other_outputs(tmp_path):
    path = tmp_path / "m.epk"
    edgepack.save(detector(torch.sigmoid), path, torch.tensor(X))
    for name, channels in (("stem", 4), ("head", 5)):
        built = edgepack.build(path, "host", tmp_path / name, outputs=name, library=False)
        assert built.manifest.output_shapes[0][1] == channels
