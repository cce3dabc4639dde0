"""Each operator of a .tflite file against LiteRT's reference kernels."""

import numpy as np
import pytest
import torch
from flatbuffers import flexbuffers

import edgepack
from edgepack.graph.integer.form import integer_form
from edgepack.graph.ops import run_graph
from edgepack.importers.litert.rules import RULES
from edgepack.models.sources import open_model
from tests.models.litert_files import Network, Slot, constant, convolution, interpreter, run
from tests.models.onnx_files import noise

SHAPE = (1, 6, 7, 8)
SAME, VALID, RELU, RELU6 = 0, 1, 1, 3
X, Y = object(), object()
"""These stand for a picture that a layer wrote, and for one of its shape straight from an input."""


def case(name, *inputs, **more):
    return pytest.param(name, inputs or (X,), more, id=name)


def window(stride=(1, 1), **values):
    return {"strideH": stride[0], "strideW": stride[1], **values}


def whole(dtype="int32", count=1):
    return {"outputs": [Slot(dtype=dtype) for _ in range(count)]}


def strided(begin, end, steps, **masks):
    return case("STRIDED_SLICE", X, begin, end, steps, options="StridedSlice", **masks)


RESIZES = [
    case(name, X, size, options=options, **flags)
    for name, options in (
        ("RESIZE_BILINEAR", "ResizeBilinear"),
        ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
    )
    for size in ([12, 14], [11, 4])
    for flags in ({}, {"alignCorners": True}, {"halfPixelCenters": True})
]
CASES = [
    *map(
        case, ("ABS", "EXP", "TANH", "LOGISTIC", "HARD_SWISH", "ELU", "NEG", "SQUARE", "SIGN", "LOG_SOFTMAX")
    ),
    *map(case, ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "FLOOR", "CEIL", "ROUND")),
    *(case(name, Y) for name in ("LOG", "SQRT", "RSQRT")),
    *(case(name, X, Y) for name in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD")),
    *(case(name, X, Y, **whole("bool")) for name in ("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")),
    *(case(name, X, Y, **whole("bool")) for name in ("EQUAL", "NOT_EQUAL")),
    case("ADD", X, Y, options="Add", fusedActivationFunction=RELU),
    case("ADD", X, noise(7, 1), options="Add"),
    case("SUB", noise(8), X, options="Sub", fusedActivationFunction=2),
    case("MUL", X, np.ones((2, 1, 1, 1, 1)) * 3, options="Mul"),
    case("DIV", X, Y, options="Div", fusedActivationFunction=RELU6),
    case("ADD_N", X, Y, X),
    case("POW", Y, 1.5),
    *(case(name, noise(*SHAPE) > 0, X, Y) for name in ("SELECT", "SELECT_V2")),
    case("PRELU", X, noise(1, 1, 8)),
    case("PRELU", X, noise(6, 7, 8)),
    case("LEAKY_RELU", options="LeakyRelu", alpha=0.2),
    *(case("GELU", options="Gelu", approximate=rough) for rough in (False, True)),
    case("CAST", **whole()),
    case("SOFTMAX", options="Softmax", beta=0.7),
    case("L2_NORMALIZATION", options="L2Norm"),
    case("CONV_2D", X, noise(5, 3, 2, 8), noise(5), options="Conv2D", **window((2, 3))),
    case(
        "CONV_2D",
        X,
        noise(4, 2, 3, 4),
        noise(4),
        options="Conv2D",
        **window(padding=VALID, dilationHFactor=2),
    ),
    case(
        "DEPTHWISE_CONV_2D",
        X,
        noise(1, 3, 3, 16),
        noise(16),
        options="DepthwiseConv2D",
        **window((2, 2), depthMultiplier=2),
    ),
    *(
        case(
            "TRANSPOSE_CONV",
            [1, *size, 4],
            noise(4, k, k, 8),
            X,
            noise(4),
            options="TransposeConv",
            **window((2, 2), padding=p),
        )
        for k, p, size in (
            (3, SAME, (12, 14)),
            (3, SAME, (11, 13)),
            (2, SAME, (12, 14)),
            (3, VALID, (14, 15)),
        )
    ),
    case(
        "FULLY_CONNECTED",
        X,
        noise(3, 6 * 7 * 8),
        None,
        options="FullyConnected",
        fusedActivationFunction=RELU,
    ),
    case("FULLY_CONNECTED", X, noise(3, 8), noise(3), options="FullyConnected", keepNumDims=True),
    case("BATCH_MATMUL", X, Y, options="BatchMatMul", adjX=True),
    case("BATCH_MATMUL", X, noise(5, 8), options="BatchMatMul", adjY=True),
    *(
        case(
            name, options="Pool2D", filterHeight=height, filterWidth=width, **window((2, 2), padding=padding)
        )
        for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D")
        for height, width, padding in ((3, 2, SAME), (2, 3, VALID), (6, 7, VALID))
    ),
    *RESIZES,
    case("DEPTH_TO_SPACE", options="DepthToSpace", blockSize=2),
    *(
        case(name, X, axes, options="Reducer", keepDims=keeps)
        for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
        for axes, keeps in (([1, 2], True), ([-2, 0], False))
    ),
    case("ARG_MAX", X, 3, options="ArgMax", outputType=2, **whole()),
    case("ARG_MIN", X, [1], options="ArgMin", outputType=2, **whole()),
    case("TOPK_V2", X, 3, outputs=[Slot(), Slot(dtype="int32")]),
    case("RESHAPE", X, [2, -1, 4]),
    case("RESHAPE", options="Reshape", newShape=[-1, 8]),
    case("SQUEEZE", options="Squeeze"),
    case("EXPAND_DIMS", X, -2),
    case("TRANSPOSE", X, [2, 0, 3, 1]),
    case("CONCATENATION", Y, X, noise(1, 6, 2, 8), options="Concatenation", axis=-2),
    case("PACK", X, Y, options="Pack", axis=2, valuesCount=2),
    case("UNPACK", options="Unpack", axis=1, num=6, **whole("float32", 6)),
    case("SPLIT", 3, X, options="Split", numSplits=2, **whole("float32", 2)),
    case("SPLIT_V", X, [2, -1, 1], 2, options="SplitV", numSplits=3, **whole("float32", 3)),
    case("SLICE", X, [0, 1, 2, 3], [1, -1, 3, 2]),
    strided([0, 1, -2, 1], [1, 9, 0, 7], [1, 2, -1, 3]),
    strided([0, 2, 3, 4], [0, 3, 0, 5], [1, 1, 1, 1], beginMask=4, endMask=5, shrinkAxisMask=10),
    strided([0, 0, 2], [0, 0, 5], [1, 1, 1], ellipsisMask=1, newAxisMask=2),
    case("PAD", X, [[0, 0], [1, 2], [0, 1], [3, 0]]),
    case("PADV2", X, [[0, 0], [1, 2], [0, 1], [0, 0]], [2.5]),
    *(
        case("MIRROR_PAD", X, [[0, 0], [1, 1], [0, 1], [0, 0]], options="MirrorPad", mode=mode)
        for mode in (0, 1)
    ),
    case("TILE", X, [1, 2, 1, 3]),
    case("REVERSE_V2", X, [3]),
    *(case("GATHER", X, places, options="Gather", axis=2) for places in (3, [4, 0, 4], [[1, 2], [0, 5]])),
    case("GATHER_ND", X, [[0, 5, 1], [0, 2, 6]]),
]


