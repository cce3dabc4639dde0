"""Each case is one node, or one exported network, run by ONNX Runtime and by edgepack."""

from dataclasses import replace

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
onnx_rules = pytest.importorskip("edgepack.importers.onnx_rules")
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
    *(
        case("Resize", floats(), floats(1, 1, 1 / 3, 0.7), shape=(1, 2, 12, 10), opset=opset, **options)
        for opset, convention in (
            *((19, name) for name in ("half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric")),
            (11, "tf_half_pixel_for_nn"),
        )
        for mode in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        for options in [{"coordinate_transformation_mode": convention, "nearest_mode": mode}]
    ),
    *(case("Resize", floats(1, 1, 0.6, 1.5), mode=mode, opset=10) for mode in ("nearest", "linear")),
    case("Resize", None, floats(1, 1, 1.05, 1.05), mode="linear"),
    case("Resize", None, None, ints(11, 48), axes=[-2, 3], mode="linear", shape=(1, 2, 15, 36)),
    case("Upsample", floats(1, 1, 2, 3), opset=9),
    case("Upsample", scales=[1.0, 1.0, 1.5, 2.0], mode="linear", opset=7),
    case("ConvTranspose", noise(4, 3, 3, 3), noise(3), strides=[3, 2], output_shape=[22, 22]),
    case("MaxPool", kernel_shape=[3, 2], strides=[2, 3], auto_pad="SAME_LOWER"),
    case("MaxPool", kernel_shape=[3, 1], pads=[2, 0, 1, 0]),
    case("BatchNormalization", noise(4), noise(4), noise(4), abs(noise(4)), momentum=0.5, opset=9),
    case("ReduceL2", noop_with_empty_axes=1),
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


def one_node(folder, op, constants, attrs, shape, opset, outputs):
    names = ["" if constant is None else f"c{index}" for index, constant in enumerate(constants)]
    results = [f"y{index}" for index in range(outputs)]
    node = onnx.helper.make_node(op, ["x", *names], results, **attrs)
    stored = {name: constant for name, constant in zip(names, constants, strict=True) if name}
    return write(folder / "m.onnx", [node], stored, shape, results, opset)


def each_node(cases):
    return pytest.mark.parametrize("node", [pytest.param(each.values, id=each.id) for each in cases])


@each_node(CASES)
def test_an_operator_matches_onnx_runtime_and_a_wrong_rule_for_it_is_caught(node, tmp_path, monkeypatch):
    op, path = node[0], one_node(tmp_path, *node)
    check(path, node[3])
    rule = onnx_rules.RULES[op]

    def slightly_wrong(builder, *arguments):
        result = rule.apply(builder, *arguments)
        return [builder.scale(y, 1.01) for y in (result if isinstance(result, list) else [result])]

    monkeypatch.setitem(onnx_rules.RULES, op, replace(rule, apply=slightly_wrong))
    if node[2].get("coordinate_transformation_mode") and node[3] == (1, 2, 12, 10):
        return  # At a third, every row may lie on an edge, where the reference settles nothing.
    with pytest.raises(EdgepackError, match=f"{op} .*differs from ONNX's reference"):
        open_model(path)


@pytest.mark.parametrize(
    ("node", "ignored"),
    [
        (case("SpaceToDepth", blocksize=2, mode="CRD", shape=(1, 3, 40, 60), opset=28), "mode"),
        (case("Gelu", approximate="tanh", opset=20), "approximate"),
        (
            case("Conv", noise(64, 64, 3, 3), auto_pad="SAME_LOWER", strides=[2, 2], shape=(1, 64, 540, 960)),
            "auto_pad",
        ),
        (case("AveragePool", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1), "count_include_pad"),
        (case("Resize", None, floats(1, 1, 0.5, 0.5), nearest_mode="ceil"), "nearest_mode"),
        (case("InstanceNormalization", noise(4), noise(4), epsilon=0.01), "epsilon"),
    ],
    ids=lambda each: getattr(each, "id", each),
)
def test_a_rule_that_ignores_an_attribute_is_caught(node, ignored, tmp_path, monkeypatch):
    path, rule = one_node(tmp_path, *node.values), onnx_rules.RULES[node.values[0]]
    open_model(path)

    def careless(builder, attrs, *inputs):
        return rule.apply(builder, {name: value for name, value in attrs.items() if name != ignored}, *inputs)

    monkeypatch.setitem(onnx_rules.RULES, node.values[0], replace(rule, apply=careless))
    with pytest.raises(EdgepackError, match="differs from ONNX's reference"):
        open_model(path)


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (case("SpaceToDepth", blocksize=2, mode="CRD", opset=28, shape=(1, 3, 4, 6)), nn.PixelUnshuffle(2)),
        (case("Gemm", np.eye(3, dtype=np.float32), transA=1, opset=29, shape=(3, 3, 3)), lambda x: x.mT),
        (case("Swish", alpha=2.0, opset=24), lambda x: x * (2 * x).sigmoid()),
    ],
)
def test_the_newest_operator_versions(node, expected, tmp_path):
    x = torch.randn(node.values[3])
    assert_same(edgepack.load(one_node(tmp_path, *node.values))(x), expected(x))


