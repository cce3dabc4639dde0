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


@pytest.mark.parametrize("name", ["bvlc_alexnet", "densenet121", "inception_v2", "resnet50", "shufflenet"])
def test_the_packages_networks_open_and_match(name):
    folder = Path(onnx.__file__).parent / "backend/test/data/light"
    x = torch.arange(3 * 224 * 224).view(1, 3, 224, 224) / (3 * 224 * 224)
    expected = as_array(onnx.load_tensor(folder / f"light_{name}_output_0.pb"))
    np.testing.assert_allclose(edgepack.load(folder / f"light_{name}.onnx")(x).detach(), expected, rtol=2e-3)
