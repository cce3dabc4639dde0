"""A .tflite file as a model: its layout, what it says of itself, and what is wrong with it."""

import json
import re
import subprocess
import zipfile
from contextlib import suppress

import flatbuffers
import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from PIL import Image

import edgepack
from edgepack import EdgepackError
from edgepack.graph.integer.form import layer_precisions
from edgepack.graph.integer.unrounding import unrounded
from edgepack.graph.ops import run_graph
from edgepack.graph.overflow import is_within_limit, overflow_groups
from edgepack.measure.latency import LatencyModel
from edgepack.methods.int8 import precisions
from edgepack.models.heads import find_head
from edgepack.models.inputs import read_inputs
from edgepack.models.sources import open_model
from tests.models.litert_files import Network, Slot, constant, convolution, interpreter, pack, run
from tests.models.onnx_files import noise
from tests.models.test_litert_operators import assert_as_litert, post_process
from tests.models.test_litert_quantised import PIXELS, mobile, weights


def classifier(source=None):
    net = Network([source or Slot((1, 8, 8, 3), name="picture")])
    x = net.inputs[0] if source is None else net.add("DEQUANTIZE", source)
    x = convolution(net, x, constant(noise(3, 3, 3, 3)), Slot((1, 8, 8, 3), name="model/conv;BiasAdd"))
    net.add("SOFTMAX", net.add("MEAN", x, [1, 2], options="Reducer"), options="Softmax", beta=1.0)
    return net


def test_a_converters_transposes_cancel_out(tmp_path):
    net = Network([Slot((1, 4, 6, 6))])
    x = net.inputs[0]
    for _ in range(2):
        x = convolution(net, net.add("TRANSPOSE", x, [0, 2, 3, 1]), constant(noise(4, 3, 3, 4)))
        x = net.add("TRANSPOSE", x, [0, 3, 1, 2])
        x = net.add("MUL", x, net.add("LOGISTIC", x), options="Mul")
    assert_as_litert(path := net.write(tmp_path / "m.tflite"), noise(1, 4, 6, 6))
    assert [node.op for node in open_model(path).graph.nodes] == ["conv2d", "sigmoid", "mul"] * 2


@pytest.mark.parametrize("name", ["conv_2d_0", "model/conv;BiasAdd"])
def test_it_ends_early_at_a_layer_or_a_tensor(name, tmp_path):
    net = classifier()
    (wanted,) = run(
        interpreter(net.write(tmp_path / "cut.tflite", net.operators[0][2])), x := noise(1, 8, 8, 3)
    )
    found = edgepack.load(net.write(tmp_path / "m.tflite"), outputs=name)(torch.tensor(x))
    np.testing.assert_allclose(found.detach(), wanted, atol=1e-5)


def test_an_open_size_is_given_and_a_fixed_one_changed(tmp_path):
    net = classifier()
    assert open_model(net.write(tmp_path / "m.tflite"), shape="1,12,16,3").input_shapes == [(1, 12, 16, 3)]
    net.inputs[0].signature = [-1, -1, -1, 3]
    with pytest.raises(EdgepackError, match=r"a dynamic shape, \?,\?,\?,3 \(fix it with --shape\)"):
        open_model(path := net.write(tmp_path / "open.tflite"))
    assert open_model(path, shape="2,5,9,3").input_shapes == [(2, 5, 9, 3)]


