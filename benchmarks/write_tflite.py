"""A network as a .tflite file, through the schema that LiteRT ships. Its own converter needs TensorFlow."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.layers import Layer, Network, Value, constant
from benchmarks.peers import import_peer
from edgepack.util.errors import EdgepackError

_ACTIVATIONS = {Layer.clamp: "NONE", (0, math.inf): "RELU", (0, 6): "RELU6"}
OPERATORS = {
    "conv": ("CONV_2D", "Conv2DOptions"),
    "depthwise": ("DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions"),
    "linear": ("FULLY_CONNECTED", "FullyConnectedOptions"),
    "add": ("ADD", "AddOptions"),
    "sub": ("SUB", "SubOptions"),
    "mul": ("MUL", "MulOptions"),
    "matmul": ("BATCH_MATMUL", "BatchMatMulOptions"),
    "max_pool": ("MAX_POOL_2D", "Pool2DOptions"),
    "avg_pool": ("AVERAGE_POOL_2D", "Pool2DOptions"),
    "mean": ("MEAN", "ReducerOptions"),
    "relu": ("RELU", None),
    "relu6": ("RELU6", None),
    "sigmoid": ("LOGISTIC", None),
    "hardswish": ("HARD_SWISH", None),
    "rsqrt": ("RSQRT", None),
    "gelu": ("GELU", "GeluOptions"),
    "softmax": ("SOFTMAX", "SoftmaxOptions"),
    "concat": ("CONCATENATION", "ConcatenationOptions"),
    "slice": ("SLICE", None),
    "reshape": ("RESHAPE", None),
    "transpose": ("TRANSPOSE", None),
    "space_to_depth": ("SPACE_TO_DEPTH", "SpaceToDepthOptions"),
    "nearest": ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighborOptions"),
    "bilinear": ("RESIZE_BILINEAR", "ResizeBilinearOptions"),
}
"""For each kind of layer, LiteRT's operator and the table of its options."""
_LAST_BYTE_CODE = 127


class _Writer:
    def __init__(self) -> None:
        self.schema = import_peer("ai_edge_litert.schema_py_generated")
        self.graph = self.make("SubGraph", tensors=[], operators=[])
        self.buffers = [self.make("Buffer")]
        self.codes: list[int] = []
        self.indices: dict[Value, int] = {}

    def make(self, table: str, **fields: Any) -> Any:
        """The schema writes only the fields that the table has."""
        made = getattr(self.schema, f"{table}T")()
        vars(made).update(fields)
        return made

    def buffer(self, data: bytes) -> int:
        self.buffers.append(self.make("Buffer", data=np.frombuffer(data, "u1")))
        return len(self.buffers) - 1

    def tensor(self, value: Value) -> int:
        if value not in self.indices:
            kind = "float32" if value.scales is None else "int8"
            tensor = self.make("Tensor", name=f"t{len(self.indices)}", shape=value.shape)
            if value.data is not None:
                kind, tensor.buffer = value.data.dtype.name, self.buffer(value.data.tobytes())
            tensor.type = getattr(self.schema.TensorType, kind.upper())
            if value.scales is not None:
                tensor.quantization = self.make(
                    "QuantizationParameters",
                    scale=value.scales,
                    zeroPoint=[value.zero_point] * len(value.scales),
                    quantizedDimension=value.axis,
                )
            self.indices[value] = len(self.indices)
            self.graph.tensors.append(tensor)
        return self.indices[value]

    def operator(self, name: str, inputs: list[Value], output: Value) -> Any:
        code = getattr(self.schema.BuiltinOperator, name)
        if code not in self.codes:
            self.codes.append(code)
        operator = self.make("Operator", opcodeIndex=self.codes.index(code))
        operator.inputs, operator.outputs = list(map(self.tensor, inputs)), [self.tensor(output)]
        self.graph.operators.append(operator)
        return operator

    def padded(self, layer: Layer) -> tuple[Value, int]:
        """The input and the padding mode. Other padding is an operator, which XNNPACK folds into a conv."""
        x, modes = layer.inputs[0], self.schema.Padding
        if not any(layer.padding):
            return x, modes.VALID
        pads = np.int32([[0, 0], layer.padding[::2], layer.padding[1::2], [0, 0]])
        reach = (np.int32(layer.kernel) - 1) * layer.dilation
        same = (reach - (np.int32(x.shape[1:3]) - 1) % layer.stride).clip(0)
        if [*same // 2, *same - same // 2] == list(layer.padding):
            return x, modes.SAME
        if layer.kind == "max_pool" and x.span[0] < 0:
            raise EdgepackError("the converter to LiteRT pads with zeros, which would change a maximum")
        wide = replace(x, shape=tuple((x.shape + pads.sum(1)).tolist()))
        self.operator("PAD", [x, constant(pads)], wide)
        return wide, modes.VALID

    def layer(self, layer: Layer) -> None:
        if layer.kind == "convert":
            name = "DEQUANTIZE" if layer.output.scales is None else "QUANTIZE"
            self.operator(name, layer.inputs, layer.output)
            return
        name, options = OPERATORS[layer.kind]
        x, padding = self.padded(layer)
        indices = [constant(np.int32(each)) for each in layer.indices]
        operator = self.operator(name, [x, *layer.inputs[1:], *indices], layer.output)
        if options is None:
            return
        operator.builtinOptionsType = getattr(self.schema.BuiltinOptions, options)
        operator.builtinOptions = self.make(
            options,
            padding=padding,
            strideH=layer.stride[0],
            strideW=layer.stride[1],
            filterHeight=layer.kernel[0],
            filterWidth=layer.kernel[1],
            dilationHFactor=layer.dilation[0],
            dilationWFactor=layer.dilation[1],
            depthMultiplier=1,
            **layer.options,
            fusedActivationFunction=getattr(self.schema.ActivationFunctionType, _ACTIVATIONS[layer.clamp]),
        )


def tflite(network: Network, fp16: bool = False) -> bytes:
    """With `fp16`, the file allows XNNPACK to compute in half precision on the cores that can."""
    writer = _Writer()
    for layer in network.layers:
        writer.layer(layer)
    writer.graph.inputs = [writer.tensor(network.input)]
    writer.graph.outputs = list(map(writer.tensor, network.outputs))
    model = writer.make("Model", version=3, subgraphs=[writer.graph], buffers=writer.buffers)
    model.operatorCodes = [
        writer.make("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, _LAST_BYTE_CODE))
        for code in writer.codes
    ]
    if fp16:
        allowed = writer.buffer(b"fp16accfp16")
        model.metadata = [writer.make("Metadata", name="reduced_precision_support", buffer=allowed)]
    builder = import_peer("flatbuffers").Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
