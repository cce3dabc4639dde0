"""Small .tflite files, written with LiteRT's own schema classes, and LiteRT's results for them."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType


@dataclass(eq=False)
class Slot:
    """A tensor of the file. One with `data` is a constant."""

    shape: tuple = ()
    dtype: str = "float32"
    scale: object = None
    zero: object = 0
    axis: int = 0
    data: object = None
    name: str = ""
    signature: object = None


def constant(data, scale=None, zero=0, axis=0):
    data = np.asarray(data)
    data = data.astype({"int64": "int32", "float64": "float32"}.get(data.dtype.name, data.dtype))
    return Slot(data.shape, data.dtype.name, scale, zero, axis, data)


@dataclass
class Network:
    inputs: list
    operators: list = field(default_factory=list)

    def add(self, name, *inputs, options=None, outputs=None, **values):
        """Add an operator. `options` names its table, which gets the `values`; a custom one has bytes."""
        inputs = [x if x is None or isinstance(x, Slot) else constant(x) for x in inputs]
        results = outputs if isinstance(outputs, list) else [outputs or Slot()]
        self.operators.append((name, inputs, results, options, values))
        return results if isinstance(outputs, list) else results[0]

    def packed(self, outputs=None, metadata=None):
        model, graph, slots = schema.ModelT(), schema.SubGraphT(), {}
        model.version, model.subgraphs, model.buffers, model.operatorCodes = (
            3,
            [graph],
            [schema.BufferT()],
            [],
        )
        graph.tensors, graph.operators = [], []

        def buffer(content):
            model.buffers.append(schema.BufferT())
            model.buffers[-1].data = np.frombuffer(content, np.uint8)
            return len(model.buffers) - 1

        def index(slot):
            if slot is not None and slot not in slots:
                slots[slot], tensor = len(slots), schema.TensorT()
                tensor.name, tensor.shape = slot.name or f"t{len(slots)}", list(slot.shape)
                tensor.type, tensor.shapeSignature = (
                    getattr(schema.TensorType, slot.dtype.upper()),
                    slot.signature,
                )
                tensor.buffer = 0 if slot.data is None else buffer(slot.data.tobytes())
                if slot.scale is not None:
                    steps = tensor.quantization = schema.QuantizationParametersT()
                    steps.scale, steps.quantizedDimension = np.atleast_1d(slot.scale).tolist(), slot.axis
                    steps.zeroPoint = [slot.zero] * len(steps.scale)
                graph.tensors.append(tensor)
            return slots.get(slot, -1)

        graph.inputs = list(map(index, self.inputs))
        for name, inputs, results, options, values in self.operators:
            code, operator = schema.OperatorCodeT(), schema.OperatorT()
            code.builtinCode = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
            code.deprecatedBuiltinCode, code.version = min(code.builtinCode, 127), 1
            operator.opcodeIndex = len(model.operatorCodes)
            operator.inputs, operator.outputs = list(map(index, inputs)), list(map(index, results))
            if code.builtinCode == schema.BuiltinOperator.CUSTOM:
                code.customCode, operator.customOptions = name, list(options or b"")
            elif options:
                operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
                operator.builtinOptions = getattr(schema, f"{options}OptionsT")()
                assert set(values) <= set(vars(operator.builtinOptions))
                vars(operator.builtinOptions).update(values)
            model.operatorCodes.append(code)
            graph.operators.append(operator)
        graph.outputs = list(map(index, outputs or self.operators[-1][2]))
        if metadata:
            model.metadata = [schema.MetadataT()]
            model.metadata[0].name, model.metadata[0].buffer = "TFLITE_METADATA", buffer(metadata)
        return pack(model)

    def write(self, path, outputs=None, metadata=None):
        path.write_bytes(self.packed(outputs, metadata))
        return path


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def interpreter(path, plain=True, **options):
    """Return LiteRT with its reference kernels, or else with those that users get."""
    kernels = OpResolverType.BUILTIN_REF if plain else OpResolverType.AUTO
    found = Interpreter(str(path), experimental_op_resolver_type=kernels, num_threads=1, **options)
    found.allocate_tensors()
    return found


def real(values, details):
    scale, zero = details["quantization"]
    return (values.astype(np.float32) - zero) * np.float32(scale) if scale else values.astype(np.float32)


def run(engine, *inputs):
    """Return the outputs as real numbers."""
    for details, x in zip(engine.get_input_details(), inputs, strict=True):
        engine.set_tensor(details["index"], np.asarray(x).astype(details["dtype"]))
    engine.invoke()
    return [real(engine.get_tensor(each["index"]), each) for each in engine.get_output_details()]


def convolution(net, x, weight, result=None, stride=1, depthwise=False, seed=0, **values):
    """Add a layer whose `weight` is a constant in the file's order, with a random bias."""
    count = weight.shape[3 if depthwise else 0]
    bias = np.random.default_rng(seed).standard_normal(count)
    if x.scale is not None:
        steps = np.float32(x.scale) * np.float32(weight.scale)
        bias = constant(np.rint(bias / 4 / steps).astype(np.int32), steps)
    name, options = ("DEPTHWISE_CONV_2D", "DepthwiseConv2D") if depthwise else ("CONV_2D", "Conv2D")
    values = {"strideH": stride, "strideW": stride, **values}
    return net.add(name, x, weight, bias, options=options, outputs=result, **values)
