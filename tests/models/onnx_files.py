"""Small ONNX files, and ONNX Runtime's results for them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

node = helper.make_node


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def graph_of(nodes, inputs, outputs, stored=None):
    """`inputs` maps names to example arrays."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    tensors = [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in (stored or {}).items()]
    return helper.make_graph(
        nodes, "test", declared, [*map(helper.make_empty_tensor_value_info, outputs)], tensors
    )


def write(path, nodes, inputs, outputs=("y",), stored=None, opset=19):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(
        helper.make_model(graph_of(nodes, inputs, outputs, stored), opset_imports=opsets, ir_version=9), path
    )
    return path


def expected(path, inputs):
    """Each node as it is written: ONNX Runtime's own fusions of quantised operators can saturate."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(str(path), options).run(None, inputs)