@pytest.mark.parametrize("options", [{"scale_factor": 1 / 3}, {"scale_factor": 1.05, "mode": "bilinear"}])
def test_an_exported_resize_reads_the_pixels_that_pytorch_does(options, tmp_path):
    module, x = nn.Upsample(**options), torch.randn(1, 1, 12, 18)
    torch.onnx.export(module, (x,), tmp_path / "m.onnx", dynamo=False)
    assert_same(edgepack.load(tmp_path / "m.onnx")(x), module(x))


NORM = [noise(4), noise(4), noise(4), abs(noise(4))]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (case("Relu", leak=0.1), "its attribute leak is not known"),
        (case("SpaceToDepth", blocksize=1, mode="CRD", opset=13), "its attribute mode is not known"),
        (case("DepthToSpace", blocksize=2, mode="RCD"), "its mode of RCD is not supported"),
        (case("Conv", noise(3, 4, 3, 3), auto_pad="SAME"), "its auto_pad of SAME is not supported"),
        (case("Conv", noise(3, 4, 3, 3), kernel_shape=[2, 2]), "its kernel_shape is not its weight's"),
        (case("Upsample", floats(1, 1, 2, 2), mode="area", opset=9), "its mode of area"),
        (case("Add", noise(10), broadcast=1, axis=3, opset=6), "its attribute axis is not known"),
        (case("PRelu", noise(10), opset=6), "its version 6 is not known"),
        (case("Relu", opset=onnx.defs.onnx_opset_version() + 1), "knows opsets up to"),
        (case("Gelu", opset=19), "opset 19 has no such operator"),
        (case("Clip", floats(0), opset=10), "it has 2 inputs"),
        (case("BatchNormalization", *NORM, spatial=0, opset=7), "its spatial of 0"),
        (case("BatchNormalization", *NORM, training_mode=1), "training mode"),
        (case("BatchNormalization", *NORM, outputs=5, opset=9), "training mode"),
        (case("Dropout", np.float32(0.5), np.array(True)), "training mode"),
        (case("Reshape", ints(0, -1), allowzero=1), "Reshape"),
        (case("Split", ints(1, 9), axis=1, outputs=2), "do not add up"),
    ],
)
def test_what_a_rule_does_not_know_is_refused(node, message, tmp_path):
    with pytest.raises(EdgepackError, match=message):
        open_model(one_node(tmp_path, *node.values))


def test_an_operator_version_newer_than_the_rules_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_rules, "NEWEST_OPSET", 27)
    open_model(one_node(tmp_path, *case("Relu", opset=28).values))
    with pytest.raises(EdgepackError, match="its version 28 is not known"):
        open_model(one_node(tmp_path, *case("DepthToSpace", blocksize=2, opset=28).values))


@each_node(
    [
        case("Softmax", axis=1, opset=11),
        case("BatchNormalization", *NORM, opset=9),
        case("Resize", floats(1, 1, 1 / 3, 0.7), opset=10),
        case("Resize", None, floats(1, 1, 2, 1.5), mode="cubic"),
    ]
)
def test_a_node_on_constants_follows_its_own_version(node, tmp_path):
    model = onnx.load(one_node(tmp_path, *node))
    model.graph.node[0].input[0], model.graph.node[0].output[0] = "fixed", "folded"
    model.graph.initializer.append(onnx.numpy_helper.from_array(noise(*node[3]), "fixed"))
    model.graph.node.append(onnx.helper.make_node("ReduceMean", ["x"], ["mean"]))
    model.graph.node.append(onnx.helper.make_node("Add", ["mean", "folded"], ["y0"]))
    onnx.save(model, tmp_path / "m.onnx")
    check(tmp_path / "m.onnx", node[3])


