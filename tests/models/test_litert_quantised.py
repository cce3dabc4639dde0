"""Quantised .tflite files: LiteRT rounds otherwise than we do, so each operator is held to one step."""

import numpy as np
import pytest
import torch
from matplotlib.cbook import get_sample_data

import edgepack
from edgepack.graph.integer.form import integer_form, layer_precisions
from edgepack.graph.ops import run_graph
from edgepack.importers.litert.graph import Importer
from edgepack.importers.litert.schema import File, parse
from edgepack.models.inputs import read_inputs
from edgepack.models.sources import open_model
from tests.models.litert_files import Network, Slot, constant, convolution, interpreter, real, run
from tests.models.onnx_files import noise

BOARDS = ["host", "pi4", "pi5", "odroid", pytest.param("pi3", marks=pytest.mark.slow)]
PIXELS = np.random.default_rng(0).integers(0, 256, (1, 19, 17, 3), np.uint8)


def weights(shape, dtype, seed, depthwise=False, zero=None):
    """uint8 weights have one scale, and a few lie far out, as in TensorFlow 1's files."""
    random = np.random.default_rng(seed)
    scale = 1 / 25 / np.sqrt(np.prod(shape[1:3] if depthwise else shape[1:]))
    steps = 35 * random.standard_normal(shape)
    steps -= steps.mean((1, 2) if depthwise else tuple(range(1, len(shape))), keepdims=True)
    if dtype == "int8":
        scales = scale * (0.5 + random.random(shape[3 if depthwise else 0]))
        return constant(steps.clip(-127, 127).astype(np.int8), scales, axis=3 * depthwise)
    zero = int(random.choice([70, 117, 185])) if zero is None else zero
    steps.flat[random.integers(0, steps.size, 4)] = [-255, 255, 255, -140]
    return constant((steps + zero).clip(0, 255).astype(np.uint8), scale, zero)


def mobile(dtype, seed=0):
    """Return a network with each kind of layer that splits wide weights, and a segmenter's end."""
    shift, seeds = 128 * (dtype == "int8"), iter(range(100 * seed, 100 * seed + 100))
    net = Network([Slot(PIXELS.shape, "uint8", 1 / 128, 128)])

    def slot(scale, zero):
        return Slot((), dtype, scale, zero - shift)

    def layer(x, shape, result=None, depthwise=False, zero=None, **values):
        own = weights(shape, dtype, next(seeds), depthwise, zero)
        return convolution(net, x, own, result or slot(6 / 255, 0), depthwise=depthwise, **values)

    x = net.add("QUANTIZE", net.inputs[0], outputs=slot(1 / 128, 128)) if shift else net.inputs[0]
    x = layer(layer(x, (16, 3, 3, 3), stride=2), (1, 3, 3, 16), depthwise=True)
    x = layer(x, (12, 1, 1, 16), slot(0.05, 120))
    y = layer(layer(x, (40, 1, 1, 12)), (1, 5, 5, 40), depthwise=True, fusedActivationFunction=3)
    x = net.add("ADD", x, layer(y, (12, 1, 1, 40), slot(0.06, 131)), options="Add", outputs=slot(0.08, 127))
    y = layer(x, (8, 3, 3, 12), slot(0.07, 140))
    y = layer(y, (1, 3, 3, 8), slot(0.15, 140), depthwise=True, zero=255 * (seed % 2))
    gate = net.add("LOGISTIC", y, outputs=slot(1 / 256, 0))
    y = net.add("MUL", y, gate, options="Mul", outputs=slot(0.04, 8))
    y = net.add("QUANTIZE", y, outputs=slot(0.08, 127))
    x = net.add("CONCATENATION", x, y, options="Concatenation", axis=3, outputs=slot(0.08, 127))
    scores = layer(x, (11, 1, 1, 20), slot(0.1, 128))
    large = net.add(
        "RESIZE_BILINEAR",
        scores,
        [19, 17],
        options="ResizeBilinear",
        alignCorners=True,
        outputs=slot(0.1, 128),
    )
    maps = [
        net.add("ARG_MAX", each, 3, options="ArgMax", outputType=4, outputs=Slot((), "int64"))
        for each in (large, scores)
    ]
    pooled = net.add("MEAN", x, [1, 2], options="Reducer", outputs=slot(0.02, 128))
    matrix = weights((5, 20), dtype, seed, zero=255 * (seed % 2))
    logits = net.add(
        "FULLY_CONNECTED", pooled, matrix, None, options="FullyConnected", outputs=slot(0.04, 128)
    )
    return net, [*maps, scores, logits]