def outputs_of(path, *inputs):
    graph = integer_form(open_model(path).graph)
    return [each.numpy() for each in run_graph(graph, *(torch.tensor(x).float() for x in inputs))]


def assert_as_litert(path, *inputs):
    for ours, theirs in zip(outputs_of(path, *inputs), run(interpreter(path), *inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5 * abs(theirs).max(), strict=True)


@pytest.mark.parametrize(("name", "operands", "more"), CASES)
def test_a_float_operator_gives_litert_s_result(name, operands, more, tmp_path):
    net = Network([Slot(SHAPE), Slot(SHAPE)])
    known = {id(X): convolution(net, net.inputs[0], constant(noise(8, 1, 1, 8))), id(Y): net.inputs[1]}
    net.add(name, *(known.get(id(each), each) for each in operands), **more)
    assert_as_litert(net.write(tmp_path / "m.tflite"), noise(*SHAPE), abs(noise(*SHAPE, seed=1)) + 0.1)


def test_shapes_are_computed_beforehand_and_booleans_as_it_runs(tmp_path):
    net = Network([Slot((1, 4, 6, 3))])
    (x,), flags = net.inputs, [Slot(dtype="bool") for _ in range(5)]
    shape = net.add("SHAPE", x, options="Shape", outType=2, outputs=Slot((4,), "int32"))
    side = net.add(
        "STRIDED_SLICE",
        shape,
        [1],
        [2],
        [1],
        options="StridedSlice",
        shrinkAxisMask=1,
        outputs=Slot((), "int32"),
    )
    half = net.add("DIV", side, 2, options="Div", outputs=Slot((), "int32"))
    sizes = net.add("PACK", half, -1, options="Pack", valuesCount=2, outputs=Slot((2,), "int32"))
    rows = net.add("RESHAPE", net.add("SPACE_TO_DEPTH", x, options="SpaceToDepth", blockSize=2), sizes)
    above = net.add("GREATER", x, net.add("FILL", shape, 0.5), outputs=flags[0])
    below = net.add("LOGICAL_NOT", net.add("GREATER", x, -0.5, outputs=flags[1]), outputs=flags[2])
    tests = [
        net.add(f"LOGICAL_{op}", above, below, outputs=flag)
        for op, flag in zip(("OR", "AND"), flags[3:], strict=True)
    ]
    assert_as_litert(net.write(tmp_path / "m.tflite", [rows, *tests]), noise(1, 4, 6, 3))


def test_broadcasting_to_a_shape(tmp_path):
    net = Network([Slot((1, 3, 1))])
    net.add("BROADCAST_TO", net.inputs[0], [2, 4, 3, 5])
    (found,) = outputs_of(net.write(tmp_path / "m.tflite"), x := noise(1, 3, 1))
    np.testing.assert_array_equal(found, np.broadcast_to(x, (2, 4, 3, 5)), strict=True)


def test_every_rule_has_a_case():
    elsewhere = "SHAPE FILL SPACE_TO_DEPTH BROADCAST_TO QUANTIZE DEQUANTIZE DENSIFY"
    elsewhere += " LOGICAL_NOT LOGICAL_OR LOGICAL_AND"
    assert {each.values[0] for each in CASES} | set(elsewhere.split()) == set(RULES)


def post_process(net, offsets, scores, anchors, **options):
    usual = {"max_detections": 12, "max_classes_per_detection": 1, "nms_iou_threshold": 0.5, "num_classes": 3}
    scales = {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0, "nms_score_threshold": 0.3}
    stored = flexbuffers.Dumps(usual | scales | options)
    results = [Slot() for _ in range(4)]
    return net.add("TFLite_Detection_PostProcess", offsets, scores, anchors, options=stored, outputs=results)


@pytest.mark.parametrize("regular", [False, True])
@pytest.mark.parametrize(("threshold", "columns", "each"), [(0.3, 4, 100), (0.96, 3, 100), (0.5, 4, 2)])
def test_detection_post_process(regular, threshold, columns, each, tmp_path):
    random = np.random.default_rng(1)
    net = Network([Slot((1, 40, 4)), Slot((1, 40, columns))])
    anchors = np.hstack([random.random((40, 2)), 0.3 + 0.3 * random.random((40, 2))])
    options = {"use_regular_nms": regular, "nms_score_threshold": threshold, "detections_per_class": each}
    post_process(net, *net.inputs, anchors, **options)
    inputs, path = (
        (noise(1, 40, 4), random.random((1, 40, columns), np.float32)),
        net.write(tmp_path / "m.tflite"),
    )
    *wanted, (count,) = run(interpreter(path), *inputs)
    *found, (own_count,) = outputs_of(path, *inputs)
    assert own_count == count > 0
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours[:, : int(count)], theirs[:, : int(count)], atol=1e-5)
        assert ours.shape == theirs.shape and not ours[:, int(count) :].any()
    if threshold == 0.5:
        edgepack.build(path, "host", tmp_path / "out", library=False)  # It holds the program to the graph.