@pytest.mark.parametrize("block", [1, 2])
def test_sparse_weights_are_filled_in(block, tmp_path):
    dense = noise(4, 1, 1, 6) * (noise(4, 1, 1, 6 // block, seed=1) > 0).repeat(block, 3)
    blocks = dense.reshape(4, -1, block)
    rows, columns = blocks.any(2).nonzero()
    net, stored = Network([Slot((1, 5, 5, 6))]), Slot(dense.shape, data=blocks[rows, columns])
    convolution(net, net.inputs[0], net.add("DENSIFY", stored, outputs=Slot(dense.shape)))
    model = schema.ModelT.InitFromPackedBuf(net.packed(), 0)
    levels = [schema.DimensionMetadataT(denseSize=size) for size in (4, 1, 1, 0, block)]
    levels[3].format = schema.DimensionType.SPARSE_CSR
    levels[3].arraySegmentsType = levels[3].arrayIndicesType = schema.SparseIndexVector.Uint8Vector
    levels[3].arraySegments = schema.Uint8VectorT(np.searchsorted(rows, range(5)).tolist())
    levels[3].arrayIndices = schema.Uint8VectorT(columns.tolist())
    count = 4 + (block > 1)
    model.subgraphs[0].tensors[1].sparsity = schema.SparsityParametersT(
        [*range(count)], [3][: count - 4], levels[:count]
    )
    (path := tmp_path / "m.tflite").write_bytes(pack(model))
    assert_as_litert(path, noise(1, 5, 5, 6))
    assert torch.equal(edgepack.load(path).conv_2d_1.weight, torch.tensor(dense).permute(0, 3, 1, 2))


def metadata(mean, std):
    """Return TensorFlow's metadata with a normalisation, and `labels.txt` for the output."""
    b = flatbuffers.Builder()

    def table(offsets, kinds=()):
        b.StartObject(8)
        for number, offset in offsets.items():
            b.PrependUOffsetTRelativeSlot(number, offset, 0)
        for number, kind in dict(kinds).items():
            b.PrependUint8Slot(number, kind, 0)
        return b.EndObject()

    def one(offset):
        b.StartVector(4, 1, 4)
        b.PrependUOffsetTRelative(offset)
        return b.EndVector()

    options = table({at: b.CreateNumpyVector(np.float32(each)) for at, each in enumerate((mean, std))})
    picture = one(table({4: one(table({1: options}, {0: 1}))}))
    scores = one(table({6: one(table({0: b.CreateString("labels.txt")}, {2: 2}))}))
    b.Finish(table({3: one(table({2: picture, 3: scores}))}), b"M001")
    return bytes(b.Output())


def appended(path, name, text):
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(name, text)
    return path


def fed(model, tmp_path):
    Image.fromarray(np.uint8([[[0, 100, 255]] * 8] * 8)).save(tmp_path / "p.png")
    return read_inputs(model, [tmp_path / "p.png"])[0][0, 0, 0]


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        (None, [-1, -27.5 / 127.5, 1]),
        (Slot((1, 8, 8, 3), "uint8", 1 / 128, 128), [0, 100, 255]),
        (Slot((1, 8, 8, 3), "int8", 1 / 64, 3), [-61, 3 - 64 * 27.5 / 127.5, 67]),
    ],
)
def test_the_metadata_gives_labels_and_the_inputs_values(source, wanted, tmp_path):
    path = classifier(source).write(tmp_path / "m.tflite", metadata=metadata([127.5], [127.5]))
    model = open_model(appended(path, "labels.txt", "\ufeffcat\r\nbig dog\r\ncafé\r\n\r\n"))
    assert find_head(model).labels == ("cat", "big dog", "café")
    np.testing.assert_allclose(fed(model, tmp_path), wanted, atol=1e-4)


def test_ultralytics_metadata_is_read_as_in_onnx(tmp_path):
    stated = {"author": "Ultralytics", "task": "classify", "names": {0: "a", 1: "b", 2: "c"}}
    path = classifier(Slot((1, 8, 8, 3), "int8", 1 / 255, -128)).write(tmp_path / "m.tflite")
    model = open_model(appended(path, "metadata.json", json.dumps(stated)))
    assert model.preprocessing.classes == ("a", "b", "c")
    np.testing.assert_allclose(fed(model, tmp_path), [-128, -28, 127], atol=1e-4)


@pytest.mark.parametrize("given", [None, {"mean": 0.5, "std": 0.5}, {"mean": 0, "std": 1 / 255}])
def test_a_uint8_input_gets_pixels_whichever_way_its_normalisation_is_said(given, tmp_path):
    path = classifier(Slot((1, 8, 8, 3), "uint8", 1 / 128, 128)).write(tmp_path / "m.tflite")
    np.testing.assert_allclose(fed(open_model(path, preprocessing=given), tmp_path), [0, 100, 255], atol=1.01)


