"""An ONNX file simplified for the peers' converters, run in ONNX Runtime, and quantised by it."""

import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization

from edgepack.util.errors import EdgepackError

_LEVELS = onnxruntime.GraphOptimizationLevel
_PER_CHANNEL_OPSET = 13


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def readers(graph: onnx.GraphProto) -> Counter[str]:
    """How often each value is read, by a node or as an output."""
    return Counter([*(name for node in graph.node for name in node.input), *(y.name for y in graph.output)])


def read(path: Path) -> tuple[onnx.ModelProto, tuple[int, ...]]:
    """The model and the shape of its one float input. A batch of open size becomes 1."""
    try:
        model = onnx.load(path)
    except Exception as error:  # The system's, protobuf's and onnx's own.
        raise EdgepackError(f"cannot read {path} as an ONNX file: {error}; check the path") from error
    weights = {each.name for each in model.graph.initializer}
    inputs = [each.type.tensor_type for each in model.graph.input if each.name not in weights]
    if len(inputs) == 1 and inputs[0].elem_type == onnx.TensorProto.FLOAT and (axes := inputs[0].shape.dim):
        axes[0].dim_value = axes[0].dim_value or 1
        if min(shape := tuple(axis.dim_value for axis in axes)) > 0:
            return model, shape
    raise EdgepackError(f"{path} must have one float32 input of a fixed size to be raced; export it so")


def session(model: onnx.ModelProto, simplify_into: Path | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = _LEVELS.ORT_ENABLE_BASIC if simplify_into else _LEVELS.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(simplify_into or "")
    # These two suit ONNX Runtime alone, which applies them again as it loads the file.
    unwanted = ["MatMulAddFusion", "TransposeOptimizer"]
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, disabled_optimizers=unwanted)
    except Exception as error:  # Its errors have no base class of their own.
        raise EdgepackError(f"ONNX Runtime cannot load the network: {error}") from error


def outputs(model: onnx.ModelProto, x: np.ndarray) -> list[np.ndarray]:
    loaded = session(model)
    return loaded.run(None, {loaded.get_inputs()[0].name: x})


def simplified(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same function with its constants folded, in the operators for which the peers have kernels.

    Its input is `in0`, and the names of its outputs are in alphabetical order.
    """
    if max(each.version for each in model.opset_import if not each.domain) < _PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    with tempfile.TemporaryDirectory() as folder:
        source = session(model, Path(folder, "model.onnx")).get_inputs()[0].name
        model = onnx.shape_inference.infer_shapes(onnx.load(Path(folder, "model.onnx")))
    graph = model.graph
    _pool_means(graph)
    _fold_channel_orders(graph)
    domains = {node.domain for node in graph.node}
    _keep(model.opset_import, [each for each in model.opset_import if each.domain in domains])
    used = readers(graph)
    _keep(graph.initializer, [each for each in graph.initializer if each.name in used])
    _keep(graph.input, [each for each in graph.input if each.name == source])
    names = {source: "in0"} | {y.name: f"out{index:02}" for index, y in enumerate(graph.output)}
    for value in [*graph.input, *graph.output, *graph.value_info]:
        value.name = names.get(value.name, value.name)
    for values in (values for node in graph.node for values in (node.input, node.output)):
        values[:] = [names.get(name, name) for name in values]
    # ONNX Runtime writes these in no fixed order, and the counts are kept by the file's checksum.
    for values in (graph.initializer, graph.value_info):
        values.sort(key=lambda value: value.name)
    return model


def _keep(values: Any, kept: list[Any]) -> None:
    del values[:]
    values.extend(kept)


def _pool_means(graph: onnx.GraphProto) -> None:
    """A mean over a map's height and width becomes pooling, which every peer has in int8."""
    constants = {each.name: each for each in graph.initializer}
    ranks = {each.name: len(each.type.tensor_type.shape.dim) for each in graph.value_info}
    for node in (node for node in graph.node if node.op_type == "ReduceMean"):
        given = [numpy_helper.to_array(constants[name]) for name in node.input[1:] if name in constants]
        axes = {axis % 4 for axis in attributes(node).get("axes", given[0] if given else [])}
        if ranks.get(node.output[0]) == 4 and axes == {2, 3} and attributes(node).get("keepdims", 1):
            node.CopyFrom(helper.make_node("GlobalAveragePool", node.input[:1], node.output, node.name))


def _fold_channel_orders(graph: onnx.GraphProto) -> None:
    """A reordering of channels goes into the weights of the convolution that reads it."""
    constants, used = {each.name: each for each in graph.initializer}, readers(graph)
    gathers = {node.output[0]: node for node in graph.node if node.op_type == "Gather"}
    for conv in [node for node in graph.node if node.op_type == "Conv" and node.input[0] in gathers]:
        gather, weight = gathers[conv.input[0]], constants.get(conv.input[1])
        source = next((node for node in graph.node if gather.input[0] in node.output), None)
        is_plain = attributes(gather).get("axis") == 1 and attributes(conv).get("group", 1) == 1
        if not (weight and source and is_plain and source.op_type == "SpaceToDepth"):
            continue
        order = numpy_helper.to_array(constants[gather.input[1]]) if gather.input[1] in constants else []
        if sorted(order) == [*range(weight.dims[1])] and used[conv.input[0]] == used[weight.name] == 1:
            reordered = numpy_helper.to_array(weight)[:, np.argsort(order)]
            weight.CopyFrom(numpy_helper.from_array(reordered, weight.name))
            conv.input[0] = gather.input[0]
            graph.node.remove(gather)


def has_token_layers(model: onnx.ModelProto) -> bool:
    """Whether it has a transformer's linear layers, for which the peers also offer dynamic quantisation."""
    weights = {each.name for each in model.graph.initializer}
    return sum(node.op_type == "MatMul" and node.input[1] in weights for node in model.graph.node) > 2


def write_int8(source: Path, calibration: np.ndarray, folder: Path) -> None:
    """Signed activations are the quickest on ARM, and unsigned ones on x86."""
    for name, kind in {"int8": quantization.QuantType.QInt8, "uint8": quantization.QuantType.QUInt8}.items():
        feeds = ({"in0": x} for x in calibration)
        reader = SimpleNamespace(get_next=lambda feeds=feeds: next(feeds, None))
        quantization.quantize_static(
            onnx.load(source), folder / f"{name}.onnx", reader, per_channel=True, activation_type=kind
        )
    if has_token_layers(model := onnx.load(source)):
        quantization.quantize_dynamic(model, folder / "dynamic.onnx", ["MatMul"], per_channel=True)