def steps_by_operator(path, *inputs):
    """Give each operator LiteRT's own inputs, and return the most steps by which its result differs."""
    engine = interpreter(path, experimental_preserve_all_tensors=True)
    run(engine, *inputs)
    details, found = {each["index"]: each for each in engine.get_tensor_details()}, {}
    pairs = zip(parse(path.read_bytes()).operators, engine._get_ops_details(), strict=True)
    for number, (operator, theirs) in enumerate(pairs):
        given = {
            x: engine.get_tensor(at)
            for x, at in zip(operator.inputs, theirs["inputs"], strict=True)
            if x and x.data is None
        }
        if operator.is_custom or not given:
            continue
        for tensor, values in given.items():
            object.__setattr__(tensor, "sizes", values.shape)
        graph = Importer(File(list(given), operator.outputs, [operator]), ()).run(None, "one operator")
        outputs = run_graph(integer_form(graph), *(torch.tensor(x).float() for x in given.values()))
        for ours, at in zip(outputs, theirs["outputs"], strict=True):
            wanted = real(engine.get_tensor(at), details[at])
            step = details[at]["quantization"][0] or 1e-5 * max(abs(wanted).max(), 1)
            found[f"{operator.name} {number}"] = round(abs(ours.numpy() - wanted).max() / step)
    return found


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("seed", range(3))
def test_each_operator_is_within_one_step(dtype, seed, tmp_path):
    net, outputs = mobile(dtype, seed)
    path = net.write(tmp_path / "m.tflite", outputs)
    assert max(steps_by_operator(path, PIXELS).values()) <= 1
    assert set(layer_precisions(open_model(path).graph).values()) == {"int8"}


@pytest.mark.parametrize("board", BOARDS)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_programs_give_the_files_integers(dtype, board, tmp_path):
    net, outputs = mobile(dtype, len(board))
    edgepack.save(net.write(tmp_path / "m.tflite", outputs), tmp_path / "m.epk")
    saved = tmp_path / "y.npy"
    edgepack.deploy(tmp_path / "m.epk", board, inputs=PIXELS, save_output=saved, out=tmp_path / "run", runs=1)
    wanted = edgepack.load(tmp_path / "m.tflite")(torch.tensor(PIXELS).float())
    for number, theirs in enumerate(wanted):
        np.testing.assert_array_equal(ours := np.load(tmp_path / f"y-{number}.npy"), theirs)
        assert len(np.unique(ours)) > 2


def test_a_converters_silu_and_requantising_are_one_table(tmp_path):
    net, outputs = mobile("int8")
    graph = open_model(net.write(tmp_path / "m.tflite", outputs)).graph
    assert [node.op for node in integer_form(graph).nodes if node.op in ("table", "mul")] == ["table"]


@pytest.mark.parametrize("stored", ["float16", "int8"])
def test_weights_alone_in_fewer_bits_compute_in_float32(stored, tmp_path):
    net, own = Network([Slot((1, 8, 8, 6))]), weights((4, 3, 3, 6), "int8", 0)
    widened = (own.data * own.scale[:, None, None, None]).astype(
        np.float16 if stored == "float16" else np.float32
    )
    weight = net.add("DEQUANTIZE", constant(widened), outputs=Slot(own.shape)) if stored == "float16" else own
    convolution(net, net.inputs[0], weight)
    convolution(plain := Network([Slot((1, 8, 8, 6))]), plain.inputs[0], constant(widened.astype(np.float32)))
    found = edgepack.load(net.write(tmp_path / "m.tflite"))(torch.tensor(x := noise(1, 8, 8, 6))).detach()
    (wanted,) = run(interpreter(plain.write(tmp_path / "plain.tflite")), x)
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    # LiteRT rounds the input of a dynamic-range layer as it runs, and so is further from the real weights.
    np.testing.assert_allclose(found, run(interpreter(tmp_path / "m.tflite"), x)[0], atol=0.1)


REAL = [
    "mobilenet_v2_1.0_224_quant",
    "tf2_mobilenet_v2_1.0_224_ptq",
    "ssd_mobilenet_v1_quant",
    "movenet_single_pose_lightning_ptq",
    "deeplabv3_mnv2_dm05_pascal_quant",
    "yolo11n_int8",
]


@pytest.mark.parametrize("name", REAL)
def test_each_operator_of_a_published_file_is_within_one_step(name, shared_data):
    path = shared_data / "models" / f"{name}.tflite"
    inputs = read_inputs(open_model(path), [get_sample_data("grace_hopper.jpg", asfileobj=False)])
    steps = steps_by_operator(path, *inputs)
    assert len(steps) > 60 and not {key: each for key, each in steps.items() if each > 1}