def test_published_metadata(shared_data):
    steps = open_model(shared_data / "models/mobilenet_v2_1.0_224_quant.tflite").preprocessing
    assert (len(steps.classes), steps.classes[653]) == (1001, "military uniform")


def ssd(order=(0, 1, 2, 3)):
    """Return a file that finds class 2 in the upper right, whatever it is shown."""
    net = Network([Slot((1, 20, 40, 3), "uint8")])
    dark = net.add(
        "MUL",
        net.add("MEAN", net.add("CAST", net.inputs[0]), [1, 2, 3], options="Reducer"),
        0.0,
        options="Mul",
    )
    scores = net.add("ADD", dark, [[[0.9, 0.1, 0.2, 0.8], [0.9, 0.1, 0.1, 0.1]]], options="Add")
    offsets = net.add("ADD", dark, np.zeros((1, 2, 4)), options="Add")
    outputs = post_process(net, offsets, scores, [[0.25, 0.75, 0.3, 0.1], [0.5, 0.5, 1, 1]])
    return net.packed([outputs[at] for at in order])


@pytest.mark.parametrize(("order", "names"), [((0, 1, 2, 3), "???,a,b,c"), ((2, 0, 3, 1), "a,b,c,spare")])
def test_the_post_process_gives_boxes_in_the_frame(order, names, tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(ssd(order))
    bundle = edgepack.build(path, "host", tmp_path / "out", preprocessing={"classes": names.split(",")})
    lines = subprocess.check_output([bundle.program, "--frames", "gray:200x100"], input=bytes(20_000))
    (box,) = json.loads(lines)["boxes"]
    assert (box["label"], box["score"]) == ("c", pytest.approx(0.8))
    assert box["box"] == pytest.approx([140, 10, 160, 40], abs=0.1)
    with pytest.raises(EdgepackError, match="for 2 named classes"):
        find_head(open_model(path, preprocessing={"classes": ["a", "b"]}))


def test_all_that_cannot_be_read_is_named_at_once(tmp_path):
    net = classifier()
    net.add(
        "SIN",
        net.add("edgetpu-custom-op", net.operators[0][2][0], outputs=Slot((1, 4))),
        outputs=Slot((1, 4)),
    )
    net.add("QUANTIZE", net.inputs[0], outputs=Slot((1,), "int16", 0.1))
    with pytest.raises(EdgepackError) as raised:
        open_model(net.write(tmp_path / "m.tflite"))
    for part in (
        "the custom operator edgetpu-custom-op: in custom_3",
        "SIN: in sin_4",
        "QUANTIZE (it gives int16)",
    ):
        assert part in str(raised.value)


@pytest.mark.parametrize("kept", [0, 5, 8, 40, 0.5])
def test_a_truncated_file_is_refused(kept, tmp_path):
    content = classifier().packed()
    (path := tmp_path / "m.tflite").write_bytes(content[: kept if kept != 0.5 else len(content) // 2])
    with pytest.raises(
        EdgepackError, match=f"cannot read {re.escape(str(path))} as a LiteRT model: .* again"
    ):
        open_model(path)


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_file_opens_or_is_refused(seed, tmp_path):
    net, outputs = mobile("uint8")
    files = net.packed(outputs), ssd(), classifier().packed(metadata=metadata([127.5], [127.5]))
    random, path, opened = np.random.default_rng(seed), tmp_path / "m.tflite", 0
    for _ in range(150):
        content = np.frombuffer(files[seed], np.uint8).copy()
        content[random.integers(0, len(content), 3)] = random.choice(
            [0, 1, 127, 128, 255, random.integers(256)], 3
        )
        path.write_bytes(content)
        with suppress(EdgepackError):
            opened += bool(open_model(path).graph.nodes)
    assert 0 < opened < 150


def small_uint8(tmp_path):
    net = Network([Slot(PIXELS.shape, "uint8", 1 / 128, 128)])
    x = convolution(net, net.inputs[0], weights((16, 3, 3, 3), "uint8", 1), Slot((), "uint8", 6 / 255, 0))
    x = convolution(net, x, weights((16, 3, 3, 16), "uint8", 5), Slot((), "uint8", 0.04, 0))
    convolution(net, x, weights((8, 1, 1, 16), "uint8", 7), Slot((), "uint8", 0.1, 128))
    return net.write(tmp_path / "m.tflite")


def test_the_real_weights_keep_the_activations_that_the_ranges_implied(tmp_path):
    graph = unrounded(open_model(path := small_uint8(tmp_path)).graph)
    assert [node.attrs["max"] for node in graph.nodes if node.op == "clamp"] == [6, None]
    (found,), (wanted,) = run_graph(graph, torch.tensor(PIXELS).float()), run(interpreter(path), PIXELS)
    assert abs(found.numpy() - wanted).max() < 0.15 < wanted.std() / 2


def test_with_data_it_is_rounded_again_for_the_fastest_kernels(tmp_path):
    path, pictures = (
        small_uint8(tmp_path),
        np.random.default_rng(1).integers(0, 256, (64, 19, 17, 3), np.uint8),
    )
    np.savez(tmp_path / "data.npz", x=pictures)
    with pytest.raises(EdgepackError, match="quantised already; give --data"):
        edgepack.compress(path, "int8")
    model = open_model(edgepack.compress(path, "int8", data=tmp_path / "data.npz", layer_error=0.5))
    stored = [each for each in model.graph.tensors.values() if each.ndim == 4]
    assert len(stored) == 3 and all(is_within_limit(each, overflow_groups(each.shape)) for each in stored)
    assert set(layer_precisions(model.graph).values()) == {"int8"}
    (wanted,) = run(interpreter(path), PIXELS)
    assert (model.module(torch.tensor(PIXELS).float()).numpy() - wanted).std() < 0.1 * wanted.std()
    edgepack.build(model, "host", tmp_path / "out", library=False)


def test_rounding_again_that_loses_too_much_is_refused_and_never_made_slower(tmp_path, monkeypatch):
    monkeypatch.setattr(precisions, "_TOLERATED", -1000)
    path, data = small_uint8(tmp_path), tmp_path / "data.npz"
    np.savez(data, x=np.random.default_rng(1).integers(0, 256, (64, 19, 17, 3), np.uint8))
    given = {"data": data, "preprocessing": {"task": "embed"}}
    with pytest.raises(EdgepackError, match=r"all in int8 already.*use it as it is, or give --layer-error 1"):
        edgepack.compress(path, "int8", **given)
    model = open_model(edgepack.compress(path, "int8", layer_error=1, **given))
    assert set(layer_precisions(model.graph).values()) == {"int8"}


@pytest.mark.parametrize("board", ["host", "odroid"])
def test_a_pictures_padding_and_a_prelu_run_inside_their_layers(board, tmp_path):
    net = Network([Slot((1, 12, 12, 3))])
    x = net.add("PAD", net.inputs[0], [[0, 0], [1, 1], [1, 1], [0, 0]])
    x = net.add("PRELU", convolution(net, x, constant(noise(10, 3, 3, 3)), padding=1), noise(1, 1, 10))
    y = net.add("ADD", convolution(net, x, constant(noise(10, 1, 1, 10))), x, options="Add")
    net.add("MEAN", net.add("PRELU", y, noise(1, 1, 10, seed=1)), [1, 2], options="Reducer")
    path, picture, saved = net.write(tmp_path / "m.tflite"), noise(1, 12, 12, 3), tmp_path / "y.npy"
    edgepack.deploy(path, board, inputs=picture, save_output=saved, out=tmp_path / "run", runs=1)
    np.testing.assert_allclose(np.load(saved), run(interpreter(path), picture)[0], rtol=1e-4, atol=1e-4)
    steps = LatencyModel.load(board, 1).lower(open_model(path).graph).steps
    assert [step.kernel.name.endswith("+prelu") for step in steps] == [True, True, False]