def test_a_float16_file_with_its_casts_last(tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    module, x, path = nn.Conv2d(4, 3, 3), torch.randn(SHAPE), tmp_path / "m.onnx"
    torch.onnx.export(module, (x,), path, dynamo=False)
    model = convert_float_to_float16(onnx.load(path), keep_io_types=True)
    assert model.graph.node[0].op_type == "Conv"
    onnx.save(model, path)
    assert_same(edgepack.load(path)(x), module(x), tolerance=2e-3)


@pytest.mark.parametrize(
    ("metadata", "black", "white"),
    [
        ({"Image.NominalPixelRange": "NominalRange_0_255", "Image.BitmapPixelFormat": "Rgb8"}, 0, 255),
        ({"image.nominalpixelrange": "normalized_1_1"}, -1, 1),
        ({"Image.NominalPixelRange": "NominalRange_16_235"}, 16, 235),
        ({"mean": "[0.25, 0.25, 0.25]", "std": "0.5"}, -0.5, 1.5),
        ({"mean": "127.5, 127.5, 127.5", "std": "127.5,127.5,127.5"}, -1, 1),
        ({"author": "Ultralytics", "task": "detect"}, 0, 1),
    ],
)
def test_metadata_states_the_preprocessing(metadata, black, white, tmp_path):
    stated = with_metadata(tmp_path, {**metadata, "names": "{1: 'bee', 0: 'ant'}"})
    assert stated.classes == ("ant", "bee")
    ends = (np.array([[0], [1]]) - stated.mean) / stated.std
    np.testing.assert_allclose(ends[:, 0], [black, white], atol=1e-9)


@pytest.mark.parametrize(
    "metadata",
    [
        {},
        {"mean": "0.5"},
        {"mean": "104, 117, 123", "std": "1"},
        {"mean": "see the paper", "std": "open('ran', 'w')"},
        {"mean": "0.5", "std": "0.5", "Image.NominalPixelRange": "Normalized_0_1"},
        {"Image.NominalPixelRange": "Normalized_0_1", "Image.ColorSpaceGamma": "Linear"},
    ],
)
def test_metadata_that_leaves_the_scale_open_states_none(metadata, tmp_path):
    stated = with_metadata(tmp_path, metadata)
    assert stated is None or stated.mean is None


def test_metadata_states_the_channel_order_and_classes_without_a_scale(tmp_path):
    stated = with_metadata(tmp_path, {"Image.BitmapPixelFormat": "Bgr8", "labels": '["ant", "bee"]'})
    assert (stated.bgr, stated.classes, stated.mean) == (True, ("ant", "bee"), None)


def with_metadata(folder, metadata):
    model = onnx.load(one_node(folder, *case("Relu", shape=(1, 3, 4, 4)).values))
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, folder / "m.onnx")
    return open_model(folder / "m.onnx").preprocessing


def test_an_exported_network_keeps_its_names_and_can_be_compressed(tmp_path):
    module = randomised(nn.Sequential(nn.Conv2d(4, 16, 1), nn.Sequential(networks.Block(16), nn.Identity())))
    module[1][1] = networks.Net(lambda _, x: x.view(x.size(0), 2, -1, x.size(3)).flatten(1))
    path = tmp_path / "m.onnx"
    axes = {"x": {0: "batch"}}
    torch.onnx.export(module, (torch.randn(SHAPE),), path, dynamo=False, input_names=["x"], dynamic_axes=axes)
    model = check(path, SHAPE)
    assert isinstance(model.module[1][0].conv, nn.Conv2d)
    check(path, (3, 4, 6, 8), shape="3,4,6,8")
    edgepack.save(edgepack.compress(path, flops=0.6, plain=True), tmp_path / "m.epk")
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


@pytest.mark.parametrize(
    ("declared", "size", "wanted"),
    [
        (["batch", 3, "height", "width"], "[32, 48]", (1, 3, 32, 48)),
        ([1, "height", "width", 3], "64", (1, 64, 64, 3)),
        ([1, 3, 8, 8], "[32, 48]", (1, 3, 8, 8)),
    ],
)
def test_dynamic_axes_take_the_size_in_the_metadata(declared, size, wanted, tmp_path):
    path = write(tmp_path / "m.onnx", [onnx.helper.make_node("Relu", ["x"], ["y"])], {}, declared)
    onnx.helper.set_model_props(stored := onnx.load(path), {"imgsz": size})
    onnx.save(stored, path)
    assert open_model(path).input_shapes == [wanted]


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
