"""The onnx package's own backend tests: a case matches its expected output or is refused."""

from pathlib import Path

import numpy as np
import pytest
import torch

import edgepack
from edgepack import EdgepackError
from tests.models.networks import outputs_of

onnx = pytest.importorskip("onnx")
onnx_rules = pytest.importorskip("edgepack.importers.onnx_rules")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

LEAST_PASSES = 973


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def outcome(case, path):
    """The first input is the model's and the others its weights. Unless it is a float, all are weights."""
    model, (inputs, wanted) = case.model, case.data_sets[0]
    if any(value is None or isinstance(value, list) for value in inputs):
        return "refused"
    x = as_array(inputs[0])
    varies = x.dtype in (np.float16, np.float32, np.float64)
    for declared, value in list(zip(model.graph.input, inputs, strict=True))[varies:]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(as_array(value), declared.name))
    if not varies:
        x = np.zeros(1)
        model.graph.input.append(onnx.helper.make_tensor_value_info("unread", onnx.TensorProto.FLOAT, [1]))
    onnx.save(model, path)
    try:
        module = edgepack.load(path)
    except EdgepackError as error:
        return "at odds with the reference" if "ONNX's reference" in str(error) else "refused"
    results = outputs_of(module(torch.from_numpy(x.astype(np.float32))))
    # edgepack computes a float16 model in float32.
    half = any(as_array(value).dtype.name.endswith("float16") for value in [*inputs, *wanted])
    rtol, atol = (1e-2, 1e-2) if half else (case.rtol, 1e-5)
    for got, expected in zip(results, map(as_array, wanted), strict=True):
        expected = expected.astype(np.float64)
        if model.graph.node[0].op_type == "NonMaxSuppression" and len(got) > len(expected):
            expected = np.pad(expected, [(0, len(got) - len(expected)), (0, 0)], constant_values=-1)
        if got.shape != expected.shape or not np.allclose(got.detach().numpy(), expected, rtol, atol, True):
            return "wrong"
    return "passed"


def test_no_node_case_of_our_operators_is_wrong(tmp_path):
    from onnx.backend.test.case.node import collect_testcases

    ours, outcomes = {*onnx_rules.RULES, "Constant"}, {}
    for case in collect_testcases(None):
        if case.model.graph.input and {node.op_type for node in case.model.graph.node} <= ours:
            outcomes.setdefault(outcome(case, tmp_path / "m.onnx"), []).append(case.name)
    passed, refused = outcomes.pop("passed"), outcomes.pop("refused")
    print(f"{len(passed)} passed and {len(refused)} were refused")
    assert not outcomes, str(outcomes)
    assert len(passed) >= LEAST_PASSES


def with_random_weights(model):
    """Give a network random weights in place of its constant ones, and end it before any softmax."""
    graph, generator = model.graph, np.random.default_rng(0)
    stored = {each.name: as_array(each) for each in graph.initializer}
    norms = [node for node in graph.node if node.op_type == "BatchNormalization"]
    gains = {node.input[at] for node in norms for at in (1, 4)}
    gains |= {node.input[0] for node in graph.node if node.op_type == "Unsqueeze" and "_w_" in node.input[0]}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = stored[node.input[0]]
        values = 2 * generator.random(shape, np.float32) - 1
        if len(shape) > 1:  # He's variance keeps the signal's size through a ReLU.
            values *= np.float32(np.sqrt(6 / shape[1:].prod()))
        else:
            values = 1 + values / 2 if node.output[0] in gains else values / 10
        graph.initializer.append(onnx.numpy_helper.from_array(values, node.output[0]))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":
        graph.output[0].name = graph.node.pop().input[0]
    model.ir_version = max(model.ir_version, 4)  # Before that, every weight had to be an input too.
    return model, next(each.name for each in graph.input if each.name not in stored)


@pytest.mark.parametrize("name", ["bvlc_alexnet", "densenet121", "inception_v2", "resnet50", "shufflenet"])
def test_the_packages_networks_match_onnx_runtime(name, tmp_path):
    from tests.models.onnx_files import expected, noise

    folder, path = Path(onnx.__file__).parent / "backend/test/data/light", tmp_path / "m.onnx"
    model, source = with_random_weights(onnx.load(folder / f"light_{name}.onnx"))
    onnx.save(model, path)
    # The second picture is bright and smooth, so that it still differs after pooling.
    pictures = noise(1, 3, 224, 224), 20 * noise(1, 3, 7, 7, seed=1).repeat(32, 2).repeat(32, 3)
    wanted = np.concatenate([expected(path, {source: x})[0] for x in pictures])
    with torch.no_grad():
        got = edgepack.load(path)(torch.from_numpy(np.concatenate(pictures))).numpy()
    tolerance = 1e-4 * np.abs(wanted).max()
    assert np.abs(wanted[0] - wanted[1]).mean() > 100 * tolerance, "the logits must depend on the picture"
    np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance)
