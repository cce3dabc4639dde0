"""Each case is one node, or one exported network, run by ONNX Runtime and by edgepack."""

import numpy as np
import pytest
import torch
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.models.sources import open_model
from tests.models import networks
from tests.models.networks import SHAPE, assert_same, randomised

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore")

GENERATOR = np.random.default_rng(0)


def noise(*shape):
    return GENERATOR.standard_normal(shape, dtype=np.float32)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def write(path, nodes, constants, shape, outputs=("y",), opset=19, **options):
    helper = onnx.helper
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    onnx.save(model, path, **options)
    return path


def check(path, size, **options):
    x = noise(*size)
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    expected = session.run(None, {session.get_inputs()[0].name: x})
    model = open_model(path, **options)
    assert [model.graph.shapes[name] for name in model.graph.outputs] == [y.shape for y in expected]
    assert_same(model.module(torch.from_numpy(x)), [torch.from_numpy(y) for y in expected])
    return model


def case(op, *constants, shape=(2, 4, 7, 10), opset=19, outputs=1, **attrs):
    label = "-".join([op, *(str(value).replace(" ", "") for value in attrs.values())])
    return pytest.param(op, constants, attrs, shape, opset, outputs, id=label)


CASES = [
    case("Conv", noise(6, 2, 3, 2), noise(6), group=2, strides=[2, 1], pads=[0, 2, 1, 0], dilations=[1, 2]),
    case("Conv", noise(3, 4, 4, 3), auto_pad="SAME_UPPER", strides=[2, 2]),
    case("Conv", noise(3, 4, 2, 2), auto_pad="SAME_LOWER"),
    case("Conv", noise(3, 4, 3), pads=[1, 2], shape=(1, 4, 9)),
    case("ConvTranspose", noise(4, 3, 3, 3), noise(6), group=2, strides=[2, 3], output_padding=[1, 0]),
    case("ConvTranspose", noise(4, 3, 3, 3), strides=[2, 2], pads=[0, 2, 1, 1]),
    case("ConvTranspose", noise(4, 3, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    case("ConvTranspose", noise(4, 3, 3, 3), strides=[2, 2], output_shape=[14, 20]),
    case("Gemm", noise(3, 5), noise(3), shape=(2, 5), transB=1),
    case("Gemm", noise(5, 3), noise(1, 3), shape=(5, 2), transA=1, alpha=0.5, beta=2.0),
    case("MatMul", noise(10, 3)),
    case("MatMul", noise(4, 10, 3)),
    *(
        case(op, kernel_shape=[3, 3], strides=[2, 2], pads=pads, ceil_mode=ceil_mode, **more)
        for op, more in (("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1}))
        for pads in ([1, 1, 1, 1], [0, 0, 1, 2], [2, 2, 2, 2])
        for ceil_mode in (0, 1)
    ),
    case("MaxPool", kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
    case("BatchNormalization", noise(4), noise(4), noise(4), abs(noise(4)), epsilon=1e-3),
    case("InstanceNormalization", noise(4), noise(4)),
    case("GroupNormalization", noise(4), noise(4), num_groups=2, opset=21),
    case("LayerNormalization", noise(7, 10), noise(7, 10), axis=-2),
    case("LRN", size=3, alpha=0.5),
    *(
        case("Resize", None, *amounts, coordinate_transformation_mode=convention, **mode)
        for amounts in ([floats(1, 1, 2, 2)], [None, ints(2, 4, 11, 7)], [floats(1, 1, 1.5, 0.75)])
        for convention in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
        for mode in ({"mode": "linear"}, {"nearest_mode": "floor"}, {})
    ),
    case("Upsample", floats(1, 1, 2, 3), opset=9),
    case("DepthToSpace", blocksize=2, shape=(1, 12, 2, 3)),
    case("DepthToSpace", blocksize=2, mode="CRD", shape=(1, 12, 2, 3)),
    case("SpaceToDepth", blocksize=2, shape=(1, 3, 4, 6)),
    *(case("Pad", ints(0, 1, 2, 0, 0, 0, 1, 3), mode=mode) for mode in ("reflect", "edge", "wrap")),
    case("Pad", ints(1, -2), floats(3), ints(-1)),
    case("Pad", pads=[0, 0, 1, 1, 0, 0, 1, 1], value=2.0, opset=10),
    case("Reshape", ints(0, -1, 5)),
    case("Flatten", axis=-1),
    case("Squeeze", shape=(2, 1, 3, 1)),
    case("Unsqueeze", ints(-1, 1)),
    case("Transpose"),
    case("Expand", ints(3, 1, 1, 1, 1)),
    case("Tile", ints(1, 2, 1, 3)),
    case("Slice", ints(1, -1), ints(2**62, -(2**62)), ints(1, 3), ints(2, -3)),
    case("Slice", starts=[0, 1], ends=[1, -1], opset=9),
    case("Split", axis=2, num_outputs=3, outputs=3),
    case("Split", axis=1, split=[1, 3], outputs=2, opset=11),
    case("Gather", ints([0, -1], [2, 2]), axis=1),
    case("Gather", np.array(1), axis=2),
    case("Concat", noise(2, 1, 7, 10), axis=-3),
    case("Softmax", axis=1),
    case("Softmax", axis=2, opset=11),
    case("ReduceMean", ints(2, 3), keepdims=0),
    case("ReduceMin", axes=[1], opset=13),
    case("Clip", None, np.array(0.5, np.float32)),
    case("Clip", min=0.0, max=0.5, opset=10),
    case("PRelu", noise(4, 1, 1)),
    case("PRelu", noise(10)),
    case("Pow", floats(3)),
    case("HardSigmoid", alpha=1 / 6),
    case("Gelu", approximate="tanh", opset=20),
    *(case(op, noise(4, 1, 10)) for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum")),
    *map(case, ["GlobalAveragePool", "GlobalMaxPool", "LogSoftmax", "ReduceL1", "ReduceL2", "ReduceSum"]),
    *map(
        case, ["Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Softplus", "Sigmoid", "HardSigmoid", "HardSwish"]
    ),
    *map(case, ["Mish", "Tanh", "Erf", "Exp", "Abs", "Neg", "Reciprocal", "Identity", "Dropout"]),
]


@pytest.mark.parametrize(("op", "constants", "attrs", "shape", "opset", "outputs"), CASES)
def test_an_operator_matches_onnx_runtime(op, constants, attrs, shape, opset, outputs, tmp_path):
    names = ["" if constant is None else f"c{index}" for index, constant in enumerate(constants)]
    results = [f"y{index}" for index in range(outputs)]
    node = onnx.helper.make_node(op, ["x", *names], results, **attrs)
    stored = {name: constant for name, constant in zip(names, constants, strict=True) if name}
    check(write(tmp_path / "m.onnx", [node], stored, shape, results, opset), shape)


def test_an_exported_network_keeps_its_names_and_can_be_compressed(tmp_path):
    module = randomised(nn.Sequential(nn.Conv2d(4, 16, 1), nn.Sequential(networks.Block(16), nn.Identity())))
    module[1][1] = networks.Net(lambda _, x: x.view(x.size(0), 2, -1, x.size(3)).flatten(1))
    path = tmp_path / "m.onnx"
    axes = {"x": {0: "batch"}}
    torch.onnx.export(module, (torch.randn(SHAPE),), path, dynamo=False, input_names=["x"], dynamic_axes=axes)
    model = check(path, SHAPE)
    assert isinstance(model.module[1][0].conv, nn.Conv2d)
    check(path, (3, 4, 6, 8), shape="3,4,6,8")
    edgepack.save(edgepack.compress(path, flops=0.6), tmp_path / "m.epk")
    assert isinstance(edgepack.load(tmp_path / "m.epk")[1][0].conv, edgepack.nn.LowRankConv2d)


def test_vectors_that_an_exporter_merged_train_apart(tmp_path):
    nodes = [
        onnx.helper.make_node("BatchNormalization", [source, "one", "zero", "zero", "one"], [result], name)
        for source, result, name in (("x", "a", "first"), ("a", "y", "second"))
    ]
    vectors = {"one": np.ones(4, np.float32), "zero": np.zeros(4, np.float32)}
    module = check(write(tmp_path / "m.onnx", nodes, vectors, SHAPE), SHAPE).module
    assert len([*module.parameters()]) == 4
    assert module.first.running_mean is not module.second.running_mean


def test_unsupported_operators_and_dynamic_shapes_are_named_at_once(tmp_path):
    make = onnx.helper.make_node
    nodes = [
        make("Sin", ["x"], ["a"], "wave"),
        make("Relu", ["a"], ["b"]),
        make("NonZero", ["b"], ["y"], "hits"),
    ]
    with pytest.raises(EdgepackError) as raised:
        open_model(write(tmp_path / "m.onnx", nodes, {}, [1, 3, "height", 8]))
    for expected in (
        "a dynamic shape, 1,3,?,8",
        "Sin: in wave",
        "NonZero (a dynamic shape or branch): in hits",
    ):
        assert expected in str(raised.value)


def test_external_data_is_read_from_beside_the_model_only(tmp_path):
    (tmp_path / "model").mkdir()
    node = onnx.helper.make_node("Conv", ["x", "w"], ["y"])
    options = {"save_as_external_data": True, "location": "w.data", "size_threshold": 0}
    path = write(tmp_path / "model/m.onnx", [node], {"w": noise(2, 4, 1, 1)}, SHAPE, **options)
    check(path, SHAPE)
    (tmp_path / "model/w.data").rename(tmp_path / "data")
    with pytest.raises(EdgepackError, match="keep any external data beside it"):
        open_model(path)
    path.write_bytes(path.read_bytes().replace(b"w.data", b"../dat"))
    (tmp_path / "data").rename(tmp_path / "dat")
    with pytest.raises(EdgepackError, match="keep any external data beside it"):
        open_model(path)


@pytest.mark.parametrize("content", [b"", b"<!DOCTYPE html>", b"\x08\x09\x3a\xff\x01ab"])
def test_other_files_are_refused(content, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(EdgepackError, match="as an ONNX model"):
        open_model(tmp_path / "m.onnx")
